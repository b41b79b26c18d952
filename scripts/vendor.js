// Copies the Markdown library that package.json pins to where the binary takes it from, so that a
// build needs no Node. With --check, fails unless the copies are the package's own bytes.

import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";

const modules = new URL("../node_modules/", import.meta.url);
const vendor = new URL("../src/http/console/vendor/", import.meta.url);
/** The library, and those that its bundle includes. */
const PACKAGES = ["markdown-it", "entities", "linkify-it", "mdurl", "punycode.js", "uc.micro"];

/** @param {string} path */
const read = (path) => readFileSync(new URL(path, modules), "utf8");

/** @param {string} name */
function licence(name) {
  const file = readdirSync(new URL(name, modules)).find((it) => it.startsWith("LICENSE"));
  return `${name}\n\n${read(`${name}/${file}`)}`;
}

const copies = {
  "markdown-it.js": read("markdown-it/dist/browser/markdown-it.esm.min.mjs"),
  "markdown-it.LICENSE": PACKAGES.map(licence).join("\n\n"),
};
mkdirSync(vendor, { recursive: true });
for (const [name, text] of Object.entries(copies)) {
  const copy = new URL(name, vendor);
  if (!process.argv.includes("--check")) writeFileSync(copy, text);
  else if (readFileSync(copy, "utf8") !== text) {
    throw new Error(`${name} is not the pinned package's; run node scripts/vendor.js`);
  }
}
