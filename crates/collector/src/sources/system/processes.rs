//! The CPU time of every process from its clock, which anyone may read. It has no stacks and no CPUs.

use farprof_capture::TaskEvent;
use farprof_sys::{clock, procfs};
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::system::CGROUP;
use farprof_wire::{Frame, SeriesId, ThreadId, UNKNOWN_CPU, Unit};
use rustc_hash::FxHashMap;

use super::counters::busy_time;
use super::{Figure, ROUND, cgroup_of, series};
use crate::MILLISECOND;
use crate::budget::overhead::Chore;
use crate::sink::Sink;
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};

/// The kernel's account of a CPU is in ticks, so it may be this far off its processes' clocks.
const SLACK_A_CPU: u64 = 20 * MILLISECOND;

pub struct ProcessClocks {
    /// The last reading, and the name that the sink has.
    known: FxHashMap<u32, (u64, String)>,
    /// The busy time of all CPUs that has been accounted for.
    accounted: u64,
    slack: u64,
    series: SeriesId,
    frame: Frame,
    machine: ThreadId,
    paused: bool,
    last_round: u64,
    next_round: u64,
}

impl ProcessClocks {
    pub fn start(machine: ThreadId, Setup { sink, paused, .. }: &mut Setup) -> Self {
        let mut clocks = Self {
            known: FxHashMap::default(),
            accounted: 0,
            slack: SLACK_A_CPU * procfs::online_cpus().len() as u64,
            series: series(&[(CPU_TIME, Unit::Nanoseconds)], sink),
            frame: sink.marker("[no stack]"),
            machine,
            paused: true,
            last_round: 0,
            next_round: 0,
        };
        clocks.read(sink);
        clocks.paused = *paused;
        clocks
    }

    fn read(&mut self, sink: &mut Sink) {
        let (began, busy) = (sink.now(), busy_time());
        let since = std::mem::replace(&mut self.last_round, began);
        let mut before = std::mem::take(&mut self.known);
        for (pid, used) in procfs::pids().into_iter().filter_map(|pid| Some((pid, clock::process_cpu(pid)?)))
        {
            let (earlier, mut name) = before.remove(&pid).unwrap_or_default();
            // A clock that has gone back is that of a new process with the same pid.
            let new = used.checked_sub(earlier).unwrap_or(used);
            if new > 0 && !self.paused {
                if let Some(now) = procfs::thread_name(pid, pid).filter(|now| *now != name) {
                    sink.processes().apply(&TaskEvent::Name {
                        pid,
                        tid: pid,
                        name: now.as_bytes(),
                        exec: true,
                    });
                    name = now;
                }
                let (thread, cgroup) = (sink.thread(pid, pid), cgroup_of(pid));
                let label = cgroup.as_deref().map(|path| (CGROUP, path));
                Figure { series: self.series, frame: self.frame, thread, cpu: UNKNOWN_CPU, label }.spread(
                    since..began,
                    new,
                    sink,
                );
                self.accounted += new;
            }
            self.known.insert(pid, (used, name));
        }
        before.into_keys().for_each(|pid| sink.processes().apply(&TaskEvent::Exit { pid, tid: pid }));

        // Processes that came and went between two rounds, those that /proc hides, and interrupts.
        let rest = busy.saturating_sub(self.accounted + self.slack);
        if self.paused {
            self.accounted = busy;
        } else if rest > 0 {
            let (frame, thread) = (sink.unsampled_frame(), self.machine);
            Figure { series: self.series, frame, thread, cpu: UNKNOWN_CPU, label: None }.spread(
                since..began,
                rest,
                sink,
            );
            self.accounted += rest;
        }
        self.next_round = began + Chore::SCAN.interval_after(sink.now() - began).max(ROUND);
    }
}

impl Source for ProcessClocks {
    fn method(&self) -> Option<MethodPart> {
        let description = "the CPU clock of every process".to_owned();
        Some(MethodPart { name: "clocks", description, metric: Some((Rank::Main, CPU_TIME.to_owned())) })
    }

    fn deadline(&self) -> u64 {
        self.next_round
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        if cx.sink.now() >= self.next_round {
            self.read(cx.sink);
        }
    }

    fn set_paused(&mut self, paused: bool, cx: &mut Context) {
        self.read(cx.sink);
        self.paused = paused;
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.read(cx.sink);
    }
}
