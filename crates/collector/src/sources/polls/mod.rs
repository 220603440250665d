//! The polls of a DPDK program, whatever the analysis: how many were empty, and the sizes of the others.
//!
//! A polling thread is always running, so its CPU time says nothing of its load. A trap would not do:
//! packets pile up while it is taken, and the next polls are then full. So a few instructions count the
//! polls, in windows that take a twentieth of the time.

mod dpdk;
mod room;

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use farprof_sys::{clock, procfs};
use farprof_wire::collector::Subject;
use farprof_wire::polls::*;
use farprof_wire::{
    Analysis, Counter, Frame, Metric, Record, Sample, Series, SeriesId, ThreadId, UNKNOWN_CPU, Unit,
};
use rustc_hash::FxHashMap;

use self::dpdk::{Counts, Dpdk};
use crate::budget::overhead::Chore;
use crate::sink::Sink;
use crate::source::{Context, End, Setup, Source};
use crate::{MILLISECOND, SECOND};

/// The callback made a loop of little but empty polls 36% slower while it was on. The lengths vary, so as
/// not to keep step with the traffic.
const WINDOW: Range<u64> = MILLISECOND / 4..3 * MILLISECOND / 4;
const GAP: Range<u64> = 6 * MILLISECOND..14 * MILLISECOND;
const WRITE_INTERVAL: u64 = 200 * MILLISECOND;
const SCAN_INTERVAL: u64 = 100 * MILLISECOND;
/// A process that has not started DPDK this long after we first saw it is left alone.
const PATIENCE: u64 = 30 * SECOND;
/// The first thread that DPDK starts, until 23.07 and afterwards. It comes once the drivers are loaded.
const DPDK_THREADS: [&str; 2] = ["eal-intr-thread", "dpdk-intr"];
const THREADS_TO_LOOK_AT: usize = 64;

struct Process {
    dpdk: Dpdk,
    thread: ThreadId,
    /// For each of its queues, as last written.
    written: Vec<Counts>,
}

pub struct Polls {
    is_allowed: bool,
    is_snapshot: bool,
    /// When each process was first seen, or `None` once it needs no more looks.
    candidates: FxHashMap<u32, Option<u64>>,
    processes: BTreeMap<u32, Process>,
    has_dpdk: bool,
    /// Defined at the first poll.
    series: Option<(SeriesId, Frame)>,
    paused: bool,
    is_on: bool,
    /// When the callbacks were last turned on or off, and when they will be next.
    switched: u64,
    next_switch: u64,
    /// Since the last write: its time, and for how long the callbacks have been on.
    written: u64,
    on_ns: u64,
    next_scan: u64,
    /// All polls, and the empty ones.
    totals: [u64; 2],
}

fn runs_dpdk(pid: u32) -> bool {
    let mut threads = procfs::threads(pid).into_iter().filter(|tid| *tid != pid).take(THREADS_TO_LOOK_AT);
    threads.any(|tid| procfs::thread_name(pid, tid).is_some_and(|name| DPDK_THREADS.contains(&&*name)))
}

impl Polls {
    /// Without `--intrusive`, only a snapshot looks for DPDK, so as not to call such a program bound by the CPU.
    pub fn start(Setup { plan, subject, paused, .. }: &mut Setup) -> Option<Self> {
        let is_snapshot = plan.analysis == Analysis::PerformanceSnapshot;
        ((plan.intrusive || is_snapshot) && **subject != Subject::System).then(|| Self {
            is_allowed: plan.intrusive,
            is_snapshot,
            candidates: subject.launched().map(|pid| (pid, Some(0))).into_iter().collect(),
            processes: BTreeMap::new(),
            has_dpdk: false,
            series: None,
            paused: *paused,
            is_on: false,
            switched: 0,
            next_switch: 0,
            written: 0,
            on_ns: 0,
            next_scan: 0,
            totals: [0; 2],
        })
    }

    fn scan(&mut self, sink: &mut Sink) {
        let (now, cpu_before) = (sink.now(), clock::own_thread_cpu());
        for pid in sink.tasks().live_processes() {
            self.candidates.entry(pid).or_insert(Some(now));
        }
        let mut found = Vec::new();
        self.candidates.retain(|pid, seen| {
            *seen = seen.filter(|seen| now < seen + PATIENCE);
            if seen.take_if(|_| runs_dpdk(*pid)).is_some() {
                found.push(*pid);
            }
            sink.tasks().is_alive(*pid) || crate::subject::is_running(*pid)
        });
        // One that has just started DPDK may have yet to start its ports.
        let is_waiting = !found.is_empty() || self.candidates.values().any(Option::is_some);
        let rest = if is_waiting || !self.processes.is_empty() { SCAN_INTERVAL } else { SECOND };
        self.next_scan = now + Chore::POLLS.interval_after(clock::own_thread_cpu() - cpu_before).max(rest);
        self.has_dpdk |= !found.is_empty();
        for pid in found.into_iter().filter(|_| self.is_allowed) {
            match Dpdk::open(pid, sink) {
                Ok(Some(dpdk)) => {
                    self.processes.insert(pid, Process { dpdk, thread: sink.any_thread(pid), written: Vec::new() });
                }
                Ok(None) => sink.explain(
                    "A DPDK program's polls were not counted: that takes DPDK 21.11 or later, and symbols if it is linked statically."
                        .into(),
                ),
                Err(error) => sink.explain(format!("A DPDK program's polls were not counted: {error:#}.")),
            }
        }
        for Process { dpdk, written, .. } in self.processes.values_mut() {
            for refusal in dpdk.find_ports().unwrap_or_default() {
                sink.explain(format!("The polls of a DPDK port were not counted, on {refusal}."));
            }
            // An earlier recording may have left counts.
            let new = dpdk.queues[written.len()..].iter().map_while(|queue| dpdk.counts(queue).ok());
            written.extend(new);
        }
    }

