//! The values of ITT counters, as gauges.
//!
//! Invariant: gauges are given in order of time, and the highest value of each counter is among them.

use std::collections::BTreeMap;

use crate::MILLISECOND;

/// A gauge stands for the values of this long a time.
const SLICE: u64 = 10 * MILLISECOND;
const MAX_COUNTERS: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Reading {
    pub pid: u32,
    pub name: u32,
    pub time: u64,
    pub value: f64,
}

struct Counter {
    last: Reading,
    /// The start of the slice that has not been given yet, and its highest value.
    slice: Option<Reading>,
}

#[derive(Default)]
pub struct Counters {
    all: BTreeMap<(u32, u32), Counter>,
    readings: Vec<Reading>,
    taken_until: u64,
}

impl Counter {
    fn end_slice(&mut self, readings: &mut Vec<Reading>) {
        if let Some(slice) = self.slice.take() {
            let time = self.last.time.max(slice.time + 1);
            readings.extend(
                [slice]
                    .into_iter()
                    .chain((slice.value != self.last.value).then_some(Reading { time, ..self.last })),
            );
        }
    }
}

impl Counters {
    /// `new` has the value, or with `is_change` what to add. Returns whether there was room for the counter.
    pub fn update(&mut self, new: Reading, is_change: bool) -> bool {
        let key = (new.pid, new.name);
        if !new.value.is_finite() || self.all.len() >= MAX_COUNTERS && !self.all.contains_key(&key) {
            return false;
        }
        let counter =
            self.all.entry(key).or_insert(Counter { last: Reading { value: 0.0, ..new }, slice: None });
        // Each thread's records are in order, but not those of several.
        let time = new.time.max(counter.last.time).max(self.taken_until);
        if counter.slice.is_some_and(|slice| time > slice.time + SLICE) {
            counter.end_slice(&mut self.readings);
        }
        counter.last =
            Reading { time, value: new.value + if is_change { counter.last.value } else { 0.0 }, ..new };
        let slice = counter.slice.get_or_insert(counter.last);
        slice.value = slice.value.max(counter.last.value);
        true
    }

    /// The readings since the last call. Each value is given again at `time`, for a result that lacks earlier ones.
    pub fn take(&mut self, time: u64) -> Vec<Reading> {
        self.all.values_mut().for_each(|counter| counter.end_slice(&mut self.readings));
        self.readings.sort_by_key(|reading| reading.time);
        let time = self.readings.last().map_or(0, |last| last.time).max(time).max(self.taken_until);
        self.taken_until = time;
        let again = Vec::from_iter(self.values().map(|last| Reading { time, ..last }));
        [std::mem::take(&mut self.readings), again].concat()
    }

    pub fn values(&self) -> impl Iterator<Item = Reading> {
        self.all.values().map(|counter| counter.last)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn readings_are_in_order_and_have_the_highest_and_the_last_value(
            steps in prop::collection::vec((0..20u8, -50..50i32, 0..SLICE), 1..200),
        ) {
            let (mut counters, mut readings) = (Counters::default(), Vec::new());
            let (mut time, mut value, mut highest) = (0, 0.0, f64::MIN);
            for (step, amount, length) in steps {
                let (is_change, amount) = (step % 2 == 1, f64::from(amount));
                counters.update(Reading { pid: 1, name: 1, time, value: amount }, is_change);
                value = amount + if is_change { value } else { 0.0 };
                (highest, time) = (highest.max(value), time + length);
                if step == 0 {
                    readings.extend(counters.take(time));
                }
            }
            readings.extend(counters.take(time));
            prop_assert!(readings.is_sorted_by_key(|reading| reading.time));
            prop_assert_eq!(readings.iter().map(|reading| reading.value).fold(f64::MIN, f64::max), highest);
            prop_assert_eq!(readings[readings.len() - 1].value, value);
        }
    }
}
