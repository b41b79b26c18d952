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
  /** @param {{code?: string, message: string}} failure @param {KeyKind} keyKind */
  constructor({ code, message }, keyKind) {
    super(message);
    this.code = code;
    this.keyKind = keyKind;
  }
}

/** The server did not answer, or broke off. */
export class Silence extends Error {}

export const keys = {
  /** Most servers have one key for both kinds of route. @param {KeyKind} kind */
  get: (kind) =>
    sessionStorage.getItem(`snapserve.${kind}`) ?? sessionStorage.getItem("snapserve.admin"),
  /** @param {KeyKind} kind @param {string} key */
  set(kind, key) {
    // A second key that outlasted the first could belong to other data.
    if (kind === "admin") sessionStorage.removeItem("snapserve.ordinary");
    sessionStorage.setItem(`snapserve.${kind}`, key);
  },
};

/**
 * A successful response, with its body unread. With a `body` the request is a POST.
 * @param {keyof Paths} path
 * @param {{body?: unknown, query?: Record<string, string>, keyKind?: KeyKind, key?: string | null, signal?: AbortSignal}} options
 */
export async function send(
  path,
  { body, query, keyKind = "admin", key = keys.get(keyKind), signal } = {},
) {
  // A header takes bytes, and the server reads a key as UTF-8.
  const bytes = String.fromCharCode(...new TextEncoder().encode(key ?? ""));
  const response = await fetch(query ? `.${path}?${new URLSearchParams(query)}` : `.${path}`, {
    method: body ? "POST" : "GET",
    headers: key ? { authorization: `Bearer ${bytes}` } : {},
    body: body instanceof Blob ? body : JSON.stringify(body),
    signal,
  }).catch(silence);
  if (response.ok) return response;
  const failure = await response.json().catch(() => ({}));
  throw new Refusal(
    { message: `HTTP ${response.status}`, ...(failure?.error ?? failure) },
    keyKind,
  );
}

/** @returns {never} */
function silence() {
  throw new Silence("The server does not answer. It may be restarting.");
}

/**
 * Calls an admin route.
 * @template {keyof Paths} P
 * @param {P} path @param {Body<P>} body
 * @returns {Promise<Reply<P>>}
 */
export async function call(path, body) {
  return (await send(path, { body })).json().catch(silence);
}

/**
 * Streams a chat's reply to `onDelta`, and gives how it ended.
 * @param {Body<"/v1/chat/completions">} request @param {AbortSignal} signal
 * @param {(delta: Schemas["ChatDelta"]) => void} onDelta
 * @returns {Promise<{finish_reason?: string, state_id?: string, truncated_messages?: number}>}
 */
export async function chat(request, signal, onDelta) {
  const keyKind = request.history === "append" ? "admin" : "ordinary";
  const body = { ...request, stream: true };
  const response = await send("/v1/chat/completions", { body, keyKind, signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  let finish_reason;
  for (;;) {
    const read = await reader?.read().catch(() => undefined);
    if (!read || read.done) throw new Silence("The connection broke before the reply ended.");
    const lines = (rest + read.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines.filter((it) => it.startsWith("data: {"))) {
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Refusal(chunk.error, keyKind);
      onDelta(chunk.choices[0]?.delta ?? {});
      finish_reason ??= chunk.choices[0]?.finish_reason;
      if (chunk.reuse) return { ...chunk, finish_reason };
    }
  }
}
