// Lays the server's tables out in a grid: the numbers first, then the names.

import { h, muted } from "./dom.js";
import { shortName } from "./names.js";

/** @typedef {import("./grid.js").GridColumn} GridColumn */

const NUMERIC_KEYS = ["tid", "pid", "cpu", "source-line", "line"];

/** @param {Value} value */
export const textOf = (value) => (value === null ? "[none]" : String(value));

/** A row's value for a key, if it has one. @type {(sheet: Sheet, line: Line | undefined, key: string) => string} */
export const valueOf = (sheet, line, key) =>
  String(line?.keys[sheet.keys.findIndex(({ name }) => name === key)] ?? "");

/** A percentage over a bar of that length. A negative share is a saving. @type {(text: string, share: number) => HTMLElement} */
export const bar = (text, share) =>
  h("span", { class: share < 0 ? "bar less" : "bar", "--share": Math.min(1, Math.abs(share)) }, text);

/** @type {(sheet: Sheet, least?: number) => GridColumn[]} */
export function numberColumns(sheet, least = 8) {
  return sheet.numbers.map(({ name, title }, place) => {
    const longest = sheet.rows.reduce(
      (most, row) => Math.max(most, row.numbers[place].length),
      title.length + 1,
    );
    const width = `calc(${Math.max(longest, least)}ch + 16px)`;
    return { title, class: "number", sort: title === "%" ? null : name, width };
  });
}

/** @type {(sheet: Sheet, line: Line) => (string | Node)[]} */
export const numberCells = (sheet, line) =>
  line.numbers.map((text, place) =>
    sheet.numbers[place].title === "%" && text ? bar(text, line.shares[place >> 1]) : text,
  );

/** @type {(sheet: Sheet) => GridColumn[]} */
export const keyColumns = (sheet) =>
  sheet.keys.map(({ name, title }, place) => ({
    title,
    sort: name,
    class: place > 0 && name !== "function" ? "muted" : "name",
    width: NUMERIC_KEYS.includes(name ?? "")
      ? "104px"
      : place === 0 || name === "function"
        ? sheet.numbers.length > 5
          ? "minmax(320px, 4fr)"
          : "minmax(160px, 4fr)"
        : "minmax(120px, 1fr)",
  }));

/** Any column has room for this many characters. */
const SHORT_PATH = 24;

/** A long path with its file first, since its end is what a narrow column cuts. @param {string} path */
export function fileFirst(path) {
  if (path.length <= SHORT_PATH) return path;
  const slash = path.lastIndexOf("/");
  return h(
    "span",
    { title: path },
    path.slice(slash + 1),
    slash > 0 && muted(`\u2002${path.slice(0, slash)}`),
  );
}

/** @type {(text: string, key: string) => string | Node} */
const plainCell = (text, key) => (key === "function" ? h("span", { title: text }, shortName(text)) : text);

/**
 * The names come after the first metric, so that further metrics cannot push them out of sight.
 * @param {Sheet} sheet
 * @param {(text: string, key: string, line: Line) => string | Node} keyCell
 * @returns {import("./grid.js").Content}
 */
export function contentOf(sheet, keyCell = plainCell) {
  const firstOther = sheet.numbers.findLastIndex(({ title }) => title === "%") + 1 || sheet.numbers.length;
  return {
    columns: numberColumns(sheet).toSpliced(firstOther, 0, ...keyColumns(sheet)),
    count: sheet.rows.length,
    row(index) {
      const line = sheet.rows[index];
      const keys = line.keys.map((value, place) =>
        keyCell(textOf(value), sheet.keys[place].name ?? "", line),
      );
      return { cells: numberCells(sheet, line).toSpliced(firstOther, 0, ...keys) };
    },
  };
}

/** The sheet with only some of its columns. @type {(sheet: Sheet, numbers: number, keys: number) => Sheet} */
export const narrowed = (sheet, numbers, keys) => ({
  ...sheet,
  numbers: sheet.numbers.slice(0, numbers),
  keys: sheet.keys.slice(0, keys),
  rows: sheet.rows.map((row) => ({
    ...row,
    numbers: row.numbers.slice(0, numbers),
    keys: row.keys.slice(0, keys),
  })),
});
