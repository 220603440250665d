//! What the host keeps between runs. Each entry is a directory that is named in hexadecimal.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, fs};

/// An entry goes once none of its files has been written for this long.
pub const UNUSED: Duration = Duration::from_secs(7 * 24 * 60 * 60);

pub fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// Where this user's programs keep their caches.
pub fn of_user() -> PathBuf {
    let usual = || env::home_dir().unwrap_or_default().join(".cache");
    path_in("XDG_CACHE_HOME").or_else(|| path_in("LOCALAPPDATA")).unwrap_or_else(usual)
}

pub fn age(file: &Path) -> Option<Duration> {
    fs::metadata(file).and_then(|about| about.modified()).ok()?.elapsed().ok()
}

pub fn prune(cache: &Path) {
    let entries = |directory: &Path| fs::read_dir(directory).into_iter().flatten().flatten();
    for entry in entries(cache) {
        let is_ours = entry.file_name().as_encoded_bytes().iter().all(u8::is_ascii_hexdigit);
        let newest = entries(&entry.path()).map(|file| age(&file.path()).unwrap_or_default()).min();
        if is_ours && newest.is_some_and(|age| age > UNUSED) {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}
