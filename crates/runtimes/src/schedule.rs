//! Decides when the collector wakes to drain samples, for runtimes that read live memory after each.
//!
//! Normally samples wait in the ring until there is a batch, but by then an interpreter's frames are
//! gone. So where many samples are urgent, the kernel is asked to wake us for each. That slows every sampled
//! program a little, so it is not done for a few among many. A busy thread's samples are one period apart, and
//! the collector then sets a timer for just after the next one is due.

use farprof_capture::Walked;
use farprof_sys::clock::{MILLISECOND, RunClock, SECOND};
use farprof_sys::wakeups;
use rustc_hash::FxHashMap;

/// A read is prompt if it comes this soon after its sample. Only brief calls can have ended by then.
pub const PROMPT_NS: u64 = 300_000;
/// How long after a sample is due to check for it. It comes late if its thread had to wait for a CPU.
const CHECK_DELAYS_NS: [u64; 3] = [40_000, 120_000, 250_000];
/// For urgent samples, when the time of the next one cannot be predicted.
const URGENT_INTERVAL: u64 = 2 * MILLISECOND;
/// For samples that only need to be handled before their process ends.
const UNHURRIED_INTERVAL: u64 = 4 * MILLISECOND;
const IDLE_AFTER: u64 = 2 * SECOND;
const IDLE_INTERVAL: u64 = 20 * MILLISECOND;
/// Each sample wakes us if one in this many is urgent, of at least `REVIEWED_SAMPLES`.
const URGENT_SHARE: u64 = 8;
const REVIEWED_SAMPLES: u64 = 64;

pub struct WakeSchedule {
    pub clock: RunClock,
    /// The time of each CPU's last urgent sample.
    last_samples: FxHashMap<u32, u64>,
    /// When a sample last came or was expected, and whether it was urgent.
    last_active: Option<(u64, bool)>,
    /// Since the last review: all the samples, and the urgent ones.
    samples: (u64, u64),
    /// `None` until urgent samples are expected, or there has been a review.
    wants_each_sample: Option<bool>,
}

impl WakeSchedule {
    pub fn new(clock: RunClock) -> Self {
        Self {
            clock,
            last_samples: FxHashMap::default(),
            last_active: None,
            samples: (0, 0),
            wants_each_sample: None,
        }
    }

    /// On the samples' clock.
    pub fn now(&self) -> u64 {
        self.clock.now()
    }

    /// Starts polling, since samples may be about to come.
    pub fn expect(&mut self, are_urgent: bool) {
        if are_urgent {
            self.wants_each_sample.get_or_insert(true);
        }
        self.activate(self.now(), are_urgent);
    }

    /// Counts a stack of any process.
    pub fn count(&mut self, walked: &Walked) {
        self.samples.0 += u64::from(!walked.is_still);
    }

    /// Reports a stack of a runtime. `is_urgent` says that samples like it need a read within [`PROMPT_NS`].
    pub fn sampled(&mut self, walked: &Walked, is_urgent: bool) {
        if walked.is_still {
            return;
        }
        if is_urgent {
            self.last_samples.insert(walked.at.cpu, walked.at.time);
            self.samples.1 += 1;
        }
        self.activate(walked.at.time, is_urgent);
    }

    /// Call it about once a second. `is_in_use` says whether any process has a runtime.
    pub fn review(&mut self, is_in_use: bool) {
        let (all, urgent) = self.samples;
        if !is_in_use || all >= REVIEWED_SAMPLES {
            self.wants_each_sample = is_in_use.then_some(urgent * URGENT_SHARE >= all);
            self.samples = (0, 0);
        }
    }

    pub fn wants_each_sample(&self) -> bool {
        self.wants_each_sample == Some(true)
    }

    fn activate(&mut self, time: u64, is_urgent: bool) {
        if self.last_active.replace((time, is_urgent)).is_none() {
            wakeups::hasten();
        }
    }

    /// `period` is the time between samples. See [`crate::Runtime::polls_when_idle`].
    pub fn next_wake(&mut self, now: u64, period: u64, polls_when_idle: impl Fn() -> bool) -> u64 {
        let Some((active, is_urgent)) = self.last_active else { return u64::MAX };
        let next_check = |last: u64| {
            CHECK_DELAYS_NS.into_iter().map(move |delay| last + period + delay).find(|check| *check > now)
        };
        self.last_samples.retain(|_, last| next_check(*last).is_some());
        let due = self.last_samples.values().filter_map(|last| next_check(*last));
        due.min().unwrap_or(match now.saturating_sub(active) {
            IDLE_AFTER.. if polls_when_idle() => now + IDLE_INTERVAL,
            IDLE_AFTER.. => u64::MAX,
            _ if is_urgent => now + period.min(URGENT_INTERVAL),
            _ => now + UNHURRIED_INTERVAL,
        })
    }
}
