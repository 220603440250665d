//! Tells Thumb code from Arm code by its bytes. A sample has no status register, and a stripped file has no
//! mapping symbols.

use super::thumb;
use crate::Placed;

/// How many words on each side are weighed.
pub const REACH_WORDS: usize = 48;
/// The most that the words beyond one can say of it: the mode may change anywhere, but seldom does.
const MAX_WEIGHT: i32 = 16;

/// How much more this aligned word looks like an Arm instruction than like two Thumb halfwords. Nearly all of Arm's have the
/// condition "always", which in Thumb starts only branches and some wide instructions.
fn weight(word: u32) -> i32 {
    let (top, second, low) = (word >> 24, word >> 16 & 0xff, word & 0xffff);
    match top {
        _ if word & 0x0fff_ffd0 == 0x012f_ff10 || word == 0xef00_0000 => 8,
        // `push.w` and `pop.w` look the same, if they start within the word before.
        0xe8 | 0xe9 | 0xec..=0xee | 0xf2..=0xf5 => 0,
        // Literals, which are mostly small distances.
        0 | 0xff => 0,
        _ if top & 14 == 10 && second == 0xff => 3,
        // Arm would name pc as the result.
        _ if low >= 0xf000 && top & 14 != 10 && word & 0x0ff0_f000 != 0x05b0_f000 && word >> 20 != 0xe32 => {
            -3
        }
        0xe1..=0xe3 | 0xe5 => 4,
        0xe0 | 0xe4 | 0xe6 | 0xe7 => 1,
        0xea | 0xeb | 0xfa => 0,
        _ if top & 14 == 10 && second == 0 => 0,
        _ if matches!(top & 15, 1..=3 | 5) && top < 0xe0 => -1,
        _ => -3,
    }
}

/// Whether it ends with a return or a jump, in either mode, so that what follows may be another function.
fn may_end_function(word: u32) -> bool {
    let is_thumb_return = |half: u32| half == 0x4770 || half >> 8 == 0xbd;
    is_thumb_return(word >> 16) && word >> 16 != 0xbd
        || is_thumb_return(word & 0xffff) && !matches!(word >> 28, 14)
        // The `nop` that aligns what follows.
        || word >> 16 == 0xbf00
        || word & 0xffff_fff0 == 0xe12f_ff10
        || word & 0xffff_8000 == 0xe8bd_8000
        || word & 0xffff_f000 == 0xe5bc_f000
}

/// `address` is that of an instruction within `code`. Gives it back, plus one if that is Thumb code.
pub fn of(code: Placed, address: u64) -> u64 {
    let skipped = code.address.wrapping_neg() & 3;
    let words = code.bytes_from(code.address.wrapping_add(skipped)).as_chunks().0;
    let index = address.wrapping_sub(code.address).wrapping_sub(skipped) as usize / 4;
    let Some((before, after)) = words.split_at_checked(index).filter(|_| address & 3 == 0) else {
        return address | 1;
    };
    let across = |sum: i32, word: u32| if may_end_function(word) { sum.clamp(-2, 2) } else { sum };
    let limited = |sum: i32| sum.clamp(-MAX_WEIGHT, MAX_WEIGHT);
    let before = before[index.saturating_sub(REACH_WORDS)..].iter().map(|word| u32::from_le_bytes(*word));
    let after = after.iter().take(REACH_WORDS).map(|word| u32::from_le_bytes(*word));
    let from_before = before.fold(0, |sum, word| across(limited(sum + weight(word)), word));
    let from_after = after.rfold(0, |sum, word| limited(across(sum, word) + weight(word)));
    address | u64::from(from_before + from_after <= 0)
}

/// Whether a Thumb instruction starts at `pc`, and not in the halfword before. A halfword that cannot start a wide
/// one ends an instruction, so the answer is in how many that can lie between.
pub fn starts_thumb(code: Placed, pc: u64) -> bool {
    let before = code.bytes_before(pc & !1);
    let halves = before.as_rchunks().1.iter().rev().map(|half| u16::from_le_bytes(*half));
    // The top of a negative literal is no instruction.
    let mut wide = halves.take_while(|half| thumb::is_wide(*half)).take(REACH_WORDS).peekable();
    wide.peek().is_some_and(|last| *last >= 0xfff0) || wide.count() % 2 == 0
}

/// How many words at the start of `code` look like the small distances that most literals are. As instructions they
/// are rare.
pub fn count_distances(code: &[u8]) -> usize {
    let words = code.as_chunks().0.iter().take(2).map(|word| i32::from_le_bytes(*word));
    // A wide instruction may end with a small halfword, and `movs` may follow a `push`.
    let is_distance = |word: &i32| match *word as u16 {
        0xe800.. => false,
        0xb400..=0xb5ff => word.unsigned_abs() < 1 << 20,
        _ => word.unsigned_abs() < 1 << 22,
    };
    words.take_while(is_distance).count()
}

/// Whether one of the instructions of `code` reads a literal at the aligned `address`, which is where `code` ends.
pub fn is_literal(code: &[u8], address: u64, is_thumb: bool) -> bool {
    if !is_thumb {
        let words = code.as_rchunks().1.iter().rev().map(|word| u32::from_le_bytes(*word));
        return words.zip((-4..).step_by(4)).any(|(word, distance): (u32, i32)| {
            word & 0x0fff_0000 == 0x059f_0000 && (word & 0xfff) as i32 == distance
                || word & 0x0fbf_0e00 == 0x0d9f_0a00 && 4 * (word & 0xff) as i32 == distance
        });
    }
    let (mut pc, mut second) = (address, 0);
    code.as_rchunks().1.iter().rev().any(|half| {
        let first = u64::from(u16::from_le_bytes(*half));
        let offset = match (first, core::mem::replace(&mut second, first)) {
            // The low half of an earlier literal.
            (_, ..0x40) if pc & 2 != 0 && first < 0x5000 => None,
            (0x4800..=0x4fff, _) => Some(4 * (first & 0xff)),
            (0xf8df, second) => Some(second & 0xfff),
            (0xed9f | 0xeddf, second) => Some(4 * (second & 0xff)),
            _ => None,
        };
        pc = pc.wrapping_sub(2);
        offset.is_some_and(|offset| (pc & !3).wrapping_add(4 + offset) == address)
    })
}
