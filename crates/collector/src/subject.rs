//! Finds the running processes that a subject names, and watches them come and go.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use farprof_sys::procfs;
use farprof_wire::collector::{FromCollector, Subject};

use crate::MILLISECOND;

use crate::budget::overhead::Chore;
use crate::output::Output;
use crate::processes::descendants::existing_descendants;
use farprof_capture::Tasks;
use farprof_sys::clock::RunClock;

const CHECK_INTERVAL: u64 = 100 * MILLISECOND;
/// A group's new member runs unseen until the next check, so those come as often as is cheap.
const GROUP_CHECK_INTERVAL: u64 = 20 * MILLISECOND;

const CGROUP_ROOT: &str = "/sys/fs/cgroup";
const MAX_NAME_BYTES: usize = 15;
const LISTED_MATCHES: usize = 20;

enum Membership {
    /// The supervisor says when it ends.
    Unwatched,
    /// It ends with the last of the processes and their children.
    Processes,
    /// The group may be empty or gone while its service restarts.
    Cgroup(PathBuf),
}

pub struct Members {
    membership: Membership,
    known: BTreeSet<u32>,
    /// New at the last check. A member's child is followed already, as the records since will have shown.
    newcomers: Vec<u32>,
    next_check: u64,
    /// Whether to look once more for children, since some may have been forked while we attached.
    looks_for_children: bool,
}

impl Members {
    pub fn find(subject: &Subject, output: &Output) -> Result<Self> {
        let (membership, pids) = match subject {
            Subject::Launched { .. } | Subject::System => (Membership::Unwatched, Vec::new()),
            Subject::Pids(pids) => {
                (Membership::Processes, pids.iter().map(|pid| process_of(*pid)).collect::<Result<_>>()?)
            }
            Subject::ProcessName(name) => (Membership::Processes, named(name)?),
            Subject::Unit(name) => in_cgroup(unit_directory(name)?),
            Subject::Cgroup(path) => in_cgroup(cgroup_directory(path)?),
        };
        let known: BTreeSet<u32> = pids.into_iter().collect();
        if matches!(subject, Subject::ProcessName(_) | Subject::Unit(_) | Subject::Cgroup(_)) {
            output.send(FromCollector::Notice(listing(&known)));
        }
        let next_check = if matches!(membership, Membership::Unwatched) { u64::MAX } else { CHECK_INTERVAL };
        Ok(Self { membership, known, newcomers: Vec::new(), next_check, looks_for_children: false })
    }

    /// Adds the descendants that already run.
    pub fn add_children(&mut self, output: &Output) {
        self.known.extend(existing_descendants(&self.pids()));
        self.looks_for_children = true;
        output.send(FromCollector::Notice(listing(&self.known)));
    }

    /// The running processes that the subject named when it was last checked.
    pub fn pids(&self) -> Vec<u32> {
        self.known.iter().copied().collect()
    }

    pub fn next_check(&self) -> u64 {
        self.next_check
    }

    /// The processes that have joined without being followed. `None` when the subject has ended.
    pub fn check(&mut self, tasks: &Tasks, clock: RunClock) -> Option<Vec<u32>> {
        let start = clock.now();
        self.next_check = start + CHECK_INTERVAL;

        let Membership::Cgroup(directory) = &self.membership else {
            let mut joined = std::mem::take(&mut self.newcomers);
            joined.retain(|pid| !tasks.is_alive(*pid) && is_running(*pid));
            self.known.extend(&joined);
            // Only a method that tracks tasks can tell which of them it follows already.
            if std::mem::take(&mut self.looks_for_children) && tasks.live_processes().next().is_some() {
                self.newcomers = existing_descendants(&self.pids());
            }
            return self
                .known
                .iter()
                .copied()
                .chain(tasks.live_processes())
                .any(is_running)
                .then_some(joined);
        };
        let members: BTreeSet<u32> = members_of(directory).into_iter().collect();
        let newcomers =
            members.difference(&self.known).copied().filter(|pid| !tasks.is_alive(*pid)).collect();
        let mut joined = std::mem::replace(&mut self.newcomers, newcomers);
        joined.retain(|pid| members.contains(pid) && !tasks.is_alive(*pid));
        self.known = members;
        let pause = Chore::MEMBERS
            .interval_after(clock.now() - start)
            .clamp(GROUP_CHECK_INTERVAL, 5 * CHECK_INTERVAL);
        self.next_check = start + if self.newcomers.is_empty() { pause } else { 2 * MILLISECOND };
        Some(joined)
    }
}

pub fn check_cpus(wanted: &[u32]) -> Result<()> {
    let online = procfs::online_cpus();
    match wanted.iter().find(|cpu| !online.contains(cpu)) {
        Some(cpu) => bail!(
            "the target has no online CPU {cpu}\nIt has {}, numbered from 0: choose from those with --cpu.",
            online.len()
        ),
        None => Ok(()),
    }
}

