// Two results, or two times of one, as a table of changes or as one flame graph.

import { writtenResults } from "../api.js";
import { fill, h, labelled, muted, notice, picker, setOptions, setText, toolbar, viewOf } from "../dom.js";
import { contentOf } from "../sheet.js";
import { get, go, path } from "../state.js";
import { addressedFlame } from "./flame.js";
import { PagedGrid, finder, grouper, questionOf, refusal } from "./parts.js";

const NEEDS_TWO =
  "To compare two results, start `farprof view -r BEFORE -r AFTER`. To compare two parts of this one, give a time for each side, such as `0:2` and `2:4`.";

/** @param {"before" | "after"} name @param {string} title */
function side(name, title) {
  const select = picker((result) => go({ [name]: result, zoom: null }));
  const time = h("input", {
    class: "short",
    placeholder: "all times",
    "aria-label": `Time ${name}`,
    title: "BEGIN:END, in seconds or as marks",
  });
  time.addEventListener("change", () => go({ [`${name}-time`]: time.value.trim() }));
  return {
    element: h("span", { class: "group" }, labelled(title, select), time),
    /** Returns this side's parameters. @type {(results: string[][], usual: string) => Changes} */
    show(results, usual) {
      setOptions(select, results, get(name) || usual);
      setText(time, get(`${name}-time`));
      return { [name]: select.value, [`${name}-time`]: get(`${name}-time`) };
    },
  };
}

/** The numbers of the two results. @param {Session} session */
export function comparedPair(session) {
  const numbers = writtenResults(session).map(([number]) => number);
  return [get("before") || (numbers.at(-2) ?? numbers[0]), get("after") || numbers[numbers.length - 1]];
}

/** @returns {View} */
export function compareView() {
  const [before, after, flame] = [side("before", "Before"), side("after", "After"), addressedFlame()];
  const [search, groups] = [finder("Search rows"), grouper("Group by", ["function", "Function"], true)];
  const shape = picker((as) => go({ as }));
  const grid = new PagedGrid("Changes", { onSort: (sort) => go({ sort }) });
  const [verdict, body] = [h("div"), viewOf()];
  const table = [
    toolbar(groups.element, search.element, muted("* marks a change that is larger than noise")),
    grid.element,
  ];
  const graph = [
    toolbar(...flame.controls, muted("Red grew and blue shrank. A frame is as wide as both sides together.")),
    ...flame.elements,
  ];
  return {
    element: viewOf(toolbar(before.element, after.element, labelled("Show as", shape)), verdict, body),
    async update({ about, session, ask }) {
      const [results, pair] = [writtenResults(session), comparedPair(session)];
      const sides = { ...before.show(results, pair[0]), ...after.show(results, pair[1]) };
      setOptions(
        shape,
        [
          ["", "Table"],
          ["flame", "Flame graph"],
        ],
        get("as"),
      );
      groups.show(about);
      search.show();
      body.hidden = sides.before === sides.after && sides["before-time"] === sides["after-time"];
      if (body.hidden) {
        fill(verdict, notice("note", NEEDS_TWO));
        return "";
      }
      const shown = get("as") ? graph : table;
      if (body.firstChild !== shown[0]) fill(body, ...shown);
      const options = { ...sides, "group-by": get("group-by"), sort: get("sort"), find: get("find") };
      try {
        const { sheet, obstacles, notes, command } = await grid.load(
          questionOf() + JSON.stringify(options),
          (limit) => ask("changes", { ...options, limit }),
          ({ sheet }) => ({ ...contentOf(sheet), sort: get("sort"), empty: "No row matches." }),
        );
        fill(
          verdict,
          h("p", { class: "verdict" }, sheet.whole),
          ...obstacles.map((text) => notice("warning", text)),
          ...notes.map((text) => notice("note", text)),
        );
        if (shown === graph)
          flame.show(
            (await ask("changed-flame", { ...sides, width: innerWidth })).graph,
            path(),
            get("find"),
          );
        return command;
      } catch (error) {
        // The controls stay, since another pair or another time is the cure.
        fill(verdict, notice("error", refusal(error).message));
        body.hidden = true;
        return "";
      }
    },
  };
}
