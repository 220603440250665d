//! Feeds ordered records to a [`Capture`], as a collector does with live ones.

use farprof_access::{Access, Labeler, source_labels};
use farprof_capture::perf::{Body, PerfSample, Record, SampleScratch, fields};
use farprof_capture::{Capture, FileIdentity, MappedFile, Moment, StackSample, TaskEvent, UserStack};
use farprof_unwind::Arch;
use farprof_wire::access::{ACCESS_COUNT, ACCESS_LATENCY, SHARED_COUNT};
use farprof_wire::{self as wire, *};

use super::arch::{architecture, walker};
use super::events::{Event, Events};
use super::features::Features;
use super::{Entry, u32_at};
use crate::binaries::{Binaries, KERNEL};
use crate::output::Output;
use crate::{Imported, Result, Stamp};

const LOST_SAMPLES: u32 = 13;
/// Where an `MMAP2` record has its device, inode and generation.
const MMAP2_FILE_AT: usize = 40;
const KERNEL_PID: u32 = u32::MAX;
/// How many records may lie between an exec and its mapping of the loader.
const EXEC_RECORDS: usize = 64;
const SAMPLE: u32 = 9;

struct Replay<'a> {
    events: &'a Events,
    metrics: Vec<Metric>,
    /// For each event that has had a sample.
    series: Vec<Option<SeriesId>>,
    arch: Option<Arch>,
    capture: Capture,
    binaries: Binaries<'a>,
    output: Output<'a>,
    scratch: SampleScratch,
    calls: Vec<u64>,
    /// The first sample's time on the records' clock, and the last one's since then.
    start: Option<u64>,
    end: u64,
    /// A symbol of the kernel, and its address.
    anchor: Option<(&'a str, u64)>,
    has_kernel_frames: bool,
    /// For a recording with the addresses of data, as `perf mem` makes.
    labeler: Option<Labeler>,
    has_latencies: bool,
}

fn parse<'a>(events: &Events, entry: &Entry<'a>) -> Option<Record<'a>> {
    let layout = events.list[entry.event? as usize].layout;
    // Some records that perf makes up lack the fields at the end.
    let bare = farprof_capture::perf::Layout { sample_id_all: false, ..layout };
    Record::parse(if Record::is_sample(entry.bytes) { &layout } else { &bare }, entry.bytes)
}

/// Whether a process is about to map what only a new program maps.
fn starts_program(events: &Events, pid: u32, following: &[Entry]) -> bool {
    following.iter().take(EXEC_RECORDS).filter_map(|entry| parse(events, entry)).any(|record| {
        let Body::Task(TaskEvent::Map { pid: owner, mapped }) = record.body else { return false };
        let name = mapped.path.rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        owner == pid && (name == b"[vdso]" || name.starts_with(b"ld-"))
    })
}

