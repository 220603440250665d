//! What the supervisor and the collector say to each other, over the collector's stdin and stdout.

use serde::{Deserialize, Serialize};

use crate::{Analysis, SealedChunk};

/// What to record. The host makes it from the command line.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub analysis: Analysis,
    /// Samples a second for each busy thread. `None` takes the method's default.
    pub frequency: Option<u32>,
    pub knobs: Knobs,
    /// Sample only these CPUs. Empty means all.
    pub cpus: Vec<u32>,
    pub start_paused: bool,
    /// Allows methods that stop or trap the threads of a process that we did not launch.
    pub intrusive: bool,
    /// Also attaches to the descendants that the subject's processes already have.
    pub children: bool,
    /// Leave out the processes that the subject starts.
    pub leaves_out_children: bool,
    /// Starts a new segment this often, besides whenever the tables are full.
    pub segment_seconds: Option<f64>,
    pub naming: Naming,
    /// The file that a launched program starts from. The supervisor fills it in.
    pub program: Vec<u8>,
    /// Whether to send [`FromCollector::Log`]. The supervisor fills it in.
    pub debug_log: bool,
    /// Only `gpu-offload` has these, so that no other run uploads them. The host does not yet know the target's kind.
    pub gpu_libraries: Vec<SentLibrary>,
    /// The host's answer to [`FromCollector::WantsEncodings`]. The collector fills it in.
    pub encodings: crate::uarch::Encodings,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SentLibrary {
    pub architecture: String,
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

/// The settings of `--knob`. Each analysis reads its own.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Knobs {
    /// Take the stacks of CPU time from the cycles counter, and not from the timer.
    pub cycles: bool,
    /// Keep the interpreter's own native frames among a script's.
    pub interpreter_frames: bool,
    /// Let stack memory cross the link, for a target that has only perf.
    pub stack_memory: bool,
    pub call_counts: bool,
    pub count_functions: Vec<String>,
    /// Empty takes the default events.
    pub events: Vec<String>,
    /// The deepest level of the top-down tree to count, and to sample.
    pub depth: Option<u8>,
    pub function_depth: Option<u8>,
    /// Record every allocation.
    pub exact: bool,
    /// A fixed mean interval between sampled allocations.
    pub sample_bytes: Option<u32>,
    /// What `latency` times. They come from `--span`.
    pub spans: Vec<crate::latency::SpanSpec>,
    pub trigger: Option<crate::latency::Trigger>,
    /// Count a running process's allocations with uprobes, and put no shim into it.
    pub probes: bool,
    /// Give `memory-access` no heap shim.
    pub leaves_heap_unnamed: bool,
    /// The size from which it names heap blocks.
    pub min_block_bytes: Option<u32>,
    /// Let it also sample accesses with the processor's own events.
    pub precise: bool,
    /// For the `many-cpus` benchmark. No shipped agent reads it.
    pub replayed_cpus: Option<u32>,
}

impl Knobs {
    pub fn counts_calls(&self) -> bool {
        self.call_counts || !self.count_functions.is_empty()
    }
}

/// How the symbolizer on the target works. All paths are the target's.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Naming {
    /// Leave the reading of debug data to the host.
    pub on_host_only: bool,
    pub no_sources: bool,
    /// The host has directories of debug files, which may hold unwind tables.
    pub host_has_files: bool,
    pub search_dirs: Vec<String>,
    pub source_dirs: Vec<String>,
    pub sysroots: Vec<String>,
    /// `None` unless the host keeps the symbols of its runs, and so takes [`crate::Record::Recalled`].
    pub known: Option<Vec<KnownSymbols>>,
}

/// The symbols of one file that the host has from earlier runs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KnownSymbols {
    /// The symbolizer's own name for the file, in the state in which it was read.
    pub key: u64,
    pub starts: Ascending,
}

/// Ascending numbers, each held as its distance from the one before, which takes a byte or two.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ascending(Vec<u64>);

