//! One instruction that is watched: by a hardware breakpoint, or by a uprobe.
//!
//! A breakpoint needs no rights and changes no code, and new threads and children inherit it. But a
//! thread has only a few. Uprobes are many, need root, and must be opened on each thread.

use std::io;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use farprof_elf::ProcessAddr;
use farprof_sys::perf::{Event, Watch};
use farprof_sys::probe::{self, Uprobe};
use farprof_sys::procfs;
use farprof_sys::ring::Ring;

use crate::budget::pinned::{self, Lease, RingBudget};
use crate::perf::{EventId, PerfStream, ThreadRing};

/// A quarter of a second of the hits that one thread can afford.
const UPROBE_RING_BYTES: usize = 256 << 10;
/// A breakpoint takes one for each thread and CPU. More would leave too few for the program's files.
const MAX_DESCRIPTORS: usize = 8000;
/// It starts again this often if threads keep starting meanwhile.
const ATTEMPTS: usize = 4;

/// What opening and closing a trap needs.
pub struct Tools<'a> {
    pub stream: &'a mut PerfStream,
    pub event: EventId,
    pub budget: RingBudget,
    pub closer: &'a Closer,
}

/// Closes uprobes on a thread of its own, since each takes tens of milliseconds.
pub struct Closer {
    queue: Sender<(Option<Ring>, Lease, Arc<()>)>,
    /// Each probe in the queue holds a copy.
    token: Arc<()>,
}

impl Closer {
    pub fn start() -> io::Result<Self> {
        let (queue, waiting) = mpsc::channel();
        std::thread::Builder::new().spawn(move || waiting.into_iter().for_each(drop))?;
        Ok(Self { queue, token: Arc::default() })
    }

    pub fn is_busy(&self) -> bool {
        Arc::strong_count(&self.token) > 1
    }
}

pub struct ThreadProbe {
    tid: u32,
    id: u64,
    ring: ThreadRing,
    lease: Lease,
}

pub enum Trap {
    /// Each event has the kernel's id for it.
    Breakpoint(Vec<(u64, Event)>),
    /// It has no threads while it is off, since a uprobe that is only disabled still traps.
    Uprobe { pid: u32, probe: Uprobe, threads: Vec<ThreadProbe> },
}

fn unless_ended<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Trap {
    pub fn breakpoint(pid: u32, address: ProcessAddr, is_on: bool, tools: &mut Tools) -> io::Result<Self> {
        let mut attr = probe::breakpoint(tools.stream.attributes(tools.event), address.0);
        attr.set_disabled((!is_on).into());
        attr.set_remove_on_exec(1);
        for _ in 0..ATTEMPTS {
            let (tids, mut events) = (procfs::threads(pid), Vec::new());
            let opened = tids.iter().try_for_each(|tid| {
                events.extend(
                    unless_ended(tools.stream.open_inherited(tools.event, attr, *tid))?.into_iter().flatten(),
                );
                if events.len() > MAX_DESCRIPTORS {
                    Err(io::Error::other("it has too many threads"))
                } else {
                    Ok(())
                }
            });
            let mut trap = Self::Breakpoint(events);
            // A thread that began meanwhile may have inherited it on some CPUs only.
            if opened.is_ok() && procfs::threads(pid).iter().all(|tid| tids.contains(tid)) {
                return Ok(trap);
            }
            trap.close(|_| true, tools);
            match opened {
                // Before Linux 5.13 it outlives an exec, where its hits are ignored.
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) && attr.remove_on_exec() == 1 => {
                    attr.set_remove_on_exec(0)
                }
                opened => opened?,
            }
        }
        Err(io::Error::other("it starts threads too fast"))
    }

    /// `address` must be where an instruction starts.
    pub fn uprobe(pid: u32, address: ProcessAddr, is_on: bool, tools: &mut Tools) -> io::Result<Self> {
        let mut trap = Self::Uprobe { pid, probe: Uprobe::in_process(pid, address.0)?, threads: Vec::new() };
        trap.set_on(is_on, tools).inspect_err(|_| trap.close(|_| true, tools))?;
        Ok(trap)
    }

    pub fn is_breakpoint(&self) -> bool {
        matches!(self, Self::Breakpoint(_))
    }

    /// The kernel's ids for its events.
    pub fn ids(&self) -> Vec<u64> {
        match self {
            Self::Breakpoint(events) => events.iter().map(|(id, _)| *id).collect(),
            Self::Uprobe { threads, .. } => threads.iter().map(|thread| thread.id).collect(),
        }
    }

    /// Turning a uprobe on again gives it to the threads that lack it.
    pub fn set_on(&mut self, is_on: bool, tools: &mut Tools) -> io::Result<()> {
        match self {
            Self::Breakpoint(events) => events.iter().try_for_each(|(_, event)| event.set_enabled(is_on))?,
            Self::Uprobe { pid, probe, threads } if is_on => {
                for tid in procfs::threads(*pid) {
                    if threads.iter().all(|thread| thread.tid != tid) {
                        threads.extend(unless_ended(probe_thread(probe, tid, tools))?);
                    }
                }
            }
            Self::Uprobe { .. } => self.close(|_| true, tools),
        }
        Ok(())
    }

    /// Closes a breakpoint, or a uprobe on the threads that `is_done` picks.
    pub fn close(&mut self, is_done: impl Fn(u32) -> bool, tools: &mut Tools) {
        match self {
            Self::Breakpoint(events) => events.drain(..).for_each(|(id, _)| tools.stream.forget_id(id)),
            Self::Uprobe { threads, .. } => {
                for ThreadProbe { id, ring, lease, .. } in
                    threads.extract_if(.., |thread| is_done(thread.tid))
                {
                    let ring = tools.stream.take_thread_ring(ring, &[id]);
                    // If the closer has gone, the probe is closed here.
                    let _ = tools.closer.queue.send((ring, lease, tools.closer.token.clone()));
                }
            }
        }
    }
}

fn probe_thread(probe: &Uprobe, tid: u32, tools: &mut Tools) -> io::Result<ThreadProbe> {
    let (mut size, page) = ([UPROBE_RING_BYTES], rustix::param::page_size());
    if !pinned::fit(&mut size, tools.budget.left(), page) {
        return Err(io::Error::other("the target has too little free memory"));
    }
    let event = probe.open(tools.stream.attributes(tools.event), Watch::Thread(tid), None)?;
    let (id, lease) = (event.id()?, tools.budget.lease(pinned::pinned(&size, page)));
    let ring = tools.stream.add_thread_ring(Ring::map(event, size[0])?, tools.event, &[id]);
    Ok(ThreadProbe { tid, id, ring, lease })
}
