//! Java, Node.js, Ruby and PHP on real applications: the CPU that sampling takes, and how much is left unknown.

use std::fs;
use std::process::Command;

use anyhow::Result;
use farprof_testkit::{Program, node_programs, output, ruby_prefix};

use super::{Bench, print_table};
use crate::workspace;

/// Each runs locally, and each figure counts all of farprof's processes.
pub fn run(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let account =
        Program::new(workspace().join("crates/xtask/workloads/account.c")).build_in(host.directory());
    let seconds = |file: &str| -> f64 {
        let text = fs::read_to_string(host.directory().join(file)).expect("the run's figures");
        text.split(' ').next().and_then(|number| number.parse().ok()).expect("a number")
    };
    let ([oldest, _, newest], web, ruby) = (node_programs(), workspace().join("crates/web"), ruby_prefix());
    let tsc = format!("{0}/node_modules/typescript/bin/tsc --project {0}", web.display());
    let rdoc = "--quiet --dry-run /usr/lib/ruby/3.1.0/net /usr/lib/ruby/3.1.0/reline";
    let workloads = workspace().join("crates/xtask/workloads").display().to_string();
    let jobs = [
        ("Words.java with javac, JDK 17", format!("java {workloads}/wide/Words.java")),
        ("PHP-Parser, PHP 8.2", format!("php8.2 {workloads}/reprint.php")),
        ("tsc, Node.js 20", format!("{oldest} {tsc}")),
        ("tsc, Node.js 26", format!("{newest} {tsc}")),
        ("rdoc, Ruby 3.1", format!("/usr/bin/rdoc {rdoc}")),
        ("rdoc, Ruby 4.0 with YJIT", format!("{0}/bin/ruby --yjit {0}/bin/rdoc {rdoc}", ruby.display())),
    ];
    let row = |(name, job): (&str, String)| {
        let [samples, cpu, stacks, frames] = bench.medians(|| {
            let mut run = Command::new(&account);
            run.arg("all").arg(host.command(&[]).get_program()).args(["collect", "--"]).arg(&account);
            output(run.arg("program").args(job.split(' ')).current_dir(host.directory()));
            let folded = host.folded(&["--metric", "samples"]);
            let sum = |count: fn(&str) -> usize| {
                folded.0.iter().map(|(stack, weight)| count(stack) as f64 * *weight as f64).sum::<f64>()
            };
            let samples = folded.total() as f64;
            [
                samples,
                (seconds("all") - seconds("program")) / samples,
                sum(|stack| stack.contains("[unknown ").into()) / samples,
                sum(|stack| stack.matches("[unknown ").count()) / sum(|stack| stack.matches(';').count()),
            ]
        });
        let [stacks, frames] = [stacks, frames].map(|share| format!("{:.2}%", share * 100.0));
        [name.to_owned(), format!("{samples}"), format!("{:.0} µs", cpu * 1e6), stacks, frames]
    };
    print_table(
        ["", "Samples", "CPU a sample", "Stacks with an unknown frame", "Unknown frames"],
        &jobs.map(row),
    );
    Ok(())
}
