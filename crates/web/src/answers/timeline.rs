//! Weights over time: the whole recording in one strip, and a page of lanes.

use std::collections::HashMap;

use farprof_profile::{GaugeLane, Key, Profile, Query, Row, Timeline, Value};
use farprof_report::Result;
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::threading::{IDLE, TASK, TASK_TIME, WAIT_KIND, WAIT_OBJECT, WAIT_TIME, WAKER};
use serde_json::{Value as Json, json};

use super::tables::sheet;
use crate::question::{Question, report_command};

pub const WAIT_KEYS: [&str; 4] = [WAIT_KIND, WAIT_OBJECT, WAKER, IDLE];
const MAX_BINS: u64 = 2000;
/// Bins narrower than a few sampling periods show only where the samples happened to fall.
const MIN_BIN_NS: u64 = 10_000_000;
const MIN_BINS: u64 = 100;
/// A bin is drawn as a wait from this share of it. A thread that runs has a few brief waits too.
const LEAST_WAIT: f64 = 0.25;
const MAX_LANES: usize = 200;
const MAX_GAUGES: usize = 6;
const MAX_MARKS: usize = 1000;

fn bin_count(profile: &Profile, query: &Query, question: &Question) -> Result<usize> {
    let telling = (profile.window(query)?.length() / MIN_BIN_NS).max(MIN_BINS);
    Ok(question.number("bins").unwrap_or(MAX_BINS).min(MAX_BINS).min(telling) as usize)
}

/// All lanes together, with the marks and the highest gauges.
fn strip(Timeline { metric, window, bin_ns, bins, trust, mut gauges, mut marks, .. }: Timeline) -> Json {
    let peak = |gauge: &GaugeLane| gauge.bins.iter().flatten().max().copied().unwrap_or(0);
    gauges.sort_by_key(|gauge| std::cmp::Reverse(peak(gauge)));
    // Short helper processes would crowd out the program.
    let (all, mut kinds) = (gauges.len(), HashMap::new());
    gauges.retain(|gauge| peak(gauge) >= *kinds.entry(gauge.metric.name.clone()).or_insert(peak(gauge)) / 10);
    gauges.truncate(MAX_GAUGES);
    let omitted = all - gauges.len();
    marks.truncate(MAX_MARKS);
    json!({
        "metric": metric, "window": window, "binNs": bin_ns, "bins": bins, "estimated": trust != farprof_profile::Trust::Plain,
        "gauges": gauges, "omittedGauges": omitted, "marks": marks,
    })
}

pub fn overview(profile: &Profile, question: &Question) -> Result<Json> {
    let query = Query {
        time_filter: None,
        group_by: vec![Key::Host],
        limit: None,
        sort: None,
        ..question.query.clone()
    };
    let selected = profile.window(&question.query)?;
    let strip = strip(profile.timeline(&query, bin_count(profile, &query, question)?)?);
    Ok(json!({"strip": strip, "selected": selected}))
}

/// For each lane: what `label` mostly was in each bin, as runs of `[value, number of bins]`.
/// A value must fill `least` of a bin.
fn mostly(
    profile: &Profile,
    query: &Query,
    label: &str,
    bins: usize,
    least: f64,
) -> Result<HashMap<Vec<Value>, Json>> {
    if !profile.label_keys.iter().any(|key| key == label) {
        return Ok(HashMap::new());
    }
    let group_by = [query.group_by.clone(), vec![Key::named(label)]].concat();
    let timeline = profile.timeline(&Query { group_by, ..query.clone() }, bins)?;
    let least = (least * timeline.bin_ns as f64) as u64;
    let mut heaviest = HashMap::<&[Value], Vec<(u64, &Value)>>::new();
    for lane in &timeline.lanes {
        let Some((value, keys)) = lane.keys.split_last() else { continue };
        let heaviest = heaviest.entry(keys).or_insert_with(|| vec![(least, &Value::Missing); bins]);
        for (most, &weight) in heaviest.iter_mut().zip(&lane.bins).filter(|(most, weight)| **weight > most.0)
        {
            *most = (weight, value);
        }
    }
    let runs = |bins: &[(u64, &Value)]| {
        bins.chunk_by(|a, b| a.1 == b.1).map(|run| json!([run[0].1, run.len()])).collect()
    };
    Ok(heaviest.into_iter().map(|(keys, bins)| (keys.to_vec(), runs(&bins))).collect())
}

