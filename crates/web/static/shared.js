// The page that `export --format html` writes. Its data is in the file, so it asks no server.

import { fill, h, labelled, muted, searchBox, toggle, toolbar, viewOf } from "./dom.js";
import { Flame } from "./flame.js";
import { Grid } from "./grid.js";
import { contentOf } from "./sheet.js";
import { summaryOf } from "./summary.js";
import { Tabs, topBar } from "./tabs.js";
import { count } from "./units.js";

/** @type {SharedData} */
const data = JSON.parse(document.getElementById("data")?.textContent ?? "");

function flameView() {
  let text = "";
  const flame = new Flame({ onZoom() {}, onFind: (typed) => (text = typed) });
  const invert = toggle((isOn) => flame.show(isOn ? data.inverted : data.flame, [], text));
  flame.show(data.flame, [], text);
  return viewOf(toolbar(labelled("Invert", invert), ...flame.controls), ...flame.elements);
}

function tableView() {
  const { table } = data;
  const grid = new Grid("Functions");
  const show = (/** @type {string} */ text) => {
    const rows = table.rows.filter((row) => row.keys.join("\n").toLowerCase().includes(text.toLowerCase()));
    grid.show({ ...contentOf({ ...table, rows }), empty: "No row matches." });
  };
  show("");
  const omitted = table.omitted > 0 && ` · ${count(table.omitted)} lighter rows are left out`;
  return viewOf(toolbar(searchBox("Search rows", show), muted(table.whole, omitted)), grid.element);
}

const VIEWS = [
  { name: "summary", title: "Summary", element: h("div", { class: "document" }, ...summaryOf(data.summary)) },
  { name: "flame", title: "Flame graph", element: flameView() },
  { name: "functions", title: "Functions", element: tableView() },
];
const tabs = new Tabs((name) => (location.hash = name));

function draw() {
  const view = VIEWS.find(({ name }) => `#${name}` === location.hash) ?? VIEWS[0];
  tabs.show(
    VIEWS.map(({ name, title }) => [name, title]),
    view.name,
  );
  tabs.setContent(view.element);
}

const title = data.summary.find((block) => block.kind === "heading")?.text ?? "";
document.title = `${title} · farprof`;
fill(
  document.body,
  topBar(muted(title), data.selection && h("code", {}, data.selection)),
  tabs.element,
  tabs.panel,
);
addEventListener("hashchange", draw);
draw();
