//! Reads all of a binary's code, to find its functions and every place that control may reach.

use std::collections::HashSet;
use std::ops::Range;

use farprof_elf::{Elf, ElfAddr};
use farprof_unwind::{Binary, ElfTables, Rule};

use crate::instruction::{Flow, Operand, sweep};

/// A binary whose functions are spread wider than this is out of any jump's reach.
const MAX_SPAN: u64 = 1 << 30;
const STUB_SECTIONS: [&str; 4] = [".plt", ".plt.got", ".plt.sec", ".iplt"];

/// Sorted addresses. A stripped binary has few or none.
#[derive(Clone, Copy, Default)]
pub struct Symbols<'a> {
    /// Those that calls enter by.
    pub entries: &'a [u64],
    /// All symbols in code, with the pieces that a compiler split from functions.
    pub labels: &'a [u64],
}

/// A set of addresses in the code.
pub(crate) struct Marks {
    start: u64,
    bits: Vec<u64>,
}

impl Marks {
    fn new(span: &Range<u64>) -> Self {
        Self { start: span.start, bits: vec![0; ((span.end - span.start) / 64 + 1) as usize] }
    }

    #[inline]
    pub fn add(&mut self, address: u64) {
        let offset = address.wrapping_sub(self.start);
        if let Some(word) = self.bits.get_mut((offset / 64) as usize) {
            *word |= 1 << (offset % 64);
        }
    }

    pub fn remove(&mut self, range: Range<u64>) {
        for offset in range.map(|address| address.wrapping_sub(self.start)) {
            if let Some(word) = self.bits.get_mut((offset / 64) as usize) {
                *word &= !(1 << (offset % 64));
            }
        }
    }

    /// Nothing is known of addresses beyond the code, so they count as marked.
    pub fn has(&self, address: u64) -> bool {
        let offset = address.wrapping_sub(self.start);
        self.bits.get((offset / 64) as usize).is_none_or(|word| word >> (offset % 64) & 1 != 0)
    }

    pub fn any_in(&self, mut range: Range<u64>) -> bool {
        range.any(|address| self.has(address))
    }
}

/// Code with an unwind entry or a symbol of its own.
pub(crate) struct Piece {
    pub range: Range<u64>,
    /// Reaching its start means a call. Otherwise it is a stub, or a part of some function.
    pub is_function: bool,
    /// Its own code jumps to its start.
    pub loops: bool,
    /// Some of it could not be decoded, so not all of its jumps are known.
    pub is_obscure: bool,
    /// The padding after it, which nothing runs.
    pub padding: Range<u64>,
}

pub(crate) struct Survey<'a> {
    elf: &'a Elf,
    span: Range<u64>,
    /// It is loaded at any address, so no constant in its code is one.
    is_relocatable: bool,
    /// Sorted.
    pub pieces: Vec<Piece>,
    /// Where control may arrive, other than from the instruction before.
    pub targets: Marks,
    /// Bytes that must not be written: code that is read as data, and what is patched already.
    pub reserved: Marks,
    /// The targets of calls and pointers, and those of conditional jumps and jump tables.
    called: Marks,
    branched_to: Marks,
    /// The jumps that leave a piece, by its index and their target.
    exits: Vec<(usize, u64)>,
    /// Every address outside the code that an instruction takes. The next of them ends a table.
    data: Vec<u64>,
    /// What may be jump tables, with the piece that uses each.
    tables: Vec<(usize, Operand)>,
}

/// Whether the stack at `address` is as a call leaves it. A function's cold part starts within a frame.
pub fn starts_without_frame(tables: &ElfTables, address: ElfAddr) -> bool {
    let return_address_bytes = tables.tables().arch.return_address_bytes();
    matches!(
        tables.rule(address),
        Rule::Simple { from_frame_pointer: false, cfa_offset, .. } if cfa_offset == return_address_bytes
    )
}

/// As much of `range` as lies in one executable segment.
pub(crate) fn code_in(elf: &Elf, range: Range<u64>) -> &[u8] {
    let start = ElfAddr(range.start);
    let is_code = elf.segments.iter().any(|segment| segment.executable && segment.offset_of(start).is_some());
    let bytes = elf.bytes_from(start).filter(|_| is_code).unwrap_or_default();
    &bytes[..bytes.len().min(range.end.saturating_sub(range.start) as usize)]
}

