//! What every method of recording shares: the clock, the tasks and their files, and the way out.
//!
//! Invariant: weight is conserved. Overload or a slow link may cost a row its stack, and never its
//! values. So a row is either written or given to [`Recording::sheds`] or [`Recording::weigh`],
//! which add it to a [`Coarse`] total and count it as shed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::panic::Location;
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
use farprof_wire::{
    Frame, LabelsId, LossKind, MAX_STACK_FRAMES, Module, ModuleKind, Note, Record, SeriesId, ThreadId,
};

use super::SECOND;
use super::budget::RingBudget;
use super::coarse::{Coarse, Key};
use super::debug_tables::DebugTables;
use super::files::Files;
use super::itt::TaskFinder;
use super::notes::Notes;
use super::output::Output;
use super::run_clock::RunClock;
use super::runtimes::Runtimes;
use super::thinning::{Keep, Thinning};
use crate::namer::Namer;

/// A cut link loses at most this much, and the names of as much again.
const FLUSH_INTERVAL: u64 = SECOND;

/// What is left of a row without its stack.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub series: SeriesId,
    pub at: Moment,
    /// How long it lasts, if it is a span.
    pub length: u64,
    pub labels: LabelsId,
    pub values: &'a [u64],
    /// The frame to show it under, in place of `[unsampled]`.
    pub frame: Option<Frame>,
}

impl<'a> Row<'a> {
    pub fn new(series: SeriesId, at: Moment, labels: LabelsId, values: &'a [u64]) -> Self {
        Self { series, at, length: 0, labels, values, frame: None }
    }
}

