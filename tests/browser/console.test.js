// The console as a user sees it. The model always gives the reply in `REPLY`, which is markup.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { folder, launchBrowser, Server } from "./support.js";

const { REPLY } = process.env;
const APPEND = { history: "append" };
const RULES = "Answer briefly, cite your sources, and never guess at a date or a name. ".repeat(3);

let browser;
before(async () => {
  browser = await launchBrowser();
});
after(() => browser.close());

/** Runs a story, and fails it on a script's error, a breach of the policy or a call elsewhere. */
function story(name, flags, steps) {
  test(name, async () => {
    const server = await new Server("--threads", "1", ...flags).start();
    const context = await browser.newContext();
    // Generous, because it only bounds a test that has already failed.
    context.setDefaultTimeout(90_000);
    const [page, faults] = [await context.newPage(), []];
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
  const node = (title) => page.getByRole("treeitem").filter({ hasText: title });
  const chosen = (title) => node(title).and(page.locator("[aria-selected]")).waitFor();
  const sees = (text, where = "body") => page.locator(where).getByText(text).first().waitFor();
  return {
    press,
    node,
    chosen,
    sees,
    open: (hash = "") => page.goto(`${server.url}/#${hash}`),
    go: (name) => page.getByRole("navigation").getByRole("link", { name }).click(),
    confirm: (verb) => press(verb, page.getByRole("dialog")),
    async send(text, title) {
      await page.getByLabel("Message", { exact: true }).fill(text);
      await page.keyboard.press("Enter");
      if (title) await chosen(title);
    },
    async enterKey(key) {
      await page.getByLabel("Key", { exact: true }).fill(key);
      await page.keyboard.press("Enter");
    },
    /** Each row's title, indented by its depth. */
    rows: () =>
      page.getByRole("treeitem").evaluateAll((rows) => {
        return rows.map((it) => " ".repeat(it.ariaLevel - 1) + it.querySelector("bdi").textContent);
      }),
    async said() {
      await page.locator(".messages:not([aria-busy]) article").first().waitFor();
      return page.locator("article .text").allTextContents();
    },
  };
}

async function turns(server, conversation_id, texts, key) {
  for (const [index, text] of texts.entries()) {
    await server.say(text, { conversation_id, ...(index > 0 && APPEND) }, key);
  }
}

/** Two requests whose system prompts differ in one word. */
async function miss(server, was, now, fields, key) {
  for (const day of [was, now]) {
    const system = { role: "system", content: `Today is ${day}. ${RULES}` };
    await server.say("", { messages: [system, { role: "user", content: "Hi" }], ...fields }, key);
  }
}

story("a newcomer chats, branches, and goes on after a crash", [], async (it) => {
  const { server, page, open, go, sees, send, node, rows, said, press, chosen } = it;
  await open();
  await sees("No request has finished");
  await sees("serving", "#phase");
  for (const screen of ["Conversations", "Sessions"]) {
    await go(screen);
    await sees("None yet");
  }
  await go("Requests");
  await sees("No request has finished lately");

  await go("Chat");
  await page.getByLabel("System prompt").fill(RULES);
  await send("One", "turn 1");
  await send("Two", "turn 2");
  await send("Three", "turn 3");
  await node("turn 1").click();
  await send("Other", "turn 4");
  assert.deepEqual(await rows(), ["turn 1", " turn 4", "turn 2", "turn 3"]);
  assert.deepEqual(await said(), [RULES, "One", REPLY, "Other", REPLY]);
  await sees("Other", "[role=tree]");

  const [last] = (await server.post("/recent_requests", {})).requests;
  const bars = page.locator("article .reuse");
  assert.equal(await bars.count(), 2);
  assert.match(await bars.last().innerText(), RegExp(`^${last.reused_tokens} reused`));
  const [part, whole] = await Promise.all(
    [".bar span", ".bar"].map((bar) => bars.last().locator(bar).boundingBox()),
  );
  const share = last.reused_tokens / (last.reused_tokens + last.computed_tokens);
  assert.ok(share > 0.8 && Math.abs(part.width / whole.width - share) < 0.01);

  await page.route("**/chat/completions", () => {}, { times: 1 });
  await send("Never mind");
  await press("Stop");
  await page.getByRole("button", { name: "Send" }).waitFor();
  assert.equal(await page.getByLabel("Message", { exact: true }).inputValue(), "Never mind");

  await press("Save");
  await it.confirm("Save");
  await sees("saved", "[role=tree]");
  await said();
  await server.stop();
  await sees("not answering", "#phase");
  await send("Still there?");
  await sees("The server does not answer", ".composer");
  await server.start();
  await press("Try again");
  await chosen("turn 5");
  assert.deepEqual((await said()).slice(3), ["Other", REPLY, "Still there?", REPLY]);
  assert.match(await bars.innerText(), /^\d{3} reused \((ram|disk)\)/);

  await page.reload();
  await chosen("turn 5");
  await go("Overview");
  const { totals } = await server.post("/recent_requests", {});
  await sees(`${totals.reused_tokens}`, ".figure strong");
  await sees("1 conversation and 5 snapshots");
  await server.post("/pause_generation", {});
  await sees("paused", "#phase");
});

story("snapshots are forked, restored, exported, and deleted only after asking", [], async (it) => {
  const { server, page, open, sees, send, node, rows, said, press, chosen, confirm } = it;
  const listed = async (id) =>
    (await server.post("/list_snapshots", { conversation_id: id })).snapshots;
  await turns(server, "plan", ["One", "Two", "Three"]);
  await open("conversations");
  await page.getByRole("link", { name: "plan" }).click();
  await chosen("turn 3");

  await node("turn 1").click();
  await press("Fork");
  await page.getByLabel("Name", { exact: true }).fill("idea");
  await confirm("Fork");
  await chosen("branch idea");
  await send("Aside");
  await sees("branch idea@", "[role=tree]");
  assert.deepEqual(await said(), ["One", REPLY, "Aside", REPLY]);

  // Another client advances the branch, and the stale page must not take it back.
  await server.say("Theirs", { conversation_id: "plan", branch_name: "idea", ...APPEND });
  await send("Mine");
  await sees("but the branch", ".composer");
  await press("Save");
  await confirm("Save");
  await sees("has no", "dialog");
  await confirm("Cancel");

  await node("turn 2").click();
  await press("Fork");
  await page.getByLabel("Fork to").selectOption("A new conversation");
  await page.getByLabel("Name", { exact: true }).fill("é".repeat(200));
  await confirm("Fork");
  await sees("has 400 bytes", "dialog");
  await page.getByLabel("Name", { exact: true }).fill("copy");
  await confirm("Fork");
  await sees("copy", ".detail h2");
  await page.getByRole("link", { name: "plan" }).click();
  await node("copy").waitFor();
  assert.deepEqual(
    (await rows()).map((row) => row.replace(/@.*/, "@")),
    ["turn 1", " branch idea", " branch idea@", "turn 2", " copy", "turn 3"],
  );

  await node("turn 2").click();
  await press("Restore");
  await confirm("Restore");
  await node("turn 2").getByText("head").waitFor();
  assert.equal((await listed("plan")).find((record) => record.head).turn_number, 2);

  const [download] = await Promise.all([page.waitForEvent("download"), press("Export")]);
  const body = readFileSync(await download.path());
  await fetch(`${server.url}/import_snapshot?conversation_id=back`, { method: "POST", body });
  assert.deepEqual(
    (await listed("back")).map((record) => record.turn_number),
    [2],
  );

  await node("turn 3").click();
  await press("Delete");
  await confirm("Cancel");
  assert.equal((await listed("plan")).length, 5);
  await press("Delete");
  await confirm("Delete");
  await node("turn 3").waitFor({ state: "detached" });
  assert.equal((await listed("plan")).length, 4);

  await press("Delete conversation");
  await confirm("Delete");
  await page.getByRole("link", { name: "plan" }).waitFor({ state: "detached" });
  assert.deepEqual([(await listed("plan")).length, (await listed("copy")).length], [0, 1]);
});

story("a session's miss is shown side by side, and its states go on as chats", [], async (it) => {
  const { server, page, open, go, sees, send, said, press, chosen, confirm } = it;
  await miss(server, "Monday", "Friday", { prompt_cache_key: "agent" });
  await open();
  await sees("system prompt: `Monday` became `Friday`");
  await page.getByRole("link", { name: "See recent requests" }).click();
  const [stored, sent] = [page.locator("del"), page.locator("ins")];
  assert.deepEqual([await stored.innerText(), await sent.innerText()], ["Monday", "Friday"]);
  const [left, right] = [await stored.boundingBox(), await sent.boundingBox()];
  assert.ok(left.y === right.y && left.x < right.x);

  await page.getByRole("link", { name: "agent" }).last().click();
  assert.match((await said())[0], /^Today is Monday/);
  await send("Go on", "turn 2");
  assert.deepEqual((await said()).slice(1), ["Hi", REPLY, "Go on", REPLY]);

  await go("Sessions");
  await page.getByRole("link", { name: "agent" }).click();
  await press("Save as a conversation");
  await confirm("Save");
  await chosen("turn 1");
  await sees("agent", ".detail h2");

  await open("sessions?id=agent");
  await press("Delete session");
  await confirm("Delete");
  await sees("None yet");
  await go("Requests");
  await page.locator(".requests").waitFor();
  assert.equal(await stored.count(), 0);
});

story("markup stays text everywhere", [], async (it) => {
  const { server, page, faults, open, go, sees, send, node, press } = it;
  const markup = (name) => `<i>${name}</i><img src=x onerror=alert(1)>"'&amp;#?=%/`;
  const conversation_id = markup("name");
  const call = { id: "1", function: { name: markup("call"), arguments: "{}" } };
  const messages = [
    { role: "user", content: markup("message"), name: markup("author") },
    { role: "assistant", reasoning_content: markup("reasoning"), tool_calls: [call] },
    { role: "user", content: markup("excerpt") },
  ];
  await server.say("", { conversation_id, messages });
  const metadata = { note: "<i>metadata</i>" };
  await server.post("/save_snapshot", { conversation_id, snapshot_id: markup("label"), metadata });
  await server.post("/fork_snapshot", { conversation_id, to_branch_name: markup("branch") });
  await server.post("/fork_snapshot", { conversation_id, to_conversation_id: markup("fork") });
  await miss(server, "<i>was", "[<i>now", { prompt_cache_key: markup("session") });
  await server.say("Hi", { rid: markup("rid") });
  async function showsAsText(...texts) {
    for (const text of texts) await sees(text);
    assert.equal(await page.locator("i, :not(.brand) > img").count(), 0);
  }

  await open("conversations");
  await page.getByRole("link", { name: conversation_id }).click();
  await page.getByText("Reasoning", { exact: true }).click();
  const names = ["name", "message", "author", "call", "reasoning", "label", "branch", "fork"];
  await showsAsText(...names.map(markup), metadata.note, REPLY);
  await sees(markup("excerpt"), "[role=tree]");
  await send(markup("typed"), "turn 2");
  await node(markup("branch")).click();
  await press("Delete");
  await showsAsText(`Delete branch ${markup("branch")}?`);
  await it.confirm("Delete");
  await showsAsText(`Deleted branch ${markup("branch")}.`);
  await go("Sessions");
  await showsAsText(markup("session"));
  await go("Requests");
  await showsAsText(markup("rid"), "Today is <i>was", "Today is [<i>now");
  await go("Overview");
  await showsAsText("`[<i>now`");

  // Had the page a flaw, its policy would still refuse the markup.
  assert.deepEqual(faults, []);
  await assert.rejects(page.evaluate("document.body.innerHTML = '<i></i>'"), /TrustedHTML/);
  await page.evaluate("fetch('http://127.0.0.1:9/').catch(() => {})");
  assert.ok(faults.splice(0).some((fault) => fault.includes("connect-src")));
});

const tenants = join(folder(), "tenants.toml");
writeFileSync(tenants, '[tenants.acme]\nkey = "acme-key"\n[tenants.zenith]\nkey = "zenith-key"\n');
const KEYS = ["--tenant-keys", tenants, "--api-key", "api-key", "--admin-api-key", "admin-key"];

story("a key is asked for, and one tenant sees nothing of another", KEYS, async (it) => {
  const { server, page, open, go, sees, send, press, chosen, enterKey } = it;
  await turns(server, "acme-plan", ["acme-text"], "acme-key");
  await miss(server, "acme-was", "acme-now", { prompt_cache_key: "acme-run" }, "acme-key");
  await open("conversations?id=acme-plan");
  await enterKey("wrong-key");
  await sees("this key does not open this route");
  await enterKey("acme-key");
  await sees("acme-text", ".messages");
  await server.stop("SIGTERM");
  await server.start();
  await page.reload();
  await send("More", "turn 2");
  await miss(server, "acme-was", "acme-new", { prompt_cache_key: "acme-run" }, "acme-key");
  await go("Requests");
  await sees("acme-new");

  await press("Forget key");
  await enterKey("zenith-key");
  const screens = { Overview: "0 conversations", Conversations: "None yet", Sessions: "None yet" };
  for (const [screen, empty] of Object.entries({ ...screens, Requests: "No request has" })) {
    await go(screen);
    await sees(empty);
    assert.doesNotMatch(await page.content(), /acme/);
  }
  await open("conversations?id=acme-plan");
  await sees("No turns yet");
  await open("sessions?id=acme-run");
  await sees("This session has no state");

  await press("Forget key");
  await enterKey("admin-key");
  await sees("0 conversations");
  await go("Chat");
  await send("Hello");
  await sees("This needs the API key");
  await enterKey("api-key");
  await chosen("turn 1");
  await send("Again", "turn 2");
});

story("the keyboard alone works it, and a narrow screen holds it", [], async (it) => {
  const { server, page, open, sees, chosen, said } = it;
  const long = "x".repeat(250);
  await turns(server, long, [long, "Two"]);
  await miss(server, "Monday", "Friday", { prompt_cache_key: long });
  async function tabTo(target) {
    await target.waitFor();
    for (let presses = 0; !(await target.evaluate((it) => it === document.activeElement)); ) {
      assert.ok(presses++ < 40, `Tab does not reach ${target}`);
      await page.keyboard.press("Tab");
    }
  }

  await page.setViewportSize({ width: 360, height: 700 });
  await open();
  for (const name of ["Conversations", long]) {
    await tabTo(page.getByRole("link", { name }).first());
    await page.keyboard.press("Enter");
  }
  await tabTo(page.getByRole("tree"));
  await page.keyboard.press("ArrowUp");
  await chosen("turn 1");
  await tabTo(page.getByRole("button", { name: "Delete", exact: true }));
  // The dialog opens on Cancel, so a second Enter deletes nothing.
  await page.keyboard.press("Enter");
  await page.keyboard.press("Enter");
  await tabTo(page.getByLabel("Message", { exact: true }));
  await page.keyboard.type("Three\n");
  await chosen("turn 3");
  assert.deepEqual(await said(), [long, REPLY, "Three", REPLY]);

  const screens = { overview: "Disk", requests: "Friday", sessions: "2 states" };
  for (const [hash, text] of Object.entries({
    ...screens,
    [`conversations?id=${long}`]: "Three",
  })) {
    await open(hash);
    await sees(text);
    const overflows = (it) => it.scrollWidth > it.clientWidth;
    for (const part of ["html", "main"])
      assert.ok(!(await page.locator(part).evaluate(overflows)), hash);
  }
  const ground = () => page.locator("body").evaluate((it) => getComputedStyle(it).backgroundColor);
  const light = await ground();
  await page.emulateMedia({ colorScheme: "dark" });
  assert.notEqual(await ground(), light);
});

const UNLISTED = ["--snapshot-trigger-policy", "manual_only"];

story("long lists and chats come in parts, and each part can fail", UNLISTED, async (it) => {
  const { server, page, open, sees, said, press, chosen } = it;
  const messages = Array.from({ length: 61 }, (_, index) => {
    return { role: index % 2 ? "assistant" : "user", content: `${index}` };
  });
  messages[0].content = `${"long ".repeat(400)}end`;
  await server.say("", { conversation_id: "long", messages });
  await server.post("/v1/completions", { conversation_id: "raw", prompt: "Once", max_tokens: 1 });
  for (let index = 0; index < 105; index++) {
    const fork = { conversation_id: "raw", head: true, to_conversation_id: `copy-${index}` };
    await server.post("/fork_snapshot", fork);
  }

  const held = new Promise((resolve) => page.route("**/list_conversations", resolve, { times: 1 }));
  await open("conversations");
  await sees("Loading…", "aside");
  await (await held).abort();
  await press("Try again");
  await press("Show more");
  await page.locator(".item").nth(106).waitFor();
  await page.getByRole("searchbox").fill("lo");
  await page.locator(".item").nth(1).waitFor({ state: "detached" });
  await page.locator(".item").click();

  await chosen("unlisted turn");
  assert.equal((await said()).length, 40);
  await page.getByRole("button", { name: "Show earlier" }).click();
  await press("Show all");
  assert.deepEqual(await said(), [...messages.map((message) => message.content), REPLY]);
  await open("conversations?id=raw");
  await sees("Once", ".messages");
});
