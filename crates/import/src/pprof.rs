//! pprof's profile.proto.

use std::io::Write;
use std::sync::Arc;

use farprof_capture::{AddressSpace, FileIdentity, Loader, MappedFile};
use farprof_elf::{FileOffset, ProcessAddr};
use farprof_pprof::{METRIC_NAMES, proto};
use farprof_wire::*;
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::binaries::Binaries;
use crate::named::NamedFrames;
use crate::output::Output;
use crate::{Error, Import, Imported, Input, Result};

/// Each of pprof's units, with how many of ours it is.
const UNITS: [(&str, Unit, u64); 7] = [
    ("nanoseconds", Unit::Nanoseconds, 1),
    ("microseconds", Unit::Nanoseconds, 1_000),
    ("milliseconds", Unit::Nanoseconds, 1_000_000),
    ("seconds", Unit::Nanoseconds, 1_000_000_000),
    ("bytes", Unit::Bytes, 1),
    ("kilobytes", Unit::Bytes, 1 << 10),
    ("megabytes", Unit::Bytes, 1 << 20),
];
/// The labels that say who took a sample.
const TASK_LABELS: [&str; 4] = ["process", "pid", "thread", "tid"];
/// Of one sample.
const MAX_LABELS: usize = 64;

struct Strings(Vec<Arc<str>>);

impl Strings {
    fn get(&self, index: i64) -> Option<&Arc<str>> {
        self.0.get(usize::try_from(index).ok()?).filter(|text| !text.is_empty())
    }

    fn text(&self, index: i64) -> &str {
        self.get(index).map_or("", |text| text)
    }
}

fn unreadable(cause: &str) -> Error {
    Error::Unreadable(cause.to_owned())
}

/// Each metric, and what to multiply its values by.
fn metrics(profile: &proto::Profile, strings: &Strings) -> Vec<(Metric, u64)> {
    let mut metrics = Vec::<(Metric, u64)>::new();
    for kind in &profile.sample_type {
        let (name, unit) = (strings.text(kind.name), strings.text(kind.unit));
        let known = UNITS.iter().find(|known| known.0.trim_end_matches('s') == unit.trim_end_matches('s'));
        let (unit, scale) = known.map_or((Unit::Count, 1), |known| (known.1, known.2));
        let ours = METRIC_NAMES.iter().find(|known| (known.1, known.2) == (name, unit));
        let mut name = ours.map_or(if name.is_empty() { "value" } else { name }, |known| known.0).to_owned();
        if metrics.iter().any(|known| known.0.name == name) {
            name = format!("{name}-{}", metrics.len() + 1);
        }
        metrics.push((Metric::new(&name, unit), scale));
    }
    metrics
}

fn from_hex(text: &str) -> Option<Vec<u8>> {
    (0..text.len()).step_by(2).map(|at| u8::from_str_radix(text.get(at..at + 2)?, 16).ok()).collect()
}

