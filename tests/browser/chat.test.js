// Chatting: nothing that was typed is lost, and every way that a reply can end is said.

import assert from "node:assert/strict";
import { APPEND, REPLY, RULES, story, turns } from "./story.js";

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

  await press("Save");
  await it.confirm("Save");
  await sees("saved", "[role=tree]");
  await said();
  await server.stop();
  await sees("not answering", "#phase");
  await send("Still there?");
  await sees("The server does not answer", ".pending");
  await server.start();
  await press("Send again");
  await chosen("turn 5");
  assert.deepEqual((await said()).slice(3), ["Other", REPLY, "Still there?", REPLY]);
  assert.match(await bars.innerText(), /^\d{3} reused \((ram|disk)\)/);

  await page.reload();
  await chosen("turn 5");
  await go("Overview");
  const { totals } = await server.post("/recent_requests", {});
  await sees(`${totals.reused_tokens}`, ".figure strong");
  await sees("1 conversation and");
  await server.post("/pause_generation", {});
  await sees("paused", "#phase");
});

/** A reply that goes on until something ends it. */
const ENDLESS = { ignore_eos: true, max_tokens: 60_000 };
const ROOMY = ["--context-length", "65536"];

story("a draft outlives another screen and a reload, and Chat returns to it", [], async (it) => {
  const { server, page, open, go, draft, send, said, press, chosen } = it;
  await turns(server, "other", ["One"]);
  await open("chat");
  await page.getByLabel("System prompt").fill("Be brief.");
  await draft.fill("Half a\nthought");
  await go("Overview");
  await open("conversations?id=other");
  await chosen("turn 1");
  assert.equal(await draft.inputValue(), "");
  await page.reload();
  await go("Chat");
  await it.sees("A message starts it");
  assert.equal(await draft.inputValue(), "Half a\nthought");

  await send("Whole", "turn 1");
  assert.deepEqual(await said(), ["Be brief.", "Whole", REPLY]);
  await draft.fill("Next");
  await page.locator("article").nth(1).getByRole("button", { name: "Edit" }).click();
  await draft.fill("Edited");
  await page.reload();
  assert.equal(await draft.inputValue(), "Edited");
  await press("Cancel the edit");
  assert.equal(await draft.inputValue(), "Next");
  await press("New chat");
  await it.sees("A message starts it");
  assert.equal(await draft.inputValue(), "");
});

story("a running reply outlives another turn and another screen", [], async (it) => {
  const { server, page, open, go, sees, send, node, said, chosen, hold } = it;
  await turns(server, "c", ["One", "Two"]);
  await open("conversations?id=c");
  let release = await hold("/chat/completions");
  await send("Three");
  await node("turn 1").click();
  await sees("After turn 2", ".pending");
  await node("turn 2").click();
  await go("Overview");
  await go("Chat");
  await sees("Three", ".pending");
  await release();
  await chosen("turn 3");

  release = await hold("/chat/completions");
  await send("Four");
  await go("Sessions");
  const readBack = page.waitForResponse("**/get_messages");
  await release();
  await readBack;
  await page.goBack();
  await chosen("turn 4");
  await send("Five", "turn 5");
  assert.deepEqual(
    (await said()).filter((text) => text !== REPLY),
    ["One", "Two", "Three", "Four", "Five"],
  );

  release = await hold("/chat/completions");
  await send("Six");
  await node("turn 1").click();
  await release();
  await sees("The reply is turn 6.", "#toast");
  await chosen("turn 1");
});

story("a double click sends once, and stops nothing", [], async (it) => {
  const { server, page, open, draft, chosen, hold, listed } = it;
  await turns(server, "c", ["One"]);
  await open("conversations?id=c");
  await chosen("turn 1");
  const release = await hold("/chat/completions");
  await draft.fill("Two");
  await page.getByRole("button", { name: "Send" }).dblclick({ delay: 50 });
  await release();
  await chosen("turn 2");
  assert.equal((await listed("c")).length, 2);
});

const HURRIED = [...ROOMY, "--drain-seconds", "0"];

