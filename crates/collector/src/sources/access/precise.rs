//! The processor's own samples of accesses, which have their exact addresses, latencies and cache levels.

use anyhow::{Context, Result, anyhow};
use farprof_capture::perf::fields;
use farprof_wire::access::{ACCESS_COUNT, ACCESS_LATENCY, SHARED_COUNT};
use farprof_wire::{Metric, Series, SeriesId, Unit};

use crate::perf::catalog::Catalog;
use crate::perf::pmu::Pmus;
use crate::perf::{EventId, PerfEvent};
use crate::sink::Sink;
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
const STORES: &str = "/mem-stores,period=1000003/pp";
/// For an event that the user names without one.
const DEFAULT_PERIOD: u64 = 100_003;
const EXPECTED_RATE: u32 = 1000;

pub struct Precise {
    pub events: Vec<EventId>,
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

fn open(catalog: &Catalog, name: &str, sink: &mut Sink) -> Result<Vec<PerfEvent>> {
    let mut chosen = catalog.choose(name)?;
    for part in &mut chosen.parts {
        part.attr.sample_period = chosen.period.unwrap_or(DEFAULT_PERIOD);
        part.fields = fields::ADDR | fields::WEIGHT | fields::DATA_SRC;
        part.attr.sample_type = part.fields;
        // From Sapphire Rapids on, the kernel gives the level of a load only in a group behind `mem-loads-aux`.
        if catalog.try_open(part).is_err_and(|error| error.raw_os_error() == Some(libc::ENODATA)) {
            part.fields &= !fields::DATA_SRC;
            part.attr.sample_type = part.fields;
            sink.explain("This processor's loads have no memory-level here. `perf mem record` and `farprof import` give it.".to_owned());
        }
        catalog.try_open(part).map_err(|error| anyhow!(catalog.cause(&error)))?;
    }
    Ok(chosen.parts)
}

impl Precise {
    /// `None` unless a knob asks for them.
    pub fn start(Setup { plan, perf, sink, .. }: &mut Setup) -> Result<Option<Self>> {
        if !plan.knobs.precise && plan.knobs.events.is_empty() {
            return Ok(None);
        }
        let catalog = Catalog::of_this_machine(perf.capabilities()?);
        let names =
            if plan.knobs.events.is_empty() { offered(&catalog.pmus) } else { plan.knobs.events.clone() };
        anyhow::ensure!(
            !names.is_empty(),
            "the target has neither PEBS nor IBS, as most virtual machines have not\n\
             Leave out the knob `precise`: memory-access needs no PMU."
        );
        let mut events = Vec::new();
        for name in &names {
            let parts = open(&catalog, name, sink).with_context(|| format!("cannot sample {name}"))?;
            events.extend(parts.into_iter().map(|part| perf.add(part)));
            perf.expect_samples(EXPECTED_RATE);
        }
        let metrics = [ACCESS_LATENCY, ACCESS_COUNT, SHARED_COUNT].map(|name| Metric::new(name, Unit::Count));
        let series = sink.add_series(Series {
            name: "precise accesses".to_owned(),
            metrics: metrics.into(),
            spans: false,
        });
        Ok(Some(Self { events, series, description: names.join(", ") }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perf::trees;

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
