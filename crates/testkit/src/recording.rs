//! Results with known contents, made without running anything.

use std::collections::HashMap;
use std::path::Path;

use farprof_wire::*;

/// What one CPU sample weighs.
pub const SAMPLE_NS: u64 = 1_000_000;
const FUNCTION_BYTES: u64 = 0x1000;

/// One sample. A frame is `[MODULE!]FUNCTION[@LINE]`, with `|FUNCTION[@LINE]` for each function
/// inlined there. A function called `?` has no name. A line is in `FUNCTION.c`.
#[derive(Debug, Clone)]
pub struct Taken<'a> {
    /// Outermost first.
    pub frames: Vec<&'a str>,
    pub end: StackEnd,
    pub time: u64,
    pub thread: &'a str,
    pub cpu: u32,
    pub task: Option<&'a str>,
    pub inferred_frames: u32,
    /// Makes it a wait of this length, in place of a CPU sample.
    pub wait: Option<u64>,
    pub wait_kind: Option<&'a str>,
}

impl<'a> Taken<'a> {
    /// From frames with spaces between them.
    pub fn of(frames: &'a str) -> Self {
        let frames = frames.split_whitespace().collect();
        Self {
            frames,
            end: StackEnd::Complete,
            time: 0,
            thread: "app",
            cpu: 0,
            task: None,
            inferred_frames: 0,
            wait: None,
            wait_kind: None,
        }
    }
}

/// The recording of one target, on which the process `app` ran.
pub struct Recording {
    pub writer: ResultWriter,
    /// The build-id of its modules. Their functions move when it changes.
    pub build: u8,
    /// The CPU time of each later sample.
    pub period: u64,
    chunks: Vec<SealedChunk>,
    process: ProcessId,
    threads: HashMap<String, ThreadId>,
    series: HashMap<&'static str, SeriesId>,
    modules: HashMap<String, ModuleId>,
    starts: HashMap<String, u64>,
    frames: HashMap<String, Frame>,
    names: HashMap<Frame, ModuleNames>,
    /// When the next of [`Self::samples`] is taken.
    now: u64,
}

impl Recording {
    /// 2023-11-14T22:13:20Z.
    pub const STARTED_UNIX_NS: u64 = 1_700_000_000_000_000_000;

    pub fn on(host: &str) -> Self {
        let mut writer = ResultWriter::default();
        writer.run_record(Record::Run(Run { host: host.into(), subject: "app".into(), ..Run::default() }));
        writer.run_record(Record::Started { unix_ns: Self::STARTED_UNIX_NS });
        let (name, description) = ("cpu-clock".into(), "cpu-clock at 1000 Hz".into());
        writer.run_record(Record::Method(Method { name, description, default_metric: "cpu-time".into() }));
        let process = writer.add_process(Process { pid: 100, name: "app".into() });
        let (threads, series, modules, starts, frames, names) = Default::default();
        Self {
            writer,
            build: 1,
            period: SAMPLE_NS,
            chunks: Vec::new(),
            process,
            threads,
            series,
            modules,
            starts,
            frames,
            names,
            now: 0,
        }
    }

    /// Adds `count` CPU samples, one after another.
    pub fn samples(&mut self, frames: &str, count: u64) -> &mut Self {
        for _ in 0..count {
            self.add(&Taken { time: self.now, ..Taken::of(frames) });
        }
        self
    }

    pub fn add(&mut self, taken: &Taken) -> &mut Self {
        let frames: Vec<_> = taken.frames.iter().map(|text| self.frame(text)).collect();
        let stack = self.writer.stack(taken.end, &frames);
        let labels = [("task", taken.task), ("wait-kind", taken.wait_kind)].into_iter();
        let labels: Vec<_> =
            labels.filter_map(|(key, value)| Some((key.to_owned(), value?.to_owned()))).collect();
        let (labels, thread) = (self.writer.labels(&labels), self.thread(taken.thread));
        let Taken { time, cpu, inferred_frames, .. } = *taken;
        let (series, length) = match taken.wait {
            Some(length) => (self.series("waits", &["wait-time", "wait-count"]), length),
            None => (self.series("cpu", &["cpu-time", "samples"]), self.period),
        };
        self.writer.sample(
            series,
            Sample { time, thread, cpu, stack, labels, inferred_frames },
            &[length, 1],
        );
        self.now = self.now.max(time + length);
        self
    }

    pub fn unsampled(&mut self, cpu_time: u64) -> &mut Self {
        let marker = Module { kind: ModuleKind::Marker, path: "[unsampled]".into(), build_id: Vec::new() };
        let module = self.writer.add_module(marker);
        let stack = self.writer.stack(StackEnd::Unstated, &[Frame { module, address: 0 }]);
        let (series, thread) = (self.series("unsampled", &["cpu-time"]), self.thread("app"));
        self.writer.sample(series, Sample { stack, thread, ..Sample::default() }, &[cpu_time]);
        self
    }

