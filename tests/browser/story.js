// What the console's tests share. The model always gives the reply in `REPLY`, which is markup.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { launchBrowser, Server } from "./support.js";

export const { REPLY } = process.env;
export const APPEND = { history: "append" };
export const RULES =
  "Answer briefly, cite your sources, and never guess at a date or a name. ".repeat(3);

let browser;
before(async () => {
  browser = await launchBrowser();
});
after(() => browser.close());

/**
 * Runs a story, and fails it on a script's error, a breach of the policy or a call elsewhere.
 * `flags` are the server's, or a function that gives them.
 */
export function story(name, flags, steps) {
  test(name, async () => {
    const own = typeof flags === "function" ? await flags() : flags;
    const server = await new Server("--threads", "1", ...own).start();
    const context = await browser.newContext();
    // Generous, because it only bounds a test that has already failed.
    context.setDefaultTimeout(Number(process.env.PATIENCE_MS ?? 90_000));
    const page = await context.newPage();
    const faults = [];
    page.on("pageerror", (error) => faults.push(error.stack));
    page.on("console", (it) => /Security Policy|Trusted/.test(it.text()) && faults.push(it.text()));
    page.on("request", (it) => it.url().includes(server.url) || faults.push(it.url()));
    try {
      await steps({ server, page, faults, ...helpers(server, page) });
      assert.deepEqual(faults, []);
    } catch (error) {
      console.log(faults, await page.locator("body").innerText(), server.log);
      throw error;
    } finally {
      await context.close();
      await server.stop();
    }
  });
}

function helpers(server, page) {
  const press = (name, within = page) => within.getByRole("button", { name, exact: true }).click();
  const node = (title) =>
    page.getByRole("treeitem").filter({ has: page.getByText(title, { exact: true }) });
  const draft = page.getByLabel("Message", { exact: true });
  const chosen = (title) => node(title).and(page.locator("[aria-selected]")).waitFor();
  const sees = (text, where = "body") => page.locator(where).getByText(text).first().waitFor();
  return {
    press,
    node,
    chosen,
    sees,
    draft,
    open: (hash = "") => page.goto(`${server.url}/#${hash}`),
    go: (name) => page.getByRole("navigation").getByRole("link", { name }).click(),
    confirm: (verb) => press(verb, page.getByRole("dialog")),
    async send(text, title) {
      await page.locator(".composer .primary:not([aria-disabled])").waitFor();
      await draft.fill(text);
      await page.keyboard.press("Enter");
      if (title) await chosen(title);
    },
    async enterKey(key) {
      await page.getByLabel("Key", { exact: true }).fill(key);
      await page.keyboard.press("Enter");
    },
    /** Adds fields to the page's next request for a reply, which the real server then answers. */
    nextReply: (fields) =>
      page.route(
        "**/chat/completions",
        (route) => route.continue({ postData: { ...route.request().postDataJSON(), ...fields } }),
        { times: 1 },
      ),
    /** Holds back the page's next call of a route. Gives a function that waits for it and lets it go. */
    async hold(path) {
      let arrive;
      const arrived = new Promise((resolve) => {
        arrive = resolve;
      });
      await page.route(`**${path}`, arrive, { times: 1 });
      return async () => (await arrived).continue();
    },
    listed: async (conversation_id) =>
      (await server.post("/list_turns", { conversation_id })).turns,
    /** Each row's title, indented by its depth. */
    rows: () =>
      page.getByRole("treeitem").evaluateAll((rows) => {
        return rows.map((it) => " ".repeat(it.ariaLevel - 1) + it.querySelector("bdi").textContent);
      }),
    async said() {
      await page.locator(".messages:not([aria-busy]) .transcript article").first().waitFor();
      return page.locator(".transcript article > .text").allTextContents();
    },
  };
}

export async function turns(server, conversation_id, texts, key) {
  for (const [index, text] of texts.entries()) {
    await server.say(text, { conversation_id, ...(index > 0 && APPEND) }, key);
  }
}

/** Two requests whose system prompts differ in one word. */
export async function miss(server, was, now, fields, key) {
  for (const day of [was, now]) {
    const system = { role: "system", content: `Today is ${day}. ${RULES}` };
    await server.say("", { messages: [system, { role: "user", content: "Hi" }], ...fields }, key);
  }
}
