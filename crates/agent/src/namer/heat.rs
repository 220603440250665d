//! Picks the functions of a segment whose code and source are worth their bytes.

use std::ops::Range;

use farprof_wire::ModuleId;
use rustc_hash::FxHashMap;

/// A function with one sample in this many is always embedded.
const HOT_SHARE: u64 = 100;
/// Early in a run, a share means little.
const EARLY_SAMPLES: u64 = 50;
/// Cooler functions are embedded, hottest first, until the segment has this much code.
const CODE_BYTES: u64 = 64 << 10;
/// What a function is taken to cost besides its code, for its source and the names that it calls.
const FUNCTION_BYTES: u64 = 256;
const MAX_FUNCTION_BYTES: u64 = 512 << 10;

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
        let needed = if is_end {
            self.samples.div_ceil(HOT_SHARE).max(1)
        } else {
            (self.samples / HOT_SHARE).max(EARLY_SAMPLES)
        };
        let is_candidate = |function: &Function| {
            !function.is_taken
                && function.size <= MAX_FUNCTION_BYTES
                && (is_end || function.samples >= needed)
        };
        let mut candidates: Vec<_> =
            self.functions.iter_mut().filter(|(_, function)| is_candidate(function)).collect();
        candidates
            .sort_unstable_by_key(|(_, function)| (std::cmp::Reverse(function.samples), function.arrival));
        let mut taken = Vec::new();
        for ((module, start), function) in candidates {
            let cost = function.size + FUNCTION_BYTES;
            if function.samples >= needed || self.spent + cost <= CODE_BYTES {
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
        (1..=100).for_each(|index| heat.add(ModuleId(0), function(index), index));
        heat.add(ModuleId(0), function(0), 100_000);
        assert_eq!(heat.take(false), [(ModuleId(0), function(0))]);
        assert_eq!(heat.take(true), [100, 99, 98, 97, 96].map(|index| (ModuleId(0), function(index))));
    }
}
