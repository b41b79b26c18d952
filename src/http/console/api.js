// The server's public routes, typed by its spec. A key lasts as long as the browser's tab.

/** @typedef {import("snapserve-api").components["schemas"]} Schemas */
/** @typedef {import("snapserve-api").paths} Paths */
/** @typedef {"admin" | "ordinary"} KeyKind */
/**
 * @template T
 * @typedef {T extends {content: {"application/json": infer Json}} ? Json : never} JsonOf
 */
/**
 * @template {keyof Paths} P
 * @typedef {Paths[P] extends {post: {requestBody: infer B}} ? JsonOf<B> : never} Body
 */
/**
 * @template {keyof Paths} P
 * @typedef {Paths[P] extends {post: {responses: {200: infer R}}} ? JsonOf<R> : never} Reply
 */

/** The server answered, and said no. */
export class Refusal extends Error {
  /** @param {string} message @param {number} status @param {KeyKind} keyKind */
  constructor(message, status, keyKind) {
    super(message);
    this.status = status;
    this.keyKind = keyKind;
  }
}

export const keys = {
  /** Most servers have one key for both kinds of route. @param {KeyKind} kind */
  get: (kind) =>
    sessionStorage.getItem(`snapserve.${kind}`) ?? sessionStorage.getItem("snapserve.admin"),
  /** @param {KeyKind} kind @param {string} key */
  set: (kind, key) => sessionStorage.setItem(`snapserve.${kind}`, key),
  forget() {
    for (const kind of ["admin", "ordinary"]) sessionStorage.removeItem(`snapserve.${kind}`);
  },
};

/**
 * A successful response, with its body unread. With a `body` the request is a POST.
 * @param {keyof Paths} path
 * @param {{body?: unknown, keyKind?: KeyKind, signal?: AbortSignal}} options
 */
export async function send(path, { body, keyKind = "admin", signal } = {}) {
  const key = keys.get(keyKind);
  // A header takes bytes, and the server reads a key as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  const response = await fetch(`.${path}`, {
    method: body ? "POST" : "GET",
    headers: key ? { authorization: `Bearer ${bytes}` } : {},
    body: JSON.stringify(body),
    signal,
  }).catch(() => {
    throw new Error("The server does not answer. It may be restarting.");
  });
  if (response.ok) return response;
  const failure = await response.json().catch(() => ({}));
  const message = failure.error?.message ?? failure.message ?? `HTTP ${response.status}`;
  throw new Refusal(message, response.status, keyKind);
}

/**
 * Calls an admin route.
 * @template {keyof Paths} P
 * @param {P} path @param {Body<P>} body
 * @returns {Promise<Reply<P>>}
 */
export async function call(path, body) {
  return (await send(path, { body })).json();
}

/**
 * Streams a chat's reply to `onDelta`, and gives its last chunk.
 * @param {Body<"/v1/chat/completions">} request @param {AbortSignal} signal
 * @param {(delta: Schemas["ChatDelta"]) => void} onDelta
 * @returns {Promise<{state_id?: string | null}>}
 */
export async function chat(request, signal, onDelta) {
  const keyKind = request.history === "append" ? "admin" : "ordinary";
  const body = { ...request, stream: true };
  const response = await send("/v1/chat/completions", { body, keyKind, signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const read = await reader?.read().catch(() => undefined);
    if (!read || read.done) throw new Error("The reply broke off. Send the message again.");
    const lines = (rest + read.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((it) => it.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      onDelta(chunk.choices[0]?.delta ?? {});
      if (chunk.reuse) return chunk;
    }
  }
}
