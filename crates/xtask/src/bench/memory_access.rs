//! How often `memory-access` names the right object and the right kind of sharing, and what it costs.

use std::process::Command;

use anyhow::Result;
use farprof_testkit::{Program, measured, output};

use super::{Bench, print_table};
use crate::workspace;

const CHASES: [(&str, &str, &str); 5] = [
    ("A list of small blocks", "chase_list", "heap:make_nodes@*"),
    ("An array on the heap", "chase_array", "heap:make_array@*"),
    ("A global array", "chase_global", "big_global"),
    ("A mapped file", "chase_file", "*/mapped.bin"),
    ("An array on the stack", "chase_stack", "[stack]"),
];
const COUNTERS: [(&str, &str, &str); 4] = [
    ("Two fields of a global", "fields", "False sharing"),
    ("Two fields of a block", "blocks", "False sharing"),
    ("One field", "same", "True sharing"),
    ("Padded fields", "padded", ""),
];

pub fn run(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let build =
        |path: &str| Program::new(workspace().join(path)).build_in(host.directory()).display().to_string();
    let collect = |words: &[&str]| host.run(&[&["collect"], words].concat()).success();

    collect(&["memory-access", "--", &build("crates/farprof/tests/fixtures/access/objects.c"), "500"]);
    let rows = CHASES.map(|(name, function, object)| {
        let weight = |query: &[&str]| host.folded(query).weight(function) as f64;
        let named = weight(&["--filter", &format!("data-object={object}")]);
        [name.to_owned(), format!("{:.1}%", 100.0 * named / weight(&["--metric", "cpu-time"]))]
    });
    print_table(["A chase beside a cached table, through", "CPU time on the right object"], &rows);

    let counters = build("crates/farprof/tests/fixtures/access/counters.c");
    let rows = COUNTERS.map(|(name, mode, expected)| {
        let is_right = |_: &u32| {
            let summary = collect(&["memory-access", "--", &counters, mode, "200"]).stderr;
            let found = ["False sharing", "True sharing"].into_iter().filter(|kind| summary.contains(kind));
            found.collect::<String>() == expected
        };
        let expected = if expected.is_empty() { "None" } else { expected };
        [
            name.to_owned(),
            expected.to_owned(),
            format!("{} of {}", (0..bench.runs).filter(is_right).count(), bench.runs),
        ]
    });
    println!();
    print_table(["Two threads count in", "Right finding", "Runs with it"], &rows);

    let program = build("crates/xtask/workloads/churn.c");
    let rows = [("Reads an array", "0"), ("Also allocates", "1")].map(|(name, allocates)| {
        let under = |words: &[&str]| collect(&[words, &["--", &program, allocates]].concat()).stdout;
        let [alone, rest @ ..] = bench.medians(|| {
            let printed = [
                output(Command::new(&program).arg(allocates)),
                under(&["hotspots"]),
                under(&["memory-access", "-k", "min-block-bytes=4096"]),
                under(&["memory-access"]),
            ];
            printed.map(|printed| measured(&printed)["step-ns"])
        });
        let [hotspots, large, all] = rest.map(|step| format!("{:+.0}%", 100.0 * (step / alone - 1.0)));
        [name.to_owned(), format!("{alone:.0} ns"), hotspots, large, all]
    });
    println!();
    print_table(["Each step", "Alone", "hotspots", "min-block-bytes=4096", "memory-access"], &rows);
    Ok(())
}
