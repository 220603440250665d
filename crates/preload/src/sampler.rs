//! Picks the blocks to record, so that each byte has the same chance.

use core::sync::atomic::Ordering::Relaxed;

use farprof_shm::heap::{CALL_BYTES, Sampling};

use crate::process::Process;

/// With all zeros, no block passes.
pub struct Sampler {
    /// The bytes that may pass without a closer look. It is never more than the interval, so that a
    /// block as large as that always gets one.
    left: u64,
    /// The bytes from the end of `left` to the next sample.
    beyond: u64,
    /// The mean distance between samples, or zero to record every call.
    interval: u64,
    random: u64,
    sampling: Sampling,
}

pub enum Choice {
    Certain,
    /// With the mean interval.
    Sampled(u64),
    Passed,
}

impl Sampler {
    pub fn new(sampling: Sampling, seed: u64, process: &Process) -> Self {
        let mut sampler = Self { left: 0, beyond: 0, interval: 0, random: seed, sampling };
        sampler.draw(process);
        sampler
    }

    /// The quick way to [`Choice::Passed`]. If it is `false`, call [`Self::choose`].
    #[inline(always)]
    pub fn passes(&mut self, size: u64) -> bool {
        let passes = size + CALL_BYTES < self.left;
        if passes {
            self.left -= size + CALL_BYTES;
        }
        passes
    }

    #[inline(always)]
    pub fn choose(&mut self, size: u64, is_paused: bool, process: &Process) -> Choice {
        let (weight, interval) = (size + CALL_BYTES, self.interval);
        if weight < interval {
            if let Some(distance @ 1..) = (self.left + self.beyond).checked_sub(weight) {
                self.set_distance(distance);
                return Choice::Passed;
            }
            self.count_record(process);
            return Choice::Sampled(interval);
        }
        if self.sampling != Sampling::Exact && !is_paused {
            self.count_record(process);
        }
        Choice::Certain
    }

    /// A large block widens the interval as a sample does, or a program with no small ones would never be sampled.
    fn count_record(&mut self, process: &Process) {
        match self.interval {
            0 => process.count_first_call(),
            interval => _ = process.sampled_bytes.fetch_add(interval, Relaxed),
        }
        self.draw(process);
    }

    /// Picks the next sample. The distance is exponential.
    fn draw(&mut self, process: &Process) {
        let (calls, bytes) = (&process.recorded_calls, &process.sampled_bytes);
        self.interval =
            self.sampling.interval(calls.load(Relaxed), bytes.load(Relaxed), process.repeat.load(Relaxed));
        // This is wyrand.
        self.random = self.random.wrapping_add(0x2d35_8dcc_aa6c_78a5);
        let product = u128::from(self.random) * u128::from(self.random ^ 0x8bb8_4b93_962e_acc9);
        let uniform = ((product as u64 ^ (product >> 64) as u64) >> 11 | 1) as f64 / (1_u64 << 53) as f64;
        self.set_distance((-logarithm(uniform) * self.interval as f64) as u64 + 1);
    }

    /// From now on no block passes.
    pub fn close(&mut self) {
        self.left = 0;
    }

    fn set_distance(&mut self, distance: u64) {
        self.left = distance.min(self.interval);
        self.beyond = distance - self.left;
    }
}

/// The natural logarithm of a positive number, to six places. `core` has none.
fn logarithm(number: f64) -> f64 {
    let exponent = (number.to_bits() >> 52) as i32 - 1023;
    let mantissa = f64::from_bits(number.to_bits() & ((1 << 52) - 1) | 1023 << 52);
    let ratio = (mantissa - 1.0) / (mantissa + 1.0);
    let series = [1.0 / 11.0, 1.0 / 9.0, 1.0 / 7.0, 1.0 / 5.0, 1.0 / 3.0, 1.0];
    let sum = series.into_iter().fold(0.0, |sum, term| sum * ratio * ratio + term);
    f64::from(exponent) * core::f64::consts::LN_2 + 2.0 * ratio * sum
}
