//! Real targets and fixture programs for tests and benchmarks. A failure here is a panic that says why.

mod board;
mod faults;
mod host;
pub mod itt;
mod large_result;
mod link;
mod machine;
mod namespace;
mod program;
mod recording;
mod seccomp;
mod ssh;
mod terminal;
mod viewer;

use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};

pub use board::Board;
pub use faults::{Process, fill_disk};
pub use host::{Folded, Host, Outcome};
pub use large_result::LargeResult;
pub use link::Link;
pub use machine::Machine;
pub use program::{Program, measured};
pub use recording::{Recording, SAMPLE_NS, Taken};
pub use seccomp::refuse;
pub use ssh::{PASSWORD, SshBuilder, SshTarget};
pub use terminal::Terminal;
pub use viewer::{Viewer, browse, browser_script};

/// Runs a command that must succeed, and returns its stdout.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = match command.output() {
        Ok(output) => output,
        Err(error) => {
            panic!("cannot run {command:?}: {error}\n`cargo xtask setup` installs what tests need.")
        }
    };
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    assert!(output.status.success(), "{command:?} ended with {}\n{stdout}{stderr}", output.status);
    stdout.into()
}

/// Polls until `condition` holds, for longer than even a loaded machine needs.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// The interpreter that PyPI's packages are installed for.
pub const DEBIAN_PYTHON: &str = "/usr/bin/python3";

/// Installs `NAME==VERSION` from PyPI, unless it is there, and gives its directory.
pub fn pypi_package(requirement: &str) -> PathBuf {
    let directory = cache_directory().join(requirement);
    if !directory.exists() {
        let install = "-m pip install --quiet --no-deps --only-binary=:all: --target";
        output(Command::new(DEBIAN_PYTHON).args(install.split(' ')).arg(&directory).arg(requirement));
    }
    directory
}

/// toplev, whose figures the top-down trees are checked against.
pub const PMU_TOOLS: &str = "pmu-tools==2026.7.24.0";
pub const GREENLET: &str = "greenlet==3.5.6";

/// The builds of CPython 3 that the agent reads, by minor version. A `t` marks a free-threaded one.
pub fn python_builds() -> impl Iterator<Item = &'static str> {
    "8 9 10 11 12 13 13t 14 14t 15".split(' ')
}

/// Where `cargo xtask setup` puts conda-forge's build of one of them.
pub fn python_prefix(build: impl std::fmt::Display) -> PathBuf {
    cache_directory().join(format!("python-3.{build}"))
}

/// The JDKs that tests run besides Debian's 17: the oldest and the newest that the agent reads.
pub const JDK_VERSIONS: [u32; 2] = [8, 25];

/// Where it puts one of them.
pub fn jdk_prefix(version: u32) -> PathBuf {
    cache_directory().join(format!("jdk-{version}"))
}

/// The oldest and the newest Node.js that the agent reads.
pub const NODE_VERSIONS: [u32; 2] = [20, 26];

/// Where it puts one of them.
pub fn node_prefix(version: u32) -> PathBuf {
    cache_directory().join(format!("node-{version}"))
}

/// Those two, and between them the Node.js 24 that reads the exports.
pub fn node_programs() -> [String; 3] {
    let [oldest, newest] = NODE_VERSIONS.map(node_prefix);
    [oldest, cache_directory().join("consumers"), newest]
        .map(|prefix| prefix.join("bin/node").display().to_string())
}

/// Where it puts the newest Ruby that the agent reads.
pub fn ruby_prefix() -> PathBuf {
    cache_directory().join("ruby")
}

/// Where it puts a newer PHP than Debian's.
pub fn php_prefix() -> PathBuf {
    cache_directory().join("php")
}

/// Where it puts a Go whose tables have the newer format, which Debian's lacks.
pub fn go_prefix() -> PathBuf {
    cache_directory().join("go")
}

/// Where it puts Open MPI. Debian's would take over `mpirun` and `mpicc`.
pub fn open_mpi_prefix() -> PathBuf {
    cache_directory().join("open-mpi")
}

/// Where toolchains and unpacked images stay between runs.
pub fn cache_directory() -> PathBuf {
    std::env::home_dir().expect("a home directory").join(".cache/farprof-dev")
}

/// A program that reads the exports or drives the web page, as `cargo xtask setup` installs it.
pub fn consumer(name: &str) -> Command {
    let directory = cache_directory().join("consumers/bin");
    let mut command = Command::new(directory.join(name));
    // Debian's Node.js is too old for the Firefox Profiler and for Playwright.
    command.env("PATH", format!("{}:/usr/bin:/bin", directory.display()));
    command
}

pub const CUDA_RELEASES: [u32; 2] = [12, 13];

/// The directories of NVIDIA's headers for CUPTI and NVTX in one of [`CUDA_RELEASES`], from its wheels.
pub fn cuda_headers(release: u32) -> Vec<PathBuf> {
    let wheels: &[_] = match release {
        12 => &[
            ("cuda-cupti-cu12==12.9.79", "cuda_cupti"),
            ("cuda-runtime-cu12==12.9.79", "cuda_runtime"),
            ("cuda-nvcc-cu12==12.9.86", "cuda_nvcc"),
        ],
        _ => &[
            ("cuda-cupti==13.5.76", "cu13"),
            ("cuda-runtime==13.5.76", "cu13"),
            ("cuda-crt==13.5.79", "cu13"),
        ],
    };
    let include = |(wheel, directory): &(&str, &str)| {
        pypi_package(&format!("nvidia-{wheel}")).join(format!("nvidia/{directory}/include"))
    };
    wheels.iter().chain(&[("nvtx-cu12==12.9.79", "nvtx")]).map(include).collect()
}
