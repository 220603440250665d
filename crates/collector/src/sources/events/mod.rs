//! `hw-events`: samples any events by stack, each as a metric under the name that the user typed.

mod choice;
mod tally;
mod top_down;

use anyhow::Result;
use farprof_capture::perf::Record;
use farprof_wire::Method;

use self::choice::{Planned, Weighing};
use self::tally::{Part, Tally};
pub use self::top_down::TopDown;
use crate::MILLISECOND;
use crate::perf::catalog::Catalog;
use crate::perf::{EventId, Perf, PerfCapabilities, PerfEvent, idle_attr};
use crate::sink::Sink;
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};

/// Each event's share of a counter is read this often, and more often at first.
const MAX_RESCALE_INTERVAL: u64 = 250 * MILLISECOND;

pub struct HwEvents {
    tallies: Vec<Tally>,
    description: String,
    /// The process that is charged with events that no sample saw.
    main_process: Option<u32>,
    next_rescale: u64,
}

impl HwEvents {
    pub fn start(Setup { plan, subject, sink, perf, .. }: &mut Setup) -> Result<Self> {
        let capabilities = perf.capabilities()?;
        let (planned, frequency) = choice::events(plan, &Catalog::of_this_machine(capabilities), sink)?;
        let (mut clocks, mut tallies) = (Vec::new(), Vec::new());
        for planned in &planned {
            let mut parts = Vec::new();
            for part in &planned.parts {
                let clock = planned.is_hardware().then(|| clock_on(&part.cpus, &mut clocks, perf));
                parts.push(Part::new(perf.add(part.clone()), clock));
            }
            tallies.push(Tally::new(planned, parts, sink));
        }
        // A software event's period starts at 1, so its samples come in bursts.
        perf.expect_samples(frequency * (planned.len() as u32 + 2));
        for event in
            planned.iter().filter(|event| matches!(event.weighing, Weighing::Switches | Weighing::Migrations))
        {
            sink.explain(format!(
                "{} are counted by thread, under [unsampled]: this user may not sample the kernel, where they \
                 happen. Add --sudo for their stacks.",
                event.name
            ));
        }
        let description = describe(&planned, frequency, &capabilities);
        Ok(Self { tallies, description, main_process: subject.launched(), next_rescale: 0 })
    }

    fn settle(&mut self, is_end: bool, cx: &mut Context) {
        // Counts first, so that every sample of what they hold is then in a ring.
        let counted: Vec<_> =
            self.tallies.iter().map(|tally| tally.counted(|event| cx.perf.task_counts(event))).collect();
        cx.drain(self);
        for (tally, counted) in self.tallies.iter_mut().zip(counted) {
            tally.settle(counted.zip(self.main_process), is_end, cx.sink);
        }
    }
}

/// An event that only times the subject on `cpus`. An event on one CPU is "enabled" wherever its
/// thread runs, so its own times do not tell its share of a counter.
fn clock_on(
    cpus: &Option<Vec<u32>>,
    clocks: &mut Vec<(Option<Vec<u32>>, EventId)>,
    perf: &mut Perf,
) -> EventId {
    if let Some((_, clock)) = clocks.iter().find(|(own, _)| own == cpus) {
        return *clock;
    }
    let clock = perf.add(PerfEvent { cpus: cpus.clone(), stack: false, ..PerfEvent::new(idle_attr()) });
    clocks.push((cpus.clone(), clock));
    clock
}

fn describe(events: &[Planned], frequency: u32, capabilities: &PerfCapabilities) -> String {
    let described =
        |event: &Planned| format!("{}{}", event.name, if event.is_precise() { " (precise)" } else { "" });
    let names = events.iter().map(described).collect::<Vec<_>>().join(", ");
    let has_own_periods = events.iter().all(|event| event.name.contains("period="));
    let rate = if has_own_periods { String::new() } else { format!(" at up to about {frequency} Hz") };
    let modes = if capabilities.kernel { "user and kernel mode" } else { Method::USER_MODE_ONLY };
    format!("{names}{rate}, {modes}")
}

impl Source for HwEvents {
    fn method(&self) -> Option<MethodPart> {
        let metric = Some((Rank::Main, self.tallies[0].name.clone()));
        Some(MethodPart { name: "events", description: self.description.clone(), metric })
    }

    fn attach(&mut self, pids: &[u32], _cx: &mut Context) -> Result<()> {
        self.main_process = self.main_process.or(pids.first().copied());
        Ok(())
    }

    fn record(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        for tally in &mut self.tallies {
            tally.take(record, event, sink);
        }
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        let now = cx.sink.now();
        if now >= self.next_rescale {
            for tally in &mut self.tallies {
                tally.rescale(|event| cx.perf.counts(event));
            }
            self.next_rescale = now + (now / 4).min(MAX_RESCALE_INTERVAL);
        }
    }

    fn tick(&mut self, cx: &mut Context) {
        self.settle(false, cx);
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.settle(true, cx);
        let Context { sink, perf, .. } = cx;
        for tally in &self.tallies {
            match tally.share(|event| perf.counts(event)) {
                Some(0.0) => sink.warn(format!(
                    "{} was not counted: it never got a counter. Name fewer events, or stop what else uses them.",
                    tally.name
                )),
                Some(share) => sink.explain(format!(
                    "{} had a counter for {:.0}% of the time, and is scaled up. Fewer events share less.",
                    tally.name,
                    100.0 * share
                )),
                None => {}
            }
        }
    }
}
