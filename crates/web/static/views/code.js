// One side of the Source view: lines of source, or instructions in their basic blocks.

import { h, pane } from "../dom.js";
import { Grid } from "../grid.js";
import { numberColumns, valueOf } from "../sheet.js";
import { all, amend } from "../state.js";
import { count } from "../units.js";
import { ARROWS_WIDTH, Arrows, ROW_HEIGHT } from "./arrows.js";

/**
 * A row of the sheet, or a heading of some that follow it, or what stands for cold blocks.
 * @typedef {{ index: number } | { part: string } | { block: BasicBlock } | { cold: BasicBlock[] }} Entry
 */

/** @param {string} path */
const baseName = (path) => path.slice(path.lastIndexOf("/") + 1);

/** Selecting a row lights the rows of the same source line on the other side. */
export class Code {
  /** @type {Sheet} */
  #sheet = { keys: [], numbers: [], rows: [], omitted: 0, whole: "" };
  /** @type {Entry[]} */
  #entries = [];
  #litLine = "";
  #isAssembly;

  /** @param {string} title @param {(line: string) => void} onLine */
  constructor(title, onLine) {
    this.#isAssembly = title === "Assembly";
    const onSelect = (/** @type {number} */ row) => onLine(this.#lineAt(row));
    this.grid = new Grid(title, { rowHeight: ROW_HEIGHT, onSelect, onOpen: (row) => this.#unfold(row) });
    this.element = pane(title, this.grid.element);
    this.element.classList.add("code");
  }

  /** @param {number} row */
  #lineOf(row) {
    const entry = this.#entries[row];
    return entry && "index" in entry ? this.#sheet.rows[entry.index] : undefined;
  }

  /** @type {(row: number, key: string) => string} */
  #value = (row, key) => valueOf(this.#sheet, this.#lineOf(row), key);

  /** @type {(index: number, key: string) => string} */
  #valueAt = (index, key) => valueOf(this.#sheet, this.#sheet.rows[index], key);

  /** @param {number} row */
  #lineAt = (row) =>
    this.#value(row, "line") && `${this.#value(row, "source-file")}:${this.#value(row, "line")}`;

  /** Own time counts twice, or a call that leads back here would hide the work, as OpenMP's does. @param {number} row */
  #heat = (row) => this.#lineOf(row)?.shares.reduce((own, total) => own + total) ?? 0;

  /** @param {number} row */
  #unfold(row) {
    const entry = this.#entries[row];
    if ("cold" in entry)
      amend({ unfold: [...all("unfold"), this.#valueAt(entry.cold[0].rows.start, "address")] });
  }

  /** @type {(blocks: BasicBlock[]) => Entry[]} */
  #layOut(blocks) {
    const partOf = (/** @type {number} */ index) =>
      (!this.#isAssembly && this.#valueAt(index, "source-file")) || this.#valueAt(index, "module");
    const starts = new Map(blocks.map((block) => [block.rows.start, block]));
    /** @type {Entry[]} */
    const entries = [];
    let isUnfolded = false;
    for (let index = 0; index < this.#sheet.rows.length; index++) {
      if (partOf(index) !== partOf(index - 1)) entries.push({ part: partOf(index) });
      const [block, last] = [starts.get(index), entries[entries.length - 1]];
      if (block)
        isUnfolded = block.isCold && (isUnfolded || all("unfold").includes(this.#valueAt(index, "address")));
      if (block?.isCold && !isUnfolded) {
        if ("cold" in last) last.cold.push(block);
        else entries.push({ cold: [block] });
        index = block.rows.end - 1;
        continue;
      }
      if (block && this.#valueAt(index, "block")) entries.push({ block });
      entries.push({ index });
    }
    return entries;
  }

  /** A jump back to the top of a loop is drawn as that loop. @param {Bracket[]} loops */
  #arrows(loops) {
    const rows = new Map();
    this.#entries.forEach(
      (entry, row) => "block" in entry && rows.set(this.#valueAt(entry.block.rows.start, "address"), row),
    );
    const ends = new Set(loops.map(({ rows }) => rows.end - 1));
    const jumps = this.#entries.flatMap((entry, from) => {
      const to = rows.get(this.#value(from, "target"));
      return to === undefined
        ? []
        : [{ from, to, isLoop: to < from && "index" in entry && ends.has(entry.index) }];
    });
    return new Arrows(jumps);
  }

  /** @type {(sheet: Sheet, blocks?: BasicBlock[], loops?: Bracket[]) => void} */
  show(sheet, blocks = [], loops = []) {
    this.#sheet = sheet;
    this.#entries = this.#layOut(blocks);
    const arrows = this.#arrows(loops);
    const hottest = sheet.rows.reduce((most, line) => Math.max(most, line.shares[1]), Number.MIN_VALUE);
    const longest = sheet.rows.reduce((most, line) => Math.max(most, valueOf(sheet, line, "text").length), 0);
    const [own, , total, share] = numberColumns(sheet, 5);
    const text = {
      title: this.#isAssembly ? "Instruction" : "Code",
      width: `minmax(${Math.min(longest + 10, 240)}ch, 1fr)`,
      class: "text",
    };
    const ofAssembly = [
      { title: "Address", width: "11ch", class: "number muted" },
      { title: "", width: `${ARROWS_WIDTH}px`, class: "arrows" },
    ];
    const places = [
      { title: "Line", width: "7ch", class: "number muted" },
      ...(this.#isAssembly ? ofAssembly : []),
    ];
    const figuresOf = (/** @type {Line} */ { numbers, shares }) => [
      shares[0] > 0 && numbers[0],
      ...numbers.slice(2, 4).map((text) => shares[1] > 0 && text),
    ];
    this.grid.show({
      columns: [own, total, { ...share, class: "number heat" }, ...places, text],
      count: this.#entries.length,
      row: (row) => {
        const entry = this.#entries[row];
        if ("part" in entry) return { cells: [entry.part], attributes: { class: "part" } };
        if ("cold" in entry) {
          const size = count(entry.cold[entry.cold.length - 1].rows.end - entry.cold[0].rows.start);
          const unfold = h(
            "a",
            { onclick: () => this.#unfold(row) },
            h("i", {}, `… show ${size} cold instructions`),
          );
          return { cells: ["", "", "", "", "", arrows.draw(row), unfold] };
        }
        if ("block" in entry) {
          const [label, loop] = ["label", "loop"].map((key) => this.#valueAt(entry.block.rows.start, key));
          const heading = h("span", {}, `${label || "block"}:`, loop && h("i", {}, `  loop ${loop}`));
          return {
            cells: [...figuresOf(entry.block.line), "", "", arrows.draw(row), heading],
            attributes: { class: "block" },
          };
        }
        const [line, value] = [sheet.rows[entry.index], (/** @type {string} */ key) => this.#value(row, key)];
        const where = h("span", { title: baseName(this.#lineAt(row)) }, value("line"));
        const code = h(
          "span",
          {},
          (this.#isAssembly && value("text") ? "  " : "") + value("text") ||
            (line.shares[1] > 0 && h("i", {}, "not in the result")),
          value("inlined") && h("i", {}, `  ; ${value("inlined")}`),
        );
        const isLit = this.#litLine && this.#lineAt(row) === this.#litLine;
        return {
          cells: [
            ...figuresOf(line),
            where,
            ...(this.#isAssembly ? [value("address"), arrows.draw(row)] : []),
            code,
          ],
          attributes: { class: isLit && "lit", "--heat": Math.sqrt(line.shares[1] / hottest) },
        };
      },
    });
  }

  /** The rows with weight, the hottest first, of one loop if it is named. @param {string} [loop] */
  hotRows(loop) {
    const isWanted = (/** @type {number} */ row) =>
      this.#heat(row) && (!loop || this.#value(row, "loop") === loop);
    return [...this.#entries.keys()].filter(isWanted).sort((a, b) => this.#heat(b) - this.#heat(a));
  }

  /** @type {(line: string, reveals: boolean) => void} */
  light(line, reveals) {
    this.#litLine = line;
    const rows = [...this.hotRows(), ...this.#entries.keys()];
    const hottest = reveals && line ? rows.find((row) => this.#lineAt(row) === line) : undefined;
    if (hottest !== undefined) this.grid.reveal(hottest);
    if (reveals) this.grid.selected = -1;
    this.grid.refresh();
  }
}
