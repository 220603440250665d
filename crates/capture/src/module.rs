//! A mapped file with its unwind rules, shared by every process that maps it.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use farprof_elf::{Elf, ElfAddr, FileOffset, ProcessAddr};
use farprof_unwind::{Binary, ElfTables, Rule};
use farprof_wire::{Module, ModuleId, ModuleKind, ResultWriter};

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
    fn load(&mut self, pid: u32, mapped: &MappedFile, writer: &mut ResultWriter) -> Arc<LoadedModule>;
}

type FindDebugFrame = Box<dyn FnOnce() -> Option<Vec<u8>> + Send>;

pub struct LoadedModule {
    pub id: ModuleId,
    pub definition: Module,
    elf: Option<Arc<Elf>>,
    /// Most mapped files are never sampled.
    tables: OnceLock<Option<ElfTables>>,
    pub(crate) first_address: ElfAddr,
    /// `tables` again, with the `.debug_frame` of a debug file.
    fuller_tables: OnceLock<Option<ElfTables>>,
    find_debug_frame: Mutex<Option<FindDebugFrame>>,
}

impl LoadedModule {
    /// Without its `elf`, a module's frames are file offsets.
    pub fn new(mapped: &MappedFile, elf: Option<Arc<Elf>>, writer: &mut ResultWriter) -> Arc<Self> {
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
        Arc::new(Self {
            id,
            definition,
            elf,
            tables: OnceLock::new(),
            first_address,
            fuller_tables: OnceLock::new(),
            find_debug_frame: Mutex::new(None),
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
    pub fn on_missing_rule(&self, find: impl FnOnce() -> Option<Vec<u8>> + Send + 'static) {
        *self.debug_frame_finder() = Some(Box::new(find));
    }

    pub fn add_debug_frame(&self, debug_frame: Vec<u8>) {
        self.fuller_tables.get_or_init(|| {
            let mut tables = ElfTables::new(self.elf.clone()?)?;
            tables.set_debug_frame(debug_frame);
            Some(tables)
        });
    }

    #[inline]
    pub(crate) fn has_debug_frame(&self) -> bool {
        self.fuller_tables.get().is_some()
    }

    fn debug_frame_finder(&self) -> MutexGuard<'_, Option<FindDebugFrame>> {
        self.find_debug_frame.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads the tables each time.
    pub fn rule(&self, address: ElfAddr) -> Rule {
        let look_up = || self.tables().map_or(Rule::Missing, |tables| tables.rule(address));
        let rule = look_up();
        let is_followed = |tables: &ElfTables| {
            tables.tables().arch.has_followed_rules() && tables.function_bounds(address).is_none()
        };
        if rule != Rule::Missing && !self.tables().is_some_and(is_followed) {
            return rule;
        }
        // Held throughout, so that another thread waits for the search and sees its result.
        let mut finder = self.debug_frame_finder();
        finder.take().and_then(|find| find()).into_iter().for_each(|found| self.add_debug_frame(found));
        if self.has_debug_frame() { look_up() } else { rule }
    }
}
