// The tree: it is the server's own, and the head moves only when the user asks.

import assert from "node:assert/strict";
import { APPEND, REPLY, story, turns } from "./story.js";

const numbers = (all) => all.map((turn) => turn.turn_number);
const heads = (all) => numbers(all.filter((turn) => turn.head));

story("talking from turn 2 of 15 makes a branch, and leaves the head", [], async (it) => {
  const { server, page, open, send, node, said, chosen, listed, press, confirm } = it;
  await turns(
    server,
    "c",
    Array.from({ length: 15 }, (_, index) => `${index + 1}`),
  );
  await open("conversations?id=c");
  await chosen("turn 15");
  await page.getByRole("tree").press("Home");
  await node("turn 2").click();
  await send("Aside", "turn 16");
  await send("Further", "turn 17");
  assert.deepEqual(await said(), ["1", REPLY, "2", REPLY, "Aside", REPLY, "Further", REPLY]);
  let all = await listed("c");
  assert.deepEqual([heads(all), all.at(-1).branches], [[15], ["from-2"]]);

  await node("turn 2").click();
  await page.getByLabel("Send on").selectOption("head");
  await send("Instead", "turn 18");
  all = await listed("c");
  assert.deepEqual([heads(all), all.at(-1).parent], [[18], all[1].state_id]);

  await page.getByRole("tree").press("Home");
  await press("Make head");
  await confirm("Make head");
  await node("turn 1").getByText("head").waitFor();
  assert.deepEqual(heads(await listed("c")), [1]);
});

story("another client's turns appear, and are never pushed aside", [], async (it) => {
  const { server, open, sees, send, node, said, press, chosen, hold, listed } = it;
  const theirs = (text, fields) => server.say(text, { conversation_id: "c", ...APPEND, ...fields });
  await turns(server, "c", ["One"]);
  await open("conversations?id=c");
  await chosen("turn 1");
  await it.draft.fill("Typing");
  await theirs("Two");
  await chosen("turn 2");
  assert.equal(await it.draft.inputValue(), "Typing");

  async function race(mine, other, fields) {
    const release = await hold("/chat/completions");
    await send(mine);
    await theirs(other, fields);
    await release();
    await sees("Another client has changed this conversation", ".pending");
    await node(other).waitFor();
  }
  await race("Mine", "Three");
  await press("Send after the latest turn");
  await chosen("turn 4");
  assert.deepEqual((await said()).slice(4), ["Three", REPLY, "Mine", REPLY]);

  await race("Aside", "Five");
  await press("Send on a new branch");
  await node("from-4").waitFor();
  assert.deepEqual(heads(await listed("c")), [5]);

  await node("from-4").click();
  await race("Mine again", "Seven", { branch_name: "from-4" });
  await press("Send after the latest turn");
  await chosen("turn 8");
  assert.deepEqual((await said()).slice(8), ["Aside", REPLY, "Seven", REPLY, "Mine again", REPLY]);

  // A reader of an earlier turn is left there.
  await node("turn 1").click();
  await theirs("Nine");
  await node("turn 9").waitFor();
  await chosen("turn 1");
});

story("any message can be edited or answered again, on a branch", [], async (it) => {
  const { server, page, open, send, node, said, press, chosen, listed } = it;
  const messages = [
    { role: "system", content: "Rules" },
    { role: "user", content: "One" },
  ];
  await server.say("", { conversation_id: "c", messages });
  for (const text of ["Two", "Three"]) await server.say(text, { conversation_id: "c", ...APPEND });
  await open("conversations?id=c");
  async function on(index, step) {
    await node("turn 3").click();
    await said();
    await press(step, page.locator("article").nth(index));
  }

  await on(3, "Edit");
  assert.equal(await it.draft.inputValue(), "Two");
  await send("Second", "turn 4");
  assert.deepEqual(await said(), ["Rules", "One", REPLY, "Second", REPLY]);

  await on(4, "Answer again");
  await chosen("turn 5");
  assert.deepEqual(await said(), ["Rules", "One", REPLY, "Two", REPLY]);

  await on(4, "Edit");
  await send("My own answer", "turn 6");
  await send("Next", "turn 7");
  assert.deepEqual((await said()).slice(3), ["Two", "My own answer", "Next", REPLY]);

  await on(0, "Edit");
  await send("Other rules", "turn 8");
  assert.deepEqual(await said(), ["Other rules", "One", REPLY]);

  const all = await listed("c");
  assert.deepEqual(heads(all), [3]);
  assert.deepEqual(
    all.slice(3, 6).map((turn) => turn.parent),
    Array(3).fill(all[0].state_id),
  );
});

