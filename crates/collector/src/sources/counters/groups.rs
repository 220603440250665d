//! Counts events in a subject, with no samples and no rings.

use std::io;

use farprof_log::Logged;
use farprof_sys::perf::{Attr, Counts, Event, Watch};

use crate::perf::PerfEvent;
use crate::perf::catalog::Catalog;
use crate::perf::pmu::{Pmu, Pmus};
use crate::perf::scale_of;

/// The kernel's two sets of top-down events: Intel's since Ice Lake, and before.
pub const TOP_DOWN: [&str; 4] =
    ["topdown-retiring", "topdown-bad-spec", "topdown-fe-bound", "topdown-be-bound"];
pub const SLOT_EVENTS: [&str; 5] = [
    "topdown-total-slots",
    "topdown-slots-issued",
    "topdown-slots-retired",
    "topdown-fetch-bubbles",
    "topdown-recovery-bubbles",
];
pub const ENERGY: [&str; 2] = ["energy-pkg", "energy-ram"];

const PER_CORE_SLOTS: &str =
    "with SMT on, this processor counts pipeline slots for a whole core, and not for one thread";
const TWO_KINDS_OF_CORE: &str =
    "counting it on two kinds of core takes Linux 6.6; `farprof collect hw-events` can sample it";

/// One event on one kind of core.
pub struct Counter {
    pub name: &'static str,
    attr: Attr,
    cpus: Option<Vec<u32>>,
    scale: f64,
    /// Whether it is in the group of the counter before it.
    follows: bool,
    events: Vec<Event>,
}

impl Counter {
    fn of_alias(pmu: &Pmu, name: &'static str, follows: bool) -> Option<Self> {
        let (attr, cpus) = (
            pmu.encode(&[name]).ok_or_log(format_args!("encode the event {name}"))?,
            pmu.cpus.clone().or(pmu.packages.clone()),
        );
        Some(Self { name, attr, cpus, scale: pmu.scale(name), follows, events: Vec::new() })
    }
}

/// Groups each kind of core's top-down events, so that they count over the same time. Every kind of core
/// must have them, since figures from only one would be mistaken for the whole machine's.
fn top_down(pmus: &Pmus) -> Vec<Counter> {
    let group = |pmu: &Pmu| {
        let newer = ["slots"].into_iter().filter(|leader| pmu.has(leader)).chain(TOP_DOWN).collect();
        let names: Vec<_> = if pmu.has(TOP_DOWN[0]) { newer } else { SLOT_EVENTS.to_vec() };
        let counters =
            names.into_iter().enumerate().map(|(place, name)| Counter::of_alias(pmu, name, place > 0));
        counters.collect::<Option<Vec<_>>>()
    };
    let groups: Option<Vec<_>> = pmus.cores().into_iter().map(group).collect();
    groups.into_iter().flatten().flatten().collect()
}

fn energy(pmus: &Pmus) -> Vec<Counter> {
    ENERGY.into_iter().filter_map(|name| Counter::of_alias(pmus.named("power")?, name, false)).collect()
}

