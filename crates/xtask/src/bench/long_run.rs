//! The memory of every process of ours through a long recording, of a job that never stops making
//! new processes, binaries and stacks.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use farprof_testkit::SshTarget;

use super::{Bench, print_table};

const ROWS: u64 = 6;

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

/// It keeps a fifteenth of a core busy.
pub fn hour(bench: &Bench) -> Result<()> {
    record(bench, 60, 9)
}

/// Three times the hour's work, in a fifth of the time.
pub fn churn(bench: &Bench) -> Result<()> {
    record(bench, 12, 0)
}

fn record(bench: &Bench, minutes: u64, rest_seconds: u64) -> Result<()> {
    let (host, target) = (bench.host(), bench.target(SshTarget::builder().root()));
    target.write("index.cc", include_str!("../../workloads/index.cc"));
    let job = format!(
        "n=0; while n=$((n + 1)); do g++ -O1 -g -Wl,--build-id=uuid -o made.$n index.cc && ./made.$n 1; \
         rm made.$n; sleep {rest_seconds}; done"
    );
    let duration = (minutes * 60 + 5).to_string();
    let arguments = ["-d", &duration, "--frequency", "4999", "-r", "long.farprof", "--", "sh", "-c", &job];
    let mut farprof =
        host.collect_command(&target, &arguments).stdin(Stdio::null()).stdout(Stdio::null()).spawn()?;
    let (start, step, mut rows) = (Instant::now(), minutes / ROWS, Vec::new());
    for row in 0..ROWS {
        let mut most = [0.0f64; 5];
        while start.elapsed().as_secs() < (row + 1) * step * 60 {
            std::thread::sleep(Duration::from_secs(2));
            let own = private_bytes(Path::new(&format!("/proc/{}", farprof.id())));
            let [supervisor, collector, symbolizer] =
                ["supervise", "collect", "name"].map(|role| agent_memory(&target, role));
            let size = fs::metadata(host.directory().join("long.farprof")).ok().map(|file| file.len() as f64);
            for (most, now) in most.iter_mut().zip([own, supervisor, collector, symbolizer, size]) {
                *most = most.max(now.unwrap_or(0.0));
            }
        }
        let [a, b, c, d, e] = most.map(|bytes| format!("{:.1} MB", bytes / 1e6));
        rows.push([format!("{} to {}", row * step, (row + 1) * step), a, b, c, d, e]);
    }
    ensure!(farprof.wait()?.success(), "farprof failed");
    print_table(["Minutes", "Host", "Supervisor", "Collector", "Symbolizer", "Result"], &rows);
    Ok(())
}
