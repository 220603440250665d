//! Spans: how their lengths are spread, why the slow ones were slow, and the slowest one by one.

use farprof_profile::{Change, Comparison, Key, Latency, Profile, Query, Side, SlowSpan, Value};
use farprof_report::units::quantity;
use farprof_report::{Result, blocks, write_slow_causes, write_story};
use farprof_wire::Unit;
use farprof_wire::latency::{SLOW, SPAN_TIME};
use serde_json::{Value as Json, json};

use super::compare::changed_graph;
use super::flame::min_share;
use super::tables::{Column, Line, Sheet, key_columns};
use crate::question::{Question, report_command};

/// Even steps on a logarithmic scale. They have three digits, so each is the edge of a class of lengths.
const EDGES: [u64; 10] = [100, 125, 160, 200, 250, 315, 400, 500, 630, 800];
/// Each comes with its story.
const MAX_SPANS: usize = 1000;

/// From one below the shortest span of all to one above the longest, so that histograms line up.
fn edges(latencies: &[Latency]) -> Vec<u64> {
    let lengths = || latencies.iter().flat_map(|latency| &latency.histogram).map(|class| class.from);
    let (Some(least), Some(most)) = (lengths().min(), lengths().max()) else { return Vec::new() };
    let decades = (0..=15).flat_map(|power| EDGES.map(|edge| edge * 10_u64.pow(power)));
    let all: Vec<_> = [0].into_iter().chain(decades).chain([u64::MAX]).collect();
    let after = |length| all.partition_point(|edge| *edge <= length).min(all.len() - 1);
    all[after(least) - 1..=after(most)].to_vec()
}

fn of_spans(question: &Question) -> Query {
    Query { metrics: Vec::new(), ..question.query.clone() }
}

pub fn lengths(profile: &Profile, question: &Question) -> Result<Json> {
    let query = &of_spans(question);
    let latencies = profile.latencies(query)?;
    let edges = edges(&latencies);
    let histogram = |latency: &Latency| {
        let counts = edges.windows(2).map(|bar| latency.count_from(bar[0]) - latency.count_from(bar[1]));
        json!({"span": latency.span, "counts": Vec::from_iter(counts), "slowerThan": latency.slower_than})
    };
    Ok(json!({
        "histograms": Vec::from_iter(latencies.iter().map(histogram)),
        "edges": edges,
        "command": report_command("latency", profile, query),
    }))
}

pub fn causes(profile: &Profile, question: &Question) -> Result<Json> {
    Ok(json!({"blocks": blocks(|output| write_slow_causes(profile, &of_spans(question), output))?}))
}

/// All slow spans against as many usual ones.
pub fn flame(profile: &Profile, question: &Question) -> Result<Json> {
    let query = Query { metrics: vec![SPAN_TIME.to_owned()], zoom: Vec::new(), ..question.query.clone() };
    let counts = profile.latencies(&query)?.into_iter().map(|latency| (latency.timed, latency.slow_count));
    let (all, slow) =
        counts.fold((0.0, 0.0), |sums, (all, slow)| (sums.0 + all as f64, sums.1 + slow as f64));
    let side = |is_slow: bool| {
        let mut query = query.clone();
        query.set("filter", &format!("{SLOW}&={is_slow}")).map(|()| Side { runs: vec![profile], query })
    };
    let mut tree = Comparison::new(side(false)?, side(true)?)?.tree(min_share(question) / 4.0)?;
    let changes = tree.nodes.iter_mut().flat_map(|node| [&mut node.own, &mut node.total]);
    for change in changes.chain([&mut tree.total]) {
        // Rounding down keeps each frame at least as wide as its callees.
        let before = (change.before as f64 * slow / f64::max(all - slow, 1.0)) as u64;
        *change = Change { before, noise: 0, ..*change };
    }
    let mut graph = changed_graph(tree);
    graph.sides = Some(["As many usual", "Slow"]);
    Ok(json!({"graph": graph}))
}

pub fn slowest(profile: &Profile, question: &Question) -> Result<Json> {
    let query = Query { limit: Some(question.row_limit().min(MAX_SPANS)), ..of_spans(question) };
    let (spans, omitted) = profile.slowest_spans(&query)?;
    let longest = spans.first().map_or(1, |span| span.duration.max(1));
    let line = |span: &SlowSpan| Line {
        keys: vec![
            span.span.as_str().into(),
            Value::Text(format!("{} ({})", span.thread.thread, span.thread.tid)),
        ],
        numbers: vec![
            quantity(Unit::Nanoseconds, span.duration),
            format!("{:.3} s", span.begin as f64 / 1e9),
        ],
        shares: [span.duration as f64 / longest as f64; 2],
    };
    let sheet = Sheet {
        keys: key_columns(&["span", "thread"].map(Key::named)),
        numbers: ["Length", "From"].map(|title| Column { name: None, title: title.to_owned() }).into(),
        rows: spans.iter().map(line).collect(),
        omitted,
        whole: String::new(),
    };
    let details = spans.iter().map(|span| {
        let holders = span.story.iter().filter_map(|step| Some(step.held_up_by.as_ref()?.thread.tid));
        Ok(json!({
            "id": format!("{}-{}", span.thread.tid, span.begin), "begin": span.begin, "length": span.duration,
            "tids": std::collections::BTreeSet::from_iter(holders.chain([span.thread.tid])),
            "story": blocks(|output| Ok(write_story(profile, span, output)?))?,
        }))
    });
    Ok(json!({"sheet": sheet, "spans": details.collect::<Result<Vec<_>>>()?}))
}
