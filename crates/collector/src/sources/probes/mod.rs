//! The second rung of `memory-consumption`: uprobes on the allocator's entry points. They see calls,
//! but no frees, and only in windows.

mod window;

use std::io;
use std::path::Path;

use anyhow::Result;
use farprof_capture::perf::{Body, PerfSample, Record, SampleScratch};
use farprof_log::Logged;
use farprof_unwind::{Arch, Registers};
use farprof_wire::memory as names;
use farprof_wire::{Metric, Series, SeriesId, Unit};

use self::window::Process;
use crate::memory::allocator::{Allocator, Size};
use crate::memory::labels::{BlockKind, Labels, size_class};
use crate::memory::{Blind, SharedLadder};
use crate::perf::{EventId, PerfEvent, counting_attr};
use crate::sink::{Row, Sink};
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};

const MAX_PROCESSES: usize = 16;

pub struct Probes {
    ladder: SharedLadder,
    event: EventId,
    is_launched: bool,
    /// They wait for the perf stream, which brings their mappings.
    pending: Vec<(u32, Allocator)>,
    processes: Vec<Process>,
    paused: bool,
    last_turn: u64,
    /// Summed over the processes.
    probed_ns: u64,
    watched_ns: u64,
    /// Processes that never got probes. Their time counts as watched too.
    refused: u64,
    /// How often a window could not be opened, and the last reason.
    failures: Option<(u64, String)>,
    /// Defined at the first hit.
    series: Option<SeriesId>,
    scratch: SampleScratch,
    labels: Labels,
}

impl Probes {
    /// `None` unless the shim will miss a launched program's allocator, or attaching may be intrusive.
    pub fn start(ladder: &SharedLadder, blind: Option<Blind>, setup: &mut Setup) -> Option<Self> {
        let pending = match setup.subject.launched() {
            Some(pid) => vec![(pid, blind?.allocator?)],
            None if setup.plan.intrusive => Vec::new(),
            None => return None,
        };
        let mut attr = counting_attr(0, 0);
        attr.sample_period = 1;
        let event = PerfEvent { is_per_thread: true, from_any_task: true, ..PerfEvent::new(attr) };
        Some(Self {
            ladder: ladder.clone(),
            event: setup.perf.add_on_demand(event),
            is_launched: !pending.is_empty(),
            pending,
            processes: Vec::new(),
            paused: setup.paused,
            last_turn: 0,
            probed_ns: 0,
            watched_ns: 0,
            refused: 0,
            failures: None,
            series: None,
            scratch: SampleScratch::default(),
            labels: Labels::default(),
        })
    }

    /// Opens each new process's first window.
    fn add_pending(&mut self, cx: &mut Context) {
        for (pid, allocator) in std::mem::take(&mut self.pending) {
            let Some(stream) = cx.perf.stream() else { return };
            let now = cx.sink.now();
            let mut process = Process::new(
                pid,
                allocator,
                self.event,
                cx.sink.ring_budget(),
                (!self.is_launched).then_some(now),
            );
            let opened = if self.processes.len() < MAX_PROCESSES {
                process.open(now, stream).logged(format_args!("probe the allocator of pid {pid}"))
            } else {
                Err(io::Error::other(format!("at most {MAX_PROCESSES} processes are probed")))
            };
            self.refused += u64::from(opened.is_err());
            match opened {
                Ok(()) => self.processes.push(process),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                    cx.sink.explain("Add --sudo to count the allocator's calls with uprobes.".to_owned())
                }
                Err(error) => cx
                    .sink
                    .explain(format!("The allocator's calls could not be counted with uprobes: {error}.")),
            }
        }
    }

    fn is_in_use(&self) -> bool {
        !self.processes.is_empty() || self.watched_ns > 0
    }

    fn turn(&mut self, cx: &mut Context) {
        let (now, Some(stream)) = (cx.sink.now(), cx.perf.stream()) else { return };
        let elapsed = now - std::mem::replace(&mut self.last_turn, now);
        if !self.paused && !self.processes.is_empty() {
            self.watched_ns += elapsed * (self.refused + self.processes.len() as u64);
            self.probed_ns +=
                elapsed * self.processes.iter().filter(|process| process.is_wholly_probed()).count() as u64;
        }
        self.processes.retain_mut(|process| {
            let Err(error) = process.turn(now, elapsed, self.paused, stream) else { return true };
            // This takes no descriptor.
            let is_alive = Path::new(&format!("/proc/{}", process.pid)).exists();
            if is_alive {
                let count = self.failures.as_ref().map_or(0, |(count, _)| *count);
                self.failures = Some((count + 1, error.to_string()));
            }
            is_alive
        });
    }

    fn series(&mut self, sink: &mut Sink) -> SeriesId {
        *self.series.get_or_insert_with(|| {
            self.ladder.borrow_mut().has_stacks = true;
            let metrics =
                [Metric::new(names::ALLOC_BYTES, Unit::Bytes), Metric::new(names::ALLOC_COUNT, Unit::Count)];
            let metrics = metrics.iter().cloned().chain(metrics.iter().map(Metric::floor)).collect();
            sink.add_series(Series { name: "probed".to_owned(), metrics, spans: false })
        })
    }
}

