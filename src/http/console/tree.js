// Draws how states descend from each other. The longest line runs straight down and the others go
// aside, so even thousands of turns stay narrow.

import { h } from "./dom.js";
import { count } from "./figures.js";

/**
 * @typedef {object} TreeNode
 * @property {string} key Unique in its tree, and part of the page's address.
 * @property {string} [name] What its children call it. Callers choose these, so they may repeat or loop.
 * @property {string | null} [parent] The `name` of the node that it continues.
 * @property {string} title
 * @property {string[]} marks
 * @property {() => string[]} facts
 * @property {boolean} [isDefault]
 * @property {string} [state]
 * @property {number} [tokens]
 * @property {{turn_number?: number | null, branch_name?: string | null}} [selector]
 * @property {string} [fork] The conversation that it stands for.
 * @property {TreeNode} [above] Its parent, once it is laid out.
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
  const named = new Map(nodes.map((it) => [it.name, it]));
  const parentOf = (/** @type {TreeNode} */ it) => (it.parent ? named.get(it.parent) : undefined);
  const all = new Map(nodes.map((it) => [it, /** @type {TreeNode[]} */ ([])]));
  for (const node of nodes) all.get(parentOf(node) ?? node)?.push(node);

  // What no true root reaches is part of a loop, and becomes a root itself.
  const [reached, roots] = [new Set(), /** @type {TreeNode[]} */ ([])];
  for (const root of [...nodes.filter((it) => !parentOf(it)), ...nodes]) {
    if (reached.has(root)) continue;
    roots.push(root);
    reached.add(root);
    for (const queue = [root]; queue.length > 0; ) {
      const above = queue.pop();
      for (const child of (above && all.get(above)) ?? []) {
        if (reached.has(child)) continue;
        child.above = above;
        reached.add(child);
        queue.push(child);
      }
    }
  }
  const sizes = new Map();
  for (const node of [...reached].reverse()) {
    sizes.set(node, (sizes.get(node) ?? 0) + 1);
    sizes.set(node.above, (sizes.get(node.above) ?? 0) + sizes.get(node));
  }
  /** Among equals, a turn goes straight on before a branch does. @param {TreeNode} it */
  const weight = (it) => sizes.get(it) - (it.selector?.branch_name ? 0.5 : 0);

  /** @type {Row[]} */
  const rows = [];
  /** @param {TreeNode | undefined} node @param {boolean[]} rails @param {Row["from"]} from */
  function line(node, rails, from) {
    while (node) {
      const children = (all.get(node) ?? []).filter((it) => it.above === node);
      rows.push({ node, rails, from, hasChildren: children.length > 0 });
      const next = children
        .filter((it) => !it.fork)
        .sort((a, b) => weight(a) - weight(b))
        .pop();
      const aside = children.filter((it) => it !== next);
      for (const child of aside) line(child, [...rails, !!next || child !== aside.at(-1)], "left");
      [node, from] = [next, "above"];
    }
  }
  for (const root of roots) line(root, [], "none");
  return rows;
}

/** @param {Row} row */
function graph({ rails, from, hasChildren }) {
  const [x, y] = [(rails.length + 0.5) * COLUMN, COLUMN];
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
  const { title, marks, tokens } = row.node;
  const level = `${row.rails.length + 1}`;
  return h(
    "div",
    { id: `node-${index}`, role: "treeitem", "aria-level": level, class: marks.join(" ") },
    graph(row),
    h(
      "p",
      {},
      h("bdi", {}, title),
      marks.map((it) => h("span", { class: "mark" }, it)),
      tokens !== undefined && h("span", { class: "muted" }, count(tokens, "token")),
    ),
    h("p", { class: "excerpt muted" }),
  );
}

/**
 * @param {TreeNode[]} nodes
 * @param {(node: TreeNode) => Promise<import("./browser.js").Said>} readEnd A node's last messages.
 * @param {(node: TreeNode) => void} onChoice
 */
export function tree(nodes, readEnd, onChoice) {
  const rows = layOut(nodes);
  const attributes = { role: "tree", "aria-label": "Turns, branches and forks", tabindex: "0" };
  const element = h("div", { ...attributes, keydown, scroll: draw });
  element.style.setProperty("--height", `${rows.length * HEIGHT}px`);
  new ResizeObserver(draw).observe(element);
  /** @type {Map<number, HTMLElement>} */
  let items = new Map();
  let [chosen, excerpts] = [-1, Promise.resolve()];

  /** Only the rows in sight are on the page, and the chosen one. */
  function draw() {
    const first = Math.floor(element.scrollTop / HEIGHT) - SPARE_ROWS;
    const length = Math.ceil(element.clientHeight / HEIGHT) + 2 * SPARE_ROWS;
    const wanted = [...Array.from({ length }, (_, at) => first + at), chosen].filter(
      (it) => rows[it],
    );
    const before = items;
    items = new Map();
    for (const index of new Set(wanted.sort((a, b) => a - b))) {
      const item = before.get(index) ?? newItem(index);
      item.ariaSelected = index === chosen ? "true" : null;
      items.set(index, item);
    }
    if (`${[...items.keys()]}` !== `${[...before.keys()]}`)
      element.replaceChildren(...items.values());
  }

  /** An excerpt costs a request, so they come one at a time, and not for a row that has left.
   * @param {number} index */
  function newItem(index) {
    const [item, { node }] = [drawRow(rows[index], index), rows[index]];
    item.style.top = `${index * HEIGHT}px`;
    item.addEventListener("click", () => chooseRow(index));
    excerpts = excerpts.then(async () => {
      if (!item.isConnected || node.fork) return;
      const { messages, text } = (await readEnd(node).catch(() => undefined)) ?? {};
      const said = messages?.find((it) => it.role !== "system")?.content ?? text?.slice(-80);
      item.lastChild?.appendChild(h("bdi", {}, said?.slice(0, 200)));
    });
    return item;
  }

  /** @param {number} index */
  function chooseRow(index) {
    if (index === chosen) return;
    chosen = index;
    onChoice(rows[index].node);
    const lowest = (index + 1) * HEIGHT - element.clientHeight;
    element.scrollTop = Math.min(Math.max(element.scrollTop, lowest), index * HEIGHT);
    draw();
    element.setAttribute("aria-activedescendant", `node-${index}`);
  }

  /** @param {KeyboardEvent} event */
  function keydown(event) {
    const moves = { ArrowUp: -1, ArrowDown: 1, PageUp: -10, PageDown: 10, Home: -1e9, End: 1e9 };
    const move = new Map(Object.entries(moves)).get(event.key);
    if (move === undefined) return;
    event.preventDefault();
    chooseRow(Math.min(Math.max(chosen + move, 0), rows.length - 1));
  }

  /** @param {string} key A node's key or state. */
  function choose(key) {
    const found = [
      rows.findIndex((it) => it.node.key === key),
      rows.findIndex((it) => it.node.state === key),
      rows.findIndex((it) => it.node.isDefault),
    ];
    chooseRow(found.find((it) => it >= 0) ?? 0);
  }

  return { element, choose };
}
