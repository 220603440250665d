// What everything that draws shares: sharp canvases, the theme's colours, and the tooltip.

import { fill, h } from "./dom.js";

const darkScheme = matchMedia("(prefers-color-scheme: dark)");
const tooltip = h("div", { class: "tooltip", role: "tooltip" });

export const isDark = () => darkScheme.matches;

/** A variable of theme.css. @param {string} name */
export const themed = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);

/** Calls `draw` whenever the element's size or the theme changes. @type {(element: Element, draw: () => void) => void} */
export function redrawOnChange(element, draw) {
  new ResizeObserver(draw).observe(element);
  darkScheme.addEventListener("change", draw);
}

/** Clears a canvas, and gives a pen that draws in CSS pixels. @type {(canvas: HTMLCanvasElement, width: number, height: number) => CanvasRenderingContext2D} */
export function penOf(canvas, width, height) {
  canvas.width = Math.round(width * devicePixelRatio);
  canvas.height = Math.round(height * devicePixelRatio);
  const pen = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = `11px ${themed("font")}`;
  pen.textBaseline = "middle";
  return pen;
}

/** @param {string} text */
export function hash(text) {
  let sum = 0;
  for (let index = 0; index < text.length; index++) sum = (Math.imul(sum, 31) + text.charCodeAt(index)) >>> 0;
  return sum;
}

/** @type {(event: MouseEvent, ...children: import("./dom.js").Child[]) => void} */
export function showTooltip(event, ...children) {
  document.body.append(fill(tooltip, ...children));
  const left = Math.min(event.clientX + 14, innerWidth - tooltip.offsetWidth - 8);
  const fitsBelow = event.clientY + 26 + tooltip.offsetHeight < innerHeight;
  const top = fitsBelow ? event.clientY + 18 : event.clientY - tooltip.offsetHeight - 10;
  tooltip.style.translate = `${Math.max(0, left)}px ${Math.max(0, top)}px`;
}

export const hideTooltip = () => tooltip.remove();
