//! `-report`: VTune's tables, filled from the one Query.

mod flat;
mod stacks;

use std::collections::HashMap;
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use farprof_profile::{Filter, Key, Profile, Query, Row, Table, Value, Weight};
use farprof_report::text::file_name;
use farprof_wire::Metric;

use super::grammar::{CommandLine, expand};
use super::query::{self, metric_header};
use super::sheet::{Cell, Sheet, Style};
use super::{print, refuse, results, summary};
use crate::read::{ResultOptions, failure, warn, write_output};

pub const NAMES: [&str; 6] = ["summary", "hotspots", "top-down", "callstacks", "gprof-cc", "hw-events"];
const LACKING: [&str; 5] = ["timeline", "affinity", "exec-query", "platform-power-analysis", "vectspots"];
const FUNCTION_FACTS: [&str; 3] = ["Module", "Function (Full)", "Source File"];

pub fn run(line: &CommandLine) -> Result<ExitCode> {
    let name = expand(
        &line.subject,
        NAMES.into_iter().chain(LACKING),
        &format!("there is no report `{}`", line.subject),
    )?;
    if LACKING.contains(&name) {
        return refuse(format!(
            "farprof cannot lay out VTune's {name} report\nThe nearest is `farprof report timeline --format csv`."
        ));
    }
    if ["group-by", "filter"].into_iter().any(|option| line.asks_for_choices(option)) {
        return print(&query::key_names().flat_map(|key| [key, "\n"]).collect::<String>());
    }
    for option in
        ["search-dir", "source-search-dir"].into_iter().filter(|option| line.value(option).is_some())
    {
        line.notice(&format!("-{option} changes nothing in a report: give it to -finalize first"));
    }
    let (style, output) = (style(line)?, line.value("report-output").map(Path::new));
    let open = |path| ResultOptions { results: vec![path] }.open().inspect(|profile| warn(profile));
    let profiles = results::to_read(line)?.into_iter().map(open).collect::<Result<Vec<_>>>()?;
    let merge_unnamed = farprof_profile::unnamed_code_moved(profiles.iter().copied()) && profiles.len() > 1;
    let reports = profiles.into_iter().map(|profile| {
        Ok(Report { line, profile, query: Query { merge_unnamed, ..query::of(line, profile)? } })
    });
    let reports = reports.collect::<Result<Vec<_>>>()?;

    let mut sheet = match (name, &reports[..]) {
        ("summary", [report]) => {
            if report.query.loop_mode != farprof_profile::LoopMode::FunctionOnly {
                line.notice(
                    "-loop-mode changes nothing in the summary: give it to -report hotspots or top-down",
                );
            }
            let mut issues = true;
            for knob in line.values("report-knob") {
                match knob {
                    "show-issues=true" | "show-issues=false" => issues = knob.ends_with("true"),
                    _ => line.notice(&format!(
                        "-report-knob {knob} changes nothing: the summary has only show-issues"
                    )),
                }
            }
            if line.value("show-as").is_some() {
                line.notice("-show-as changes nothing in the summary");
            }
            let summary = summary::of(report.profile, &report.query, issues)?;
            write_output(output, |out| Ok(summary.write(&style, out)?))?;
            return Ok(ExitCode::SUCCESS);
        }
        ("hw-events", [report, ..]) if !query::is_events(report.profile) => {
            return refuse(
                "this result has no event counts\nCollect with -collect-with runsa -knob event-config=EVENT,...",
            );
        }
        ("hotspots" | "hw-events", [report]) if line.value("source-object").is_some() => report.listing()?,
        ("hotspots" | "hw-events", [report]) => report.arranged(report.flat()?)?,
        ("hotspots" | "hw-events", [first, second]) => first.arranged(flat::difference(first, second)?)?,
        ("top-down", [report]) => report.top_down()?,
        ("callstacks", [report]) => report.call_stacks()?,
        ("gprof-cc", [report]) => report.callers_and_callees()?,
        _ => {
            return refuse(
                "only -report hotspots and hw-events compare results, and only two\nUse `farprof diff` for more.",
            );
        }
    };
    if line.value("column") == Some("?") {
        return print(&(sheet.headers.join("\n") + "\n"));
    }
    if line.value("column").is_some() {
        let wanted = line.items("column").map(|part| columns(&sheet, part)).collect::<Result<Vec<_>>>()?;
        sheet.keep_columns(&wanted.concat());
    }
    write_output(output, |out| Ok(sheet.write(&style, &[], out)?))?;
    Ok(ExitCode::SUCCESS)
}

