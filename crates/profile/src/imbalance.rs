//! Finds work that threads shared unevenly.
//!
//! Uneven CPU times alone prove nothing: threads may do different work, take turns under a lock,
//! or carry one task from each to the next. So the threads must have run the same code at the same
//! time, and a CPU must have been left over while the slowest went on.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use farprof_wire::threading::{WAIT_KIND, WAIT_TIME};
use farprof_wire::without_outlining;
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::timeline::Bins;
use crate::waits::is_runtime;
use crate::weights::{add, add_each};
use crate::{Error, Key, Profile, Query, Result, UNSAMPLED, Value};

/// The slowest thread's time over the mean, from which the work counts as uneven.
const UNEVEN: f64 = 1.2;
/// A function is a thread's job if it has this share of its CPU time.
const JOB_SHARE: f64 = 0.8;
/// Two threads do the same work if this share of their time is in the same functions.
const ALIKE: f64 = 0.5;
/// A thread ran beside the slowest if this share of its time on the work provably did.
const BESIDE: f64 = 0.75;
/// The slowest thread holds a job up only if it could run for this share of the time.
const BUSY: f64 = 0.8;
/// Each costs two passes over the samples.
const MAX_CANDIDATES: usize = 4;

/// An OpenMP region, or a job that several threads share, on which they spent uneven CPU time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Imbalance {
    pub function: String,
    pub threads: usize,
    pub slowest_tid: Value,
    pub slowest: u64,
    pub mean: u64,
    /// What an even split would save, on the CPUs that the program had.
    pub saving: u64,
}

/// Time in bins, by tid.
type Lanes = BTreeMap<Value, Vec<u64>>;

/// What is known of all threads, whatever they ran.
struct Threads {
    bins: usize,
    bin_ns: u64,
    /// The time that each ran, or waited for a CPU.
    runnable: Lanes,
    /// Each one's own time in each function.
    functions: BTreeMap<Value, BTreeMap<Value, u64>>,
    cpus: usize,
}

fn is_outlined(symbol: &str) -> bool {
    without_outlining(symbol).is_some()
}

fn total(times: &[u64]) -> u64 {
    times.iter().fold(0, |sum, time| sum.saturating_add(*time))
}

impl Threads {
    fn are_alike(&self, a: &Value, b: &Value) -> bool {
        let (Some(a), Some(b)) = (self.functions.get(a), self.functions.get(b)) else { return false };
        let [whole_a, whole_b] = [a, b].map(|own| own.values().map(|time| *time as f64).sum::<f64>());
        let common = |(function, time): (&Value, &u64)| {
            Some((*time as f64 / whole_a).min(*b.get(function)? as f64 / whole_b))
        };
        a.iter().filter_map(common).sum::<f64>() >= ALIKE
    }

    /// The share of a bin in which a thread could run.
    fn demand(&self, tid: &Value, bin: usize) -> f64 {
        self.runnable.get(tid).map_or(0.0, |lane| (lane[bin] as f64 / self.bin_ns as f64).min(1.0))
    }

    /// Two threads that together want more than a whole bin must have overlapped by the excess.
    fn ran_beside(&self, slowest: &Value, tid: &Value, work: &[u64]) -> bool {
        let overlap = |bin: usize| {
            let own = self.demand(tid, bin);
            if own > 0.0 { (self.demand(slowest, bin) + own - 1.0).max(0.0) / own } else { 0.0 }
        };
        weighted_mean(work, overlap) >= BESIDE
    }
}

fn weighted_mean(weights: &[u64], value: impl Fn(usize) -> f64) -> f64 {
    let sum: f64 = weights.iter().enumerate().map(|(bin, weight)| *weight as f64 * value(bin)).sum();
    sum / total(weights).max(1) as f64
}

