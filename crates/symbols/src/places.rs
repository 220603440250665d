//! Where files may be looked for.
//!
//! Invariant: a path from a profiled program or a result never leads out of a [`Root`] or one of
//! the user's directories.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use farprof_elf::Elf;
use farprof_log::Logged;
use rustc_hash::{FxHashMap, FxHashSet};

pub const DEBUG_DIRECTORY: &str = "/usr/lib/debug";
/// The most debug data that the host holds decompressed at a time.
const HOST_MEMORY: u64 = 4 << 30;
const MAX_LINKS: usize = 40;
const MAX_LISTED_FILES: usize = 2_000_000;

/// Gets the debug file with a build-id from elsewhere, and says from where.
pub type Fetch = Box<dyn Fn(&[u8]) -> Option<(PathBuf, String)> + Send + Sync>;

/// A directory that stands for `/`: a process's root, or a sysroot.
#[derive(Debug, Clone)]
pub struct Root {
    directory: PathBuf,
    /// What to show in place of the directory.
    shown: String,
    /// Nothing outside this directory of the root is opened.
    within: &'static str,
}

impl Root {
    /// The root of a running system or process, reached through `directory`.
    pub fn system(directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into(), shown: String::new(), within: "" }
    }

    pub fn sysroot(directory: &Path) -> Self {
        Self {
            shown: directory.to_string_lossy().trim_end_matches('/').to_owned(),
            ..Self::system(directory)
        }
    }

    /// This machine's installed debug files, and nothing else.
    pub fn installed_debug_files() -> Self {
        Self { within: &DEBUG_DIRECTORY[1..], ..Self::system("/") }
    }

    /// Follows `path` as a process with this root would, and gives it with no links left.
    pub(crate) fn resolve(&self, path: &str) -> Option<String> {
        let mut pending: Vec<String> = path.rsplit('/').map(str::to_owned).collect();
        let (mut resolved, mut links) = (Vec::<String>::new(), 0);
        while let Some(name) = pending.pop() {
            match name.as_str() {
                "" | "." => {}
                ".." => drop(resolved.pop()),
                _ if !is_plain_name(&name) => return None,
                _ => {
                    resolved.push(name);
                    let here = self.directory.join(resolved.join("/"));
                    if fs::symlink_metadata(&here).ok()?.is_symlink() {
                        links += 1;
                        let link = fs::read_link(here).ok().filter(|_| links <= MAX_LINKS)?;
                        resolved.truncate(if link.has_root() { 0 } else { resolved.len() - 1 });
                        pending.extend(link.to_str()?.rsplit(std::path::is_separator).map(str::to_owned));
                    }
                }
            }
        }
        let resolved = resolved.join("/");
        Path::new(&resolved).starts_with(self.within).then(|| format!("/{resolved}"))
    }

    pub(crate) fn locate(&self, path: &str) -> Option<Located> {
        let resolved = self.resolve(path)?;
        Some(Located {
            file: self.directory.join(&resolved[1..]),
            shown: self.show(path),
            inside: Some((self.clone(), resolved)),
        })
    }

    pub(crate) fn show(&self, path: &str) -> String {
        format!("{}{path}", self.shown)
    }

    pub(crate) fn may_hold(&self, path: &str) -> bool {
        Path::new(path.trim_start_matches('/')).starts_with(self.within)
    }
}

/// On Windows a name can hold a separator or a drive.
fn is_plain_name(name: &str) -> bool {
    matches!(Path::new(name).components().collect::<Vec<_>>()[..], [Component::Normal(_)])
}

/// A file that may be read.
#[derive(Debug, Clone)]
pub(crate) struct Located {
    pub file: PathBuf,
    pub shown: String,
    /// The root that it was found in, and its path there.
    pub inside: Option<(Root, String)>,
}

impl Located {
    pub fn at(file: &Path) -> Self {
        Self { file: file.to_owned(), shown: file.display().to_string(), inside: None }
    }

    /// The place of a module that is already open, and whose path may now be another file's.
    pub fn opened(path: &str, places: &Places) -> Self {
        let inside = places.roots.first().map(|root| (root.clone(), path.to_owned()));
        Self { file: PathBuf::new(), shown: path.to_owned(), inside }
    }

    pub fn written(&self) -> Option<u64> {
        seconds(fs::metadata(&self.file))
    }

    /// Opening a pipe can block, opening a device can act, and files in /proc claim no size.
    pub fn open(&self) -> Option<File> {
        fs::metadata(&self.file).ok().filter(|about| about.is_file() && about.len() > 0)?;
        File::open(&self.file).ok_or_log(format_args!("open {}", self.shown))
    }
}

/// When a file was last written, in seconds since 1970.
pub fn seconds(about: std::io::Result<fs::Metadata>) -> Option<u64> {
    Some(about.ok()?.modified().ok()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs())
}

/// A kernel module's name has `_` where its file's may have `-`.
fn listed_name(name: &str) -> String {
    if name.contains(".ko") { name.replace('-', "_") } else { name.to_owned() }
}

