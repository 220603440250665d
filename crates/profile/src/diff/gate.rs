//! Whether a total grew by more than a limit.
//!
//! Either answer needs evidence. A regression must rule out that nothing changed, and a pass must
//! rule out a growth of twice the limit. What is between them is left open.

use super::Diff;
use super::noise::Gap;

/// A growth must be this part of its noise away from the limit. Most wrong verdicts on three runs a
/// side come from a growth near the limit, in runs that agree by luck.
const CLEARANCE: f64 = 1.0 / 3.0;
/// A pass rules out the limit plus itself, or plus this share if that is more.
const MIN_REACH: f64 = 0.01;
/// The most runs a side that are suggested.
pub const MAX_SUGGESTED_RUNS: usize = 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    Regression,
    /// Noise leaves it open. This many runs a side would settle it, if they were like these.
    Open {
        runs_needed: Option<usize>,
    },
}

impl Diff {
    /// `limit` is a share of the total before. The verdict means nothing if there are obstacles.
    pub fn verdict(&self, limit: f64) -> Verdict {
        decide(&self.gap, limit).unwrap_or_else(|| {
            let fewest = (self.runs[0].min(self.runs[1]) + 1).max(3);
            let settles = |runs: &usize| decide(&self.gap.with_runs(*runs), limit).is_some();
            Verdict::Open { runs_needed: (fewest..=MAX_SUGGESTED_RUNS).find(settles) }
        })
    }

    /// Whether there are enough runs to show how much runs differ. If not, the noise assumes it.
    pub fn is_spread_measured(&self) -> bool {
        self.gap.is_spread_measured()
    }
}

fn decide(gap: &Gap, limit: f64) -> Option<Verdict> {
    if gap.repeats_exactly() {
        return Some(Verdict::Pass);
    }
    let [before, after] = gap.means;
    let (growth, allowed) = (after - before, limit * before);
    if growth > gap.noise().max(allowed + CLEARANCE * gap.noise()) {
        return Some(Verdict::Regression);
    }
    // With the assumed spread, one run a side could never pass a usual limit.
    let noise = gap.measured_noise();
    let is_clear = growth <= (allowed - CLEARANCE * noise).max(0.0);
    (is_clear && growth + noise <= allowed + limit.max(MIN_REACH) * before).then_some(Verdict::Pass)
}
