//! Decodes and writes the few aarch64 instructions that depend on where they lie.

use super::Encoder;
use crate::instruction::{Flow, Instruction, Operand};
use crate::trampoline::{COUNTERS_SLOT, Counter, Emitter};

pub const ENCODER: Encoder = Encoder {
    jump,
    jump_bytes: 4,
    reach: (1 << 27) - 64,
    short_jump: None,
    must_reach_data: false,
    count,
    relocate,
};

const LINK_REGISTER: u32 = 30;

/// The signed field of `bits` bits that starts at bit `low`.
fn field(word: u32, low: u32, bits: u32) -> i64 {
    ((word << (32 - low - bits)) as i32 >> (32 - bits)).into()
}

/// The width of a conditional branch's distance: b.cond, cbz and cbnz, or tbz and tbnz.
fn branch_bits(word: u32) -> Option<u32> {
    match word >> 24 {
        0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => Some(19),
        0x36 | 0x37 | 0xb6 | 0xb7 => Some(14),
        _ => None,
    }
}

pub fn decode(word: u32, address: u64) -> Instruction {
    let plain = Instruction::plain(4);
    let pinned = Instruction { is_movable: false, ..plain };
    let target = |low, bits| address.wrapping_add_signed(4 * field(word, low, bits));
    let adr_distance = field(word, 5, 19) << 2 | i64::from(word >> 29 & 3);
    if let Some(bits) = branch_bits(word) {
        return Instruction { flow: Flow::Branch(target(5, bits)), ..plain };
    }
    match word {
        0xd503_201f => Instruction { flow: Flow::Padding, ..plain },
        // bti, paciasp and pacibsp
        0xd503_241f | 0xd503_245f | 0xd503_249f | 0xd503_24df | 0xd503_233f | 0xd503_237f => {
            Instruction { flow: Flow::Landing, ..plain }
        }
        _ if word >> 26 == 0x05 => Instruction { flow: Flow::Jump(target(0, 26)), ..plain },
        _ if word >> 26 == 0x25 => Instruction { flow: Flow::Call(target(0, 26)), ..plain },
        // Branches to a register: br, blr and ret, with or without authentication.
        _ if word >> 25 == 0x6b => match word >> 21 & 7 {
            0 => Instruction { flow: Flow::IndirectJump, ..plain },
            2 => Instruction { flow: Flow::End, ..plain },
            _ => pinned,
        },
        // adr and adrp
        _ if word & 0x9f00_0000 == 0x1000_0000 => {
            Instruction { operand: Operand::Address(address.wrapping_add_signed(adr_distance)), ..plain }
        }
        _ if word & 0x9f00_0000 == 0x9000_0000 => {
            let page = (address & !0xfff).wrapping_add_signed(adr_distance << 12);
            Instruction { operand: Operand::Address(page), ..plain }
        }
        // Loads of a literal.
        _ if word & 0x3b00_0000 == 0x1800_0000 => {
            Instruction { operand: Operand::Memory(target(5, 19)), ..pinned }
        }
        // System calls and traps, exclusive accesses, and udf.
        _ if word >> 24 == 0xd4 || word & 0x3f80_0000 == 0x0800_0000 || word >> 16 == 0 => pinned,
        _ => Instruction { may_fault: word & 0x0a00_0000 == 0x0800_0000 && word >> 5 & 31 != 31, ..plain },
    }
}

fn jump(from: u64, to: u64) -> Vec<u8> {
    (0x1400_0000 | (to.wrapping_sub(from) >> 2) as u32 & 0x03ff_ffff).to_le_bytes().to_vec()
}

fn put(out: &mut Emitter, words: &[u32]) {
    for word in words {
        out.put(&word.to_le_bytes());
    }
}

fn load_address(out: &mut Emitter, register: u32, address: u64) {
    let pages = (address >> 12).wrapping_sub(out.here() >> 12) as u32;
    let adrp = 0x9000_0000 | (pages & 3) << 29 | (pages >> 2 & 0x7_ffff) << 5 | register;
    let add = 0x9100_0000 | (address as u32 & 0xfff) << 10 | register << 5 | register;
    put(out, &[adrp, add]);
}

fn load_slot(out: &mut Emitter, register: u32, slot: usize) {
    load_address(out, register, out.slot(slot));
    put(out, &[0xf940_0000 | register << 5 | register]);
}

/// movz and movk into w2.
fn load_w2(out: &mut Emitter, value: u32) {
    put(out, &[0x5280_0002 | (value & 0xffff) << 5, 0x72a0_0002 | (value >> 16) << 5]);
}

/// User code cannot read its CPU's number here, so shards always go by the thread pointer.
fn count(out: &mut Emitter, counter: Counter) {
    put(out, &[0xa9be_07e0]); // stp x0, x1, [sp, -32]!
    out.pushed(32);
    put(out, &[0xa901_7be2]); // stp x2, x30, [sp, 16]
    put(out, &[0xd53b_d040, 0xd34c_fc00]); // mrs x0, tpidr_el0; lsr x0, x0, 12
    load_w2(out, 0x9e37_79b1);
    put(out, &[0x1b02_7c00, 0x531a_7c00]); // mul w0, w0, w2; lsr w0, w0, 26
    put(out, &[0x5280_0002 | u32::from(counter.shard_mask) << 5, 0x0a02_0000]); // and w0, w0, mask
    load_slot(out, 1, COUNTERS_SLOT);
    load_w2(out, counter.shard_bytes);
    put(out, &[0x9b02_0401]); // madd x1, x0, x2, x1
    load_w2(out, counter.offset);
    put(out, &[0x8b02_0021]); // add x1, x1, x2
    // 1: ldxr x0, [x1]; add x0, x0, 1; stxr w2, x0, [x1]; cbnz w2, 1b
    put(out, &[0xc85f_7c20, 0x9100_0400, 0xc802_7c20, 0x35ff_ffa2]);
    if let Some(hook) = counter.hook {
        load_slot(out, 2, hook as usize);
        put(out, &[0xf940_03e0, 0xd63f_0040]); // ldr x0, [sp]; blr x2
    }
    put(out, &[0xa941_7be2, 0xa8c2_07e0]); // ldp x2, x30, [sp, 16]; ldp x0, x1, [sp], 32
}

/// Writes what does the work of `instruction`, whose `bytes` ended at `end`.
fn relocate(out: &mut Emitter, instruction: &Instruction, bytes: &[u8], end: u64) {
    let word = bytes.first_chunk().map_or(0, |bytes| u32::from_le_bytes(*bytes));
    match (instruction.flow, instruction.operand) {
        (Flow::Jump(target), _) => out.put(&jump(out.here(), target)),
        (Flow::Branch(target), _) => {
            // Its own reach is too short, so it leads to a jump that the other path steps over.
            let distance = ((1 << branch_bits(word).unwrap_or(0)) - 1) << 5;
            put(out, &[word & !distance | 2 << 5, 0x1400_0002]);
            out.put(&jump(out.here(), target));
        }
        (Flow::Call(target), _) => {
            load_address(out, LINK_REGISTER, end);
            out.put(&jump(out.here(), target));
        }
        // Register 31 would be the stack pointer to `add`.
        (_, Operand::Address(address)) if word & 31 != 31 => load_address(out, word & 31, address),
        _ => out.put(bytes),
    }
}
