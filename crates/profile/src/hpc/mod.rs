//! What `hpc-performance` found: OpenMP's regions and serial time, and MPI's calls and ranks.
//!
//! One pass over the stacks fills a [`ThreadTimes`] for each thread, and the tables are made from those.

mod mpi;
mod openmp;

use std::cmp::Reverse;

use farprof_wire::hpc::*;
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::threading::{WAIT_KIND, WAIT_TIME};
use rustc_hash::FxHashMap;
use serde::Serialize;

pub use self::mpi::{Mpi, MpiCall, RankTimes, Straggler};
pub use self::openmp::{OpenMp, Region};
use crate::names::{Inlined, Locator};
use crate::owner::Owner;
use crate::weights::{add, add_each};
use crate::{Error, Key, Place, Profile, Query, Result, Stack, Value};

const METRICS: [&str; 8] =
    [CPU_TIME, SPIN_TIME, WAIT_TIME, MPI_TIME, MPI_COUNT, REGION_TIME, REGION_COUNT, IMBALANCE_TIME];
const LABELS: [&str; 5] = [RANK, REGION, WAIT_KIND, TEAM_SIZE, HAS_TASKS];
const LISTED_FUNCTIONS: usize = 10;

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Hpc {
    pub openmp: Option<OpenMp>,
    pub mpi: Option<Mpi>,
}

/// Time in one of the program's own functions, with that of the libraries which it calls.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct FunctionTime {
    pub function: String,
    pub time: u64,
}

#[derive(Default)]
struct ThreadTimes {
    rank: Option<u64>,
    /// On a CPU or off it.
    elapsed: u64,
    waited_for_cpu: u64,
    work: u64,
    mpi_time: u64,
    /// The part of that in `MPI_Init`.
    mpi_start: u64,
    /// Of the regions that it forked from outside any.
    region_time: u64,
    /// Its work and its waits outside the runtimes, by the program's own function: outside regions, and in all.
    functions: FxHashMap<String, [u64; 2]>,
}

/// `main@solver.c:12`, or else an address to tell a function's regions apart.
fn region_name(place: &Place, address: u64, is_unnamed: bool) -> String {
    match place.file.filter(|_| place.line > 0).and_then(|path| path.rsplit('/').next()) {
        Some(file) => format!("{}@{file}:{}", place.function, place.line),
        None if is_unnamed => place.function.to_owned(),
        None => format!("{}@{address:#x}", place.function),
    }
}

fn heaviest(functions: impl IntoIterator<Item = (String, u64)>) -> Vec<FunctionTime> {
    let timed = functions.into_iter().filter(|function| function.1 > 0);
    let mut listed: Vec<_> = timed.map(|(function, time)| FunctionTime { function, time }).collect();
    listed.sort_by(|a, b| (Reverse(a.time), &a.function).cmp(&(Reverse(b.time), &b.function)));
    listed.truncate(LISTED_FUNCTIONS);
    listed
}

fn sum(values: impl IntoIterator<Item = u64>) -> u64 {
    values.into_iter().fold(0, u64::saturating_add)
}

/// Knows whose code each frame of a walk is.
struct Frames<'a> {
    profile: &'a Profile,
    known: FxHashMap<usize, (Layer, Owner)>,
}

impl Frames<'_> {
    fn about(&mut self, frame: Stack) -> (Layer, Owner) {
        let place = frame.place();
        *self
            .known
            .entry(frame.place_id())
            .or_insert_with(|| (Layer::of(place.module), self.profile.owner_of(place)))
    }

    /// The innermost frame of the program's own, or else of a library. `None` for time that has no stack.
    fn own<'s>(&mut self, stack: Stack<'s>) -> Option<Stack<'s>> {
        let mut find = |wanted| stack.outwards().find(|frame| self.about(*frame).1 == wanted);
        find(Owner::Program).or_else(|| find(Owner::Library))
    }

    fn count(&mut self, stack: Stack, layer: Layer) -> usize {
        stack.outwards().filter(|frame| self.about(*frame).0 == layer).count()
    }

    fn is_in_runtime(&mut self, stack: Stack) -> bool {
        let innermost =
            stack.outwards().map(|frame| self.about(frame).0).find(|layer| *layer != Layer::System);
        innermost == Some(Layer::OpenMp) || self.count(stack, Layer::Mpi) > 0
    }
}

