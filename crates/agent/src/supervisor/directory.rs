//! Where the supervisor keeps pushed programs and detached recordings.

use std::fs::DirBuilder;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::Context;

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

/// Each directory that [`create`] may have used.
pub fn existing() -> Vec<PathBuf> {
    let mut found: Vec<PathBuf> = candidates().filter(|path| is_private(path)).collect();
    found.sort();
    found.dedup();
    found
}

/// Each private directory that there is or can be, the best first. It is made when it is reached.
pub fn private_directories() -> impl Iterator<Item = PathBuf> {
    candidates().filter(|base| {
        let _ = DirBuilder::new().mode(0o700).create(base);
        is_private(base)
    })
}

/// A new private directory, which is removed with all in it unless it is kept.
pub fn create(parent: &str, prefix: &str) -> anyhow::Result<tempfile::TempDir> {
    let mut refusals = Vec::new();
    let made = private_directories().find_map(|base| {
        let parent = base.join(parent);
        let made = DirBuilder::new().mode(0o700).recursive(true).create(&parent);
        made.and_then(|()| tempfile::Builder::new().prefix(prefix).tempdir_in(parent))
            .map_err(|error| refusals.push(error.to_string()))
            .ok()
    });
    made.with_context(|| {
        format!(
            "cannot make a private directory: {}\nName a writable one with --target-install-dir.",
            refusals.join("; ")
        )
    })
}
