import { labelled, toggle, toolbar, viewOf } from "../dom.js";
import { Flame } from "../flame.js";
import { functionActions } from "../links.js";
import { get, go, path, pathText, remember } from "../state.js";
import { grouper } from "./parts.js";

/** A graph whose zoom and search are in the address. */
export const addressedFlame = () =>
  new Flame({
    onZoom: (steps) => go({ zoom: pathText(steps) }),
    onFind: (find) => remember({ find }),
    actions: functionActions,
  });

/** @returns {View} */
export function flameView() {
  const [flame, groups] = [addressedFlame(), grouper("Split by", ["", "Nothing"], false)];
  const invert = toggle((isOn) => go({ invert: isOn ? 1 : null, zoom: null }));
  return {
    element: viewOf(
      toolbar(groups.element, labelled("Invert", invert), ...flame.controls),
      ...flame.elements,
    ),
    async update(context) {
      groups.show(context.about);
      invert.checked = Boolean(get("invert"));
      const options = {
        invert: get("invert"),
        "group-by": get("group-by"),
        zoom: get("zoom"),
        width: innerWidth,
      };
      const { graph, command } = await context.ask("flame", options);
      const reached = flame.show(graph, path(), get("find"));
      if (reached.length === path().length) return command;
      // A filter has removed the frame that was zoomed to.
      remember({ zoom: pathText(reached) });
      return this.update(context);
    },
  };
}
