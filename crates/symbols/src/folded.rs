//! Functions that share their code. Linkers and compilers fold equal bodies into one, and nothing then
//! tells which function a sample is in.
//!
//! Aliases share an address too, but are one function. The table does not mark them, so they are known by
//! the C library's habits: a weak name, or a reserved one.

use std::sync::Arc;

use farprof_wire::FOLDED_SEPARATOR;

use crate::spelling::plain_name;

/// A small generic function can have thousands of equals. Names are added while the list is within both.
const MAX_LISTED: usize = 8;
const MAX_LIST_BYTES: usize = 256;

fn marks_alias(symbol: &[u8], is_weak: bool) -> bool {
    let is_mangled =
        matches!(symbol, [b'_', b'Z' | b'R' | b'Q', ..]) || symbol.windows(5).any(|part| part == b"_MOD_");
    !is_mangled && (is_weak || symbol.starts_with(b"_"))
}

/// Adds to `first` the other functions among `symbols`, which have its code. Each says whether it is weak.
pub fn join<'a>(first: Arc<str>, symbols: impl Iterator<Item = (&'a [u8], bool)>) -> Arc<str> {
    let mut symbols: Vec<_> = symbols.collect();
    if symbols.len() < 2 || symbols.iter().any(|(symbol, is_weak)| marks_alias(symbol, *is_weak)) {
        return first;
    }
    symbols.sort_unstable_by_key(|(symbol, _)| (symbol.len(), *symbol));
    let mut list = first.to_string();
    for (symbol, _) in symbols {
        let name = plain_name(symbol);
        if list.split(FOLDED_SEPARATOR).any(|listed| *listed == *name) {
            continue;
        }
        let count = list.split(FOLDED_SEPARATOR).count();
        list.push(FOLDED_SEPARATOR);
        if count >= MAX_LISTED || count > 1 && list.len() + name.len() > MAX_LIST_BYTES {
            break;
        }
        list.push_str(&name);
    }
    list.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn joined(symbols: &[(&str, bool)]) -> String {
        let all = symbols.iter().map(|(symbol, is_weak)| (symbol.as_bytes(), *is_weak));
        join(symbols[0].0.into(), all).replace(FOLDED_SEPARATOR, " ")
    }

    #[test]
    fn aliases_are_one_function_and_equal_bodies_are_not() {
        assert_eq!(joined(&[("free", false), ("cfree", false), ("__libc_free", false)]), "free");
        assert_eq!(joined(&[("memcmp", false), ("bcmp", true)]), "memcmp");
        assert_eq!(joined(&[("sum", false), ("sum.localalias", false)]), "sum");
        assert_eq!(joined(&[("sum", false), ("total", false), ("_Z3addv", true)]), "sum total _Z3addv");
        let many = ["a", "b", "c", "d", "e", "f", "g", "h", "i", "j"].map(|name| (name, false));
        assert_eq!(joined(&many), "a b c d e f g h ");
    }
}
