//! Takes from a symbol's name what no reader shows, so that the pieces of a function share one.

use std::sync::Arc;

use farprof_wire::MAX_NAME_BYTES;

/// What compilers and BOLT append, after a dot, to the name of a copy or a piece of a function.
const SUFFIXES: [&str; 12] = [
    "llvm",
    "cold",
    "warm",
    "part",
    "isra",
    "constprop",
    "lto_priv",
    "localalias",
    "__uniq",
    "__part",
    "specialized",
    "org",
];
const RUST_HASH: &str = "17h0000000000000000E";

pub fn plain_name(name: &[u8]) -> Arc<str> {
    let name = String::from_utf8_lossy(&name[..name.len().min(MAX_NAME_BYTES)]);
    let mut name = without_version(&name);
    while let Some(stem) = without_suffix(name) {
        name = stem;
    }
    // The older Rust mangling ends in a hash, which is never shown and does not compress.
    let hashed = name.len().checked_sub(RUST_HASH.len()).and_then(|at| name.split_at_checked(at));
    match hashed {
        Some((path, hash)) if path.starts_with("_ZN") && is_rust_hash(hash) => {
            [path, RUST_HASH].concat().into()
        }
        _ => name.into(),
    }
}

fn is_rust_hash(text: &str) -> bool {
    let digits = text.strip_prefix("17h").and_then(|rest| rest.strip_suffix('E'));
    digits.is_some_and(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
}

/// Go's names can hold an `@` too, but only in an import path.
fn without_version(name: &str) -> &str {
    name.split_once('@')
        .filter(|(stem, _)| !stem.is_empty() && !stem.contains('/'))
        .map_or(name, |(stem, _)| stem)
}

fn without_suffix(name: &str) -> Option<&str> {
    let (mut stem, mut suffix) = name.rsplit_once('.')?;
    if suffix.bytes().all(|digit| digit.is_ascii_digit()) {
        (stem, suffix) = stem.rsplit_once('.')?;
    } else if !matches!(suffix, "cold" | "warm" | "localalias") {
        return None;
    }
    (SUFFIXES.contains(&suffix) && !stem.is_empty()).then_some(stem)
}

/// Orders the names of one address, with the one that programmers write first.
pub fn alias_rank(name: &[u8], is_local: bool) -> impl Ord + use<> {
    (is_local, name.iter().take_while(|byte| **byte == b'_').count(), name.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn drops_only_what_compilers_append() {
        for (name, plain) in [
            ("parse.constprop.0.isra.0.cold", "parse"),
            ("_RNvC1a1b.llvm.8941134674942533913.warm", "_RNvC1a1b"),
            ("memcpy@@GLIBC_2.14", "memcpy"),
            ("_ZN1a1b17h0123456789abcdefE.llvm.12", "_ZN1a1b17h0000000000000000E"),
            ("main.part", "main.part"),
            ("main.run.func1.2", "main.run.func1.2"),
            ("example.com/a@v1.run", "example.com/a@v1.run"),
        ] {
            assert_eq!(&*plain_name(name.as_bytes()), plain);
        }
    }
}
