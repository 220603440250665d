//! The code objects of one process, read while it runs.
//!
//! Any address may be stale, and a code object's may have been reused, so each is checked before use.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use farprof_lanes::python::{LENGTH, Layout};
use farprof_sys::memory::read_process;
use farprof_wire::{Frame, SourceSpan};
use rustc_hash::FxHashMap;

use super::super::names::{Name, NameBook};
use super::lines;

// In every object, in `bytes` and in `str`.
const TYPE: usize = 8;
const BYTES_DATA: u64 = 32;
const STRING_STATE: usize = 32;

const HEADER_BYTES: usize = 144;
const MAX_CHARACTERS: u64 = 4 << 10;
const MAX_BYTES: u64 = 16 << 20;
const MAX_CODES: usize = 1 << 16;
const MAX_SOURCE_LINES: u32 = 1000;
const PAGE: u64 = 4096;

pub fn read<const N: usize>(tid: u32, address: u64) -> Option<[u8; N]> {
    let mut bytes = [0; N];
    (address >= PAGE && read_process(tid, address, &mut bytes).ok()? == N).then_some(bytes)
}

pub fn read_word(tid: u32, address: u64) -> Option<u64> {
    read(tid, address).map(u64::from_le_bytes)
}

/// Zero past the end.
pub fn word_at(bytes: &[u8], offset: usize) -> u64 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |word| u64::from_le_bytes(*word))
}

fn read_vec(tid: u32, address: u64, length: u64) -> Option<Vec<u8>> {
    let mut bytes = vec![0; (length <= MAX_BYTES).then_some(length as usize)?];
    (read_process(tid, address, &mut bytes).ok()? == bytes.len()).then_some(bytes)
}

/// Gives equal places one frame, whatever process or code object they are in.
pub struct Names {
    pub book: NameBook,
    pub frames: FxHashMap<Name, Frame>,
}

pub struct Code {
    pub address: u64,
    pub bytecode: Range<u64>,
    fingerprint: u64,
    /// With the line of its definition.
    name: Name,
    lines: Vec<Line>,
    /// How many stacks have had it innermost. `None` once it is hot.
    samples: Cell<Option<u64>>,
}

/// A run of bytecode that is all of one line.
struct Line {
    end: u32,
    number: u32,
    frame: Cell<Option<Frame>>,
}

impl Code {
    /// Counts a sample. Gives its source when it first has `enough` of them.
    pub fn count(&self, enough: u64) -> Option<SourceSpan> {
        let samples = self.samples.get()? + 1;
        self.samples.set((samples < enough).then_some(samples));
        let path = self.name.file.as_ref().filter(|file| samples >= enough && file.starts_with('/'))?;
        let (first_line, last) = (self.name.line, self.lines.iter().map(|line| line.number).max()?);
        let last_line = last.clamp(first_line, first_line.saturating_add(MAX_SOURCE_LINES));
        Some(SourceSpan { path: path.to_string(), first_line, last_line, md5: None, built: None })
    }

    /// Where a frame's `instruction` is in the bytecode, if it is.
    pub fn offset_of(&self, instruction: u64, layout: &Layout) -> Option<u32> {
        let offset = match layout.minor {
            ..=9 => instruction,
            10 => instruction.wrapping_mul(2),
            _ => instruction.wrapping_sub(self.bytecode.start),
        } as i64;
        // A frame that has not started is one instruction before its first.
        (-2..(self.bytecode.end - self.bytecode.start) as i64)
            .contains(&offset)
            .then_some(offset.max(0) as u32)
    }

    /// `None` for the interpreter's own stubs, which have no source.
    pub fn frame(&self, offset: u32, names: &mut Names) -> Option<Frame> {
        let run = self.lines.partition_point(|line| line.end <= offset);
        let Line { number, frame: known, .. } =
            self.lines.get(run).or(self.lines.last()).filter(|_| self.name.line > 0)?;
        if known.get().is_none() {
            let name = Name { line: *number, ..self.name.clone() };
            let frame =
                names.frames.get(&name).copied().unwrap_or_else(|| names.book.add(Some(name.clone())));
            if !names.book.is_full() {
                names.frames.insert(name, frame);
            }
            known.set(Some(frame));
        }
        known.get()
    }
}

pub struct Codes {
    pub layout: Layout,
    code_type: u64,
    by_address: FxHashMap<u64, Rc<Code>>,
    by_bytecode: BTreeMap<u64, Rc<Code>>,
}

impl Codes {
    pub fn new(layout: Layout, code_type: u64) -> Self {
        Self { layout, code_type, by_address: FxHashMap::default(), by_bytecode: BTreeMap::new() }
    }

    /// The code object that was last seen to have `pointer` in its bytecode.
    pub fn holding(&self, pointer: u64) -> Option<&Rc<Code>> {
        let (_, code) = self.by_bytecode.range(..=pointer).next_back()?;
        (pointer < code.bytecode.end).then_some(code)
    }

    /// Whether `code` is still at its address. If that can no longer be read, nothing has replaced it.
    pub fn is_current(&mut self, tid: u32, code: &Rc<Code>) -> bool {
        let Some(header) = read(tid, code.address) else { return true };
        let is_current =
            self.with_header(tid, code.address, &header).is_some_and(|now| Rc::ptr_eq(&now, code));
        if !is_current && self.holding(code.bytecode.start).is_some_and(|known| Rc::ptr_eq(known, code)) {
            self.by_bytecode.remove(&code.bytecode.start);
            self.by_address.remove(&code.address);
        }
        is_current
    }

