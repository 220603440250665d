//! A flame graph as one SVG file. It is drawn here, so it needs its script only to zoom and search.

mod xml;

use std::hash::BuildHasher;
use std::io::{self, Write};

use farprof_profile::{Change, DiffTree, Key, Profile, Query, TreeOptions, Weight};
use farprof_wire::{NO_PROCESS, Role};

use self::xml::Xml;
use crate::Result;
use crate::cells::marked;
use crate::units::{percent, quantity};

/// The heaviest frames that a file keeps, unless the query has a limit.
const MAX_FRAMES: usize = 100_000;
const ROW: usize = 17;
const HEADER: usize = 68;
/// Without the script, labels are cut for a picture of this width. The script has the other two too.
const PLAIN_WIDTH: f64 = 1200.0;
const LETTER_WIDTH: f64 = 7.3;
const MIN_WIDTH: f64 = 0.2;
const STYLE: &str =
    "#frames g, .button { cursor: pointer } #frames text { pointer-events: none } .button { fill: #05c }
#frames g:hover rect { stroke: #000 } .found rect { fill: #d6d } .caller { opacity: 0.5 }";

struct Bar {
    /// Zero for the whole.
    depth: usize,
    width: u64,
    name: String,
    figures: String,
    fill: String,
}

/// `bars` are in preorder, starting with the whole. It is at the top, so that a deep graph opens on its widest part.
fn draw(title: &str, subtitle: &str, bars: &[Bar], out: &mut dyn Write) -> io::Result<()> {
    let rows = 1 + bars.iter().map(|bar| bar.depth).max().unwrap_or(0);
    let height = (HEADER + (rows + 1) * ROW).to_string();
    let picture = [
        ("xmlns", "http://www.w3.org/2000/svg"),
        ("width", "100%"),
        ("height", &height),
        ("font-family", "monospace"),
        ("font-size", "12"),
    ];
    let (middle, end, button) = (("text-anchor", "middle"), ("text-anchor", "end"), ("class", "button"));
    Xml::new(out)?.parent("svg", &picture, |xml| {
        xml.leaf("title", &[], title)?;
        xml.code("style", STYLE)?;
        xml.leaf("rect", &[("width", "100%"), ("height", "100%"), ("fill", "#fff")], "")?;
        xml.leaf("text", &[("x", "50%"), ("y", "20"), ("font-size", "16"), middle], title)?;
        xml.leaf("text", &[("x", "50%"), ("y", "40"), ("fill", "#555"), middle], subtitle)?;
        xml.leaf(
            "text",
            &[("id", "reset"), ("x", "1%"), ("y", "20"), ("display", "none"), button],
            "Reset zoom",
        )?;
        xml.leaf("text", &[("id", "search"), ("x", "99%"), ("y", "20"), end, button], "Search")?;
        xml.leaf("text", &[("id", "details"), ("x", "1%"), ("y", "60")], "")?;
        xml.leaf("text", &[("id", "matched"), ("x", "99%"), ("y", "40"), end], "")?;
        xml.parent("svg", &[("id", "frames"), ("x", "1%"), ("width", "98%")], |xml| draw_bars(bars, xml))?;
        xml.code("script", include_str!("interact.js"))
    })
}

fn draw_bars(bars: &[Bar], xml: &mut Xml) -> io::Result<()> {
    let height = (ROW - 1).to_string();
    let (whole, mut starts) = (bars[0].width.max(1) as f64, vec![0u64]);
    for Bar { depth, width, name, figures, fill } in bars {
        let start = starts[*depth];
        starts.truncate(*depth);
        starts.extend([start.saturating_add(*width), start]);
        let (x, share) = (format!("{:.4}%", 100.0 * start as f64 / whole), *width as f64 / whole);
        let (y, letters) = (HEADER + depth * ROW, (share * PLAIN_WIDTH / LETTER_WIDTH) as usize);
        let label: String = name.chars().take(if letters > 3 { letters - 1 } else { 0 }).collect();
        let (place, width) = (format!("{start} {width} {depth}"), format!("{:.4}%", 100.0 * share));
        let mut group = vec![("data-at", place.as_str())];
        if share * PLAIN_WIDTH < MIN_WIDTH {
            group.push(("display", "none"));
        }
        xml.parent("g", &group, |xml| {
            xml.leaf("title", &[], &format!("{name} ({figures})"))?;
            xml.leaf(
                "rect",
                &[("x", &x), ("y", &y.to_string()), ("width", &width), ("height", &height), ("fill", fill)],
                "",
            )?;
            xml.leaf("text", &[("x", &x), ("y", &(y + 12).to_string()), ("dx", "3")], &label)
        })?;
    }
    Ok(())
}