impl Profile {
    /// `all` selects CPU time, and `working` leaves OpenMP's spinning out of that.
    pub(crate) fn imbalance(
        &self,
        all: &Query,
        working: &Query,
        bins: usize,
        least_saving: u64,
    ) -> Result<Option<Imbalance>> {
        let mut functions = BTreeMap::<Value, BTreeMap<Value, u64>>::new();
        let rows = self.table_by(working, vec![Key::Function, Key::Module, Key::Tid])?.rows;
        for row in rows.iter().filter(|row| row.weights[0].own > 0 && row.keys[0] != UNSAMPLED.into()) {
            let own = functions.entry(row.keys[2].clone()).or_default();
            add(own.entry(row.keys[0].clone()).or_default(), row.weights[0].own);
        }
        let sampled: BTreeMap<&Value, f64> =
            functions.iter().map(|(tid, own)| (tid, own.values().map(|time| *time as f64).sum())).collect();

        let mut shared = BTreeMap::<String, BTreeMap<&Value, u64>>::new();
        for row in &rows {
            let (function, time, tid) = (row.keys[0].to_string(), row.weights[0].total, &row.keys[2]);
            let is_job = sampled.get(tid).is_some_and(|whole| time as f64 >= JOB_SHARE * whole);
            // Every process that a program forks is in its `main`, whatever it does.
            if is_job && function != "main" && !is_runtime(&function, &row.keys[1].to_string()) {
                shared.entry(function).or_default().insert(tid, time);
            }
        }
        let mut candidates = Vec::new();
        let jobs = shared.into_iter().map(|(function, times)| (function, times, None));
        let regions = self.regions(working, bins)?;
        let regions = regions.iter().map(|(function, work)| {
            (function.clone(), work.iter().map(|(tid, lane)| (tid, total(lane))).collect(), Some(work))
        });
        for (function, times, region) in jobs.chain(regions) {
            let each: Vec<u64> = times.values().copied().collect();
            let excess = each.iter().max().map_or(0, |most| most - total(&each) / each.len() as u64);
            if excess >= least_saving.max(1) {
                candidates.push((excess, function, Vec::from_iter(times.into_keys()), region));
            }
        }
        candidates.sort_by(|a, b| (b.3.is_some(), b).cmp(&(a.3.is_some(), a)));
        // A job's callers have the same threads, and would only repeat its verdict.
        let mut seen = BTreeSet::new();
        candidates.retain(|(.., tids, region)| seen.insert(tids.clone()) || region.is_some());
        if candidates.is_empty() {
            return Ok(None);
        }

        let threads = self.threads(all, functions, bins)?;
        for (_, function, tids, region) in candidates.into_iter().take(MAX_CANDIDATES) {
            let query = Query { function: Some(function.clone()), ..working.clone() };
            let mut work = match region {
                Some(work) => work.clone(),
                None => self.lanes(&query, bins)?.0,
            };
            work.retain(|tid, _| tids.contains(&tid));
            let stalls = self.lanes(&waits_of(&query, &["sleep", "disk"])?, bins)?.0;
            let found = Imbalance::of(function, region.is_some(), work, &stalls, &threads);
            if found.as_ref().is_some_and(|found| found.saving >= least_saving) {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// The time in each OpenMP body. It bears its function's name, so only its symbol tells it from the rest of that.
    fn regions(&self, query: &Query, bins: usize) -> Result<Vec<(String, Lanes)>> {
        if !self.names.has_symbol(is_outlined) {
            return Ok(Vec::new());
        }
        let binning = Bins::across(self.window(query)?, bins);
        let (mut by_stack, mut regions) = (FxHashMap::default(), BTreeMap::<_, (String, Lanes)>::new());
        let query = Query { no_inline: true, ..query.clone() };
        self.walk_samples(&query, &[Key::Function, Key::Address], |sample| {
            let body = *by_stack.entry(sample.stack.id()).or_insert_with(|| {
                sample.stack.outwards().find_map(|frame| {
                    let (module, address) = frame.place().address?;
                    let symbol = self.stored_names(module as usize, address).0?;
                    let body = is_outlined(symbol.name.as_deref()?).then_some((module, symbol.start))?;
                    regions.entry(body).or_insert_with(|| (frame.place().function.to_owned(), Lanes::new()));
                    Some(body)
                })
            });
            if let Some((_, lanes)) = body.and_then(|body| regions.get_mut(&body)) {
                let lane =
                    lanes.entry(Value::Number(sample.thread.tid.into())).or_insert_with(|| vec![0; bins]);
                add(&mut lane[binning.of(sample.time)], sample.values[0]);
            }
            Ok::<_, Error>(())
        })?;
        Ok(regions.into_values().collect())
    }

    /// With the width of a bin.
    fn lanes(&self, query: &Query, bins: usize) -> Result<(Lanes, u64)> {
        let timeline = self.timeline(&Query { group_by: vec![Key::Tid], ..query.clone() }, bins)?;
        let lanes = timeline.lanes.into_iter().map(|mut lane| (lane.keys.swap_remove(0), lane.bins));
        Ok((lanes.collect(), timeline.bin_ns))
    }

    fn threads(
        &self,
        query: &Query,
        functions: BTreeMap<Value, BTreeMap<Value, u64>>,
        bins: usize,
    ) -> Result<Threads> {
        let (mut runnable, bin_ns) = self.lanes(query, bins)?;
        for (tid, waited) in self.lanes(&waits_of(query, &["cpu"])?, bins)?.0 {
            add_each(runnable.entry(tid).or_insert_with(|| vec![0; bins]), &waited);
        }
        // The CPUs that were used, since an affinity mask may leave the program fewer than the machine has.
        let used = self.table_by(query, vec![Key::Cpu])?.rows;
        let cpus = match used.iter().filter(|row| row.keys[0] != Value::Missing).count() {
            0 => self.sources[0].machine.as_ref().map_or(1, |machine| machine.cpus as usize),
            used => used,
        };
        Ok(Threads { bins, bin_ns, runnable, functions, cpus })
    }
}

pub(crate) fn waits_of(query: &Query, kinds: &[&str]) -> Result<Query> {
    let mut waits = Query { metrics: vec![WAIT_TIME.to_owned()], ..query.clone() };
    for kind in kinds {
        waits.set("filter", &format!("{WAIT_KIND}={kind}"))?;
    }
    Ok(waits)
}

impl Imbalance {
    /// `work` has the CPU time in the function, and `stalls` the time that it slept or waited for a disk.
    fn of(
        function: String,
        is_region: bool,
        mut work: Lanes,
        stalls: &Lanes,
        threads: &Threads,
    ) -> Option<Self> {
        let slowest_of = |work: &Lanes| Some(work.iter().max_by_key(|lane| total(lane.1))?.0.clone());
        let (mut tid, mut begin) = (slowest_of(&work)?, 0);
        if !is_region {
            work.retain(|other, _| threads.are_alike(&tid, other));
            // What one thread did before a second joined in was not there to be shared.
            let mut firsts: Vec<_> =
                work.values().filter_map(|lane| lane.iter().position(|time| *time > 0)).collect();
            firsts.sort_unstable();
            begin = *firsts.get(1)?;
            work.values_mut().for_each(|lane| lane[..begin].fill(0));
            tid = slowest_of(&work)?;
            // A region ends in a barrier, so its slowest thread always holds the others up.
            if weighted_mean(&work[&tid], |bin| threads.demand(&tid, bin)) < BUSY {
                return None;
            }
        }
        work.retain(|other, lane| *other == tid || threads.ran_beside(&tid, other, lane));

        let cpus = work.len().min(threads.cpus).max(1);
        let slowest = total(&work[&tid]);
        let mean = total(&Vec::from_iter(work.values().map(|lane| total(lane)))) / work.len() as u64;
        // A thread that sleeps in the work has no time to take on more of it.
        let stalled = |tid: &Value| stalls.get(tid).map_or(0, |lane| total(&lane[begin..]));
        let mut loads: Vec<_> =
            work.iter().map(|(tid, lane)| total(lane).saturating_add(stalled(tid))).collect();
        loads.sort_unstable_by_key(|load| Reverse(*load));
        // While there are more threads than CPUs no CPU is idle, so only the last ones to finish count.
        let by_threads =
            slowest.saturating_add(stalled(&tid)).saturating_sub(total(&loads[..cpus]) / cpus as u64);
        // Threads that follow one another can fill the CPUs too.
        let spare = |bin: usize| {
            let all = work.values().fold(0_u64, |sum, lane| sum.saturating_add(lane[bin]));
            work[&tid][bin].saturating_sub(all / cpus as u64)
        };
        let by_cpus = total(&Vec::from_iter((0..threads.bins).map(spare)));
        let saving = by_threads.min(by_cpus).min(slowest - mean);
        let is_uneven = saving > 0 && slowest as f64 >= UNEVEN * mean as f64;
        is_uneven.then_some(Self { function, threads: work.len(), slowest_tid: tid, slowest, mean, saving })
    }
}
