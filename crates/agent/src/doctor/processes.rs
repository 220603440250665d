//! Lists the processes that a user might attach to.

use std::collections::HashMap;
use std::io::Read;
use std::time::Duration;

use farprof_sys::clock;
use farprof_sys::procfs::{self, field, read_text};
use farprof_wire::doctor::RunningProcess;

use farprof_collector::is_agent;

const WATCH: Duration = Duration::from_millis(200);
const MAX_COMMAND_BYTES: u64 = 256;
const MAX_PROCESSES: usize = 10_000;

/// The busiest first, without the kernel's threads and the agent.
pub fn list_processes() -> Vec<RunningProcess> {
    let passwords = read_text("/etc/passwd").unwrap_or_default();
    let users: HashMap<&str, &str> = passwords
        .lines()
        .rev()
        .filter_map(|line| Some((line.split(':').nth(2)?, line.split(':').next()?)))
        .collect();
    let reading = |pid| Some((clock::process_cpu(pid)?, clock::monotonic()));
    let before: Vec<_> = procfs::pids().into_iter().filter_map(|pid| Some((pid, reading(pid)?))).collect();
    std::thread::sleep(WATCH);

    let describe = |(pid, (cpu_before, start)): (u32, (u64, clock::Monotonic))| {
        let ((cpu, end), directory) = (reading(pid)?, procfs::live_directory(pid));
        let status = read_text(format!("{directory}/status")).filter(|_| !is_agent(pid))?;
        let first_word = |key| field(&status, key)?.split_whitespace().next();
        let (uid, mut command) = (first_word("Uid")?, Vec::new());
        std::fs::File::open(format!("{directory}/cmdline"))
            .ok()?
            .take(MAX_COMMAND_BYTES)
            .read_to_end(&mut command)
            .ok()?;
        Some(RunningProcess {
            pid,
            name: procfs::thread_name(pid, pid)?,
            command: String::from_utf8_lossy(&command).replace('\0', " ").trim_end().to_owned(),
            user: (*users.get(uid).unwrap_or(&uid)).to_owned(),
            threads: first_word("Threads")?.parse().ok()?,
            cpu_percent: cpu.saturating_sub(cpu_before) as f64 * 100.0 / (end - start) as f64,
            resident_bytes: first_word("VmRSS")?.parse::<u64>().ok()? << 10,
            needs_sudo: std::fs::read_link(format!("{directory}/exe")).is_err(),
        })
    };
    let mut processes: Vec<_> = before.into_iter().filter_map(describe).collect();
    processes.sort_by(|a, b| {
        b.cpu_percent.total_cmp(&a.cpu_percent).then(b.resident_bytes.cmp(&a.resident_bytes))
    });
    processes.truncate(MAX_PROCESSES);
    processes
}
