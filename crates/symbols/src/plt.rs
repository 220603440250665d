//! PLT stubs, which have no symbols. A stub is named after the GOT slot that it jumps through,
//! since linkers agree on nothing else about their layout.

use std::cell::OnceCell;
use std::ops::Range;
use std::sync::Arc;

use farprof_elf::{Elf, ElfAddr, Machine};
use object::{Object, ObjectSection, ObjectSymbol, ObjectSymbolTable, RelocationTarget, SymbolIndex};
use rustc_hash::FxHashMap;

use crate::calls::{Target, targets};
use crate::spelling::plain_name;

/// The Thumb instruction that goes on in Arm code.
const BX_PC: u32 = 0x4778;

pub struct Plt {
    elf: Arc<Elf>,
    /// Each section's addresses, and the size of its stubs.
    sections: Vec<(Range<u64>, u64)>,
    slots: OnceCell<FxHashMap<u64, Filling>>,
}

#[derive(Clone, Copy)]
enum Filling {
    Import(SymbolIndex),
    Local(u64),
}

/// What the dynamic linker puts in a slot.
pub enum Callee {
    Named(Arc<str>),
    /// A function in the same file, or the resolver of an indirect one.
    At(u64),
}

impl Plt {
    pub fn new(elf: &Arc<Elf>) -> Self {
        let mut sections = Vec::new();
        if let Ok(file) = elf.object() {
            for name in [".plt", ".plt.sec", ".plt.got", ".iplt"] {
                let Some(section) = file.section_by_name(name) else { continue };
                // The short form on x86-64 is a jump and two bytes of padding.
                let is_short = matches!(section.data(), Ok([0xff, 0x25 | 0xa3, _, _, _, _, 0x66, 0x90, ..]));
                let addresses = section.address()..section.address().saturating_add(section.size());
                sections.push((addresses, if is_short { 8 } else { 16 }));
            }
        }
        Self { elf: elf.clone(), sections, slots: OnceCell::new() }
    }

    /// The bounds of the stub that holds `address`.
    pub fn stub(&self, address: u64) -> Option<Range<u64>> {
        let (section, size) = self.sections.iter().find(|(section, _)| section.contains(&address))?;
        match self.elf.machine {
            // Other machines' stubs are divided evenly too, but get no names: `targets` cannot decode them.
            Machine::X86_64 | Machine::X86 | Machine::Riscv64 | Machine::Other => {
                let start = address - (address - section.start) % size;
                Some(start..start.saturating_add(*size).min(section.end))
            }
            Machine::Aarch64 => Some(self.aarch64_stub(section, address)),
            Machine::Arm => Some(self.arm_stub(section, address)),
        }
    }

    fn aarch64_stub(&self, section: &Range<u64>, address: u64) -> Range<u64> {
        // Stubs are longer with BTI or signed pointers, but each starts with `adrp` or `bti c`.
        const BTI: [u8; 4] = [0x5f, 0x24, 0x03, 0xd5];
        let is_bti = |at: u64| self.elf.bytes_from(ElfAddr(at)).is_some_and(|code| code.starts_with(&BTI));
        let starts = |at: &u64| {
            is_bti(*at) || self.slot_in(*at..at.saturating_add(8)).is_some() && !is_bti(at.wrapping_sub(4))
        };
        self.stub_between(section, address, starts)
    }

    fn stub_between(&self, section: &Range<u64>, address: u64, starts: impl Fn(&u64) -> bool) -> Range<u64> {
        let word = address & !3;
        let start = (0..8).map(|back| word.saturating_sub(back * 4).max(section.start)).find(&starts);
        let end = (1..=8)
            .map(|on| word.saturating_add(on * 4).min(section.end))
            .find(|at| *at == section.end || starts(at));
        start.unwrap_or(word)..end.unwrap_or(word.saturating_add(4))
    }

    fn word_at(&self, address: u64) -> Option<u32> {
        self.elf.bytes_from(ElfAddr(address))?.first_chunk().map(|word| u32::from_le_bytes(*word))
    }

    /// Stubs have three or four words, and one more in front if Thumb code jumps to them.
    fn arm_stub(&self, section: &Range<u64>, address: u64) -> Range<u64> {
        let is_thumb = |at: u64| self.word_at(at).is_some_and(|word| word & 0xffff == BX_PC);
        let starts =
            |at: &u64| is_thumb(*at) || self.arm_slot(*at).is_some() && !is_thumb(at.wrapping_sub(4));
        self.stub_between(section, address, starts)
    }

