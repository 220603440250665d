//! Machine code as instructions, basic blocks and nested loops.
//!
//! It works from a function's bytes alone, which may be anything. It knows no samples and no files.

mod aarch64;
mod arm;
mod blocks;
mod instruction;
mod linked;
mod loops;
mod mix;
mod riscv64;
mod x86;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

pub use blocks::Block;
use farprof_unwind::Arch;
use instruction::{Case, Form};
pub use instruction::{Class, Flow, Instruction};
pub use loops::Loop;
pub use mix::{Body, Mix};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InstructionSet {
    X86_64,
    X86,
    /// With the length of the machine's SVE vectors, which the code does not state.
    Aarch64 {
        scalable_bits: u32,
    },
    /// 32-bit Arm and Thumb-2, which are told apart by their bytes.
    Arm,
    /// With the length of its vectors, as for aarch64.
    Riscv64 {
        scalable_bits: u32,
    },
}

impl InstructionSet {
    /// `architecture` is as `uname -m` prints it. `vector_bits` is the machine's widest, if known.
    pub fn named(architecture: &str, vector_bits: Option<u32>) -> Option<Self> {
        match architecture {
            "x86_64" => Some(Self::X86_64),
            "i686" => Some(Self::X86),
            "aarch64" => Some(Self::Aarch64 { scalable_bits: vector_bits.unwrap_or(128) }),
            "riscv64" => Some(Self::Riscv64 { scalable_bits: vector_bits.unwrap_or(128) }),
            _ if architecture == "arm" || architecture.starts_with("armv") => Some(Self::Arm),
            _ => None,
        }
    }

    fn decode(self, start: u64, code: &[u8]) -> Option<(Vec<Instruction>, Vec<Case>)> {
        start.checked_add(code.len() as u64)?;
        Some(match self {
            Self::X86_64 => (x86::decode(64, start, code), Vec::new()),
            Self::X86 => (x86::decode(32, start, code), Vec::new()),
            Self::Aarch64 { scalable_bits } => (aarch64::decode(start, code, scalable_bits), Vec::new()),
            Self::Arm => linked::decode((self, Arch::Arm), start, code, arm::describe),
            Self::Riscv64 { scalable_bits } => {
                linked::decode((self, Arch::Riscv64), start, code, riscv64::describer(scalable_bits))
            }
        })
    }

    /// Whether a function has a return, or a jump that may leave it.
    fn has_exit(self, start: u64, code: &[u8]) -> bool {
        let is_outside = |target: u64| target.wrapping_sub(start) >= code.len() as u64;
        let leaves = |one: &Instruction| {
            matches!((one.flow, one.referent), (Flow::Return | Flow::Indirect, _) | (Flow::Branch, None))
                || one.target().is_some_and(is_outside)
        };
        code.is_empty() || self.decode(start, code).is_none_or(|(all, _)| all.iter().any(leaves))
    }

    /// `code` begins with the instruction's bytes.
    pub fn text(self, instruction: &Instruction, code: &[u8]) -> String {
        let (address, code) = (instruction.address, code.get(..instruction.length.into()).unwrap_or(code));
        match self {
            _ if instruction.form == Form::Data => linked::data_text(code),
            Self::Arm => arm::text(instruction, code),
            Self::Riscv64 { .. } => riscv64::text(instruction, code),
            Self::X86_64 => x86::text(64, address, code),
            Self::X86 => x86::text(32, address, code),
            Self::Aarch64 { .. } => aarch64::text(address, code),
        }
    }
}

#[derive(Default)]
pub struct Callee<'a> {
    pub name: Option<String>,
    pub code: Option<&'a [u8]>,
}

#[derive(Debug, Clone)]
pub struct Function {
    /// In order of address, with no gaps.
    pub instructions: Vec<Instruction>,
    /// In order of address.
    pub blocks: Vec<Block>,
    /// Each comes after the loop that holds it.
    pub loops: Vec<Loop>,
}

impl Function {
    /// `callee` tells what is known of the function or GOT slot at an address. What follows a call that
    /// never returns is another block, which could otherwise close a false loop.
    pub fn decode<'a>(
        set: InstructionSet,
        start: u64,
        code: &[u8],
        callee: impl Fn(u64) -> Callee<'a>,
    ) -> Option<Self> {
        let (mut instructions, cases) = set.decode(start, code)?;
        let targets: HashSet<_> = instructions.iter().filter_map(Instruction::target).collect();
        let mut has_exit = HashMap::new();
        for index in 0..instructions.len() {
            let (call, next) = (instructions[index], instructions.get(index + 1));
            let Some(address) = call.referent.filter(|_| call.class == Class::Call) else { continue };
            let Callee { name, code } = callee(address);
            // Only a jump could lead to what follows such a call, which spares decoding most callees.
            let may_stop =
                next.is_some_and(|next| next.class == Class::Padding || targets.contains(&next.address));
            let lacks_exit = |code| !*has_exit.entry(address).or_insert_with(|| set.has_exit(address, code));
            if name.is_some_and(|name| blocks::never_returns(&name))
                || may_stop && code.is_some_and(lacks_exit)
            {
                instructions[index].flow = Flow::Stop;
            }
        }
        let mut blocks = blocks::find(&instructions, &cases);
        let loops = loops::find(&mut blocks);
        Some(Self { instructions, blocks, loops })
    }

    /// The index of the instruction that holds `address`.
    pub fn instruction_at(&self, address: u64) -> Option<usize> {
        instruction::holding(&self.instructions, address)
    }

    /// The index of the block that holds an instruction.
    pub fn block_of(&self, instruction: usize) -> usize {
        blocks::holding(&self.blocks, instruction)
    }

    /// The loops that hold a block, from the innermost out.
    pub fn loops_around(&self, block: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(self.blocks[block].innermost_loop, |inner| self.loops[*inner].parent)
    }

    /// The indices of a loop's instructions, without those of the loops within it.
    pub fn own_instructions(&self, index: usize) -> impl Iterator<Item = usize> + Clone {
        let blocks = self.loops[index].blocks.iter().map(|block| &self.blocks[*block]);
        blocks
            .filter(move |block| block.innermost_loop == Some(index))
            .flat_map(|own| own.instructions.clone())
    }

    /// The instructions from a loop's first to its last. Others may lie between them.
    pub fn extent(&self, index: usize) -> Range<usize> {
        let blocks = &self.loops[index].blocks;
        self.blocks[blocks[0]].instructions.start..self.blocks[blocks[blocks.len() - 1]].instructions.end
    }

    /// The conditional branches of a loop itself that repeat it or leave it.
    pub fn tests_of(&self, index: usize) -> impl Iterator<Item = usize> {
        let Loop { header, blocks, .. } = &self.loops[index];
        let decides = move |next: &usize| next == header || blocks.binary_search(next).is_err();
        (blocks.iter().map(|block| &self.blocks[*block]))
            .filter(move |block| block.innermost_loop == Some(index) && block.successors.iter().any(decides))
            .map(|block| block.instructions.end - 1)
            .filter(|last| self.instructions[*last].flow == Flow::Branch)
    }

    pub fn address_of(&self, block: usize) -> u64 {
        self.instructions[self.blocks[block].instructions.start].address
    }
}
