// Makes elements. Strings only ever become text nodes, and the page's policy forbids any other way.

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

/** @type {WeakMap<Element, string>} */
const drawnFacts = new WeakMap();

/**
 * Fills `box` unless it already shows these `facts`, so that focus and selected text stay.
 * @param {Element} box @param {unknown} facts @param {() => Child | Child[]} draw
 */
export function redraw(box, facts, draw) {
  const key = JSON.stringify([facts]);
  if (drawnFacts.get(box) === key) return;
  drawnFacts.set(box, key);
  fill(box, draw());
}

/** A listener with which the arrow keys move the focus among a box's controls. @param {string} selector */
export function arrowsAmong(selector) {
  return (/** @type {KeyboardEvent} */ event) => {
    const box = /** @type {HTMLElement} */ (event.currentTarget);
    const all = /** @type {HTMLElement[]} */ ([...box.querySelectorAll(selector)]);
    const at = all.indexOf(/** @type {HTMLElement} */ (event.target));
    const targets = { ArrowUp: at - 1, ArrowDown: at + 1, Home: 0, End: all.length - 1 };
    const next = all[new Map(Object.entries(targets)).get(event.key) ?? -1];
    if (at < 0 || !next) return;
    event.preventDefault();
    next.focus();
  };
}

/** Says for a few seconds what was done. @param {string} text */
export function toast(text) {
  document.querySelector("#toast")?.replaceChildren(h("span", {}, text));
}

const POLL_MS = 2000;
/** A step that is slow waits so many times as long, so that a large store is not kept busy. */
const POLL_REST = 20;

/**
 * Runs `step` every few seconds, while `element` is on the page and the page is seen.
 * @param {Element} element @param {() => Promise<unknown>} step
 */
export function poll(element, step, wait = POLL_MS) {
  setTimeout(async () => {
    if (!element.isConnected) return;
    const began = performance.now();
    if (!document.hidden) await step();
    const rest = POLL_REST * (performance.now() - began);
    poll(element, step, Math.min(Math.max(POLL_MS, rest), 15 * POLL_MS));
  }, wait);
}
