// The state of the collection that the page started, with its controls and its output.

import { act, messageOf } from "./api.js";
import { button, capitalised, fill, h, muted } from "./dom.js";

const STATES = {
  running: "Collecting",
  paused: "Paused",
  finished: "Collection finished",
  failed: "Collection failed",
};

/** @param {Collection | null} collection */
export const isActive = (collection) => collection?.state === "running" || collection?.state === "paused";

export class RunBar {
  #state = h("strong", { role: "status" });
  #name = muted();
  #problem = h("span", { role: "alert" });
  #log = h("pre", { tabindex: 0, "aria-label": "Output" });
  #output = h("details", {}, h("summary", {}, "Output"), this.#log);
  #buttons;
  #shown = "";

  /** @param {() => Promise<void>} onChange */
  constructor(onChange) {
    this.#buttons = /** @type {const} */ (["pause", "resume", "mark", "stop"]).map((action) => {
      const run = async () => {
        fill(this.#problem, await act(action).then(() => "", messageOf));
        await onChange();
      };
      return button(capitalised(action), run, { name: action });
    });
    const controls = h("div", { class: "group" }, this.#state, this.#name, ...this.#buttons, this.#problem);
    this.element = h("div", { class: "run-bar", hidden: true }, controls, this.#output);
  }

  /** @param {Session} session */
  show({ collection, results }) {
    this.element.hidden = !collection;
    if (!collection) return;
    const { state, log, result } = collection;
    if (this.#log.textContent !== log) fill(this.#log, log).scrollTop = this.#log.scrollHeight;
    if (this.#shown === `${state} ${result}`) return;
    this.#shown = `${state} ${result}`;
    this.element.dataset.state = state;
    this.#output.open = state === "failed";
    fill(this.#state, STATES[state]);
    fill(this.#name, results[result].name);
    const useless = state === "paused" ? "pause" : "resume";
    for (const control of this.#buttons) control.hidden = !isActive(collection) || control.name === useless;
  }
}
