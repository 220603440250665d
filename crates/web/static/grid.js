// A table that has elements only for the rows in sight.

import { button, fill, h } from "./dom.js";
import { rememberScroll, scrollOf } from "./state.js";

const SPARE_ROWS = 6;
/** Browsers limit how often a page may change its history. */
const SCROLL_REST_MS = 150;
let gridCount = 0;

/**
 * @typedef {{ title: string | Node, width: string, class?: string, sort?: string | null }} GridColumn
 * @typedef {{ cells: import("./dom.js").Child[], attributes?: Record<string, import("./dom.js").Attribute> }} GridRow
 * @typedef {object} Content
 * @property {GridColumn[]} columns
 * @property {number} count
 * @property {(index: number) => GridRow} row
 * @property {string} [sort] The column that it is sorted by, with `:asc` or `:desc`.
 * @property {string} [empty] What to say when there are no rows.
 * @typedef {object} Behaviour
 * @property {string} [role]
 * @property {number} [rowHeight]
 * @property {(index: number) => void} [onSelect]
 * @property {(index: number) => void} [onOpen] For Enter and a double click.
 * @property {(key: string, index: number) => boolean} [onKey] Returns whether it used the key.
 * @property {(sort: string) => void} [onSort]
 * @property {(first: number, end: number) => void} [onScroll] Gets the rows in sight.
 */

export class Grid {
  selected = -1;
  #id = `grid${gridCount++}`;
  #head = h("div", { role: "row", class: "head" });
  #body = h("div", { role: "rowgroup" });
  #empty = h("p", { class: "empty", hidden: true });
  /** @type {Content} */
  #content = { columns: [], count: 0, row: () => ({ cells: [] }) };
  /** @type {Map<number, HTMLElement>} */
  #rows = new Map();
  #behaviour;
  #rowHeight;
  #label;
  /** An element that leaves the page loses its own. */
  #scrollTop = 0;
  #resting = 0;

