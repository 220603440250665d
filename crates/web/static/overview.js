// The whole recording in one strip above every view, where the time filter is dragged out.

import { hideTooltip, penOf, redrawOnChange, showTooltip, themed } from "./canvas.js";
import { facts, fill, h, legendEntry } from "./dom.js";
import { get, go } from "./state.js";
import { Axis, filterByDragging, highest, lengthOf, levelsOf, timeFilter } from "./time.js";
import { quantity, seconds } from "./units.js";

const HEIGHT = 64;
const TOP = 20;
const HELP =
  "Timeline. Drag to filter by time. Plus and minus resize the selection, arrow keys move it, and Escape clears it.";

export class Overview {
  #canvas = h("canvas", { role: "img", "aria-label": "Timeline of the whole recording" });
  #legend = h("span", { class: "group" });
  element = h(
    "div",
    { class: "overview", tabindex: 0, role: "application", "aria-label": HELP },
    this.#canvas,
    this.#legend,
  );
  /** @type {Answers["overview"] | undefined} */
  #answer;
  /** The time filter that is drawn. */
  #filter = "";

  constructor() {
    redrawOnChange(this.element, () => this.#draw());
    filterByDragging(this.element, () => this.#axis());
    this.element.addEventListener("keydown", (event) => this.#onKey(event));
    this.element.addEventListener("dblclick", () => go({ "time-filter": null }));
    this.#canvas.addEventListener("mousemove", (event) => event.buttons || this.#describe(event));
    this.#canvas.addEventListener("mouseleave", hideTooltip);
  }

  /** @param {Context} context */
  async update({ ask }) {
    // A dragged filter is two numbers. It needs no server, and the strip that it lies on is already here.
    const dragged = /^(\d+\.?\d*):(\d+\.?\d*)$/.exec(get("time-filter"));
    const answer = await ask("overview", {
      bins: Math.ceil(innerWidth / 3),
      ...(dragged && { "time-filter": null }),
    });
    const selected = dragged
      ? { begin: 1e9 * Number(dragged[1]), end: 1e9 * Number(dragged[2]) }
      : answer.selected;
    const filter = get("time-filter");
    if (this.#answer?.strip === answer.strip && this.#filter === filter) return;
    [this.#answer, this.#filter] = [{ ...answer, selected }, filter];
    const { metric, gauges } = answer.strip;
    fill(
      this.#legend,
      legendEntry(metric.name, "var(--activity)"),
      gauges[0] && legendEntry(gauges[0].metric.name, "var(--memory)"),
    );
    this.#draw();
  }

  #axis() {
    return this.#answer && new Axis(this.#answer.strip, this.element.clientWidth);
  }

  /** @param {MouseEvent} event */
  #describe(event) {
    const axis = this.#axis();
    if (!axis) return;
    const [{ metric, bins, binNs, gauges, estimated }, bin] = [axis.strip, axis.bin(event.offsetX)];
    const levels = gauges
      .slice(0, 1)
      .map(
        (gauge) =>
          /** @type {[string, string]} */ ([
            gauge.metric.name,
            quantity(gauge.metric.unit, levelsOf(gauge)[bin]),
          ]),
      );
    const weight = `${estimated ? "~" : ""}${quantity(metric.unit, bins[bin])} in ${quantity("Nanoseconds", binNs)}`;
    showTooltip(
      event,
      h("strong", {}, `${seconds(axis.time(event.offsetX), binNs)} s`),
      facts([[metric.name, weight], ...levels]),
    );
  }

  /** @param {KeyboardEvent} event */
  #onKey({ key, altKey, ctrlKey, metaKey }) {
    if (key === "Escape") go({ "time-filter": null });
    const shares = {
      "+": [0.25, -0.25],
      "=": [0.25, -0.25],
      "-": [-0.5, 0.5],
      ArrowLeft: [-0.25, -0.25],
      ArrowRight: [0.25, 0.25],
    }[key];
    if (!shares || !this.#answer || altKey || ctrlKey || metaKey) return;
    const { selected, strip } = this.#answer;
    const [begin, end] = [selected.begin, selected.end].map((time, side) =>
      Math.max(strip.window.begin, Math.min(strip.window.end, time + shares[side] * lengthOf(selected))),
    );
    go({ "time-filter": timeFilter({ begin, end }) });
  }

  #draw() {
    const axis = this.#axis();
    if (!axis || !this.#answer || axis.width === 0) return;
    const [{ strip, selected }, pen] = [this.#answer, penOf(this.#canvas, axis.width, HEIGHT)];
    axis.drawTicks(pen, HEIGHT);
    pen.fillStyle = themed("activity");
    axis.drawBars(pen, strip.bins, highest(strip.bins), TOP, HEIGHT);
    for (const gauge of strip.gauges.slice(0, 1)) {
      const scale = (HEIGHT - TOP) / Math.max(1, highest(gauge.bins));
      levelsOf(gauge).forEach((level, bin) => level && pen.lineTo(axis.edge(bin), HEIGHT - level * scale));
      pen.strokeStyle = themed("memory");
      pen.lineWidth = 1.5;
      pen.stroke();
    }
    axis.drawMarks(pen, HEIGHT, TOP + 6);
    if (!get("time-filter")) return;
    const [left, right] = [selected.begin, selected.end].map((time) => Math.round(axis.x(time)));
    pen.fillStyle = themed("veil");
    pen.fillRect(0, 0, left, HEIGHT);
    pen.fillRect(right, 0, axis.width - right, HEIGHT);
    pen.strokeStyle = themed("accent");
    pen.lineWidth = 2;
    pen.strokeRect(left, 1, right - left, HEIGHT - 2);
  }
}
