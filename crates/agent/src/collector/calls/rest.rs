//! The calls that reach a function's entry without passing a trapped caller.

use super::estimate::Glimpse;
use super::window::DRAG;

/// The callers are watched from before the entry until after it. Past this, their extra hits hide too much.
const MAX_OVERHANG: f64 = 1.5;
/// The standard error that is left of a slowdown once many calls have shown it.
const SLOWDOWN_DOUBT: f64 = 0.1;

/// The callers' calls while the entry was watched too. They show how much its breakpoint slows the function.
#[derive(Default)]
pub struct Rest {
    seen: f64,
    /// At their usual rate.
    expected: f64,
}

impl Rest {
    /// All are from one window. `usual_rate` is the callers' together, from windows without the entry.
    pub fn of(&mut self, entry: Glimpse, callers: &[Glimpse], usual_rate: Option<f64>) -> Glimpse {
        let hits = entry.hits.saturating_sub(callers.iter().map(|caller| caller.hits).sum());
        let is_aligned = callers.iter().all(|caller| caller.progress <= MAX_OVERHANG * entry.progress);
        let Some(rate) = entry.rate.filter(|_| is_aligned || entry.swamped) else {
            return Glimpse { hits, rate: None, swamped: false, ..entry };
        };
        let share = hits as f64 / entry.hits.max(1) as f64;
        if let Some(usual_rate) = usual_rate.filter(|_| !entry.swamped) {
            self.seen += (1.0 - share) * rate * entry.progress;
            self.expected += usual_rate * entry.progress;
        }
        let is_known = self.seen > 0.0 && !entry.swamped;
        let slowdown =
            if is_known { (self.expected / self.seen).clamp(1.0, 1.0 / (1.0 - DRAG)) } else { 1.0 };
        Glimpse {
            hits,
            rate: Some(share * rate * slowdown),
            doubt: SLOWDOWN_DOUBT + (1.0 / self.seen.sqrt()).min(DRAG),
            swamped: entry.swamped && hits > 0,
            ..entry
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn glimpse(hits: u64, progress: f64) -> Glimpse {
        Glimpse { hits, progress, rate: Some(hits as f64 / progress), ..Glimpse::default() }
    }

    #[test]
    fn the_rest_is_scaled_by_how_much_the_callers_were_slowed() {
        let rest = Rest::default().of(glimpse(40, 10.0), &[glimpse(4, 10.0), glimpse(6, 10.0)], Some(2.0));
        assert_eq!((rest.hits, rest.rate), (30, Some(6.0)));
    }

    #[test]
    fn only_a_window_that_all_shared_can_show_that_there_is_no_rest() {
        let rate = |caller| Rest::default().of(glimpse(10, 10.0), &[caller], None).rate;
        assert_eq!([rate(glimpse(11, 11.0)), rate(glimpse(11, 50.0))], [Some(0.0), None]);
    }
}
