// The longest single waits, and the stack of the selected one.

import { button, fill, h, muted, pane } from "../dom.js";
import { link } from "../links.js";
import { contentOf } from "../sheet.js";
import { all, get, go, remember } from "../state.js";
import { timeAround } from "../time.js";
import { count } from "../units.js";
import { PagedGrid, questionOf } from "./parts.js";

/** @param {WaitFrame} frame */
function frameOf(frame) {
  const place = frame["source-line"]
    ? `${frame["source-file"]?.split("/").at(-1)}:${frame["source-line"]}`
    : frame.module;
  return h(
    "li",
    {},
    link(frame.function, () => ({ view: "source", function: frame.function, metric: "wait-time" })),
    muted(place),
  );
}

/** @returns {View} */
export function waitsView() {
  /** @type {Wait[]} */
  let waits = [];
  /** @type {string[]} */
  let waitKeys = [];
  const stack = h("div", { class: "notes" });
  const showTime = (/** @type {Wait} */ wait) =>
    go({
      view: "timeline",
      // These would hide what the other threads did meanwhile.
      filter: all("filter").filter(
        (filter) => !waitKeys.some((key) => filter.replace(/[!&]?=.*/s, "") === key),
      ),
      "time-filter": timeAround(wait),
    });
  const grid = new PagedGrid("Longest waits", {
    onOpen: (index) => showTime(waits[index]),
    onSelect(index) {
      const { id, frames, depth } = waits[index];
      remember({ wait: id });
      const more = depth > frames.length && muted(`… and ${count(depth - frames.length)} more callers`);
      fill(
        stack,
        button("Show on the timeline", () => showTime(waits[index])),
        h("ol", {}, ...frames.map(frameOf)),
        more,
      );
    },
  });
  const list = pane("Longest waits", grid.element);
  list.classList.add("wide");
  return {
    element: h("div", { class: "split" }, list, pane("Stack", stack)),
    async update({ about, ask }) {
      waitKeys = about.waitKeys;
      const { command } = await grid.load(
        questionOf(),
        (limit) => ask("waits", { limit }),
        (answer) => {
          waits = answer.waits;
          const content = contentOf(answer.sheet, (text) => (text === "[none]" ? "" : text));
          content.columns[answer.sheet.numbers.length].width = "minmax(120px, 1.5fr)";
          return { ...content, empty: "No wait matches." };
        },
      );
      fill(stack);
      // In a result that is growing, a wait keeps its id but not its place.
      const chosen = waits.findIndex(({ id }) => id === get("wait"));
      if (waits.length > 0) grid.select(Math.max(0, chosen));
      return command;
    },
  };
}
