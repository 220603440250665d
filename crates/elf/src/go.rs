//! The table that Go's runtime keeps for its own tracebacks, from Go 1.18 on. Stripping leaves it.

use std::ops::Range;
use std::sync::Arc;

use crate::{Elf, ElfAddr, Machine};

const GO_1_18: u32 = 0xffff_fff0;
const GO_1_20: u32 = 0xffff_fff1;
const MAX_INLINE_DEPTH: usize = 256;
const MAX_CLOSURES: usize = 16;

/// The words of `moduledata` at which its `gofunc` and `textsectmap` lie, in Go 1.18, 1.20, 1.26 and
/// 1.27. The table's magic number does not tell the last three apart.
const MODULE_LAYOUTS: [(usize, usize); 4] = [(38, 39), (40, 41), (40, 42), (43, 45)];

// The header's offsets of each part.
const NAMES: usize = 32;
const UNITS: usize = 40;
const FILES: usize = 48;
const VALUES: usize = 56;
const FUNCTIONS: usize = 64;

// In a function's record.
const NAME: usize = 4;
const FRAME_SIZES: usize = 16;
const FILE_NUMBERS: usize = 20;
const LINE_NUMBERS: usize = 24;
const VALUE_TABLES: usize = 28;
const UNIT: usize = 32;
const START_LINE: usize = 36;
const INLINE_INDEXES: usize = 2;
const INLINE_TREE: usize = 3;

#[derive(Clone)]
pub struct GoTable {
    elf: Arc<Elf>,
    /// From its header to the end of its segment.
    bytes: Range<usize>,
    is_1_18: bool,
    /// What functions' addresses count from, and what their data's do if the layout is known.
    text: u64,
    function_data: Option<u64>,
}

pub struct GoFunction<'a> {
    table: &'a GoTable,
    record: &'a [u8],
    pub range: Range<u64>,
}

/// A function and a place in it.
pub struct GoFrame<'a> {
    pub function: &'a [u8],
    pub file: Option<&'a [u8]>,
    pub line: u32,
    /// The line of the `func` keyword. Zero before Go 1.20.
    pub start_line: u32,
}

fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    bytes.get(offset..)?.first_chunk().map(|bytes| u32::from_le_bytes(*bytes))
}

fn u64_at(bytes: &[u8], offset: usize) -> Option<u64> {
    bytes.get(offset..)?.first_chunk().map(|bytes| u64::from_le_bytes(*bytes))
}

fn take_varint(bytes: &mut &[u8]) -> Option<u32> {
    let (number, rest) = bytes.split_at(bytes.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1);
    *bytes = rest;
    Some(number.iter().rfold(0, |number, byte| number << 7 | u32::from(byte & 0x7f)))
}

/// Whether the slice at `offset` lists sections of code, each with its offset, end and address.
fn is_text_section_map(elf: &Elf, module: &[u8], offset: usize, text: u64) -> Option<bool> {
    let first = elf.bytes_from(ElfAddr(u64_at(module, offset)?))?;
    let (length, capacity) = (u64_at(module, offset + 8)?, u64_at(module, offset + 16)?);
    Some(length > 0 && length == capacity && u64_at(first, 0)? == 0 && u64_at(first, 16)? == text)
}

impl Elf {
    /// Whether it has Go's runtime, for an architecture that can be unwound.
    pub fn is_go(&self) -> bool {
        self.machine.is_64_bit() && self.section(".go.buildinfo").is_some()
    }
}

impl GoTable {
    /// Looks for the runtime's description of the module, since not every linker gives the table a
    /// section. That starts with the addresses of the table and of the names after its header.
    pub fn find(elf: &Arc<Elf>) -> Option<Self> {
        elf.is_go().then_some(())?;
        let described_at = |module: &[u8]| {
            let header = u64_at(module, 0)?;
            let names =
                u64_at(module, 8)?.checked_sub(header).filter(|offset| (72..=128).contains(offset))?;
            let bytes = elf.range_from(ElfAddr(header))?;
            let table = &elf.bytes()[bytes.clone()];
            let magic = u32_at(table, 0).filter(|magic| [GO_1_18, GO_1_20].contains(magic))?;
            (u64_at(table, NAMES)? == names).then_some(())?;
            let is_1_18 = magic == GO_1_18;
            let text = u64_at(module, 22 * 8)?;
            let function_data = MODULE_LAYOUTS
                .into_iter()
                .find(|(_, sections)| is_text_section_map(elf, module, sections * 8, text) == Some(true))
                .and_then(|(function_data, _)| u64_at(module, function_data * 8));
            Some(Self { elf: elf.clone(), bytes, is_1_18, text, function_data })
        };
        elf.segments.iter().rev().filter(|segment| !segment.executable).find_map(|segment| {
            let data = elf.bytes_from(ElfAddr(segment.address.0.checked_next_multiple_of(8)?))?;
            (0..data.len()).step_by(8).find_map(|offset| described_at(&data[offset..]))
        })
    }

