//! A function's source or assembly, with the weight of each line or instruction. Both come from
//! the result alone.

mod assembly;
mod disassemble;
mod source;

use farprof_profile::{Key, Profile, Query, Row, Table, Value};
use serde::Serialize;
use serde_json::json;

pub use self::assembly::assembly_listing;
pub use self::source::source_listing;
use crate::tables::{Numbers, introduce, say_omitted};
use crate::text::{Grid, file_name};
use crate::{Columns, Format, Output, Result, metric_facts, row_cells};

/// The first keys of a listing say which part of it a row is in.
const PART_KEYS: usize = 3;

const CHOOSE_ONE: &str = "Choose one with --filter host=NAME, --filter pid=N or a single -r.";

#[derive(Debug, Clone, PartialEq, Serialize)]
pub struct Listing {
    /// The function that was asked for, or else the hottest.
    pub function: String,
    /// In the order of the code, unless the query sorts or limits it. Its keys are `function`,
    /// `module`, `source-file`, `line` and `text`, then `doubt` for source, or `address` and
    /// `inlined` for assembly.
    pub table: Table,
    /// What is missing or doubtful, and what to do about it.
    pub notes: Vec<String>,
}

impl Listing {
    fn new(query: &Query, mut table: Table, more_keys: &[&str], mut notes: Vec<String>) -> Result<Self> {
        let names = ["function", "module", "source-file", "line", "text"].iter().chain(more_keys);
        table.keys = names.map(|name| Key::named(name)).collect();
        if query.sort.is_some() || query.limit.is_some_and(|limit| (1..table.rows.len()).contains(&limit)) {
            table.arrange_by_total(query)?;
        }
        let mut seen = std::collections::HashSet::new();
        notes.retain(|note| seen.insert(note.clone()));
        Ok(Self { function: query.function.clone().unwrap_or_default(), table, notes })
    }

    /// `columns` gives the headings of the text's last columns, and `cells` a row's.
    fn write(
        &self,
        query: &Query,
        output: &mut Output,
        columns: &[&str],
        part: usize,
        cells: impl Fn(&Row) -> Vec<String>,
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
        let numbers = Numbers::new(metrics, totals[0], true);
        for rows in rows.chunk_by(|a, b| a.keys[..part] == b.keys[..part]) {
            let known = rows[0].keys[..part].iter().filter(|key| **key != Value::Missing);
            writeln!(output.out)?;
            output.heading(&Vec::from_iter(known.map(Value::to_string)).join("  "))?;
            let mut grid =
                Grid::new(numbers.headings(), columns.iter().map(|name| (*name).to_owned()).collect());
            for row in rows {
                let mut numbers = numbers.cells(row);
                if row.weights.iter().all(|weight| weight.total == 0) {
                    numbers.iter_mut().for_each(String::clear);
                }
                grid.push(numbers, cells(row));
            }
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

pub fn write_source(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let cells = |row: &Row| {
        vec![format!("{:>5}", text_of(&row.keys[3])), text_of(&row.keys[4]).replace('\t', "    ")]
    };
    source_listing(profile, query)?.write(query, output, &[" Line", "Source"], PART_KEYS, cells)
}

pub fn write_assembly(profile: &Profile, query: &Query, output: &mut Output) -> Result<()> {
    let cells = |row: &Row| {
        let [file, line, text, address, inlined] = [2, 3, 4, 5, 6].map(|key| text_of(&row.keys[key]));
        let mut place = if line.is_empty() { line } else { format!("{}:{line}", file_name(&file)) };
        if !inlined.is_empty() {
            place += &format!(", in {inlined}");
        }
        vec![address, text, place]
    };
    assembly_listing(profile, query)?.write(
        query,
        output,
        &["Address", "Instruction", "Source"],
        PART_KEYS - 1,
        cells,
    )
}
