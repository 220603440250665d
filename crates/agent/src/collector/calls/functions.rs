//! Writes each function's estimated calls. Those from while it was not watched are told from its samples then.

use farprof_wire::Frame;
use rustc_hash::FxHashMap;

use super::Ledger;
use super::estimate::Figures;
use crate::collector::recording::Recording;

/// How much a function's calls a sample may differ between when it was watched and when it was not.
const RATIO_DOUBT: f64 = 0.2;

/// In all processes.
#[derive(Default)]
struct Function {
    watched_samples: u64,
    watched_calls: u64,
    unwatched_samples: u64,
    is_lower_bound: bool,
    last_pid: u32,
}

#[derive(Default)]
pub struct Functions(FxHashMap<Frame, Function>);

impl Functions {
    pub fn sample(&mut self, pid: u32, frame: Frame, is_watched: bool) {
        let function = self.0.entry(frame).or_default();
        function.last_pid = pid;
        *if is_watched { &mut function.watched_samples } else { &mut function.unwatched_samples } += 1;
    }

    pub fn write(
        &mut self,
        pid: u32,
        frame: Frame,
        figures: Figures,
        ledger: &Ledger,
        recording: &mut Recording,
    ) {
        let function = self.0.entry(frame).or_default();
        function.watched_calls += figures.calls;
        function.is_lower_bound |= figures.is_lower_bound;
        ledger.write(pid, frame, figures, recording);
    }

    /// Writes the unwatched calls of the functions that were watched for at least `min_samples`.
    pub fn settle(&mut self, min_samples: u64, ledger: &Ledger, recording: &mut Recording) {
        for (frame, function) in self.0.iter_mut().filter(|entry| entry.1.watched_samples >= min_samples) {
            ledger.write(function.last_pid, *frame, function.take_unwatched(), recording);
        }
    }
}

impl Function {
    fn take_unwatched(&mut self) -> Figures {
        let (watched, unwatched) =
            (self.watched_samples as f64, std::mem::take(&mut self.unwatched_samples) as f64);
        if self.watched_calls == 0 || unwatched == 0.0 {
            return Figures::default();
        }
        // Nothing tells how many calls its samples stand for, so those that were seen are only a part.
        if self.watched_samples == 0 {
            return Figures { is_lower_bound: true, ..Figures::default() };
        }
        let calls = self.watched_calls as f64 * unwatched / watched;
        let variance = calls * calls * (1.0 / watched + 1.0 / unwatched + RATIO_DOUBT * RATIO_DOUBT);
        Figures { calls: calls as u64, variance, is_lower_bound: self.is_lower_bound }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_from_a_time_without_samples_are_only_a_bound_for_the_whole_run() {
        let settled = |watched_samples| {
            let figures =
                Function { watched_samples, watched_calls: 40, unwatched_samples: 12, ..Function::default() }
                    .take_unwatched();
            (figures.calls, figures.is_lower_bound)
        };
        assert_eq!([settled(0), settled(4)], [(0, true), (120, false)]);
    }
}
