//! Finds the new children of some processes in /proc, for the methods that get no event for a fork.

use farprof_sys::clock::Monotonic;
use farprof_sys::{clock, procfs};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::MILLISECOND;
use crate::budget::overhead::Chore;
use crate::subject::{is_agent, is_running};

/// A container may show a made-up newest pid, so we also look this often.
const SCAN_INTERVAL: u64 = 100 * MILLISECOND;

/// The running descendants of `pids`, other than those and the agent's own processes.
pub fn existing_descendants(pids: &[u32]) -> Vec<u32> {
    let mut children = FxHashMap::<u32, Vec<u32>>::default();
    for pid in procfs::pids() {
        children.entry(procfs::parent_of(pid).unwrap_or(0)).or_default().push(pid);
    }
    let (mut found, mut parents) = (Vec::new(), pids.to_vec());
    while let Some(parent) = parents.pop() {
        let own = children.remove(&parent).unwrap_or_default();
        for child in own.into_iter().filter(|pid| !pids.contains(pid) && is_running(*pid) && !is_agent(*pid))
        {
            found.push(child);
            parents.push(child);
        }
    }
    found
}

#[derive(Default)]
pub struct Descendants {
    members: FxHashSet<u32>,
    strangers: FxHashSet<u32>,
    /// The supervisor, which takes in a launched program's orphans.
    reaper: Option<u32>,
    newest_pid: Option<String>,
    /// A task shows in /proc a little after it has got its id, so each change takes two scans.
    scan_again: bool,
    scanned_at: Monotonic,
    /// The least time until the next scan, which follows from the cost of the last.
    interval: u64,
}

impl Descendants {
    pub fn launch(&mut self, pid: u32) {
        self.attach(pid);
        self.reaper = procfs::parent_of(pid);
    }

    /// Takes in a running process, but not the children that it has already.
    pub fn attach(&mut self, pid: u32) {
        if self.members.is_empty() {
            self.strangers = procfs::pids().into_iter().collect();
        }
        self.members.insert(pid);
    }

    pub fn contains(&self, pid: u32) -> bool {
        self.members.contains(&pid)
    }

    /// The new members, parents first. `None` if it did not look, since no task can be new or it is too soon.
    pub fn scan(&mut self) -> Option<Vec<u32>> {
        let start = clock::monotonic();
        if start - self.scanned_at < self.interval {
            return None;
        }
        let newest_pid =
            procfs::read_text("/proc/loadavg").and_then(|load| Some(load.rsplit_once(' ')?.1.into()));
        let changed = newest_pid != self.newest_pid;
        if !std::mem::replace(&mut self.scan_again, changed)
            && !changed
            && start - self.scanned_at < SCAN_INTERVAL
        {
            return None;
        }
        self.newest_pid = newest_pid;
        let pids: FxHashSet<u32> = procfs::pids().into_iter().collect();
        self.members.retain(|pid| pids.contains(pid));
        self.strangers.retain(|pid| pids.contains(pid));
        let unknown = pids.iter().filter(|pid| !self.contains(**pid) && !self.strangers.contains(pid));
        let mut unknown: Vec<_> = unknown.filter_map(|pid| Some((*pid, procfs::parent_of(*pid)?))).collect();
        let mut new = Vec::new();
        // A child may be listed before its parent.
        while let Some(index) = unknown.iter().position(|(pid, parent)| self.is_member(*pid, *parent)) {
            let (pid, _) = unknown.swap_remove(index);
            self.members.insert(pid);
            new.push(pid);
        }
        self.strangers.extend(unknown.iter().map(|(pid, _)| *pid));
        self.scanned_at = start;
        self.count_scan_time();
        Some(new)
    }

    /// Makes the time since the last scan began count as that scan's, and so delay the next.
    pub fn count_scan_time(&mut self) {
        self.interval = Chore::SCAN.interval_after(clock::monotonic() - self.scanned_at).min(SCAN_INTERVAL);
    }

    fn is_member(&self, pid: u32, parent: u32) -> bool {
        self.contains(parent) || Some(parent) == self.reaper && !is_agent(pid)
    }
}
