//! Settles which events to sample and how, by trying them.

use anyhow::{Result, anyhow, bail, ensure};
use farprof_capture::perf::fields;
use farprof_sys::perf::{Attr, abi};

use farprof_wire::collector::Plan;

use crate::SECOND;
use crate::perf::catalog::{BASIC_HARDWARE, Catalog, Chosen, NO_PMU};
use crate::perf::timer_period;
use crate::perf::{PerfEvent, checked_frequency, idle_attr};
use crate::sink::Sink;

const MAX_EVENTS: usize = 32;
const MAX_DEFAULT_FREQUENCY: u32 = 999;
/// Samples a second on a busy CPU, of all events together, unless `--frequency` is given.
const DEFAULT_TOTAL_RATE: u32 = 3000;

/// How a sample's weight is known.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Weighing {
    Fixed(u64),
    /// The sample's period field is for the period that just ended on Arm, and for the next one on most x86
    /// kernels.
    Either,
    /// The sample's period field is for the next period, as with the kernel's software counters.
    Announced,
    /// There are no samples: it happens in the kernel, which we may not sample. Switch records count it.
    Switches,
    Migrations,
}

pub struct Planned {
    pub name: String,
    pub parts: Vec<PerfEvent>,
    pub weighing: Weighing,
}

impl Planned {
    pub fn is_hardware(&self) -> bool {
        !matches!(self.parts[0].attr.type_, abi::PERF_TYPE_SOFTWARE | abi::PERF_TYPE_TRACEPOINT)
    }

    pub fn is_precise(&self) -> bool {
        self.is_hardware() && self.parts[0].attr.precise_ip() > 0
    }

    pub fn is_clock(&self) -> bool {
        is_clock(&self.parts[0].attr) && matches!(self.weighing, Weighing::Fixed(_))
    }
}

fn software_event(attr: &Attr) -> Option<u32> {
    (attr.type_ == abi::PERF_TYPE_SOFTWARE).then_some(attr.config as u32)
}

fn is_clock(attr: &Attr) -> bool {
    matches!(software_event(attr), Some(abi::PERF_COUNT_SW_CPU_CLOCK | abi::PERF_COUNT_SW_TASK_CLOCK))
}

/// The events, and the frequency of those that have no period of their own.
pub fn events(plan: &Plan, catalog: &Catalog, sink: &mut Sink) -> Result<(Vec<Planned>, u32)> {
    let named = &plan.knobs.events;
    let names = if named.is_empty() {
        default_names(catalog, sink)
    } else {
        named.iter().map(String::as_str).collect()
    };
    ensure!(
        (1..=MAX_EVENTS).contains(&names.len()),
        "cannot sample {} events\nName from 1 to {MAX_EVENTS}, as in -k events=cycles,page-faults.",
        names.len()
    );
    let default = (DEFAULT_TOTAL_RATE / names.len() as u32).min(MAX_DEFAULT_FREQUENCY);
    let frequency = checked_frequency(plan.frequency, default)?;
    let mut events = Vec::new();
    for name in names {
        let (event, missed) = choose(name, plan, catalog)
            .and_then(|chosen| settle(name, chosen, frequency, catalog))
            .map_err(|error| anyhow!("cannot sample `{name}`: {error}"))?;
        if missed {
            sink.warn(format!("One kind of core has no {name}, so what ran there is not in that metric."));
        }
        if event.is_precise() {
            sink.explain(format!(
                "{name} has no callers: a precise sample's stack is copied later than its registers, and may have \
                 changed. Name the event without `p` too, to get them."
            ));
        }
        events.push(event);
    }
    Ok((events, frequency))
}

fn default_names(catalog: &Catalog, sink: &mut Sink) -> Vec<&'static str> {
    let works =
        |name: &&str| catalog.choose(name).and_then(|chosen| settle(name, chosen, 1, catalog)).is_ok();
    let mut names = BASIC_HARDWARE.to_vec();
    names.retain(works);
    if names.is_empty() {
        let cause =
            if catalog.pmus.cores().is_empty() { NO_PMU } else { "the target's counters cannot be sampled" };
        sink.explain(format!(
            "Only software events were sampled: {cause}. Choose others, or tracepoints, with -k events=a,b."
        ));
        names.push("cpu-clock");
    }
    names.extend(["page-faults", "context-switches"].into_iter().filter(works));
    names
}

