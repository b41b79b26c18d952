// The box that sends a message. The server holds the history, so only the new message is sent.

import { chat } from "./api.js";
import { button, failure, h } from "./dom.js";
import { message } from "./transcript.js";

/** @typedef {() => Promise<import("./browser.js").Place>} Target */

const MAX_TOKENS = 1024;

/** @param {HTMLElement} messages @param {import("./browser.js").Changed} changed */
export function composer(messages, changed) {
  const words = { placeholder: "System prompt (optional)", "aria-label": "System prompt" };
  const system = h("textarea", { rows: "1", ...words });
  const input = h("textarea", { rows: "2", required: true, "aria-label": "Message", keydown });
  const [problem, send] = [h("div"), h("button", { class: "primary" }, "Send")];
  const stop = button("Stop", () => running?.abort());
  const form = h("form", { submit }, system, input, send, stop);
  const element = h("div", { class: "composer", hidden: true }, problem, form);
  /** @type {Target | undefined} */
  let target;
  /** @type {AbortController | undefined} */
  let running;
  stop.hidden = true;

  /** @param {KeyboardEvent} event */
  function keydown(event) {
    if (event.key === "Escape") running?.abort();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  }

  /** @param {Event} event */
  async function submit(event) {
    event.preventDefault();
    if (running || !target) return;
    const content = input.value;
    const [asked, reply] = [message({ role: "user", content }), message({ role: "assistant" })];
    running = new AbortController();
    [send.hidden, stop.hidden, input.value, reply.ariaBusy] = [true, false, "", "true"];
    problem.replaceChildren();
    messages.append(asked, reply);
    messages.scrollTop = messages.scrollHeight;
    try {
      const place = await target();
      const state = await stream(place, content, reply, running.signal);
      // The next message may come before the tree has been drawn again.
      if (state) target = async () => ({ ...place, state_id: state });
      changed(state ? "" : "The store could not record this turn.", place.conversation_id, state);
    } catch (error) {
      // The turn was not recorded, so the message goes back to be sent again.
      asked.remove();
      reply.remove();
      input.value = [content, input.value].filter(Boolean).join("\n");
      if (!running.signal.aborted) problem.append(failure(error, () => form.requestSubmit()));
    }
    if (form.contains(document.activeElement)) input.focus();
    [send.hidden, stop.hidden, running] = [false, true, undefined];
  }

  /**
   * Gives the state that the turn ended with.
   * @param {import("./browser.js").Place} place @param {string} content
   * @param {HTMLElement} reply @param {AbortSignal} signal
   */
  async function stream(place, content, reply, signal) {
    const [reasoning, text] = [h("p", { class: "text muted" }), h("p", { class: "text" })];
    reply.append(reasoning, text);
    const prompt = place.state_id ? "" : system.value;
    /** @type {import("./api.js").Body<"/v1/chat/completions">} */
    const request = {
      ...place,
      if_state: place.branch_name && place.state_id,
      history: place.state_id ? "append" : "full",
      messages: [{ role: "user", content }],
      max_tokens: MAX_TOKENS,
      truncation: "auto",
    };
    if (prompt) request.messages?.unshift({ role: "system", content: prompt });
    const last = await chat(request, signal, (delta) => {
      const isAtEnd = messages.scrollHeight - messages.scrollTop - messages.clientHeight < 40;
      if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
      if (delta.content) text.append(delta.content);
      if (isAtEnd) messages.scrollTop = messages.scrollHeight;
    });
    return last.state_id ?? undefined;
  }

  /** @param {Target | undefined} next @param {string} [title] Of the node. A new chat has none. */
  function follow(next, title) {
    [target, element.hidden, system.hidden] = [next, !next, title !== undefined];
    input.placeholder = title ? `Continue from ${title}` : "Message";
  }

  return { element, follow, focus: () => input.focus() };
}