/// The files under some directories, listed when first needed.
#[derive(Default)]
pub(crate) struct Directories {
    pub paths: Vec<PathBuf>,
    by_name: OnceLock<FxHashMap<String, Vec<PathBuf>>>,
    by_build_id: OnceLock<FxHashMap<Vec<u8>, Vec<PathBuf>>>,
}

impl Directories {
    fn new(paths: Vec<PathBuf>) -> Arc<Self> {
        Arc::new(Self { paths, ..Self::default() })
    }

    /// The files with the same last component as `path`.
    pub fn named(&self, path: &str) -> &[PathBuf] {
        self.list().get(&listed_name(file_name(path))).map_or(&[], Vec::as_slice)
    }

    pub fn with_build_id(&self, build_id: &[u8]) -> &[PathBuf] {
        let index = self.by_build_id.get_or_init(|| {
            let mut index = FxHashMap::<_, Vec<_>>::default();
            for path in self.files() {
                let Some(mut file) = Located::at(path).open() else { continue };
                let mut magic = [0; 4];
                if file.read_exact(&mut magic).is_ok()
                    && magic == *b"\x7fELF"
                    && let Ok(elf) = Elf::open(&file)
                {
                    index.entry(elf.build_id).or_default().push(path.clone());
                }
            }
            index
        });
        index.get(build_id).map_or(&[], Vec::as_slice)
    }

    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        self.list().values().flatten()
    }

    fn list(&self) -> &FxHashMap<String, Vec<PathBuf>> {
        self.by_name.get_or_init(|| {
            let (mut files, mut seen) = (FxHashMap::<_, Vec<_>>::default(), FxHashSet::default());
            let mut pending: Vec<_> = self.paths.iter().rev().cloned().collect();
            for _ in 0..MAX_LISTED_FILES {
                let Some(path) = pending.pop() else { break };
                if !path.is_dir() {
                    let name = listed_name(&path.file_name().unwrap_or_default().to_string_lossy());
                    files.entry(name).or_default().push(path);
                } else if !path.ends_with(".git") && path.canonicalize().is_ok_and(|real| seen.insert(real)) {
                    let first = pending.len();
                    let entries = fs::read_dir(&path).logged(format_args!("list {}", path.display()));
                    pending.extend(entries.into_iter().flatten().flatten().map(|entry| entry.path()));
                    pending[first..].sort_unstable_by(|a, b| b.cmp(a));
                }
            }
            files
        })
    }
}

pub(crate) fn file_name(path: &str) -> &str {
    path.rsplit(['/', '\\']).next().unwrap_or(path)
}

/// The places that one side searches. Clones share their listings and their memory budget.
#[derive(Clone)]
pub struct Places {
    pub(crate) roots: Vec<Root>,
    pub(crate) search: Arc<Directories>,
    pub(crate) sources: Arc<Directories>,
    pub(crate) fetch: Option<Arc<Fetch>>,
    /// Goes before every path that is shown.
    pub(crate) side: &'static str,
    /// How many more bytes may be decompressed.
    pub(crate) memory: Arc<AtomicU64>,
    /// When the module that they are searched for was written, in seconds since 1970.
    pub built: Option<u64>,
}

impl Places {
    pub fn on_host(roots: Vec<Root>, search_dirs: Vec<PathBuf>, source_dirs: Vec<PathBuf>) -> Self {
        Self {
            roots,
            search: Directories::new(search_dirs),
            sources: Directories::new(source_dirs),
            fetch: None,
            side: "",
            memory: Arc::new(AtomicU64::new(HOST_MEMORY)),
            built: None,
        }
    }

    /// `memory` bounds what is decompressed, for all modules together.
    pub fn on_target(naming: &farprof_wire::collector::Naming, memory: u64) -> Self {
        let paths = |paths: &[String]| paths.iter().map(PathBuf::from).collect();
        let sysroots = naming.sysroots.iter().map(|path| Root::sysroot(path.as_ref()));
        let roots = sysroots.chain([Root::system("/")]).collect();
        Self {
            side: "target:",
            memory: Arc::new(AtomicU64::new(memory)),
            ..Self::on_host(roots, paths(&naming.search_dirs), paths(&naming.source_dirs))
        }
    }

    pub(crate) fn memory_left(&self) -> u64 {
        self.memory.load(Relaxed)
    }

    /// The same places, and after them a server.
    pub fn with_fetch(&self, fetch: Option<Fetch>) -> Self {
        Self { fetch: fetch.map(Arc::new), ..self.clone() }
    }

    /// The same places, with a process's own root before them.
    pub fn inside(&self, root: Root) -> Self {
        let mut places = self.clone();
        places.roots.insert(0, root);
        places
    }

    /// The file at `path` in each root, then the files of that name in the search directories.
    pub(crate) fn candidates<'a>(&'a self, path: &'a str) -> impl Iterator<Item = Located> + 'a {
        let listed = std::iter::once(()).flat_map(|()| self.search.named(path));
        self.roots.iter().filter_map(|root| root.locate(path)).chain(listed.map(|file| Located::at(file)))
    }
}
