//! The results that the server may read. A request names one by its number, never by a path.
//! One result can be several files, as those of a job's ranks are.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use farprof_profile::{Error, Profile, Result};
use farprof_session::lock;
use serde::Serialize;

/// Two to compare, and one more to go back to.
const KEPT_OPEN: usize = 3;
/// The several questions of one redraw share one reading of a result that is growing.
const FRESH_FOR: Duration = Duration::from_millis(700);

/// Changes when a file does, or when its recording ends.
#[derive(Clone, PartialEq, Eq, Serialize)]
pub struct Stamp {
    size: u64,
    modified: Option<Duration>,
    live: bool,
}

impl Stamp {
    fn of(files: &[PathBuf]) -> Option<Self> {
        files.iter().filter_map(|file| Self::of_file(file)).reduce(|all, one| Self {
            size: all.size.saturating_add(one.size),
            modified: all.modified.max(one.modified),
            live: all.live || one.live,
        })
    }

    fn of_file(path: &Path) -> Option<Self> {
        let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
        let live = matches!(File::open(path).ok()?.try_lock_shared(), Err(TryLockError::WouldBlock));
        let modified =
            metadata.modified().ok().and_then(|time| time.duration_since(SystemTime::UNIX_EPOCH).ok());
        Some(Self { size: metadata.len(), modified, live })
    }
}

#[derive(Serialize)]
pub struct Entry {
    name: String,
    stamp: Option<Stamp>,
}

pub struct Opened {
    pub profile: Profile,
    /// Of each result, from just before it was read.
    pub stamps: Vec<Option<Stamp>>,
    paths: Vec<Vec<PathBuf>>,
    at: Instant,
}

impl Opened {
    fn is_current(&self, stamps: &[Option<Stamp>]) -> bool {
        self.stamps.iter().zip(stamps).all(|pair| match pair {
            (Some(old), Some(new)) if new.live && new.size > old.size => self.at.elapsed() < FRESH_FOR,
            (old, new) => old == new,
        })
    }
}

pub struct Library {
    paths: Mutex<Vec<Vec<PathBuf>>>,
    /// The most recently used first.
    opened: Mutex<Vec<Arc<Opened>>>,
}

impl Library {
    pub fn new(paths: Vec<Vec<PathBuf>>) -> Self {
        Self { paths: Mutex::new(paths), opened: Mutex::default() }
    }

    /// Returns its number. The name of a collection that wrote nothing is used again.
    pub fn add(&self, path: &Path) -> usize {
        let mut paths = lock(&self.paths);
        paths.iter().position(|known| *known == [path]).unwrap_or_else(|| {
            paths.push(vec![path.to_owned()]);
            paths.len() - 1
        })
    }

    pub fn entries(&self) -> Vec<Entry> {
        let entry = |files: &Vec<PathBuf>| {
            let name = match &files[..] {
                [first, _, ..] => format!("{} and {} more", first.display(), files.len() - 1),
                _ => files.iter().map(|file| file.display().to_string()).collect(),
            };
            Entry { name, stamp: Stamp::of(files) }
        };
        lock(&self.paths).iter().map(entry).collect()
    }

    /// Reads these results as one, again if they have changed.
    pub fn open(&self, numbers: &[usize]) -> Result<Arc<Opened>> {
        let paths: Option<Vec<_>> =
            numbers.iter().map(|number| lock(&self.paths).get(*number).cloned()).collect();
        let unknown = || Error::Query("this server has no such result\nPick one from the list.".to_owned());
        let paths = paths.filter(|paths| !paths.is_empty()).ok_or_else(unknown)?;
        // The lock is held while reading, so that questions that come together read it once.
        let mut opened = lock(&self.opened);
        let stamps: Vec<_> = paths.iter().map(|path| Stamp::of(path)).collect();
        let known = opened.iter().position(|known| known.paths == paths).map(|place| opened.remove(place));
        let current = match known.filter(|known| known.is_current(&stamps)) {
            Some(known) => known,
            None => {
                let profile = Profile::open(&paths.concat())?.interactive();
                let new = Arc::new(Opened { profile, stamps, paths, at: Instant::now() });
                // One that grows is read again too soon to gain by it. A question meets any error itself.
                if !new.stamps.iter().flatten().any(|stamp| stamp.live) {
                    let new = new.clone();
                    std::thread::spawn(move || new.profile.prepare());
                }
                new
            }
        };
        opened.insert(0, current.clone());
        opened.truncate(KEPT_OPEN);
        Ok(current)
    }
}
