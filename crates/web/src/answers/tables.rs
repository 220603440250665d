//! Tables and trees. Their numbers are spelled as in the text reports.

use farprof_profile::{Key, Profile, Query, Row, Table, TreeOptions, Value, Wait};
use farprof_report::units::quantity;
use farprof_report::{Numbers, Result, key_headings, symbol_level};
use farprof_wire::{Metric, Unit};
use serde::Serialize;
use serde_json::{Value as Json, json};

use crate::question::{Question, report_command};

const LISTED_FRAMES: usize = 200;

#[derive(Serialize)]
pub struct Sheet {
    pub keys: Vec<Column>,
    pub numbers: Vec<Column>,
    pub rows: Vec<Line>,
    pub omitted: usize,
    /// Such as `2.00 s cpu-time`.
    pub whole: String,
}

#[derive(Serialize)]
pub struct Column {
    /// What `--sort` calls it.
    pub name: Option<String>,
    pub title: String,
}

#[derive(Serialize)]
pub struct Line {
    pub keys: Vec<Value>,
    pub numbers: Vec<String>,
    /// Its own and its total weight as shares of the whole, for bars.
    pub shares: [f64; 2],
}

pub fn key_columns(keys: &[Key]) -> Vec<Column> {
    let column = |(key, title): (&Key, String)| Column { name: Some(key.name().to_owned()), title };
    keys.iter().zip(key_headings(keys)).map(column).collect()
}

pub fn sheet_of<'a>(
    keys: &[Key],
    metrics: &[Metric],
    whole: u64,
    numbers: &Numbers,
    rows: impl Iterator<Item = &'a Row>,
) -> Sheet {
    let parts = numbers.headings().iter().filter(|title| *title == "%").count();
    let first = ["self", "self", "total", "total"].into_iter().take(2 * parts);
    let mut names = first.chain(metrics[1..].iter().map(|metric| &*metric.name)).map(str::to_owned);
    let line = |row: &Row| Line {
        keys: row.keys.clone(),
        numbers: numbers.cells(row),
        shares: [if parts == 1 { row.weights[0].total } else { row.weights[0].own }, row.weights[0].total]
            .map(|part| part as f64 / whole.max(1) as f64),
    };
    Sheet {
        keys: key_columns(keys),
        numbers: numbers.headings().into_iter().map(|title| Column { name: names.next(), title }).collect(),
        rows: rows.map(line).collect(),
        omitted: 0,
        whole: format!("{} {}", quantity(metrics[0].unit, whole), metrics[0].name),
    }
}

pub fn sheet(table: &Table) -> Sheet {
    let numbers = Numbers::new(&table.metrics, table.totals[0], table.keys.iter().any(Key::is_of_frames));
    Sheet {
        omitted: table.omitted,
        ..sheet_of(&table.keys, &table.metrics, table.totals[0], &numbers, table.rows.iter())
    }
}

/// The query with the profile's other metrics after the one that was picked.
pub fn with_all_metrics(profile: &Profile, query: &Query) -> Query {
    let mut query = query.clone();
    if let [picked] = &query.metrics.clone()[..] {
        let names = profile.metrics_of(&Query::default()).into_iter().flatten().map(|metric| metric.name);
        query.metrics.extend(names.filter(|name| name != picked));
    }
    query
}

pub fn table(profile: &Profile, question: &Question) -> Result<Json> {
    let query = with_all_metrics(profile, &question.limited());
    Ok(
        json!({"sheet": sheet(&profile.table(&query)?), "command": report_command("hotspots", profile, &query)}),
    )
}