    /// `add ip, pc, #n`, more of `add ip, ip, #n`, and `ldr pc, [ip, #n]!`.
    fn arm_slot(&self, start: u64) -> Option<u64> {
        let (mut slot, mut add) = ((start as u32).wrapping_add(8), 0xe28f_c000);
        for word in (0..4).map_while(|index| self.word_at(start.wrapping_add(4 * index))) {
            match word & !0xfff {
                0xe5bc_f000 if add != 0xe28f_c000 => return Some(slot.wrapping_add(word & 0xfff).into()),
                operation if operation == add => {
                    slot = slot.wrapping_add((word & 0xff).rotate_right(word >> 7 & 30))
                }
                _ => break,
            }
            add = 0xe28c_c000;
        }
        None
    }

    /// `auipc t3, n; ld t3, n(t3)`
    fn riscv_slot(&self, start: u64) -> Option<u64> {
        let (upper, load) = (self.word_at(start)?, self.word_at(start.wrapping_add(4))?);
        let distance = i64::from((upper & !0xfff) as i32) + i64::from(load as i32 >> 20);
        (upper & 0xfff == 0xe17 && load & 0xf_ffff == 0xe_3e03).then(|| start.wrapping_add_signed(distance))
    }

    /// The slot that the code in `stub` jumps through.
    pub fn slot_in(&self, stub: Range<u64>) -> Option<u64> {
        let code = self.elf.bytes_from(ElfAddr(stub.start))?.get(..(stub.end - stub.start) as usize)?;
        match self.elf.machine {
            Machine::X86 => return self.x86_slot(code),
            Machine::Arm => return stub.step_by(4).take(2).find_map(|start| self.arm_slot(start)),
            Machine::Riscv64 => return self.riscv_slot(stub.start),
            Machine::X86_64 | Machine::Aarch64 | Machine::Other => {}
        }
        targets(self.elf.machine, stub.start, code).into_iter().find_map(|target| match target {
            Target::Slot(slot) => Some(slot),
            Target::Code(_) => None,
        })
    }

    /// A 32-bit stub names its slot outright, or by its distance from the GOT.
    fn x86_slot(&self, stub: &[u8]) -> Option<u64> {
        let got =
            || self.elf.section(".got.plt").or_else(|| self.elf.section(".got")).map(|got| got.address.0);
        stub.windows(6).find_map(|bytes| match *bytes {
            [0xff, 0x25, a, b, c, d] => Some(u32::from_le_bytes([a, b, c, d]).into()),
            [0xff, 0xa3, a, b, c, d] => got()?.checked_add_signed(i32::from_le_bytes([a, b, c, d]).into()),
            _ => None,
        })
    }

    pub fn callee(&self, slot: u64) -> Option<Callee> {
        match *self.slots.get_or_init(|| self.read_slots().unwrap_or_default()).get(&slot)? {
            Filling::Local(address) => Some(Callee::At(address)),
            Filling::Import(index) => {
                let file = self.elf.object().ok()?;
                let symbol = file.dynamic_symbol_table()?.symbol_by_index(index).ok()?;
                Some(Callee::Named(plain_name(symbol.name_bytes().ok()?)))
            }
        }
    }

    fn read_slots(&self) -> Option<FxHashMap<u64, Filling>> {
        let file = self.elf.object().ok()?;
        let tables = [".got", ".got.plt"].into_iter().filter_map(|name| file.section_by_name(name));
        let tables: Vec<_> =
            tables.map(|got| got.address()..got.address().saturating_add(got.size())).collect();
        let slots =
            file.dynamic_relocations()?.filter(|(slot, _)| tables.iter().any(|got| got.contains(slot)));
        let filling = |slot, relocation: object::Relocation| match relocation.target() {
            RelocationTarget::Symbol(index) => Filling::Import(index),
            // The slot itself holds the addend.
            _ if self.elf.machine == Machine::Arm => {
                Filling::Local((self.word_at(slot).unwrap_or(0) & !1).into())
            }
            _ => Filling::Local(relocation.addend() as u64),
        };
        Some(slots.map(|(slot, relocation)| (slot, filling(slot, relocation))).collect())
    }
}
