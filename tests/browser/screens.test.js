// Sessions, causes, markup, keys, and small screens.

import assert from "node:assert/strict";
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { miss, REPLY, story, turns } from "./story.js";
import { folder } from "./support.js";

story(
  "a session's miss is shown side by side, and only a save makes a chat of it",
  [],
  async (it) => {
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
    assert.equal(await it.draft.count(), 0);

    await turns(server, "agent", ["Another chat"]);
    await press("Save as a conversation");
    await confirm("Save");
    await sees("That name is taken", "dialog");
    assert.equal((await it.listed("agent")).length, 1);
    await page.getByLabel("Name of the new conversation").fill("kept");
    await confirm("Save");
    await chosen("turn 1");
    await send("Go on", "turn 2");
    assert.deepEqual((await said()).slice(1), ["Hi", REPLY, "Go on", REPLY]);

    await open("sessions?id=agent");
    await press("Delete session");
    await confirm("Delete");
    await sees("None yet");
    await go("Requests");
    await page.locator(".requests").waitFor();
    assert.equal(await stored.count(), 0);
  },
);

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
  const names = ["name", "message", "author", "call", "reasoning", "label", "fork"];
  await showsAsText(...names.map(markup), metadata.note, REPLY);
  await sees(markup("branch"), "[role=tree]");
  await sees(markup("excerpt"), "[role=tree]");
  await send(markup("typed"), "turn 2");
  await node(markup("branch")).click();
  await press("Delete conversation");
  await showsAsText(`Delete ${conversation_id}?`);
  await it.confirm("Cancel");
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
  await sees("The server does not take that key here.");
  assert.doesNotMatch(await page.locator("main").innerText(), /route|Bearer/);
  await enterKey("acme-key");
  await sees("Tenant acme", "#owner");
  await sees("acme-text", ".messages");
  await server.stop("SIGTERM");
  await server.start();
  await page.reload();
  await send("More", "turn 2");
  await miss(server, "acme-was", "acme-new", { prompt_cache_key: "acme-run" }, "acme-key");
  await it.draft.fill("acme-draft");
  await go("Requests");
  await sees("acme-new");

  await press("Forget key");
  await it.confirm("Forget");
  await enterKey("zenith-key");
  await sees("Tenant zenith", "#owner");
  assert.doesNotMatch(await page.evaluate("JSON.stringify(sessionStorage)"), /acme/);
  const screens = { Overview: "0 conversations", Conversations: "None yet", Sessions: "None yet" };
  for (const [screen, empty] of Object.entries({ ...screens, Requests: "No request has" })) {
    await go(screen);
    await sees(empty);
    assert.doesNotMatch(await page.content(), /acme/);
  }
  await open("conversations?id=acme-plan");
  await sees("There is no conversation of this name");
  await open("sessions?id=acme-run");
  await sees("This session has no state");

  await press("Forget key");
  await it.confirm("Forget");
  await enterKey("admin-key");
  await sees("The server's own data", "#owner");
  await go("Chat");
  await send("Hello");
  await sees("This needs the API key");
  for (const key of ["wrong-key", "acme-key"]) {
    const answered = page.waitForResponse("**/get_server_info");
    await enterKey(key);
    await answered;
    await sees("That is not the API key");
    await sees("Hello", ".pending");
  }
  await enterKey("api-key");
  await chosen("turn 1");
  assert.deepEqual(await it.said(), ["Hello", REPLY]);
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

  await page.setViewportSize({ width: 360, height: 640 });
  await open();
  for (const name of ["Conversations", long]) {
    await tabTo(page.getByRole("link", { name }).first());
    await page.keyboard.press("Enter");
  }
  await chosen("turn 2");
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
  const send = await page.getByRole("button", { name: "Send" }).boundingBox();
  const messages = await page.locator(".messages").boundingBox();
  assert.ok(send.y + send.height <= 640 && messages.y > 0 && messages.height > 150);
  assert.equal(await page.locator("main").evaluate((it) => it.scrollHeight - it.clientHeight), 0);

  const screens = { overview: "Disk", requests: "Friday", sessions: "just now" };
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

const MARKDOWN = `# Plan
Some **bold** \`<code>\` &amp; a [link](https://example.com/a).

3. third
4. fourth

\`\`\`html
<script>alert(1)</script>
\`\`\`

| Day | Cost |
|---|--:|
| Monday | 5 |

![a cat](/console/icon.svg?cat) <img src="/console/icon.svg?tag"> <script>alert(2)</script>
[run](javascript:alert(3)) [near](/export_snapshot) <style>p { display: none }</style>`;

story("a reply is shown as Markdown, which can run nothing and load nothing", [], async (it) => {
  const { server, page, open, sees, said } = it;
  const messages = [
    { role: "user", content: "**mine**" },
    { role: "assistant", content: MARKDOWN },
    { role: "user", content: "Thanks" },
  ];
  await server.say("", { conversation_id: "c", messages });
  const loaded = [];
  page.on("request", (request) => loaded.push(request.url()));
  await open("conversations?id=c");

  assert.equal((await said())[0], "**mine**");
  const reply = page.locator(".markdown").first();
  const texts = (selector) => reply.locator(selector).allTextContents();
  assert.deepEqual(await texts("h1, strong, code, ol[start='3'] li, pre, td"), [
    "Plan",
    "bold",
    "<code>",
    "third",
    "fourth",
    "<script>alert(1)</script>\n",
    "Monday",
    "5",
  ]);
  await sees("& a link", ".transcript");
  await sees("[picture: a cat]", ".transcript");
  await sees("<script>alert(2)</script>", ".transcript");
  assert.deepEqual(await texts("a"), ["link"]);
  assert.equal(await reply.locator("img, script, style").count(), 0);
  assert.deepEqual(
    loaded.filter((url) => url.includes("icon.svg?")),
    [],
  );
});
