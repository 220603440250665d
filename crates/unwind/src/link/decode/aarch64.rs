//! 64-bit Arm.

use super::*;

const LR: u8 = 30;
/// The register that a PLT stub jumps through.
const IP1: u8 = 17;

/// In most places, 31 is the zero register and not the stack pointer.
fn or_zero(register: u8) -> u8 {
    if register == 31 { ZERO } else { register }
}

pub fn decode(word: u32, pc: u64) -> Instruction {
    let (to, left, right) = (field(word, 0, 5), field(word, 5, 5), field(word, 16, 5));
    let is = |mask: u32, value: u32| word & mask == value;
    let (subtracts, half) = (word >> 30 & 1 == 1, (word >> 5 & 0xffff) as i32);
    let target = |lowest: u32, width: u32| relative(pc, signed(word >> lowest << 2, width + 2));
    match () {
        _ if is(0xfc00_0000, 0x1400_0000) => goes(Flow::Jump(target(0, 26))),
        _ if is(0xfc00_0000, 0x9400_0000) => goes(Flow::Call(Some(target(0, 26)))),
        _ if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) => branch(target(5, 19)),
        _ if is(0x7e00_0000, 0x3600_0000) => branch(target(5, 14)),
        _ if is(0xfeff_f000, 0xd63f_0000) => goes(Flow::Call(None)),
        // The forms of `ret` that authenticate name no register.
        _ if is(0xffff_f000, 0xd65f_0000) => goes(Flow::Return(if left == 31 { LR } else { left })),
        _ if is(0xfeff_f000, 0xd61f_0000) => {
            goes(if matches!(left, IP1 | LR) { Flow::Return(LR) } else { Flow::Indirect })
        }
        _ if is(0xffe0_001f, 0xd400_0001) => does(Effect::SystemCall),
        _ if is(0xff00_0000, 0xd400_0000) || is(0xffff_0000, 0) => goes(Flow::Trap),
        _ if is(0xbf80_0000, 0x9100_0000) => {
            let amount = ((word >> 10 & 0xfff) << (12 * (word >> 22 & 1))) as i32;
            add(to, left, if subtracts { -amount } else { amount })
        }
        _ if is(0xbfe0_fc00, 0x8b20_6000) => combine(to, left, or_zero(right), subtracts),
        _ if is(0xbfe0_fc00, 0x8b00_0000) => combine(or_zero(to), or_zero(left), or_zero(right), subtracts),
        _ if is(0xffe0_ffe0, 0xaa00_03e0) => add(or_zero(to), or_zero(right), 0),
        _ if is(0x7fe0_0000, 0x5280_0000) => add(or_zero(to), ZERO, half),
        _ if is(0xffe0_0000, 0x9280_0000) => add(or_zero(to), ZERO, !half),
        _ if is(0x7fe0_0000, 0x72a0_0000) => does(Effect::SetTop { to: or_zero(to), half: half as u16 }),
        // `and`, `addvl` and the extending `add` can write the stack pointer.
        _ if is(0x7f80_0000, 0x1200_0000) || is(0xffa0_f800, 0x0420_5000) || is(0x3fe0_0000, 0x0b20_0000) => {
            clobber(to)
        }
        _ if is(0x0a00_0000, 0x0800_0000) => memory(word),
        // Conditional comparisons have flags where others name a result.
        _ if is(0x1fe0_0000, 0x1a40_0000) => PLAIN,
        _ if is(0x1c00_0000, 0x1000_0000) || is(0x0e00_0000, 0x0a00_0000) || is(0xfff0_0000, 0xd530_0000) => {
            clobber(or_zero(to))
        }
        _ => PLAIN,
    }
}

fn memory(word: u32) -> Instruction {
    let (register, base, second) =
        (or_zero(field(word, 0, 5)), field(word, 5, 5), or_zero(field(word, 10, 5)));
    let (size, is_vector) = (word >> 30, word >> 26 & 1 == 1);
    // By the bits that tell the forms apart: 1 moves the base afterwards, and 3 before.
    let at =
        |form: u32, amount: i32| (if form == 1 { 0 } else { amount }, if form & 1 == 1 { amount } else { 0 });
    let (loads, others, is_word, at) = match word >> 28 & 3 {
        2 => {
            let scale = if is_vector { 2 + size } else { 2 + size / 2 };
            (word >> 22 & 1 == 1, second, size == 2, at(word >> 23 & 3, signed(word >> 15, 7) << scale))
        }
        3 => {
            let at = match () {
                _ if word >> 24 & 1 == 1 => (((word >> 10 & 0xfff) << size) as i32, 0),
                _ if word >> 21 & 1 == 0 => at(word >> 10 & 3, signed(word >> 12, 9)),
                _ => return clobber(if is_vector || word >> 22 & 3 == 0 { ZERO } else { register }),
            };
            (word >> 22 & 3 != 0, ZERO, size == 3 && word >> 23 & 1 == 0, at)
        }
        0 if is_vector && word >> 23 & 1 == 1 => {
            const REGISTERS_BY_TYPE: [i32; 11] = [4, 0, 4, 0, 3, 0, 3, 1, 2, 0, 2];
            return match REGISTERS_BY_TYPE.get(usize::from(field(word, 12, 4))) {
                Some(count) if word >> 16 & 0x11f == 31 => add(base, base, count * (8 << (size & 1))),
                _ => clobber(base),
            };
        }
        form => return clobber(if is_vector || form == 0 && word >> 22 & 1 == 0 { ZERO } else { register }),
    };
    match () {
        _ if is_word && !is_vector => transfer(loads, register, bit(others), base, at),
        _ if loads && !is_vector => add(base, base, at.1).and_clobber(register).and_clobber(others),
        _ => add(base, base, at.1),
    }
}
