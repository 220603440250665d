//! Address ranges, sorted for look-up.

use std::ops::Range;

/// How many ranges may start inside another before the rest of the outer one is not found.
const NESTED: usize = 32;

#[derive(Debug, Clone, Copy)]
pub struct Interval {
    pub start: u64,
    pub size: u32,
    pub value: u32,
}

impl Interval {
    /// `None` for an empty range, and for code that the linker dropped and left at zero.
    pub fn new(range: Range<u64>, value: usize) -> Option<Self> {
        let size = u32::try_from(range.end.checked_sub(range.start)?).ok()?;
        (range.start != 0 && size != 0).then_some(Self {
            start: range.start,
            size,
            value: value.try_into().ok()?,
        })
    }

    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.size.into())
    }
}

#[derive(Default)]
pub struct Intervals(Vec<Interval>);

impl Intervals {
    pub fn new(mut intervals: Vec<Interval>) -> Self {
        intervals.sort_unstable_by_key(|interval| interval.start);
        Self(intervals)
    }

    /// The ranges that start at or before `address`, nearest first.
    pub fn before(&self, address: u64) -> impl Iterator<Item = Interval> + Clone {
        self.0[..self.0.partition_point(|interval| interval.start <= address)].iter().rev().copied()
    }

    pub fn after(&self, address: u64) -> Option<Interval> {
        self.0.get(self.0.partition_point(|interval| interval.start <= address)).copied()
    }

    /// The innermost ranges that hold `address`: several if they start together.
    pub fn holding(&self, address: u64) -> impl Iterator<Item = Interval> {
        let before = self.before(address);
        let start = before.clone().take(NESTED).find(|near| address < near.end()).map(|found| found.start);
        before
            .take_while(move |near| start.is_some_and(|start| near.start >= start))
            .filter(move |near| address < near.end())
    }

    /// The value of the innermost range that holds `address`, and the lowest among equals.
    pub fn find(&self, address: u64) -> Option<usize> {
        let best = self.holding(address).min_by_key(|found| found.value);
        best.map(|found| found.value as usize)
    }

    /// Splits the indices of `addresses` by the range that holds each, in order of value.
    pub fn group(&self, addresses: &[u64]) -> Vec<(usize, Vec<usize>)> {
        let found = addresses.iter().enumerate().filter_map(|(index, at)| Some((self.find(*at)?, index)));
        let mut found: Vec<_> = found.collect();
        found.sort_unstable();
        let groups = found.chunk_by(|a, b| a.0 == b.0);
        groups.map(|group| (group[0].0, group.iter().map(|(_, index)| *index).collect())).collect()
    }
}
