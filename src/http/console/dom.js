// Makes elements. Strings only ever become text nodes, and the page's policy forbids any other way.

import { keys, Refusal } from "./api.js";

/** @typedef {Node | string | false | null | undefined} Child */

/**
 * A function among the `attributes` listens to the event of that name. False ones are left out.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | boolean | undefined | ((event: any) => unknown)>} attributes
 * @param {(Child | Child[])[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value) element.setAttribute(name, value === true ? "" : value);
  }
  fill(element, children.flat());
  return element;
}

/** @param {Element} element @param {Child | Child[]} children */
export function fill(element, children) {
  element.replaceChildren();
  for (const child of [children].flat()) if (child) element.append(child);
}

/** @param {string} label @param {() => unknown} click */
export function button(label, click, kind = "") {
  return h("button", { type: "button", class: kind, click }, label);
}

/** @param {Child[]} children */
export function note(...children) {
  return h("p", { class: "note" }, children);
}

/** @param {string} screen @param {Record<string, string>} parameters */
export function address(screen, parameters) {
  return `#${screen}?${new URLSearchParams(parameters)}`;
}

/** A name for a conversation that the user has not named. */
export function newName() {
  return `chat-${crypto.getRandomValues(new Uint32Array(1))[0].toString(36)}`;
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

/** Says what went wrong, or asks for the key that is missing. @param {unknown} error @param {() => unknown} retry */
export function failure(error, retry) {
  if (error instanceof Refusal && error.status === 401) return keyForm(error, retry);
  const message = h("span", {}, messageOf(error));
  return h("p", { class: "failure", role: "alert" }, message, button("Try again", retry));
}

/** @param {unknown} error */
function messageOf(error) {
  return error instanceof Error ? error.message : String(error);
}

/** @param {Refusal} refusal @param {() => unknown} retry */
function keyForm({ keyKind, message }, retry) {
  const isAdmin = keyKind === "admin";
  const input = h("input", { type: "password", required: true, autocomplete: "off" });
  /** @param {Event} event */
  function submit(event) {
    event.preventDefault();
    keys.set(keyKind, input.value.trim());
    // The admin key decides the tenant, so nothing that the last one showed may stay.
    if (isAdmin) location.reload();
    else retry();
  }
  const wanted = isAdmin
    ? "Enter a tenant's key, or the admin key. If the server has only an API key, enter that."
    : "A new conversation takes the API key, which this server keeps apart from the admin key.";
  return h(
    "form",
    { class: "card key", submit },
    h("h2", {}, isAdmin ? "This server needs a key" : "This needs the API key"),
    h("p", {}, wanted, " The key is kept in this tab alone."),
    isAdmin && keys.get(keyKind) && h("p", { class: "failure", role: "alert" }, message),
    h("label", {}, "Key", input),
    h("button", { class: "primary" }, "Use key"),
  );
}

/**
 * A dialog that stays open until `act` has succeeded, or it is cancelled.
 * @param {{title: string, text: string, verb: string, fields?: Child[]}} words
 * @param {() => Promise<unknown>} act
 */
export function ask({ title, text, verb, fields = [] }, act) {
  const problem = h("p", { class: "failure", role: "alert", hidden: true });
  const confirm = h("button", { class: verb === "Delete" ? "danger" : "primary" }, verb);
  /** @param {Event} event */
  async function submit(event) {
    event.preventDefault();
    confirm.disabled = true;
    try {
      await act();
      dialog.close();
    } catch (error) {
      problem.textContent = messageOf(error);
      problem.hidden = confirm.disabled = false;
    }
  }
  const cancel = button("Cancel", () => dialog.close());
  const buttons = h("div", { class: "buttons" }, cancel, confirm);
  const form = h(
    "form",
    { submit },
    h("h2", {}, title),
    h("p", {}, text),
    fields,
    problem,
    buttons,
  );
  const dialog = h("dialog", { "aria-label": title }, form);
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}

/** Says for a few seconds what was done. @param {string} text */
export function toast(text) {
  document.querySelector("#toast")?.replaceChildren(h("span", {}, text));
}

/**
 * Runs `step` every few seconds, while `element` is on the page and the page is seen.
 * @param {Element} element @param {() => Promise<unknown>} step
 */
export function poll(element, step) {
  setTimeout(async () => {
    if (!element.isConnected) return;
    if (!document.hidden) await step();
    poll(element, step);
  }, 3000);
}
