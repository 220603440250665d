//! Gives a function the one name that it has in every report, whichever table spelled it.

use std::fmt::{self, Write};

use cpp_demangle::{DemangleOptions, ParseOptions, Symbol};
use farprof_wire::{FOLDED_SEPARATOR, MAX_NAME_BYTES, without_outlining};

use crate::{folded, fortran};

/// What compilers add, with a number, to the name of a copy or piece of a function.
const NUMBERED_CLONES: [&str; 11] = [
    "constprop",
    "isra",
    "part",
    "cold",
    "llvm",
    "lto_priv",
    "localalias",
    "clone",
    "specialized",
    "__uniq",
    "__part",
];
const PLAIN_CLONES: [&str; 3] = ["cold", "localalias", "argprom"];
const MAX_NESTING: u32 = 256;

/// Demangles `symbol`, and drops what differs between builds or between a symbol table and DWARF:
/// hashes, clone suffixes, symbol versions, ABI tags and C++ parameter lists. The body of an OpenMP construct
/// gets the name of its function.
pub fn function_name(symbol: &str) -> String {
    if symbol.contains(FOLDED_SEPARATOR) {
        return folded::name(symbol);
    }
    if let Some(target) = symbol.strip_suffix("@plt").filter(|target| !target.ends_with("@plt")) {
        return function_name(target) + "@plt";
    }
    let base = ["@@", "@GLIBC", " [clone ."]
        .iter()
        .fold(symbol, |name, mark| name.split_once(mark).map_or(name, |parts| parts.0));
    let base = without_clone_suffixes(without_outlining(base).unwrap_or(base));
    // MPI's functions each have a second name for profilers, which is the global one.
    let base = base.strip_prefix('P').filter(|rest| rest.starts_with("MPI_")).unwrap_or(base);
    let name = demangle(base).unwrap_or_else(|| without_rust_hash(base).to_owned());
    if name.is_empty() { symbol.to_owned() } else { name }
}

fn is_mangled(name: &str) -> bool {
    name.starts_with("_Z") || name.starts_with("_R")
}

fn without_clone_suffixes(mut name: &str) -> &str {
    while let Some((rest, last)) = name.rsplit_once('.') {
        let is_number = !last.is_empty() && last.bytes().all(|byte| byte.is_ascii_hexdigit());
        name = match rest.rsplit_once('.') {
            Some((stem, word)) if is_number && NUMBERED_CLONES.contains(&word) => stem,
            _ if PLAIN_CLONES.contains(&last) || is_number && is_mangled(rest) => rest,
            _ => break,
        };
    }
    name
}

fn without_rust_hash(name: &str) -> &str {
    let is_hash = |hash: &str| hash.len() == 16 && hash.bytes().all(|byte| byte.is_ascii_hexdigit());
    name.rsplit_once("::h").filter(|parts| is_hash(parts.1)).map_or(name, |parts| parts.0)
}

fn demangle(symbol: &str) -> Option<String> {
    if !is_mangled(symbol) {
        return fortran::demangle(symbol);
    }
    let mut name = Bounded(String::with_capacity(2 * symbol.len()));
    if let Ok(rust) = rustc_demangle::try_demangle(symbol) {
        return write!(name, "{rust:#}").ok().map(|()| name.0);
    }
    let stem = symbol.split('.').next()?;
    // The name comes first. The library cannot read some of the types that follow it, which are dropped anyway.
    let (parsed, _) =
        Symbol::with_tail_and_options(stem, &ParseOptions::default().recursion_limit(MAX_NESTING)).ok()?;
    let options = DemangleOptions::new().no_params().no_return_type().recursion_limit(MAX_NESTING);
    parsed.structured_demangle(&mut name, &options).ok()?;
    // An empty parameter pack leaves its comma behind.
    let name = name.0.replace(", >", ">");
    let mut pieces = name.split("[abi:");
    let first = pieces.next()?.to_owned();
    Some(pieces.fold(first, |name, piece| name + piece.split_once(']').map_or(piece, |parts| parts.1)))
}

/// Back-references let a short symbol stand for an enormous name.
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0.push_str(text);
        if self.0.len() > 4 * MAX_NAME_BYTES { Err(fmt::Error) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_gives_the_plain_name() {
        for (symbol, name) in [
            ("spin", "spin"),
            ("spin.constprop.0.isra.0", "spin"),
            ("spin.part.3.cold", "spin"),
            ("memcpy@@GLIBC_2.14", "memcpy"),
            ("_ZL4spini", "spin"),
            ("_Z4spini@plt", "spin@plt"),
            ("_ZN2ns4Grid4stepEd.cold", "ns::Grid::step"),
            ("_ZNK2ns4Grid4sizeEv", "ns::Grid::size"),
            ("_Z4nameB5cxx11v", "name"),
            ("_Z3maxIiET_S0_S0_", "max<int>"),
            (
                "_ZSt9__fill_a1IPiiEN9__gnu_cxx11__enable_ifIXsrSt11__is_scalarIT0_E7__valueEvE6__typeET_S8_RKS4_",
                "std::__fill_a1<int*, int>",
            ),
            ("_ZN3BoxIiJEE3getEv", "Box<int>::get"),
            ("_ZN3app4work17h0123456789abcdefE.llvm.123456", "app::work"),
            ("_ZN3app4work17h0123456789abcdefE.42", "app::work"),
            ("app::work::h0123456789abcdef", "app::work"),
            ("_RNvCs15kBYyAo9fc_7mycrate7example", "mycrate::example"),
            ("main.(*Server).clone", "main.(*Server).clone"),
            ("main.run.func1.2", "main.run.func1.2"),
            ("_Zbroken", "_Zbroken"),
            ("__kern_MOD_scalar_dot._omp_fn.0", "kern::scalar_dot"),
            ("__kern.impl_MOD_step.constprop.0", "kern::step"),
            ("_QMkernSimplFstepPinner..omp_par.2", "kern::step::inner"),
            ("_QPsolve", "solve"),
            ("_QMkernEcount", "_QMkernEcount"),
            ("kern_mp_step_", "kern::step"),
            ("dgemm_", "dgemm_"),
            ("relax._omp_fn.12.cold", "relax"),
            ("_Z5relaxPd.omp_outlined_debug__.3", "relax"),
            (".omp_outlined..2", ".omp_outlined..2"),
            ("_ZN1AC1Ev\x1f_ZN1AC2Ev", "A::A"),
            ("sum\x1f_Z5totalv\x1f", "sum [folded with total and others]"),
        ] {
            assert_eq!(function_name(symbol), name, "{symbol}");
        }
    }
}
