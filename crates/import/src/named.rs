//! Frames that come with their names, and have no address of their own.

use std::collections::BTreeMap;

use farprof_wire::*;

/// The names of binaries take table 0, and `finalize` takes 1.
const NAMES_TABLE: u8 = 2;
const CHUNK_NAMES: usize = 16 << 10;

#[derive(Default)]
pub struct NamedFrames {
    /// A frame's address is its index here.
    frames: Vec<Vec<SourceFrame>>,
    levels: BTreeMap<ModuleId, SymbolLevel>,
}

impl NamedFrames {
    pub fn add_module(&mut self, path: &str, build_id: Vec<u8>, writer: &mut ResultWriter) -> ModuleId {
        let id = writer.add_module(Module { kind: ModuleKind::Named, path: path.to_owned(), build_id });
        self.levels.insert(id, SymbolLevel::Symbols);
        id
    }

    /// `functions` has the outermost first.
    pub fn add(&mut self, module: ModuleId, functions: Vec<SourceFrame>) -> Frame {
        if functions.iter().any(|function| function.line > 0) {
            self.levels.insert(module, SymbolLevel::Lines);
        }
        self.frames.push(functions);
        Frame { module, address: self.frames.len() as u64 - 1 }
    }

    /// The names of those of a whole segment's frames that were made here.
    pub fn name(&self, flushed: &Flushed) -> Vec<SealedChunk> {
        let mut frames = flushed.new_frames.clone();
        frames.retain(|frame| self.levels.contains_key(&frame.module));
        frames.sort_unstable();
        let (mut encoder, mut chunks) = (NamesEncoder::new(flushed.segment, NAMES_TABLE), Vec::new());
        for frames in frames.chunk_by(|a, b| a.module == b.module) {
            let (module, mut names) = (frames[0].module, 0);
            let has_room = |_: &Frame, next: &Frame| {
                names += self.frames[next.address as usize].iter().map(SourceFrame::bulk).sum::<usize>();
                names < CHUNK_NAMES || std::mem::take(&mut names) == 0
            };
            for some in frames.chunk_by(has_room) {
                let lines = some.iter().map(|&Frame { address, .. }| AddressLines {
                    address,
                    frames: self.frames[address as usize].clone(),
                });
                chunks.push(encoder.seal(&[ModuleNames {
                    module,
                    symbols: Vec::new(),
                    lines: lines.collect(),
                }]));
            }
            let status = SymbolStatus { level: self.levels[&module], ..SymbolStatus::default() };
            chunks.push(Record::seal(flushed.segment, &[Record::SymbolStatus(module, status)]));
        }
        chunks
    }
}
