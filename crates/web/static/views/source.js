// A function's source beside its assembly, with heat in the margins.

import { button, fill, h, labelled, notice, picker, setOptions, toolbar, viewOf } from "../dom.js";
import { get, go } from "../state.js";
import { Code } from "./code.js";
import { chosenFunction, questionOf, refusal } from "./parts.js";

/** @returns {View} */
export function sourceView() {
  let question = "";
  /** @type {(from: string) => (line: string) => void} */
  const onLine = (from) => (line) => {
    source.light(line, from !== "source");
    assembly.light(line, from !== "assembly");
  };
  const source = new Code("Source", onLine("source"));
  const assembly = new Code("Assembly", onLine("assembly"));
  const functions = picker((name) => go({ function: name, loop: null, unfold: null }));
  functions.className = "long";
  const [notes, status] = [h("div"), h("span", { class: "muted" })];
  const nextHot = () => {
    const side = source.hotRows().length > 1 || assembly.hotRows().length < 2 ? source : assembly;
    const rows = side.hotRows();
    if (rows.length > 0) side.grid.select(rows[(rows.indexOf(side.grid.selected) + 1) % rows.length]);
  };
  const controls = toolbar(labelled("Function", functions), button("Next hot line", nextHot), status);
  const sides = h("div", { class: "split" }, source.element, assembly.element);
  return {
    element: viewOf(controls, notes, sides),
    async update({ ask }) {
      const { sheet } = await ask("table", { limit: 200 });
      const name = chosenFunction(sheet);
      if (name === undefined) throw new Error("No samples match. Remove a filter, or pick another metric.");
      const options = new Map([
        [name, name],
        ...sheet.rows.map(
          ({ keys, numbers }) =>
            /** @type {const} */ ([String(keys[0]), `${numbers[1]} · ${String(keys[0]).slice(0, 160)}`]),
        ),
      ]);
      if (document.activeElement !== functions || functions.value !== name)
        setOptions(functions, [...options], name);
      const listing = await ask("listing", { function: name }).catch(refusal);
      sides.hidden = listing instanceof Error;
      if (listing instanceof Error) {
        fill(status);
        fill(notes, notice("note", `${name} is not in these stacks. Pick another function.`));
        return "";
      }
      source.show(listing.source.sheet);
      assembly.show(listing.assembly.sheet, listing.blocks, listing.loops);
      fill(
        notes,
        ...[...listing.source.notes, ...listing.assembly.notes]
          .slice(0, 4)
          .map((text) => notice("note", text)),
      );
      fill(status, `${listing.source.sheet.whole} with its callees`);
      if (question !== questionOf("function", "loop")) {
        source.grid.reset();
        assembly.grid.reveal(assembly.hotRows()[0] ?? 0);
        const [inLoop, hotLine] = [
          get("loop") ? assembly.hotRows(get("loop"))[0] : undefined,
          source.hotRows()[0],
        ];
        if (inLoop !== undefined) assembly.grid.select(inLoop);
        else if (hotLine !== undefined) source.grid.select(hotLine);
        for (const side of [source, assembly]) side.grid.recall();
      }
      question = questionOf("function", "loop");
      return `${listing.source.command} && ${listing.assembly.command}`;
    },
  };
}
