//! Names and lines for the addresses of a segment.
//!
//! Function names are stored as the symbol table spells them, and readers demangle them.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::columns::{ColumnPacker, ColumnUnpacker, Cursor, put_column, put_number, put_step};
use crate::{ChunkKind, FormatError, ModuleId, SealedChunk};

/// Longer names and paths are cut to this.
pub const MAX_NAME_BYTES: usize = 1 << 14;
pub const MAX_INLINE_DEPTH: usize = 1 << 10;
/// Shared frames cost almost no bytes, so a payload's size does not bound them.
const MAX_CHUNK_ITEMS: usize = 1 << 22;
const MALFORMED: FormatError = FormatError::Malformed("names");

/// Joins the symbols of functions that share one body, in a [`Symbol::name`]. An empty last one stands
/// for more.
pub const FOLDED_SEPARATOR: char = '\x1f';

/// If `symbol` is the body of an OpenMP construct, which GCC, Clang and Flang make a function of its own,
/// the symbol of the function that it was written in. That is empty up to Clang 16.
pub fn without_outlining(symbol: &str) -> Option<&str> {
    let marks =
        ["._omp_fn.", "._omp_cpyfn.", "..omp_par", ".omp_outlined", ".omp_task_entry.", ".omp.reduction."];
    let is_marked = |at: &usize| marks.iter().any(|mark| symbol[*at..].starts_with(mark));
    symbol.match_indices('.').map(|(at, _)| at).find(is_marked).map(|at| &symbol[..at])
}

/// Later names replace earlier ones for the same addresses.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ModuleNames {
    pub module: ModuleId,
    /// Each function that holds a sampled address, once in a segment. Smallest when sorted.
    pub symbols: Vec<Symbol>,
    /// For the addresses that have debug data. Smallest when sorted.
    pub lines: Vec<AddressLines>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Symbol {
    pub start: u64,
    pub size: u64,
    /// `None` when only the bounds are known. Readers then show `module+0xSTART`.
    pub name: Option<Arc<str>>,
    /// The kernel module or BPF program that it belongs to, shown in place of the module.
    pub owner: Option<Arc<str>>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct AddressLines {
    pub address: u64,
    /// The function that holds the address, then each function inlined into the one before.
    pub frames: Vec<SourceFrame>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct SourceFrame {
    /// `None` in the first frame means the symbol's name.
    pub function: Option<Arc<str>>,
    pub file: Option<Arc<str>>,
    /// Zero when it is not known.
    pub line: u32,
    /// The line where the function is declared, or zero. Profile-guided builds need it.
    pub start_line: u32,
    /// Tells apart the basic blocks of one line, for the same builds.
    pub discriminator: u32,
}

impl SourceFrame {
    /// How many names it counts as, in a call to [`NamesEncoder::seal`].
    pub fn bulk(&self) -> usize {
        bulk_of([&self.function, &self.file])
    }
}

impl Symbol {
    /// As [`SourceFrame::bulk`].
    pub fn bulk(&self) -> usize {
        bulk_of([&self.name, &self.owner])
    }
}

fn bulk_of(texts: [&Option<Arc<str>>; 2]) -> usize {
    1 + texts.into_iter().flatten().map(|text| text.len().min(MAX_NAME_BYTES)).sum::<usize>() / 512
}

/// What tells a file's build from any other, so that its debug data can be found later.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Identity {
    /// The loadable kernel module that this describes, as in [`Symbol::owner`].
    pub owner: Option<String>,
    pub build_id: Vec<u8>,
    /// The name and CRC of the debug file.
    pub debug_link: Option<(String, u32)>,
    /// The CRC of the code, for a file with no build-id.
    pub code_crc: Option<u32>,
}

/// Some lines of a source file, and what is known of the version that was compiled.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SourceSpan {
    pub path: String,
    pub first_line: u32,
    pub last_line: u32,
    pub md5: Option<[u8; 16]>,
    /// When the program's file was written, in seconds since 1970.
    pub built: Option<u64>,
}

const NO_TEXT: u64 = 0;
const NEW_TEXT: u64 = 1;
const FIRST_TEXT: u64 = 2;

/// Encodes names for one segment, sending each text once. Its chunks must be stored in order.
pub struct NamesEncoder {
    segment: u32,
    table: u8,
    texts: FxHashMap<Arc<str>, u32>,
    /// A second's new names are too few to compress well alone.
    stream: ColumnPacker,
}

impl NamesEncoder {
    /// `table` tells apart the encoders that write to one segment at the same time. A new
    /// encoder may take the number of one that has finished.
    pub fn new(segment: u32, table: u8) -> Self {
        Self { segment, table, texts: FxHashMap::default(), stream: ColumnPacker::default() }
    }

