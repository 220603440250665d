//! Counts into figures, each with its error.
//!
//! A count is scaled by the time without a counter, as perf does. For the error, readings are dealt in turn
//! into slices, and a figure is worked out again without each slice: a jackknife. That sees how the events of a
//! formula move together, which their separate errors would not.

use std::collections::BTreeMap;

use farprof_wire::uarch::{Node, Reading, Scale, Tree};
use serde::Serialize;

use crate::formula::{evaluate, events};

pub const SLICES: usize = 16;
/// With fewer, their spread says too little.
const FEWEST_SLICES: usize = 4;
/// A counter that ran for this share of the time was not shared.
const WHOLE_SHARE: f64 = 0.99;
const NEVER_RAN: &str = "it never got a counter";

type Sliced = [f64; SLICES];

/// What each counter counted, or what its samples stand for.
#[derive(Debug, Clone, Default)]
pub struct Counts(BTreeMap<u16, Sliced>);

impl Counts {
    pub fn add(&mut self, counter: u16, slice: usize, count: f64) {
        self.0.entry(counter).or_default()[slice % SLICES] += count;
    }

    pub fn merge(&mut self, other: &Self) {
        for (counter, counts) in &other.0 {
            (0..SLICES).for_each(|slice| self.add(*counter, slice, counts[slice]));
        }
    }

    pub fn total(&self, counter: u16) -> f64 {
        self.0.get(&counter).map_or(0.0, |counts| counts.iter().sum())
    }
}

/// For how long the subject ran, and each counter.
#[derive(Debug, Clone, Default)]
pub struct Times {
    passed: Sliced,
    ran: Counts,
}

impl Times {
    /// Also adds the reading's counts to `counts`.
    pub fn add(&mut self, tree: &Tree, slice: usize, reading: &Reading, counts: &mut Counts) {
        self.passed[slice % SLICES] += reading.passed_ns as f64;
        for (sums, values) in [(&mut self.ran, &reading.ran_ns), (counts, &reading.counts)] {
            for (counter, value) in (0..).zip(values.iter().take(tree.counters.len())) {
                sums.add(counter, slice, *value as f64);
            }
        }
    }

    /// The share of the time for which it was on the hardware.
    pub fn share(&self, counter: u16) -> f64 {
        (self.ran.total(counter) / self.passed.iter().sum::<f64>()).min(1.0)
    }

    fn is_shared(&self, counter: u16) -> bool {
        self.share(counter) < WHOLE_SHARE
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Figure {
    pub value: f64,
    /// The truth is within this of `value`, 19 times in 20. `None` for an exact figure.
    pub error: Option<f64>,
}

#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub tree: &'a Tree,
    pub times: &'a Times,
    pub counts: &'a Counts,
    pub is_sampled: bool,
}

impl Evidence<'_> {
    /// Scaled to the whole time, as if the slice `without` had not been.
    fn count(&self, counter: u16, without: Option<usize>, more: f64) -> f64 {
        let sum = |values: &Sliced| values.iter().sum::<f64>() - without.map_or(0.0, |slice| values[slice]);
        let count = self.counts.0.get(&counter).map_or(0.0, sum) + more;
        match self.times.ran.0.get(&counter).filter(|_| self.times.is_shared(counter)) {
            Some(ran) => count * sum(&self.times.passed) / sum(ran),
            None => count,
        }
    }

    /// The value alone, or why there is none.
    pub fn value<'n>(&self, node: &'n Node) -> Result<f64, &'n str> {
        let formula = self.formula(node)?;
        if events(formula).any(|counter| self.times.ran.total(*counter) == 0.0) {
            return Err(NEVER_RAN);
        }
        match evaluate(formula, |counter| self.count(*counter, None, 0.0)) {
            value if value.is_finite() => Ok(in_range(node, value)),
            _ if self.is_sampled => Err("it has too few samples"),
            _ => Err("what it is measured by never happened"),
        }
    }

    fn formula<'n>(&self, node: &'n Node) -> Result<&'n [farprof_wire::uarch::Term<u16>], &'n str> {
        let counted = node.counted.as_deref().map_err(String::as_str)?;
        if self.is_sampled {
            node.sampled.as_deref().ok_or("it was counted only for the whole run")
        } else {
            Ok(counted)
        }
    }

    pub fn figure<'n>(&self, node: &'n Node) -> Result<Figure, &'n str> {
        let (value, formula) = (self.value(node)?, self.formula(node)?);
        let mut counters: Vec<u16> = events(formula).copied().collect();
        counters.sort_unstable();
        counters.dedup();
        let is_shared = counters.iter().any(|counter| self.times.is_shared(*counter));
        if counters.is_empty() || !is_shared && !self.is_sampled {
            return Ok(Figure { value, error: None });
        }
        let whole = evaluate(formula, |counter| self.count(*counter, None, 0.0));

        let slices: Vec<_> = (0..SLICES).filter(|slice| self.times.passed[*slice] > 0.0).collect();
        let turns = |counter: &u16| self.times.ran.0[counter].iter().filter(|ran| **ran > 0.0).count();
        let fewest = counters.iter().map(turns).min().unwrap_or(0);
        let by_slices = match () {
            _ if !is_shared => 0.0,
            _ if fewest < FEWEST_SLICES => f64::NAN,
            _ => {
                let without =
                    |slice: &usize| evaluate(formula, |counter| self.count(*counter, Some(*slice), 0.0));
                let squares: f64 = slices.iter().map(|slice| (without(slice) - whole).powi(2)).sum();
                student(fewest - 1) * (squares * (slices.len() - 1) as f64 / slices.len() as f64).sqrt()
            }
        };
        // Slices cannot show the chance in a handful of samples, or in none.
        let by_chance = |moved: &u16| {
            let period =
                self.tree.counters.get(usize::from(*moved)).and_then(|counter| counter.period).unwrap_or(0)
                    as f64;
            let samples = self.counts.total(*moved) / period.max(1.0);
            let more = period * (1.96 * samples.sqrt() + 3.0);
            let count = |counter: &u16| self.count(*counter, None, if counter == moved { more } else { 0.0 });
            (evaluate(formula, count) - whole).powi(2)
        };
        let by_chance =
            if self.is_sampled { counters.iter().map(by_chance).sum::<f64>().sqrt() } else { 0.0 };
        let error =
            if (by_slices + by_chance).is_finite() { by_slices.max(by_chance) } else { f64::INFINITY };
        match node.scale {
            Scale::Measure(_) if error.is_infinite() => Err("its counters had too few turns"),
            Scale::Measure(_) => Ok(Figure { value, error: Some(error) }),
            _ => Ok(Figure { value, error: Some(error.min(100.0)) }),
        }
    }
}

