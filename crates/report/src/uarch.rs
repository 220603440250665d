//! The top-down tree: as a report, and as the summary's part that follows its largest branch.

use farprof_profile::{Breakdown, Key, Pipeline, Profile, Query};
use farprof_uarch::{Figure, advice, parents};
use farprof_wire::uarch::{Node, SLOTS, Scale};
use serde_json::{Value as Json, json};

use crate::tables::{TEXT_ROWS, key_cells, say_omitted};
use crate::text::Grid;
use crate::units::{count, percent};
use crate::{Columns, Error, Format, Output, Result, key_headings};

const LISTED_FUNCTIONS: usize = 10;

/// `41.5%`, or `~41.5% ±2.1` with the error in points.
pub fn describe_figure(node: &Node, figure: Result<Figure, &str>) -> String {
    let Ok(Figure { value, error }) = figure else { return "-".to_owned() };
    let (decimals, sign) = if matches!(node.scale, Scale::Measure(_)) { (3, "") } else { (1, "%") };
    let step = 10_f64.powi(decimals as i32);
    match error {
        Some(error) => format!("~{value:.decimals$}{sign} ±{:.decimals$}", (error * step).ceil() / step),
        None => format!("{value:.decimals$}{sign}"),
    }
}

fn unit(node: &Node) -> String {
    match &node.scale {
        Scale::Share(whole) => format!("% of {whole}"),
        Scale::OfParent => "% of its parent".to_owned(),
        Scale::Measure(unit) => unit.clone(),
    }
}

fn path_names<'a>(nodes: &'a [Node], row: &Breakdown) -> Vec<&'a str> {
    row.path.iter().map(|node| &*nodes[*node].name).collect()
}

/// What holds the core back, and what to try.
pub fn describe_bottleneck(pipeline: &Pipeline) -> Option<(String, String)> {
    let (nodes, whole) = (&pipeline.tree.nodes, &pipeline.whole);
    let step = |node: &usize| {
        format!("{} {}", nodes[*node].name, describe_figure(&nodes[*node], whole.figures[*node]))
    };
    let steps = whole.path.iter().map(step).reduce(|path, step| format!("{path} > {step}"))?;
    let (meaning, remedy) = path_names(nodes, whole).into_iter().rev().find_map(advice).unwrap_or_default();
    Some((format!("{steps}. {meaning}").trim_end().to_owned(), remedy.to_owned()))
}

