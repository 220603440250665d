//! Learns from the heap shim where each block is, and who allocated it.

use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;
use farprof_access::Block;
use farprof_capture::{Moment, TaskEvent};
use farprof_shm::heap::{Sampling, VARIABLE, kind};
use farprof_shm::{Backoff, Reader, Shared};
use farprof_sys::clock::Monotonic;
use farprof_wire::Frame;
use rustc_hash::FxHashMap;

use super::blocks::{Blocks, Change, Kind, MAX_SMALL_BLOCKS, UNTIMED};
use crate::memory::allocator::{Blindness, INLINE_CALLS, shim_for_program};
use crate::memory::may_join;
use crate::preloaded::join::{JOIN_PATIENCE, Joins, Outcome};
use crate::preloaded::merge::Merge;
use crate::preloaded::process::{ShimProcess, ShimThread, gone};
use crate::preloaded::stacks::Stacks;
use crate::preloaded::{Waker, has_own_filter, serve_shim};
use crate::sink::Sink;
use crate::source::Setup;

const UNNAMED: &str = "Heap blocks show as [heap] or [anonymous]";

#[derive(Default)]
struct Lane {
    /// The key of its program, or zero.
    owner: u64,
    thread: ShimThread,
    /// The clock's reading for its next block.
    reading: u64,
    /// Whether the range that `mremap` is moving is one of the program's anonymous ones.
    is_moving: bool,
}

/// Launched programs share one. Each process that is joined has its own, with its children.
struct Segment {
    shared: &'static Shared,
    readers: Vec<Reader>,
    lanes: Vec<Lane>,
    programs: FxHashMap<u64, ShimProcess>,
}

pub struct Shim {
    pub environment: Vec<(String, String)>,
    segments: Vec<Segment>,
    joins: Joins,
    min_bytes: Option<u32>,
    /// Of all processes, since a block outlives its own in a child.
    stacks: Stacks,
    blocks: Blocks,
    unknown: Frame,
    waker: Waker,
    backoff: Backoff,
    /// When the lanes were last read, and when they are next.
    read_at: u64,
    next_read: u64,
    misses_blocks: bool,
}

fn sampling(min_bytes: Option<u32>) -> Sampling {
    min_bytes.map_or(Sampling::Exact, |bytes| Sampling::Every(bytes.max(2).into()))
}

impl Shim {
    /// `None` where it is not wanted, or cannot be had.
    pub fn start(setup: &mut Setup) -> Option<Self> {
        let program = Path::new(OsStr::from_bytes(&setup.plan.program));
        let obstacle = match setup.subject.launched().map(|_| Blindness::of(program, setup.user.uid)) {
            _ if setup.plan.knobs.leaves_heap_unnamed => return None,
            None if !may_join(setup) => {
                "the program was not launched by farprof. With --pid and --intrusive, blocks from then on are named"
            }
            Some(Some((Blindness::Static, _))) => "the program is linked statically",
            Some(Some((Blindness::Foreign, _))) => "the program is 32-bit or for another architecture",
            Some(Some((Blindness::SetId, _))) => "the program is setuid or setgid",
            Some(Some((Blindness::Sanitizer, _))) => "the program has a sanitizer",
            Some(Some((Blindness::InlineCalls, _))) => INLINE_CALLS,
            _ => "",
        };
        let opened = if obstacle.is_empty() { Self::open(setup) } else { Err(anyhow::anyhow!(obstacle)) };
        opened.map_err(|error| setup.sink.explain(format!("{UNNAMED}, since {error:#}."))).ok()
    }

    fn open(setup: &mut Setup) -> Result<Self> {
        let (waker, min_bytes) = (Waker::new()?, setup.plan.knobs.min_block_bytes);
        let (environment, segments, stacks, blocks, backoff) = Default::default();
        let mut this = Self {
            environment,
            segments,
            joins: Joins::new(sampling(min_bytes), waker.clone()),
            min_bytes,
            stacks,
            blocks,
            unknown: setup.sink.marker("[unknown]"),
            waker,
            backoff,
            read_at: 0,
            next_read: u64::MAX,
            misses_blocks: false,
        };
        if setup.subject.launched().is_some() {
            let library = shim_for_program(&setup.plan.program).install(setup.user)?;
            let (shared, address) = serve_shim(setup.user, this.waker.clone())?;
            this.environment =
                vec![("LD_PRELOAD".to_owned(), library), (VARIABLE.to_str()?.to_owned(), address)];
            this.add_segment(shared);
        }
        Ok(this)
    }

