//! Instructions, reduced to what they do to the flow of control, the stack and the general registers.
//!
//! As in Arm's own branches, an odd address means Thumb code.

mod aarch64;
mod arm;
pub mod mode;
mod riscv64;
mod thumb;

use super::{HAS_AARCH64, HAS_ARM, HAS_RISCV64};
use crate::{Arch, Placed};

/// Registers go by their DWARF numbers. This one reads as zero, and takes no value.
pub const ZERO: u8 = 32;
/// Conditions go by Arm's numbers, in which the lowest bit negates.
pub const ALWAYS: u8 = 14;
/// The condition of a branch that makes its own test.
const OWN_TEST: u8 = 16;
/// No table of a switch is taken to be longer.
pub(crate) const MAX_CASES: usize = 1024;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Flow {
    #[default]
    Next,
    Jump(u64),
    /// With its target, if that is fixed.
    Call(Option<u64>),
    /// To the address in this register. A PLT stub counts too: its callee returns in its place.
    Return(u8),
    /// A switch whose table is elsewhere, or a tail call.
    Indirect,
    Switch(Table),
    Trap,
}

/// A table that follows its jump, as 32-bit Arm has them.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Table {
    /// Entries of so many bytes, which count halfwords from the table's start.
    Halfwords(u8),
    /// Words that count bytes from the table's start.
    Offsets,
    Addresses,
    /// Arm's `b` instructions.
    Branches,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Effect {
    #[default]
    None,
    Add {
        to: u8,
        from: u8,
        amount: i32,
    },
    Combine {
        to: u8,
        left: u8,
        right: u8,
        subtracts: bool,
    },
    /// Sets bits 16 to 31 of a constant.
    SetTop {
        to: u8,
        half: u16,
    },
    /// Reads constants that lie among the instructions.
    Literal {
        to: u8,
        address: u64,
        bytes: u8,
    },
    /// Moves `first`, then the `rest` in order, to or from the words at `base + offset`. Then `base` moves by `step`.
    Transfer {
        loads: bool,
        first: u8,
        rest: u32,
        base: u8,
        offset: i32,
        step: i32,
    },
    SystemCall,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Instruction {
    pub length: u8,
    pub flow: Flow,
    pub condition: u8,
    pub(crate) effect: Effect,
    /// The registers that get a value which is not tracked.
    pub(crate) clobbers: u32,
    /// A no-op or zeros, as lie before functions and literals.
    pub is_padding: bool,
}

const PLAIN: Instruction = Instruction {
    length: 4,
    flow: Flow::Next,
    condition: ALWAYS,
    effect: Effect::None,
    clobbers: 0,
    is_padding: false,
};

fn bit(register: u8) -> u32 {
    1u32.checked_shl(register.into()).unwrap_or(0)
}

fn field(word: u32, lowest: u32, width: u32) -> u8 {
    (word >> lowest & ((1 << width) - 1)) as u8
}

/// The low `width` bits of `value`, with their sign.
fn signed(value: u32, width: u32) -> i32 {
    (value << (32 - width)) as i32 >> (32 - width)
}

fn relative(address: u64, distance: i32) -> u64 {
    address.wrapping_add_signed(distance.into())
}

fn goes(flow: Flow) -> Instruction {
    Instruction { flow, ..PLAIN }
}

fn branch(target: u64) -> Instruction {
    Instruction { condition: OWN_TEST, ..goes(Flow::Jump(target)) }
}

fn does(effect: Effect) -> Instruction {
    Instruction { effect, ..PLAIN }
}

fn clobber(register: u8) -> Instruction {
    PLAIN.and_clobber(register)
}

fn add(to: u8, from: u8, amount: i32) -> Instruction {
    does(Effect::Add { to, from, amount })
}

fn combine(to: u8, left: u8, right: u8, subtracts: bool) -> Instruction {
    does(Effect::Combine { to, left, right, subtracts })
}

fn transfer(loads: bool, first: u8, rest: u32, base: u8, (offset, step): (i32, i32)) -> Instruction {
    does(Effect::Transfer { loads, first, rest, base, offset, step })
}

impl Instruction {
    fn and_clobber(self, register: u8) -> Self {
        Self { clobbers: self.clobbers | bit(register), ..self }
    }

    pub fn is_conditional(&self) -> bool {
        self.condition != ALWAYS
    }

    /// Whether the next instruction can run after it.
    pub fn goes_on(&self) -> bool {
        self.is_conditional() || matches!(self.flow, Flow::Next | Flow::Call(_))
    }

    /// Whether it loads (or else stores) `register` as a whole word.
    pub(crate) fn transfers(&self, register: u8, is_load: bool) -> bool {
        matches!(self.effect, Effect::Transfer { loads, first, rest, .. }
            if loads == is_load && (first == register || rest & bit(register) != 0))
    }

    pub(crate) fn writes(&self, register: u8) -> bool {
        let target = match self.effect {
            Effect::Add { to, .. }
            | Effect::Combine { to, .. }
            | Effect::SetTop { to, .. }
            | Effect::Literal { to, .. } => to,
            _ => ZERO,
        };
        target == register || self.clobbers & bit(register) != 0 || self.transfers(register, true)
    }

    /// How far it moves `register`, if that is a constant.
    pub fn moves(&self, register: u8) -> i32 {
        match self.effect {
            Effect::Add { to, from, amount } if (to, from) == (register, register) => amount,
            Effect::Transfer { base, step, .. } if base == register => step,
            _ => 0,
        }
    }
}

/// Gives each instruction with its address.
#[derive(Clone)]
pub struct Decoder<'a> {
    arch: Arch,
    code: &'a [u8],
    /// Of the next instruction.
    pub pc: u64,
    /// Thumb's `ITSTATE`: the conditions of the next instructions.
    if_then: u8,
}

