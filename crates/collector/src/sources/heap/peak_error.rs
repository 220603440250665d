//! How far a peak that is found from samples can be off, beyond the variance of those samples.
//!
//! The highest of many noisy readings tends to be too high, since the noise helps to pick it. So
//! the samples are split in two halves at random. Each half picks a moment and the other reads the
//! level there, which tends to be too low. The true peak lies between that and the highest reading.
//!
//! Unlike noise, this error has the same sign in every process, so it does not shrink in their sum.

/// The bounds are estimates themselves, and the truth can be right at one.
const MARGIN: f64 = 1.5;
/// A stated error is this many standard deviations.
const DEVIATIONS: f64 = 1.96;

/// Follows the live bytes of one process.
#[derive(Default)]
pub struct Bounds {
    /// The first half's estimate of the sampled bytes, less the second's.
    lead: i64,
    /// For each half: the highest total by its samples alone, and the other's total at that moment.
    picked: [(i64, i64); 2],
    highest: u64,
}

impl Bounds {
    /// A sampled block of one half has come, or with negative `bytes` gone.
    #[inline]
    pub fn change(&mut self, is_first_half: bool, bytes: i64) {
        self.lead = self.lead.wrapping_add(if is_first_half { bytes } else { bytes.wrapping_neg() });
    }

    #[inline]
    pub fn grown_to(&mut self, total: u64) {
        self.highest = self.highest.max(total);
        let (first, second) =
            ((total as i64).wrapping_add(self.lead), (total as i64).wrapping_sub(self.lead));
        for (picked, readings) in self.picked.iter_mut().zip([(first, second), (second, first)]) {
            if readings.0 > picked.0 {
                *picked = readings;
            }
        }
    }

    /// How far `peak` is above the lower bound, and below the upper one. `live` is a reading too.
    pub fn around(&self, peak: u64, live: u64) -> [f64; 2] {
        let lower = (self.picked[0].1 as f64).midpoint(self.picked[1].1 as f64).max(live as f64);
        [peak as f64 - lower, self.highest as f64 - peak as f64]
    }
}

/// The error of the peaks of the processes of one name.
#[derive(Default)]
pub struct PeakError {
    gaps: [f64; 2],
    stated: f64,
}

impl PeakError {
    /// Takes a process's [`Bounds::around`]. Gives the variance to add to its rows, so that the sum
    /// over all the processes so far covers their error.
    pub fn add(&mut self, gaps: [f64; 2]) -> u64 {
        self.gaps = [self.gaps[0] + gaps[0], self.gaps[1] + gaps[1]];
        let due = (MARGIN * self.gaps[0].max(self.gaps[1]).max(0.0) / DEVIATIONS).powi(2);
        let more = (due - self.stated).max(0.0);
        self.stated += more;
        more as u64
    }
}
