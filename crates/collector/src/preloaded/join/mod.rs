//! Puts the heap shim into processes that already run. `docs/internals/heap.md` has the steps.
//!
//! Each process has a thread here. It waits for a safe moment, joins, and then listens to the segment.
//! The shim leaves by itself once it finds the segment closed, as our death also leaves it.

mod hazards;
mod image;
mod process;
mod threads;

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use farprof_log::{Logged, info};
use farprof_shm::heap::Sampling;
use farprof_shm::join::Answer;
use farprof_shm::{SEGMENT_BYTES, Shared};
use farprof_sys::errand::{Errand, Task};
use farprof_sys::procfs;
use rustc_hash::FxHashMap;

use self::image::Image;
use self::process::Process;
use self::threads::Threads;
use crate::preloaded::Waker;
use crate::subject::is_running;

/// How long the start of a recording waits for its processes to be joined.
pub const JOIN_PATIENCE: Duration = Duration::from_secs(3);
const SEGMENT_NAME: &str = "farprof-heap-segment";
const MAX_PROCESSES: usize = 512;
/// How often the shim may answer that it is busy. The tries take about 20 s in all.
const MAX_TRIES: u32 = 200;
/// A diverted thread needs a millisecond, once it has a CPU.
const ERRAND_PATIENCE: Duration = Duration::from_secs(20);
/// A busy process finds the segment closed within this time. An idle one has this long to offer a thread.
const NOTICE: Duration = Duration::from_millis(10);
const LEAVING_PATIENCE: Duration = Duration::from_secs(2);

