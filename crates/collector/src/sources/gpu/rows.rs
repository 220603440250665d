//! Writes work and waits for devices as rows.

use std::ops::Range;
use std::sync::Arc;

use farprof_shm::gpu::MAX_NAME_BYTES;
use farprof_wire::gpu::*;
use farprof_wire::threading::TASK;
use farprof_wire::{Frame, LabelsId, Metric, Sample, Series, SeriesId, ThreadId, UNKNOWN_CPU, Unit};
use rustc_hash::FxHashMap;

use crate::preloaded::stacks::{Node, Stacks};
use crate::sink::Sink;

const MAX_NAME_BYTES_IN_ALL: usize = 64 << 20;

/// So many callers of a launch count as hot, since the program's own line is usually among them.
const LAUNCHING_FRAMES: usize = 4;

/// The work's name, its queue and its task.
type LabelsKey = (u64, Option<Arc<Queue>>, Option<Arc<str>>);

/// Who launched or waited.
#[derive(Clone)]
pub struct Origin {
    pub stack: Node,
    pub thread: ThreadId,
    pub task: Option<Arc<str>>,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Queue {
    pub name: String,
    pub device: String,
}

pub struct Work<'a> {
    pub name: u64,
    pub queue: Option<&'a Arc<Queue>>,
    pub start: u64,
    pub length: u64,
    /// From its launch to its start.
    pub queued: u64,
    pub bytes: u64,
}

pub struct Rows {
    pub paused: bool,
    pub unknown: Frame,
    synchronize: Frame,
    /// Defined with their first rows, since a result of zeros would mislead.
    work: Option<SeriesId>,
    synchronizations: Option<SeriesId>,
    names: FxHashMap<u64, Vec<u8>>,
    name_bytes: usize,
    frames: FxHashMap<u64, Frame>,
    /// They hold within this segment.
    labels: FxHashMap<LabelsKey, LabelsId>,
    segment: u32,
}

pub fn work_metrics() -> [Metric; 4] {
    [
        Metric::new(GPU_TIME, Unit::Nanoseconds),
        Metric::new(GPU_COUNT, Unit::Count),
        Metric::new(GPU_BYTES, Unit::Bytes),
        Metric::new(GPU_QUEUED_TIME, Unit::Nanoseconds),
    ]
}

impl Rows {
    pub fn new(paused: bool, sink: &mut Sink) -> Self {
        Self {
            paused,
            unknown: sink.marker("[unknown]"),
            synchronize: sink.marker("[waiting for the GPU]"),
            work: None,
            synchronizations: None,
            names: FxHashMap::default(),
            name_bytes: 0,
            frames: FxHashMap::default(),
            labels: FxHashMap::default(),
            segment: sink.segment(),
        }
    }

    pub fn has_work(&self) -> bool {
        self.work.is_some()
    }

    /// Takes the piece of a name that starts at `offset`. A name can be sent many times.
    pub fn define_name(&mut self, hash: u64, offset: usize, words: impl Iterator<Item = u64>) {
        if self.name_bytes < MAX_NAME_BYTES_IN_ALL
            && offset == self.names.get(&hash).map_or(0, Vec::len)
            && offset < MAX_NAME_BYTES
        {
            let name = self.names.entry(hash).or_default();
            name.extend(words.flat_map(u64::to_le_bytes).take_while(|byte| *byte != 0));
            self.name_bytes += name.len() - offset + size_of::<(u64, Vec<u8>)>();
        }
    }

    pub fn name(&self, hash: u64) -> String {
        self.names.get(&hash).map_or("[unknown]".into(), |name| String::from_utf8_lossy(name).into_owned())
    }

    pub fn write_work(&mut self, origin: &Origin, work: &Work, stacks: &mut Stacks, sink: &mut Sink) {
        let series = || Series { name: WORK.to_owned(), metrics: work_metrics().to_vec(), spans: true };
        let series = *self.work.get_or_insert_with(|| sink.add_series(series()));
        if std::mem::replace(&mut self.segment, sink.segment()) != sink.segment() {
            self.labels.clear();
        }
        let key = (work.name, work.queue.cloned(), origin.task.clone());
        let labels = self.labels.get(&key).copied().unwrap_or_else(|| {
            let task = [(GPU_TASK, farprof_demangle::function_name(&self.name(work.name)))];
            let queue = work
                .queue
                .iter()
                .flat_map(|queue| [(GPU_QUEUE, queue.name.clone()), (GPU_DEVICE, queue.device.clone())]);
            let labels = labels_of(origin, task.into_iter().chain(queue), sink);
            self.labels.insert(key, labels);
            labels
        });
        let frame = self.frames.get(&work.name).copied().unwrap_or_else(|| {
            let frame = sink.runtimes().add_gpu_frame(&self.name(work.name)).unwrap_or(self.unknown);
            self.frames.extend(self.names.contains_key(&work.name).then_some((work.name, frame)));
            frame
        });
        let sample = sample_of(origin, work.start, labels);
        sink.write_span(series, sample, frame, &[work.length, 1, work.bytes, work.queued], |sink| {
            stacks.outwards(origin.stack).take(LAUNCHING_FRAMES).for_each(|frame| sink.count_as_hot(frame));
            stacks.id(origin.stack, sink)
        });
    }

    pub fn write_synchronization(
        &mut self,
        origin: &Origin,
        during: Range<u64>,
        stacks: &mut Stacks,
        sink: &mut Sink,
    ) {
        let metrics =
            || vec![Metric::new(GPU_SYNC_TIME, Unit::Nanoseconds), Metric::new(GPU_SYNC_COUNT, Unit::Count)];
        let series = || Series { name: SYNCHRONIZATIONS.to_owned(), metrics: metrics(), spans: true };
        let series = *self.synchronizations.get_or_insert_with(|| sink.add_series(series()));
        let (labels, length) =
            (labels_of(origin, std::iter::empty(), sink), during.end.saturating_sub(during.start));
        let sample = sample_of(origin, during.start, labels);
        sink.write_span(series, sample, self.synchronize, &[length, 1], |sink| stacks.id(origin.stack, sink));
    }
}

fn labels_of<'a>(
    origin: &Origin,
    more: impl Iterator<Item = (&'a str, String)>,
    sink: &mut Sink,
) -> LabelsId {
    let all = origin.task.iter().map(|task| (TASK, task.to_string())).chain(more);
    sink.labels(&Vec::from_iter(all.map(|(key, value)| (key.to_owned(), value))))
}

fn sample_of(origin: &Origin, time: u64, labels: LabelsId) -> Sample {
    Sample {
        time,
        thread: origin.thread,
        cpu: UNKNOWN_CPU,
        stack: Default::default(),
        labels,
        inferred_frames: 0,
    }
}