/// The frame of each location. One that has no function is named from its binary, if that is found.
fn frames(
    profile: &proto::Profile,
    strings: &Strings,
    named: &mut NamedFrames,
    binaries: &mut Binaries,
    writer: &mut ResultWriter,
) -> FxHashMap<u64, Frame> {
    let functions: FxHashMap<_, _> =
        profile.function.iter().map(|function| (function.id, function)).collect();
    let mappings: FxHashMap<_, _> = profile.mapping.iter().map(|mapping| (mapping.id, mapping)).collect();
    let (mut modules, mut spaces) = (FxHashMap::default(), FxHashMap::default());
    let unmapped = writer.add_module(Module {
        kind: ModuleKind::Opaque,
        path: "[unknown]".into(),
        build_id: Vec::new(),
    });
    let source_frame = |line: &proto::Line| {
        let function = functions.get(&line.function_id)?;
        let name = strings.get(function.name).or(strings.get(function.system_name))?;
        let (file, line) = (strings.get(function.filename).cloned(), line.line.try_into().unwrap_or(0));
        let start_line = function.start_line.try_into().unwrap_or(0);
        Some(SourceFrame { function: Some(name.clone()), file, line, start_line, discriminator: 0 })
    };
    let mut frames = FxHashMap::default();
    for location in &profile.location {
        let mapping = mappings.get(&location.mapping_id);
        let path =
            mapping.and_then(|mapping| strings.get(mapping.filename)).map_or("[imported]", |path| path);
        let build_id =
            || mapping.and_then(|mapping| from_hex(strings.text(mapping.build_id))).unwrap_or_default();
        let lines: Vec<_> = location.line.iter().rev().filter_map(source_frame).collect();
        let frame = if !lines.is_empty() {
            let module = *modules.entry(path).or_insert_with(|| named.add_module(path, build_id(), writer));
            Some(named.add(module, lines))
        } else {
            mapping.and_then(|mapping| {
                let space = spaces.entry(mapping.id).or_insert_with(|| {
                    let (mut space, build_id) = (AddressSpace::default(), build_id());
                    let mapped = MappedFile {
                        start: ProcessAddr(mapping.memory_start),
                        length: mapping.memory_limit.saturating_sub(mapping.memory_start),
                        offset: FileOffset(mapping.file_offset),
                        path: path.as_bytes(),
                        identity: FileIdentity::BuildId(&build_id),
                    };
                    space.map(&mapped, &binaries.load(0, &mapped, writer));
                    space
                });
                let (module, address) = space.find(ProcessAddr(location.address))?;
                Some(Frame { module: module.id, address: address.0 })
            })
        };
        frames.insert(location.id, frame.unwrap_or(Frame { module: unmapped, address: location.address }));
    }
    frames
}

/// Defines the threads that labels name.
struct Threads<'a> {
    program: &'a str,
    processes: FxHashMap<(String, u32), ProcessId>,
    threads: FxHashMap<Vec<(String, String)>, ThreadId>,
}

impl Threads<'_> {
    fn of(&mut self, labels: Vec<(String, String)>, writer: &mut ResultWriter) -> ThreadId {
        *self.threads.entry(labels).or_insert_with_key(|labels| {
            let [process, pid, thread, tid] = TASK_LABELS
                .map(|key| labels.iter().find(|label| label.0 == key).map(|label| label.1.as_str()));
            let [pid, tid] = [pid, tid].map(|id| id.and_then(|id| id.parse().ok()).unwrap_or(0));
            let name = process.unwrap_or(self.program);
            let process = self.processes.entry((name.to_owned(), pid));
            let process = *process.or_insert_with(|| writer.add_process(Process { pid, name: name.into() }));
            writer.add_thread(Thread { process, tid, name: thread.unwrap_or(name).into() })
        })
    }
}

