//! The table of changes between two sides.

use std::io;

use farprof_profile::{Change, Diff, Trust, Weight};
use farprof_wire::{Role, Unit};
use serde_json::{Value as Json, json};

use crate::cells::marked;
use crate::tables::{key_cells, key_headings, say_omitted};
use crate::text::Grid;
use crate::units::{counted, quantity};
use crate::{Columns, Format, Output};

pub fn write_diff(diff: &Diff, output: &mut Output) -> io::Result<()> {
    if output.format == Format::Text {
        return write_text(diff, output);
    }
    const PARTS: &[&str] = &["self", "total"];
    // The metric's own column holds the change.
    let mut fields: Vec<(&str, Field)> = vec![
        ("before", |change| json!(change.before)),
        ("after", |change| json!(change.after)),
        (&diff.metric.name, |change| json!(change.difference())),
        ("relative", |change| json!(change.relative())),
        ("noise", |change| json!(change.noise)),
        ("beyond-noise", |change| json!(change.is_significant())),
    ];
    if diff.metric.role != Role::Plain {
        fields.push(("estimate", |change| json!(change.trust != [Trust::Plain; 2])));
        fields.push(("comparable", |change| json!(change.is_known())));
    }
    let columns = fields
        .iter()
        .fold(Columns::default().keys(&diff.keys), |columns, field| columns.with_parts(field.0, PARTS));
    let rows = diff.rows.iter().map(|row| {
        let changes =
            fields.iter().map(|(_, field)| json!({"self": field(row.own), "total": field(row.total)}));
        row.keys
            .iter()
            .map(|key| json!(key))
            .chain(changes)
            .chain([json!(row.own.is_significant())])
            .collect()
    });
    let total: Json = fields.iter().map(|(name, field)| (*name, field(diff.total))).collect();
    let facts = json!({"metric": diff.metric.name, "runs": diff.runs, "total": total, "obstacles": diff.obstacles, "notes": diff.notes});
    output.rows(facts, &columns.plain(["significant"]), rows)
}

type Field = fn(Change) -> Json;

/// Before and after, marked as far as they can be trusted.
fn sides(unit: Unit, change: Change) -> [String; 2] {
    let sides = [(change.before, change.trust[0]), (change.after, change.trust[1])];
    sides.map(|(total, trust)| marked(unit, &Weight { own: total, total, trust }, true))
}

/// Such as `+200 ms`.
pub fn signed(unit: Unit, change: Change) -> String {
    if !change.is_known() {
        return "?".to_owned();
    }
    let sign = ["-", "", "+"][(change.difference().signum() + 1) as usize];
    format!("{sign}{}", quantity(unit, change.before.abs_diff(change.after)))
}

/// Such as `+10.0%`, `new` or `gone`.
pub fn relative(change: Change) -> String {
    match change.relative() {
        _ if !change.is_known() => "?".to_owned(),
        _ if change.before == change.after => "0%".to_owned(),
        None => "new".to_owned(),
        Some(_) if change.after == 0 => "gone".to_owned(),
        Some(share) => format!("{:+.1}%", 100.0 * share),
    }
}

/// Such as `cpu-time went from 2.00 s to 2.20 s: +200 ms, +10.0% (noise ±12.0 ms)`.
pub fn describe_total(diff: &Diff) -> String {
    let (unit, total) = (diff.metric.unit, diff.total);
    let ([before, after], noise) = (sides(unit, total), quantity(unit, total.noise));
    if !total.is_known() {
        let name = &diff.metric.name;
        return format!("The totals of {name} cannot be compared: one is a lower bound, or was not counted.");
    }
    format!(
        "{} went from {before} to {after}: {}, {} (noise ±{noise})",
        diff.metric.name,
        signed(unit, total),
        relative(total)
    )
}

fn write_text(diff: &Diff, output: &mut Output) -> io::Result<()> {
    output.paragraph("", &describe_total(diff))?;
    if diff.runs != [1, 1] {
        let [before, after] = diff.runs.map(|runs| counted(runs as u64, "run"));
        output.paragraph("", &format!("Weights are the means of {before} before and {after} after."))?;
    }
    if !diff.is_spread_measured() && diff.total.is_known() {
        output.paragraph("", "The noise assumes how much runs differ. Give 3 runs a side to measure it.")?;
    }
    for note in &diff.notes {
        output.paragraph("", note)?;
    }
    let unit = diff.metric.unit;
    let headings = ["Before", "After", "Self", "% ", "Total", "% "].map(str::to_owned).to_vec();
    let mut grid = Grid::new(headings, key_headings(&diff.keys));
    for row in &diff.rows {
        let flagged = |change: Change| {
            format!("{}{}", relative(change), if change.is_significant() { '*' } else { ' ' })
        };
        let changes =
            [row.own, row.total].into_iter().flat_map(|change| [signed(unit, change), flagged(change)]);
        let numbers = sides(unit, row.own);
        grid.push(numbers.into_iter().chain(changes).collect(), key_cells(&row.keys));
    }
    writeln!(output.out)?;
    grid.write(output)?;
    say_omitted(output, diff.omitted)?;
    let any = diff.rows.iter().any(|row| row.own.is_significant() || row.total.is_significant());
    writeln!(output.out)?;
    output.paragraph(
        "",
        if any {
            "* marks a change that is larger than noise."
        } else {
            "No row changed by more than noise."
        },
    )
}
