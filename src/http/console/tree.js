// Draws how states descend from each other. The head's line runs straight down and the others go
// aside, so even thousands of turns stay narrow.

import { h } from "./dom.js";
import { count } from "./figures.js";

/**
 * @typedef {object} TreeNode
 * @property {string} key Unique in its tree, and part of the page's address.
 * @property {string | null} [parent] The key of the node that it continues. That may be gone.
 * @property {string} title
 * @property {string} excerpt
 * @property {string[]} marks
 * @property {string[]} [branches]
 * @property {number} [tokens]
 */
/**
 * @typedef {object} Row
 * @property {TreeNode} node
 * @property {boolean[]} rails For each column to its left, whether a line passes there.
 * @property {"none" | "above" | "left"} from Where the line to its parent comes from.
 * @property {boolean} hasChildren
 */

const COLUMN = 16;
/** A row's height, as in the style sheet. */
const HEIGHT = 48;
/** Rows that are drawn beyond each edge, so that scrolling shows no gap. */
const SPARE_ROWS = 4;

/** Each node gets exactly one row. @param {TreeNode[]} nodes */
function layOut(nodes) {
  const children = new Map(nodes.map((node) => [node.key, /** @type {TreeNode[]} */ ([])]));
  /** @type {TreeNode[]} */
  const roots = [];
  for (const node of nodes) (children.get(node.parent ?? "") ?? roots).push(node);
  const childrenOf = (/** @type {TreeNode} */ node) => children.get(node.key) ?? [];

  const parentsFirst = [...roots];
  for (const node of parentsFirst) parentsFirst.push(...childrenOf(node));
  /** How many nodes each one leads to. The head outweighs all others. */
  const weights = new Map();
  for (const node of parentsFirst.reverse()) {
    const own = node.marks.includes("head") ? nodes.length : 1;
    const below = childrenOf(node).reduce((sum, child) => sum + weights.get(child), 0);
    weights.set(node, own + below);
  }

  /** @type {Row[]} */
  const rows = [];
  /** @param {TreeNode | undefined} node @param {boolean[]} rails @param {Row["from"]} from */
  function line(node, rails, from) {
    while (node) {
      const all = childrenOf(node);
      rows.push({ node, rails, from, hasChildren: all.length > 0 });
      const own = all.filter((child) => !child.marks.includes("fork"));
      const next = own.sort((a, b) => weights.get(b) - weights.get(a)).at(0);
      const aside = all.filter((child) => child !== next);
      for (const child of aside) line(child, [...rails, !!next || child !== aside.at(-1)], "left");
      node = next;
      from = "above";
    }
  }
  for (const root of roots) line(root, [], "none");
  return rows;
}

/** @param {Row} row */
function graph({ rails, from, hasChildren }) {
  const x = (rails.length + 0.5) * COLUMN;
  const y = COLUMN;
  const lines = rails.map((passes, at) => (passes ? `M${(at + 0.5) * COLUMN} 0v${HEIGHT}` : ""));
  if (from === "above") lines.push(`M${x} 0V${y}`);
  if (from === "left") lines.push(`M${x - COLUMN} 0q0 ${y} ${COLUMN} ${y}`);
  if (hasChildren) lines.push(`M${x} ${y}V${HEIGHT}`);
  /** @param {string} tag @param {Record<string, string | number>} attributes */
  function shape(tag, attributes) {
    const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
    for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, `${value}`);
    return element;
  }
  const svg = shape("svg", { width: x + COLUMN / 2, height: HEIGHT, "aria-hidden": "true" });
  svg.append(shape("path", { d: lines.join("") }), shape("circle", { cx: x, cy: y, r: 4.5 }));
  return svg;
}

/** @param {Row} row @param {number} index */
function drawRow(row, index) {
  const { title, marks, branches = [], tokens, excerpt } = row.node;
  const level = `${row.rails.length + 1}`;
  const item = h(
    "div",
    { id: `node-${index}`, role: "treeitem", "aria-level": level, class: marks.join(" ") },
    graph(row),
    h(
      "p",
      {},
      h("bdi", { class: "title" }, title),
      marks.map((mark) => h("span", { class: "mark" }, mark)),
      branches.map((name) => h("bdi", { class: "mark branch", title: `branch ${name}` }, name)),
      tokens !== undefined && h("span", { class: "muted" }, count(tokens, "token")),
    ),
    h("p", { class: "excerpt muted" }, h("bdi", {}, excerpt)),
  );
  item.style.top = `${index * HEIGHT}px`;
  return item;
}

/** @param {(key: string) => void} onChoice */
export function tree(onChoice) {
  const attributes = { role: "tree", "aria-label": "Turns, branches and forks", tabindex: "0" };
  const element = h("div", { ...attributes, keydown, scroll: draw });
  new ResizeObserver(draw).observe(element);
  /** @type {TreeNode[]} */
  let nodes = [];
  /** @type {Row[]} */
  let rows = [];
  /** @type {Map<number, HTMLElement>} */
  let items = new Map();
  let chosen = -1;

  /** Only the rows in sight are on the page, and the chosen one. */
  function draw() {
    const first = Math.floor(element.scrollTop / HEIGHT) - SPARE_ROWS;
    const length = Math.ceil(element.clientHeight / HEIGHT) + 2 * SPARE_ROWS;
    const near = Array.from({ length }, (_, at) => first + at);
    const wanted = [...near, chosen].filter((index) => rows[index]).sort((a, b) => a - b);
    const before = items;
    items = new Map();
    for (const index of new Set(wanted)) {
      const item = before.get(index) ?? newItem(index);
      item.ariaSelected = index === chosen ? "true" : null;
      items.set(index, item);
    }
    const isSame = `${[...items.keys()]}` === `${[...before.keys()]}`;
    if (!isSame || items.size === 0) element.replaceChildren(...items.values());
  }

  /** @param {number} index */
  function newItem(index) {
    const { key } = rows[index].node;
    const item = drawRow(rows[index], index);
    item.addEventListener("click", () => onChoice(key));
    return item;
  }

  /** @param {KeyboardEvent} event */
  function keydown(event) {
    const moves = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -1e9, End: 1e9 };
    const move = new Map(Object.entries(moves)).get(event.key);
    if (move === undefined || rows.length === 0) return;
    event.preventDefault();
    onChoice(rows[Math.min(Math.max(chosen + move, 0), rows.length - 1)].node.key);
  }

  /** Scrolls only if the choice has changed. @param {TreeNode[]} next @param {string} key */
  function show(next, key) {
    const isNewChoice = rows[chosen]?.node.key !== key;
    if (next === nodes && !isNewChoice) return;
    if (next !== nodes) {
      nodes = next;
      rows = layOut(nodes);
      items = new Map();
      element.style.setProperty("--height", `${rows.length * HEIGHT}px`);
    }
    chosen = rows.findIndex((row) => row.node.key === key);
    if (isNewChoice) {
      const lowest = (chosen + 1) * HEIGHT - element.clientHeight;
      element.scrollTop = Math.min(Math.max(element.scrollTop, lowest), chosen * HEIGHT);
    }
    draw();
    element.setAttribute("aria-activedescendant", `node-${chosen}`);
  }

  return { element, show };
}
