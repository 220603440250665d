//! How busy each GPU was, who gave it work, and what they did while it was idle.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use farprof_wire::gpu::{GPU_DEVICE, GPU_QUEUE, GPU_QUEUED_TIME, GPU_TIME};
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::threading::{WAIT_KIND, WAIT_TIME};
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::owner::Owner;
use crate::weights::add;
use crate::{Error, Key, Profile, Query, Result, SampleView, Stack, Window, label};

const FRAME_KEYS: [Key; 4] = [Key::Function, Key::Module, Key::SourceFile, Key::SourceLine];

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct GpuUse {
    /// The busiest first.
    pub devices: Vec<Device>,
    /// By `gpu-time`.
    pub launch_sites: Vec<GpuSite>,
    /// By the launching threads' time during the devices' idle gaps.
    pub idle_causes: Vec<GpuSite>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Device {
    pub device: String,
    pub host: String,
    /// The time during which any of its queues had work running.
    pub busy_time: u64,
    /// The gaps between its first work and its last.
    pub idle_time: u64,
    pub gaps: usize,
    pub longest_gap: u64,
}

/// The innermost line of the program's own code.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct GpuSite {
    pub function: String,
    pub source_file: Option<String>,
    pub source_line: Option<u32>,
    /// In an idle gap: `running`, or the kind of wait.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    pub time: u64,
}

/// One kernel or copy.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct GpuWork {
    pub name: String,
    pub queue: String,
    /// The thread that launched it, the function of its [`GpuSite`], and when.
    pub tid: u32,
    pub function: String,
    pub launch: u64,
    pub begin: u64,
    pub length: u64,
}

/// A source and a thread's id.
type Launcher = (usize, u32);

/// Adds up time by the site of a stack, which is worked out once for each stack.
struct Sites<'a> {
    profile: &'a Profile,
    by_stack: FxHashMap<usize, usize>,
    /// By the place's id, and the state.
    sums: FxHashMap<(usize, Option<String>), GpuSite>,
}

impl Sites<'_> {
    fn add(&mut self, stack: Stack, state: Option<&str>, time: u64) {
        let depth = *self.by_stack.entry(stack.id()).or_insert_with(|| self.profile.depth_of_site(stack));
        let site = stack.outwards().nth(depth).unwrap_or(stack);
        let (place, state) = (site.place(), state.map(str::to_owned));
        let sum = self.sums.entry((site.place_id(), state)).or_insert_with_key(|(_, state)| GpuSite {
            function: place.function.to_owned(),
            source_file: place.file.map(str::to_owned),
            source_line: Some(place.line).filter(|line| *line > 0),
            state: state.clone(),
            time: 0,
        });
        add(&mut sum.time, time);
    }

    fn take(&mut self) -> Vec<GpuSite> {
        let mut sites: Vec<_> = self.sums.drain().map(|(_, site)| site).collect();
        sites.sort_unstable_by(|a, b| b.time.cmp(&a.time).then_with(|| a.cmp(b)));
        sites
    }
}

/// The idle gaps between pieces of work, each with the launcher of the work that ended it, and the busy time.
fn gaps_between(work: &mut [(Window, Launcher)]) -> (Vec<(Window, Launcher)>, u64) {
    work.sort_unstable_by_key(|(window, launcher)| (window.begin, *launcher));
    let (mut gaps, mut busy, mut until) = (Vec::new(), 0, work.first().map_or(0, |first| first.0.begin));
    for &mut (Window { begin, end }, launcher) in work {
        gaps.extend((begin > until).then_some((Window { begin: until, end: begin }, launcher)));
        busy += end.saturating_sub(begin.max(until));
        until = until.max(end);
    }
    (gaps, busy)
}

impl Profile {
    fn depth_of_site(&self, stack: Stack) -> usize {
        stack.outwards().position(|caller| self.owner_of(caller.place()) == Owner::Program).unwrap_or(0)
    }

    /// The longest first, and how many more there are.
    pub fn longest_gpu_work(&self, query: &Query, limit: usize) -> Result<(Vec<GpuWork>, usize)> {
        let query = Query { metrics: [GPU_TIME, GPU_QUEUED_TIME].map(str::to_owned).into(), ..query.clone() };
        let (mut found, mut count, mut shortest) = (Vec::<GpuWork>::new(), 0, 0);
        let keep_longest = |found: &mut Vec<GpuWork>| {
            found.sort_unstable_by_key(|work| (Reverse(work.length), work.begin));
            found.truncate(limit);
        };
        self.walk_samples(&query, &FRAME_KEYS, |sample| {
            count += usize::from(sample.length > 0);
            if sample.length > shortest {
                let caller = sample.stack.caller().unwrap_or(sample.stack);
                let site = caller.outwards().nth(self.depth_of_site(caller)).unwrap_or(caller);
                found.push(GpuWork {
                    name: sample.stack.place().function.to_owned(),
                    queue: label(sample.labels, GPU_QUEUE).unwrap_or("[unknown]").to_owned(),
                    tid: sample.thread.tid,
                    function: site.place().function.to_owned(),
                    launch: sample.time.saturating_sub(sample.values[1]),
                    begin: sample.time,
                    length: sample.length,
                });
            }
            if found.len() > limit.saturating_mul(2) {
                keep_longest(&mut found);
                shortest = found.last().map_or(0, |work| work.length);
            }
            Ok::<_, Error>(())
        })?;
        keep_longest(&mut found);
        let omitted = count - found.len();
        Ok((found, omitted))
    }

