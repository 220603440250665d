//! As much of an instruction as it takes to follow branches and to move it elsewhere.

use farprof_elf::Machine;

use crate::arch::decode;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    Next,
    /// A no-op or a breakpoint, as linkers put between functions.
    Padding,
    /// Marks where an indirect branch may land, so it must stay in place.
    Landing,
    /// A conditional jump.
    Branch(u64),
    Jump(u64),
    Call(u64),
    IndirectJump,
    /// A return, or an instruction that always traps.
    End,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operand {
    None,
    /// An address that it computes from the program counter.
    Address(u64),
    /// Memory that it reaches from the program counter.
    Memory(u64),
    /// A constant, which may be an address in a program that is not position-independent.
    Absolute(u64),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Instruction {
    pub length: usize,
    pub flow: Flow,
    pub operand: Operand,
    /// On x86-64, where the displacement from the program counter lies within it.
    pub(crate) displacement_at: usize,
    /// False for system calls, traps, indirect calls and branches that have no long form.
    pub is_movable: bool,
    /// It divides, or follows a pointer other than the stack's.
    pub may_fault: bool,
}

impl Instruction {
    pub(crate) fn plain(length: usize) -> Self {
        let (flow, operand) = (Flow::Next, Operand::None);
        Self { length, flow, operand, displacement_at: 0, is_movable: true, may_fault: false }
    }

    pub(crate) fn falls_through(&self) -> bool {
        !matches!(self.flow, Flow::Jump(_) | Flow::IndirectJump | Flow::End)
    }
}

/// Each instruction of `code` with its address. A byte that starts none gives `None`.
pub(crate) fn sweep(
    machine: Machine,
    code: &[u8],
    start: u64,
) -> impl Iterator<Item = (u64, Option<Instruction>)> {
    let mut offset = 0;
    std::iter::from_fn(move || {
        let rest = code.get(offset..).filter(|rest| !rest.is_empty())?;
        let address = start.wrapping_add(offset as u64);
        let instruction = decode(machine, rest, address);
        offset += instruction.map_or(1, |instruction| instruction.length);
        Some((address, instruction))
    })
}

/// Whether a function's first instruction is also the top of a loop, whose turns would pass for calls.
pub fn jumps_to_start(machine: Machine, function: &[u8]) -> bool {
    sweep(machine, function, 0)
        .any(|(_, found)| found.is_some_and(|found| matches!(found.flow, Flow::Jump(0) | Flow::Branch(0))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_jumps_to_the_first_instruction_are_found() {
        // dec %edi; jne 0; ret, and the same with a loop that starts later.
        assert!(jumps_to_start(Machine::X86_64, &[0xff, 0xcf, 0x75, 0xfc, 0xc3]));
        assert!(!jumps_to_start(Machine::X86_64, &[0x90, 0xff, 0xcf, 0x75, 0xfc, 0xc3]));
        // subs w0, w0, 1, then b.ne 0, cbnz x1, 0 or b 4.
        for (branch, loops) in [(0x54ff_ffe1, true), (0xb5ff_ffe1, true), (0x1400_0000, false)] {
            let code = [0x7100_0400_u32, branch].map(u32::to_le_bytes);
            assert_eq!(jumps_to_start(Machine::Aarch64, code.as_flattened()), loops);
        }
    }
}
