//! Levels and peaks over time. A reading holds until the next, so any span of time has a level.

use std::collections::BTreeMap;

use farprof_wire::{Aggregation, Field, Gauge, Metric, ProcessId, ThreadId, memory};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::select::passes;
use crate::weights::add;
use crate::{Filter, Key, Profile, Query, Result, Source, Window, pattern};

/// A process counts as being at its peak from this share of it, since a heap that looks still has
/// small blocks that come and go.
const AT_PEAK: f64 = 0.99;

/// A value, and the time for which it held.
pub(crate) type Step = (Window, u64);

/// One gauge of one process.
#[derive(Debug)]
pub(crate) struct Level {
    pub metric: Metric,
    pub pid: u32,
    /// In order of time.
    pub steps: Vec<Step>,
}

impl Level {
    /// From a source's readings in the order stored. A level ends with the part of `covered` that it is in.
    pub fn all_of(gauges: Vec<Gauge>, covered: &[Window]) -> Vec<Self> {
        let mut all = BTreeMap::<(String, u32), (Metric, Vec<Reading>)>::new();
        let mut latest = FxHashMap::<u32, u64>::default();
        for Gauge { metric, pid, time, value } in gauges {
            let latest = latest.entry(pid).or_default();
            *latest = time.max(*latest);
            let readings = &mut all.entry((metric.name.clone(), pid)).or_insert((metric, Vec::new())).1;
            readings.push(Reading { time, value, stored_at: *latest });
        }
        let mut levels = Vec::new();
        for ((_, pid), (metric, readings)) in all {
            levels.push(Self { metric, pid, steps: steps(&in_order(&readings), covered) });
        }
        levels
    }
}

struct Reading {
    time: u64,
    value: u64,
    /// The latest time of any reading of its process, when it was stored.
    stored_at: u64,
}

/// Times and values, from one gauge's readings in the order stored.
///
/// Version 0.1.0 closed a program's heap late, with a zero that had the time of its last call.
fn in_order(stored: &[Reading]) -> Vec<(u64, u64)> {
    let mut readings = Vec::<(u64, u64)>::new();
    for (index, &Reading { time, value, stored_at }) in stored.iter().enumerate() {
        if value > 0 || time == stored_at {
            readings.push((time, value));
        } else if index + 1 == stored.len() {
            // The heap held until the process ended.
            readings.push((stored_at, 0));
        } else {
            // That was an exec, and the next program has taken the gauge over.
            readings.pop_if(|last| last.0 == time);
        }
    }
    readings.sort_by_key(|reading| reading.0);
    readings
}

/// `readings` are times and values, in order of time.
fn steps(readings: &[(u64, u64)], covered: &[Window]) -> Vec<Step> {
    let mut spans = Vec::<Window>::new();
    for &window in covered {
        match spans.last_mut() {
            Some(last) if last.end >= window.begin => last.end = window.end,
            _ => spans.push(window),
        }
    }
    let mut steps = Vec::<Step>::new();
    for (index, &(time, value)) in readings.iter().enumerate() {
        let next = readings.get(index + 1).map_or(u64::MAX, |next| next.0);
        let Some(span) = spans.get(spans.partition_point(|span| span.end <= time)).or(spans.last()) else {
            break;
        };
        // A reading that is replaced at once, or comes after the stated end, still counts for an instant.
        let begin = steps.last().map_or(0, |last| last.0.end).max(time);
        let end = next.max(begin.saturating_add(1)).min(span.end);
        match steps.last_mut() {
            _ if begin < end => steps.push((Window { begin, end }, value)),
            Some(last) if last.1 >= value => {}
            Some(last) if last.0.length() == 1 => last.1 = value,
            last => {
                let begin = end.saturating_sub(1);
                if let Some(last) = last {
                    last.0.end = last.0.end.min(begin);
                }
                steps.push((Window { begin, end }, value));
            }
        }
    }
    steps
}

/// The readings that give back these steps within `window`.
pub(crate) fn readings(steps: &[Step], window: Window) -> Vec<(u64, u64)> {
    let (mut readings, mut last_end) = (Vec::new(), None);
    for &(span, value) in steps {
        let span = span.overlap(window);
        if span.length() > 0 {
            readings.extend(last_end.filter(|end| *end < span.begin).map(|end| (end, 0)));
            readings.push((span.begin, value));
            last_end = Some(span.end);
        }
    }
    readings.extend(last_end.filter(|end| *end < window.end).map(|end| (end, 0)));
    readings
}