fn find_pieces(tables: &ElfTables, symbols: Symbols) -> Vec<Piece> {
    let (elf, unwind) = (tables.elf(), tables.tables());
    let searchable = unwind.eh_frame_hdr.search_table().map_or(&[][..], |(_, pairs)| pairs);
    let start_of = |pair: &[u8; 8]| {
        unwind.eh_frame_hdr.address.wrapping_add_signed((i64::from_le_bytes(*pair) as i32).into())
    };
    let starts = searchable.iter().map(start_of).chain(unwind.index.iter().map(|entry| entry.start));
    let stubs = STUB_SECTIONS.iter().filter_map(|name| elf.section(name));
    let stubs: Vec<_> =
        stubs.map(|stubs| stubs.address.0..stubs.address.0.saturating_add(stubs.size)).collect();
    let piece =
        |range, is_function| Piece { range, is_function, loops: false, is_obscure: false, padding: 0..0 };

    let mut pieces = Vec::new();
    for range in starts.filter_map(|start| unwind.function_bounds(start)) {
        let is_part = symbols.labels.binary_search(&range.start).is_ok()
            && symbols.entries.binary_search(&range.start).is_err();
        let is_stub = stubs.iter().any(|stubs| stubs.contains(&range.start));
        let is_function = !is_part && !is_stub && starts_without_frame(tables, ElfAddr(range.start));
        pieces.push(piece(range, is_function));
    }
    // Where the compiler wrote unwind tables, code without them is not the compiler's, and may be
    // copied elsewhere to run, as V8's built-ins are.
    if pieces.len() < symbols.entries.len() / 2 {
        for &start in symbols.entries.iter().filter(|start| unwind.function_bounds(**start).is_none()) {
            let next = symbols.labels.get(symbols.labels.partition_point(|label| *label <= start));
            pieces.push(piece(start..next.copied().unwrap_or(u64::MAX), start != elf.entry.0));
        }
    }
    for piece in &mut pieces {
        piece.range.end = piece.range.start.saturating_add(code_in(elf, piece.range.clone()).len() as u64);
    }
    pieces.retain(|piece| !piece.range.is_empty());
    pieces.sort_by_key(|piece| piece.range.start);
    pieces.dedup_by_key(|piece| piece.range.start);
    for next in 1..pieces.len() {
        pieces[next - 1].range.end = pieces[next - 1].range.end.min(pieces[next].range.start);
    }
    pieces
}

impl<'a> Survey<'a> {
    pub fn of(tables: &'a ElfTables, symbols: Symbols) -> Option<Self> {
        let (elf, pieces) = (&**tables.elf(), find_pieces(tables, symbols));
        let span = pieces.first()?.range.start..pieces.last()?.range.end;
        if span.end - span.start > MAX_SPAN || span.end > u64::MAX / 2 {
            return None;
        }
        let [targets, reserved, called, branched_to] = [(); 4].map(|()| Marks::new(&span));
        let (exits, data, tables) = Default::default();
        let is_relocatable = elf.segments.iter().any(|segment| segment.address.0 == 0);
        let mut survey = Self {
            elf,
            span,
            is_relocatable,
            pieces,
            targets,
            reserved,
            called,
            branched_to,
            exits,
            data,
            tables,
        };
        for label in symbols.labels {
            survey.targets.add(*label);
        }
        for index in 0..survey.pieces.len() {
            let falls_through = survey.read_piece(index);
            survey.read_gap(index, falls_through);
        }
        survey.read_jump_tables();
        survey.read_pointers();
        survey.find_cold_parts(symbols);
        Some(survey)
    }

    fn jump(&mut self, index: usize, target: u64) {
        self.targets.add(target);
        let piece = &mut self.pieces[index];
        piece.loops |= target == piece.range.start;
        if !piece.range.contains(&target) {
            self.exits.push((index, target));
        }
    }

    fn pointer(&mut self, target: u64) {
        self.targets.add(target);
        self.called.add(target);
    }

