//! Times spans only in windows, when probes on all of them would cost too much. It reads no clock.
//!
//! Invariant: whether a span is timed depends only on when it begins. So the probes stay on after a
//! window, until its spans have ended: otherwise the slow ones would be the ones left out.

use std::ops::Range;

use crate::budget::overhead::Allowance;
use crate::{MILLISECOND, SECOND};

/// What to save up for a window. It varies, so as not to keep step with the program.
const TO_OPEN: Range<u64> = 5 * MILLISECOND..15 * MILLISECOND;
/// A call that was left by an exception may look open for ever.
pub const MAX_OVERRUN: u64 = SECOND;
/// With less of a window left to the program itself, a small error in the cost of a hit would be a
/// large one in the program's pace.
const LEAST_OWN_SHARE: f64 = 0.35;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// The window ended at this time, and some of its spans go on.
    Overrun(u64),
    /// Until this much has been saved.
    Closed(u64),
}

pub struct Windows {
    state: State,
    allowance: Allowance,
    updated: u64,
    /// What the allowance goes by. It leaves out waits for a CPU, which the probes would lengthen too.
    program_time: u64,
    /// The latest window, which has no end while it is open.
    window: Range<u64>,
    /// The time in windows, and what of that the program had to itself. Older time counts for less.
    open_ns: f64,
    own_ns: f64,
    /// The program's own time outside windows, since the last estimate.
    untimed_ns: f64,
    /// The spans of each kind in `open_ns`.
    timed: Vec<f64>,
    pub has_closed: bool,
}

impl Windows {
    pub fn new(spans: usize) -> Self {
        Self {
            state: State::Open,
            allowance: Allowance::SPAN_PROBES,
            updated: 0,
            program_time: 0,
            window: 0..u64::MAX,
            open_ns: 0.0,
            own_ns: 0.0,
            untimed_ns: 0.0,
            timed: vec![0.0; spans],
            has_closed: false,
        }
    }

    pub fn wants_probes(&self) -> bool {
        !matches!(self.state, State::Closed(_))
    }

    /// Whether a span that began at `time` is to be timed.
    pub fn has(&self, time: u64) -> bool {
        self.window.contains(&time)
    }

    pub fn count(&mut self, span: usize) {
        self.timed[span] += 1.0;
    }

    /// Leaves the time until `now` out of every figure, as for a pause.
    pub fn skip_to(&mut self, now: u64) {
        self.updated = now;
    }