/// What is below the node at `zoom`. Nodes under the share `open` of it stay closed.
pub fn tree(profile: &Profile, question: &Question) -> Result<Json> {
    let inverted = question.text("invert").is_some();
    let (above, open_share) = (question.query.zoom.len(), question.number("open").unwrap_or(f64::INFINITY));
    let limit = Some(above + question.row_limit());
    let query = profile.first_metric_only(&Query { limit, ..question.query.clone() });
    let tree = profile.tree(&query, &TreeOptions { inverted, open_share, ..TreeOptions::default() })?;
    let nodes: Vec<_> = tree.nodes.iter().filter(|node| node.depth >= above).collect();
    let places = nodes.iter().map(|node| {
        // Most are a function's name, which the row has too, and which is half of the answer.
        let label = (node.is_group || tree.keys != [Key::Function, Key::Module]).then(|| tree.label(node));
        json!({"depth": node.depth, "step": node.row.step(), "label": label, "hasMore": node.pruned})
    });
    Ok(json!({
        "sheet": sheet_of(&tree.keys, &tree.metrics, tree.totals[0], &Numbers::of_tree(&tree), nodes.iter().map(|node| &node.row)),
        "places": Vec::from_iter(places),
        "isCut": nodes.len() >= question.row_limit(),
        "command": report_command(if inverted { "bottom-up" } else { "top-down" }, profile, &question.query),
    }))
}

pub fn callers(profile: &Profile, question: &Question) -> Result<Json> {
    let answer = profile.callers(&profile.first_metric_only(&question.limited()))?;
    Ok(json!({
        "callers": sheet(&answer.callers),
        "function": sheet(&answer.function),
        "callees": sheet(&answer.callees),
        "command": report_command("callers", profile, &question.query),
    }))
}

pub fn modules(profile: &Profile, question: &Question) -> Result<Json> {
    let modules = profile.module_table(&profile.first_metric_only(&question.limited()))?;
    let files = modules.files.iter().map(|files| {
        Vec::from_iter(files.iter().map(|file| {
            let status = file.status.clone().unwrap_or_default();
            json!({
                "path": file.path, "buildId": file.build_id, "level": symbol_level(file),
                "found": status.found, "searched": status.searched, "advice": status.advice,
            })
        }))
    });
    let command = report_command("modules", profile, &question.query);
    Ok(json!({"sheet": sheet(&modules.table), "files": Vec::from_iter(files), "command": command}))
}

/// The longest single waits, each with its stack.
pub fn waits(profile: &Profile, question: &Question) -> Result<Json> {
    let query = Query { metrics: Vec::new(), ..question.limited() };
    let (waits, omitted) = profile.longest_waits(&query)?;
    let longest = waits.first().map_or(1, |wait| wait.length.max(1));
    let line = |wait: &Wait| {
        let thread = profile.sources[wait.source].thread(wait.thread);
        let (site, share) = (&wait.stack.frames[wait.stack.site], wait.length as f64 / longest as f64);
        let thread = Value::Text(format!("{} ({})", thread.thread, thread.tid));
        Line {
            keys: vec![
                site.function.as_str().into(),
                wait.kind.clone(),
                thread,
                wait.object.clone(),
                wait.waker.clone(),
            ],
            numbers: vec![
                quantity(Unit::Nanoseconds, wait.length),
                format!("{:.3} s", wait.begin as f64 / 1e9),
            ],
            shares: [share; 2],
        }
    };
    let sheet = Sheet {
        keys: key_columns(&["function", "kind", "thread", "object", "waker"].map(Key::named)),
        numbers: ["Length", "From"].map(|title| Column { name: None, title: title.to_owned() }).into(),
        rows: waits.iter().map(line).collect(),
        omitted,
        whole: String::new(),
    };
    let details = waits.iter().map(|wait| {
        let frames = &wait.stack.frames;
        let listed = &frames[..frames.len().min(LISTED_FRAMES)];
        let tid = profile.sources[wait.source].thread(wait.thread).tid;
json!({"id": format!("{tid}-{}", wait.begin), "begin": wait.begin, "length": wait.length, "frames": listed, "depth": frames.len()})
    });
    Ok(
        json!({"sheet": sheet, "waits": Vec::from_iter(details), "command": report_command("waits", profile, &query)}),
    )
}
