// The frame of the page. It draws the view that the address names, and again when a result grows.

import { ServerLost, Superseded, ask, forgetAnswers, getSession, messageOf, writtenResults } from "./api.js";
import { hideTooltip } from "./canvas.js";
import { commandLine, fill, h, labelled, muted, notice, picker, setOptions, topBar } from "./dom.js";
import { Filters } from "./filters.js";
import { link } from "./links.js";
import { Overview } from "./overview.js";
import { RunBar, isActive } from "./run-bar.js";
import { SELECTION, get, go, remember, viewReset } from "./state.js";
import { Tabs } from "./tabs.js";
import { callersView } from "./views/callers.js";
import { collectView } from "./views/collect.js";
import { comparedPair, compareView } from "./views/compare.js";
import { dataView } from "./views/data.js";
import { flameView } from "./views/flame.js";
import { functionsView } from "./views/functions.js";
import { gpuView } from "./views/gpu.js";
import { latencyView } from "./views/latency.js";
import { loopsView } from "./views/loops.js";
import { modulesView } from "./views/modules.js";
import { sourceView } from "./views/source.js";
import { summaryView } from "./views/summary.js";
import { timelineView } from "./views/timeline.js";
import { treeView } from "./views/tree.js";
import { uarchView } from "./views/uarch.js";
import { waitsView } from "./views/waits.js";

const POLL_MS = 1000;
/** More than one, so that a slow view does not hold up the next. */
const DRAWINGS_AT_ONCE = 2;
/** Forgets all that belongs to one result. */
const OTHER_RESULT = Object.fromEntries(
  [
    ...SELECTION,
    "function",
    "zoom",
    "group-by",
    "sort",
    "module",
    "root",
    "open",
    "wait",
    "span",
    "object",
    "node",
  ].map((name) => [name, null]),
);

/** @type {{ name: string, title: string, create: () => View, needs?: (about: About) => boolean, view?: View }[]} */
const VIEWS = [
  { name: "summary", title: "Summary", create: summaryView },
  { name: "latency", title: "Latency", create: latencyView, needs: (about) => about.hasSpans },
  { name: "gpu", title: "GPU", create: gpuView, needs: (about) => metricNames(about).includes("gpu-time") },
  { name: "data", title: "Data", create: dataView, needs: (about) => about.labels.includes("data-object") },
  { name: "uarch", title: "Pipeline", create: uarchView, needs: (about) => about.hasTopDown },
  { name: "flame", title: "Flame graph", create: flameView },
  { name: "functions", title: "Functions", create: functionsView },
  { name: "bottom-up", title: "Bottom-up", create: () => treeView(true) },
  { name: "top-down", title: "Top-down", create: () => treeView(false) },
  { name: "callers", title: "Callers", create: callersView },
  { name: "source", title: "Source", create: sourceView },
  { name: "loops", title: "Loops", create: loopsView, needs: (about) => about.hasCode },
  { name: "timeline", title: "Timeline", create: timelineView },
  { name: "waits", title: "Waits", create: waitsView, needs: (about) => about.hasWaits },
  { name: "modules", title: "Modules", create: modulesView },
  { name: "compare", title: "Compare", create: compareView },
];

const resultPicker = picker((r) => go({ ...OTHER_RESULT, r }));
const metricPicker = picker((metric) => go({ metric, sort: null }));
const pickers = h(
  "span",
  { class: "group" },
  labelled("Result", resultPicker),
  labelled("Metric", metricPicker),
);
const live = h("span", { class: "live", hidden: true }, "Live");
const [problem, warnings, footer] = [h("div"), h("div"), h("footer")];
const [overview, filters, runBar] = [new Overview(), new Filters(), new RunBar(refresh)];
const selection = h("div", { hidden: true }, overview.element, filters.element);
const tabs = new Tabs((view) => go({ view }));
/** @type {HTMLElement | undefined} */
let collect;

/** @type {Session} */
let session = { results: [], collects: false, analyses: null, collection: null };
/** The state of the files when what is shown was read from them. */
let shownStamps = "";
let drawings = 0;
/** @type {Set<Promise<unknown>>} */
const unfinished = new Set();

const shownResults = () => (get("r") || "0").split(",").map((number) => session.results[Number(number)]);
const currentStamps = () => JSON.stringify(shownResults().map((result) => result?.stamp));

/** @type {(about: About | undefined, metrics: string[]) => string} */
function showFrame(about, metrics) {
  const [written, shown] = [writtenResults(session), get("r") || "0"];
  const unwritten =
    session.results[Number(shown)]?.stamp === null ? [[shown, session.results[Number(shown)].name]] : [];
  const together =
    written.length > 1 ? [[written.map(([number]) => number).join(","), "All results together"]] : [];
  const results = [...written, ...unwritten];
  setOptions(resultPicker, [...results, ...together], shown);
  setOptions(
    metricPicker,
    metrics.map((name) => [name, name]),
    get("metric") || metrics[0],
  );
  pickers.hidden = results.length === 0;
  metricPicker.disabled = metrics.length === 0;
  live.hidden = !shownResults().some((result) => result?.stamp?.live);

  const offered = VIEWS.filter(({ needs }) => results.length > 0 && (!needs || (about && needs(about))));
  const titles = [
    ...offered.map(({ name, title }) => [name, title]),
    ...(session.collects ? [["collect", "Collect"]] : []),
  ];
  const [name, title] = titles.find(([name]) => name === get("view")) ?? titles[0] ?? [];
  tabs.show(titles, name);
  document.title = [title, about?.subject, "farprof"].filter(Boolean).join(" · ");
  selection.hidden = !about || name === "collect";
  if (about) filters.show(about);
  // The summary has them in it, and a live result has its own sign.
  const needsWarnings = live.hidden && name !== "summary" && name !== "collect";
  fill(warnings, ...((needsWarnings && about?.warnings) || []).map((text) => notice("warning", text)));
  return name;
}

