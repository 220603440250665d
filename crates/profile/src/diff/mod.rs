//! Compares runs before and after a change, in absolute weight, and tells change from noise.

mod gate;
mod noise;
mod obstacles;
mod scope;
mod tree;

use std::cmp::Reverse;

use farprof_wire::metrics::{CPU_TIME, SAMPLES};
use farprof_wire::{Metric, ModuleKind, Role};
pub use gate::{MAX_SUGGESTED_RUNS, Verdict};
use noise::{Gap, Scale};
use rustc_hash::FxHashMap;
use serde::Serialize;
pub use tree::{DiffNode, DiffTree};

use crate::table::Order;
use crate::{Error, Key, Profile, Query, Result, Row, Trust, Value, Weight};

/// With fewer runs on a side, only its first may be set aside as slow. Picking any one of three
/// often leaves two that agree by luck, which doubled the wrong verdicts in simulation.
const MANY_RUNS: usize = 5;
/// Sampling rates that are this close count as the same.
const RATE_TOLERANCE: f64 = 0.002;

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

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Diff {
    pub keys: Vec<Key>,
    pub metric: Metric,
    /// How many runs each side has, with any that were set aside.
    pub runs: [usize; 2],
    pub total: Change,
    pub rows: Vec<DiffRow>,
    pub omitted: usize,
    /// Why the sides are not alike enough for a gate to pass.
    pub obstacles: Vec<String>,
    /// What was done to make them comparable, and what limits trust in the rows but not in the total.
    pub notes: Vec<String>,
    #[serde(skip)]
    gap: Gap,
}

/// Two sides, with queries that give comparable answers.
pub struct Comparison<'a> {
    sides: [Side<'a>; 2],
    metric: Metric,
    scales: [Vec<Scale>; 2],
    /// Of the selected samples, for each run of both sides.
    totals: Vec<Weight>,
    given_runs: [usize; 2],
    obstacles: Vec<String>,
    notes: Vec<String>,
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
        if metric.name == SAMPLES {
            check_rates_agree(&sides)?;
        }
        let notes = scope::match_ids_by_name(&mut sides);
        let [before, after] = sides
            .each_ref()
            .map(|side| side.runs.iter().map(|run| Scale::of(run, &metric.name)).collect::<Result<Vec<_>>>());
        let (scales, given_runs) = ([before?, after?], sides.each_ref().map(|side| side.runs.len()));
        let mut this =
            Self { sides, metric, scales, totals: Vec::new(), given_runs, obstacles: Vec::new(), notes };
        this.totals = this.read_totals()?;
        this.obstacles = this.find_obstacles()?;
        this.notes.extend(this.doubts_of_rows());
        if noise::depends_on_speed(&this.metric) {
            this.set_slow_runs_aside();
        }
        Ok(this)
    }

    fn read_totals(&self) -> Result<Vec<Weight>> {
        let mut totals = vec![Weight::default(); self.run_count()];
        self.each_run(|index, run, query| {
            scope::check_matches(run, query)?;
            let total = run.table_by(query, Vec::new())?.totals[0];
            totals[index] = Weight { own: 0, total, trust: run.trust(query)?[0].1 };
            Ok(())
        })?;
        Ok(totals)
    }

    fn set_slow_runs_aside(&mut self) {
        let (before, after) = self.totals.split_at(self.given_runs[0]);
        let totals =
            [before, after].map(|side| Vec::from_iter(side.iter().map(|weight| weight.total as f64)));
        let thresholds = noise::slow_thresholds(totals.clone());
        for (side, first) in [(1, self.given_runs[0]), (0, 0)] {
            let starts: Vec<_> = self.sides[side].runs.iter().map(|run| run.started_unix_ns).collect();
            for run in (0..starts.len()).rev() {
                let is_first = run == 0 || starts.iter().all(|start| *start >= starts[run]);
                if totals[side][run] <= thresholds[side] || !is_first && starts.len() < MANY_RUNS {
                    continue;
                }
                self.scales[side].remove(run);
                self.totals.remove(first + run);
                self.notes.push(format!(
                    "{} is left out, as it took far more {} than the other runs {}.",
                    name_of(self.sides[side].runs.remove(run)),
                    self.metric.name,
                    ["before", "after"][side]
                ));
            }
        }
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
        Gap::between(&self.metric, &self.scales, weights, stretches)
    }

    fn changes(&self, total: &Gap, weights: &[Weight], stretches: &[Option<u64>]) -> (Change, Change) {
        let own = |weight: &Weight| {
            let trust = match weight.trust {
                Trust::Estimate { own_error, .. } => Trust::Estimate { own_error, total_error: own_error },
                other => other,
            };
            Weight { total: weight.own, trust, ..*weight }
        };
        let own: Vec<_> = weights.iter().map(own).collect();
        (self.gap(&own, stretches).row_of(total), self.gap(weights, &[]).row_of(total))
    }

    /// Changes by the query's keys, or else by function. Ids and modules are keys only when asked
    /// for, since they differ between runs and builds.
    pub fn table(&self) -> Result<Diff> {
        let query = &self.sides[1].query;
        let mut keys = query.keys_or(&[Key::Function]);
        let is_address = keys.contains(&Key::Address) || keys.contains(&Key::Block);
        keys.retain(|key| {
            query.group_by.contains(key) || is_address || !matches!(key, Key::Module | Key::Tid | Key::Pid)
        });

        let (mut weights, gap) = (FxHashMap::<_, Vec<Weight>>::default(), self.gap(&self.totals, &[]));
        let trust = if self.metric.role == Role::Sparse { Trust::Uncounted } else { Trust::Plain };
        let absent = Weight { trust, ..Weight::default() };
        let mut stretches = vec![FxHashMap::default(); self.run_count()];
        self.each_run(|index, run, query| {
            let table = run.table_by(query, keys.clone())?;
            // A filter on frames would join stretches that were apart.
            let is_unbroken = query.function.is_none() && query.filters.is_empty();
            let is_periodic = self.scales.iter().flatten().all(|scale| scale.is_periodic);
            if is_unbroken && is_periodic && keys.iter().all(Key::is_of_frames) {
                stretches[index] = run.stretches(query, &keys)?;
            }
            for row in table.rows {
                weights.entry(row.keys).or_insert_with(|| vec![absent; self.run_count()])[index] =
                    row.weights[0];
            }
            Ok(())
        })?;

        // Rows are ordered as a table whose weights are the sizes of the changes.
        let order = Order::OWN.or_as_asked(query, &keys, std::slice::from_ref(&self.metric))?;
        let size = |change: Change| change.before.abs_diff(change.after);
        let mut rows: Vec<_> = (weights.into_iter())
            .map(|(keys, weights)| {
                let stretches: Vec<_> = stretches.iter().map(|run| run.get(&keys).copied()).collect();
                let (own, total) = self.changes(&gap, &weights, &stretches);
                (Row { keys, weights: vec![Weight::new(size(own), size(total))] }, own, total)
            })
            .collect();
        query.keep_found(&mut rows, |(row, ..): &(Row, _, _)| &row.keys);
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
            runs: self.given_runs,
            total: gap.alone(),
            obstacles: self.obstacles.clone(),
            notes: self.notes.clone(),
            gap,
        })
    }
}

