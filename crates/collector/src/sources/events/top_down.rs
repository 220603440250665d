//! `uarch-exploration`: counts the groups of events that the host chose, and samples those that it asked for.
//!
//! Nothing is scaled here. Counts go out with the time for which each counter ran.

use anyhow::{Context as _, Result, bail};
use farprof_capture::perf::{Body, Record};
use farprof_sys::perf::{Attr, Event, Watch};
use farprof_wire::collector::Subject;
use farprof_wire::uarch::{EVENT, Reading, SLOTS, Tree, TreeCounter, sampled_events};
use farprof_wire::{Method, Series, SeriesId};
use rustc_hash::FxHashMap;

use super::choice::{Planned, Weighing};
use super::tally::{Part, Tally};
use crate::budget::overhead::Chore;
use crate::perf::catalog::Catalog;
use crate::perf::pmu::Pmu;
use crate::perf::{EventId, PerfEvent, WHOLE_SHARE, counting_attr, idle_attr};
use crate::sink::{Row, Sink};
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};
use crate::{MILLISECOND, SECOND};

/// Errors are worked out from how readings differ, so even a short run needs a few dozen.
const READINGS_IN_A_DOUBLING: u64 = 24;
const MIN_INTERVAL: u64 = 25 * MILLISECOND;
/// The host's periods give about this many samples on a busy CPU for each of `--frequency`.
const SAMPLES_A_HERTZ: u32 = 4;

pub struct TopDown {
    /// Of each of the tree's counters. `None` for one that the kernel refused.
    events: Vec<Option<EventId>>,
    /// The name and period of each sampled event, other than that of `slots`.
    sampled: FxHashMap<usize, (String, u64)>,
    series: SeriesId,
    slots: Tally,
    slots_per_count: u64,
    /// Times the subject on the tree's kind of core.
    clock: EventId,
    /// Since the start.
    totals: Reading,
    next_reading: u64,
    whole_system: bool,
    leaves_out_children: bool,
    main_process: Option<u32>,
    description: String,
}

impl TopDown {
    pub fn start(Setup { plan, subject, sink, perf, .. }: &mut Setup) -> Result<Self> {
        let catalog = Catalog::of_this_machine(perf.capabilities()?);
        let tree = plan.encodings.tree.as_ref().context("the host sent no top-down tree")?;
        let pmu = catalog.pmus.named(&tree.pmu).context("the host named a PMU that is not here")?;
        let parts = accepted(tree, pmu, &catalog, plan.cpus.is_empty(), sink)?;
        let slots_part = parts.first().cloned().flatten().context("the tree has no counters")?;
        let events: Vec<_> = parts.into_iter().map(|part| part.map(|part| perf.add(part))).collect();
        let clock =
            perf.add(PerfEvent { cpus: pmu.cpus.clone(), stack: false, ..PerfEvent::new(idle_attr()) });
        perf.expect_samples(plan.frequency.unwrap_or(1000) * SAMPLES_A_HERTZ);

        let slots_per_count = u64::from(tree.slots_per_count);
        let weighing = Weighing::Fixed(tree.counters[0].period.unwrap_or(0) * slots_per_count);
        let planned = Planned { name: SLOTS.to_owned(), parts: vec![slots_part], weighing };
        let slots =
            Tally::new(&planned, events[0].iter().map(|event| Part::new(*event, None)).collect(), sink);
        let others = tree.counters.iter().zip(&events).skip(1);
        let sampled = others
            .filter_map(|(counter, event)| Some(((*event)?.0, (counter.event.clone(), counter.period?))))
            .collect();
        let series =
            Series { name: "top-down events".to_owned(), metrics: vec![sampled_events()], spans: false };
        plan.encodings.notes.iter().for_each(|note| sink.note(note.clone()));
        sink.run_record(farprof_wire::Record::TopDown(Box::new(tree.clone())));
        Ok(Self {
            totals: Reading {
                ran_ns: vec![0; events.len()],
                counts: vec![0; events.len()],
                ..Reading::default()
            },
            description: format!(
                "{} counters in {} groups on {}, {}",
                events.len(),
                tree.counters.chunk_by(|a, b| a.group == b.group).count(),
                tree.processor,
                if catalog.capabilities.kernel { "user and kernel mode" } else { Method::USER_MODE_ONLY }
            ),
            events,
            sampled,
            series: sink.add_series(series),
            slots,
            slots_per_count,
            clock,
            next_reading: MIN_INTERVAL,
            whole_system: **subject == Subject::System,
            leaves_out_children: plan.leaves_out_children,
            main_process: subject.launched(),
        })
    }

