//! Opens and closes the uprobes on one process's allocator.
//!
//! Each hit costs the program a trap, so a process is probed only while its allowance lasts. One
//! that allocates little stays probed throughout.

use std::io;
use std::os::fd::AsRawFd;
use std::thread::JoinHandle;

use farprof_sys::perf::{Event, Watch};
use farprof_sys::probe::Uprobe;
use farprof_sys::ring::Ring;
use farprof_sys::{clock, procfs};

use crate::budget::overhead::Allowance;
use crate::budget::pinned::{self, Lease, RingBudget};
use crate::memory::allocator::{Allocator, Size};
use crate::perf::{EventId, PerfStream, ThreadRing};
use crate::{MILLISECOND, SECOND};

/// What a hit costs the program, with its stack copy, on the slowest machine measured.
const HIT_NS: u64 = 15_000;
const ALLOWANCE_TO_OPEN: u64 = 8 * MILLISECOND;
/// How often the hits of an open window are paid for, and a closing one is looked at.
const PAYMENT_INTERVAL: u64 = MILLISECOND;
const CLOSING_INTERVAL: u64 = 10 * MILLISECOND;
/// Each probe is slow to close, and the threads stay trapped until the last one is.
const THREADS_A_WINDOW: usize = 2;
const LONGEST_PARTIAL_WINDOW: u64 = 20 * MILLISECOND;
const THREAD_CHECK_INTERVAL: u64 = 50 * MILLISECOND;
const COPY_BYTES: u32 = 16 << 10;
const RING_BYTES: usize = 32 << 20;

/// The probes on one thread. The first function's owns the ring.
struct Probed {
    tid: u32,
    ring: ThreadRing,
    lease: Lease,
    others: Vec<Event>,
    /// The kernel's id for each function's probe, in the allocator's order.
    ids: Vec<u64>,
    hits_paid: u64,
}

enum Window {
    Closed,
    /// It is partial if it has only some of the threads.
    Open {
        threads: Vec<Probed>,
        is_partial: bool,
        next_check: u64,
    },
    /// It gives the time for which the program stayed trapped.
    Closing(JoinHandle<u64>),
}

pub struct Process {
    pub pid: u32,
    allocator: Allocator,
    event: EventId,
    budget: RingBudget,
    window: Window,
    allowance: Allowance,
    windows: usize,
}

impl Process {
    /// Only a launched program starts with a full allowance, so that a short one is seen whole.
    pub fn new(
        pid: u32,
        allocator: Allocator,
        event: EventId,
        budget: RingBudget,
        attached_at: Option<u64>,
    ) -> Self {
        let mut allowance = Allowance::PROBES;
        if let Some(now) = attached_at {
            allowance.earn(now);
            allowance.keep_only(ALLOWANCE_TO_OPEN);
        }
        Self { pid, allocator, event, budget, window: Window::Closed, allowance, windows: 0 }
    }

    /// Where the probe with this id finds the size of a block.
    pub fn size_for(&self, id: u64) -> Option<Size> {
        let Window::Open { threads, .. } = &self.window else { return None };
        let place = threads.iter().find_map(|thread| thread.ids.iter().position(|own| *own == id))?;
        Some(self.allocator.functions[place].1)
    }

    pub fn is_wholly_probed(&self) -> bool {
        matches!(self.window, Window::Open { is_partial: false, .. })
    }

    pub fn deadline(&self, last_turn: u64, paused: bool) -> u64 {
        match self.window {
            Window::Open { .. } => last_turn + PAYMENT_INTERVAL,
            Window::Closing(_) => last_turn + CLOSING_INTERVAL,
            Window::Closed if paused => u64::MAX,
            Window::Closed => self.allowance.time_to_have(ALLOWANCE_TO_OPEN),
        }
    }

