// Lays out the blocks of the text summary, so that every analysis says the same here as in a terminal.

import { commandLine, facts, h, notice, prose } from "./dom.js";
import { bar } from "./sheet.js";

/** The headings of columns that hold functions, each with a title for its table. */
const FUNCTION_TABLES = new Map([
  ["Function", "Hot functions"],
  ["Waits in", "Where threads wait"],
  ["Work waits in", "Waits that delay work"],
  ["Idle in", "Idle waits"],
  ["Held up by", "Who holds others up"],
  ["Kernel", "Kernels"],
  ["Launched by", "Launching lines"],
  ["While its launcher is in", "Why the GPU is idle"],
]);
/** The same for allocation sites, by their metric. */
const ALLOCATION_TABLES = new Map([
  ["alloc-bytes", "Allocated in all"],
  ["peak-bytes", "Live at the peak"],
  ["leaked-bytes", "Live at the end"],
  ["Growth", "Growth"],
]);
/** The tables that hold what their analysis is run for, and so come first. */
const LEADING_TABLES = new Map([
  ["Rank", "Ranks"],
  ["OpenMP region", "OpenMP regions"],
  ["MPI call", "MPI calls"],
  ["Node", "Top-down tree"],
]);
const PERCENTAGE = /^[~<]?([\d.]+)%/;
const CLOSING_LABELS = ["Symbols", "Note", "Holds"];
const LEVELS = " ▁▂▃▄▅▆▇█";

/** @typedef {{ functionLink?: (name: string, metric: string) => Node, nextStep?: (command: string) => Node | null }} Links */

/** A terminal's bars become real ones. @type {(text: string, share: number) => string | Node} */
function picture(text, share) {
  if (/^█+$/.test(text)) return h("span", { class: "bar solid", "--share": share });
  if (!/^\|[ ▁-█]+\|$/.test(text)) return text;
  const columns = [...text.slice(1, -1)].map((level) => h("i", { "--share": LEVELS.indexOf(level) / 8 }));
  return h("span", { class: "sparkline" }, ...columns);
}

/** @type {(block: Block & { kind: "grid" }, links: Links) => HTMLElement} */
function tableCard({ numbers, rows: [headings, ...rows] }, { functionLink }) {
  const kind =
    FUNCTION_TABLES.get(headings[numbers]) ??
    (headings[numbers] === "Asked for by" && ALLOCATION_TABLES.get(headings[0]));
  const widest = headings.includes("Where") ? headings.indexOf("Where") : numbers;
  const classOf = (/** @type {number} */ place) =>
    place < numbers ? "number" : place === widest ? "name" : "detail";
  const row = (/** @type {string[]} */ cells) => {
    const share = (parseFloat(cells[headings.indexOf("%")]) || 0) / 100;
    const content = (/** @type {string} */ text, /** @type {number} */ place) => {
      const percentage = place < numbers && PERCENTAGE.exec(text);
      if (percentage) return bar(text, Number(percentage[1]) / 100);
      return kind && place === numbers && functionLink
        ? functionLink(text, headings[0] === "Growth" ? "leaked-bytes" : headings[0])
        : picture(text, share);
    };
    const cell = (/** @type {number} */ place, text = cells[place] ?? "") =>
      h("td", { class: classOf(place), title: text.length > 16 && text }, content(text, place));
    return h("tr", {}, ...headings.map((_, place) => cell(place)));
  };
  const head = h("tr", {}, ...headings.map((text, place) => h("th", { class: classOf(place) }, text)));
  const table = h("table", {}, h("thead", {}, head), h("tbody", {}, ...rows.map(row)));
  const title = kind || LEADING_TABLES.get(headings[numbers]);
  const leads = LEADING_TABLES.has(headings[numbers]) || (kind === "Growth" && /\d/.test(rows[0][0]));
  return h(
    "section",
    { class: leads ? "card leading" : "card" },
    title && h("h2", {}, title),
    h("div", { class: "table" }, table),
  );
}

/** A card for each table. A paragraph that leads up to a table is in its card. @type {(blocks: Block[], links?: Links, plain?: HTMLElement) => HTMLElement[]} */
export function cardsOf(blocks, links = {}, plain = undefined) {
  /** @type {HTMLElement[]} */
  const cards = [];
  /** @type {HTMLElement | undefined} */
  let lead;
  for (const block of blocks) {
    if (block.kind === "grid") {
      cards.push(tableCard(block, links));
      cards.at(-1)?.prepend(lead ?? "");
      lead = undefined;
    } else if (block.kind === "paragraph") {
      const text = facts([[block.label, prose(block.text)]]);
      if (block.text.endsWith(":")) lead = text;
      ((CLOSING_LABELS.includes(block.label) ? plain : cards.at(-1)) ?? plain)?.append(text);
    }
  }
  return cards;
}

/** @type {(blocks: Block[], links?: Links) => HTMLElement[]} */
export function summaryOf(blocks, links = {}) {
  const [title, run, next] = [
    h("h1"),
    h("section", { class: "card" }, h("h2", {}, "This run")),
    h("section", { class: "card" }),
  ];
  const [warnings, rest] = /** @type {[HTMLElement[], Block[]]} */ ([[], []]);
  for (const block of blocks) {
    if (block.kind === "heading") title.append(block.text);
    else if (block.kind === "grid") rest.push(block);
    else if (block.kind === "command")
      next.append(h("h2", {}, "Next step"), commandLine(block.text), links.nextStep?.(block.text) ?? "");
    else if (block.label === "Warning") warnings.push(notice("warning", block.text));
    else if (block.label === "Why") next.append(h("p", {}, block.text));
    else rest.push(block);
  }
  const leads = (/** @type {HTMLElement} */ card) => Number(card.classList.contains("leading"));
  const tables = cardsOf(rest, links, run).sort((a, b) => leads(b) - leads(a));
  const side = h("div", { class: "cards" }, next.hasChildNodes() && next, run);
  return [
    title,
    ...warnings,
    h("div", { class: "columns" }, tables.length > 0 && h("div", { class: "cards" }, ...tables), side),
  ];
}