/// What some levels add up to at each moment. Adding up each one's highest would count a process
/// that has ended along with the one that follows it.
pub(crate) fn sum<'a>(levels: impl IntoIterator<Item = &'a Level>) -> Vec<Step> {
    let mut changes = BTreeMap::<u64, i128>::new();
    for &(span, value) in levels.into_iter().flat_map(|level| &level.steps) {
        *changes.entry(span.begin).or_default() += i128::from(value);
        *changes.entry(span.end).or_default() -= i128::from(value);
    }
    let (mut steps, mut total) = (Vec::new(), 0);
    for ((&begin, change), &end) in changes.iter().zip(changes.keys().skip(1)) {
        total += change;
        steps.push((Window { begin, end }, total.clamp(0, u64::MAX.into()) as u64));
    }
    steps
}

pub(crate) fn highest(steps: &[Step], window: Window) -> Option<u64> {
    steps.iter().filter(|step| step.0.overlap(window).length() > 0).map(|step| step.1).max()
}

impl Filter {
    /// Whether it picks whole processes. Only such filters apply to gauges.
    pub(crate) fn is_of_processes(&self) -> bool {
        matches!(self.key, Key::Host | Key::Pid | Key::Process | Key::ProcessName)
    }
}

impl Source {
    /// The levels of the processes that the query's filters keep.
    pub(crate) fn levels_of(&self, query: &Query) -> Vec<&Level> {
        let filters: Vec<_> = query.filters.iter().filter(|filter| filter.is_of_processes()).collect();
        let mut names = FxHashMap::<u32, Vec<&str>>::default();
        for process in self.processes.values().filter(|_| !filters.is_empty()) {
            names.entry(process.pid).or_default().push(&process.name);
        }
        let kept = self.levels.iter().filter(|level| {
            passes(&filters, |filter| {
                let is = |text: &str| pattern::matches(&filter.value, text);
                let has_name = || names.get(&level.pid).is_some_and(|names| names.iter().copied().any(is));
                match filter.key {
                    Key::Host => is(&self.run.host),
                    Key::Pid => is(&level.pid.to_string()),
                    Key::Process => has_name() || is(&level.pid.to_string()),
                    _ => has_name(),
                }
            })
        });
        kept.collect()
    }

    fn process_of(&self, thread: u64) -> Option<ProcessId> {
        Some(self.threads.get(&ThreadId(thread as u32))?.process)
    }
}

/// Which peaks a time filter keeps. A peak counts, whole, wherever its process was at that level.
#[derive(Clone, Default)]
pub(crate) struct PeaksInWindow<'a> {
    /// By source, metric and process. Those that no gauge speaks for go by the time of their samples.
    verdicts: FxHashMap<(usize, &'a str, ProcessId), bool>,
}

impl<'a> PeaksInWindow<'a> {
    pub fn of(profile: &'a Profile, window: Window) -> Result<Self> {
        let mut peaks = FxHashMap::<(usize, &str, ProcessId), u64>::default();
        for segment in &profile.segments {
            for block in &segment.blocks {
                let mut block = segment.open(profile, block)?;
                if block.series.aggregation() != Aggregation::Peak {
                    continue;
                }
                let (threads, values) = (block.column(Field::Thread)?, block.column(Field::Value(0))?);
                for row in 0..block.packed.samples {
                    if let Some(process) = profile.sources[segment.source].process_of(threads.get(row)) {
                        let key = (segment.source, &*block.series.metrics[0].name, process);
                        add(peaks.entry(key).or_default(), values.get(row));
                    }
                }
            }
        }
        let mut levels = FxHashMap::<(usize, u32), Vec<&Level>>::default();
        for (index, source) in profile.sources.iter().enumerate() {
            for level in &source.levels {
                levels.entry((index, level.pid)).or_default().push(level);
            }
        }
        // A pid's gauges run on through an exec, so they speak only for its largest program.
        let mut peaks: Vec<_> = peaks.into_iter().collect();
        peaks.sort_unstable_by_key(|&(key, peak)| (std::cmp::Reverse(peak), key));
        let (mut verdicts, mut judged) = (FxHashMap::default(), FxHashSet::default());
        for (key @ (source, metric, process), peak) in peaks {
            let Some(pid) = profile.sources[source].processes.get(&process).map(|known| known.pid) else {
                continue;
            };
            let own = levels.get(&(source, pid)).into_iter().flatten().copied();
            let steps = sum(own.filter(|level| memory::gauges_of(metric).contains(&&*level.metric.name)));
            if !steps.is_empty() && judged.insert((source, metric, pid)) {
                let level = highest(&steps, window).unwrap_or(0);
                verdicts.insert(key, level as f64 >= AT_PEAK * peak as f64);
            }
        }
        Ok(Self { verdicts })
    }

    pub fn keeps(&self, profile: &Profile, source: usize, metric: &'a str, thread: u64) -> Option<bool> {
        self.verdicts.get(&(source, metric, profile.sources[source].process_of(thread)?)).copied()
    }
}
