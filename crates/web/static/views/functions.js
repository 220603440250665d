// The flat table, by function or by any other key.

import { fill, h, muted, toolbar, viewOf } from "../dom.js";
import { filterOf } from "../filters.js";
import { cellLink, functionActions, functionCell } from "../links.js";
import { contentOf, fileFirst, valueOf } from "../sheet.js";
import { get, go, withFilter } from "../state.js";
import { count } from "../units.js";
import { PagedGrid, finder, grouper, questionOf } from "./parts.js";

/** A function leads to its callers, and any other first key to a filter. @param {Sheet} sheet */
export function linkedContent(sheet) {
  return contentOf(sheet, (text, key, line) => {
    if (key === "function") return functionCell(text, () => ({ view: "callers", function: text }));
    return key === sheet.keys[0].name
      ? cellLink(key === "source-file" ? fileFirst(text) : text, () => withFilter(filterOf(sheet, line)))
      : text;
  });
}

/** The bar under a table, with the selected function's whole name. */
export class SelectedFunction {
  element = h("div", { class: "details" });

  /** @param {string} help */
  constructor(help) {
    this.help = help;
  }

  /** @param {string} name */
  show(name) {
    fill(
      this.element,
      ...(name
        ? [h("strong", { title: name }, name), muted(), ...functionActions(name)]
        : [muted(this.help)]),
    );
  }
}

/** @returns {View} */
export function functionsView() {
  /** @type {Sheet} */
  let shown;
  const [search, groups, status] = [
    finder("Search rows"),
    grouper("Group by", ["function", "Function"], true),
    muted(),
  ];
  const selected = new SelectedFunction(
    "Click a name to follow it. Double-click a row, or press Enter, to open it.",
  );
  const functionAt = (/** @type {number} */ index) => valueOf(shown, shown.rows[index], "function");
  const grid = new PagedGrid("Functions", {
    onSort: (sort) => go({ sort }),
    onSelect: (index) => selected.show(functionAt(index)),
    onOpen: (index) =>
      go(
        functionAt(index)
          ? { view: "source", function: functionAt(index) }
          : withFilter(filterOf(shown, shown.rows[index])),
      ),
  });
  return {
    element: viewOf(toolbar(groups.element, search.element, status), grid.element, selected.element),
    async update({ about, ask }) {
      groups.show(about);
      search.show();
      const options = { "group-by": get("group-by"), sort: get("sort"), find: get("find") };
      const { sheet, command } = await grid.load(
        questionOf(...Object.keys(options)),
        (limit) => ask("table", { ...options, limit }),
        ({ sheet }) => ({
          ...linkedContent((shown = sheet)),
          sort: get("sort") || "self:desc",
          empty: get("find") ? "No row matches." : undefined,
        }),
      );
      const rows = sheet.rows.length + sheet.omitted;
      fill(status, `${count(rows)} ${rows === 1 ? "row" : "rows"} · ${sheet.whole}`);
      selected.show(functionAt(grid.selected));
      return command;
    },
  };
}
