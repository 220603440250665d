// One function between its callers and its callees, beside a list of all functions.

import { fill, h, pane, toolbar } from "../dom.js";
import { Grid } from "../grid.js";
import { functionCell, link } from "../links.js";
import { contentOf, narrowed } from "../sheet.js";
import { get, go } from "../state.js";
import { PagedGrid, chosenFunction, finder, questionOf, refusal } from "./parts.js";

const MAX_NEIGHBOURS = 2000;

/** @param {Sheet} sheet */
const walkable = (sheet) =>
  contentOf(sheet, (text, key) =>
    key === "function" ? functionCell(text, () => ({ function: text })) : text,
  );

/** @param {string} label */
function neighbours(label) {
  let names = /** @type {Value[]} */ ([]);
  const grid = new Grid(label, { onOpen: (index) => go({ function: names[index] }) });
  /** @type {(sheet: Sheet, empty: string) => void} */
  const show = (sheet, empty) => {
    names = sheet.rows.map((row) => row.keys[0]);
    grid.selected = -1;
    grid.show({ ...walkable(sheet), empty });
  };
  return { element: pane(label, grid.element), show };
}

/** @returns {View} */
export function callersView() {
  let names = /** @type {Value[]} */ ([]);
  const search = finder("Search functions");
  const list = new PagedGrid("Functions", { onOpen: (index) => go({ function: names[index] }) });
  const [callers, callees, chosen] = [
    neighbours("Called by"),
    neighbours("Calls"),
    h("div", { class: "details chosen" }),
  ];
  const right = h("div", { class: "stack wide" }, callers.element, chosen, callees.element);
  return {
    element: h(
      "div",
      { class: "split" },
      h("div", { class: "view" }, toolbar(search.element), list.element),
      right,
    ),
    async update({ ask }) {
      search.show();
      const listed = list.load(
        questionOf("find"),
        (limit) => ask("table", { limit, find: get("find") }),
        ({ sheet }) => {
          names = sheet.rows.map((row) => row.keys[0]);
          return { ...walkable(narrowed(sheet, 2, 1)), empty: "No function matches." };
        },
      );
      const name = chosenFunction((await listed).sheet);
      right.hidden = name === undefined;
      if (name === undefined) return "";
      const answer = await ask("callers", { function: name, limit: MAX_NEIGHBOURS }).catch(refusal);
      callers.element.hidden = callees.element.hidden = answer instanceof Error;
      if (answer instanceof Error) {
        fill(chosen, h("span", {}, `${name} is not in these stacks. Pick a function from the list.`));
        return "";
      }
      list.selected = names.indexOf(name);
      list.refresh();
      callers.show(answer.callers, "No caller is in the selected samples.");
      callees.show(answer.callees, "It calls nothing in the selected samples.");
      const own =
        answer.function.rows.length === 1 && `, ${answer.function.rows[0].numbers[0] || 0} of it its own`;
      const figures = h("span", { class: "muted" }, answer.function.whole, own);
      fill(
        chosen,
        h("strong", { title: name }, name),
        figures,
        link("Show source", () => ({ view: "source", function: name }), { class: "button" }),
      );
      return `${(await listed).command} && ${answer.command}`;
    },
  };
}
