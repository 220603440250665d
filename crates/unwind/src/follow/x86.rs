//! What x86 instructions do to the flow of control, the stack and the general registers.
//!
//! A call is taken to change no register. Code that uses one afterwards knows that its callee kept it.

use super::state::{BP, Machine, SP, State, Value};
use crate::{Arch, X86Encoding};

const AX: usize = 0;
const CX: usize = 1;
const DX: usize = 2;
const BX: usize = 3;
const SI: usize = 6;
const DI: usize = 7;
const R11: usize = 11;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flow {
    Next,
    Branch(u64),
    Jump(u64),
    /// With its target, if that is fixed.
    Call(Option<u64>),
    IndirectJump,
    /// Also a tail call through a slot of the GOT.
    Return,
    Trap,
}

/// `None` if `arch` is no x86.
pub fn is_64_bit(arch: Arch) -> Option<bool> {
    match arch {
        Arch::X86_64 => Some(true),
        Arch::X86 => Some(false),
        Arch::Aarch64 | Arch::Arm | Arch::Riscv64 => None,
    }
}

/// `end` is the address of the next instruction.
pub fn flow(instruction: &X86Encoding, end: u64) -> Flow {
    let target = end.wrapping_add_signed(instruction.immediate);
    match (instruction.map, instruction.opcode, instruction.extension()) {
        (0, 0x70..=0x7f | 0xe0..=0xe3, _) | (1, 0x80..=0x8f, _) => Flow::Branch(target),
        (0, 0xe9 | 0xeb, _) => Flow::Jump(target),
        // 32-bit code calls the next instruction to learn its address.
        (0, 0xe8, _) if target == end => Flow::Next,
        (0, 0xe8, _) => Flow::Call(Some(target)),
        (0, 0xff, 2) => Flow::Call(None),
        (0, 0xff, 4) if instruction.is_relative() => Flow::Return,
        (0, 0xff, 4) => Flow::IndirectJump,
        (0, 0xc2 | 0xc3, _) => Flow::Return,
        (0, 0xca..=0xcc | 0xcf | 0xf1 | 0xf4, _) | (0, 0xff, 3 | 5 | 7) | (1, 0x0b | 0xb9 | 0xff, _) => {
            Flow::Trap
        }
        _ => Flow::Next,
    }
}

/// A no-op, a breakpoint or zeros, as assemblers and linkers put before a function.
pub fn is_padding(instruction: &X86Encoding) -> bool {
    match (instruction.map, instruction.opcode) {
        (0, 0x90) => instruction.rex & 1 == 0 && !instruction.repeats,
        (0, 0xcc) | (1, 0x1f) => true,
        (0, 0) => instruction.modrm == Some(0),
        // 32-bit code has `lea 0(%esi), %esi`.
        (0, 0x8d) => instruction.base() == Some(instruction.register()) && instruction.displacement == 0,
        _ => false,
    }
}

/// Padding, or `endbr`.
pub fn may_lie_between_functions(instruction: &X86Encoding) -> bool {
    is_padding(instruction) || (instruction.map, instruction.opcode) == (1, 0x1e)
}

/// Takes note that a branch was not taken. A loop that probes a large frame ends when the stack pointer
/// equals a limit.
pub fn pass_branch(instruction: &X86Encoding, state: &mut State) {
    let is_unless_equal = matches!((instruction.map, instruction.opcode), (0, 0x75) | (1, 0x85));
    if let Some(limit) = state.compared.take().filter(|_| is_unless_equal && instruction.immediate < 0) {
        state.registers[SP] = state.registers[limit];
    }
}

/// Runs an instruction whose flow is [`Flow::Next`].
pub fn run(instruction: &X86Encoding, state: &mut State, machine: &mut Machine) {
    let sp = state.registers[SP];
    state.compared = None;
    let mut step = Step { instruction, state, machine };
    if instruction.map != 0 || step.run_tracked().is_none() {
        for register in written(instruction, step.machine.word_bytes == 8).into_iter().flatten() {
            step.state.registers[register] = step.machine.opaque();
        }
    }
    if state.registers[SP] != sp {
        state.has_just_popped = matches!(instruction.opcode, 0x58..=0x5f | 0xc9);
    }
}

