// Talks to the server.

import { SELECTION, parameters } from "./state.js";

const KEPT_ANSWERS = 24;
const LOST =
  "The server does not answer: `farprof view` has ended, or the connection is lost.\nStart it again, and open the address that it prints.";

/** The answers to the latest questions, so that Back is instant. @type {Map<string, Promise<any>>} */
const answers = new Map();

export class ServerLost extends Error {}

/** Thrown in place of an answer that nobody wants any more. */
export class Superseded extends Error {}

/** @type {(url: string, options?: RequestInit) => Promise<any>} */
async function request(url, options) {
  const lost = () => Promise.reject(new ServerLost(LOST));
  const response = await fetch(url, options).catch(lost);
  if (!response.ok) throw new Error((await response.text()) || `The server answered ${response.status}.`);
  const answer = await response.json().catch(lost);
  if ("error" in answer) throw new Error(answer.error);
  return answer;
}

/** @type {Context["ask"]} */
export function ask(name, changes = {}) {
  const url = `api/${name}?${parameters(["token", ...SELECTION], changes)}`;
  const answer = answers.get(url) ?? request(url);
  answer.catch(() => answers.delete(url));
  answers.delete(url);
  answers.set(url, answer);
  if (answers.size > KEPT_ANSWERS) answers.delete([...answers.keys()][0]);
  return answer;
}

export const forgetAnswers = () => answers.clear();

/** @type {() => Promise<Session>} */
export const getSession = () => request(`api/session?${parameters(["token"], {})}`);

/** @type {<Name extends keyof Actions>(action: Name, form?: object) => Promise<Actions[Name]>} */
export const act = (action, form = {}) =>
  request(`api/collect/${action}?${parameters(["token"], {})}`, {
    method: "POST",
    body: JSON.stringify(form),
  });

/** @param {unknown} error */
export const messageOf = (error) => (error instanceof Error ? error.message : String(error));

/** The number and name of each result that has a file. A collection that failed has none. @param {Session} session */
export const writtenResults = ({ results }) =>
  results.flatMap(({ name, stamp }, number) => (stamp ? [[String(number), name]] : []));
