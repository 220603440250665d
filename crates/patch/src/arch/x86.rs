//! Decodes and writes x86-64 code. A full decoder would make the agent a third larger, so this one
//! finds only lengths, branches and addresses. The tests compare it with a full one.

use super::Encoder;
use crate::instruction::{Flow, Instruction, Operand};
use crate::trampoline::{COUNTERS_SLOT, Counter, Emitter, Sharding};

pub const ENCODER: Encoder = Encoder {
    jump,
    jump_bytes: JUMP_BYTES,
    reach: (1 << 31) - 64,
    short_jump: Some((short_jump, SHORT_JUMP_BYTES)),
    must_reach_data: true,
    count,
    relocate,
};

const MAX_LENGTH: usize = 15;
const JUMP_BYTES: usize = 5;
const SHORT_JUMP_BYTES: usize = 2;
const RED_ZONE: u32 = 128;
/// `lea -128(%rsp), %rsp` and `lea 128(%rsp), %rsp`
const SKIP_RED_ZONE: [u8; 5] = [0x48, 0x8d, 0x64, 0x24, 0x80];
const RETURN_TO_RED_ZONE: [u8; 8] = [0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0];

/// An instruction up to and including its opcode.
#[derive(Default)]
struct Head {
    length: usize,
    /// 0 for one-byte opcodes, 1 for those after 0F, and so on as VEX numbers them.
    map: u8,
    opcode: u8,
    rex: u8,
    /// The prefixes 66, 67, and F2 or F3.
    is_narrow: bool,
    has_short_address: bool,
    repeats: bool,
}

#[inline]
fn head(code: &[u8]) -> Option<Head> {
    let mut head = Head::default();
    let mut at = 0;
    loop {
        let byte = *code.get(at)?;
        match byte {
            0x66 => head.is_narrow = true,
            0x67 => head.has_short_address = true,
            0xf2 | 0xf3 => head.repeats = true,
            0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64 | 0x65 | 0xf0 => {}
            _ => break,
        }
        // REX counts only as the last prefix.
        head.rex = if byte & 0xf0 == 0x40 { byte } else { 0 };
        at += 1;
    }
    let (map, escape_bytes) = match code[at..] {
        [0x0f, 0x38, ..] => (2, 2),
        [0x0f, 0x3a, ..] => (3, 2),
        [0x0f, ..] => (1, 1),
        [0xc5, ..] => (1, 2),
        [0xc4, next, ..] if next & 31 != 0 => (next & 31, 3),
        [0x8f, next, ..] if next & 31 >= 8 => (next & 31, 3),
        [0x62, next, ..] if next & 7 != 0 => (next & 7, 4),
        _ => (0, 0),
    };
    Some(Head { map, opcode: *code.get(at + escape_bytes)?, length: at + escape_bytes + 1, ..head })
}

/// Whether the opcode has a ModRM byte, and the size of its immediate.
#[inline]
fn shape(head: &Head, next: u8) -> Option<(bool, usize)> {
    let is_wide = head.rex & 8 != 0;
    let word = if head.is_narrow && !is_wide { 2 } else { 4 };
    Some(match (head.map, head.opcode) {
        (0, opcode @ 0..0x40) => match opcode & 7 {
            0..4 => (true, 0),
            4 => (false, 1),
            5 => (false, word),
            _ => return None,
        },
        (0, 0x60..=0x62 | 0x82 | 0x9a | 0xc4 | 0xce | 0xd4..=0xd6 | 0xea) => return None,
        (0, 0x69 | 0x81 | 0xc7) => (true, word),
        (0, 0x6b | 0x80 | 0x83 | 0xc0 | 0xc1 | 0xc6) => (true, 1),
        (0, 0xf6) if next & 0x30 == 0 => (true, 1),
        (0, 0xf7) if next & 0x30 == 0 => (true, word),
        (0, 0x63 | 0x84..=0x8f | 0xd0..=0xd3 | 0xd8..=0xdf | 0xf6 | 0xf7 | 0xfe | 0xff) => (true, 0),
        (0, 0x6a | 0x70..=0x7f | 0xa8 | 0xb0..=0xb7 | 0xcd | 0xe0..=0xe7 | 0xeb) => (false, 1),
        (0, 0xb8..=0xbf) if is_wide => (false, 8),
        (0, 0x68 | 0xa9 | 0xb8..=0xbf) => (false, word),
        (0, 0xa0..=0xa3) => (false, if head.has_short_address { 4 } else { 8 }),
        (0, 0xc2 | 0xca) => (false, 2),
        (0, 0xc8) => (false, 3),
        (0, 0xe8 | 0xe9) | (1, 0x80..=0x8f) => (false, 4),
        (0, _) => (false, 0),
        (1, 0x05..=0x09 | 0x0b | 0x0e | 0x30..=0x37 | 0x77 | 0xa0..=0xa2 | 0xa8..=0xaa | 0xc8..=0xcf) => {
            (false, 0)
        }
        (1, 0x0f | 0x70..=0x73 | 0xa4 | 0xac | 0xba | 0xc2 | 0xc4..=0xc6) | (3 | 8, _) => (true, 1),
        (10, _) => (true, 4),
        (1 | 2 | 5 | 6 | 9, _) => (true, 0),
        _ => return None,
    })
}

