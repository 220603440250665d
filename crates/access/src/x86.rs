//! What an x86-64 instruction does to memory, and to the registers that addresses are made from.
//!
//! Registers go by the numbers that instructions give them. The tests compare this with a full decoder.

use farprof_unwind::X86Encoding;
use farprof_unwind::x86_effects::{Flow, flow, written};

pub const SP: usize = 4;
pub const DI: usize = 7;
/// Stands for the index of a gather or a scatter, which is in a vector.
const VECTOR: usize = 16;
/// Those that a callee need not keep.
const CALLER_SAVED: u32 = 0b1111_1100_0111;

/// A register, plus a multiple of another, plus a constant.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Sum {
    pub base: Option<usize>,
    pub index: Option<(usize, u64)>,
    pub constant: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Place {
    At(Sum),
    /// A push or a pop.
    Stack,
    ThreadLocal,
    /// The destination of a string instruction, which moves on as that works.
    String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Operand {
    pub place: Place,
    pub bytes: u8,
    pub writes: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Width {
    Whole,
    /// The low half, extended with zeros or with its sign.
    Unsigned,
    Signed,
}

/// A register's new value: a sum, with the operand in memory added if there is one.
#[derive(Debug, Clone, Copy)]
pub struct Assignment {
    pub register: usize,
    pub sum: Sum,
    pub width: Width,
}

#[derive(Debug, Clone, Copy)]
pub struct Step {
    pub address: u64,
    pub end: u64,
    pub flow: Flow,
    /// A bit for each register that it may write.
    pub written: u32,
    pub assignment: Option<Assignment>,
    pub operand: Option<Operand>,
    /// Whether the processor makes one operation of it and a branch that follows.
    pub fuses: bool,
    /// `mfence`, or a locked change of the stack that changes nothing, as compilers and Java write that.
    pub is_fence: bool,
}

/// What only the size and the address of an operand depend on.
#[derive(Default)]
struct Prefixes {
    is_thread_local: bool,
    /// The one that picks among the forms of a vector instruction: 66, F2 or F3.
    form: u8,
    vector_bytes: u8,
    is_evex: bool,
    broadcasts: bool,
}

impl Prefixes {
    fn of(code: &[u8], head: &X86Encoding) -> Self {
        const FORMS: [u8; 4] = [0, 0x66, 0xf3, 0xf2];
        let mut this = Self { vector_bytes: 16, ..Self::default() };
        for (at, byte) in code.iter().enumerate() {
            match (*byte, &code[at + 1..]) {
                (0x64 | 0x65, _) => this.is_thread_local = true,
                (0x66, _) if this.form == 0 => this.form = 0x66,
                (form @ (0xf2 | 0xf3), _) => this.form = form,
                (0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x66 | 0x67 | 0xf0, _) => {}
                _ if head.vex_register.is_none() => break,
                (0x62, [_, form, last, ..]) => {
                    (this.form, this.vector_bytes) = (FORMS[usize::from(form & 3)], 16 << (last >> 5 & 3));
                    (this.is_evex, this.broadcasts) = (true, last & 16 != 0);
                    break;
                }
                (0xc5, [last, ..]) | (_, [_, last, ..]) => {
                    (this.form, this.vector_bytes) = (FORMS[usize::from(last & 3)], 16 << (last >> 2 & 1));
                    break;
                }
                _ => break,
            }
        }
        this
    }
}

impl Step {
    pub fn stores(&self) -> bool {
        self.operand.is_some_and(|operand| operand.writes)
    }

    pub fn decode(code: &[u8], address: u64) -> Option<Self> {
        let head = X86Encoding::decode(code, true)?;
        let end = address.wrapping_add(head.length as u64);
        let (flow, opcode) = (flow(&head, end), (head.map, head.opcode));
        let pops_into = matches!(opcode, (0, 0x58..=0x5f | 0x8f)).then(|| head.other_register()).flatten();
        let moves_stack = matches!(opcode, (0, 0x50..=0x5f | 0x68 | 0x6a | 0x8f | 0x9c | 0x9d | 0xc9))
            || opcode == (0, 0xff) && head.extension() == 6;
        let registers = written(&head, true).into_iter().chain([
            pops_into,
            moves_stack.then_some(SP),
            // leave
            (opcode == (0, 0xc9)).then_some(SP + 1),
        ]);
        let clobbered = if matches!(flow, Flow::Call(_)) { CALLER_SAVED } else { 0 };
        let operand = match opcode {
            _ if head.has_memory() => operand(&head, &Prefixes::of(code, &head), end),
            (0, 0xa4 | 0xa5 | 0xaa | 0xab) => Some(Operand { place: Place::String, bytes: 1, writes: true }),
            _ => moves_stack.then(|| Operand {
                place: Place::Stack,
                bytes: 8,
                writes: pops_into.is_none() && !matches!(head.opcode, 0x9d | 0xc9),
            }),
        };
        Some(Self {
            address,
            end,
            flow,
            written: registers.flatten().fold(clobbered, |all, register| all | 1 << register),
            assignment: assignment(&head, end),
            operand,
            is_fence: code.starts_with(&[0x0f, 0xae, 0xf0])
                || code[0] == 0xf0 && opcode == (0, 0x83) && head.immediate == 0 && head.sib == Some(0x24),
            fuses: matches!(
                (opcode, head.extension()),
                ((0, 0x38..=0x3b | 0x84 | 0x85), _) | ((0, 0x80..=0x83), 7) | ((0, 0xf6 | 0xf7), 0)
            ),
        })
    }
}

fn address(head: &X86Encoding, end: u64, has_vector_index: bool) -> Sum {
    let (modrm, constant) = (head.modrm.unwrap_or(0), head.displacement as u64);
    if head.is_relative() {
        return Sum { constant: end.wrapping_add(constant), ..Sum::default() };
    }
    let base = head.sib.unwrap_or(modrm) & 7;
    let index = head.sib.and_then(|sib| {
        let index = if has_vector_index { VECTOR } else { usize::from(sib >> 3 & 7 | (head.rex & 2) << 2) };
        (index != SP).then_some((index, 1 << (sib >> 6)))
    });
    let base = (base != 5 || modrm >> 6 != 0).then(|| usize::from(base | (head.rex & 1) << 3));
    Sum { base, index, constant }
}

fn operand(head: &X86Encoding, prefixes: &Prefixes, end: u64) -> Option<Operand> {
    let (bytes, writes) = size_and_direction(head, prefixes)?;
    let mut sum = address(head, end, matches!((head.map, head.opcode), (2, 0x90..=0x93 | 0xa0..=0xa3)));
    // EVEX counts a short displacement in operands.
    if prefixes.is_evex && head.modrm? >> 6 == 1 {
        sum.constant = sum.constant.wrapping_mul(bytes.into());
    }
    let place = if prefixes.is_thread_local { Place::ThreadLocal } else { Place::At(sum) };
    (!head.has_short_address).then_some(Operand { place, bytes, writes })
}

/// The size of the operand in memory, and whether it is written. `None` if it is no access to data.
fn size_and_direction(head: &X86Encoding, prefixes: &Prefixes) -> Option<(u8, bool)> {
    let (opcode, extension, form) = (head.opcode, head.extension(), prefixes.form);
    let element = if head.is_wide() { 8 } else { 4 };
    let word = if head.is_narrow && !head.is_wide() { 2 } else { element };
    let sized = if opcode & 1 == 0 { 1 } else { word };
    let vector = if prefixes.broadcasts { element } else { prefixes.vector_bytes };
    let (is_legacy, is_scalar) = (head.vex_register.is_none(), form > 0x66);
    let float = match form {
        0xf3 => 4,
        0xf2 => 8,
        _ => vector,
    };
    // Without a prefix, an integer vector is MMX's.
    let packed = if form == 0 && is_legacy { 8 } else { vector };
    Some(match (head.map, opcode) {
        (0, 0x8d) | (1, 0x0d | 0x18..=0x1f) => return None,
        // The processor's control words are slow to save and load whatever their place.
        (1, 0xae) => return None,
        (0, 0..0x40) => (sized, opcode & 2 == 0 && opcode < 0x38),
        (0, 0x63) => (4, false),
        (0, 0x80..=0x83) => (sized, extension != 7),
        (0, 0x69 | 0x6b | 0x84 | 0x85 | 0x8a | 0x8b) => (sized, false),
        (0, 0x8c | 0x8e) => (2, opcode == 0x8c),
        (0, 0x8f) => (8, true),
        (0, 0xd8..=0xdf) => {
            let bytes = match (opcode, extension) {
                (0xdb, 5 | 7) => 10,
                (0xdc | 0xdd, 0..=3) | (0xdc, _) | (0xdf, 5 | 7) => 8,
                (0xd9, 5 | 7) | (0xdd..=0xdf, _) => 2,
                _ => 4,
            };
            (bytes, opcode & 1 == 1 && matches!(extension, 1..=3 | 6 | 7))
        }
        (0, 0xf6 | 0xf7) => (sized, matches!(extension, 2 | 3)),
        (0, 0xff) if extension >= 2 => (8, false),
        (0, _) => (sized, true),

        (1, 0x12 | 0x16) if form == 0xf3 || vector > 16 => (vector, false),
        (1, 0x12 | 0x13 | 0x16 | 0x17) => (8, opcode & 1 == 1),
        (1, 0x10 | 0x11 | 0x28 | 0x29 | 0x2b) => (float, opcode & 1 == 1),
        (1, 0x2a) if is_scalar => (element, false),
        (1, 0x2e | 0x2f) => (if form == 0x66 { 8 } else { 4 }, false),
        (1, 0x40..=0x4f | 0xa3 | 0xaf | 0xb8 | 0xbc | 0xbd) => (word, false),
        (1, 0x5a) if form == 0 && !prefixes.broadcasts => (vector / 2, false),
        (1, 0xe6) if form == 0xf3 && !prefixes.broadcasts => (vector / 2, false),
        (1, 0x14 | 0x15 | 0x5b | 0xc6) => (vector, false),
        (1, 0x2c | 0x2d | 0x51..=0x5f | 0xc2) => (float, false),
        (1, 0x7e) if form == 0xf3 => (8, false),
        (1, 0x6e | 0x7e) => (element, opcode == 0x7e),
        (1, 0x90..=0x9f) => (1, is_legacy || opcode == 0x91),
        (1, 0xb0 | 0xb1 | 0xc0 | 0xc1) => (sized, true),
        (1, 0xa4 | 0xa5 | 0xab..=0xad | 0xb3 | 0xbb | 0xc3) => (word, true),
        (1, 0xba) => (word, extension != 4),
        (1, 0xb6 | 0xbe) => (1, false),
        (1, 0xb7 | 0xbf | 0xc4) => (2, false),
        (1, 0xc7) => (2 * element, true),
        (1, 0xd6) => (8, true),
        (1, _) => (packed, matches!(opcode, 0x7f | 0xe7)),

        // Broadcasts.
        (2, 0x78) => (1, false),
        (2, 0x79) => (2, false),
        (2, 0x18 | 0x58) => (4, false),
        (2, 0x19 | 0x59) => (8, false),
        (2, 0x1a | 0x5a) => (16, false),
        (2, 0x1b | 0x5b) => (32, false),
        // Loads that widen, and with F3 stores that narrow.
        (2, 0x20..=0x25 | 0x30..=0x35) => {
            (vector / [2, 4, 8, 2, 4, 2][usize::from(opcode & 7)], form == 0xf3)
        }
        (2, 0x90..=0x93 | 0xa0..=0xa3) => (element, opcode >= 0xa0),
        (2, 0x63 | 0x8a | 0x8b) => (element, true),
        // Fused multiplications of scalars.
        (2, 0x99..=0xbf) if opcode & 9 == 9 => (element, false),
        (2, 0xf0) if form == 0xf2 => (1, false),
        (2, 0xf0..=0xf7) => (word, opcode == 0xf1 && form != 0xf2),
        (2, _) => (packed, matches!(opcode, 0x2e | 0x2f | 0x8e)),

        // Roundings, then extractions and insertions.
        (3, 0x0a | 0x17 | 0x21) => (4, opcode == 0x17),
        (3, 0x0b) => (8, false),
        (3, 0x14 | 0x20) => (1, opcode == 0x14),
        (3, 0x15) => (2, true),
        (3, 0x16 | 0x22 | 0xf0) => (element, opcode == 0x16),
        (3, 0x18 | 0x19 | 0x38 | 0x39) => (16, opcode & 1 == 1),
        (3, 0x1a | 0x1b | 0x3a | 0x3b) => (32, opcode & 1 == 1),
        (3, 0x1d) => (vector / 2, true),
        _ => (vector, false),
    })
}

/// Only what compilers make addresses with.
fn assignment(head: &X86Encoding, end: u64) -> Option<Assignment> {
    if head.map != 0 || head.is_narrow || head.has_short_address {
        return None;
    }
    let (register, other, immediate) = (head.register(), head.other_register(), head.immediate as u64);
    let plus = |base, constant| Sum { base, index: None, constant };
    let times = |index, factor| Sum { index: Some((index, factor)), ..Sum::default() };
    let added = |base, other: Option<usize>| Sum { base, index: other.map(|other| (other, 1)), constant: 0 };
    let (register, sum) = match (head.opcode, head.extension()) {
        (0x89, _) => (other?, plus(Some(register), 0)),
        (0x63 | 0x8b, _) => (register, plus(other, 0)),
        (0x8d, _) => (register, address(head, end, false)),
        (0x01, _) => (other?, added(other, Some(register))),
        (0x03, _) => (register, added(Some(register), other)),
        (0x05, _) => (0, plus(Some(0), immediate)),
        (0x81 | 0x83, 0) => (other?, plus(other, immediate)),
        (0x81 | 0x83, 5) => (other?, plus(other, immediate.wrapping_neg())),
        (0xc1, 4) => (other?, times(other?, 1 << (immediate & 63))),
        (0x69 | 0x6b, _) => (register, times(other?, immediate)),
        (0x98, _) if head.is_wide() => (0, plus(Some(0), 0)),
        (0xb8..=0xbf, _) if !head.is_wide() => (other?, plus(None, immediate)),
        (0xc7, 0) => (other?, plus(None, immediate)),
        _ => return None,
    };
    let width = match head.opcode {
        _ if !head.is_wide() => Width::Unsigned,
        0x63 | 0x98 => Width::Signed,
        _ => Width::Whole,
    };
    Some(Assignment { register, sum, width })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use farprof_elf::Elf;
    use iced_x86::{
        Decoder, DecoderOptions, FlowControl, Instruction, InstructionInfo, OpAccess, OpKind, Register,
    };

    use super::*;

    /// How the names start of those that work on the processor's state.
    const LEFT_OUT: &str = "Fnstenv Fldenv Fx Xs Xr Rdssp Rdpkru Ldmxcsr Stmxcsr VEX_Vldmxcsr VEX_Vstmxcsr";

    fn is_write(access: OpAccess) -> bool {
        matches!(
            access,
            OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite
        )
    }

    fn expected_operand(full: &Instruction, info: &InstructionInfo) -> Option<Operand> {
        let explicit = (0..full.op_count()).find(|at| full.op_kind(*at) == OpKind::Memory)?;
        let access = Some(info.op_access(explicit))
            .filter(|own| !matches!(own, OpAccess::NoMemAccess | OpAccess::None))?;
        let number = |register: Register| register.is_gpr64().then(|| register.number());
        let sum = Sum {
            base: number(full.memory_base()),
            index: number(full.memory_index()).map(|index| (index, full.memory_index_scale().into())),
            constant: full.memory_displacement64(),
        };
        let place = if full.segment_prefix() == Register::FS { Place::ThreadLocal } else { Place::At(sum) };
        Some(Operand { place, bytes: full.memory_size().size() as u8, writes: is_write(access) })
    }

    #[test]
    fn the_c_library_decodes_as_with_a_full_decoder() {
        let (mut factory, mut operands, mut wrong) =
            (iced_x86::InstructionInfoFactory::new(), 0, BTreeMap::new());
        for name in ["libc.so.6", "libm.so.6"] {
            let elf =
                Elf::open(&std::fs::File::open(format!("/lib/x86_64-linux-gnu/{name}")).unwrap()).unwrap();
            let code = &elf.bytes()[elf.section(".text").unwrap().stored];
            for full in Decoder::new(64, code, DecoderOptions::NONE) {
                let (bytes, name) = (&code[full.ip() as usize..][..full.len()], format!("{:?}", full.code()));
                // AMD has abandoned it.
                let is_fma4 = name.starts_with("VEX_Vf") && bytes[1] & 31 == 3;
                if is_fma4 || LEFT_OUT.split(' ').any(|start| name.starts_with(start)) {
                    continue;
                }
                let (own, info) = (Step::decode(bytes, full.ip()).unwrap(), factory.info(&full));
                let written = info
                    .used_registers()
                    .iter()
                    .filter(|used| used.register().is_gpr() && is_write(used.access()));
                let written =
                    written.fold(0, |all, used| all | 1 << used.register().full_register().number());
                let explicit = own.operand.filter(|own| !matches!(own.place, Place::Stack | Place::String));
                operands += usize::from(explicit.is_some());
                if explicit != expected_operand(&full, info)
                    || full.flow_control() == FlowControl::Next && written & !own.written != 0
                {
                    wrong.insert(
                        name,
                        format!("{bytes:02x?} {:?} {:?}", own.operand, expected_operand(&full, info)),
                    );
                }
            }
        }
        assert!(wrong.is_empty() && operands > 50_000, "{wrong:#?}");
    }
}
