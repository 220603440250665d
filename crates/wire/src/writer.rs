//! Turns definitions, stacks and samples into chunks. The agent, imports and tests all use it.
//!
//! Invariant: a definition goes out before the first chunk of each segment that uses it.

mod editor;

use std::hash::Hash;

use rustc_hash::{FxHashMap, FxHashSet};

pub use self::editor::Editor;
use crate::samples::PendingSamples;
use crate::stacks::StackInterner;
use crate::*;

/// These bound the writer's tables to about 20 MB, and what a reader holds for one segment.
const FULL_STACKS: usize = 450_000;
const FULL_FRAMES: usize = 110_000;
const FULL_LABELS: usize = 50_000;
const FULL_SAMPLES: usize = 4 << 20;

/// Definitions of one kind, each with the last segment that holds it.
struct Definitions<Id, T> {
    made: u32,
    entries: FxHashMap<Id, (T, Option<u32>)>,
}

impl<Id, T> Default for Definitions<Id, T> {
    fn default() -> Self {
        Self { made: 0, entries: FxHashMap::default() }
    }
}

impl<Id: Copy + Eq + Hash, T: Clone> Definitions<Id, T> {
    fn add(&mut self, id: fn(u32) -> Id, value: T) -> Id {
        let id = id(self.made);
        self.made += 1;
        self.entries.insert(id, (value, None));
        id
    }

    /// The definition, unless `segment` has it already.
    fn send(&mut self, id: Id, segment: u32) -> Option<T> {
        let (value, sent) = self.entries.get_mut(&id)?;
        (sent.replace(segment) != Some(segment)).then(|| value.clone())
    }

    /// Changes a definition, and returns it if `segment` holds the old one.
    fn change(&mut self, id: Id, segment: u32, change: impl FnOnce(&mut T)) -> Option<T> {
        let (value, sent) = self.entries.get_mut(&id)?;
        change(value);
        (*sent == Some(segment)).then(|| value.clone())
    }
}

/// What [`ResultWriter::flush`] hands over.
#[derive(Debug, Default)]
pub struct Flushed {
    /// Of source 0, to be stored in this order.
    pub chunks: Vec<SealedChunk>,
    pub segment: u32,
    /// The frames that are new to the segment, and so need names.
    pub new_frames: Vec<Frame>,
    /// The innermost frame of each sample, to tell which functions are hot.
    pub leaves: Vec<Frame>,
}

#[derive(Default)]
pub struct ResultWriter {
    /// How often to halve the size at which a segment is full.
    pub halvings: u32,
    finished_segments: u32,
    modules: Definitions<ModuleId, Module>,
    processes: Definitions<ProcessId, Process>,
    threads: Definitions<ThreadId, Thread>,
    series: Definitions<SeriesId, Series>,
    labels: FxHashMap<Vec<(String, String)>, LabelsId>,
    labels_by_id: Vec<Vec<(String, String)>>,
    editor: Option<Box<dyn Editor>>,
    /// If there are any, other processes' samples and gauges are dropped.
    kept_pids: FxHashSet<u32>,
    stacks: StackInterner,
    pending: Vec<PendingSamples>,
    segment_samples: usize,
    run_records: Vec<Record>,
    records: Vec<Record>,
    flushed: Flushed,
}

impl ResultWriter {
    /// Stack and label ids hold only while this stays the same.
    pub fn segment(&self) -> u32 {
        RUN_SEGMENT + 1 + self.finished_segments
    }

    pub fn add_module(&mut self, module: Module) -> ModuleId {
        self.modules.add(ModuleId, module)
    }

    pub fn add_process(&mut self, process: Process) -> ProcessId {
        self.processes.add(ProcessId, process)
    }

    pub fn add_thread(&mut self, thread: Thread) -> ThreadId {
        self.threads.add(ThreadId, thread)
    }

    pub fn add_series(&mut self, series: Series) -> SeriesId {
        self.pending.push(PendingSamples::default());
        self.series.add(SeriesId, series)
    }

    pub fn rename_thread(&mut self, id: ThreadId, name: String) {
        let changed = self.threads.change(id, self.segment(), |thread| thread.name = name);
        self.records.extend(changed.map(|thread| Record::Thread(id, thread)));
    }

    pub fn rename_process(&mut self, id: ProcessId, name: String) {
        let changed = self.processes.change(id, self.segment(), |process| process.name = name);
        self.records.extend(changed.map(|process| Record::Process(id, process)));
    }

    /// Frees the definition of a thread that will have no more samples.
    pub fn forget_thread(&mut self, id: ThreadId) {
        self.threads.entries.remove(&id);
    }

    pub fn forget_process(&mut self, id: ProcessId) {
        self.processes.entries.remove(&id);
    }

    pub fn labels(&mut self, labels: &[(String, String)]) -> LabelsId {
        if labels.is_empty() {
            return LabelsId(0);
        }
        self.labels.get(labels).copied().unwrap_or_else(|| {
            let id = LabelsId(self.labels.len() as u32 + 1);
            self.labels.insert(labels.to_vec(), id);
            self.labels_by_id.push(labels.to_vec());
            self.records.push(Record::Labels(id, labels.to_vec()));
            id
        })
    }

