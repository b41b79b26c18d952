// The screen of conversations, or of sessions: a list, and the chosen one beside it.

import { detail } from "./detail.js";
import { address, button, failure, h, load, note } from "./dom.js";

/** @typedef {import("./tree.js").TreeNode} TreeNode */
/** @typedef {Pick<import("./api.js").Schemas["Messages"], "messages" | "text" | "message_count" | "tools">} Said */
/** @typedef {{conversation_id: string, state_id?: string, branch_name?: string | null}} Place */
/**
 * Says that something changed on the server, and which node to show now. With no `id`, it is gone.
 * @typedef {(message: string, id?: string, at?: string) => void} Changed
 */
/**
 * What differs between conversations and sessions.
 * @typedef {object} Source
 * @property {"conversations" | "sessions"} screen
 * @property {string} title
 * @property {string} empty What to say when there are none.
 * @property {boolean} hasFilter
 * @property {(prefix: string, cursor?: string) => Promise<{items: {id: string, facts: string}[], next?: string | null}>} list
 * @property {(id: string) => Promise<TreeNode[]>} nodes
 * @property {(id: string, node: TreeNode, last: number) => Promise<Said>} said
 * @property {(id: string, node: TreeNode) => Promise<Place>} place Where a chat goes on from a node.
 * @property {(id: string, changed: Changed) => HTMLElement[]} actions
 * @property {(id: string, node: TreeNode, changed: Changed) => HTMLElement[]} nodeActions
 */

/** @param {Source} source @returns {import("./main.js").Screen} */
export function browser(source) {
  const [list, chosen] = [h("div", { class: "scroll" }), h("section", { class: "detail" })];
  const words = { placeholder: "Name starts with", "aria-label": "Name starts with" };
  const filter = h("input", { type: "search", maxlength: "255", ...words, input: () => refresh() });
  const heading = h("h1", {}, source.title);
  const aside = h("aside", {}, h("header", {}, heading, source.hasFilter && filter), list);
  const element = h("div", { class: "browser" }, aside, chosen);
  let id = "";

  /** @param {string} [cursor] @returns {Promise<HTMLElement[]>} */
  async function page(cursor) {
    const { items, next } = await source.list(filter.value, cursor);
    const links = items.map(({ id, facts }) => {
      const attributes = { class: "item", href: address(source.screen, { id }), "data-id": id };
      return h("a", attributes, h("bdi", {}, id), h("span", { class: "muted" }, facts));
    });
    return next ? [...links, more(next)] : links;
  }

  /** @param {string} cursor */
  function more(cursor) {
    const box = h("div", { class: "more" }, button("Show more", extend));
    async function extend() {
      try {
        const rows = await page(cursor);
        box.replaceWith(...rows);
        rows[0]?.focus();
      } catch (error) {
        box.replaceChildren(failure(error, extend));
      }
    }
    return box;
  }

  async function refresh() {
    const none = () => note(filter.value ? "No name starts so." : source.empty);
    await load(list, () => page().then((rows) => (rows.length > 0 ? rows : none())));
    markChosen();
  }

  function markChosen() {
    for (const link of list.querySelectorAll("a")) {
      link.ariaCurrent = link.dataset.id === id ? "true" : null;
    }
  }

  /** @param {URLSearchParams} parameters */
  function show(parameters) {
    id = parameters.get("id") ?? "";
    element.classList.toggle("has-choice", id !== "");
    markChosen();
    if (id) detail(chosen, source, id, parameters.get("at") ?? "", refresh);
    else chosen.replaceChildren(note("Choose one to see its tree and its messages."));
  }

  refresh();
  return { element, show };
}
