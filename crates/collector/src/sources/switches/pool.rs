//! Shares out one thread's short waits, whose stacks were not taken, among those whose were.
//!
//! Invariant: the rows add up to exactly the time and count that went in.
//!
//! Every wait's length and time are known. So a wait only ever gets the detail of one that was
//! about as long, and near it in time. What the seen waits cannot account for keeps no stack.

use farprof_capture::Moment;

use crate::MILLISECOND;
use crate::waits::cause::WaitKind;
use crate::waits::rows::{Detail, WaitRow};

/// The seen waits may stand for up to this many times the waits that their chances suggest. The rest keep
/// no stack.
const MAX_STRETCH: f64 = 4.0;
/// A slice is shared among its nearest seen wait and those within this time of that one.
const NEARBY: u64 = 10 * MILLISECOND;
/// How long before the first seen wait, or after the last, waits are taken to be like it.
const REACH: u64 = 30 * MILLISECOND;
const PARTS_OF_A_SLICE: u64 = 8;
/// No wait is taken to be certain of an inspection, since those come late on a busy machine.
const MAX_CHANCE: f64 = 0.9;

/// The unseen waits that began from `at` to `last`.
struct Slice {
    at: Moment,
    last: u64,
    nanoseconds: u64,
    count: u64,
}

/// A short wait whose detail is known.
pub struct SeenWait {
    pub detail: Detail,
    pub time: u64,
    /// The chance that an inspection from outside had of finding it.
    pub chance_of_inspection: f64,
    /// Whether it has a row of its own, rather than being among the unseen.
    pub is_written: bool,
}

/// The waits whose lengths are within a factor of two. Both lists are in order of time.
#[derive(Default)]
pub struct Class {
    slices: Vec<Slice>,
    seen_waits: Vec<SeenWait>,
    /// All of its waits, and those that the kernel took a stack of.
    waits: u64,
    sampled: u64,
}

#[derive(Default)]
pub struct Pool(Vec<Class>);

impl Pool {
    /// Counts a wait, and gives its class.
    pub fn count(&mut self, length: u64, is_sampled: bool) -> &mut Class {
        let index = (length >> 10 | 1).ilog2() as usize;
        self.0.resize_with(self.0.len().max(index + 1), Class::default);
        let class = &mut self.0[index];
        class.waits += 1;
        class.sampled += u64::from(is_sampled);
        class
    }

    /// Empties the pool. Waits that keep no stack get `kind`.
    pub fn share_out(&mut self, kind: WaitKind, rows: &mut Vec<WaitRow>) {
        for class in std::mem::take(&mut self.0) {
            class.share_out(&Detail::bare(kind), rows);
        }
    }
}

impl Class {
    pub fn add_unseen(&mut self, at: Moment, nanoseconds: u64, slice_length: u64) {
        match self.slices.last_mut().filter(|slice| at.time < slice.at.time + slice_length) {
            Some(slice) => {
                slice.last = at.time;
                slice.nanoseconds += nanoseconds;
                slice.count += 1;
            }
            None => self.slices.push(Slice { at, last: at.time, nanoseconds, count: 1 }),
        }
    }

    pub fn add_seen_wait(&mut self, seen_wait: SeenWait) {
        self.seen_waits.push(seen_wait);
    }

    fn share_out(mut self, bare: &Detail, rows: &mut Vec<WaitRow>) {
        // The kernel's samples have callers however short the wait.
        self.seen_waits.retain(|seen_wait| seen_wait.is_written || self.sampled == 0);
        let sampled = self.sampled as f64 / self.waits.max(1) as f64;
        // How many unseen waits the seen waits before each one stand for.
        let (mut sums, mut all_waits) = (vec![0.0], 0.0);
        for (index, seen_wait) in self.seen_waits.iter().enumerate() {
            let waits =
                1.0 / (sampled + (1.0 - sampled) * seen_wait.chance_of_inspection).clamp(1e-9, MAX_CHANCE);
            sums.push(sums[index] + waits - f64::from(u8::from(seen_wait.is_written)));
            all_waits += waits;
        }
        let unseen: u64 = self.slices.iter().map(|slice| slice.count).sum();
        let believed = (MAX_STRETCH * all_waits / unseen.max(1) as f64).min(1.0);

        for slice in &self.slices {
            let (near, parts) = (self.seen_waits_near(slice), slice.count.min(PARTS_OF_A_SLICE));
            let (first_row, offset) = (rows.len(), fastrand::f64());
            let (mut time_left, mut count_left) = (slice.nanoseconds, slice.count);
            for part in 0..parts {
                let count = count_left / (parts - part);
                let nanoseconds = time_left * count / count_left;
                (time_left, count_left) = (time_left - nanoseconds, count_left - count);
                // Evenly spaced draws, so that each seen wait gets about its share of every slice.
                let draw = (part as f64 + offset) / parts as f64;
                let (detail, like) = if draw < believed && !near.is_empty() {
                    let sum = sums[near.start] + (sums[near.end] - sums[near.start]) * draw / believed;
                    let passed = sums[near.start + 1..near.end].partition_point(|before| *before <= sum);
                    let seen_wait = &self.seen_waits[near.start + passed];
                    (&seen_wait.detail, Some(seen_wait.time))
                } else {
                    (bare, None)
                };
                if let Some(row) = rows[first_row..].iter_mut().find(|row| row.detail == *detail) {
                    (row.nanoseconds, row.count) = (row.nanoseconds + nanoseconds, row.count + count);
                } else {
                    let detail = detail.clone();
                    rows.push(WaitRow { at: slice.at, nanoseconds, count, is_single: false, like, detail });
                }
            }
        }
    }