impl Ascending {
    pub fn new(numbers: impl IntoIterator<Item = u64>) -> Self {
        Self(
            numbers
                .into_iter()
                .scan(0, |last, number| Some(number.wrapping_sub(std::mem::replace(last, number))))
                .collect(),
        )
    }

    pub fn iter(&self) -> impl Iterator<Item = u64> {
        self.0.iter().scan(0_u64, |number, step| {
            *number = number.wrapping_add(*step);
            Some(*number)
        })
    }
}

impl std::fmt::Debug for Ascending {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} numbers", self.0.len())
    }
}

/// A module whose debug file on the host may have unwind tables that it lacks itself.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TablesWanted {
    pub module: crate::ModuleId,
    pub path: String,
    pub identity: crate::Identity,
}

/// Which tasks to record. Their later threads and children are always included.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Subject {
    /// A child of the supervisor that waits to exec. Recording starts at its exec.
    Launched {
        pid: u32,
    },
    Pids(Vec<u32>),
    ProcessName(String),
    Unit(String),
    Cgroup(String),
    System,
}

impl Subject {
    /// The pid of the program, if farprof launched it.
    pub fn launched(&self) -> Option<u32> {
        match *self {
            Self::Launched { pid } => Some(pid),
            _ => None,
        }
    }
}

/// The user who logged in, whose rights the symbolizer takes when the collector's are raised.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoginUser {
    pub uid: u32,
    pub gid: u32,
}

/// What processes have used, as `getrusage` gives it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub user_ns: u64,
    pub system_ns: u64,
    pub minor_faults: u64,
    pub major_faults: u64,
    pub switches: u64,
    /// The most that any one of them had resident.
    pub peak_bytes: u64,
}

impl Usage {
    pub fn cpu_ns(&self) -> u64 {
        self.user_ns + self.system_ns
    }

    pub fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    /// What was used after `earlier`.
    pub fn since(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    fn combine(self, other: Self, sum: fn(u64, u64) -> u64) -> Self {
        Self {
            user_ns: sum(self.user_ns, other.user_ns),
            system_ns: sum(self.system_ns, other.system_ns),
            minor_faults: sum(self.minor_faults, other.minor_faults),
            major_faults: sum(self.major_faults, other.major_faults),
            switches: sum(self.switches, other.switches),
            peak_bytes: self.peak_bytes.max(other.peak_bytes),
        }
    }
}

/// The end of stdin means `Stop`.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToCollector {
    /// The first message.
    Start {
        plan: Box<Plan>,
        subject: Subject,
        user: LoginUser,
    },
    Pause,
    Resume,
    Mark(String),
    /// The answer to [`FromCollector::WantsTables`], if the host has any.
    Tables {
        module: crate::ModuleId,
        debug_frame: Vec<u8>,
    },
    /// The answer to [`FromCollector::WantsEncodings`], or the cause and the next step.
    Encodings(Result<Box<crate::uarch::Encodings>, String>),
    /// `reaped` is the kernel's account of a launched program and its reaped descendants.
    Stop {
        reaped: Option<Usage>,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FromCollector {
    /// Recording is armed. A launched program may exec now, with these variables added.
    Ready {
        environment: Vec<(String, String)>,
    },
    /// A line for the user's terminal, such as the processes that matched.
    Notice(String),
    WantsTables(TablesWanted),
    /// During set-up, which waits for the answer.
    WantsEncodings(Vec<crate::uarch::Core>),
    /// The collector drops samples, and counts them, while its stdout is not read.
    Chunk(SealedChunk),
    /// The state after each request, once the program has begun to pause and resume by itself.
    Paused(bool),
    Log(crate::log::Line),
    /// A span has passed [`Knobs::trigger`], so the recording should be kept as it is.
    Triggered,
    /// Every attached process has ended. The collector finishes by itself.
    SubjectEnded,
    /// The cause and the next step. Nothing follows.
    Failed(String),
    /// Everything is sent, the `End` record included. Nothing follows.
    Done,
}
