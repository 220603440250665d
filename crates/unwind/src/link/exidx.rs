//! `.ARM.exidx`, the tables of 32-bit Arm's exceptions. They describe a function's body, so they hold at its calls
//! but not in its prologue or epilogue.

use super::decode::Effect;
use super::state::State;
use crate::{Arch, Binary, Followed, Placed};

const CANNOT_UNWIND: u32 = 1;
const SP: u8 = 13;
const LR: u16 = 14;
const PC: u16 = 15;

/// Where the word at `address` points: it has 31 bits of distance.
fn pointed_to(address: u64, word: u32) -> u64 {
    address.wrapping_add_signed(((word << 1) as i32 >> 1).into())
}

/// Each entry's address and two words.
fn entries(table: Placed<'_>) -> impl Fn(usize) -> Option<(u64, u32, u32)> {
    move |index| {
        let pair = u64::from_le_bytes(*table.bytes.as_chunks().0.get(index)?);
        Some((table.address.wrapping_add(8 * index as u64), pair as u32, (pair >> 32) as u32))
    }
}

/// How many entries start at or before `address`.
fn rank(table: Placed, address: u64) -> usize {
    let (mut low, mut high) = (0, table.bytes.len() / 8);
    while low < high {
        let middle = low.midpoint(high);
        match entries(table)(middle).is_some_and(|(at, start, _)| pointed_to(at, start) & !1 <= address) {
            true => low = middle + 1,
            false => high = middle,
        }
    }
    low
}

/// The functions that are known to start from `address` on. The linker drops an entry that repeats the one before.
#[cfg(feature = "elf")]
pub fn starts_from(table: Placed<'_>, address: u64) -> impl Iterator<Item = u64> {
    (rank(table, address.saturating_sub(1))..)
        .map_while(entries(table))
        .map(|(at, start, _)| pointed_to(at, start) & !1)
}

/// The frame at the call that holds `address`.
pub fn frame(binary: &dyn Binary, address: u64) -> Option<Followed> {
    let table = binary.exidx();
    let (entry, _, content) = entries(table)(rank(table, address).checked_sub(1)?)?;
    let second = entry.wrapping_add(4);
    let start = match content {
        CANNOT_UNWIND => return None,
        0x8000_0000.. => second,
        _ => pointed_to(second, content),
    };
    let bytes = binary.bytes_from(start)?;
    // The bytes of each word go from the top down.
    let byte = |index: usize| bytes.get(index ^ 3).copied();
    let (first, words) = match byte(0)? {
        0x80 => (1, 1),
        0x81 | 0x82 => (2, 1 + usize::from(byte(1)?)),
        // The address of a personality routine, whose data starts in the same way.
        ..0x80 => (5, 2 + usize::from(byte(4)?)),
        _ => return None,
    };
    run((first..4 * words).map_while(byte), binary)
}

fn run(mut operations: impl Iterator<Item = u8>, binary: &dyn Binary) -> Option<Followed> {
    let (mut state, mut popped) = (State::new(Arch::Arm, true), 0);
    let skip = |amount: i32| Effect::Add { to: SP, from: SP, amount };
    let mut pop = |list: u32| {
        popped |= list;
        let (first, step) = (list.trailing_zeros() as u8, 4 * list.count_ones() as i32);
        (list != 0).then(|| Effect::Transfer {
            loads: true,
            first,
            rest: list & (list - 1),
            base: SP,
            offset: 0,
            step,
        })
    };
    while let Some(operation) = operations.next() {
        let (low, count) = (i32::from(operation & 0x3f), i32::from(operation & 7) + 1);
        let effect = match operation {
            0x00..=0x3f => skip(4 * low + 4),
            0x40..=0x7f => skip(-4 * low - 4),
            0x80..=0x8f => pop(u32::from(operation & 15) << 12 | u32::from(operations.next()?) << 4)?,
            0x90..=0x9c | 0x9e => Effect::Add { to: SP, from: operation & 15, amount: 0 },
            0xa0..=0xaf => pop(((1 << count) - 1) << 4 | u32::from(operation & 8) << 11)?,
            0xb0 => break,
            0xb1 => pop(u32::from(operations.next()? & 15))?,
            0xb2 => {
                let mut words = 0;
                for shift in [0, 7, 14, 21] {
                    let part = operations.next()?;
                    words |= i32::from(part & 0x7f) << shift;
                    if part < 0x80 {
                        break;
                    }
                }
                skip(0x204 + 4 * words)
            }
            // Floating-point registers. The older forms have a word of padding.
            0xb3 => skip(8 * i32::from(operations.next()? & 15) + 12),
            0xb8..=0xbf => skip(8 * count + 4),
            0xc8 | 0xc9 => skip(8 * i32::from(operations.next()? & 15) + 8),
            0xd0..=0xd7 => skip(8 * count),
            _ => return None,
        };
        state.apply(effect, binary);
    }
    state.returning(if popped >> PC & 1 == 1 { PC } else { LR }, true)
}
