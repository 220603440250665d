// What several views share.

import { labelled, picker, searchBox, setOptions, setText } from "../dom.js";
import { Grid } from "../grid.js";
import { SELECTION, amend, get, go, parameters, remember } from "../state.js";

const FIRST_ROWS = 200;

/** Changes when other samples or other rows are asked for, and not when a result grows. @param {string[]} names */
export const questionOf = (...names) => String(parameters([...SELECTION, ...names], {}));

/** A grid of the server's rows, which asks for more of them as the user nears its end. */
export class PagedGrid extends Grid {
  #limit = FIRST_ROWS;
  #question = "";
  /** @type {(() => unknown) | null} */
  #more = null;

  /** @param {string} label @param {import("../grid.js").Behaviour} behaviour */
  constructor(label, behaviour = {}) {
    super(label, { ...behaviour, onScroll: (_, end) => end >= this.#limit - 20 && this.#more?.() });
  }

  /**
   * @template {{ sheet: Sheet }} Answer
   * @param {string} question When it changes, the grid starts again from its top.
   * @param {(limit: number) => Promise<Answer>} fetch
   * @param {(answer: Answer) => import("../grid.js").Content} layOut
   * @returns {Promise<Answer>}
   */
  async load(question, fetch, layOut) {
    const isNew = question !== this.#question;
    this.#more = null;
    if (isNew) this.#limit = FIRST_ROWS;
    const answer = await fetch(this.#limit);
    if (isNew) this.reset();
    this.#question = question;
    if (answer.sheet.omitted > 0 && answer.sheet.rows.length >= this.#limit) {
      this.#more = () => {
        this.#limit *= 4;
        return this.load(question, fetch, layOut);
      };
    }
    this.show(layOut(answer));
    if (isNew) this.recall();
    return answer;
  }
}

/** The control for `find`. @param {string} label */
export function finder(label) {
  const element = searchBox(label, (find) => amend({ find }));
  return { element, show: () => setText(element, get("find")) };
}

/**
 * The control for `group-by`.
 * @param {string} label
 * @param {string[]} usual The value and the text of what holds without it.
 * @param {boolean} ofFrames Whether keys of frames are offered.
 */
export function grouper(label, usual, ofFrames) {
  const select = picker((key) => go({ "group-by": key, sort: null, zoom: null }));
  /** @param {About} about */
  const show = ({ keys, labels }) => {
    const hidden = [usual[0], "tid", "pid", !labels.includes("task") && "task"];
    const offered = keys.filter((key) => (ofFrames || !key.ofFrames) && !hidden.includes(key.name));
    const options = [["", usual[1]], ...offered.map(({ name, title }) => [name, title])];
    // A link can ask for several keys.
    const chosen = get("group-by");
    const titleOf = (/** @type {string} */ name) => keys.find((key) => key.name === name)?.title ?? name;
    if (!options.some(([name]) => name === chosen))
      options.push([chosen, chosen.split(",").map(titleOf).join(", ")]);
    setOptions(select, options, chosen);
  };
  return { element: labelled(label, select), show };
}

/**
 * The function in the address, or else the hottest that is code, which the other views will then open at too.
 * @param {Sheet} functions
 */
export function chosenFunction(functions) {
  const names = functions.rows.map((row) => String(row.keys[0]));
  const name = get("function") || (names.find((name) => !name.startsWith("[")) ?? names.at(0));
  if (name !== undefined) remember({ function: name });
  return name;
}

/** The server's reason for having no answer. Any other failure is thrown on. @param {unknown} error */
export function refusal(error) {
  if (!(error instanceof Error) || error.constructor !== Error) throw error;
  return error;
}
