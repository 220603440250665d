// How one frame of a flame graph looks: its colour, its label and its description.

import { hash, isDark } from "./canvas.js";
import { facts, h } from "./dom.js";
import { withoutGenerics } from "./names.js";
import { percent, quantity } from "./units.js";

const KERNEL_HUE = 305;
/** For modules, the heaviest first. */
const HUES = [62, 245, 155, 20, 200, 95, 275, 350];

/** @type {(hue: number, strength: number, shade?: number) => string} */
const colour = (hue, strength, shade = 0) =>
  `oklch(${(isDark() ? 0.83 : 0.94) - 0.065 * strength + shade} ${0.085 * strength} ${hue})`;

/** Frames are light in both themes. */
export const FRAME_INK = "#14171c";
export const MATCH_COLOUR = "#f39aec";

/** @type {Map<string, number>} A module keeps its hue while the user zooms and filters. */
const hues = new Map();

/** Gives a hue to each module that has none yet. @param {Graph} graph */
export function assignHues({ names, name, own }) {
  const weights = new Map(names.map(([, module]) => [module, 0]));
  name.forEach((number, frame) =>
    weights.set(names[number][1], (weights.get(names[number][1]) ?? 0) + own[frame]),
  );
  for (const [module] of [...weights].sort((a, b) => b[1] - a[1])) {
    if (module && !module.startsWith("[") && !hues.has(module))
      hues.set(module, HUES[hues.size % HUES.length]);
  }
}

/** @param {[string, string | null]} name */
export function nameColour([label, module]) {
  if (module === null || (label === module && label.startsWith("["))) return colour(0, 0, -0.02);

  return colour(
    (hues.get(module) ?? KERNEL_HUE) + (hash(label) % 13) - 6,
    1,
    ((hash(label) >>> 4) % 7) * 0.008 - 0.024,
  );
}

/** @param {Change} change */
const isBeyondNoise = ({ before, after, noise }) => Math.abs(after - before) > noise;

/** Red for more and blue for less, stronger for a larger change. @param {Change} change */
export function changeColour(change) {
  const size = Math.abs(change.after - change.before) / Math.max(change.after, change.before);
  return isBeyondNoise(change)
    ? colour(change.after > change.before ? 25 : 250, 0.45 + 1.05 * size)
    : colour(0, 0);
}

/** @param {Change} change */
function relative({ before, after }) {
  if (before === 0 || after === 0) return before === 0 ? "new" : "gone";
  return `${after < before ? "−" : "+"}${((100 * Math.abs(after - before)) / before).toFixed(0)}%`;
}

/** What colour says, for those who cannot see it. @param {Change | undefined} change */
export const changePrefix = (change) => (change && isBeyondNoise(change) ? `${relative(change)} ` : "");

/** A name, then ever shorter forms of it: without generic arguments, then without namespaces. @param {string} name */
function spellings(name) {
  const bare = withoutGenerics(name);
  const parts = bare.replace(/^<([^ <]+)(?: as [^<]*)?>::/, "$1::").split(/::(?![{‹])/);
  const last = parts
    .slice(-2)
    .join("::")
    .replace(/(::)?‹…›/g, "");
  // A method such as `run` says little without its type.
  return [name, bare, last, ...(/^(.{0,8}|operator.*)$/.test(parts.at(-1) ?? "") ? [] : parts.slice(-1))];
}

/** @type {Map<string, { text: string, width: number }[]>} */
const measured = new Map();

/** The longest form of a name that fits. @type {(pen: CanvasRenderingContext2D, name: string, room: number) => string} */
export function fitted(pen, name, room) {
  const forms =
    measured.get(name) ?? spellings(name).map((text) => ({ text, width: pen.measureText(text).width }));
  measured.set(name, forms);
  const { text, width } = forms.find((form) => form.width <= room) ?? forms[forms.length - 1];
  const kept = Math.floor(((room - 10) / width) * text.length);
  return width <= room ? text : kept > 1 ? `${text.slice(0, kept)}…` : "";
}

/** Terms and their values. @type {(frames: import("./frames.js").Frames, frame: number) => [string, string][]} */
export function figuresOf(frames, frame) {
  const { metric, whole, own, change, estimated, sides } = frames.graph;
  const amount = (/** @type {number} */ value) =>
    `${estimated && value ? "~" : ""}${quantity(metric.unit, value)}`;
  const share = (/** @type {number} */ value) => `${amount(value)} (${percent(value / whole)})`;
  if (change.length === 0)
    return [
      ["Total", share(frames.total(frame))],
      ["Self", share(own[frame] ?? 0)],
    ];
  if (!change[frame]) return [];
  const verdict = relative(change[frame]) + (isBeyondNoise(change[frame]) ? "" : ", within noise");
  return [
    [sides?.[0] ?? "Before", amount(change[frame].before)],
    [sides?.[1] ?? "After", amount(change[frame].after)],
    ["Change", verdict],
  ];
}

/** @type {(frames: import("./frames.js").Frames, frame: number) => HTMLElement[]} */
export function tooltipOf(frames, frame) {
  const [label, module] = frames.name(frame);
  return [h("strong", {}, label.slice(0, 600)), facts([...figuresOf(frames, frame), ["Module", module]])];
}
