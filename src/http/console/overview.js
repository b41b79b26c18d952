// The overview: what reuse saved, where states came from, and how full each tier is.

import { call, send } from "./api.js";
import { fill, h, note, poll, redraw } from "./dom.js";
import { failure } from "./failure.js";
import { bar, bytes, count, duration, number } from "./figures.js";
import { causeList } from "./requests.js";

/** @typedef {import("./api.js").Schemas} Schemas */
/** @typedef {import("./dom.js").Child} Child */

/** @returns {import("./main.js").Screen} */
export function overview() {
  const model = h("p", { class: "muted" });
  // The admin key alone does not open this route, and the screen can do without it.
  send("/v1/models", { keyKind: "ordinary" })
    .then((response) => response.json())
    .then(({ data: [it] }) =>
      fill(model, `${it.id}, ${count(it.max_model_len, "token")} of context`),
    )
    .catch(() => {});
  const element = h(
    "div",
    { class: "page" },
    h("header", {}, h("h1", {}, "Overview"), model),
    live(() => call("/recent_requests", { limit: 1 }), savings),
    live(() => call("/snapshot_stats", {}), storage),
  );
  return { element };
}

/**
 * A part that follows the server. It is drawn again only after a change, so that focus stays.
 * @template T
 * @param {() => Promise<T>} read @param {(reply: T) => Child[]} draw
 */
function live(read, draw) {
  const box = h("div", { class: "live" }, note("Loading…"));
  async function update() {
    try {
      const reply = await read();
      redraw(box, reply, () => draw(reply));
    } catch (error) {
      redraw(box, String(error), () => failure(error, update));
    }
  }
  update();
  poll(box, update);
  return box;
}

/** @param {Schemas["RecentRequests"]} recent */
function savings({ totals, causes }) {
  if (totals.requests === 0) {
    const chat = h("a", { href: "#chat" }, "Start a chat");
    const empty = "No request has finished since the server started. ";
    return [card("Reuse", "wide", note(empty, chat, ", or send one from any client."))];
  }
  const { reused_tokens: reused, estimated_saved_seconds: saved, hits, requests } = totals;
  const [all, speed] = [reused + totals.computed_tokens, totals.prefill_tokens_per_second];
  const tiers = Object.entries({
    "Resident slot": hits.resident,
    RAM: hits.ram,
    Disk: hits.disk,
    Bucket: hits.remote,
    "Cold start": hits.none,
  });
  const share = `${Math.floor((100 * reused) / Math.max(1, all))}% of ${count(all, "prompt token")}`;
  return [
    figure("Tokens reused", number(reused), share, bar(reused, all, "split")),
    saved == null || speed == null
      ? figure("Time saved, estimated", "–", "No prefill was long enough to measure yet")
      : figure(
          "Time saved, estimated",
          duration(saved),
          `At the measured ${number(speed)} tokens/s`,
        ),
    figure("Requests", number(requests), "Since the server started"),
    card(
      "Hits by tier",
      "half",
      tiers.map(([name, it]) => meter(name, number(it), it, requests)),
    ),
    card(
      "What broke the cache",
      "half",
      causeList(causes.slice(0, 3)),
      h("a", { href: "#requests" }, "See recent requests"),
    ),
  ];
}

/** @param {Schemas["Stats"]} stats */
function storage({ resident, ram, disk, conversations, snapshots, damage_found }) {
  /** @param {string} name @param {Schemas["TierUse"]} use */
  const tier = (name, { used_bytes: used, budget_bytes: budget }) =>
    meter(name, `${bytes(used)} of ${bytes(budget)}`, used, budget);
  const { used_slots, slots } = resident;
  const damage = `Stored bytes failed their check ${count(damage_found, "time")}.`;
  const held = `${count(conversations, "conversation")} and ${count(snapshots, "snapshot")}`;
  return [
    card(
      "Use of each tier",
      "wide",
      meter("Resident slots", `${used_slots} of ${slots}`, used_slots, slots),
      tier("RAM", ram),
      tier("Disk", disk),
      h("a", { href: "#conversations" }, held),
      damage_found > 0 && h("p", { class: "failure" }, damage),
    ),
  ];
}

/** @param {string} title @param {string} width @param {(Child | Child[])[]} children */
function card(title, width, ...children) {
  return h("section", { class: `card ${width}` }, h("h2", {}, title), ...children);
}

/** @param {string} title @param {string} value @param {string} caption @param {Child} [extra] */
function figure(title, value, caption, extra) {
  return card(title, "figure", h("strong", {}, value), h("p", { class: "muted" }, caption), extra);
}

/** @param {string} name @param {string} text @param {number} part @param {number} whole */
function meter(name, text, part, whole) {
  return h("p", { class: "meter" }, h("span", {}, name), h("span", {}, text), bar(part, whole));
}
