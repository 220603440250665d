//! How fast results are read: a real one beside `perf report`, large ones, and an open one.

use std::process::{Command, Stdio};

use anyhow::Result;
use farprof_profile::{Profile, Query, TreeOptions};
use farprof_testkit::{LargeResult, output};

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

/// The wall time and the peak resident megabytes of a command, whose output is thrown away.
fn measure(bench: &Bench, command: &Command) -> [f64; 2] {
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

/// One pass of the compiler, recorded by each profiler.
pub fn run_beside_perf(bench: &Bench) -> Result<()> {
    let host = bench.host();
    std::fs::write(host.directory().join("generics.rs"), include_str!("../../workloads/generics.rs"))?;
    let job = ["--", "rustc", "-O", "--edition=2021", "generics.rs"];
    host.run(&[&["collect"], &job[..]].concat()).success();
    let perf = |arguments: &str| {
        let mut perf = Command::new("perf");
        perf.args(arguments.split(' ')).current_dir(host.directory());
        perf
    };
    output(perf("record -N --no-bpf-event -F 999 --call-graph dwarf").args(job));

    let yardstick = measure(bench, &perf("report --stdio --no-inline"));
    let mut rows = vec![["perf report --stdio --no-inline".to_owned(), cell(yardstick), "1".to_owned()]];
    rows.extend(READERS.map(|reader| {
        let figures = measure(bench, &host.command(&Vec::from_iter(reader.split(' '))));
        [format!("farprof {reader}"), cell(figures), format!("{:.3}", figures[0] / yardstick[0])]
    }));
    print_table(["", "Time and memory", "Of perf's time"], &rows);
    Ok(())
}

/// The first has the size of ten passes of the compiler. The other two show how the cost grows.
pub fn run_large(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let sizes = [(60_000, 4, 100_000), (10_000_000, 256, 50_000), (100_000_000, 256, 50_000)];
    let columns = sizes.map(|(samples, threads, stacks)| {
        LargeResult { samples, threads, stacks, max_depth: 150 }
            .write(&host.directory().join("large.farprof"));
        READERS.map(|reader| cell(measure(bench, &host.command(&Vec::from_iter(reader.split(' '))))))
    });
    let rows = (0..READERS.len()).map(|row| {
        let [small, medium, large] = columns.each_ref().map(|column| column[row].as_str());
        [READERS[row], small, medium, large]
    });
    print_table(["Samples", "60,000", "10 million", "100 million"], &Vec::from_iter(rows));
    Ok(())
}

/// What a page asks of a profile that stays open. It runs in this process, so build xtask with `--release`.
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
        let limited = |limit| Query { limit: Some(limit), ..query.clone() };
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