pub fn import(import: Import, input: &Input, out: &mut dyn Write) -> Result<Imported> {
    let mut profile = proto::Profile::default();
    let is_cut = profile.merge(input.bytes()).is_err() || input.is_cut;
    if profile.sample_type.is_empty() || profile.string_table.first().is_none_or(|first| !first.is_empty()) {
        return Err(unreadable(match input.is_cut || is_cut && !profile.sample.is_empty() {
            true => "it is cut off before its names, so nothing in it can be read\nCopy it again.",
            false => {
                "it is not perf.data, a pprof profile or folded text in UTF-8\n\
                 Convert it to one of those. `pprof -proto` converts pprof's older formats."
            }
        }));
    }
    if profile.sample_type.len() > MAX_METRICS {
        return Err(Error::too_many_metrics());
    }
    let cut = |text: &[u8]| String::from_utf8_lossy(&text[..text.len().min(MAX_NAME_BYTES)]).into();
    let strings = Strings(profile.string_table.iter().map(|text| cut(text)).collect());
    let (metrics, scales): (Vec<_>, Vec<_>) = metrics(&profile, &strings).into_iter().unzip();
    let is_default =
        |kind: &proto::ValueType| strings.get(kind.name) == strings.get(profile.default_sample_type);
    let default = profile.sample_type.iter().position(is_default).unwrap_or(metrics.len() - 1);

    let (mut output, mut writer) = (Output::start(&import, "", out)?, ResultWriter::default());
    let series = metrics
        .chunks(MAX_SERIES_METRICS)
        .map(|some| writer.add_series(Series { name: "pprof".into(), metrics: some.to_vec(), spans: false }));
    let series: Vec<_> = series.collect();
    let (mut named, mut binaries) = (NamedFrames::default(), Binaries::new(&import, None));
    let known = frames(&profile, &strings, &mut named, &mut binaries, &mut writer);
    let unknown = writer.add_module(Module {
        kind: ModuleKind::Marker,
        path: "[unknown]".into(),
        build_id: Vec::new(),
    });
    let program = profile.mapping.first().and_then(|main| strings.get(main.filename)?.rsplit('/').next());
    let (processes, threads) = Default::default();
    let mut threads = Threads { program: program.unwrap_or(NO_PROCESS), processes, threads };

    let (mut frames, mut values, mut is_incomplete) = (Vec::new(), Vec::new(), is_cut);
    let mut keys = FxHashSet::default();
    for (index, sample) in profile.sample.iter().enumerate() {
        if sample.value.len() != metrics.len() {
            return Err(unreadable(
                "a sample does not have one value for each metric\nIt is damaged: copy it again.",
            ));
        }
        values.clear();
        for (value, scale) in sample.value.iter().zip(&scales) {
            let negative = "it has negative values, as the difference of two profiles has\n\
                            Import each of the two, and compare them with `farprof diff`.";
            values.push(u64::try_from(*value).map_err(|_| unreadable(negative))?.saturating_mul(*scale));
        }
        frames.clear();
        frames.extend(sample.location_id.iter().rev().map(|id| {
            known.get(id).copied().unwrap_or_else(|| {
                is_incomplete = true;
                Frame { module: unknown, address: 0 }
            })
        }));
        keys.extend(sample.label.iter().map(|label| label.key));
        if sample.label.len() > MAX_LABELS || keys.len() > MAX_METRICS {
            return Err(unreadable(&format!(
                "it is over the limit of {MAX_LABELS} labels a sample, or of {MAX_METRICS} keys\n\
                 Leave some out with `pprof -proto -taghide=REGEX`."
            )));
        }
        let labels = sample.label.iter().map(|label| {
            let value =
                strings.get(label.text).map_or_else(|| label.number.to_string(), |text| text.to_string());
            (strings.text(label.key).to_owned(), value)
        });
        let (task, labels): (Vec<_>, Vec<_>) = labels.partition(|label| TASK_LABELS.contains(&&*label.0));
        let sample = Sample {
            thread: threads.of(task, &mut writer),
            stack: writer.stack(StackEnd::Unstated, &frames),
            labels: writer.labels(&labels),
            cpu: UNKNOWN_CPU,
            ..Sample::default()
        };
        for (series, values) in series.iter().zip(values.chunks(MAX_SERIES_METRICS)) {
            writer.sample(*series, sample, values);
        }
        if writer.is_full() || index + 1 == profile.sample.len() {
            let flushed = writer.finish_segment();
            let names = [named.name(&flushed), binaries.name(&flushed)];
            output.write(flushed.chunks.into_iter().chain(names.into_iter().flatten()))?;
        }
    }
    if is_incomplete {
        output.cut_off("before all of its samples and names");
    }
    if let Ok(unix_ns @ 1..) = profile.time_nanos.try_into() {
        output.record(Record::Started { unix_ns });
    }
    binaries.explain(&mut output);
    let (name, description) = ("pprof".into(), "imported from pprof, which has no times".into());
    let method = Method { name, description, default_metric: metrics[default].name.clone() };
    output.finish(method, profile.duration_nanos.try_into().unwrap_or(0))
}
