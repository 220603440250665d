//! Each process's MPI rank, from the variables that its launcher gave it.

use farprof_capture::TaskEvent;
use farprof_sys::procfs;
use farprof_wire::hpc::rank_and_size;
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
pub struct Ranks {
    by_pid: FxHashMap<u32, u32>,
    /// The processes whose environment has not been read since their exec.
    unread: FxHashSet<u32>,
    seen: FxHashSet<u32>,
    job_size: u32,
}

impl Ranks {
    pub fn of(&self, pid: u32) -> Option<u32> {
        self.by_pid.get(&pid).copied()
    }

    /// Returns whether the process has an environment yet.
    pub fn read(&mut self, pid: u32) -> bool {
        let variables = std::fs::read(format!("{}/environ", procfs::live_directory(pid))).unwrap_or_default();
        let number = |name: &str| {
            let mut entries = variables.split(|byte| *byte == 0);
            let value = entries.find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
            str::from_utf8(value).ok()?.parse().ok()
        };
        if let Some((rank, size)) = rank_and_size(number) {
            self.by_pid.insert(pid, rank);
            self.seen.insert(rank);
            self.job_size = self.job_size.max(size.unwrap_or(0));
        }
        !variables.is_empty()
    }

    pub fn observe(&mut self, event: &TaskEvent) {
        match *event {
            TaskEvent::Fork { pid, parent_pid, .. } if pid != parent_pid => match self.of(parent_pid) {
                Some(rank) => _ = self.by_pid.insert(pid, rank),
                None => _ = self.by_pid.remove(&pid),
            },
            // The kernel reports an exec before it sets the environment up, and the libraries after.
            TaskEvent::Name { pid, exec: true, .. } => _ = self.unread.insert(pid),
            TaskEvent::Map { pid, .. } if self.unread.contains(&pid) && self.read(pid) => {
                _ = self.unread.remove(&pid)
            }
            TaskEvent::Exit { pid, tid } if pid == tid => _ = self.unread.remove(&pid),
            _ => {}
        }
    }

    /// How many ranks were seen and how many the job has, if it has more.
    pub fn missing(&self) -> Option<(usize, u32)> {
        (self.seen.len() < self.job_size as usize).then_some((self.seen.len(), self.job_size))
    }
}
