//! Each language runtime on a real application: the CPU that sampling takes, and how much is left unknown.

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use farprof_testkit::{
    DEBIAN_PYTHON, Folded, Host, Program, SshTarget, cache_directory, node_programs, output, pypi_package,
    ruby_prefix,
};

use super::python::PY_SPY;
use super::{Bench, print_table};
use crate::setup::conda_packages;
use crate::workspace;

const SECONDS: &str = "5";
const PEER_SECONDS: &str = "3";

type Row = [String; 6];

/// Each tool attaches once to a service that has warmed up.
pub fn run(bench: &Bench) -> Result<()> {
    let (host, target) = (bench.host(), SshTarget::builder().root().start());
    let (rbspy, py_spy) = (cache_directory().join("rbspy"), pypi_package(PY_SPY));
    conda_packages(&rbspy, "--no-deps rbspy=0.45")?;
    let [rbspy, py_spy] =
        [rbspy.join("bin/rbspy"), py_spy.join("bin/py-spy")].map(|path| path.display().to_string());
    let rbspy = format!("{rbspy} record --silent --format collapsed --raw-file raw --file stacks");
    let py_spy = format!("{py_spy} record --format raw --output stacks");

    let crates = workspace().join("crates").display().to_string();
    let (services, [.., node]) = (format!("{crates}/xtask/workloads/services"), node_programs());
    let jobs = [
        ("javac, JDK 17", format!("java {services}/Compile.java {services}/../wide/Words.java"), vec![]),
        (
            "tsc, Node.js 26",
            format!("{node} {services}/transpile.cjs {crates}/web/node_modules/typescript"),
            vec![],
        ),
        (
            "ast, Python 3.11",
            format!("{DEBIAN_PYTHON} {services}/unparse.py"),
            vec![
                ("py-spy --native", format!("{py_spy} --native")),
                ("py-spy --nonblocking", format!("{py_spy} --nonblocking")),
            ],
        ),
        ("RDoc, Ruby 3.1", format!("/usr/bin/ruby {services}/document.rb"), vec![("rbspy", rbspy)]),
        (
            "RDoc, Ruby 4.0 with YJIT",
            format!("{}/bin/ruby --yjit {services}/document.rb", ruby_prefix().display()),
            vec![],
        ),
        ("PHP-Parser, PHP 8.2", format!("php8.2 {services}/reprint.php"), vec![]),
    ];
    // The agent is sent only once.
    host.collect(&target, &["--", "true"]).success();
    let mut rows = Vec::new();
    for (name, job, peers) in jobs {
        let mut shell = target.command("sh");
        let mut service =
            shell.args(["-c", &format!("echo $$; exec {job}")]).stdout(Stdio::piped()).spawn()?;
        let lines = BufReader::new(service.stdout.take().expect("a pipe")).lines();
        let [pid, _ready]: [String; 2] =
            lines.take(2).collect::<Result<Vec<_>, _>>()?.try_into().expect("a service that starts");
        rows.push(own_row(&host, &target, name, &pid)?);
        rows.extend(peers.iter().map(|(peer, command)| peer_row(&host, peer, command, &pid)));
        target.run(&format!("kill {pid}"));
        service.wait()?;
    }
    let header = [
        "",
        "Samples",
        "CPU a sample",
        "Of that, the collector",
        "Stacks with an unknown frame",
        "Unknown frames",
    ];
    print_table(header, &rows);
    Ok(())
}

fn each_sample(seconds: f64, stacks: &Folded) -> String {
    format!("{:.0} µs", seconds * 1e6 / stacks.total() as f64)
}

/// The CPU time of a process's live threads.
fn cpu_seconds(pid: u32) -> f64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let nanoseconds = |text: String| text.split(' ').next()?.parse::<f64>().ok();
    threads
        .filter_map(|thread| nanoseconds(fs::read_to_string(thread.path().join("schedstat")).ok()?))
        .sum::<f64>()
        / 1e9
}

/// It counts the agent's three processes.
fn own_row(host: &Host, target: &SshTarget, name: &str, pid: &str) -> Result<Row> {
    let mut collect = host.collect_command(target, &["--pid", pid, "--duration", SECONDS]);
    let (mut collect, mut spent) = (collect.stderr(Stdio::null()).spawn()?, HashMap::<String, f64>::new());
    while collect.try_wait()?.is_none() {
        for process in target.processes() {
            if let Some(role) =
                process.words.get(1).filter(|role| ["supervise", "collect", "name"].contains(&&***role))
            {
                let seconds = spent.entry(role.clone()).or_default();
                *seconds = seconds.max(cpu_seconds(process.id()));
            }
        }
        std::thread::sleep(Duration::from_millis(50));
    }
    let stacks = host.folded(&["--metric", "samples"]);
    let sum = |count: fn(&str) -> usize| {
        stacks.0.iter().map(|(stack, weight)| count(stack) as f64 * *weight as f64).sum::<f64>()
    };
    let percent = |share: f64| format!("{:.2}%", share * 100.0);
    Ok([
        name.to_owned(),
        stacks.total().to_string(),
        each_sample(spent.values().sum(), &stacks),
        each_sample(spent["collect"], &stacks),
        percent(sum(|stack| stack.contains("[unknown ").into()) / stacks.total() as f64),
        percent(sum(|stack| stack.matches("[unknown ").count()) / sum(|stack| stack.matches(';').count())),
    ])
}

fn peer_row(host: &Host, name: &str, command: &str, pid: &str) -> Row {
    let account =
        Program::new(workspace().join("crates/xtask/workloads/account.c")).build_in(host.directory());
    let mut run = Command::new(account);
    run.arg("all").args(command.split(' ')).args(["--rate", "999", "--duration", PEER_SECONDS, "--pid", pid]);
    output(run.current_dir(host.directory()));
    let read = |file: &str| fs::read_to_string(host.directory().join(file)).expect("the peer's figures");
    let seconds = read("all").split(' ').next().and_then(|number| number.parse().ok()).expect("a number");
    let stacks = Folded::parse(&read("stacks"));
    let none = String::new;
    [
        format!("The same, by {name}"),
        stacks.total().to_string(),
        each_sample(seconds, &stacks),
        none(),
        none(),
        none(),
    ]
}
