//! Decides when to take in samples, for runtimes whose live memory must be read soon after them.
//!
//! A busy thread's samples are a period apart, so a timer can stand in for a wake-up that every other
//! program would have to pay for.

use farprof_capture::Moment;
use farprof_sys::clock::{MILLISECOND, RunClock, SECOND};
use farprof_sys::wakeups;
use rustc_hash::FxHashMap;

/// A read this soon after a sample still shows all but its brief calls.
pub const PROMPT_NS: u64 = 300_000;
/// When to look for a sample, after it is due. It is late by as long as its thread was kept from running.
const LOOKS_NS: [u64; 3] = [40_000, 120_000, 250_000];
const OUT_OF_STEP_INTERVAL: u64 = 2 * MILLISECOND;
/// For samples that need only what lives as long as their process.
const UNHURRIED_INTERVAL: u64 = 4 * MILLISECOND;
const IDLE_AFTER: u64 = 2 * SECOND;
const IDLE_INTERVAL: u64 = 20 * MILLISECOND;

pub struct WakeSchedule {
    clock: RunClock,
    /// The time of each CPU's last urgent sample.
    last_samples: FxHashMap<u32, u64>,
    /// When a sample last came or was expected, and whether it was urgent.
    last_active: Option<(u64, bool)>,
}

impl WakeSchedule {
    pub fn new(clock: RunClock) -> Self {
        Self { clock, last_samples: FxHashMap::default(), last_active: None }
    }

    /// On the samples' clock.
    pub fn now(&self) -> u64 {
        self.clock.now()
    }

    /// Takes note that urgent samples may be about to come.
    pub fn expect(&mut self) {
        self.activate(self.now(), true);
    }

    /// One that `is_urgent` must be followed by a read within microseconds.
    pub fn sampled(&mut self, at: Moment, is_urgent: bool) {
        self.last_samples.extend(is_urgent.then_some((at.cpu, at.time)));
        self.activate(at.time, is_urgent);
    }

    fn activate(&mut self, time: u64, is_urgent: bool) {
        if self.last_active.replace((time, is_urgent)).is_none() {
            wakeups::hasten();
        }
    }

    /// `period` is the time between samples. See [`crate::Runtime::polls_when_idle`].
    pub fn next_wake(&mut self, now: u64, period: u64, polls_when_idle: impl Fn() -> bool) -> u64 {
        let Some((active, is_urgent)) = self.last_active else { return u64::MAX };
        let next_look =
            |last: u64| LOOKS_NS.into_iter().map(move |delay| last + period + delay).find(|look| *look > now);
        self.last_samples.retain(|_, last| next_look(*last).is_some());
        let due = self.last_samples.values().filter_map(|last| next_look(*last));
        due.min().unwrap_or(match now.saturating_sub(active) {
            IDLE_AFTER.. if polls_when_idle() => now + IDLE_INTERVAL,
            IDLE_AFTER.. => u64::MAX,
            _ if is_urgent => now + period.min(OUT_OF_STEP_INTERVAL),
            _ => now + UNHURRIED_INTERVAL,
        })
    }
}