/// The lanes from number `skip`, each with its weights, its waits and its tasks.
pub fn lanes(profile: &Profile, question: &Question) -> Result<Json> {
    let mut query = profile.first_metric_only(&question.query);
    // Waits are drawn behind the bars already, and bars of them would hide their kinds.
    // But CPU time has none of the keys of waits, so a filter on one would leave nothing of it.
    let mut used = query.filters.iter().map(|filter| &filter.key).chain(&query.group_by);
    let is_of_waits = used.any(|key| WAIT_KEYS.contains(&key.name()));
    if profile.has_waits() && query.metrics == [WAIT_TIME] && !is_of_waits {
        query.metrics = vec![CPU_TIME.to_owned()];
    }
    let command = report_command("timeline", profile, &query);
    let mut keys = query.lane_keys();
    let picks_lane = keys[keys.len() - 1].clone();
    keys.extend((profile.sources.len() > 1 && !keys.contains(&Key::Host)).then_some(Key::Host));
    let (skip, bins) = (question.number("skip").unwrap_or(0_usize), bin_count(profile, &query, question)?);
    let whole = (skip == 0).then(|| profile.time_axis(&query, bins)).transpose()?.map(strip);

    // A thread that only waits has a lane too.
    let mut ranked =
        Query { limit: Some(skip.saturating_add(question.row_limit().min(MAX_LANES))), ..query.clone() };
    // A lane of many threads gets no waits, since an idle helper's would paint over the others' work.
    let shows_waits = keys.contains(&Key::Tid) || is_of_waits;
    ranked.metrics.extend((profile.has_waits() && shows_waits).then(|| WAIT_TIME.to_owned()));
    let mut table = profile.table_by(&ranked, keys.clone())?;
    let count = table.rows.len() + table.omitted;
    table.rows.drain(..skip.min(table.rows.len()));

    // Only the lanes of this page get bins.
    if table.rows.len() < count {
        let pick = |row: &Row| {
            keys.iter().zip(&row.keys).find(|pair| *pair.0 == picks_lane).map(|pair| pair.1.to_string())
        };
        query.filters.retain(|filter| filter.key != picks_lane || filter.negated);
        for value in table.rows.iter().filter_map(pick) {
            query.set("filter", &format!("{}={value}", picks_lane.name()))?;
        }
    }
    let query = Query { group_by: keys, limit: None, sort: None, ..query };
    let weights = profile.timeline(&query, bins)?.lanes;
    let mut weights: HashMap<_, _> = weights.into_iter().map(|lane| (lane.keys, lane.bins)).collect();
    let waiting = Query { metrics: vec![WAIT_TIME.to_owned()], ..query.clone() };
    let has_kinds = shows_waits && !query.group_by.contains(&Key::named(WAIT_KIND));
    let least = if is_of_waits { 0.0 } else { LEAST_WAIT };
    let mut waits =
        if has_kinds { mostly(profile, &waiting, WAIT_KIND, bins, least)? } else { HashMap::new() };
    // A task's own span also covers the time that it waited.
    let spans = profile.metric(TASK_TIME);
    let in_tasks =
        spans.map_or(query.clone(), |metric| Query { metrics: vec![metric.name.clone()], ..query.clone() });
    let mut tasks = mostly(profile, &in_tasks, TASK, bins, 0.0)?;
    let lanes = table.rows.iter().map(|Row { keys, .. }| {
        json!({"bins": weights.remove(keys), "waits": waits.remove(keys), "tasks": tasks.remove(keys)})
    });
    Ok(json!({
        "lanes": Vec::from_iter(lanes),
        "strip": whole,
        "count": count,
        "sheet": sheet(&table),
        "command": command,
    }))
}
