// One conversation or session: its tree, the chosen node's messages, and a chat that goes on there.

import { call } from "./api.js";
import { composer } from "./chat.js";
import { address, fill, h, load, note, toast } from "./dom.js";
import { KEPT } from "./requests.js";
import { transcript } from "./transcript.js";
import { tree } from "./tree.js";

/** @typedef {import("./tree.js").TreeNode} TreeNode */
/** @typedef {import("./api.js").Schemas["RecentRequest"]} RecentRequest */

/**
 * @param {HTMLElement} box @param {import("./browser.js").Source} source @param {string} id
 * @param {string} at The key or the state of the node to show. If there is none such, the head.
 * @param {() => unknown} refreshList
 */
export function detail(box, source, id, at, refreshList) {
  const [actions, nodeHeader] = [h("div", { class: "buttons" }), h("header")];
  const [treeBox, messages] = [h("div", { class: "tree-box" }), h("div", { class: "messages" })];
  const chat = composer(messages, changed);
  const isShown = () => treeBox.isConnected;
  const back = h("a", { class: "back", href: `#${source.screen}` }, `‹ ${source.title}`);
  box.replaceChildren(
    h("header", {}, back, h("h2", {}, h("bdi", {}, id)), actions),
    treeBox,
    h("div", { class: "thread" }, nodeHeader, messages, chat.element),
  );

  /** @type {import("./browser.js").Changed} */
  function changed(message, conversation, key = "") {
    if (message) toast(message);
    refreshList();
    if (!isShown()) return;
    if (!conversation) location.hash = source.screen;
    else if (conversation === id && source.screen === "conversations") refresh(key);
    else location.hash = address("conversations", { id: conversation, at: key });
  }

  /** @param {string} key */
  async function refresh(key) {
    /** @type {ReturnType<typeof tree> | undefined} */
    let drawn;
    async function build() {
      const owner = source.screen === "sessions" ? { session_id: id } : { conversation_id: id };
      const [nodes, { requests }] = await Promise.all([
        source.nodes(id),
        call("/recent_requests", { ...owner, limit: KEPT }),
      ]);
      if (nodes.length === 0) return note("No turns yet.");
      // A restore leaves the same state again, so the oldest request is the one that made it.
      const madeBy = new Map(requests.map((it) => [it.state_id, it]));
      const excerpt = (/** @type {TreeNode} */ node) => source.said(id, node, 2);
      drawn = tree(nodes, excerpt, (node) => select(node, madeBy));
      return drawn.element;
    }
    if (!(await load(treeBox, build, () => refresh(key)))) return;
    fill(actions, drawn && source.actions(id, changed));
    if (drawn) return drawn.choose(key);
    const isNew = source.screen === "conversations";
    const empty = isNew
      ? "Send a message to start this conversation."
      : "This session has no state.";
    fill(nodeHeader, null);
    load(messages, async () => note(empty));
    chat.follow(isNew ? async () => ({ conversation_id: id }) : undefined);
  }

  /** @param {TreeNode} node @param {Map<unknown, RecentRequest>} madeBy */
  function select(node, madeBy) {
    if (isShown()) history.replaceState(null, "", address(source.screen, { id, at: node.key }));
    const { title, facts, fork } = node;
    // An action's button is about to be replaced, and the focus would be lost with it.
    if (nodeHeader.contains(document.activeElement)) treeBox.querySelector("div")?.focus();
    fill(nodeHeader, [
      h("h3", {}, h("bdi", {}, title)),
      !fork && h("div", { class: "buttons" }, source.nodeActions(id, node, changed)),
      h(
        "p",
        { class: "facts muted" },
        facts().map((it) => h("bdi", {}, it)),
      ),
    ]);
    if (fork) {
      const link = h("a", { href: address("conversations", { id: fork }) }, "Open it");
      load(messages, async () => note("This fork is a conversation of its own. ", link));
      chat.follow(undefined);
    } else {
      transcript(messages, (last) => source.said(id, node, last), requestsBehind(node, madeBy));
      // Finding a session's place saves it, which a retry must not do again.
      /** @type {import("./browser.js").Place | undefined} */
      let place;
      chat.follow(async () => (place ??= await source.place(id, node)), title);
    }
  }

  refresh(at).then(() => treeBox.querySelector("[role=tree]") || chat.focus());
}

/**
 * The requests that led to a node, by the index of the message that each one wrote. Retention takes
 * old turns out of the tree, so the requests' own parents are followed too.
 * @param {TreeNode} node @param {Map<unknown, RecentRequest>} madeBy
 */
function requestsBehind(node, madeBy) {
  /** @type {Set<unknown>} */
  const states = new Set();
  for (let at = /** @type {TreeNode | undefined} */ (node); at; at = at.above) states.add(at.state);
  /** @type {Map<unknown, RecentRequest>} */
  const found = new Map();
  for (const state of states) {
    const request = madeBy.get(state);
    if (!request) continue;
    if (!found.has(request.message_count)) found.set(request.message_count, request);
    if (request.parent_state_id) states.add(request.parent_state_id);
  }
  return found;
}
