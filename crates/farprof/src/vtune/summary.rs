//! The summary in VTune's layout: nested figures, with tables between them.

use std::io::{self, Write};

use anyhow::Result;
use farprof_profile::{Key, Profile, Query, Source, Table, rfc3339};
use farprof_report::text::{printable, quoted};
use farprof_report::units::{count, percent};
use farprof_wire::{Role, Unit};

use super::query::{metric_header, metrics};
use super::sheet::{Cell, Sheet, Style, write_fields};
use crate::read::failure;

const TOP_ROWS: usize = 5;

enum Item {
    Figure { level: usize, name: String, value: Cell },
    Table { title: &'static str, sheet: Sheet },
    Advice(String),
}

#[derive(Default)]
pub struct Summary(Vec<Item>);

pub fn of(profile: &Profile, query: &Query, with_issues: bool) -> Result<Summary> {
    let mut summary = Summary::default();
    let elapsed = profile.window(query).map_err(failure)?.length();
    summary.figure(0, "Elapsed Time", Cell::Amount(Unit::Nanoseconds, elapsed.into()));
    let mut issues = profile.warnings();
    if !profile.metrics.is_empty() {
        let query = Query { metrics: metrics(profile), ..query.clone() };
        let own = profile.summary(&query).map_err(failure)?;
        for (metric, total) in own.metrics.iter().zip(&own.totals) {
            let is_uncounted = metric.role == Role::Sparse && *total == 0;
            let value =
                if is_uncounted { Cell::text("N/A") } else { Cell::Amount(metric.unit, (*total).into()) };
            summary.figure(1, &metric_header(&metric.name, profile), value);
        }
        if own.stacks.whole < own.stacks.stated() {
            issues.push(format!(
                "{} of stacks are whole. The rest start at [cut stack].",
                percent(own.stacks.whole, own.stacks.stated())
            ));
        }
        let sum = |figure: &dyn Fn(&Source) -> u64| profile.sources.iter().map(figure).sum::<u64>().into();
        summary.figure(
            1,
            "Total Thread Count",
            Cell::Amount(Unit::Count, sum(&|source| source.thread_count() as u64)),
        );
        summary.figure(
            1,
            "Paused Time",
            Cell::Amount(Unit::Nanoseconds, sum(&|source| source.paused_time(profile.extent.end))),
        );
    }
    for source in &profile.sources {
        for counter in &source.counters {
            let value = counter
                .value
                .as_ref()
                .map_or_else(|why| format!("N/A ({why})"), |value| format!("{value:.3} {}", counter.unit));
            summary.figure(1, &counter.name, Cell::text(value.trim_end()));
        }
        issues.extend(source.notes.iter().map(|note| note.text.clone()));
        let lost: u64 = source.losses.values().sum();
        issues.extend(
            (lost > 0)
                .then(|| format!("{} samples were lost. `farprof report summary` says why.", count(lost))),
        );
    }
    summary.0.extend(issues.into_iter().filter(|_| with_issues).map(Item::Advice));
    summary.top_tables(profile, query, elapsed)?;
    profile.sources.iter().for_each(|source| summary.platform(source, profile.files[source.file].size()));
    if let Some(advice) = farprof_report::advice(&profile.sources) {
        summary.figure(0, "Recommendations", Cell::text(""));
        summary.figure(1, &advice.command, Cell::text(advice.reason));
    }
    Ok(summary)
}

impl Summary {
    fn figure(&mut self, level: usize, name: &str, value: Cell) {
        self.0.push(Item::Figure { level, name: name.to_owned(), value });
    }

    fn top_tables(&mut self, profile: &Profile, query: &Query, elapsed: u64) -> Result<()> {
        let table = |metrics: &[&str], keys: &[Key]| {
            let present =
                metrics.iter().all(|name| profile.metrics.iter().any(|metric| metric.name == *name));
            let query = Query {
                metrics: metrics.iter().map(|name| name.to_string()).collect(),
                limit: Some(TOP_ROWS),
                ..query.clone()
            };
            present.then(|| profile.table_by(&query, keys.to_vec()).map_err(failure)).transpose()
        };
        let by_function = [Key::Function, Key::Module];
        let cpu_time = table(&["cpu-time"], &by_function)?;
        if let Some(table) = &cpu_time {
            let headers = ["Function", "Module", "CPU Time", "% of CPU Time(%)"];
            self.top("Top Hotspots", &headers, table, |keys, own| {
                [keys, own[..1].into(), vec![share(&own[0], table)]].concat()
            });
        }
        if let Some(table) = table(&["peak-bytes", "leaked-bytes", "alloc-count"], &by_function)? {
            let headers =
                ["Function", "Memory Consumption", "Allocation/Deallocation Delta", "Allocations", "Module"];
            self.top("Top Memory-Consuming Functions", &headers, &table, |keys, own| {
                [&keys[..1], &own, &keys[1..]].concat()
            });
        }
        if let Some(table) =
            table(&["wait-time", "wait-count"], &[Key::named("wait-kind"), Key::named("wait-object")])?
        {
            let cpus: u32 = profile
                .sources
                .iter()
                .filter_map(|source| source.machine.as_ref())
                .map(|machine| machine.cpus)
                .sum();
            let busy = cpu_time.map_or(0, |table| table.totals[0]) as f64 / elapsed.max(1) as f64;
            let utilization = format!(
                "{:.1}% ({busy:.3} out of {cpus} logical CPUs)",
                100.0 * busy / f64::from(cpus.max(1))
            );
            self.figure(0, "Effective CPU Utilization", Cell::text(utilization));
            let headers = ["Sync Object", "Wait Time", "(% from Object Wait Time)(%)", "Wait Count"];
            self.top("Top Waiting Objects", &headers, &table, |keys, own| {
                let known: Vec<_> = keys
                    .iter()
                    .map(Cell::shown)
                    .filter(|key| !["[Unknown]", "N/A"].contains(&key.as_str()))
                    .collect();
                vec![Cell::text(known.join(" ")), own[0].clone(), share(&own[0], &table), own[1].clone()]
            });
        }
        Ok(())
    }

