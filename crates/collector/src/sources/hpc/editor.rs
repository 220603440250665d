//! Amends every sample: it gets its rank and region, a worker's stack continues from the fork, and its
//! CPU time is either effective time or spin time.
//!
//! Invariant: a worker gets the callers of the very run of the region that it was in, or none.

use std::sync::{Arc, Mutex};

use farprof_capture::AddressSpace;
use farprof_shm::hpc::MAX_DEPTH;
use farprof_wire::hpc::{EFFECTIVE_TIME, Layer, MPI_TIME, RANK, REGION, SPIN_TIME, region_label};
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::threading::{SHORT_WAITS, SINGLE_WAITS};
use farprof_wire::{
    Editor, Frame, LabelsId, Metric, ModuleId, ResultWriter, Sample, Series, SeriesId, StackEnd, Unit,
};
use rustc_hash::FxHashMap;

use super::threads::{Fork, Threads};
use super::{State, lock};

/// A row whose time is only near that of its stack is matched with one of this many runs of regions.
const NEARBY_FORKS: usize = 64;

/// What the rows of a series are.
#[derive(Clone, Copy, Default)]
struct Kind {
    /// For CPU time: the series's twins, which add that it is effective time or spin time.
    twins: Option<[SeriesId; 2]>,
    is_wait: bool,
    is_span: bool,
    /// Whether a row's stack is the one that its thread had at its time.
    is_timely: bool,
}

/// Outermost first.
struct Stack {
    frames: Vec<(Frame, Layer)>,
    end: StackEnd,
}

#[derive(Default)]
struct Layers(FxHashMap<ModuleId, Layer>);

pub struct HpcEditor {
    state: Arc<Mutex<State>>,
    /// Of spans and of sums. They are defined when they are first needed.
    sampled_mpi: [Option<SeriesId>; 2],
    kinds: FxHashMap<SeriesId, Kind>,
    layers: Layers,
    labels: (u32, FxHashMap<LabelsKey, LabelsId>),
    frames: Vec<Frame>,
}

/// A sample's own labels, its rank and its region.
type LabelsKey = (LabelsId, Option<u32>, Option<Frame>);

impl Kind {
    fn of(id: SeriesId, writer: &mut ResultWriter) -> Self {
        let Some(series) = writer.series(id).cloned() else { return Self::default() };
        let twin = |part| {
            let metrics = [&series.metrics[..], &[Metric::new(part, Unit::Nanoseconds)]].concat();
            writer.add_series(Series { metrics, ..series.clone() })
        };
        let is_cpu_time = series.metrics.first().is_some_and(|metric| metric.name == CPU_TIME);
        Self {
            twins: is_cpu_time.then(|| [EFFECTIVE_TIME, SPIN_TIME].map(twin)),
            is_wait: [SINGLE_WAITS, SHORT_WAITS].contains(&&*series.name),
            is_span: series.spans,
            is_timely: series.spans || series.name == "cpu" || super::SUMS.contains(&&*series.name),
        }
    }
}

impl Layers {
    fn stack<'a>(
        &mut self,
        frames: impl Iterator<Item = &'a Frame>,
        end: StackEnd,
        writer: &ResultWriter,
    ) -> Stack {
        let of = |id| writer.module(id).map_or(Layer::Program, |module| Layer::of(&module.path));
        let frames =
            frames.map(|frame| (*frame, *self.0.entry(frame.module).or_insert_with(|| of(frame.module))));
        Stack { frames: frames.collect(), end }
    }
}

impl Stack {
    /// Where the runtime's frames start, if the runtime started the thread.
    fn worker_root(&self) -> Option<usize> {
        let first = self.frames.iter().position(|frame| frame.1 != Layer::System)?;
        (self.end == StackEnd::Complete && self.frames[first].1 == Layer::OpenMp).then_some(first)
    }

    /// The outermost frame of the program, of a worker that is in a body.
    fn body(&self) -> Option<Frame> {
        self.frames[self.worker_root()?..].iter().find(|frame| frame.1 == Layer::Program).map(|frame| frame.0)
    }

    /// The outermost frame of MPI, unless this is a thread of its own.
    fn mpi_call(&self) -> Option<usize> {
        let call = self.frames.iter().position(|frame| frame.1 == Layer::Mpi)?;
        let is_called = self.frames[..call].iter().any(|frame| frame.1 == Layer::Program);
        (is_called || self.end != StackEnd::Complete).then_some(call)
    }

    fn is_in_runtime(&self) -> bool {
        let innermost = self.frames.iter().rfind(|frame| frame.1 != Layer::System);
        innermost.is_some_and(|frame| frame.1 == Layer::OpenMp) || self.mpi_call().is_some()
    }

    /// Removes the runtime's frames between a fork and its body, which differ between a team's threads,
    /// and our own unless they are the ones that run.
    fn tidy(&mut self) {
        let running =
            self.frames.iter().rposition(|frame| !matches!(frame.1, Layer::System | Layer::Farprof));
        let mut kept: Vec<(Frame, Layer)> = Vec::with_capacity(self.frames.len());
        for (depth, frame) in self.frames.iter().enumerate() {
            while frame.1 == Layer::Farprof
                && matches!(kept[..], [.., (_, Layer::OpenMp), (_, Layer::OpenMp)])
            {
                kept.pop();
            }
            if frame.1 != Layer::Farprof || running.is_none_or(|running| depth > running) {
                kept.push(*frame);
            }
        }
        self.frames = kept;
    }
}