    /// Returns whether control may run off its end.
    fn read_piece(&mut self, index: usize) -> bool {
        let (range, first_table) = (self.pieces[index].range.clone(), self.tables.len());
        let (mut falls_through, mut has_indirect_jump) = (true, false);
        self.targets.add(range.start);
        for (_, instruction) in sweep(self.elf.machine, code_in(self.elf, range.clone()), range.start) {
            let Some(instruction) = instruction else {
                self.pieces[index].is_obscure = true;
                falls_through = true;
                continue;
            };
            falls_through = instruction.falls_through();
            match instruction.flow {
                Flow::Call(target) => self.pointer(target),
                Flow::Jump(target) => self.jump(index, target),
                Flow::Branch(target) => {
                    self.jump(index, target);
                    self.branched_to.add(target);
                }
                Flow::IndirectJump => has_indirect_jump = true,
                _ => {}
            }
            match instruction.operand {
                Operand::Absolute(_) if self.is_relocatable => {}
                Operand::Address(address) | Operand::Absolute(address) if self.span.contains(&address) => {
                    self.pointer(address);
                }
                Operand::Address(address) | Operand::Absolute(address) => {
                    self.data.push(address);
                    self.tables.push((index, instruction.operand));
                }
                Operand::Memory(address) => self.reserved.add(address),
                _ => {}
            }
        }
        if !has_indirect_jump {
            self.tables.truncate(first_table);
        }
        falls_through
    }

    /// What lies between two pieces is padding, or code that has no unwind entry, or data.
    fn read_gap(&mut self, index: usize, is_reached: bool) {
        let start = self.pieces[index].range.end;
        let end = self.pieces.get(index + 1).map_or(u64::MAX, |next| next.range.start);
        let code = code_in(self.elf, start..end);
        let mut is_padding = !is_reached;
        for (_, instruction) in sweep(self.elf.machine, code, start) {
            is_padding &= instruction.is_some_and(|instruction| instruction.flow == Flow::Padding);
            let Some(instruction) = instruction else { continue };
            if let Flow::Call(target) | Flow::Jump(target) | Flow::Branch(target) = instruction.flow {
                self.targets.add(target);
            }
            if let Operand::Address(target) = instruction.operand {
                self.targets.add(target);
            }
        }
        let end = start + code.len() as u64;
        self.pieces[index].padding = if is_padding { start..end } else { start..start };
    }

    /// A table holds distances from its own start, or else addresses.
    fn read_jump_tables(&mut self) {
        self.data.sort_unstable();
        for (index, table) in std::mem::take(&mut self.tables) {
            let (Operand::Address(start) | Operand::Absolute(start)) = table else { continue };
            let end = self.data.get(self.data.partition_point(|address| *address <= start));
            let bytes = self.elf.bytes_from(ElfAddr(start)).unwrap_or_default();
            let bytes = &bytes[..bytes.len().min(end.map_or(usize::MAX, |end| (end - start) as usize))];
            let width = if table == Operand::Address(start) { 4 } else { 8 };
            for entry in bytes.chunks_exact(width) {
                let target = match *entry {
                    [a, b, c, d] => start.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()),
                    _ => entry.try_into().map_or(0, u64::from_le_bytes),
                };
                if !self.span.contains(&target) {
                    break;
                }
                self.jump(index, target);
                if width == 4 {
                    self.branched_to.add(target);
                }
            }
        }
    }

    /// Addresses in data, in relocations and in the dynamic symbols are all aligned words.
    fn read_pointers(&mut self) {
        let elf = self.elf;
        for segment in &elf.segments {
            let bytes = elf.bytes_from(ElfAddr(segment.address.0.wrapping_add(7) & !7)).unwrap_or_default();
            for word in bytes.as_chunks().0 {
                let word = u64::from_le_bytes(*word);
                if self.span.contains(&word) {
                    self.pointer(word);
                }
            }
        }
    }

    /// The cold part of a function that has no frame looks like a function. In a stripped binary
    /// it is told by being only branched to. If it jumps back to its function's start, that is a loop.
    fn find_cold_parts(&mut self, symbols: Symbols) {
        for piece in &mut self.pieces {
            let start = piece.range.start;
            if self.branched_to.has(start) && !self.called.has(start) {
                piece.is_function &= symbols.entries.binary_search(&start).is_ok();
            }
        }
        let holder =
            |address: u64| self.pieces.partition_point(|piece| piece.range.start <= address).checked_sub(1);
        let exits: Vec<_> =
            self.exits.iter().filter_map(|&(from, target)| Some((from, holder(target)?, target))).collect();
        let into_parts: HashSet<_> = exits
            .iter()
            .filter(|exit| !self.pieces[exit.1].is_function)
            .map(|exit| (exit.0, exit.1))
            .collect();
        for (from, to, target) in exits {
            let function = &mut self.pieces[to];
            function.loops |= target == function.range.start && into_parts.contains(&(to, from));
        }
    }
}
