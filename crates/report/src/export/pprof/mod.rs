//! pprof's gzipped profile.proto. Messages that follow one another merge, so each sample is written as it comes.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use farprof_pprof::{METRIC_NAMES, proto};
use farprof_profile::{Key, Numbering, Profile, Query, Stack, Value};
use farprof_wire::{Metric, ModuleKind, NO_PROCESS, Unit};
use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint, int64};
use rustc_hash::FxHashMap;

use super::slot;
use crate::{Error, Result};

const BUFFER_BYTES: usize = 1 << 18;
const LEVEL: u32 = 2;
/// Of `sample` in a profile, and of `location_id` and `value` in a sample.
const SAMPLE_TAG: u32 = 2;
const LOCATION_ID_TAG: u32 = 1;
const VALUE_TAG: u32 = 2;

/// All but the samples.
#[derive(Default)]
struct Tables {
    rest: proto::Profile,
    texts: Numbering<String>,
    /// By name, file, module and start line.
    functions: Numbering<(i64, i64, u64, u32)>,
    /// By the profile's module, and the name of the kernel module within it.
    mappings: FxHashMap<(u32, i64), u64>,
    locations: FxHashMap<Vec<usize>, u64>,
    /// For each stack that ends a physical frame, that frame's location.
    location_of: Vec<u64>,
}

impl Tables {
    fn text(&mut self, text: &str) -> i64 {
        self.texts.id(text.to_owned()).into()
    }

    fn value_type(&mut self, metric: &Metric) -> proto::ValueType {
        let usual = METRIC_NAMES.iter().find(|known| known.0 == metric.name);
        let unit = match metric.unit {
            Unit::Count => "count",
            Unit::Nanoseconds => "nanoseconds",
            Unit::Bytes => "bytes",
        };
        proto::ValueType {
            name: self.text(usual.map_or(&metric.name, |known| known.1)),
            unit: self.text(unit),
        }
    }

    fn mapping(&mut self, profile: &Profile, index: u32, name: &str) -> u64 {
        let (known, name_id) = (&profile.modules[index as usize], self.text(name));
        if let Some(id) = self.mappings.get(&(index, name_id)) {
            return *id;
        }
        let (filename, build_id) = match name == known.name {
            true => (self.text(&known.module.path), self.text(&farprof_symbols::hex(&known.module.build_id))),
            false => (name_id, 0),
        };
        let id = self.rest.mapping.len() as u64 + 1;
        // Addresses are the file's own. The flags keep pprof from naming them again.
        self.rest.mapping.push(proto::Mapping {
            id,
            memory_limit: 1,
            filename,
            build_id,
            has_functions: true,
            has_filenames: true,
            has_line_numbers: true,
            has_inline_frames: true,
            ..Default::default()
        });
        self.mappings.insert((index, name_id), id);
        id
    }

    /// `frames` are a function and those inlined into it.
    fn location(&mut self, profile: &Profile, frames: &[Stack]) -> u64 {
        let places: Vec<_> = frames.iter().map(|frame| frame.place_id()).collect();
        if let Some(id) = self.locations.get(&places) {
            return *id;
        }
        let mut location = proto::Location { id: self.rest.location.len() as u64 + 1, ..Default::default() };
        if let Some((module, address)) = frames[0].place().address {
            location.mapping_id = self.mapping(profile, module, frames[0].place().module);
            if profile.modules[module as usize].module.kind != ModuleKind::Named {
                let limit = &mut self.rest.mapping[location.mapping_id as usize - 1].memory_limit;
                (location.address, *limit) = (address, address.saturating_add(1).max(*limit));
            }
        }
        for place in frames.iter().rev().map(|frame| frame.place()) {
            let function = (
                self.text(place.function),
                self.text(place.file.unwrap_or("")),
                location.mapping_id,
                place.start_line,
            );
            let function_id = u64::from(self.functions.id(function)) + 1;
            location.line.push(proto::Line { function_id, line: place.line.into() });
        }
        self.locations.insert(places, location.id);
        self.rest.location.push(location);
        self.rest.location.len() as u64
    }

    fn label(&mut self, key: &Key, value: &Value) -> Option<proto::Label> {
        let key = self.text(key.name().trim_end_matches("-name"));
        let text = Some(value.to_string()).filter(|text| *value != Value::Missing && text != NO_PROCESS)?;
        Some(proto::Label { key, text: self.text(&text), number: 0 })
    }
}

/// The ids of a stack's locations, encoded innermost first. It grows at its front, so that callers are encoded once.
#[derive(Default)]
struct LocationIds {
    bytes: VecDeque<u8>,
    /// For each location, outermost first, the frames and the bytes up to its end.
    ends: Vec<(usize, usize)>,
}

impl LocationIds {
    /// Gives the number of frames that are left. The last shared location may go on with other inlined frames.
    fn keep_callers(&mut self, shared_frames: usize) -> usize {
        self.ends.truncate(self.ends.partition_point(|(frames, _)| *frames < shared_frames));
        let (frames, bytes) = self.ends.last().copied().unwrap_or_default();
        self.bytes.drain(..self.bytes.len() - bytes);
        frames
    }

