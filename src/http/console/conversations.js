// The list of conversations.

import { importFile } from "./actions.js";
import { call } from "./api.js";
import { detail } from "./detail.js";
import { address, button } from "./dom.js";

/** @type {import("./browser.js").Source} */
export const conversations = {
  screen: "conversations",
  title: "Conversations",
  empty: "None yet. A new chat starts one, and so does a request with a conversation_id.",
  open: detail,

  async list(contains, limit) {
    const page = await call("/list_conversations", { contains, limit, latest_first: true });
    const items = page.conversations.map((it) => ({ ...it, id: it.conversation_id }));
    return { items, hasMore: !!page.next_cursor };
  },

  actions: () => [
    button("New chat", () => location.assign(address("conversations", { id: newName() }))),
    button("Import", importFile),
  ],
};

/** A name for a conversation that the user has not named. */
export function newName() {
  return `chat-${crypto.getRandomValues(new Uint32Array(1))[0].toString(36)}`;
}
