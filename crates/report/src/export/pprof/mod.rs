//! pprof's gzipped profile.proto. Messages that follow one another merge, so each sample is written as it comes.

use std::io::Write;

use farprof_pprof::{METRIC_NAMES, proto};
use farprof_profile::{Key, Numbering, Profile, Query, Stack, Value};
use farprof_wire::{Metric, ModuleKind, NO_PROCESS, Unit};
use flate2::Compression;
use flate2::write::GzEncoder;
use prost::Message;
use rustc_hash::FxHashMap;

use super::slot;
use crate::{Error, Result};

const BUFFER_BYTES: usize = 1 << 16;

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
    let mut out = GzEncoder::new(out, Compression::new(3));
    let mut one = proto::Profile { sample: vec![proto::Sample::default()], ..Default::default() };
    let mut buffer = Vec::new();
    // The last stack's locations, outermost first, each with the number of frames up to its end.
    let mut locations = Vec::<(usize, u64)>::new();
    profile.walk_stacks(query, &keys, |visit| {
        let sample = &mut one.sample[0];
        sample.clear();
        // The last shared location may go on with other inlined frames.
        locations.truncate(locations.partition_point(|(end, _)| *end < visit.shared_frames));
        let mut end = locations.last().map_or(0, |last| last.0);
        for frames in visit.frames[end..].chunk_by(|_, next| next.place().inlined) {
            let stack = frames[frames.len() - 1].id();
            if *slot(&mut tables.location_of, stack) == 0 {
                tables.location_of[stack] = tables.location(profile, frames);
            }
            end += frames.len();
            locations.push((end, tables.location_of[stack]));
        }
        sample.location_id.extend(locations.iter().rev().map(|(_, location)| location));
        sample.value.extend(visit.values.iter().map(|value| i64::try_from(*value).unwrap_or(i64::MAX)));
        sample.label.extend(keys.iter().zip(visit.group).filter_map(|(key, value)| tables.label(key, value)));
        buffer.extend(one.encode_to_vec());
        if buffer.len() >= BUFFER_BYTES {
            out.write_all(&std::mem::take(&mut buffer))?;
        }
        Ok::<_, Error>(())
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
    buffer.extend(rest.encode_to_vec());
    out.write_all(&buffer)?;
    Ok(out.try_finish()?)
}