/** @param {About} about */
const metricNames = ({ metrics }) => metrics.map(({ name }) => name);

/** @param {unknown} error */
function showFailure(error) {
  if (error instanceof Superseded) return;
  if (error instanceof ServerLost) return showProblem(error);
  const { collection } = session;
  const isCollected = String(collection?.result) === (get("r") || "0") && selection.hidden;
  const waiting = isActive(collection)
    ? "Waiting for the first samples…"
    : "Nothing was recorded. The output above says why.";
  tabs.setContent(
    h(
      "div",
      { class: "document" },
      isCollected ? h("p", { class: "empty" }, waiting) : notice("error", messageOf(error)),
      !selection.hidden && link("Reset this view", viewReset, { class: "button" }),
    ),
  );
  fill(footer);
}

/** @param {unknown} error */
function showProblem(error) {
  if (error instanceof ServerLost) runBar.lose();
  if (!problem.hasChildNodes()) fill(problem, notice("error", messageOf(error)));
}

/** Holding a key down must not pile up work on the server, so only the newest wish waits its turn. */
async function draw() {
  const drawing = ++drawings;
  while (unfinished.size >= DRAWINGS_AT_ONCE) await Promise.race(unfinished);
  if (drawing !== drawings) return;
  /** @type {Promise<unknown>} */
  const work = drawNow(drawing).finally(() => unfinished.delete(work));
  unfinished.add(work);
  await work;
}

/** @param {number} drawing */
async function drawNow(drawing) {
  /** @type {Context["ask"]} */
  const askNow = (name, changes) =>
    ask(name, changes).finally(() => {
      if (drawing !== drawings) throw new Superseded();
    });
  hideTooltip();
  tabs.panel.ariaBusy = "true";
  try {
    if (!get("r") && !session.results[0]?.stamp) remember({ r: writtenResults(session).at(0)?.[0] ?? null });
    shownStamps = currentStamps();
    const aboutOf = (/** @type {string} */ r) => askNow("about", { ...OTHER_RESULT, r });
    const asked = aboutOf(get("r"));
    const about = await asked.catch(() => undefined);
    // A comparison can weigh only by what both its sides have.
    const sides = get("view") === "compare" ? comparedPair(session).map(aboutOf) : [asked];
    const lists = await Promise.all(
      sides.map((side) => side.then(metricNames, () => /** @type {string[]} */ ([]))),
    );
    if (drawing !== drawings) return;
    const name = showFrame(
      about,
      lists.reduce((shared, list) => shared.filter((name) => list.includes(name))),
    );
    const entry = VIEWS.find((view) => view.name === name);
    if (!entry) {
      fill(footer);
      collect ??= collectView(session.analyses ?? [], async (result) => {
        await refresh();
        go({ ...OTHER_RESULT, r: result, view: "summary" });
      });
      return tabs.setContent(collect);
    }
    const context = { about: await asked, session, ask: askNow };
    shownStamps = JSON.stringify(context.about.stamps);
    const view = (entry.view ??= entry.create());
    tabs.setContent(view.element);
    // The view reports what is wrong with the selection, so the strip and the pickers need not.
    const strip = overview.update(context).catch(() => {});
    const [command] = await Promise.all([view.update(context), strip]);
    if (footer.querySelector("code")?.textContent !== command)
      fill(footer, command && muted("Same as"), command && commandLine(command));
    // A link that led here has left the page, and the keyboard's place with it.
    if (document.activeElement === document.body && drawing > 1)
      /** @type {HTMLElement | null} */ (view.element.querySelector(".grid, .flame"))?.focus({
        preventScroll: true,
      });
    filters.loadChoices().catch(() => {});
  } catch (error) {
    showFailure(error);
  } finally {
    if (drawing === drawings) tabs.panel.ariaBusy = "false";
  }
}

/** Asks the server what it has, and draws again if that has changed. */
async function refresh() {
  const outline = () =>
    JSON.stringify([
      session.results,
      session.collects,
      session.collection?.state,
      session.collection?.number,
    ]);
  const before = outline();
  try {
    session = await getSession();
  } catch (error) {
    return showProblem(error);
  }
  runBar.show(session);
  if (outline() === before && currentStamps() === shownStamps && !problem.hasChildNodes()) return;
  fill(problem);
  forgetAnswers();
  await draw();
}

async function poll() {
  const start = performance.now();
  if (!document.hidden || drawings === 0) await refresh();
  // A large result that is growing gets at most a third of the server's time.
  setTimeout(poll, Math.max(POLL_MS, 2 * (performance.now() - start)));
}

fill(
  document.body,
  topBar(pickers, live),
  problem,
  runBar.element,
  warnings,
  selection,
  tabs.element,
  tabs.panel,
  footer,
);
addEventListener("popstate", draw);
// What a view asks later, as the user scrolls or unfolds it, can fail too.
addEventListener("unhandledrejection", (event) => {
  event.preventDefault();
  showFailure(event.reason);
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target instanceof HTMLInputElement) return;
  event.preventDefault();
  /** @type {HTMLElement | null} */ (tabs.panel.querySelector("[type=search]"))?.focus();
});
poll();
