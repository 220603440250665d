//! How far two weights can differ by chance.
//!
//! A part of a run gets a binomial share of its samples, or, under periodic sampling, is off by
//! about one sample for each stretch of time that it ran, if that is less. Where a side has several runs, their
//! spread is used when it is larger, and so is the error that an estimate states.

use farprof_wire::Role;
use rustc_hash::FxHashMap;

use super::Change;
use crate::shape::Detail;
use crate::table::key_values;
use crate::weight::DEVIATIONS;
use crate::weights::add;
use crate::{Key, Profile, Query, Result, Trust, Value, Weight};

/// The chance of flagging any row when nothing has changed.
const FALSE_ALARMS: f64 = 0.05;
/// The standard deviation allowed between runs, as a share, where one run cannot show it.
const UNSEEN_SPREAD: f64 = 0.02;

/// A run's whole weight, and the mean weight of one sample.
#[derive(Clone, Copy)]
pub struct Scale {
    pub whole: f64,
    sample: f64,
    /// Whether its rows are single samples of CPU time, in the order taken.
    pub is_periodic: bool,
}

impl Scale {
    pub fn of(run: &Profile, metric: &str) -> Result<Self> {
        // An imported row can stand for many samples.
        let counts = run.metrics.iter().find(|known| known.name == "samples" && metric != "samples");
        let metrics = [metric.to_owned()].into_iter().chain(counts.map(|known| known.name.clone()));
        let query = Query { metrics: metrics.collect(), ..Query::default() };
        let selection = run.select(&query)?;
        let counts = selection.metrics.iter().position(|known| known.name == "samples");
        let parts = selection.fold(
            || [0, 0, 0],
            |[whole, samples, ticks], batch| {
                if batch.has(0) {
                    add(whole, batch.sum(0)?);
                    add(
                        ticks,
                        if batch.series().spans || !counts.is_some_and(|counts| batch.has(counts)) {
                            0
                        } else {
                            batch.len() as u64
                        },
                    );
                    add(
                        samples,
                        counts
                            .filter(|&counts| batch.has(counts))
                            .map_or(Ok(batch.len() as u64), |counts| batch.sum(counts))?,
                    );
                }
                Ok(())
            },
        )?;
        let [whole, samples, ticks] =
            [0, 1, 2].map(|field| parts.iter().map(|part| part[field] as f64).sum::<f64>());
        let is_periodic =
            matches!(metric, "cpu-time" | "samples") && ticks >= 0.9 * samples && run.extent.length() > 0;
        // Counted calls are written in batches, which are no samples.
        let is_counted = selection.metrics[0].role == Role::Sparse;
        Ok(Self { whole, sample: if is_counted { 0.0 } else { whole / samples.max(1.0) }, is_periodic })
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

/// One weight on two sides. Variances are those of the difference of the means.
#[derive(Default)]
pub struct Gap {
    means: [f64; 2],
    share: f64,
    sampling: f64,
    spread: f64,
    unseen: f64,
    stated: f64,
    trust: [Trust; 2],
    degrees_of_freedom: usize,
}

impl Gap {
    /// `weights` has one for each run, and so does `stretches` unless it is empty.
    pub fn between(scales: &[Vec<Scale>; 2], weights: &[Weight], stretches: &[Option<u64>]) -> Self {
        let mut stretches = stretches.iter();
        let (mut gap, (before, after)) = (Self::default(), weights.split_at(scales[0].len()));
        for (side, (scales, weights)) in scales.iter().zip([before, after]).enumerate() {
            gap.trust[side] = trust_in_mean(weights);
            if let Trust::Estimate { total_error, .. } = gap.trust[side] {
                gap.stated += (total_error as f64 / DEVIATIONS).powi(2);
            }
            let (runs, weights) = (weights.len() as f64, weights.iter().map(|weight| weight.total as f64));
            let mean = weights.clone().sum::<f64>() / runs;
            gap.means[side] = mean;
            for (weight, scale) in weights.zip(scales) {
                let share = weight / scale.whole.max(1.0);
                gap.share = gap.share.max(share);
                let most =
                    stretches.next().copied().flatten().map_or(f64::MAX, |count| count as f64 * scale.sample);
                gap.sampling +=
                    (most.min(weight * (1.0 - share).max(0.0)) + scale.sample) * scale.sample / runs.powi(2);
                gap.spread += (weight - mean).powi(2) / (runs * (runs - 1.0).max(1.0));
            }
            gap.unseen += (UNSEEN_SPREAD * mean / runs).powi(2);
            gap.degrees_of_freedom += scales.len() - 1;
        }
        gap
    }

    /// As one row of many. Each gets its share of the false alarms, so a small row needs a clearer change.
    pub fn among_many(&self) -> Change {
        self.change(FALSE_ALARMS * self.share.clamp(1e-9, 1.0), self.sampling.max(self.unseen))
    }

    pub fn alone(&self) -> Change {
        self.change(FALSE_ALARMS, self.sampling)
    }

    fn change(&self, chance: f64, modelled_variance: f64) -> Change {
        // The normal distribution's two-sided quantile, from its tail's asymptote, and then
        // Student's by the first terms of Fisher's expansion.
        let log = -2.0 * chance.ln();
        let z = (log - log.ln() - std::f64::consts::FRAC_PI_2.ln()).sqrt();
        let freedom = self.degrees_of_freedom.max(1) as f64;
        let t = z
            + (z.powi(3) + z) / (4.0 * freedom)
            + (5.0 * z.powi(5) + 16.0 * z.powi(3) + 3.0 * z) / (96.0 * freedom.powi(2));
        let noise = (z * modelled_variance.max(self.stated).sqrt()).max(t * self.spread.sqrt());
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
