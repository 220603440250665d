// The threads that launch work on GPUs, the queues that run it, and a line from each launch to its work.

import { hideTooltip, penOf, redrawOnChange, showTooltip, themed } from "../canvas.js";
import { facts, fill, h, muted, toolbar, viewOf } from "../dom.js";
import { nameOf } from "../filters.js";
import { link } from "../links.js";
import { go, withFilter } from "../state.js";
import { Axis, filterByDragging } from "../time.js";
import { count, quantity } from "../units.js";
import { LANE_HEIGHT, laneCanvas, stateColour } from "./lane.js";

const [NAME_WIDTH, AXIS_HEIGHT, INSET] = [200, 28, 6];
const [MAX_THREADS, MAX_QUEUES] = [32, 64];
/** Beyond this many, lines are faint so that the lanes show through. */
const FEW_LINES = 200;
const HELP = "Drag to zoom in. Click a piece of work for the line that launched it.";

/** @param {number} length */
const duration = (length) => quantity("Nanoseconds", length);

/** @returns {View} */
export function gpuView() {
  /** @type {{ work: GpuWork[], queues: string[], tids: number[], threads: Answers["lanes"] } | undefined} */
  let shown;
  /** @type {Axis | undefined} */
  let axis;
  const [status, names, tracks] = [muted(), h("div", { class: "names" }), h("div", { class: "tracks" })];
  const picture = h("canvas", {
    role: "img",
    "aria-label": "Work on the GPU, and its launches",
    onmouseleave: hideTooltip,
  });
  const area = h(
    "div",
    {
      class: "launches",
      "--name-width": `${NAME_WIDTH}px`,
      "--lane": `${LANE_HEIGHT}px`,
      "--axis": `${AXIS_HEIGHT}px`,
    },
    names,
    tracks,
  );
  const topOf = (/** @type {number} */ row) => AXIS_HEIGHT + row * LANE_HEIGHT;

  /** @param {MouseEvent} event */
  function workAt({ offsetX, offsetY }) {
    const queue = shown?.queues[Math.floor((offsetY - AXIS_HEIGHT) / LANE_HEIGHT) - shown.tids.length];
    const [from, to] = [axis?.time(offsetX - 1) ?? 0, axis?.time(offsetX + 1) ?? 0];
    return shown?.work.find(
      (work) => work.queue === queue && work.begin <= to && from <= work.begin + work.length,
    );
  }

  function draw() {
    const strip = shown?.threads.strip;
    if (!shown || !strip || area.clientWidth === 0) return;
    const { work, queues, tids, threads } = shown;
    const { x, width } = (axis = new Axis(strip, Math.max(100, area.clientWidth - NAME_WIDTH)));
    const [pen, ink] = [penOf(picture, width, topOf(tids.length + queues.length)), themed("text")];
    axis.drawTicks(pen, AXIS_HEIGHT);
    const lines = new Path2D();
    for (const { name, queue, tid, launch, begin, length } of work.filter(({ queue }) =>
      queues.includes(queue),
    )) {
      const [top, wide] = [topOf(tids.length + queues.indexOf(queue)) + INSET, x(begin + length) - x(begin)];
      pen.fillStyle = wide < 4 ? themed("activity") : stateColour(name, 3);
      pen.fillRect(x(begin), top, Math.max(1, wide - 1), LANE_HEIGHT - 2 * INSET);
      pen.fillStyle = ink;
      if (wide > 24 && pen.measureText(name).width < wide - 8)
        pen.fillText(name, x(begin) + 4, top + LANE_HEIGHT / 2 - INSET);
      if (!tids.includes(tid)) continue;
      lines.moveTo(x(launch), topOf(tids.indexOf(tid) + 1) - INSET);
      lines.lineTo(x(begin), top);
    }
    [pen.strokeStyle, pen.globalAlpha] = [ink, work.length > FEW_LINES ? 0.15 : 0.6];
    pen.stroke(lines);
    const lane = { metric: strip.metric, full: strip.binNs, colour: "activity" };
    const lanes = threads.lanes.map((own, row) =>
      laneCanvas(/** @type {Axis} */ (axis), { ...own, ...lane, title: nameOf(threads.sheet.rows[row]) }),
    );
    fill(tracks, ...lanes, picture);
  }

  picture.addEventListener("mousemove", (event) => {
    const work = event.buttons ? undefined : workAt(event);
    picture.style.cursor = work ? "pointer" : "";
    if (!work) return event.buttons || hideTooltip();
    const figures = facts([
      ["Ran for", duration(work.length)],
      ["Queued for", duration(work.begin - work.launch)],
      ["Launched by", work.function],
    ]);
    showTooltip(event, h("strong", {}, work.name.slice(0, 600)), figures);
  });
  let pressedAt = 0;
  picture.addEventListener("pointerdown", (event) => (pressedAt = event.clientX));
  picture.addEventListener("click", (event) => {
    const work = Math.abs(event.clientX - pressedAt) < 3 && workAt(event);
    if (work) go({ view: "source", function: work.function, metric: "gpu-time" });
  });
  redrawOnChange(area, draw);
  filterByDragging(area, () => axis);
  return {
    element: viewOf(toolbar(status, muted(HELP)), area),
    async update({ ask }) {
      const { work, omitted, command } = await ask("launches");
      const launchers = [...new Set(work.map(({ tid }) => tid))].slice(0, MAX_THREADS);
      // The filters have picked the work. What its threads did meanwhile need not pass them.
      const threads = await ask("lanes", {
        metric: "cpu-time",
        filter: launchers.map((tid) => `thread=${tid}`),
        limit: MAX_THREADS,
        bins: Math.ceil((innerWidth - NAME_WIDTH) / 2),
      });
      const queues = [...new Set(work.map(({ queue }) => queue))].sort().slice(0, MAX_QUEUES);
      shown = { work, queues, threads, tids: threads.sheet.rows.map(({ keys }) => Number(keys[1])) };
      fill(
        names,
        ...threads.sheet.rows.map((line) => h("div", {}, nameOf(line))),
        ...queues.map((queue) =>
          h(
            "div",
            { title: queue },
            link(queue, () => withFilter(`gpu-queue=${queue}`)),
          ),
        ),
      );
      const all = `${count(work.length + omitted)} pieces of work`;
      fill(status, omitted ? `The longest ${count(work.length)} of ${all}` : all);
      draw();
      return command;
    },
  };
}
