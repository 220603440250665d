//! Picks the functions of a segment whose code and source are worth their bytes.

use std::ops::Range;

use farprof_wire::ModuleId;
use rustc_hash::FxHashMap;

/// A function earns its share of the samples as a share of this many bytes.
const EARNED_BYTES: u64 = 512 << 10;
/// The shares, as one sample in so many, that make a function hot at the end and before it.
const HOT_SHARE: u64 = 100;
const EARLY_SHARE: u64 = 20;
/// Early in a run, a share means little.
const EARLY_SAMPLES: u64 = 50;
/// However flat the profile, this many are embedded.
const HOTTEST: usize = 3;
/// Cooler functions are embedded, hottest first, until the segment has this much code.
const CODE_BYTES: u64 = 48 << 10;
/// What a function is taken to cost besides its code, for its source and the names that it calls.
const FUNCTION_BYTES: u64 = 256;

struct Function {
    size: u64,
    samples: u64,
    /// Stacks are met from the outside in, so `main` and its like come early.
    arrival: usize,
    is_taken: bool,
}

#[derive(Default)]
pub struct Heat {
    functions: FxHashMap<(ModuleId, u64), Function>,
    samples: u64,
    spent: u64,
}

impl Heat {
    /// Notes a function that was on a stack, and innermost in `samples` more of them.
    pub fn add(&mut self, module: ModuleId, function: Range<u64>, samples: u64) {
        let new = Function {
            size: function.end - function.start,
            samples: 0,
            arrival: self.functions.len(),
            is_taken: false,
        };
        self.functions.entry((module, function.start)).or_insert(new).samples += samples;
        self.samples += samples;
    }

    /// The functions to embed now. Before the end only those that are surely hot are taken, so
    /// that a cut-off result has them.
    pub fn take(&mut self, is_end: bool) -> Vec<(ModuleId, Range<u64>)> {
        let all = self.samples.max(1);
        let needed = if is_end { all.div_ceil(HOT_SHARE) } else { (all / EARLY_SHARE).max(EARLY_SAMPLES) };
        let is_candidate =
            |function: &Function| function.size <= EARNED_BYTES && (is_end || function.samples >= needed);
        let mut candidates: Vec<_> =
            self.functions.iter_mut().filter(|(_, function)| is_candidate(function)).collect();
        candidates
            .sort_unstable_by_key(|(_, function)| (std::cmp::Reverse(function.samples), function.arrival));
        let mut taken = Vec::new();
        for (rank, ((module, start), function)) in candidates.into_iter().enumerate() {
            let cost = function.size + FUNCTION_BYTES;
            let has_earned =
                function.samples >= needed && function.size * all <= function.samples * EARNED_BYTES;
            let has_room =
                is_end && (rank < HOTTEST && function.samples > 0 || self.spent + cost <= CODE_BYTES);
            if !function.is_taken && (has_earned || has_room) {
                self.spent += cost;
                function.is_taken = true;
                taken.push((*module, *start..start + function.size));
            }
        }
        taken
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hot_functions_go_early_and_cool_ones_share_a_budget() {
        let mut heat = Heat::default();
        let function = |index: u64| index << 20..(index << 20) + (10 << 10);
        for index in 1..=100 {
            heat.add(ModuleId(0), function(index), index);
        }
        heat.add(ModuleId(0), function(0), 100_000);
        assert_eq!(heat.take(false), [(ModuleId(0), function(0))]);
        assert_eq!(heat.take(true), [100, 99, 98].map(|index| (ModuleId(0), function(index))));
    }
}
