//! All that patching knows of each architecture.

mod aarch64;
mod x86;

use farprof_elf::Machine;

use crate::instruction::Instruction;
use crate::trampoline::{Counter, Emitter};

/// Encodes a jump from the first address to the second.
type Jump = fn(u64, u64) -> Vec<u8>;

/// How to write one architecture's code.
pub(crate) struct Encoder {
    pub jump: Jump,
    pub jump_bytes: usize,
    /// How far that jump reaches, either way.
    pub reach: u64,
    /// A jump that is shorter than that, if there is one, and its length.
    pub short_jump: Option<(Jump, usize)>,
    /// Whether a moved instruction refers to its data by a distance, which is limited to `reach` too.
    pub must_reach_data: bool,
    /// Writes the code that adds one to a counter.
    pub count: fn(&mut Emitter, Counter),
    /// Writes a moved instruction, given its bytes and the address at which it ended.
    pub relocate: fn(&mut Emitter, &Instruction, &[u8], u64),
}

impl Encoder {
    pub fn of(machine: Machine) -> Option<&'static Self> {
        match machine {
            Machine::X86_64 => Some(&x86::ENCODER),
            Machine::Aarch64 => Some(&aarch64::ENCODER),
            Machine::X86 | Machine::Arm | Machine::Riscv64 | Machine::Other => None,
        }
    }
}

/// The instruction at the start of `code`, which lies at `address`.
#[inline]
pub fn decode(machine: Machine, code: &[u8], address: u64) -> Option<Instruction> {
    match machine {
        Machine::X86_64 => x86::decode(code, address),
        Machine::Aarch64 => Some(aarch64::decode(u32::from_le_bytes(*code.first_chunk()?), address)),
        Machine::X86 | Machine::Arm | Machine::Riscv64 | Machine::Other => None,
    }
}
