// Failures in the user's words, each with the step that mends it.

import { keys, Refusal, Silence, send } from "./api.js";
import { button, fill, h, note } from "./dom.js";

/** @typedef {import("./dom.js").Child} Child */
/**
 * Plain data, so that it can outlast a reload.
 * @typedef {object} Problem
 * @property {string} code
 * @property {string} words
 * @property {string} [detail] What the server said, which is written for programs.
 * @property {import("./api.js").KeyKind} [keyKind]
 */

/** Where the server's own message speaks of fields and routes. */
const WORDS = new Map([
  ["unauthorized", "The server does not take this key any more."],
  ["incompatible", "This was computed by another model. It can be rebuilt from its text."],
  ["corrupt", "What was stored of this is damaged. A state can be rebuilt from its text."],
  ["conflict", "Another client has changed this conversation meanwhile."],
  ["not_found", "This is no longer there. Another client may have deleted it."],
  ["storage_full", "The store is full. Delete what you no longer need, and try again."],
  ["overloaded", "The server is too busy just now."],
  ["context_length_exceeded", "The message is too long for the model. Shorten it."],
]);

/** @param {unknown} error @returns {Problem} */
export function explain(error) {
  if (error instanceof Silence) return { code: "silence", words: error.message };
  if (!(error instanceof Refusal)) {
    return { code: "other", words: error instanceof Error ? error.message : String(error) };
  }
  const { code = "other", message, keyKind } = error;
  if (code === "unavailable") {
    const [state] = message.split(";");
    const isPaused = message.includes("/continue_generation");
    return { code: isPaused ? "paused" : code, words: `That cannot be done now: ${state}.` };
  }
  const words = WORDS.get(code);
  const detail = words && code !== "unauthorized" ? message : undefined;
  return { code, words: words ?? message, detail, keyKind };
}

/** @param {Problem} problem */
export function canRebuild({ code }) {
  return code === "incompatible" || code === "corrupt";
}

/** @param {Problem} problem @param {Child[]} steps */
export function alert({ code, words, detail }, ...steps) {
  const isFull = code === "storage_full" || code === "unrecorded";
  return h(
    "div",
    { class: "failure", role: "alert" },
    h(
      "p",
      {},
      words,
      isFull && " ",
      isFull && h("a", { href: "#overview" }, "See the store's use"),
    ),
    detail && h("details", {}, h("summary", {}, "What the server said"), detail),
    h("div", { class: "buttons" }, steps),
  );
}

/** Says what went wrong, or asks for the key that is missing. @param {unknown} error @param {() => unknown} retry */
export function failure(error, retry) {
  const problem = explain(error);
  if (problem.code === "unauthorized") return keyForm(problem.keyKind ?? "admin", retry);
  return alert(problem, button("Try again", retry));
}

/** Takes a key only once the server has. @param {import("./api.js").KeyKind} kind @param {() => unknown} retry */
export function keyForm(kind, retry) {
  const isAdmin = kind === "admin";
  const input = h("input", { type: "password", required: true, autocomplete: "off" });
  const verdict = h("div");
  /** @param {Event} event */
  async function submit(event) {
    event.preventDefault();
    const key = input.value.trim();
    try {
      // The second route refuses a tenant's key, with which a chat would go to other data.
      await send(isAdmin ? "/recent_requests" : "/get_server_info", { key });
    } catch (error) {
      const problem = explain(error);
      const wrong = isAdmin
        ? "The server does not take that key here."
        : "That is not the API key. To act as a tenant, forget the key and enter the tenant's.";
      fill(
        verdict,
        alert(problem.code === "unauthorized" ? { code: "key", words: wrong } : problem),
      );
      return input.select();
    }
    keys.set(kind, key);
    // The admin key decides the tenant, so nothing that the last one showed may stay.
    if (isAdmin) location.reload();
    else retry();
  }
  const wanted = isAdmin
    ? "Enter a tenant's key, or the admin key. If the server has only an API key, enter that."
    : "A new chat or an edit takes the API key, which this server keeps apart from the admin key.";
  return h(
    "form",
    { class: "card key", submit },
    h("h2", {}, isAdmin ? "This server needs a key" : "This needs the API key"),
    h("p", {}, wanted, " The key is kept in this tab alone."),
    verdict,
    h("label", {}, "Key", input),
    h("button", { class: "primary" }, "Use key"),
  );
}

/** @type {WeakMap<Element, unknown>} */
const latestLoads = new WeakMap();

/**
 * Fills `box` with what `build` makes, or with its failure. False if it failed, or was overtaken.
 * @param {HTMLElement} box @param {() => Promise<Child | Child[]>} build
 * @param {() => unknown} retry
 * @returns {Promise<boolean>}
 */
export async function load(box, build, retry = () => load(box, build)) {
  const ticket = {};
  latestLoads.set(box, ticket);
  box.ariaBusy = "true";
  if (!box.hasChildNodes()) box.append(note("Loading…"));
  const [outcome] = await Promise.allSettled([build()]);
  if (latestLoads.get(box) !== ticket) return false;
  box.ariaBusy = null;
  fill(box, outcome.status === "fulfilled" ? outcome.value : failure(outcome.reason, retry));
  box.querySelector("input[type=password]")?.closest("label")?.focus();
  return outcome.status === "fulfilled";
}
