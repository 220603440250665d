//! The table of OpenMP regions, and the time outside them.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{FunctionTime, ThreadTimes, heaviest, sum};
use crate::weights::add;

/// Less than this share of the run is not worth pointing out.
const NOTABLE: f64 = 0.05;
/// A region that is plainly uneven is pointed out from a smaller share of the run. Threads that do
/// equal work, but compete for memory or a cache line, differ by up to a tenth.
const UNEVEN: f64 = 0.15;
const NOTABLE_IF_UNEVEN: f64 = 0.02;

/// The times of several processes add up.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct OpenMp {
    /// How many threads forked regions from outside any, and how long those lived.
    pub leaders: usize,
    pub elapsed: u64,
    /// The part of that outside regions and MPI calls.
    pub serial_time: u64,
    pub is_serial_time_notable: bool,
    pub serial_functions: Vec<FunctionTime>,
    /// The longest first.
    pub regions: Vec<Region>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Region {
    pub region: String,
    pub count: u64,
    /// The size of its largest team.
    pub threads: Option<u32>,
    /// With that of the regions nested in it.
    pub elapsed: u64,
    /// The CPU time of all its threads, outside the runtime and within it.
    pub work: u64,
    pub spin_time: u64,
    /// The elapsed time that an even split of the work would save.
    pub saving: u64,
    /// That saving as a share of the time that the region takes when nothing else wants its CPUs.
    pub imbalance: f64,
    pub is_imbalanced: bool,
    /// The balance of runs that make tasks is not measured.
    pub has_tasks: bool,
}

#[derive(Default)]
pub(super) struct Regions(FxHashMap<String, Region>);

impl Regions {
    pub fn named(&mut self, name: String) -> &mut Region {
        self.0.entry(name).or_insert_with_key(|name| Region { region: name.clone(), ..Region::default() })
    }
}

impl OpenMp {
    pub(super) fn of(regions: Regions, threads: &[ThreadTimes], cpus: Option<u32>) -> Option<Self> {
        let leaders = Vec::from_iter(threads.iter().filter(|thread| thread.region_time > 0));
        let elapsed = sum(leaders.iter().map(|thread| thread.elapsed.max(thread.region_time)));
        let serial = |thread: &&ThreadTimes| {
            thread.elapsed.saturating_sub(thread.region_time).saturating_sub(thread.mpi_time)
        };
        let serial_time = sum(leaders.iter().map(serial));
        let mut functions = FxHashMap::<String, u64>::default();
        for (function, times) in leaders.iter().flat_map(|thread| &thread.functions) {
            add(functions.entry(function.clone()).or_default(), times[0]);
        }
        // On a loaded machine the run takes longer, and the same work is a smaller part of it.
        let waited_for_cpu = sum(leaders.iter().map(|thread| thread.waited_for_cpu));
        let share_with_cpu = elapsed.saturating_sub(waited_for_cpu) as f64 / elapsed.max(1) as f64;
        let is_share = |part: u64, share: f64, whole: u64| part > 0 && part as f64 >= share * whole as f64;

        let mut regions = Vec::from_iter(regions.0.into_values());
        for region in &mut regions {
            // With more threads than CPUs, those that finish early leave no CPU idle.
            let fastest = cpus.and_then(|cpus| region.work.checked_div(cpus.into())).unwrap_or(0);
            region.saving = region.saving.min(region.elapsed.saturating_sub(fastest));
            let slowest =
                (region.work / u64::from(region.threads.unwrap_or(1).max(1))).saturating_add(region.saving);
            let undisturbed =
                slowest.max((region.elapsed as f64 * share_with_cpu) as u64).min(region.elapsed);
            region.imbalance = region.saving as f64 / undisturbed.max(1) as f64;
            let least = if region.imbalance >= UNEVEN { NOTABLE_IF_UNEVEN } else { NOTABLE };
            region.is_imbalanced = is_share(region.saving, least * share_with_cpu, elapsed);
        }
        regions.sort_by(|a, b| (Reverse(a.elapsed), &a.region).cmp(&(Reverse(b.elapsed), &b.region)));
        (!regions.is_empty()).then(|| Self {
            leaders: leaders.len(),
            elapsed,
            serial_time,
            is_serial_time_notable: is_share(
                serial_time.min(sum(functions.values().copied())),
                NOTABLE * share_with_cpu,
                elapsed,
            ),
            serial_functions: heaviest(functions),
            regions,
        })
    }
}