/// The run of a region that a worker was in, and the thread that forked it.
fn fork_of<'a>(
    (threads, space): (&'a Threads, &AddressSpace),
    tid: u32,
    (time, until): (u64, u64),
    body_to_match: Option<Frame>,
) -> Option<(u32, &'a Fork)> {
    let (leader, mut forks) = threads.leader(tid, time)?;
    let fork = match body_to_match {
        Some(body) => forks.take(NEARBY_FORKS).find(|fork| fork.site.has_in_body(body, space)),
        None => forks.next().filter(|fork| until <= fork.end),
    };
    Some((leader, fork?))
}

impl HpcEditor {
    pub fn new(state: Arc<Mutex<State>>) -> Self {
        let (sampled_mpi, kinds, layers, labels, frames) = Default::default();
        Self { state, sampled_mpi, kinds, layers, labels, frames }
    }

    /// Continues a worker's stack, and gives the body of the innermost region that the thread was in.
    fn place(
        &mut self,
        process: (&Threads, &AddressSpace),
        (mut tid, mut time): (u32, u64),
        (kind, length): (Kind, u64),
        stack: &mut Stack,
        writer: &ResultWriter,
    ) -> Option<Frame> {
        let body = stack.body().filter(|_| !kind.is_timely);
        // Between regions a worker sleeps, perhaps from just before the end of the last.
        let until = if kind.is_wait && kind.is_span { time.saturating_add(length / 2) } else { time };
        let mut fork = fork_of(process, tid, (time, until), body);
        let innermost = process.0.own_fork(tid, time).or(fork.map(|fork| fork.1));
        let region = innermost.and_then(|fork| fork.site.stack(process.1).frames.first().copied());
        for _ in 0..MAX_DEPTH {
            let Some((root, (leader, joined))) = stack.worker_root().zip(fork) else { break };
            let forker = joined.site.stack(process.1);
            let Some((_, callers)) = forker.frames.split_first() else { break };
            let mut whole = self.layers.stack(callers.iter().rev(), forker.end, writer);
            whole.frames.extend(&stack.frames[root..]);
            (*stack, tid, time) = (whole, leader, joined.begin);
            fork = fork_of(process, tid, (time, time), None);
        }
        region
    }

    fn labels(&mut self, key: LabelsKey, writer: &mut ResultWriter) -> LabelsId {
        let (own, rank, region) = key;
        if std::mem::replace(&mut self.labels.0, writer.segment()) != writer.segment() {
            self.labels.1.clear();
        }
        *self.labels.1.entry(key).or_insert_with(|| {
            let mut labels = writer.read_labels(own).to_vec();
            labels.extend(rank.map(|rank| (RANK.to_owned(), rank.to_string())));
            let region = region.filter(|_| labels.iter().all(|label| label.0 != REGION));
            labels.extend(region.map(|body| (REGION.to_owned(), region_label(body))));
            writer.labels(&labels)
        })
    }

    /// Counts a sample or a wait within MPI as time in that call, for a process whose calls are not timed.
    fn write_sampled_mpi(
        &mut self,
        sample: Sample,
        call: &Stack,
        (spans, time): (bool, u64),
        writer: &mut ResultWriter,
    ) {
        let series = *self.sampled_mpi[usize::from(spans)].get_or_insert_with(|| {
            let name = if spans { "waits in MPI" } else { "samples in MPI" }.to_owned();
            writer.add_series(Series { name, metrics: vec![Metric::new(MPI_TIME, Unit::Nanoseconds)], spans })
        });
        let stack = writer.stack(call.end, call.frames.iter().map(|frame| &frame.0));
        writer.sample(series, Sample { stack, inferred_frames: 0, ..sample }, &[time]);
    }
}

impl Editor for HpcEditor {
    fn edit(&mut self, series: SeriesId, mut sample: Sample, values: &[u64], writer: &mut ResultWriter) {
        let (Some((pid, tid)), Some(&first)) = (writer.pid_and_tid(sample.thread), values.first()) else {
            return writer.sample(series, sample, values);
        };
        let kind = *self.kinds.entry(series).or_insert_with(|| Kind::of(series, writer));
        let end = writer.read_stack(sample.stack, &mut self.frames);
        let mut stack = self.layers.stack(self.frames.iter(), end, writer);
        let is_spinning = kind.twins.is_some() && stack.is_in_runtime();

        let state = self.state.clone();
        let mut state = lock(&state);
        let State { inbox, spaces, ranks, untimed } = &mut *state;
        inbox.iter_mut().for_each(|inbox| inbox.read_up_to(sample.time));
        let threads = inbox.as_ref().and_then(|inbox| inbox.processes.get(&pid));
        // Time that no sample saw is only spread over the timeline.
        let has_time = kind.is_timely || end != StackEnd::Unstated;
        let process = threads.zip(spaces.get(&pid)).filter(|_| has_time);
        let region = process
            .and_then(|process| self.place(process, (tid, sample.time), (kind, first), &mut stack, writer));
        sample.labels = self.labels((sample.labels, ranks.of(pid), region), writer);
        if process.is_some() {
            stack.tidy();
            let frames = stack.frames.iter().map(|frame| &frame.0);
            if !frames.clone().eq(&self.frames) {
                sample.stack = writer.stack(stack.end, frames);
                sample.inferred_frames = sample.inferred_frames.min(stack.frames.len() as u32);
            }
        }

        match kind.twins {
            Some(twins) => {
                writer.sample(twins[usize::from(is_spinning)], sample, &[values, &[first]].concat())
            }
            None => writer.sample(series, sample, values),
        }
        if threads.is_none() && (kind.twins.is_some() || kind.is_wait) {
            untimed.has_regions |= stack.body().is_some();
            if let Some(call) = stack.mpi_call().filter(|_| stack.end == StackEnd::Complete) {
                untimed.has_mpi = true;
                stack.frames.truncate(call + 1);
                self.write_sampled_mpi(sample, &stack, (kind.is_span, first), writer);
            }
        }
    }
}
