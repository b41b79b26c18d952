// Times the console with 10,000 conversations, one of which has 2,000 listed turns:
// scripts/in-browser bench/console.js

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { folder, launchBrowser, Server } from "../tests/browser/support.js";

const [CONVERSATIONS, TURNS, ROUNDS] = [10_000, 2000, 5];

// A template without markers, so that all the turns fit the model's context.
const template = join(folder(), "bare.jinja");
writeFileSync(template, "{% for message in messages %}{{ message.content }}{% endfor %}");
const flags = ["--chat-template", template, "--snapshot-retention-count", `${TURNS}`];
const server = await new Server(...flags, "--context-length", "8192").start();

await server.say("Hello", { conversation_id: "seed", max_tokens: 1 });
const copy = { conversation_id: "seed" };
// Forks of forks, so that no one conversation has them all in its tree.
for (let index = 2; index < CONVERSATIONS; index++) {
  await server.post("/fork_snapshot", { ...copy, to_conversation_id: `copy-${index}` });
  copy.conversation_id = `copy-${index}`;
}
for (let turn = 0; turn < TURNS; turn++) {
  const history = turn > 0 ? "append" : "full";
  await server.say(" a", { conversation_id: "long", history, max_tokens: 1, ignore_eos: true });
}

const browser = await launchBrowser();
const page = await browser.newPage();
/** @param {string} hash */
const open = (hash) => page.evaluate((it) => location.replace(`#${it}`), hash);
const MESSAGES = ".messages:not([aria-busy]) .transcript article";

/** Each step: its name, what the user does, and what is on the page once it is done.
 * @type {[string, () => Promise<unknown>, string][]} */
const steps = [
  ["List the recent requests", () => open("requests"), ".requests"],
  ["List the conversations", () => open("conversations"), ".item"],
  [
    "Show 100 more",
    () => page.locator(".more button").dispatchEvent("click"),
    ".item:nth-child(200)",
  ],
  ["Find one by its name", () => page.fill("[type=search]", "long"), ".item[data-id=long]"],
  [
    "Open the long one: its tree and its last messages",
    () => open("conversations?id=long"),
    MESSAGES,
  ],
  ["Choose the turn before", () => page.press("[role=tree]", "ArrowUp"), MESSAGES],
  ["Choose the first turn", () => page.press("[role=tree]", "Home"), MESSAGES],
];
const devtools = await page.context().newCDPSession(page);
await devtools.send("Performance.enable", { timeDomain: "threadTicks" });

/** The time, and the CPU time of the page's own thread, which a busy machine distorts less. */
async function clocks() {
  const { metrics } = await devtools.send("Performance.getMetrics");
  return [performance.now(), 1000 * (metrics.find((it) => it.name === "TaskDuration")?.value ?? 0)];
}

const samples = steps.map(() => /** @type {number[][]} */ ([]));
for (let round = 0; round < ROUNDS; round++) {
  // The tab would remember the last round's search.
  if (round > 0) await page.evaluate(() => sessionStorage.clear());
  await page.goto(server.url);
  await page.waitForSelector(".figure");
  for (const [index, [, act, done]] of steps.entries()) {
    const before = await clocks();
    await act();
    // Until the frame after the one that first has it, which has then been painted.
    await page.evaluate(async (selector) => {
      const changes = { subtree: true, childList: true, attributes: true };
      while (!document.querySelector(selector)) {
        await new Promise((go) => {
          new MutationObserver((_, it) => go(it.disconnect())).observe(document, changes);
        });
      }
      for (const _ of [1, 2]) await new Promise(requestAnimationFrame);
    }, done);
    samples[index].push((await clocks()).map((it, clock) => it - before[clock]));
    await page.waitForTimeout(500);
  }
}
console.log("| Step | Until painted (ms) | The page's CPU time (ms) |\n|---|---|---|");
for (const [index, [name]] of steps.entries()) {
  const sorted = [0, 1].map((clock) => samples[index].map((it) => it[clock]).sort((a, b) => a - b));
  console.log(`| ${name} | ${sorted.map((it) => it[ROUNDS >> 1].toFixed(0)).join(" | ")} |`);
}
await browser.close();
await server.stop();
