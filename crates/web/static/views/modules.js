// Each module's weight, where its names came from, and its functions.

import { facts, fill, h, notice, pane } from "../dom.js";
import { link } from "../links.js";
import { contentOf, narrowed } from "../sheet.js";
import { all, amend, get, go, withFilter } from "../state.js";
import { linkedContent } from "./functions.js";
import { PagedGrid, questionOf } from "./parts.js";

const LEVELS = new Map([
  ["none", "none"],
  ["exports", "exports only"],
  ["symbols", "symbols"],
  ["lines", "symbols and lines"],
]);

/** @param {ModuleFile} file */
const levelOf = ({ level }) => LEVELS.get(level ?? "");

/** @param {ModuleFile} file */
const describe = (file) => [
  facts([
    ["Path", file.path],
    ["Build ID", file.buildId && h("code", {}, file.buildId)],
    ["Names", levelOf(file)],
    ["From", file.found.join("\n")],
    [
      "Searched",
      file.level !== "lines" &&
        file.searched.length > 0 &&
        h("details", {}, h("summary", {}, "Show the places"), file.searched.join("\n")),
    ],
  ]),
  file.advice && notice("note", file.advice),
];

/** @returns {View} */
export function modulesView() {
  /** @type {string[]} */
  let names = [];
  /** @type {Line[]} */
  let rows = [];
  const modules = new PagedGrid("Modules", {
    onSelect: (index) => amend({ module: names[index] }),
    onOpen: (index) => go(withFilter(`module=${names[index]}`)),
  });
  const functions = new PagedGrid("Functions of the module", {
    onOpen: (index) => go({ view: "source", function: rows[index].keys[0] }),
  });
  const [title, notes] = [h("span"), h("div", { class: "notes brief" })];
  const details = pane(title, notes, functions.element);
  /** @type {ModuleFile[][]} */
  let files = [];
  return {
    element: h("div", { class: "split" }, pane("Modules", modules.element), details),
    async update({ ask }) {
      const { command } = await modules.load(
        questionOf(),
        (limit) => ask("modules", { limit }),
        (answer) => {
          [names, files] = [answer.sheet.rows.map((row) => String(row.keys[0])), answer.files];
          modules.selected = Math.max(0, names.indexOf(get("module")));
          const { columns, count, row } = contentOf(answer.sheet);
          const levels = (/** @type {number} */ index) => [...new Set(files[index].map(levelOf))].join(", ");
          return {
            columns: [...columns, { title: "Names", width: "136px", class: "muted" }],
            count,
            row: (index) => ({ cells: [...row(index).cells, levels(index)] }),
          };
        },
      );
      const place = Math.max(0, names.indexOf(get("module")));
      details.hidden = names.length === 0;
      if (details.hidden) return command;
      fill(title, names[place]);
      fill(
        notes,
        ...files[place].flatMap(describe),
        link("Keep only this module", () => withFilter(`module=${names[place]}`), { class: "button" }),
      );
      const filter = [
        ...all("filter").filter((filter) => !filter.startsWith("module=")),
        `module=${names[place]}`,
      ];
      const listed = await functions.load(
        questionOf() + names[place],
        (limit) => ask("table", { limit, filter }),
        ({ sheet }) => {
          rows = sheet.rows.filter((row) => row.shares[0] > 0);
          return {
            ...linkedContent(narrowed({ ...sheet, rows }, 2, 1)),
            empty: "All of its weight is in what it calls.",
          };
        },
      );
      return `${command} && ${listed.command}`;
    },
  };
}
