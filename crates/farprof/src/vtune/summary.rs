//! The summary in VTune's layout: nested figures, with tables between them.

use std::io::{self, Write};

use anyhow::Result;
use farprof_profile::{Key, Profile, Query, Source, Summary as Facts, Table, Trust, Weight, rfc3339};
use farprof_report::text::{printable, quoted};
use farprof_report::units::quantity;
use farprof_report::{describe_losses, describe_stacks, notes};
use farprof_wire::access::ACCESS_TIME;
use farprof_wire::io::{IO_BYTES, IO_COUNT, IO_OBJECT, IO_OP, IO_TIME};
use farprof_wire::memory::{ALLOC_COUNT, LEAKED_BYTES, PEAK_BYTES};
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::system::{INTERRUPT, INTERRUPT_COUNT, INTERRUPT_TIME};
use farprof_wire::threading::{
    FRAME, FRAME_COUNT, FRAME_TIME, TASK, TASK_COUNT, TASK_TIME, WAIT_COUNT, WAIT_KIND, WAIT_OBJECT,
    WAIT_TIME,
};
use farprof_wire::{Metric, Unit};

use super::query::{key, metric_header, metrics};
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

/// Every figure comes from [`Profile::summary`], as those of farprof's own layout do.
pub fn of(profile: &Profile, query: &Query, with_issues: bool) -> Result<Summary> {
    let mut summary = Summary::default();
    // All metrics are asked for, since a thread that has any of them counts.
    let own = profile.summary(&Query { metrics: Vec::new(), ..query.clone() }).map_err(failure)?;
    summary.figure(0, "Elapsed Time", Cell::Amount(Unit::Nanoseconds, own.window.length().into()));
    if !profile.metrics.is_empty() {
        for name in metrics(profile).into_iter().filter(|name| !profile.is_node(name)) {
            let mut totals = own.metrics.iter().zip(&own.total_weights);
            let Some((metric, total)) = totals.find(|(metric, _)| metric.name == name) else { continue };
            let value = match total.trust {
                Trust::Uncounted => Cell::text("N/A"),
                _ => Cell::of(metric.unit, total, total.total),
            };
            let header = metric_header(&name, profile);
            match header.strip_prefix("CPU Time:") {
                Some(part) => summary.figure(2, part, value),
                None => summary.figure(1, &header, value),
            }
        }
        summary.figure(1, "Total Thread Count", Cell::Amount(Unit::Count, own.threads.into()));
        summary.figure(1, "Paused Time", Cell::Amount(Unit::Nanoseconds, own.paused.into()));
    }
    for counter in profile.sources.iter().flat_map(|source| &source.counters) {
        let value = match &counter.value {
            Ok(value) => format!("{value:.3} {}", counter.unit),
            Err(why) => format!("N/A ({why})"),
        };
        summary.figure(1, &counter.name, Cell::text(value.trim_end()));
    }
    for pipeline in profile.pipelines(query, &[]).map_err(failure)? {
        for (node, figure) in pipeline.tree.nodes.iter().zip(&pipeline.whole.figures) {
            summary.figure(
                node.level.into(),
                &node.name,
                Cell::text(farprof_report::describe_figure(node, *figure)),
            );
        }
        let advice = farprof_report::describe_bottleneck(&pipeline).filter(|_| with_issues);
        summary.0.extend(advice.map(|(finding, remedy)| Item::Advice(format!("{finding} {remedy}"))));
    }
    if with_issues {
        let mut issues = own.warnings.clone();
        if own.stacks.whole < own.stacks.stated() {
            issues.push(format!(
                "Stacks: {}. Those that are cut start at [cut stack].",
                describe_stacks(&own.stacks)
            ));
        }
        if profile.has_accesses() {
            let data = farprof_report::Data::with_shared_lines(
                profile,
                &Query { metrics: Vec::new(), ..query.clone() },
            )?;
            let unit = data.objects.metrics[0].unit;
            issues.extend(data.shared.iter().map(|shared| farprof_report::describe_sharing(shared, unit)));
        }
        issues.extend([notes(&own, true), notes(&own, false)].concat());
        issues.extend(Some(describe_losses(profile, &own)).filter(|losses| !losses.is_empty()));
        summary.0.extend(issues.into_iter().map(Item::Advice));
    }
    let hpc = profile.hpc(query).map_err(failure)?;
    hpc.iter().for_each(|hpc| summary.hpc(hpc, with_issues));
    summary.regions(profile, query)?;
    summary.top_tables(profile, query, &own)?;
    for (index, source) in profile.sources.iter().enumerate() {
        let parts = profile.parts.iter().filter(|part| part.source == index);
        summary.platform(source, parts.map(|part| profile.files[part.file].size()).sum());
    }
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

    fn hpc(&mut self, hpc: &farprof_profile::Hpc, with_issues: bool) {
        let time = |time: u64| Cell::Amount(Unit::Nanoseconds, time.into());
        let table = |title, headers: &[&str], rows: Vec<Vec<Cell>>| {
            let headers = headers.iter().map(|header| header.to_string()).collect();
            Item::Table { title, sheet: Sheet { headers, rows, ..Sheet::default() } }
        };
        let mut tables = Vec::new();
        if let Some(openmp) = &hpc.openmp {
            self.figure(1, "Serial Time (outside parallel regions)", time(openmp.serial_time));
            let serial = openmp.serial_functions.iter().take(TOP_ROWS);
            let serial = serial.map(|own| vec![Cell::text(&own.function), time(own.time)]).collect();
            tables.push(table(
                "Top Serial Hotspots (outside parallel regions)",
                &["Function", "Serial Time"],
                serial,
            ));
            let mut regions = Vec::from_iter(&openmp.regions);
            regions.sort_by_key(|region| std::cmp::Reverse(region.saving));
            let rows = regions.into_iter().take(TOP_ROWS).map(|region| {
                let gain = Cell::percent(region.saving, openmp.elapsed);
                vec![Cell::text(&region.region), time(region.saving), gain, time(region.elapsed)]
            });
            let headers = ["OpenMP Region", "OpenMP Potential Gain", "(%)", "OpenMP Region Time"];
            tables.push(table("Top OpenMP Regions by Potential Gain", &headers, rows.collect()));
        }
        if let Some(mpi) = &hpc.mpi {
            let rows = mpi.calls.iter().take(TOP_ROWS).map(|call| {
                let caller = call.caller.as_ref().map_or("[Unknown]", |caller| &caller.function);
                vec![Cell::text(&call.call), Cell::text(caller), time(call.mpi_time)]
            });
            tables.push(table("Top MPI Calls", &["Function", "Caller", "MPI Time"], rows.collect()));
        }
        let findings = farprof_report::hpc_findings(hpc).into_iter().filter(|_| with_issues);
        self.0.extend(findings.map(|(label, text)| Item::Advice(format!("{label}: {text}"))).chain(tables));
    }

    /// The figures of spans and of polls.
    fn regions(&mut self, profile: &Profile, query: &Query) -> Result<()> {
        for queue in profile.polls(query).map_err(failure)? {
            let name = format!("Empty Polls of Rx Queue {}", queue.rx_queue);
            self.figure(1, &name, Cell::Percent(100.0 * queue.empty_share));
        }
        if !profile.has_spans() {
            return Ok(());
        }
        // VTune's seconds would show most spans as zero.
        let time = |nanoseconds: u64| Cell::text(quantity(Unit::Nanoseconds, nanoseconds));
        let latencies = profile.latencies(query).map_err(failure)?;
        let all_causes = profile.slow_causes(query, &latencies).map_err(failure)?;
        let sheet = |headers: &[&str]| Sheet {
            headers: headers.iter().map(|header| header.to_string()).collect(),
            ..Sheet::default()
        };
        let mut regions = sheet(&["Code Region Of Interest", "Instance Count", "P50", "P90", "P99", "Max"]);
        let mut anomalies = sheet(&["Function", "State", "Extra Time"]);
        for (latency, causes) in latencies.iter().zip(all_causes) {
            let times = [latency.p50, latency.p90, latency.p99, latency.max]
                .map(|own| own.map_or(Cell::text("N/A"), time));
            let name_and_count = [Cell::text(&latency.span), Cell::Amount(Unit::Count, latency.count.into())];
            regions.rows.push(name_and_count.into_iter().chain(times).collect());
            for cause in causes.iter().take(TOP_ROWS) {
                let function = cause.stack.get(cause.site).map_or("[Others]", |frame| &frame.function);
                anomalies.rows.push(vec![
                    Cell::text(function),
                    Cell::text(&cause.state),
                    time(cause.extra_time),
                ]);
            }
        }
        self.0.push(Item::Table { title: "Code Regions Of Interest", sheet: regions });
        self.0.push(Item::Table { title: "Top Causes of Slow Instances", sheet: anomalies });
        Ok(())
    }

    fn top_tables(&mut self, profile: &Profile, query: &Query, facts: &Facts) -> Result<()> {
        let table = |metrics: &[&str], keys: &[Key]| {
            let present = metrics.iter().all(|name| profile.metric(name).is_some());
            let query = Query {
                metrics: metrics.iter().map(|name| name.to_string()).collect(),
                limit: Some(TOP_ROWS),
                ..query.clone()
            };
            present.then(|| profile.table_by(&query, keys.to_vec()).map_err(failure)).transpose()
        };
        let by_function = [Key::Function, Key::Module];
        if let Some(table) = &table(&[CPU_TIME], &by_function)? {
            let headers = ["Function", "Module", "CPU Time", "% of CPU Time(%)"];
            self.top("Top Hotspots", &headers, table, facts, |keys, own| {
                [keys, own[..1].into(), vec![share(&own[0], table)]].concat()
            });
        }
        if let Some(table) = table(&[PEAK_BYTES, LEAKED_BYTES, ALLOC_COUNT], &by_function)? {
            let headers =
                ["Function", "Memory Consumption", "Allocation/Deallocation Delta", "Allocations", "Module"];
            self.top("Top Memory-Consuming Functions", &headers, &table, facts, |keys, own| {
                [&keys[..1], &own, &keys[1..]].concat()
            });
        }
        let by_label: [(_, &[_], &[_]); 3] = [
            ("Top Memory Objects", &["memory-object", "memory-field"], &[ACCESS_TIME]),
            ("Top I/O Objects", &[IO_OBJECT, IO_OP], &[IO_BYTES, IO_COUNT, IO_TIME]),
            ("Top Interrupts", &[INTERRUPT, "cpuid"], &[INTERRUPT_TIME, INTERRUPT_COUNT]),
        ];
        for (title, names, metrics) in by_label {
            let (mut headers, keys): (Vec<_>, Vec<Key>) = names
                .iter()
                .map(|name| key(name).map(|key| (key.1.to_owned(), key.2)))
                .collect::<Result<_>>()?;
            if !profile.keys().contains(&keys[0].name()) {
                continue;
            }
            headers.extend(metrics.iter().map(|metric| metric_header(metric, profile)));
            if let Some(table) = table(metrics, &keys)? {
                let headers: Vec<_> = headers.iter().map(String::as_str).collect();
                self.top(title, &headers, &table, facts, |keys, own| [keys, own].concat());
            }
        }
        let spans = [
            (
                "Top Tasks",
                TASK,
                [TASK_TIME, TASK_COUNT],
                ["Task Type", "Task Time", "Task Count", "Average Task Time"],
            ),
            (
                "Top Frames",
                FRAME,
                [FRAME_TIME, FRAME_COUNT],
                ["Frame Domain", "Frame Time", "Frame Count", "Average Frame Time"],
            ),
        ];
        for (title, key, metrics, headers) in spans {
            if let Some(table) = table(&metrics, &[Key::named(key)])? {
                self.top(title, &headers, &table, facts, |keys, own| {
                    let [time, count] = [0, 1].map(|place| own[place].number().unwrap_or(0.0));
                    let mean = Cell::Amount(Unit::Nanoseconds, (time / count.max(1.0)) as i128);
                    [&keys[..1], &own, &[mean]].concat()
                });
            }
        }
        let keys = [WAIT_KIND, WAIT_OBJECT].into_iter().filter(|key| profile.keys().contains(key));
        if profile.has_waits()
            && !profile.has_hpc()
            && profile.keys().contains(&WAIT_KIND)
            && let Some(table) = table(&[WAIT_TIME, WAIT_COUNT], &Vec::from_iter(keys.map(Key::named)))?
        {
            let (busy, cpus) = profile.concurrency(query).map_err(failure)?.mean_busy_cpus();
            let utilization =
                format!("{:.1}% ({busy:.3} out of {cpus} logical CPUs)", 100.0 * busy / cpus.max(1) as f64);
            self.figure(0, "Effective CPU Utilization", Cell::text(utilization));
            let headers = ["Sync Object", "Wait Time", "(% from Object Wait Time)(%)", "Wait Count"];
            self.top("Top Waiting Objects", &headers, &table, facts, |keys, own| {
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
        own: &Facts,
        arrange: impl Fn(Vec<Cell>, Vec<Cell>) -> Vec<Cell>,
    ) {
        let amounts = |weights: &[Weight]| {
            let each = table.metrics.iter().zip(weights);
            each.map(|(metric, weight)| Cell::of(metric.unit, weight, weight.own)).collect()
        };
        let mut sheet =
            Sheet { headers: headers.iter().map(|header| header.to_string()).collect(), ..Sheet::default() };
        let total_of = |metric: &Metric| {
            let place = own.metrics.iter().position(|known| known == metric);
            place.map_or(Weight::default(), |place| own.total_weights[place])
        };
        let mut rest: Vec<_> = table.metrics.iter().map(total_of).collect();
        for row in table.rows.iter().filter(|row| row.weights[0].own > 0) {
            for (rest, weight) in rest.iter_mut().zip(&row.weights) {
                rest.own = rest.own.saturating_sub(weight.own);
            }
            sheet.rows.push(arrange(row.keys.iter().map(Cell::from).collect(), amounts(&row.weights)));
        }
        if rest.iter().any(|rest| rest.own > 0) {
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
