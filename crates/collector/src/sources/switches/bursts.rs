//! Keeps the kernel's samples of switches to a rate that the program does not feel, by turning
//! them on for short bursts at jittered times.

use crate::SECOND;
use crate::budget::overhead::{Allowance, Chore};

/// How many samples to save up for.
const BURST: std::ops::Range<u64> = 40..120;

pub struct Bursts {
    allowance: Allowance,
    /// While the samples are off: the allowance to wait for, and the earliest time to turn them on again.
    off_until: Option<(u64, u64)>,
    toggle_cost: u64,
    last_off: Option<u64>,
}

impl Bursts {
    pub fn new() -> Self {
        Self { allowance: Allowance::SWITCH_STACKS, off_until: None, toggle_cost: 0, last_off: None }
    }

    /// In a storm of switches the records cost enough already, so a sample counts double.
    pub fn spend(&mut self, is_storm: bool) {
        self.allowance.spend(if is_storm { 2 } else { 1 });
    }

    /// Whether some switches of the last second had no sample.
    pub fn is_short(&self, now: u64) -> bool {
        self.last_off.is_some_and(|time| now < time + SECOND)
    }

    /// Calls `mute` if the samples should stop or start. It gives the CPU time that it took.
    pub fn update(&mut self, now: u64, mute: impl FnOnce(bool) -> u64) {
        self.allowance.earn(now);
        self.last_off = self.off_until.map(|_| now).or(self.last_off);
        match self.off_until {
            None if !self.allowance.has(0) => {
                let rest = Chore::TOGGLE.interval_after(mute(true) + self.toggle_cost);
                self.off_until = Some((fastrand::u64(BURST), now + rest));
            }
            Some((saved, time)) if self.allowance.has(saved) && now >= time => {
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
    use crate::MILLISECOND;

    fn samples_in_ten_seconds(switches_a_millisecond: u64) -> u64 {
        let (mut bursts, mut muted, mut samples) = (Bursts::new(), false, 0);
        for now in (0..10_000).map(|step| step * MILLISECOND) {
            for _ in (0..switches_a_millisecond).filter(|_| !muted) {
                bursts.spend(switches_a_millisecond > 25);
                samples += 1;
            }
            bursts.update(now, |mute| {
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
