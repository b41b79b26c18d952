// A conversation's live state: its tree as the server has it, the turn in view, the draft, and the
// exchanges that are not turns yet. There is one for each name, and it outlives every screen, which
// only draws it and calls its methods. What the server does not hold is kept in the tab's memory.

import { call } from "./api.js";
import { ENDINGS, run } from "./exchange.js";
import { addressOf, endOf, linesAfter, nameOf } from "./lines.js";
import { recall, remember } from "./memory.js";
import { contentOf, picturesOf, textOf } from "./pictures.js";
import { MESSAGES } from "./transcript.js";

/** @typedef {import("./api.js").Schemas} Schemas */
/** @typedef {Schemas["Turn"]} Turn */
/** @typedef {import("./exchange.js").Exchange} Exchange */
/** @typedef {import("./transcript.js").Message} Message */
/** @typedef {{turns: Turn[], forks: Schemas["Fork"][]}} Tree */
/** @typedef {import("./lines.js").LineName} LineName */
/**
 * A message that is being edited. It is the first of `messages`.
 * @typedef {{from: string, keep: number, messages: Message[]}} Edit
 */

/** How many replies' endings and reuse reports are kept at hand. */
const LATEST = 100;
const LARGEST_PAGE = 10_000;
const STREAM_MS = 40;

/** @type {Map<string, Conversation>} */
const known = new Map();

/** @param {string} id */
export function conversationNamed(id) {
  const conversation = known.get(id) ?? new Conversation(id);
  known.set(id, conversation);
  return conversation;
}

/** @param {Schemas["Fork"]} fork */
export function keyOfFork(fork) {
  return `fork ${fork.conversation_id}`;
}

export class Conversation {
  /** None until it has been read. @type {Tree | undefined} */
  tree;
  /** The turn in view by its state, or a fork by its key. */
  chosen = "";
  /** The last messages of the turn in view, or of the one before while they load. @type {Schemas["Messages"] | undefined} */
  said;
  /** @type {Schemas["RecentRequest"][]} */
  requests = [];
  /** Why the last read failed. @type {unknown} */
  error;
  /** @type {{text: string, system: string, pictures?: string[], edit?: Edit}} */
  draft = { text: "", system: "" };
  /** @type {Exchange[]} */
  exchanges = [];
  /** The replies that were cut, or that did not see the whole chat. @type {import("./exchange.js").Recorded[]} */
  endings = [];
  /** The turn that the user's last exchange became. */
  latestReply = "";
  /** False while the tab has no room for the draft and the exchanges. */
  isKept = true;
  /** Called after every change. */
  watcher = () => {};

  /** @type {LineName | undefined} */
  #pickedLine;
  #messageCount = MESSAGES;
  #treeText = "";
  #reads = 0;
  #isStale = true;
  #timer = 0;
  /** @type {AbortController | undefined} */
  #running;

  /** @param {string} id */
  constructor(id) {
    this.id = id;
    Object.assign(this, recall(`conversation.${id}`));
    for (const exchange of this.exchanges) exchange.outcome ??= ENDINGS.reloaded;
  }

  get turns() {
    return this.tree?.turns ?? [];
  }

  get turn() {
    return this.find(this.chosen);
  }

  /** @param {string | undefined} state */
  find(state) {
    return this.turns.find((turn) => turn.state_id === state);
  }

  /** A reply is running, or its turn has not been read back yet. */
  get isBusy() {
    return this.exchanges.some(({ outcome }) => !outcome || "state" in outcome);
  }

  get canSend() {
    return !this.isBusy && (!!this.turn || this.tree?.turns.length === 0);
  }

  get lines() {
    return linesAfter(this.turn);
  }

