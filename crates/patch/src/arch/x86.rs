//! Decodes and writes x86-64 code. The tests compare the decoding with a full decoder's.

use farprof_unwind::X86Encoding;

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

const JUMP_BYTES: usize = 5;
const SHORT_JUMP_BYTES: usize = 2;
const RED_ZONE: u32 = 128;
/// `lea -128(%rsp), %rsp` and `lea 128(%rsp), %rsp`
const SKIP_RED_ZONE: [u8; 5] = [0x48, 0x8d, 0x64, 0x24, 0x80];
const RETURN_TO_RED_ZONE: [u8; 8] = [0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0];

#[inline]
pub fn decode(code: &[u8], address: u64) -> Option<Instruction> {
    let head = X86Encoding::decode(code, true)?;
    let X86Encoding { length, sib, displacement_at, displacement, immediate, .. } = head;
    let (modrm, extension) = (head.modrm.unwrap_or(0), head.extension());
    let (has_memory, is_relative) = (head.has_memory(), head.is_relative());
    let is_absolute = modrm >> 6 == 0 && sib.is_some_and(|sib| sib & 7 == 5);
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
            let condition = X86Encoding::decode(bytes, true).map_or(0, |head| head.opcode & 15);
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
