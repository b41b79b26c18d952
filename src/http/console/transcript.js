// A state's messages. Only the last ones are fetched, and a long one is cut, until more is asked for.

import { button, h, load, note } from "./dom.js";
import { count, reuse } from "./figures.js";

/** @typedef {import("./api.js").Schemas} Schemas */

const MESSAGES = 40;
const CHARACTERS = 1500;

/**
 * @param {HTMLElement} box @param {(last: number) => Promise<import("./browser.js").Said>} read
 * @param {Map<unknown, Schemas["RecentRequest"]>} requests By the index of the message that each wrote.
 */
export async function transcript(box, read, requests, last = MESSAGES) {
  const fromEnd = last > MESSAGES ? box.scrollHeight - box.scrollTop : 0;
  async function build() {
    const { messages, message_count, text, tools } = await read(last);
    if (!messages) return message({ role: "text", content: text ?? "" }, requests.get(null));
    const first = (message_count ?? 0) - messages.length;
    const showEarlier = () => transcript(box, read, requests, last * 5);
    return [
      first > 0 && button(`Show earlier messages (${count(first, "more message")})`, showEarlier),
      first === 0 &&
        !!tools?.length &&
        note(`The model was offered ${count(tools.length, "tool")}.`),
      ...messages.map((it, index) => message(it, requests.get(first + index))),
    ];
  }
  if (await load(box, build)) box.scrollTop = box.scrollHeight - fromEnd;
}

/** @param {Schemas["StoredMessage"]} said @param {Schemas["RecentRequest"]} [request] */
export function message({ role, name, content, reasoning_content, tool_calls = [] }, request) {
  return h(
    "article",
    { "data-role": role },
    h("h4", {}, role, name && h("bdi", {}, name)),
    reasoning_content &&
      h("details", {}, h("summary", {}, "Reasoning"), text(reasoning_content, "muted")),
    content != null && text(content),
    tool_calls.map((it) => text(`${it.function.name}(${it.function.arguments})`, "call")),
    request && reuse(request),
    !!request?.change?.recomputed_tokens && h("p", { class: "cause" }, h("bdi", {}, request.cause)),
  );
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
