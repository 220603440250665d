// Spans: a histogram that picks the slow ones, and why those were slow.

import {
  button,
  facts,
  fill,
  h,
  labelled,
  muted,
  pane,
  picker,
  setOptions,
  toolbar,
  viewOf,
} from "../dom.js";
import { contentOf } from "../sheet.js";
import { get, go, path, remember } from "../state.js";
import { cardsOf } from "../summary.js";
import { timeAround } from "../time.js";
import { count, quantity } from "../units.js";
import { addressedFlame } from "./flame.js";
import { PagedGrid, questionOf } from "./parts.js";

const PARTS = [
  ["", "Causes"],
  ["flame", "Slow against usual"],
  ["slowest", "Slowest spans"],
];
const LABELS = 8;

/** @param {number} length */
const duration = (length) => quantity("Nanoseconds", length);

/** Heights are logarithmic, since the spans that matter are the rare ones. @type {(histogram: Histogram, edges: number[]) => HTMLElement} */
function histogramOf({ span, counts, slowerThan }, edges) {
  const [most, step] = [Math.max(...counts), Math.ceil(counts.length / LABELS)];
  const pick = (/** @type {number} */ bar) =>
    go({ "slower-than": `${Math.max(1, edges[bar])}ns`, zoom: null });
  let pressed = Infinity;
  const bars = counts.map((spans, bar) => {
    const text = `${count(spans)} from ${duration(edges[bar])} to ${duration(edges[bar + 1])}`;
    return h(
      "button",
      {
        type: "button",
        title: text,
        "aria-label": text,
        "aria-pressed": slowerThan !== null && edges[bar + 1] > slowerThan,
        "--share": spans && (1 + Math.log(spans)) / (1 + Math.log(most)),
        onpointerdown: () => (pressed = bar),
        onpointerup: () => pressed !== bar && pick(Math.min(pressed, bar)),
        onclick: () => pick(bar),
      },
      h("i"),
      bar % step === 0 && bar + step <= counts.length && muted(duration(edges[bar])),
    );
  });
  return h(
    "figure",
    { class: "histogram", "aria-label": `Lengths of ${span}` },
    h("figcaption", {}, span),
    h("div", {}, ...bars),
  );
}

/** The slowest spans, beside the story of the selected one. */
function slowestPart() {
  /** @type {SlowSpan[]} */
  let spans = [];
  const story = h("div", { class: "notes" });
  const showTime = (/** @type {SlowSpan} */ span) =>
    go({
      view: "timeline",
      metric: "cpu-time",
      filter: span.tids.map((tid) => `thread=${tid}`),
      "time-filter": timeAround(span),
    });
  const grid = new PagedGrid("Slowest spans", {
    onOpen: (index) => showTime(spans[index]),
    onSelect(index) {
      remember({ span: spans[index].id });
      const steps = spans[index].story.flatMap((block) => (block.kind === "paragraph" ? [block] : []));
      fill(
        story,
        button("Show on the timeline", () => showTime(spans[index])),
        facts(steps.map(({ label, text }) => [label.trim(), text])),
      );
    },
  });
  return {
    element: h("div", { class: "split" }, pane("Slowest spans", grid.element), pane("Story", story)),
    /** @param {Context["ask"]} ask */
    async update(ask) {
      await grid.load(
        questionOf(),
        (limit) => ask("slowest-spans", { limit }),
        (answer) => {
          spans = answer.spans;
          return { ...contentOf(answer.sheet), empty: "No span matches." };
        },
      );
      fill(story);
      if (spans.length > 0)
        grid.select(
          Math.max(
            0,
            spans.findIndex(({ id }) => id === get("span")),
          ),
        );
    },
  };
}

/** @returns {View} */
export function latencyView() {
  const [part, histograms, body] = [picker((as) => go({ as })), h("div", { class: "histograms" }), viewOf()];
  const [causes, flame, slowest] = [h("div", { class: "document" }), addressedFlame(), slowestPart()];
  const usual = button("Take the slowest 1%", () => go({ "slower-than": null, zoom: null }));
  const legend = muted("Red is where the slow spans spent more than as many usual ones.");
  /** @type {Record<string, HTMLElement[]>} */
  const parts = {
    flame: [toolbar(...flame.controls, legend), ...flame.elements],
    slowest: [slowest.element],
  };
  return {
    element: viewOf(
      toolbar(
        labelled("Show", part),
        muted("Click a bar, or drag from it, to count spans from there as slow."),
        usual,
      ),
      histograms,
      body,
    ),
    async update({ ask }) {
      setOptions(part, PARTS, get("as"));
      usual.hidden = !get("slower-than");
      const lengths = await ask("span-lengths");
      const focused = [...histograms.querySelectorAll("button")].findIndex((bar) => bar.matches(":focus"));
      fill(histograms, ...lengths.histograms.map((histogram) => histogramOf(histogram, lengths.edges)));
      histograms.querySelectorAll("button")[focused]?.focus();

      const shown = parts[get("as")] ?? [causes];
      if (body.firstChild !== shown[0]) fill(body, ...shown);
      if (shown === parts.slowest) await slowest.update(ask);
      else if (shown === parts.flame)
        flame.show((await ask("slow-flame", { width: innerWidth })).graph, path(), get("find"));
      else fill(causes, ...cardsOf((await ask("slow-causes")).blocks));
      return lengths.command;
    },
  };
}
