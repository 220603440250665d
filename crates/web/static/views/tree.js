// Call trees, whose branches are asked for as they are unfolded.

import { button, fill, h, muted, toolbar, viewOf } from "../dom.js";
import { Grid } from "../grid.js";
import { shortName } from "../names.js";
import { numberCells, numberColumns, valueOf } from "../sheet.js";
import { all, get, go, pathText, remember } from "../state.js";
import { SelectedFunction } from "./functions.js";
import { grouper, questionOf, refusal } from "./parts.js";

const MAX_ROWS = 2000;
/** A branch with this share of the one above it is on a hot path. */
const HOT_SHARE = 0.3;
/** Levels of indentation in sight. Deeper branches shift left. */
const LEVELS = 24;
/** How many foldings and unfoldings the address holds, since each can have a long path. */
const KEPT_CHOICES = 40;
/** As the root: every function. */
const EVERY = "*";

/** @typedef {Place & { line: Line, parent?: Branch, children: Branch[], isOpen: boolean }} Branch */

/** Returns the outermost. @type {(answer: Answers["tree"], above?: Branch) => Branch[]} */
function branchesOf({ places, sheet }, above) {
  const [outermost, latest] = /** @type {Branch[][]} */ ([[], []]);
  places.forEach((place, index) => {
    const parent = latest[place.depth - 1];
    latest[place.depth] = {
      ...place,
      line: sheet.rows[index],
      parent: parent ?? above,
      children: [],
      isOpen: false,
    };
    (parent?.children ?? outermost).push(latest[place.depth]);
    if (parent) parent.isOpen = !parent.hasMore;
  });
  return outermost;
}

/** @param {Branch[]} roots */
function unfolded(roots) {
  const [rows, waiting] = [/** @type {Branch[]} */ ([]), roots.toReversed()];
  for (let branch; (branch = waiting.pop());) {
    rows.push(branch);
    if (branch.isOpen) waiting.push(...branch.children.toReversed());
  }
  return rows;
}

/** @param {Branch | undefined} branch */
function pathOf(branch) {
  const steps = [];
  for (; branch; branch = branch.parent) steps.push(branch.step);
  return pathText(steps.reverse());
}

/** The address has what the user has folded and unfolded, in order. @type {(branch: Branch, open: number | null) => void} */
function rememberChoice(branch, open) {
  const others = all("open").filter((choice) => !choice.startsWith(`${pathOf(branch)}:`));
  remember({ open: [...others, `${pathOf(branch)}:${open ?? ""}`].slice(-KEPT_CHOICES) });
}

