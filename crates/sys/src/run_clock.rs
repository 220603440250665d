//! The time since a recording began.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::clock::{self, Monotonic};

/// It stands at zero until [`Self::start`], so that set-up is no part of the run. Copies share
/// their start, since most of them are handed out during set-up.
#[derive(Clone, Copy)]
pub struct RunClock {
    zero: &'static AtomicU64,
    monotonic: fn() -> Monotonic,
}

impl RunClock {
    pub fn stopped() -> Self {
        Self::driven_by(clock::monotonic)
    }

    /// A stopped clock that reads `monotonic` in place of the kernel's.
    pub fn driven_by(monotonic: fn() -> Monotonic) -> Self {
        Self { zero: Box::leak(Box::new(AtomicU64::new(u64::MAX))), monotonic }
    }

    pub fn start(self) {
        self.zero.store((self.monotonic)().0, Relaxed);
    }

    #[inline]
    pub fn now(self) -> u64 {
        self.time_of((self.monotonic)())
    }

    /// Converts a reading of [`clock::monotonic`], or the time of a perf record.
    #[inline]
    pub fn time_of(self, reading: Monotonic) -> u64 {
        reading - Monotonic(self.zero.load(Relaxed))
    }

    /// The reverse of [`Self::time_of`].
    pub fn monotonic_at(self, time: u64) -> Monotonic {
        Monotonic(self.zero.load(Relaxed).saturating_add(time))
    }

    /// Leaves the last `nanoseconds` out of the recording's time.
    pub fn skip(self, nanoseconds: u64) {
        self.zero.fetch_add(nanoseconds, Relaxed);
    }
}
