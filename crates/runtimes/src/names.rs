//! Names for frames that no ELF file describes.
//!
//! Such a frame belongs to a made-up module, such as `[python]`, and its address is an index into this
//! table. Indexes are never reused. When the table is full the oldest names are dropped, and code that is
//! sampled again gets a new index.

use std::collections::VecDeque;
use std::sync::Arc;

use farprof_wire::{
    AddressLines, Doubt, Flushed, Frame, Module, ModuleId, ModuleKind, ModuleNames, NamesEncoder, Note,
    SealedChunk, SourceFrame, Symbol,
};
use rustc_hash::FxHashMap;

use crate::Setup;

/// As for [`NamesEncoder::new`]. The symbolizer and `finalize` have the lower numbers.
const FIRST_TABLE: u8 = 8;
/// About 30 MB. Past it, the older half is forgotten at the next flush.
const MAX_FRAMES: usize = 1 << 19;
const CHUNK_NAMES: usize = 16 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Name {
    pub function: Arc<str>,
    /// Shown in place of the module.
    pub owner: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    pub line: u32,
}

impl Name {
    pub fn plain(function: impl Into<Arc<str>>) -> Self {
        Self { function: function.into(), owner: None, file: None, line: 0 }
    }
}

/// Gives one frame to each function, file and line, whatever process or copy of the code it is in.
pub struct Interner {
    pub names: FrameNames,
    frames: FxHashMap<Name, Frame>,
}

impl Interner {
    pub fn new(names: FrameNames) -> Self {
        Self { names, frames: FxHashMap::default() }
    }

    pub fn frame(&mut self, name: Name) -> Frame {
        *self.frames.entry(name).or_insert_with_key(|name| self.names.add(Some(name.clone())))
    }

    /// See [`crate::Runtime::forget_old_frames`].
    pub fn forget_old_frames(&mut self) {
        self.frames.retain(|_, frame| self.names.holds(*frame));
    }
}

pub struct FrameNames {
    module: ModuleId,
    table: u8,
    /// The name of frame 0, and of those that are forgotten.
    unknown: Name,
    /// From frame `first` on, each with the last segment that used it.
    names: VecDeque<(Name, Option<u32>)>,
    first: u64,
    /// Whether a frame was needed after it had been forgotten.
    pub has_lost_names: bool,
    renamed: Vec<u64>,
    encoder: Option<(u32, NamesEncoder)>,
}

impl FrameNames {
    /// Adds a module with this `kind` and `path`. Frames with no name are shown as `unknown`.
    pub fn new(kind: ModuleKind, path: &str, unknown: &str, setup: &mut Setup) -> Self {
        let table = FIRST_TABLE + setup.name_tables;
        setup.name_tables += 1;
        let module = setup.writer.add_module(Module { kind, path: path.to_owned(), build_id: Vec::new() });
        Self {
            module,
            table,
            unknown: Name::plain(unknown),
            names: VecDeque::new(),
            first: 1,
            has_lost_names: false,
            renamed: Vec::new(),
            encoder: None,
        }
    }

    pub fn unknown(&self) -> Frame {
        Frame { module: self.module, address: 0 }
    }

    /// Whether the name of a frame from [`Self::add`] is still in the table.
    pub fn holds(&self, frame: Frame) -> bool {
        frame.address >= self.first
    }

    /// `None` for a frame that is not in this table.
    pub fn get(&self, frame: Frame) -> Option<&Name> {
        let entry = self.names.get(frame.address.checked_sub(self.first)? as usize)?;
        (frame.module == self.module).then_some(&entry.0)
    }

    fn entry(&mut self, address: u64) -> Option<&mut (Name, Option<u32>)> {
        self.names.get_mut(address.checked_sub(self.first)? as usize)
    }

    /// A frame with no name is shown as unknown until it is renamed.
    pub fn add(&mut self, name: Option<Name>) -> Frame {
        self.names.push_back((name.unwrap_or_else(|| self.unknown.clone()), None));
        Frame { module: self.module, address: self.first + self.names.len() as u64 - 1 }
    }

    /// Segments that have ended keep the old name.
    pub fn rename(&mut self, frame: Frame, name: Name) {
        if let Some(entry) = self.entry(frame.address) {
            entry.0 = name;
            self.renamed.push(frame.address);
        }
    }

    /// Forgets the oldest frames if there are too many, and says whether it did. Call it after [`Self::seal`].
    pub fn make_room(&mut self) -> bool {
        let is_full = self.names.len() > MAX_FRAMES;
        if is_full {
            self.first += self.names.drain(..self.names.len() - MAX_FRAMES / 2).len() as u64;
        }
        is_full
    }

    pub fn loss_note(&self) -> Option<Note> {
        let text = "Some frames of interpreted or generated code have no names: over 500,000 places in that code \
                    were sampled, and the oldest were forgotten.";
        self.has_lost_names.then(|| Note { doubt: Doubt::Detail, text: text.to_owned() })
    }

    /// The names that `flushed` needs, and those that have changed in its segment.
    pub fn seal(&mut self, flushed: &Flushed) -> Vec<SealedChunk> {
        let segment = flushed.segment;
        let mut addresses = std::mem::take(&mut self.renamed);
        addresses.retain(|address| self.entry(*address).is_some_and(|entry| entry.1 == Some(segment)));
        addresses
            .extend(flushed.new_frames.iter().filter(|new| new.module == self.module).map(|new| new.address));
        self.encoder.take_if(|(own, _)| *own != segment);
        let seal = |addresses: &[u64]| {
            let mut names = ModuleNames { module: self.module, ..ModuleNames::default() };
            for &address in addresses {
                let name = self.entry(address).map(|(name, used_in)| {
                    *used_in = Some(segment);
                    name.clone()
                });
                self.has_lost_names |= name.is_none() && address != 0;
                let Name { function, owner, file, line } = name.unwrap_or_else(|| self.unknown.clone());
                names.symbols.push(Symbol { start: address, size: 1, name: Some(function), owner });
                names.lines.push(AddressLines {
                    address,
                    frames: vec![SourceFrame { function: None, file, line, ..Default::default() }],
                });
            }
            self.encoder
                .get_or_insert_with(|| (segment, NamesEncoder::new(segment, self.table)))
                .1
                .seal(&[names])
        };
        addresses.chunks(CHUNK_NAMES).map(seal).collect()
    }
}