    fn seen_waits_near(&self, slice: &Slice) -> std::ops::Range<usize> {
        let first_from = |time: u64| self.seen_waits.partition_point(|seen_wait| seen_wait.time < time);
        let middle = slice.at.time.midpoint(slice.last);
        let around = self.seen_waits[first_from(middle).saturating_sub(1)..].iter().take(2);
        let nearest = around.map(|seen_wait| seen_wait.time).min_by_key(|time| time.abs_diff(middle));
        let is_between = (1..self.seen_waits.len()).contains(&first_from(middle));
        nearest
            .filter(|time| is_between || time.abs_diff(middle) <= REACH + slice.last - slice.at.time)
            .map_or(0..0, |time| {
                first_from(time.saturating_sub(NEARBY).min(slice.at.time))
                    ..first_from(slice.last.max(time + NEARBY))
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SECOND;

    const INSPECTION_INTERVAL: f64 = 2e6;

    /// Takes the waits one after another, each with its chance of a sample from the kernel.
    fn share(waits: impl Iterator<Item = (WaitKind, u64, f64)>) -> Vec<WaitRow> {
        fastrand::seed(1);
        let (mut pool, mut rows, mut at) = (Pool::default(), Vec::new(), Moment::default());
        for (kind, nanoseconds, chance_of_sample) in waits {
            let (is_sampled, chance_of_inspection) =
                (fastrand::f64() < chance_of_sample, nanoseconds as f64 / INSPECTION_INTERVAL);
            let (class, detail) = (pool.count(nanoseconds, is_sampled), Detail::bare(kind));
            if is_sampled || fastrand::f64() < chance_of_inspection {
                rows.push(WaitRow {
                    at,
                    nanoseconds,
                    count: 1,
                    is_single: true,
                    like: None,
                    detail: detail.clone(),
                });
                class.add_seen_wait(SeenWait {
                    detail,
                    time: at.time,
                    chance_of_inspection,
                    is_written: true,
                });
            } else {
                class.add_unseen(at, nanoseconds, NEARBY);
            }
            at.time += nanoseconds;
        }
        pool.share_out(WaitKind::Unknown, &mut rows);
        rows
    }

    /// The time and the count.
    fn totals(rows: &[WaitRow], kind: WaitKind) -> (u64, u64) {
        let rows = rows.iter().filter(|row| row.detail.cause.kind == kind);
        rows.fold((0, 0), |sum, row| (sum.0 + row.nanoseconds, sum.1 + row.count))
    }

    #[test]
    fn waits_of_like_length_keep_their_shares_however_the_seen_waits_were_found() {
        for chance in [0.0, 0.02, 0.5] {
            let wait =
                |index| if index % 4 == 0 { (WaitKind::Sleep, 250_000) } else { (WaitKind::Lock, 150_000) };
            let rows = share((0..80_000).map(wait).map(|(kind, length)| (kind, length, chance)));
            let (sleeps, locks) = (totals(&rows, WaitKind::Sleep), totals(&rows, WaitKind::Lock));
            assert!((18_000..22_000).contains(&sleeps.1), "{sleeps:?} at {chance}");
            assert_eq!((sleeps.0 + locks.0, sleeps.1 + locks.1), (14_000_000_000, 80_000));
        }
    }

    #[test]
    fn a_burst_of_short_waits_adds_nothing_to_the_sleeps_that_follow() {
        for (in_burst, afterwards) in [(0.0, 0.0), (0.1, 0.9)] {
            let burst = std::iter::repeat_n((WaitKind::Pipe, 5000, in_burst), 20_000);
            let rows =
                share(burst.chain(std::iter::repeat_n((WaitKind::Sleep, MILLISECOND, afterwards), 200)));
            assert_eq!(totals(&rows, WaitKind::Sleep), (200 * MILLISECOND, 200));
        }
    }

    #[test]
    fn phases_with_waits_of_one_length_are_kept_apart() {
        let phases =
            [(WaitKind::Pipe, 100_000, 1.0), (WaitKind::Lock, 100_000, 0.0), (WaitKind::Disk, 100_000, 0.0)];
        let rows = share(phases.into_iter().flat_map(|wait| std::iter::repeat_n(wait, 5000)));
        assert!(phases.iter().all(|phase| (4700..5300).contains(&totals(&rows, phase.0).1)));
    }

    #[test]
    fn waits_long_before_any_seen_wait_keep_no_stack() {
        let phases =
            [(WaitKind::Pipe, 5000, 0.0), (WaitKind::Other, SECOND, 1.0), (WaitKind::Lock, 5000, 1.0)];
        let rows = share(phases.into_iter().flat_map(|wait| std::iter::repeat_n(wait, 5)));
        assert_eq!([WaitKind::Unknown, WaitKind::Lock].map(|kind| totals(&rows, kind).1), [5, 5]);
    }

    #[test]
    fn one_stray_seen_wait_does_not_speak_for_a_long_time() {
        let (mut pool, mut rows) = (Pool::default(), Vec::new());
        for time in 0..5000 {
            pool.count(500, false).add_unseen(Moment { time, ..Moment::default() }, 500, 10);
        }
        let detail = Detail::bare(WaitKind::Disk);
        pool.count(500, false).add_seen_wait(SeenWait {
            detail,
            time: 0,
            chance_of_inspection: 0.5,
            is_written: true,
        });
        pool.share_out(WaitKind::Unknown, &mut rows);
        assert!(totals(&rows, WaitKind::Unknown).1 > 4900);
    }
}
