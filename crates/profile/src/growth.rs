//! Tells a leak from a cache, by when each site's live blocks were allocated.
//!
//! A leak leaves blocks from every part of a run. A cache that has filled has none from the end, and one
//! that replaces its entries has none from the start.

use std::cmp::Reverse;

use farprof_wire::memory::{ALLOC_BYTES, LEAKED_BYTES, PEAK_BYTES, gauges_of};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use crate::shape::Detail;
use crate::sites::{SITE_KEYS, asker, is_library};
use crate::weights::add;
use crate::{Error, Place, Profile, Query, Result, Window};

/// More parts would each have too few samples of a slow leak.
const PARTS: usize = 4;
/// A part with less than one in this many of the usual part's bytes counts as having none.
const UNEVENNESS: u64 = 4;
const SHORTEST_RUN: u64 = 1_000_000_000;
const KEPT_STEPS: u64 = 32;
const HOUR: f64 = 3600e9;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Pattern {
    /// Its live blocks are from every part of the run since it began to allocate.
    Steady,
    /// Hardly any are from the last part.
    Stopped,
    /// Its early blocks have been freed.
    Replaced,
    Uneven,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct GrowingSite<'a> {
    pub function: &'a str,
    pub module: &'a str,
    /// The file and number of the line with the most live bytes.
    pub line: Option<(&'a str, u32)>,
    pub pattern: Pattern,
    /// Zero unless it is steady.
    pub bytes_an_hour: u64,
    pub live_bytes: u64,
    /// Half of the live bytes are at least this many nanoseconds old.
    pub median_age: u64,
    /// At even steps through the run: how many of the live bytes had been allocated by then.
    #[serde(skip)]
    pub kept: Vec<u64>,
}

#[derive(Default)]
struct History<'a> {
    /// Live bytes, each with the time of their allocation.
    births: Vec<(u64, u64)>,
    live: [u64; PARTS],
    allocated: [u64; PARTS],
    by_line: FxHashMap<(&'a str, u32), u64>,
}

/// From the bytes of each part that are live, and that were allocated. Also gives a usual part's live bytes.
fn pattern_of(live: &[u64; PARTS], allocated: &[u64; PARTS]) -> (Pattern, u64) {
    // The load may have begun late.
    let first = (0..PARTS).position(|part| live[part] > 0 || allocated[part] > 0).unwrap_or(PARTS);
    let (most, last) = (live.iter().copied().max().unwrap_or(0), live[PARTS - 1]);
    // The first part has start-up data, and the last has blocks that are merely in use.
    if let [_, middle @ .., _] = &live[first..]
        && let Some(usual @ 1..) = middle.iter().fold(0, |sum, part| part.saturating_add(sum)).checked_div(middle.len() as u64)
        && live[first..].iter().all(|part| *part > usual / UNEVENNESS)
        // Blocks that are freed at random leave a share that rises from each part to the next.
        && last / UNEVENNESS <= usual.min(live[first + 1])
    {
        return (Pattern::Steady, usual);
    }
    let has_freed_early = first < PARTS - 1 && live[first] <= allocated[first] / UNEVENNESS;
    let pattern = match last {
        _ if last <= most / UNEVENNESS => Pattern::Stopped,
        _ if has_freed_early && live[first] <= most / UNEVENNESS => Pattern::Replaced,
        _ => Pattern::Uneven,
    };
    (pattern, 0)
}

impl Profile {
    /// By source and pid, the processes that had a heap for half of `window`, and near its end. Many short
    /// ones that each leave a little at exit are no leak.
    fn lasting_processes(&self, window: Window) -> FxHashSet<(usize, u32)> {
        let levels = self
            .sources
            .iter()
            .enumerate()
            .flat_map(|(index, source)| source.levels.iter().map(move |level| (index, level)));
        let lasting = levels.filter(|(_, level)| {
            let held = level.steps.iter().filter(|step| step.1 > 0);
            let span = held.fold(Window::NOTHING, |span, step| span.union(step.0)).overlap(window);
            gauges_of(PEAK_BYTES).contains(&&*level.metric.name)
                && span.length() >= window.length() / 2
                && span.end >= window.end - window.length() / PARTS as u64
        });
        lasting.map(|(index, level)| (index, level.pid)).collect()
    }

    /// The sites that have live blocks: the steady ones by their growth, then the others by their bytes. `None` if
    /// the result cannot tell, as when it is short, was paused or cut off, or has no process that lasted.
    pub fn growing_sites(&self, query: &Query) -> Result<Option<Vec<GrowingSite<'_>>>> {
        let window = self.window(query)?;
        let lasting = self.lasting_processes(window);
        if window.length() < SHORTEST_RUN
            || lasting.is_empty()
            || self.metric(LEAKED_BYTES).is_none()
            || self.sources.iter().any(|source| source.lacks_early_segments || !source.pauses.is_empty())
            || self.ends_with_level_snapshot()
        {
            return Ok(None);
        }
        let metrics = vec![LEAKED_BYTES.to_owned(), ALLOC_BYTES.to_owned()];
        let query = Query { metrics, limit: None, sort: None, ..query.clone() };
        let (part_length, shape) =
            (window.length().div_ceil(PARTS as u64), self.shape(Detail::new(&SITE_KEYS, &query))?);
        let places: Vec<Place> = shape.locations.iter().map(|location| self.names.place(location)).collect();
        let in_library: Vec<bool> = places.iter().map(is_library).collect();
        let (mut askers, mut sites) = (FxHashMap::default(), FxHashMap::<_, History>::default());
        self.walk_samples(&query, &SITE_KEYS, |sample| {
            if lasting.contains(&(sample.source, sample.thread.pid)) {
                let outwards = sample.stack.outwards().map(|stack| stack.place_id());
                let place = &places[*askers
                    .entry(sample.stack.id())
                    .or_insert_with(|| asker(outwards, &places, &in_library))];
                let history = sites.entry((place.function, place.module)).or_default();
                let part = ((sample.time.saturating_sub(window.begin) / part_length) as usize).min(PARTS - 1);
                let (live, allocated) = (sample.values[0], sample.values[1]);
                add(&mut history.allocated[part], allocated);
                if live > 0 {
                    add(&mut history.live[part], live);
                    history.births.push((sample.time, live));
                    if let Some(file) = place.file.filter(|_| place.line > 0) {
                        add(history.by_line.entry((file, place.line)).or_default(), live);
                    }
                }
            }
            Ok::<_, Error>(())
        })?;
        let sites = sites.into_iter().filter_map(|((function, module), mut history)| {
            let live_bytes = history.live.iter().fold(0, |sum, part| part.saturating_add(sum));
            history.births.sort_unstable();
            let mut older = 0_u64;
            let (born, _) = history.births.iter().find(|(_, bytes)| {
                older = older.saturating_add(*bytes);
                older >= live_bytes.div_ceil(2)
            })?;
            let (pattern, usual) = pattern_of(&history.live, &history.allocated);
            let (mut births, mut sum) = (history.births.iter().peekable(), 0_u64);
            let kept = (1..=KEPT_STEPS).map(|step| {
                let end =
                    window.begin.saturating_add(window.length().div_ceil(KEPT_STEPS).saturating_mul(step));
                while let Some((_, bytes)) = births.next_if(|(time, _)| *time <= end) {
                    sum = sum.saturating_add(*bytes);
                }
                sum
            });
            Some(GrowingSite {
                kept: kept.collect(),
                function,
                module,
                line: history
                    .by_line
                    .into_iter()
                    .max_by_key(|(line, bytes)| (*bytes, *line))
                    .map(|(line, _)| line),
                pattern,
                bytes_an_hour: (usual as f64 * HOUR / part_length as f64) as u64,
                live_bytes,
                median_age: window.end.saturating_sub(*born),
            })
        });
        let mut sites: Vec<_> = sites.collect();
        sites.sort_unstable_by_key(|site| {
            (Reverse((site.bytes_an_hour, site.live_bytes)), site.function, site.module)
        });
        Ok(Some(sites))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leak_is_told_from_each_kind_of_cache() {
        let busy = [9000; PARTS];
        for (live, allocated, expected) in [
            ([100, 110, 90, 100], busy, (Pattern::Steady, 100)),
            ([5000, 110, 90, 160], busy, (Pattern::Steady, 100)),
            ([0, 60, 100, 100], [0, 60, 100, 100], (Pattern::Steady, 100)),
            ([100, 100, 60, 0], [100, 100, 60, 0], (Pattern::Stopped, 0)),
            ([0, 60, 100, 100], busy, (Pattern::Replaced, 0)),
            ([0, 0, 0, 500], busy, (Pattern::Replaced, 0)),
            ([50, 135, 370, 1000], busy, (Pattern::Replaced, 0)),
            ([0, 0, 0, 500], [0, 0, 0, 500], (Pattern::Uneven, 0)),
            ([100, 0, 0, 100], [100, 0, 0, 100], (Pattern::Uneven, 0)),
        ] {
            assert_eq!(pattern_of(&live, &allocated), expected, "{live:?} of {allocated:?}");
        }
    }
}
