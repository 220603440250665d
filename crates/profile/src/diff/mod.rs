//! Compares runs before and after a change, in absolute weight, and tells change from noise.

mod noise;
mod obstacles;
mod tree;

use std::cmp::Reverse;

use farprof_wire::{Metric, ModuleKind, Role};
use noise::{Gap, Scale};
use rustc_hash::FxHashMap;
use serde::Serialize;
pub use tree::{DiffNode, DiffTree};

use crate::table::Order;
use crate::{Error, Key, Profile, Query, Result, Row, Trust, Value, Weight};

/// One or more runs of the same job, and the samples to take from each.
#[derive(Clone)]
pub struct Side<'a> {
    pub runs: Vec<&'a Profile>,
    pub query: Query,
}

/// A weight on each side, as the mean of its runs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Change {
    pub before: u64,
    pub after: u64,
    /// The largest difference that noise would explain.
    pub noise: u64,
    /// Before and after. An estimate has the error of this weight as both of its errors.
    #[serde(skip)]
    pub trust: [Trust; 2],
}

impl Change {
    pub fn difference(self) -> i128 {
        i128::from(self.after) - i128::from(self.before)
    }

    /// `None` when there was nothing before.
    pub fn relative(self) -> Option<f64> {
        (self.before > 0).then(|| self.difference() as f64 / self.before as f64)
    }

    /// A lower bound, or a side that was not counted, says nothing of a change.
    pub fn is_known(self) -> bool {
        self.trust.iter().all(|trust| matches!(trust, Trust::Plain | Trust::Estimate { .. }))
    }

