//! Ranges of addresses that do not overlap, as mappings do not.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end and the value of each, by its start.
#[derive(Clone)]
pub struct Ranges<T>(BTreeMap<u64, (u64, T)>);

impl<T> Default for Ranges<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Clone> Ranges<T> {
    pub fn get(&self, address: u64) -> Option<(Range<u64>, &T)> {
        let (start, (end, value)) = self.0.range(..=address).next_back()?;
        (address < *end).then_some((*start..*end, value))
    }

    /// Replaces whatever was there.
    pub fn set(&mut self, range: Range<u64>, value: Option<T>) {
        if range.is_empty() {
            return;
        }
        while let Some((&start, (end, old))) = self.0.range(..range.end).next_back()
            && *end > range.start
        {
            let (end, old) = (*end, old.clone());
            self.0.remove(&start);
            self.0.extend((start < range.start).then(|| (start, (range.start, old.clone()))));
            self.0.extend((end > range.end).then_some((range.end, (end, old))));
        }
        self.0.extend(value.map(|value| (range.start, (range.end, value))));
    }

    /// Removes the one that starts at `start`.
    pub fn remove(&mut self, start: u64) {
        self.0.remove(&start);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn each_address_has_the_last_value_set(sets in prop::collection::vec((0..40u64, 0..20u64, any::<Option<u8>>()), 0..20)) {
            let (mut ranges, mut expected) = (Ranges::default(), [None; 60]);
            for (start, length, value) in sets {
                ranges.set(start..start + length, value);
                expected[start as usize..(start + length) as usize].fill(value);
            }
            for (address, value) in (0..).zip(expected) {
                prop_assert_eq!(ranges.get(address).map(|found| *found.1), value);
            }
        }
    }
}
