//! Where a report goes, and the one layout of rows as CSV and JSON.

use std::cell::RefCell;
use std::io::{self, Write};

use farprof_profile::{Key, Query, Row, Weight};
use farprof_wire::{Metric, Role};
use serde::Serialize;
use serde_json::{Value as Json, json};

use crate::text::{for_spreadsheet, printable, wrap};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Format {
    #[default]
    Text,
    Csv,
    Json,
}

/// A part of a text report, for a reader that lays it out itself.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Block {
    Heading {
        text: String,
    },
    Paragraph {
        label: String,
        text: String,
    },
    Command {
        label: String,
        text: String,
    },
    /// The first row has the headings, and the first `numbers` columns have numbers.
    Grid {
        numbers: usize,
        rows: Vec<Vec<String>>,
    },
}

/// The headings, paragraphs, commands and tables of a text report.
pub fn blocks(write: impl FnOnce(&mut Output) -> crate::Result<()>) -> crate::Result<Vec<Block>> {
    let blocks = RefCell::default();
    write(&mut Output { blocks: Some(&blocks), ..Output::plain(&mut io::sink(), Format::Text) })?;
    Ok(blocks.into_inner())
}

pub struct Output<'a> {
    pub out: &'a mut dyn Write,
    pub format: Format,
    /// The terminal's. Without one, no name is shortened.
    pub width: Option<usize>,
    pub color: bool,
    /// Where [`blocks`] gathers a report.
    pub blocks: Option<&'a RefCell<Vec<Block>>>,
}

impl<'a> Output<'a> {
    /// For a file or a pipe.
    pub fn plain(out: &'a mut dyn Write, format: Format) -> Self {
        Self { out, format, width: None, color: false, blocks: None }
    }

    /// Whether `block` was gathered, and so needs no writing.
    pub(crate) fn gathers(&self, block: impl FnOnce() -> Block) -> bool {
        self.blocks.map(|blocks| blocks.borrow_mut().push(block())).is_some()
    }

    /// The query with a limit for text, where the user gave none. CSV and JSON hold every row.
    pub fn limited(&self, query: &Query, text_rows: usize) -> Query {
        Query { limit: query.limit.or((self.format == Format::Text).then_some(text_rows)), ..query.clone() }
    }

    pub fn heading(&mut self, line: &str) -> io::Result<()> {
        if self.gathers(|| Block::Heading { text: line.to_owned() }) {
            return Ok(());
        }
        let (bold, reset) = if self.color { ("\x1b[1m", "\x1b[0m") } else { ("", "") };
        writeln!(self.out, "{bold}{}{reset}", printable(line))
    }

    /// A paragraph, with its label in the margin.
    pub fn paragraph(&mut self, label: &str, text: &str) -> io::Result<()> {
        if text.is_empty()
            || self.gathers(|| Block::Paragraph { label: label.to_owned(), text: text.to_owned() })
        {
            return Ok(());
        }
        let margin = if label.is_empty() { 0 } else { label.chars().count().max(8) + 1 };
        let width = self.width.map_or(usize::MAX, |width| width.saturating_sub(margin));
        for (index, line) in wrap(text, width).iter().enumerate() {
            writeln!(self.out, "{:margin$}{line}", if index == 0 { label } else { "" })?;
        }
        Ok(())
    }

    /// One line however long, so that it can be copied.
    pub fn command(&mut self, label: &str, command: &str) -> io::Result<()> {
        if self.gathers(|| Block::Command { label: label.to_owned(), text: command.to_owned() }) {
            return Ok(());
        }
        writeln!(self.out, "{label:9}{}", printable(command))
    }