  /** @param {string} label @param {Behaviour} behaviour */
  constructor(label, behaviour = {}) {
    this.#behaviour = behaviour;
    this.#label = label;
    this.#rowHeight = behaviour.rowHeight ?? 24;
    const attributes = { class: "grid", role: behaviour.role ?? "grid", "aria-label": label, tabindex: 0 };
    this.element = h(
      "div",
      { ...attributes, "--row": `${this.#rowHeight}px` },
      this.#head,
      this.#body,
      this.#empty,
    );
    this.element.addEventListener("scroll", () => this.#onScroll());
    this.element.addEventListener("keydown", (event) => this.#onKey(event));
    new ResizeObserver(() => this.#scrollTo(this.#scrollTop)).observe(this.element);
  }

  #onScroll() {
    if (!this.element.isConnected) return;
    const [address, top] = [location.href, (this.#scrollTop = this.element.scrollTop)];
    clearTimeout(this.#resting);
    this.#resting = window.setTimeout(
      () => location.href === address && rememberScroll(this.#label, top),
      SCROLL_REST_MS,
    );
    this.#draw();
  }

  /** @param {number} top */
  #scrollTo(top) {
    this.element.scrollTop = this.#scrollTop = top;
    this.#draw();
  }

  /** Goes to where it was at this step of the history, as after Back or Reload. Returns whether it had been there. */
  recall() {
    const top = scrollOf(this.#label);
    if (top !== undefined) this.#scrollTo(top);
    return top !== undefined;
  }

  /** @param {Content} content */
  show(content) {
    const { columns, count, empty } = (this.#content = content);
    this.element.style.setProperty("--columns", columns.map((column) => column.width).join(" "));
    this.element.ariaRowCount = String(count + 1);
    const focused = [...this.#head.children].findIndex((cell) => cell.contains(document.activeElement));
    fill(this.#head, ...columns.map((column) => this.#heading(column)));
    this.#head.children[focused]?.querySelector("button")?.focus();
    this.#body.style.height = `${count * this.#rowHeight}px`;
    fill(this.#empty, empty ?? "No samples match. Remove a filter, or pick another metric.").hidden =
      count > 0;
    if (this.selected >= count) this.selected = -1;
    this.refresh();
  }

  /** Builds the rows in sight again. */
  refresh() {
    this.#rows.clear();
    fill(this.#body);
    this.#draw();
  }

  /** Goes back to the top, with no row selected. */
  reset() {
    this.selected = -1;
    this.element.scrollTop = this.#scrollTop = 0;
  }

  /** Scrolls a row to the middle, if it is out of sight. @param {number} index */
  reveal(index) {
    const { scrollTop, clientHeight } = this.element;
    const [top, room] = [index * this.#rowHeight, clientHeight - this.#head.offsetHeight - this.#rowHeight];
    if (top >= scrollTop && top <= scrollTop + room) return;
    const isNear = top >= scrollTop - this.#rowHeight && top <= scrollTop + room + this.#rowHeight;
    this.#scrollTo(isNear ? (top < scrollTop ? top : top - room) : top - room / 2);
  }

  /** @param {number} index */
  select(index) {
    this.selected = index;
    this.reveal(index);
    this.#markSelected();
    this.#behaviour.onSelect?.(index);
  }

  #markSelected() {
    for (const [index, row] of this.#rows) row.ariaSelected = String(index === this.selected);
    if (this.#rows.has(this.selected))
      this.element.setAttribute("aria-activedescendant", `${this.#id}-${this.selected}`);
    else this.element.removeAttribute("aria-activedescendant");
  }

  /** @param {GridColumn} column */
  #heading({ title, sort, class: className }) {
    const { onSort } = this.#behaviour;
    if (!sort || !onSort || typeof title !== "string")
      return h("div", { role: "columnheader", class: className }, title);
    const order = ["asc", "desc"].find((order) => this.#content.sort === `${sort}:${order}`);
    const next = order ? (order === "asc" ? "desc" : "asc") : className === "number" ? "desc" : "asc";
    const attributes = { role: "columnheader", class: className, "aria-sort": order && `${order}ending` };
    return h(
      "div",
      attributes,
      button(title, () => onSort(`${sort}:${next}`), { title: `Sort by ${title}` }),
    );
  }

  /** @param {number} index */
  #build(index) {
    const { cells, attributes } = this.#content.row(index);
    const cell = (/** @type {GridColumn} */ column, /** @type {number} */ place) => {
      const content = cells[place];
      const title = typeof content === "string" && content.length > 16 && content;
      return h("div", { role: "gridcell", class: column.class, title }, content);
    };
    return h(
      "div",
      {
        role: "row",
        id: `${this.#id}-${index}`,
        "aria-rowindex": index + 2,
        "--index": index,
        onclick: () => this.#rows.has(index) && this.select(index),
        ondblclick: () => this.#behaviour.onOpen?.(index),
        ...attributes,
      },
      ...this.#content.columns.map(cell),
    );
  }

  #draw() {
    const { scrollTop, clientHeight } = this.element;
    const first = Math.max(0, Math.floor(scrollTop / this.#rowHeight) - SPARE_ROWS);
    const end = Math.min(
      this.#content.count,
      Math.ceil((scrollTop + clientHeight) / this.#rowHeight) + SPARE_ROWS,
    );
    for (const [index, row] of this.#rows) {
      if (index >= first && index < end) continue;
      row.remove();
      this.#rows.delete(index);
    }
    for (let index = end - 1; index >= first; index--) {
      if (this.#rows.has(index)) continue;
      const row = this.#build(index);
      this.#body.insertBefore(row, this.#rows.get(index + 1) ?? null);
      this.#rows.set(index, row);
    }
    this.#markSelected();
    if (first < end) this.#behaviour.onScroll?.(first, end);
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const { count } = this.#content;
    if (event.target !== this.element || event.altKey || event.ctrlKey || event.metaKey || count === 0)
      return;
    const page = Math.floor(this.element.clientHeight / this.#rowHeight) - 2;
    const step = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: count, Home: -count }[
      event.key
    ];
    if (step) this.select(Math.max(0, Math.min(count - 1, this.selected + step)));
    else if (this.selected < 0) return;
    else if (event.key === "Enter") this.#behaviour.onOpen?.(this.selected);
    else if (!this.#behaviour.onKey?.(event.key, this.selected)) return;
    event.preventDefault();
  }
}