fn listing(pids: &BTreeSet<u32>) -> String {
    let describe = |pid: &u32| format!("{} ({pid})", procfs::thread_name(*pid, *pid).unwrap_or_default());
    let listed = pids.iter().take(LISTED_MATCHES).map(describe).collect::<Vec<_>>().join(", ");
    match pids.len() {
        0 => "the group has no process yet".to_owned(),
        1..=LISTED_MATCHES => format!("attaching to {listed}"),
        count => format!("attaching to {listed} and {} more", count - LISTED_MATCHES),
    }
}

/// A zombie has no threads left but its first.
pub fn is_running(pid: u32) -> bool {
    procfs::thread_state(pid, pid)
        .is_some_and(|state| !matches!(state, b'Z' | b'X') || procfs::threads(pid).len() > 1)
}

/// A thread's id stands for its process.
fn process_of(id: u32) -> Result<u32> {
    match procfs::process_of(id) {
        Some(pid) if is_running(pid) => Ok(pid),
        _ => bail!(
            "no process has pid {id} on the target\nCheck the pid there, or name the program with --process."
        ),
    }
}

/// The agent's processes all run the same file.
pub fn is_agent(pid: u32) -> bool {
    let own = fs::read_link("/proc/self/exe").ok();
    own.is_some() && fs::read_link(format!("/proc/{pid}/exe")).ok() == own
}

fn named(name: &str) -> Result<Vec<u32>> {
    let is_named = |path: &Path| path == Path::new(name) || path.file_name().is_some_and(|file| file == name);
    let file_name = name.rsplit('/').next().unwrap_or(name);
    let matches = |pid: &u32| {
        let arguments = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let mut arguments = arguments.split(|byte| *byte == 0).map(|word| Path::new(OsStr::from_bytes(word)));
        let own = procfs::thread_name(*pid, *pid).unwrap_or_default();
        own == name
            || arguments.next().is_some_and(is_named)
            // A script's name is cut to 15 bytes, but its interpreter's arguments have all of it.
            || own == file_name.get(..MAX_NAME_BYTES).unwrap_or(file_name) && arguments.take(2).any(is_named)
            || fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|program| is_named(&program))
    };
    let pids: Vec<u32> = procfs::pids()
        .into_iter()
        .filter(matches)
        .filter(|pid| is_running(*pid) && !is_agent(*pid))
        .collect();
    if pids.is_empty() {
        bail!("no process named {name} runs on the target\nCheck the name with `ps -e` there, or use --pid.");
    }
    Ok(pids)
}

fn in_cgroup(directory: PathBuf) -> (Membership, Vec<u32>) {
    let members = members_of(&directory);
    (Membership::Cgroup(directory), members)
}

/// `directory` and all below it, the shallowest first.
pub fn groups_under(directory: &Path) -> Vec<PathBuf> {
    let mut groups = vec![directory.to_owned()];
    let mut next = 0;
    while let Some(entries) = groups.get(next).map(fs::read_dir) {
        let entries = entries.into_iter().flatten().flatten();
        groups.extend(
            entries
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
                .map(|entry| entry.path()),
        );
        next += 1;
    }
    groups
}

fn members_of(directory: &Path) -> Vec<u32> {
    let lists: Vec<String> = groups_under(directory)
        .iter()
        .filter_map(|group| procfs::read_text(group.join("cgroup.procs")))
        .collect();
    // A process outside our pid namespace is listed as 0.
    lists
        .iter()
        .flat_map(|list| list.lines())
        .filter_map(|pid| pid.parse().ok())
        .filter(|pid| *pid != 0 && !is_agent(*pid))
        .collect()
}

/// Version 2's one hierarchy, or version 1's that systemd keeps.
fn hierarchies() -> impl Iterator<Item = PathBuf> {
    let all =
        ["", "unified", "systemd", "perf_event"].into_iter().map(|name| Path::new(CGROUP_ROOT).join(name));
    all.filter(|root| root.join("cgroup.procs").exists())
}

fn cgroup_directory(path: &str) -> Result<PathBuf> {
    let within = hierarchies().map(|root| root.join(path.trim_start_matches('/')));
    match within.chain([PathBuf::from(path)]).find(|directory| directory.join("cgroup.procs").exists()) {
        Some(directory) => Ok(directory),
        None => bail!(
            "the target has no cgroup {path}\nGive its path under {CGROUP_ROOT}, as /proc/PID/cgroup shows it."
        ),
    }
}

fn unit_directory(name: &str) -> Result<PathBuf> {
    let is_unit = |group: &PathBuf| {
        group.file_name().is_some_and(|file| file == name || *file == *format!("{name}.service"))
    };
    match hierarchies().flat_map(|root| groups_under(&root)).find(is_unit) {
        Some(directory) => Ok(directory),
        None => bail!(
            "no unit named {name} is running on the target\nCheck it there with `systemctl status {name}`."
        ),
    }
}
