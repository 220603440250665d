import { fill, h } from "../dom.js";
import { link } from "../links.js";
import { shortName } from "../names.js";
import { all, get } from "../state.js";
import { summaryOf } from "../summary.js";

const NEXT_STEPS = new Map([
  ["source", "Show the source"],
  ["callers", "Show the callers"],
  ["top-down", "Show the call tree"],
  ["waits", "Show the longest waits"],
  ["timeline", "Show the timeline"],
  ["loops", "Show the loops"],
  ["uarch", "Show the whole tree"],
  ["latency", "Show the slow spans"],
  ["data", "Show the data and its cache lines"],
]);

/** @param {string} command */
function nextStep(command) {
  const view = /^farprof report (\S+)/.exec(command)?.[1] ?? "";
  // The command quotes as a shell does. A value that needs more than single quotes is left to the command.
  const values = (/** @type {string} */ option) =>
    [...command.matchAll(new RegExp(` --${option} (?:'([^']*)'|([^\\s'"]+))(?= |$)`, "g"))].map(
      (match) => match[1] ?? match[2],
    );
  const changes = () => ({
    view,
    function: values("function"),
    "group-by": values("group-by"),
    filter: [...new Set([...all("filter"), ...values("filter")])],
    metric: values("metric")[0]?.split(",")[0] ?? get("metric"),
  });
  const text = NEXT_STEPS.get(view);
  return text ? link(text, changes, { class: "button primary" }) : null;
}

/** @returns {View} */
export function summaryView() {
  const element = h("div", { class: "document" });

  return {
    element,
    async update({ about, ask }) {
      /** @type {(name: string, metric: string) => Node} */
      const functionLink = (name, metric) =>
        link(shortName(name), () => ({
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
