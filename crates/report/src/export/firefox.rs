//! The Firefox Profiler's processed format. It upgrades old versions as it loads them, so one is pinned.

use std::io::{self, Write};

use farprof_profile::{Key, Mark, Numbering, Profile, Query};
use farprof_wire::Unit;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

use super::tracks::{Frame, Track, Tracks};
use crate::Result;

const FORMAT_VERSION: u32 = 55;
const CATEGORIES: [(&str, &str); 3] = [("Other", "grey"), ("User", "yellow"), ("Kernel", "orange")];
/// The kind of resource that needs no library's entry.
const OTHER_RESOURCE: u32 = 0;

fn milliseconds(ns: u64) -> f64 {
    ns as f64 / 1e6
}

fn category(frame: &Frame) -> usize {
    match (frame.function.starts_with('[') && frame.function == frame.module, frame.module == "[kernel]") {
        (true, _) => 0,
        (false, false) => 1,
        (false, true) => 2,
    }
}

/// The columns of one thread's stacks, frames and functions, and the id of each sample's stack.
fn stack_tables<'a>(tracks: &'a Tracks, track: &Track, texts: &mut Numbering<&'a str>) -> (Value, Vec<u32>) {
    let (mut ids, mut frames) = (FxHashMap::<u32, u32>::default(), Numbering::default());
    let (mut prefixes, mut stack_frames) = (Vec::new(), Vec::new());
    for tick in &track.ticks {
        let new: Vec<_> = tracks.outwards(tick.node).take_while(|node| !ids.contains_key(node)).collect();
        for id in new.into_iter().rev() {
            let node = tracks.node(id);
            ids.insert(id, prefixes.len() as u32);
            prefixes.push(node.caller.map(|caller| ids[&caller]));
            stack_frames.push(frames.id(node.frame));
        }
    }
    let frames: Vec<&Frame> = frames.values.iter().map(|frame| &tracks.frames[*frame as usize]).collect();
    let (mut functions, mut modules, mut files) = (Numbering::default(), Numbering::default(), Vec::new());
    let frame_functions = frames.iter().map(|frame| {
        let function = functions.id((texts.id(&frame.function), modules.id(texts.id(&frame.module))));
        if function as usize == files.len() {
            files.push(frame.file.as_deref().map(|file| texts.id(file)));
        }
        function
    });
    let frame_functions: Vec<_> = frame_functions.collect();
    let (names, resources): (Vec<_>, Vec<_>) = functions.values.into_iter().unzip();
    let all = |value: Value, length| vec![value; length];
    let (frame_count, function_count, module_count) = (frames.len(), names.len(), modules.values.len());
    let tables = json!({
        "stackTable": {"length": prefixes.len(), "prefix": prefixes, "frame": stack_frames},
        "frameTable": {
            "length": frame_count,
            "func": frame_functions,
            "line": Vec::from_iter(frames.iter().map(|frame| (frame.line > 0).then_some(frame.line))),
            "category": Vec::from_iter(frames.iter().map(|frame| category(frame))),
            "subcategory": all(json!(0), frame_count),
            "address": all(json!(-1), frame_count),
            "inlineDepth": all(json!(0), frame_count),
            "innerWindowID": all(json!(0), frame_count),
            "nativeSymbol": all(Value::Null, frame_count),
            "column": all(Value::Null, frame_count),
        },
        "funcTable": {
            "length": function_count,
            "name": names,
            "resource": resources,
            "fileName": files,
            "isJS": all(json!(false), function_count),
            "relevantForJS": all(json!(false), function_count),
            "lineNumber": all(Value::Null, function_count),
            "columnNumber": all(Value::Null, function_count),
        },
        "resourceTable": {
            "length": module_count,
            "name": modules.values,
            "type": all(json!(OTHER_RESOURCE), module_count),
            "lib": all(Value::Null, module_count),
            "host": all(Value::Null, module_count),
        },
        "nativeSymbols": {"length": 0, "address": [], "functionSize": [], "libIndex": [], "name": []},
    });
    (tables, track.ticks.iter().map(|tick| ids[&tick.node]).collect())
}