    pub fn record(&mut self, record: Record) -> &mut Self {
        self.writer.run_record(record);
        self
    }

    /// Ends a chunk of each kind, and the segment too if asked.
    pub fn flush(&mut self, new_segment: bool) -> &mut Self {
        let flushed = if new_segment { self.writer.finish_segment() } else { self.writer.flush() };
        let names: Vec<_> =
            flushed.new_frames.iter().filter_map(|frame| self.names.get(frame)).cloned().collect();
        self.chunks.extend(flushed.chunks);
        self.chunks.push(NamesEncoder::new(flushed.segment, 0).seal(&names));
        if new_segment {
            self.writer.record(Record::SegmentStart { time: self.now });
        }
        self
    }

    /// Ends the recording as planned.
    pub fn end(&mut self, end: ProgramEnd) -> &mut Self {
        let time = self.now;
        self.flush(false).record(Record::ProgramEnded(end)).record(Record::End { time });
        self.chunks.extend(self.writer.flush().chunks);
        self
    }

    /// A result with the flushed chunks of each recording as a source.
    pub fn result_of<'a>(recordings: impl IntoIterator<Item = &'a Self>) -> Vec<u8> {
        let chunks = recordings.into_iter().zip(0..).flat_map(|(recording, source)| {
            recording
                .chunks
                .iter()
                .flat_map(move |chunk| chunk.parse().unwrap().with_source(source).unwrap().0)
        });
        file_header().into_iter().chain(chunks).collect()
    }

    /// Ends it with a program that succeeded, and writes it.
    pub fn save(&mut self, path: impl AsRef<Path>) {
        std::fs::write(path, Self::result_of([&*self.end(ProgramEnd::Exited(0))])).unwrap();
    }

    /// Adds a sample of any series, with the stack, thread and time of `taken`.
    pub fn add_to(&mut self, series: SeriesId, taken: &Taken, labels: &[(&str, &str)], values: &[u64]) {
        let frames: Vec<_> = taken.frames.iter().map(|text| self.frame(text)).collect();
        let labels: Vec<_> = labels.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        let (stack, labels) = (self.writer.stack(taken.end, &frames), self.writer.labels(&labels));
        let (thread, &Taken { time, cpu, inferred_frames, .. }) = (self.thread(taken.thread), taken);
        self.writer.sample(series, Sample { time, thread, cpu, stack, labels, inferred_frames }, values);
        self.now = self.now.max(time + 1);
    }

    fn thread(&mut self, name: &str) -> ThreadId {
        let thread =
            Thread { process: self.process, tid: 100 + self.threads.len() as u32, name: name.into() };
        *self.threads.entry(name.into()).or_insert_with(|| self.writer.add_thread(thread))
    }

    fn series(&mut self, name: &'static str, metrics: &[&str]) -> SeriesId {
        let metrics =
            metrics.iter().zip([Unit::Nanoseconds, Unit::Count]).map(|(name, unit)| Metric::new(name, unit));
        let series = || Series { name: name.into(), metrics: metrics.collect(), spans: name == "waits" };
        *self.series.entry(name).or_insert_with(|| self.writer.add_series(series()))
    }

    fn frame(&mut self, text: &str) -> Frame {
        if let Some(frame) = self.frames.get(text) {
            return *frame;
        }
        let (path, functions) = text.split_once('!').unwrap_or(("app", text));
        let module =
            Module { kind: ModuleKind::Elf, path: format!("/bin/{path}"), build_id: vec![self.build] };
        let module = *self.modules.entry(path.into()).or_insert_with(|| self.writer.add_module(module));
        let source_frame = |text: &str| {
            let located = text.rsplit_once('@').and_then(|(name, line)| Some((name, line.parse().ok()?)));
            let (name, line) = located.unwrap_or((text, 0));
            let file = (line > 0).then(|| format!("/src/{name}.c").into());
            SourceFrame { function: (name != "?").then(|| name.into()), file, line, ..Default::default() }
        };
        let mut frames: Vec<_> = functions.split('|').map(source_frame).collect();
        let name = frames[0].function.take();
        let next = FUNCTION_BYTES * (self.starts.len() as u64 + u64::from(self.build));
        let start = *self.starts.entry(format!("{path}!{name:?}")).or_insert(next);
        let frame = Frame { module, address: start + self.frames.len() as u64 };
        let symbols = vec![Symbol { start, size: FUNCTION_BYTES, name, owner: None }];
        let lines = vec![AddressLines { address: frame.address, frames }];
        self.names.insert(frame, ModuleNames { module, symbols, lines });
        self.frames.insert(text.into(), frame);
        frame
    }
}