struct Step<'a> {
    instruction: &'a X86Encoding,
    state: &'a mut State,
    machine: &'a mut Machine,
}

impl Step<'_> {
    fn push(&mut self, value: Option<Value>) {
        let value = value.unwrap_or_else(|| self.machine.opaque());
        let sp = self.state.registers[SP].plus((-self.machine.word_bytes).into());
        self.state.registers[SP] = sp;
        self.machine.store(self.state, sp, value);
    }

    fn pop(&mut self, into: Option<usize>) {
        let sp = self.state.registers[SP];
        self.state.registers[SP] = sp.plus(self.machine.word_bytes.into());
        if let Some(register) = into {
            self.state.registers[register] = self.machine.load(self.state, sp);
        }
    }

    fn address(&self) -> Option<Value> {
        Some(self.state.registers[self.instruction.base()?].plus(self.instruction.displacement))
    }

    /// The operand that may be in memory.
    fn source(&mut self) -> Option<Value> {
        match self.instruction.other_register() {
            Some(register) => Some(self.state.registers[register]),
            None => Some(self.machine.load(self.state, self.address()?)),
        }
    }

    fn set(&mut self, register: usize, value: Value) {
        self.state.is_framed = if register == BP { self.state.slack == 0 } else { self.state.is_framed };
        self.state.registers[register] = value;
    }

    /// Pushes, pops, moves of whole words and the adding of constants. `None` for all else.
    fn run_tracked(&mut self) -> Option<()> {
        let instruction = self.instruction;
        let is_64_bit = self.machine.word_bytes == 8;
        let is_word = if is_64_bit { instruction.is_wide() } else { !instruction.is_narrow };
        let (register, other, immediate) =
            (instruction.register(), instruction.other_register(), instruction.immediate);
        match (instruction.opcode, instruction.extension()) {
            (0x50..=0x57, _) | (0xff, 6) => {
                let value = self.source();
                self.push(value);
            }
            (0x06 | 0x0e | 0x16 | 0x1e | 0x68 | 0x6a | 0x9c | 0xe8, _) => self.push(None),
            (0x58..=0x5f | 0x8f, _) => self.pop(other),
            (0x07 | 0x17 | 0x1f | 0x9d, _) => self.pop(None),
            // pusha and popa
            (0x60, _) => self.state.registers.into_iter().take(8).for_each(|value| self.push(Some(value))),
            (0x61, _) => (0..8).rev().for_each(|register| self.pop((register != SP).then_some(register))),
            // leave
            (0xc9, _) => {
                self.state.registers[SP] = self.state.registers[BP];
                self.pop(Some(BP));
            }
            _ if !is_word => return None,
            (0x89, _) => {
                let value = self.state.registers[register];
                match (other, self.address()) {
                    (Some(other), _) => self.set(other, value),
                    (None, Some(address)) if self.machine.is_worth_storing(self.state, value) => {
                        self.machine.store(self.state, address, value)
                    }
                    _ => {}
                }
            }
            (0x8b, _) => {
                let value = self.source()?;
                self.set(register, value);
            }
            (0x8d, _) => self.set(register, self.address()?),
            (0x87, _) => self.state.registers.swap(register, other?),
            (0x91..=0x97, _) => self.state.registers.swap(AX, other?),
            (0x05, _) => self.set(AX, self.state.registers[AX].plus(immediate)),
            (0x2d, _) => self.set(AX, self.state.registers[AX].plus(-immediate)),
            (0x81 | 0x83, 0) => self.set(other?, self.state.registers[other?].plus(immediate)),
            (0x81 | 0x83, 5) => self.set(other?, self.state.registers[other?].plus(-immediate)),
            (0x81 | 0x83, 4) if other == Some(SP) && immediate < 0 && self.machine.rounds_down => {
                self.state.slack = self.state.slack.saturating_add(!immediate as u32);
            }
            (0x39 | 0x3b, _) if register == SP => self.state.compared = other,
            (0x39 | 0x3b, _) if other == Some(SP) => self.state.compared = Some(register),
            _ => return None,
        }
        Some(())
    }
}

