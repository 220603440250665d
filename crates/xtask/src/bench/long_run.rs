//! The memory of every process of ours through an hour's recording, of a job that never stops making
//! new processes, binaries and stacks.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use farprof_testkit::SshTarget;

use super::{Bench, print_table};

const MINUTES: u64 = 60;
const JOB: &str = "n=0; while n=$((n + 1)); do \
                   g++ -O1 -g -Wl,--build-id=uuid -o made.$n index.cc && ./made.$n 1; rm made.$n; sleep 9; done";

fn private_bytes(process: &Path) -> Option<f64> {
    let status = fs::read_to_string(process.join("status")).ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?;
    Some(line.trim_end_matches("kB").trim().parse::<f64>().ok()? * 1024.0)
}

/// The private resident bytes of the process of this target's agent that has `role`.
pub fn agent_memory(target: &SshTarget, role: &str) -> Option<f64> {
    let namespace = fs::read_link(target.path("/").parent()?.join("ns/mnt")).ok()?;
    let process = fs::read_dir("/proc").ok()?.flatten().map(|entry| entry.path()).find(|process| {
        fs::read_link(process.join("ns/mnt")).is_ok_and(|own| own == namespace)
            && fs::read(process.join("cmdline"))
                .is_ok_and(|line| line.ends_with(format!("\0{role}\0").as_bytes()))
    })?;
    private_bytes(&process)
}

pub fn run(bench: &Bench) -> Result<()> {
    let (host, target) = (bench.host(), bench.target(SshTarget::builder().root()));
    target.write("index.cc", include_str!("../../workloads/index.cc"));
    let duration = format!("{}", MINUTES * 60 + 5);
    let arguments =
        ["--duration", &duration, "--frequency", "4999", "-r", "hour.farprof", "--", "sh", "-c", JOB];
    let mut farprof =
        host.collect_command(&target, &arguments).stdin(Stdio::null()).stdout(Stdio::null()).spawn()?;
    let (mut rows, mut most) = (Vec::new(), [0.0f64; 4]);
    let start = Instant::now();
    for second in (5..=MINUTES * 60).step_by(5) {
        std::thread::sleep(Duration::from_secs(second).saturating_sub(start.elapsed()));
        let own = private_bytes(Path::new(&format!("/proc/{}", farprof.id())));
        let [supervisor, collector, namer] =
            ["supervise", "collect", "name"].map(|role| agent_memory(&target, role));
        most.iter_mut()
            .zip([own, supervisor, collector, namer])
            .for_each(|(most, now)| *most = most.max(now.unwrap_or(0.0)));
        if second % 600 == 0 {
            let size = fs::metadata(host.directory().join("hour.farprof"))?.len() as f64;
            let ([host, supervisor, collector, namer], megabytes) =
                (std::mem::take(&mut most), |bytes: f64| format!("{:.1} MB", bytes / 1e6));
            let [a, b, c, d, e] = [host, supervisor, collector, namer, size].map(megabytes);
            rows.push([format!("{} to {}", second / 60 - 10, second / 60), a, b, c, d, e]);
            eprintln!("{} of {MINUTES} minutes", second / 60);
        }
    }
    ensure!(farprof.wait()?.success(), "farprof failed");
    print_table(["Minutes", "Host", "Supervisor", "Collector", "Namer", "Result"], &rows);
    Ok(())
}