pub enum Outcome {
    Joined(&'static Shared),
    /// With the reason, which reads on from "since".
    Refused(String),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    Pending,
    Joined,
    Refused,
}

/// What the threads here share.
#[derive(Default)]
struct Common {
    is_over: AtomicBool,
    /// How many of them have a thread stopped.
    tracing: AtomicU32,
}

impl Common {
    /// Stops no more threads, and gives those that are stopped a moment to be let go in good order.
    fn end(&self) {
        self.is_over.store(true, SeqCst);
        let give_up = Instant::now() + Duration::from_secs(1);
        while self.tracing.load(SeqCst) > 0 && Instant::now() < give_up {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

pub struct Joins {
    sampling: Sampling,
    waker: Waker,
    common: Arc<Common>,
    outcomes: (mpsc::Sender<Report>, mpsc::Receiver<Report>),
    states: FxHashMap<u32, State>,
    segment_inodes: Vec<u64>,
}

/// A pid, and its segment with that file's inode.
type Report = (u32, Result<(&'static Shared, u64)>);

impl Joins {
    pub fn new(sampling: Sampling, waker: Waker) -> Self {
        let (common, states, segment_inodes) = Default::default();
        Self { sampling, waker, common, outcomes: mpsc::channel(), states, segment_inodes }
    }

    pub fn state(&self, pid: u32) -> Option<State> {
        self.states.get(&pid).copied()
    }

    pub fn with_state(&self, wanted: State) -> impl Iterator<Item = u32> {
        self.states.iter().filter(move |(_, state)| **state == wanted).map(|(pid, _)| *pid)
    }

    /// [`Self::next`] gives the outcome, unless the process is the child of one that was joined.
    pub fn start(&mut self, pid: u32) {
        if self.has_segment(pid) {
            self.states.insert(pid, State::Joined);
            return;
        }
        let has_room = self.segment_inodes.len() + self.with_state(State::Pending).count() < MAX_PROCESSES;
        self.states.insert(pid, State::Pending);
        let (sampling, waker, common, report) =
            (self.sampling, self.waker.clone(), self.common.clone(), self.outcomes.0.clone());
        let work = move || {
            let joined = join(pid, sampling, &common);
            let shared = joined.as_ref().ok().map(|(shared, _)| *shared);
            let _ = report.send((pid, joined));
            waker.wake();
            shared.inspect(|shared| crate::preloaded::listen(shared, &waker));
        };
        let started = match has_room {
            true => {
                std::thread::Builder::new().spawn(work).map(drop).context("the agent cannot start a thread")
            }
            false => Err(anyhow!("at most {MAX_PROCESSES} processes are joined")),
        };
        if let Err(error) = started {
            let _ = self.outcomes.0.send((pid, Err(error)));
        }
    }

    /// Waits until `deadline` at the latest.
    pub fn next(&mut self, deadline: Instant) -> Option<(u32, Outcome)> {
        self.with_state(State::Pending).next()?;
        let patience = deadline.saturating_duration_since(Instant::now());
        let (pid, joined) = self.outcomes.1.recv_timeout(patience).ok()?;
        self.states.insert(pid, if joined.is_ok() { State::Joined } else { State::Refused });
        self.segment_inodes.extend(joined.as_ref().ok().map(|(_, inode)| *inode));
        let refusal = |error: anyhow::Error| Outcome::Refused(format!("{error:#}").replace('\n', ". "));
        Some((pid, joined.map_or_else(refusal, |(shared, _)| Outcome::Joined(shared))))
    }

    fn has_segment(&self, pid: u32) -> bool {
        let maps = procfs::read_maps(pid).unwrap_or_default();
        procfs::parse_maps(&maps)
            .any(|map| is_named(&map, SEGMENT_NAME) && self.segment_inodes.contains(&map.inode))
    }

    /// Joins no more processes.
    pub fn end(&self) {
        self.common.end();
    }

    /// Once the segments are closed, has the shim leave the processes that have not allocated enough to notice.
    /// `children` are those that may have been forked meanwhile.
    pub fn dismiss(&self, children: impl Iterator<Item = u32>) {
        if self.segment_inodes.is_empty() {
            return;
        }
        let mut pids: Vec<u32> = self.with_state(State::Joined).chain(children).collect();
        pids.sort_unstable();
        pids.dedup();
        std::thread::sleep(NOTICE);
        let (common, (done, all_done)) = (Arc::new(Common::default()), mpsc::channel::<()>());
        for pid in pids.into_iter().filter(|pid| self.has_segment(*pid)).take(MAX_PROCESSES) {
            let (common, done) = (common.clone(), done.clone());
            let _ = std::thread::Builder::new().spawn(move || {
                let _ = dismiss(pid, &common).logged(format_args!("have the heap shim leave pid {pid}"));
                drop(done);
            });
        }
        drop(done);
        let _ = all_done.recv_timeout(LEAVING_PATIENCE);
        common.end();
    }
}

/// Whether it maps a file in memory of this name.
fn is_named(map: &procfs::Mapping, name: &str) -> bool {
    map.path.strip_prefix(b"/memfd:").and_then(|path| path.strip_suffix(b" (deleted)"))
        == Some(name.as_bytes())
}

/// Tries until there is a result, while the process runs.
fn until<T>(pid: u32, what: &str, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let give_up = Instant::now() + ERRAND_PATIENCE;
    while Instant::now() < give_up {
        if let Some(result) = attempt()? {
            return Ok(result);
        } else if !is_running(pid) {
            bail!("it has ended");
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    bail!("{what}")
}

fn calling(image: &Image, base: u64) -> Errand<'static> {
    let task = Task::Call { function: base + image.entry, argument: base + image.fixups };
    Errand { file_name: SEGMENT_NAME, file_bytes: SEGMENT_BYTES as u64, task }
}

/// The shim takes an empty segment as a reason to look at its own.
fn dismiss(pid: u32, common: &Common) -> Result<()> {
    let process = Process::open(pid)?.context("its loader is at work")?;
    let image = Image::of_shim_for(&process.libc)?;
    let errand = calling(&image, image.find_in(pid).context("it has no shim")?);
    Threads::new(&process, common)?.send(&errand, |file, _| file.set_len(errand.file_bytes))
}

fn join(pid: u32, sampling: Sampling, common: &Common) -> Result<(&'static Shared, u64)> {
    hazards::check(pid)?;
    let process = until(pid, "its loader has not finished", || Process::open(pid))?;
    let image = Image::of_shim_for(&process.libc)?;
    let mut threads = Threads::new(&process, common)?;
    let base = match image.find_in(pid) {
        Some(base) => base,
        None => {
            let errand = Errand {
                file_name: &image.name,
                file_bytes: image.bytes,
                task: Task::Map { code_bytes: image.code_bytes },
            };
            threads.send(&errand, |file, _| image.write(file))?;
            until(pid, "it may not map a file in memory as code", || Ok(image.find_in(pid)))?
        }
    };
    info!("pid {pid} has the heap shim at {base:#x}");
    let errand = calling(&image, base);
    for tries in 0..MAX_TRIES {
        let (shared, inode) = threads.send(&errand, |file, filters| {
            let shared = farprof_sys::shared::adopt(file)?;
            shared.sampling.store(sampling.to_word(), Relaxed);
            process.describe(&shared.join, filters);
            shared.token.store(fastrand::u64(1..), SeqCst);
            Ok((shared, file.metadata()?.ino()))
        })?;
        let answer =
            until(pid, "its thread did not answer", || Ok(shared.join.wait(Duration::from_millis(50))));
        info!("the heap shim in pid {pid} answers {answer:?}");
        if matches!(answer, Ok(Answer::Joined)) {
            return Ok((shared, inode));
        }
        // SAFETY: no one else has seen it.
        unsafe { farprof_sys::shared::give_up(shared) };
        if let Some(reason) = why_not(answer?) {
            bail!(reason);
        }
        std::thread::sleep(Duration::from_millis(tries.into()));
    }
    bail!("it stayed in its loader, as in a library's constructor")
}

/// `None` if a later try may do.
fn why_not(answer: Answer) -> Option<&'static str> {
    Some(match answer {
        Answer::Joined | Answer::Busy => return None,
        Answer::Taken => "another farprof records its heap",
        Answer::OwnMalloc => "it has a malloc of its own",
        Answer::LocksMemory => hazards::LOCKS_MEMORY,
        Answer::NoProc => "it cannot read /proc/self/maps, as in a chroot",
        Answer::OldKernel => "the kernel is older than Linux 4.14",
        Answer::UnknownLoader => "its loader is not laid out as glibc's or musl's",
        Answer::Refused => "the kernel refused the shim memory, or a change to the loader's tables",
    })
}
