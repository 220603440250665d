//! The processor's own samples of accesses, which have their exact addresses, latencies and cache levels.

use anyhow::{Context, Result, anyhow};
use farprof_capture::perf::fields;
use farprof_wire::access::{ACCESS_COUNT, ACCESS_LATENCY, SHARED_COUNT};
use farprof_wire::{Metric, Series, SeriesId, Unit};

use super::spe::{self, Spe};
use crate::perf::catalog::Catalog;
use crate::perf::pmu::Pmus;
use crate::perf::{EventId, PerfEvent};
use crate::source::Setup;

/// A PMU, the event that it must list, and what to sample on it. Each period gives about 1 kHz at most.
const EVENTS: [(&str, Option<&str>, &str); 7] = [
    ("cpu", Some("mem-loads"), LOADS),
    ("cpu", Some("mem-stores"), STORES),
    ("cpu_core", Some("mem-loads"), LOADS),
    ("cpu_core", Some("mem-stores"), STORES),
    ("cpu_atom", Some("mem-loads"), LOADS),
    ("cpu_atom", Some("mem-stores"), STORES),
    ("ibs_op", None, "/cnt_ctl=0,period=2000000/"),
];
const LOADS: &str = "/mem-loads,ldlat=30,period=100003/pp";
const LOADS_LEADER: &str = "mem-loads-aux";
const STORES: &str = "/mem-stores,period=1000003/pp";
/// For an event that the user names without one.
const DEFAULT_PERIOD: u64 = 100_003;
const EXPECTED_RATE: u32 = 1000;

pub struct Precise {
    pub events: Vec<EventId>,
    pub spe: Option<Spe>,
    pub series: SeriesId,
    pub description: String,
}

fn offered(pmus: &Pmus) -> Vec<String> {
    let has = |name, event: Option<&str>| {
        pmus.named(name).is_some_and(|pmu| event.is_none_or(|event| pmu.has(event)))
    };
    EVENTS
        .iter()
        .filter(|(pmu, event, _)| has(pmu, *event))
        .map(|(pmu, _, terms)| format!("{pmu}{terms}"))
        .collect()
}

/// From Sapphire Rapids on, the kernel gives the level of a load only in a group behind this event.
fn leader_for(catalog: &Catalog, load: &PerfEvent) -> Option<PerfEvent> {
    let pmu = catalog.pmus.all().iter().find(|pmu| pmu.kind == load.attr.type_ && pmu.has(LOADS_LEADER))?;
    let mut attr = pmu.encode(&[LOADS_LEADER]).ok()?;
    attr.set_exclude_kernel(load.attr.exclude_kernel());
    attr.set_exclude_user(load.attr.exclude_user());
    Some(PerfEvent { cpus: load.cpus.clone(), stack: false, ..PerfEvent::new(attr) })
}

fn open(catalog: &Catalog, name: &str) -> Result<Vec<PerfEvent>> {
    let (chosen, mut events) = (catalog.choose(name)?, Vec::new());
    for mut part in chosen.parts {
        part.attr.sample_period = chosen.period.unwrap_or(DEFAULT_PERIOD);
        part.fields = fields::ADDR | fields::WEIGHT | fields::DATA_SRC;
        part.attr.sample_type = part.fields;
        if let Err(error) = catalog.try_open(&part) {
            let leader = leader_for(catalog, &part).filter(|_| error.raw_os_error() == Some(libc::ENODATA));
            events.push(leader.ok_or_else(|| anyhow!(catalog.cause(&error)))?);
            part.follows = true;
        }
        events.push(part);
    }
    Ok(events)
}

impl Precise {
    /// `None` unless a knob asks for them.
    pub fn start(Setup { plan, perf, sink, paused, .. }: &mut Setup) -> Result<Option<Self>> {
        if !plan.knobs.precise && plan.knobs.events.is_empty() {
            return Ok(None);
        }
        let catalog = Catalog::of_this_machine(perf.capabilities()?);
        let names =
            if plan.knobs.events.is_empty() { offered(&catalog.pmus) } else { plan.knobs.events.clone() };
        let has_spe = plan.knobs.precise && spe::units(&catalog.pmus).next().is_some();
        let spe = has_spe.then(|| Spe::open(&catalog, &plan.cpus, *paused, sink));
        let spe = spe.transpose().context("cannot sample with SPE")?;
        anyhow::ensure!(
            has_spe || !names.is_empty(),
            "the target has no PEBS, IBS or SPE, as most virtual machines have not\n\
             Leave out the knob `precise`: memory-access needs no PMU."
        );
        let mut events = Vec::new();
        for name in &names {
            let parts = open(&catalog, name).with_context(|| format!("cannot sample {name}"))?;
            events.extend(parts.into_iter().map(|part| perf.add(part)));
            perf.expect_samples(EXPECTED_RATE);
        }
        let metrics = [ACCESS_LATENCY, ACCESS_COUNT, SHARED_COUNT].map(|name| Metric::new(name, Unit::Count));
        let series = sink.add_series(Series {
            name: "precise accesses".to_owned(),
            metrics: metrics.into(),
            spans: false,
        });
        let description =
            Vec::from_iter(names.into_iter().chain(has_spe.then(|| "SPE".to_owned()))).join(", ");
        Ok(Some(Self { events, spe, series, description }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perf::trees;

    #[test]
    fn a_load_gets_the_leader_that_its_own_kind_of_core_lists() {
        let tree = trees::tree(&[
            ("cpu_core/type", "4"),
            ("cpu_core/format/event", "config:0-7"),
            ("cpu_core/format/umask", "config:8-15"),
            ("cpu_core/events/mem-loads-aux", "event=0x03,umask=0x82"),
            ("cpu_atom/type", "10"),
        ]);
        let catalog = trees::catalog(&tree);
        let leader = |kind| leader_for(&catalog, &PerfEvent::new(crate::perf::counting_attr(kind, 0x1cd)));
        assert_eq!([4, 10].map(|kind| leader(kind).map(|leader| leader.attr.config)), [Some(0x8203), None]);
    }

    #[test]
    fn each_vendor_gets_the_events_that_it_lists() {
        let offered_by = |tree: tempfile::TempDir| offered(&Pmus::read(tree.path()));
        assert_eq!(offered_by(trees::skylake()), [format!("cpu{LOADS}")]);
        let amd =
            trees::tree(&[("cpu/type", "4"), ("ibs_op/type", "11"), ("ibs_op/format/cnt_ctl", "config:19")]);
        assert_eq!(offered_by(amd), ["ibs_op/cnt_ctl=0,period=2000000/"]);
        assert!(offered_by(trees::tree(&[("software/type", "1")])).is_empty());
    }
}
