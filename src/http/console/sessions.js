// Sessions: the cached states of an agent's run. They have no names, so a state is saved into a
// conversation before it can be continued, restored or exported.

import { call } from "./api.js";
import { titleOf } from "./conversations.js";
import { ask, button, h, newName } from "./dom.js";
import { count, date } from "./figures.js";

const PAGE = 100;
/** The limits of the two listings. */
const [MOST_SESSIONS, MOST_STATES] = [10_000, 1000];

/** @type {import("./browser.js").Source} */
export const sessions = {
  screen: "sessions",
  title: "Sessions",
  empty: "None yet. Coding agents label their requests with one, and so does a prompt_cache_key.",
  hasFilter: false,

  // The route has no cursor, so each page asks for a longer list.
  async list(_, cursor) {
    const shown = Number(cursor ?? 0);
    const limit = Math.min(MOST_SESSIONS, Math.max(PAGE, 2 * shown));
    const { sessions } = await call("/list_sessions", { limit });
    const items = sessions.slice(shown).map((it) => ({
      id: it.session_id,
      facts: `${count(it.state_count, "state")} · ${count(it.token_count, "token")}`,
    }));
    return { items, next: sessions.length === limit && limit < MOST_SESSIONS ? `${limit}` : null };
  },

  async nodes(session_id) {
    const { states } = await call("/list_session_states", { session_id, limit: MOST_STATES });
    const longest = Math.max(...states.map((it) => it.token_count));
    return states.reverse().map(({ state_id: state, parent_state_id, token_count, timestamp }) => ({
      key: state,
      name: state,
      parent: parent_state_id,
      title: `state ${state.slice(0, 8)}`,
      marks: [],
      facts: () => [state, `last used ${date(timestamp)}`],
      isDefault: token_count === longest,
      state,
      tokens: token_count,
    }));
  },

  said: (session_id, { state }, last) =>
    call("/get_session_messages", { session_id, state_id: state, last }),

  async place(session_id, { state }) {
    const request = { session_id, state_id: state, conversation_id: newName() };
    const { conversation_id, state_id } = await call("/save_snapshot", request);
    return { conversation_id, state_id };
  },

  actions: (session_id, changed) => [
    button("Delete session", () => {
      const text = "Its cached states and stored responses go. What was saved from it stays.";
      ask({ title: `Delete ${session_id}?`, text, verb: "Delete" }, async () => {
        await call("/delete_session", { session_id });
        changed("Deleted the session.");
      });
    }),
  ],

  nodeActions: (session_id, { state, title }, changed) => [
    button("Save as a conversation", () => {
      const name = h("input", { required: true, maxlength: "255", value: session_id });
      const text = "There it outlasts the session, and can be forked, restored and exported.";
      const fields = [h("label", {}, "Conversation", name)];
      ask({ title: `Save ${title}`, text, verb: "Save", fields }, async () => {
        const request = { session_id, state_id: state, conversation_id: name.value };
        const saved = await call("/save_snapshot", request);
        changed(`Saved as ${titleOf(saved)}.`, saved.conversation_id, titleOf(saved));
      });
    }),
  ],
};
