//! Where a process spends its time, by 64-byte lines of code.
//!
//! An x86-64 processor may decode the line that holds a breakpoint anew each time that it runs,
//! with no hit. On an AMD EPYC that halves the speed of a tight loop with any byte in that line.

use std::ops::Range;

use farprof_elf::{Machine, ProcessAddr};
use rustc_hash::{FxHashMap, FxHashSet};

use super::entry::jumps;

const LINE_BYTES: u64 = 64;
/// A longer loop has too little of itself in any one line.
const MAX_LOOP_BYTES: usize = 128;

pub fn line_of(address: ProcessAddr) -> u64 {
    address.0 / LINE_BYTES
}

/// The lines in which a breakpoint could slow the `code` at `address`: its own, and the rest of its loop's.
pub fn lines_around(machine: Machine, code: &[u8], address: ProcessAddr) -> Range<u64> {
    if machine != Machine::X86_64 {
        return 0..0;
    }
    let closes_loop = |(_, target): &(usize, i64)| (-(MAX_LOOP_BYTES as i64)..=0).contains(target);
    let (last, first) =
        jumps(machine, &code[..code.len().min(MAX_LOOP_BYTES)]).find(closes_loop).unwrap_or((0, 0));
    address.0.saturating_add_signed(first) / LINE_BYTES..(address.0 + last as u64 + 1) / LINE_BYTES + 1
}

/// Counts of recent samples.
#[derive(Default)]
pub struct Heat<Key> {
    pub all: f64,
    pub each: FxHashMap<Key, f64>,
}

impl<Key: Eq + std::hash::Hash> Heat<Key> {
    /// Takes one sample.
    pub fn add(&mut self, keys: impl IntoIterator<Item = Key>) {
        self.all += 1.0;
        keys.into_iter().for_each(|key| *self.each.entry(key).or_default() += 1.0);
    }

    pub fn fade(&mut self, kept: f64) {
        self.all *= kept;
        self.each.retain(|_, heat| {
            *heat *= kept;
            *heat > 0.1
        });
    }
}

impl Heat<u64> {
    /// The share of the time that breakpoints at these addresses could slow.
    pub fn beside(&self, addresses: &[ProcessAddr]) -> f64 {
        let lines: FxHashSet<u64> = addresses.iter().copied().map(line_of).collect();
        lines.iter().filter_map(|line| self.each.get(line)).sum::<f64>() / self.all
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sample_in_a_loop_is_in_all_of_its_lines() {
        // dec %edi; jne to 4 bytes before that; ret
        let code = [0xff, 0xcf, 0x75, 0xf8, 0xc3];
        let lines = |address| lines_around(Machine::X86_64, &code, ProcessAddr(address));
        assert_eq!([lines(66), lines(80), lines(126)], [0..2, 1..2, 1..3]);
    }
}
