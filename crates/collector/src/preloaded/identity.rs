//! Our pid for a process that knows only its own, which differs in another pid namespace.

use farprof_shm::kernel;
use farprof_sys::procfs;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Identity {
    Pid(u32),
    Gone,
    /// It may still run: we may not look at it, or the kernel is older than 4.1.
    Hidden,
}

/// A process's pid in its own namespace.
fn inner_pid(pid: u32) -> Option<u32> {
    procfs::field(&procfs::status(pid), "NStgid")?.split_whitespace().last()?.parse().ok()
}

impl Identity {
    /// `namespace` is the inode of its pid namespace, or zero.
    pub fn find(own_pid: u32, namespace: u64) -> Self {
        if [0, kernel::pid_namespace()].contains(&namespace) {
            return Self::Pid(own_pid);
        }
        let mut otherwise = if inner_pid(std::process::id()).is_some() { Self::Gone } else { Self::Hidden };
        // It is likely to be among the newest.
        for pid in procfs::pids().into_iter().rev() {
            match rustix::fs::stat(format!("/proc/{pid}/ns/pid")).map(|stat| stat.st_ino) {
                Ok(theirs) if theirs == namespace && inner_pid(pid) == Some(own_pid) => {
                    return Self::Pid(pid);
                }
                Err(_) if pid != own_pid && inner_pid(pid) == Some(own_pid) => otherwise = Self::Hidden,
                _ => {}
            }
        }
        otherwise
    }

    pub fn pid(self) -> Option<u32> {
        if let Self::Pid(pid) = self { Some(pid) } else { None }
    }
}
