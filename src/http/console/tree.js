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
  const items = rows.map(drawRow);
  const attributes = { role: "tree", "aria-label": "Turns, branches and forks", tabindex: "0" };
  const element = h("div", { ...attributes, click, keydown }, items);
  let chosen = -1;

  /** @param {number} index @param {ScrollLogicalPosition} block */
  function chooseRow(index, block = "nearest") {
    if (index === chosen || !items[index]) return;
    items[chosen]?.removeAttribute("aria-selected");
    chosen = index;
    items[index].ariaSelected = "true";
    items[index].scrollIntoView({ block });
    element.setAttribute("aria-activedescendant", items[index].id);
    onChoice(rows[index].node);
  }

  /** @param {{target: Node}} event */
  function click({ target }) {
    chooseRow(items.findIndex((it) => it.contains(target)));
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

  showExcerpts(items, (index) => (rows[index].node.fork ? undefined : readEnd(rows[index].node)));
  return { element, choose };
}

/**
 * Each excerpt costs a request, so only rows in sight get one, and one at a time.
 * @param {HTMLElement[]} items
 * @param {(index: number) => Promise<import("./browser.js").Said> | undefined} read
 */
function showExcerpts(items, read) {
  const [inSight, indices] = [new Set(), new Map(items.map((it, index) => [it, index]))];
  let queue = Promise.resolve();
  /** @param {HTMLElement} item */
  async function show(item) {
    if (!inSight.delete(item) || !item.isConnected) return;
    observer.unobserve(item);
    const said = await read(indices.get(item) ?? 0)?.catch(() => undefined);
    const text =
      said?.messages?.find((it) => it.role !== "system")?.content ?? said?.text?.slice(-80);
    item.lastChild?.appendChild(h("bdi", {}, text?.slice(0, 200)));
  }
  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting) {
        inSight.add(target);
        queue = queue.then(() => show(/** @type {HTMLElement} */ (target)));
      } else inSight.delete(target);
    }
  });
  for (const item of items) observer.observe(item);
}
