//! Keeps the kernel's samples of switches to a rate that the program does not feel, by turning
//! them on for short bursts at jittered times.

use crate::collector::SECOND;

/// Each copies a stack, which takes its thread up to 10 µs.
const SAMPLES_A_SECOND: u64 = 2000;
/// What a program that has been quiet may use at once.
const MAX_SAVED: f64 = 1000.0;
const BURST: std::ops::Range<u32> = 40..120;
/// Turning events on or off costs more with each thread and CPU.
const REST_FOR_TOGGLING: u64 = 50;

pub struct Budget {
    saved: f64,
    updated: u64,
    /// While off: the savings and the time from which to go on again.
    off_until: Option<(f64, u64)>,
    toggle_cost: u64,
    last_off: Option<u64>,
}

impl Budget {
    pub fn new() -> Self {
        Self { saved: MAX_SAVED, updated: 0, off_until: None, toggle_cost: 0, last_off: None }
    }

    /// In a storm of switches the records cost enough already, so a sample counts double.
    pub fn spend(&mut self, is_storm: bool) {
        self.saved -= if is_storm { 2.0 } else { 1.0 };
    }

    /// Whether some switches of the last second had no sample.
    pub fn is_short(&self, now: u64) -> bool {
        self.last_off.is_some_and(|time| now < time + SECOND)
    }

    /// Calls `mute` if the samples should stop or start. It gives the CPU time that it took.
    pub fn update(&mut self, now: u64, mute: impl FnOnce(bool) -> u64) {
        let earned = (now - std::mem::replace(&mut self.updated, now)) as f64 * SAMPLES_A_SECOND as f64 / 1e9;
        self.saved = (self.saved + earned).min(MAX_SAVED);
        self.last_off = self.off_until.map(|_| now).or(self.last_off);
        match self.off_until {
            None if self.saved < 0.0 => {
                let rest = REST_FOR_TOGGLING * (mute(true) + self.toggle_cost);
                self.off_until = Some((fastrand::u32(BURST).into(), now + rest));
            }
            Some((saved, time)) if self.saved >= saved && now >= time => {
                self.toggle_cost = mute(false);
                self.off_until = None;
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::collector::MILLISECOND;

    fn samples_in_ten_seconds(switches_a_millisecond: u64) -> u64 {
        let (mut budget, mut muted, mut samples) = (Budget::new(), false, 0);
        for now in (0..10_000).map(|step| step * MILLISECOND) {
            for _ in (0..switches_a_millisecond).filter(|_| !muted) {
                budget.spend(switches_a_millisecond > 25);
                samples += 1;
            }
            budget.update(now, |mute| {
                muted = mute;
                1000
            });
        }
        samples
    }

    #[test]
    fn every_switch_is_sampled_up_to_the_rate_and_no_more() {
        assert_eq!(samples_in_ten_seconds(2), 20_000);
        assert!((20_000..22_000).contains(&samples_in_ten_seconds(10)));
        assert!((10_000..11_000).contains(&samples_in_ten_seconds(100)));
    }
}