    /// `None` if the result has no work on a GPU.
    pub fn gpu_use(&self, query: &Query) -> Result<Option<GpuUse>> {
        if self.metric(GPU_TIME).is_none() {
            return Ok(None);
        }
        let of_work = Query { metrics: vec![GPU_TIME.to_owned()], ..query.clone() };
        let mut sites = Sites { profile: self, by_stack: FxHashMap::default(), sums: FxHashMap::default() };
        let mut by_host = BTreeMap::<&str, BTreeMap<String, Vec<(Window, Launcher)>>>::new();
        self.walk_samples(&of_work, &FRAME_KEYS, |sample| {
            if sample.length > 0 {
                sites.add(sample.stack.caller().unwrap_or(sample.stack), None, sample.length);
                let devices = by_host.entry(&self.sources[sample.source].run.host).or_default();
                let work = devices
                    .entry(label(sample.labels, GPU_DEVICE).unwrap_or("[unknown]").to_owned())
                    .or_default();
                let window = Window { begin: sample.time, end: sample.time.saturating_add(sample.length) };
                work.push((window, (sample.source, sample.thread.tid)));
            }
            Ok::<_, Error>(())
        })?;
        let mut found = GpuUse { launch_sites: sites.take(), ..GpuUse::default() };

        // For each launcher, one sorted list for each device.
        let mut gaps_of = FxHashMap::<Launcher, BTreeMap<usize, Vec<Window>>>::default();
        for (host, (device, mut work)) in by_host
            .into_iter()
            .flat_map(|(host, devices)| devices.into_iter().map(move |device| (host, device)))
        {
            let (gaps, busy_time) = gaps_between(&mut work);
            for (gap, launcher) in &gaps {
                gaps_of.entry(*launcher).or_default().entry(found.devices.len()).or_default().push(*gap);
            }
            let lengths = gaps.iter().map(|(gap, _)| gap.length());
            let (idle_time, longest_gap) = (lengths.clone().sum(), lengths.max().unwrap_or(0));
            found.devices.push(Device {
                device,
                host: host.to_owned(),
                busy_time,
                idle_time,
                gaps: gaps.len(),
                longest_gap,
            });
        }
        found.devices.sort_by_key(|device| Reverse(device.busy_time));

        // Filters have picked the work, and what its threads did in between need not pass them.
        let metrics = [CPU_TIME, WAIT_TIME].into_iter().filter(|name| self.metric(name).is_some());
        let of_threads = Query {
            metrics: metrics.map(str::to_owned).collect(),
            no_inline: query.no_inline,
            stack_mode: query.stack_mode,
            ..Query::default()
        };
        if !of_threads.metrics.is_empty() {
            self.walk_samples(&of_threads, &FRAME_KEYS, |sample| {
                let lists =
                    gaps_of.get(&(sample.source, sample.thread.tid)).into_iter().flat_map(BTreeMap::values);
                let time: u64 = lists.map(|gaps| time_within(gaps, sample)).fold(0, u64::saturating_add);
                if time > 0 {
                    sites.add(sample.stack, Some(label(sample.labels, WAIT_KIND).unwrap_or("running")), time);
                }
                Ok::<_, Error>(())
            })?;
        }
        found.idle_causes = sites.take();
        Ok(Some(found))
    }
}

/// A wait counts as far as it overlaps the gaps. A sample counts in full if it was taken in one.
fn time_within(gaps: &[Window], sample: &SampleView) -> u64 {
    let during = Window::of_sample(sample.time, sample.length);
    let later = &gaps[gaps.partition_point(|gap| gap.end <= during.begin)..];
    let mut overlaps = later.iter().map(|gap| gap.overlap(during).length()).take_while(|length| *length > 0);
    match sample.series.spans {
        true => overlaps.sum(),
        false => overlaps
            .next()
            .map_or(0, |_| sample.values.iter().fold(0, |sum, value| sum.saturating_add(*value))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn busy_time_and_gaps_cover_each_moment_once() {
        let mut random = fastrand::Rng::with_seed(2);
        for _ in 0..500 {
            let piece = |thread| {
                let begin = random.u64(..100);
                (Window { begin, end: begin + random.u64(1..20) }, (0, thread))
            };
            let mut work: Vec<_> = (0..8).map(piece).collect();
            let (gaps, busy) = gaps_between(&mut work);
            let holds = |list: &[(Window, Launcher)], time| {
                list.iter().filter(|(window, _)| (window.begin..window.end).contains(&time)).count()
            };
            assert_eq!(busy, (0..120).filter(|time| holds(&work, *time) > 0).count() as u64);
            for time in work[0].0.begin..work.iter().map(|piece| piece.0.end).max().unwrap() {
                assert_eq!(holds(&gaps, time), usize::from(holds(&work, time) == 0));
            }
            assert!(gaps.iter().all(|(gap, launcher)| {
                work.iter().any(|piece| (piece.0.begin, piece.1) == (gap.end, *launcher))
            }));
        }
    }
}
