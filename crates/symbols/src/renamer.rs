//! Adds names to a result that already exists. The host does these tasks itself, or sends them
//! to a target.

use farprof_wire::{
    Identity, Module, ModuleId, ModuleKind, SealedChunk, SourceSpan, Symbol, SymbolLevel, SymbolStatus,
};
use serde::{Deserialize, Serialize};

use crate::{KernelSymbols, Lookup, ModuleSymbols, Places, SegmentNames, SourceLog};

/// The symbolizer's own table in a segment is zero.
const NAMES_TABLE: u8 = 1;

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// Searches for a module's files. `release` is the kernel's.
    Open {
        module: Module,
        identities: Vec<Identity>,
        release: String,
    },
    /// Names what one segment holds of the module that was opened last.
    Name {
        id: ModuleId,
        segment: u32,
        sampled: Sampled,
    },
    ReadSource(Vec<SourceSpan>),
}

#[derive(Default, Serialize, Deserialize)]
pub struct Sampled {
    pub addresses: Vec<u64>,
    /// For the kernel, whose addresses mean nothing without them.
    pub symbols: Vec<Symbol>,
    /// The address and code of each hot function.
    pub hot: Vec<(u64, Vec<u8>)>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Answer {
    /// Of the module that was opened last.
    pub status: SymbolStatus,
    /// A file that had the module's name, but was of another build.
    pub met_other_build: bool,
    pub chunks: Vec<SealedChunk>,
}

enum Opened {
    Elf(Box<ModuleSymbols>),
    Kernel(Box<KernelSymbols>),
}

pub struct Renamer {
    places: Places,
    sources: SourceLog,
    opened: Option<Opened>,
}

impl Renamer {
    pub fn new(places: Places) -> Self {
        Self { places, sources: SourceLog::default(), opened: None }
    }

    pub fn perform(&mut self, task: Task) -> Answer {
        let chunks = match task {
            Task::Open { module, identities, release } => {
                // Gives back its memory first.
                self.opened = None;
                self.opened = Some(self.open(module, identities, &release));
                Vec::new()
            }
            Task::Name { id, segment, sampled } => self.name(id, segment, sampled),
            Task::ReadSource(spans) => {
                let mut names = SegmentNames::new(0, NAMES_TABLE);
                let mut records = SourceLog::default().read(spans, &self.places);
                records.retain(|record| matches!(record, farprof_wire::Record::Source(_)));
                names.add_run_records(&records);
                names.take()
            }
        };
        match &self.opened {
            Some(Opened::Elf(elf)) => {
                Answer { status: elf.status(), met_other_build: elf.met_other_build, chunks }
            }
            Some(Opened::Kernel(kernel)) => {
                Answer { status: kernel.status(), met_other_build: false, chunks }
            }
            None => Answer { chunks, ..Answer::default() },
        }
    }

    fn open(&self, module: Module, mut identities: Vec<Identity>, release: &str) -> Opened {
        if module.kind == ModuleKind::Kernel {
            return Opened::Kernel(Box::new(KernelSymbols::recorded(identities, release, &self.places)));
        }
        let identity =
            identities.pop().unwrap_or(Identity { build_id: module.build_id, ..Identity::default() });
        Opened::Elf(Box::new(ModuleSymbols::of_build(identity, &[module.path], &self.places)))
    }

    fn name(&mut self, id: ModuleId, segment: u32, mut sampled: Sampled) -> Vec<SealedChunk> {
        let lookup: &mut dyn Lookup = match &mut self.opened {
            Some(Opened::Elf(elf)) => &mut **elf,
            Some(Opened::Kernel(kernel)) => {
                kernel.remember(sampled.symbols);
                &mut **kernel
            }
            None => return Vec::new(),
        };
        sampled.addresses.sort_unstable();
        sampled.addresses.dedup();
        let (mut names, mut spans) = (SegmentNames::new(segment, NAMES_TABLE), Vec::new());
        names.name(id, lookup, &sampled.addresses);
        let has_lines = lookup.status().level == SymbolLevel::Lines;
        for (start, code) in &sampled.hot {
            names.name_callees(id, lookup, *start, code);
            if let Some(function) = lookup.function(*start).filter(|_| has_lines) {
                spans.extend(names.add_lines(id, lookup, function, &sampled.addresses));
            }
        }
        names.add_run_records(&self.sources.read(spans, &self.places));
        names.take()
    }
}
