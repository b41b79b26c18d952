// Asks before something is done.

import { button, fill, h } from "./dom.js";
import { alert, canRebuild, explain } from "./failure.js";

/**
 * @typedef {object} Question
 * @property {string} title
 * @property {string} text
 * @property {string} verb
 * @property {import("./dom.js").Child[]} [fields]
 * @property {string} [conflict] What a conflict means here.
 * @property {boolean} [rebuilds] The action can rebuild a state, if it is told to.
 */

/**
 * A dialog that stays open until `act` has succeeded, or it is cancelled.
 * @param {Question} question @param {(rebuild?: true) => Promise<unknown>} act
 */
export function ask({ title, text, verb, fields = [], conflict, rebuilds }, act) {
  const verdict = h("div");
  const confirm = h("button", { class: verb === "Delete" ? "danger" : "primary" }, verb);
  const cancel = button("Cancel", () => dialog.close());
  cancel.autofocus = verb === "Delete";

  /** What was confirmed cannot be called back, so meanwhile nothing offers to. @param {boolean} isBusy */
  function setBusy(isBusy) {
    confirm.disabled = isBusy;
    cancel.disabled = isBusy;
    confirm.textContent = isBusy ? "Working…" : verb;
    dialog.setAttribute("closedby", isBusy ? "none" : "closerequest");
  }

  /** @param {true} [rebuild] */
  async function run(rebuild) {
    fill(verdict, null);
    setBusy(true);
    try {
      await act(rebuild);
      dialog.close();
    } catch (error) {
      const problem = explain(error);
      if (problem.code === "conflict" && conflict) problem.words = conflict;
      const mend = rebuilds && canRebuild(problem) && button("Rebuild", () => run(true));
      fill(verdict, alert(problem, mend));
      setBusy(false);
    }
  }

  /** @param {Event} event */
  function submit(event) {
    event.preventDefault();
    run();
  }

  const buttons = h("div", { class: "buttons" }, cancel, confirm);
  const heading = h("h2", {}, title);
  const form = h("form", { submit }, heading, h("p", {}, text), fields, verdict, buttons);
  const dialog = h("dialog", { "aria-label": title }, form);
  // For a browser that does not know `closedby`.
  dialog.addEventListener("cancel", (event) => cancel.disabled && event.preventDefault());
  dialog.addEventListener("close", () => dialog.remove());
  document.body.append(dialog);
  dialog.showModal();
}
