// Shortens the names of functions.

/** A narrow column has room for this many characters. */
const SHORT_NAME = 48;

/** `Vec<T>::push` gives `Vec‹…›::push`. @param {string} name */
export function withoutGenerics(name) {
  let [kept, depth] = ["", 0];
  for (const piece of name.split(/(operator[<>=-]+|->|[<>])/)) {
    const opens = piece === "<" && (depth > 0 || /[\w:]$/.test(kept));
    if (depth === 0) kept += opens ? "‹…›" : piece;
    depth += opens ? 1 : piece === ">" && depth > 0 ? -1 : 0;
  }
  return kept;
}

/** Generic arguments would push the method out of a column. Show the whole name in a title. @param {string} name */
export const shortName = (name) => (name.length > SHORT_NAME ? withoutGenerics(name) : name);
