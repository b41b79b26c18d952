// The lines of a conversation, which are its head and its branches. A new turn moves exactly one.

/** @typedef {import("./api.js").Schemas["Turn"]} Turn */
/** @typedef {"head" | "new" | `branch ${string}`} LineName "new" is a branch yet to be made. */
/**
 * A line as a request names it: the head, unless a branch is given. `if_state` is where it must be.
 * @typedef {{branch_name?: string, if_state?: string}} Address
 */

/** Those that a message after `turn` can go on, the usual one first.
 * @param {Turn | undefined} turn @returns {LineName[]} */
export function linesAfter(turn) {
  if (!turn) return ["head"];
  const own = turn.branches.map((branch_name) => nameOf({ branch_name }));
  return turn.head ? ["head", ...own, "new"] : [...own, "new", "head"];
}

/** @param {LineName} line @param {Turn[]} turns */
export function endOf(line, turns) {
  if (line === "head") return turns.find((turn) => turn.head);
  return turns.find((turn) => turn.branches.some((name) => line === `branch ${name}`));
}

/** @param {Address} address @returns {LineName} */
export function nameOf({ branch_name }) {
  return branch_name ? `branch ${branch_name}` : "head";
}

/**
 * A line that exists is guarded, so that no other client's turn is pushed aside.
 * @param {LineName} line @param {Turn[]} turns
 * @param {string} [from] The turn that a new branch is named after.
 * @returns {Address}
 */
export function addressOf(line, turns, from) {
  const if_state = endOf(line, turns)?.state_id;
  if (line === "head") return { if_state };
  if (line !== "new") return { branch_name: line.slice("branch ".length), if_state };
  const taken = new Set(turns.flatMap((turn) => turn.branches));
  const stem = `from-${turns.find((turn) => turn.state_id === from)?.turn_number ?? "start"}`;
  let branch_name = stem;
  for (let count = 2; taken.has(branch_name); count++) branch_name = `${stem}-${count}`;
  return { branch_name };
}
