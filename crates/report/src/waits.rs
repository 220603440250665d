//! The waits report: what each thread was doing, what was waited on, and the longest waits.

use std::collections::BTreeMap;

use farprof_profile::{Key, Profile, Query, Value, Wait, WaitFrame, rfc3339};
use farprof_wire::Unit;
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::threading::{WAIT_KIND, WAIT_OBJECT, WAIT_TIME, WAKER};
use serde_json::{Value as Json, json};

use crate::cells::lower_bounds;
use crate::holders::write_holders;
use crate::tables::{introduce, key_headings, say_omitted};
use crate::text::{Grid, shorten};
use crate::units::{count, counted, percent, quantity};
use crate::{Columns, Format, Output, Result, metric_facts, write_hotspots};

const TEXT_WAITS: usize = 10;
/// Each has a whole stack, and a result can hold millions.
const DATA_WAITS: usize = 1000;
const LISTED_THREADS: usize = 16;
const LISTED_VALUES: usize = 8;
const LISTED_CALLERS: usize = 12;
const RUNNING: &str = "running";

pub(crate) fn duration(nanoseconds: u64) -> String {
    quantity(Unit::Nanoseconds, nanoseconds)
}

/// `file.c:12`, without the directory.
pub(crate) fn line_of(frame: &WaitFrame) -> Option<String> {
    Some(format!("{}:{}", frame.source_file.as_ref()?.rsplit('/').next()?, frame.source_line?))
}

/// With `--group-by`, this is a table of wait time by those keys.
pub fn write_waits(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let query = &profile.waits_query(query)?;
    if !query.group_by.is_empty() {
        return write_hotspots(profile, query, output);
    }
    let limit = query.limit.or(Some(if output.format == Format::Text { TEXT_WAITS } else { DATA_WAITS }));
    let (waits, omitted) = profile.longest_waits(&Query { limit, ..query.clone() })?;
    let query = &Query { limit: None, sort: None, ..query.clone() };
    let all = profile.table_by(query, Vec::new())?;
    if output.format != Format::Text {
        let mut facts = metric_facts(&all.metrics, &all.totals, &lower_bounds(profile, query, &all.metrics)?);
        facts["omitted"] = json!(omitted);
        let names =
            ["begin", "time", "host", "process", "pid", "thread", "tid", WAIT_KIND, WAIT_OBJECT, WAKER];
        let columns =
            Columns::default().plain(names).plain(["function", "module", "stack"]).metrics(&all.metrics);
        output.rows(facts, &columns, waits.iter().map(|wait| cells(profile, wait)))?;
    } else if introduce(
        output,
        query,
        &all.metrics,
        &all.totals,
        &lower_bounds(profile, query, &all.metrics)?,
    )? {
        if profile.keys().contains(&WAIT_KIND) {
            write_states(profile, query, output)?;
        }
        for key in [WAIT_KIND, WAIT_OBJECT, WAKER] {
            write_by_label(profile, query, key, output)?;
        }
        write_holders(&profile.holders(query)?, LISTED_VALUES, output)?;
        writeln!(output.out)?;
        output.heading("Longest waits")?;
        waits.iter().try_for_each(|wait| write_wait(profile, wait, output))?;
        say_omitted(output, omitted)?;
    }
    Ok(())
}

fn wall_clock(profile: &Profile, wait: &Wait) -> Option<String> {
    profile.started_unix_ns.map(|started| rfc3339(started.saturating_add(wait.begin)))
}

fn cells(profile: &Profile, wait: &Wait) -> Vec<Json> {
    let source = &profile.sources[wait.source];
    let (thread, site) = (source.thread(wait.thread), &wait.stack.frames[wait.stack.site]);
    let stack: Vec<_> = wait.stack.frames.iter().rev().map(|frame| &frame.function).collect();
    let weight = |value: u64| json!({"self": value, "total": value});
    vec![
        json!(wait.begin as f64 / 1e9),
        json!(wall_clock(profile, wait)),
        json!(source.run.host),
        json!(thread.process),
        json!(thread.pid),
        json!(thread.thread),
        json!(thread.tid),
        json!(wait.kind),
        json!(wait.object),
        json!(wait.waker),
        json!(site.function),
        json!(site.module),
        json!(stack),
        weight(wait.length),
        weight(1),
    ]
}

