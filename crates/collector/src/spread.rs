//! Gives times to weight that is known only for an interval.
//!
//! Invariant: the parts add up to the whole, and lie within the interval.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::MILLISECOND;

/// CPU time is written in parts of about this size, as samples are at the default rate.
pub const CPU_PART: u64 = MILLISECOND;
/// A slice is long enough for samples to tell how busy it was.
const PERIODS_A_SLICE: u64 = 4;
/// Past this many, the slices of earlier intervals are joined in pairs.
const MAX_EARLIER_SLICES: usize = 4096;
/// A mean of this much more than a whole number of CPUs is the error of the clocks.
const LEVEL_TOLERANCE: f64 = 0.1;

/// One of `count` nearly equal parts of `value`.
pub fn part(value: u64, index: u64, count: u64) -> u64 {
    let before = |index: u64| (u128::from(value) * u128::from(index) / u128::from(count)) as u64;
    before(index + 1) - before(index)
}

/// Evenly spaced. The first is random, so that the parts of many totals do not line up.
pub fn times(during: Range<u64>, count: u64) -> impl Iterator<Item = u64> {
    let step = during.end.saturating_sub(during.start) / count;
    let first = during.start + fastrand::u64(..step.max(1));
    (0..count).map(move |index| first + index * step)
}

/// The time and the value of each part. They are at least `spacing` apart, and about `grain` or more.
pub fn evenly(during: Range<u64>, value: u64, grain: u64, spacing: u64) -> impl Iterator<Item = (u64, u64)> {
    let count = (during.end.saturating_sub(during.start) / spacing).min(value / grain).max(1);
    (0..).zip(times(during, count)).map(move |(index, time)| (time, part(value, index, count)))
}

#[derive(Clone, Copy)]
struct Slice {
    begin: u64,
    end: u64,
    /// The CPU time in it: of all processes, and of the one in question where that is known.
    all: u64,
    own: u64,
}

impl Slice {
    fn length(self) -> u64 {
        self.end - self.begin
    }

    fn within(self, during: &Range<u64>) -> Option<Self> {
        let (begin, end) = (self.begin.max(during.start), self.end.min(during.end));
        let share = |used| (u128::from(used) * u128::from(end - begin) / u128::from(self.length())) as u64;
        (begin < end).then(|| Self { begin, end, all: share(self.all), own: share(self.own) })
    }
}

/// The CPU time that has been written, by slices of time. Time that no sample saw goes where
/// that leaves room, so that no window of a timeline has more than its CPUs could give.
pub struct Load {
    cpus: u64,
    width: u64,
    /// The current interval starts here, and has sums for each process too.
    pub begin: u64,
    all: Vec<u64>,
    by_pid: FxHashMap<u32, Vec<u64>>,
    earlier: Vec<Slice>,
}

impl Load {
    /// `period` is the time between two samples of a busy thread.
    pub fn new(cpus: usize, period: u64) -> Self {
        Self {
            cpus: cpus.max(1) as u64,
            width: PERIODS_A_SLICE * period.max(CPU_PART),
            begin: 0,
            all: Vec::new(),
            by_pid: FxHashMap::default(),
            earlier: Vec::new(),
        }
    }

    pub fn add(&mut self, pid: u32, time: u64, cpu_ns: u64) {
        let Some(index) = time.checked_sub(self.begin).map(|time| (time / self.width) as usize) else {
            let index = self.earlier.partition_point(|slice| slice.end <= time);
            if let Some(slice) = self.earlier.get_mut(index) {
                (slice.all, slice.own) = (slice.all + cpu_ns, slice.own + cpu_ns);
            }
            return;
        };
        for sums in [&mut self.all, self.by_pid.entry(pid).or_default()] {
            if sums.len() <= index {
                sums.resize(index + 1, 0);
            }
            sums[index] += cpu_ns;
        }
    }

    fn current(&self, own: &[u64], now: u64) -> impl Iterator<Item = Slice> {
        let sum = |sums: &[u64], index| sums.get(index).copied().unwrap_or(0);
        (self.begin..now).step_by(self.width as usize).enumerate().map(move |(index, begin)| Slice {
            begin,
            end: now.min(begin + self.width),
            all: sum(&self.all, index),
            own: sum(own, index),
        })
    }

    /// Starts the next interval.
    pub fn advance(&mut self, now: u64) {
        let slices: Vec<_> = self.current(&self.all, now).collect();
        self.earlier.extend(slices);
        while self.earlier.len() > MAX_EARLIER_SLICES {
            let join = |pair: &[Slice]| {
                let all = pair.iter().map(|slice| slice.all).sum();
                Slice { begin: pair[0].begin, end: pair[pair.len() - 1].end, all, own: all }
            };
            self.earlier = self.earlier.chunks(2).map(join).collect();
        }
        self.begin = now;
        self.all.clear();
        self.by_pid.clear();
    }

    fn slices(&self, pid: u32, during: &Range<u64>, now: u64) -> Vec<Slice> {
        let earlier = &self.earlier[self.earlier.partition_point(|slice| slice.end <= during.start)..];
        let current = self.current(self.by_pid.get(&pid).map_or(&[], Vec::as_slice), now);
        earlier.iter().copied().chain(current).filter_map(|slice| slice.within(during)).collect()
    }

    fn room(&self, slice: &Slice) -> u64 {
        (self.cpus * slice.length()).saturating_sub(slice.all)
    }