fn signed(bytes: &[u8]) -> i64 {
    match *bytes {
        [byte] => (byte as i8).into(),
        [a, b, c, d] => i32::from_le_bytes([a, b, c, d]).into(),
        _ => 0,
    }
}

#[inline]
pub fn decode(code: &[u8], address: u64) -> Option<Instruction> {
    let code = &code[..code.len().min(MAX_LENGTH)];
    let head = head(code)?;
    let modrm = code.get(head.length).copied().unwrap_or(0);
    let (has_modrm, immediate_bytes) = shape(&head, modrm)?;
    let (mode, extension, register) = (modrm >> 6, modrm >> 3 & 7, modrm & 7);
    let has_memory = has_modrm && mode != 3;
    let sib = if has_memory && register == 4 { Some(*code.get(head.length + 1)?) } else { None };
    let is_relative = has_memory && mode == 0 && register == 5;
    let is_absolute = mode == 0 && sib.is_some_and(|sib| sib & 7 == 5);
    let displacement_bytes = match mode {
        1 if has_memory => 1,
        2 if has_memory => 4,
        _ if is_relative || is_absolute => 4,
        _ => 0,
    };
    let displacement_at = head.length + usize::from(has_modrm) + usize::from(sib.is_some());
    let immediate_at = displacement_at + displacement_bytes;
    let length = immediate_at + immediate_bytes;
    let immediate = signed(code.get(immediate_at..length)?);
    let displacement = signed(&code[displacement_at..immediate_at]);
    let from_end = |distance| address.wrapping_add(length as u64).wrapping_add_signed(distance);

    let opcode = (head.map, head.opcode);
    let flow = match opcode {
        (0, 0x70..=0x7f | 0xe0..=0xe3) | (1, 0x80..=0x8f) => Flow::Branch(from_end(immediate)),
        // xbegin
        (0, 0xc7) if modrm == 0xf8 => Flow::Branch(from_end(immediate)),
        (0, 0xe9 | 0xeb) => Flow::Jump(from_end(immediate)),
        (0, 0xe8) => Flow::Call(from_end(immediate)),
        (0, 0xff) if extension == 4 => Flow::IndirectJump,
        (0, 0xc2 | 0xc3 | 0xf4) | (1, 0x0b) => Flow::End,
        (0, 0x90) if head.rex & 1 == 0 && !head.repeats => Flow::Padding,
        (0, 0xcc) | (1, 0x1f) => Flow::Padding,
        // endbr64
        (1, 0x1e) if head.repeats && modrm == 0xfa => Flow::Landing,
        _ => Flow::Next,
    };
    let is_lea = opcode == (0, 0x8d);
    let operand = match opcode {
        _ if is_relative && is_lea => Operand::Address(from_end(displacement)),
        _ if is_relative => Operand::Memory(from_end(displacement)),
        _ if is_absolute => Operand::Absolute(displacement as u64),
        (0, 0x68 | 0xb8..=0xbf | 0xc7) => Operand::Absolute(immediate as u64),
        _ => Operand::None,
    };
    let is_pinned = match opcode {
        (0, 0xca..=0xcd | 0xcf | 0xe0..=0xe3 | 0xf1 | 0xf4) => true,
        (1, 0x05 | 0x07 | 0x0b | 0x34 | 0x35 | 0xb9 | 0xff) => true,
        (0, 0xc7) => modrm == 0xf8,
        (0, 0xff) => matches!(extension, 2 | 3 | 5),
        // Vendors disagree on what the prefix does to a branch.
        (0, 0x70..=0x7f | 0xe8 | 0xe9 | 0xeb) | (1, 0x80..=0x8f) => head.is_narrow,
        _ => false,
    };
    let is_on_stack = sib == Some(0x24) && head.rex & 3 == 0;
    let follows_pointer = has_memory && !is_relative && !is_on_stack && !is_lea && flow != Flow::Padding;
    Some(Instruction {
        length,
        flow,
        operand,
        displacement_at,
        is_movable: !(is_pinned || is_relative && head.has_short_address),
        may_fault: follows_pointer
            || matches!(opcode, (0, 0xa0..=0xa7 | 0xaa..=0xaf))
            || matches!(opcode, (0, 0xf6 | 0xf7)) && extension >= 6,
    })
}

