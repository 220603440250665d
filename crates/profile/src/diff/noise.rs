//! How far two weights can differ by chance.
//!
//! There are two causes. Sampling gives a part of a run a binomial share of the samples, or, if it
//! is periodic, is off by about one sample for each stretch of time that the part ran. And runs of
//! one program differ: their spread is measured where there are enough of them, and else assumed.

use farprof_wire::memory::ALLOC_COUNT;
use farprof_wire::metrics::{CALLS, CPU_TIME, SAMPLES};
use farprof_wire::{Metric, Role, Unit};
use rustc_hash::FxHashMap;

use super::Change;
use crate::shape::Detail;
use crate::table::key_values;
use crate::weight::DEVIATIONS;
use crate::weights::add;
use crate::{Key, Profile, Query, Result, Trust, Value, Weight};

/// The chance of flagging any row when nothing has changed.
const FALSE_ALARMS: f64 = 0.05;
/// The chance that a total is off by more than its noise, if runs are normally distributed. Real
/// runs are skewed, and slow ones are set aside, so 1 in 20 here would not give 1 in 20 in practice.
const TOTAL_MISSES: f64 = 0.01;
/// With fewer degrees of freedom, the runs say too little of their spread, and one is assumed.
const MIN_FREEDOM: usize = 2;
/// Assumed standard deviations between runs, as shares. The CPU time of a short Python script
/// varied by 3% on a shared virtual machine, and by 6% to 8% while that was overloaded.
const ASSUMED_TIME_SPREAD: f64 = 0.045;
const ASSUMED_COUNT_SPREAD: f64 = 0.01;
/// The same for one row, apart from what slows the whole run.
const ASSUMED_ROW_SPREAD: f64 = 0.02;
/// The other rows show how much slower the machine was only if they have this share of the total.
const MIN_CONTROL_SHARE: f64 = 0.1;
/// A slow run is above its side's other runs by this share, and by this many standard deviations.
const SLOW_SHARE: f64 = 0.05;
const SLOW_DEVIATIONS: f64 = 8.0;

/// Whether a busy or throttled machine changes this metric.
pub fn depends_on_speed(metric: &Metric) -> bool {
    metric.unit != Unit::Bytes && !matches!(&*metric.name, CALLS | ALLOC_COUNT | "instructions")
}

fn is_sampled_time(metric: &str) -> bool {
    matches!(metric, CPU_TIME | SAMPLES)
}

/// A run's whole weight, and the mean weight of one sample.
#[derive(Clone, Copy)]
pub struct Scale {
    pub whole: f64,
    pub sample: f64,
    /// Whether its rows are single samples of CPU time, in the order taken.
    pub is_periodic: bool,
}

impl Scale {
    pub fn of(run: &Profile, metric: &str) -> Result<Self> {
        // An imported row can stand for many samples.
        let counts = run.metrics.iter().find(|known| known.name == SAMPLES && metric != SAMPLES);
        let metrics = [metric.to_owned()].into_iter().chain(counts.map(|known| known.name.clone()));
        let query = Query { metrics: metrics.collect(), ..Query::default() };
        let selection = run.select(&query)?;
        let counts = selection.metrics.iter().position(|known| known.name == SAMPLES);
        let parts = selection.fold(
            || [0; 5],
            |[whole, rows, sampled, samples, ticks], batch| {
                if !batch.has(0) {
                    return Ok(());
                }
                let weight = batch.sum(0)?;
                add(whole, weight);
                add(rows, batch.len() as u64);
                if let Some(counts) = counts.filter(|&counts| batch.has(counts)) {
                    add(sampled, weight);
                    add(samples, batch.sum(counts)?);
                    add(ticks, if batch.series().spans { 0 } else { batch.len() as u64 });
                }
                Ok(())
            },
        )?;
        let [whole, rows, sampled, samples, ticks] =
            [0, 1, 2, 3, 4].map(|field| parts.iter().map(|part| part[field] as f64).sum::<f64>());
        // Time that no sample saw is written in many small rows, which make the samples no finer.
        let (sampled, samples) = if samples > 0.0 { (sampled, samples) } else { (whole, rows) };
        let is_periodic =
            is_sampled_time(metric) && (0.9..=1.1).contains(&(ticks / samples)) && run.extent.length() > 0;
        // Counted calls are written in batches, which are no samples.
        let is_counted = selection.metrics[0].role == Role::Sparse;
        Ok(Self { whole, sample: if is_counted { 0.0 } else { sampled / samples.max(1.0) }, is_periodic })
    }
}