impl Profile {
    /// Gives each stored label of a region the name of its body.
    pub(crate) fn name_regions(&mut self) {
        if !self.label_keys.iter().any(|key| key == REGION) {
            return;
        }
        for index in 0..self.segments.len() {
            let mut labels = std::mem::take(&mut self.segments[index].labels);
            let mut locator = Locator::new(self);
            for (_, value) in labels.values_mut().flatten().filter(|label| label.0 == REGION) {
                let Some(body) = region_body(value) else { continue };
                locator.locate(&self.segments[index], body, Inlined::None, |location| {
                    *value = region_name(&self.names.place(&location), body.address, location.unnamed);
                });
            }
            self.segments[index].labels = labels;
        }
    }

    /// Whether it has OpenMP regions or MPI calls.
    pub fn has_hpc(&self) -> bool {
        self.metric(SPIN_TIME).and(self.metric(REGION_TIME).or(self.metric(MPI_TIME))).is_some()
    }

    pub fn hpc(&self, query: &Query) -> Result<Option<Hpc>> {
        if !self.has_hpc() {
            return Ok(None);
        }
        let metrics: Vec<_> =
            METRICS.into_iter().filter(|name| self.metric(name).is_some()).map(str::to_owned).collect();
        let labels: Vec<_> = LABELS.into_iter().filter(|key| self.keys().contains(key)).collect();
        let metric_places = METRICS.map(|name| metrics.iter().position(|known| known == name));
        let label_places = LABELS.map(|key| labels.iter().position(|known| *known == key));
        let mut keys = Vec::from_iter(labels.iter().map(|key| Key::named(key)));
        keys.extend([Key::Host, Key::Tid, Key::Function, Key::Module, Key::SourceFile, Key::SourceLine]);
        let query = Query {
            metrics,
            filters: query.filters.clone(),
            time_filter: query.time_filter.clone(),
            function: query.function.clone(),
            no_inline: query.no_inline,
            ..Query::default()
        };

        let mut frames = Frames { profile: self, known: FxHashMap::default() };
        let mut threads = FxHashMap::<Vec<Value>, ThreadTimes>::default();
        let (mut regions, mut calls) = (openmp::Regions::default(), mpi::Calls::default());
        self.walk_stacks(&query, &keys, |weighed| {
            let [cpu, spin, waited, mpi_time, mpi_count, region_time, region_count, imbalance] =
                metric_places.map(|place| place.map_or(0, |place| weighed.values[place]));
            let [rank, region, wait_kind, team_size, has_tasks] = label_places.map(|place| {
                place.map(|place| &weighed.group[place]).filter(|value| **value != Value::Missing)
            });
            let (stack, work) = (weighed.stack, cpu.saturating_sub(spin));
            let thread = threads.entry(weighed.group[labels.len()..].to_vec()).or_default();
            thread.rank = thread.rank.or(rank.and_then(|rank| rank.to_string().parse().ok()));
            add(&mut thread.elapsed, cpu.saturating_add(waited));

            let is_for_cpu = wait_kind.is_some_and(|kind| *kind == "cpu".into());
            add(&mut thread.waited_for_cpu, if is_for_cpu { waited } else { 0 });
            let blocked = if waited == 0 || is_for_cpu || frames.is_in_runtime(stack) { 0 } else { waited };
            let own_time = work.saturating_add(blocked);
            if let Some(own) = (own_time > 0).then(|| frames.own(stack)).flatten() {
                add(&mut thread.work, work);
                let times = thread.functions.entry(own.place().function.to_owned()).or_default();
                add_each(times, &[if region.is_none() { own_time } else { 0 }, own_time]);
            }
            if mpi_time > 0 || mpi_count > 0 {
                let is_start = calls.add(stack, [mpi_time, mpi_count], &mut frames);
                add(&mut thread.mpi_time, mpi_time);
                add(&mut thread.mpi_start, if is_start { mpi_time } else { 0 });
            }
            if let Some(region) = region {
                let region = regions.named(region.to_string());
                add(&mut region.work, work);
                add(&mut region.spin_time, spin);
                add(&mut region.elapsed, region_time);
                add(&mut region.count, region_count);
                add(&mut region.saving, imbalance);
                region.threads = region.threads.max(team_size.and_then(|size| size.to_string().parse().ok()));
                region.has_tasks |= has_tasks.is_some();
                if region_time > 0 && frames.count(stack, Layer::OpenMp) <= 1 {
                    add(&mut thread.region_time, region_time);
                }
            }
            Ok::<_, Error>(())
        })?;
        let threads = Vec::from_iter(threads.into_values());
        let cpus = self.sources.iter().filter_map(|source| Some(source.machine.as_ref()?.cpus)).max();
        Ok(Some(Hpc { openmp: OpenMp::of(regions, &threads, cpus), mpi: Mpi::of(calls, &threads) }))
    }
}