/// Warm for programs, blue for the kernel, grey for what is no code. A name keeps its shade.
fn fill(name: &str, module: &str) -> String {
    let shade = (rustc_hash::FxBuildHasher.hash_one(name) % 100) as u8;
    let [red, green, blue] = match module {
        _ if module.is_empty() || module == name && name.starts_with('[') => [205; 3],
        "[kernel]" => [110 + shade / 2, 165 + shade / 2, 235],
        _ => [245, 125 + shade, 75 + shade / 4],
    };
    format!("#{red:02x}{green:02x}{blue:02x}")
}

pub fn write_flame_graph(profile: &Profile, query: &Query, out: &mut dyn Write) -> Result<()> {
    let mut query = Query { limit: query.limit.or(Some(MAX_FRAMES)), ..profile.first_metric_only(query) };
    let mut processes = profile.sources.iter().flat_map(|source| source.processes.values());
    if query.group_by.is_empty() && processes.any(|process| process.name != NO_PROCESS) {
        query.group_by.push(Key::ProcessName);
    }
    let tree = profile.tree(&query, &TreeOptions::default())?;
    let (metric, total) = (&tree.metrics[0], tree.totals[0]);
    let bar = |depth, weight: &Weight, name: String, module: &str| {
        let figures = format!("{}, {}", marked(metric.unit, weight, true), percent(weight.total, total));
        Bar { depth, width: weight.total, figures, fill: fill(&name, module), name }
    };
    let whole = Weight { own: total, total, trust: profile.trust(&query)?[0].1 };
    let mut bars = vec![bar(0, &whole, "all".into(), "")];
    let module_at = tree.keys.iter().position(|key| *key == Key::Module);
    bars.extend(tree.nodes.iter().map(|node| {
        let module = module_at.map_or("?".into(), |at| node.row.keys[at].to_string());
        bar(node.depth + 1, &node.row.weights[0], tree.label(node), if node.is_group { "" } else { &module })
    }));
    let mut subtitle = format!("Width is {}: {} in all.", metric.name, marked(metric.unit, &whole, true));
    if query.limit == Some(tree.nodes.len()) {
        subtitle += &format!(" Only the {} heaviest frames are drawn.", tree.nodes.len());
    }
    Ok(draw(&super::title(profile), &subtitle, &bars, out)?)
}

/// Red has grown and blue has shrunk. A change in a function's own weight is darker than one in its callees'.
fn change_fill(own: Change, total: Change) -> String {
    let (change, strength) = match (own.is_significant(), total.is_significant()) {
        (true, _) => (own, 90.0 + 70.0 * own.relative().map_or(1.0, |share| share.abs().min(1.0))),
        (false, true) => (total, 55.0),
        (false, false) => return "#dddddd".into(),
    };
    let pale = 255 - strength as u8;
    if change.after > change.before {
        format!("#ff{pale:02x}{pale:02x}")
    } else {
        format!("#{pale:02x}{pale:02x}ff")
    }
}

/// A frame is as wide as both sides together, so that what has gone shows as well as what is new.
pub fn write_diff_flame_graph(tree: &DiffTree, out: &mut dyn Write) -> Result<()> {
    let bar = |depth, name: &str, own: Change, total: Change| {
        let [before, after] = [total.before, total.after].map(|value| quantity(tree.metric.unit, value));
        let relative = crate::relative(total);
        let verdict = if total.is_significant() { "" } else { ", within noise" };
        let (width, figures) =
            (total.before.saturating_add(total.after), format!("{before} to {after}, {relative}{verdict}"));
        Bar { depth, width, name: name.to_owned(), figures, fill: change_fill(own, total) }
    };
    let mut bars = vec![bar(0, "all", Change::default(), tree.total)];
    bars.extend(tree.nodes.iter().map(|node| bar(node.depth + 1, &node.function, node.own, node.total)));
    let title = format!("{}: {}", tree.metric.name, bars[0].figures);
    let subtitle = "Width is before and after together. Red grew, blue shrank, grey is within noise.";
    let doubt = if tree.metric.role == Role::Plain {
        ""
    } else {
        " Only the table allows for the errors of estimates."
    };
    Ok(draw(&title, &format!("{subtitle}{doubt}"), &bars, out)?)
}
