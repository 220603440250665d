//! A function's source or assembly, with the weight of each line or instruction. Both come from
//! the result alone.

mod assembly;
mod blocks;
mod source;

use std::ops::Range;

use farprof_profile::{Key, Profile, Query, Row, Table, Value};
use serde::Serialize;
use serde_json::json;

pub use self::assembly::{ASSEMBLY_KEYS, Bracket, assembly_listing};
pub use self::blocks::Run;
pub use self::source::source_listing;
use crate::tables::{Numbers, introduce, say_omitted};
use crate::text::Grid;
use crate::{Columns, Format, Output, Result, metric_facts, row_cells};

/// The first keys of a listing say which part of it a row is in.
const PART_KEYS: usize = 3;

const CHOOSE_ONE: &str = "Choose one with --filter host=NAME, --filter pid=N or a single -r.";

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Listing {
    /// The function that was asked for, or else the hottest.
    pub function: String,
    /// In the order of the code, unless the query sorts or limits it. Its keys are `function`,
    /// `module`, `source-file`, `line` and `text`, then `doubt` for source, or [`ASSEMBLY_KEYS`].
    pub table: Table,
    /// Whether the query has put the rows out of the order of the code.
    pub is_arranged: bool,
    pub brackets: Vec<Bracket>,
    /// What is missing or doubtful, and what to do about it.
    pub notes: Vec<String>,
}

impl Listing {
    fn new(
        query: &Query,
        mut table: Table,
        more_keys: &[&str],
        mut brackets: Vec<Bracket>,
        mut notes: Vec<String>,
    ) -> Result<Self> {
        let names = ["function", "module", "source-file", "line", "text"].iter().chain(more_keys);
        table.keys = names.map(|name| Key::named(name)).collect();
        let is_arranged =
            query.sort.is_some() || query.limit.is_some_and(|limit| (1..table.rows.len()).contains(&limit));
        if is_arranged {
            table.arrange_by_total(query)?;
            brackets.clear();
        }
        let mut seen = std::collections::HashSet::new();
        notes.retain(|note| seen.insert(note.clone()));
        Ok(Self { function: query.function.clone().unwrap_or_default(), table, is_arranged, brackets, notes })
    }

    /// `columns` gives the headings of the text's last columns, and `fill` adds the rows of one part.
    fn write(
        &self,
        query: &Query,
        output: &mut Output,
        columns: &[&str],
        part: usize,
        fill: impl Fn(&mut Grid, &Numbers, Range<usize>),
    ) -> Result<()> {
        let Table { keys, metrics, totals, rows, omitted, .. } = &self.table;
        if output.format != Format::Text {
            let mut facts = metric_facts(metrics, totals, &[]);
            facts["notes"] = json!(self.notes);
            return Ok(output.rows(
                facts,
                &Columns::default().keys(keys).metrics(metrics),
                rows.iter().map(row_cells),
            )?);
        }
        if !introduce(
            output,
            &Query { function: Some(self.function.clone()), ..query.clone() },
            metrics,
            totals,
            &[],
        )? {
            return Ok(());
        }
        let (numbers, mut start) = (Numbers::new(metrics, totals[0], true), 0);
        for rows in rows.chunk_by(|a, b| a.keys[..part] == b.keys[..part]) {
            let known = rows[0].keys[..part].iter().filter(|key| **key != Value::Missing);
            writeln!(output.out)?;
            output.heading(&Vec::from_iter(known.map(Value::to_string)).join("  "))?;
            let mut grid =
                Grid::new(numbers.headings(), columns.iter().map(|name| (*name).to_owned()).collect());
            fill(&mut grid, &numbers, start..start + rows.len());
            start += rows.len();
            // Code is not shortened as names are.
            grid.write(&mut Output { out: &mut *output.out, width: None, ..*output })?;
        }
        say_omitted(output, *omitted)?;
        for note in &self.notes {
            writeln!(output.out)?;
            output.paragraph("note", note)?;
        }
        Ok(())
    }
}

/// The query, centred on the hottest function if it names none.
fn focused(profile: &Profile, query: &Query) -> Result<Query> {
    if query.function.is_some() {
        return Ok(query.clone());
    }
    let summary = profile.summary(&Query { limit: Some(0), ..unarranged(query) })?;
    let mut names = summary.hot_functions.iter().map(|hot| hot.function);
    let function = names.find(|name| !name.starts_with('[')).map(str::to_owned);
    Ok(Query { function, ..query.clone() })
}

fn unarranged(query: &Query) -> Query {
    Query { limit: None, sort: None, ..query.clone() }
}

fn text_of(value: &Value) -> String {
    if *value == Value::Missing { String::new() } else { value.to_string() }
}

fn line_value(line: u32) -> Value {
    if line == 0 { Value::Missing } else { Value::Number(line.into()) }
}

/// Blank for a row without weight.
fn figures(numbers: &Numbers, row: &Row) -> Vec<String> {
    let mut cells = numbers.cells(row);
    if row.weights.iter().all(|weight| weight.total == 0) {
        cells.iter_mut().for_each(String::clear);
    }
    cells
}

pub fn write_source(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let listing = source_listing(profile, query)?;
    listing.write(query, output, &[" Line", "Source"], PART_KEYS, |grid, numbers, part| {
        for row in &listing.table.rows[part] {
            let (line, text) = (text_of(&row.keys[3]), text_of(&row.keys[4]));
            grid.push(figures(numbers, row), vec![format!("{line:>5}"), text.replace('\t', "    ")]);
        }
    })
}

pub fn write_assembly(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let mut listing = assembly_listing(profile, query)?;
    let mut blocks = listing.blocks();
    blocks.iter_mut().for_each(|block| block.is_folded &= query.limit.is_none());
    if output.format == Format::Text && blocks.iter().any(|block| block.is_folded) {
        listing.notes.push("--limit 0 unfolds the cold blocks.".to_owned());
    }
    listing.write(
        query,
        output,
        &["Address", "Instruction", "Source"],
        PART_KEYS - 1,
        |grid, numbers, part| {
            listing.fill_assembly(grid, numbers, part, &blocks);
        },
    )
}
