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
  #said = h("span", { class: "muted", role: "status" });
  #markName = h("input", { class: "short", placeholder: "mark", "aria-label": "Name of the mark" });
  #log = h("pre", { tabindex: 0, "aria-label": "Output" });
  #output = h("details", {}, h("summary", {}, "Output"), this.#log);
  /** @type {HTMLElement[]} */
  #buttons;
  #shown = "";

  /** @param {() => Promise<void>} onChange */
  constructor(onChange) {
    this.#buttons = /** @type {const} */ (["pause", "resume", "mark", "stop"]).map((action) => {
      const run = async () => {
        const mark = this.#markName.value.trim();
        const outcome = await act(action, { mark }).catch((error) => ({ error }));
        fill(this.#problem, "error" in outcome && messageOf(outcome.error));
        fill(this.#said, action === "mark" && "said" in outcome && (outcome.said || `Marked ${mark}`));
        await onChange();
      };
      return button(capitalised(action), run, { name: action });
    });
    const controls = h(
      "div",
      { class: "group" },
      this.#state,
      this.#name,
      ...this.#buttons.toSpliced(3, 0, this.#markName),
      this.#said,
      this.#problem,
    );
    this.#markName.addEventListener("keydown", ({ key }) => key === "Enter" && this.#buttons[2].click());
    this.element = h("div", { class: "run-bar", hidden: true }, controls, this.#output);
  }

  /** @param {Session} session */
  show({ collection, results }) {
    this.element.hidden = !collection;
    if (!collection) return;
    const { state, log, result, number } = collection;
    if (this.#log.textContent !== log) fill(this.#log, log).scrollTop = this.#log.scrollHeight;
    if (this.#shown === `${state} ${number}`) return;
    this.#shown = `${state} ${number}`;
    fill(this.#problem);
    fill(this.#said);
    this.element.dataset.state = state;
    this.#output.open = state === "failed";
    fill(this.#state, STATES[state]);
    fill(this.#name, results[result].name);
    const useless = state === "paused" ? "pause" : "resume";
    for (const control of [...this.#buttons, this.#markName])
      control.hidden = !isActive(collection) || control.getAttribute("name") === useless;
  }

  /** The server ends its collection when it ends itself. */
  lose() {
    if (!["running", "paused"].includes(this.element.dataset.state ?? "")) return;
    this.#shown = this.element.dataset.state = "unknown";
    fill(this.#state, "No longer connected");
    for (const control of [...this.#buttons, this.#markName]) control.hidden = true;
  }
}