    /// If not, as for a later release of Go, functions have names and frame sizes but no [`GoFunction::frames`].
    pub fn has_known_layout(&self) -> bool {
        self.function_data.is_some()
    }

    fn part(&self, which: usize, offset: u32) -> Option<&[u8]> {
        let table = &self.elf.bytes()[self.bytes.clone()];
        table.get(usize::try_from(u64_at(table, which)?).ok()?..)?.get(offset as usize..)
    }

    fn text_in(&self, which: usize, offset: u32) -> Option<&[u8]> {
        Some(std::ffi::CStr::from_bytes_until_nul(self.part(which, offset)?).ok()?.to_bytes())
    }

    pub fn function(&self, address: u64) -> Option<GoFunction<'_>> {
        let count = u32_at(&self.elf.bytes()[self.bytes.clone()], 8)? as usize;
        // Each function's start and the offset of its record, then the end of the last.
        let entries = self.part(FUNCTIONS, 0)?.as_chunks::<8>().0.get(..=count)?;
        let start = |entry: &[u8; 8]| self.text.wrapping_add(u64::from_le_bytes(*entry) & 0xffff_ffff);
        let next = entries.partition_point(|entry| start(entry) <= address);
        let (entry, end) = (&entries[next.checked_sub(1)?], start(entries.get(next)?));
        let function = GoFunction {
            table: self,
            record: self.part(FUNCTIONS, u32_at(entry, 4)?)?,
            range: start(entry)..end,
        };
        // C code that is linked in is listed with no tables.
        (function.range.contains(&address) && u32_at(function.record, FRAME_SIZES)? != 0).then_some(function)
    }
}

