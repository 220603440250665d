//! Samples CPU time only part of the time while threads switch very fast.
//!
//! The kernel stops and starts a thread's sampling timer at each of its switches, which in a
//! virtual machine can cost more than the switch. Switch records still give the exact total.

use crate::MILLISECOND;

/// The timer then runs one part in this many.
const FACTOR: u64 = 8;
/// From 25,000 switches a second.
const WINDOW: u64 = 10 * MILLISECOND;
const FAST_SWITCHES_A_WINDOW: u64 = 250;
/// With many threads, turning their timers on and off costs more than it saves.
const MAX_TOGGLE_COST: u64 = MILLISECOND;

#[derive(Default)]
pub struct DutyCycle {
    switches: u64,
    window_began: u64,
    pub is_fast: bool,
    /// When the timer was last turned on or off, and until when it is off.
    toggled: u64,
    off_until: Option<u64>,
    last_off: u64,
    /// A running mean.
    toggle_cost: u64,
}

impl DutyCycle {
    pub fn count_switch(&mut self) {
        self.switches += 1;
    }

    /// How many periods a sample may stand for.
    pub fn factor(&self) -> u64 {
        if self.is_fast { FACTOR } else { 1 }
    }

    /// The start of the CPU time that a sample at `time` stands for.
    pub fn rest_began(&self, time: u64) -> u64 {
        self.last_off.max(time.saturating_sub(FACTOR * WINDOW / 2))
    }

    /// Calls `mute` if the timer should stop or start. It gives the CPU time that it took.
    pub fn update(&mut self, now: u64, mute: impl FnOnce(bool) -> u64) {
        if now >= self.window_began + WINDOW {
            let switches = std::mem::take(&mut self.switches) * WINDOW / (now - self.window_began);
            self.is_fast = switches >= FAST_SWITCHES_A_WINDOW && self.toggle_cost < MAX_TOGGLE_COST;
            self.window_began = now;
        }
        self.off_until = match self.off_until {
            None if self.is_fast && now >= self.toggled + MILLISECOND => {
                self.last_off = now;
                Some(now + (FACTOR - 1) * (now - self.toggled).min(WINDOW / 2))
            }
            Some(time) if now >= time || !self.is_fast => None,
            _ => return,
        };
        self.toggle_cost = (7 * self.toggle_cost + mute(self.off_until.is_some())) / 8;
        self.toggled = now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn milliseconds_on(switches_a_millisecond: u64) -> u64 {
        let (mut duty_cycle, mut muted, mut on) = (DutyCycle::default(), false, 0);
        for now in (1..=8000).map(|step| step * MILLISECOND) {
            for _ in 0..switches_a_millisecond {
                duty_cycle.count_switch();
            }
            on += u64::from(!muted);
            duty_cycle.update(now, |mute| {
                muted = mute;
                1000
            });
        }
        on
    }

    #[test]
    fn the_timer_rests_only_while_threads_switch_fast() {
        assert_eq!(milliseconds_on(20), 8000);
        assert!((990..1020).contains(&milliseconds_on(100)));
    }
}