pub fn replay<'a>(
    entries: &[Entry<'a>],
    events: &'a Events,
    features: &Features,
    binaries: Binaries<'a>,
    output: Output<'a>,
) -> Result<Imported> {
    let arch = architecture(features, events);
    let others = entries.iter().filter(|entry| u32_at(entry.bytes, 0) != Some(SAMPLE));
    let mapping_starts = others.filter_map(|entry| match parse(events, entry)?.body {
        Body::Task(TaskEvent::Map { pid, mapped }) if pid != KERNEL_PID => Some(mapped.start.0),
        _ => None,
    });
    let walker = walker(arch, mapping_starts);
    let kernel = Module { kind: ModuleKind::Kernel, path: "[kernel]".into(), build_id: Vec::new() };
    let mut replay = Replay {
        events,
        metrics: events.metrics(),
        series: vec![None; events.list.len()],
        arch,
        capture: Capture::new(walker, kernel, false),
        binaries,
        output,
        scratch: SampleScratch::default(),
        calls: Vec::new(),
        start: None,
        end: 0,
        anchor: None,
        has_kernel_frames: false,
        labeler: events.list.iter().any(Event::has_accesses).then(Labeler::with_addresses),
        has_latencies: false,
    };
    replay.apply(&TaskEvent::Name { pid: 0, tid: 0, name: b"swapper", exec: false });
    let (marks_execs, mut lost, mut throttled, mut unreadable) = (events.marks_execs(), [0u64; 2], 0, 0u64);
    for (index, entry) in entries.iter().enumerate() {
        let (Some(record), Some(event)) = (parse(events, entry), entry.event) else {
            unreadable += 1;
            continue;
        };
        match record.body {
            Body::Sample(sample) => {
                replay.sample(event as usize, Moment { time: entry.time, ..record.at }, &sample)?
            }
            Body::Task(TaskEvent::Map { pid, mapped }) => replay.map(pid, mapped, entry.bytes),
            Body::Task(TaskEvent::Name { pid, tid, name, .. }) if !marks_execs && pid == tid => {
                let exec = starts_program(events, pid, &entries[index + 1..]);
                replay.apply(&TaskEvent::Name { pid, tid, name, exec });
            }
            Body::Task(event) => replay.apply(&event),
            Body::Lost(count) => {
                let sum = &mut lost[usize::from(u32_at(entry.bytes, 0) == Some(LOST_SAMPLES))];
                *sum = sum.saturating_add(count);
            }
            Body::Throttled => throttled += 1,
            _ => {}
        }
        if let Some(labeler) = &mut replay.labeler {
            labeler.observe(&record.body, &replay.capture.tasks);
        }
    }
    // Newer perfs repeat each ring's losses at the end, as lost samples.
    for (kind, count) in [(LossKind::RingFull, lost[0].max(lost[1])), (LossKind::Throttled, throttled)] {
        if count > 0 {
            replay.capture.writer.record(wire::Record::Loss { time: replay.end, kind, count });
        }
    }
    if unreadable > 0 {
        replay
            .output
            .warn(format!("{unreadable} records are malformed or of no listed event, and were left out."));
    }
    replay.finish(features)
}

impl<'a> Replay<'a> {
    fn apply(&mut self, event: &TaskEvent) {
        self.capture.apply(event, &mut self.binaries);
    }

    fn map(&mut self, pid: u32, mapped: MappedFile<'a>, record: &[u8]) {
        if let Some(symbol) = mapped.path.strip_prefix(KERNEL.as_bytes()) {
            self.anchor = str::from_utf8(symbol).ok().map(|symbol| (symbol, mapped.offset.0));
            if let FileIdentity::BuildId(id) = mapped.identity {
                self.binaries.build_ids.insert(KERNEL.as_bytes(), id);
            }
        } else if pid != KERNEL_PID {
            if let FileIdentity::Inode(inode) = mapped.identity {
                let [major, minor, generation] =
                    [0, 4, 16].map(|at| u32_at(record, MMAP2_FILE_AT + at).unwrap_or(0));
                self.binaries.stamps.insert(inode, Stamp { device: (major, minor), inode, generation });
            }
            self.apply(&TaskEvent::Map { pid, mapped });
        }
    }

