//! Keeps one sample in N, at random, while the collector or the link cannot take them all.
//!
//! A full ring or queue loses whatever comes while it is full, which skews the shares. Here each sample
//! has the same chance, and a kept one takes on the weight of those before it, so they stay right.

use farprof_capture::Moment;

use crate::MILLISECOND;

const WINDOW: u64 = 200 * MILLISECOND;
/// Shares of the time spent on records: the most, what thinning aims for, and the least.
const OVERLOADED: f64 = 0.85;
const COMFORTABLE: f64 = 0.6;
const LIGHT: f64 = 0.5;
/// Beyond this, a timeline would be too lumpy, and the shed samples cost more than the kept ones.
const MAX_ONE_IN: u64 = 64;

/// Keeps one sample in N, by a hash of its thread and time, so that all the threads that unwind agree on
/// which.
#[derive(Clone, Copy)]
pub struct Keep(u64);

impl Keep {
    #[inline]
    pub fn keeps(self, at: Moment) -> bool {
        self.0 == 1 || fastrand::Rng::with_seed(at.time ^ u64::from(at.tid) << 40).u64(..self.0) == 0
    }
}

pub struct Thinning {
    one_in: u64,
    window_start: u64,
    busy: u64,
    backlog: usize,
}

impl Thinning {
    pub fn new() -> Self {
        Self { one_in: 1, window_start: 0, busy: 0, backlog: 0 }
    }

    pub fn keep(&self) -> Keep {
        Keep(self.one_in)
    }

    /// Records were taken in from `start` to `end`. `backlog` is what waits for the link, in
    /// bytes beyond the usual.
    pub fn worked(&mut self, start: u64, end: u64, backlog: usize) {
        self.busy += end - start;
        let elapsed = end - self.window_start;
        if elapsed < WINDOW {
            return;
        }
        let load = self.busy as f64 / elapsed as f64;
        let scaled = (self.one_in as f64 * load / COMFORTABLE).ceil() as u64;
        self.one_in = match load {
            _ if backlog > self.backlog => 2 * self.one_in,
            OVERLOADED.. => scaled,
            // A shed sample costs something too, so a step down is tried even where `scaled` shows none.
            ..LIGHT if backlog == 0 => scaled.clamp(self.one_in / 2, self.one_in - 1),
            _ => self.one_in,
        }
        .clamp(1, MAX_ONE_IN);
        (self.window_start, self.busy, self.backlog) = (end, 0, backlog);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offers samples for ten seconds to a collector that needs 5 µs for each that it keeps. Gives
    /// the samples that the kept ones stand for, and how far behind it ended.
    fn offer(thinning: &mut Thinning, now: &mut u64, each_millisecond: u64) -> (u64, u64) {
        let (first, mut weight) = (now.div_ceil(MILLISECOND), 0);
        for arrival in (first..first + 10_000).map(|tick| tick * MILLISECOND) {
            let start = arrival.max(*now);
            let at = |tid| Moment { time: arrival, tid: tid as u32, ..Moment::default() };
            let kept = (0..each_millisecond).filter(|tid| thinning.keep().keeps(at(*tid))).count() as u64;
            weight += kept * thinning.one_in;
            *now = start + 5000 * kept;
            thinning.worked(start, *now, 0);
        }
        (weight, now.saturating_sub((first + 10_000) * MILLISECOND))
    }

    #[test]
    fn an_overloaded_collector_keeps_up_with_the_right_total_and_then_recovers() {
        let (mut thinning, mut now) = (Thinning::new(), 0);
        assert_eq!(offer(&mut thinning, &mut now, 100), (1_000_000, 0));
        let (weight, behind) = offer(&mut thinning, &mut now, 500);
        assert!(weight.abs_diff(5_000_000) < 25_000 && behind == 0, "{weight}, {behind}");
        offer(&mut thinning, &mut now, 10);
        assert_eq!(thinning.one_in, 1);
    }

    #[test]
    fn a_growing_backlog_thins_until_it_is_gone() {
        let mut thinning = Thinning::new();
        let after = |(window, backlog): (u64, usize)| {
            thinning.worked(window * WINDOW, window * WINDOW, backlog);
            thinning.one_in
        };
        assert_eq!((1..).zip([0, 10, 20, 20, 5, 0, 0]).map(after).collect::<Vec<_>>(), [1, 2, 4, 4, 4, 2, 1]);
    }
}
