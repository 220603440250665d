//! The time since a recording began.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use farprof_sys::clock;

/// It stands at zero until [`Self::start`], so that set-up is no part of the run. Copies share
/// their start, since most of them are handed out during set-up.
#[derive(Clone, Copy)]
pub struct RunClock(&'static AtomicU64);

impl RunClock {
    pub fn stopped() -> Self {
        Self(Box::leak(Box::new(AtomicU64::new(u64::MAX))))
    }

    pub fn start(self) {
        self.0.store(clock::monotonic(), Relaxed);
    }

    pub fn now(self) -> u64 {
        self.time_of(clock::monotonic())
    }

    /// Converts a reading of [`clock::monotonic`], or the time of a perf record.
    #[inline]
    pub fn time_of(self, monotonic: u64) -> u64 {
        monotonic.saturating_sub(self.0.load(Relaxed))
    }

    /// The reverse of [`Self::time_of`].
    pub fn monotonic_at(self, time: u64) -> u64 {
        self.0.load(Relaxed).saturating_add(time)
    }

    /// Leaves the last `nanoseconds` out of the recording's time.
    #[cfg(feature = "replay")]
    pub fn skip(self, nanoseconds: u64) {
        self.0.fetch_add(nanoseconds, Relaxed);
    }
}