    /// The stack of `frame` called from `callers`. Keep it within [`MAX_STACK_FRAMES`].
    #[inline]
    pub fn push_frame(&mut self, callers: StackId, frame: Frame) -> StackId {
        self.stacks.extend(callers, [frame].iter())
    }

    #[inline]
    pub fn stack<'a, Frames>(&mut self, end: StackEnd, outermost_first: Frames) -> StackId
    where
        Frames: IntoIterator<Item = &'a Frame, IntoIter: ExactSizeIterator + Clone>,
    {
        let frames = outermost_first.into_iter();
        let cut = frames.len().saturating_sub(MAX_STACK_FRAMES);
        self.stacks.extend(if cut > 0 { StackEnd::TooDeep } else { end }.root(), frames.skip(cut))
    }

    /// Adds a sample, with one value for each metric of its series.
    pub fn sample(&mut self, series: SeriesId, sample: Sample, values: &[u64]) {
        if !self.kept_pids.is_empty()
            && self.pid_and_tid(sample.thread).is_some_and(|(pid, _)| !self.keeps(pid))
        {
            return;
        }
        if let Some(mut editor) = self.editor.take() {
            editor.edit(series, sample, values, self);
            self.editor = Some(editor);
            return;
        }
        let segment = self.segment();
        let pending = &mut self.pending[series.0 as usize];
        if pending.samples.last().is_none_or(|last| last.thread != sample.thread)
            && let Some(thread) = self.threads.send(sample.thread, segment)
        {
            let process = self.processes.send(thread.process, segment);
            self.records.extend(process.map(|process| Record::Process(thread.process, process)));
            self.records.push(Record::Thread(sample.thread, thread));
        }
        pending.samples.push(sample);
        pending.values.extend(values);
        self.segment_samples += 1;
        if pending.samples.len() == MAX_BLOCK_SAMPLES {
            self.seal_pending();
        }
    }

    /// Makes the new samples of these series replace their earlier ones: see [`Record::Snapshot`].
    pub fn end_level_snapshot(&mut self, series: &[SeriesId]) {
        self.seal_pending();
        self.records.extend(series.iter().map(|series| Record::Snapshot(*series)));
    }

    /// Adds a record about the whole run.
    pub fn run_record(&mut self, record: Record) {
        self.run_records.push(record);
    }

    /// Adds a record to the current segment.
    pub fn record(&mut self, record: Record) {
        if !matches!(&record, Record::Gauge(gauge) if !self.keeps(gauge.pid)) {
            self.records.push(record);
        }
    }

    /// From the first call on, only the processes that it has named are recorded.
    pub fn keep_only(&mut self, pids: &[u32]) {
        self.kept_pids.extend(pids);
    }

    fn keeps(&self, pid: u32) -> bool {
        self.kept_pids.is_empty() || self.kept_pids.contains(&pid)
    }

    /// Whether the caller should call [`Self::finish_segment`] before its next stack.
    pub fn is_full(&self) -> bool {
        self.stacks.stacks() >= FULL_STACKS >> self.halvings
            || self.stacks.frames.len() >= FULL_FRAMES >> self.halvings
            || self.labels.len() >= FULL_LABELS >> self.halvings
            || self.segment_samples >= FULL_SAMPLES >> self.halvings
    }

    /// Everything added since the last flush.
    pub fn flush(&mut self) -> Flushed {
        self.seal_pending();
        self.flushed.segment = self.segment();
        std::mem::take(&mut self.flushed)
    }

    /// Adds to [`Flushed::leaves`] a frame of this segment that matters without being innermost.
    pub fn count_as_leaf(&mut self, frame: Frame) {
        self.flushed.leaves.push(frame);
    }

    /// Flushes, then starts a segment with empty tables.
    pub fn finish_segment(&mut self) -> Flushed {
        let flushed = self.flush();
        self.finished_segments += 1;
        self.stacks = StackInterner::default();
        self.labels = FxHashMap::default();
        self.labels_by_id.clear();
        self.segment_samples = 0;
        flushed
    }

    fn seal_pending(&mut self) {
        let segment = self.segment();
        for frame in self.stacks.new_frames() {
            let module = self.modules.send(frame.module, segment);
            self.records.extend(module.map(|module| Record::Module(frame.module, module)));
        }
        for id in (0..self.series.made).map(SeriesId) {
            self.records.extend(self.series.send(id, segment).map(|series| Record::Series(id, series)));
        }
        self.flushed.new_frames.extend(self.stacks.new_frames());

        let samples = self.pending.iter().flat_map(|pending| &pending.samples);
        self.flushed.leaves.extend(samples.filter_map(|sample| self.stacks.leaf_of(sample.stack)));

        let (chunks, first_new) = (&mut self.flushed.chunks, self.stacks.first_new());
        let mut seal_records = |segment, records: &mut Vec<Record>| {
            chunks.extend(Record::seal_all(segment, &std::mem::take(records)));
        };
        seal_records(RUN_SEGMENT, &mut self.run_records);
        seal_records(segment, &mut self.records);
        chunks.extend(
            self.stacks.take().map(|stacks| SealedChunk::new(ChunkKind::Stacks, 0, segment, &stacks)),
        );
        for (id, pending) in (0..).map(SeriesId).zip(&mut self.pending) {
            if !pending.samples.is_empty() {
                chunks.push(SealedChunk::new(ChunkKind::Samples, 0, segment, &pending.take(id, first_new)));
            }
        }
    }
}
