//! The flat reports: hotspots, callers and modules.

use std::io;

use farprof_profile::derived::Derived;
use farprof_profile::{CallTree, Key, ModuleFile, Profile, Query, Row, Table, Value};
use farprof_wire::{Metric, Role, SymbolLevel};
use serde_json::json;

use crate::cells::{DERIVED_PARTS, derived_json, derived_text, lower_bounds, marked};
use crate::text::Grid;
use crate::units::{counted, percent, quantity};
use crate::{Columns, Format, Output, Result, metric_facts, row_cells};

pub(crate) const TEXT_ROWS: usize = 40;

/// The columns of numbers in a text table: the first metric in full, and the others' own weights.
pub struct Numbers<'a> {
    metrics: &'a [Metric],
    derived: Vec<Derived>,
    whole: u64,
    /// Without keys of frames, a row's own weight is its total.
    has_totals: bool,
    /// As [`CallTree::splits_own`]. The total is then shown as what it is.
    splits_own: bool,
}

impl<'a> Numbers<'a> {
    pub fn new(metrics: &'a [Metric], whole: u64, has_totals: bool) -> Self {
        Self { metrics, derived: Derived::all_of(metrics), whole, has_totals, splits_own: false }
    }

    /// Of its first metric.
    pub fn of_tree(tree: &'a CallTree) -> Self {
        Self {
            splits_own: tree.splits_own,
            ..Self::new(&tree.metrics[..1], tree.totals[0], !tree.splits_own)
        }
    }

    pub fn headings(&self) -> Vec<String> {
        let first = match (self.has_totals, self.splits_own) {
            (true, _) => vec!["Self", "%", "Total", "%"],
            (_, true) => vec!["Self", "%"],
            _ => vec![&*self.metrics[0].name, "%"],
        };
        first
            .into_iter()
            .chain(self.metrics[1..].iter().map(|metric| &*metric.name))
            .chain(self.derived.iter().map(|column| &*column.name))
            .map(str::to_owned)
            .collect()
    }

    pub fn cells(&self, row: &Row) -> Vec<String> {
        let weight = &row.weights[0];
        let own = if self.splits_own { (weight.total, true) } else { (weight.own, false) };
        let first = [own].into_iter().chain(self.has_totals.then_some((weight.total, true)));
        let first = first.flat_map(|(value, of_total)| {
            let number = marked(self.metrics[0].unit, weight, of_total);
            let share = if number.is_empty() { String::new() } else { percent(value, self.whole) };
            [number, share]
        });
        let others = self.metrics.iter().zip(&row.weights).skip(1);
        let derived =
            self.derived.iter().map(|column| derived_text(column, &row.weights).unwrap_or_default());
        first
            .chain(others.map(|(metric, weight)| marked(metric.unit, weight, false)))
            .chain(derived)
            .collect()
    }
}

pub fn key_headings(keys: &[Key]) -> Vec<String> {
    let capitalised = |name: &str| {
        let word = name.split('-').next().unwrap_or_default();
        let (first, rest) = name.split_at(if ["cpu", "gpu", "io", "tlb"].contains(&word) {
            word.len()
        } else {
            name.ceil_char_boundary(1)
        });
        (if word == "io" { "I/O".to_owned() } else { first.to_uppercase() }) + &rest.replace('-', " ")
    };
    keys.iter().map(|key| capitalised(key.name())).collect()
}

pub(crate) fn key_cells(values: &[Value]) -> Vec<String> {
    values.iter().map(Value::to_string).collect()
}

/// Says what the numbers are, or why there are none. Returns whether there are any.
pub(crate) fn introduce(
    output: &mut Output,
    query: &Query,
    metrics: &[Metric],
    totals: &[u64],
    lower_bounds: &[String],
) -> io::Result<bool> {
    let has_weight = totals.iter().any(|total| *total > 0);
    let name = &metrics[0].name;
    let mark = if lower_bounds.contains(name) { "≥" } else { "" };
    let total = format!("{mark}{}", quantity(metrics[0].unit, totals[0]));
    output.paragraph(
        "",
        &match (has_weight, query.is_filtered()) {
            (true, _) if metrics[0].role == Role::Sparse => {
                format!("{name}, of the functions that were counted\n")
            }
            (true, false) => format!("{name}: {total} in all\n"),
            (true, true) => format!("{name}: {total} in the samples that match\n"),
            (false, _) if lower_bounds.contains(name) => {
                format!("{name}: {total}, since not all was recorded. `farprof report summary` says why.")
            }
            (false, true) => {
                "No samples match. To see the values of a key, use --group-by KEY without the filter."
                    .to_owned()
            }
            (false, false) => {
                format!("This result has no {name}. `farprof report summary` says how it was recorded.")
            }
        },
    )?;
    Ok(has_weight)
}

pub(crate) fn say_omitted(output: &mut Output, omitted: usize) -> io::Result<()> {
    match omitted {
        0 => Ok(()),
        _ => output
            .paragraph("", &format!("… and {}. --limit 0 shows all.", counted(omitted as u64, "more row"))),
    }
}

/// `more` has a heading and a cell for each row, for one more column.
fn write_grid(output: &mut Output, table: &Table, more: Option<(&str, Vec<String>)>) -> io::Result<()> {
    let has_totals = table.keys.iter().any(Key::is_of_frames);
    let numbers = Numbers::new(&table.metrics, table.totals[0], has_totals);
    let mut headings = key_headings(&table.keys);
    headings.extend(more.iter().map(|more| more.0.to_owned()));
    let mut grid = Grid::new(numbers.headings(), headings);
    for (index, row) in table.rows.iter().enumerate() {
        let mut names = key_cells(&row.keys);
        names.extend(more.iter().map(|more| more.1[index].clone()));
        grid.push(numbers.cells(row), names);
    }
    writeln!(output.out)?;
    grid.write(output)?;
    say_omitted(output, table.omitted)
}

