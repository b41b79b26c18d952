// Shows the screen that the address names, and the server's phase.

import { call, keys, Refusal, send } from "./api.js";
import { browser } from "./browser.js";
import { conversations } from "./conversations.js";
import { address, load, newName, note, poll } from "./dom.js";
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

const [main, phase, forget] = ["main", "#phase", "#forget"].map(
  (selector) => /** @type {HTMLElement} */ (document.querySelector(selector)),
);
/** @type {{name: string, screen?: Screen} | undefined} */
let shown;

function route() {
  const [name, query] = (location.hash.slice(1) || "overview").split("?");
  if (name === "chat") return location.replace(address("conversations", { id: newName() }));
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
  const text = await send("/health").then(
    () => "serving",
    (error) => (error instanceof Refusal ? error.message : "not answering"),
  );
  if (phase.textContent !== text) phase.textContent = text;
  phase.className = text === "serving" ? "good" : "bad";
  forget.hidden = !keys.get("ordinary");
}

/** One call finds out whether a key is needed, so that no screen has to ask twice. */
async function start() {
  const check = () => call("/recent_requests", { limit: 1 }).then(() => null);
  if (!(await load(main, check, start))) return;
  window.addEventListener("hashchange", route);
  route();
}

forget.addEventListener("click", () => {
  keys.forget();
  location.replace(location.pathname);
});
showPhase();
poll(phase, showPhase);
start();
