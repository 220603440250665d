//! Describes the target's cores to the host, which has the vendors' tables, and waits for its encodings.

use std::fs::File;

use anyhow::{Result, anyhow, bail, ensure};
use farprof_log::{Logged, info};
use farprof_sys::perf::{Attr, Event, Watch};
use farprof_sys::procfs::{self, field, read_text};
use farprof_wire::collector::{FromCollector, Plan, ToCollector};
use farprof_wire::uarch::{Core, Encodings};
use farprof_wire::{Analysis, link};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::output::Output;
use crate::perf::catalog::{Catalog, NO_PMU};
use crate::perf::pmu::{Pmu, Pmus};
use crate::perf::{PerfCapabilities, PerfRefused};

/// Arm's architecture allows the most.
const MAX_COUNTERS: u32 = 31;
/// No core has a fixed counter for these.
const GENERAL_EVENTS: [&str; 2] = ["branch-misses", "stalled-cycles-backend"];

/// Fails, with the next step, if the target has no counters for a top-down tree.
pub fn require_pmu() -> Result<()> {
    ensure!(
        !Pmus::of_this_machine().cores().is_empty(),
        "uarch-exploration counts with the processor's own counters, and {NO_PMU}\n\
         These need none: `farprof collect memory-access` names the data that is slow to reach, and \
         `farprof report loops` shows which hot loops are not vectorised."
    );
    Ok(())
}

/// It costs a round trip, so the host is asked only when the plan needs it.
pub fn encodings(
    plan: &Plan,
    capabilities: Result<PerfCapabilities, PerfRefused>,
    control: &File,
    output: &Output,
) -> Result<Encodings> {
    let wants_tree = plan.analysis == Analysis::UarchExploration;
    if wants_tree {
        require_pmu()?;
    } else if plan.knobs.events.is_empty() {
        return Ok(Encodings::default());
    }
    let catalog = Catalog::of_this_machine(capabilities?);
    let knows_all = || plan.knobs.events.iter().all(|event| catalog.choose(event).is_ok());
    if !wants_tree && (catalog.pmus.cores().is_empty() || knows_all()) {
        return Ok(Encodings::default());
    }
    let cores = catalog.pmus.cores().into_iter().map(|pmu| Core {
        free_counters: wants_tree.then(|| free_counters(pmu, &catalog)).flatten(),
        ..describe(pmu, &plan.cpus)
    });
    output.send(FromCollector::WantsEncodings(cores.collect()));
    match link::receive(control)? {
        ToCollector::Encodings(answer) => answer.map(|encodings| *encodings).map_err(|cause| anyhow!(cause)),
        _ => bail!("the recording was stopped before it began"),
    }
}

fn describe(pmu: &Pmu, sampled_cpus: &[u32]) -> Core {
    let mut cpus = pmu.cpus.clone().unwrap_or_else(procfs::online_cpus);
    let (all, first) = (read_text("/proc/cpuinfo").unwrap_or_default(), cpus.first().map(u32::to_string));
    let cpuinfo = all.split("\n\n").find(|part| field(part, "processor") == first.as_deref());
    let siblings =
        format!("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", first.unwrap_or_default());
    cpus.retain(|cpu| sampled_cpus.is_empty() || sampled_cpus.contains(cpu));
    Core {
        pmu: pmu.name.clone(),
        aliases: pmu.aliases(),
        cpuinfo: cpuinfo.unwrap_or_default().to_owned(),
        cpus: cpus.len() as u32,
        smt: read_text(siblings).is_some_and(|list| procfs::parse_cpu_list(&list).len() > 1),
        free_counters: None,
    }
}

/// A watchdog or a hypervisor may hold some counters. The kernel still accepts a group that needs them,
/// and then never runs it, so only a trial tells.
fn free_counters(pmu: &Pmu, catalog: &Catalog) -> Option<u32> {
    let (allowed, mut own) = (sched_getaffinity(None).ok()?, CpuSet::new());
    let cpus = pmu.cpus.clone().unwrap_or_else(procfs::online_cpus);
    let cpu =
        cpus.into_iter().find(|cpu| (*cpu as usize) < CpuSet::MAX_CPU && allowed.is_set(*cpu as usize))?;
    let here = |name: &str| {
        let mut parts = catalog.choose(name).ok()?.parts.into_iter();
        let mut part = parts.find(|part| part.cpus.as_ref().is_none_or(|cpus| cpus.contains(&cpu)))?;
        catalog.fit(&mut part).ok().map(|()| part.attr)
    };
    let (cycles, general) = (here("cycles")?, GENERAL_EVENTS.into_iter().find_map(here)?);
    own.set(cpu as usize);
    sched_setaffinity(None, &own).ok()?;
    let free = largest_group(cycles, general, cpu, &catalog.capabilities);
    sched_setaffinity(None, &allowed).ok_or_log("leave the CPU of the counters' trial");
    info!("{} has {free:?} free counters", pmu.name);
    free
}

/// The most copies of `general` that run together on this thread, beside a pinned `cycles`.
fn largest_group(mut cycles: Attr, general: Attr, cpu: u32, capabilities: &PerfCapabilities) -> Option<u32> {
    let open = |mut attr: Attr, leader: Option<&Event>| {
        capabilities.limit(&mut attr);
        attr.set_disabled(leader.is_none().into());
        Event::open_in_group(&attr, Watch::ThisThread, Some(cpu), leader).ok()
    };
    cycles.set_pinned(1);
    let cycles = open(cycles, None)?;
    cycles.set_enabled(true).ok()?;
    let runs = |size: u32| {
        let leader = open(general, None)?;
        let _members = (1..size).map(|_| open(general, Some(&leader))).collect::<Option<Vec<_>>>()?;
        leader.set_enabled(true).ok()?;
        (leader.counts().ok()?.running_ns > 0).then_some(size)
    };
    (1..=MAX_COUNTERS).map_while(runs).last()
}
