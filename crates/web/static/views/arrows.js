// The jumps of an assembly listing, drawn a row at a time, since only the rows in sight have elements.

export const ROW_HEIGHT = 20;
/** Longer jumps that find no free lane go undrawn. Their labels still say where they lead. */
const LANES = 7;
const LANE_WIDTH = 7;
export const ARROWS_WIDTH = (LANES + 1) * LANE_WIDTH;

/** @typedef {{ from: number, to: number, isLoop: boolean }} Jump Between two rows. */

export class Arrows {
  /** For each lane, the jump that passes each row. @type {(Jump | undefined)[][]} */
  #lanes = Array.from({ length: LANES }, () => []);

  /** Loops come first, then short jumps, which lie nearest to the code. @param {Jump[]} jumps */
  constructor(jumps) {
    const length = (/** @type {Jump} */ { from, to }) => Math.abs(to - from);
    for (const jump of jumps.toSorted(
      (a, b) => Number(b.isLoop) - Number(a.isLoop) || length(a) - length(b),
    )) {
      const [first, end] = [Math.min(jump.from, jump.to), Math.max(jump.from, jump.to) + 1];
      const lane = this.#lanes.find((lane) => !lane.slice(first, end).some(Boolean));
      for (let row = first; lane && row < end; row++) lane[row] = jump;
    }
  }

  /** @param {number} row */
  draw(row) {
    const svg = shape("svg", { width: ARROWS_WIDTH, height: ROW_HEIGHT, "aria-hidden": "true" });
    this.#lanes.forEach((lane, place) => {
      const jump = lane[row];
      if (!jump) return;
      const [x, middle] = [ARROWS_WIDTH - (place + 1) * LANE_WIDTH - 1.5, ROW_HEIGHT / 2];
      const edge = row === Math.min(jump.from, jump.to) ? ROW_HEIGHT : 0;
      const end = `M${x} ${edge}V${middle}H${ARROWS_WIDTH}${row === jump.to ? "l-4 -3m4 3l-4 3" : ""}`;
      const d = row === jump.from || row === jump.to ? end : `M${x} 0V${ROW_HEIGHT}`;
      svg.append(shape("path", { d, class: jump.isLoop ? "loop" : "" }));
    });
    return svg;
  }
}

/** @type {(tag: string, attributes: Record<string, string | number>) => SVGElement} */
function shape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  return element;
}
