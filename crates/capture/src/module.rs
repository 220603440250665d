//! A mapped file with its unwind rules, shared by every process that maps it.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use farprof_elf::{Elf, ElfAddr, FileOffset, ProcessAddr};
use farprof_unwind::{ElfTables, Rule};
use farprof_wire::{Module, ModuleId, ModuleKind, ResultWriter};
use rustc_hash::FxHashMap;

/// About 2 MB. A module that runs more distinct addresses than this starts afresh.
const MAX_CACHED_RULES: usize = 220_000;

/// Look-ups are bound by cache misses, so entries are small: a module has few distinct rules.
#[derive(Default)]
struct RuleCache {
    /// By the address's offset from the module's first.
    numbers: FxHashMap<u32, u32>,
    distinct: Vec<Rule>,
    distinct_numbers: FxHashMap<Rule, u32>,
}

/// An executable mapping, as the kernel describes it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MappedFile<'a> {
    pub start: ProcessAddr,
    pub length: u64,
    pub offset: FileOffset,
    pub path: &'a [u8],
    pub identity: FileIdentity<'a>,
}

/// How to tell the mapped file from a later one at the same path.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FileIdentity<'a> {
    Unknown,
    Inode(u64),
    BuildId(&'a [u8]),
}

impl MappedFile<'_> {
    pub fn is_anonymous(&self) -> bool {
        let prefixes: [&[u8]; 7] =
            [b"//anon", b"[anon", b"[heap]", b"[stack", b"/dev/zero", b"/anon_hugepage", b"/SYSV"];
        self.path.is_empty() || prefixes.iter().any(|prefix| self.path.starts_with(prefix))
    }

    /// The path without the kernel's mark for a file that is gone.
    pub fn plain_path(&self) -> &[u8] {
        self.path.strip_suffix(b" (deleted)").unwrap_or(self.path)
    }
}

/// Finds the very file behind a mapping, and remembers it.
pub trait Loader {
    fn load(&mut self, pid: u32, mapped: &MappedFile, writer: &mut ResultWriter) -> Rc<LoadedModule>;
}

type FindDebugFrame = Box<dyn FnOnce() -> Option<Vec<u8>>>;

pub struct LoadedModule {
    pub id: ModuleId,
    pub definition: Module,
    elf: Option<Arc<Elf>>,
    /// Most mapped files are never sampled.
    tables: OnceCell<Option<ElfTables>>,
    first_address: ElfAddr,
    rules: RefCell<RuleCache>,
    /// `tables` again, with the `.debug_frame` of a debug file.
    fuller_tables: OnceCell<Option<ElfTables>>,
    find_debug_frame: Cell<Option<FindDebugFrame>>,
}

impl LoadedModule {
    /// Without its `elf`, a module's frames are file offsets.
    pub fn new(mapped: &MappedFile, elf: Option<Arc<Elf>>, writer: &mut ResultWriter) -> Rc<Self> {
        let build_id = match (&elf, mapped.identity) {
            (Some(elf), _) => elf.build_id.clone(),
            (None, FileIdentity::BuildId(id)) => id.to_vec(),
            (None, _) => Vec::new(),
        };
        let path = if mapped.is_anonymous() { b"[anonymous]" } else { mapped.plain_path() };
        let definition = Module {
            kind: if elf.is_some() { ModuleKind::Elf } else { ModuleKind::Opaque },
            path: String::from_utf8_lossy(path).into_owned(),
            build_id,
        };
        let id = writer.add_module(definition.clone());
        let first_address =
            elf.iter().flat_map(|elf| &elf.segments).map(|load| load.address).min().unwrap_or_default();
        Rc::new(Self {
            id,
            definition,
            elf,
            tables: OnceCell::new(),
            first_address,
            fuller_tables: OnceCell::new(),
            find_debug_frame: Cell::new(None),
            rules: RefCell::default(),
        })
    }

    pub fn elf(&self) -> Option<&Arc<Elf>> {
        self.elf.as_ref()
    }

    pub fn tables(&self) -> Option<&ElfTables> {
        self.fuller_tables
            .get()
            .unwrap_or_else(|| self.tables.get_or_init(|| ElfTables::new(self.elf.clone()?)))
            .as_ref()
    }

    /// `find` is called when the module's own tables first lack an address.
    pub fn on_missing_rule(&self, find: impl FnOnce() -> Option<Vec<u8>> + 'static) {
        self.find_debug_frame.set(Some(Box::new(find)));
    }

    pub fn add_debug_frame(&self, debug_frame: Vec<u8>) {
        self.fuller_tables.get_or_init(|| {
            let mut tables = ElfTables::new(self.elf.clone()?)?;
            tables.set_debug_frame(debug_frame);
            Some(tables)
        });
        self.rules.take();
    }

    #[inline]
    pub fn rule(&self, address: ElfAddr) -> Rule {
        let key = u32::try_from(address.0.wrapping_sub(self.first_address.0)).ok();
        let cached = key.and_then(|key| {
            let cache = self.rules.borrow();
            cache.numbers.get(&key).map(|number| cache.distinct[*number as usize])
        });
        cached.unwrap_or_else(|| self.find_rule(address, key))
    }

    #[cold]
    fn find_rule(&self, address: ElfAddr, key: Option<u32>) -> Rule {
        let Some(tables) = self.tables() else { return Rule::Missing };
        let rule = tables.rule(address);
        if rule == Rule::Missing
            && let Some(debug_frame) = self.find_debug_frame.take().and_then(|find| find())
        {
            self.add_debug_frame(debug_frame);
            return self.find_rule(address, key);
        }
        let cache = &mut *self.rules.borrow_mut();
        if cache.numbers.len() >= MAX_CACHED_RULES {
            *cache = RuleCache::default();
        }
        let number = *cache.distinct_numbers.entry(rule).or_insert_with(|| {
            cache.distinct.push(rule);
            cache.distinct.len() as u32 - 1
        });
        cache.numbers.extend(key.map(|key| (key, number)));
        rule
    }
}
