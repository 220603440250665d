//! `uarch-exploration`: the top-down tree, the counters that it needs, and their readings.
//!
//! The agent describes its cores, and the host answers with what to count. The agent never looks at a formula.

use serde::{Deserialize, Serialize};

use crate::{Metric, Note, Role, Unit};

/// The pipeline's issue slots: cycles times its width.
pub const SLOTS: &str = "slots";
/// The label that names the counter of a sample of [`sampled_events`].
pub const EVENT: &str = "sampled-event";
pub const DRAM_READ_BYTES: &str = "dram-read-bytes";
pub const DRAM_WRITE_BYTES: &str = "dram-write-bytes";

/// Counts that are not yet scaled for the time without a counter, and so have no column.
pub fn sampled_events() -> Metric {
    Metric { role: Role::Companion, ..Metric::new("sampled events", Unit::Count) }
}

/// One kind of core.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Core {
    /// Its directory in /sys/bus/event_source/devices.
    pub pmu: String,
    /// The names of the events that the kernel lists there.
    pub aliases: Vec<String>,
    /// The part of /proc/cpuinfo for one of them.
    pub cpuinfo: String,
    /// How many of them are to be sampled.
    pub cpus: u32,
    pub smt: bool,
    /// How many general counters were free while cycles were counted, if that could be tried.
    pub free_counters: Option<u32>,
}

/// The host's answer to a list of [`Core`]s.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Encodings {
    /// Each event that the user named, as `PMU/TERMS/` for each kind of core that has it, or the next step.
    pub events: Vec<(String, Result<Vec<String>, String>)>,
    pub tree: Option<Tree>,
    pub notes: Vec<Note>,
}

/// It is stored in results.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Tree {
    pub processor: String,
    pub pmu: String,
    /// The samples of the first counter are [`SLOTS`], and each of its counts is this many.
    pub slots_per_count: u32,
    pub counters: Vec<TreeCounter>,
    /// In preorder.
    pub nodes: Vec<Node>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TreeCounter {
    pub event: String,
    /// `config` and `config1` of `perf_event_attr`.
    pub config: [u64; 2],
    /// Neighbours with the same number are on the hardware together, or not at all.
    pub group: u16,
    /// Its group takes no turns with the others.
    pub is_pinned: bool,
    /// The counts between its samples. `None` only counts.
    pub period: Option<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    /// From 1, and at most one more than that of the node before.
    pub level: u8,
    pub scale: Scale,
    pub description: String,
    /// A formula of indices into [`Tree::counters`], or why there is none.
    pub counted: Result<Vec<Term<u16>>, String>,
    /// The same, of counters that are sampled. Without it the node has no figure by function.
    pub sampled: Option<Vec<Term<u16>>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scale {
    /// A percentage of all slots, cycles or µops.
    Share(String),
    /// A percentage of the node above.
    OfParent,
    /// Any other figure, with its unit. It explains the node above, and is no part of it.
    Measure(String),
}

/// One step of a formula in postfix order.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Term<Event> {
    Number(f64),
    Count(Event),
    Operator(Operator),
    /// `A if B else C`.
    Choose,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Min,
    Max,
    Less,
    AtMost,
}

/// What the counters of a [`Tree`] did since the reading before. It is stored in results.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reading {
    pub time: u64,
    /// For how long the subject ran on the tree's kind of core.
    pub passed_ns: u64,
    /// For how much of that each counter was on the hardware.
    pub ran_ns: Vec<u64>,
    /// Empty if the counts are not the subject's alone.
    pub counts: Vec<u64>,
}
