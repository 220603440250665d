// The bar that picks samples for every view, and shows what is picked.

import { ask } from "./api.js";
import { button, fill, h, labelled, muted, setOptions, toggle } from "./dom.js";
import { textOf } from "./sheet.js";
import { all, choiceKey, get, go, withFilter } from "./state.js";

const MAX_CHOICES = 2000;

/** The filter that picks a row. A thread or a process goes by its id, since names repeat. @type {(sheet: Sheet, line: Line) => string} */
export function filterOf({ keys: [{ name }] }, { keys }) {
  if (name === "source-file" && typeof keys[1] === "number") return `source-line=${keys[0]}:${keys[1]}`;
  return `${name}=${textOf(keys[name === "thread" || name === "process" ? 1 : 0])}`;
}

/** @type {(line: Line) => string} */
export const nameOf = ({ keys: [first, ...rest] }) =>
  textOf(first) + (rest.length ? ` (${rest.map(textOf).join(", ")})` : "");

export class Filters {
  #pickers = h("span", { class: "group" });
  #chips = h("span", { class: "group chips" });
  #inline = toggle((isOn) => go({ "no-inline": isOn ? null : 1, zoom: null }));
  #libraries = toggle((isOn) => go({ "stack-mode": isOn ? null : "own", zoom: null }));
  #typed = h("input", {
    placeholder: "key=value",
    "aria-label": "Add a filter",
    title: "As for --filter: KEY=VALUE or KEY!=VALUE, where * matches anything. BEGIN:END is a time filter.",
    spellcheck: "false",
    onkeydown: (event) => event.key === "Enter" && this.#addTyped(),
  });
  element = h(
    "div",
    { class: "filters", role: "group", "aria-label": "Filters" },
    muted("Filter"),
    this.#pickers,
    this.#typed,
    this.#chips,
    h(
      "span",
      { class: "group" },
      labelled("Inlined frames", this.#inline),
      labelled("Library frames", this.#libraries),
    ),
  );
  /** @type {Map<string, HTMLSelectElement>} */
  #selects = new Map();
  /** What the pickers call each filter. @type {Map<string, string>} */
  #names = new Map();

  /** @param {About} about */
  show(about) {
    const wanted = [
      "process",
      "thread",
      "module",
      about.hosts > 1 && "host",
      ...about.labels.filter((label) => ["task", "wait-kind", "span", "rank", "gpu-queue"].includes(label)),
    ];
    const keys = wanted.flatMap((name) => about.keys.filter((key) => key.name === name));
    if (String([...this.#selects.keys()]) !== String(keys.map((key) => key.name))) {
      this.#selects = new Map(keys.map(({ name, title }) => [name, filterPicker(name, title)]));
      fill(this.#pickers, ...this.#selects.values());
    }
    this.#inline.checked = !get("no-inline");
    this.#libraries.checked = !get("stack-mode")?.startsWith("own");
    this.#showChips();
  }

  /** Fills the pickers with the values that the whole result has. */
  async loadChoices() {
    for (const [key, select] of this.#selects) {
      const { sheet } = await ask("choices", {
        "group-by": key,
        limit: MAX_CHOICES,
        filter: null,
        "time-filter": null,
      });
      const choices = sheet.rows.map((line) => {
        this.#names.set(filterOf(sheet, line), `${key} ${nameOf(line)}`);
        return [filterOf(sheet, line), `${nameOf(line)} · ${line.numbers[1] || "0%"}`];
      });
      if (document.activeElement !== select || select.length === 1)
        setOptions(select, [["", select.options[0].text], ...choices], "");
      const picked = all("filter").filter((filter) => choiceKey(filter) === key);
      select.value = picked.length === 1 && choices.some(([filter]) => filter === picked[0]) ? picked[0] : "";
    }
    if (!this.#chips.contains(document.activeElement)) this.#showChips();
  }

  #addTyped() {
    const text = this.#typed.value.trim();
    this.#typed.value = "";
    if (text)
      go(
        text.includes(":") && !text.includes("=")
          ? { "time-filter": text }
          : { filter: [...new Set([...all("filter"), text])] },
      );
  }

  #showChips() {
    const chip = (/** @type {string} */ text, /** @type {Changes} */ removal) =>
      h(
        "span",
        { class: "chip", title: text },
        h("span", {}, text),
        button("×", () => go(removal), { "aria-label": `Remove filter ${text}` }),
      );
    const [filters, time] = [all("filter"), get("time-filter")];
    // Choices of one key stand together, since a sample needs only one of them.
    const groupOf = (/** @type {string} */ filter) => choiceKey(filter) ?? filter;
    const groups = [...new Set(filters.map(groupOf))].map((key) =>
      filters.filter((filter) => groupOf(filter) === key),
    );
    fill(
      this.#chips,
      time && chip(`time ${time.replace(/^([\d.]+):([\d.]+)$/, "$1 s to $2 s")}`, { "time-filter": null }),
      ...groups.flatMap((choices, group) =>
        choices.flatMap((filter, place) => [
          (place > 0 || group > 0 || Boolean(time)) && muted(place > 0 ? "or" : "and"),
          chip(this.#names.get(filter) ?? filter.replace("&=", "="), {
            filter: filters.filter((other) => other !== filter),
          }),
        ]),
      ),
      (time || filters.length > 0) &&
        button("Clear filters", () => go({ filter: null, "time-filter": null }), { class: "quiet" }),
      !time &&
        filters.length === 0 &&
        h("span", { class: "muted hint" }, "Drag over the timeline to pick a time"),
    );
  }
}

/** It shows its choice, so that arrow keys step from one to the next. @type {(key: string, title: string) => HTMLSelectElement} */
function filterPicker(key, title) {
  const select = h("select", { "aria-label": title }, h("option", { value: "" }, title));
  const withoutKey = () => ({ filter: all("filter").filter((filter) => choiceKey(filter) !== key) });
  select.addEventListener("change", () => go(select.value ? withFilter(select.value) : withoutKey()));
  return select;
}
