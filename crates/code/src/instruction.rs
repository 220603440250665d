//! What the analyses need to know of an instruction, on any architecture.

/// Where control goes next.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Flow {
    /// To the next instruction, as after a call.
    #[default]
    Next,
    /// To the referent, or to the next instruction. Without a referent, it is a conditional return or switch.
    Branch,
    /// To the referent.
    Jump,
    /// To an address from a register or from memory.
    Indirect,
    Return,
    /// Nowhere, as after a trap.
    Stop,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Class {
    /// Moves, shuffles, and everything else.
    #[default]
    Other,
    Padding,
    Integer,
    /// Addition or subtraction of floating-point numbers, also fused with a multiplication.
    FloatAdd,
    Float,
    /// Bitwise operations on floating-point registers, which scalar code uses too.
    FloatLogic,
    /// Division and square roots, which take several times as long as other arithmetic.
    Divide,
    Atomic,
    Call,
    Branch,
}

/// How its bytes are to be read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Form {
    #[default]
    Plain,
    Thumb {
        condition: u8,
    },
    /// A constant or a table among the instructions.
    Data,
}

/// Where a jump through a table is known to lead.
pub struct Case {
    /// The index of the jump.
    pub switch: usize,
    pub address: u64,
}

/// A set of registers: the general ones from bit 0, and the vector ones from bit 32.
pub type Registers = u64;
pub const FIRST_VECTOR: u32 = 32;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Instruction {
    pub address: u64,
    pub length: u8,
    pub flow: Flow,
    pub class: Class,
    /// The code or data that it names.
    pub referent: Option<u64>,
    /// The width of the vectors that it works on or moves. Zero if it takes one element.
    pub vector_bits: u32,
    pub loads: bool,
    pub stores: bool,
    pub(crate) form: Form,
    pub(crate) reads: Registers,
    pub(crate) writes: Registers,
    /// Those that make the address of its memory operand.
    pub(crate) addressing: Registers,
    /// Whether that address has an index register, as a jump table's has.
    pub(crate) is_indexed: bool,
    /// Whether it gives back stack, as an epilogue does.
    pub(crate) pops: bool,
}

impl Instruction {
    /// The address of its last byte.
    pub fn last(&self) -> u64 {
        self.address + u64::from(self.length) - 1
    }

    /// Where it jumps or branches to.
    pub fn target(&self) -> Option<u64> {
        self.referent.filter(|_| matches!(self.flow, Flow::Branch | Flow::Jump))
    }

    pub(crate) fn is_arithmetic(&self) -> bool {
        matches!(self.class, Class::Integer | Class::FloatAdd | Class::Float | Class::Divide)
    }
}

pub fn holding(instructions: &[Instruction], address: u64) -> Option<usize> {
    let index = instructions.partition_point(|instruction| instruction.address <= address).checked_sub(1)?;
    (address <= instructions[index].last()).then_some(index)
}

/// Whether `name` starts with one of the words of `starts`.
pub fn starts_with_any(name: &str, starts: &str) -> bool {
    starts.split(' ').any(|start| name.starts_with(start))
}

/// Whether `name` is one of the words of `names`.
pub fn is_any(name: &str, names: &str) -> bool {
    names.split(' ').any(|known| name == known)
}
