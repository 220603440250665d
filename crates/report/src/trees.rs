//! The top-down and bottom-up reports.

use std::io;

use farprof_profile::{CallTree, Key, Profile, Query, TreeOptions};
use serde_json::json;

use crate::cells::lower_bounds;
use crate::tables::{Numbers, introduce, key_headings};
use crate::text::Grid;
use crate::{Columns, Format, Output, Result, metric_facts, row_cells};

const TEXT_MIN_SHARE: f64 = 0.005;
/// A whole inverted tree has a node for every frame of every stack.
const INVERTED_MIN_SHARE: f64 = 0.0001;
/// A narrower terminal has no room for modules beside indented names.
const WIDTH_FOR_MODULES: usize = 120;

pub fn write_top_down(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    write_tree(profile, query, output, false)
}

pub fn write_bottom_up(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    write_tree(profile, query, output, true)
}

fn write_tree(profile: &Profile, query: &Query, output: &mut Output, inverted: bool) -> Result<()> {
    let prunes = output.format == Format::Text && query.limit.is_none();
    let min_share = match query.limit {
        None if prunes => TEXT_MIN_SHARE,
        None if inverted => INVERTED_MIN_SHARE,
        _ => 0.0,
    };
    let options = TreeOptions { inverted, min_share, ..TreeOptions::default() };
    let tree = profile.tree(query, &options)?;
    if output.format != Format::Text {
        let columns = Columns::default().keys(&tree.keys).metrics(&tree.metrics).plain(["depth", "parent"]);
        let rows = tree
            .nodes
            .iter()
            .map(|node| [row_cells(&node.row), vec![json!(node.depth), json!(node.parent)]].concat());
        let mut facts =
            metric_facts(&tree.metrics, &tree.totals, &lower_bounds(profile, query, &tree.metrics)?);
        if let Some([found, whole]) = tree.found {
            facts["found"] = json!({"weight": found, "of": whole});
        }
        output.rows(facts, &columns, rows)?;
    } else if introduce(
        output,
        query,
        &tree.metrics,
        &tree.totals,
        &lower_bounds(profile, query, &tree.metrics)?,
    )? {
        writeln!(output.out)?;
        write_text(output, &tree)?;
        output.paragraph("", &describe_found(&tree).unwrap_or_default())?;
        if prunes && (tree.nodes.is_empty() || tree.nodes.iter().any(|node| node.pruned)) {
            let share = 100.0 * TEXT_MIN_SHARE;
            output.paragraph(
                "",
                &format!("Calls under {share}% are left out. --limit N shows the N heaviest, and 0 all."),
            )?;
        }
    }
    Ok(())
}

fn write_text(output: &mut Output, tree: &CallTree) -> io::Result<()> {
    let numbers = Numbers::of_tree(tree);
    let has_room = output.width.is_none_or(|width| width >= WIDTH_FOR_MODULES);
    let module = tree.keys.iter().position(|key| *key == Key::Module);
    let module = module.filter(|_| has_room && tree.keys.contains(&Key::Function));
    let first = tree.keys.iter().filter(|key| key.is_of_frames()).take(1).cloned();
    let headings = key_headings(&first.chain(module.map(|_| Key::Module)).collect::<Vec<_>>());
    let mut grid = Grid::new(numbers.headings(), headings);
    let room = output.width.map_or(80, |width| (width / 4).max(8));
    for node in &tree.nodes {
        // A tree too deep for its room starts again from the margin, behind the depth that it skipped.
        let levels = room / 2;
        let skipped =
            if node.depth < levels { String::new() } else { format!("{}+ ", node.depth / levels * levels) };
        let mut names = vec![tree.label(node)];
        names.extend(module.filter(|_| !node.is_group).map(|module| node.row.keys[module].to_string()));
        grid.push_indented(numbers.cells(&node.row), skipped + &"  ".repeat(node.depth % levels), names);
    }
    grid.write(output)
}

/// What a search of the tree has found.
pub fn describe_found(tree: &CallTree) -> Option<String> {
    Some(match tree.found? {
        [0, _] => "No frame matches".to_owned(),
        [found, whole] => format!("Matches {} of the graph", crate::units::percent(found, whole)),
    })
}
