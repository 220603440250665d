//! A table, laid out as VTune lays out text and CSV.

use std::cmp::Ordering;
use std::io::{self, Write};

use farprof_profile::{Trust, Value, Weight};
use farprof_report::text::{for_spreadsheet, printable, shorten};
use farprof_report::units::count;
use farprof_wire::Unit;

#[derive(Debug, Clone, PartialEq)]
pub enum Cell {
    /// With its depth in a tree.
    Text(usize, String),
    /// A number that is a name, such as a pid or a line.
    Label(u64),
    Amount(Unit, i128),
    /// An amount that is only a lower bound.
    AtLeast(Unit, i128),
    Percent(f64),
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Style {
    /// `None` for text.
    pub delimiter: Option<char>,
    pub width: Option<usize>,
}

impl Cell {
    pub fn text(text: impl Into<String>) -> Self {
        Self::Text(0, text.into())
    }

    pub fn percent(part: u64, whole: u64) -> Self {
        Self::Percent(100.0 * part as f64 / whole.max(1) as f64)
    }

    /// `amount` is the weight's own or total figure.
    pub fn of(unit: Unit, weight: &Weight, amount: u64) -> Self {
        match weight.trust {
            Trust::Uncounted => Self::text(""),
            Trust::LowerBound => Self::AtLeast(unit, amount.into()),
            Trust::Plain | Trust::Estimate { .. } => Self::Amount(unit, amount.into()),
        }
    }

    pub fn number(&self) -> Option<f64> {
        match *self {
            Self::Text(..) => None,
            Self::Label(number) => Some(number as f64),
            Self::Amount(_, amount) | Self::AtLeast(_, amount) => Some(amount as f64),
            Self::Percent(percent) => Some(percent),
        }
    }

    pub fn compare(&self, other: &Self) -> Ordering {
        match (self, other) {
            (Self::Text(_, own), Self::Text(_, other)) => own.cmp(other),
            _ => self.number().partial_cmp(&other.number()).unwrap_or(Ordering::Equal),
        }
    }

    pub fn shown(&self) -> String {
        match *self {
            Self::Text(depth, ref text) => format!("{:depth$}{}", "", printable(text)),
            Self::Label(number) => number.to_string(),
            Self::Amount(unit, amount @ ..0) => format!("-{}", Self::Amount(unit, -amount).shown()),
            Self::Amount(Unit::Nanoseconds, 0) => "0s".to_owned(),
            Self::Amount(Unit::Nanoseconds, time) => format!("{:.3}s", time as f64 / 1e9),
            Self::Amount(Unit::Count, number) => count(number as u64),
            Self::Amount(Unit::Bytes, bytes) => {
                let power = (bytes.max(1).ilog10() / 3).min(4);
                format!(
                    "{:.1} {}",
                    bytes as f64 / 1000f64.powi(power as i32),
                    ["B", "KB", "MB", "GB", "TB"][power as usize]
                )
            }
            Self::AtLeast(unit, amount) => format!(">={}", Self::Amount(unit, amount).shown()),
            Self::Percent(percent) => format!("{percent:.1}%"),
        }
    }