    /// Gives the time and the size of each part of a process's `cpu_ns`. The process is taken to
    /// have kept as few CPUs busy at once as its total allows.
    pub fn place(&self, pid: u32, during: Range<u64>, cpu_ns: u64, now: u64) -> Vec<(u64, u64)> {
        let (mut slices, mut parts) = (self.slices(pid, &during, now), Vec::new());
        let (own, length) =
            slices.iter().fold((cpu_ns, 0), |sum, slice| (sum.0 + slice.own, sum.1 + slice.length()));
        let level = (own as f64 / length.max(1) as f64 - LEVEL_TOLERANCE).ceil() as u64;
        let level = level.clamp(1, self.cpus);
        let below_level = |slice: &Slice| (level * slice.length()).saturating_sub(slice.own);
        let left = fill(&mut slices, cpu_ns, |slice| below_level(slice).min(self.room(slice)), &mut parts);
        let left = fill(&mut slices, left, |slice| self.room(slice), &mut parts);
        parts.extend(evenly(during, left, CPU_PART, CPU_PART).filter(|part| part.1 > 0));
        parts
    }

    /// Places CPU time that may be any process's, and from any time: mostly where others ran too.
    /// Gives the parts, and what found no room.
    pub fn place_beside_others(&self, cpu_ns: u64, now: u64) -> (Vec<(u64, u64)>, u64) {
        let (mut slices, mut parts) = (self.slices(0, &(0..now), now), Vec::new());
        let left = fill(&mut slices, cpu_ns, |slice| slice.all.min(self.room(slice)), &mut parts);
        (parts, left)
    }
}

/// Shares out `cpu_ns` in proportion to each slice's `room`, and gives what does not fit.
fn fill(slices: &mut [Slice], cpu_ns: u64, room: impl Fn(&Slice) -> u64, parts: &mut Vec<(u64, u64)>) -> u64 {
    let all_room: u64 = slices.iter().map(&room).sum();
    let placed = cpu_ns.min(all_room);
    if placed == 0 {
        return cpu_ns;
    }
    let length: u64 = slices.iter().map(|slice| slice.length()).sum();
    let count = (placed.min(length) / CPU_PART).max(1);
    // With the slices' rooms laid end to end, the parts are evenly spaced along them.
    let (mut positions, mut passed) = ((0..).zip(times(0..all_room, count)).peekable(), 0);
    for slice in slices {
        let room = room(slice);
        while let Some((index, position)) = positions.next_if(|(_, position)| *position < passed + room) {
            let offset = u128::from(position - passed) * u128::from(slice.length()) / u128::from(room);
            let size = part(placed, index, count);
            parts.push((slice.begin + offset as u64, size));
            (slice.all, slice.own) = (slice.all + size, slice.own + size);
        }
        passed += room;
    }
    cpu_ns - placed
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::SECOND;

    fn sample(load: &mut Load, pid: u32, milliseconds: Range<u64>) {
        for time in milliseconds {
            load.add(pid, time * MILLISECOND, MILLISECOND);
        }
    }

    #[test]
    fn time_that_no_sample_saw_goes_where_the_process_has_no_samples() {
        let mut load = Load::new(8, MILLISECOND);
        sample(&mut load, 1, 0..600);
        let parts = load.place(1, 0..SECOND, 400 * MILLISECOND, SECOND);
        assert_eq!(
            parts,
            Vec::from_iter(
                (600..1000).map(|time| { (time * MILLISECOND + parts[0].0 % MILLISECOND, MILLISECOND) })
            )
        );
    }

    #[test]
    fn it_does_not_go_where_others_had_every_cpu() {
        let mut load = Load::new(2, MILLISECOND);
        for pid in [2, 3] {
            sample(&mut load, pid, 200..1000);
        }
        let parts = load.place(1, 0..SECOND, 150 * MILLISECOND, SECOND);
        assert!(parts.len() == 150 && parts.iter().all(|part| part.0 < 200 * MILLISECOND), "{parts:?}");
    }

    #[test]
    fn time_of_unknown_processes_does_not_go_where_nothing_ran() {
        let mut load = Load::new(2, MILLISECOND);
        sample(&mut load, 1, 0..500);
        for seconds in 1..=60 {
            load.advance(seconds * SECOND);
        }
        let (parts, left) = load.place_beside_others(100 * MILLISECOND, 60 * SECOND);
        assert!(left == 0 && parts.iter().all(|part| part.0 < 600 * MILLISECOND), "{parts:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn the_parts_add_up_and_no_window_has_more_than_the_cpus(
            // For each 20 ms, how many CPUs were busy in user mode, and how many in the kernel.
            phases in prop::collection::vec((0..=2u64, 0..=2u64), 1..50),
            odd_nanoseconds in 0..1000u64,
        ) {
            let (mut load, mut windows) = (Load::new(4, MILLISECOND), vec![0; phases.len()]);
            let (window, mut unseen) = (20 * MILLISECOND, odd_nanoseconds);
            for (index, (user, kernel)) in (0..).zip(&phases) {
                for _ in 0..*user { sample(&mut load, 1, 20 * index..20 * index + 20); }
                windows[index as usize] = user * window;
                unseen += kernel * window;
            }
            let end = window * phases.len() as u64;
            let parts = load.place(1, 0..end, unseen, end);
            prop_assert_eq!(parts.iter().map(|part| part.1).sum::<u64>(), unseen);
            for (time, size) in &parts { windows[(time / window) as usize] += size; }
            prop_assert!(windows.iter().all(|sum| *sum <= 4 * window + 4 * CPU_PART), "{:?}", windows);
        }
    }
}
