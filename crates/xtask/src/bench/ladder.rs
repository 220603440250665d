//! How long attaching to many threads takes, and how much the ptrace sampler slows a busy program.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use anyhow::Result;
use farprof_testkit::{Outcome, Program, SshTarget};

use super::{Bench, print_table, seconds};
use crate::workspace;

/// Each figure is a whole recording of 10 ms, over a link with no delay.
pub fn attach(bench: &Bench) -> Result<()> {
    let (host, target) = (bench.host(), SshTarget::builder().before_login("ulimit -Sn 1024").start());
    let service =
        Program::new(workspace().join("crates/farprof/tests/fixtures/hotspots/service.c")).build_on(&target);
    host.collect(&target, &["--", "true"]).success();
    let measure = |threads: u32| -> Result<[f64; 2]> {
        let mut child = target.command(&service).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        writeln!(child.stdin.as_ref().unwrap(), "idle {}", threads - 1)?;
        BufReader::new(child.stdout.take().unwrap()).lines().nth(1);
        let pid = child.id().to_string();
        let perf = format!(
            "exec {} {} 'ulimit -n $(ulimit -Hn); perf record -N --no-bpf-event --user-callchains --call-graph dwarf \
             -F 999 -p {pid} -- sleep 0.01'",
            target.ssh_command(),
            SshTarget::HOST
        );
        let figures = bench.medians(|| {
            [
                seconds(|| host.collect(&target, &["--pid", &pid, "-d", "0.01"]).success()),
                seconds(|| Outcome::of(Command::new("sh").args(["-c", &perf])).success()),
            ]
        });
        child.wait()?;
        Ok(figures)
    };
    let mut rows = Vec::new();
    for threads in [1, 1000, 4000] {
        let [farprof, perf] = measure(threads)?;
        rows.push([threads.to_string(), format!("{farprof:.2} s"), format!("{perf:.2} s")]);
    }
    print_table(["Threads", "farprof: login, attach, summary", "perf record: login, attach"], &rows);
    Ok(())
}

/// The program times itself, so start-up does not count.
pub fn ptrace(bench: &Bench) -> Result<()> {
    let target = SshTarget::builder().refusing(&[(libc::SYS_perf_event_open, libc::EPERM)]).start();
    let (host, program) =
        (bench.host(), Program::new(workspace().join("crates/xtask/workloads/stalls.c")).build_on(&target));
    let mut rows = Vec::new();
    for threads in ["1", "2"] {
        let number = |text: String| text.trim().parse::<f64>().expect("the program's figure");
        let [alone, sampled, samples] = bench.medians(|| {
            let alone = number(target.run(&format!("{program} {threads}")));
            let sampled = number(host.collect(&target, &["--", &program, threads]).success().stdout);
            [alone, sampled, host.folded(&["--metric", "samples"]).total() as f64]
        });
        let slowdown = ((1.0 - alone) / (1.0 - sampled) - 1.0) * 100.0;
        let percent = |share: f64| format!("{:.1}%", share * 100.0);
        rows.push([
            threads.into(),
            format!("{samples}"),
            percent(alone),
            percent(sampled),
            format!("{slowdown:.1}%"),
        ]);
    }
    print_table(
        ["Busy threads", "Samples", "Time stalled, alone", "Time stalled, sampled", "Slowdown"],
        &rows,
    );
    Ok(())
}