    /// Takes what the probes cost, and the program's time, since the last call. `is_awaited` says whether a
    /// span that began in a window is still open. Returns whether it gave up on such a span.
    pub fn update(
        &mut self,
        now: u64,
        cost: u64,
        program_time: u64,
        is_awaited: impl FnOnce(&Range<u64>) -> bool,
    ) -> bool {
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.updated, now));
        // While it samples, it aims at half of the limit.
        self.program_time += if self.wants_probes() { program_time } else { program_time / 2 };
        self.allowance.earn(self.program_time);
        // A quiet time, such as the program's start, says nothing of the pace once spans are too frequent.
        if self.allowance.is_full() && self.untimed_ns == 0.0 {
            self.weigh(0.0);
        }
        self.allowance.spend(cost);
        // With several threads at work, a hit holds up only one of them.
        let own_ns = (program_time as f64 - cost as f64) * elapsed.min(program_time) as f64
            / program_time.max(1) as f64;
        if self.state == State::Open {
            (self.open_ns, self.own_ns) =
                (self.open_ns + elapsed.min(program_time) as f64, self.own_ns + own_ns);
        } else {
            self.untimed_ns += own_ns;
        }

        if self.state == State::Open && !self.allowance.has(0) {
            (self.state, self.window.end, self.has_closed) = (State::Overrun(now), now, true);
            // Hits up to the window's end may still be in the rings.
            return false;
        }
        match self.state {
            State::Overrun(since) => {
                let is_awaited = is_awaited(&self.window);
                if !is_awaited || now >= since + MAX_OVERRUN {
                    self.state = State::Closed(fastrand::u64(TO_OPEN));
                    return is_awaited;
                }
            }
            State::Closed(wanted) if self.allowance.has(wanted) => self.state = State::Open,
            _ => {}
        }
        false
    }

    /// The probes are on again from `time`.
    pub fn opened(&mut self, time: u64) {
        self.updated = time;
        if self.state == State::Open {
            self.window = time..u64::MAX;
        }
    }

    /// How many spans of each kind went untimed since the last call, where that can be told. `None` if none did.
    pub fn estimate(&mut self) -> Option<Vec<u64>> {
        let untimed_ns = std::mem::take(&mut self.untimed_ns);
        let is_known = self.own_ns > LEAST_OWN_SHARE * self.open_ns;
        let estimate =
            |timed: &f64| if is_known { (timed * untimed_ns / self.own_ns).ceil() as u64 } else { 0 };
        let estimates = (untimed_ns > 0.0).then(|| self.timed.iter().map(estimate).collect());
        self.weigh(0.5);
        estimates
    }

    /// Makes the windows so far count for less.
    fn weigh(&mut self, weight: f64) {
        for figure in self.timed.iter_mut().chain([&mut self.open_ns, &mut self.own_ns]) {
            *figure *= weight;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a busy thread for ten seconds. Gives the share of the time in probes, and the timed and the
    /// estimated spans as shares of all.
    fn run(span_ns: u64, probes_ns: u64) -> (f64, f64, f64) {
        let mut windows = Windows::new(1);
        let (mut all, mut timed, mut untimed, mut cost) = (0, 0, 0, 0);
        // It starts with no spans.
        windows.update(SECOND / 2, 0, SECOND / 2, |_| false);
        for now in (251..=5250).map(|step| step * 2 * MILLISECOND) {
            let was_on = windows.wants_probes();
            let each = if was_on { probes_ns } else { 0 };
            let spans = 2 * MILLISECOND / (span_ns + each);
            (all, cost) = (all + spans, cost + spans * each);
            if was_on && windows.has(now - 1) {
                (0..spans).for_each(|_| windows.count(0));
                timed += spans;
            }
            windows.update(now, spans * each, 2 * MILLISECOND, |_| false);
            if windows.wants_probes() && !was_on {
                windows.opened(now);
            }
            if now % SECOND == SECOND / 2 {
                untimed += windows.estimate().map_or(0, |estimates| estimates[0]);
            }
        }
        (cost as f64 / 1e10, timed as f64 / all as f64, (timed + untimed) as f64 / all as f64)
    }

    #[test]
    fn probes_that_cost_under_a_tenth_time_every_span() {
        let (_, timed, estimated) = run(230_000, 20_000);
        assert_eq!((timed, estimated), (1.0, 1.0));
    }

    #[test]
    fn dearer_probes_are_sampled_and_the_count_allows_for_their_cost() {
        let (cost, timed, estimated) = run(20_000, 20_000);
        assert!(cost < 0.1 && timed < 0.2 && (0.95..1.05).contains(&estimated), "{cost} {timed} {estimated}");
        let (cost, timed, estimated) = run(100, 20_000);
        assert!(cost < 0.1 && estimated == timed, "{cost} {timed} {estimated}");
    }

    #[test]
    fn the_probes_stay_on_for_a_slow_span_of_the_window() {
        let mut windows = Windows::new(1);
        windows.update(10, SECOND, 0, |window| window.contains(&5));
        assert!(!windows.update(SECOND / 2, 0, 0, |window| window.contains(&5)) && windows.wants_probes());
        assert!(windows.has(5) && !windows.has(10));
        assert!(windows.update(2 * SECOND, 0, 0, |window| window.contains(&5)) && !windows.wants_probes());
    }
}
