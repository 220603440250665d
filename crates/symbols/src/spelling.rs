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
        // A template's function type needs a return type as well as a parameter.
        _ => without_parameters(name).map_or_else(|| name.into(), |path| [path, "vv"].concat().into()),
    }
}

/// A C++ member's mangled name up to its parameter types, which are a third of its bytes. `None`
/// for anything but the common forms.
fn without_parameters(name: &str) -> Option<&str> {
    let mut rest = name.as_bytes().strip_prefix(b"_ZN")?;
    // One bit for each open bracket, set for a nested name, under a leading one.
    let mut open: u64 = 0b11;
    while open != 1 {
        let in_name = open & 1 == 1;
        let through = |end: u8| rest.iter().position(|byte| *byte == end).map(|at| at + 1);
        let length = match *rest {
            [b'1'..=b'9', ..] => {
                let digits = rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
                digits.checked_add(str::from_utf8(&rest[..digits]).ok()?.parse().ok()?)?
            }
            [bracket @ (b'N' | b'I' | b'J' | b'F'), ..] => {
                open = open.checked_mul(2)? | u64::from(bracket == b'N');
                1
            }
            [b'E', ..] => {
                open >>= 1;
                1
            }
            [b'S', b'a'..=b'z', ..] | [b'D', b'p' | b'n', ..] => 2,
            [b'S' | b'T', b'_' | b'0'..=b'9' | b'A'..=b'Z', ..] => through(b'_')?,
            [b'K' | b'V' | b'P' | b'R' | b'O' | b'B', ..] => 1,
            // Internal linkage, constructors, destructors and operators.
            [b'L', b'1'..=b'9', ..] if in_name => 1,
            [b'C' | b'D', b'0'..=b'5', ..] if in_name => 2,
            [b'c', b'v', ..] | [b'r' | b'v', ..] if in_name => return None,
            [b'a'..=b'z', b'a'..=b'z' | b'A'..=b'Z', ..] if in_name => 2,
            // Whole numbers, and built-in types.
            [b'L', b'a'..=b'c' | b'h'..=b'o' | b's'..=b'y', ..] => through(b'E')?,
            [b'a'..=b'z', ..] if !in_name => 1,
            _ => return None,
        };
        rest = rest.get(length..)?;
    }
    name.get(..name.len() - rest.len()).filter(|_| rest.len() > 2)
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

/// Whether `symbol` is a compiler's own name for the function that debug data calls `written`. That is so
/// for Fortran's main program and its external and internal procedures, and for an OpenMP body of these or
/// of an older Clang.
pub fn hides_name(symbol: &[u8], written: &str) -> bool {
    match symbol.strip_prefix(written.as_bytes()) {
        Some([b'_'] | [b'_', b'.', ..] | [b'.', b'0'..=b'9', ..]) => true,
        Some(_) => false,
        None => [&b"MAIN__"[..], b"_QQmain", b".omp"].iter().any(|start| symbol.starts_with(start)),
    }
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
            ("_ZNK2ns4GridIiLb1EE4stepERKS1_d.cold", "_ZNK2ns4GridIiLb1EE4stepEvv"),
            ("main.part", "main.part"),
            ("main.run.func1.2", "main.run.func1.2"),
            ("example.com/a@v1.run", "example.com/a@v1.run"),
        ] {
            assert_eq!(&*plain_name(name.as_bytes()), plain);
        }
    }

    #[test]
    fn readers_show_the_same_for_the_functions_of_real_libraries() {
        let list = "nm -D --defined-only $(rustc --print sysroot)/lib/libLLVM*.so.* $(g++ -print-file-name=libstdc++.so)";
        let list = std::process::Command::new("sh").args(["-c", list]).output().unwrap().stdout;
        let names = str::from_utf8(&list).unwrap().lines().filter_map(|line| line.split(' ').nth(2));
        let mut shortened = 0;
        for name in names.map(without_version).filter(|name| without_parameters(name).is_some()) {
            let shown = farprof_demangle::function_name(name);
            // The demangler gives up on some parameters.
            assert!(
                shown == name || farprof_demangle::function_name(&plain_name(name.as_bytes())) == shown,
                "{name}"
            );
            shortened += 1;
        }
        assert!(shortened > 1000, "{shortened}");
    }
}
