//! The variables of a symbol table: those that hot code refers to, and those that samples touch.

use std::ops::Range;

use farprof_elf::{Elf, Machine};
use farprof_wire::Symbol;
use object::{Object, ObjectKind, ObjectSymbol, SymbolKind};

use crate::intervals::{Interval, Intervals};
use crate::spelling::plain_name;

/// How many instructions after an `adrp` are searched for its uses.
const PAGE_USES: usize = 64;

/// The variables of one symbol table, by their indices in it.
pub struct Variables {
    by_address: Intervals,
    is_dynamic: bool,
    /// Whether code can hold absolute addresses.
    is_fixed: bool,
}

impl Variables {
    pub fn read(elf: &Elf, is_dynamic: bool) -> Option<Self> {
        let file = elf.object().ok()?;
        let symbols = if is_dynamic { file.dynamic_symbols() } else { file.symbols() };
        let intervals = symbols.filter(|symbol| symbol.kind() == SymbolKind::Data).filter_map(|symbol| {
            Interval::new(symbol.address()..symbol.address().checked_add(symbol.size())?, symbol.index().0)
        });
        let is_fixed = file.kind() == ObjectKind::Executable;
        Some(Self { by_address: Intervals::new(intervals.collect()), is_dynamic, is_fixed })
    }

    /// Those that `code` at `start` may refer to. As with calls, a few are there by chance, and cost only bytes.
    pub fn used_by(&self, elf: &Elf, start: u64, code: &[u8]) -> Vec<Symbol> {
        let addresses = match elf.machine {
            Machine::Aarch64 => aarch64(start, code),
            Machine::Arm | Machine::Riscv64 => Vec::new(),
            _ => x86(start, code, self.is_fixed),
        };
        let Ok(file) = elf.object() else { return Vec::new() };
        addresses.into_iter().filter_map(|address| self.symbol(&file, address)).collect()
    }

    /// The bounds of the one at `address`.
    pub fn holding(&self, address: u64) -> Option<Range<u64>> {
        self.by_address.holding(address).next().map(|found| found.start..found.end())
    }

    pub(crate) fn symbol(&self, file: &object::File, address: u64) -> Option<Symbol> {
        let found = self.by_address.holding(address).next()?;
        let table = if self.is_dynamic { file.dynamic_symbol_table() } else { file.symbol_table() };
        let index = object::SymbolIndex(found.value as usize);
        let symbol = object::ObjectSymbolTable::symbol_by_index(&table?, index).ok()?;
        let name = Some(plain_name(symbol.name_bytes().ok()?));
        Some(Symbol { start: found.start, size: found.size.into(), name, owner: None })
    }
}

fn x86(start: u64, code: &[u8], is_fixed: bool) -> Vec<u64> {
    let mut addresses = Vec::new();
    for (window, at) in code.windows(5).zip(start..=u64::MAX) {
        let displacement = i32::from_le_bytes([window[1], window[2], window[3], window[4]]);
        // This ModRM byte makes it relative to the instruction's end, before which an immediate can come.
        if window[0] & 0xc7 == 0x05 {
            addresses
                .extend([5, 6, 9].map(|end| at.wrapping_add(end).wrapping_add_signed(displacement.into())));
        }
        addresses.extend(is_fixed.then_some(u64::from(displacement as u32)));
    }
    addresses
}

/// An `adrp` gives a page, and a later `add`, load or store the place in it.
fn aarch64(start: u64, code: &[u8]) -> Vec<u64> {
    let words: Vec<_> = code.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word)).collect();
    let mut addresses = Vec::new();
    for (index, &adrp) in words.iter().enumerate() {
        let Some(page) = crate::calls::page_of(start.wrapping_add(4 * index as u64), adrp) else { continue };
        for user in words[index + 1..].iter().take(PAGE_USES).filter(|user| *user >> 5 & 31 == adrp & 31) {
            let immediate = u64::from(user >> 10 & 0xfff);
            addresses.extend([0, user >> 30, 4].map(|scale| page.wrapping_add(immediate << scale)));
        }
    }
    addresses
}