    pub fn at(&mut self, tid: u32, address: u64) -> Option<Rc<Code>> {
        self.with_header(tid, address, &read(tid, address)?)
    }

    fn known(&self, address: u64, fingerprint: u64) -> Option<Rc<Code>> {
        self.by_address.get(&address).filter(|known| known.fingerprint == fingerprint).cloned()
    }

    pub fn with_fingerprint(&mut self, tid: u32, address: u64, fingerprint: u64) -> Option<Rc<Code>> {
        self.known(address, fingerprint)
            .or_else(|| self.at(tid, address).filter(|code| code.fingerprint == fingerprint))
    }

    /// Learns the code object that lies around `pointer`, if it starts not long before.
    pub fn look_around(&mut self, tid: u32, pointer: u64) -> Option<Rc<Code>> {
        let end = pointer & !7;
        let starts = [end.checked_sub(PAGE)?, end & !(PAGE - 1)];
        let (start, bytes) =
            starts.into_iter().find_map(|start| Some((start, read_vec(tid, start, end - start)?)))?;
        let index =
            bytes.as_chunks().0.iter().rposition(|word| u64::from_le_bytes(*word) == self.code_type)?;
        self.at(tid, (start + 8 * index as u64).checked_sub(TYPE as u64)?)
    }

    fn with_header(&mut self, tid: u32, address: u64, header: &[u8; HEADER_BYTES]) -> Option<Rc<Code>> {
        let (layout, field) = (self.layout, |offset| word_at(header, offset));
        (field(TYPE) == self.code_type).then_some(())?;
        let fingerprint = layout.fingerprint(0, &mut |offset| Some(field(offset as usize)))?;
        if let Some(known) = self.known(address, fingerprint) {
            return Some(known);
        }

        let [name, file, line_table] = [layout.name, layout.file, layout.line_table].map(field);
        let first_line = field(layout.first_line) as u32;
        let data_of =
            |bytes: u64| Some((bytes.checked_add(BYTES_DATA)?, read_word(tid, bytes + LENGTH as u64)?));
        let (start, length) = match layout.is_inlined() {
            true => (address + layout.bytecode as u64, field(LENGTH).checked_mul(2)?),
            false => data_of(field(layout.bytecode))?,
        };
        let (table, table_length) = data_of(line_table).filter(|_| length <= MAX_BYTES)?;
        let lines = lines::decode(layout.minor, &read_vec(tid, table, table_length)?, first_line);
        let (function, file) = (self.text(tid, name)?, self.text(tid, file)?);
        let code = Rc::new(Code {
            address,
            bytecode: start..start.checked_add(length)?,
            fingerprint,
            samples: Cell::new(Some(0)),
            name: Name {
                function,
                owner: Some(module_name(&file).into()),
                file: Some(file),
                line: first_line,
            },
            lines: lines
                .into_iter()
                .map(|(end, number)| Line { end, number, frame: Cell::new(None) })
                .collect(),
        });
        if self.by_address.len() >= MAX_CODES {
            (self.by_address, self.by_bytecode) = Default::default();
        }
        while let Some((_, old)) = self.by_bytecode.range(..code.bytecode.end).next_back()
            && old.bytecode.end > start
        {
            let old = old.clone();
            self.by_address.remove(&old.address);
            self.by_bytecode.remove(&old.bytecode.start);
        }
        self.by_bytecode.insert(start, code.clone());
        self.by_address.insert(address, code.clone());
        Some(code)
    }

    fn text(&self, tid: u32, string: u64) -> Option<Arc<str>> {
        let header: [u8; STRING_STATE + 1] = read(tid, string)?;
        let (state, length) = (header[STRING_STATE], word_at(&header, LENGTH).min(MAX_CHARACTERS));
        let (width, is_compact, is_ascii) = (state >> 2 & 7, state & 32 != 0, state & 64 != 0);
        // A string with no references has been freed.
        (is_compact && matches!(width, 1 | 2 | 4) && word_at(&header, 0) != 0).then_some(())?;
        let start = if is_ascii { self.layout.ascii_text } else { self.layout.wide_text };
        let bytes = read_vec(tid, string + start as u64, length * u64::from(width))?;
        let points = bytes
            .chunks(width.into())
            .map(|unit| unit.iter().rfold(0, |point, byte| point << 8 | u32::from(*byte)));
        Some(points.map(|point| char::from_u32(point).unwrap_or('\u{fffd}')).collect::<String>().into())
    }
}

/// A library's file keeps its package, since many have a `utils.py`.
fn module_name(file: &str) -> &str {
    let in_library =
        ["/site-packages/", "/dist-packages/"].iter().find_map(|library| file.rsplit_once(library));
    let in_standard = || file.rsplit_once("/lib/python3.")?.1.split_once('/');
    let parts = if file.ends_with("/__init__.py") { 1 } else { 0 };
    let short = || file.rmatch_indices('/').nth(parts).map_or(file, |(index, _)| &file[index + 1..]);
    in_library.or_else(in_standard).map_or_else(short, |(_, relative)| relative)
}
