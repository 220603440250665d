// A function's source beside its assembly, with heat in the margins.

import { button, fill, h, labelled, notice, pane, picker, setOptions, toolbar, viewOf } from "../dom.js";
import { Grid } from "../grid.js";
import { numberColumns, valueOf } from "../sheet.js";
import { go } from "../state.js";
import { chosenFunction, questionOf } from "./parts.js";

/** @param {string} path */
const baseName = (path) => path.slice(path.lastIndexOf("/") + 1);

/** One side. Selecting a row lights the rows of the same source line on the other. */
class Code {
  /** @type {Sheet} */
  #sheet = { keys: [], numbers: [], rows: [], omitted: 0, whole: "" };
  /** A number is a row of the sheet, and a text heads the rows of another file or module. @type {(number | string)[]} */
  #rows = [];
  #litLine = "";
  #isAssembly;

  /** @param {string} title @param {(line: string) => void} onLine */
  constructor(title, onLine) {
    this.#isAssembly = title === "Assembly";
    this.grid = new Grid(title, { rowHeight: 20, onSelect: (index) => onLine(this.#lineAt(index)) });
    this.element = pane(title, this.grid.element);
    this.element.classList.add("code");
  }

  /** @type {(index: number, key: string) => string} */
  #value = (index, key) => valueOf(this.#sheet, this.#sheet.rows[Number(this.#rows[index])], key);

  /** @param {number} index */
  #lineAt = (index) =>
    this.#value(index, "line") && `${this.#value(index, "source-file")}:${this.#value(index, "line")}`;

  /** @param {number} index */
  #heat = (index) => this.#sheet.rows[Number(this.#rows[index])]?.shares[1] ?? 0;

  /** @param {Sheet} sheet */
  show(sheet) {
    const partOf = (/** @type {Line | undefined} */ line) =>
      (!this.#isAssembly && valueOf(sheet, line, "source-file")) || valueOf(sheet, line, "module");
    this.#sheet = sheet;
    this.#rows = sheet.rows.flatMap((line, index) =>
      partOf(line) === partOf(sheet.rows[index - 1]) ? [index] : [partOf(line), index],
    );
    const hottest = sheet.rows.reduce((most, line) => Math.max(most, line.shares[1]), Number.MIN_VALUE);
    const longest = sheet.rows.reduce((most, line) => Math.max(most, valueOf(sheet, line, "text").length), 0);
    const [own, , total, share] = numberColumns(sheet, 5);
    const text = {
      title: this.#isAssembly ? "Instruction" : "Code",
      width: `minmax(${Math.min(longest + 10, 240)}ch, 1fr)`,
      class: "text",
    };
    const line = { title: "Line", width: "7ch", class: "number muted" };
    const places = this.#isAssembly
      ? [line, { title: "Address", width: "11ch", class: "number muted" }]
      : [line];
    this.grid.show({
      columns: [own, total, { ...share, class: "number heat" }, ...places, text],
      count: this.#rows.length,
      row: (index) => {
        const row = this.#rows[index];
        if (typeof row === "string") return { cells: [row], attributes: { class: "part" } };
        const value = (/** @type {string} */ key) => this.#value(index, key);
        const { numbers, shares } = sheet.rows[row];
        const figures = [
          shares[0] > 0 && numbers[0],
          ...numbers.slice(2, 4).map((text) => shares[1] > 0 && text),
        ];
        const where = h("span", { title: baseName(this.#lineAt(index)) }, value("line"));
        const code = h(
          "span",
          {},
          value("text") || (shares[1] > 0 && h("i", {}, "not in the result")),
          value("inlined") && h("i", {}, `  ; ${value("inlined")}`),
        );
        const isLit = this.#litLine && this.#lineAt(index) === this.#litLine;
        return {
          cells: [...figures, where, ...(this.#isAssembly ? [value("address")] : []), code],
          attributes: { class: isLit && "lit", "--heat": Math.sqrt(shares[1] / hottest) },
        };
      },
    });
  }

  /** The rows with weight, the hottest first. */
  hotRows() {
    return [...this.#rows.keys()].filter(this.#heat).sort((a, b) => this.#heat(b) - this.#heat(a));
  }

  /** @type {(line: string, reveals: boolean) => void} */
  light(line, reveals) {
    this.#litLine = line;
    const rows = [...this.hotRows(), ...this.#rows.keys()];
    const hottest = reveals && line ? rows.find((index) => this.#lineAt(index) === line) : undefined;
    if (hottest !== undefined) this.grid.reveal(hottest);
    if (reveals) this.grid.selected = -1;
    this.grid.refresh();
  }
}

/** @returns {View} */
export function sourceView() {
  let question = "";
  /** @type {(from: string) => (line: string) => void} */
  const onLine = (from) => (line) => {
    source.light(line, from !== "source");
    assembly.light(line, from !== "assembly");
  };
  const source = new Code("Source", onLine("source"));
  const assembly = new Code("Assembly", onLine("assembly"));
  const functions = picker((name) => go({ function: name }));
  functions.className = "long";
  const [notes, status] = [h("div"), h("span", { class: "muted" })];
  const nextHot = () => {
    const side = source.hotRows().length > 1 || assembly.hotRows().length < 2 ? source : assembly;
    const rows = side.hotRows();
    if (rows.length > 0) side.grid.select(rows[(rows.indexOf(side.grid.selected) + 1) % rows.length]);
  };
  const controls = toolbar(labelled("Function", functions), button("Next hot line", nextHot), status);
  return {
    element: viewOf(controls, notes, h("div", { class: "split" }, source.element, assembly.element)),
    async update({ ask }) {
      const { sheet } = await ask("table", { limit: 200 });
      const name = chosenFunction(sheet);
      if (name === undefined) throw new Error("No samples match. Remove a filter, or pick another metric.");
      const options = new Map([
        [name, name],
        ...sheet.rows.map(
          ({ keys, numbers }) =>
            /** @type {const} */ ([String(keys[0]), `${numbers[1]} · ${String(keys[0]).slice(0, 160)}`]),
        ),
      ]);
      if (document.activeElement !== functions || functions.value !== name)
        setOptions(functions, [...options], name);
      const listing = await ask("listing", { function: name });
      source.show(listing.source.sheet);
      assembly.show(listing.assembly.sheet);
      fill(
        notes,
        ...[...listing.source.notes, ...listing.assembly.notes]
          .slice(0, 4)
          .map((text) => notice("note", text)),
      );
      fill(status, `${listing.source.sheet.whole} with its callees`);
      if (question !== questionOf() + name) {
        source.grid.reset();
        assembly.grid.reveal(assembly.hotRows()[0] ?? 0);
        if (source.hotRows().length > 0) source.grid.select(source.hotRows()[0]);
      }
      question = questionOf() + name;
      return `${listing.source.command} && ${listing.assembly.command}`;
    },
  };
}
