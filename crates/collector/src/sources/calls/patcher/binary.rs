//! Decides once for each file whether it may be patched, and how.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, OnceLock};

use farprof_demangle::function_name;
use farprof_elf::{Elf, ElfAddr};
use farprof_log::Logged;
use farprof_patch::{Hook, Plan, Symbols, Wanted};
use farprof_unwind::ElfTables;
use object::LittleEndian;

use super::lock;
use crate::functions::{Named, NamedFunctions};

/// Past this many files, those that no process uses are forgotten.
const KEPT_FILES: usize = 256;
const HOOKS: [(&str, Hook); 4] = [
    ("_dl_debug_state", Hook::Load),
    ("execve", Hook::Execve),
    ("prctl", Hook::Prctl),
    ("syscall", Hook::Syscall),
];
/// Runtimes that rule out patching. Each lays out the address space to suit itself, and some rewrite the
/// code that they intercept.
const SANITIZERS: [&str; 6] =
    ["__asan_init", "__hwasan_init", "__lsan_init", "__msan_init", "__tsan_init", "__dfsan_unimplemented"];
/// Texts in the FIPS builds of BoringSSL, AWS-LC, OpenSSL 1 and wolfSSL, which hash their code in memory.
const SELF_CHECKS: [&str; 4] = [
    "FIPS integrity test",
    "FIPS_incore_fingerprint",
    "FIPS_check_incore_fingerprint",
    "In Core Integrity check",
];
/// A text in each of Valgrind's tools. They run some of their functions as the program's, which may
/// then jump only to code that Valgrind has mapped.
const VALGRIND: &str = "Valgrind's memory management";

