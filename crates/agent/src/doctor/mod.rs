//! Finds out what this target can do, by trying it.

mod abilities;
mod hardware;
mod processes;
mod trial;
mod workload;

use farprof_wire::Analysis;
use farprof_wire::doctor::Findings;
use farprof_wire::session::Recording;

pub use self::processes::list_processes;
pub use self::trial::Sudo;
pub use self::workload::exercise;
use farprof_collector::{self as collector, obstacles};

/// With `sudo`, the analyses run as under `--sudo`. The abilities are always the login user's.
pub fn examine(mut sudo: Option<Sudo>, recordings: Vec<Recording>) -> Findings {
    let rights = obstacles::rights();
    let hypervisor = hardware::hypervisor();
    let trial = |analysis| match analysis {
        Analysis::SystemOverview => trial::judge_overview(&rights, sudo.is_some()),
        _ => trial::run(analysis, sudo.as_mut()),
    };
    Findings {
        machine: collector::describe_machine().0,
        container: hardware::container(),
        numa_nodes: hardware::numa_nodes(),
        isolated_cpus: collector::isolated_cpus(),
        pmus: hardware::pmus(),
        gpus: hardware::gpus(),
        abilities: abilities::try_all(&rights, hypervisor.as_deref()),
        analyses: Analysis::ALL.into_iter().map(trial).collect(),
        hypervisor,
        rights,
        recordings,
    }
}
