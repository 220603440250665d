//! What every method of recording shares: the clock, the tasks and their files, and the way out.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use farprof_capture::{
    AddressSpace, Capture, FileIdentity, LoadedModule, Loader, MappedFile, Moment, TaskEvent,
};
use farprof_elf::{FileOffset, ProcessAddr};
use farprof_sys::{clock, procfs};
use farprof_unwind::{Arch, Walker};
use farprof_wire::collector::{FromCollector, LoginUser, Plan};
use farprof_wire::threading::TASK;
use farprof_wire::{LabelsId, LossKind, MAX_STACK_FRAMES, Module, ModuleKind, Note, Record, ThreadId};

use super::SECOND;
use super::debug_tables::DebugTables;
use super::files::Files;
use super::itt::TaskFinder;
use super::output::Output;
use super::runtimes::Runtimes;
use super::thinning::{Keep, Thinning};
use crate::namer::Namer;

/// A cut link loses at most this much, and the names of as much again.
const FLUSH_INTERVAL: u64 = SECOND;
const MAX_NOTES: usize = 32;

pub struct Recording {
    pub capture: Capture,
    /// Set when the program may use ITT.
    pub task_finder: Option<TaskFinder>,
    pub runtimes: Rc<RefCell<Runtimes>>,
    files: Files,
    namer: Namer,
    output: Output,
    /// The monotonic clock at time zero.
    start: u64,
    next_flush: u64,
    segment_length: Option<u64>,
    segment_end: u64,
    thinning: Thinning,
    losses: BTreeMap<LossKind, u64>,
    notes: HashSet<String>,
}

impl Recording {
    pub fn start(plan: &Plan, user: LoginUser, output: Output) -> Result<Self> {
        let names_out = output.clone();
        let namer =
            Namer::spawn(&plan.naming, user, move |chunk| names_out.send(FromCollector::Chunk(chunk)))
                .context("cannot start the agent's namer")?;
        let mut walker = Walker::new(Arch::NATIVE, MAX_STACK_FRAMES);
        if Arch::NATIVE == Arch::Aarch64 {
            // A signature takes the bits above the address space, and our stack is at its top.
            walker.code_mask = u64::MAX >> (&raw const walker as u64).leading_zeros();
        }
        let kernel = Module { kind: ModuleKind::Kernel, path: "[kernel]".to_owned(), build_id: Vec::new() };
        let mut capture = Capture::new(walker, kernel.clone(), true);
        let start = clock::monotonic();
        let keeps_interpreter = plan.knobs.get("interpreter-frames").is_some_and(|value| value == "true");
        let runtimes = Rc::new(RefCell::new(Runtimes::new(start, keeps_interpreter, &mut capture.writer)));
        let segment_length = plan.segment_seconds.map(|seconds| ((seconds * 1e9) as u64).max(1));
        let mut recording = Self {
            files: Files::new(capture.kernel, kernel, DebugTables::new(&plan.naming, output.clone())),
            capture,
            task_finder: None,
            runtimes,
            namer,
            output,
            start,
            next_flush: 0,
            segment_length,
            segment_end: segment_length.unwrap_or(u64::MAX),
            thinning: Thinning::new(),
            losses: BTreeMap::new(),
            notes: HashSet::new(),
        };
        recording.run_record(Record::Started { unix_ns: clock::unix() });
        Ok(recording)
    }

    /// The monotonic clock's reading at time zero.
    pub fn time_zero(&self) -> u64 {
        self.start
    }

    pub fn now(&self) -> u64 {
        clock::monotonic() - self.start
    }

    /// The ITT task that a thread was in, a short while ago.
    pub fn task_at(&self, tid: u32, time: u64) -> Option<Arc<str>> {
        self.task_finder.as_ref()?.task_at(tid, time)
    }

    /// The labels of a sample that has just been taken: its task, and `more`.
    pub fn labels_at(&mut self, at: Moment, more: Option<(&str, String)>) -> LabelsId {
        let task = self.task_at(at.tid, at.time).map(|task| (TASK, task.to_string()));
        let labels: Vec<_> =
            task.into_iter().chain(more).map(|(key, value)| (key.to_owned(), value)).collect();
        self.capture.writer.labels(&labels)
    }

    pub fn run_record(&mut self, record: Record) {
        self.capture.writer.run_record(record);
    }

    /// Says in the summary, once, something that limits trust in the profile.
    pub fn warn(&mut self, text: String) {
        self.note(Note { limits_trust: true, text });
    }

    /// Says in the summary, once, something that helps to read the profile.
    pub fn explain(&mut self, text: String) {
        self.note(Note { limits_trust: false, text });
    }

    /// The thread to charge with a figure that is known only for the process.
    pub fn any_thread(&mut self, pid: u32) -> ThreadId {
        self.capture.tasks.any_thread_id(pid, &mut self.capture.writer)
    }

    pub fn note(&mut self, note: Note) {
        if self.notes.len() < MAX_NOTES && self.notes.insert(note.text.clone()) {
            self.run_record(Record::Note(note));
        }
    }

    pub fn lose(&mut self, kind: LossKind, count: u64) {
        *self.losses.entry(kind).or_default() += count;
    }

    pub fn is_congested(&self) -> bool {
        self.output.is_congested()
    }

    /// Whether to drop a sample because the link is too slow. If so, it has been counted.
    pub fn sheds(&mut self) -> bool {
        let congested = self.output.is_congested();
        if congested {
            self.lose(LossKind::Shed, 1);
        }
        congested
    }

