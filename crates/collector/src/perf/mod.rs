//! The perf events of a run. All sources share one stream of records, so that each task event is
//! applied once, and in order with every sample.
//!
//! A source adds its events during set-up, and gets their records from the loop.

pub mod capabilities;
pub mod catalog;
mod decoder;
mod event;
mod follow;
mod generic;
mod late;
mod per_cpu;
pub mod pmu;
mod private_execs;
#[cfg(feature = "replay")]
pub mod replay;
mod rings;
mod stream;
pub mod timer_period;
#[cfg(test)]
pub mod trees;
mod unmarked_execs;

use std::os::fd::BorrowedFd;

use anyhow::Result;
use farprof_capture::perf::Record;
use farprof_sys::perf::Counts;
use farprof_wire::collector::Subject;

pub use self::capabilities::{PerfCapabilities, PerfRefused, checked_frequency, counting_attr, idle_attr};
pub use self::event::{EventId, PerfEvent, WHOLE_SHARE, scale_of};
pub use self::follow::keep_apart;
pub use self::rings::{SideRing, ThreadRing};
use self::stream::StreamPlan;
pub use self::stream::{GAP_BEGINS, PerfStream};
use crate::sink::Sink;
use farprof_sys::clock;

pub struct Perf {
    capabilities: Result<PerfCapabilities, PerfRefused>,
    plan: StreamPlan,
    /// Whether the loop opens the events on the whole subject. If not, a source picks processes.
    follows_subject: bool,
    stream: Option<PerfStream>,
    drained_until: u64,
}

impl Perf {
    pub fn new(capabilities: Result<PerfCapabilities, PerfRefused>, cpus: Vec<u32>, paused: bool) -> Self {
        let plan = StreamPlan { cpus, paused, ..StreamPlan::default() };
        Self { capabilities, plan, follows_subject: false, stream: None, drained_until: 0 }
    }

    pub fn capabilities(&self) -> Result<PerfCapabilities, PerfRefused> {
        self.capabilities.clone()
    }

    /// Adds an event that the loop opens on the whole subject.
    pub fn add(&mut self, event: PerfEvent) -> EventId {
        self.follows_subject = true;
        self.add_on_demand(event)
    }

    /// Adds an event that costs nothing until a source calls [`Self::follow`].
    pub fn add_on_demand(&mut self, event: PerfEvent) -> EventId {
        self.plan.events.push(event);
        EventId(self.plan.events.len() - 1)
    }

    /// Adds a ring to each CPU, and returns its number for [`PerfEvent::side_ring`].
    pub fn add_side_ring(&mut self, ring: SideRing) -> usize {
        self.plan.side_rings.push(ring);
        self.plan.side_rings.len() - 1
    }

    /// Makes room in the rings for this many more samples a second on a busy CPU.
    pub fn expect_samples(&mut self, rate: u32) {
        self.plan.rate += rate;
    }

    /// Opens the events on `subject`, unless they are open, and on the running processes `pids`.
    pub fn follow(&mut self, subject: &Subject, pids: &[u32], sink: &mut Sink) -> Result<()> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            None => self.stream.insert(PerfStream::open(self.capabilities()?, &self.plan, subject, sink)?),
        };
        stream.attach(pids, sink)
    }

    /// `None` until the events are open.
    pub fn stream(&mut self) -> Option<&mut PerfStream> {
        self.stream.as_mut()
    }

    /// A time up to which every record that was not lost has been handed out.
    pub fn drained_until(&self) -> u64 {
        self.drained_until
    }

    /// Turns an event off, or on again. Returns the CPU time that it took, which grows with threads times CPUs.
    pub fn set_muted(&mut self, event: EventId, muted: bool) -> u64 {
        let before = clock::own_thread_cpu();
        if let Some(stream) = &mut self.stream {
            stream.set_muted(event, muted);
        }
        clock::own_thread_cpu() - before
    }

    /// Whether a thread of the subject has no events, for want of descriptors.
    pub fn leaves_out(&self, tid: u32) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.leaves_out(tid))
    }

    /// What an event has counted, wherever it is open.
    pub fn counts(&self, event: EventId) -> Counts {
        self.stream.as_ref().map(|stream| stream.counts(event)).unwrap_or_default()
    }

    /// What an event has counted in the subject. `None` if that is not known.
    pub fn task_counts(&self, event: EventId) -> Option<Counts> {
        self.stream.as_ref()?.task_counts(event)
    }
}

/// The life cycle, which only the loop drives.
impl Perf {
    pub fn open_planned(&mut self, subject: &Subject, sink: &mut Sink) -> Result<()> {
        if self.follows_subject { self.follow(subject, &[], sink) } else { Ok(()) }
    }

    pub fn attach_planned(&mut self, pids: &[u32], sink: &mut Sink) -> Result<()> {
        match &mut self.stream {
            Some(stream) if self.follows_subject => stream.attach(pids, sink),
            _ => Ok(()),
        }
    }

    /// The rings of task records, and those of samples, that may wake the loop now.
    pub fn descriptors(&self, now: u64) -> [Vec<BorrowedFd<'_>>; 2] {
        self.stream.as_ref().map(|stream| stream.descriptors(now)).unwrap_or_default()
    }

    pub fn deadline(&self, now: u64, sink: &Sink) -> u64 {
        self.stream.as_ref().map_or(u64::MAX, |stream| stream.deadline(now, sink))
    }

    /// Takes note of which of the two groups of [`Self::descriptors`] woke the loop.
    pub fn woken(&mut self, readable: [bool; 2], now: u64) {
        if let Some(stream) = &mut self.stream {
            stream.woken(readable, now);
        }
    }

    /// Returns [`Self::drained_until`].
    pub fn drain(
        &mut self,
        sink: &mut Sink,
        take: &mut dyn FnMut(&Record, Option<EventId>, &mut Sink),
    ) -> u64 {
        self.drained_until = sink.now();
        if let Some(stream) = &mut self.stream {
            stream.drain(sink, take);
        }
        self.drained_until
    }

    /// Call it after the drain of each turn, which `began` then.
    pub fn end_turn(&mut self, began: u64, sink: &mut Sink) {
        if let Some(stream) = &mut self.stream {
            stream.end_turn(began, sink);
        }
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.plan.paused = paused;
        if let Some(stream) = &mut self.stream {
            stream.set_paused(paused);
        }
    }

    pub fn tick(&mut self) {
        if let Some(stream) = &mut self.stream {
            stream.tick();
        }
    }

    pub fn count_last_losses(&self, sink: &mut Sink) {
        if let Some(stream) = &self.stream {
            stream.count_last_losses(sink);
        }
    }
}
