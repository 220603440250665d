//! Picks the period of a sampling timer, so that it does not keep step with the program.
//!
//! A timer that runs at a program's own rate sees the same instant of each round. Its period cannot be
//! varied later: `PERF_EVENT_IOC_PERIOD` does not reach the events that threads have inherited, and it
//! throws away the part of a period that has run. So each recording draws its own period at random,
//! which no program's rate can match except by chance.

use super::capabilities::max_frequency;
use crate::SECOND;

/// Each sample falls at least this much of a round later, or earlier, than the one before. So 33
/// samples go through a whole round.
const MIN_DRIFT: f64 = 0.03;
/// The most that the period differs from the one asked for. A wider choice makes a chance match rarer.
const MAX_OFFSET: f64 = 0.09;
/// Rates in Hz that programs often keep. These, and the one that was asked for, are never matched.
const COMMON_RATES: [f64; 6] = [50.0, 60.0, 100.0, 250.0, 500.0, 1000.0];
/// A timer that sees only so many instants of a round is in step too.
const HARMONICS: u32 = 8;
/// Far more than any rate needs.
const MAX_DRAWS: usize = 1000;

/// A period near `asked_ns`, and no shorter than the kernel allows.
pub fn near(asked_ns: u64) -> u64 {
    draw(asked_ns, SECOND / u64::from(max_frequency()), &mut fastrand::Rng::new())
}

fn draw(asked_ns: u64, shortest_ns: u64, random: &mut fastrand::Rng) -> u64 {
    let asked_rate = SECOND as f64 / asked_ns as f64;
    for _ in 0..MAX_DRAWS {
        let period = (asked_ns as f64 * (1.0 + MAX_OFFSET * (2.0 * random.f64() - 1.0))) as u64;
        let mut rates = COMMON_RATES.into_iter().chain([asked_rate]);
        if period >= shortest_ns && !rates.any(|rate| keeps_step(period, rate)) {
            return period;
        }
    }
    (asked_ns as f64 * (1.0 + MAX_OFFSET)) as u64
}

fn keeps_step(period_ns: u64, rate: f64) -> bool {
    let rounds_a_sample = period_ns as f64 * rate / SECOND as f64;
    (1..=HARMONICS).map(f64::from).any(|samples| {
        let rounds = samples * rounds_a_sample;
        rounds >= 0.5 && (rounds - rounds.round()).abs() < MIN_DRIFT / samples
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How far from 50% the first half of each round is, in `count` samples of a program at `rate`.
    fn error(period_ns: u64, rate: f64, count: u32, phase: f64) -> f64 {
        let place = |sample: u32| (phase + f64::from(sample) * period_ns as f64 * rate / 1e9).fract();
        ((0..count).filter(|sample| place(*sample) < 0.5).count() as f64 / f64::from(count) - 0.5).abs()
    }

    #[test]
    fn the_rate_asked_for_and_the_common_ones_are_never_matched() {
        let mut random = fastrand::Rng::with_seed(1);
        for frequency in (1..=2100).chain([4000, 10_000, 95_000, 100_000]) {
            let asked_ns = SECOND / frequency;
            let period = draw(asked_ns, 10_000, &mut random);
            assert!(period >= 10_000 && period.abs_diff(asked_ns) <= asked_ns / 11, "{frequency}: {period}");
            // A slower program has too few rounds in these samples.
            let rates = COMMON_RATES.into_iter().filter(|rate| 20.0 * rate >= frequency as f64);
            for rate in rates.chain([frequency as f64]) {
                let error = error(period, rate, 2000, random.f64());
                // A timer that sees nine instants has four in one half, and five in the other.
                assert!(error < 0.06, "{frequency} on {rate}: {error}");
            }
        }
    }

    #[test]
    fn the_rate_of_an_earlier_recording_is_seldom_matched() {
        let mut random = fastrand::Rng::with_seed(1);
        let is_skewed = |_: &u32| {
            let [earlier, period] = [(); 2].map(|()| draw(1_000_000, 10_000, &mut random));
            error(period, 1e9 / earlier as f64, 1000, random.f64()) > 0.1
        };
        let skewed = (0..2000).filter(is_skewed).count();
        assert!(skewed < 50, "{skewed} of 2000");
    }
}
