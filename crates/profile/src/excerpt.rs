//! The selected samples as a result of their own, for sharing.
//!
//! Invariant: it is built up from those samples, so no name, source, code or argument gets in otherwise.

use std::io::Write;

use farprof_wire::*;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::levels::{Level, readings};
use crate::segment::{Segment, Stacks};
use crate::select::Batch;
use crate::{Error, Filter, Part, Profile, Query, Source, Window};

/// Keeps a chunk of names within the format's limits.
const CHUNK_ADDRESSES: usize = 2048;

/// One source, as it is written again.
struct Excerpt<'a> {
    profile: &'a Profile,
    source: &'a Source,
    writer: ResultWriter,
    series: Vec<&'a Series>,
    processes: FxHashMap<ProcessId, ProcessId>,
    threads: FxHashMap<ThreadId, ThreadId>,
    /// Those of `series` whose samples are a snapshot.
    level_snapshots: Vec<SeriesId>,
    /// By an index into [`Profile::modules`].
    modules: FxHashMap<Option<usize>, ModuleId>,
    /// For each new module, an index into [`Profile::modules`].
    origins: Vec<Option<usize>>,
    /// The new id of each of the segment's stacks that has been used.
    stacks: FxHashMap<StackId, StackId>,
    has_gauges: bool,
}

impl<'a> Excerpt<'a> {
    fn thread(&mut self, old: ThreadId) -> ThreadId {
        *self.threads.entry(old).or_insert_with(|| {
            let about = self.source.thread(old);
            let process = self.source.threads.get(&old).map_or(ProcessId(u32::MAX), |thread| thread.process);
            let define = || self.writer.add_process(Process { pid: about.pid, name: about.process.into() });
            let process = *self.processes.entry(process).or_insert_with(define);
            self.writer.add_thread(Thread { process, tid: about.tid, name: about.thread.into() })
        })
    }

    fn module(&mut self, origin: Option<usize>) -> ModuleId {
        *self.modules.entry(origin).or_insert_with(|| {
            let unknown =
                || Module { kind: ModuleKind::Marker, path: "[unknown]".into(), build_id: Vec::new() };
            self.origins.push(origin);
            self.writer
                .add_module(origin.map_or_else(unknown, |index| self.profile.modules[index].module.clone()))
        })
    }

    fn stack(&mut self, part: &Part, stacks: &Stacks, mut old: StackId) -> StackId {
        let mut new_nodes = Vec::new();
        while old.0 >= StackEnd::ROOTS && !self.stacks.contains_key(&old) {
            let node = stacks.nodes[(old.0 - StackEnd::ROOTS) as usize];
            new_nodes.push((old, stacks.frames[node.frame.0 as usize]));
            old = node.parent;
        }
        let mut stack = self.stacks.get(&old).copied().unwrap_or(old);
        for (old, frame) in new_nodes.into_iter().rev() {
            let module = self.module(part.modules.get(&frame.module).copied());
            stack = self.writer.push_frame(stack, Frame { module, ..frame });
            self.stacks.insert(old, stack);
        }
        stack
    }

    fn add(&mut self, batch: &mut Batch<'a>, stacks: &Stacks) -> Result<(), Error> {
        let (own, part) = (batch.series(), &self.profile.parts[batch.segment.part]);
        let known = self.series.iter().position(|known| *known == own).map(|index| SeriesId(index as u32));
        let series = known.unwrap_or_else(|| {
            self.series.push(own);
            self.writer.add_series(own.clone())
        });
        if part.level_snapshots.contains_key(&batch.series_id()) && !self.level_snapshots.contains(&series) {
            self.level_snapshots.push(series);
        }
        let fields = [Field::Time, Field::Thread, Field::Cpu, Field::Labels, Field::InferredFrames];
        let fields = fields.into_iter().chain((0..own.metrics.len()).map(Field::Value));
        let columns = fields.map(|field| batch.column(field)).collect::<Result<Vec<_>, _>>()?;
        let mut values = Vec::new();
        for (row, stack) in
            batch.stacks(StackEnd::ROOTS as usize + stacks.nodes.len())?.into_iter().enumerate()
        {
            let [time, thread, cpu, labels, inferred] = std::array::from_fn(|field| columns[field].get(row));
            let labels = batch.segment.labels.get(&LabelsId(labels as u32));
            let sample = Sample {
                time: time.saturating_sub(self.source.offset),
                thread: self.thread(ThreadId(thread as u32)),
                cpu: cpu as u32,
                stack: self.stack(part, stacks, StackId(stack)),
                labels: self.writer.labels(labels.map_or(&[], Vec::as_slice)),
                inferred_frames: inferred as u32,
            };
            values.clear();
            values.extend(columns[5..].iter().map(|column| column.get(row)));
            self.writer.sample(series, sample, &values);
        }
        Ok(())
    }

