// The ways from one view to another.

import { h } from "./dom.js";
import { shortName } from "./names.js";
import { address, all, get, go, remember, withFilter } from "./state.js";

/** @type {(text: string | Node, changes: () => Changes, attributes?: Record<string, string | number>) => HTMLElement} */
export function link(text, changes, attributes) {
  const onclick = (/** @type {MouseEvent} */ event) => {
    event.stopPropagation();
    if (event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    go(changes());
  };
  return h("a", { href: address(changes()), onclick, ...attributes }, text);
}

/** In a grid, which is one stop for Tab however many rows it has. @type {(text: string | Node, changes: () => Changes) => HTMLElement} */
export const cellLink = (text, changes) =>
  link(text, changes, { tabindex: -1, title: typeof text === "string" ? text : "" });

/** The same for a function. @type {(name: string, changes: () => Changes) => HTMLElement} */
export const functionCell = (name, changes) => link(shortName(name), changes, { tabindex: -1, title: name });

/** What can be done with a selected function. The views of one function will open at it. @param {string} name */
export function functionActions(name) {
  if (get("function") !== name) remember({ function: name });
  const action = (/** @type {string} */ text, /** @type {() => Changes} */ changes) =>
    link(text, changes, { class: "button" });
  return [
    action("Show callers", () => ({ view: "callers", function: name })),
    action("Show source", () => ({ view: "source", function: name })),
    action("Keep only", () => withFilter(`function=${name}`)),
    action("Exclude", () => ({
      filter: [...all("filter"), `function!=${name}`],
      zoom: null,
      function: null,
    })),
  ];
}