impl Profile {
    /// For each row, how many unbroken stretches of samples have it as their innermost frame.
    pub(super) fn stretches(&self, query: &Query, keys: &[Key]) -> Result<FxHashMap<Vec<Value>, u64>> {
        let shape = self.shape(Detail::new(keys, query))?;
        let parts = self.select(query)?.fold(
            || vec![0; shape.locations.len()],
            |counts, batch| {
                let location = |node: &u32| shape.location[*node as usize] as usize;
                let nodes = batch.nodes(&shape)?;
                nodes
                    .chunk_by(|a, b| location(a) == location(b))
                    .for_each(|stretch| counts[location(&stretch[0])] += 1);
                Ok(())
            },
        )?;
        let rows = shape.locations.iter().enumerate().map(|(index, location)| {
            (
                key_values(keys, &[], &self.names.place(location)),
                parts.iter().map(|counts| counts[index]).sum(),
            )
        });
        Ok(rows.collect())
    }
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The variance of one run as a share of its side's mean, pooled over both sides, and its degrees of freedom.
fn pooled_spread(sides: [&[f64]; 2]) -> (f64, usize) {
    let (mut squares, mut freedom) = (0.0, 0);
    for values in sides {
        let mean = mean(values);
        if mean > 0.0 {
            squares += values.iter().map(|value| (value / mean - 1.0).powi(2)).sum::<f64>();
            freedom += values.len() - 1;
        }
    }
    (squares / freedom.max(1) as f64, freedom)
}

/// For each side, the total above which a run was disturbed, as by a cold cache.
///
/// Disturbances only add time. The suspects are the slowest run of a side that has three, or its
/// slowest fifth, and they are judged by the spread of the rest.
pub fn slow_thresholds(mut totals: [Vec<f64>; 2]) -> [f64; 2] {
    for side in totals.iter_mut().filter(|side| side.len() >= 3) {
        side.sort_by(f64::total_cmp);
        side.truncate(side.len() - (side.len() / 5).max(1));
    }
    let (spread, freedom) = pooled_spread([&totals[0], &totals[1]]);
    totals.map(|rest| {
        if freedom < MIN_FREEDOM || mean(&rest) == 0.0 {
            return f64::INFINITY;
        }
        let threshold = mean(&rest) * (1.0 + SLOW_SHARE.max(SLOW_DEVIATIONS * spread.sqrt()));
        rest.into_iter().fold(threshold, f64::max)
    })
}

/// The normal distribution's two-sided quantile, from its tail's asymptote. `chance` is at most 5%.
fn normal_quantile(chance: f64) -> f64 {
    let log = -2.0 * chance.ln();
    (log - log.ln() - std::f64::consts::FRAC_PI_2.ln()).sqrt()
}

/// The same for Student's t, by Wallace's approximation.
fn student_quantile(chance: f64, freedom: usize) -> f64 {
    let freedom = freedom as f64;
    let z = normal_quantile(chance) * (8.0 * freedom + 3.0) / (8.0 * freedom + 1.0);
    (freedom * (z * z / freedom).exp_m1()).sqrt()
}

/// One weight on two sides.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Gap {
    pub runs: [usize; 2],
    pub means: [f64; 2],
    /// The most that it is of any run.
    share: f64,
    /// The variance of one run from sampling, or as an estimate states it.
    sampling: [f64; 2],
    /// As [`pooled_spread`] gives them.
    spread: f64,
    freedom: usize,
    assumed_spread: f64,
    trust: [Trust; 2],
}

impl Gap {
    /// `weights` has one for each run, and so does `stretches` unless it is empty.
    pub fn between(
        metric: &Metric,
        scales: &[Vec<Scale>; 2],
        weights: &[Weight],
        stretches: &[Option<u64>],
    ) -> Self {
        let assumed_spread =
            if depends_on_speed(metric) { ASSUMED_TIME_SPREAD } else { ASSUMED_COUNT_SPREAD };
        let mut gap = Self { runs: scales.each_ref().map(Vec::len), assumed_spread, ..Self::default() };
        let totals: Vec<_> = weights.iter().map(|weight| weight.total as f64).collect();
        let sides = [0..gap.runs[0], gap.runs[0]..weights.len()];
        (gap.spread, gap.freedom) = pooled_spread(sides.clone().map(|runs| &totals[runs]));
        for (side, runs) in sides.into_iter().enumerate() {
            let count = runs.len() as f64;
            gap.means[side] = mean(&totals[runs.clone()]);
            gap.trust[side] = trust_in_mean(&weights[runs.clone()]);
            for (run, scale) in runs.zip(&scales[side]) {
                let share = totals[run] / scale.whole.max(1.0);
                gap.share = gap.share.max(share);
                let mut uncertain = totals[run] * (1.0 - share).max(0.0);
                if let Some(Some(stretches)) = stretches.get(run) {
                    uncertain = uncertain.min(*stretches as f64 * scale.sample);
                }
                // Only a clock's ticks round a run's total. That of bytes, waits or events is counted.
                let rounding = if share < 1.0 || is_sampled_time(&metric.name) { scale.sample } else { 0.0 };
                gap.sampling[side] += (uncertain + rounding) * scale.sample / count;
            }
            if let Trust::Estimate { total_error, .. } = gap.trust[side] {
                gap.sampling[side] =
                    gap.sampling[side].max(count * (total_error as f64 / DEVIATIONS).powi(2));
            }
        }
        gap
    }

