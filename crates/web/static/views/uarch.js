// The processor's top-down tree: how its slots divide, every node, and the functions of the selected one.

import { fill, h, muted, notice, pane, prose, viewOf } from "../dom.js";
import { Grid } from "../grid.js";
import { cellLink, link } from "../links.js";
import { bar, contentOf } from "../sheet.js";
import { amend, get, go } from "../state.js";
import { PagedGrid, questionOf } from "./parts.js";

/** By a word in the name of a node of the first level. Only useful work is green. */
const HUES = Object.entries({ retiring: 155, front: 62, back: 245, bad: 20 });
const OTHER_HUE = 305;

/** The first two levels side by side, each node as wide as its share. @param {TreeNode[]} nodes */
function slotsPicture(nodes) {
  const box = (/** @type {TreeNode} */ node) =>
    h(
      "button",
      {
        type: "button",
        tabindex: -1,
        title: `${node.node}: ${node.text}`,
        "--share": node.value,
        onclick: () => amend({ node: nodes.indexOf(node) }),
      },
      h("span", {}, `${node.node} ${node.value?.toFixed(0)}%`),
    );
  const below = (/** @type {string | null} */ parent) =>
    nodes.filter((node) => node.parent === parent && node["is-share"] && (node.value ?? 0) >= 0.5);
  return below(null).map((top) =>
    h(
      "div",
      {
        "--share": top.value,
        "--hue": HUES.find(([word]) => top.node.includes(word))?.[1] ?? OTHER_HUE,
      },
      box(top),
      h("div", {}, ...below(top.node).map(box)),
    ),
  );
}

/** @returns {View} */
export function uarchView() {
  /** @type {Answers["uarch"]} */
  let shown;
  /** @type {string | null} */
  let metric = null;
  const [picture, finding, about] = [
    h("div", { class: "slots", "aria-hidden": true }),
    h("div"),
    h("div", { class: "notes brief" }),
  ];
  const nodes = new Grid("Nodes", { onSelect: (node) => node !== shown.node && amend({ node }) });
  const sourceOf = (/** @type {Value} */ name) => ({ view: "source", function: name, metric });
  const functions = new PagedGrid("Functions of the node", {
    onOpen: (index) => go(sourceOf(shown.sheet.rows[index].keys[0])),
  });

  function showNodes() {
    const { tree, path } = shown;
    nodes.show({
      columns: [
        { title: "Value", width: "128px", class: "number" },
        { title: "Node", width: "minmax(160px, 1fr)", class: "name" },
        { title: "Unit", width: "110px", class: "muted" },
      ],
      count: tree.nodes.length,
      row(index) {
        const node = tree.nodes[index];
        const name = h(
          path.includes(index) ? "strong" : "span",
          { class: "node", "--depth": node.level - 1 },
          node.node,
        );
        return {
          cells: [node["is-share"] ? bar(node.text, (node.value ?? 0) / 100) : node.text, name, node.unit],
        };
      },
    });
    if (nodes.selected !== shown.node) nodes.select(shown.node);
  }

  return {
    element: viewOf(
      picture,
      finding,
      h(
        "div",
        { class: "split pipeline" },
        pane("Top-down tree", nodes.element),
        h("section", { class: "pane" }, about, functions.element),
      ),
    ),
    async update(context) {
      const { tree, node, otherKinds, command } = await functions.load(
        questionOf(),
        (limit) => context.ask("uarch", { limit, node: get("node"), metric: null }),
        (answer) => {
          const { sheet, tree, node } = (shown = answer);
          metric = context.about.metrics.find(({ name }) => name === tree.nodes[node].node)?.name ?? null;
          const content = contentOf(sheet, (text, key) =>
            key === "function" ? cellLink(text, () => sourceOf(text)) : text,
          );
          const row = (/** @type {number} */ index) => {
            const { numbers, shares } = sheet.rows[index];
            const bars = numbers.map((text, place) =>
              place === 0 || tree.nodes[node]["is-share"] ? bar(text, shares[place]) : text,
            );
            return { cells: [...bars, ...content.row(index).cells.slice(bars.length)] };
          };
          return { ...content, row };
        },
      );
      showNodes();
      fill(picture, ...slotsPicture(tree.nodes));
      fill(
        finding,
        tree.finding && h("p", { class: "verdict" }, tree.finding),
        otherKinds > 0 &&
          notice("note", `This is ${tree.processor}. Pick a host to see another kind of processor.`),
      );
      const { description, advice, unavailable, node: name } = tree.nodes[node];
      fill(
        about,
        h("p", {}, h("strong", {}, name), " ", description),
        unavailable && muted(`It has no figure: ${unavailable}.`),
        advice && h("p", {}, ...prose(advice)),
        metric && link("Show its flame graph", () => ({ view: "flame", metric }), { class: "button" }),
      );
      return command;
    },
  };
}
