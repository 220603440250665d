//! Finds CPython inside a program that it was linked into, where it may export nothing.

use std::ops::Range;

use farprof_elf::{Elf, ElfAddr};
use object::{Object, ObjectSymbol, SymbolKind};
use rustc_hash::FxHashMap;

/// The section of `_PyRuntime`, from 3.10 on. It tells cheaply that a symbol table is worth reading.
pub const RUNTIME_SECTION: &str = ".PyRuntime";

fn is_pythons(name: &str) -> bool {
    name.trim_start_matches('_').starts_with("Py")
}

/// CPython's symbols in a file's symbol table.
pub fn symbols(elf: &Elf) -> FxHashMap<&str, Range<ElfAddr>> {
    let Ok(file) = elf.object() else { return FxHashMap::default() };
    let defined = file.symbols().filter(|symbol| symbol.is_definition()).filter_map(|symbol| {
        let range = ElfAddr(symbol.address())..ElfAddr(symbol.address().checked_add(symbol.size())?);
        Some((symbol.name().ok().filter(|name| is_pythons(name))?, range))
    });
    defined.collect()
}

/// The parts of a program's code that are the interpreter's, in order.
///
/// The linker keeps each object's functions together. So whatever lies between two of Python's global
/// functions, with no other global function there, is Python's too.
pub fn interpreter_code(elf: &Elf) -> Vec<Range<u64>> {
    let Ok(file) = elf.object() else { return Vec::new() };
    let functions = file.symbols().chain(file.dynamic_symbols()).filter_map(|symbol| {
        let name =
            symbol.name().ok().filter(|_| symbol.kind() == SymbolKind::Text && symbol.is_definition())?;
        // The program's own modules have a function with such a name too.
        let is_telling = (symbol.is_global() || is_pythons(name)) && !name.starts_with("PyInit_");
        is_telling
            .then(|| (symbol.address(), symbol.address().saturating_add(symbol.size()), is_pythons(name)))
    });
    let mut functions: Vec<_> = functions.collect();
    functions.sort_unstable();
    let runs = functions.chunk_by(|one, next| one.2 == next.2).filter(|run| run[0].2);
    runs.map(|run| run[0].0..run[run.len() - 1].1).collect()
}
