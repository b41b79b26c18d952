// The box that a message is typed in, and the exchanges that are not turns yet.

import { send } from "./api.js";
import { button, fill, h, redraw, toast } from "./dom.js";
import { alert, canRebuild, explain, keyForm } from "./failure.js";
import { picture, readAsUrl, TYPES } from "./pictures.js";
import { message } from "./transcript.js";

/** @typedef {import("./conversation.js").Conversation} Conversation */
/** @typedef {import("./lines.js").LineName} LineName */
/** @typedef {import("./exchange.js").Exchange} Exchange */

/** @param {Conversation} conversation */
export function composer(conversation) {
  /** @type {HTMLTextAreaElement} */
  const system = h("textarea", {
    rows: "1",
    class: "system",
    placeholder: "System prompt (optional)",
    "aria-label": "System prompt",
    input: () => conversation.write({ system: system.value }),
  });
  const input = h("textarea", { rows: "2", "aria-label": "Message", input: typed, keydown, paste });
  /** @type {HTMLInputElement} */
  const chooser = h("input", { type: "file", accept: TYPES, multiple: true, hidden: true, change });
  const attacher = button("Attach a picture", () => chooser.click());
  const attached = h("div", { class: "attached" });
  attacher.hidden = true;
  send("/v1/models").then(
    async (reply) => {
      attacher.hidden = !(await reply.json()).data[0].input_modalities.includes("image");
    },
    // The page says elsewhere that the server is away.
    () => {},
  );
  /** @type {HTMLSelectElement} */
  const line = h("select", {
    change: () => conversation.pickLine(/** @type {LineName} */ (line.value)),
  });
  const target = h("label", { class: "check muted" }, "Send on", line);
  const editing = h("p", { class: "editing muted" });
  const warning = h("p", { class: "cause" }, "This message is too large to outlast a reload.");
  // Stop never takes the place of Send, where the second click of a double click would land.
  const stop = button("Stop", () => conversation.stop());
  const submitter = h("button", { class: "primary" }, "Send");
  const row = h("div", { class: "row" }, input, attacher, stop, submitter);
  const element = h(
    "form",
    { class: "composer", submit },
    warning,
    system,
    editing,
    target,
    attached,
    row,
    chooser,
  );

  function typed() {
    conversation.compose({ text: input.value });
  }

  function change() {
    attach([...(chooser.files ?? [])]);
    chooser.value = "";
  }

  /** @param {ClipboardEvent} event */
  function paste({ clipboardData }) {
    const files = [...(clipboardData?.files ?? [])];
    if (!attacher.hidden) attach(files.filter((file) => TYPES.split(",").includes(file.type)));
  }

  /** @param {File[]} files */
  async function attach(files) {
    for (const file of files) {
      const url = await readAsUrl(file).catch(() => toast(`${file.name} cannot be read.`));
      if (url) conversation.compose({ pictures: [...conversation.composed.pictures, url] });
    }
  }

  /** @param {string} url @param {number} index @param {string[]} all */
  function thumbnail(url, index, all) {
    const remove = () => conversation.compose({ pictures: all.filter((_, at) => at !== index) });
    return h("div", {}, picture(url), button("Remove", remove, "quiet"));
  }

  /** @param {KeyboardEvent} event */
  function keydown(event) {
    if (event.key === "Escape") conversation.stop();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    submit(event);
  }

  /** @param {Event} event */
  function submit(event) {
    event.preventDefault();
    conversation.send();
    input.focus();
  }

  /** @param {LineName} name */
  function option(name) {
    const head = conversation.turn?.head ? "the head" : "the head, which moves here";
    const words = new Map([
      ["head", head],
      ["new", "a new branch"],
    ]);
    return h("option", { value: name }, words.get(name) ?? name);
  }

  function draw() {
    const { draft, turn, tree, lines, exchanges } = conversation;
    const { edit } = draft;
    const { text, pictures } = conversation.composed;
    setValue(input, text);
    attached.hidden = pictures.length === 0;
    redraw(attached, pictures, () => pictures.map(thumbnail));
    setValue(system, draft.system);
    input.placeholder = turn ? `Continue from turn ${turn.turn_number}` : "Message";
    system.hidden = tree?.turns.length !== 0;
    warning.hidden = conversation.isKept;
    target.hidden = !turn || !!edit;
    redraw(line, [lines, turn?.head], () => lines.map(option));
    line.value = conversation.line;
    editing.hidden = !edit;
    redraw(editing, !!edit, () => [
      "Sending this edit makes a branch.",
      button("Cancel the edit", () => conversation.write({ edit: undefined }), "quiet"),
    ]);
    stop.hidden = exchanges.every((exchange) => exchange.outcome);
    submitter.ariaDisabled = conversation.canSend ? null : "true";
  }

  return { element, draw, focus: () => input.focus() };
}

