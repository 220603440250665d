import { fill, h } from "../dom.js";
import { link } from "../links.js";
import { summaryOf } from "../summary.js";

const NEXT_STEPS = new Map([
  ["source", "Show the source"],
  ["callers", "Show the callers"],
  ["top-down", "Show the call tree"],
  ["waits", "Show the longest waits"],
  ["timeline", "Show the timeline"],
  ["loops", "Show the loops"],
  ["latency", "Show the slow spans"],
  ["data", "Show the data and its cache lines"],
]);

/** @param {string} command */
function nextStep(command) {
  const view = /^farprof report (\S+)/.exec(command)?.[1] ?? "";
  const name = /--function (?:'([^']*)'|([^\s'"]+)) /.exec(command)?.slice(1).join("") ?? null;
  const metric = /--metric ([\w-]+)/.exec(command)?.[1];
  const text = NEXT_STEPS.get(view);
  return text
    ? link(text, () => ({ view, function: name, ...(metric && { metric }) }), { class: "button primary" })
    : null;
}

/** @returns {View} */
export function summaryView() {
  const element = h("div", { class: "document" });

  return {
    element,
    async update({ about, ask }) {
      /** @type {(name: string, metric: string) => Node} */
      const functionLink = (name, metric) =>
        link(name, () => ({
          view: "callers",
          function: name,
          metric: about.metrics.findIndex(({ name }) => name === metric) > 0 ? metric : null,
        }));
      const { blocks, command } = await ask("summary");
      fill(element, ...summaryOf(blocks, { functionLink, nextStep }));
      return command;
    },
  };
}
