//! Totals by thread, for the rows that a recording cannot write one by one.
//!
//! Invariant: each value that goes in comes out once, from [`Coarse::take_carried`] or
//! [`Coarse::write`], at about its time. The rows that come out are bounded, whatever goes in.

use std::collections::hash_map::Entry;
use std::ops::Range;

use farprof_wire::{Frame, LabelsId, ResultWriter, Sample, SeriesId, StackEnd, ThreadId, UNKNOWN_CPU};
use rustc_hash::FxHashMap;

use crate::spread::{part, times};
use crate::{MILLISECOND, SECOND};

/// No series that sheds has more metrics.
const MAX_VALUES: usize = 4;
/// Past this many between two flushes, further threads and labels are added up by process.
const MAX_KEYS: usize = 2000;
/// All totals together are written as about this many rows, of a few bytes each.
const ROWS_A_SECOND: u64 = 2000;
const ROWS_A_TOTAL: u64 = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Key {
    pub series: SeriesId,
    pub thread: ThreadId,
    pub labels: LabelsId,
}

struct Total {
    /// The whole stack of its rows.
    frame: Frame,
    during: Range<u64>,
    values: [u64; MAX_VALUES],
    width: usize,
}

#[derive(Default)]
pub struct Coarse {
    /// Each key's latest total.
    open: FxHashMap<Key, Total>,
    closed: Vec<(Key, Total)>,
}

impl Coarse {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty() && self.closed.is_empty()
    }

    pub fn has_room_for(&self, key: Key) -> bool {
        self.open.len() < MAX_KEYS || self.open.contains_key(&key)
    }

    /// The time between two rows of one key.
    fn spacing(&self) -> u64 {
        (self.open.len() as u64 * SECOND / ROWS_A_SECOND).max(MILLISECOND)
    }

    /// Adds a shed row for good. Unlike a thinned sample's, its weight cannot pass to a later sample.
    pub fn add(&mut self, key: Key, frame: Frame, during: Range<u64>, values: &[u64]) {
        let longest = ROWS_A_TOTAL * self.spacing();
        if let Entry::Occupied(total) = self.open.entry(key)
            && during.start > total.get().during.start + longest
        {
            self.closed.push(total.remove_entry());
        }
        self.carry(key, frame, during, values);
    }

    /// Adds a row that [`Self::take_carried`] may take back.
    pub fn carry(&mut self, key: Key, frame: Frame, during: Range<u64>, values: &[u64]) {
        let empty = Total { frame, during: during.clone(), values: [0; MAX_VALUES], width: values.len() };
        let total = self.open.entry(key).or_insert(empty);
        total.during = total.during.start.min(during.start)..total.during.end.max(during.end);
        for (sum, value) in total.values[..values.len()].iter_mut().zip(values) {
            *sum = sum.saturating_add(*value);
        }
    }

    /// Takes back the first value of the key's latest total. Its other values must be zero.
    pub fn take_carried(&mut self, key: Key) -> u64 {
        self.open.remove(&key).map_or(0, |total| total.values[0])
    }

    /// Writes every total, in parts that are spread over its time.
    pub fn write(&mut self, writer: &mut ResultWriter) {
        self.drain(|key, frame, time, values| {
            let (Key { series, thread, labels }, stack) = (key, writer.stack(StackEnd::Unstated, &[frame]));
            let sample = Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 };
            writer.sample(series, sample, values);
        });
    }

    fn drain(&mut self, mut write: impl FnMut(Key, Frame, u64, &[u64])) {
        let spacing = self.spacing();
        for (key, total) in self.closed.drain(..).chain(self.open.drain()) {
            let count = ((total.during.end - total.during.start) / spacing).min(total.values[0]).max(1);
            for (index, time) in (0..).zip(times(total.during, count)) {
                let values = total.values.map(|value| part(value, index, count));
                write(key, total.frame, time, &values[..total.width]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use farprof_wire::ModuleId;
    use proptest::prelude::*;

    use super::*;

    const FRAME: Frame = Frame { module: ModuleId(0), address: 0 };

    fn key(thread: u32) -> Key {
        Key { series: SeriesId(0), thread: ThreadId(thread), labels: LabelsId(0) }
    }

    #[test]
    fn a_flood_becomes_few_rows_that_keep_their_times() {
        let (mut coarse, mut rows, mut by_tenth) = (Coarse::default(), 0, [0; 10]);
        // 50 threads wait in the first half of a second, and one in the second half.
        for time in (0..SECOND).step_by(100_000) {
            for thread in 0..if time < SECOND / 2 { 50 } else { 1 } {
                coarse.add(key(thread), FRAME, time..time + 100_000, &[100_000, 1]);
            }
        }
        coarse.drain(|_, _, time, values| {
            rows += 1;
            by_tenth[(10 * time / SECOND) as usize] += values[0] / MILLISECOND;
        });
        assert!(rows <= ROWS_A_SECOND, "{rows}");
        assert!(by_tenth[..5].iter().all(|sum| (4000..6000).contains(sum)), "{by_tenth:?}");
        assert!(by_tenth[5..].iter().all(|sum| (50..150).contains(sum)), "{by_tenth:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn every_value_comes_out_once(
            steps in prop::collection::vec((0..20u8, 0..4u32, 0..30u32, 0..1u64 << 40), 0..400),
        ) {
            let (mut coarse, mut time) = (Coarse::default(), 0);
            let (mut given, mut found) = (HashMap::new(), HashMap::new());
            let add = |sums: &mut HashMap<Key, [u64; 2]>, key, values: &[u64]| {
                let sum = sums.entry(key).or_default();
                *sum = [sum[0] + values[0], sum[1] + values[1]];
            };
            for (step, thread, scale, value) in steps {
                let (during, periodic, wait) = (time..time + (1 << scale), key(thread), key(thread + 4));
                time += 1 << (scale * 3 / 4);
                match step {
                    0 => coarse.drain(|key, _, _, values| add(&mut found, key, values)),
                    1..4 => {
                        add(&mut given, periodic, &[0, 0]);
                        add(&mut found, periodic, &[coarse.take_carried(periodic), 0]);
                    }
                    4..10 => {
                        add(&mut given, periodic, &[value, 0]);
                        coarse.carry(periodic, FRAME, during, &[value, 0]);
                    }
                    _ => {
                        add(&mut given, wait, &[value >> scale, 1]);
                        coarse.add(wait, FRAME, during, &[value >> scale, 1]);
                    }
                }
            }
            coarse.drain(|key, _, _, values| add(&mut found, key, values));
            prop_assert!(coarse.is_empty());
            prop_assert_eq!(found, given);
        }
    }
}
