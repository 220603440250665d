//! The drivers that `gpu-offload` can trace. No driver is started, since that can take seconds.

use std::path::Path;

use farprof_sys::procfs::{entries, read_text};
use farprof_wire::doctor::Trial;

const TOOLKIT_DIRECTORIES: [&str; 4] = [
    "/usr/local/cuda/lib64",
    "/usr/local/cuda/extras/CUPTI/lib64",
    "/usr/lib/x86_64-linux-gnu",
    "/usr/lib/aarch64-linux-gnu",
];

/// `threads` is the trial of `threading`, which gives the analysis its CPU time and waits.
pub fn trial(threads: &Trial) -> Trial {
    let opencl = entries("/etc/OpenCL/vendors")
        .into_iter()
        .filter_map(read_text)
        .map(|library| format!("OpenCL ({library})"));
    let has_cuda =
        ["/dev/nvidiactl", "/dev/nvgpu", "/dev/dxg"].iter().any(|device| Path::new(device).exists());
    let drivers: Vec<_> = has_cuda.then(|| "CUDA".to_owned()).into_iter().chain(opencl).collect();
    let is_cupti = |directory: &&str| {
        ["12", "13"]
            .iter()
            .any(|release| Path::new(directory).join(format!("libcupti.so.{release}")).exists())
    };
    let note = "No CUDA toolkit here has the CUPTI of release 12 or 13, so a program must bring its own, as PyTorch does.";
    let missing =
        "there is no driver for CUDA or OpenCL\nInstall the GPU's driver, or in a container pass the GPU in.";
    let failure = threads.failure.clone().or(drivers.is_empty().then(|| missing.to_owned()));
    Trial {
        analysis: farprof_wire::Analysis::GpuOffload.name().to_owned(),
        ready: failure.is_none(),
        failure,
        method: (!drivers.is_empty()).then(|| "gpu-tracing".to_owned()),
        description: (!drivers.is_empty())
            .then(|| format!("drivers found, and not tried: {}", drivers.join(", "))),
        notes: Vec::from_iter(
            (has_cuda && !TOOLKIT_DIRECTORIES.iter().any(is_cupti)).then(|| note.to_owned()),
        ),
        ..Trial::default()
    }
}