/// Each recording draws its own sampling rate, so their counts of samples seldom measure alike.
fn check_rates_agree(sides: &[Side; 2]) -> Result<()> {
    let runs = || sides.iter().flat_map(|side| &side.runs);
    let is_in_all = |name: &&str| runs().all(|run| run.metrics.iter().any(|metric| metric.name == *name));
    let Some(time) = [CPU_TIME, "cpu-clock", "task-clock"].into_iter().find(is_in_all) else { return Ok(()) };
    let (mut shortest, mut longest) = (f64::MAX, 0_f64);
    for run in runs() {
        let period = Scale::of(run, time)?.sample;
        if period > 0.0 {
            (shortest, longest) = (shortest.min(period), longest.max(period));
        }
    }
    if longest > shortest * (1.0 + RATE_TOLERANCE) {
        return Err(Error::Query(format!(
            "these runs were sampled at different rates, from {:.0} to {:.0} Hz, so their samples cannot be compared\n\
             Use --metric {time}, which allows for the rate.",
            1e9 / longest,
            1e9 / shortest
        )));
    }
    Ok(())
}

fn name_of(run: &Profile) -> String {
    run.files.first().map_or_else(String::new, |file| file.path.display().to_string())
}

/// Whether a module has different builds in these runs, so that its offsets do not match.
pub fn unnamed_code_moved<'a>(runs: impl Iterator<Item = &'a Profile>) -> bool {
    let mut builds = FxHashMap::default();
    let mut files = runs.flat_map(|run| &run.modules).filter(|info| info.module.kind == ModuleKind::Elf);
    files.any(|info| *builds.entry(&info.name).or_insert(&info.module.build_id) != &info.module.build_id)
}