    fn end_segment(&mut self, segment: &Segment, no_inline: bool) -> Vec<SealedChunk> {
        self.stacks.clear();
        let Flushed { mut chunks, segment: number, mut new_frames, .. } = self.writer.finish_segment();
        new_frames.sort_unstable();
        let mut encoder = NamesEncoder::new(number, 0);
        for frames in new_frames.chunk_by(|a, b| a.module == b.module) {
            let (module, mut sent) = (frames[0].module, FxHashSet::default());
            let Some(origin) = self.origins[module.0 as usize] else { continue };
            let about = &self.profile.modules[origin];
            for frames in frames.chunks(CHUNK_ADDRESSES) {
                let mut names = ModuleNames { module, ..ModuleNames::default() };
                for &Frame { address, .. } in frames {
                    let (symbol, lines) =
                        self.profile.names.stored(origin, about.module.kind, segment.index, address);
                    names.symbols.extend(symbol.filter(|symbol| sent.insert(symbol.start)).cloned());
                    let frames = lines[..lines.len().min(if no_inline { 1 } else { usize::MAX })].to_vec();
                    names.lines.extend((!frames.is_empty()).then_some(AddressLines { address, frames }));
                }
                chunks.push(encoder.seal(&[names]));
            }
            let status = about.status.clone().map(|status| Record::SymbolStatus(module, status));
            chunks.push(Record::seal(number, status.as_slice()));
        }
        chunks
    }

    /// What is known of the whole run. Figures that no filter can narrow go only into a full copy.
    fn describe(&mut self, query: &Query, window: Window) -> Vec<SealedChunk> {
        let (source, own) = (self.source, |time: u64| time.saturating_sub(self.source.offset));
        let mut records = vec![Record::Run(Run { arguments: Vec::new(), ..source.run.clone() })];
        records.extend(source.machine.clone().map(Record::Machine));
        records.extend(source.started_unix_ns.map(|unix_ns| Record::Started { unix_ns }));
        records.extend(source.job_ranks.map(Record::Ranks));
        records.extend(source.vector_bits.map(Record::VectorBits));
        records.extend(source.tree.as_ref().map(|tree| Record::TopDown(Box::new((**tree).clone()))));
        records.extend(source.method.clone().map(Record::Method));
        records.extend(source.notes.iter().cloned().map(Record::Note));
        records
            .extend(source.pauses.iter().map(|&(time, paused)| Record::Paused { time: own(time), paused }));
        let is_kept = |time| !query.is_filtered() || (window.begin..=window.end).contains(&time);
        let marks =
            self.profile.marks.iter().filter(|mark| mark.host == source.run.host && is_kept(mark.time));
        let marks =
            marks.filter(|mark| mark.time >= source.offset && source.end.is_none_or(|end| mark.time <= end));
        records.extend(marks.map(|mark| Record::Mark { time: own(mark.time), name: mark.name.clone() }));
        records.extend(source.program_end.map(Record::ProgramEnded));
        records.extend((query.is_filtered() || source.is_filtered_copy).then_some(Record::Filtered));
        if query.is_filtered() {
            let text = "This is a filtered copy, with only some of the recording's samples.".into();
            records.push(Record::Note(Note { doubt: Doubt::Nothing, text }));
        } else {
            records.extend(source.counters.iter().cloned().map(Record::Counter));
        }
        // A damaged file's copy must not pass for a whole one.
        let end = source.end.filter(|_| self.profile.files[source.file].flaw.is_none());
        records.extend(end.map(|end| Record::End { time: own(end.min(window.end)) }));
        records.into_iter().for_each(|record| self.writer.run_record(record));

        let mut chunks = Vec::new();
        let begin = source.covered.first().map_or(0, |first| first.begin).max(window.begin);
        if begin > source.offset && (source.lacks_early_segments || query.time_filter.is_some()) {
            // Readers take a late first segment's start for the beginning.
            chunks = self.writer.finish_segment().chunks;
            self.writer.record(Record::SegmentStart { time: own(begin) });
        }
        for (&kind, &count) in &source.losses {
            self.writer.record(Record::Loss { time: own(window.begin), kind, count });
        }
        for reading in &source.readings {
            // Its times still scale the samples that are kept.
            let counts = if query.is_filtered() { Vec::new() } else { reading.counts.clone() };
            self.writer.record(Record::Counted(uarch::Reading { counts, ..reading.clone() }));
        }
        // A filter on threads or stacks cannot narrow a process's level.
        if query.function.is_none() && query.filters.iter().all(Filter::is_of_processes) {
            let mut gauges = Vec::new();
            for Level { metric, pid, steps } in source.levels_of(query) {
                let gauge =
                    |(time, value)| Gauge { metric: metric.clone(), pid: *pid, time: own(time), value };
                gauges.extend(readings(steps, window).into_iter().map(gauge));
            }
            // Readers take a zero that is stored out of order for one that was written late.
            gauges.sort_by_key(|gauge| gauge.time);
            self.has_gauges = !gauges.is_empty();
            for gauge in gauges {
                self.writer.record(Record::Gauge(gauge));
            }
        }
        chunks
    }
}

