//! Flame graphs, as columns with one entry for each frame that is wide enough to see.

use std::collections::HashMap;

use farprof_profile::{Change, Key, Profile, Query, TreeOptions, Trust};
use farprof_report::Result;
use farprof_wire::Metric;
use serde::Serialize;
use serde_json::{Value as Json, json};

use crate::question::{Question, report_command};

pub const MAX_NODES: usize = 100_000;

/// The frames are in preorder.
#[derive(Default, Serialize)]
pub struct Graph {
    pub metric: Option<Metric>,
    pub whole: u64,
    /// Whether frames were left out.
    pub pruned: bool,
    /// Whether it goes on below the levels that were asked for.
    pub deeper: bool,
    pub estimated: bool,
    pub inverted: bool,
    /// What the search has found, if the graph was made with one.
    found: Option<String>,
    /// Labels, each with its module. A group of samples, such as a thread, has none.
    names: Vec<(String, Option<String>)>,
    name: Vec<usize>,
    pub depth: Vec<usize>,
    pub own: Vec<u64>,
    pub total: Vec<u64>,
    pub step: Vec<u32>,
    /// Only in a comparison.
    pub change: Vec<Change>,
    /// What a comparison's sides are, unless they are before and after.
    pub sides: Option<[&'static str; 2]>,
    #[serde(skip)]
    numbers: HashMap<(String, Option<String>), usize>,
}

impl Graph {
    pub fn push_name(&mut self, label: String, module: Option<String>) {
        self.name.push(*self.numbers.entry((label, module)).or_insert_with_key(|name| {
            self.names.push(name.clone());
            self.names.len() - 1
        }));
    }
}

/// The share of the graph that half a pixel is.
pub fn min_share(question: &Question) -> f64 {
    0.5 / f64::from(question.number("width").unwrap_or(1000_u16).max(1))
}

pub fn graph(profile: &Profile, query: &Query, options: &TreeOptions) -> Result<Graph> {
    let tree = profile.tree(&profile.first_metric_only(query), options)?;
    let module = tree.keys.iter().position(|key| *key == Key::Module);
    let mut graph = Graph {
        metric: tree.metrics.first().cloned(),
        whole: tree.totals[0],
        inverted: options.inverted,
        found: farprof_report::describe_found(&tree),
        ..Graph::default()
    };
    for node in &tree.nodes {
        let weight = node.row.weights[0];
        let module = module.filter(|_| !node.is_group).map(|place| node.row.keys[place].to_string());
        graph.push_name(tree.label(node), module);
        graph.depth.push(node.depth);
        graph.own.push(weight.own);
        graph.total.push(weight.total);
        graph.step.push(node.row.step());
        graph.pruned |= node.pruned && node.depth + 1 >= query.zoom.len();
        graph.deeper |= node.pruned
            && Some(node.depth + 1) == options.levels.map(|levels| levels.saturating_add(query.zoom.len()));
        graph.estimated |= weight.trust != Trust::Plain;
    }
    let roots = tree.nodes.iter().filter(|node| node.depth == 0).map(|node| node.row.weights[0].total);
    graph.pruned |= query.zoom.is_empty() && roots.fold(0, u64::saturating_add) < graph.whole;
    Ok(graph)
}

pub fn answer(profile: &Profile, question: &Question) -> Result<Json> {
    let inverted = question.text("invert").is_some();
    let options = TreeOptions {
        inverted,
        min_share: min_share(question),
        levels: question.number("levels"),
        open_share: 0.0,
    };
    let query = Query { limit: Some(MAX_NODES + question.query.zoom.len()), ..question.query.clone() };
    let command = report_command(if inverted { "bottom-up" } else { "top-down" }, profile, &query);
    Ok(json!({"graph": graph(profile, &query, &options)?, "command": command}))
}
