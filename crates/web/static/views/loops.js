// Each loop of the hot functions, with its vector width and what limits it.

import { fill, muted, toolbar, viewOf } from "../dom.js";
import { cellLink, link } from "../links.js";
import { contentOf } from "../sheet.js";
import { get, go, withFilter } from "../state.js";
import { PagedGrid, questionOf } from "./parts.js";

const WIDTHS = ["minmax(140px, 2fr)", "minmax(130px, 1fr)", "56px", "120px", "minmax(200px, 2fr)", "170px"];
const HELP = "Self leaves out the loops and calls within a loop. Enter shows its source and assembly.";

/** @returns {View} */
export function loopsView() {
  /** @type {Answers["loops"]} */
  let shown;
  const [status, details] = [muted(), toolbar()];
  const sourceOf = (/** @type {number} */ index) => ({
    view: "source",
    function: shown.sheet.rows[index].keys[0],
    loop: shown.names[index],
  });
  const grid = new PagedGrid("Loops", {
    onSort: (sort) => go({ sort }),
    onOpen: (index) => go(sourceOf(index)),
    onSelect: (index) =>
      fill(
        details,
        shown.names[index],
        muted(),
        link("Show source", () => sourceOf(index), { class: "button" }),
        link("Keep only", () => withFilter(`loop=${shown.names[index]}`), { class: "button" }),
      ),
  });
  details.className = "details";
  return {
    element: viewOf(toolbar(status), grid.element, details),
    async update({ ask }) {
      const { sheet, command } = await grid.load(
        questionOf("sort"),
        (limit) => ask("loops", { limit, sort: get("sort") }),
        (answer) => {
          const { rows, numbers } = (shown = answer).sheet;
          const content = contentOf(answer.sheet, (text, key, line) =>
            key === "function" ? cellLink(text, () => sourceOf(rows.indexOf(line))) : text,
          );
          content.columns.slice(numbers.length).forEach((column, place) => {
            Object.assign(column, { width: WIDTHS[place], sort: null });
          });
          return { ...content, sort: get("sort") || "self:desc", empty: "These samples are in no loop." };
        },
      );
      fill(status, sheet.whole);
      if (grid.selected < 0) fill(details, muted(HELP));
      return command;
    },
  };
}