    /// How many periodic samples this one is to stand for. If `None`, it has been counted as shed.
    pub fn stands_for(&mut self, at: Moment) -> Option<u64> {
        let count = self.keep().stands_for(at).filter(|_| !self.output.is_congested());
        if count.is_none() {
            self.lose(LossKind::Shed, 1);
        }
        count
    }

    pub fn keep(&self) -> Keep {
        self.thinning.keep()
    }

    /// Leaves the last `nanoseconds` out of the recording's time.
    #[cfg(feature = "replay")]
    pub fn skip(&mut self, nanoseconds: u64) {
        self.start += nanoseconds;
    }

    /// Takes note that records were being taken in from `start` until now.
    pub fn worked_since(&mut self, start: u64) {
        self.thinning.worked(start, self.now(), self.output.backlog());
    }

    pub fn apply(&mut self, event: &TaskEvent) {
        let module = self.capture.apply(event, &mut self.files);
        let mut runtimes = self.runtimes.borrow_mut();
        runtimes.observe(event, module.as_deref());
        if self.capture.rewriter.is_none() && runtimes.are_in_use() {
            self.capture.rewriter = Some(self.runtimes.clone());
        }
    }

    /// When to take in samples next, if they come every `period` and some cannot wait for a batch.
    pub fn next_prompt_wake(&self, period: u64) -> u64 {
        self.runtimes.borrow_mut().next_wake(self.now(), period)
    }

    fn tick_runtimes(&mut self, is_last: bool) {
        let notes = self.runtimes.borrow_mut().tick(&self.capture.tasks, is_last);
        notes.into_iter().for_each(|note| self.note(note));
    }

    pub fn add_tables(&self, module: farprof_wire::ModuleId, debug_frame: Vec<u8>) {
        if let Some(module) = self.files.by_id(module) {
            module.add_debug_frame(debug_frame);
        }
    }

    /// Learns a running process's threads and mappings from /proc.
    pub fn adopt(&mut self, pid: u32) {
        let mut threads = procfs::threads(pid);
        threads.sort_by_key(|tid| *tid != pid);
        for tid in threads {
            if let Some(name) = procfs::thread_name(pid, tid) {
                self.apply(&TaskEvent::Name { pid, tid, name: name.as_bytes(), exec: false });
            }
        }
        self.reread_maps(pid);
    }

    pub fn reread_maps(&mut self, pid: u32) {
        let maps = procfs::read_maps(pid).unwrap_or_else(|error| {
            if error.kind() == std::io::ErrorKind::PermissionDenied {
                self.warn(
                    "Some processes' mappings could not be read, so their frames have no names. Add --sudo."
                        .into(),
                );
            }
            Vec::new()
        });
        for map in procfs::parse_maps(&maps).filter(|map| map.executable) {
            self.apply_mapping(pid, &map);
        }
    }

    pub fn apply_mapping(&mut self, pid: u32, map: &procfs::Mapping) {
        self.apply(&TaskEvent::Map { pid, mapped: mapped_file(map) });
    }

    /// Adds a mapping to an address space that the caller keeps, and gives its module.
    pub fn map_into(
        &mut self,
        space: &mut AddressSpace,
        pid: u32,
        map: &procfs::Mapping,
    ) -> Arc<LoadedModule> {
        let module = self.files.load(pid, &mapped_file(map), &mut self.capture.writer);
        space.map(&mapped_file(map), &module);
        module
    }

    pub fn next_flush(&self) -> u64 {
        if self.capture.writer.is_full() { 0 } else { self.next_flush.min(self.segment_end) }
    }

    /// Whether a flush at `time` ends a segment, which may then be read without the next.
    pub fn ends_segment(&self, time: u64) -> bool {
        time >= self.segment_end || self.capture.writer.is_full()
    }

    pub fn flush(&mut self) {
        let now = self.now();
        let on_schedule = now >= self.segment_end;
        let end_segment = self.ends_segment(now);
        self.tick_runtimes(false);
        self.send(now, end_segment);
        if end_segment {
            self.capture.writer.record(Record::SegmentStart { time: now });
        }
        if let Some(length) = self.segment_length.filter(|_| on_schedule) {
            self.segment_end = (now / length + 1) * length;
        }
        self.next_flush = now + FLUSH_INTERVAL;
    }

    fn send(&mut self, time: u64, end_segment: bool) {
        for (kind, count) in std::mem::take(&mut self.losses).into_iter().filter(|(_, count)| *count > 0) {
            self.capture.writer.record(Record::Loss { time, kind, count });
        }
        let mut flushed = self.capture.flush(end_segment);
        let names = self.runtimes.borrow_mut().names(&flushed);
        for chunk in flushed.chunks.drain(..).chain(names) {
            self.output.send(FromCollector::Chunk(chunk));
        }
        self.files.hand_over(&flushed.new_frames, &self.namer);
        self.namer.name(&flushed, self.runtimes.borrow_mut().take_sources());
    }

    /// `End` goes last, so a result that has it has all its names too.
    pub fn finish(mut self, end: u64) {
        self.capture.release_held();
        self.tick_runtimes(true);
        self.send(end, false);
        self.namer.finish();
        let end = Record::seal(farprof_wire::RUN_SEGMENT, &[Record::End { time: end }]);
        self.output.send(FromCollector::Chunk(end));
        // Freeing the tables and unmapping the files would only delay the summary.
        std::mem::forget((self.capture, self.files));
    }
}

fn mapped_file<'a>(map: &procfs::Mapping<'a>) -> MappedFile<'a> {
    MappedFile {
        start: ProcessAddr(map.start),
        length: map.end - map.start,
        offset: FileOffset(map.offset),
        path: map.path,
        identity: FileIdentity::Inode(map.inode),
    }
}
