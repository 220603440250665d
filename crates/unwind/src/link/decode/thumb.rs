//! Thumb-2.

use super::arm::{self, LR, PC, SP};
use super::*;

/// Whether this halfword starts an instruction of two.
pub fn is_wide(first: u16) -> bool {
    first >= 0xe800
}

/// The state that an `it` at the start of `code` sets. Zero for any other instruction.
pub fn if_then(code: &[u8]) -> u8 {
    match *code {
        [state, 0xbf, ..] if state & 15 != 0 && state < 0xf0 => state,
        _ => 0,
    }
}

/// How many cases the `tbb` or `tbh` has with which `code` ends, by the last comparison of its index.
pub fn case_count(code: &[u8]) -> Option<usize> {
    let mut halves = code.as_rchunks().1.iter().rev().map(|half| u16::from_le_bytes(*half));
    let (index, mut second) = (halves.next()? & 15, 0);
    halves.take(16).find_map(|first| {
        let second = core::mem::replace(&mut second, first);
        match first {
            0x2800..=0x2fff if first >> 8 & 7 == index => Some(usize::from(first & 0xff) + 1),
            _ if first == 0xf1b0 | index && second >> 8 == 0x0f => Some(usize::from(second & 0xff) + 1),
            _ => None,
        }
    })
}

pub fn decode(code: &[u8], pc: u64) -> Option<Instruction> {
    let half = |index: usize| code.as_chunks().0.get(index).map(|half| u16::from_le_bytes(*half));
    let (first, ahead) = (half(0)?, pc.wrapping_add(4));
    if is_wide(first) {
        return Some(wide(u32::from(first) << 16 | u32::from(half(1)?), ahead));
    }
    // GCC jumps through a table of words with `add rN, rM; bx rN`.
    let (to, is_add) = (first >> 4 & 8 | first & 7, first >> 8 == 0x44 && first >> 3 & 15 != PC.into());
    if is_add && half(1) == Some(0x4700 | to << 3) && to != LR.into() {
        return Some(goes(Flow::Switch(Table::Offsets)));
    }
    Some(Instruction { length: 2, ..narrow(first.into(), ahead) })
}

fn narrow(half: u32, ahead: u64) -> Instruction {
    let (low, middle, third, high) =
        (field(half, 0, 3), field(half, 3, 3), field(half, 6, 3), field(half, 8, 3));
    let (to, from) = (field(half, 7, 1) << 3 | low, field(half, 3, 4));
    let (byte, loads) = ((half & 0xff) as i32, half >> 11 & 1 == 1);
    match half >> 8 {
        // Zeros are padding or data.
        0 if half == 0 => goes(Flow::Trap),
        0 if half < 0x40 => add(low, middle, 0),
        0x18..=0x1b => combine(low, middle, third, half >> 9 & 1 == 1),
        0x1c | 0x1d => add(low, middle, third.into()),
        0x1e | 0x1f => add(low, middle, -i32::from(third)),
        0x20..=0x27 => add(high, ZERO, byte),
        0x30..=0x37 => add(high, high, byte),
        0x38..=0x3f => add(high, high, -byte),
        0x42 if half >> 6 & 3 == 1 => clobber(low),
        0x28..=0x2f | 0x42 | 0x45 => PLAIN,
        0x44 if to == PC => goes(Flow::Indirect),
        0x44 => combine(to, to, from, false),
        0x46 if to == PC => arm::jump_through(from),
        0x46 => add(to, from, 0),
        0x47 if half & 0x80 != 0 => goes(Flow::Call(None)),
        0x47 if from == PC => goes(Flow::Jump(ahead & !3)),
        0x47 => arm::jump_through(from),
        0x48..=0x4f => arm::literal(high, ahead, 4 * byte, 4),
        0x60..=0x6f => transfer(loads, low, 0, middle, (4 * i32::from(field(half, 6, 5)), 0)),
        0..=0x43 | 0x56..=0x5f | 0x78..=0x7f | 0x88..=0x8f | 0xb2 | 0xba => clobber(low),
        0x90..=0x9f => transfer(loads, high, 0, SP, (4 * byte, 0)),
        0xa0..=0xa7 => arm::literal(high, ahead, 4 * byte, 0),
        0xa8..=0xaf => add(high, SP, 4 * byte),
        0xb0 => add(SP, SP, if byte < 0x80 { 4 * byte } else { -4 * (byte & 0x7f) }),
        0xb1 | 0xb3 | 0xb9 | 0xbb => branch(ahead.wrapping_add((half >> 3 & 0x40 | half >> 2 & 0x3e).into())),
        // These are given as the wide forms that do the same.
        0xb4 | 0xb5 => arm::multiple(0xe92d_0000 | (half & 0x100) << 6 | half & 0xff),
        0xbc | 0xbd => arm::multiple(0xe8bd_0000 | (half & 0x100) << 7 | half & 0xff),
        0xc0..=0xcf => arm::multiple(0xe8a0_0000 | (half & 0x800) << 9 | u32::from(high) << 16 | half & 0xff),
        0xbe | 0xde => goes(Flow::Trap),
        0xdf => does(Effect::SystemCall),
        0xd0..=0xdd => {
            Instruction { condition: field(half, 8, 4), ..branch(relative(ahead, signed(half << 1, 9))) }
        }
        0xe0.. => goes(Flow::Jump(relative(ahead, signed(half << 1, 12)))),
        _ => PLAIN,
    }
}

