//! The timeline report.

use std::io;

use farprof_profile::{Profile, Query, Timeline, Trust, Weight};
use farprof_wire::Unit;
use serde_json::json;

use crate::cells::{lower_bounds, marked};
use crate::tables::{TEXT_ROWS, introduce, key_cells, key_headings, say_omitted};
use crate::text::Grid;
use crate::units::quantity;
use crate::{Columns, Format, Output, Result, metric_facts};

const DATA_BINS: usize = 100;

pub fn write_timeline(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let bins =
        if output.format == Format::Text { (output.width.unwrap_or(100) / 2).max(10) } else { DATA_BINS };
    let timeline = profile.timeline(&output.limited(query, TEXT_ROWS), bins)?;
    let metrics = std::slice::from_ref(&timeline.metric);
    let total = [timeline.bins.iter().fold(0_u64, |total, bin| total.saturating_add(*bin))];
    if output.format == Format::Text {
        let has_only_levels = total == [0] && !timeline.gauges.is_empty();
        if has_only_levels
            || introduce(output, query, metrics, &total, &lower_bounds(profile, query, metrics)?)?
        {
            write_text(output, &timeline, total[0])?;
        }
        return Ok(());
    }
    let mut facts = metric_facts(metrics, &total, &lower_bounds(profile, query, metrics)?);
    facts["marks"] = json!(timeline.marks);
    facts["gauges"] = json!(timeline.gauges);
    let timeline = &timeline;
    let rows = timeline.lanes.iter().flat_map(|lane| {
        (0_u64..).zip(&lane.bins).map(move |(bin, value)| {
            let edge =
                |bin: u64| json!((timeline.window.begin as f64 + bin as f64 * timeline.bin_ns as f64) / 1e9);
            let keys = lane.keys.iter().map(|key| json!(key));
            // Only a whole lane has a known error.
            let mut weight = json!(Weight::new(*value, *value));
            match lane.trust {
                Trust::Estimate { .. } => weight["estimate"] = json!(true),
                Trust::LowerBound => weight["lower-bound"] = json!(true),
                Trust::Plain | Trust::Uncounted => {}
            }
            keys.chain([edge(bin), edge(bin + 1), weight]).collect()
        })
    });
    let columns = Columns::default().keys(&timeline.keys).plain(["begin", "end"]).metrics(metrics);
    Ok(output.rows(facts, &columns, rows)?)
}

/// Any weight at all shows, and only the highest fills its cell.
pub(crate) fn bars(values: impl IntoIterator<Item = u64>, highest: u64) -> String {
    const LEVELS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
    let level = |value: u64| {
        ((8.0 * value as f64 / highest.max(1) as f64).round() as usize).clamp(usize::from(value > 0), 8)
    };
    format!("|{}|", values.into_iter().map(|value| LEVELS[level(value)]).collect::<String>())
}

fn write_text(output: &mut Output, timeline: &Timeline, total: u64) -> io::Result<()> {
    let Timeline { metric, window, bins, .. } = timeline;
    let seconds = |time: u64| format!("{:.3} s", time as f64 / 1e9);
    let (begin, end) = (seconds(window.begin), seconds(window.end));
    let axis = format!("{begin}{end:>width$}", width = (bins.len() + 2).saturating_sub(begin.len()));
    let mut grid = Grid::new(vec![metric.name.clone(), axis], key_headings(&timeline.keys));
    let figure = |total, trust| marked(metric.unit, &Weight { own: total, total, trust }, true);
    let highest = |bins: &[u64]| bins.iter().copied().max().unwrap_or(0);
    let lane_highest = timeline.lanes.iter().map(|lane| highest(&lane.bins)).max().unwrap_or(0);
    if timeline.lanes.len() + timeline.omitted > 1 {
        grid.push(
            vec![figure(total, timeline.trust), bars(bins.iter().copied(), highest(bins))],
            vec!["[all]".to_owned()],
        );
    }
    for lane in &timeline.lanes {
        grid.push(
            vec![figure(lane.total, lane.trust), bars(lane.bins.iter().copied(), lane_highest)],
            key_cells(&lane.keys),
        );
    }
    let mut gauges: Vec<_> =
        timeline.gauges.iter().map(|gauge| (gauge.bins.iter().flatten().max().copied(), gauge)).collect();
    gauges.sort_by_key(|gauge| std::cmp::Reverse(gauge.0));
    for (peak, gauge) in gauges.iter().take(TEXT_ROWS / 4) {
        let (peak, mut name) = (peak.unwrap_or(0), format!("{} of {}", gauge.metric.name, gauge.pid));
        if timeline.gauges.iter().any(|other| other.host != gauge.host) {
            name += &format!(" on {}", gauge.host);
        }
        let levels = gauge.bins.iter().map(|level| level.unwrap_or(0));
        grid.push(vec![quantity(gauge.metric.unit, peak), bars(levels, peak)], vec![name]);
    }
    writeln!(output.out)?;
    grid.write(output)?;
    say_omitted(output, timeline.omitted)?;
    let (step, full) = (quantity(Unit::Nanoseconds, timeline.bin_ns), quantity(metric.unit, lane_highest));
    output.paragraph("", &format!("Each column is {step}. In a lane, a full one is {full}."))?;
    for mark in &timeline.marks {
        output.paragraph("Mark", &format!("{} at {}", mark.name, seconds(mark.time)))?;
    }
    Ok(())
}