pub struct Recording {
    pub capture: Capture,
    pub clock: RunClock,
    pub ring_budget: RingBudget,
    /// The frame `[unsampled]`.
    pub unsampled: Frame,
    /// Set when the program may use ITT.
    pub task_finder: Option<TaskFinder>,
    pub runtimes: Rc<RefCell<Runtimes>>,
    files: Files,
    namer: Namer,
    output: Output,
    next_flush: u64,
    segment_length: Option<u64>,
    segment_end: u64,
    thinning: Thinning,
    losses: BTreeMap<LossKind, u64>,
    coarse: Coarse,
    notes: Notes,
    /// They wait here for the next flush, so that `Started` can go first.
    run_records: Vec<Record>,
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
        let clock = RunClock::stopped();
        let keeps_interpreter = plan.knobs.get("interpreter-frames").is_some_and(|value| value == "true");
        let runtimes = Rc::new(RefCell::new(Runtimes::new(clock, keeps_interpreter, &mut capture.writer)));
        let segment_length = plan.segment_seconds.map(|seconds| ((seconds * 1e9) as u64).max(1));
        Ok(Self {
            files: Files::new(capture.kernel, kernel, DebugTables::new(&plan.naming, output.clone())),
            unsampled: capture.marker("[unsampled]"),
            capture,
            clock,
            ring_budget: RingBudget::new(procfs::online_cpus().len(), farprof_sys::free_memory()),
            task_finder: None,
            runtimes,
            namer,
            output,
            next_flush: 0,
            segment_length,
            segment_end: segment_length.unwrap_or(u64::MAX),
            thinning: Thinning::new(),
            losses: BTreeMap::new(),
            coarse: Coarse::default(),
            notes: Notes::default(),
            run_records: Vec::new(),
        })
    }

    /// Set-up is over: this is time zero.
    pub fn begin(&mut self) {
        self.clock.start();
        self.run_records.insert(0, Record::Started { unix_ns: clock::unix() });
    }

    pub fn now(&self) -> u64 {
        self.clock.now()
    }

    /// The ITT task that a thread was in, a short while ago.
    pub fn task_at(&self, tid: u32, time: u64) -> Option<Arc<str>> {
        self.task_finder.as_ref()?.task_at(tid, time)
    }

    /// The same, by a reading of the monotonic clock that the thread took itself.
    pub fn task_at_own_time(&self, tid: u32, reading: u64) -> Option<Arc<str>> {
        self.task_finder.as_ref()?.task_at_own_time(tid, reading)
    }

    /// The labels of a sample that has just been taken: its task, and `more`.
    pub fn labels_at(&mut self, at: Moment, more: Option<(&str, String)>) -> LabelsId {
        let task = self.task_at(at.tid, at.time).map(|task| (TASK, task.to_string()));
        let labels: Vec<_> =
            task.into_iter().chain(more).map(|(key, value)| (key.to_owned(), value)).collect();
        self.capture.writer.labels(&labels)
    }

    pub fn run_record(&mut self, record: Record) {
        self.run_records.push(record);
    }

    /// Says in the summary, once, something that limits trust in the profile.
    #[track_caller]
    pub fn warn(&mut self, text: String) {
        self.note(Note { limits_trust: true, text });
    }

    /// Says in the summary, once, something that helps to read the profile.
    #[track_caller]
    pub fn explain(&mut self, text: String) {
        self.note(Note { limits_trust: false, text });
    }

    /// The thread to charge with a figure that is known only for the process.
    pub fn any_thread(&mut self, pid: u32) -> ThreadId {
        self.capture.tasks.any_thread_id(pid, &mut self.capture.writer)
    }

    #[track_caller]
    pub fn note(&mut self, note: Note) {
        self.run_records.extend(self.notes.admit(note, Location::caller()).map(Record::Note));
    }

    pub fn lose(&mut self, kind: LossKind, count: u64) {
        *self.losses.entry(kind).or_default() += count;
    }

    pub fn is_congested(&self) -> bool {
        self.output.is_congested()
    }

    /// Whether the link is too slow for a row's stack. If so, the row's values are taken care of.
    /// The caller writes it only if not.
    #[must_use]
    pub fn sheds(&mut self, row: Row) -> bool {
        let congested = self.is_congested();
        if congested {
            let (key, during) = (self.coarse_key(row), row.at.time..row.at.time + row.length);
            self.coarse.add(key, row.frame.unwrap_or(self.unsampled), during, row.values);
            self.lose(LossKind::Shed, 1);
        }
        congested
    }

    /// As [`Self::sheds`], for periodic samples, which are thinned too. The row's first value is
    /// the sample's weight, and the others must be zero.
    ///
    /// A sample that is kept also stands for those of its thread that were shed just before it.
    /// So this gives the weight to write it with, or `None` if it is shed.
    pub fn weigh(&mut self, row: Row) -> Option<u64> {
        if self.sheds(row) {
            return None;
        }
        let is_kept = self.keep().keeps(row.at);
        if is_kept && self.coarse.is_empty() {
            return Some(row.values[0]);
        }
        let key = self.coarse_key(row);
        if is_kept {
            return Some(row.values[0] + self.coarse.take_carried(key));
        }
        self.coarse.carry(key, self.unsampled, row.at.time..row.at.time, row.values);
        self.lose(LossKind::Shed, 1);
        None
    }

    fn coarse_key(&mut self, Row { series, at, labels, .. }: Row) -> Key {
        let thread = self.capture.tasks.thread_id(at.pid, at.tid, &mut self.capture.writer);
        match (Key { series, thread, labels }) {
            key if self.coarse.has_room_for(key) => key,
            _ => Key { series, thread: self.any_thread(at.pid), labels: LabelsId::default() },
        }
    }

    pub fn keep(&self) -> Keep {
        self.thinning.keep()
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
        if on_schedule {
            self.run_records.extend(self.notes.counts(false).into_iter().map(Record::Note));
        }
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
        self.coarse.write(&mut self.capture.writer);
        for record in self.run_records.drain(..) {
            self.capture.writer.run_record(record);
        }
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
        self.run_records.extend(self.notes.counts(true).into_iter().map(Record::Note));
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
