//! The names that a result of `hpc-performance` gives its data, and the libraries that it knows.

use crate::{Frame, ModuleId};

/// The part of `cpu-time` that is in an OpenMP runtime or an MPI call, and the rest of it.
pub const SPIN_TIME: &str = "spin-time";
pub const EFFECTIVE_TIME: &str = "effective-time";
pub const MPI_TIME: &str = "mpi-time";
pub const MPI_COUNT: &str = "mpi-count";
/// From a region's fork to its join, in the thread that forked it.
pub const REGION_TIME: &str = "region-time";
pub const REGION_COUNT: &str = "region-count";
/// The part of `region-time` that an even split of the work would save.
pub const IMBALANCE_TIME: &str = "imbalance-time";

pub const RANK: &str = "rank";
/// The innermost OpenMP region. It is stored as [`region_label`] gives it, and readers name it.
pub const REGION: &str = "region";
/// On a region's own metrics: how many threads it had, and `true` if they made tasks.
pub const TEAM_SIZE: &str = "team-size";
pub const HAS_TASKS: &str = "has-tasks";

/// A region is known by the first instruction of its body.
pub fn region_label(body: Frame) -> String {
    format!("{}:{:#x}", body.module.0, body.address)
}

pub fn region_body(label: &str) -> Option<Frame> {
    let (module, address) = label.split_once(":0x")?;
    Some(Frame { module: ModuleId(module.parse().ok()?), address: u64::from_str_radix(address, 16).ok()? })
}

/// A process's MPI rank, and its job's size if the launcher gives that. `number` reads its environment.
pub fn rank_and_size(number: impl Fn(&str) -> Option<u32>) -> Option<(u32, Option<u32>)> {
    let ranks = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID"];
    let sizes = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "MV2_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS"];
    // Slurm also sets its rank in a batch script, which is no parallel job.
    let slurm = || number("SLURM_PROCID").filter(|_| number("SLURM_STEP_NUM_TASKS") > Some(1));
    Some((ranks.into_iter().find_map(&number).or_else(slurm)?, sizes.into_iter().find_map(&number)))
}

/// Whose code a module is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Layer {
    /// The kernel, the loader and the C library.
    System,
    OpenMp,
    Mpi,
    /// The library that times the other two.
    Farprof,
    Program,
}

impl Layer {
    /// By the module's path or name. Python's wheels put a hash after a dash.
    pub fn of(path: &str) -> Self {
        let name = path.rsplit('/').next().unwrap_or(path);
        match name.split(['.', '-']).next().unwrap_or(name) {
            "libgomp" | "libomp" | "libomp5" | "libiomp5" | "libnvomp" => Self::OpenMp,
            "libmpi" | "libmpich" | "libmpifort" | "libmpichfort" | "libmpicxx" | "libmpichcxx" => Self::Mpi,
            stem if stem.starts_with("libmpi_") => Self::Mpi,
            "libfarprof" => Self::Farprof,
            "[kernel]" | "[vdso]" | "ld" | "libc" | "libpthread" | "librt" => Self::System,
            _ => Self::Program,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn libraries_are_known_by_their_whole_stem() {
        for (path, layer) in [
            ("/usr/lib/libgomp.so.1.0.0", Layer::OpenMp),
            ("scikit_learn.libs/libgomp-a34b3233.so.1", Layer::OpenMp),
            ("libmpi_usempif08.so.40", Layer::Mpi),
            ("libc-2.17.so", Layer::System),
            ("libmpir.so.23", Layer::Program),
            ("libompl.so", Layer::Program),
        ] {
            assert_eq!(Layer::of(path), layer, "{path}");
        }
        let body = Frame { module: ModuleId(7), address: 0x11d0 };
        assert_eq!((region_body(&region_label(body)), region_body("main@a.c:3")), (Some(body), None));
    }
}
