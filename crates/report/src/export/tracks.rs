//! Each thread's samples in order of time, for the formats that draw a timeline.

use std::collections::BTreeMap;

use farprof_profile::{Key, Profile, Query, Stack};
use farprof_wire::Metric;

use super::slot;
use crate::{Error, Result};

/// They would make a file of gigabytes, which no viewer opens.
const MAX_SAMPLES: usize = 30_000_000;

#[derive(Default)]
pub struct Frame {
    pub function: String,
    pub module: String,
    pub file: Option<String>,
    pub line: u32,
}

#[derive(Clone, Copy)]
pub struct Node {
    pub caller: Option<u32>,
    pub frame: u32,
}

pub struct Tick {
    pub time: u64,
    pub value: u64,
    pub node: u32,
    /// Whether it starts at its time, as a wait does.
    pub is_span: bool,
}

pub struct Track {
    /// With the host, if there are several.
    pub process: String,
    pub thread: String,
    pub ticks: Vec<Tick>,
}

pub struct Tracks {
    pub metric: Metric,
    pub frames: Vec<Frame>,
    nodes: Vec<Option<Node>>,
    /// For each source, the first that has its host.
    pub hosts: Vec<usize>,
    /// By host, pid and tid.
    pub threads: BTreeMap<(usize, u32, u32), Track>,
}

impl Tracks {
    /// Takes the query's first metric. `frame_keys` says what tells frames apart.
    pub fn gather(profile: &Profile, query: &Query, frame_keys: &[Key]) -> Result<Self> {
        Self::gather_sum(profile, profile.first_metric_only(query), frame_keys)
    }

    /// Takes all of the query's metrics as one. No sample may have two of them.
    pub fn gather_sum(profile: &Profile, query: Query, frame_keys: &[Key]) -> Result<Self> {
        if profile.count_samples(&query)? > MAX_SAMPLES {
            return Err(Error::TooMany { what: "samples", limit: MAX_SAMPLES });
        }
        let metric = profile.metrics_of(&query)?.swap_remove(0);
        let mut tracks = Self {
            metric,
            frames: Vec::new(),
            nodes: Vec::new(),
            hosts: Vec::new(),
            threads: BTreeMap::new(),
        };
        // The results of a rotation are sources of their own, with the same threads.
        let mut firsts = BTreeMap::new();
        let hosts = profile.sources.iter().enumerate();
        tracks.hosts =
            hosts.map(|(index, source)| *firsts.entry(&source.run.host).or_insert(index)).collect();
        let mut last = None;
        profile.walk_samples(&query, frame_keys, |sample| {
            let (thread, value) = (sample.thread, sample.values.iter().copied().max().unwrap_or(0));
            if value == 0 {
                return Ok(());
            }
            tracks.add_stack(sample.stack);
            let track = tracks.threads.entry((tracks.hosts[sample.source], thread.pid, thread.tid));
            let track =
                track.or_insert(Track { process: String::new(), thread: String::new(), ticks: Vec::new() });
            if last.replace((sample.source, sample.thread_id)) != Some((sample.source, sample.thread_id)) {
                track.thread = thread.thread.to_owned();
                track.process = match firsts.len() {
                    1 => thread.process.to_owned(),
                    _ => format!("{} on {}", thread.process, profile.sources[sample.source].run.host),
                };
            }
            let (time, node) = (sample.time, sample.stack.id() as u32);
            track.ticks.push(Tick { time, value, node, is_span: sample.series.spans });
            Ok::<_, Error>(())
        })?;
        tracks.threads.values_mut().for_each(|track| track.ticks.sort_by_key(|tick| tick.time));
        Ok(tracks)
    }

    fn add_stack(&mut self, stack: Stack) {
        for stack in stack.outwards() {
            let node = Node {
                caller: stack.caller().map(|caller| caller.id() as u32),
                frame: stack.place_id() as u32,
            };
            if slot(&mut self.nodes, stack.id()).replace(node).is_some() {
                break;
            }
            let (frame, place) = (slot(&mut self.frames, stack.place_id()), stack.place());
            if frame.function.is_empty() {
                let (function, module) = (place.function.to_owned(), place.module.to_owned());
                *frame = Frame { function, module, file: place.file.map(str::to_owned), line: place.line };
            }
        }
    }

    pub fn node(&self, id: u32) -> Node {
        self.nodes[id as usize].expect("a tick's stack was added with it")
    }

    /// A stack, then each of its callers'.
    pub fn outwards(&self, id: u32) -> impl Iterator<Item = u32> {
        std::iter::successors(Some(id), |id| self.node(*id).caller)
    }
}
