// The screen of conversations, or of sessions: a list, and the chosen one beside it.

import { address, arrowsAmong, button, h, note, poll, redraw } from "./dom.js";
import { failure } from "./failure.js";
import { ago, date } from "./figures.js";
import { recall, remember } from "./memory.js";

/** @typedef {{id: string, timestamp: number, excerpt: string}} Item */
/**
 * What differs between conversations and sessions.
 * @typedef {object} Source
 * @property {"conversations" | "sessions"} screen
 * @property {string} title
 * @property {string} empty What to say when there are none.
 * @property {(contains: string, limit: number) => Promise<{items: Item[], hasMore: boolean}>} list The latest first.
 * @property {() => HTMLElement[]} actions
 * @property {(box: HTMLElement, source: Source, id: string, at: string, refreshList: () => unknown) => void} open
 *   Shows one in `box`, at the node with that key if it has one.
 */

const PAGE = 100;
/** The most that the server lists at once. */
const MOST = 10_000;
/** A search makes the server read every name, so it waits for a pause in the typing. */
const TYPING_MS = 150;

/** @param {Source} source @returns {import("./main.js").Screen} */
export function browser(source) {
  /** Each read takes the list from its top, so no row can come twice. @type {{search: string, limit: number}} */
  let query = recall(source.screen) ?? { search: "", limit: PAGE };
  let id = "";
  let typing = 0;
  let reads = 0;

  const words = { placeholder: "Search names", "aria-label": "Search names" };
  const search = h("input", {
    type: "search",
    maxlength: "255",
    value: query.search,
    ...words,
    input: typed,
  });
  const list = h("div", { class: "scroll", keydown: arrowsAmong("a") }, note("Loading…"));
  const chosen = h("section", { class: "detail" });
  const header = h(
    "header",
    {},
    h("h1", {}, source.title),
    h("div", { class: "buttons" }, source.actions()),
    search,
  );
  const element = h("div", { class: "browser" }, h("aside", {}, header, list), chosen);
  const links = () => [...list.querySelectorAll("a")];

  function typed() {
    clearTimeout(typing);
    typing = window.setTimeout(() => ask({ search: search.value.trim(), limit: PAGE }), TYPING_MS);
  }

  /** @param {typeof query} next */
  function ask(next) {
    query = next;
    remember(source.screen, query);
    return refresh();
  }

  async function showMore() {
    const shown = links().length;
    await ask({ ...query, limit: Math.min(MOST, query.limit + PAGE) });
    links()[shown]?.focus();
  }

  async function refresh() {
    const read = ++reads;
    const [outcome] = await Promise.allSettled([source.list(query.search, query.limit)]);
    if (read !== reads) return;
    if (outcome.status === "rejected") {
      return redraw(list, String(outcome.reason), () => failure(outcome.reason, refresh));
    }
    const { items, hasMore } = outcome.value;
    const focused = links().find((link) => link === document.activeElement)?.dataset.id;
    const times = items.map((item) => ago(item.timestamp));
    redraw(list, [items, times, hasMore, query.search], () => rows(items, hasMore));
    links()
      .find((link) => link.dataset.id === focused)
      ?.focus({ preventScroll: true });
    markChosen();
  }

  /** @param {Item[]} items @param {boolean} hasMore */
  function rows(items, hasMore) {
    if (items.length === 0) return note(query.search ? "No name has that in it." : source.empty);
    const more =
      query.limit < MOST ? button("Show more", showMore) : note("Search for older ones.");
    return [...items.map(row), hasMore && h("div", { class: "more" }, more)];
  }

  /** @param {Item} item */
  function row({ id, timestamp, excerpt }) {
    return h(
      "a",
      { class: "item", href: address(source.screen, { id }), "data-id": id },
      h("bdi", {}, id),
      h("span", { class: "muted", title: date(timestamp) }, ago(timestamp)),
      h("bdi", { class: "excerpt muted" }, excerpt),
    );
  }

  /** The list is one stop for the Tab key, and the arrow keys move within it. */
  function markChosen() {
    const all = links();
    const current = all.find((link) => link.dataset.id === id);
    for (const link of all) {
      link.ariaCurrent = link === current ? "true" : null;
      link.tabIndex = link === (current ?? all[0]) ? 0 : -1;
    }
  }

  /** @param {URLSearchParams} parameters */
  function show(parameters) {
    id = parameters.get("id") ?? "";
    element.classList.toggle("has-choice", id !== "");
    markChosen();
    if (id) source.open(chosen, source, id, parameters.get("at") ?? "", refresh);
    else chosen.replaceChildren(note("Choose one to see its tree and its messages."));
    // Whatever led here may have made or deleted one.
    if (!id || !links().some((link) => link.dataset.id === id)) refresh();
  }

  poll(list, refresh);
  return { element, show };
}
