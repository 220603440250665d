// A flame graph, with its roots at the top. The canvas is only as large as what is in sight.

import { hideTooltip, penOf, redrawOnChange, showTooltip, themed } from "./canvas.js";
import { button, fill, h, muted, searchBox } from "./dom.js";
import {
  FRAME_INK,
  MATCH_COLOUR,
  assignHues,
  changeColour,
  changePrefix,
  figuresOf,
  fitted,
  nameColour,
  tooltipOf,
} from "./frame-style.js";
import { Frames, WHOLE } from "./frames.js";
import { shortName } from "./names.js";
import { percent } from "./units.js";

export const ROW = 20;
const CALLERS_IN_SIGHT = 3;
const HELP = "Click a frame to zoom in. Arrow keys move, Enter zooms, and Escape zooms out.";

/**
 * @typedef {object} Behaviour
 * @property {(steps: number[]) => void} onZoom
 * @property {(text: string) => void} onFind
 * @property {boolean} [asksServer] Whether each search and zoom brings a new graph, which says what it found.
 * @property {() => void} [onBottom] For when the end of a graph that goes deeper comes near.
 * @property {(name: string) => Node[]} [actions] What can be done with the selected function.
 */

export class Flame {
  #canvas = h("canvas", { role: "img", "aria-label": "Flame graph" });
  #sheet = h("div", {}, this.#canvas);
  #scroller = h("div", { class: "flame", tabindex: 0, role: "application", "aria-label": HELP }, this.#sheet);
  #details = h("div", { class: "details", "aria-live": "polite" });
  #found = h("span", { class: "muted", role: "status" });
  #reset = button("Reset zoom", () => this.#zoom(WHOLE));
  #search = searchBox("Search functions", (text) => {
    this.find(text);
    this.#behaviour.onFind(text);
  });
  /** @type {Frames | undefined} */
  #frames;
  #focus = WHOLE;
  #selected = WHOLE;
  /** For each name. @type {boolean[] | null} */
  #matches = null;
  #behaviour;

  controls = [this.#reset, this.#search, this.#found];
  elements = [this.#scroller, this.#details];

  /** @param {Behaviour} behaviour */
  constructor(behaviour) {
    this.#behaviour = behaviour;
    redrawOnChange(this.#scroller, () => this.#draw());
    this.#scroller.addEventListener("scroll", () => {
      this.#draw();
      const { scrollTop, clientHeight, scrollHeight } = this.#scroller;
      if (this.#frames?.graph.deeper && scrollTop + clientHeight > scrollHeight - 10 * ROW)
        behaviour.onBottom?.();
    });
    this.#scroller.addEventListener("keydown", (event) => this.#onKey(event));
    // After the first click of two, another frame is under the pointer.
    this.#canvas.addEventListener("click", (event) => event.detail < 2 && this.#zoom(this.#frameAt(event)));
    this.#canvas.addEventListener("mouseleave", hideTooltip);
    this.#canvas.addEventListener("mousemove", (event) => {
      const frame = this.#frameAt(event);
      this.#canvas.style.cursor = frame === undefined ? "" : "pointer";
      if (frame === undefined || !this.#frames) hideTooltip();
      else showTooltip(event, ...tooltipOf(this.#frames, frame));
    });
  }

  /** Returns the part of the path that the graph has. @type {(graph: Graph, zoom: number[], text: string) => number[]} */
  show(graph, zoom, text) {
    const [oldZoom, selection] = [this.#focus, this.#selected].map(
      (frame) => this.#frames?.path(frame) ?? [],
    );
    const frames = (this.#frames = new Frames(graph));
    assignHues(graph);
    const isSameZoom = String(oldZoom) === String(zoom);
    this.#focus = frames.follow(zoom);
    this.#selected = isSameZoom ? frames.follow(selection) : this.#focus;
    this.#refocus(!isSameZoom);
    this.find(text);
    if (graph.found) fill(this.#found, graph.found);
    return frames.path(this.#focus);
  }

  /** @param {string} text */
  find(text) {
    const [frames, wanted] = [this.#frames, text.toLowerCase()];
    if (this.#search.value !== text) this.#search.value = text;
    if (!frames) return;
    this.#matches = text ? frames.graph.names.map(([label]) => label.toLowerCase().includes(wanted)) : null;
    // Where a server has the whole tree, only its figure is shown, since the graph lacks the narrow frames.
    if (!this.#behaviour.asksServer || !text)
      fill(this.#found, this.#matches && this.#foundHere(frames, this.#matches));
    this.#draw();
  }

  /** @type {(frames: Frames, matches: boolean[]) => string} */
  #foundHere(frames, matches) {
    const share = frames.widthOf(matches, this.#focus) / frames.total(this.#focus);
    if (!share) return frames.graph.pruned ? "No frame that is drawn matches" : "No frame matches";
    return `Matches ${frames.graph.pruned && share !== 1 ? "at least " : ""}${percent(share)} of the graph`;
  }

  /** @param {boolean} scrolls */
  #refocus(scrolls) {
    if (!this.#frames) return;
    const focusRow = this.#frames.row(this.#focus);
    // Tall enough that the frame zoomed to can be near the top.
    const top = Math.max(0, focusRow - CALLERS_IN_SIGHT) * ROW;
    this.#sheet.style.height = `max(${this.#frames.rows.length * ROW}px, 100% + ${top}px)`;
    if (scrolls) this.#scroller.scrollTop = top;
    this.#reset.disabled = this.#focus === WHOLE;
    this.#describe();
  }

  /** @param {number | undefined} frame */
  #zoom(frame) {
    if (frame === undefined || !this.#frames) return;
    this.#focus = this.#selected = frame;
    hideTooltip();
    this.#refocus(true);
    this.find(this.#search.value);
    this.#behaviour.onZoom(this.#frames.path(frame));
  }

  #describe() {
    if (!this.#frames || this.#selected === WHOLE) return void fill(this.#details, muted(HELP));
    const [label, module] = this.#frames.name(this.#selected);
    const figures = figuresOf(this.#frames, this.#selected).map((figure) => figure.join(" "));
    const actions = (module !== null && this.#behaviour.actions?.(label)) || [];
    fill(
      this.#details,
      h("strong", { title: label }, shortName(label)),
      muted([module, ...figures].filter(Boolean).join(" · ")),
      ...actions,
    );
  }

  /** @param {MouseEvent} event */
  #frameAt({ offsetX, offsetY }) {
    const [frames, focus] = [this.#frames, this.#focus];
    const row = Math.floor((offsetY + this.#scroller.scrollTop) / ROW);
    return frames?.at(row, frames.start(focus) + (offsetX / this.#canvas.clientWidth) * frames.total(focus));
  }

  /** @param {KeyboardEvent} event */
  #onKey(event) {
    const [frames, selected] = [this.#frames, this.#selected];
    if (!frames || event.altKey) return;
    const [left, row] = [frames.start(this.#focus), frames.row(selected)];
    const isInSight = (/** @type {number} */ frame) =>
      frames.start(frame) < left + frames.total(this.#focus) &&
      frames.start(frame) + frames.total(frame) > left;
    const beside = frames.rows[row].filter(isInSight);
    const moves = new Map([
      ["ArrowUp", frames.parents[selected]],
      ["ArrowDown", frames.children(selected).find(isInSight)],
      ["ArrowLeft", beside[beside.indexOf(selected) - 1]],
      ["ArrowRight", beside[beside.indexOf(selected) + 1]],
    ]);
    if (event.key === "Enter" || event.key === "Escape") this.#zoom(event.key === "Enter" ? selected : WHOLE);
    if (!moves.has(event.key)) return;
    event.preventDefault();
    this.#selected = moves.get(event.key) ?? selected;
    const [top, { scrollTop, clientHeight }] = [frames.row(this.#selected) * ROW, this.#scroller];
    this.#scroller.scrollTop = Math.min(top, Math.max(scrollTop, top + ROW - clientHeight));
    this.#describe();
    this.#draw();
  }

  #draw() {
    const [frames, matches, { clientWidth: width, clientHeight: height, scrollTop }] = [
      this.#frames,
      this.#matches,
      this.#scroller,
    ];
    if (!frames || width === 0) return;
    this.#canvas.style.height = `${height}px`;
    const [pen, ink, { graph }] = [penOf(this.#canvas, width, height), themed("text"), frames];
    pen.fillStyle = pen.strokeStyle = ink;
    if (graph.whole === 0)
      return pen.fillText("No samples match. Remove a filter, or pick another metric.", 8, ROW);
    const [left, scale] = [frames.start(this.#focus), width / frames.total(this.#focus)];
    const [colours, first] = [/** @type {string[]} */ ([]), Math.floor(scrollTop / ROW)];
    const [faded, faint, grey, focusRow] = [
      themed("line"),
      themed("hover"),
      themed("muted"),
      frames.row(this.#focus),
    ];
    /** @type {(start: number, length: number) => number[]} */
    const place = (start, length) => {
      const x = Math.max(0, (start - left) * scale);
      return [x, Math.min(width, (start + length - left) * scale) - x];
    };
    for (const frame of frames.rows
      .slice(Math.max(0, first - 1), first + Math.ceil(height / ROW) + 1)
      .flat()) {
      const [[x, room], y] = [
        place(frames.start(frame), frames.total(frame)),
        frames.row(frame) * ROW - scrollTop,
      ];
      if (room < 0.2) continue;
      const [name, change, drawn] = [graph.name[frame], graph.change[frame], room > 2 ? room - 1 : room];
      const isFaded = matches ? !matches[name] : frames.row(frame) < focusRow || frame === WHOLE;
      if (isFaded || matches) pen.fillStyle = isFaded ? faded : MATCH_COLOUR;
      else pen.fillStyle = change ? changeColour(change) : (colours[name] ??= nameColour(frames.name(frame)));
      pen.fillRect(x, y, drawn, ROW - 1);
      pen.fillStyle = isFaded ? ink : FRAME_INK;
      if (matches?.[name]) pen.fillRect(x, y + ROW - 3, drawn, 2);
      if (room > 28) pen.fillText(this.#label(pen, frames, frame, room - 9), x + 4, y + ROW / 2, room - 7);
      if (frame === this.#selected && frame !== WHOLE) pen.strokeRect(x + 0.5, y + 0.5, room - 2, ROW - 2);

      const [gapStart, gapLength] = frames.leftOut(frame);
      const [gapX, gap] = place(gapStart, gapLength);
      if (gap < 8 || frames.row(frame) < focusRow) continue;
      pen.fillStyle = faint;
      pen.fillRect(gapX, y + ROW, gap - 1, ROW - 1);
      pen.fillStyle = grey;
      if (gap > 100) pen.fillText("smaller frames", gapX + 4, y + 1.5 * ROW);
    }
  }

  /** @type {(pen: CanvasRenderingContext2D, frames: Frames, frame: number, room: number) => string} */
  #label(pen, frames, frame, room) {
    const prefix = changePrefix(frames.graph.change[frame]);
    return prefix + fitted(pen, frames.name(frame)[0], room - 6.5 * prefix.length);
  }
}
