// Draws one lane of the timeline: its weight as bars, over its waits and under its tasks.

import { hash, hideTooltip, isDark, penOf, showTooltip, themed } from "../canvas.js";
import { facts, h } from "../dom.js";
import { highest } from "../time.js";
import { quantity, seconds } from "../units.js";

export const LANE_HEIGHT = 36;
const TASK_HEIGHT = 13;
const WAIT_HUES = new Map(
  Object.entries({ lock: 20, gil: 55, cpu: 100, sleep: 150, poll: 195, network: 250, disk: 310 }),
);

/** @typedef {Lane & { title: string, metric: Metric, full: number, colour: string }} Drawn `full` is the weight that fills the lane. */

/** @type {(name: string, strength?: number) => string} */
export function stateColour(name, strength = 1) {
  const lightness = isDark() ? 0.3 + 0.05 * strength : 0.96 - 0.05 * strength;
  // These are seldom the finding, and seven hues are all that can be told apart.
  const chroma = name === "join" || name === "other" ? 0 : 0.04 + 0.03 * strength;
  return `oklch(${lightness} ${chroma} ${WAIT_HUES.get(name) ?? hash(name) % 360})`;
}

/** Each run with its first bin and the bin after it. @param {Runs | null} runs */
function* placed(runs) {
  let end = 0;
  for (const [name, length] of runs ?? []) {
    end += length;
    if (name !== null) yield { name, first: end - length, end };
  }
}

/** @type {(runs: Runs | null, bin: number) => string | undefined} */
const nameAt = (runs, bin) => [...placed(runs)].find((run) => run.first <= bin && bin < run.end)?.name;

/** @type {(axis: import("../time.js").Axis, lane: Drawn) => HTMLCanvasElement} */
export function laneCanvas(axis, lane) {
  const canvas = h("canvas", {
    role: "img",
    "aria-label": `${lane.title} over time`,
    onmouseleave: hideTooltip,
  });
  const [pen, ink, bottom] = [penOf(canvas, axis.width, LANE_HEIGHT), themed("text"), LANE_HEIGHT - 2];
  const top = lane.tasks ? TASK_HEIGHT + 3 : 3;
  /** @type {(runs: Runs | null, y: number, height: number, strength: number) => void} */
  const drawRuns = (runs, y, height, strength) => {
    for (const { name, first, end } of placed(runs)) {
      const [x, width] = [axis.edge(first), axis.edge(end) - axis.edge(first)];
      pen.fillStyle = stateColour(name, strength);
      pen.fillRect(x, y, width, height);
      // The name says what the colour does.
      pen.fillStyle = ink;
      const length = pen.measureText(name).width;
      const below = runs === lane.waits ? (lane.bins?.slice(first, axis.bin(x + length + 4) + 1) ?? []) : [];
      // Bars that reach the name would hide a part of it.
      if (width > 24 && length < width - 8 && highest(below) < lane.full / 2)
        pen.fillText(name, x + 4, y + Math.min(height / 2, 8) + 0.5);
    }
  };
  drawRuns(lane.waits, top, bottom - top, 1);
  drawRuns(lane.tasks, 2, TASK_HEIGHT, 2);
  pen.fillStyle = themed(lane.colour);
  axis.drawBars(pen, lane.bins ?? [], lane.full, top, bottom);
  axis.drawMarks(pen, LANE_HEIGHT);

  canvas.addEventListener("mousemove", (event) => {
    if (event.buttons) return;
    const bin = axis.bin(event.offsetX);
    const mark = axis.strip.estimated && lane.metric.name === axis.strip.metric.name ? "~" : "";
    const figures = facts([
      ["At", `${seconds(axis.time(event.offsetX), axis.strip.binNs)} s`],
      [lane.metric.name, mark + quantity(lane.metric.unit, lane.bins?.[bin] ?? 0)],
      ["Waits for", nameAt(lane.waits, bin)],
      ["Task", nameAt(lane.tasks, bin)],
    ]);
    showTooltip(event, h("strong", {}, lane.title), figures);
  });
  return canvas;
}