impl<'a> GoFunction<'a> {
    pub fn name(&self) -> Option<&'a [u8]> {
        self.table.text_in(NAMES, u32_at(self.record, NAME)?)
    }

    /// Where its flags are. They end the fixed part, with the number of its data.
    fn flags_word(&self) -> usize {
        if self.table.is_1_18 { 36 } else { 40 }
    }

    fn has_flag(&self, flag: u8) -> bool {
        self.record.get(self.flags_word() + 1).is_some_and(|flags| flags & flag != 0)
    }

    /// Whether tracebacks end with it.
    pub fn is_outermost(&self) -> bool {
        self.has_flag(1)
    }

    /// Whether it may have left its caller's stack for another.
    pub fn switches_stacks(&self) -> bool {
        self.has_flag(2)
    }

    /// Up to Go 1.20, a goroutine that is in C returns to the very start of a stub. So the address
    /// of that "call" is the last of whatever comes before.
    pub fn precedes_switch_stub(&self, address: u64) -> bool {
        let next = || self.table.function(self.range.end)?.name();
        let is_affected = match self.table.elf.machine {
            Machine::X86_64 => true,
            Machine::Aarch64 | Machine::X86 | Machine::Arm | Machine::Riscv64 | Machine::Other => false,
        };
        is_affected
            && address.wrapping_add(1) == self.range.end
            && next() == Some(b"runtime.systemstack_switch")
    }

    /// The function in which this closure is written. The linker puts it shortly before.
    pub fn enclosing(&self) -> Option<Self> {
        let name = self.name()?;
        let outer = &name[..name.windows(5).rposition(|part| part == b".func")?];
        let before = |function: &Self| self.table.function(function.range.start.checked_sub(1)?);
        std::iter::successors(before(self), before)
            .take(MAX_CLOSURES)
            .find(|function| function.name() == Some(outer))
    }

    /// How far the stack pointer is below where it was on entry.
    pub fn frame_size(&self, address: u64) -> Option<u32> {
        self.value(FRAME_SIZES, address)
    }

    /// The addresses at which its line or its inlined frames may change.
    pub fn line_starts(&self) -> Vec<u64> {
        let fields = [FILE_NUMBERS, LINE_NUMBERS].into_iter().chain(self.inline_indexes());
        let ends = fields.filter_map(|field| self.runs(field)).flatten().map(|(end, _)| end);
        ends.chain([self.range.start]).filter(|start| self.range.contains(start)).collect()
    }

    /// The table whose offset is at `field`: each value, with the address at which it ends.
    fn runs(&self, field: usize) -> Option<impl Iterator<Item = (u64, i32)>> {
        let mut steps = self.table.part(VALUES, u32_at(self.record, field).filter(|offset| *offset != 0)?)?;
        let unit = match self.table.elf.machine {
            Machine::X86_64 => 1,
            Machine::Aarch64 => 4,
            Machine::X86 | Machine::Arm | Machine::Riscv64 | Machine::Other => return None,
        };
        let (mut value, mut end) = (-1i32, self.range.start);
        Some(std::iter::from_fn(move || {
            (end < self.range.end).then_some(())?;
            let step = take_varint(&mut steps).filter(|step| *step != 0 || end == self.range.start)?;
            value = value.wrapping_add((step >> 1) as i32 ^ -((step & 1) as i32));
            end =
                end.checked_add(u64::from(take_varint(&mut steps).filter(|length| *length != 0)?) * unit)?;
            Some((end, value))
        }))
    }

    fn value(&self, field: usize, address: u64) -> Option<u32> {
        self.runs(field)?.find(|(end, _)| *end > address)?.1.try_into().ok()
    }

    /// The field of the table that says which inlined call an address is in.
    fn inline_indexes(&self) -> Option<usize> {
        let has_table = u32_at(self.record, VALUE_TABLES)? as usize > INLINE_INDEXES;
        has_table.then_some(self.flags_word() + 4 + 4 * INLINE_INDEXES)
    }

    fn start_line(&self, record: &[u8], field: usize) -> u32 {
        if self.table.is_1_18 { 0 } else { u32_at(record, field).unwrap_or(0) }
    }

    /// The name and start line of the innermost function inlined at `address`, and an address of the call to it.
    fn inlined_at(&self, address: u64) -> Option<(&'a [u8], u32, u64)> {
        let (tables, first) = (u32_at(self.record, VALUE_TABLES)? as usize, self.flags_word() + 4);
        (usize::from(*self.record.get(first - 1)?) > INLINE_TREE).then_some(())?;
        let index = self.value(self.inline_indexes()?, address)? as usize;
        let tree =
            u32_at(self.record, first + 4 * (tables + INLINE_TREE)).filter(|offset| *offset != u32::MAX)?;
        let tree = self.table.elf.bytes_from(ElfAddr(self.table.function_data?.checked_add(tree.into())?))?;
        let name = if self.table.is_1_18 { 20 * index + 12 } else { 16 * index + 4 };
        let call = self
            .range
            .start
            .checked_add(u32_at(tree, name + 4)?.into())
            .filter(|call| self.range.contains(call))?;
        Some((self.table.text_in(NAMES, u32_at(tree, name)?)?, self.start_line(tree, name + 8), call))
    }

    fn file(&self, address: u64) -> Option<&'a [u8]> {
        let number = u32_at(self.record, UNIT)?.checked_add(self.value(FILE_NUMBERS, address)?)?;
        self.table.text_in(FILES, u32_at(self.table.part(UNITS, number.checked_mul(4)?)?, 0)?)
    }

    /// This function, then each that is inlined into the one before.
    pub fn frames(&self, mut address: u64) -> Option<Vec<GoFrame<'a>>> {
        self.table.has_known_layout().then_some(())?;
        let mut frames = Vec::new();
        while frames.len() < MAX_INLINE_DEPTH {
            let (file, line) = (self.file(address), self.value(LINE_NUMBERS, address)?);
            let Some((function, start_line, call)) = self.inlined_at(address) else {
                let start_line = self.start_line(self.record, START_LINE);
                frames.push(GoFrame { function: self.name()?, file, line, start_line });
                frames.reverse();
                return Some(frames);
            };
            frames.push(GoFrame { function, file, line, start_line });
            address = call;
        }
        None
    }
}
