// Takes the README's picture: scripts/in-browser scripts/picture.js

import { fileURLToPath } from "node:url";
import { launchBrowser, Server } from "../tests/browser/support.js";

// With one thread, the replies do not depend on how many cores the machine has.
const server = await new Server("--threads", "1").start();

/** @param {string} conversation_id @param {string} content */
function start(conversation_id, content) {
  const system = { role: "system", content: "You are a travel guide. Answer in one sentence." };
  const messages = [system, { role: "user", content }];
  return server.say("", { conversation_id, messages, max_tokens: 60 });
}

/** @param {string} content @param {object} [fields] */
function append(content, fields) {
  return server.say(content, {
    conversation_id: "lisbon",
    history: "append",
    max_tokens: 60,
    ...fields,
  });
}

await start("kyoto", "When should I visit Kyoto?");
await start("oslo", "What is Oslo known for?");
await start("lisbon", "I have three days in Lisbon. Where should I start?");
await append("What should I eat there?");
await append("What can I do if it rains?", {
  branch_name: "rain",
  state_id: (await append("Name one museum.")).state_id,
});
await server.post("/save_snapshot", { conversation_id: "lisbon" });
await server.post("/fork_snapshot", {
  conversation_id: "lisbon",
  turn_number: 2,
  to_conversation_id: "lisbon-with-kids",
});
await append("How do I get around the city?");
await server.post("/flush_cache", {});
await append("Name one day trip.");

const browser = await launchBrowser();
const page = await browser.newPage({
  viewport: { width: 1200, height: 700 },
  deviceScaleFactor: 1.5,
});
await page.goto(`${server.url}/#conversations?id=lisbon`);
await page.waitForSelector("article");
await page.screenshot({ path: fileURLToPath(new URL("../docs/console.png", import.meta.url)) });
await browser.close();
await server.stop();
