//! The processor's top-down tree, and the functions of one of its nodes.

use farprof_profile::{Breakdown, Key, Profile, Query};
use farprof_report::units::percent;
use farprof_report::{Error, Result, describe_figure, pipeline_facts};
use farprof_wire::uarch::SLOTS;
use serde_json::{Value as Json, json};

use super::tables::{Column, Line, Sheet, key_columns};
use crate::question::{Question, report_command};

/// `node` is the place of a node in the tree. Without it, that is the end of the largest branch.
pub fn tree(profile: &Profile, question: &Question) -> Result<Json> {
    let query = Query { metrics: Vec::new(), ..question.query.clone() };
    let pipelines = profile.pipelines(
        &Query { limit: Some(question.row_limit()), ..query.clone() },
        &[Key::Function, Key::Module],
    )?;
    let pipeline =
        pipelines.first().filter(|pipeline| !pipeline.tree.nodes.is_empty()).ok_or(Error::NoTree)?;
    let asked = question.number::<usize>("node").filter(|node| *node < pipeline.tree.nodes.len());
    let place = asked.or(pipeline.whole.path.last().copied()).unwrap_or(0);
    let node = &pipeline.tree.nodes[place];
    let line = |row: &Breakdown| Line {
        keys: row.keys.clone(),
        numbers: vec![percent(row.slots, pipeline.sampled_slots), describe_figure(node, row.figures[place])],
        shares: [
            row.slots as f64 / pipeline.sampled_slots.max(1) as f64,
            row.figures[place].map_or(0.0, |figure| figure.value / 100.0),
        ],
    };
    let sheet = Sheet {
        keys: key_columns(&pipeline.keys),
        numbers: [SLOTS, &node.name].map(|title| Column { name: None, title: title.to_owned() }).into(),
        rows: pipeline.rows.iter().map(line).collect(),
        omitted: pipeline.omitted,
        whole: String::new(),
    };
    let whole = Query { limit: None, ..query };
    let by_function =
        Query { group_by: vec![Key::Function], metrics: vec![node.name.clone()], ..whole.clone() };
    Ok(json!({
        "tree": pipeline_facts(pipeline),
        "node": place,
        "path": pipeline.whole.path,
        "otherKinds": pipelines.len() - 1,
        "sheet": sheet,
        "command": ([whole, by_function].map(|query| report_command("uarch", profile, &query)).join(" && ")),
    }))
}