fn style(line: &CommandLine) -> Result<Style> {
    let delimiter = match line.value("csv-delimiter").unwrap_or("tab") {
        "comma" => ',',
        "semicolon" => ';',
        "colon" => ':',
        "tab" | "\\t" => '\t',
        other => match other.parse() {
            Ok(character) if !matches!(character, '"' | '\n' | '\r') => character,
            _ => {
                return refuse(format!(
                    "`{other}` is no delimiter\nGive one character, or comma, semicolon, colon or tab."
                ));
            }
        },
    };
    let delimiter = match &*line.value("format").unwrap_or("text").to_lowercase() {
        "text" if line.value("csv-delimiter").is_some() => {
            line.notice("-csv-delimiter changes nothing without -format csv");
            None
        }
        "text" => None,
        "csv" => Some(delimiter),
        other => {
            return refuse(format!(
                "farprof cannot honour -format={other}\nUse text or csv, or `farprof export --format html`."
            ));
        }
    };
    let width = if delimiter.is_none() { line.number("report-width")? } else { None };
    Ok(Style { delimiter, width: width.filter(|width| *width > 0) })
}

fn columns(sheet: &Sheet, part: &str) -> Result<Vec<usize>> {
    match sheet.matching(part) {
        found if found.is_empty() => {
            refuse(format!("this report has no column like `{part}`\nIt has: {}.", sheet.headers.join(", ")))
        }
        found => Ok(found),
    }
}

struct Report<'a> {
    line: &'a CommandLine,
    profile: &'a Profile,
    query: Query,
}

/// The base name of the file that most of each function's weight is in.
struct SourceFiles(HashMap<(Value, Value), String>);

impl SourceFiles {
    /// The cells of [`FUNCTION_FACTS`].
    fn facts(&self, function: &Value, module: &Value) -> [Cell; 3] {
        let file = self.0.get(&(function.clone(), module.clone()));
        [module.into(), function.into(), Cell::text(file.map_or("[Unknown]", String::as_str))]
    }
}

fn headers<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<String> {
    names.into_iter().map(str::to_owned).collect()
}

impl Report<'_> {
    fn source_files(&self) -> Result<SourceFiles> {
        let query = Query { sort: Some("total:asc".to_owned()), ..self.query.clone() };
        let table = self
            .profile
            .table_by(&query, vec![Key::Function, Key::Module, Key::SourceFile])
            .map_err(failure)?;
        let files = table.rows.into_iter().filter_map(|row| match <[Value; 3]>::try_from(row.keys) {
            Ok([function, module, Value::Text(path)]) => {
                Some(((function, module), file_name(&path).to_owned()))
            }
            _ => None,
        });
        Ok(SourceFiles(files.collect()))
    }

    fn as_percent(&self) -> bool {
        self.line.value("show-as").is_some_and(|how| how.starts_with('p'))
    }

    fn metric_headers(&self, metrics: &[Metric]) -> Vec<String> {
        let ending = if self.as_percent() { "(%)" } else { "" };
        metrics.iter().map(|metric| metric_header(&metric.name, self.profile) + ending).collect()
    }

    fn amounts(&self, table: &Table, weights: &[Weight], pick: fn(&Weight) -> u64) -> Vec<Cell> {
        let cell = |((metric, total), weight): ((&Metric, &u64), &Weight)| match self.as_percent() {
            true => Cell::percent(pick(weight), *total),
            false => Cell::of(metric.unit, weight, pick(weight)),
        };
        table.metrics.iter().zip(&table.totals).zip(weights).map(cell).collect()
    }

    /// The rows that have weight of their own. VTune's filter on a function looks at the leaf alone.
    fn own_rows(&self, keys: Vec<Key>) -> Result<Table> {
        let place = keys.iter().position(|key| *key == Key::Function);
        let mut query = self.query.clone();
        query.metrics.extend(query::span_metrics(&keys, self.profile));
        let on_leaf: Vec<Filter> =
            query.filters.extract_if(.., |filter| filter.key == Key::Function).collect();
        if place.is_none() && !on_leaf.is_empty() {
            return refuse(
                "farprof filters by function only in a report by function\nAdd `function` to -group-by.",
            );
        }
        let mut table = self.profile.table_by(&query, keys).map_err(failure)?;
        let passes = |row: &Row| {
            let name = place.map(|place| row.keys[place].to_string()).unwrap_or_default();
            let any = |negated| {
                on_leaf.iter().any(|filter| {
                    filter.negated == negated && farprof_demangle::pattern::matches(&filter.value, &name)
                })
            };
            (any(false) || on_leaf.iter().all(|filter| filter.negated)) && !any(true)
        };
        table.rows.retain(|row| row.weights.iter().any(|weight| weight.own > 0) && passes(row));
        Ok(table)
    }

    fn limit(&self) -> Result<Option<usize>> {
        Ok(self.line.number("limit")?.filter(|limit| *limit > 0))
    }
}
