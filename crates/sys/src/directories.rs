//! The directories in which the agent may keep files. Only its own user can enter them.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use farprof_log::info;

/// The agent's own directory comes first. An agent that an administrator installed cannot write there.
fn candidates() -> impl Iterator<Item = PathBuf> {
    let agents = std::env::current_exe().ok().and_then(|agent| Some(agent.parent()?.to_owned()));
    let name = format!("farprof-{}", rustix::process::geteuid().as_raw());
    agents.into_iter().chain(["/var/tmp", "/tmp", "/dev/shm"].map(|base| Path::new(base).join(&name)))
}

fn is_private(path: &Path) -> bool {
    let ours = |found: std::fs::Metadata| {
        found.is_dir() && found.uid() == rustix::process::geteuid().as_raw() && found.mode() & 0o077 == 0
    };
    path.symlink_metadata().is_ok_and(ours)
}

/// Each directory that [`private`] may have given.
pub fn existing() -> Vec<PathBuf> {
    let mut found: Vec<PathBuf> = candidates().filter(|path| is_private(path)).collect();
    found.sort();
    found.dedup();
    found
}

/// Each private directory that there is or can be, the best first. It is made when it is reached.
pub fn private() -> impl Iterator<Item = PathBuf> {
    candidates().filter(|base| {
        let made = DirBuilder::new().mode(0o700).create(base);
        let is_usable = is_private(base);
        if let (false, Err(error)) = (is_usable, made) {
            info!("{} is no private directory of ours, and cannot be made: {error}", base.display());
        }
        is_usable
    })
}

/// One that exists, and in which a few megabytes mean nothing. On a board they may be memory.
pub fn roomy() -> Option<PathBuf> {
    const ROOM: u64 = 1 << 30;
    let has_room = |path: &PathBuf| {
        rustix::fs::statvfs(path).is_ok_and(|disk| disk.f_bavail.saturating_mul(disk.f_frsize) >= ROOM)
    };
    candidates().filter(|path| is_private(path)).find(has_room)
}
