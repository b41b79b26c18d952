// What the user sent, and the reply to it. Until the server has recorded it as a turn, an exchange
// is the only copy of both, so it ends only by becoming a turn or at the user's word.

import { call, chat } from "./api.js";
import { explain } from "./failure.js";

/** @typedef {import("./transcript.js").Message} Message */
/** @typedef {import("./failure.js").Problem} Problem */
/**
 * Plain data, so that it can outlast a reload.
 * @typedef {object} Exchange
 * @property {string} [from] The turn that it builds on. A conversation's first has none.
 * @property {number} [keep] How many of that turn's messages it keeps, if not all.
 * @property {Message[]} messages What follows those.
 * @property {"reply" | "continuation" | "nothing"} wants What the model is to write.
 * @property {import("./lines.js").Address} line
 * @property {string} content The reply so far.
 * @property {string} reasoning
 * @property {Outcome} [outcome] None while it runs.
 */
/**
 * @typedef {{state: string, isCut: boolean, leftOut: number}} Recorded
 * @typedef {Recorded | Problem} Outcome
 */

const MAX_TOKENS = 4096;

/** The ways to end that are no error of the server's. @satisfies {Record<string, Problem>} */
export const ENDINGS = {
  stopped: { code: "stopped", words: "You stopped this reply." },
  reloaded: { code: "reloaded", words: "The page was reloaded before this reply ended." },
  aborted: {
    code: "aborted",
    words: "The server broke off this reply, because it was paused or stopped, or told to abort.",
  },
  unrecorded: {
    code: "unrecorded",
    words: "The reply ended, but the store could not record it. It may be full.",
  },
};

/**
 * Sends an exchange, and writes its reply into it.
 * @param {string} conversation_id @param {Exchange} exchange
 * @param {{signal: AbortSignal, rebuild?: boolean, onText: () => void}} options
 * @returns {Promise<Outcome>}
 */
export async function run(conversation_id, exchange, { signal, rebuild, onText }) {
  // The text of an earlier try stays readable until this one has some.
  let isFresh = true;
  /** @param {import("./api.js").Schemas["ChatDelta"]} delta */
  function onDelta({ content, reasoning_content }) {
    if (!content && !reasoning_content) return;
    if (isFresh) Object.assign(exchange, { content: "", reasoning: "" });
    isFresh = false;
    exchange.content += content ?? "";
    exchange.reasoning += reasoning_content ?? "";
    onText();
  }
  try {
    const request = { ...(await requestFor(conversation_id, exchange)), rebuild };
    const { finish_reason, state_id, truncated_messages } = await chat(request, signal, onDelta);
    if (finish_reason === "abort") return ENDINGS.aborted;
    if (!state_id) return ENDINGS.unrecorded;
    const isCut = finish_reason === "length" && exchange.wants !== "nothing";
    return { state: state_id, isCut, leftOut: truncated_messages ?? 0 };
  } catch (error) {
    return signal.aborted ? ENDINGS.stopped : explain(error);
  }
}

/**
 * @param {string} conversation_id @param {Exchange} exchange
 * @returns {Promise<import("./api.js").Body<"/v1/chat/completions">>}
 */
async function requestFor(conversation_id, { from, keep, messages, wants, line }) {
  const common = {
    conversation_id,
    ...line,
    max_tokens: wants === "nothing" ? 0 : MAX_TOKENS,
    continue_final_message: wants === "continuation",
    truncation: /** @type {const} */ ("auto"),
  };
  // The server takes back a message in the shape in which it gave it.
  const sent = /** @type {any[]} */ (messages);
  if (!from) return { ...common, history: "full", messages: sent };
  if (keep === undefined) return { ...common, history: "append", state_id: from, messages: sent };
  const stored = await call("/get_messages", { conversation_id, state_id: from });
  const kept = stored.messages?.slice(0, keep) ?? [];
  const tools = /** @type {any[] | undefined} */ (stored.tools?.length ? stored.tools : undefined);
  return { ...common, history: "full", tools, messages: [...kept, ...sent] };
}