impl<'a> Decoder<'a> {
    /// `code` starts at `pc`.
    pub fn new(arch: Arch, code: &'a [u8], pc: u64) -> Self {
        Self { arch, code, pc, if_then: 0 }
    }

    /// Starts at any instruction within `code`, even one that an earlier `it` makes conditional.
    pub(crate) fn within(arch: Arch, code: Placed<'a>, pc: u64) -> Self {
        let at = |pc: u64| Self::new(arch, code.bytes_from(pc & !1), pc);
        if !HAS_ARM || pc & 1 == 0 {
            return at(pc);
        }
        let mut earlier = (1..=7).map(|halfwords| pc.wrapping_sub(2 * halfwords));
        let last_it =
            earlier.find(|&start| thumb::if_then(at(start).code) != 0 && mode::starts_thumb(code, start));
        let mut decoder = at(last_it.unwrap_or(pc));
        while decoder.pc < pc && decoder.next().is_some() {}
        if decoder.pc == pc { decoder } else { at(pc) }
    }
}

impl Iterator for Decoder<'_> {
    type Item = (u64, Instruction);

    fn next(&mut self) -> Option<(u64, Instruction)> {
        let (pc, word) = (self.pc, self.code.first_chunk().map(|word| u32::from_le_bytes(*word)));
        let mut instruction = match self.arch {
            Arch::Arm if HAS_ARM && pc & 1 == 1 => {
                let mut instruction = thumb::decode(self.code, pc)?;
                if self.if_then & 15 == 0 {
                    self.if_then = thumb::if_then(self.code);
                } else {
                    instruction.condition = self.if_then >> 4;
                    self.if_then = self.if_then & 0xe0 | self.if_then << 1 & 0x1f;
                }
                instruction
            }
            Arch::Arm if HAS_ARM => arm::decode(word?, pc),
            Arch::Aarch64 if HAS_AARCH64 => aarch64::decode(word?, pc),
            Arch::Riscv64 if HAS_RISCV64 => riscv64::decode(self.code, pc)?,
            _ => return None,
        };
        if let Flow::Call(_) = instruction.flow {
            instruction = instruction.and_clobber(self.arch.return_address() as u8);
        }
        let (own, rest) = self.code.split_at_checked(instruction.length.into())?;
        instruction.is_padding = match self.arch {
            _ if own.iter().all(|byte| *byte == 0) => true,
            Arch::Arm if pc & 1 == 1 => matches!(own, [0, 0xbf] | [0xc0, 0x46] | [0xaf, 0xf3, 0, 0x80]),
            Arch::Arm => matches!(own, [0, 0xf0, 0x20, 0xe3] | [0, 0, 0xa0, 0xe1]),
            Arch::Riscv64 => matches!(own, [1, 0] | [0x13, 0, 0, 0]),
            _ => own == [0x1f, 0x20, 0x03, 0xd5],
        };
        self.code = rest;
        self.pc = pc.wrapping_add(instruction.length.into());
        Some((pc, instruction))
    }
}

impl Table {
    /// Each case, with the address at which its entry ends. The jump ends at `after`. `limit` bounds a table whose
    /// length is not stated, and whose entries could be anything.
    pub(crate) fn cases(
        self,
        code: Placed<'_>,
        after: u64,
        limit: usize,
    ) -> impl Iterator<Item = (u64, u64)> {
        let (thumb, after) = (after & 1, after & !1);
        let count = match self {
            Self::Halfwords(_) => thumb::case_count(code.bytes_before(after)).unwrap_or(limit),
            _ => MAX_CASES,
        };
        let (size, start) = match self {
            Self::Halfwords(size) => (size.into(), after),
            // A branch to the default case comes first.
            Self::Addresses | Self::Branches => (4, after.wrapping_add(4)),
            Self::Offsets => (4, after.wrapping_add(2) & !3),
        };
        let entries = code.bytes_from(start).chunks_exact(size);
        // A table also ends before any of its cases that follow it.
        let (mut end, mut lowest) = (start, u64::MAX);
        entries.take(count).map_while(move |entry| {
            let value = entry.iter().rfold(0, |value, byte| value << 8 | u32::from(*byte));
            end = end.wrapping_add(size as u64);
            let case = match self {
                Self::Halfwords(_) => {
                    Some(start.wrapping_add(2 * u64::from(value))).filter(|case| *case >= end)?
                }
                Self::Offsets => relative(start, value as i32),
                Self::Addresses => value.into(),
                Self::Branches => (value >> 24 == 0xea).then(|| relative(end, 4 + signed(value << 2, 26)))?,
            };
            let is_sound = end <= lowest && case.abs_diff(start) < 1 << 18 && case != start;
            lowest = if case >= end { lowest.min(case & !1) } else { lowest };
            is_sound.then_some((case | thumb, end))
        })
    }
}
