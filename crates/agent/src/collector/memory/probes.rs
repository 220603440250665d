//! The second rung: uprobes on the allocator's entry points. They see calls, but no frees.
//!
//! Each hit costs the program a trap, so a process is probed only while it has credit, which it
//! earns as a share of the time that passes. One that allocates little stays probed throughout.

use std::io;
use std::os::fd::AsRawFd;
use std::thread::JoinHandle;

use farprof_capture::perf::{Body, Layout, Record, SampleScratch, fields, register_mask};
use farprof_sys::perf::{Attr, Event, Watch};
use farprof_sys::probe::Uprobe;
use farprof_sys::procfs;
use farprof_sys::ring::Ring;
use farprof_unwind::{Arch, Registers};
use farprof_wire::memory as names;
use farprof_wire::{LossKind, Metric, Series, SeriesId, Unit};

use super::allocator::{Allocator, Size};
use super::labels::Labels;
use super::ledger::{Kind, size_class};
use crate::collector::budget::{self, Lease, RingBudget};
use crate::collector::feed::{Abilities, counting_attr};
use crate::collector::recording::{Recording, Row};
use crate::collector::{MILLISECOND, SECOND};

/// What a hit costs the program, with its stack copy, on the slowest machine measured.
const HIT_NS: u64 = 15_000;
/// Probes may take one part in this many of the time.
const TIME_SHARE: u64 = 28;
/// A launched program starts with this much, so that a short one is seen whole.
const LAUNCH_CREDIT: u64 = 100 * MILLISECOND;
const CREDIT_TO_OPEN: i64 = 8 * MILLISECOND as i64;
/// Each probe is slow to close, and the threads stay trapped until the last one is.
const THREADS_A_WINDOW: usize = 2;
const LONGEST_PARTIAL_WINDOW: u64 = 20 * MILLISECOND;
const THREAD_CHECK_INTERVAL: u64 = 50 * MILLISECOND;
const MAX_PROCESSES: usize = 16;
const COPY_BYTES: u32 = 16 << 10;
const RING_BYTES: usize = 32 << 20;

/// The probes on one thread. The first function's owns the ring.
struct Probed {
    tid: u32,
    ring: Ring,
    lease: Lease,
    others: Vec<Event>,
    sizes: Vec<(u64, Size)>,
    /// How far to read, and the hits that have been paid for.
    head: u64,
    hits: u64,
}

enum Window {
    Closed,
    Open {
        threads: Vec<Probed>,
        is_partial: bool,
        next_check: u64,
    },
    /// It gives the time for which the program stayed trapped.
    Closing(JoinHandle<u64>),
}

struct Process {
    pid: u32,
    allocator: Allocator,
    window: Window,
    credit: i64,
    windows: usize,
}

pub struct Probes {
    attr: Attr,
    budget: RingBudget,
    layout: Layout,
    series: Option<SeriesId>,
    processes: Vec<Process>,
    last_turn: u64,
    /// Summed over the processes.
    pub probed_ns: u64,
    pub watched_ns: u64,
    pub hits: u64,
    /// How often a window could not be opened, and the last reason.
    pub failures: Option<(u64, String)>,
    /// Processes that never got probes. Their time counts as watched too.
    refused: u64,
    scratch: SampleScratch,
    labels: Labels,
}

impl Probes {
    pub fn new(abilities: &Abilities, budget: RingBudget) -> Self {
        let mut attr = counting_attr(0, 0);
        abilities.limit(&mut attr);
        attr.sample_period = 1;
        attr.sample_type = fields::IP
            | fields::TID
            | fields::TIME
            | fields::ID
            | fields::CPU
            | fields::REGS_USER
            | fields::STACK_USER;
        (attr.sample_regs_user, attr.sample_stack_user) = (register_mask(Arch::NATIVE), COPY_BYTES);
        let layout = Layout {
            sample_type: attr.sample_type,
            read_format: attr.read_format,
            sample_regs_user: attr.sample_regs_user,
            ..Layout::default()
        };
        let (last_turn, probed_ns, watched_ns, hits, scratch, labels) = Default::default();
        Self {
            attr,
            budget,
            layout,
            series: None,
            processes: Vec::new(),
            last_turn,
            probed_ns,
            watched_ns,
            hits,
            failures: None,
            refused: 0,
            scratch,
            labels,
        }
    }

    /// Opens the first window, unless paused.
    pub fn add(&mut self, pid: u32, allocator: Allocator, launched: bool, now: u64) -> io::Result<()> {
        if self.processes.len() == MAX_PROCESSES {
            self.refused += 1;
            return Err(io::Error::other(format!("at most {MAX_PROCESSES} processes are probed")));
        }
        let credit = if launched { LAUNCH_CREDIT as i64 } else { CREDIT_TO_OPEN };
        let mut process = Process { pid, allocator, window: Window::Closed, credit, windows: 0 };
        process.open(&self.attr, &self.budget, now).inspect_err(|_| self.refused += 1)?;
        self.processes.push(process);
        Ok(())
    }