    fn read(&mut self, Context { sink, perf, .. }: &mut Context) {
        let rise = |total: &mut u64, now: u64| now.saturating_sub(std::mem::replace(total, now.max(*total)));
        let time = sink.now();
        let passed_ns = rise(&mut self.totals.passed_ns, perf.counts(self.clock).running_ns);
        let mut reading = Reading { time, passed_ns, ..Reading::default() };
        for (place, event) in self.events.iter().enumerate() {
            let counts = event.map(|event| perf.counts(event)).unwrap_or_default();
            reading.ran_ns.push(rise(&mut self.totals.ran_ns[place], counts.running_ns));
            reading.counts.push(rise(&mut self.totals.counts[place], counts.value));
        }
        if self.leaves_out_children || !self.whole_system && perf.task_counts(self.clock).is_none() {
            reading.counts.clear();
        }
        if reading.passed_ns > 0 || reading.ran_ns.iter().any(|ran| *ran > 0) {
            sink.segment_record(farprof_wire::Record::Counted(reading));
        }
        let interval = (time / READINGS_IN_A_DOUBLING).clamp(MIN_INTERVAL, SECOND);
        self.next_reading = time + interval.max(Chore::COUNTERS.interval_after(sink.now() - time));
    }

    fn settle_slots(&mut self, is_end: bool, cx: &mut Context) {
        let counted = self.events[0].and_then(|event| cx.perf.task_counts(event));
        let slots =
            counted.filter(|_| !self.leaves_out_children).map(|counts| counts.value * self.slots_per_count);
        cx.drain(self);
        self.slots.settle(slots.zip(self.main_process), is_end, cx.sink);
    }
}

fn attr_of(counter: &TreeCounter, pmu: &Pmu) -> Attr {
    let mut attr = counting_attr(pmu.kind, counter.config[0]);
    (attr.config1, attr.sample_period) = (counter.config[1], counter.period.unwrap_or(0));
    attr
}

/// Tries each group. An event that the kernel refuses is left out, so that it costs only the nodes that need it.
fn accepted(
    tree: &Tree,
    pmu: &Pmu,
    catalog: &Catalog,
    on_all_cpus: bool,
    sink: &mut Sink,
) -> Result<Vec<Option<PerfEvent>>> {
    let cpu = pmu.cpus.as_ref().and_then(|cpus| cpus.first().copied());
    let (mut parts, mut refused, mut cause) = (Vec::new(), Vec::new(), String::new());
    for group in tree.counters.chunk_by(|a, b| a.group == b.group) {
        let mut open = Vec::<Event>::new();
        for counter in group {
            let mut attr = attr_of(counter, pmu);
            attr.set_pinned((counter.is_pinned && open.is_empty()).into());
            let part = PerfEvent {
                cpus: pmu.cpus.clone(),
                stack: counter.period.is_some(),
                follows: !open.is_empty(),
                is_only_counted: on_all_cpus && group.iter().all(|counter| counter.period.is_none()),
                ..PerfEvent::new(attr)
            };
            catalog.capabilities.limit(&mut attr);
            attr.set_disabled(open.is_empty().into());
            match Event::open_in_group(&attr, Watch::ThisThread, cpu, open.first()) {
                Ok(event) => {
                    open.push(event);
                    parts.push(Some(part));
                }
                Err(error) if parts.is_empty() => bail!(
                    "cannot sample {}: {}\n`farprof collect memory-access` needs no counters.",
                    counter.event,
                    catalog.cause(&error)
                ),
                Err(error) => {
                    cause = catalog.cause(&error);
                    refused.push(&*counter.event);
                    parts.push(None);
                }
            }
        }
    }
    if !refused.is_empty() {
        sink.explain(format!("Some nodes have no figure, for want of {}: {cause}.", refused.join(", ")));
    }
    Ok(parts)
}

impl Source for TopDown {
    fn method(&self) -> Option<MethodPart> {
        let metric = Some((Rank::Main, SLOTS.to_owned()));
        Some(MethodPart { name: "top-down", description: self.description.clone(), metric })
    }

    fn attach(&mut self, pids: &[u32], _cx: &mut Context) -> Result<()> {
        self.main_process = self.main_process.or(pids.first().copied());
        Ok(())
    }

    fn deadline(&self) -> u64 {
        self.next_reading
    }

    fn record(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        self.slots.take(record, event, sink);
        if let Body::Sample(sample) = &record.body
            && let Some((name, period)) = event.and_then(|event| self.sampled.get(&event.0))
        {
            let labels = sink.labels_at(record.at, Some((EVENT, name.clone())));
            sink.write_periodic(Row::new(self.series, record.at, labels, &[*period]), sample, |sum| {
                [sum, 0, 0]
            });
        }
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        if cx.sink.now() >= self.next_reading {
            self.read(cx);
        }
    }

    fn tick(&mut self, cx: &mut Context) {
        self.settle_slots(false, cx);
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.read(cx);
        self.settle_slots(true, cx);
        let share = self.totals.ran_ns[0] as f64 / self.totals.passed_ns as f64;
        if share < WHOLE_SHARE {
            cx.sink.warn(format!(
                "slots had a counter for only {:.0}% of the time, so its totals are too low. Stop what else uses the counters.",
                100.0 * share
            ));
        }
    }
}
