//! How fast results are read: a real one beside `perf report`, large ones, and an open one.

use std::process::{Command, Stdio};

use anyhow::Result;
use farprof_profile::{Profile, Query, TreeOptions};
use farprof_testkit::{Host, LargeResult, consumer, output};

use super::{Bench, print_table, seconds};

const READERS: [&str; 7] = [
    "report summary",
    "report hotspots",
    "report top-down",
    "report bottom-up",
    "report modules",
    "report timeline",
    "report hotspots --group-by thread",
];

const MORE_READERS: [&str; 7] = [
    "report hotspots --group-by source-line",
    "report hotspots --group-by thread,function --limit 100",
    "report hotspots --filter thread=worker-1* --time-filter 5:",
    "report callers --function *InterproceduralAnalysis_7::*",
    "diff large.farprof large.farprof",
    "export --format pprof -o out",
    "export --format html -o out",
];

/// The wall time and the peak resident megabytes of a command, whose output is thrown away.
pub fn measure(bench: &Bench, command: &Command) -> [f64; 2] {
    bench.medians(|| {
        let mut timed = Command::new("time");
        timed.args(["-f", "%M"]).arg(command.get_program()).args(command.get_args());
        timed.current_dir(command.get_current_dir().unwrap()).stdout(Stdio::null());
        let mut ended = None;
        let wall = seconds(|| ended = timed.output().ok());
        let ended =
            ended.filter(|ended| ended.status.success()).unwrap_or_else(|| panic!("{timed:?} failed"));
        let kilobytes = String::from_utf8_lossy(&ended.stderr).lines().last().unwrap().parse::<f64>();
        [wall, kilobytes.unwrap() / 1e3]
    })
}

fn cell([wall, megabytes]: [f64; 2]) -> String {
    format!("{:.0} ms, {megabytes:.0} MB", wall * 1e3)
}

const COMPILE: [&str; 5] = ["--", "rustc", "-O", "--edition=2021", "generics.rs"];

fn perf(host: &Host, arguments: &str) -> Command {
    let mut perf = Command::new("perf");
    perf.args(arguments.split(' ')).current_dir(host.directory());
    perf
}

/// A directory with perf's recording of one pass of the compiler.
fn recorded_by_perf(bench: &Bench) -> Result<Host> {
    let host = bench.host();
    std::fs::write(host.directory().join("generics.rs"), include_str!("../../workloads/generics.rs"))?;
    output(perf(&host, "record -N --no-bpf-event -F 999 --call-graph dwarf -o perf.data").args(COMPILE));
    Ok(host)
}

/// One pass of the compiler, recorded by each profiler.
pub fn run_beside_perf(bench: &Bench) -> Result<()> {
    let host = recorded_by_perf(bench)?;
    host.run(&[&["collect"], &COMPILE[..]].concat()).success();
    let yardstick = measure(bench, &perf(&host, "report -i perf.data --stdio --no-inline"));
    let mut rows = vec![["perf report --stdio --no-inline".to_owned(), cell(yardstick), "1".to_owned()]];
    rows.extend(READERS.map(|reader| {
        let figures = measure(bench, &host.command(&Vec::from_iter(reader.split(' '))));
        [format!("farprof {reader}"), cell(figures), format!("{:.3}", figures[0] / yardstick[0])]
    }));
    print_table(["", "Time and memory", "Of perf's time"], &rows);
    Ok(())
}

fn beside(peer: (&str, [f64; 2]), ours: (&str, [f64; 2])) {
    let rows = [peer, ours]
        .map(|(name, figures)| [name.to_owned(), cell(figures), format!("{:.2}", figures[0] / peer.1[0])]);
    print_table(["", "Time and memory", "Of the peer's time"], &rows);
}

/// perf names no inlined functions here, which would take it far longer. farprof does.
pub fn import_perf(bench: &Bench) -> Result<()> {
    let host = recorded_by_perf(bench)?;
    let script = measure(bench, &perf(&host, "script -i perf.data --no-inline"));
    beside(
        ("perf script --no-inline", script),
        ("farprof import", measure(bench, &host.command(&["import", "perf.data"]))),
    );
    Ok(())
}

