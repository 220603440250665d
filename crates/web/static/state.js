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
export const remember = (changes) => history.replaceState(history.state, "", address(changes));

/** How far each list was scrolled at this step of the history. @type {(label: string) => number | undefined} */
export const scrollOf = (label) => history.state?.[label];

/** @type {(label: string, top: number) => void} */
export const rememberScroll = (label, top) => history.replaceState({ ...history.state, [label]: top }, "");

/** For typing, where a step for each key would bury the history. @param {Changes} changes */
export function amend(changes) {
  remember(changes);
  redraw();
}

export const redraw = () => void dispatchEvent(new PopStateEvent("popstate"));

/** The key of a filter that is one of several choices, and so neither `!=` nor `&=`. @param {string} filter */
export const choiceKey = (filter) => /^([^=!&]+)=/.exec(filter)?.[1];

/**
 * Keeps only what passes `filter` too. A stack has many functions and loops, so a second one must hold as
 * well. A sample has one value of any other key, so the new choice replaces the old ones.
 * @type {(filter: string) => Changes}
 */
export function withFilter(filter) {
  const [key, filters] = [choiceKey(filter), all("filter")];
  const others = filters.filter((other) => !key || choiceKey(other) !== key);
  if (key !== "function" && key !== "loop") return { filter: [...new Set([...others, filter])] };
  const isOnly = filters.every((other) => choiceKey(other) !== key || other === filter);
  return { filter: [...new Set([...filters, isOnly ? filter : filter.replace("=", "&=")])] };
}

/** Leaves this view as it first opens, and keeps what picks the samples. @type {() => Changes} */
export const viewReset = () =>
  Object.fromEntries(
    [...current().keys()]
      .filter((name) => ![...SELECTION, "token", "view"].includes(name))
      .map((name) => [name, null]),
  );

/** @type {(name?: string) => number[]} */
export const path = (name = "zoom") =>
  get(name)
    .split(".")
    .filter(Boolean)
    .map((step) => parseInt(step, 16));

/** @param {number[]} steps */
export const pathText = (steps) => steps.map((step) => step.toString(16)).join(".");
