//! `hw-events`: samples any events by stack, each as a metric under the name that the user typed.

pub mod catalog;
mod choice;
mod generic;
pub mod pmu;
mod tally;
#[cfg(test)]
pub mod trees;

use std::os::fd::BorrowedFd;

use anyhow::Result;
use farprof_capture::perf::{Record, SampleScratch};
use farprof_wire::Method;
use farprof_wire::collector::{Plan, Subject};

use self::catalog::Catalog;
use self::choice::{Planned, Weighing};
pub use self::tally::scale_of;
use self::tally::{Part, Tally};
use super::feed::{Abilities, Feed, FeedEvent, FeedPlan, idle_attr};
use super::recording::Recording;
use super::{MILLISECOND, Sampler};

/// Each event's share of a counter is read this often, and more often at first.
const MAX_RESCALE_INTERVAL: u64 = 250 * MILLISECOND;

pub struct HwEvents {
    feed: Feed,
    tallies: Tallies,
    method: Method,
    /// The process that is charged with events that no sample saw.
    main_process: Option<u32>,
    next_rescale: u64,
}

struct Tallies {
    all: Vec<Tally>,
    scratch: SampleScratch,
}

impl Tallies {
    fn take(&mut self, record: &Record, event: Option<usize>, recording: &mut Recording) {
        self.all.iter_mut().for_each(|tally| tally.take(record, event, &mut self.scratch, recording));
    }
}

impl HwEvents {
    pub fn start(plan: &Plan, subject: &Subject, recording: &mut Recording) -> Result<Self> {
        let abilities = Abilities::probe()?;
        let (planned, frequency) = choice::events(plan, &Catalog::of_this_machine(abilities), recording)?;
        let (mut events, mut clocks, mut all) = (Vec::new(), Vec::new(), Vec::new());
        for planned in &planned {
            let mut parts = Vec::new();
            for part in &planned.parts {
                let clock = planned.is_hardware().then(|| clock_on(&part.cpus, &mut events, &mut clocks));
                parts.push(Part::new(events.len(), clock));
                events.push(part.clone());
            }
            all.push(Tally::new(planned, parts, recording));
        }
        // A software event's period starts at 1, so its samples come in bursts.
        let rate = frequency * (planned.len() as u32 + 2);
        let feed = FeedPlan { abilities, events, rate, side_rings: Vec::new() };
        let feed = Feed::open(feed, plan, subject, recording)?;
        for event in
            planned.iter().filter(|event| matches!(event.weighing, Weighing::Switches | Weighing::Migrations))
        {
            recording.explain(format!(
                "{} are counted by thread, under [unsampled]: this user may not sample the kernel, where they \
                 happen. Add --sudo for their stacks.",
                event.name
            ));
        }
        Ok(Self {
            feed,
            tallies: Tallies { all, scratch: SampleScratch::default() },
            method: describe(&planned, frequency, &abilities),
            main_process: if let Subject::Launched { pid } = *subject { Some(pid) } else { None },
            next_rescale: 0,
        })
    }

    fn settle(&mut self, is_end: bool, recording: &mut Recording) {
        // Counts first, so that every sample of what they hold is then in a ring.
        let counted: Vec<_> = self
            .tallies
            .all
            .iter()
            .map(|tally| tally.counted(|event| self.feed.task_counts(event)))
            .collect();
        self.feed.drain(recording, |record, event, recording| self.tallies.take(record, event, recording));
        for (tally, counted) in self.tallies.all.iter_mut().zip(counted) {
            tally.settle(counted.zip(self.main_process), is_end, recording);
        }
    }
}

/// The place of an event that only times the subject on `cpus`. An event on one CPU is "enabled"
/// wherever its thread runs, so its own times do not tell its share of a counter.
fn clock_on(cpus: &Option<Vec<u32>>, events: &mut Vec<FeedEvent>, clocks: &mut Vec<usize>) -> usize {
    clocks.iter().copied().find(|clock| events[*clock].cpus == *cpus).unwrap_or_else(|| {
        clocks.push(events.len());
        events.push(FeedEvent { cpus: cpus.clone(), stack: false, ..FeedEvent::new(idle_attr()) });
        events.len() - 1
    })
}

fn describe(events: &[Planned], frequency: u32, abilities: &Abilities) -> Method {
    let described =
        |event: &Planned| format!("{}{}", event.name, if event.is_precise() { " (precise)" } else { "" });
    let names = events.iter().map(described).collect::<Vec<_>>().join(", ");
    let has_own_periods = events.iter().all(|event| event.name.contains("period="));
    let rate = if has_own_periods { String::new() } else { format!(" at up to about {frequency} Hz") };
    let modes = if abilities.kernel { "user and kernel mode" } else { "user mode only" };
    Method {
        name: "events".to_owned(),
        description: format!("{names}{rate}, {modes}"),
        default_metric: events[0].name.clone(),
    }
}

impl Sampler for HwEvents {
    fn method(&self) -> Method {
        self.method.clone()
    }

    fn attach(&mut self, pids: &[u32], recording: &mut Recording) -> Result<()> {
        self.main_process = self.main_process.or(pids.first().copied());
        self.feed.attach(pids, recording)
    }

    fn turn(&mut self, recording: &mut Recording, control: BorrowedFd, deadline: u64) -> Result<bool> {
        let now = recording.now();
        if now >= self.next_rescale {
            self.tallies.all.iter_mut().for_each(|tally| tally.rescale(|event| self.feed.counts(event)));
            self.next_rescale = now + (now / 4).min(MAX_RESCALE_INTERVAL);
        }
        let take =
            |record: &Record, event, recording: &mut Recording| self.tallies.take(record, event, recording);
        self.feed.turn(recording, control, deadline, take)
    }

    fn set_paused(&mut self, paused: bool, _: &mut Recording) {
        self.feed.set_paused(paused);
    }

    fn tick(&mut self, recording: &mut Recording) {
        self.settle(false, recording);
        self.feed.tick();
    }

    fn finish(&mut self, recording: &mut Recording, _: Option<u64>) {
        self.feed.set_paused(true);
        self.settle(true, recording);
        self.feed.count_last_losses(recording);
        for tally in &self.tallies.all {
            match tally.share(|event| self.feed.counts(event)) {
                Some(0.0) => recording.warn(format!(
                    "{} was not counted: it never got a counter. Name fewer events, or stop what else uses them.",
                    tally.name
                )),
                Some(share) => recording.explain(format!(
                    "{} had a counter for {:.0}% of the time, and is scaled up. Fewer events share less.",
                    tally.name,
                    100.0 * share
                )),
                None => {}
            }
        }
    }
}
