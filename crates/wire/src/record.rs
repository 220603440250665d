//! The definitions and facts in a result: all but stacks, samples and names.
//!
//! These types are the stored format. Once a version is released, add variants at the end of an
//! enum, and change nothing else without a migration.
//!
//! Times are nanoseconds since the source's [`Record::Started`]. Ids belong to their source, and
//! each segment repeats the definitions that it uses.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};

use crate::{ChunkKind, SealedChunk, columns, format1};

/// Readers refuse a profile with more metrics, or with more keys of labels.
pub const MAX_METRICS: usize = 1 << 12;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u32);
    )*};
}

ids!(
    ModuleId,
    ProcessId,
    ThreadId,
    SeriesId,
    /// A set of labels. Zero is the empty set, which needs no definition. Valid in one segment.
    LabelsId,
    /// An index into the segment's frames.
    FrameId,
    /// An index into the segment's stacks. See [`crate::StackEnd`] for the first few.
    StackId,
);

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Record {
    // In the run segment.
    Run(Run),
    Machine(Machine),
    /// The wall-clock time of time zero.
    Started {
        unix_ns: u64,
    },
    Method(Method),
    Note(Note),
    Mark {
        time: u64,
        name: String,
    },
    /// Recording was paused, or resumed, from here on.
    Paused {
        time: u64,
        paused: bool,
    },
    Counter(Counter),
    Source(SourceText),
    ProgramEnded(ProgramEnd),
    /// The recording ended as planned. A source without this was cut off.
    End {
        time: u64,
    },

    // In the other segments. A later definition of an id replaces the earlier one.
    Module(ModuleId, Module),
    Process(ProcessId, Process),
    Thread(ThreadId, Thread),
    /// The decoder turns it into [`Self::Series`].
    Format1Series(SeriesId, format1::Series),
    /// Keys and values, such as `task`. Each key can be grouped and filtered by.
    Labels(LabelsId, Vec<(String, String)>),
    /// Counts add up.
    Loss {
        time: u64,
        kind: LossKind,
        count: u64,
    },
    /// The decoder turns it into [`Self::Gauge`].
    Format1Gauge(format1::Gauge),
    SymbolStatus(ModuleId, SymbolStatus),
    /// The machine code of a hot function. The kernel's is not read, and has no bytes.
    Code {
        module: ModuleId,
        address: u64,
        #[serde(with = "serde_bytes")]
        bytes: Vec<u8>,
    },
    Identity(ModuleId, crate::Identity),
    /// In the run segment: source of a hot function that the target lacks, or may have changed.
    SourceWanted(crate::SourceSpan),
    /// When this segment began. It is in the first chunk of every segment but the first, so a
    /// result that lacks a run's earlier segments covers the time from its earliest one of these.
    SegmentStart {
        time: u64,
    },
    /// The samples of this series since its last such record replace all its earlier ones, as for
    /// the memory that is live so far. Later ones count only once another follows them.
    Snapshot(SeriesId),
    /// In the run segment: this is a copy with only some of the samples.
    Filtered,

    // Since version 2.
    Series(SeriesId, Series),
    Gauge(Gauge),
    /// In the run segment: this source is one rank of an MPI job that has this many.
    Ranks(u32),
    /// The instruction set of a module's [`Record::Code`], as `uname -m` would name it. Without
    /// this record, it is the machine's.
    Architecture(ModuleId, String),
    /// In the run segment: the width in bits of the machine's widest vectors.
    VectorBits(u32),
    /// The [`Record::Code`] at this address has lines wherever they change, and not only where it was sampled.
    LinedCode(ModuleId, u64),
    /// Never stored: the host puts in its place the symbols at these places among those that it has of `key`.
    /// It comes before the module's first names, so that the host can keep them.
    Recalled {
        module: ModuleId,
        key: u64,
        places: crate::collector::Ascending,
    },
    /// In the run segment.
    TopDown(Box<crate::uarch::Tree>),
    Counted(crate::uarch::Reading),
}

impl Record {
    /// Packs records into a chunk of source 0.
    pub fn seal(segment: u32, records: &[Record]) -> SealedChunk {
        let mut payload = Vec::new();
        columns::put_value(&mut payload, &records);
        SealedChunk::new(ChunkKind::Records, 0, segment, &payload)
    }

