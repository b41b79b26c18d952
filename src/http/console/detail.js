// Draws one conversation: its tree, the messages of the turn in view, and the chat.

import { conversationActions, turnActions } from "./actions.js";
import { composer, pending } from "./chat.js";
import { conversationNamed, keyOfFork } from "./conversation.js";
import { address, button, h, note, poll, redraw, toast } from "./dom.js";
import { bytes, count, date } from "./figures.js";
import { frame } from "./frame.js";
import { reuseReport, transcript } from "./transcript.js";

/** @typedef {import("./api.js").Schemas} Schemas */
/** @typedef {import("./conversation.js").Conversation} Conversation */
/** @typedef {import("./tree.js").TreeNode} TreeNode */

/** @type {import("./browser.js").Source["open"]} */
export function detail(box, source, id, at, refreshList) {
  const conversation = conversationNamed(id);
  const view = frame(box, source, id, (key) => conversation.choose(key));
  const chat = composer(conversation);
  const exchanges = pending(conversation);
  view.messages.append(exchanges.element);
  view.thread.append(chat.element);
  /** What was drawn last. @type {Partial<Pick<Conversation, "tree" | "said" | "isBusy">>} */
  let drawn = {};
  /** @type {TreeNode[]} */
  let nodes = [];
  let announced = conversation.latestReply;

  function draw() {
    if (!view.thread.isConnected) return;
    const { tree, chosen, said, isBusy, latestReply } = conversation;
    if (tree && tree !== drawn.tree) {
      nodes = [...tree.turns.map(turnNode), ...tree.forks.map(forkNode)];
      if (drawn.tree) refreshList();
    }
    view.scrolling(() => {
      if (tree) view.showTree(nodes, chosen);
      redraw(
        view.actions,
        nodes.length > 0,
        () => nodes.length > 0 && conversationActions(conversation),
      );
      view.showNode(describe(conversation), () => turnActions(conversation));
      view.showError(conversation.error, () => conversation.refresh());
      drawMessages();
      exchanges.draw();
      chat.draw();
      if (said?.state_id !== drawn.said?.state_id || (isBusy && !drawn.isBusy)) return "end";
      return said?.messages?.length === drawn.said?.messages?.length ? undefined : "earlier";
    });
    // An exchange that became a turn out of view would otherwise just vanish.
    if (!isBusy && latestReply !== announced) {
      const reply = conversation.find(latestReply);
      if (reply && latestReply !== chosen) toast(`The reply is turn ${reply.turn_number}.`);
      announced = latestReply;
    }
    drawn = { tree, said, isBusy };
  }

  function drawMessages() {
    const { tree, turn, said, chosen, requests, exchanges, draft, error } = conversation;
    const isLoaded = said?.state_id === chosen;
    const fork = tree?.forks.find((it) => keyOfFork(it) === chosen);
    view.messages.ariaBusy = !error && (!tree || (turn && !isLoaded)) ? "true" : null;
    view.transcript.inert = !!turn && !isLoaded;
    view.transcript.classList.toggle("is-locked", conversation.isBusy || !!draft.edit);
    if (fork) {
      const link = h(
        "a",
        { href: address("conversations", { id: fork.conversation_id }) },
        "Open it",
      );
      redraw(view.transcript, chosen, () => note("This fork is a conversation of its own. ", link));
    } else if (turn && said && (isLoaded || !error)) {
      const facts = [said.state_id, said.messages?.length, said.token_count, requests[0]?.rid];
      const showEarlier = () => conversation.showEarlier();
      redraw(view.transcript, facts, () =>
        transcript(said, showEarlier, footers(conversation, said, chat.focus)),
      );
    } else {
      const isNew = tree?.turns.length === 0 && exchanges.length === 0;
      const words = "There is no conversation of this name yet. A message starts it.";
      redraw(view.transcript, isNew, () => isNew && note(words));
    }
  }

  conversation.watcher = draw;
  // An address that only mirrored the view is out of date if a reply has ended since.
  const isMirror = history.state?.isMirror && conversation.chosen !== "";
  const loading = conversation.refresh(isMirror ? undefined : at);
  draw();
  loading.then(() => {
    if (box.contains(document.activeElement) || !view.thread.isConnected) return;
    if (nodes.length === 0) chat.focus();
    else if (!document.activeElement?.matches("input")) view.focusTree();
  });
  poll(view.thread, () => conversation.follow());
}

