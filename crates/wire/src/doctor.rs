//! What the agent finds out about a target. `farprof doctor --format json` prints these types.

use serde::{Deserialize, Serialize};

/// The host's [`crate::session::Request::Doctor`] is answered with one of these.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Findings {
    pub machine: crate::Machine,
    pub hypervisor: Option<String>,
    pub container: Option<String>,
    /// The CPUs of each node, as a list such as `0-7`.
    pub numa_nodes: Vec<String>,
    pub isolated_cpus: Vec<u32>,
    pub pmus: Vec<String>,
    pub gpus: Vec<String>,
    pub rights: Rights,
    pub abilities: Vec<Ability>,
    pub analyses: Vec<Trial>,
    pub recordings: Vec<crate::session::Recording>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rights {
    pub uid: u32,
    /// Those that matter to a profiler.
    pub capabilities: Vec<String>,
    pub perf_event_paranoid: Option<i32>,
    pub ptrace_scope: Option<i32>,
    pub kptr_restrict: Option<i32>,
    pub seccomp_filter: bool,
    /// The profile or context of a security module that confines this user.
    pub security_context: Option<String>,
    /// `None` is unlimited.
    pub locked_memory_bytes: Option<u64>,
    pub open_files: Option<u64>,
}

/// Something that the agent tried to do.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ability {
    pub name: String,
    pub available: bool,
    pub detail: Option<String>,
    pub obstacle: Option<Obstacle>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Obstacle {
    pub cause: Cause,
    /// A clause, such as `kernel.perf_event_paranoid is 3`.
    pub text: String,
    /// One or more sentences.
    pub remedy: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Sysctl,
    Capability,
    Seccomp,
    SecurityModule,
    NoPmu,
    /// The kernel was built without it, or is too old.
    Kernel,
    /// A file system is not mounted, or a resource is used up.
    Setup,
}

/// One analysis, as it ran on a small workload.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    pub analysis: String,
    pub ready: bool,
    pub method: Option<String>,
    pub description: Option<String>,
    pub samples: u64,
    /// What its summary would say, and what it could not measure.
    pub notes: Vec<String>,
    /// The cause and the next step.
    pub failure: Option<String>,
}

/// A process that could be attached to.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RunningProcess {
    pub pid: u32,
    pub name: String,
    /// The start of its command line.
    pub command: String,
    pub user: String,
    pub threads: u32,
    /// Over a moment just now. 100 is one whole CPU.
    pub cpu_percent: f64,
    pub resident_bytes: u64,
    pub needs_sudo: bool,
}