story("labels, deletes and forks leave the ancestry true", [], async (it) => {
  const { server, page, open, sees, send, node, rows, press, chosen, confirm, listed } = it;
  async function fork(to, name) {
    await page.getByLabel("Fork to").selectOption(to);
    await page.getByLabel("Name", { exact: true }).fill(name);
    await confirm("Fork");
  }
  await turns(server, "taken", ["Theirs"]);
  await turns(server, "plan", ["One", "Two", "Three", "Four"]);
  await open("conversations?id=plan");

  await node("turn 3").click();
  await press("Fork");
  await fork("A new conversation", "é".repeat(200));
  await sees("has 400 bytes", "dialog");
  await fork("A new conversation", "taken");
  await sees("That name is taken", "dialog");
  assert.equal((await listed("taken")).length, 1);
  await fork("A new conversation", "copy");
  await sees("copy", ".detail h2");

  await open("conversations?id=plan");
  await node("turn 4").click();
  await press("Fork");
  await fork("A branch of this conversation", "idea");
  await node("idea").waitFor();
  await send("Aside", "turn 5");
  assert.deepEqual(heads(await listed("plan")), [4]);

  for (const title of ["turn 1", "turn 3"]) {
    await node(title).click();
    await press("Save");
    await page.getByLabel("Label").fill("alike");
    await confirm("Save");
    await node(title).getByText("saved").waitFor();
  }
  await node("turn 2").click();
  await press("Delete");
  await confirm("Cancel");
  assert.equal((await listed("plan")).length, 5);
  await press("Delete");
  await confirm("Delete");
  await chosen("turn 1");
  assert.deepEqual(await rows(), ["turn 1", "turn 3", " copy", "turn 4", "turn 5"]);
  // Only the first row has no line that leads up to a parent.
  const lines = await page
    .locator("[role=treeitem] path")
    .evaluateAll((all) => all.map((it) => it.getAttribute("d")));
  assert.deepEqual(
    lines.map((line) => / 0[Vq]/.test(line)),
    [false, true, true, true, true],
  );

  await node("turn 4").click();
  await press("Delete");
  await page.getByLabel("What to delete").selectOption("This turn and all after it");
  await confirm("Delete");
  await chosen("turn 3");
  assert.deepEqual(numbers(await listed("plan")), [1, 3]);

  await press("Delete conversation");
  const release = await it.hold("/delete_conversation");
  await confirm("Delete");
  assert.ok(await page.getByRole("button", { name: "Cancel" }).isDisabled());
  await page.keyboard.press("Escape");
  assert.ok(await page.getByRole("dialog").isVisible());
  await release();
  await page.locator(".item[data-id=plan]").waitFor({ state: "detached" });
  await open("conversations?id=plan");
  await sees("There is no conversation of this name");
  assert.deepEqual([await rows(), (await listed("copy")).length], [[], 1]);
});

story(
  "a save tells when it expires, and keeps that",
  ["--snapshot-ttl-seconds", "3600"],
  async (it) => {
    const { server, page, open, sees, press, confirm } = it;
    async function hoursLeftAfterSave() {
      await confirm("Save");
      await page.getByRole("dialog").waitFor({ state: "detached" });
      const { expires_at } = await server.post("/get_messages", { conversation_id: "c" });
      return Math.round((Date.parse(expires_at) - Date.now()) / 3_600_000);
    }
    await turns(server, "c", ["One"]);
    await open("conversations?id=c");
    await press("Save");
    assert.equal(await hoursLeftAfterSave(), 1);
    await sees("It expires", "#toast");
    await sees("expires", ".facts");

    await press("Save");
    await page.getByLabel("Expires after").fill("48");
    assert.equal(await hoursLeftAfterSave(), 48);
    await press("Save");
    assert.equal(await hoursLeftAfterSave(), 48);
  },
);
