// Conversations: their snapshots as nodes, and what can be done with them.

import { call, Refusal, send } from "./api.js";
import { ask, button, h, toast } from "./dom.js";
import { bytes, count, date } from "./figures.js";

/** @typedef {import("./tree.js").TreeNode} TreeNode */
/** @typedef {import("./browser.js").Changed} Changed */

/** @type {import("./browser.js").Source} */
export const conversations = {
  screen: "conversations",
  title: "Conversations",
  empty: "None yet. A new chat starts one, and so does a request with a conversation_id.",
  hasFilter: true,

  async list(prefix, cursor) {
    const page = await call("/list_conversations", { prefix, cursor, limit: 100 });
    const items = page.conversations.map((it) => ({
      id: it.conversation_id,
      facts: `${count(it.snapshot_count, "snapshot")} · ${count(it.token_count, "token")}`,
    }));
    return { items, next: page.next_cursor };
  },

  async nodes(conversation_id) {
    const request = { conversation_id, limit: 10_000 };
    let page = await call("/list_snapshots", { ...request, forks: true });
    const [nodes, forks] = [page.snapshots.map(listedNode), page.forks ?? []];
    while (page.next_cursor) {
      page = await call("/list_snapshots", { ...request, cursor: page.next_cursor });
      nodes.push(...page.snapshots.map(listedNode));
    }
    if (!nodes.some((it) => it.isDefault)) nodes.push(...(await unlistedHead(conversation_id)));
    return nodes.concat(forks.map(forkNode));
  },

  said: (id, node, last) => call("/get_messages", { ...select(id, node), last }),

  place: async (conversation_id, { state, selector }) => ({
    conversation_id,
    state_id: state,
    branch_name: selector?.branch_name,
  }),

  actions: (id, changed) => [
    button("Export all", () => download({ conversation_id: id }, id)),
    button("Delete conversation", () => deleteAll(id, changed)),
  ],

  nodeActions: (id, node, changed) => [
    button("Save", () => save(id, node, changed)),
    button("Fork", () => fork(id, node, changed)),
    button("Restore", () => restore(id, node, changed)),
    button("Export", () => download(select(id, node), `${id} ${node.title}`)),
    button("Delete", () => deleteOne(id, node, changed)),
  ],
};

/** @param {{turn_number?: number | null, branch_name?: string | null}} selector */
export function titleOf({ turn_number, branch_name }) {
  return branch_name == null ? `turn ${turn_number}` : `branch ${branch_name}`;
}

/** @param {import("./api.js").Schemas["SnapshotRecord"]} record @returns {TreeNode} */
function listedNode(record) {
  const { turn_number, branch_name, parent_snapshot: parent, expires_at, metadata } = record;
  const facts = () => [
    record.snapshot_id,
    date(record.timestamp),
    record.tier === "none" ? "text only" : `${bytes(record.size_bytes)}, ${record.tier}`,
    parent ? `after ${parent}` : "",
    expires_at ? `expires ${date(Date.parse(expires_at) / 1000 || Infinity)}` : "",
    metadata ? JSON.stringify(metadata) : "",
  ];
  return {
    key: titleOf(record),
    title: titleOf(record),
    name: record.snapshot_id,
    parent,
    marks: [record.head ? "head" : "", record.saved ? "saved" : ""].filter(Boolean),
    facts: () => facts().filter(Boolean),
    isDefault: record.head,
    state: record.state_id,
    tokens: record.token_count,
    selector: { turn_number, branch_name },
  };
}

/** Policy may not have listed the latest turn. @param {string} conversation_id */
async function unlistedHead(conversation_id) {
  try {
    const head = await call("/get_snapshot_info", { conversation_id, head: true });
    const node = listedNode(head.metadata);
    return [{ ...node, key: head.state_id, title: "unlisted turn", selector: undefined }];
  } catch (error) {
    if (error instanceof Refusal && error.status === 404) return [];
    throw error;
  }
}