fn write_wait(profile: &Profile, wait: &Wait, output: &mut Output) -> std::io::Result<()> {
    let source = &profile.sources[wait.source];
    let thread = source.thread(wait.thread);
    let mut text = format!("{} in {} ({})", wait.kind, thread.thread, thread.tid);
    if profile.sources.len() > 1 {
        text += &format!(" on {}", source.run.host);
    }
    text += &format!(", from {:.3} s", wait.begin as f64 / 1e9);
    text.extend(wall_clock(profile, wait).map(|time| format!(" ({time})")));
    for (phrase, value) in [("on", &wait.object), ("woken by", &wait.waker)] {
        text.extend((*value != Value::Missing).then(|| format!(", {phrase} {value}")));
    }
    output.paragraph(&duration(wait.length), &text)?;
    // The runtime's outermost function names the operation, and its inner ones add nothing.
    let frames = &wait.stack.frames[wait.stack.site.saturating_sub(1)..];
    let width = output.width.map_or(usize::MAX, |width| width.saturating_sub(11));
    for frame in frames.iter().take(LISTED_CALLERS) {
        let place = line_of(frame)
            .or((frame.module != frame.function).then(|| frame.module.clone()))
            .unwrap_or_default();
        let line =
            format!("{}  {place}", shorten(&frame.function, width.saturating_sub(place.len() + 2).max(10)));
        writeln!(output.out, "{:11}{}", "", crate::text::printable(line.trim_end()))?;
    }
    if let more @ 1.. = frames.len().saturating_sub(LISTED_CALLERS) {
        writeln!(output.out, "{:11}… and {}", "", counted(more as u64, "more caller"))?;
    }
    Ok(())
}

fn write_by_label(profile: &Profile, query: &Query, key: &str, output: &mut Output) -> Result<()> {
    if !profile.keys().contains(&key) {
        return Ok(());
    }
    let mut table = profile.table_by(query, vec![Key::named(key)])?;
    table.rows.retain(|row| row.keys[0] != Value::Missing);
    if table.rows.is_empty() {
        return Ok(());
    }
    let mut grid =
        Grid::new([WAIT_TIME, "%", "Waits"].map(str::to_owned).to_vec(), key_headings(&table.keys));
    for row in table.rows.iter().take(LISTED_VALUES) {
        let (time, waits) = (row.weights[0].own, row.weights[1].own);
        grid.push(
            vec![duration(time), percent(time, table.totals[0]), count(waits)],
            vec![row.keys[0].to_string()],
        );
    }
    writeln!(output.out)?;
    grid.write(output)?;
    if let more @ 1.. = table.rows.len().saturating_sub(LISTED_VALUES) {
        output.paragraph(
            "",
            &format!("… and {}. --group-by {key} shows all.", counted(more as u64, "more row")),
        )?;
    }
    Ok(())
}

fn symbol(state: &str) -> char {
    match state {
        RUNNING => '█',
        "cpu" => '░',
        "sleep" => 'z',
        "signal" => 'g',
        "gil" => 'G',
        "stopped" => 'x',
        "poll" => 'e',
        "unknown" => '?',
        _ => state.chars().next().unwrap_or('?'),
    }
}

/// A lane for each thread, with the state that it was mostly in at each time.
fn write_states(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let columns = (output.width.unwrap_or(100) / 2).max(10);
    let thread_keys = vec![Key::Thread, Key::Tid, Key::Host];
    let mut both = Query {
        metrics: vec![CPU_TIME.to_owned(), WAIT_TIME.to_owned()],
        limit: Some(LISTED_THREADS),
        ..query.clone()
    };
    let threads = profile.table_by(&both, thread_keys.clone())?;
    threads.rows.iter().try_for_each(|row| both.set("filter", &format!("tid={}", row.keys[1])))?;
    let lanes = |metric: &str, group_by| {
        profile.timeline(
            &Query { metrics: vec![metric.to_owned()], group_by, limit: None, ..both.clone() },
            columns,
        )
    };
    let running = lanes(CPU_TIME, thread_keys.clone())?;
    let waiting = lanes(WAIT_TIME, [thread_keys, vec![Key::named(WAIT_KIND)]].concat())?;

    let (begin, end) =
        [running.window.begin, running.window.end].map(|time| format!("{:.3} s", time as f64 / 1e9)).into();
    let axis = format!("{begin}{end:>width$}", width = (columns + 2).saturating_sub(begin.len()));
    let mut grid =
        Grid::new(vec!["Running".to_owned(), "Waiting".to_owned(), axis], vec!["Thread".to_owned()]);
    let mut legend = BTreeMap::new();
    for row in &threads.rows {
        let own = running.lanes.iter().chain(&waiting.lanes).filter(|lane| lane.keys.starts_with(&row.keys));
        let strip = (0..columns).map(|column| {
            let lane = own.clone().filter(|lane| lane.bins[column] > 0).max_by_key(|lane| lane.bins[column]);
            let Some(state) = lane.map(|lane| lane.keys.get(3).map_or(RUNNING.to_owned(), Value::to_string))
            else {
                return ' ';
            };
            *legend.entry(state).or_insert_with_key(|state| symbol(state))
        });
        let strip = format!("|{}|", strip.collect::<String>());
        let host = if profile.sources.len() > 1 { format!(" on {}", row.keys[2]) } else { String::new() };
        grid.push(
            vec![duration(row.weights[0].own), duration(row.weights[1].own), strip],
            vec![format!("{} ({}){host}", row.keys[0], row.keys[1])],
        );
    }
    writeln!(output.out)?;
    grid.write(output)?;
    let mut legend =
        legend.iter().map(|(state, symbol)| format!("{symbol} {state}")).collect::<Vec<_>>().join(", ") + ".";
    if threads.omitted > 0 {
        legend += &format!(" Not shown: {} that ran less.", counted(threads.omitted as u64, "thread"));
    }
    Ok(output.paragraph("", &legend)?)
}
