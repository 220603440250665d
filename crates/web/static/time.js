// Draws along a time axis, and lets the user pick a span of it.

import { hideTooltip, showTooltip, themed } from "./canvas.js";
import { h } from "./dom.js";
import { go } from "./state.js";
import { quantity, seconds } from "./units.js";

const TICK_SPACING = 90;
const SHORTEST_DRAG = 3;

/** @param {Span} span */
export const lengthOf = ({ begin, end }) => Math.max(1, end - begin);

/** @param {Span} span */
export const timeFilter = (span) =>
  [span.begin, span.end].map((time) => seconds(time, lengthOf(span) / 200)).join(":");

/** A filter for something and a little on each side. @param {{ begin: number, length: number }} what */
export const timeAround = ({ begin, length }) =>
  timeFilter({ begin: Math.max(0, begin - length / 10), end: begin + 1.1 * length });

/** @param {(number | null)[]} bins */
export const highest = (bins) =>
  bins.reduce((/** @type {number} */ most, value) => Math.max(most, value ?? 0), 0);

/** Zero where a gauge has no level. @param {Gauge} gauge */
export const levelsOf = ({ bins }) => bins.map((level) => level ?? 0);

/** A strip's time across a width. */
export class Axis {
  /** @param {Strip} strip @param {number} width */
  constructor(strip, width) {
    this.strip = strip;
    this.width = width;
  }

  /** @param {number} time */
  x = (time) => ((time - this.strip.window.begin) / lengthOf(this.strip.window)) * this.width;

  /** @param {number} x */
  time = (x) =>
    this.strip.window.begin + Math.max(0, Math.min(1, x / this.width)) * lengthOf(this.strip.window);

  /** Where a bin starts. @param {number} bin */
  edge = (bin) => Math.round(this.x(this.strip.window.begin + bin * this.strip.binNs));

  /** @param {number} x */
  bin = (x) =>
    Math.min(
      this.strip.bins.length - 1,
      Math.floor((this.time(x) - this.strip.window.begin) / this.strip.binNs),
    );

  /** @type {(pen: CanvasRenderingContext2D, height: number) => void} */
  drawTicks(pen, height) {
    const { window } = this.strip;
    const least = (lengthOf(window) * TICK_SPACING) / this.width;
    const step =
      [1, 2, 5, 10]
        .map((digit) => digit * 10 ** Math.floor(Math.log10(least)))
        .find((step) => step >= least) ?? least;
    const [line, ink] = [themed("line"), themed("muted")];
    for (let tick = Math.ceil(window.begin / step); tick * step < window.end; tick++) {
      const x = Math.round(this.x(tick * step));
      pen.fillStyle = line;
      pen.fillRect(x, 0, 1, height);
      pen.fillStyle = ink;
      if (x < this.width - 44) pen.fillText(`${seconds(tick * step, step)} s`, x + 4, 9);
    }
  }

  /** @type {(pen: CanvasRenderingContext2D, bins: number[], full: number, top: number, bottom: number) => void} */
  drawBars(pen, bins, full, top, bottom) {
    bins.forEach((value, bin) => {
      const height = value && Math.max(1, Math.min(1, value / full) * (bottom - top));
      if (height)
        pen.fillRect(
          this.edge(bin),
          bottom - height,
          Math.max(1, this.edge(bin + 1) - this.edge(bin)),
          height,
        );
    });
  }

  /** With `labelY`, each mark that has room is named there. @type {(pen: CanvasRenderingContext2D, height: number, labelY?: number) => void} */
  drawMarks(pen, height, labelY) {
    const [ink, paper] = [themed("text"), themed("surface")];
    let free = -Infinity;
    for (const { time, name } of this.strip.marks) {
      const [x, width] = [Math.round(this.x(time)), pen.measureText(name).width + 8];
      const left = Math.min(x, this.width - width);
      pen.fillStyle = ink;
      pen.fillRect(x, 0, 1, height);
      if (labelY === undefined || left < free) continue;
      pen.fillRect(left, labelY - 7, width, 14);
      pen.fillStyle = paper;
      pen.fillText(name, left + 4, labelY + 0.5);
      free = left + width + 2;
    }
  }
}

/**
 * Makes a drag that starts on a canvas in `area` into the time filter.
 * @param {HTMLElement} area
 * @param {() => Axis | undefined} getAxis
 */
export function filterByDragging(area, getAxis) {
  area.addEventListener("pointerdown", (down) => {
    const axis = getAxis();
    if (!axis || down.button !== 0 || !(down.target instanceof HTMLCanvasElement)) return;
    const [origin, { top, height }] = [
      down.target.getBoundingClientRect().left,
      area.getBoundingClientRect(),
    ];
    const [band, dragging] = [h("div", { class: "band" }), new AbortController()];
    const spanTo = (/** @type {PointerEvent} */ event) => {
      const [begin, end] = [down, event]
        .map(({ clientX }) => axis.time(clientX - origin))
        .sort((a, b) => a - b);
      return { begin, end };
    };
    const on = (
      /** @type {"pointermove" | "pointerup" | "pointercancel"} */ name,
      /** @type {(event: PointerEvent) => void} */ listener,
    ) => addEventListener(name, listener, { signal: dragging.signal });
    on("pointermove", (event) => {
      const span = spanTo(event);
      const [left, right] = [span.begin, span.end].map(axis.x);
      band.style.cssText = `left: ${origin + left}px; width: ${right - left}px; top: ${top}px; height: ${height}px`;
      document.body.append(band);
      showTooltip(event, quantity("Nanoseconds", lengthOf(span)));
    });
    const end = () => {
      dragging.abort();
      band.remove();
      hideTooltip();
    };
    on("pointercancel", end);
    on("pointerup", (event) => {
      end();
      const span = spanTo(event);
      if (axis.x(span.end) - axis.x(span.begin) >= SHORTEST_DRAG) go({ "time-filter": timeFilter(span) });
    });
  });
}