/** @type {(inverted: boolean) => View} */
export function treeView(inverted) {
  let [roots, rows] = /** @type {Branch[][]} */ ([[], []]);
  /** @type {Sheet} */
  let sheet;
  /** @type {(changes: Changes) => Promise<Answers["tree"]>} */
  let askTree;

  let question = "";

  const [groups, status] = [grouper("Split by", ["", "Nothing"], false), muted()];
  const selected = new SelectedFunction(
    "Arrow keys fold and unfold. * unfolds the hot path, and Enter shows the source.",
  );
  const functionAt = (/** @type {number} */ index) => valueOf(sheet, rows[index]?.line, "function");
  const grid = new Grid(inverted ? "Bottom-up tree" : "Top-down tree", {
    role: "treegrid",
    onSelect: (index) => selected.show(functionAt(index)),
    onOpen: (index) => functionAt(index) && go({ view: "source", function: functionAt(index) }),
    onScroll(first, end) {
      const depths = rows.slice(first, end).map((row) => row.depth);
      const shift = Math.min(Math.min(...depths), Math.max(...depths) - LEVELS);
      grid.element.style.setProperty("--shift", String(Math.max(0, shift)));
    },
    onKey(key, index) {
      const branch = rows[index];
      if (key === "ArrowRight" && branch.isOpen) grid.select(index + 1);
      else if (key === "ArrowLeft" && !branch.isOpen) grid.select(rows.indexOf(branch.parent ?? branch));
      else if (key === "*") choose(index, HOT_SHARE);
      else if (["ArrowLeft", "ArrowRight", " "].includes(key)) toggle(index);
      else return false;
      return true;
    },
  });

  /** `open` is the share from which branches below are unfolded too, or null to fold. @type {(branch: Branch, open: number | null) => Promise<void>} */
  async function setOpen(branch, open) {
    if (open !== null && (branch.hasMore || open <= 1)) {
      branch.children = branchesOf(await askTree({ zoom: pathOf(branch), open }), branch);
      branch.hasMore = false;
    }
    branch.isOpen = open !== null && branch.children.length > 0;
    rows = unfolded(roots);
  }

  /** @type {(index: number, open: number | null) => Promise<void>} */
  async function choose(index, open) {
    const branch = rows[index];
    rememberChoice(branch, open);
    await setOpen(branch, open);
    show();
    grid.select(rows.indexOf(branch));
  }

  const toggle = (/** @type {number} */ index) => choose(index, rows[index].isOpen ? null : Infinity);

  /** @type {(index: number) => import("../grid.js").GridRow} */
  function row(index) {
    const { line, depth, isOpen, hasMore, children } = rows[index];
    const label = rows[index].label ?? valueOf(sheet, line, "function");
    const unfolds = hasMore || children.length > 0;
    const handle = button("", () => toggle(index), {
      class: "handle",
      tabindex: -1,
      "aria-label": isOpen ? "Collapse" : "Expand",
      onmousedown: (event) => (event.preventDefault(), grid.element.focus()),
      ondblclick: (event) => event.stopPropagation(),
    });
    const name = h(
      "span",
      { class: "branch", title: label, "--depth": depth },
      unfolds && handle,
      shortName(label),
    );
    const attributes = { "aria-level": depth + 1, "aria-expanded": unfolds ? isOpen : null };
    return { cells: [...numberCells(sheet, line), name, valueOf(sheet, line, "module")], attributes };
  }

  function show() {
    const names = [
      {
        title: inverted ? "Function, then its callers" : "Function, then its callees",
        width: "minmax(200px, 5fr)",
        class: "name",
      },
      { title: "Module", width: "minmax(90px, 1fr)", class: "muted" },
    ];
    grid.show({ columns: [...numberColumns(sheet), ...names], count: rows.length, row });
  }

  const unfoldHot = button(
    "Expand hot path",
    () => rows.length && choose(Math.max(0, grid.selected), HOT_SHARE),
  );
  const everyFunction = button("Show all functions", () => go({ root: EVERY, open: null }));
  const foldAll = button("Collapse all", () => {
    for (const branch of rows.filter((branch) => branch.isOpen)) branch.isOpen = false;
    remember({ open: EVERY });
    rows = roots;
    grid.reset();
    show();
  });
  return {
    element: viewOf(
      toolbar(groups.element, unfoldHot, foldAll, everyFunction, status),
      grid.element,
      selected.element,
    ),
    async update({ about, ask, session }) {
      groups.show(about);
      // It opens at the function that was chosen elsewhere, whose whole time is then split as under Callers.
      if (inverted && !get("root")) remember({ root: get("function") || EVERY });
      const root = inverted && get("root") !== EVERY ? get("root") : null;
      everyFunction.hidden = !root;
      const options = {
        invert: inverted ? 1 : null,
        function: root,
        "group-by": get("group-by"),
        limit: MAX_ROWS,
      };
      askTree = (changes) => ask("tree", { ...options, ...changes });
      const opensHot = (root || !inverted) && !all("open").includes(EVERY);
      const answer = await askTree({ open: opensHot ? HOT_SHARE : null }).catch(refusal);
      if (answer instanceof Error) {
        if (!root) throw answer;
        remember({ root: EVERY, open: null });
        return this.update({ about, ask, session });
      }
      const isNew = question !== questionOf("group-by", "root");
      if (isNew) grid.reset();
      [question, sheet, roots] = [questionOf("group-by", "root"), answer.sheet, branchesOf(answer)];
      rows = unfolded(roots);
      for (const [path, open] of all("open").map((choice) => choice.split(":"))) {
        const depth = path.split(".").length - 1;
        const branch = rows.find((row) => row.depth === depth && pathOf(row) === path);
        if (branch) await setOpen(branch, open ? Number(open) : null);
      }
      show();
      if (isNew) grid.recall();
      selected.show(functionAt(grid.selected));
      fill(
        status,
        sheet.whole,
        answer.isCut && " · only the heaviest rows are listed: search for others under Functions",
      );
      return answer.command;
    },
  };
}
