// A reply as Markdown. The library only parses; the elements are made here, and none of them can
// run a script or load anything.

import { h } from "./dom.js";
import MarkdownIt from "./markdown-it.js";

/** @typedef {ReturnType<typeof parser.parse>[number]} Token */

const parser = new MarkdownIt({ html: false });

const PLAIN_TAGS = /** @type {const} */ ([
  "p",
  "blockquote",
  "ul",
  "ol",
  "li",
  "em",
  "strong",
  "s",
  "h1",
  "h2",
  "h3",
  "h4",
  "h5",
  "h6",
  "table",
  "thead",
  "tbody",
  "tr",
  "th",
  "td",
]);

/** @param {string} text */
export function markdown(text) {
  const root = h("div", { class: "text markdown", dir: "auto" });
  build(root, parser.parse(text, {}));
  return root;
}

/** @param {HTMLElement} root @param {Token[]} tokens */
function build(root, tokens) {
  const open = [root];
  // The paragraphs of a tight list are hidden.
  for (const token of tokens.filter((it) => !it.hidden)) {
    const parent = open.at(-1) ?? root;
    if (token.nesting === 1) open.push(parent.appendChild(container(token)));
    else if (token.nesting === -1) open.pop();
    else if (token.type === "inline") build(parent, token.children ?? []);
    else parent.append(leaf(token));
  }
}

/** @param {Token} token */
function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"));
  const tag = PLAIN_TAGS.find((plain) => plain === token.tag) ?? "span";
  const element = h(tag, { start: `${token.attrGet("start") ?? ""}` });
  const alignment = `${token.attrGet("style")}`.match(/^text-align:(\w+)$/);
  if (alignment) element.style.textAlign = alignment[1];
  return element;
}

/** @param {Token} token */
function leaf(token) {
  switch (token.type) {
    case "fence":
    case "code_block":
      return h("pre", {}, token.content);
    case "code_inline":
      return h("code", {}, token.content);
    case "softbreak":
    case "hardbreak":
      return h("br");
    case "hr":
      return h("hr");
    case "image":
      return link(token.attrGet("src"), `[picture: ${token.content}]`);
    default:
      return token.content;
  }
}

/** Any address but a web page's or a letter's stays text. @param {unknown} target */
function link(target, label = "") {
  const href = String(target);
  if (!/^(https?:\/\/|mailto:)/i.test(href)) return h("span", { title: href }, label);
  return h("a", { href, title: href, target: "_blank", rel: "noopener noreferrer" }, label);
}