/// The general registers that an instruction may write, other than by a push or a pop.
pub fn written(instruction: &X86Encoding, is_64_bit: bool) -> [Option<usize>; 4] {
    let (register, other) = (Some(instruction.register()), instruction.other_register());
    let vex = instruction.vex_register.map(usize::from);
    // Without REX, the byte registers from 4 up are the high halves of the first four.
    let byte =
        |named: Option<usize>| named.map(|number| if instruction.rex == 0 { number & 3 } else { number });
    let one = |first| [first, None, None, None];
    let two = |first, second| [first, second, None, None];
    match (instruction.map, instruction.opcode, instruction.extension()) {
        // Comparisons and tests.
        (0, 0x38..=0x3d, _) | (0, 0x80..=0x83, 7) | (0, 0xf6 | 0xf7, 0 | 1) | (1, 0xba, 4) => one(None),
        (0, opcode @ 0..0x40, _) => one([byte(other), other, byte(register), register]
            .get(usize::from(opcode & 7))
            .copied()
            .unwrap_or(Some(AX))),
        (0, 0x80 | 0x88 | 0xb0..=0xb7 | 0xc0 | 0xc6 | 0xd0 | 0xd2 | 0xfe, _) | (0, 0xf6, 2 | 3) => {
            one(byte(other))
        }
        (0, 0x40..=0x4f | 0x81 | 0x83 | 0x89 | 0x8c | 0xb8..=0xbf | 0xc1 | 0xc7 | 0xd1 | 0xd3, _) => {
            one(other)
        }
        (0, 0xf7, 2 | 3) | (0, 0xff, 0 | 1) => one(other),
        (0, 0x63 | 0x69 | 0x6b | 0x8b | 0x8d, _) => one(register),
        (0, 0x8a, _) => one(byte(register)),
        (0, 0x86, _) | (1, 0xc0, _) => two(byte(register), byte(other)),
        (0, 0x87, _) | (1, 0xc1, _) => two(register, other),
        (0, 0x90, _) if other == Some(AX) => one(None),
        (0, 0x90..=0x97, _) => two(Some(AX), other),
        (0, 0x98 | 0x9f | 0xa0 | 0xa1 | 0xcd | 0xd7 | 0xdf | 0xf6, _) => one(Some(AX)),
        (0, 0x99, _) => one(Some(DX)),
        (0, 0xf7, _) | (1, 0x01 | 0x31 | 0x33, _) => {
            [Some(AX), Some(DX), (instruction.map == 1).then_some(CX), None]
        }
        // String instructions.
        (0, 0xa4..=0xa7 | 0xaa..=0xaf, _) => [AX, CX, SI, DI].map(Some),
        // enter
        (0, 0xc8, _) => two(Some(SP), Some(BP)),
        // syscall and cpuid
        (1, 0x05, _) => [Some(AX), Some(CX), is_64_bit.then_some(R11), None],
        (1, 0xa2, _) => [AX, BX, CX, DX].map(Some),
        // These numbers are cmov and set, but with VEX they work on mask registers.
        (1, 0x40..=0x4f, _) if vex.is_none() => one(register),
        (1, 0x90..=0x9f, _) if vex.is_none() => one(byte(other)),
        (1, 0x2c | 0x2d | 0x78 | 0x79, _) if instruction.repeats => one(register),
        (1, 0x50 | 0x93 | 0xaf | 0xb6..=0xb8 | 0xbc..=0xbf | 0xc5 | 0xd7, _) => one(register),
        (1, 0x7e, _) if !instruction.repeats => one(other),
        (1, 0xa4 | 0xa5 | 0xab..=0xad | 0xb3 | 0xba | 0xbb | 0xc8..=0xcf, _) | (3, 0x14..=0x17, _) => {
            one(other)
        }
        (1, 0xae, 0 | 1) if instruction.repeats => one(other),
        (1, 0xb0, _) => two(Some(AX), byte(other)),
        (1, 0xb1, _) => two(Some(AX), other),
        (1, 0xc7, _) => [Some(AX), Some(DX), other, None],
        // The manipulation of bits, and checksums.
        (2, 0xf3, _) => one(vex),
        (2, 0xf6, _) => two(register, vex),
        (2, 0xf1, _) if !instruction.repeats => one(None),
        (2, 0xf0..=0xf7, _) | (3, 0xf0, _) => one(register),
        (3, 0x61 | 0x63, _) => one(Some(CX)),
        _ => one(None),
    }
}