/// A name that the kernel does not know may be a vendor's, which the host has encoded.
fn choose(name: &str, plan: &Plan, catalog: &Catalog) -> Result<Chosen> {
    catalog.choose(name).or_else(|unknown| match plan.encodings.events.iter().find(|event| event.0 == name) {
        Some((_, Ok(spellings))) => {
            let each =
                spellings.iter().map(|spelling| catalog.choose(spelling)).collect::<Result<Vec<_>>>()?;
            let period = each.first().ok_or(unknown)?.period;
            Ok(Chosen { parts: each.into_iter().flat_map(|chosen| chosen.parts).collect(), period })
        }
        Some((_, Err(step))) if !step.is_empty() => bail!("{unknown}\n{step}"),
        None if name.contains(['.', '_'])
            && !name.contains([':', '/'])
            && catalog.pmus.cores().is_empty() =>
        {
            bail!("{unknown}\nA vendor's events need the processor's counters, and {NO_PMU}.")
        }
        _ => Err(unknown),
    })
}

/// Also says whether some kind of core lacks the event.
fn settle(
    name: &str,
    Chosen { parts, period }: Chosen,
    frequency: u32,
    catalog: &Catalog,
) -> Result<(Planned, bool)> {
    let (name, first) = (name.to_owned(), parts[0].attr);
    let by_switches = match software_event(&first).filter(|_| !catalog.capabilities.kernel) {
        Some(abi::PERF_COUNT_SW_CONTEXT_SWITCHES) => Some(Weighing::Switches),
        Some(abi::PERF_COUNT_SW_CPU_MIGRATIONS) => Some(Weighing::Migrations),
        _ => None,
    };
    if let Some(weighing) = by_switches {
        let mut records = PerfEvent { stack: false, ..PerfEvent::new(idle_attr()) };
        records.attr.set_context_switch(1);
        ensure!(catalog.try_open(&records).is_ok(), "this user may not sample the kernel\nAdd --sudo.");
        return Ok((Planned { name, parts: vec![records], weighing }, false));
    }

    ensure!(
        !is_clock(&first) || period.is_none_or(|period| period >= 10_000),
        "the kernel's timers take no period under 10000 ns\nGive a longer one."
    );
    let interval_ns = SECOND / u64::from(frequency);
    let weighing = match period {
        _ if is_clock(&first) => Weighing::Fixed(timer_period::near(period.unwrap_or(interval_ns))),
        Some(period) => Weighing::Fixed(period),
        None if matches!(first.type_, abi::PERF_TYPE_SOFTWARE | abi::PERF_TYPE_TRACEPOINT) => {
            Weighing::Announced
        }
        None => Weighing::Either,
    };
    let mut planned = Planned { name, parts, weighing };
    let is_precise = planned.is_precise();
    ensure!(
        !is_precise || crate::arch::HAS_PRECISE_SAMPLING,
        "the target's counters have no precise sampling\nDrop its `p`."
    );
    // A counter such as cycles is as steady as a timer, and could keep step too.
    let frequency = (SECOND as f64 / timer_period::near(interval_ns) as f64).round() as u64;
    let mut refusal = None;
    planned.parts.retain_mut(|part| {
        if let Weighing::Fixed(period) = weighing {
            // With the PERIOD field too, a software event would take a sample of every occurrence.
            part.attr.sample_period = period;
        } else {
            part.attr.set_freq(1);
            (part.attr.sample_period, part.fields) = (frequency, fields::PERIOD);
        }
        part.stack = !is_precise;
        catalog.fit(part).map_err(|error| refusal = Some(error)).is_ok()
    });
    match refusal {
        Some(error) if planned.parts.is_empty() => bail!(
            "{}\nChoose another event{}, or leave out -k events to sample what this target has.",
            catalog.cause(&error),
            if is_precise { ", drop its `p`" } else { "" }
        ),
        refusal => {
            let is_of_some =
                planned.parts[0].cpus.is_some() && planned.parts.len() < catalog.pmus.cores().len();
            let missed = refusal.is_some() || is_of_some && !planned.name.starts_with("cpu_");
            Ok((planned, missed))
        }
    }
}