fn thread(tracks: &Tracks, (host, pid, tid): (usize, u32, u32), track: &Track, marks: &[&Mark]) -> Value {
    let mut texts = Numbering::default();
    let (mut thread, stacks) = stack_tables(tracks, track, &mut texts);
    let weights = track.ticks.iter().map(|tick| match tracks.metric.unit {
        Unit::Nanoseconds => json!(milliseconds(tick.value)),
        _ => json!(tick.value),
    });
    let weight_type = match tracks.metric.unit {
        Unit::Count => "samples",
        Unit::Nanoseconds => "tracing-ms",
        Unit::Bytes => "bytes",
    };
    let id = |own: u32| if host == 0 { own.to_string() } else { format!("{own}.{host}") };
    let markers = json!({
        "length": marks.len(),
        "name": Vec::from_iter(marks.iter().map(|mark| texts.id(&mark.name))),
        "startTime": Vec::from_iter(marks.iter().map(|mark| milliseconds(mark.time))),
        "endTime": vec![(); marks.len()],
        "data": vec![(); marks.len()],
        "phase": vec![0; marks.len()],
        "category": vec![0; marks.len()],
    });
    let rest = json!({
        "name": track.thread,
        "processName": track.process,
        "processType": "default",
        "pid": id(pid),
        "tid": if tid == 0 { format!("0.{}", id(pid)) } else { id(tid) },
        "isMainThread": pid == tid,
        "processStartupTime": 0,
        "processShutdownTime": null,
        "registerTime": 0,
        "unregisterTime": null,
        "pausedRanges": [],
        "samples": {
            "length": stacks.len(),
            "stack": stacks,
            "time": Vec::from_iter(track.ticks.iter().map(|tick| milliseconds(tick.time))),
            "weight": Vec::from_iter(weights),
            "weightType": weight_type,
        },
        "markers": markers,
        "stringArray": texts.values,
    });
    if let (Value::Object(thread), Value::Object(rest)) = (&mut thread, rest) {
        thread.extend(rest);
    }
    thread
}

/// The usual time between a busy thread's samples, which is how wide the viewer draws each.
fn interval(tracks: &Tracks) -> f64 {
    let busiest = tracks.threads.values().map(|track| &track.ticks[..]).max_by_key(|ticks| ticks.len());
    let mut gaps: Vec<_> =
        busiest.unwrap_or_default().windows(2).map(|pair| pair[1].time - pair[0].time).collect();
    gaps.sort_unstable();
    gaps.get(gaps.len() / 2).filter(|gap| **gap > 0).map_or(1.0, |gap| milliseconds(*gap))
}

pub fn write_firefox(profile: &Profile, query: &Query, out: &mut dyn Write) -> Result<()> {
    let tracks =
        Tracks::gather(profile, query, &[Key::Function, Key::Module, Key::SourceFile, Key::SourceLine])?;
    let window = profile.window(query)?;
    let meta = json!({
        "product": super::title_with_caveat(profile, query)?,
        "importedFrom": "farprof",
        "version": 24,
        "preprocessedProfileVersion": FORMAT_VERSION,
        "startTime": milliseconds(profile.started_unix_ns.unwrap_or(0)),
        "interval": interval(&tracks),
        "categories": CATEGORIES.map(|(name, color)| json!({"name": name, "color": color, "subcategories": ["Other"]})),
        "processType": 0,
        "markerSchema": [],
        "symbolicated": true,
        "symbolicationNotSupported": true,
        "usesOnlyOneStackType": true,
        "sourceCodeIsNotOnSearchfox": true,
    });
    write!(out, r#"{{"meta":{meta},"libs":[],"pages":[],"counters":[],"threads":["#)?;
    let mut marks: Vec<_> =
        profile.marks.iter().filter(|mark| (window.begin..=window.end).contains(&mark.time)).collect();
    for (index, (key, track)) in tracks.threads.iter().enumerate() {
        out.write_all(if index == 0 { b"" } else { b"," })?;
        let thread = thread(&tracks, *key, track, &std::mem::take(&mut marks));
        serde_json::to_writer(&mut *out, &thread).map_err(io::Error::from)?;
    }
    Ok(writeln!(out, "]}}")?)
}