#[derive(Debug, Clone, Copy)]
pub enum Refusal {
    ToProcess(&'static str),
    ToBinary(&'static str),
}

pub struct Binary {
    pub path: String,
    pub elf: Arc<Elf>,
    /// `None` if nothing in it is to be counted.
    pub plan: Result<Option<Plan>, Refusal>,
    pub named: Vec<Named>,
    /// False if it has a way to set a seccomp filter that could not be hooked.
    pub is_guarded: bool,
    pub locks_memory: bool,
    counts_all: bool,
    /// The functions' symbols by address, and the names of those that are not counted.
    symbols: Vec<(String, u64)>,
    uncounted: HashSet<String>,
}

type Prepared = Arc<OnceLock<Option<Arc<Binary>>>>;

/// By device, inode, size and time of change.
#[derive(Default)]
pub struct Binaries(Mutex<HashMap<[u64; 5], Prepared>>);

impl Binaries {
    /// The file may have been replaced since it was mapped, so its bytes are checked as it is patched.
    pub fn open(
        &self,
        tid: u32,
        path: &[u8],
        names: &NamedFunctions,
        counts_all: bool,
    ) -> Option<Arc<Binary>> {
        let within_root = [format!("/proc/{tid}/root").as_bytes(), path].concat();
        let (found, about) = [&within_root[..], path]
            .into_iter()
            .map(OsStr::from_bytes)
            .find_map(|path| Some((path, fs::metadata(path).ok().filter(|about| about.is_file())?)))?;
        let key = [about.dev(), about.ino(), about.size(), about.mtime() as u64, about.mtime_nsec() as u64];
        let mut all = lock(&self.0);
        if all.len() > KEPT_FILES && !all.contains_key(&key) {
            all.retain(|_, prepared| {
                prepared
                    .get()
                    .is_none_or(|binary| binary.as_ref().is_some_and(|binary| Arc::strong_count(binary) > 1))
            });
        }
        let prepared = all.entry(key).or_default().clone();
        drop(all);
        let prepare = || {
            let elf = Arc::new(
                Elf::open(&File::open(found).ok_or_log(format_args!("open {found:?} to patch"))?)
                    .ok_or_log(format_args!("read {found:?} to patch"))?,
            );
            Some(Arc::new(Binary::prepare(tid, elf, &String::from_utf8_lossy(path), names, counts_all)))
        };
        prepared.get_or_init(prepare).clone()
    }
}

/// The names that it imports or exports.
fn dynamic_names(elf: &Elf) -> HashSet<&[u8]> {
    let Some((symbols, names)) = elf.loaded_symbols() else { return HashSet::new() };
    let names = &elf.bytes()[names];
    let name_at = |offset: u32| names.get(offset as usize..)?.split(|byte| *byte == 0).next();
    symbols.iter().filter_map(|symbol| name_at(symbol.st_name.get(LittleEndian))).collect()
}

fn obstacle(tables: &ElfTables, mentions: impl Fn(&str) -> bool) -> Option<Refusal> {
    let elf = tables.elf();
    let contains = |text: &str| {
        let mut segments = elf.segments.iter().filter_map(|segment| elf.bytes_from(segment.address));
        segments.any(|bytes| memchr::memmem::find(bytes, text.as_bytes()).is_some())
    };
    if tables.go().is_some() {
        Some(Refusal::ToProcess("Go's runtime must know every address that its threads run at"))
    } else if SANITIZERS.into_iter().any(mentions) {
        Some(Refusal::ToProcess("it runs under a sanitizer"))
    } else if contains(VALGRIND) {
        Some(Refusal::ToProcess("it runs under Valgrind"))
    } else if elf.has_text_relocations() {
        Some(Refusal::ToBinary("the loader writes to its code"))
    } else if SELF_CHECKS.into_iter().any(contains) {
        Some(Refusal::ToBinary("it checks its own code, for FIPS"))
    } else {
        None
    }
}

impl Binary {
    fn prepare(tid: u32, elf: Arc<Elf>, path: &str, names: &NamedFunctions, counts_all: bool) -> Self {
        let symbolizer = names.symbols(tid, &elf, path);
        let (named, mut symbols) = (names.find(&symbolizer, true), symbolizer.entries(|_| true));
        symbols.sort_by_key(|symbol| symbol.1);
        let dynamic = dynamic_names(&elf);
        let defines = |name: &str| symbols.iter().any(|symbol| symbol.0 == name);
        let mentions = |name: &str| dynamic.contains(name.as_bytes()) || defines(name);
        let hook_of =
            |(name, address): &(String, u64)| Some((*address, HOOKS.iter().find(|hook| hook.0 == name)?.1));
        let hooks: Vec<_> = symbols.iter().filter_map(hook_of).collect();

        let make_plan = || {
            let Some(tables) = ElfTables::new(elf.clone()).filter(|_| elf.machine.is_64_bit()) else {
                return Ok(None);
            };
            if let Some(obstacle) = obstacle(&tables, mentions) {
                return Err(obstacle);
            }
            if !counts_all && named.is_empty() && hooks.is_empty() {
                return Ok(None);
            }
            let mut entries: Vec<_> = symbols.iter().map(|symbol| symbol.1).collect();
            entries.dedup();
            let mut labels: Vec<_> = symbolizer.all_symbols().map(|symbol| symbol.1).collect();
            labels.sort_unstable();
            let throws = ["__cxa_throw", "_Unwind_RaiseException"].into_iter().any(mentions);
            let wanted = Wanted {
                function: &|entry| {
                    counts_all || named.binary_search_by_key(&entry, |named| named.entry.0).is_ok()
                },
                hooks: &hooks,
                moves_faults: !(throws && ["sigaction", "signal", "__sysv_signal"].into_iter().any(mentions)),
            };
            Ok(Plan::new(&tables, Symbols { entries: &entries, labels: &labels }, &wanted)
                .filter(|plan| plan.entries().len() > 0))
        };
        let plan = make_plan();
        let counts = |entry| matches!(&plan, Ok(Some(plan)) if plan.counts(ElfAddr(entry)));
        let is_guarded = hooks.iter().all(|(entry, hook)| *hook == Hook::Execve || counts(*entry));
        // The C library has it without calling it.
        let locks_memory = mentions("mlockall") && (dynamic.is_empty() || elf.export("mlockall").is_none());
        let refused = plan.iter().flatten().flat_map(|plan| &plan.refused);
        let uncounted = refused.flat_map(|entry| symbols_at(&symbols, *entry)).map(function_name).collect();
        drop(dynamic);
        elf.release_pages();
        Self {
            path: path.to_owned(),
            elf,
            plan,
            named,
            is_guarded,
            locks_memory,
            counts_all,
            symbols,
            uncounted,
        }
    }

    pub fn counts(&self, entry: ElfAddr) -> bool {
        matches!(&self.plan, Ok(Some(plan)) if plan.counts(entry))
    }

    /// A hooked function has a counter even if it was not asked for.
    pub fn is_reported(&self, entry: ElfAddr) -> bool {
        self.counts_all || self.named.binary_search_by_key(&entry, |named| named.entry).is_ok()
    }

    /// Reports give overloads and clones one row, which lacks the calls of any that is not counted.
    pub fn has_uncounted_namesake(&self, entry: ElfAddr) -> bool {
        self.counts_all
            && !self.uncounted.is_empty()
            && symbols_at(&self.symbols, entry).any(|symbol| self.uncounted.contains(&function_name(symbol)))
    }
}

fn symbols_at(symbols: &[(String, u64)], entry: ElfAddr) -> impl Iterator<Item = &str> {
    let from = &symbols[symbols.partition_point(|symbol| symbol.1 < entry.0)..];
    from.iter().take_while(move |symbol| symbol.1 == entry.0).map(|symbol| symbol.0.as_str())
}