/// `word` has the first halfword at its top.
fn wide(word: u32, ahead: u64) -> Instruction {
    let (left, register, to, right) =
        (field(word, 16, 4), field(word, 12, 4), field(word, 8, 4), field(word, 0, 4));
    let loads = word >> 20 & 1 == 1;
    match word >> 24 {
        0xe8 | 0xe9 if word >> 22 & 1 == 0 => arm::multiple(word),
        0xe8 if word & 0xffff_ffe0 == 0xe8df_f000 => {
            goes(Flow::Switch(Table::Halfwords(1 + field(word, 4, 1))))
        }
        // Exclusive loads and stores.
        0xe8 if word >> 21 & 1 == 0 && loads => arm::unknown_address(true, register),
        0xe8 if word >> 21 & 1 == 0 => clobber(if word >> 23 & 1 == 0 { to } else { right }),
        0xe8 | 0xe9 => arm::pair(loads, [register, to], left, arm::indexing(word, 4 * (word & 0xff)), ahead),
        0xea | 0xeb => match field(word, 21, 4) {
            _ if word & 0x70f0 != 0 => clobber(to),
            2 if left == PC => add(to, right, 0),
            operation @ (8 | 13) => combine(to, left, right, operation == 13),
            _ => clobber(to),
        },
        0xec..=0xef => arm::coprocessor(word, ahead),
        0xf0..=0xf7 if word & 0x8000 != 0 => control(word, ahead),
        0xf0..=0xf7 => with_constant(word, ahead),
        0xf9 if !loads => arm::vectors(word),
        0xf8 | 0xf9 => {
            let (is_word, is_set) = (field(word, 21, 2) == 2, |bit: u32| word >> bit & 1 == 1);
            let at = match () {
                _ if left == PC || is_set(23) => arm::indexed(true, is_set(23), false, word & 0xfff),
                _ if is_set(11) => arm::indexed(is_set(10), is_set(9), is_set(8), word & 0xff),
                _ => return arm::unknown_address(loads && (is_word || register != PC), register),
            };
            arm::single(loads, is_word, register, left, at, ahead)
        }
        0xfb if word >> 23 & 1 == 1 => clobber(to).and_clobber(register),
        0xfa | 0xfb => clobber(to),
        _ => PLAIN,
    }
}

fn with_constant(word: u32, ahead: u64) -> Instruction {
    let (left, to) = (field(word, 16, 4), field(word, 8, 4));
    let (plain, byte) = (word >> 15 & 0x800 | word >> 4 & 0x700 | word & 0xff, word & 0xff);
    let expanded = match plain >> 8 {
        pattern @ 0..=3 => byte * [1, 0x0001_0001, 0x0100_0100, 0x0101_0101][pattern as usize],
        _ => (byte | 0x80).rotate_right(plain >> 7),
    } as i32;
    let (plain, half) = (plain as i32, u32::from(left) << 12 | plain);
    match (word >> 25 & 1 == 1, field(word, 21, 4)) {
        (false, 2) if left == PC => add(to, ZERO, expanded),
        (false, 3) if left == PC => add(to, ZERO, !expanded),
        (false, 8) => add(to, left, expanded),
        (false, 13) => add(to, left, expanded.wrapping_neg()),
        (true, 0) if left == PC => arm::literal(to, ahead, plain, 0),
        (true, 0) => add(to, left, plain),
        (true, 5) => add(to, left, -plain),
        (true, 2) => add(to, ZERO, half as i32),
        (true, 6) => does(Effect::SetTop { to, half: half as u16 }),
        _ => clobber(to),
    }
}

fn control(word: u32, ahead: u64) -> Instruction {
    let (sign, j1, j2, low) = (word >> 26 & 1, word >> 13 & 1, word >> 11 & 1, (word & 0x7ff) << 1);
    let far = sign << 24 | (1 ^ j1 ^ sign) << 23 | (1 ^ j2 ^ sign) << 22 | word >> 4 & 0x3f_f000 | low;
    let near = sign << 20 | j2 << 19 | j1 << 18 | word >> 4 & 0x3_f000 | low;
    match (word & 0x5000, field(word, 22, 4)) {
        (0x5000, _) => goes(Flow::Call(Some(relative(ahead, signed(far, 25))))),
        (0x4000, _) => goes(Flow::Call(Some(relative(ahead & !3, signed(far, 25))))),
        (0x1000, _) => goes(Flow::Jump(relative(ahead, signed(far, 25)))),
        (_, condition @ ..ALWAYS) => Instruction { condition, ..branch(relative(ahead, signed(near, 21))) },
        _ if word >> 20 == 0xf7f => goes(Flow::Trap),
        _ => PLAIN,
    }
}
