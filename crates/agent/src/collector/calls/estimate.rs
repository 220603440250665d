//! Scales the calls seen in short windows up to the time between them.
//!
//! Progress is what a process would have done undisturbed: its instructions, or else its CPU time
//! less the time spent in traps. Each window stands for the progress since the one before it. The
//! other way round would be biased, since a costly window is followed by a long rest.

/// What one window saw of one function.
#[derive(Debug, Clone, Copy, Default)]
pub struct Glimpse {
    pub hits: u64,
    /// The progress made within the window.
    pub progress: f64,
    /// Calls for each unit of progress. `None` if the window was too short to tell.
    pub rate: Option<f64>,
    /// The standard error of `rate`, as a share of it, that comes from the breakpoints' uncertain cost.
    pub doubt: f64,
    /// The traps took so much of the window that `rate` is only a lower bound.
    pub swamped: bool,
}

/// Calls to write.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Figures {
    pub calls: u64,
    pub variance: f64,
    pub is_lower_bound: bool,
}

#[derive(Default)]
pub struct Estimate {
    /// The progress up to which calls are accounted for. `None` before the first rate.
    covered: Option<f64>,
    last: Glimpse,
    /// What is not yet written: a fraction of a call, or a small debt to a coarse clock.
    carried: f64,
    /// The error from `doubt` is the same way in every window, so it adds up before it is squared.
    drift: f64,
}

impl Estimate {
    pub fn has_begun(&self) -> bool {
        self.covered.is_some()
    }

    pub fn last_rate(&self) -> Option<f64> {
        self.last.rate
    }

    /// Has its first window stand for the time from `progress` on, unless it has begun already.
    pub fn begin(&mut self, progress: f64) {
        self.covered.get_or_insert(progress);
    }

    /// `progress` is the process's, at the window's end.
    pub fn add(&mut self, glimpse: Glimpse, progress: f64) -> Figures {
        let Some(rate) = glimpse.rate else {
            self.covered = self.covered.map(|covered| covered + glimpse.progress);
            // Until it has begun, the function's samples stand for these. Alone they would pass for exact.
            let hits = if self.has_begun() { glimpse.hits as f64 } else { 0.0 };
            return self.figures(hits, 0.0, false);
        };
        let gap = self.covered.replace(progress).map_or(0.0, |covered| progress - covered - glimpse.progress);
        let last_rate = std::mem::replace(&mut self.last, glimpse).rate.unwrap_or(rate);
        // A bound must hold even if the calls began only just before the window.
        let calls = gap * if glimpse.swamped { rate.min(last_rate) } else { rate };
        let drift = self.drift + calls * glimpse.doubt;
        let drifted = drift * drift - std::mem::replace(&mut self.drift, drift).powi(2);
        // Neighbouring windows differ by twice the variance of one, and the gap's own rate varies too.
        let scatter = (gap * (gap + glimpse.progress)).max(0.0) * (rate - last_rate).powi(2) / 2.0;
        // A window's edges cut a call or so.
        let variance = scatter + drifted.max(0.0) + 1.0;
        self.figures(glimpse.hits as f64 + calls, variance, glimpse.swamped)
    }

    /// Carries the last rate on to `progress`, and stops.
    pub fn end(&mut self, progress: f64) -> Figures {
        let rest = self.covered.take().map_or(0.0, |covered| (progress - covered).max(0.0));
        let calls = if self.last.swamped { 0.0 } else { rest * self.last.rate.take().unwrap_or(0.0) };
        self.figures(calls, calls * calls / 3.0, false)
    }

    fn figures(&mut self, calls: f64, variance: f64, is_lower_bound: bool) -> Figures {
        let whole = (self.carried + calls).max(0.0).floor();
        self.carried += calls - whole;
        Figures { calls: whole as u64, variance, is_lower_bound }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Watches calls at the times given with random windows, and gives the estimate and its error.
    fn watch(calls: &[f64], random: &mut fastrand::Rng) -> (f64, f64) {
        let (mut estimate, mut now, mut all) = (Estimate::default(), 0.0, Vec::new());
        let before = |time: f64| calls.partition_point(|call| *call < time) as u64;
        while now < 2980.0 {
            let length = 4.0 + 4.0 * random.f64();
            let hits = before(now + length) - before(now);
            now += length;
            let glimpse =
                Glimpse { hits, progress: length, rate: Some(hits as f64 / length), ..Glimpse::default() };
            all.push(estimate.add(glimpse, now));
            now += 8.0 + 8.0 * random.f64();
        }
        all.push(estimate.end(3000.0));
        let variance: f64 = all.iter().map(|figures| figures.variance).sum();
        (all.iter().map(|figures| figures.calls as f64).sum(), 1.96 * variance.sqrt())
    }

    #[test]
    fn the_error_holds_the_truth_for_steady_random_and_phased_calls() {
        let mut random = fastrand::Rng::with_seed(7);
        let steady: Vec<f64> = (0..6000).map(|call| f64::from(call) / 2.0).collect();
        let phased: Vec<f64> = steady.iter().copied().filter(|time| time % 500.0 < 200.0).collect();
        let mut scattered: Vec<f64> = (0..6000).map(|_| 3000.0 * random.f64()).collect();
        scattered.sort_by(f64::total_cmp);
        for calls in [steady, phased, scattered] {
            let (truth, runs) =
                (calls.len() as f64, (0..100).map(|_| watch(&calls, &mut random)).collect::<Vec<_>>());
            assert!(runs.iter().all(|(estimate, error)| (estimate - truth).abs() < 0.15 * truth && *error < 0.15 * truth));
            assert!(runs.iter().filter(|(estimate, error)| (estimate - truth).abs() <= *error).count() >= 90);
        }
    }

    #[test]
    fn a_few_hits_with_no_rate_do_not_pass_for_an_exact_count() {
        let glimpse = Glimpse { hits: 3, progress: 1.0, ..Glimpse::default() };
        assert_eq!(Estimate::default().add(glimpse, 1.0), Figures::default());
    }

    #[test]
    fn a_swamped_window_does_not_vouch_for_a_quiet_stretch_before_it() {
        let mut estimate = Estimate::default();
        estimate.add(Glimpse { progress: 1.0, rate: Some(0.0), ..Glimpse::default() }, 1.0);
        let swamped = Glimpse { hits: 70, progress: 0.0, rate: Some(70.0), doubt: 0.0, swamped: true };
        let (first, second) = (estimate.add(swamped, 100.0), estimate.add(swamped, 200.0));
        assert_eq!((first.calls, first.is_lower_bound, second.calls), (70, true, 7070));
    }
}
