// The state of the page is its address. Names are those of the command line's options.

/** What picks the samples, in every view. */
export const SELECTION = ["r", "metric", "filter", "time-filter", "no-inline", "stack-mode", "slower-than"];
const KEPT_ACROSS_VIEWS = ["token", "function", ...SELECTION];

const current = () => new URLSearchParams(location.search);

/** @param {string} name */
export const get = (name) => current().get(name) ?? "";

/** @param {string} name */
export const all = (name) => current().getAll(name);

/** The parameters with these names, changed. @type {(names: string[] | null, changes: Changes) => URLSearchParams} */
export function parameters(names, changes) {
  const kept = [...current()].filter(([name]) => !(name in changes) && (names?.includes(name) ?? true));
  const added = Object.entries(changes).flatMap(([name, value]) =>
    [value ?? []].flat().map((one) => [name, String(one)]),
  );
  return new URLSearchParams([...kept, ...added].filter(([, value]) => value !== ""));
}

/** The address with these changes. Another view starts without the settings of this one. @param {Changes} changes */
export function address(changes) {
  const leaves = "view" in changes && changes.view !== get("view");
  return `?${parameters(leaves ? KEPT_ACROSS_VIEWS : null, changes)}`;
}

/** @param {Changes} changes */
export function go(changes) {
  if (address(changes) !== address({})) history.pushState(null, "", address(changes));
  redraw();
}

/** Changes the address without drawing, and without a step for Back. @param {Changes} changes */
export const remember = (changes) => history.replaceState(null, "", address(changes));

/** For typing, where a step for each key would bury the history. @param {Changes} changes */
export function amend(changes) {
  remember(changes);
  redraw();
}

export const redraw = () => void dispatchEvent(new PopStateEvent("popstate"));

/** @type {(filter: string) => Changes} */
export const withFilter = (filter) => ({ filter: [...new Set([...all("filter"), filter])] });

/** @type {(name?: string) => number[]} */
export const path = (name = "zoom") =>
  get(name)
    .split(".")
    .filter(Boolean)
    .map((step) => parseInt(step, 36));

/** @param {number[]} steps */
export const pathText = (steps) => steps.map((step) => step.toString(36)).join(".");