    fn sample(&mut self, index: usize, at: Moment, sample: &PerfSample) -> Result<()> {
        let event = &self.events.list[index];
        self.end = at.time - *self.start.get_or_insert(at.time);
        let (weight, writer) = (event.weight(sample.period), &mut self.capture.writer);
        let series = *self.series[index].get_or_insert_with(|| {
            let metrics = weight.map(|_| self.metrics[index].clone()).into_iter();
            let of_accesses =
                [ACCESS_LATENCY, ACCESS_COUNT, SHARED_COUNT].into_iter().filter(|_| event.has_accesses());
            let counts = [farprof_wire::metrics::SAMPLES].into_iter().chain(of_accesses);
            let metrics = metrics.chain(counts.map(|name| Metric::new(name, Unit::Count))).collect();
            writer.add_series(Series { name: event.name.clone(), metrics, spans: false })
        });
        let mut labels =
            Vec::from_iter((self.events.list.len() > 1).then(|| ("event".to_owned(), event.name.clone())));
        let mut values = [weight.unwrap_or(0), 1, sample.weight, 0, 0];
        if let Some(labeler) = self.labeler.as_mut().filter(|_| event.has_accesses())
            && let Some(access) = Access::of_precise(sample)
        {
            let (touch, space) = (labeler.touch(at, access), self.capture.tasks.space(at.pid).cloned());
            let mut intern = |frame| writer.stack(StackEnd::Unstated, &[frame]);
            labels.extend(labeler.labels(at.pid, &space.unwrap_or_default(), &touch, None, &mut intern));
            labels.extend(source_labels(sample.data_source));
            (values[3], values[4]) = (1, touch.is_shared().into());
            self.has_latencies |= sample.weight > 0;
        }
        let labels = writer.labels(&labels);
        let stack_sample = sample.stack_sample(Moment { time: self.end, ..at }, self.arch, &mut self.scratch);
        let user = match stack_sample.user {
            UserStack::Chain(&[leaf, ..], _) if event.has_branch_calls() => {
                // A call's own address stands where a return address would.
                let calls =
                    sample.branches.iter().map(|[from, ..]| u64::from_le_bytes(*from).wrapping_add(1));
                self.calls.clear();
                self.calls.extend([leaf].into_iter().chain(calls));
                UserStack::Chain(&self.calls, StackEnd::Unstated)
            }
            UserStack::Chain(leaf, _) if !event.has(fields::CALLCHAIN) => {
                UserStack::Chain(leaf, StackEnd::Unstated)
            }
            UserStack::Copied { registers, bytes: [] } if !event.has(fields::STACK_USER) => {
                self.calls.clear();
                self.calls.extend(self.arch.and_then(|arch| registers.get(arch.program_counter())));
                UserStack::Chain(&self.calls, StackEnd::Unstated)
            }
            UserStack::Chain(leaf, _) if event.has(fields::STACK_USER) && self.arch.is_none() => {
                UserStack::Chain(leaf, StackEnd::NotUnwound)
            }
            user => user,
        };
        if !stack_sample.kernel.is_empty() && !std::mem::replace(&mut self.has_kernel_frames, true) {
            self.binaries.add_kernel(self.capture.kernel, self.anchor);
        }
        self.capture.sample(
            &StackSample { user, ..stack_sample },
            series,
            labels,
            &values[usize::from(weight.is_none())..if event.has_accesses() { 5 } else { 2 }],
        );
        if self.capture.writer.is_full() {
            self.end_segment()?;
            self.capture.writer.record(wire::Record::SegmentStart { time: self.end });
        }
        Ok(())
    }

    fn end_segment(&mut self) -> Result<()> {
        let flushed = self.capture.flush(true);
        let names = self.binaries.name(&flushed);
        Ok(self.output.write(flushed.chunks.into_iter().chain(names))?)
    }

    fn finish(mut self, features: &Features) -> Result<Imported> {
        self.end_segment()?;
        self.binaries.explain(&mut self.output);
        let sampled = || (0..self.series.len()).filter(|index| self.series[*index].is_some());
        let events: Vec<&Event> = sampled().map(|index| &self.events.list[index]).collect();
        if events
            .iter()
            .any(|event| !event.has(fields::CALLCHAIN | fields::STACK_USER) && !event.has_branch_calls())
        {
            self.output.explain(
                "It was recorded without callers. For those, give perf `-g` or `--call-graph dwarf`.",
            );
        }
        if self.arch.is_none() && events.iter().any(|event| event.has(fields::STACK_USER)) {
            self.output.warn(
                "Its stack copies cannot be unwound on this architecture. Record with `--call-graph fp`.",
            );
        }
        if events.iter().any(|event| event.has(fields::READ)) {
            self.output
                .warn("The counts that each sample read of its group were left out. Record without `:S`.");
        }
        if features.machine != Machine::default() {
            self.output.record(wire::Record::Machine(features.machine.clone()));
        }
        if let Some(((wall, clock), start)) = features.clock.zip(self.start) {
            self.output
                .record(wire::Record::Started { unix_ns: wall.wrapping_add(start).wrapping_sub(clock) });
        }
        let weighed = sampled().find(|index| self.events.list[*index].weight(0).is_some());
        let default_metric =
            weighed.map_or(farprof_wire::metrics::SAMPLES, |index| &self.metrics[index].name).to_owned();
        let described = Vec::from_iter(events.iter().map(|event| event.describe())).join(", ");
        let description =
            format!("recorded by perf: {}", if events.is_empty() { "no samples" } else { &described });
        let name = format!("perf {default_metric}");
        // `perf mem report` also weighs by latency.
        let default_metric = if self.has_latencies { ACCESS_LATENCY.to_owned() } else { default_metric };
        let method = Method { name, description, default_metric };
        self.output.finish(method, self.end.saturating_add(TIME_STEP_NS))
    }
}