    fn add_segment(&mut self, shared: &'static Shared) {
        shared.sampling.store(sampling(self.min_bytes).to_word(), Relaxed);
        // That makes each block come with its time.
        shared.has_tasks.store(1, Relaxed);
        self.segments.push(Segment {
            shared,
            readers: Vec::new(),
            lanes: Vec::new(),
            programs: FxHashMap::default(),
        });
    }

    pub fn describe(&self) -> Option<String> {
        let which = self.min_bytes.map_or(String::new(), |bytes| format!(" of {bytes} bytes or more"));
        (!self.segments.is_empty()).then(|| format!("heap blocks{which} from the heap shim"))
    }

    pub fn join(&mut self, pids: &[u32], sink: &mut Sink) {
        pids.iter().for_each(|pid| self.joins.start(*pid));
        // Only set-up may wait.
        self.take_joins(if sink.now() == 0 { JOIN_PATIENCE } else { Duration::ZERO }, sink);
    }

    fn take_joins(&mut self, patience: Duration, sink: &mut Sink) {
        let deadline = Instant::now() + patience;
        while let Some((pid, outcome)) = self.joins.next(deadline) {
            match outcome {
                Outcome::Joined(shared) => {
                    self.add_segment(shared);
                    sink.explain(format!("{UNNAMED} if they are from before the heap shim joined."));
                }
                Outcome::Refused(reason) => {
                    let reason = reason.trim_end_matches('.');
                    sink.warn_of_detail(format!(
                        "{UNNAMED} in pid {pid}: the heap shim did not join it, since {reason}."
                    ));
                }
            }
        }
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.waker.as_fd()
    }

    pub fn deadline(&self) -> u64 {
        if self.segments.iter().any(|segment| segment.shared.has_rung()) { 0 } else { self.next_read }
    }

    /// No sample is still to come from before `drained_until`.
    pub fn turn(&mut self, is_readable: bool, drained_until: u64, sink: &mut Sink) {
        if is_readable {
            self.waker.clear();
            self.take_joins(Duration::ZERO, sink);
        }
        let all_shared = self.segments.iter().map(|segment| segment.shared);
        self.backoff
            .update(all_shared.clone().fold(is_readable, |was_rung, shared| shared.take_bell() | was_rung));
        let interval = all_shared.map(|shared| self.backoff.interval(shared)).min();
        self.read(sink);
        self.blocks.advance_to(drained_until);
        self.next_read = interval.map_or(u64::MAX, |interval| sink.now() + interval.as_nanos() as u64);
    }

    fn advance_to(&mut self, time: u64, sink: &mut Sink) {
        if time >= self.read_at {
            self.read(sink);
        }
        self.blocks.advance_to(time);
    }

    pub fn block_at(&mut self, at: Moment, address: u64, sink: &mut Sink) -> Option<Block> {
        self.advance_to(at.time, sink);
        let (start, kind, stack) = self.blocks.find(at.pid, address)?;
        Some(Block { start, kind, allocated_by: self.stacks.id(stack, sink) })
    }

    pub fn observe(&mut self, event: &TaskEvent, time: u64, sink: &mut Sink) {
        match *event {
            TaskEvent::Fork { pid, parent_pid, .. } if pid != parent_pid => {
                self.advance_to(time, sink);
                self.blocks.fork(parent_pid, pid);
            }
            TaskEvent::Name { pid, exec: true, .. } => {
                self.advance_to(time, sink);
                self.blocks.forget(pid);
            }
            _ => {}
        }
    }

