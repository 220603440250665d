//! Two results, or two times of one, side by side.

use farprof_profile::{Change, Comparison, DiffRow, DiffTree, Profile, Query, Row, Side};
use farprof_report::units::quantity;
use farprof_report::{Result, describe_total, relative, signed};
use serde_json::{Value as Json, json};

use super::flame::{Graph, MAX_NODES, min_share};
use super::tables::{Column, Line, Sheet, key_columns};
use crate::question::{Question, command_line, option, query_words};

const TIME_OPTIONS: [&str; 2] = ["before-time", "after-time"];

/// The query that both sides share. A side's own time takes the place of the common one.
fn shared_query(question: &Question) -> Query {
    let has_own_times = TIME_OPTIONS.iter().any(|name| question.text(name).is_some());
    let time_filter = question.query.time_filter.clone().filter(|_| !has_own_times);
    Query { time_filter, limit: None, zoom: Vec::new(), ..question.query.clone() }
}

fn comparison<'a>(profiles: [&'a Profile; 2], question: &Question) -> Result<Comparison<'a>> {
    let [before, after] = [0, 1].map(|side| {
        let mut query = shared_query(question);
        query.time_filter = question.text(TIME_OPTIONS[side]).map(str::to_owned).or(query.time_filter);
        Side { runs: vec![profiles[side]], query }
    });
    Ok(Comparison::new(before, after)?)
}

fn command(profiles: [&Profile; 2], question: &Question) -> String {
    let files =
        profiles.iter().flat_map(|profile| &profile.files).map(|file| file.path.display().to_string());
    let times =
        TIME_OPTIONS.iter().filter_map(|name| Some(option(&format!("--{name}"), question.text(name)?)));
    let words = ["diff".to_owned()].into_iter().chain(files).chain(times.flatten());
    command_line(words.chain(query_words(&shared_query(question))))
}

pub fn changes(profiles: [&Profile; 2], question: &Question) -> Result<Json> {
    let mut diff = comparison(profiles, question)?.table()?;
    let omitted = diff.rows.drain(question.row_limit().min(diff.rows.len())..).count();
    let (unit, whole) = (diff.metric.unit, diff.total.before.max(diff.total.after).max(1));
    let flagged = |change: Change| relative(change) + if change.is_significant() { " *" } else { "" };
    let line = |DiffRow { keys, own, total }: &DiffRow| Line {
        keys: keys.clone(),
        numbers: vec![
            signed(unit, *own),
            flagged(*own),
            signed(unit, *total),
            flagged(*total),
            quantity(unit, own.before),
            quantity(unit, own.after),
        ],
        shares: [own, total].map(|change| change.difference() as f64 / whole as f64),
    };
    let titles = ["Self change", "%", "Total change", "%", "Self before", "Self after"];
    let mut names = ["self", "self", "total", "total"].into_iter().map(str::to_owned);
    let sheet = Sheet {
        keys: key_columns(&diff.keys),
        numbers: titles.map(|title| Column { name: names.next(), title: title.to_owned() }).into(),
        rows: diff.rows.iter().map(line).collect(),
        omitted,
        whole: describe_total(&diff),
    };
    Ok(
        json!({"sheet": sheet, "obstacles": diff.obstacles, "notes": diff.notes, "command": command(profiles, question)}),
    )
}

pub fn flame(profiles: [&Profile; 2], question: &Question) -> Result<Json> {
    let tree = comparison(profiles, question)?.tree(min_share(question) / 4.0)?;
    Ok(json!({"graph": changed_graph(tree), "command": command(profiles, question)}))
}

/// A frame is as wide as both sides together, so that what is gone shows as well as what is new.
pub fn changed_graph(tree: DiffTree) -> Graph {
    let both = |change: Change| change.before.saturating_add(change.after);
    let mut widths: Vec<_> = tree.nodes.iter().map(|node| both(node.total)).collect();
    widths.sort_unstable_by(|a, b| b.cmp(a));
    let narrowest = widths.get(MAX_NODES).copied().unwrap_or(0);
    let mut graph = Graph::default();
    (graph.metric, graph.whole, graph.pruned) = (Some(tree.metric), both(tree.total), true);
    for node in tree.nodes.into_iter().filter(|node| both(node.total) >= narrowest) {
        graph.step.push(Row { keys: vec![node.function.as_str().into()], weights: Vec::new() }.step());
        graph.push_name(node.function, Some(String::new()));
        graph.depth.push(node.depth);
        graph.own.push(both(node.own));
        graph.total.push(both(node.total));
        graph.change.push(node.total);
    }
    graph
}