    /// Charges the traps of the `elapsed` time to the allowance, and opens or closes the window. It fails
    /// if a window could not be opened.
    pub fn turn(&mut self, now: u64, elapsed: u64, paused: bool, stream: &mut PerfStream) -> io::Result<()> {
        self.allowance.earn(now);
        match std::mem::replace(&mut self.window, Window::Closed) {
            Window::Open { mut threads, is_partial, mut next_check } => {
                let hits: u64 = threads.iter_mut().map(|thread| thread.new_hits(stream)).sum();
                // The threads without a probe are trapped too, and no one counts that.
                self.allowance.spend(if is_partial { elapsed } else { elapsed.min(hits * HIT_NS) });
                let mut is_over = paused || !self.allowance.has(1);
                if now >= next_check {
                    let mut running = procfs::threads(self.pid).into_iter();
                    is_over |=
                        is_partial || running.any(|tid| threads.iter().all(|thread| thread.tid != tid));
                    next_check = now + THREAD_CHECK_INTERVAL;
                }
                self.window = if is_over {
                    close(threads, stream)
                } else {
                    Window::Open { threads, is_partial, next_check }
                };
            }
            Window::Closing(closer) if !closer.is_finished() => self.window = Window::Closing(closer),
            Window::Closing(closer) => self.allowance.spend(closer.join().unwrap_or(SECOND)),
            Window::Closed if paused || !self.allowance.has(ALLOWANCE_TO_OPEN) => {}
            // The cause may pass, as a lack of descriptors does. It is tried again with a new allowance.
            Window::Closed => self.open(now, stream).inspect_err(|_| self.allowance.keep_only(0))?,
        }
        Ok(())
    }

    /// Probes the threads that are running, in turn.
    pub fn open(&mut self, now: u64, stream: &mut PerfStream) -> io::Result<()> {
        let mut tids = procfs::threads(self.pid);
        let mut is_partial = tids.len() > THREADS_A_WINDOW;
        let first = self.windows.checked_rem(tids.len()).ok_or(io::ErrorKind::NotFound)?;
        self.windows += 1;
        tids.rotate_left(first);
        tids.sort_by_cached_key(|tid| procfs::thread_state(self.pid, *tid) != Some(b'R'));
        let mut threads = Vec::new();
        for tid in tids.into_iter().take(if is_partial { 1 } else { THREADS_A_WINDOW }) {
            match self.probe(tid, stream) {
                Ok(probed) => threads.push(probed),
                Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                Err(error) => {
                    if !threads.is_empty() {
                        self.window = close(threads, stream);
                    }
                    return Err(error);
                }
            }
        }
        // They have all ended since they were listed, and others may have begun.
        is_partial |= threads.is_empty();
        let next_check = now + if is_partial { LONGEST_PARTIAL_WINDOW } else { THREAD_CHECK_INTERVAL };
        self.window = Window::Open { threads, is_partial, next_check };
        Ok(())
    }

    fn probe(&self, tid: u32, stream: &mut PerfStream) -> io::Result<Probed> {
        let mut attr = stream.attributes(self.event);
        attr.sample_stack_user = COPY_BYTES;
        let path = format!("/proc/self/fd/{}", self.allocator.file.as_raw_fd());
        let (mut events, mut ids) = (Vec::new(), Vec::new());
        // The busiest is opened last, so that nothing slow happens while it traps.
        for &(offset, _) in self.allocator.functions.iter().rev() {
            let event = Uprobe::new(path.as_ref(), offset)?.open(attr, Watch::Thread(tid), None)?;
            ids.insert(0, event.id()?);
            events.push(event);
        }
        // Half of what is left, so that other threads and processes find room too.
        let (mut size, page) = ([RING_BYTES], rustix::param::page_size());
        pinned::fit(&mut size, self.budget.left() / 2, page);
        let lease = self.budget.lease(pinned::pinned(&size, page));
        let ring = Ring::map(events.pop().ok_or(io::ErrorKind::NotFound)?, size[0])?;
        events.iter().try_for_each(|event| event.write_to(&ring))?;
        let ring = stream.add_thread_ring(ring, self.event, &ids);
        Ok(Probed { tid, ring, lease, others: events, ids, hits_paid: 0 })
    }
}

impl Probed {
    /// Those that the ring lost count too.
    fn new_hits(&mut self, stream: &PerfStream) -> u64 {
        let events = self.others.iter().chain(stream.thread_ring(self.ring).map(Ring::owner));
        let hits: u64 = events.filter_map(|event| event.counts().ok()).map(|counts| counts.value).sum();
        hits.saturating_sub(std::mem::replace(&mut self.hits_paid, hits))
    }
}

/// Closes the busiest function's probes first, off the collector's thread.
fn close(threads: Vec<Probed>, stream: &mut PerfStream) -> Window {
    let take =
        |thread: Probed| ((stream.take_thread_ring(thread.ring, &thread.ids), thread.lease), thread.others);
    let (mut rings, others): (Vec<_>, Vec<_>) = threads.into_iter().map(take).unzip();
    Window::Closing(std::thread::spawn(move || {
        let start = clock::monotonic();
        rings.truncate(1);
        let trapped = clock::monotonic() - start;
        drop(rings);
        for event in others.into_iter().flat_map(|events| events.into_iter().rev()) {
            drop(event);
        }
        trapped
    }))
}
