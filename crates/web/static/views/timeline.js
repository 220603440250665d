// A lane for each thread, or other group, over the selected time. Lanes are asked for a page at a time.

import { penOf, redrawOnChange } from "../canvas.js";
import { fill, h, legendEntry, muted, toolbar, viewOf } from "../dom.js";
import { filterOf, nameOf } from "../filters.js";
import { Grid } from "../grid.js";
import { cellLink, link } from "../links.js";
import { fileFirst } from "../sheet.js";
import { get, go, withFilter } from "../state.js";
import { Axis, filterByDragging, highest, levelsOf } from "../time.js";
import { count, quantity } from "../units.js";
import { LANE_HEIGHT, laneCanvas, stateColour } from "./lane.js";
import { grouper } from "./parts.js";

const PAGE = 48;
const [NAME_WIDTH, NUMBER_WIDTH, AXIS_HEIGHT] = [230, 110, 28];

/** The lanes that tell the most of an analysis: a title, a metric and a key. */
const PRESETS = [
  ["Files and sockets", "io-bytes", "io-object"],
  ["Time in I/O", "io-time", "io-object"],
  ["Disks", "device-bytes", "io-device"],
  ["CPUs", "busy-time", "cpu"],
  ["Interrupts", "interrupt-time", "interrupt"],
  ["OpenMP regions", "region-time", "region"],
  ["Ranks at work", "effective-time", "rank"],
  ["Ranks in MPI", "mpi-time", "rank"],
  ["GPU queues", "gpu-time", "gpu-queue"],
];

/** Those that a result has the data for. @param {About} about */
const presetLinks = ({ metrics, keys }) =>
  PRESETS.filter(
    ([, metric, key]) => metrics.some(({ name }) => name === metric) && keys.some(({ name }) => name === key),
  ).map(([title, metric, key]) =>
    link(title, () => ({ metric, "group-by": key, sort: null }), { class: "button" }),
  );

/** @returns {View} */
export function timelineView() {
  /** Null while a page is on its way. @type {Map<number, Answers["lanes"] | null>} */
  let pages = new Map();
  /** @type {(page: number) => Promise<Answers["lanes"]>} */
  let askPage;
  /** @type {Axis | undefined} */
  let axis;
  /** The weight that fills a lane. */
  let full = 1;

  const presets = h("span", { class: "group" });
  const [groups, legend, status] = [
    grouper("Lanes by", ["", "Thread or queue"], false),
    h("span", { class: "group" }),
    muted(),
  ];
  const laneAt = (/** @type {number} */ index) => {
    const number = index - (axis?.strip.gauges.length ?? 0);
    const page = pages.get(Math.floor(number / PAGE));
    const line = page?.sheet.rows[number % PAGE];
    return page && line && { line, lane: page.lanes[number % PAGE], filter: filterOf(page.sheet, line) };
  };
  const grid = new Grid("Timeline", {
    rowHeight: LANE_HEIGHT,
    onOpen(index) {
      const filter = laneAt(index)?.filter;
      if (filter) go(withFilter(filter));
    },
    onScroll(first, end) {
      const gauges = axis?.strip.gauges.length ?? 0;
      for (let page = Math.floor(Math.max(0, first - gauges) / PAGE); page * PAGE < end - gauges; page++)
        load(page);
    },
  });

  /** @param {number} page */
  async function load(page) {
    if (pages.has(page)) return;
    pages.set(page, null);
    pages.set(page, await askPage(page));
    grid.refresh();
  }

  /** @type {(axis: Axis, index: number) => import("../dom.js").Child[]} */
  function cellsOf(axis, index) {
    const { metric, gauges } = axis.strip;
    const [gauge, found] = [gauges[index], laneAt(index)];
    if (gauge) {
      const [title, peak] = [`${gauge.metric.name} (${gauge.pid})`, highest(gauge.bins)];
      const lane = {
        title,
        metric: gauge.metric,
        bins: levelsOf(gauge),
        full: peak,
        colour: "memory",
        waits: null,
        tasks: null,
      };
      return [title, `peak ${quantity(gauge.metric.unit, peak)}`, laneCanvas(axis, lane)];
    }
    if (!found) return ["…"];
    const title = nameOf(found.line);
    const canvas = laneCanvas(axis, { ...found.lane, title, metric, full, colour: "activity" });
    return [
      cellLink(title.startsWith("/") ? fileFirst(title) : title, () => withFilter(found.filter)),
      found.line.numbers[0],
      canvas,
    ];
  }

  function show() {
    const first = pages.get(0);
    if (!first?.strip || grid.element.clientWidth === 0) return;
    const { strip, sheet } = first;
    const shown = (axis = new Axis(
      strip,
      Math.max(100, grid.element.clientWidth - NAME_WIDTH - NUMBER_WIDTH),
    ));
    const isThreadTime =
      ["thread", "cpu"].includes(sheet.keys[0].name ?? "") && strip.metric.unit === "Nanoseconds";
    full = isThreadTime ? strip.binNs : highest(first.lanes.map((lane) => highest(lane.bins ?? [])));
    const ruler = h("canvas", { "aria-label": "Time" });
    const pen = penOf(ruler, shown.width, AXIS_HEIGHT);
    shown.drawTicks(pen, AXIS_HEIGHT);
    shown.drawMarks(pen, AXIS_HEIGHT, AXIS_HEIGHT - 7);
    grid.show({
      columns: [
        { title: sheet.keys[0].title, width: `${NAME_WIDTH}px`, class: "name" },
        { title: strip.metric.name, width: `${NUMBER_WIDTH}px`, class: "number" },
        { title: ruler, width: "minmax(0, 1fr)", class: "track" },
      ],
      count: strip.gauges.length + first.count,
      row: (index) => ({ cells: cellsOf(shown, index) }),
    });
  }

  redrawOnChange(grid.element, show);
  filterByDragging(grid.element, () => axis);
  grid.element.classList.add("lanes");
  return {
    element: viewOf(toolbar(groups.element, presets, legend, status), grid.element),
    async update({ about, ask }) {
      groups.show(about);
      fill(presets, ...presetLinks(about));
      const options = {
        "group-by": get("group-by"),
        limit: PAGE,
        bins: Math.ceil((innerWidth - NAME_WIDTH - NUMBER_WIDTH) / 2),
      };
      askPage = (page) => ask("lanes", { ...options, skip: page * PAGE });
      const first = await askPage(0);
      pages = new Map([[0, first]]);
      show();
      const kinds = new Set(
        first.lanes.flatMap((lane) => (lane.waits ?? []).flatMap(([kind]) => kind ?? [])),
      );
      const metric = first.strip?.metric.name ?? "";
      const waits = [...kinds].sort().map((kind) => legendEntry(kind, stateColour(kind)));
      fill(
        legend,
        legendEntry(metric === "cpu-time" ? "running" : metric, "var(--activity)"),
        waits.length > 0 && muted("Waiting:"),
        ...waits,
      );
      const omitted = first.strip?.omittedGauges
        ? ` · ${count(first.strip.omittedGauges)} lower memory levels are left out`
        : "";
      fill(status, `${count(first.count)} ${first.count === 1 ? "lane" : "lanes"}${omitted}`);
      return first.command;
    },
  };
}