impl Profile {
    /// A sample that has one of the query's metrics keeps all of its values.
    pub fn write_excerpt<E: From<Error> + From<std::io::Error>>(
        &self,
        query: &Query,
        out: &mut dyn Write,
    ) -> Result<(), E> {
        let (mut selection, window) = (self.select(query)?, self.window(query)?);
        selection.metrics.push(uarch::sampled_events());
        if self.sources.len() > u16::MAX.into() {
            return Err(
                Error::Query("a result holds at most 65,535 recordings\nName fewer results.".into()).into()
            );
        }
        out.write_all(&file_header())?;
        let mut in_order: Vec<&Segment> = self.segments.iter().collect();
        in_order.sort_by_key(|segment| (segment.source, self.parts[segment.part].window.begin));
        for (number, segments) in (0..).zip(in_order.chunk_by(|a, b| a.source == b.source)) {
            let (writer, series, level_snapshots, processes, threads, modules, origins, stacks) =
                Default::default();
            let source = &self.sources[segments[0].source];
            let mut copy = Excerpt {
                profile: self,
                source,
                writer,
                series,
                level_snapshots,
                has_gauges: false,
                processes,
                threads,
                modules,
                origins,
                stacks,
            };
            let mut waiting = copy.describe(query, window);
            let mut write = |chunks: Vec<SealedChunk>| {
                chunks.iter().try_for_each(|chunk| {
                    let chunk = chunk.parse().and_then(|chunk| chunk.with_source(number));
                    Ok::<_, E>(
                        out.write_all(&chunk.map_err(|cause| self.files[source.file].error(cause))?.0)?,
                    )
                })
            };
            for segment in segments.iter().filter(|segment| !segment.blocks.is_empty()) {
                let stacks = segment.stacks(self)?;
                selection.scan(segment, &segment.blocks, |batch| copy.add(batch, &stacks))?;
                if !copy.threads.is_empty() {
                    write(std::mem::take(&mut waiting))?;
                    write(copy.end_segment(segment, query.no_inline))?;
                }
            }
            // Of a recording that the filters leave out, not even the host's name is kept.
            if !copy.threads.is_empty() || copy.has_gauges || !query.is_filtered() || self.sources.len() == 1
            {
                write(waiting)?;
                copy.writer.end_level_snapshot(&copy.level_snapshots);
                write(copy.writer.flush().chunks)?;
            }
        }
        Ok(())
    }
}
