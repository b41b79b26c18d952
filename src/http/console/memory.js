// What the tab remembers across reloads, apart for each tenant.

let prefix = "";

/** @param {string} tenant */
export function rememberFor(tenant) {
  prefix = `snapserve.tenant.${JSON.stringify(tenant)}.`;
}

/** @param {string} name @returns {any} */
export function recall(name) {
  return JSON.parse(sessionStorage.getItem(prefix + name) ?? "null");
}

/** False if the browser has no room for it. @param {string} name @param {unknown} value */
export function remember(name, value) {
  try {
    if (value === undefined) sessionStorage.removeItem(prefix + name);
    else sessionStorage.setItem(prefix + name, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

/** The keys too. */
export function forgetAll() {
  for (const name of Object.keys(sessionStorage)) {
    if (name.startsWith("snapserve.")) sessionStorage.removeItem(name);
  }
}