    pub fn is_spread_measured(&self) -> bool {
        self.freedom >= MIN_FREEDOM
    }

    /// Whether all runs have the very same weight, as a deterministic program's counts do.
    pub fn repeats_exactly(&self) -> bool {
        self.means[0] == self.means[1] && self.spread == 0.0
    }

    /// The same, if each side had this many runs with the spread that is known or assumed now.
    pub fn with_runs(&self, runs: usize) -> Self {
        let least = if self.is_spread_measured() { 0.0 } else { self.assumed_spread.powi(2) };
        Self { runs: [runs; 2], freedom: 2 * (runs - 1), spread: self.spread.max(least), ..*self }
    }

    /// The variances of the difference of the means: from sampling, and from a spread of 100%.
    fn variances(&self) -> (f64, f64) {
        let of_means = |[before, after]: [f64; 2]| before / self.runs[0] as f64 + after / self.runs[1] as f64;
        (of_means(self.sampling), of_means(self.means.map(|mean| mean * mean)))
    }

    /// The difference that is exceeded with this chance. `assumed` stands in for a spread that was not measured.
    fn noise_at(&self, chance: f64, assumed: f64) -> f64 {
        let ((sampling, squares), z) = (self.variances(), normal_quantile(chance));
        if self.is_spread_measured() {
            // The spread includes sampling, but a few runs can agree by luck.
            (z * sampling.sqrt()).max(student_quantile(chance, self.freedom) * (self.spread * squares).sqrt())
        } else {
            z * (sampling + assumed.powi(2) * squares).max(self.spread * squares).sqrt()
        }
    }

    pub fn noise(&self) -> f64 {
        self.noise_at(TOTAL_MISSES, self.assumed_spread)
    }

    /// Without any assumed spread.
    pub fn measured_noise(&self) -> f64 {
        self.noise_at(TOTAL_MISSES, 0.0)
    }

    pub fn alone(&self) -> Change {
        self.change(self.noise())
    }

    /// As one row of `total`. Each gets its share of the false alarms, so a small row needs a clearer change.
    pub fn row_of(&self, total: &Self) -> Change {
        let chance = FALSE_ALARMS * self.share.clamp(1e-9, 1.0);
        let noise = self.noise_at(chance, 0.0);
        if self.is_spread_measured() {
            return self.change(noise);
        }
        let own_spread = ASSUMED_ROW_SPREAD.min(self.assumed_spread);
        let assumed = normal_quantile(chance) * own_spread * self.variances().1.sqrt();
        self.change(noise.max(assumed) + self.drift(total) * self.means[0])
    }

    /// The share of this row's change that a slower or faster machine would explain: as much as
    /// the other rows changed in the same direction, up to the spread that is assumed.
    fn drift(&self, total: &Self) -> f64 {
        let most = normal_quantile(TOTAL_MISSES) * std::f64::consts::SQRT_2 * self.assumed_spread;
        let [before, after] = [0, 1].map(|side| total.means[side] - self.means[side]);
        if before <= MIN_CONTROL_SHARE * total.means[0] {
            return most;
        }
        let alike = (after / before - 1.0) * (self.means[1] - self.means[0]).signum();
        // The row's own spread already allows for a small drift.
        (alike - ASSUMED_ROW_SPREAD).clamp(0.0, most)
    }

    fn change(&self, noise: f64) -> Change {
        let [before, after] = self.means.map(|mean| mean.round() as u64);
        Change { before, after, noise: noise.round() as u64, trust: self.trust }
    }
}

/// How far to trust the mean of the totals.
fn trust_in_mean(weights: &[Weight]) -> Trust {
    let mut squares = 0.0;
    for weight in weights {
        match weight.trust {
            Trust::Plain => {}
            Trust::Estimate { total_error, .. } => squares += (total_error as f64).powi(2),
            unknown => return unknown,
        }
    }
    match (squares.sqrt() / weights.len() as f64).ceil() as u64 {
        0 => Trust::Plain,
        error => Trust::Estimate { own_error: error, total_error: error },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_near_those_of_the_tables() {
        for (chance, freedom, exact) in
            [(0.05, 2, 4.303), (0.05, 4, 2.776), (0.01, 3, 5.841), (0.01, 8, 3.355), (0.001, 30, 3.646)]
        {
            let ratio = student_quantile(chance, freedom) / exact;
            assert!((0.97..1.05).contains(&ratio), "{chance}, {freedom}: {ratio}");
        }
    }
}
