//! Samples every CPU, and labels each sample with its cgroup and the interrupt that it fell in.

use anyhow::Result;
use farprof_capture::TaskEvent;
use farprof_capture::perf::{Body, Record};
use farprof_wire::ThreadId;
use farprof_wire::collector::Subject;
use farprof_wire::system::{CGROUP, INTERRUPT};
use rustc_hash::FxHashMap;

use super::interrupts::Interrupts;
use super::locks::Locks;
use super::{ROUND, cgroup_of};
use crate::cpu_time::cpu_clock::CpuClock;
use crate::perf::EventId;
use crate::sink::Sink;
use crate::source::{Context, End, MethodPart, Setup, Source};

pub struct Sampled {
    clock: CpuClock,
    interrupts: Option<Interrupts>,
    locks: Option<Locks>,
    /// Each process's, and when that was read. A process can be moved at any time.
    cgroups: FxHashMap<u32, (Option<String>, u64)>,
    round_began: u64,
}

impl Sampled {
    pub fn start(machine: ThreadId, setup: &mut Setup) -> Result<Self> {
        let clock = CpuClock::new(setup)?;
        let (interrupts, locks) = (Interrupts::new(machine, setup), Locks::new(machine, setup));
        match (&interrupts, &locks) {
            (None, _) => setup.sink.explain(
                "Single interrupts and kernel locks are not timed: that needs root, and a kernel with tracepoints.".into(),
            ),
            (_, None) => setup.sink.explain("Kernel locks are not timed: that needs Linux 5.19.".into()),
            _ => {}
        }
        // Opened first, the events are those of every CPU, whatever the subject.
        setup.perf.follow(&Subject::System, &[], setup.sink)?;
        Ok(Self { clock, interrupts, locks, cgroups: FxHashMap::default(), round_began: 0 })
    }

    pub fn times_interrupts(&self) -> bool {
        self.interrupts.is_some()
    }

    /// One that has ended keeps what was last read.
    fn cgroup(&mut self, pid: u32, time: u64, sink: &Sink) -> Option<String> {
        let (cgroup, good_until) = self.cgroups.entry(pid).or_default();
        if time >= *good_until {
            (*cgroup, *good_until) = (cgroup_of(pid).or(cgroup.take()), sink.now() + ROUND);
        }
        cgroup.clone()
    }

    fn end_round(&mut self, sink: &mut Sink) {
        let now = sink.now();
        let time = std::mem::replace(&mut self.round_began, now).midpoint(now);
        self.interrupts.iter_mut().for_each(|interrupts| interrupts.write(time, sink));
        self.locks.iter_mut().for_each(|locks| locks.write(time, sink));
    }
}

impl Source for Sampled {
    fn method(&self) -> Option<MethodPart> {
        let mut method = self.clock.method();
        method.description += ", on every CPU";
        Some(method)
    }

    fn deadline(&self) -> u64 {
        self.round_began + ROUND
    }

    fn record(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        let at = record.at;
        match (&record.body, event) {
            (Body::Sample(sample), Some(event)) if self.clock.events().contains(&event) => {
                let interrupt = self.interrupts.as_ref().and_then(|interrupts| interrupts.soft_on(at.cpu));
                let labels = [(CGROUP, self.cgroup(at.pid, at.time, sink)), (INTERRUPT, interrupt)];
                let labels = labels.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
                let labels = sink.labels(&labels.collect::<Vec<_>>());
                self.clock.write(sample, at, labels, sink);
            }
            (Body::Sample(sample), Some(event)) => {
                self.interrupts.iter_mut().for_each(|interrupts| interrupts.take(event, sample.raw, at));
                self.locks.iter_mut().for_each(|locks| locks.take(event, sample, at, sink));
            }
            // A short process is gone by the time of its samples, but these records come at once.
            (Body::Task(TaskEvent::Fork { pid, parent_pid, .. }), _) if pid != parent_pid => {
                let cgroup = cgroup_of(*pid).or_else(|| self.cgroup(*parent_pid, at.time, sink));
                self.cgroups.insert(*pid, (cgroup, 0));
            }
            (Body::Task(TaskEvent::Name { pid, exec: true, .. }), _) => _ = self.cgroup(*pid, u64::MAX, sink),
            (Body::Lost(_), _) => {
                self.interrupts.iter_mut().for_each(Interrupts::forget_open);
                self.locks.iter_mut().for_each(Locks::forget_open);
            }
            _ => {}
        }
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        if cx.sink.now() >= self.deadline() {
            self.end_round(cx.sink);
        }
    }

    fn set_paused(&mut self, _paused: bool, cx: &mut Context) {
        self.end_round(cx.sink);
        self.interrupts.iter_mut().for_each(Interrupts::forget_open);
        self.locks.iter_mut().for_each(Locks::forget_open);
    }

    fn tick(&mut self, cx: &mut Context) {
        self.cgroups.retain(|pid, _| cx.sink.tasks().space(*pid).is_some());
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.end_round(cx.sink);
    }
}