    pub fn is_significant(self) -> bool {
        self.is_known() && self.before.abs_diff(self.after) > self.noise
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct DiffRow {
    pub keys: Vec<Value>,
    #[serde(rename = "self")]
    pub own: Change,
    pub total: Change,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Diff {
    pub keys: Vec<Key>,
    pub metric: Metric,
    /// How many runs each side has.
    pub runs: [usize; 2],
    /// Its noise is only what was measured, with no allowance for a side that has one run.
    pub total: Change,
    pub rows: Vec<DiffRow>,
    pub omitted: usize,
    /// Why the sides are not alike enough for a gate to pass.
    pub obstacles: Vec<String>,
}

impl Diff {
    /// Whether the total grew by more than `share` of itself, and by more than noise.
    pub fn exceeds(&self, share: f64) -> bool {
        self.total.is_significant() && self.total.relative().is_none_or(|relative| relative > share)
    }
}

/// Two sides, with queries that give comparable answers.
pub struct Comparison<'a> {
    sides: [Side<'a>; 2],
    metric: Metric,
    scales: [Vec<Scale>; 2],
}

impl<'a> Comparison<'a> {
    /// The metric, keys, order and limit are those of the query for `after`.
    pub fn new(before: Side<'a>, after: Side<'a>) -> Result<Self> {
        let (Some(_), Some(first)) = (before.runs.first(), after.runs.first()) else {
            return Err(Error::Query("each side of a comparison needs a result".to_owned()));
        };
        let mut metrics = first.metrics_of(&after.query)?;
        // Analyses have defaults of their own. Unless one is asked for, take a metric that all runs have.
        if after.query.metrics.is_empty() {
            let runs = || before.runs.iter().chain(after.runs.iter());
            metrics.sort_by_key(|metric| {
                runs().any(|run| run.metrics.iter().all(|own| own.name != metric.name))
            });
        }
        let metric = metrics.remove(0);
        let mut sides = [before, after];
        let merge_unnamed = unnamed_code_moved(sides.iter().flat_map(|side| side.runs.iter().copied()));
        for side in &mut sides {
            side.query = Query { metrics: vec![metric.name.clone()], merge_unnamed, ..side.query.clone() };
        }
        let [before, after] = sides
            .each_ref()
            .map(|side| side.runs.iter().map(|run| Scale::of(run, &metric.name)).collect::<Result<Vec<_>>>());
        Ok(Self { scales: [before?, after?], sides, metric })
    }

    /// Asks each run, numbered across both sides. A function need not be in all of them.
    fn each_run(&self, mut ask: impl FnMut(usize, &'a Profile, &Query) -> Result<()>) -> Result<()> {
        let (mut lacking, mut answered) = (None, false);
        let runs = self.sides.iter().flat_map(|side| side.runs.iter().map(move |run| (*run, &side.query)));
        for (index, (run, query)) in runs.enumerate() {
            match ask(index, run, &Query { limit: None, sort: None, ..query.clone() }) {
                Err(error @ Error::Unknown { kind: "function", .. }) => lacking = Some(error),
                other => answered = other.map(|()| true)?,
            }
        }
        lacking.filter(|_| !answered).map_or(Ok(()), Err)
    }

    fn run_count(&self) -> usize {
        self.scales[0].len() + self.scales[1].len()
    }

    /// Between the totals of `weights`, which has one for each run.
    fn gap(&self, weights: &[Weight], stretches: &[Option<u64>]) -> Gap {
        Gap::between(&self.scales, weights, stretches)
    }

    fn changes(&self, weights: &[Weight], stretches: &[Option<u64>]) -> (Change, Change) {
        let own = |weight: &Weight| {
            let trust = match weight.trust {
                Trust::Estimate { own_error, .. } => Trust::Estimate { own_error, total_error: own_error },
                other => other,
            };
            Weight { total: weight.own, trust, ..*weight }
        };
        let own: Vec<_> = weights.iter().map(own).collect();
        (self.gap(&own, stretches).among_many(), self.gap(weights, &[]).among_many())
    }

    /// Changes by the query's keys, or else by function. Ids and modules are keys only when asked
    /// for, since they differ between runs and builds.
    pub fn table(&self) -> Result<Diff> {
        let query = &self.sides[1].query;
        let mut keys = query.keys_or(&[Key::Function]);
        let is_address = keys.contains(&Key::Address);
        keys.retain(|key| {
            query.group_by.contains(key) || is_address || !matches!(key, Key::Module | Key::Tid | Key::Pid)
        });

        let (mut weights, mut totals) =
            (FxHashMap::<_, Vec<Weight>>::default(), vec![Weight::default(); self.run_count()]);
        let trust = if self.metric.role == Role::Sparse { Trust::Uncounted } else { Trust::Plain };
        let absent = Weight { trust, ..Weight::default() };
        let mut stretches = vec![FxHashMap::default(); self.run_count()];
        self.each_run(|index, run, query| {
            let table = run.table_by(query, keys.clone())?;
            totals[index] = Weight { total: table.totals[0], trust: run.trust(query)?[0].1, ..absent };
            // A filter on frames would join stretches that were apart.
            let is_unbroken = query.function.is_none() && query.filters.is_empty();
            let is_periodic = self.scales.iter().flatten().all(|scale| scale.is_periodic);
            if is_unbroken && is_periodic && keys.iter().all(Key::is_of_frames) {
                stretches[index] = run.stretches(query, &keys)?;
            }
            for row in table.rows {
                weights.entry(row.keys).or_insert_with(|| vec![absent; totals.len()])[index] = row.weights[0];
            }
            Ok(())
        })?;

        // Rows are ordered as a table whose weights are the sizes of the changes.
        let order = Order::OWN.or_as_asked(query, &keys, std::slice::from_ref(&self.metric))?;
        let size = |change: Change| change.before.abs_diff(change.after);
        let mut rows: Vec<_> = (weights.into_iter())
            .map(|(keys, weights)| {
                let stretches: Vec<_> = stretches.iter().map(|run| run.get(&keys).copied()).collect();
                let (own, total) = self.changes(&weights, &stretches);
                (Row { keys, weights: vec![Weight::new(size(own), size(total))] }, own, total)
            })
            .collect();
        rows.sort_unstable_by(|a, b| order.compare(&a.0, &b.0));
        if query.sort.is_none() {
            rows.sort_by_key(|(_, own, total)| Reverse((own.is_significant(), total.is_significant())));
        }
        Ok(Diff {
            omitted: rows.len().saturating_sub(query.row_limit()),
            rows: rows
                .into_iter()
                .take(query.row_limit())
                .map(|(row, own, total)| DiffRow { keys: row.keys, own, total })
                .collect(),
            keys,
            metric: self.metric.clone(),
            runs: self.scales.each_ref().map(Vec::len),
            total: self.gap(&totals, &[]).alone(),
            obstacles: self.obstacles()?,
        })
    }
}

/// Whether a module has different builds in these runs, so that its offsets do not match.
pub fn unnamed_code_moved<'a>(runs: impl Iterator<Item = &'a Profile>) -> bool {
    let mut builds = FxHashMap::default();
    let mut files = runs.flat_map(|run| &run.modules).filter(|info| info.module.kind == ModuleKind::Elf);
    files.any(|info| *builds.entry(&info.name).or_insert(&info.module.build_id) != &info.module.build_id)
}
