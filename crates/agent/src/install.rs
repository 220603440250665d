//! Checks this executable, and keeps the cache that it lives in. The host's `deploy.sh` calls both.

use std::fs::{self, File, FileTimes};
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};

/// Another run may be about to start, or still be uploading, a file as fresh as this.
const IN_USE: Duration = Duration::from_secs(10 * 60);
const UNUSED: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// Other builds to keep, for a user who goes back and forth between hosts.
const SPARE_AGENTS: usize = 2;

/// `verify CHECKSUM` only checks. `install CHECKSUM NAME` then takes that name and prunes the cache.
pub fn run(arguments: &[String]) -> Result<()> {
    let (checksum, name) = match arguments {
        [role, checksum] if role == "verify" => (checksum, None),
        [role, checksum, name] if role == "install" && is_agent(name) => (checksum, Some(name)),
        _ => bail!("usage: verify CHECKSUM | install CHECKSUM agent-HASH"),
    };
    let path = std::env::current_exe().context("the agent needs /proc to be mounted")?;
    // Another run's upload may just have replaced the file at `path`.
    let bytes = fs::read("/proc/self/exe").context("cannot read the agent")?;
    ensure!(crc32fast::hash(&bytes).to_string() == *checksum, "the agent's checksum is wrong");
    if let (Some(name), Some(directory)) = (name, path.parent()) {
        let installed = directory.join(name);
        if path.file_name().is_some_and(|own| own.as_encoded_bytes().starts_with(b"upload-")) {
            adopt(&path, &installed).context("cannot rename the agent")?;
        }
        // A cache that has become read-only still serves.
        let now = SystemTime::now();
        let _ = File::open(&installed).and_then(|file| file.set_times(FileTimes::new().set_accessed(now)));
        prune(directory, name, now);
    }
    Ok(())
}

/// Leaves a good copy in place: a simultaneous run may have started it, and will start it again by its path.
fn adopt(upload: &Path, installed: &Path) -> io::Result<()> {
    let contents = |path: &Path| io::Result::Ok((fs::metadata(path)?.permissions(), fs::read(path)?));
    if fs::hard_link(upload, installed).is_ok() || contents(installed).ok() == Some(contents(upload)?) {
        fs::remove_file(upload)
    } else {
        fs::rename(upload, installed)
    }
}

fn is_agent(name: &str) -> bool {
    name.strip_prefix("agent-").is_some_and(|hash| hash.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn prune(directory: &Path, current: &str, now: SystemTime) {
    let mut agents = Vec::new();
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let (Ok(name), Ok(file)) = (entry.file_name().into_string(), entry.metadata()) else { continue };
        let age = |time: io::Result<_>| {
            time.ok().and_then(|time| now.duration_since(time).ok()).unwrap_or_default()
        };
        if is_agent(&name) && name != current {
            agents.push((age(file.accessed()), entry.path()));
        } else if name.starts_with("upload-") && age(file.modified()) > IN_USE {
            let _ = fs::remove_file(entry.path());
        }
    }
    agents.sort();
    for (rank, (age, path)) in agents.into_iter().enumerate() {
        if age > if rank < SPARE_AGENTS { UNUSED } else { IN_USE } {
            let _ = fs::remove_file(path);
        }
    }
}
