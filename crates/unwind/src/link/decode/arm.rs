//! 32-bit Arm's A32 instructions, and the forms that Thumb-2 shares with them.

use super::*;

pub const IP: u8 = 12;
pub const SP: u8 = 13;
pub const LR: u8 = 14;
pub const PC: u8 = 15;

pub fn decode(word: u32, pc: u64) -> Instruction {
    let (base, register, ahead) = (field(word, 16, 4), field(word, 12, 4), pc.wrapping_add(8));
    let (loads, target) = (word >> 20 & 1 == 1, relative(ahead, signed(word << 2, 26)));
    let instruction = match word >> 24 {
        0xfa | 0xfb => return goes(Flow::Call(Some(target | u64::from(word >> 23 & 2) | 1))),
        0xf4 if !loads => return vectors(word),
        0xf0.. => return PLAIN,
        _ if word == 0 || word & 0x0ff0_00f0 == 0x07f0_00f0 => return goes(Flow::Trap),
        // The linker's veneers for far jumps are stubs too.
        _ if matches!(word, 0xe08c_f00f | 0xe08f_f00c | 0xe51f_f004) => goes(Flow::Return(LR)),
        _ => match field(word, 25, 3) {
            0 if word & 0x90 == 0x90 => extra(word, ahead),
            0 | 1 => arithmetic(word, ahead),
            2 => single(loads, word >> 22 & 1 == 0, register, base, indexing(word, word & 0xfff), ahead),
            // Multiplications and divisions name their result first.
            3 if word & 0x10 != 0 => {
                clobber(if word >> 24 & 1 == 1 && word >> 21 & 7 <= 4 { base } else { register })
            }
            3 if loads && (register, base) == (PC, PC) => goes(Flow::Switch(Table::Addresses)),
            3 => unknown_address(loads, register).and_clobber(if indexing(word, 1).1 == 0 {
                ZERO
            } else {
                base
            }),
            4 => multiple(word),
            5 => goes(if word >> 24 & 1 == 1 { Flow::Call(Some(target)) } else { Flow::Jump(target) }),
            _ if field(word, 24, 4) == 15 => does(Effect::SystemCall),
            _ => coprocessor(word, ahead),
        },
    };
    Instruction { condition: field(word, 28, 4), ..instruction }
}

/// The offset of an access, and how far its base moves.
pub fn indexed(is_before: bool, is_up: bool, writes_back: bool, amount: u32) -> (i32, i32) {
    let amount = if is_up { amount as i32 } else { -(amount as i32) };
    (if is_before { amount } else { 0 }, if writes_back || !is_before { amount } else { 0 })
}

pub fn indexing(word: u32, amount: u32) -> (i32, i32) {
    indexed(word >> 24 & 1 == 1, word >> 23 & 1 == 1, word >> 21 & 1 == 1, amount)
}

pub fn literal(to: u8, ahead: u64, offset: i32, bytes: u8) -> Instruction {
    does(Effect::Literal { to, address: relative(ahead & !3, offset), bytes })
}

pub fn jump_through(register: u8) -> Instruction {
    goes(if register == LR { Flow::Return(LR) } else { Flow::Indirect })
}

pub fn unknown_address(loads: bool, register: u8) -> Instruction {
    match register {
        _ if !loads => PLAIN,
        PC => goes(Flow::Indirect),
        _ => clobber(register),
    }
}

/// A load or store of one register. `ahead` is what the program counter reads as.
pub fn single(loads: bool, is_word: bool, register: u8, base: u8, at: (i32, i32), ahead: u64) -> Instruction {
    match (register, base) {
        _ if !is_word => add(base, base, at.1).and_clobber(if loads { register } else { ZERO }),
        (PC, SP) if loads => Instruction { flow: Flow::Return(PC), ..transfer(true, PC, 0, SP, at) },
        (PC, IP) if loads && at.0 == at.1 => goes(Flow::Return(LR)),
        // The PLT's first entry, after which come other stubs.
        (PC, LR) if loads => goes(Flow::Trap),
        (PC, _) => unknown_address(loads, PC),
        (_, PC) => literal(register, ahead, at.0, 4),
        _ => transfer(loads, register, 0, base, at),
    }
}

pub fn pair(loads: bool, [first, second]: [u8; 2], base: u8, at: (i32, i32), ahead: u64) -> Instruction {
    match base {
        PC => literal(first, ahead, at.0, 8).and_clobber(second),
        _ => transfer(loads, first, bit(second), base, at),
    }
}

/// `ldm` and `stm`, and so `push` and `pop`.
pub fn multiple(word: u32) -> Instruction {
    let (list, base, loads) = (word & 0xffff, field(word, 16, 4), word >> 20 & 1 == 1);
    let (is_before, is_up, size) = (word >> 24 & 1 == 1, word >> 23 & 1 == 1, 4 * list.count_ones() as i32);
    let offset = if is_up { 0 } else { -size } + if is_before == is_up { 4 } else { 0 };
    let step = i32::from(field(word, 21, 1)) * if is_up { size } else { -size };
    let flow = match list {
        0 => return goes(Flow::Trap),
        0x8000.. if loads => Flow::Return(PC),
        _ => Flow::Next,
    };
    Instruction {
        flow,
        ..transfer(loads, list.trailing_zeros() as u8, list & (list - 1), base, (offset, step))
    }
}