    pub fn json(&mut self, value: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut *self.out, value)?;
        writeln!(self.out)
    }

    /// Writes `{"rows": [...]}` with the entries of `facts` before it, or the rows alone as CSV.
    pub fn rows(
        &mut self,
        facts: Json,
        columns: &Columns,
        rows: impl IntoIterator<Item = Vec<Json>>,
    ) -> io::Result<()> {
        if self.format == Format::Csv {
            return self.csv(columns, rows);
        }
        write!(self.out, "{{")?;
        for (name, value) in facts.as_object().into_iter().flatten() {
            write!(self.out, "{}:{value},", json!(name))?;
        }
        write!(self.out, "\"rows\":[")?;
        let names: Vec<_> = columns.0.iter().map(|column| json!(column.0).to_string()).collect();
        for (index, row) in rows.into_iter().enumerate() {
            let entries: Vec<_> =
                names.iter().zip(row).map(|(name, value)| format!("{name}:{value}")).collect();
            write!(self.out, "{}\n{{{}}}", if index == 0 { "" } else { "," }, entries.join(","))?;
        }
        writeln!(self.out, "\n]}}")
    }

    fn csv(&mut self, columns: &Columns, rows: impl IntoIterator<Item = Vec<Json>>) -> io::Result<()> {
        let mut writer = csv::Writer::from_writer(&mut *self.out);
        let mut write = |cells: Vec<String>| {
            writer.write_record(cells).map_err(|error| match error.into_kind() {
                csv::ErrorKind::Io(error) => error,
                other => io::Error::other(format!("{other:?}")),
            })
        };
        let headings = columns.0.iter().flat_map(|(name, parts)| {
            let parts = parts.iter().map(|part| format!("{name}:{part}"));
            parts.clone().chain((parts.len() == 0).then(|| name.clone())).collect::<Vec<_>>()
        });
        write(headings.map(|heading| csv_cell(&json!(heading))).collect())?;
        for row in rows {
            let cells = columns.0.iter().zip(&row).flat_map(|((_, parts), value)| {
                parts.iter().map(|part| &value[part]).chain(parts.is_empty().then_some(value))
            });
            write(cells.map(csv_cell).collect())?;
        }
        writer.flush()
    }
}

fn csv_cell(value: &Json) -> String {
    match value {
        Json::Null => String::new(),
        Json::String(text) => for_spreadsheet(text),
        Json::Array(items) => items.iter().map(csv_cell).collect::<Vec<_>>().join("; "),
        other => other.to_string(),
    }
}

/// Each column's name, and its parts if its values are objects. CSV has a column `NAME:PART` for each.
#[derive(Debug, Clone, Default)]
pub struct Columns(Vec<(String, &'static [&'static str])>);

impl Columns {
    pub fn plain<'a>(mut self, names: impl IntoIterator<Item = &'a str>) -> Self {
        self.0.extend(names.into_iter().map(|name| (name.to_owned(), &[][..])));
        self
    }

    pub fn keys(self, keys: &[Key]) -> Self {
        self.plain(keys.iter().map(Key::name))
    }

    pub fn with_parts(mut self, name: &str, parts: &'static [&'static str]) -> Self {
        self.0.push((name.to_owned(), parts));
        self
    }

    /// Fill these with [`weight_cells`].
    pub fn metrics(self, metrics: &[Metric]) -> Self {
        const PARTS: &[&str] = &["self", "total", "estimate", "error", "total-error", "lower-bound"];
        metrics.iter().fold(self, |columns, metric| {
            columns.with_parts(&metric.name, if metric.role == Role::Plain { &PARTS[..2] } else { PARTS })
        })
    }
}

pub fn weight_cells(weights: &[Weight]) -> impl Iterator<Item = Json> {
    weights.iter().map(|weight| json!(weight))
}

/// The cells of [`Columns::keys`], then of [`Columns::metrics`].
pub fn row_cells(row: &Row) -> Vec<Json> {
    row.keys.iter().map(|value| json!(value)).chain(weight_cells(&row.weights)).collect()
}

/// What JSON says about its rows: each metric's unit, and its total over the selected samples.
pub fn metric_facts(metrics: &[Metric], totals: &[u64], lower_bounds: &[String]) -> Json {
    let facts = metrics.iter().zip(totals).map(|(metric, total)| {
        let unit = format!("{:?}", metric.unit).to_lowercase();
        let mut facts = json!({"name": metric.name, "unit": unit, "total": total});
        if lower_bounds.contains(&metric.name) {
            facts["lower-bound"] = json!(true);
        }
        facts
    });
    json!({"metrics": facts.collect::<Vec<_>>()})
}
