//! What is known of a profile without a query.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;

use farprof_wire::*;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::Serialize;

use crate::names::Names;
use crate::segment::Segment;
use crate::shape::ShapeCache;
use crate::{ResultFile, Window};

/// One or more results, read as one. It can be queried from many threads at once.
#[derive(Default)]
pub struct Profile {
    pub files: Vec<ResultFile>,
    pub sources: Vec<Source>,
    /// The default metric comes first.
    pub metrics: Vec<Metric>,
    /// The keys of all labels, such as `task`.
    pub label_keys: Vec<String>,
    pub modules: Vec<ModuleInfo>,
    /// In order of time.
    pub marks: Vec<Mark>,
    /// Each with its index into `sources`. A file on which they agree may be listed for only one.
    pub source_texts: Vec<(usize, SourceText)>,
    /// The wall-clock time of time zero.
    pub started_unix_ns: Option<u64>,
    /// From the start of the first segment that was kept, to the end of the recording.
    pub extent: Window,
    pub(crate) companions: Vec<Metric>,
    pub(crate) segments: Vec<Segment>,
    pub(crate) names: Names,
    pub(crate) shapes: ShapeCache,
    /// How many more bytes of unpacked stacks, and of unpacked columns, may be kept.
    pub(crate) stack_budget: AtomicUsize,
    pub(crate) column_budget: AtomicUsize,
}

/// The recording of one target.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Source {
    /// An index into [`Profile::files`].
    pub file: usize,
    pub run: Run,
    pub machine: Option<Machine>,
    pub method: Option<Method>,
    pub started_unix_ns: Option<u64>,
    /// The profile's time at this source's time zero. It is already added to every time here.
    pub offset: u64,
    /// Where the part that was kept starts.
    #[serde(skip)]
    pub begin: u64,
    /// `None` when it was cut off, or is still being written.
    pub end: Option<u64>,
    pub program_end: Option<ProgramEnd>,
    pub lacks_early_segments: bool,
    pub is_filtered_copy: bool,
    /// When recording paused (`true`) and resumed.
    pub pauses: Vec<(u64, bool)>,
    pub notes: Vec<Note>,
    pub counters: Vec<Counter>,
    pub losses: BTreeMap<LossKind, u64>,
    #[serde(skip)]
    pub gauges: Vec<Gauge>,
    #[serde(skip)]
    pub processes: FxHashMap<ProcessId, Process>,
    #[serde(skip)]
    pub threads: FxHashMap<ThreadId, Thread>,
    #[serde(skip)]
    pub series: FxHashMap<SeriesId, Series>,
    /// Indices into [`Profile::modules`].
    #[serde(skip)]
    pub(crate) modules: FxHashMap<ModuleId, usize>,
}

/// A module. One build of an ELF file is one module, however many sources have it.
#[derive(Debug, Clone)]
pub struct ModuleInfo {
    pub module: Module,
    /// The value of the `module` key: the file's name without its directory.
    pub name: String,
    /// All searches for its names, merged.
    pub status: Option<SymbolStatus>,
    /// The machine code of hot functions, by address.
    pub code: BTreeMap<u64, Vec<u8>>,
    /// The first of [`Profile::sources`] that has it.
    pub source: usize,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct Mark {
    pub time: u64,
    pub name: String,
    pub host: String,
}

/// Who took a sample.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
pub struct ThreadInfo<'a> {
    pub thread: &'a str,
    pub tid: u32,
    pub process: &'a str,
    pub pid: u32,
}

impl Source {
    /// As for a target that could not be reached.
    pub fn never_started(&self) -> bool {
        self.started_unix_ns.is_none() && self.series.is_empty() && self.end.is_none()
    }

    /// How long recording was paused, given when it ended.
    pub fn paused_time(&self, end: u64) -> u64 {
        let until = self.pauses.iter().skip(1).map(|next| next.0).chain([self.end.unwrap_or(end)]);
        let pauses = self.pauses.iter().zip(until).filter(|(pause, _)| pause.1);
        pauses.fold(0, |sum, (pause, until)| sum.saturating_add(until.saturating_sub(pause.0)))
    }

    /// Of those with samples. A thread that calls exec is still one thread, and id zero is none.
    pub fn thread_count(&self) -> usize {
        self.threads.values().map(|thread| thread.tid).filter(|tid| *tid != 0).collect::<FxHashSet<_>>().len()
    }

    pub fn process_count(&self) -> usize {
        self.processes
            .values()
            .map(|process| process.pid)
            .filter(|pid| *pid != 0)
            .collect::<FxHashSet<_>>()
            .len()
    }

    pub fn thread(&self, id: ThreadId) -> ThreadInfo<'_> {
        const UNKNOWN: (&str, u32) = ("[unknown]", 0);
        let thread = self.threads.get(&id);
        let process = thread.and_then(|thread| self.processes.get(&thread.process));
        let (process, pid) = process.map_or(UNKNOWN, |process| (&process.name, process.pid));
        let (thread, tid) = thread.map_or(UNKNOWN, |thread| (&thread.name, thread.tid));
        ThreadInfo { thread, tid, process, pid }
    }
}

impl Profile {
    /// Keeps up to 1 GB of unpacked columns, for a caller that will ask many queries.
    pub fn interactive(mut self) -> Self {
        self.column_budget = AtomicUsize::new(1 << 30);
        self
    }
}

/// Such as `exited with status 1`.
pub fn describe_end(end: ProgramEnd) -> String {
    // Linux's numbers, whatever this host is.
    const SIGNALS: [&str; 15] = [
        "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE",
        "ALRM", "TERM",
    ];
    match end {
        ProgramEnd::Exited(status) => format!("exited with status {status}"),
        ProgramEnd::Signalled(signal) => match SIGNALS.get((signal as usize).wrapping_sub(1)) {
            Some(name) => format!("killed by signal {signal} (SIG{name})"),
            None => format!("killed by signal {signal}"),
        },
        ProgramEnd::Stopped => "stopped by farprof".to_owned(),
    }
}
