import { labelled, toggle, toolbar, viewOf } from "../dom.js";
import { Flame, ROW } from "../flame.js";
import { functionActions } from "../links.js";
import { amend, get, go, path, pathText, redraw, remember } from "../state.js";
import { grouper } from "./parts.js";

/** A graph whose zoom and search are in the address. @param {() => void} [onBottom] */
export const addressedFlame = (onBottom) =>
  new Flame({
    onZoom: (steps) => go({ zoom: pathText(steps) }),
    onFind: (find) => amend({ find }),
    onBottom,
    asksServer: Boolean(onBottom),
    actions: functionActions,
  });

/** @returns {View} */
export function flameView() {
  /** Only the rows near those in sight are asked for: how many screens of them, under which zoom. */
  let [screens, shownScreens, zoom] = [1, 1, ""];
  const flame = addressedFlame(() => {
    if (screens > shownScreens) return;
    screens *= 4;
    redraw();
  });
  const groups = grouper("Split by", ["", "Nothing"], false);
  const invert = toggle((isOn) => go({ invert: isOn ? 1 : null, zoom: null }));
  return {
    element: viewOf(
      toolbar(groups.element, labelled("Invert", invert), ...flame.controls),
      ...flame.elements,
    ),
    async update(context) {
      groups.show(context.about);
      invert.checked = Boolean(get("invert"));
      if (zoom !== get("zoom")) [screens, zoom] = [1, get("zoom")];
      const levels = screens * Math.ceil(innerHeight / ROW + 10);
      const options = {
        invert: get("invert"),
        "group-by": get("group-by"),
        zoom,
        find: get("find"),
        levels,
        width: innerWidth,
      };
      const { graph, command } = await context.ask("flame", options);
      shownScreens = screens;
      const reached = flame.show(graph, path(), get("find"));
      if (reached.length === path().length) return command;
      // A filter has removed the frame that was zoomed to.
      remember({ zoom: pathText(reached) });
      return this.update(context);
    },
  };
}