/// The size that the allocator was asked for, from the arguments at its entry.
fn requested_bytes(sample: &PerfSample, size: Size) -> Option<u64> {
    let mut registers = Registers::default();
    sample.read_registers(Arch::NATIVE, &mut registers);
    let value = |number| registers.get(number).unwrap_or(0);
    let [first, second, third] = Arch::NATIVE.arguments().map(value);
    let bytes = match size {
        Size::First => first,
        Size::Second => second,
        Size::Third => third,
        Size::Product => first.checked_mul(second)?,
        Size::Resize if first == 0 => return None,
        Size::Resize => second,
        Size::Go => value(crate::arch::GO_FIRST_ARGUMENT),
    };
    (bytes < 1 << 48).then_some(bytes)
}

impl Source for Probes {
    fn method(&self) -> Option<MethodPart> {
        self.is_in_use().then(|| MethodPart {
            name: "uprobes",
            description: "uprobes on the allocator, in windows (calls, but no frees)".to_owned(),
            metric: self.series.map(|_| (Rank::Windows, names::ALLOC_BYTES.to_owned())),
        })
    }

    fn attach(&mut self, pids: &[u32], cx: &mut Context) -> Result<()> {
        // A launched program's probes must be there before it starts.
        if self.is_launched {
            self.add_pending(cx);
        }
        let ladder = self.ladder.borrow();
        for pid in ladder.unjoined(pids).into_iter().filter(|pid| !ladder.pending.contains(pid)) {
            match Allocator::of_process(pid) {
                Some(allocator) => self.pending.push((pid, allocator)),
                None => cx.sink.explain(
                    "No allocator was found to probe. That takes --sudo, and symbols if it is built in."
                        .to_owned(),
                ),
            }
        }
        Ok(())
    }

    fn deadline(&self) -> u64 {
        let first = if self.pending.is_empty() { u64::MAX } else { 0 };
        self.processes
            .iter()
            .map(|process| process.deadline(self.last_turn, self.paused))
            .fold(first, u64::min)
    }

    fn record(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        let Body::Sample(sample) = &record.body else { return };
        if event != Some(self.event) || self.paused {
            return;
        }
        let size = self.processes.iter().find_map(|process| process.size_for(record.event_id));
        let Some(bytes) = size.and_then(|size| requested_bytes(sample, size)) else { return };
        let mut stack =
            sink.unwind(&sample.stack_sample(record.at, Some(Arch::NATIVE), &mut self.scratch)).clone();
        // As with the shim, the allocator's caller is the innermost frame.
        stack.frames.drain(..usize::from(stack.frames.len() > 1));
        let task = self.labels.task(sink.task_at(record.at.tid, record.at.time));
        let (series, labels) =
            (self.series(sink), self.labels.id(BlockKind::Heap, size_class(bytes), task, sink));
        sink.write(Row::new(series, record.at, labels, &[bytes, 1, 1, 1]), &stack);
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        self.turn(cx);
        self.add_pending(cx);
    }

    fn set_paused(&mut self, paused: bool, cx: &mut Context) {
        self.turn(cx);
        self.paused = paused;
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        if !self.is_in_use() {
            return;
        }
        self.turn(cx);
        let share = 100.0 * self.probed_ns as f64 / self.watched_ns.max(1) as f64;
        cx.sink.warn_of_detail(format!(
            "alloc-bytes and alloc-count have only the calls made while the probes were open. They were open on \
             all threads for {share:.0}% of the time, to limit the slowdown."
        ));
        if let Some((count, error)) = &self.failures {
            cx.sink
                .warn_of_detail(format!("The probes could not be opened {count} times, last with: {error}."));
        }
    }
}