story("a reply that is broken off says why, and stays readable", HURRIED, async (it) => {
  const { server, page, open, sees, send, said, press, chosen, nextReply, listed } = it;
  await turns(server, "c", ["One"]);
  await open("conversations?id=c");
  async function breakOff(text, act, words) {
    await nextReply(ENDLESS);
    await send(text);
    await sees(REPLY, ".pending [aria-busy]");
    await act();
    await sees(words, ".pending .failure");
    await sees(text, ".pending");
    await sees(REPLY, ".pending");
  }

  await breakOff("Stopped", () => press("Stop"), "You stopped this reply.");
  await press("Edit the message");
  assert.equal(await it.draft.inputValue(), "Stopped");

  await breakOff("Reloaded", () => page.reload(), "The page was reloaded");
  await press("Discard");
  assert.equal((await listed("c")).length, 1);

  await breakOff("Paused", () => server.post("/pause_generation", {}), "paused or stopped");
  await press("Send again");
  await sees("generation is paused", ".pending .failure");
  await sees(REPLY, ".pending");
  await press("Resume the server and send");
  await chosen("turn 2");

  await breakOff("Ended", () => server.stop("SIGTERM"), "paused or stopped");
  await sees("not answering", "#phase");
  await server.start();
  await press("Send again");
  await chosen("turn 3");

  await breakOff("Killed", () => server.stop(), "The connection broke");
  await server.start();
  await nextReply({ max_tokens: 1 });
  await press("Keep it and go on");
  await chosen("turn 4");
  const texts = await said();
  assert.deepEqual(texts.slice(0, -1), ["One", REPLY, "Paused", REPLY, "Ended", REPLY, "Killed"]);
  assert.ok(texts.at(-1).startsWith(REPLY));
});

story("a frozen server does not count as serving", [], async ({ server, open, sees }) => {
  await open();
  await sees("serving", "#phase");
  server.signal("SIGSTOP");
  await sees("not answering", "#phase");
  server.signal("SIGCONT");
  await sees("serving", "#phase");
});

story("a reply that was cut says so and goes on, and a long one stays whole", [], async (it) => {
  const { server, open, sees, send, said, press, chosen, nextReply, listed } = it;
  await open("conversations?id=c");
  await send("One", "turn 1");
  await nextReply({ max_tokens: 2 });
  await send("Two", "turn 2");
  await sees("This reply was cut off");
  await press("Go on");
  await chosen("turn 3");
  assert.equal((await said()).length, 4);
  assert.equal((await listed("c")).at(-1).head, true);

  const long = `${"word ".repeat(400)}end`;
  const messages = [
    { role: "user", content: "Talk" },
    { role: "assistant", content: long },
  ];
  await server.say("", { conversation_id: "c", ...APPEND, messages, max_tokens: 0 });
  await chosen("turn 4");
  assert.equal((await said()).at(-1), long);
});

story(
  "past the context, it says what was left out, and the tree holds",
  ["--context-length", "512"],
  async (it) => {
    const { page, open, go, sees, send, rows, said } = it;
    await open("conversations?id=c");
    const titles = [1, 2, 3, 4, 5, 6].map((number) => `turn ${number}`);
    for (const title of titles) await send(`This is ${title}. `.repeat(6), title);
    await sees("this reply did not see its oldest");
    assert.deepEqual(await rows(), titles);
    assert.equal((await said()).length, 12);

    await send("x".repeat(600));
    await sees("The message is too long for the model", ".pending");
    await it.press("Edit the message");
    assert.equal(await it.draft.inputValue(), "x".repeat(600));
    await go("Overview");
    await sees("truncation: the oldest messages");
    assert.equal(await page.locator(".causes li").count(), 1);
  },
);

story("a full store loses neither message nor reply", ["--max-disk-gb", "0.000001"], async (it) => {
  const { page, open, sees, send, listed } = it;
  await open("conversations?id=c");
  await send("One");
  await sees(/full/, ".pending .failure");
  await page.reload();
  await sees("One", ".pending");
  await sees(REPLY, ".pending");
  await page.getByRole("link", { name: "See the store's use" }).waitFor();
  assert.deepEqual(await listed("c"), []);
});

story("another model's state is rebuilt at a click", [], async (it) => {
  const { server, open, send, said, press, chosen, confirm, node } = it;
  await turns(server, "c", ["One", "Two"]);
  await server.restartWith(process.env.OTHER_MODEL);
  await open("conversations?id=c");
  await send("Three");
  await it.sees("computed by another model", ".pending");
  await press("Rebuild and send");
  await chosen("turn 3");
  assert.deepEqual((await said()).slice(3), [REPLY, "Three", "Other"]);

  await node("turn 1").click();
  await press("Make head");
  await confirm("Make head");
  await confirm("Rebuild");
  await node("turn 1").getByText("head").waitFor();
});
