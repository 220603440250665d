//! What is known of a profile without a query.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;

use farprof_wire::*;
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::by_stack::StackSumsCache;
use crate::levels::Level;
use crate::names::Names;
use crate::segment::Segment;
use crate::shape::ShapeCache;
use crate::{Part, ResultFile, Window};

/// One or more results, read as one. It can be queried from many threads at once.
#[derive(Default)]
pub struct Profile {
    pub files: Vec<ResultFile>,
    pub sources: Vec<Source>,
    pub parts: Vec<Part>,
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
    /// Two files that hold the same time of one recording.
    pub(crate) overlap: Option<[usize; 2]>,
    pub(crate) companions: Vec<Metric>,
    /// For each span, the length from which it is among the slowest 1%.
    pub(crate) slow_limits: BTreeMap<String, u64>,
    pub(crate) segments: Vec<Segment>,
    pub(crate) names: Names,
    pub(crate) uarch: crate::uarch::Uarch,
    pub(crate) shapes: ShapeCache,
    /// Only when it is [`Self::interactive`].
    pub(crate) stack_sums: Option<StackSumsCache>,
    pub(crate) code: std::sync::OnceLock<crate::code::AllCode>,
    /// How many more bytes of unpacked stacks, and of unpacked columns, may be kept.
    pub(crate) stack_budget: AtomicUsize,
    pub(crate) column_budget: AtomicUsize,
}

/// The recording of one target, which may be in several files.
#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Source {
    /// An index into [`Profile::files`]: that of its last part.
    pub file: usize,
    pub run: Run,
    pub machine: Option<Machine>,
    /// The width of the machine's widest vectors.
    pub vector_bits: Option<u32>,
    pub method: Option<Method>,
    pub started_unix_ns: Option<u64>,
    /// The profile's time at this source's time zero. It is already added to every time here.
    pub offset: u64,
    /// How many ranks its MPI job has, if it is one of them.
    pub job_ranks: Option<u32>,
    /// The time that each of its parts covers, in order.
    #[serde(skip)]
    pub(crate) covered: Vec<Window>,
    /// `None` when it was cut off, or is still being written.
    pub end: Option<u64>,
    pub program_end: Option<ProgramEnd>,
    pub lacks_early_segments: bool,
    pub is_filtered_copy: bool,
    /// When recording paused (`true`) and resumed.
    pub pauses: Vec<(u64, bool)>,
    #[serde(serialize_with = "serialize_notes")]
    pub notes: Vec<Note>,
    pub counters: Vec<Counter>,
    pub losses: BTreeMap<LossKind, u64>,
    #[serde(skip)]
    pub(crate) tree: Option<std::sync::Arc<uarch::Tree>>,
    /// In order, and in the source's own time.
    #[serde(skip)]
    pub(crate) readings: Vec<uarch::Reading>,
    /// Held until they are made into `levels`.
    #[serde(skip)]
    pub(crate) gauges: Vec<Gauge>,
    #[serde(skip)]
    pub(crate) levels: Vec<Level>,
    #[serde(skip)]
    pub processes: FxHashMap<ProcessId, Process>,
    #[serde(skip)]
    pub threads: FxHashMap<ThreadId, Thread>,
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
    /// The addresses of those that have lines for all their instructions.
    pub(crate) lined_code: std::collections::BTreeSet<u64>,
    /// The instruction set of that code, if it was recorded.
    pub architecture: Option<String>,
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

impl ModuleInfo {
    /// The start and the bytes of the stored function that holds `address`.
    pub fn code_around(&self, address: u64) -> Option<(u64, &[u8])> {
        let (start, code) = self.code.range(..=address).next_back()?;
        (address - start < code.len() as u64).then_some((*start, code))
    }
}

impl Source {
    /// As for a target that could not be reached.
    pub fn never_started(&self) -> bool {
        self.started_unix_ns.is_none() && self.threads.is_empty() && self.end.is_none()
    }

    /// For how much of `window` it was paused.
    pub(crate) fn paused_time(&self, window: Window) -> u64 {
        let ends = self.pauses.iter().skip(1).map(|next| next.0).chain([u64::MAX]);
        let pauses = self.pauses.iter().zip(ends).filter(|(pause, _)| pause.1);
        let lengths =
            pauses.map(|(pause, end)| self.covered_time(Window { begin: pause.0, end }.overlap(window)));
        lengths.fold(0, u64::saturating_add)
    }

    /// How much of `window` it covers, paused or not.
    pub(crate) fn covered_time(&self, window: Window) -> u64 {
        self.covered.iter().map(|covered| covered.overlap(window).length()).fold(0, u64::saturating_add)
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
    /// The metric of exactly this name.
    pub fn metric(&self, name: &str) -> Option<&Metric> {
        self.metrics.iter().find(|metric| metric.name == name)
    }

    /// Keeps up to 1 GB of unpacked columns, and the latest sums, for a caller that will ask many queries.
    pub fn interactive(mut self) -> Self {
        self.column_budget = AtomicUsize::new(1 << 30);
        self.stack_sums = Some(StackSumsCache::default());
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

fn serialize_notes<S: serde::Serializer>(notes: &[Note], serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Shown<'a> {
        limits_trust: bool,
        text: &'a str,
    }
    serializer
        .collect_seq(notes.iter().map(|note| Shown { limits_trust: note.limits_trust(), text: &note.text }))
}