#[derive(Default)]
pub struct Counters {
    of_subject: Vec<Counter>,
    of_packages: Vec<Counter>,
    /// Why each event that is missing is.
    refusals: Vec<(&'static str, String)>,
}

impl Counters {
    /// Keeps the generic events of `names`, and the top-down and energy events, that open here.
    pub fn choose(names: &[&'static str], catalog: &Catalog, enabled: bool) -> Self {
        let mut counters = Self::default();
        let generic = names.iter().flat_map(|&name| {
            let parts = catalog.choose(name).into_iter().flat_map(|chosen| chosen.parts);
            parts.map(move |PerfEvent { attr, cpus, .. }| Counter {
                name,
                attr,
                cpus,
                scale: 1.0,
                follows: false,
                events: Vec::new(),
            })
        });
        // The kernel lists these with `any=1` while SMT is on. They then include the sibling thread's work.
        let mut top_down = top_down(&catalog.pmus);
        if catalog.pmus.cores().iter().any(|pmu| pmu.has_term(SLOT_EVENTS[0], "any=1")) {
            top_down.clear();
            counters.refusals.extend(SLOT_EVENTS.map(|name| (name, PER_CORE_SLOTS.to_owned())));
        }
        for mut counter in generic.chain(top_down) {
            catalog.capabilities.limit(&mut counter.attr);
            counters.of_subject.push(counter);
        }
        for group in counters.of_subject.chunk_by(|_, next| next.follows) {
            if let Err(error) = open_group(group, Watch::ThisThread, None, false, false) {
                // The older form of an event follows a thread on the first kind of core only.
                let mut part = PerfEvent { cpus: group[0].cpus.clone(), ..PerfEvent::new(group[0].attr) };
                let has_older_form =
                    catalog.fit(&mut part).is_ok() && part.attr.config != group[0].attr.config;
                let cause = if has_older_form { TWO_KINDS_OF_CORE.to_owned() } else { catalog.cause(&error) };
                counters.refusals.extend(group.iter().map(|counter| (counter.name, cause.clone())));
            }
        }
        // A count from one kind of core alone would pass for the whole.
        let is_refused = |name| counters.refusals.iter().any(|refusal| refusal.0 == name);
        let groups = counters.of_subject.chunk_by(|_, next| next.follows);
        let kept: Vec<bool> = groups
            .flat_map(|group| {
                std::iter::repeat_n(!group.iter().any(|counter| is_refused(counter.name)), group.len())
            })
            .collect();
        counters.of_subject =
            counters.of_subject.into_iter().zip(kept).filter(|pair| pair.1).map(|pair| pair.0).collect();

        for mut counter in energy(&catalog.pmus) {
            counter.attr.set_disabled((!enabled).into());
            let packages = counter.cpus.iter().flatten();
            match packages.map(|cpu| Event::open(&counter.attr, Watch::Everything, Some(*cpu))).collect() {
                Ok(events) => counters.of_packages.push(Counter { events, ..counter }),
                Err(error) => counters.refusals.push((counter.name, catalog.cause(&error))),
            }
        }
        counters
    }

    pub fn has(&self, name: &str) -> bool {
        self.all().any(|counter| counter.name == name && !counter.events.is_empty())
    }

    fn all(&self) -> impl Iterator<Item = &Counter> {
        self.of_subject.iter().chain(&self.of_packages)
    }

    /// Starts on a thread with all that it starts, or on one CPU.
    pub fn watch(&mut self, watch: Watch, cpu: Option<u32>, enabled: bool, at_exec: bool) -> io::Result<()> {
        for group in self.of_subject.chunk_by_mut(|_, next| next.follows) {
            if cpu.zip(group[0].cpus.as_ref()).is_none_or(|(cpu, own)| own.contains(&cpu)) {
                let events = open_group(group, watch, cpu, enabled, at_exec)?;
                for (counter, event) in group.iter_mut().zip(events) {
                    counter.events.push(event);
                }
            }
        }
        Ok(())
    }

    /// Stops counting in the subject, since a count of a part of it would pass for the whole.
    pub fn give_up(&mut self, reason: &str) {
        self.refusals.extend(self.of_subject.drain(..).map(|counter| (counter.name, reason.to_owned())));
    }

    pub fn set_enabled(&self, enabled: bool) {
        for event in self.all().filter(|counter| !counter.follows).flat_map(|counter| &counter.events) {
            let _ = event.set_enabled(enabled);
        }
    }

    /// `None` for an event that the target does not list.
    pub fn read(&self, name: &str, per_cpu: bool) -> Option<Result<f64, String>> {
        if let Some((_, reason)) = self.refusals.iter().find(|refusal| refusal.0 == name) {
            return Some(Err(reason.clone()));
        }
        let read = |counter: &Counter| {
            let counts = counter.events.iter().filter_map(|event| event.counts().ok());
            (counts.fold(Counts::default(), |sum, counts| sum + counts), counter.scale)
        };
        let parts: Vec<_> = self.all().filter(|counter| counter.name == name).map(read).collect();
        let never_ran = || {
            "it never got a counter: the subject did not run, or others such as kernel.nmi_watchdog hold too many"
                .to_owned()
        };
        (!parts.is_empty()).then(|| total(&parts, per_cpu).ok_or_else(never_ran))
    }
}

/// Adds up an event's parts, each with its unit, and scales for the time without a counter.
/// A thread's parts are all enabled for the same time, and take turns as it moves between cores.
fn total(parts: &[(Counts, f64)], per_cpu: bool) -> Option<f64> {
    let enabled = parts.iter().map(|(counts, _)| counts.enabled_ns);
    let enabled = if per_cpu { enabled.sum() } else { enabled.max()? };
    let running: u64 = parts.iter().map(|(counts, _)| counts.running_ns).sum();
    let counted: f64 = parts.iter().map(|(counts, unit)| counts.value as f64 * unit).sum();
    (running > 0).then(|| counted * scale_of(running, enabled))
}

fn open_group(
    group: &[Counter],
    watch: Watch,
    cpu: Option<u32>,
    enabled: bool,
    at_exec: bool,
) -> io::Result<Vec<Event>> {
    let mut events = Vec::new();
    for counter in group {
        let mut attr = counter.attr;
        attr.set_inherit((watch != Watch::Everything).into());
        // Members count whenever their leader does.
        attr.set_disabled((!counter.follows).into());
        attr.set_enable_on_exec((!counter.follows && enabled && at_exec).into());
        events.push(Event::open_in_group(&attr, watch, cpu, events.first())?);
    }
    events[0].set_enabled(enabled && !at_exec)?;
    Ok(events)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perf::trees;

    fn codes(counters: &[Counter]) -> Vec<(u32, u64, bool)> {
        counters.iter().map(|counter| (counter.attr.type_, counter.attr.config, counter.follows)).collect()
    }

    #[test]
    fn slots_lead_the_top_down_group_where_a_core_has_them() {
        let tree = trees::alder_lake();
        let small = [(10, 0xc2, false), (10, 0x73, true), (10, 0x71, true), (10, 0x74, true)];
        let big =
            [(4, 0x400, false), (4, 0x8000, true), (4, 0x8100, true), (4, 0x8200, true), (4, 0x8300, true)];
        assert_eq!(codes(&top_down(&Pmus::read(tree.path()))), [&small[..], &big].concat());
    }

    #[test]
    fn older_top_down_events_and_energy_keep_their_scales() {
        let tree = trees::skylake();
        let pmus = Pmus::read(tree.path());
        assert_eq!(
            top_down(&pmus).iter().map(|counter| counter.scale).collect::<Vec<_>>(),
            [2.0, 1.0, 1.0, 1.0, 2.0]
        );
        let energy = energy(&pmus);
        assert_eq!(codes(&energy), [(23, 2, false)]);
        assert_eq!((energy[0].scale, &energy[0].cpus), (0.5_f64.powi(32), &Some(vec![0, 28])));
    }

    #[test]
    fn time_on_another_kind_of_core_is_not_scaled_for() {
        let part = |value, running_ns| (Counts { value, enabled_ns: 100, running_ns, lost: 0 }, 1.0);
        assert_eq!(total(&[part(700, 70), part(150, 30)], false), Some(850.0));
        assert_eq!(total(&[part(350, 35), part(75, 15)], false), Some(850.0));
        assert_eq!(total(&[part(300, 50), part(100, 50)], true), Some(800.0));
        assert_eq!(total(&[part(0, 0)], false), None);
    }
}