/// From a pprof file to a top table. FARPROF_BENCH_PPROF names a file to use in place of a made-up one.
pub fn import_pprof(bench: &Bench) -> Result<()> {
    let host = bench.host();
    if let Some(file) = std::env::var_os("FARPROF_BENCH_PPROF") {
        std::fs::copy(file, host.directory().join("cpu.pb.gz"))?;
    } else {
        LargeResult { samples: 60_000, threads: 4, stacks: 20_000, max_depth: 60 }
            .write(&host.directory().join("made.farprof"));
        host.run(&["export", "--format", "pprof", "-o", "cpu.pb.gz"]).success();
    }
    let top = measure(
        bench,
        consumer("pprof").args(["-top", "-symbolize=none", "cpu.pb.gz"]).current_dir(host.directory()),
    );
    let [import, report] =
        [["import", "cpu.pb.gz"], ["report", "hotspots"]].map(|line| measure(bench, &host.command(&line)));
    beside(
        ("pprof -top", top),
        ("farprof import, then report hotspots", [import[0] + report[0], import[1].max(report[1])]),
    );
    Ok(())
}

/// The first has the size of ten passes of the compiler. The other two show how the cost grows.
pub fn run_large(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let sizes = [(60_000, 4, 100_000), (10_000_000, 256, 50_000), (100_000_000, 256, 50_000)];
    let readers = [READERS, MORE_READERS].concat();
    let columns = sizes.map(|(samples, threads, stacks)| {
        LargeResult { samples, threads, stacks, max_depth: 150 }
            .write(&host.directory().join("large.farprof"));
        let time = |reader: &&str| cell(measure(bench, &host.command(&Vec::from_iter(reader.split(' ')))));
        Vec::from_iter(readers.iter().map(time))
    });
    let rows = readers.iter().enumerate().map(|(row, reader)| {
        let [small, medium, large] = columns.each_ref().map(|column| column[row].as_str());
        [*reader, small, medium, large]
    });
    print_table(["Samples", "60,000", "10 million", "100 million"], &Vec::from_iter(rows));
    Ok(())
}

/// What a page asks of a profile that stays open.
pub fn run_queries(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let path = host.directory().join("deep.farprof");
    LargeResult { samples: 10_000_000, threads: 1000, stacks: 50_000, max_depth: 1000 }.write(&path);
    let profile = Profile::open(&[path])?.interactive();
    let hottest = profile.summary(&Query::default())?.hot_functions[0].function.to_owned();
    let filters =
        [("limit", "0"), ("time-filter", "2:7"), ("filter", "thread=worker-7*"), ("function", &hottest)];
    let mut rows = Vec::new();
    for (option, value) in filters {
        let query = Query::from_pairs([("metric", "cpu-time"), (option, value)])?;
        // With no spans `slower_than` changes no answer, but it makes each a new selection, whose sums are not kept.
        let asked = std::cell::Cell::new(0);
        let limited = |limit| {
            asked.update(|count| count + 1);
            Query { limit: Some(limit), slower_than: Some(asked.get()), ..query.clone() }
        };
        let pruned = TreeOptions { min_share: 0.0005, ..TreeOptions::default() };
        let [tree, table, timeline] = bench
            .medians(|| {
                [
                    seconds(|| profile.tree(&limited(10_000), &pruned).unwrap()),
                    seconds(|| profile.table(&limited(200)).unwrap()),
                    seconds(|| profile.timeline(&limited(100), 1000).unwrap()),
                ]
            })
            .map(|wall| format!("{:.0} ms", wall * 1e3));
        rows.push([if option == "limit" { "none" } else { option }.to_owned(), tree, table, timeline]);
    }
    print_table(["Filter", "Call tree", "Table", "Timeline"], &rows);
    Ok(())
}
