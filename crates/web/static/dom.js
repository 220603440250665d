// Builds elements. Text only ever becomes text nodes, so no name can turn into markup.

/** @typedef {Node | string | null | undefined | false} Child */
/** @typedef {string | number | boolean | null | undefined | ((event: any) => unknown)} Attribute */

/**
 * An attribute `onNAME` is a listener, and one called `--NAME` is a CSS variable.
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, Attribute>} attributes
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, String(value));
    else if (name.startsWith("aria-") && typeof value === "boolean")
      element.setAttribute(name, String(value));
    else if (value || value === 0 || value === "")
      element.setAttribute(name, value === true ? "" : String(value));
  }
  return fill(element, ...children);
}

/**
 * @template {HTMLElement} Element
 * @param {Element} element
 * @param {Child[]} children
 */
export function fill(element, ...children) {
  element.replaceChildren(.../** @type {(Node | string)[]} */ (children.filter(Boolean)));
  return element;
}

/** @type {(text: string, onclick: () => unknown, attributes?: Record<string, Attribute>) => HTMLButtonElement} */
export const button = (text, onclick, attributes) =>
  h("button", { type: "button", onclick, ...attributes }, text);

/** @type {(...children: Child[]) => HTMLElement} */
export const muted = (...children) => h("span", { class: "muted" }, ...children);

/** @type {(text: string, control: HTMLElement) => HTMLElement} */
export function labelled(text, control) {
  control.ariaLabel = text;
  const isBox = control instanceof HTMLInputElement && ["checkbox", "radio"].includes(control.type);
  return isBox ? h("label", { class: "check" }, control, text) : h("label", {}, muted(text), control);
}

/** @type {(onPick: (value: string) => void) => HTMLSelectElement} */
export const picker = (onPick) => h("select", { onchange: (event) => onPick(event.target.value) });

/** @type {(onToggle: (isOn: boolean) => void) => HTMLInputElement} */
export const toggle = (onToggle) =>
  h("input", { type: "checkbox", onchange: (event) => onToggle(event.target.checked) });

/**
 * Leaves the options alone if they are the same, since replacing them closes an open list.
 * @param {HTMLSelectElement} select
 * @param {string[][]} options Each has a value and a text.
 * @param {string} value
 */
export function setOptions(select, options, value) {
  const shown = [...select.options].map((option) => [option.value, option.textContent]);
  if (String(shown) !== String(options))
    fill(select, ...options.map(([value, text]) => h("option", { value }, text)));
  select.value = value;
}

/** Shows a value, unless the user is typing there. @type {(input: HTMLInputElement, value: string) => void} */
export function setText(input, value) {
  if (document.activeElement !== input) input.value = value;
}

/** @type {(label: string, onText: (text: string) => void) => HTMLInputElement} */
export function searchBox(label, onText) {
  const input = h("input", { type: "search", placeholder: label, "aria-label": label, spellcheck: "false" });
  input.addEventListener("input", () => onText(input.value));
  return input;
}

/** @type {(kind: "note" | "warning" | "error", text: string) => HTMLElement} */
export function notice(kind, text) {
  const role = kind === "error" ? "alert" : "note";
  return h(
    "div",
    { class: `notice ${kind}`, role },
    h("strong", {}, capitalised(kind)),
    h("span", {}, ...prose(text)),
  );
}

/** Text in which `backticks` mark code. @param {string} text */
export function prose(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/** @param {string} text */
export const capitalised = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Terms with their descriptions. Empty ones are left out. @param {[string, Child | Child[]][]} pairs */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value);
  return h(
    "dl",
    {},
    ...given.flatMap(([term, value]) => [h("dt", {}, term), h("dd", {}, ...[value].flat())]),
  );
}

/** A command line with a button that copies it. @param {string} text */
export function commandLine(text) {
  // A browser would otherwise break the line after an option's dash.
  const words = text.split(/( )/).map((word) => (word.startsWith("-") ? h("span", {}, word) : word));
  const code = h("code", { title: text }, ...words);
  const copy = button("Copy", async () => {
    getSelection()?.selectAllChildren(code);
    const copied = await navigator.clipboard.writeText(text).then(
      () => true,
      () => false,
    );
    copy.textContent = copied ? "Copied" : "Press Ctrl-C";
  });
  return h("div", { class: "command" }, code, copy);
}

/** @type {(title: Child, ...children: Child[]) => HTMLElement} */
export const pane = (title, ...children) => h("section", { class: "pane" }, h("h2", {}, title), ...children);

/** @type {(...children: Child[]) => HTMLElement} */
export const toolbar = (...children) => h("div", { class: "toolbar" }, ...children);

/** @type {(...children: Child[]) => HTMLElement} */
export const viewOf = (...children) => h("div", { class: "view" }, ...children);

/** @type {(text: string, colour: string) => HTMLElement} */
export const legendEntry = (text, colour) => h("span", { class: "legend", "--colour": colour }, text);

/** @param {Child[]} children */
export function topBar(...children) {
  const logo = h("span", { class: "logo", "aria-hidden": true }, h("i"), h("i"), h("i"));
  return h("header", {}, h("span", { class: "brand" }, logo, "farprof"), ...children);
}
