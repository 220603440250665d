//! Machine code as instructions, basic blocks and nested loops.
//!
//! It works from a function's bytes alone, which may be anything. It knows no samples and no files.

mod aarch64;
mod blocks;
mod instruction;
mod loops;
mod mix;
mod x86;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

pub use blocks::Block;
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
}

impl InstructionSet {
    /// `architecture` is as `uname -m` prints it. `vector_bits` is the machine's widest, if known.
    pub fn named(architecture: &str, vector_bits: Option<u32>) -> Option<Self> {
        match architecture {
            "x86_64" => Some(Self::X86_64),
            "i686" => Some(Self::X86),
            "aarch64" => Some(Self::Aarch64 { scalable_bits: vector_bits.unwrap_or(128) }),
            _ => None,
        }
    }

    fn decode(self, start: u64, code: &[u8]) -> Option<Vec<Instruction>> {
        start.checked_add(code.len() as u64)?;
        Some(match self {
            Self::X86_64 => x86::decode(64, start, code),
            Self::X86 => x86::decode(32, start, code),
            Self::Aarch64 { scalable_bits } => aarch64::decode(start, code, scalable_bits),
        })
    }

    /// Whether a function has a return, or a jump that may leave it.
    fn has_exit(self, start: u64, code: &[u8]) -> bool {
        let is_outside = |target: u64| target.wrapping_sub(start) >= code.len() as u64;
        let leaves = |one: &Instruction| {
            matches!(one.flow, Flow::Return | Flow::Indirect) || one.target().is_some_and(is_outside)
        };
        code.is_empty() || self.decode(start, code).is_none_or(|all| all.iter().any(leaves))
    }

    /// The text of the instruction that `code` begins with.
    pub fn text(self, address: u64, code: &[u8]) -> String {
        match self {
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
        let mut instructions = set.decode(start, code)?;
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
        let mut blocks = blocks::find(&instructions);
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