    /// Packs any number of records, in chunks that are well within a reader's limits.
    pub fn seal_all(segment: u32, records: &[Record]) -> impl Iterator<Item = SealedChunk> {
        const CHUNK_BYTES: usize = 1 << 20;
        let mut bytes = 0;
        let has_room = move |last: &Record, _: &Record| {
            bytes +=
                postcard::serialize_with_flavor(last, postcard::ser_flavors::Size::default()).unwrap_or(0);
            bytes < CHUNK_BYTES || std::mem::take(&mut bytes) == 0
        };
        records.chunk_by(has_room).map(move |some| Self::seal(segment, some))
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Analysis {
    #[default]
    Hotspots,
    MemoryConsumption,
    Threading,
    HwEvents,
    PerformanceSnapshot,
    HpcPerformance,
    Io,
    SystemOverview,
    Latency,
    GpuOffload,
    MemoryAccess,
    UarchExploration,
}

impl Analysis {
    pub const ALL: [Self; 12] = [
        Self::Hotspots,
        Self::MemoryConsumption,
        Self::Threading,
        Self::HwEvents,
        Self::PerformanceSnapshot,
        Self::HpcPerformance,
        Self::Io,
        Self::SystemOverview,
        Self::Latency,
        Self::GpuOffload,
        Self::MemoryAccess,
        Self::UarchExploration,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Hotspots => "hotspots",
            Self::MemoryConsumption => "memory-consumption",
            Self::Threading => "threading",
            Self::HwEvents => "hw-events",
            Self::PerformanceSnapshot => "performance-snapshot",
            Self::HpcPerformance => "hpc-performance",
            Self::Io => "io",
            Self::SystemOverview => "system-overview",
            Self::Latency => "latency",
            Self::GpuOffload => "gpu-offload",
            Self::MemoryAccess => "memory-access",
            Self::UarchExploration => "uarch-exploration",
        }
    }
}

/// What the user asked for. The host writes it first.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    pub farprof_version: String,
    pub analysis: Analysis,
    /// The target as the user typed it, or `localhost`.
    pub host: String,
    /// The program's name, or what was attached to, such as `pid 41`.
    pub subject: String,
    /// The program's arguments. Exports leave them out.
    pub arguments: Vec<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Machine {
    pub hostname: String,
    pub os: String,
    pub kernel: String,
    /// As `uname -m` prints it.
    pub architecture: String,
    pub cpu_model: String,
    pub cpus: u32,
}

/// How the data was taken. Results compare only when their `name`s agree.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Method {
    /// Such as `cycles`, `cpu-clock` or `ptrace`.
    pub name: String,
    /// For the summary, such as `cpu-clock at 999 Hz, user mode only`.
    pub description: String,
    /// The metric that readers show unless asked for another.
    pub default_metric: String,
}

impl Method {
    /// In the description of a method that does not see the kernel.
    pub const USER_MODE_ONLY: &str = "user mode only";
    /// Begins the description's last part, where only some CPUs were sampled.
    pub const ONLY_CPUS: &str = "only CPUs";

    pub fn is_user_mode_only(&self) -> bool {
        self.description.contains(Self::USER_MODE_ONLY)
    }

    /// The CPUs that were sampled, unless all were.
    pub fn cpus(&self) -> Option<&str> {
        Some(self.description.split_once(Self::ONLY_CPUS)?.1.trim())
    }
}

/// Something that the summary must say.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Note {
    pub doubt: Doubt,
    /// The fact, its cause and the next step, in a sentence or two.
    pub text: String,
}

/// What a note limits trust in. Format 1 has a flag here, whose two values are the first two.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Doubt {
    Nothing,
    Totals,
    /// Only callers, names or labels. Each total is right, or is marked as a lower bound.
    Detail,
}

impl Note {
    pub fn limits_trust(&self) -> bool {
        self.doubt != Doubt::Nothing
    }

