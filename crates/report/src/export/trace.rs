//! Chrome's trace events, which Perfetto reads: a flame chart for each thread.

use std::collections::HashMap;
use std::io::{self, Write};

use farprof_profile::{Key, Numbering, Profile, Query};
use farprof_wire::Unit;
use farprof_wire::gpu::GPU_TIME;
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::threading::WAIT_TIME;
use serde_json::json;

use super::tracks::{Tick, Tracks};
use crate::{Error, Result};

/// How wide a sample is drawn when its weight is no time.
const NOMINAL_NS: u64 = 1_000_000;
/// Linux's own ids are below this.
const FIRST_SPARE_ID: u32 = 1 << 22;
/// An eighth of a microsecond. Viewers add a slice's start and length as floats, which is exact for
/// multiples of this. With a rounding error, a slice overlaps the next one, and the viewer drops that.
pub(super) const GRAIN_NS: u64 = 125;
const MAX_SLICES: usize = 30_000_000;

/// A stretch during which a frame stayed on the stack.
struct Slice {
    node: u32,
    begin: u64,
    end: u64,
    value: u64,
}

/// Callers come before their callees. With a metric of time, a slice is as long as its weight.
fn slices(tracks: &Tracks, ticks: &[Tick]) -> Result<Vec<Slice>> {
    let (mut slices, mut open, mut stack, mut end) =
        (Vec::<Slice>::new(), Vec::<usize>::new(), Vec::new(), 0);
    for (index, tick) in ticks.iter().enumerate() {
        let (wanted, length) = match tracks.metric.unit {
            Unit::Nanoseconds if tick.is_span => (tick.time, tick.value),
            Unit::Nanoseconds => (tick.time.saturating_sub(tick.value), tick.value),
            _ => {
                let gap = ticks.get(index + 1).map_or(NOMINAL_NS, |next| next.time - tick.time);
                (tick.time, if gap < 2 * NOMINAL_NS { gap.max(1000) } else { NOMINAL_NS })
            }
        };
        // A sample's jitter must not break a slice in two.
        let slack = if tick.is_span { 0 } else { length / 2 };
        if wanted > slack.saturating_add(end) {
            open.clear();
            end = wanted;
        }
        stack.clear();
        stack.extend(tracks.outwards(tick.node));
        let shared =
            open.iter().zip(stack.iter().rev()).take_while(|(at, node)| slices[**at].node == **node).count();
        open.truncate(shared);
        for &node in stack.iter().rev().skip(shared) {
            open.push(slices.len());
            slices.push(Slice { node, begin: end, end, value: 0 });
        }
        if slices.len() > MAX_SLICES {
            return Err(Error::TooMany { what: "slices a thread", limit: MAX_SLICES });
        }
        end = length.saturating_add(end);
        for &at in &open {
            (slices[at].end, slices[at].value) = (end, slices[at].value.saturating_add(tick.value));
        }
    }
    Ok(slices)
}

/// Exact, which a float would not be.
pub(super) fn microseconds(ns: u64) -> impl std::fmt::Display {
    std::fmt::from_fn(move |out| write!(out, "{}.{:03}", ns / 1000, ns % 1000))
}

pub fn write_trace(profile: &Profile, query: &Query, out: &mut dyn Write) -> Result<()> {
    let (keys, window) = ([Key::Function, Key::Module], profile.window(query)?);
    let has_queues = profile.metrics_of(query)?[0].name == GPU_TIME;
    let tracks = if has_queues {
        threads_beside_queues(profile, query, &keys)?
    } else {
        Tracks::gather(profile, query, &keys)?
    };
    let about = json!({"title": super::title_with_caveat(profile, query)?, "metric": tracks.metric.name});
    write!(out, "{{\"displayTimeUnit\":\"ms\",\"otherData\":{about},\"traceEvents\":[")?;
    let mut separator = "\n";
    let mut event = |text: std::fmt::Arguments| -> io::Result<()> {
        write!(out, "{}{text}", std::mem::replace(&mut separator, ",\n"))
    };
    let names = tracks
        .frames
        .iter()
        .map(|frame| format!("\"name\":{},\"cat\":{}", json!(frame.function), json!(frame.module)));
    let (names, metric) = (Vec::from_iter(names), json!(tracks.metric.name));
    let has_one_host = tracks.threads.keys().all(|key| key.0 == 0);
    let (mut processes, mut ids) = (Numbering::default(), HashMap::new());
    for (index, (key @ &(host, pid, tid), track)) in (1..).zip(&tracks.threads) {
        // Two hosts can have one pid, and a viewer takes zero for the idle task.
        let number = processes.id((host, pid)) + 1;
        let spare_pid = FIRST_SPARE_ID + tracks.threads.len() as u32 + number;
        let [pid, tid] = [(pid, spare_pid), (tid, FIRST_SPARE_ID + index)]
            .map(|(own, spare)| if has_one_host && own != 0 { own } else { spare });
        ids.insert(*key, [pid, tid]);
        for (kind, name) in [("process_name", &track.process), ("thread_name", &track.thread)] {
            event(format_args!(
                "{}",
                json!({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}})
            ))?;
        }
        for Slice { node, begin, end, value } in slices(&tracks, &track.ticks)? {
            let [begin, end] = [begin, end].map(|time| time / GRAIN_NS * GRAIN_NS);
            let (name, begin, length) =
                (&names[tracks.node(node).frame as usize], microseconds(begin), microseconds(end - begin));
            event(format_args!(
                r#"{{"ph":"X",{name},"pid":{pid},"tid":{tid},"ts":{begin},"dur":{length},"args":{{{metric}:{value}}}}}"#
            ))?;
        }
    }
    if has_queues {
        let ids_of =
            |(source, pid, tid): (usize, u32, u32)| ids.get(&(tracks.hosts[source], pid, tid)).copied();
        super::queues::write_queues(profile, query, ids_of, &mut event)?;
    }
    for mark in profile.marks.iter().filter(|mark| (window.begin..=window.end).contains(&mark.time)) {
        let (name, time) = (json!(mark.name), microseconds(mark.time));
        event(format_args!(
            r#"{{"ph":"i","s":"g","name":{name},"cat":"mark","pid":0,"tid":0,"ts":{time}}}"#
        ))?;
    }
    Ok(writeln!(out, "\n]}}")?)
}

/// What the threads did, running or waiting, whatever picks the work on the GPU.
fn threads_beside_queues(profile: &Profile, query: &Query, keys: &[Key]) -> Result<Tracks> {
    let metrics = [CPU_TIME, WAIT_TIME].into_iter().filter(|name| profile.metric(name).is_some());
    let mut query = Query { metrics: metrics.map(str::to_owned).collect(), function: None, ..query.clone() };
    query.filters.retain(|filter| !filter.key.is_of_frames() && !filter.key.name().starts_with("gpu-"));
    let mut tracks = Tracks::gather_sum(profile, query, keys)?;
    tracks.metric.name = "time".to_owned();
    Ok(tracks)
}
