//! Streams the selected stacks or samples, for exports.

use farprof_wire::{Field, Series, StackEnd, ThreadId, UNKNOWN_CPU};
use std::sync::Arc;

use crate::shape::{Detail, ROOT, Shape};
use crate::{Error, Key, Place, Profile, Query, Result, ThreadInfo, Value};

/// A stack, as a node in a tree of all stacks. Its ids are dense and hold for the whole walk, so
/// an export can keep what it has written for each in a list.
#[derive(Clone, Copy)]
pub struct Stack<'a> {
    shape: &'a Shape,
    places: &'a [Place<'a>],
    node: u32,
}

impl<'a> Stack<'a> {
    pub fn id(self) -> usize {
        self.node as usize
    }

    /// The same for all stacks that have the same innermost frame.
    pub fn place_id(self) -> usize {
        self.shape.location[self.node as usize] as usize
    }

    /// The innermost frame. Every stack has one.
    pub fn place(self) -> &'a Place<'a> {
        &self.places[self.place_id()]
    }

    pub fn caller(self) -> Option<Self> {
        Some(Self { node: self.shape.parent[self.node as usize], ..self })
            .filter(|caller| caller.node != ROOT)
    }

    /// This stack, then each of its callers'.
    pub fn outwards(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |stack| stack.caller())
    }
}

/// All the selected samples of one group and stack.
pub struct WeighedStack<'a> {
    /// The value of each key of samples that was asked for.
    pub group: &'a [Value],
    pub stack: Stack<'a>,
    /// The stack's frames, outermost first.
    pub frames: &'a [Stack<'a>],
    /// How many of them are the same as in the previous visit of this group.
    pub shared_frames: usize,
    /// One for each of [`Profile::metrics_of`].
    pub values: &'a [u64],
}

pub struct SampleView<'a> {
    /// An index into [`Profile::sources`].
    pub source: usize,
    /// An index into [`Profile::parts`].
    pub part: usize,
    pub series: &'a Series,
    pub time: u64,
    /// Zero unless the series has spans.
    pub length: u64,
    /// With `source`, it tells threads apart.
    pub thread_id: ThreadId,
    pub thread: ThreadInfo<'a>,
    pub cpu: Option<u32>,
    pub labels: &'a [(String, String)],
    pub stack: Stack<'a>,
    pub end: StackEnd,
    pub inferred_frames: u32,
    /// One for each of [`Profile::metrics_of`]: zero where the series lacks it.
    pub values: &'a [u64],
}

impl Profile {
    fn places(&self, shape: &Shape) -> Vec<Place<'_>> {
        shape.locations.iter().map(|location| self.names.place(location)).collect()
    }

    /// Visits each distinct stack of each group once. `keys` has the keys of samples to group by,
    /// and at least one key of frames: the fields of a [`Place`] that it does not name are empty.
    pub fn walk_stacks<E: From<Error>>(
        &self,
        query: &Query,
        keys: &[Key],
        mut visit: impl FnMut(&WeighedStack) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut weighed = self.weigh(query, keys)?;
        let shape = Arc::clone(&weighed.shape);
        let (places, metrics) = (self.places(&shape), weighed.metrics.len());
        weighed.each_group(|group, weights| {
            let (mut frames, mut shared_frames) = (Vec::<Stack>::new(), 0);
            for node in weights.live() {
                while frames.pop_if(|caller| caller.node != shape.parent[node as usize]).is_some() {}
                shared_frames = frames.len().min(shared_frames);
                let (stack, values) =
                    (Stack { shape: &shape, places: &places, node }, &weights.own(node)[..metrics]);
                frames.push(stack);
                if values.iter().any(|value| *value > 0) {
                    visit(&WeighedStack { group, stack, frames: &frames, shared_frames, values })?;
                    shared_frames = frames.len();
                }
            }
            Ok(())
        })
    }

    /// How many samples [`Self::walk_samples`] would visit. It takes far less time.
    pub fn count_samples(&self, query: &Query) -> Result<usize> {
        let counts = self.select(query)?.fold(usize::default, |count, batch| {
            *count += batch.len();
            Ok(())
        })?;
        Ok(counts.into_iter().sum())
    }

    /// Visits each selected sample, part by part and block by block. Within a block, one
    /// thread's samples are together. `frame_keys` says which fields of a [`Place`] are wanted.
    pub fn walk_samples<E: From<Error>>(
        &self,
        query: &Query,
        frame_keys: &[Key],
        mut visit: impl FnMut(&SampleView) -> Result<(), E>,
    ) -> Result<(), E> {
        let selection = self.select(query)?;
        let shape = self.shape(Detail::new(frame_keys, query))?;
        let (places, mut values) = (self.places(&shape), Vec::new());
        for segment in &self.segments {
            let (nodes, ends) = (&shape.nodes[segment.index], segment.stacks(self)?.ends());
            selection.scan(segment, &segment.blocks, |batch| {
                let metrics = (0..selection.metrics.len()).map(|metric| batch.values(metric));
                let metrics = metrics.collect::<Result<Vec<_>>>()?;
                let [times, threads, cpus, labels, inferred] =
                    [Field::Time, Field::Thread, Field::Cpu, Field::Labels, Field::InferredFrames]
                        .map(|field| batch.column(field));
                let (times, threads, cpus, labels, inferred) = (times?, threads?, cpus?, labels?, inferred?);
                let lengths = batch.lengths()?;
                for (row, stack) in batch.stacks(nodes.len())?.into_iter().enumerate() {
                    values.clear();
                    values.extend(metrics.iter().map(|column| column.get(row)));
                    let thread_id = ThreadId(threads.get(row) as u32);
                    visit(&SampleView {
                        source: segment.source,
                        part: segment.part,
                        series: batch.series(),
                        time: times.get(row),
                        length: lengths.get(row),
                        thread_id,
                        thread: self.sources[segment.source].thread(thread_id),
                        cpu: Some(cpus.get(row) as u32).filter(|cpu| *cpu != UNKNOWN_CPU),
                        labels: batch.labels(labels.get(row)),
                        stack: Stack { shape: &shape, places: &places, node: nodes[stack as usize] },
                        end: ends[stack as usize],
                        inferred_frames: inferred.get(row) as u32,
                        values: &values,
                    })?;
                }
                Ok::<_, E>(())
            })?;
        }
        Ok(())
    }
}