    pub fn is_in_use(&self) -> bool {
        !self.processes.is_empty() || self.watched_ns > 0
    }

    pub fn is_open(&self) -> bool {
        self.processes.iter().any(|process| matches!(process.window, Window::Open { .. }))
    }

    /// Call it before taking in task records, so that the next turn knows the code of its hits.
    pub fn note_hits(&mut self) {
        for process in &mut self.processes {
            if let Window::Open { threads, .. } = &mut process.window {
                threads.iter_mut().for_each(|thread| thread.head = thread.ring.head());
            }
        }
    }

    pub fn turn(&mut self, paused: bool, recording: &mut Recording) {
        let now = recording.now();
        let elapsed = now - std::mem::replace(&mut self.last_turn, now);
        let mut processes = std::mem::take(&mut self.processes);
        self.watched_ns += if paused || processes.is_empty() { 0 } else { elapsed * self.refused };
        processes.retain_mut(|process| {
            self.watched_ns += if paused { 0 } else { elapsed };
            process.credit = (process.credit + (elapsed / TIME_SHARE) as i64).min(LAUNCH_CREDIT as i64);
            match std::mem::replace(&mut process.window, Window::Closed) {
                Window::Open { mut threads, is_partial, mut next_check } => {
                    let hits: u64 =
                        threads.iter_mut().map(|thread| self.drain(thread, paused, recording)).sum();
                    // The threads without a probe are trapped too, and no one counts that.
                    let cost = if is_partial { elapsed } else { elapsed.min(hits * HIT_NS) };
                    process.credit -= cost as i64;
                    self.probed_ns += if paused || is_partial { 0 } else { elapsed };
                    let mut is_over = paused || process.credit <= 0;
                    if now >= next_check {
                        let mut running = procfs::threads(process.pid).into_iter();
                        is_over |=
                            is_partial || running.any(|tid| threads.iter().all(|thread| thread.tid != tid));
                        next_check = now + THREAD_CHECK_INTERVAL;
                    }
                    process.window = if is_over {
                        close(threads)
                    } else {
                        Window::Open { threads, is_partial, next_check }
                    };
                }
                Window::Closing(closer) if !closer.is_finished() => process.window = Window::Closing(closer),
                Window::Closing(closer) => process.credit -= closer.join().unwrap_or(SECOND) as i64,
                Window::Closed if paused || process.credit < CREDIT_TO_OPEN => {}
                Window::Closed => {
                    if let Err(error) = process.open(&self.attr, &self.budget, now) {
                        // This takes no descriptor.
                        if !std::path::Path::new(&format!("/proc/{}", process.pid)).exists() {
                            return false;
                        }
                        // The cause may pass, as a lack of descriptors does. It is tried again with new credit.
                        process.credit = 0;
                        let count = self.failures.as_ref().map_or(0, |(count, _)| *count);
                        self.failures = Some((count + 1, error.to_string()));
                    }
                }
            }
            true
        });
        self.processes = processes;
    }

    /// Gives the number of new hits, those that the ring lost included.
    fn drain(&mut self, thread: &mut Probed, paused: bool, recording: &mut Recording) -> u64 {
        while let Some((first, second)) =
            thread.ring.record_at(thread.ring.tail()).filter(|_| thread.ring.tail() < thread.head)
        {
            let bytes = if second.is_empty() {
                first.into()
            } else {
                std::borrow::Cow::from([first, second].concat())
            };
            let end = thread.ring.tail() + bytes.len() as u64;
            match Record::parse(&self.layout, &bytes).filter(|_| !paused) {
                Some(Record { body: Body::Lost(hits), .. }) => recording.lose(LossKind::RingFull, hits),
                Some(record) => {
                    let size = thread.sizes.iter().find(|(id, _)| *id == record.event_id);
                    size.and_then(|&(_, size)| self.take(record, size, recording));
                }
                None => {}
            }
            thread.ring.release(end);
        }
        let events = thread.others.iter().chain([thread.ring.owner()]);
        let hits = events.filter_map(|event| event.counts().ok()).map(|counts| counts.value).sum();
        hits - std::mem::replace(&mut thread.hits, hits).min(hits)
    }