fn node_cells(node: &Node, parent: Option<&Node>, figure: Result<Figure, &str>) -> [(&'static str, Json); 7] {
    [
        ("node", json!(node.name)),
        ("level", json!(node.level)),
        ("parent", json!(parent.map(|parent| &parent.name))),
        ("value", json!(figure.ok().map(|figure| figure.value))),
        ("error", json!(figure.ok().and_then(|figure| figure.error))),
        ("unit", json!(unit(node))),
        ("unavailable", json!(figure.err())),
    ]
}

/// For the summary in JSON, and for the web page.
pub fn pipeline_facts(pipeline: &Pipeline) -> Json {
    let (nodes, parents) = (&pipeline.tree.nodes, parents(&pipeline.tree.nodes));
    let node = |(place, node): (usize, &Node)| {
        let (figure, advice) = (pipeline.whole.figures[place], advice(&node.name));
        let description =
            Some(&*node.description).filter(|text| !text.is_empty()).or(advice.map(|advice| advice.0));
        let more = [
            ("text", json!(describe_figure(node, figure))),
            ("is-share", json!(!matches!(node.scale, Scale::Measure(_)))),
            ("description", json!(description)),
            ("advice", json!(advice.map(|advice| advice.1))),
        ];
        let cells =
            node_cells(node, parents[place].map(|parent| &nodes[parent]), figure).into_iter().chain(more);
        Json::Object(cells.map(|(name, value)| (name.to_owned(), value)).collect())
    };
    let (finding, advice) = describe_bottleneck(pipeline).unzip();
    json!({
        "processor": pipeline.tree.processor,
        "hosts": pipeline.hosts,
        "sampled": pipeline.is_sampled,
        SLOTS: pipeline.whole.slots,
        "largest-branch": path_names(nodes, &pipeline.whole),
        "finding": finding,
        "advice": advice,
        "nodes": Vec::from_iter(nodes.iter().enumerate().map(node)),
    })
}

fn write_title(output: &mut Output, pipeline: &Pipeline, is_alone: bool) -> Result<()> {
    if !is_alone {
        writeln!(output.out)?;
        output.heading(&format!("{} on {}", pipeline.tree.processor, pipeline.hosts.join(", ")))?;
    }
    Ok(())
}

fn write_tree(output: &mut Output, pipeline: &Pipeline, shows: impl Fn(usize) -> bool) -> Result<()> {
    let mut grid = Grid::new(vec!["Value".to_owned()], ["Node", "Unit"].map(str::to_owned).into());
    let mut absent = Vec::<(&str, Vec<&str>)>::new();
    for (place, node) in pipeline.tree.nodes.iter().enumerate().filter(|(place, _)| shows(*place)) {
        let figure = pipeline.whole.figures[place];
        let mark = if pipeline.whole.path.contains(&place) { " <" } else { "" };
        let names = vec![format!("{}{mark}", node.name), unit(node)];
        grid.push_indented(
            vec![describe_figure(node, figure)],
            "  ".repeat(usize::from(node.level) - 1),
            names,
        );
        if let Err(reason) = figure {
            match absent.iter_mut().find(|known| known.0 == reason) {
                Some(known) => known.1.push(&node.name),
                None => absent.push((reason, vec![&node.name])),
            }
        }
    }
    writeln!(output.out)?;
    grid.write(output)?;
    for (reason, names) in absent {
        let more = if names.len() > 4 { format!(" and {} more", names.len() - 3) } else { String::new() };
        let listed = &names[..if more.is_empty() { names.len() } else { 3 }];
        output.paragraph("Unknown", &format!("{}{more}: {reason}.", listed.join(", ")))?;
    }
    if let Some((finding, remedy)) = describe_bottleneck(pipeline) {
        writeln!(output.out)?;
        output.paragraph("Largest", &finding)?;
        output.paragraph("Try", &remedy)?;
    }
    Ok(())
}

/// The nodes that a table has columns for: `--metric`'s, or else the first level.
fn node_columns(pipeline: &Pipeline, query: &Query) -> Vec<usize> {
    let nodes = &pipeline.tree.nodes;
    let named =
        |name: &String| nodes.iter().position(|node| node.name.eq_ignore_ascii_case(&name.replace('_', "-")));
    match Vec::from_iter(query.metrics.iter().filter_map(named)) {
        named if named.is_empty() => (0..nodes.len()).filter(|node| nodes[*node].level == 1).collect(),
        named => named,
    }
}

fn write_rows(output: &mut Output, pipeline: &Pipeline, columns: &[usize]) -> Result<()> {
    let nodes = &pipeline.tree.nodes;
    let headings = [SLOTS].into_iter().chain(columns.iter().map(|node| &*nodes[*node].name));
    // A function's module would crowd out the figures.
    let keys = if pipeline.keys == [Key::Function, Key::Module] { 1 } else { pipeline.keys.len() };
    let mut grid = Grid::new(
        headings.map(str::to_owned).collect(),
        [key_headings(&pipeline.keys[..keys]), vec!["Largest".to_owned()]].concat(),
    );
    for row in &pipeline.rows {
        let figures = columns.iter().map(|node| describe_figure(&nodes[*node], row.figures[*node]));
        let largest = path_names(nodes, row).last().map(|name| name.to_string()).unwrap_or_default();
        let numbers = [percent(row.slots, pipeline.sampled_slots)].into_iter().chain(figures).collect();
        grid.push(numbers, [key_cells(&row.keys[..keys]), vec![largest]].concat());
    }
    if !pipeline.rows.is_empty() {
        writeln!(output.out)?;
        grid.write(output)?;
    }
    Ok(())
}

/// The first two levels, the branch that is largest, and the functions with the most slots.
pub(crate) fn write_findings(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let query = &Query { limit: query.limit.or(Some(LISTED_FUNCTIONS)), ..query.clone() };
    let pipelines = profile.pipelines(query, &[Key::Function, Key::Module])?;
    for pipeline in &pipelines {
        let (nodes, parents) = (&pipeline.tree.nodes, parents(&pipeline.tree.nodes));
        let is_below_path =
            |node: usize| parents[node].is_some_and(|parent| pipeline.whole.path.contains(&parent));
        let is_top = |node: &Node| node.level <= 2 && !matches!(node.scale, Scale::Measure(_));
        write_title(output, pipeline, pipelines.len() == 1)?;
        write_tree(output, pipeline, |node| is_top(&nodes[node]) || is_below_path(node))?;
        write_rows(output, pipeline, &node_columns(pipeline, query))?;
    }
    Ok(())
}

/// The whole tree of the selected samples, or with `--group-by` a row for each value.
pub fn write_uarch(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    if !profile.has_top_down() {
        return Err(Error::NoTree);
    }
    let keys = query.keys_or(&[]);
    // A node that was not sampled is no metric, and is still shown.
    let names = Vec::from_iter(profile.node_names().chain([SLOTS]));
    let is_known = |metric: &String| names.contains(&&*metric.to_lowercase().replace('_', "-"));
    profile.metrics_of(&Query {
        metrics: query.metrics.iter().filter(|metric| !is_known(metric)).cloned().collect(),
        ..query.clone()
    })?;
    let pipelines = profile.pipelines(&output.limited(query, TEXT_ROWS), &keys)?;
    if output.format == Format::Text {
        for pipeline in &pipelines {
            write_title(output, pipeline, pipelines.len() == 1)?;
            let from = if pipeline.is_sampled || !keys.is_empty() { "samples" } else { "counts" };
            output.paragraph(
                "",
                &format!("{} slots of {}, from {from}", count(pipeline.whole.slots), pipeline.tree.processor),
            )?;
            match keys.is_empty() {
                true => write_tree(output, pipeline, |_| true)?,
                false => write_rows(output, pipeline, &node_columns(pipeline, query))?,
            }
            say_omitted(output, pipeline.omitted)?;
        }
        return Ok(());
    }
    let names = ["processor", SLOTS, "node", "level", "parent", "value", "error", "unit", "unavailable"];
    let rows = pipelines.iter().flat_map(|pipeline| {
        let (nodes, parents) = (&pipeline.tree.nodes, parents(&pipeline.tree.nodes));
        let rows = if keys.is_empty() { std::slice::from_ref(&pipeline.whole) } else { &pipeline.rows };
        rows.iter().flat_map(move |row| {
            let first = row
                .keys
                .iter()
                .map(|key| json!(key))
                .chain([json!(pipeline.tree.processor), json!(row.slots)]);
            let cells = |(place, node): (usize, &Node)| {
                node_cells(node, parents[place].map(|parent| &nodes[parent]), row.figures[place])
            };
            let lines = nodes.iter().enumerate().map(cells);
            lines.map(|cells| first.clone().chain(cells.map(|cell| cell.1)).collect()).collect::<Vec<_>>()
        })
    });
    let branches: Vec<_> =
        pipelines.iter().map(|pipeline| path_names(&pipeline.tree.nodes, &pipeline.whole)).collect();
    Ok(output.rows(
        json!({"largest-branches": branches}),
        &Columns::default().keys(&keys).plain(names),
        rows,
    )?)
}