    /// In the first result of a rotation, for a target that only the later results have.
    pub fn not_started() -> Self {
        Self { doubt: Doubt::Totals, text: "It had not started yet.".to_owned() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProgramEnd {
    Exited(i32),
    Signalled(i32),
    /// farprof ended it, at `--duration` or when told to stop.
    Stopped,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ModuleKind {
    /// An ELF file or the vdso. Addresses are the file's own virtual addresses.
    Elf,
    /// The kernel, with its modules and BPF programs. Addresses are the running kernel's.
    Kernel,
    /// Generated code. Addresses are whatever its names use.
    Jit,
    /// Interpreted or imported frames. Addresses only pick a name.
    Named,
    /// A mapped file that could not be read, or anonymous memory. Addresses are offsets.
    Opaque,
    /// A frame that is no code, such as `[unsampled]`. The path is its name.
    Marker,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Module {
    pub kind: ModuleKind,
    /// As the profiled process saw it.
    pub path: String,
    /// Empty when there is none.
    pub build_id: Vec<u8>,
}

impl Module {
    /// What makes two modules the same, on any target: a build-id and a file's name.
    pub fn build(&self) -> Option<(Vec<u8>, String)> {
        let name = self.path.rsplit('/').next()?;
        (self.kind == ModuleKind::Elf && !self.build_id.is_empty())
            .then(|| (self.build_id.clone(), name.to_owned()))
    }
}

/// The process of imported stacks that name none. Exports leave it out, so that they read as they came.
pub const NO_PROCESS: &str = "[no process]";

/// One program in one process: an exec starts a new one.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Process {
    pub pid: u32,
    pub name: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Thread {
    pub process: ProcessId,
    pub tid: u32,
    pub name: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Unit {
    Count,
    Nanoseconds,
    Bytes,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Metric {
    pub name: String,
    pub unit: Unit,
    pub role: Role,
    pub aggregation: Aggregation,
}

/// How a metric adds up over time. Over stacks, processes and hosts, all of them are summed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Aggregation {
    /// Each sample adds to the earlier ones, as with CPU time.
    Sum,
    /// What is held at one time, as with live memory. A reading holds until the next replaces it.
    Level,
    /// What a process held when one of its levels was highest.
    Peak,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Role {
    Plain,
    /// Readers give this role to a plain metric that has companions.
    Doubted,
    /// Measured for some functions only, so a zero means "not counted".
    Sparse,
    /// Says how far to trust another metric. It adds up like any other, but has no column.
    Companion,
}

impl Metric {
    pub fn new(name: &str, unit: Unit) -> Self {
        Self { name: name.to_owned(), unit, role: Role::Plain, aggregation: Aggregation::Sum }
    }

    /// The companion that makes this metric an estimate. Its values are variances.
    pub fn variance(&self) -> Self {
        self.companion("variance")
    }

    /// The companion that makes this metric a lower bound, wherever it is not zero.
    pub fn floor(&self) -> Self {
        self.companion("floor")
    }

    fn companion(&self, kind: &str) -> Self {
        Self { name: format!("{kind} of {}", self.name), unit: Unit::Count, role: Role::Companion, ..*self }
    }
}

/// A kind of sample. Each of its samples has one value for each metric, and metrics of the same
/// name add up across series: `[unsampled]` time is a series with `cpu-time` but no `samples`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Series {
    pub name: String,
    pub metrics: Vec<Metric>,
    /// Each sample lasts from its time for as long as its first value, as a wait does.
    pub spans: bool,
}

impl Series {
    /// The metrics of one series add up alike.
    pub fn aggregation(&self) -> Aggregation {
        self.metrics.first().map_or(Aggregation::Sum, |metric| metric.aggregation)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum LossKind {
    /// Records that did not fit in a ring.
    RingFull,
    /// Times that the kernel stopped sampling for the rest of a tick.
    Throttled,
    /// Samples that the agent dropped because the link or the agent was too slow.
    Shed,
}

/// A reading of a level, such as a process's resident size: the highest until its next reading.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gauge {
    pub metric: Metric,
    pub pid: u32,
    pub time: u64,
    pub value: u64,
}

/// A figure for the whole run, or why the target cannot measure it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Counter {
    pub name: String,
    pub unit: String,
    pub value: Result<f64, String>,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SymbolLevel {
    #[default]
    None,
    /// Only the dynamic symbol table.
    Exports,
    Symbols,
    Lines,
}

/// What one search for a module's names gave. The best level counts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SymbolStatus {
    pub level: SymbolLevel,
    /// The files that gave names. Those on the target start with `target:`.
    pub found: Vec<String>,
    pub searched: Vec<String>,
    /// What is wrong or missing, and what to do about it.
    pub advice: Option<String>,
}

/// Some lines of a source file.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SourceText {
    /// As the debug data spells it.
    pub path: String,
    pub first_line: u32,
    pub text: String,
    /// Why it may differ from what was compiled.
    pub doubt: Option<String>,
}

impl SourceText {
    pub fn numbered_lines(&self) -> impl Iterator<Item = (u32, &str)> {
        (self.first_line..u32::MAX).zip(self.text.lines())
    }

    /// The paths of which these hold more than one undoubted version.
    pub fn disputed_paths<'a>(texts: impl IntoIterator<Item = &'a Self>) -> HashSet<&'a str> {
        let mut lines = HashMap::new();
        let mut disputes = |text: &'a Self| {
            text.numbered_lines()
                .any(|(number, line)| *lines.entry((&text.path, number)).or_insert(line) != line)
        };
        texts
            .into_iter()
            .filter(|text| text.doubt.is_none() && disputes(text))
            .map(|text| &*text.path)
            .collect()
    }
}
