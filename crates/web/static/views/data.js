// The data that accesses touched, and for each cache line which thread uses which of its bytes.

import { button, fill, h, legendEntry, muted, notice, pane, toolbar } from "../dom.js";
import { link } from "../links.js";
import { contentOf } from "../sheet.js";
import { get, go, withFilter } from "../state.js";
import { count } from "../units.js";
import { PagedGrid, questionOf } from "./parts.js";

const NO_LINES =
  "No line is hot or shared. These accesses are spread over many lines, or their lines are not known.";

/** @type {(user: LineUser, metric: string) => HTMLElement} */
function userOf({ cells, bytes: [first, last], writes, tid }, metric) {
  const [weight, range, access, data, thread, name, place] = cells;
  const used = h("i", { class: writes ? "write" : "read", "--first": first, "--count": last - first + 1 });
  return h(
    "li",
    {},
    h("span", { class: "number" }, weight),
    h("span", { class: "bytes", role: "img", "aria-label": `${access}s bytes ${range}` }, used),
    h(
      "span",
      {},
      h("strong", {}, data),
      muted(`${access}s ${range}`),
      link(name, () => ({ view: "source", function: name, metric })),
      muted(place),
      link(thread, () => withFilter(`thread=${tid}`), { title: "Keep only this thread" }),
    ),
  );
}

/** @type {(line: CacheLine, metric: string) => HTMLElement} */
const lineOf = ({ name, text, sharing, users, omitted }, metric) =>
  h(
    "section",
    { class: sharing ? "cache-line shared" : "cache-line", "aria-label": name },
    h(
      "h3",
      {},
      link(name, () => withFilter(`cache-line=${name}`), { title: "Keep only this line" }),
      h("span", {}, text),
    ),
    h("ol", {}, ...users.map((user) => userOf(user, metric))),
    omitted > 0 && muted(`… and ${count(omitted)} more`),
  );

/** @returns {View} */
export function dataView() {
  /** @type {string[]} */
  let names = [];
  let metric = "";
  const [status, actions, lines] = [
    muted(),
    toolbar(),
    h("div", { class: "notes cache-lines", tabindex: 0 }),
  ];
  const showCode = (/** @type {string} */ object) => ({
    view: "functions",
    metric,
    ...withFilter(`data-object=${object}`),
  });
  const grid = new PagedGrid("Data objects", {
    onSort: (sort) => go({ sort }),
    onSelect: (index) => names[index] === get("object") || go({ object: names[index] }),
    onOpen: (index) => go(showCode(names[index])),
  });
  const legend = [legendEntry("write", "var(--hot)"), legendEntry("read", "var(--activity)")];
  const detail = pane("Cache lines", actions, lines);
  detail.classList.add("wide");
  return {
    element: h("div", { class: "split" }, pane("Data objects", toolbar(status), grid.element), detail),
    async update({ ask }) {
      const object = get("object");
      const answer = await grid.load(
        questionOf("sort"),
        (limit) => ask("data", { limit, object, sort: get("sort") }),
        ({ sheet }) => {
          names = sheet.rows.map(({ keys }) => String(keys[0]));
          return { ...contentOf(sheet), sort: get("sort") || "self:desc" };
        },
      );
      metric = answer.metric;
      grid.selected = names.indexOf(object);
      grid.refresh();
      fill(status, answer.sheet.whole);
      const ofObject = [
        h("strong", {}, object),
        link("Show its functions", () => showCode(object), { class: "button" }),
        button("Show all lines", () => go({ object: null })),
      ];
      fill(actions, ...legend, ...(object ? ofObject : [muted("Each bar is a line's 64 bytes.")]));
      fill(
        lines,
        ...(object ? [] : answer.findings.map((text) => notice("warning", text))),
        ...answer.lines.map((line) => lineOf(line, metric)),
        answer.lines.length === 0 && muted(NO_LINES),
        answer.omitted > 0 && muted(`… and ${count(answer.omitted)} more lines`),
      );
      return answer.command;
    },
  };
}
