// Recent requests, and each miss with its two texts side by side.

import { call } from "./api.js";
import { address, button, h, note } from "./dom.js";
import { load } from "./failure.js";
import { count, date, duration, reuse } from "./figures.js";

/** @typedef {import("./api.js").Schemas} Schemas */

const PAGE = 100;
/** The most that the server keeps. */
const KEPT = 1000;

/** @returns {import("./main.js").Screen} */
export function requests() {
  const [box, misses] = [h("div"), h("input", { type: "checkbox", change: refresh })];
  let limit = PAGE;
  function showAll() {
    limit = KEPT;
    refresh();
  }
  async function build() {
    const { requests, causes } = await call("/recent_requests", { limit, misses: misses.checked });
    if (requests.length === 0) {
      const what = misses.checked ? "has missed" : "has finished";
      return note(`No request ${what} lately. This list is in memory, so a restart empties it.`);
    }
    return [
      h("section", { class: "card" }, h("h2", {}, "What broke the cache"), causeList(causes)),
      h("ol", { class: "card requests", "aria-label": "Requests" }, requests.map(row)),
      requests.length === PAGE && limit === PAGE && button("Show older requests", showAll),
    ];
  }
  function refresh() {
    load(box, build);
  }
  refresh();
  const filter = h("label", { class: "check" }, misses, "Only misses");
  const header = h(
    "header",
    {},
    h("h1", {}, "Recent requests"),
    filter,
    button("Refresh", refresh),
  );
  return { element: h("div", { class: "page" }, header, box) };
}

/** @param {Schemas["MissCause"][]} causes */
export function causeList(causes) {
  if (causes.length === 0) return h("p", { class: "muted" }, "Nothing, in the recent requests.");
  const items = causes.map(({ cause, variants, tokens, requests, estimated_seconds: seconds }) => {
    const cost = `${count(tokens, "token")} computed again in ${count(requests, "request")}`;
    return h(
      "li",
      {},
      h("p", {}, h("bdi", {}, cause), variants > 1 && ", and other changes there"),
      h("p", { class: "muted" }, cost, seconds != null && `, an estimated ${duration(seconds)}`),
    );
  });
  return h("ol", { class: "causes" }, items);
}

/** @param {Schemas["RecentRequest"]} request */
function row(request) {
  const { conversation_id, session_id, state_id, timings, cause, change } = request;
  const [screen, id] = conversation_id
    ? ["conversations", conversation_id]
    : ["sessions", session_id];
  const owner = id
    ? h("a", { href: address(screen, { id, at: state_id ?? "" }) }, h("bdi", {}, id))
    : h("bdi", { class: "muted" }, request.rid);
  const facts = [
    date(request.timestamp),
    `first token after ${duration((timings.wait_ms + timings.prompt_ms) / 1000)}`,
    `${count(request.generated_tokens, "token")} generated`,
  ];
  return h(
    "li",
    {},
    h("header", {}, owner, h("span", { class: "muted" }, facts.join(" · "))),
    reuse(request),
    cause && h("p", { class: "cause" }, h("bdi", {}, cause)),
    change && difference(change),
  );
}

/** @param {Schemas["PromptChange"]} change */
function difference({ stored, sent, before, was, now, role, index }) {
  if (stored == null || sent == null) {
    return h(
      "p",
      { class: "muted" },
      "The texts are not shown, since the store does not hold both.",
    );
  }
  const place = index == null ? role : `message ${index}, ${role}`;
  /** @param {string} title @param {string} text @param {HTMLElement} changed */
  function side(title, text, changed) {
    const after = text.slice(`${before}${changed.textContent}`.length);
    const caption = h("figcaption", {}, `${title} (${place})`);
    return h("figure", {}, caption, h("pre", {}, before, changed, after));
  }
  const sides = [side("Stored", stored, h("del", {}, was)), side("Sent", sent, h("ins", {}, now))];
  return h("div", { class: "difference" }, sides);
}
