//! The queues of GPUs in a trace, each piece of work with an arrow from its launch.

use std::collections::BTreeMap;
use std::io;

use farprof_profile::{Key, Profile, Query};
use farprof_wire::gpu::{GPU_BYTES, GPU_DEVICE, GPU_QUEUE, GPU_QUEUED_TIME, GPU_TIME};
use serde_json::{Value as Json, json};

use super::trace::{GRAIN_NS, microseconds};
use crate::{Error, Result};

/// Above the ids that stand in for those of threads.
const FIRST_ID: usize = 1 << 30;
const MAX_WORK: usize = 10_000_000;

struct Work {
    begin: u64,
    end: u64,
    launched: u64,
    bytes: u64,
    name: u32,
    /// The source, pid and tid of its launch.
    launcher: (usize, u32, u32),
}

/// `ids_of` gives the pid and tid under which the trace has a launcher.
pub fn write_queues(
    profile: &Profile,
    query: &Query,
    ids_of: impl Fn((usize, u32, u32)) -> Option<[u32; 2]>,
    event: &mut dyn FnMut(std::fmt::Arguments) -> io::Result<()>,
) -> Result<()> {
    let query = Query {
        metrics: [GPU_TIME, GPU_QUEUED_TIME, GPU_BYTES].map(str::to_owned).to_vec(),
        ..query.clone()
    };
    if profile.count_samples(&query)? > MAX_WORK {
        return Err(Error::TooMany { what: "kernels and copies", limit: MAX_WORK });
    }
    let mut devices = BTreeMap::<String, BTreeMap<String, Vec<Work>>>::new();
    let mut names = Vec::<Option<Json>>::new();
    let has_one_host = profile.host_count() == 1;
    profile.walk_samples(&query, &[Key::Function], |sample| {
        let label = |key| farprof_profile::label(sample.labels, key).unwrap_or("GPU").to_owned();
        let host = if has_one_host {
            String::new()
        } else {
            format!(" on {}", profile.sources[sample.source].run.host)
        };
        let (name, thread) = (sample.stack.place_id(), sample.thread);
        super::slot(&mut names, name).get_or_insert_with(|| json!(sample.stack.place().function));
        let work = Work {
            begin: sample.time / GRAIN_NS * GRAIN_NS,
            end: sample.time.saturating_add(sample.length) / GRAIN_NS * GRAIN_NS,
            launched: sample.time.saturating_sub(sample.values[1]),
            bytes: sample.values[2],
            name: name as u32,
            launcher: (sample.source, thread.pid, thread.tid),
        };
        if sample.series.spans {
            devices
                .entry(label(GPU_DEVICE) + &host)
                .or_default()
                .entry(label(GPU_QUEUE))
                .or_default()
                .push(work);
        }
        Ok::<_, Error>(())
    })?;

    let (mut ids, mut arrows) = (FIRST_ID.., 0_u64..);
    for (device, queues) in devices {
        let pid = ids.next().unwrap_or_default();
        event(format_args!(
            "{}",
            json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": device}})
        ))?;
        for (queue, mut all) in queues {
            all.sort_by_key(|work| work.begin);
            // Slices of one track must not overlap, as work can in a graph or an out-of-order queue.
            let mut tracks = Vec::<(usize, u64)>::new();
            for Work { begin, end, launched, bytes, name, launcher } in all {
                let free = tracks.iter().position(|(_, until)| *until <= begin).unwrap_or(tracks.len());
                if free == tracks.len() {
                    tracks.push((ids.next().unwrap_or_default(), 0));
                    let name = json!({"ph": "M", "name": "thread_name", "pid": pid, "tid": tracks[free].0, "args": {"name": queue}});
                    event(format_args!("{name}"))?;
                }
                tracks[free].1 = end;
                let (tid, name) = (tracks[free].0, names[name as usize].as_ref().unwrap_or(&Json::Null));
                let (time, length) = (microseconds(begin), microseconds(end - begin));
                event(format_args!(
                    r#"{{"ph":"X","name":{name},"cat":"gpu","pid":{pid},"tid":{tid},"ts":{time},"dur":{length},"args":{{"gpu-bytes":{bytes}}}}}"#
                ))?;
                if let (Some([from_pid, from_tid]), Some(id)) = (ids_of(launcher), arrows.next()) {
                    let (flow, launched) = (r#""name":"launch","cat":"gpu""#, microseconds(launched));
                    event(format_args!(
                        r#"{{"ph":"s",{flow},"id":{id},"pid":{from_pid},"tid":{from_tid},"ts":{launched}}}"#
                    ))?;
                    event(format_args!(
                        r#"{{"ph":"f","bp":"e",{flow},"id":{id},"pid":{pid},"tid":{tid},"ts":{time}}}"#
                    ))?;
                }
            }
        }
    }
    Ok(())
}