  get line() {
    return this.lines.find((line) => line === this.#pickedLine) ?? this.lines[0];
  }

  /** @param {LineName} line */
  pickLine(line) {
    this.#pickedLine = line;
    this.watcher();
  }

  /** Reads everything again. @param {string} [key] What to show then. @param {LineName} [line] */
  refresh(key, line) {
    if (key) {
      this.chosen = key;
      this.#pickedLine = line;
    }
    this.#isStale = true;
    return this.follow();
  }

  /** Reads the tree, and the rest only if that has changed. */
  async follow() {
    const read = ++this.#reads;
    const { id: conversation_id, chosen: before } = this;
    const recorded = this.exchanges.filter(({ outcome }) => outcome && "state" in outcome);
    try {
      const tree = await readTree(conversation_id);
      const treeText = JSON.stringify(tree);
      const isSame = treeText === this.#treeText;
      if (isSame && !this.#isStale && !this.error) return;
      const chosen = this.#nextChoice(tree, recorded);
      const [said, { requests }] = await Promise.all([
        tree.turns.some((turn) => turn.state_id === chosen) ? this.#read(chosen) : undefined,
        call("/recent_requests", { conversation_id, limit: LATEST }),
      ]).catch((error) => {
        // The other turns may be readable, and this one can still be deleted.
        if (read === this.#reads) this.#adopt(tree, treeText, before, chosen);
        throw error;
      });
      if (read !== this.#reads) return;
      if (this.chosen === before) this.said = said;
      this.#adopt(tree, treeText, before, chosen);
      this.requests = requests;
      this.exchanges = this.exchanges.filter((exchange) => !recorded.includes(exchange));
      this.#isStale = false;
      this.error = undefined;
    } catch (error) {
      if (read === this.#reads) this.error = error;
    }
    this.#changed();
  }

  /**
   * What the user chose during a read wins over what the read would have shown.
   * @param {Tree} tree @param {string} text @param {string} before @param {string} chosen
   */
  #adopt(tree, text, before, chosen) {
    if (text !== this.#treeText) this.tree = tree;
    this.#treeText = text;
    if (this.chosen === before) this.chosen = chosen;
  }

  /** The view goes on to the user's own reply, and with the line at whose end it is.
   * @param {Tree} tree @param {Exchange[]} recorded */
  #nextChoice({ turns, forks }, recorded) {
    const own = recorded.find(({ from = "" }) => from === this.chosen)?.outcome;
    const isAtEnd = this.turn && this.turn === endOf(this.line, this.turns);
    // After a refresh that names a turn, the line in the old tree says nothing.
    const follows = isAtEnd && !this.isBusy && this.said?.state_id === this.chosen;
    const keys = new Set([...turns.map((turn) => turn.state_id), ...forks.map(keyOfFork)]);
    const candidates = [
      own && "state" in own ? own.state : undefined,
      follows ? endOf(this.line, turns)?.state_id : undefined,
      this.chosen,
      endOf("head", turns)?.state_id,
      turns.at(-1)?.state_id,
    ];
    return candidates.find((key) => key && keys.has(key)) ?? "";
  }

  /** @param {string} state_id */
  #read(state_id) {
    return call("/get_messages", { conversation_id: this.id, state_id, last: this.#messageCount });
  }

  /** @param {string} key */
  choose(key) {
    if (key === this.chosen) return;
    this.chosen = key;
    this.#pickedLine = undefined;
    this.#messageCount = MESSAGES;
    this.#readChosen();
  }

  showEarlier() {
    this.#messageCount *= 5;
    this.#readChosen();
  }

  async #readChosen() {
    const { chosen } = this;
    this.watcher();
    if (!this.turn) return;
    const [outcome] = await Promise.allSettled([this.#read(chosen)]);
    if (chosen !== this.chosen) return;
    if (outcome.status === "fulfilled") this.said = outcome.value;
    this.error = outcome.status === "rejected" ? outcome.reason : undefined;
    this.watcher();
  }

  /** @param {Partial<Conversation["draft"]>} change */
  write(change) {
    Object.assign(this.draft, change);
    remember("chat", this.id);
    this.#changed();
  }

  /** What the composer holds: the message that is being edited, or else the draft. */
  get composed() {
    const { text, pictures = [], edit } = this.draft;
    if (!edit) return { text, pictures };
    const { content } = edit.messages[0];
    return { text: textOf(content), pictures: picturesOf(content) };
  }

  /** @param {Partial<Conversation["composed"]>} change */
  compose(change) {
    const { text, pictures } = { ...this.composed, ...change };
    const { edit } = this.draft;
    if (edit) edit.messages[0].content = contentOf(text, pictures);
    this.write(edit ? { edit } : { text, pictures });
  }

  /** Starts to edit a message of the turn in view. @param {number} index */
  edit(index) {
    const { messages, message_count, state_id } = this.said ?? {};
    if (!messages || !message_count || !state_id) return;
    const rest = messages.slice(index - message_count);
    // Instructions alone ask nothing, so the question after them is sent again too.
    const question = rest[0].role === "system" ? rest.findIndex((it) => it.role === "user") : 0;
    const edited = structuredClone(rest.slice(0, Math.max(question, 0) + 1));
    this.write({ edit: { from: state_id, keep: index, messages: edited } });
  }

  /** Sends the edit if there is one, or else the draft. */
  send() {
    const { system, edit } = this.draft;
    const { text, pictures } = this.composed;
    if (!this.canSend || (!text.trim() && pictures.length === 0)) return;
    if (edit) {
      const wants = edit.messages.at(-1)?.role === "assistant" ? "nothing" : "reply";
      this.draft.edit = undefined;
      if (this.find(edit.from)) this.choose(edit.from);
      return this.#start({ ...edit, wants }, "new");
    }
    const from = this.turn?.state_id;
    const messages = [{ role: "user", content: contentOf(text, pictures) }];
    if (!from && system.trim()) messages.unshift({ role: "system", content: system });
    this.draft = { text: "", system: from ? system : "" };
    this.#start({ from, messages, wants: "reply" }, from ? this.line : "head");
  }

  /** Has a reply of the turn in view written anew, on a branch. @param {number} index */
  answerAgain(index) {
    this.#start({ from: this.chosen, keep: index, messages: [], wants: "reply" }, "new");
  }

  /** Has the model go on with the last reply of the turn in view. */
  continueReply() {
    const keep = this.said?.message_count ?? 0;
    this.#start({ from: this.chosen, keep, messages: [], wants: "continuation" }, this.line);
  }

  /** @param {Omit<Exchange, "line" | "content" | "reasoning">} asked @param {LineName} line */
  #start(asked, line) {
    if (this.isBusy) return;
    const exchange = {
      ...asked,
      line: this.#address(line, asked.from),
      content: "",
      reasoning: "",
    };
    this.exchanges.push(exchange);
    this.#run(exchange);
  }

  /** @param {LineName} line @param {string} [from] */
  #address(line, from) {
    return addressOf(line, this.turns, from);
  }

  /**
   * Sends an exchange again: as it was, to a rebuilt state, with its partial reply to go on from,
   * after what is now the end of its line, or on a new branch.
   * @param {Exchange} exchange @param {"same" | "rebuilt" | "continued" | "latest" | "branch"} how
   */
  retry(exchange, how) {
    if (this.isBusy) return;
    const { turns } = this;
    // A line that was new at the first try may exist by now.
    const wasNew = !exchange.line.if_state && turns.length > 0;
    if (how === "latest") {
      const own = nameOf(exchange.line);
      const line = endOf(own, turns) ? own : "head";
      exchange.from = endOf(line, turns)?.state_id;
      exchange.line = this.#address(line);
      this.choose(exchange.from ?? "");
    } else if (how === "branch" || wasNew) {
      exchange.line = this.#address("new", exchange.from);
    }
    if (how === "continued") {
      const { content, reasoning } = exchange;
      const reasoning_content = reasoning || undefined;
      exchange.messages.push({ role: "assistant", content, reasoning_content });
      Object.assign(exchange, { wants: "continuation", content: "", reasoning: "" });
    }
    this.#run(exchange, how === "rebuilt" || undefined);
  }

  /** @param {Exchange} exchange @param {boolean} [rebuild] */
  async #run(exchange, rebuild) {
    this.#running = new AbortController();
    exchange.outcome = undefined;
    this.write({});
    const { signal } = this.#running;
    const outcome = await run(this.id, exchange, {
      signal,
      rebuild,
      onText: () => this.#changedSoon(),
    });
    exchange.outcome = outcome;
    if ("state" in outcome) {
      const isInView = (exchange.from ?? "") === this.chosen;
      if (isInView) this.#pickedLine = nameOf(exchange.line);
      if (outcome.isCut || outcome.leftOut) {
        this.endings = [...this.endings, outcome].slice(-LATEST);
      }
      this.latestReply = outcome.state;
    }
    this.#changed();
    await this.refresh();
  }

  stop() {
    this.#running?.abort();
  }

  /** @param {Exchange} exchange */
  discard(exchange) {
    this.exchanges = this.exchanges.filter((it) => it !== exchange);
    this.#changed();
  }

  /** Puts what was typed for an exchange back into the draft. @param {Exchange} exchange */
  takeBack(exchange) {
    const { from, keep, wants } = exchange;
    const { draft } = this;
    const messages = wants === "continuation" ? exchange.messages.slice(0, -1) : exchange.messages;
    if (from && keep !== undefined && !draft.edit) {
      draft.edit = { from, keep, messages };
    } else {
      for (const { role, content } of messages) {
        const field = role === "system" && this.turns.length === 0 ? "system" : "text";
        draft[field] = [textOf(content), draft[field]].filter(Boolean).join("\n");
        draft.pictures = [...picturesOf(content), ...(draft.pictures ?? [])];
      }
    }
    this.discard(exchange);
  }

  /** After its delete, nothing of it stays in the tab. */
  forget() {
    this.stop();
    this.draft = { text: "", system: "" };
    this.exchanges = [];
    this.endings = [];
    this.said = undefined;
    this.requests = [];
    this.#adopt({ turns: [], forks: [] }, "deleted", this.chosen, "");
    this.#changed();
    if (recall("chat") === this.id) remember("chat", undefined);
  }

  /** A fast model writes more often than a long reply can be drawn and kept. */
  #changedSoon() {
    this.#timer ||= window.setTimeout(() => {
      this.#timer = 0;
      this.#changed();
    }, STREAM_MS);
  }

  #changed() {
    const { draft, exchanges, endings } = this;
    const isBlank = !draft.text && !draft.system && !draft.pictures?.length && !draft.edit;
    const hasNothing = isBlank && exchanges.length === 0 && endings.length === 0;
    const kept = hasNothing ? undefined : { draft, exchanges, endings };
    this.isKept = remember(`conversation.${this.id}`, kept);
    this.watcher();
  }
}

/** @param {string} conversation_id @returns {Promise<Tree>} */
async function readTree(conversation_id) {
  const request = { conversation_id, limit: LARGEST_PAGE };
  const [first, { forks }] = await Promise.all([
    call("/list_turns", request),
    call("/list_snapshots", { conversation_id, limit: 1, forks: true }),
  ]);
  let { turns, next_cursor: cursor } = first;
  while (cursor) {
    const page = await call("/list_turns", { ...request, cursor });
    turns = turns.concat(page.turns);
    cursor = page.next_cursor;
  }
  // Forks outlive their source, and must not make a deleted one look alive.
  return { turns, forks: turns.length > 0 ? (forks ?? []) : [] };
}