/** @param {Schemas["Turn"]} turn @returns {TreeNode} */
function turnNode(turn) {
  return {
    key: turn.state_id,
    parent: turn.parent,
    title: `turn ${turn.turn_number}`,
    excerpt: turn.excerpt,
    marks: /** @type {const} */ (["head", "saved", "rewritten"]).filter((mark) => turn[mark]),
    branches: turn.branches,
    tokens: turn.token_count,
  };
}

/** @param {Schemas["Fork"]} fork @returns {TreeNode} */
function forkNode(fork) {
  const { conversation_id: title, state_id: parent } = fork;
  return { key: keyOfFork(fork), parent, title, excerpt: "", marks: ["fork"] };
}

/** The heading of the turn in view. @param {Conversation} conversation */
function describe({ turn, said }) {
  if (!turn) return undefined;
  const record = said?.state_id === turn.state_id ? said : undefined;
  const facts = [
    date(turn.timestamp),
    turn.head && "the head",
    ...turn.branches.map((name) => `branch ${name}`),
    turn.rewritten && "its messages do not begin with its parent's",
    record?.snapshot_id,
    record &&
      (record.tier === "none" ? "text only" : `${bytes(record.size_bytes)}, ${record.tier}`),
    record?.expires_at && `expires ${date(Date.parse(record.expires_at) / 1000 || Infinity)}`,
    record?.metadata && JSON.stringify(record.metadata),
  ];
  return { title: `turn ${turn.turn_number}`, facts: facts.flatMap((fact) => fact || []) };
}

/**
 * What stands under each message: what its reply reused, how that ended, and what can be done.
 * @param {Conversation} conversation @param {Schemas["Messages"]} said @param {() => void} focusDraft
 * @returns {Parameters<typeof transcript>[2]}
 */
function footers(conversation, said, focusDraft) {
  const requests = requestsBehind(conversation, said.state_id);
  const ending = conversation.endings.find(({ state }) => state === said.state_id);
  return (message, index) => {
    const report = reuseReport(requests.get(index));
    if (index === null) return report;
    const isLast = index + 1 === said.message_count;
    const notes = isLast && ending ? endingNotes(conversation, ending) : [];
    const edit = () => {
      conversation.edit(index);
      focusDraft();
    };
    const steps = [button("Edit", edit, "quiet")];
    if (message.role === "assistant" && index > 0) {
      steps.push(button("Answer again", () => conversation.answerAgain(index), "quiet"));
    }
    // Tab stops at the last message's, and the arrow keys reach the others.
    for (const step of steps) step.tabIndex = isLast ? 0 : -1;
    return [...notes, ...report, h("div", { class: "buttons steps" }, steps)];
  };
}

/** @param {Conversation} conversation @param {import("./exchange.js").Recorded} ending */
function endingNotes(conversation, { isCut, leftOut }) {
  const goOn = button("Go on", () => conversation.continueReply(), "quiet");
  const unseen = `this reply did not see its oldest ${count(leftOut, "message")}`;
  return [
    isCut && h("p", { class: "cause" }, "This reply was cut off at its length limit. ", goOn),
    leftOut > 0 && h("p", { class: "cause" }, `The chat is too long for the model, so ${unseen}.`),
  ];
}

/**
 * The requests that led to a turn, by the index of the message that each one wrote.
 * @param {Conversation} conversation @param {string} state
 */
function requestsBehind({ tree, requests }, state) {
  const turns = new Map(tree?.turns.map((turn) => [turn.state_id, turn]));
  // A restore leaves the same state again, so the oldest request is the one that made it.
  const madeBy = new Map(requests.map((request) => [request.state_id, request]));
  /** @type {Map<number | null, Schemas["RecentRequest"]>} */
  const found = new Map();
  let turn = turns.get(state);
  while (turn) {
    const request = madeBy.get(turn.state_id);
    const index = request?.message_count ?? null;
    if (request && !found.has(index)) found.set(index, request);
    turn = turn.rewritten ? undefined : turns.get(turn.parent ?? "");
  }
  return found;
}
