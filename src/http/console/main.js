// Shows the screen that the address names, and the server's phase.

import { call, keys, Refusal, send } from "./api.js";
import { browser } from "./browser.js";
import { conversations, newName } from "./conversations.js";
import { ask } from "./dialog.js";
import { address, note } from "./dom.js";
import { load } from "./failure.js";
import { forgetAll, recall, rememberFor } from "./memory.js";
import { overview } from "./overview.js";
import { requests } from "./requests.js";
import { sessions } from "./sessions.js";

/** @typedef {{element: HTMLElement, show?: (parameters: URLSearchParams) => void}} Screen */

/** @type {Map<string, () => Screen>} */
const SCREENS = new Map([
  ["overview", overview],
  ["conversations", () => browser(conversations)],
  ["sessions", () => browser(sessions)],
  ["requests", requests],
]);

/** A server that takes longer than this to say how it is counts as not answering. */
const HEALTH_MS = 4000;

/** @param {string} selector */
const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));
const main = find("main");
const phase = find("#phase");
const owner = find("#owner");
const forget = find("#forget");
/** @type {{name: string, screen?: Screen} | undefined} */
let shown;

function route() {
  const [name, query] = (location.hash.slice(1) || "overview").split("?");
  if (name === "chat") {
    return location.replace(address("conversations", { id: recall("chat") ?? newName() }));
  }
  if (shown?.name !== name) {
    shown = { name, screen: SCREENS.get(name)?.() };
    main.replaceChildren(shown.screen?.element ?? note("There is no such screen."));
  }
  shown.screen?.show?.(new URLSearchParams(query));
  for (const link of document.querySelectorAll("nav a")) {
    link.ariaCurrent = link.getAttribute("href") === `#${name}` ? "page" : null;
  }
}

/** `/health` needs no key, and its refusal names the phase. */
async function showPhase() {
  const text = await send("/health", { signal: AbortSignal.timeout(HEALTH_MS) }).then(
    () => "serving",
    (error) => (error instanceof Refusal ? error.message.split(";")[0] : "not answering"),
  );
  if (phase.textContent !== text) phase.textContent = text;
  phase.className = text === "serving" ? "good" : "bad";
}

/** One call finds out whether a key is needed, so that no screen has to ask twice. */
async function start() {
  async function check() {
    const { tenant } = await call("/recent_requests", { limit: 1 });
    rememberFor(tenant ?? "");
    if (keys.get("admin"))
      owner.textContent = tenant ? `Tenant ${tenant}` : "The server's own data";
    return null;
  }
  if (!(await load(main, check, start))) return;
  window.addEventListener("hashchange", route);
  route();
}

forget.addEventListener("click", () => {
  const text = "This tab's drafts go with it, and so do replies that are in no conversation yet.";
  ask({ title: "Forget the key?", text, verb: "Forget" }, async () => {
    forgetAll();
    location.replace(location.pathname);
  });
});
forget.hidden = !keys.get("ordinary");
showPhase();
setInterval(() => document.hidden || showPhase(), HEALTH_MS / 2);
start();
