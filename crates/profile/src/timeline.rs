//! One metric over time, in bins, with a lane for each thread or other group.

use std::collections::BTreeMap;

use farprof_wire::gpu::{GPU_QUEUE, GPU_TIME};
use farprof_wire::{Aggregation, Field, Metric, Role};
use serde::Serialize;

use crate::groups::{Groups, Memo};
use crate::levels::{self, Level, Step};
use crate::table::Order;
use crate::weights::{add, add_each};
use crate::{Error, Key, Mark, Profile, Query, Result, Row, Trust, Value, Weight, Window};

pub const MAX_BINS: usize = 10_000;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Timeline {
    pub metric: Metric,
    pub window: Window,
    /// Bin `n` begins at `window.begin + n * bin_ns`.
    pub bin_ns: u64,
    /// All lanes together, those past the limit included.
    pub bins: Vec<u64>,
    #[serde(skip)]
    pub trust: Trust,
    pub keys: Vec<Key>,
    pub lanes: Vec<Lane>,
    pub omitted: usize,
    pub gauges: Vec<GaugeLane>,
    pub marks: Vec<Mark>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Lane {
    pub keys: Vec<Value>,
    pub total: u64,
    #[serde(skip)]
    pub trust: Trust,
    pub bins: Vec<u64>,
}

/// A level of one process, such as its resident size.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct GaugeLane {
    pub metric: Metric,
    pub host: String,
    pub pid: u32,
    /// The highest level in each bin, or `None` where there was none or it was not recorded.
    pub bins: Vec<Option<u64>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Bins {
    begin: u64,
    width: u64,
    count: usize,
}

impl Bins {
    pub fn across(window: Window, count: usize) -> Self {
        let count = count.clamp(1, MAX_BINS);
        Self { begin: window.begin, width: window.length().div_ceil(count as u64).max(1), count }
    }

    /// The highest of the steps in each bin of `window`.
    fn highest(self, steps: &[Step], window: Window) -> Vec<Option<u64>> {
        let mut bins = vec![None; self.count];
        for &(span, value) in steps {
            let span = span.overlap(window);
            if span.length() > 0 {
                for highest in &mut bins[self.of(span.begin)..=self.of(span.end - 1)] {
                    *highest = Some(value).max(*highest);
                }
            }
        }
        bins
    }

    /// A sample can come a little after the recording's stated end.
    pub fn of(self, time: u64) -> usize {
        (time.saturating_sub(self.begin) / self.width).min(self.count as u64 - 1) as usize
    }

    fn end_of(self, bin: usize) -> u64 {
        if bin + 1 == self.count {
            u64::MAX
        } else {
            self.begin.saturating_add(self.width.saturating_mul(bin as u64 + 1))
        }
    }

    /// Spreads a span over the bins that it crosses.
    fn add_span(self, sums: &mut [u64], mut time: u64, length: u64) {
        let end = time.saturating_add(length);
        for (bin, sum) in sums.iter_mut().enumerate().take(self.of(end) + 1).skip(self.of(time)) {
            let until = self.end_of(bin).min(end);
            add(sum, until - std::mem::replace(&mut time, until));
        }
    }
}

impl Query {
    /// Its keys, or else the thread, or the queue for time on a GPU. It must name its metric.
    pub fn lane_keys(&self) -> Vec<Key> {
        let is_on_gpu = self.metrics.first().is_some_and(|metric| metric.eq_ignore_ascii_case(GPU_TIME));
        self.keys_or(&[if is_on_gpu { Key::named(GPU_QUEUE) } else { Key::Thread }])
    }
}

impl Profile {
    /// The query's first metric in `bins` equal bins, by [`Query::lane_keys`].
    pub fn timeline(&self, query: &Query, bins: usize) -> Result<Timeline> {
        let query = &self.first_metric_only(query);
        let keys = query.lane_keys();
        if let Some(key) = keys.iter().find(|key| key.is_of_frames()) {
            let key = key.name();
            return Err(Error::Query(format!(
                "a timeline has no lanes by {key}\nPick one with --filter {key}=VALUE."
            )));
        }
        let (selection, groups, window) = (self.select(query)?, Groups::new(&keys), self.window(query)?);
        let bins = Bins::across(window, bins);
        let count = bins.count;

        // With a limit, only the lanes that will be shown get bins: there can be a great many.
        let needs_table = query.row_limit() < usize::MAX || selection.metrics[0].role != Role::Plain;
        let shown = needs_table.then(|| self.table_by(query, keys.clone())).transpose()?;
        let shown_lanes = shown.as_ref().map_or(usize::MAX, |table| table.rows.len());
        shown.iter().flat_map(|table| &table.rows).for_each(|row| groups.reserve(row.keys.clone()));

        let new_state = || (Memo::new(&keys), Vec::<Vec<u64>>::new());
        let parts = selection.fold(new_state, |(memo, lanes), batch| {
            let (times, values, spans) = (batch.column(Field::Time)?, batch.values(0)?, batch.is_length(0));
            let mut rows = 0..0;
            for run in groups.of_batch(memo, batch)?.chunk_by(|a, b| a == b) {
                let lane = (run[0] as usize).min(shown_lanes);
                lanes.resize(lanes.len().max(lane + 1), Vec::new());
                let sums = &mut lanes[lane];
                sums.resize(count, 0);
                rows = rows.end..rows.end + run.len();
                for (time, value) in rows.clone().map(|row| (times.get(row), values.get(row))) {
                    if spans {
                        bins.add_span(sums, time, value)
                    } else {
                        add(&mut sums[bins.of(time)], value)
                    }
                }
            }
            Ok(())
        })?;

        let (mut all, mut lanes) = (vec![0; count], Vec::new());
        for (index, keys) in groups.into_values().into_iter().enumerate().take(shown_lanes.saturating_add(1))
        {
            let mut sums = vec![0; count];
            parts.iter().filter_map(|part| part.1.get(index)).for_each(|part| add_each(&mut sums, part));
            add_each(&mut all, &sums);
            let total = sums.iter().fold(0_u64, |total, sum| total.saturating_add(*sum));
            if index < shown_lanes && total > 0 {
                let trust = shown.as_ref().map_or(Trust::Plain, |table| table.rows[index].weights[0].trust);
                lanes
                    .push((Row { keys, weights: vec![Weight { trust, ..Weight::new(total, total) }] }, sums));
            }
        }
        let order = Order::OWN.or_as_asked(query, &keys, &selection.metrics)?;
        lanes.sort_by(|a, b| order.compare(&a.0, &b.0));
        Ok(Timeline {
            bins: all,
            lanes: lanes
                .into_iter()
                .map(|(row, bins)| Lane {
                    total: row.weights[0].total,
                    trust: row.weights[0].trust,
                    keys: row.keys,
                    bins,
                })
                .collect(),
            omitted: shown.map_or(0, |table| table.omitted),
            keys,
            ..self.time_axis(query, count)?
        })
    }

    /// The same with no lanes and empty bins, for which no sample of a plain metric is read.
    pub fn time_axis(&self, query: &Query, bins: usize) -> Result<Timeline> {
        let (query, window) = (&self.first_metric_only(query), self.window(query)?);
        let (bins, (metric, trust)) = (Bins::across(window, bins), self.trust(query)?.swap_remove(0));
        let within = |time: u64| (window.begin..=window.end).contains(&time);
        Ok(Timeline {
            metric,
            window,
            bin_ns: bins.width,
            bins: vec![0; bins.count],
            trust,
            keys: Vec::new(),
            lanes: Vec::new(),
            omitted: 0,
            gauges: self.gauge_lanes(query, bins, window),
            marks: self.marks.iter().filter(|mark| within(mark.time)).cloned().collect(),
        })
    }

    fn gauge_lanes(&self, query: &Query, bins: Bins, window: Window) -> Vec<GaugeLane> {
        let mut lanes = Vec::new();
        for source in &self.sources {
            for Level { metric, pid, steps } in source.levels_of(query) {
                if levels::highest(steps, window) > Some(0) {
                    let (metric, host) = (metric.clone(), source.run.host.clone());
                    lanes.push(GaugeLane { metric, host, pid: *pid, bins: bins.highest(steps, window) });
                }
            }
        }
        lanes
    }

    /// Each gauge, added up over the selected processes: its highest in each of `bins` equal bins.
    pub fn total_levels(&self, query: &Query, bins: usize) -> Result<Vec<(&Metric, Vec<u64>)>> {
        let window = self.window(query)?;
        let mut by_name = BTreeMap::<&str, (&Metric, Vec<&Level>)>::new();
        for level in self.sources.iter().flat_map(|source| source.levels_of(query)) {
            by_name.entry(&level.metric.name).or_insert((&level.metric, Vec::new())).1.push(level);
        }
        let mut totals = Vec::new();
        for (metric, levels) in by_name.into_values() {
            let highest = Bins::across(window, bins).highest(&levels::sum(levels), window);
            if highest.iter().any(|level| *level > Some(0)) {
                totals.push((metric, highest.into_iter().map(|level| level.unwrap_or(0)).collect()));
            }
        }
        Ok(totals)
    }

    /// Whether any process has a gauge, or any metric is a level or a peak.
    pub fn has_levels(&self) -> bool {
        self.sources.iter().any(|source| !source.levels.is_empty())
            || self.metrics.iter().any(|metric| metric.aggregation != Aggregation::Sum)
    }

    /// Whether some levels are those of a moment when their process still ran.
    pub fn ends_with_level_snapshot(&self) -> bool {
        self.segments.iter().any(|segment| {
            let level_snapshots = &self.parts[segment.part].level_snapshots;
            let is_level_snapshot = |block| {
                segment
                    .open(self, block)
                    .is_ok_and(|block| level_snapshots.contains_key(&block.packed.series))
            };
            !level_snapshots.is_empty() && segment.blocks.iter().any(is_level_snapshot)
        })
    }
}
