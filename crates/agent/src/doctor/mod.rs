//! Finds out what this target can do, by trying it.

mod abilities;
mod gpu;
mod hardware;
mod processes;
mod trial;
mod workload;

use farprof_wire::Analysis;
use farprof_wire::doctor::{Findings, Rights, Trial};
use farprof_wire::session::Recording;

pub use self::processes::list_processes;
pub use self::trial::Sudo;
pub use self::workload::exercise;
use farprof_collector::{self as collector, obstacles};

/// With `sudo`, the analyses run as under `--sudo`. The abilities are always the login user's.
pub fn examine(mut sudo: Option<Sudo>, recordings: Vec<Recording>) -> Findings {
    let rights = obstacles::rights();
    let hypervisor = hardware::hypervisor();

    Findings {
        machine: collector::describe_machine().0,
        container: hardware::container(),
        numa_nodes: hardware::numa_nodes(),
        isolated_cpus: collector::isolated_cpus(),
        pmus: hardware::pmus(),
        gpus: hardware::gpus(),
        abilities: abilities::try_all(&rights, hypervisor.as_deref()),
        analyses: try_analyses(sudo.as_mut(), &rights),
        hypervisor,
        rights,
        recordings,
    }
}

fn try_analyses(mut sudo: Option<&mut Sudo>, rights: &Rights) -> Vec<Trial> {
    let mut trials = Vec::<Trial>::new();
    for analysis in Analysis::ALL {
        let threads = trials.iter().find(|trial| trial.analysis == Analysis::Threading.name());
        trials.push(match (analysis, threads) {
            (Analysis::GpuOffload, Some(threads)) => gpu::trial(threads),
            (Analysis::UarchExploration, _) => trial::judge_uarch(&trials),
            (Analysis::SystemOverview, _) => trial::judge_overview(rights, sudo.is_some()),
            _ => trial::run(analysis, sudo.as_deref_mut()),
        });
    }
    trials
}