/** @param {import("./api.js").Schemas["Fork"]} fork @returns {TreeNode} */
function forkNode({ conversation_id: fork, parent_snapshot: parent }) {
  return { key: `fork ${fork}`, title: fork, parent, fork, marks: ["fork"], facts: () => [] };
}

/** With the state too, so that a name that has moved since the tree was drawn is not acted on.
 * @param {string} conversation_id @param {TreeNode} node */
function select(conversation_id, node) {
  return { conversation_id, state_id: node.state, ...node.selector };
}

/** @param {string} id @param {TreeNode} node @param {Changed} changed */
function save(id, node, changed) {
  const label = h("input", { maxlength: "1024" });
  const text = "A saved snapshot stays until you delete it. Retention removes the others in time.";
  const fields = [h("label", {}, "Label (optional)", label)];
  ask({ title: `Save ${node.title}`, text, verb: "Save", fields }, async () => {
    // A save replaces what its name has, so this first makes sure that the name has not moved.
    await call("/get_messages", { ...select(id, node), last: 0 });
    const saved = await call("/save_snapshot", { ...select(id, node), snapshot_id: label.value });
    changed(`Saved ${titleOf(saved)}.`, id, titleOf(saved));
  });
}

/** @param {string} id @param {TreeNode} node @param {Changed} changed */
function fork(id, node, changed) {
  const kinds = ["A branch of this conversation", "A new conversation"];
  const kind = h("select", {}, ...kinds.map((it) => h("option", {}, it)));
  const name = h("input", { required: true, maxlength: "255", autofocus: true });
  const text = "A fork shares this state, so nothing is copied or computed.";
  const fields = [h("label", {}, "Name", name), h("label", {}, "Fork to", kind)];
  ask({ title: `Fork ${node.title}`, text, verb: "Fork", fields }, async () => {
    const to = { [kind.selectedIndex === 0 ? "to_branch_name" : "to_conversation_id"]: name.value };
    const { metadata } = await call("/fork_snapshot", { ...select(id, node), ...to });
    changed(`Forked ${node.title}.`, metadata.conversation_id, titleOf(metadata));
  });
}

/** @param {string} id @param {TreeNode} node @param {Changed} changed */
function restore(id, node, changed) {
  const text =
    "It becomes the head, so the next append of any client follows it. Later turns stay.";
  ask({ title: `Restore ${node.title}`, text, verb: "Restore" }, async () => {
    await call("/restore_snapshot", select(id, node));
    changed(`Restored ${node.title}.`, id, node.key);
  });
}

/** @param {string} id @param {TreeNode} node @param {Changed} changed */
function deleteOne(id, node, changed) {
  const text = "This cannot be undone. Later turns and forks keep the messages that they share.";
  ask({ title: `Delete ${node.title}?`, text, verb: "Delete" }, async () => {
    await call("/delete_snapshot", select(id, node));
    changed(`Deleted ${node.title}.`, id, node.above?.key);
  });
}

/** @param {string} conversation_id @param {Changed} changed */
function deleteAll(conversation_id, changed) {
  const text = "Its messages and snapshots go, saves too. This cannot be undone. Its forks stay.";
  ask({ title: `Delete ${conversation_id}?`, text, verb: "Delete" }, async () => {
    await call("/delete_conversation", { conversation_id });
    changed("Deleted the conversation.");
  });
}

/** A plain link could not carry the key.
 * @param {import("./api.js").Body<"/export_snapshot">} body @param {string} name */
async function download(body, name) {
  toast("Exporting…");
  try {
    const file = await (await send("/export_snapshot", { body })).blob();
    const href = URL.createObjectURL(file);
    h("a", { href, download: `${name}.export` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    toast(`Exported ${bytes(file.size)}.`);
  } catch (error) {
    toast(`The export failed: ${error instanceof Error ? error.message : error}`);
  }
}
