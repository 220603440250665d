//! Finds the functions that the user names, to count or to time them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use farprof_demangle::{function_name, pattern};
use farprof_elf::{Elf, ElfAddr};
use farprof_symbols::{Depth, ModuleSymbols, Places, Root};
use farprof_sys::procfs;
use farprof_wire::collector::Plan;
use rustc_hash::FxHashSet;

/// For symbol tables that are stored compressed.
const SYMBOL_MEMORY: u64 = 256 << 20;

pub struct NamedFunctions {
    /// Each name that the user gave, and whether any module has had it.
    asked: Vec<(String, AtomicBool)>,
    places: Places,
}

#[derive(Clone)]
pub struct Named {
    pub entry: ElfAddr,
    /// The index of the name that matched it.
    pub asked: usize,
    pub name: String,
}

impl NamedFunctions {
    pub fn new(names: &[String], plan: &Plan) -> Self {
        let asked = names.iter().map(|name| (name.clone(), AtomicBool::new(false))).collect();
        Self { asked, places: Places::on_target(&plan.naming, SYMBOL_MEMORY) }
    }

    pub fn len(&self) -> usize {
        self.asked.len()
    }

    pub fn is_empty(&self) -> bool {
        self.asked.is_empty()
    }

    /// Each name, and whether it was found.
    pub fn all(&self) -> impl Iterator<Item = (&str, bool)> {
        self.asked.iter().map(|(name, is_found)| (name.as_str(), is_found.load(Relaxed)))
    }

    /// The symbols of a file that process `pid` has at `path`, with those of its debug file.
    pub fn symbols(&self, pid: u32, elf: &Arc<Elf>, path: &str) -> ModuleSymbols {
        let places = self.places.inside(Root::system(format!("{}/root", procfs::live_directory(pid))));
        ModuleSymbols::of_file(elf.clone(), path, &places, Depth::Symbols)
    }

    /// Sorted by entry. An indirect function has too many variants for each to get a breakpoint.
    pub fn find(&self, symbols: &ModuleSymbols, with_variants: bool) -> Vec<Named> {
        let mut found = Vec::new();
        for (asked, (typed, is_found)) in self.asked.iter().enumerate() {
            let mut entries = entries_called(typed, symbols);
            if with_variants && entries.is_empty() {
                entries = variants_of(typed, symbols);
            }
            for (name, address) in entries {
                is_found.store(true, Relaxed);
                found.push(Named { entry: ElfAddr(address), asked, name });
            }
        }
        found.sort_by_key(|named| named.entry);
        found
    }
}

/// glibc's `memcmp` only picks a variant, such as `__memcmp_avx2`, and the calls go straight there.
fn variants_of(typed: &str, symbols: &ModuleSymbols) -> Vec<(String, u64)> {
    let prefix = format!("__{typed}_");
    let variants =
        symbols.entries(|symbol| symbol.strip_prefix(&prefix).is_some_and(|rest| !rest.starts_with("chk")));
    let is_indirect = !variants.is_empty() && symbols.all_symbols().any(|(name, _)| *name == *typed);
    if is_indirect { variants } else { Vec::new() }
}

/// The functions that `typed` picks, as it would in a report, with their addresses.
fn entries_called(typed: &str, symbols: &ModuleSymbols) -> Vec<(String, u64)> {
    // Every mangling keeps an identifier as it is, which spares demangling nearly all symbols.
    let word = pattern::last_identifier(typed.split('<').next().unwrap_or_default());
    let word =
        if word.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') { word } else { "" };
    let is_candidate = |symbol: &str| word.starts_with("operator") || symbol.contains(word);
    let mut entries: Vec<_> =
        symbols.entries(is_candidate).into_iter().map(|(symbol, at)| (function_name(&symbol), at)).collect();
    let names: Vec<&str> = entries.iter().map(|entry| entry.0.as_str()).collect();
    let picked: FxHashSet<String> =
        pattern::pick_functions(typed, &names).into_iter().map(str::to_owned).collect();
    entries.retain(|entry| picked.contains(&entry.0));
    entries.sort_by_key(|entry| entry.1);
    entries.dedup_by_key(|entry| entry.1);
    entries
}