    /// Indentation goes before the quote, where the flame graph tools look for it.
    pub fn as_field(&self, delimiter: char) -> String {
        let (depth, field) = match *self {
            Self::Text(depth, ref text) => (depth, for_spreadsheet(text)),
            Self::Label(number) => (0, number.to_string()),
            Self::Amount(Unit::Nanoseconds, 0) => (0, "0.0".to_owned()),
            Self::Amount(Unit::Nanoseconds, time) => (0, format!("{:.6}", time as f64 / 1e9)),
            Self::Amount(_, amount) => (0, amount.to_string()),
            Self::AtLeast(_, amount) => (0, format!(">={amount}")),
            Self::Percent(percent) => (0, format!("{percent:.6}")),
        };
        let needs_quotes = field.contains([delimiter, '"']) || field.starts_with(' ');
        let field = if needs_quotes { format!("\"{}\"", field.replace('"', "\"\"")) } else { field };
        format!("{:depth$}{field}", "")
    }
}

impl From<&Value> for Cell {
    fn from(value: &Value) -> Self {
        match value {
            Value::Number(number) => Self::Label(*number),
            Value::Text(text) => Self::text(text),
            Value::Missing => Self::text("[Unknown]"),
        }
    }
}

#[derive(Debug, Clone, Default)]
pub struct Sheet {
    pub headers: Vec<String>,
    /// How many of the first columns name a row, and so always stay.
    pub key_columns: usize,
    pub rows: Vec<Vec<Cell>>,
}

impl Sheet {
    /// The columns whose names hold `part`. A flat report's metrics answer to `:Self` too.
    pub fn matching(&self, part: &str) -> Vec<usize> {
        let part = part.to_lowercase();
        let holds = |header: &String| format!("{}:self", header.to_lowercase()).contains(&part);
        let in_tree = |header: &String| header.ends_with(":Total") || header.ends_with(":Self");
        let matches = |header: &String| {
            if in_tree(header) { header.to_lowercase().contains(&part) } else { holds(header) }
        };
        (0..self.headers.len()).filter(|column| matches(&self.headers[*column])).collect()
    }

    pub fn keep_columns(&mut self, wanted: &[usize]) {
        let kept: Vec<_> = (0..self.headers.len())
            .filter(|column| *column < self.key_columns || wanted.contains(column))
            .collect();
        self.headers = kept.iter().map(|column| self.headers[*column].clone()).collect();
        for row in &mut self.rows {
            *row = kept.iter().map(|column| row[*column].clone()).collect();
        }
    }

    /// In CSV, each line starts with the fields of `before`.
    pub fn write(&self, style: &Style, before: &[Cell], out: &mut dyn Write) -> io::Result<()> {
        let headers: Vec<_> = self.headers.iter().map(Cell::text).collect();
        let Some(delimiter) = style.delimiter else { return self.write_text(&headers, style.width, out) };
        [&headers]
            .into_iter()
            .chain(&self.rows)
            .try_for_each(|row| write_fields(before.iter().chain(row), delimiter, out))
    }

    fn write_text(&self, headers: &[Cell], limit: Option<usize>, out: &mut dyn Write) -> io::Result<()> {
        let rows = || [headers].into_iter().chain(self.rows.iter().map(Vec::as_slice));
        let columns = 0..headers.len();
        let is_numeric: Vec<_> =
            columns.clone().map(|column| rows().any(|row| row[column].number().is_some())).collect();
        let mut widths: Vec<_> = columns
            .clone()
            .map(|column| rows().map(|row| row[column].shown().chars().count()).max().unwrap_or(0))
            .collect();
        // Names give way, the widest first. Numbers never do.
        while limit.is_some_and(|limit| widths.iter().map(|width| width + 2).sum::<usize>() > limit + 2) {
            let names = columns
                .clone()
                .filter(|column| !is_numeric[*column] && widths[*column] > self.headers[*column].len());
            let Some(widest) = names.max_by_key(|column| widths[*column]) else { break };
            widths[widest] -= 1;
        }
        let dashes: Vec<_> = widths.iter().map(|width| Cell::text("-".repeat(*width))).collect();
        for row in rows().take(1).chain([&dashes[..]]).chain(rows().skip(1)) {
            let cells = columns.clone().map(|column| match (row[column].shown(), widths[column]) {
                (text, width) if is_numeric[column] => format!("{text:>width$}"),
                (text, width) if text.chars().count() > width => format!("{:width$}", shorten(&text, width)),
                (text, width) => format!("{text:width$}"),
            });
            writeln!(out, "{}", cells.collect::<Vec<_>>().join("  "))?;
        }
        Ok(())
    }
}

pub fn write_fields<'a>(
    cells: impl IntoIterator<Item = &'a Cell>,
    delimiter: char,
    out: &mut dyn Write,
) -> io::Result<()> {
    let fields: Vec<_> = cells.into_iter().map(|cell| cell.as_field(delimiter)).collect();
    writeln!(out, "{}", fields.join(&delimiter.to_string()))
}