    fn take(&mut self, mut record: Record, size: Size, recording: &mut Recording) -> Option<()> {
        let Body::Sample(sample) = &record.body else { return None };
        let mut registers = Registers::default();
        sample.read_registers(Arch::NATIVE, &mut registers);
        // By their DWARF numbers: the C arguments, then Go's first.
        let numbers = if Arch::NATIVE == Arch::X86_64 { [5, 4, 1, 0] } else { [0, 1, 2, 0] };
        let [first, second, third, go] = numbers.map(|number| registers.get(number).unwrap_or(0));
        let bytes = match size {
            Size::First => first,
            Size::Second => second,
            Size::Third => third,
            Size::Product => first.checked_mul(second)?,
            Size::Resize => (first != 0).then_some(second)?,
            Size::Go => go,
        };
        (bytes < 1 << 48).then_some(())?;
        let series = *self.series.get_or_insert_with(|| {
            let metrics =
                [Metric::new(names::ALLOC_BYTES, Unit::Bytes), Metric::new(names::ALLOC_COUNT, Unit::Count)];
            let metrics = metrics.iter().cloned().chain(metrics.iter().map(Metric::floor)).collect();
            recording.capture.writer.add_series(Series { name: "probed".to_owned(), metrics, spans: false })
        });
        record.at.time = recording.clock.time_of(record.at.time);
        let snapshot = sample.snapshot(record.at, Some(Arch::NATIVE), &mut self.scratch);
        let mut stack = recording.capture.unwind(&snapshot).clone();
        // As with the shim, the allocator's caller is the innermost frame.
        stack.frames.drain(..usize::from(stack.frames.len() > 1));
        let task = self.labels.task(recording.task_at(record.at.tid, record.at.time));
        let labels = self.labels.id(Kind::Heap, size_class(bytes), task, &mut recording.capture.writer);
        let values = [bytes, 1, 1, 1];
        if !recording.sheds(Row::new(series, record.at, labels, &values)) {
            recording.capture.write(record.at, &stack, series, labels, &values);
        }
        self.hits += 1;
        Some(())
    }
}

impl Process {
    /// Probes the threads that are running, in turn.
    fn open(&mut self, attr: &Attr, budget: &RingBudget, now: u64) -> io::Result<()> {
        let mut tids = procfs::threads(self.pid);
        let is_partial = tids.len() > THREADS_A_WINDOW;
        let first = self.windows.checked_rem(tids.len()).ok_or(io::ErrorKind::NotFound)?;
        self.windows += 1;
        tids.rotate_left(first);
        tids.sort_by_cached_key(|tid| {
            let stat = std::fs::read(format!("/proc/{}/task/{tid}/stat", self.pid)).unwrap_or_default();
            procfs::stat_fields(&stat).next() != Some(b"R")
        });
        let (mut threads, mut is_partial) = (Vec::new(), is_partial);
        for tid in tids.into_iter().take(if is_partial { 1 } else { THREADS_A_WINDOW }) {
            match self.probe(attr, budget, tid) {
                Ok(probed) => threads.push(probed),
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(error) => return Err(error),
            }
        }
        // They have all ended since they were listed, and others may have begun.
        is_partial |= threads.is_empty();
        let next_check = now + if is_partial { LONGEST_PARTIAL_WINDOW } else { THREAD_CHECK_INTERVAL };
        self.window = Window::Open { threads, is_partial, next_check };
        Ok(())
    }

    fn probe(&self, attr: &Attr, budget: &RingBudget, tid: u32) -> io::Result<Probed> {
        let (mut events, mut sizes) = (Vec::new(), Vec::new());
        let path = format!("/proc/self/fd/{}", self.allocator.file.as_raw_fd());
        // The busiest is opened last, so that nothing slow happens while it traps.
        for &(offset, size) in self.allocator.functions.iter().rev() {
            let event = Uprobe::new(path.as_ref(), offset)?.open(*attr, Watch::Thread(tid), None)?;
            sizes.push((event.id()?, size));
            events.push(event);
        }
        // Half of what is left, so that other threads and processes find room too.
        let (mut size, page) = ([RING_BYTES], rustix::param::page_size());
        budget::fit(&mut size, budget.left() / 2, page);
        let lease = budget.lease(budget::pinned(&size, page));
        let ring = Ring::map(events.pop().ok_or(io::ErrorKind::NotFound)?, size[0])?;
        events.iter().try_for_each(|event| event.write_to(&ring))?;
        Ok(Probed { tid, ring, lease, others: events, sizes, head: 0, hits: 0 })
    }
}

/// Closes the busiest function's probes first, off the collector's thread.
fn close(threads: Vec<Probed>) -> Window {
    Window::Closing(std::thread::spawn(move || {
        let start = farprof_sys::clock::monotonic();
        let (mut rings, others): (Vec<_>, Vec<_>) =
            threads.into_iter().map(|thread| ((thread.ring, thread.lease), thread.others)).unzip();
        rings.truncate(1);
        let trapped = farprof_sys::clock::monotonic() - start;
        drop(rings);
        others.into_iter().flat_map(|events| events.into_iter().rev()).for_each(drop);
        trapped
    }))
}