    fn read(&mut self, sink: &mut Sink) {
        let (earliest, clock) = (std::mem::replace(&mut self.read_at, sink.now()), sink.clock());
        let page = rustix::param::page_size() as u64;
        for Segment { shared, readers, lanes, programs } in &mut self.segments {
            let (mut merge, now, mut count) = (Merge::start(shared, readers, sink), sink.now(), 0);
            lanes.resize_with(readers.len(), Lane::default);
            for (reader, lane) in readers.iter().zip(&*lanes).filter(|(reader, _)| reader.is_crowded()) {
                // It is waiting for us, and its spinning would take our CPU.
                if programs
                    .get(&lane.owner)
                    .and_then(|own| own.identity.pid())
                    .is_some_and(|pid| !has_own_filter(pid))
                {
                    reader.allow_sleep();
                }
            }
            while let Some((number, record)) = merge.next(readers) {
                let (lane, start, mut size) = (&mut lanes[number], record.word(0), record.word(1));
                if record.kind == kind::THREAD {
                    lane.owner = start;
                    programs
                        .entry(start)
                        .or_insert_with(|| ShimProcess::new(record, self.unknown, &[], sink));
                }
                let Some(process) = programs.get_mut(&lane.owner) else { continue };
                let mut stack = || process.stack_of(record, &lane.thread, &mut self.stacks);
                let change = match record.kind {
                    kind::ALLOCATE if size < self.min_bytes.unwrap_or(0).into() => continue,
                    kind::ALLOCATE => Kind::Allocate(stack()),
                    kind::FREE | kind::FREE_AT_ONCE | kind::FREED_UNSEEN => Kind::Free,
                    kind::MOVE_TO if !lane.is_moving => continue,
                    kind::MAP | kind::MOVE_TO => Kind::Map(stack()),
                    kind::UNMAP | kind::MOVE_FROM => {
                        if record.kind == kind::MOVE_FROM {
                            lane.is_moving = self.blocks.find(process.pid, start).is_some();
                        }
                        size = size.checked_next_multiple_of(page).unwrap_or(0);
                        Kind::Unmap
                    }
                    kind::TIME => {
                        lane.reading = start;
                        continue;
                    }
                    _ => {
                        process.take(record, &mut lane.thread, &mut self.stacks, sink);
                        continue;
                    }
                };
                // A process in a time namespace reads another clock, but wrote this since we last looked.
                let time = match change {
                    Kind::Allocate(_) | Kind::Map(_) => {
                        clock.time_of(Monotonic(lane.reading)).min(now).max(earliest)
                    }
                    Kind::Free | Kind::Unmap => UNTIMED,
                };
                if let Some(pid) = process.identity.pid() {
                    self.blocks.push(Change { time, pid, kind: change, start, size });
                    count += 1;
                }
            }
            self.blocks.fill_in_times(count, now);
        }
    }

    /// Forgets the programs that have ended or called exec, and those in which the shim has missed calls.
    pub fn retire(&mut self, sink: &mut Sink) {
        let ended = |segment: &Segment| gone(segment.programs.iter().map(|(key, process)| (*key, process)));
        let all_ended = Vec::from_iter(self.segments.iter().map(ended));
        self.read(sink);
        for (Segment { readers, lanes, programs, .. }, ended) in self.segments.iter_mut().zip(all_ended) {
            for (reader, lane) in readers.iter_mut().zip(lanes) {
                let (totals, Some(process)) = (reader.totals(), programs.get(&lane.owner)) else { continue };
                // Its frees go unseen, so its blocks may have become others.
                if totals.aside.load(Relaxed) != 0 || totals.lost_records.load(Relaxed) != 0 {
                    self.misses_blocks = true;
                    self.blocks.forget(process.pid);
                }
                if ended.contains(&lane.owner) {
                    reader.vacate();
                    *lane = Lane::default();
                }
            }
            ended.iter().filter_map(|key| programs.remove(key)).for_each(|process| process.forget(sink));
        }
        self.blocks.retain(|pid| sink.tasks().space(pid).is_some() || crate::subject::is_running(pid));
    }

    pub fn finish(&mut self, sink: &mut Sink) {
        self.joins.end();
        self.segments.iter().for_each(|segment| segment.shared.close());
        let programs = self.segments.iter().flat_map(|segment| segment.programs.values());
        let pids = Vec::from_iter(programs.filter_map(|process| process.identity.pid()));
        self.retire(sink);
        self.joins.dismiss(pids.into_iter());
        let kept_out = |shared: &Shared| {
            shared.absent.load(Relaxed) != 0 || shared.threads_without_lane.load(Relaxed) > 0
        };
        if self.misses_blocks || self.segments.iter().any(|segment| kept_out(segment.shared)) {
            sink.warn_of_detail(format!(
                "{UNNAMED} where the heap shim stepped aside or fell behind. `farprof collect memory-consumption` says why."
            ));
        }
        if self.blocks.has_left_out {
            sink.warn_of_detail(format!("{UNNAMED} while a process has over {MAX_SMALL_BLOCKS} small ones."));
        }
    }
}
