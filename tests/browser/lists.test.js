// The lists of conversations and sessions, on each kind of store, and files.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import { APPEND, REPLY, story, turns } from "./story.js";
import { folder, startBucket } from "./support.js";

const keyFile = join(folder(), "store.key");
writeFileSync(keyFile, "ab".repeat(32));
const STORES = {
  "a folder": [],
  "an encrypted folder": ["--encryption-key-file", keyFile],
  "a bucket": startBucket,
};

for (const [store, flags] of Object.entries(STORES)) {
  story(
    `the latest come first, and any part of a name finds one, in ${store}`,
    flags,
    async (it) => {
      const { server, page, open, go, sees, press } = it;
      const names = () =>
        page.locator(".item").evaluateAll((all) => all.map((it) => it.dataset.id));
      const only = async (name) => {
        await page.locator(`.item:only-child[data-id="${name}"]`).waitFor();
      };
      await turns(server, "Trip-Lisbon", ["Where to eat?"]);
      await turns(server, "seed", ["One"]);
      for (let index = 0; index < 105; index++) {
        const fork = { conversation_id: "seed", to_conversation_id: `copy-${index}` };
        await server.post("/fork_snapshot", fork);
      }
      // A bucket tells the time in whole seconds.
      await setTimeout(1100);
      await turns(server, "zebra", ["Stripes"]);
      await turns(server, "apple", ["Cider"]);

      await open("conversations");
      await page.locator(".item").nth(99).waitFor();
      assert.deepEqual((await names()).slice(0, 2), ["apple", "zebra"]);
      assert.equal(await page.locator(".item").first().innerText(), "apple\njust now\nCider");

      // One moves to the front between the two parts of the list.
      await server.say("And to sleep?", { conversation_id: "Trip-Lisbon", ...APPEND });
      await press("Show more");
      await page.locator(".item").nth(108).waitFor();
      const all = await names();
      assert.deepEqual([all[0], all.length, new Set(all).size], ["Trip-Lisbon", 109, 109]);
      await go("Overview");
      await go("Conversations");
      await page.locator(".item").nth(108).waitFor();

      for (const [part, name] of [
        ["Lisbon", "Trip-Lisbon"],
        ["EBR", "zebra"],
        ["trip", "Trip-Lisbon"],
      ]) {
        await page.getByRole("searchbox").fill(part);
        await only(name);
      }
      await sees("And to sleep?", ".item");

      for (const prompt_cache_key of ["Agent-One", "agent-two"]) {
        await server.say(`Task of ${prompt_cache_key}`, { prompt_cache_key });
      }
      await go("Sessions");
      await sees("Task of agent-two", ".item");
      // A state's write counts as a use, so the older one may lead until both are on disk.
      await page.locator('.item:first-child[data-id="agent-two"]').waitFor();
      assert.deepEqual(await names(), ["agent-two", "Agent-One"]);
      await page.getByRole("searchbox").fill("one");
      await only("Agent-One");
    },
  );
}

story("a long list is one stop for the Tab key", [], async (it) => {
  const { server, page, open, chosen } = it;
  for (const name of ["a", "b", "c", "d", "e"]) await turns(server, name, [name]);
  await open("conversations?id=d");
  await chosen("turn 1");
  await page.locator(".item[aria-current]").focus();
  await page.keyboard.press("Tab");
  assert.equal(await page.locator("aside :focus").count(), 0);
  await page.keyboard.press("Shift+Tab");
  await page.keyboard.press("ArrowDown");
  await page.keyboard.press("Enter");
  await it.sees("c", ".transcript");
  await page.locator("[role=tree]:focus").waitFor();

  // So are the messages' buttons, but for the last message's own.
  assert.equal(await page.locator('.steps button:not([tabindex="-1"])').count(), 2);
  await page.getByRole("button", { name: "Answer again" }).press("Home");
  await page.keyboard.press("Enter");
  assert.equal(await it.draft.inputValue(), "c");
});

story("an export is imported, under another model by a rebuild", [], async (it) => {
  const { server, page, open, sees, said, press, confirm, chosen } = it;
  await turns(server, "plan", ["One", "Two"]);
  await open("conversations?id=plan");
  const [download] = await Promise.all([page.waitForEvent("download"), press("Export all")]);
  async function importAs(name, file) {
    await page.getByLabel("Exported file").setInputFiles(file);
    await page.getByLabel("Name (optional)").fill(name);
    await confirm("Import");
  }

  await press("Import");
  await importAs("bad", { name: "notes.txt", mimeType: "text/plain", buffer: Buffer.from("Hi") });
  await sees("export", "dialog .failure");
  await importAs("copy", await download.path());
  await sees("copy", ".detail h2");
  await chosen("turn 2");
  assert.deepEqual(await said(), ["One", REPLY, "Two", REPLY]);

  await server.restartWith(process.env.OTHER_MODEL);
  await press("Import");
  await importAs("rebuilt", await download.path());
  await confirm("Rebuild");
  await sees("rebuilt", ".detail h2");
  assert.deepEqual(await said(), ["One", REPLY, "Two", REPLY]);
});

const UNLISTED = ["--snapshot-trigger-policy", "manual_only"];

story("long chats come in parts, and a read that failed is tried again", UNLISTED, async (it) => {
  const { server, page, open, sees, said, press, chosen } = it;
  const messages = Array.from({ length: 61 }, (_, index) => {
    return { role: index % 2 ? "assistant" : "user", content: `${index}` };
  });
  messages[0].content = `${"long ".repeat(400)}end`;
  await server.say("", { conversation_id: "long", messages });
  await server.post("/v1/completions", { conversation_id: "raw", prompt: "Once", max_tokens: 1 });

  await page.route("**/list_conversations", (route) => route.abort());
  await open("conversations");
  await sees("The server does not answer", "aside");
  await page.unroute("**/list_conversations");
  await page.getByRole("link", { name: "long" }).click();

  await chosen("turn 1");
  assert.equal((await said()).length, 40);
  await page.getByRole("button", { name: "Show earlier" }).click();
  await press("Show all");
  assert.deepEqual(await said(), [...messages.map((message) => message.content), REPLY]);
  await open("conversations?id=raw");
  await sees("Once", ".messages");
});
