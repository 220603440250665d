//! What a session costs by itself: the host's share of many targets, the wait for the summary, and
//! an idle agent.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use anyhow::Result;
use farprof_testkit::{Program, SshTarget};

use super::{Bench, print_table};
use crate::workspace;

const WINDOW: Duration = Duration::from_secs(10);

/// CPU time in seconds, and wake-ups, of the live threads of `pid`.
fn usage(pid: &str) -> [f64; 2] {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok()).fold(
        [0.0; 2],
        |sum, text| {
            let fields: Vec<f64> = text.split_whitespace().map(|field| field.parse().unwrap()).collect();
            [sum[0] + fields[0] / 1e9, sum[1] + fields[2]]
        },
    )
}

/// What `pids` use in a second, over [`WINDOW`].
fn rates(pids: &[String]) -> [f64; 2] {
    let total =
        || pids.iter().map(|pid| usage(pid)).fold([0.0; 2], |sum, one| [sum[0] + one[0], sum[1] + one[1]]);
    let before = total();
    std::thread::sleep(WINDOW);
    let after = total();
    [0, 1].map(|figure| (after[figure] - before[figure]) / WINDOW.as_secs_f64())
}

fn first_lines(child: &mut Child, count: usize) -> Vec<String> {
    let lines: Vec<_> =
        BufReader::new(child.stdout.as_mut().unwrap()).lines().take(count).flatten().collect();
    assert_eq!(lines.len(), count, "every program starts");
    lines
}

/// The targets share this machine's cores, so the rate is raised until each yields 99 samples a second.
pub fn many_targets(bench: &Bench) -> Result<()> {
    let host = bench.host();
    let source = workspace().join("crates/farprof/tests/fixtures/hotspots/split.c");
    let app = Program::new(source).build_in(host.directory());
    let row = |targets: usize| {
        let list: String = (0..targets).map(|number| format!("exec:env TARGET={number}\n")).collect();
        fs::write(host.directory().join("targets"), list).unwrap();
        let cores = std::thread::available_parallelism().unwrap().get();
        let frequency = (99 * targets.div_ceil(cores)).to_string();
        let [cpu, memory, samples] = bench.medians(|| {
            let mut command = host.command(&["collect", "--targets", "targets", "--frequency", &frequency]);
            command
                .args(["-d", "15", "--", "nice", "sh", "-c", "echo started; while $0; do :; done"])
                .arg(&app);
            let mut child =
                command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
            first_lines(&mut child, targets);
            let pid = child.id().to_string();
            let [cpu, _] = rates(std::slice::from_ref(&pid));
            let mut peak_kb = 0.0;
            while child.try_wait().unwrap().is_none() {
                let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
                let peak =
                    status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next());
                peak_kb = peak.map_or(peak_kb, |peak| peak.parse().unwrap());
                std::thread::sleep(Duration::from_millis(5));
            }
            assert!(child.wait().unwrap().success());
            [cpu, peak_kb / 1e3, host.folded(&["--metric", "samples"]).total() as f64 / 15.0]
        });
        [
            targets.to_string(),
            format!("{samples:.0}"),
            format!("{:.2}%", cpu * 100.0),
            format!("{memory:.0} MB"),
        ]
    };
    print_table(
        ["Targets", "Samples a second", "The host's share of a core", "Its peak memory"],
        &[row(10), row(100)],
    );
    Ok(())
}

pub fn overheads(bench: &Bench) -> Result<()> {
    let (host, target) = (bench.host(), bench.target(SshTarget::builder()));
    let source = workspace().join("crates/farprof/tests/fixtures/hotspots/split.c");
    let app = Program::new(source).build_on(&target);
    let [to_summary] = bench.medians(|| {
        // The target shares this machine's clock.
        let script = format!("{app}; date +%s.%N");
        let mut command = host.collect_command(&target, &["--", "sh", "-c", &script]);
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let ended: f64 = first_lines(&mut child, 1)[0].parse().unwrap();
        assert!(child.wait().unwrap().success());
        [std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() - ended]
    });

    let script = "echo $PPID $(cat /proc/$PPID/task/*/children); exec sleep 13";
    let mut child =
        host.collect_command(&target, &["-q", "--", "sh", "-c", script]).stdout(Stdio::piped()).spawn()?;
    let mut agents: Vec<String> = first_lines(&mut child, 1)[0].split(' ').map(String::from).collect();
    let symbolizer = fs::read_to_string(format!("/proc/{0}/task/{0}/children", agents[1]))?;
    agents.extend(symbolizer.split_whitespace().map(String::from));
    std::thread::sleep(Duration::from_secs(2));
    let [cpu, wake_ups] = rates(&agents);
    child.wait()?;

    let mut child = host
        .collect_command(&target, &["-q", "--", "head", "-c", "5000000", "/dev/zero"])
        .stdout(Stdio::piped())
        .spawn()?;
    let mut output = child.stdout.take().unwrap();
    output.read_exact(&mut [0])?;
    let start = Instant::now();
    let bits = 8.0 * std::io::copy(&mut output, &mut std::io::sink())? as f64 / start.elapsed().as_secs_f64();
    child.wait()?;

    print_table(
        ["", "Measured"],
        &[
            ["A short program's end to farprof's exit".to_owned(), format!("{to_summary:.3} s")],
            [
                "The agent beside a sleeping program".to_owned(),
                format!("{:.3}% of a core, {wake_ups:.0} wake-ups a second", cpu * 100.0),
            ],
            ["The program's output over the link".to_owned(), format!("{:.1} Mbit/s", bits / 1e6)],
        ],
    );
    Ok(())
}
