//! Picks out the few instructions that refer to other functions. It is no disassembler: on
//! x86-64 it tries every byte, and callers keep only what lands on a function or a GOT slot.

use farprof_elf::Machine;
use farprof_unwind::sweep::direct_targets;
use farprof_unwind::{Arch, Placed};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Code(u64),
    /// A word that holds the function's address.
    Slot(u64),
}

/// What the calls and jumps in `code`, which lies at `start`, may lead to.
pub fn targets(machine: Machine, start: u64, code: &[u8]) -> Vec<Target> {
    let at = |offset: usize| start.wrapping_add(offset as u64);
    match machine {
        // 32-bit x86 has direct calls and jumps in the same form.
        Machine::X86_64 | Machine::X86 => {
            (0..code.len()).filter_map(|offset| x86(at(offset), &code[offset..])).collect()
        }
        Machine::Aarch64 => {
            (0..code.len()).step_by(4).filter_map(|offset| arm(at(offset), &code[offset..])).collect()
        }
        Machine::Arm | Machine::Riscv64 => match Arch::of(machine).filter(|arch| arch.has_followed_rules()) {
            Some(arch) => {
                direct_targets(arch, Placed { address: start, bytes: code }, true).map(Target::Code).collect()
            }
            None => Vec::new(),
        },
        Machine::Other => Vec::new(),
    }
}

fn x86(address: u64, code: &[u8]) -> Option<Target> {
    let relative = |length: u64, by: [u8; 4]| {
        address.wrapping_add(length).wrapping_add_signed(i32::from_le_bytes(by).into())
    };
    match *code {
        // call, jmp
        [0xe8 | 0xe9, a, b, c, d, ..] => Some(Target::Code(relative(5, [a, b, c, d]))),
        // call *slot(%rip), jmp *slot(%rip)
        [0xff, 0x15 | 0x25, a, b, c, d, ..] => Some(Target::Slot(relative(6, [a, b, c, d]))),
        _ => None,
    }
}

fn arm(address: u64, code: &[u8]) -> Option<Target> {
    let word = |at: usize| Some(u32::from_le_bytes(*code.get(at..)?.first_chunk()?));
    let first = word(0)?;
    // b, bl
    if first & 0x7c00_0000 == 0x1400_0000 {
        return Some(Target::Code(address.wrapping_add_signed(i64::from((first << 6) as i32 >> 4))));
    }
    // adrp x16, page; ldr x17, [x16, offset]
    let load = word(4).filter(|load| first & 31 == 16 && load & 0xffc0_03ff == 0xf940_0211)?;
    Some(Target::Slot(page_of(address, first)?.wrapping_add(u64::from(load >> 10 & 0xfff) * 8)))
}

/// What the aarch64 instruction at `address` puts in its register, if it is an `adrp`.
pub fn page_of(address: u64, word: u32) -> Option<u64> {
    let pages = i64::from((word << 8) as i32 >> 13) << 2 | i64::from(word >> 29 & 3);
    (word & 0x9f00_0000 == 0x9000_0000).then(|| (address & !0xfff).wrapping_add_signed(pages << 12))
}