    fn push(&mut self, frames: usize, id: u64) {
        let mut encoded = [0; 10];
        encode_varint(id, &mut &mut encoded[..]);
        encoded[..encoded_len_varint(id)].iter().rev().for_each(|byte| self.bytes.push_front(*byte));
        self.ends.push((frames, self.bytes.len()));
    }
}

/// The tag and length of a field that holds a message or a packed list.
fn start_field(tag: u32, length: usize, out: &mut Vec<u8>) {
    encode_key(tag, WireType::LengthDelimited, out);
    encode_varint(length as u64, out);
}

fn encode_samples(
    profile: &Profile,
    query: &Query,
    keys: &[Key],
    tables: &mut Tables,
    out: SyncSender<Vec<u8>>,
) -> Result<()> {
    let send = |bytes| out.send(bytes).map_err(|_| Error::from(io::Error::from(io::ErrorKind::BrokenPipe)));
    let (mut ids, mut values, mut sample, mut buffer) =
        (LocationIds::default(), Vec::new(), Vec::new(), Vec::new());
    let (mut group, mut labels) = (None, Vec::new());
    profile.walk_stacks(query, keys, |visit| {
        let mut end = ids.keep_callers(visit.shared_frames);
        for frames in visit.frames[end..].chunk_by(|_, next| next.place().inlined) {
            let stack = frames[frames.len() - 1].id();
            if *slot(&mut tables.location_of, stack) == 0 {
                tables.location_of[stack] = tables.location(profile, frames);
            }
            end += frames.len();
            ids.push(end, tables.location_of[stack]);
        }
        if group.as_deref() != Some(visit.group) {
            let label =
                keys.iter().zip(visit.group).filter_map(|(key, value)| tables.label(key, value)).collect();
            (group, labels) =
                (Some(visit.group.to_vec()), proto::Sample { label, ..Default::default() }.encode_to_vec());
        }
        values.clear();
        values.extend(visit.values.iter().map(|value| i64::try_from(*value).unwrap_or(i64::MAX)));
        sample.clear();
        start_field(LOCATION_ID_TAG, ids.bytes.len(), &mut sample);
        sample.extend(&ids.bytes);
        int64::encode_packed(VALUE_TAG, &values, &mut sample);
        sample.extend(&labels);
        start_field(SAMPLE_TAG, sample.len(), &mut buffer);
        buffer.extend(&sample);
        if buffer.len() >= BUFFER_BYTES { send(std::mem::take(&mut buffer)) } else { Ok(()) }
    })?;
    send(buffer)
}

/// Every metric is a sample type. Processes, threads, labels and the keys to group by are labels.
pub fn write_pprof(profile: &Profile, query: &Query, out: &mut dyn Write) -> Result<()> {
    let mut keys = vec![Key::ProcessName, Key::ThreadName];
    keys.extend((profile.sources.len() > 1).then_some(Key::Host));
    for key in profile.label_keys.iter().cloned().map(Key::Label).chain(query.keys_or(&[])) {
        if !key.is_of_frames() && !matches!(key, Key::Process | Key::Thread) && !keys.contains(&key) {
            keys.push(key);
        }
    }
    keys.extend(Key::OF_FRAMES);

    let mut tables = Tables::default();
    tables.text("");
    let types: Vec<_> = profile.metrics_of(query)?.iter().map(|metric| tables.value_type(metric)).collect();
    // pprof takes the first mapping for the program's.
    let is_program = |name: &str| {
        profile.sources.iter().any(|source| source.processes.values().any(|known| known.name == name))
    };
    if let Some((index, program)) = (0..).zip(&profile.modules).find(|(_, module)| is_program(&module.name)) {
        tables.mapping(profile, index, &program.name);
    }
    let mut out = GzEncoder::new(out, Compression::new(LEVEL));
    // Each thread's stacks are written out in full, so there can be gigabytes to compress meanwhile.
    let (send, receive) = mpsc::sync_channel(4);
    thread::scope(|scope| {
        let encoder = scope.spawn(|| encode_samples(profile, query, &keys, &mut tables, send));
        receive.into_iter().try_for_each(|bytes: Vec<u8>| out.write_all(&bytes))?;
        encoder.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })?;

    let window = profile.window(query)?;
    tables.rest.comment = super::caveats(profile, query)?.iter().map(|caveat| tables.text(caveat)).collect();
    let functions = (1..).zip(tables.functions.values);
    let rest =
        proto::Profile {
            function: Vec::from_iter(functions.map(|(id, (name, filename, _, start_line))| {
                proto::Function { id, name, system_name: 0, filename, start_line: start_line.into() }
            })),
            string_table: tables.texts.values.into_iter().map(String::into_bytes).collect(),
            time_nanos: profile.started_unix_ns.map_or(0, |start| start.wrapping_add(window.begin) as i64),
            duration_nanos: window.length() as i64,
            period_type: Some(types[0].clone()),
            default_sample_type: types[0].name,
            sample_type: types,
            ..tables.rest
        };
    out.write_all(&rest.encode_to_vec())?;
    Ok(out.try_finish()?)
}
