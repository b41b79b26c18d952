// Numbers as text and as bars.

import { h } from "./dom.js";

const NUMBER = new Intl.NumberFormat("en");
const DATE = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const DAY = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });

/** @param {number} value */
export function number(value) {
  return NUMBER.format(Math.round(value));
}

/** @param {number} value @param {string} noun */
export function count(value, noun) {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number} value */
export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(1, value)) / 10));
  return `${Number((value / 1024 ** power).toFixed(1))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} seconds */
export function duration(seconds) {
  if (seconds < 1) return `${number(seconds * 1000)} ms`;
  if (seconds < 120) return `${seconds.toFixed(1)} s`;
  return seconds < 7200 ? `${number(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** How long ago, or the date if that is over a day. @param {number} unixSeconds */
export function ago(unixSeconds) {
  const minutes = Math.floor((Date.now() / 1000 - unixSeconds) / 60);
  if (Math.abs(minutes) >= 24 * 60) return DAY.format(milliseconds(unixSeconds));
  if (minutes < 1) return "just now";
  return minutes < 60 ? `${minutes} min ago` : `${Math.floor(minutes / 60)} h ago`;
}

/** @param {number} unixSeconds */
export function date(unixSeconds) {
  return DATE.format(milliseconds(unixSeconds));
}

/** An imported time can lie past the calendar's end. @param {number} unixSeconds */
function milliseconds(unixSeconds) {
  return Math.min(Math.max(unixSeconds * 1000, 0), 8.64e15);
}

/** The text beside a bar says the same, so it is hidden from screen readers.
 * @param {number} part @param {number} whole */
export function bar(part, whole, kind = "") {
  const filled = h("span");
  filled.style.width = `${Math.min(100, (100 * part) / Math.max(1, whole))}%`;
  return h("span", { class: `bar ${kind}`, "aria-hidden": "true" }, filled);
}

/** How much of a request's prompt was reused and computed, and of its reply guessed ahead.
 * @param {import("./api.js").Schemas["RecentRequest"]} request */
export function reuse({ reused_tokens, computed_tokens, tier, timings }) {
  const saved = reused_tokens > 0 && timings.estimated_saved_ms;
  const { draft_n: drafted, draft_n_accepted: accepted } = timings;
  const from = tier === "none" ? "" : ` (${tier})`;
  return h(
    "div",
    { class: "reuse" },
    bar(reused_tokens, reused_tokens + computed_tokens, "split"),
    h("span", { class: "reused" }, `${number(reused_tokens)} reused${from}`),
    h("span", { class: "computed" }, `${number(computed_tokens)} computed`),
    saved ? h("span", {}, `an estimated ${duration(saved / 1000)} saved`) : null,
    drafted > 0 ? h("span", {}, `${number(accepted)} of ${number(drafted)} guessed right`) : null,
  );
}
