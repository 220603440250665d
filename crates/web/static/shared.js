// The page that `export --format html` writes. Its data is in the file, so it asks no server.

import { fill, h, labelled, muted, pane, searchBox, toggle, toolbar, topBar } from "./dom.js";
import { Flame } from "./flame.js";
import { Grid } from "./grid.js";
import { contentOf } from "./sheet.js";
import { summaryOf } from "./summary.js";
import { count } from "./units.js";

/** @type {SharedData} */
const data = JSON.parse(document.getElementById("data")?.textContent ?? "");

function flamePane() {
  let text = "";
  const flame = new Flame({ onZoom() {}, onFind: (typed) => (text = typed) });
  const invert = toggle((isOn) => flame.show(isOn ? data.inverted : data.flame, [], text));
  flame.show(data.flame, [], text);
  return pane(
    `Flame graph of ${data.flame.metric.name}`,
    toolbar(labelled("Invert", invert), ...flame.controls),
    ...flame.elements,
  );
}

function tablePane() {
  const { table } = data;
  const grid = new Grid("Functions");
  const show = (/** @type {string} */ text) => {
    const rows = table.rows.filter((row) => row.keys.join("\n").toLowerCase().includes(text.toLowerCase()));
    grid.show({ ...contentOf({ ...table, rows }), empty: "No row matches." });
  };
  show("");
  const omitted = table.omitted > 0 && ` · ${count(table.omitted)} lighter rows are left out`;
  return pane(
    "Top table",
    toolbar(searchBox("Search rows", show), muted(table.whole, omitted)),
    grid.element,
  );
}

document.title = `${data.summary.find((block) => block.kind === "heading")?.text} · farprof`;
const page = h("div", { class: "document" }, ...summaryOf(data.summary), flamePane(), tablePane());
fill(document.body, topBar(data.selection && h("code", {}, data.selection)), h("main", {}, page));
