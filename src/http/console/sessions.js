// Sessions: the cached states of an agent's run. They are only read here. To go on from a state,
// the user saves it as a conversation.

import { NAME_IS_TAKEN } from "./actions.js";
import { call } from "./api.js";
import { ask } from "./dialog.js";
import { address, button, fill, h, note, poll, redraw, toast } from "./dom.js";
import { load } from "./failure.js";
import { date } from "./figures.js";
import { frame } from "./frame.js";
import { MESSAGES, reuseReport, transcript } from "./transcript.js";

/** @typedef {import("./api.js").Schemas} Schemas */

/** The most that the server lists of a session's states, and keeps of recent requests. */
const LISTED = 1000;

/** @type {import("./browser.js").Source} */
export const sessions = {
  screen: "sessions",
  title: "Sessions",
  empty: "None yet. Coding agents label their requests with one, and so does a prompt_cache_key.",
  actions: () => [],
  open,

  async list(contains, limit) {
    const { sessions } = await call("/list_sessions", { contains, limit });
    const items = sessions.map((it) => ({ ...it, id: it.session_id }));
    return { items, hasMore: items.length === limit };
  },
};

/** @type {import("./browser.js").Source["open"]} */
function open(box, source, session_id, at) {
  const view = frame(box, source, session_id, choose);
  /** @type {Schemas["CachedState"][]} */
  let states = [];
  /** @type {import("./tree.js").TreeNode[]} */
  let nodes = [];
  let chosen = "";

  async function refresh() {
    try {
      const listed = await call("/list_session_states", { session_id, limit: LISTED });
      if (!view.thread.isConnected) return;
      view.showError(undefined, refresh);
      states = listed.states.reverse();
    } catch (error) {
      return view.showError(error, refresh);
    }
    nodes = states.map(stateNode);
    redraw(
      view.actions,
      states.length > 0,
      () => states.length > 0 && button("Delete session", () => deleteSession(session_id)),
    );
    const [longest] = states.toSorted((a, b) => b.token_count - a.token_count);
    const wanted = states.find(({ state_id }) => state_id === (chosen || at));
    choose((wanted ?? longest)?.state_id ?? "");
  }

  /** @param {string} key */
  function choose(key) {
    const state = states.find(({ state_id }) => state_id === key);
    view.showTree(nodes, key);
    const heading = state && {
      title: titleOf(key),
      facts: [key, `last used ${date(state.timestamp)}`],
    };
    view.showNode(heading, () => [button("Save as a conversation", () => save(session_id, key))]);
    if (!state) fill(view.transcript, note("This session has no state."));
    else if (key !== chosen) showMessages(key, MESSAGES);
    chosen = key;
  }

  /** @param {string} state_id @param {number} last */
  async function showMessages(state_id, last) {
    const fromEnd = last > MESSAGES ? view.messages.scrollHeight - view.messages.scrollTop : 0;
    async function build() {
      const [said, { requests }] = await Promise.all([
        call("/get_session_messages", { session_id, state_id, last }),
        call("/recent_requests", { session_id, limit: LISTED }),
      ]);
      const behind = requestsBehind(state_id, requests);
      const showEarlier = () => showMessages(state_id, last * 5);
      return transcript(said, showEarlier, (_, index) => reuseReport(behind.get(index)));
    }
    if (await load(view.transcript, build))
      view.messages.scrollTop = view.messages.scrollHeight - fromEnd;
  }

  refresh().then(() => document.activeElement?.matches("input") || view.focusTree());
  poll(view.thread, refresh);
}

/** @param {string} state */
function titleOf(state) {
  return `state ${state.slice(0, 8)}`;
}

/** @param {Schemas["CachedState"]} state @returns {import("./tree.js").TreeNode} */
function stateNode({ state_id: key, parent_state_id: parent, token_count: tokens, excerpt }) {
  return { key, parent, title: titleOf(key), excerpt, marks: [], tokens };
}

/**
 * The requests that led to a state, by the index of the message that each one wrote.
 * @param {string} state @param {Schemas["RecentRequest"][]} requests
 */
function requestsBehind(state, requests) {
  const madeBy = new Map(requests.map((request) => [request.state_id ?? "", request]));
  /** @type {Map<number | null, Schemas["RecentRequest"]>} */
  const found = new Map();
  let request = madeBy.get(state);
  while (request && !found.has(request.message_count ?? null)) {
    found.set(request.message_count ?? null, request);
    request = request.parent_state_id ? madeBy.get(request.parent_state_id) : undefined;
  }
  return found;
}

/** @param {string} session_id @param {string} state_id */
function save(session_id, state_id) {
  const name = h("input", { required: true, maxlength: "255", value: session_id });
  const title = `Save ${titleOf(state_id)}`;
  const text = "There it outlasts the session, and can be continued, forked and exported.";
  const fields = [h("label", {}, "Name of the new conversation", name)];
  ask({ title, text, verb: "Save", fields, conflict: NAME_IS_TAKEN }, async () => {
    const request = { session_id, state_id, conversation_id: name.value, if_new: true };
    const { conversation_id: id, expires_at } = await call("/save_snapshot", request);
    const expiry = expires_at ? ` The save expires ${date(Date.parse(expires_at) / 1000)}.` : "";
    toast(`Saved as a conversation.${expiry}`);
    location.hash = address("conversations", { id });
  });
}

/** @param {string} session_id */
function deleteSession(session_id) {
  const text = "Its cached states and stored responses go. What was saved from it stays.";
  ask({ title: `Delete ${session_id}?`, text, verb: "Delete" }, async () => {
    await call("/delete_session", { session_id });
    toast("Deleted the session.");
    location.replace("#sessions");
  });
}
