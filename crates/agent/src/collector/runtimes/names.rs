//! The names of frames that no file describes. Such a frame's address is its number here.

use std::sync::Arc;

use farprof_wire::{
    AddressLines, Flushed, Frame, Module, ModuleId, ModuleKind, ModuleNames, NamesEncoder, ResultWriter,
    SealedChunk, SourceFrame, Symbol,
};

/// About 30 MB. Later places share the first frame.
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

pub struct NameBook {
    module: ModuleId,
    table: u8,
    /// Each with the last segment that used it.
    names: Vec<(Name, Option<u32>)>,
    renamed: Vec<u64>,
    encoder: Option<(u32, NamesEncoder)>,
}

impl NameBook {
    /// `table` is as for [`NamesEncoder::new`].
    pub fn new(kind: ModuleKind, path: &str, unknown: &str, table: u8, writer: &mut ResultWriter) -> Self {
        let module = writer.add_module(Module { kind, path: path.to_owned(), build_id: Vec::new() });
        Self { module, table, names: vec![(Name::plain(unknown), None)], renamed: Vec::new(), encoder: None }
    }

    pub fn unknown(&self) -> Frame {
        Frame { module: self.module, address: 0 }
    }

    pub fn is_full(&self) -> bool {
        self.names.len() >= MAX_FRAMES
    }

    /// A frame with no name is shown as unknown until it is renamed.
    pub fn add(&mut self, name: Option<Name>) -> Frame {
        if self.is_full() {
            return self.unknown();
        }
        self.names.push((name.unwrap_or_else(|| self.names[0].0.clone()), None));
        Frame { module: self.module, address: self.names.len() as u64 - 1 }
    }

    /// Segments that have ended keep the old name.
    pub fn rename(&mut self, frame: Frame, name: Name) {
        if frame != self.unknown() {
            self.names[frame.address as usize].0 = name;
            self.renamed.push(frame.address);
        }
    }

    /// The names that `flushed` needs, and those that have changed in its segment.
    pub fn seal(&mut self, flushed: &Flushed) -> Vec<SealedChunk> {
        let segment = flushed.segment;
        let mut addresses = std::mem::take(&mut self.renamed);
        addresses.retain(|address| self.names[*address as usize].1 == Some(segment));
        addresses
            .extend(flushed.new_frames.iter().filter(|new| new.module == self.module).map(|new| new.address));
        self.encoder.take_if(|(own, _)| *own != segment);
        let seal = |addresses: &[u64]| {
            let mut names = ModuleNames { module: self.module, ..ModuleNames::default() };
            for &address in addresses {
                let entry = &mut self.names[address as usize];
                entry.1 = Some(segment);
                let Name { function, owner, file, line } = entry.0.clone();
                names.symbols.push(Symbol { start: address, size: 1, name: Some(function), owner });
                names.lines.push(AddressLines {
                    address,
                    frames: vec![SourceFrame { function: None, file, line, start_line: 0 }],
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