/** Setting it needlessly would move the caret. @param {HTMLTextAreaElement} field @param {string} value */
function setValue(field, value) {
  if (field.value !== value) field.value = value;
}

/** They are shown under whichever turn is in view. @param {Conversation} conversation */
export function pending(conversation) {
  const element = h("div", { class: "pending" });
  /** @type {WeakMap<Exchange, Record<"whole" | "asked" | "reply" | "ending", HTMLElement>>} */
  const views = new WeakMap();

  /** @param {Exchange} exchange */
  function view(exchange) {
    const parts = { asked: h("div"), reply: h("div"), ending: h("div") };
    const boxes = views.get(exchange) ?? {
      ...parts,
      whole: h("section", {}, Object.values(parts)),
    };
    views.set(exchange, boxes);
    const { messages, content, reasoning, outcome } = exchange;
    const place = placeOf(conversation, exchange);
    redraw(boxes.asked, [place, messages], () => [
      place && h("p", { class: "muted" }, place),
      ...messages.map((it) => message(it)),
    ]);
    redraw(boxes.reply, [content, reasoning, !outcome], () => reply(exchange));
    const problem = outcome && !("state" in outcome) ? outcome : undefined;
    redraw(boxes.ending, problem, () => problem && ending(conversation, exchange, problem));
    return boxes.whole;
  }

  function draw() {
    const sections = conversation.exchanges.map(view);
    const isSame =
      sections.length === element.childElementCount && sections.every((it) => it.parentNode);
    if (!isSame) fill(element, sections);
  }

  return { element, draw };
}

/** Nothing, if it simply follows the turn in view. @param {Conversation} conversation @param {Exchange} exchange */
function placeOf(conversation, { from, keep, line }) {
  if (!from || (from === conversation.chosen && keep === undefined)) return "";
  const number = conversation.find(from)?.turn_number;
  const turn = number === undefined ? "a turn that was deleted" : `turn ${number}`;
  const where = keep === undefined ? `After ${turn}` : `After message ${keep} of ${turn}`;
  return `${keep === 0 ? "From the start" : where}${line.branch_name ? `, on branch ${line.branch_name}` : ""}:`;
}

/** @param {Exchange} exchange */
function reply({ content, reasoning, outcome }) {
  if (outcome && !content && !reasoning) return null;
  const article = message({ role: "assistant", content });
  if (reasoning) article.lastChild?.before(h("p", { class: "text muted", dir: "auto" }, reasoning));
  article.ariaBusy = outcome ? null : "true";
  return article;
}

/**
 * How a reply ended that is no turn, and what can be done about it.
 * @param {Conversation} conversation @param {Exchange} exchange
 * @param {import("./failure.js").Problem} problem
 */
function ending(conversation, exchange, problem) {
  const { code, keyKind = "admin" } = problem;
  /** @param {string} label @param {Parameters<Conversation["retry"]>[1]} how */
  const retry = (label, how) => button(label, () => conversation.retry(exchange, how));
  async function resume() {
    try {
      await send("/continue_generation", { body: {} });
      conversation.retry(exchange, "same");
    } catch (error) {
      const { code, words } = explain(error);
      toast(code === "unauthorized" ? "Only the server's operator can resume it." : words);
    }
  }

  const isOvertaken = code === "conflict" || code === "not_found";
  const isAppend = exchange.keep === undefined;
  const canContinue =
    exchange.content !== "" && exchange.wants === "reply" && code !== "unrecorded";
  const steps = [
    canRebuild(problem) && retry("Rebuild and send", "rebuilt"),
    code === "paused" && button("Resume the server and send", resume),
    isOvertaken && isAppend && retry("Send after the latest turn", "latest"),
    code === "conflict" && retry("Send on a new branch", "branch"),
    !isOvertaken && !canRebuild(problem) && retry("Send again", "same"),
    !isOvertaken && canContinue && retry("Keep it and go on", "continued"),
    exchange.messages.some((it) => it.role !== "assistant" || exchange.wants === "nothing") &&
      button("Edit the message", () => conversation.takeBack(exchange)),
    button("Discard", () => conversation.discard(exchange)),
  ];
  if (code === "unauthorized") {
    const form = keyForm(keyKind, () => conversation.retry(exchange, "same"));
    return [form, h("div", { class: "buttons" }, steps)];
  }
  return alert(
    { ...problem, words: `${problem.words} This is not in the conversation yet.` },
    ...steps,
  );
}
