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
            let (watched, unwatched) =
                (function.watched_samples as f64, std::mem::take(&mut function.unwatched_samples) as f64);
            let calls = function.watched_calls as f64 * unwatched / watched;
            if calls >= 1.0 {
                let variance = calls * calls * (1.0 / watched + 1.0 / unwatched + RATIO_DOUBT * RATIO_DOUBT);
                let figures =
                    Figures { calls: calls as u64, variance, is_lower_bound: function.is_lower_bound };
                ledger.write(function.last_pid, *frame, figures, recording);
            }
        }
    }
}