fn columns(table: &Table) -> Columns {
    Columns::default().keys(&table.keys).metrics(&table.metrics)
}

pub fn write_hotspots(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let table = profile.table(&output.limited(query, TEXT_ROWS))?;
    if output.format != Format::Text {
        let derived = Derived::all_of(&table.metrics);
        let columns =
            derived.iter().fold(columns(&table), |all, column| all.with_parts(&column.name, DERIVED_PARTS));
        let rows = table.rows.iter().map(|row| {
            let quotients = derived.iter().map(|column| derived_json(column, &row.weights));
            row_cells(row).into_iter().chain(quotients).collect()
        });
        output.rows(
            metric_facts(&table.metrics, &table.totals, &lower_bounds(profile, query, &table.metrics)?),
            &columns,
            rows,
        )?;
    } else if introduce(
        output,
        query,
        &table.metrics,
        &table.totals,
        &lower_bounds(profile, query, &table.metrics)?,
    )? {
        write_grid(output, &table, None)?;
    }
    Ok(())
}

/// Without a function, this is the bottom-up tree: every function with its callers.
pub fn write_callers(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    if query.function.is_none() {
        return crate::write_bottom_up(profile, query, output);
    }
    let answer = profile.callers(&output.limited(query, TEXT_ROWS / 2))?;
    let parts = [("function", &answer.function), ("caller", &answer.callers), ("callee", &answer.callees)];
    let Table { metrics, totals, .. } = &answer.function;
    if output.format != Format::Text {
        let rows = parts.iter().flat_map(|(relation, table)| {
            table.rows.iter().map(move |row| [row_cells(row), vec![json!(relation)]].concat())
        });
        output.rows(
            metric_facts(metrics, totals, &lower_bounds(profile, query, metrics)?),
            &columns(&answer.function).plain(["relation"]),
            rows,
        )?;
    } else if introduce(output, query, metrics, totals, &lower_bounds(profile, query, metrics)?)? {
        let numbers = Numbers::new(metrics, totals[0], true);
        let mut grid = Grid::new(numbers.headings(), key_headings(&answer.function.keys));
        for (table, indent) in
            [(&answer.callers, "caller  "), (&answer.function, ""), (&answer.callees, "callee  ")]
        {
            table.rows.iter().for_each(|row| {
                grid.push_indented(numbers.cells(row), indent.to_owned(), key_cells(&row.keys))
            });
        }
        writeln!(output.out)?;
        grid.write(output)?;
        say_omitted(output, parts.iter().map(|part| part.1.omitted).sum())?;
    }
    Ok(())
}

pub fn symbol_level(file: &ModuleFile) -> Option<&'static str> {
    Some(match file.status.as_ref()?.level {
        SymbolLevel::None => "none",
        SymbolLevel::Exports => "exports",
        SymbolLevel::Symbols => "symbols",
        SymbolLevel::Lines => "lines",
    })
}

pub fn write_modules(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let modules = profile.module_table(&output.limited(query, TEXT_ROWS))?;
    let table = &modules.table;
    // Of several files with one name, the one with the fewest names is the one to act on.
    let files: Vec<_> = (modules.files.iter())
        .map(|files| files.iter().min_by_key(|file| file.status.as_ref().map(|status| status.level)))
        .collect();
    if output.format != Format::Text {
        let columns = columns(table).plain(["path", "build-id", "symbols", "found", "searched", "advice"]);
        let rows = table.rows.iter().zip(&files).map(|(row, file)| {
            let status = file.and_then(|file| file.status.clone()).unwrap_or_default();
            let (path, build_id) = (file.map(|file| &file.path), file.map(|file| &file.build_id));
            let mut cells = row_cells(row);
            cells.extend([json!(path), json!(build_id), json!(file.and_then(symbol_level))]);
            cells.extend([json!(status.found), json!(status.searched), json!(status.advice)]);
            cells
        });
        output.rows(
            metric_facts(&table.metrics, &table.totals, &lower_bounds(profile, query, &table.metrics)?),
            &columns,
            rows,
        )?;
    } else if introduce(
        output,
        query,
        &table.metrics,
        &table.totals,
        &lower_bounds(profile, query, &table.metrics)?,
    )? {
        let levels = files.iter().map(|file| file.and_then(symbol_level).unwrap_or("").to_owned());
        write_grid(output, table, Some(("Names", levels.collect())))?;
        let mut described = Vec::new();
        for file in modules.files.iter().flatten() {
            if !described.contains(&file) {
                describe(output, file)?;
                described.push(file);
            }
        }
    }
    Ok(())
}

fn describe(output: &mut Output, file: &ModuleFile) -> io::Result<()> {
    let status = file.status.clone().unwrap_or_default();
    let searched = if status.level < SymbolLevel::Lines { status.searched.join(", ") } else { String::new() };
    writeln!(output.out)?;
    output.heading(&file.path)?;
    output.paragraph("  build-id", &file.build_id)?;
    output.paragraph("  names   ", &status.found.join(", "))?;
    output.paragraph("  searched", &searched)?;
    output.paragraph("  advice  ", &status.advice.unwrap_or_default())
}
