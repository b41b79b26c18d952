// What can be done with a conversation and its turns. A turn is always named by its state, which
// no other client's change can move.

import { call, send } from "./api.js";
import { ask } from "./dialog.js";
import { address, button, h, toast } from "./dom.js";
import { explain } from "./failure.js";
import { bytes, count, date } from "./figures.js";

/** @typedef {import("./conversation.js").Conversation} Conversation */
/** @typedef {import("./conversation.js").Turn} Turn */

export const NAME_IS_TAKEN = "That name is taken. Choose another.";

/** @param {Conversation} conversation */
export function conversationActions(conversation) {
  return [
    button("Export all", () => download({ conversation_id: conversation.id }, conversation.id)),
    button("Delete conversation", () => deleteAll(conversation)),
  ];
}

/** For the turn in view. @param {Conversation} conversation */
export function turnActions(conversation) {
  const { id, turn } = conversation;
  if (!turn) return [];
  const name = `${id} turn ${turn.turn_number}`;
  return [
    button("Save", () => save(conversation, turn)),
    button("Fork", () => fork(conversation, turn)),
    !turn.head && button("Make head", () => makeHead(conversation, turn)),
    button("Export", () => download(select(conversation, turn), name)),
    button("Delete", () => deleteTurn(conversation, turn)),
  ];
}

/** @param {Conversation} conversation @param {Turn} turn */
function select({ id }, { state_id }) {
  return { conversation_id: id, state_id };
}

/** @param {Conversation} conversation @param {Turn} turn */
function save(conversation, turn) {
  const label = h("input", { maxlength: "1024" });
  const hours = h("input", { type: "number", min: "0.001", step: "any" });
  const text =
    "A save keeps this turn's computed state until it expires or is deleted. Without a time " +
    "here, it keeps the expiry that it has, or else gets the server's default.";
  const fields = [
    h("label", {}, "Label (optional)", label),
    h("label", {}, "Expires after, in hours (optional)", hours),
  ];
  ask({ title: `Save turn ${turn.turn_number}`, text, verb: "Save", fields }, async () => {
    const which = select(conversation, turn);
    // A save replaces the expiry, so the one that it has is sent again.
    const { expires_at } = await call("/get_messages", { ...which, last: 0 });
    const left = expires_at ? Math.max(1, (Date.parse(expires_at) - Date.now()) / 1000) : undefined;
    const ttl_seconds = hours.value ? hours.valueAsNumber * 3600 : left;
    const saved = await call("/save_snapshot", { ...which, snapshot_id: label.value, ttl_seconds });
    const life = saved.expires_at
      ? `It expires ${date(Date.parse(saved.expires_at) / 1000 || Infinity)}.`
      : "It stays until you delete it.";
    toast(`Saved turn ${saved.turn_number}. ${life}`);
    await conversation.refresh();
  });
}

/** @param {Conversation} conversation @param {Turn} turn */
function fork(conversation, turn) {
  const kinds = ["A branch of this conversation", "A new conversation"];
  const kind = h("select", {}, ...kinds.map((it) => h("option", {}, it)));
  const name = h("input", { required: true, maxlength: "255", autofocus: true });
  const title = `Fork turn ${turn.turn_number}`;
  const text = "A fork shares this state, so nothing is copied or computed.";
  const fields = [h("label", {}, "Name", name), h("label", {}, "Fork to", kind)];
  ask({ title, text, verb: "Fork", fields, conflict: NAME_IS_TAKEN }, async () => {
    const which = select(conversation, turn);
    if (kind.selectedIndex === 0) {
      await call("/fork_snapshot", { ...which, to_branch_name: name.value });
      await conversation.refresh(turn.state_id, `branch ${name.value}`);
    } else {
      await call("/fork_snapshot", { ...which, to_conversation_id: name.value, if_new: true });
      location.hash = address("conversations", { id: name.value });
    }
    toast(`Forked turn ${turn.turn_number}.`);
  });
}

/** @param {Conversation} conversation @param {Turn} turn */
function makeHead(conversation, turn) {
  const title = `Make turn ${turn.turn_number} the head`;
  const text = "The next append of any client then follows it. Later turns stay.";
  ask({ title, text, verb: "Make head", rebuilds: true }, async (rebuild) => {
    await call("/restore_snapshot", { ...select(conversation, turn), rebuild });
    toast(`Turn ${turn.turn_number} is the head.`);
    await conversation.refresh(turn.state_id, "head");
  });
}

/** @param {Conversation} conversation @param {Turn} turn */
function deleteTurn(conversation, turn) {
  const name = `turn ${turn.turn_number}`;
  const isContinued = conversation.tree?.turns.some(({ parent }) => parent === turn.state_id);
  const choices = [
    { words: isContinued ? "This turn. Later turns keep its text" : "This turn", fields: {} },
    ...(isContinued ? [{ words: "This turn and all after it", fields: { recursive: true } }] : []),
    ...turn.branches.map((branch_name) => ({
      words: `Branch ${branch_name}, and the turns that only it reaches`,
      fields: { branch_name },
    })),
  ];
  const what = h("select", {}, ...choices.map(({ words }) => h("option", {}, words)));
  const fields = [choices.length > 1 && h("label", {}, "What to delete", what)];
  const text = "This cannot be undone. Forks keep the messages that they share.";
  ask({ title: `Delete ${name}?`, text, verb: "Delete", fields }, async () => {
    const request = { ...select(conversation, turn), ...choices[what.selectedIndex].fields };
    const { erased_turns } = await call("/delete_snapshot", request);
    toast(`Deleted ${erased_turns > 0 ? count(erased_turns, "turn") : "the branch"}.`);
    await conversation.refresh(turn.parent ?? undefined);
  });
}

/** @param {Conversation} conversation */
function deleteAll(conversation) {
  const text = "Its messages and snapshots go, saves too. This cannot be undone. Its forks stay.";
  ask({ title: `Delete ${conversation.id}?`, text, verb: "Delete" }, async () => {
    await call("/delete_conversation", { conversation_id: conversation.id });
    conversation.forget();
    toast("Deleted the conversation.");
    location.replace("#conversations");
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
    toast(`The export failed. ${explain(error).words}`);
  }
}

export function importFile() {
  const file = h("input", { type: "file", required: true });
  const name = h("input", { maxlength: "255", placeholder: "The name that it was exported under" });
  const text = "A conversation that exists gets the turns that it lacks, and loses none.";
  const fields = [h("label", {}, "Exported file", file), h("label", {}, "Name (optional)", name)];
  ask({ title: "Import a file", text, verb: "Import", fields, rebuilds: true }, async (rebuild) => {
    const query = {
      ...(name.value && { conversation_id: name.value }),
      ...(rebuild && { rebuild: "true" }),
    };
    const response = await send("/import_snapshot", { body: file.files?.[0], query });
    /** @type {import("./api.js").Schemas["Imported"]} */
    const { conversation_id: id, added_turns, branch_name } = await response.json();
    const branch = branch_name ? ` The file's head is the branch ${branch_name}.` : "";
    toast(`Imported ${count(added_turns, "turn")}.${branch}`);
    location.hash = address("conversations", { id });
  });
}