    /// Packs names into a chunk of source 0. Keep a call under about 50,000 names, by their bulk.
    pub fn seal(&mut self, names: &[ModuleNames]) -> SealedChunk {
        let mut out = Vec::new();
        put_number(&mut out, self.table.into());
        put_number(&mut out, self.texts.len() as u64);

        let mut columns: [Vec<u8>; 6] = Default::default();
        let [texts, counts, addresses, sizes, references, lines] = &mut columns;
        let mut optional: [Vec<u8>; 2] = Default::default();
        let mut put_text = |text: &Option<Arc<str>>| {
            let Some(text) = text else { return put_number(references, NO_TEXT) };
            if let Some(id) = self.texts.get(text) {
                return put_number(references, FIRST_TEXT + u64::from(*id));
            }
            self.texts.insert(text.clone(), self.texts.len() as u32);
            put_number(references, NEW_TEXT);
            let kept = &text[..text.floor_char_boundary(MAX_NAME_BYTES)];
            put_number(texts, kept.len() as u64);
            texts.extend(kept.as_bytes());
        };
        for module in names {
            for count in [module.module.0 as usize, module.symbols.len(), module.lines.len()] {
                put_number(counts, count as u64);
            }
            let mut address = 0;
            for symbol in &module.symbols {
                put_step(addresses, std::mem::replace(&mut address, symbol.start), symbol.start);
                put_number(sizes, symbol.size);
                put_text(&symbol.name);
                put_text(&symbol.owner);
            }
            // Neighbouring addresses share their outer frames.
            let mut previous: &[SourceFrame] = &[];
            for entry in &module.lines {
                put_step(addresses, std::mem::replace(&mut address, entry.address), entry.address);
                let frames = &entry.frames[..entry.frames.len().min(MAX_INLINE_DEPTH)];
                let shared = frames.iter().zip(previous).take_while(|(new, old)| new == old).count();
                put_number(counts, shared as u64);
                put_number(counts, (frames.len() - shared) as u64);
                for frame in &frames[shared..] {
                    put_text(&frame.function);
                    put_text(&frame.file);
                    put_number(lines, frame.line.into());
                    put_number(&mut optional[0], frame.start_line.into());
                    put_number(&mut optional[1], frame.discriminator.into());
                }
                previous = frames;
            }
        }
        self.stream.put(&mut out, &columns[0]);
        for column in &columns[1..] {
            put_column(&mut out, column);
        }
        // The last columns are optional, since many modules have nothing for them.
        let needed = optional.iter().rposition(|column| column.iter().any(|byte| *byte != 0));
        for column in &optional[..needed.map_or(0, |last| last + 1)] {
            put_column(&mut out, column);
        }
        SealedChunk::new(ChunkKind::Names, 0, self.segment, &out)
    }
}

#[derive(Debug, Default)]
pub(crate) struct NamesDecoder {
    tables: FxHashMap<u8, (Vec<Arc<str>>, ColumnUnpacker)>,
}

impl NamesDecoder {
    /// Also counts their symbols, addresses and frames.
    pub fn decode(&mut self, payload: &[u8]) -> Result<(Vec<ModuleNames>, usize), FormatError> {
        let mut cursor = Cursor(payload);
        let number = cursor.number()?.try_into().map_err(|_| MALFORMED)?;
        let (table, stream) = self.tables.entry(number).or_default();
        match cursor.number()? {
            0 => (*table, *stream) = Default::default(),
            known if known == table.len() as u64 => {}
            _ => return Err(MALFORMED),
        }
        let mut columns: [Vec<u8>; 6] = Default::default();
        columns[0] = stream.take(cursor.packed_column()?)?;
        for column in &mut columns[1..] {
            *column = cursor.column()?;
        }
        let [mut texts, mut counts, mut addresses, mut sizes, mut references, mut lines] =
            columns.each_ref().map(|column| Cursor(column));
        let mut optional = || (!cursor.0.is_empty()).then(|| cursor.column()).transpose();
        let optional = [optional()?, optional()?];
        let [mut start_lines, mut discriminators] =
            optional.each_ref().map(|column| column.as_deref().map(Cursor));
        let mut text = || match references.number()? {
            NO_TEXT => Ok(None),
            NEW_TEXT => {
                let length = texts.number()?;
                table.push(String::from_utf8_lossy(texts.bytes(length)?).into());
                Ok(table.last().cloned())
            }
            known => table.get((known - FIRST_TEXT) as usize).cloned().map(Some).ok_or(MALFORMED),
        };
        let mut items = 0;
        let mut spend = |more: usize| {
            items += more;
            if items <= MAX_CHUNK_ITEMS {
                Ok(())
            } else {
                Err(FormatError::OverLimit("the names in a chunk"))
            }
        };

        let mut names = Vec::new();
        while !counts.0.is_empty() {
            let mut module = ModuleNames { module: ModuleId(counts.small_number()?), ..Default::default() };
            let (symbols, entries) = (counts.small_number()? as usize, counts.small_number()? as usize);
            spend(1 + symbols + entries)?;
            let mut address = 0;
            for _ in 0..symbols {
                address = addresses.step(address)?;
                module.symbols.push(Symbol {
                    start: address,
                    size: sizes.number()?,
                    name: text()?,
                    owner: text()?,
                });
            }
            for _ in 0..entries {
                address = addresses.step(address)?;
                let (shared, new) = (counts.small_number()? as usize, counts.small_number()? as usize);
                spend(Some(shared + new).filter(|depth| *depth <= MAX_INLINE_DEPTH).ok_or(MALFORMED)?)?;
                let previous = module.lines.last().map_or(&[][..], |entry| &entry.frames);
                let mut frames = previous.get(..shared).ok_or(MALFORMED)?.to_vec();
                for _ in 0..new {
                    frames.push(SourceFrame {
                        function: text()?,
                        file: text()?,
                        line: lines.small_number()?,
                        start_line: start_lines.as_mut().map_or(Ok(0), Cursor::small_number)?,
                        discriminator: discriminators.as_mut().map_or(Ok(0), Cursor::small_number)?,
                    });
                }
                module.lines.push(AddressLines { address, frames });
            }
            names.push(module);
        }
        Ok((names, items))
    }
}