    /// `arrange` makes a row from its two keys and its own amounts. The last row is the remainder.
    fn top(
        &mut self,
        title: &'static str,
        headers: &[&str],
        table: &Table,
        arrange: impl Fn(Vec<Cell>, Vec<Cell>) -> Vec<Cell>,
    ) {
        let amounts = |own: &[u64]| {
            table
                .metrics
                .iter()
                .zip(own)
                .map(|(metric, own)| Cell::Amount(metric.unit, (*own).into()))
                .collect()
        };
        let mut sheet =
            Sheet { headers: headers.iter().map(|header| header.to_string()).collect(), ..Sheet::default() };
        let mut rest = table.totals.clone();
        for row in table.rows.iter().filter(|row| row.weights[0].own > 0) {
            let own: Vec<_> = row.weights.iter().map(|weight| weight.own).collect();
            rest.iter_mut().zip(&own).for_each(|(rest, own)| *rest = rest.saturating_sub(*own));
            sheet.rows.push(arrange(row.keys.iter().map(Cell::from).collect(), amounts(&own)));
        }
        if rest.iter().any(|rest| *rest > 0) {
            sheet.rows.push(arrange(vec![Cell::text("[Others]"), Cell::text("N/A")], amounts(&rest)));
        }
        self.0.push(Item::Table { title, sheet });
    }

    fn platform(&mut self, source: &Source, result_bytes: usize) {
        let machine = source.machine.clone().unwrap_or_default();
        let words = [&source.run.subject].into_iter().chain(&source.run.arguments);
        let time = |since_start: Option<u64>| {
            let text =
                rfc3339(source.started_unix_ns?.saturating_add(since_start?.saturating_sub(source.offset)));
            Some(format!(
                "{} {}/{}/{} UTC",
                text.get(11..19)?,
                text.get(8..10)?,
                text.get(5..7)?,
                text.get(..4)?
            ))
        };
        self.figure(0, "Collection and Platform Info", Cell::text(""));
        self.figure(
            1,
            "Application Command Line",
            Cell::text(words.map(|word| quoted(word)).collect::<Vec<_>>().join(" ")),
        );
        self.figure(1, "Operating System", Cell::text(format!("{} {}", machine.kernel, machine.os)));
        self.figure(1, "Computer Name", Cell::text(machine.hostname));
        self.figure(1, "Result Size", Cell::Amount(Unit::Bytes, result_bytes as i128));
        for (name, since_start) in [("Collection start time", Some(0)), ("Collection stop time", source.end)]
        {
            self.figure(1, name, Cell::text(time(since_start).unwrap_or_else(|| "N/A".to_owned())));
        }
        self.figure(
            1,
            "Collector Type",
            Cell::text(source.method.as_ref().map_or("N/A", |method| &method.description)),
        );
        self.figure(1, "CPU", Cell::text(""));
        self.figure(2, "Name", Cell::text(machine.cpu_model));
        self.figure(2, "Logical CPU Count", Cell::Amount(Unit::Count, machine.cpus.into()));
    }

    pub fn write(&self, style: &Style, out: &mut dyn Write) -> io::Result<()> {
        if let Some(delimiter) = style.delimiter {
            write_fields(
                &["Hierarchy Level", "Metric Name", "Metric Value"].map(Cell::text),
                delimiter,
                out,
            )?;
        }
        for item in &self.0 {
            match (item, style.delimiter) {
                (Item::Figure { level, name, value }, Some(delimiter)) => {
                    write_fields([&Cell::Label(*level as u64), &Cell::text(name), value], delimiter, out)?;
                }
                (Item::Figure { level, name, value }, None) => {
                    let value = value.shown();
                    let colon = if value.is_empty() && name != "Recommendations" { "" } else { ": " };
                    writeln!(
                        out,
                        "{}",
                        format!("{:1$}{2}{colon}{value}", "", 4 * level, printable(name)).trim_end()
                    )?;
                }
                (Item::Table { title, sheet }, Some(delimiter)) => {
                    write_fields(&[Cell::Label(0), Cell::text(*title), Cell::text("")], delimiter, out)?;
                    sheet.write(style, &[Cell::Label(1)], out)?;
                }
                (Item::Table { title, sheet }, None) => {
                    writeln!(out, "\n{title}")?;
                    sheet.write(style, &[], out)?;
                    writeln!(out)?;
                }
                (Item::Advice(text), Some(delimiter)) => {
                    write_fields(&[Cell::Label(1), Cell::text("Issue"), Cell::text(text)], delimiter, out)?
                }
                (Item::Advice(text), None) => writeln!(out, " | {}", printable(text))?,
            }
        }
        Ok(())
    }
}

fn share(amount: &Cell, table: &Table) -> Cell {
    Cell::percent(amount.number().unwrap_or(0.0) as u64, table.totals[0])
}
