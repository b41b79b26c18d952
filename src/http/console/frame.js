// The layout that a conversation and a session share: a tree, and the chosen node's messages.

import { address, arrowsAmong, h, redraw } from "./dom.js";
import { failure } from "./failure.js";
import { tree } from "./tree.js";

/** @typedef {import("./dom.js").Child} Child */

/** How near the end of the messages a reader must be for new text to scroll them, in pixels. */
const NEAR_END = 40;

/**
 * @param {HTMLElement} box @param {import("./browser.js").Source} source @param {string} id
 * @param {(key: string) => void} onChoice
 */
export function frame(box, source, id, onChoice) {
  const nodes = tree(onChoice);
  const actions = h("div", { class: "buttons" });
  const problem = h("div", { class: "problem" });
  const header = h("header");
  const transcript = h("div", { class: "transcript", keydown: arrowsAmong(".steps button") });
  const messages = h("div", { class: "messages" }, transcript);
  const thread = h("div", { class: "thread" }, header, problem, messages);
  const back = h(
    "a",
    { class: "back", href: `#${source.screen}`, "aria-label": `All ${source.screen}` },
    "‹",
  );
  const treeBox = h("div", { class: "tree-box" }, nodes.element);
  box.replaceChildren(
    h("header", {}, back, h("h2", {}, h("bdi", {}, id)), actions),
    treeBox,
    thread,
  );
  let shownKey = "";

  return {
    actions,
    messages,
    transcript,
    thread,
    focusTree: () => nodes.element.focus(),

    /** @param {import("./tree.js").TreeNode[]} all @param {string} key */
    showTree(all, key) {
      box.classList.toggle("is-empty", all.length === 0);
      nodes.show(all, key);
      const here = address(source.screen, key ? { id, at: key } : { id });
      if (key !== shownKey) history.replaceState({ isMirror: true }, "", here);
      shownKey = key;
    },

    /** @param {{title: string, facts: string[]} | undefined} node @param {() => Child[]} buttons */
    showNode(node, buttons) {
      const hadFocus = header.contains(document.activeElement);
      redraw(
        header,
        [shownKey, node],
        () =>
          node && [
            h("h3", {}, h("bdi", {}, node.title)),
            h("div", { class: "buttons" }, buttons()),
            h(
              "p",
              { class: "facts muted" },
              node.facts.map((fact) => h("bdi", {}, fact)),
            ),
          ],
      );
      if (hadFocus && !header.contains(document.activeElement)) nodes.element.focus();
    },

    /** @param {unknown} error @param {() => unknown} retry */
    showError(error, retry) {
      redraw(problem, String(error), () => !!error && failure(error, retry));
    },

    /**
     * Changes the messages. A reader at their end stays there, and so does one above whom more appear.
     * @param {() => "end" | "earlier" | undefined} change Says where to scroll, if it knows.
     */
    scrolling(change) {
      const fromEnd = messages.scrollHeight - messages.scrollTop;
      const isAtEnd = fromEnd - messages.clientHeight < NEAR_END;
      const wanted = change();
      if (wanted === "earlier") messages.scrollTop = messages.scrollHeight - fromEnd;
      else if (wanted === "end" || isAtEnd) messages.scrollTop = messages.scrollHeight;
    },
  };
}
