// A state's messages. Only the last ones are fetched, and a long input is cut, until more is asked for.

import { button, h, note } from "./dom.js";
import { count, reuse } from "./figures.js";
import { markdown } from "./markdown.js";
import { partsOf, picture, textOf } from "./pictures.js";

/** @typedef {import("./api.js").Schemas} Schemas */
/** @typedef {import("./dom.js").Child} Child */
/** @typedef {Schemas["StoredMessage"]} Message */
/** @typedef {Pick<Schemas["Messages"], "messages" | "text" | "message_count" | "tools">} Said */

/** How many of the last messages are fetched at first. */
export const MESSAGES = 40;
const CHARACTERS = 1500;

/**
 * @param {Said} said @param {() => unknown} showEarlier
 * @param {(message: Message, index: number | null) => Child[]} footer A raw text has no index.
 */
export function transcript({ messages, message_count, text, tools }, showEarlier, footer) {
  if (!messages) {
    const raw = { role: "text", content: text ?? "" };
    return [message(raw, footer(raw, null))];
  }
  const first = (message_count ?? 0) - messages.length;
  const offered = first === 0 ? (tools?.length ?? 0) : 0;
  return [
    first > 0 && button(`Show earlier messages (${count(first, "more message")})`, showEarlier),
    offered > 0 && note(`The model was offered ${count(offered, "tool")}.`),
    ...messages.map((it, index) => message(it, footer(it, first + index))),
  ];
}

/** @param {Message} said @param {Child[]} footer */
export function message({ role, name, content, reasoning_content, tool_calls = [] }, footer = []) {
  return h(
    "article",
    { "data-role": role },
    h("h4", { class: "author" }, role, name && h("bdi", {}, name)),
    reasoning_content &&
      h("details", {}, h("summary", {}, "Reasoning"), text(reasoning_content, "muted")),
    role === "assistant"
      ? content != null && markdown(textOf(content))
      : partsOf(content).map((it) =>
          it.type === "text" ? text(it.text) : picture(it.image_url.url),
        ),
    tool_calls.map((it) => text(`${it.function.name}(${it.function.arguments})`, "call")),
    footer,
  );
}

/** What a reply reused, and what change broke the cache. @param {Schemas["RecentRequest"]} [request] */
export function reuseReport(request) {
  if (!request) return [];
  const cause = request.change?.recomputed_tokens ? request.cause : undefined;
  return [reuse(request), cause && h("p", { class: "cause" }, h("bdi", {}, cause))];
}

/** @param {string} whole */
function text(whole, kind = "") {
  const element = h("p", { class: `text ${kind}`, dir: "auto" }, whole.slice(0, CHARACTERS));
  if (whole.length > CHARACTERS) {
    element.append(
      "… ",
      button("Show all", () => element.replaceChildren(whole)),
    );
  }
  return element;
}
