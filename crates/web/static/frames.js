// Where each frame of a flame graph lies. Frames are numbered in preorder, and -1 is the whole.

export const WHOLE = -1;

export class Frames {
  /** The frames of each row, from left to right. Row zero has the whole. @type {number[][]} */
  rows = [[WHOLE]];
  /** @type {Map<number, number>} */
  #childrenEnd = new Map();

  /** @param {Graph} graph */
  constructor(graph) {
    this.graph = graph;
    this.starts = new Float64Array(graph.depth.length);
    this.parents = new Int32Array(graph.depth.length);
    const next = [0];
    graph.depth.forEach((depth, frame) => {
      this.parents[frame] = this.rows[depth].at(-1) ?? WHOLE;
      this.starts[frame] = next[depth + 1] = next[depth];
      next[depth] += graph.total[frame];
      (this.rows[depth + 1] ??= []).push(frame);
      this.#childrenEnd.set(this.parents[frame], next[depth]);
    });
  }

  /** @param {number} frame */
  row = (frame) => (this.graph.depth[frame] ?? -1) + 1;

  /** @param {number} frame */
  start = (frame) => this.starts[frame] ?? 0;

  /** @param {number} frame */
  total = (frame) => this.graph.total[frame] ?? this.graph.whole;

  /** The label and the module. @type {(frame: number) => [string, string | null]} */
  name = (frame) => this.graph.names[this.graph.name[frame]] ?? ["all", null];

  /** @param {number} frame */
  children = (frame) =>
    (this.rows[this.row(frame) + 1] ?? []).filter((child) => this.parents[child] === frame);

  /** The start and the width of the children that were too narrow to be sent. @param {number} frame */
  leftOut(frame) {
    const start = this.#childrenEnd.get(frame) ?? this.start(frame);
    // In an inverted graph, they cannot be told from stacks that end here.
    if (this.graph.inverted && frame !== WHOLE) return [start, 0];
    return [start, this.start(frame) + this.total(frame) - (this.graph.own[frame] ?? 0) - start];
  }

  /** @param {number} frame */ path(frame) {
    const steps = [];
    for (; frame !== WHOLE; frame = this.parents[frame]) steps.push(this.graph.step[frame]);
    return steps.reverse();
  }

  /** The frame at the end of a path, or the last one on it that exists. @param {number[]} steps */
  follow(steps) {
    let frame = WHOLE;
    for (const step of steps) {
      const child = this.children(frame).find((child) => this.graph.step[child] === step);
      if (child === undefined) break;
      frame = child;
    }
    return frame;
  }

  /** @type {(row: number, position: number) => number | undefined} */
  at(row, position) {
    const frame = this.rows[row]?.findLast((frame) => this.start(frame) <= position);
    return frame !== undefined && position < this.start(frame) + this.total(frame) ? frame : undefined;
  }

  /**
   * How wide the frames with matching names are together, under `focus`. One inside another adds nothing.
   * @type {(matches: boolean[], focus: number) => number}
   */
  widthOf(matches, focus) {
    const { depth, name, total } = this.graph;
    let [width, inside] = [0, Infinity];
    for (let frame = Math.max(focus, 0); frame === focus || depth[frame] >= this.row(focus); frame++) {
      if (depth[frame] > inside) continue;
      inside = matches[name[frame]] ? depth[frame] : Infinity;
      if (matches[name[frame]]) width += total[frame];
    }
    return width;
  }
}
