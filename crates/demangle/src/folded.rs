//! The name of code that several functions share, because the linker found their bodies equal. Any of them
//! may be the one that ran, so the name lists them all.

use farprof_wire::FOLDED_SEPARATOR;

const OPENING: &str = " [folded with ";
const JOINT: &str = " and ";
const UNLISTED: &str = "others";

/// `symbols` is as [`FOLDED_SEPARATOR`] describes.
pub(crate) fn name(symbols: &str) -> String {
    let mut names = Vec::new();
    for symbol in symbols.split(FOLDED_SEPARATOR) {
        let name = if symbol.is_empty() { UNLISTED.to_owned() } else { crate::function_name(symbol) };
        // Overloads, and the variants of a constructor, are one function to readers.
        if !names.contains(&name) {
            names.push(name);
        }
    }
    match names.split_first() {
        Some((first, others @ [_, ..])) => format!("{first}{OPENING}{}]", others.join(JOINT)),
        _ => names.concat(),
    }
}

/// The functions that a row's name stands for. Nearly always that is the name alone.
pub(crate) fn members(name: &str) -> impl Iterator<Item = &str> {
    let (first, others) =
        name.strip_suffix(']').and_then(|name| name.split_once(OPENING)).unwrap_or((name, ""));
    std::iter::once(first).chain(others.split(JOINT).filter(|other| !["", UNLISTED].contains(other)))
}
