//! RV64GC, and the vector instructions that write a general register.

use super::*;

const RA: u8 = 1;
const SP: u8 = 2;
const T0: u8 = 5;
const T1: u8 = 6;

/// The register whose number starts at this bit.
fn register(word: u32, lowest: u32) -> u8 {
    Some(field(word, lowest, 5)).filter(|number| *number != 0).unwrap_or(ZERO)
}

/// Puts the bits of `word`, from bit `highest` down, in these places.
fn gather(word: u32, highest: u32, places: &[u32]) -> u32 {
    places.iter().zip(0..).fold(0, |value, (place, index)| value | (word >> (highest - index) & 1) << place)
}

pub fn decode(code: &[u8], pc: u64) -> Option<Instruction> {
    if code.first()? & 3 != 3 {
        return Some(Instruction {
            length: 2,
            ..compressed(u16::from_le_bytes(*code.first_chunk()?).into(), pc)
        });
    }
    let word_at = |index: usize| code.as_chunks().0.get(index).map(|word| u32::from_le_bytes(*word));
    let word = word_at(0)?;
    let (to, left, right, kind) =
        (register(word, 7), register(word, 15), register(word, 20), field(word, 12, 3));
    let (constant, upper) = (word as i32 >> 20, (word & !0xfff) as i32);
    Some(match word & 0x7f {
        0x03 if kind == 3 => transfer(true, to, 0, left, (constant, 0)),
        0x23 if kind == 3 => {
            transfer(false, right, 0, left, (constant & !31 | i32::from(field(word, 7, 5)), 0))
        }
        0x13 | 0x1b if kind == 0 => add(to, left, constant),
        0x33 if word & 0xbe00_7000 == 0 => combine(to, left, right, word >> 30 == 1),
        0x37 => add(to, ZERO, upper),
        // `auipc` and `jalr` together make a far call or jump.
        0x17 => match word_at(1).filter(|next| next & 0x707f == 0x67 && register(*next, 15) == to) {
            Some(next) => {
                let target = relative(relative(pc, upper), next as i32 >> 20);
                Instruction { length: 8, ..jump(register(next, 7), target) }
            }
            None => clobber(to),
        },
        0x63 => {
            let distance = gather(word, 31, &[12, 10, 9, 8, 7, 6, 5]) | gather(word, 11, &[4, 3, 2, 1, 11]);
            branch(relative(pc, signed(distance, 13)))
        }
        0x67 => jump_through(to, left),
        0x6f => {
            let distance = word >> 11 & 1 << 20 | word >> 20 & 0x7fe | word >> 9 & 0x800 | word & 0xf_f000;
            jump(to, relative(pc, signed(distance, 21)))
        }
        0x73 if word == 0x73 => does(Effect::SystemCall),
        0x73 if kind == 0 || word == 0xc000_1073 => goes(Flow::Trap),
        0x53 if matches!(word >> 27, 0x14 | 0x18 | 0x1c) => clobber(to),
        0x57 if kind == 7 || kind == 2 && word >> 26 == 0x10 => clobber(to),
        0x03 | 0x13 | 0x1b | 0x2f | 0x33 | 0x3b | 0x73 => clobber(to),
        _ => PLAIN,
    })
}

fn jump(link: u8, target: u64) -> Instruction {
    goes(match link {
        ZERO => Flow::Jump(target),
        RA => Flow::Call(Some(target)),
        // `-msave-restore` calls routines that move the stack pointer. No path is followed through those.
        _ => Flow::Trap,
    })
}

fn jump_through(link: u8, target: u8) -> Instruction {
    goes(match (link, target) {
        (RA, _) => Flow::Call(None),
        // A PLT stub links in t1.
        (ZERO, RA) | (T1, _) => Flow::Return(RA),
        (ZERO, other) if other != T0 => Flow::Indirect,
        _ => Flow::Trap,
    })
}

fn compressed(half: u32, pc: u64) -> Instruction {
    let (to, right, low, high) =
        (register(half, 7), register(half, 2), 8 + field(half, 2, 3), 8 + field(half, 7, 3));
    let bits = |highest, places: &[u32]| gather(half, highest, places);
    let (small, is_set) = (signed(bits(12, &[5]) | half >> 2 & 31, 6), half >> 12 & 1 == 1);
    match (half & 3, half >> 13) {
        (0, 0) if half == 0 => goes(Flow::Trap),
        (0, 0) => add(low, SP, bits(12, &[5, 4, 9, 8, 7, 6, 2, 3]) as i32),
        (0, 2) => clobber(low),
        (0, kind @ (3 | 7)) => {
            transfer(kind == 3, low, 0, high, ((bits(12, &[5, 4, 3]) | bits(6, &[7, 6])) as i32, 0))
        }
        (1, 0 | 1) => add(to, to, small),
        (1, 2) => add(to, ZERO, small),
        (1, 3) if to == SP => add(SP, SP, signed(bits(12, &[9]) | bits(6, &[4, 6, 8, 7, 5]), 10)),
        (1, 3) => add(to, ZERO, small << 12),
        (1, 4) => clobber(high),
        (1, 5) => jump(ZERO, relative(pc, signed(bits(12, &[11, 4, 9, 8, 10, 6, 7, 3, 2, 1, 5]), 12))),
        (1, _) => branch(relative(pc, signed(bits(12, &[8, 4, 3]) | bits(6, &[7, 6, 2, 1, 5]), 9))),
        (2, 0 | 2) => clobber(to),
        (2, 3) => transfer(true, to, 0, SP, ((bits(12, &[5]) | bits(6, &[4, 3, 8, 7, 6])) as i32, 0)),
        (2, 4) if (to, right) == (ZERO, ZERO) => goes(Flow::Trap),
        (2, 4) if right == ZERO => jump_through(if is_set { RA } else { ZERO }, to),
        (2, 4) => combine(to, right, if is_set { to } else { ZERO }, false),
        (2, 7) => transfer(false, right, 0, SP, (bits(12, &[5, 4, 3, 8, 7, 6]) as i32, 0)),
        _ => PLAIN,
    }
}
