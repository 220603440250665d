// The row of tabs, and the panel that shows the current view.

import { button, fill, h } from "./dom.js";

export class Tabs {
  element = h("div", { role: "tablist", "aria-label": "Views", onkeydown: (event) => this.#move(event) });
  panel = h("main", { role: "tabpanel" });
  #names = "";
  #onPick;

  /** @param {(name: string) => void} onPick */
  constructor(onPick) {
    this.#onPick = onPick;
  }

  /** @type {(tabs: string[][], current: string) => void} Each tab has a name and a title. */
  show(tabs, current) {
    if (this.#names !== String(tabs)) {
      fill(
        this.element,
        ...tabs.map(([name, title]) => button(title, () => this.#onPick(name), { role: "tab", name })),
      );
    }
    this.#names = String(tabs);
    for (const tab of this.element.querySelectorAll("button")) {
      tab.ariaSelected = String(tab.name === current);
      tab.tabIndex = tab.name === current ? 0 : -1;
      if (tab.name === current) this.panel.ariaLabel = tab.textContent;
    }
  }

  /** @param {HTMLElement} element */
  setContent(element) {
    if (this.panel.firstChild !== element) fill(this.panel, element);
  }

  /** @param {KeyboardEvent} event */
  #move(event) {
    const tabs = [...this.element.querySelectorAll("button")];
    const at = tabs.findIndex((tab) => tab === event.target);
    const next = { ArrowLeft: at - 1, ArrowRight: (at + 1) % tabs.length, Home: 0, End: -1 }[event.key];
    if (next === undefined || event.altKey) return;
    tabs.at(next)?.focus();
    tabs.at(next)?.click();
  }
}
