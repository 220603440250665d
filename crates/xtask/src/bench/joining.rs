//! What the heap shim costs a process that it joins: the slowdown while it is in and afterwards, and the pauses.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use farprof_profile::Profile;
use farprof_testkit::{Host, Program, SshTarget, output, wait_until};

use super::{Bench, memory, print_table, seconds};
use crate::workspace;

fn read_line(child: &mut Child) -> String {
    let mut line = String::new();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    line
}

/// Waits for its first line.
fn start(command: &mut Command) -> Child {
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    read_line(&mut child);
    child
}

fn signal(child: &Child, name: &str) {
    output(Command::new("kill").args([name, &child.id().to_string()]));
}

/// Waits until it records.
fn join(host: &Host, target: &SshTarget, process: &Child) -> Child {
    let (result, pid) = (host.directory().join("joined.farprof"), process.id().to_string());
    let _ = std::fs::remove_file(&result);
    let options = ["memory-consumption", "--intrusive", "--pid", &pid, "-r", "joined.farprof"];
    let farprof = host.collect_command(target, &options).stderr(Stdio::null()).spawn().unwrap();
    let is_joined = |profile: Profile| {
        profile.sources[0].method.as_ref().is_some_and(|method| method.name == "joined-heap-shim")
    };
    wait_until("the shim has joined", || Profile::open(&[&result]).is_ok_and(is_joined));
    farprof
}

fn leave(mut farprof: Child) {
    signal(&farprof, "-INT");
    farprof.wait().unwrap();
}

pub fn run(bench: &Bench) -> Result<()> {
    let (host, target) = (bench.host(), SshTarget::start());
    let workload = |file: &str| Program::new(workspace().join("crates/xtask/workloads").join(file));
    let gate = workload("gate.c").flags("-shared -fPIC").build_on(&target);
    let mut rows = Vec::new();
    for (name, job, size) in memory::jobs(&target) {
        let held = || {
            let variables = ["PYTHONMALLOC=malloc".to_owned(), format!("LD_PRELOAD={gate}")];
            start(target.command("env").args(variables).args(job.split(' ')).arg(size.to_string()))
        };
        let time = |mut process: Child| {
            process.stdin.take().unwrap().write_all(b"\n").unwrap();
            seconds(|| assert!(process.wait().unwrap().success()))
        };
        // Each ratio is of neighbouring runs, since the machine's speed drifts.
        let [plain, joined, left] = bench.medians(|| {
            let process = held();
            let mut farprof = join(&host, &target, &process);
            let joined = time(process);
            farprof.wait().unwrap();
            let (plain, process) = (time(held()), held());
            leave(join(&host, &target, &process));
            [plain, joined / plain, time(process) / plain]
        });
        rows.push([name.to_owned(), format!("{plain:.2} s"), format!("{joined:.2}x"), format!("{left:.2}x")]);
    }
    print_table(["Program", "Plain", "Joined", "After it has left"], &rows);

    let gaps = workload("gaps.c").build_on(&target);
    let pauses = bench.medians(|| {
        let mut process = start(&mut target.command(&gaps));
        let longest = |process: &mut Child| {
            std::thread::sleep(Duration::from_millis(200));
            signal(process, "-USR1");
            read_line(process).trim().parse::<f64>().unwrap() / 1e6
        };
        let (alone, farprof) = (longest(&mut process), join(&host, &target, &process));
        let joining = longest(&mut process);
        leave(farprof);
        let leaving = longest(&mut process);
        process.kill().and_then(|()| process.wait()).unwrap();
        [alone, joining, leaving]
    });
    println!();
    print_table(
        ["Longest pause: alone", "While it is joined", "While it is left"],
        &[pauses.map(|pause| format!("{pause:.1} ms"))],
    );
    Ok(())
}