/// The vendors' formulas are estimates, and can stray past what a share can be.
fn in_range(node: &Node, value: f64) -> f64 {
    if matches!(node.scale, Scale::Measure(_)) { value.max(0.0) } else { value.clamp(0.0, 100.0) }
}

/// The 97.5th percentile of Student's t, to 3% from three degrees of freedom up.
fn student(degrees: usize) -> f64 {
    let degrees = degrees as f64;
    1.96 + 2.4 / degrees + 3.0 / (degrees * degrees)
}

#[cfg(test)]
mod tests {
    use farprof_wire::uarch::{Operator, Term, TreeCounter};

    use super::*;

    /// One node, which is the second counter as a percentage of the first.
    fn tree(period: u64) -> Tree {
        let counter = TreeCounter {
            event: String::new(),
            config: [0; 2],
            group: 0,
            is_pinned: false,
            period: Some(period),
        };
        let [times, over] = [Operator::Multiply, Operator::Divide].map(Term::Operator);
        let formula = vec![Term::Number(100.0), Term::Count(1), times, Term::Count(0), over];
        let (name, description, scale) = (String::new(), String::new(), Scale::Share("slots".into()));
        let node =
            Node { name, level: 1, scale, description, counted: Ok(formula.clone()), sampled: Some(formula) };
        Tree { counters: vec![counter; 2], nodes: vec![node], ..Tree::default() }
    }

    /// The figure and the truth, for a program whose phases last 1 to 30 turns. Its stalls are counted in one turn of `groups`.
    fn run(seed: u64, turns: usize, groups: usize, period: Option<u64>) -> (Result<Figure, String>, f64) {
        const CYCLES: u64 = 1_000_000;
        let (tree, mut random) = (tree(period.unwrap_or(1)), fastrand::Rng::with_seed(seed));
        let (mut times, mut counts, mut samples) = (Times::default(), Counts::default(), Counts::default());
        let (mut stalls, mut left, mut all, mut totals) = (0, 0, 0, [0; 2]);
        for turn in 0..turns {
            if left == 0 {
                (stalls, left) = (random.u64(..CYCLES), random.u32(1..30));
            }
            (all, left) = (all + stalls, left - 1);
            let on = u64::from(turn % groups == 1 % groups);
            let reading =
                Reading { time: 0, passed_ns: 4, ran_ns: vec![4, 4 * on], counts: vec![CYCLES, stalls * on] };
            times.add(&tree, turn / 7, &reading, &mut counts);
            for (counter, (total, count)) in (0..).zip(totals.iter_mut().zip(&reading.counts)) {
                let period = period.unwrap_or(1);
                samples.add(
                    counter,
                    turn / 7,
                    (((*total + count) / period - *total / period) * period) as f64,
                );
                *total += count;
            }
        }
        let counts = if period.is_some() { &samples } else { &counts };
        let evidence = Evidence { tree: &tree, times: &times, counts, is_sampled: period.is_some() };
        (
            evidence.figure(&tree.nodes[0]).map_err(str::to_owned),
            100.0 * all as f64 / (turns as f64 * CYCLES as f64),
        )
    }

    #[test]
    fn a_counter_that_was_not_shared_gives_an_exact_figure() {
        let (figure, truth) = run(1, 500, 1, None);
        assert!(figure.is_ok_and(|figure| figure.error.is_none() && (figure.value - truth).abs() < 1e-9));
    }

    #[test]
    fn a_counter_that_never_ran_gives_no_figure() {
        assert_eq!(run(1, 1, 5, None).0, Err(NEVER_RAN.to_owned()));
        assert_eq!(run(1, 10, 5, None).0.unwrap().error, Some(100.0), "two turns tell nothing");
    }

    #[test]
    fn the_stated_error_holds_and_is_not_idly_wide() {
        for (groups, period) in [(4, None), (20, None), (4, Some(3_000_000)), (20, Some(3_000_000))] {
            let runs: Vec<_> = (0..200).map(|seed| run(seed, 1500, groups, period)).collect();
            let errors: Vec<_> = runs
                .iter()
                .map(|(figure, truth)| {
                    let Figure { value, error } = figure.clone().unwrap();
                    ((value - truth).abs(), error.unwrap())
                })
                .collect();
            let held = errors.iter().filter(|(off, error)| off <= error).count();
            let mean = errors.iter().map(|(_, error)| error).sum::<f64>() / 200.0;
            assert!(
                held >= 186 && mean < if period.is_some() { 45.0 } else { 10.0 },
                "{groups} {period:?}: {held} {mean}"
            );
        }
    }
}