/// An instruction at `from` that ends with the distance to `to`.
fn relative(opcode: &[u8], from: u64, to: u64) -> Vec<u8> {
    let distance = to.wrapping_sub(from).wrapping_sub(opcode.len() as u64 + 4) as u32;
    [opcode, &distance.to_le_bytes()].concat()
}

fn jump(from: u64, to: u64) -> Vec<u8> {
    relative(&[0xe9], from, to)
}

fn short_jump(from: u64, to: u64) -> Vec<u8> {
    vec![0xeb, to.wrapping_sub(from).wrapping_sub(SHORT_JUMP_BYTES as u64) as u8]
}

fn count(out: &mut Emitter, counter: Counter) {
    out.put(&SKIP_RED_ZONE);
    out.pushed(RED_ZONE);
    out.put(&[0x50]); // push %rax
    out.pushed(RED_ZONE + 8);
    out.put(&[0x51]); // push %rcx
    out.pushed(RED_ZONE + 16);
    out.put(&[0x9f, 0x0f, 0x90, 0xc0]); // lahf; seto %al
    match counter.sharding {
        Sharding::ByCpu => out.put(&[0xf3, 0x0f, 0xc7, 0xf9]), // rdpid %rcx
        Sharding::ByThread => {
            out.put(&[0x48, 0x89, 0xe1, 0x48, 0xc1, 0xe9, 20]); // mov %rsp, %rcx; shr $20, %rcx
            out.put(&[0x69, 0xc9, 0xb1, 0x79, 0x37, 0x9e]); // imul $0x9e3779b1, %ecx
            out.put(&[0xc1, 0xe9, 26]); // shr $26, %ecx
        }
    }
    out.put(&[0x83, 0xe1, counter.shard_mask]); // and $mask, %ecx
    out.put(&[0x69, 0xc9]); // imul $stride, %ecx
    out.put(&counter.shard_bytes.to_le_bytes());
    out.put(&relative(&[0x48, 0x03, 0x0d], out.here(), out.slot(COUNTERS_SLOT))); // add counters, %rcx
    out.put(&[0xf0, 0x48, 0xff, 0x81]); // lock incq offset(%rcx)
    out.put(&counter.offset.to_le_bytes());
    out.put(&[0x04, 0x7f, 0x9e, 0x59]); // add $127, %al; sahf; pop %rcx
    out.pushed(RED_ZONE + 8);
    out.put(&[0x58]); // pop %rax
    out.pushed(RED_ZONE);
    if let Some(hook) = counter.hook {
        out.put(&relative(&[0xff, 0x15], out.here(), out.slot(hook as usize))); // call *hook
    }
    out.put(&RETURN_TO_RED_ZONE);
}

/// Writes what does the work of `instruction`, whose `bytes` ended at `end`.
fn relocate(out: &mut Emitter, instruction: &Instruction, bytes: &[u8], end: u64) {
    match (instruction.flow, instruction.operand) {
        (Flow::Jump(target), _) => out.put(&jump(out.here(), target)),
        (Flow::Branch(target), _) => {
            let condition = head(bytes).map_or(0, |head| head.opcode & 15);
            out.put(&relative(&[0x0f, 0x80 | condition], out.here(), target));
        }
        // The callee must return into the function, whose unwind tables and handlers then apply.
        (Flow::Call(target), _) => {
            out.put(&[0xff, 0x35, JUMP_BYTES as u8, 0, 0, 0]); // push what follows the jump
            out.pushed(8);
            out.put(&jump(out.here(), target));
            out.put(&out.in_process(end).to_le_bytes());
        }
        (_, Operand::Address(target) | Operand::Memory(target)) => {
            let distance = target.wrapping_sub(out.here()).wrapping_sub(bytes.len() as u64) as u32;
            out.put(&bytes[..instruction.displacement_at]);
            out.put(&distance.to_le_bytes());
            out.put(&bytes[instruction.displacement_at + 4..]);
        }
        _ => out.put(bytes),
    }
}