    fn switch(&mut self, is_on: bool, sink: &mut Sink) {
        self.processes.retain(|_, process| process.dpdk.set_on(is_on).is_ok());
        let now = sink.now();
        let since = std::mem::replace(&mut self.switched, now);
        self.on_ns += if self.is_on { now - since } else { 0 };
        (self.is_on, self.next_switch) = (is_on, now + fastrand::u64(if is_on { WINDOW } else { GAP }));
    }

    /// The callbacks must be off.
    fn write(&mut self, sink: &mut Sink) {
        let now = sink.now();
        let (since, on_ns) = (std::mem::replace(&mut self.written, now), std::mem::take(&mut self.on_ns));
        let scaled = |count: u64| (count as f64 * (now - since) as f64 / on_ns.max(1) as f64) as u64;
        for Process { dpdk, thread, written } in self.processes.values_mut().filter(|_| on_ns > 0) {
            for (queue, written) in dpdk.queues.iter().zip(written) {
                let Ok(counts) = dpdk.counts(queue) else { continue };
                let before = std::mem::replace(written, counts);
                let mut packets_left = counts.packets.wrapping_sub(before.packets);
                for size in (0..=LARGEST_BURST).filter(|size| counts.polls[*size] != before.polls[*size]) {
                    let polls = u64::from(counts.polls[size].wrapping_sub(before.polls[size]));
                    let (name, packets) = match size {
                        LARGEST_BURST => (format!("{size}+"), packets_left),
                        _ => (size.to_string(), size as u64 * polls),
                    };
                    packets_left = packets_left.saturating_sub(packets);
                    let (series, frame) = *self.series.get_or_insert_with(|| {
                        let metrics = [POLLS, PACKETS].map(|name| Metric::new(name, Unit::Count)).to_vec();
                        (
                            sink.add_series(Series { name: POLLS.to_owned(), metrics, spans: false }),
                            sink.marker("[polls]"),
                        )
                    });
                    let labels = [(RX_QUEUE, format!("{}:{}", queue.port, queue.number)), (BURST_SIZE, name)];
                    let (labels, stack) = (
                        sink.labels(&labels.map(|(key, value)| (key.to_owned(), value))),
                        sink.bare_stack(frame),
                    );
                    let (time, thread) = (since.midpoint(now), *thread);
                    let sample = Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 };
                    sink.write_total(series, sample, &[scaled(polls), scaled(packets)]);
                    self.totals = [
                        self.totals[0] + scaled(polls),
                        self.totals[1] + if size == 0 { scaled(polls) } else { 0 },
                    ];
                }
            }
        }
    }
}

impl Source for Polls {
    fn attach(&mut self, pids: &[u32], cx: &mut Context) -> Result<()> {
        self.candidates.extend(pids.iter().map(|pid| (*pid, Some(cx.sink.now()))));
        Ok(())
    }

    fn deadline(&self) -> u64 {
        match (self.paused, self.processes.is_empty()) {
            (true, _) => u64::MAX,
            (false, true) => self.next_scan,
            (false, false) => self.next_switch,
        }
    }

    fn ready(&mut self, _is_readable: bool, Context { sink, .. }: &mut Context) {
        if sink.now() < self.deadline() {
            return;
        }
        let was_on = self.is_on;
        self.switch(!was_on && !self.processes.is_empty(), sink);
        if self.is_on {
            return;
        }
        if !was_on || sink.now() >= self.written + WRITE_INTERVAL {
            self.write(sink);
        }
        if sink.now() >= self.next_scan {
            self.scan(sink);
        }
    }

    fn prepare_pause(&mut self, paused: bool, Context { sink, .. }: &mut Context) {
        self.switch(false, sink);
        self.write(sink);
        self.paused = paused;
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        if self.is_snapshot && self.has_dpdk {
            let value = match self.totals {
                [0, _] if self.is_allowed => Err("no poll was counted".to_owned()),
                [0, _] => Err("it takes --intrusive".to_owned()),
                [all, empty] => Ok(100.0 * empty as f64 / all as f64),
            };
            cx.sink.run_record(Record::Counter(Counter {
                name: EMPTY_POLLS.to_owned(),
                unit: "%".to_owned(),
                value,
            }));
        }
    }
}