/// Floating point, and the system's registers.
pub fn coprocessor(word: u32, ahead: u64) -> Instruction {
    let (base, register, loads) = (field(word, 16, 4), field(word, 12, 4), word >> 20 & 1 == 1);
    let at = indexing(word, 4 * (word & 0xff));
    match field(word, 24, 4) {
        14 if loads && word & 0x10 != 0 => clobber(register),
        14 | 15 => PLAIN,
        _ if word & 0x0ff0_0000 == 0x0c50_0000 => clobber(register).and_clobber(base),
        _ if word >> 21 & 1 == 1 => add(base, base, at.1),
        13 if base == PC => literal(ZERO, ahead, at.0, 4 << (word >> 8 & 1)),
        _ => PLAIN,
    }
}

/// NEON's loads and stores.
pub fn vectors(word: u32) -> Instruction {
    const REGISTERS_BY_TYPE: [i32; 11] = [4, 4, 4, 4, 3, 3, 3, 1, 2, 2, 2];
    let base = field(word, 16, 4);
    match (field(word, 0, 4), REGISTERS_BY_TYPE.get(usize::from(field(word, 8, 4)))) {
        (PC, _) => PLAIN,
        (SP, Some(count)) if word >> 23 & 1 == 0 => add(base, base, 8 * count),
        _ => clobber(base),
    }
}

/// Multiplications, atomics, and the loads and stores of halfwords and pairs.
fn extra(word: u32, ahead: u64) -> Instruction {
    let (base, register, kind) = (field(word, 16, 4), field(word, 12, 4), field(word, 5, 2));
    let is_pair = word >> 20 & 1 == 0 && kind >= 2;
    let loads = word >> 20 & 1 == 1 || is_pair && kind == 2;
    let at = indexing(word, word >> 4 & 0xf0 | word & 15);
    match kind {
        0 if word >> 24 & 1 == 1 => clobber(register),
        0 => clobber(base).and_clobber(if word >> 23 & 1 == 1 { register } else { ZERO }),
        _ if word >> 22 & 1 == 0 => {
            let second = if is_pair && loads { register + 1 } else { ZERO };
            let moved = if indexing(word, 1).1 == 0 { ZERO } else { base };
            unknown_address(loads, register).and_clobber(second).and_clobber(moved)
        }
        _ if is_pair => pair(loads, [register, register + 1], base, at, ahead),
        _ => single(loads, false, register, base, at, ahead),
    }
}

fn arithmetic(word: u32, ahead: u64) -> Instruction {
    const SUB: u8 = 2;
    const ADD: u8 = 4;
    const MOV: u8 = 13;
    const MVN: u8 = 15;
    let (operation, left, to, right) =
        (field(word, 21, 4), field(word, 16, 4), field(word, 12, 4), field(word, 0, 4));
    let constant = (word >> 25 & 1 == 1).then(|| (word & 0xff).rotate_right(word >> 7 & 30) as i32);
    let (is_unshifted, half) = (word & 0xff0 == 0, word >> 4 & 0xf000 | word & 0xfff);
    match (operation, constant) {
        _ if word & 0x0fff_fff0 == 0x012f_ff10 => jump_through(right),
        _ if word & 0x0fff_fff0 == 0x012f_ff30 => goes(Flow::Call(None)),
        _ if word & 0x0ff0_00f0 == 0x0120_0070 => goes(Flow::Trap),
        // Comparisons. Their numbers are used for other things where no flags are set.
        (8..=11, _) if word >> 20 & 1 == 1 => PLAIN,
        (8, Some(_)) => add(to, ZERO, half as i32),
        (10, Some(_)) => does(Effect::SetTop { to, half: half as u16 }),
        (8..=11, _) => clobber(if constant.is_none() && word & 0x80 != 0 { left } else { to }),
        (MOV, None) if to == PC && is_unshifted => jump_through(right),
        (ADD, None) if (to, left) == (PC, PC) && word >> 28 != 14 => goes(Flow::Switch(Table::Branches)),
        (ADD, None) if to == PC && left != PC && is_unshifted => goes(Flow::Switch(Table::Offsets)),
        _ if to == PC => goes(Flow::Indirect),
        (ADD, Some(constant)) if left == PC => literal(to, ahead, constant, 0),
        (ADD, Some(constant)) => add(to, left, constant),
        (SUB, Some(constant)) => add(to, left, constant.wrapping_neg()),
        (MOV, Some(constant)) => add(to, ZERO, constant),
        (MVN, Some(constant)) => add(to, ZERO, !constant),
        (MOV, None) if is_unshifted => add(to, right, 0),
        (ADD | SUB, None) if is_unshifted => combine(to, left, right, operation == SUB),
        _ => clobber(to),
    }
}
