//! The agents that `build.rs` built into this binary.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::anyhow;
use farprof_remote::{Agent, Problem};
use farprof_wire::Analysis;
use farprof_wire::collector::SentLibrary;

pub static AGENTS: &[Agent] = include!(concat!(env!("OUT_DIR"), "/agents.rs"));
/// Each with its architecture.
static GPU_LIBRARIES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/gpu_libraries.rs"));

pub fn gpu_libraries(analysis: Analysis) -> Vec<SentLibrary> {
    let needed = GPU_LIBRARIES.iter().filter(|_| analysis == Analysis::GpuOffload);
    needed
        .map(|(architecture, bytes)| SentLibrary {
            architecture: (*architecture).to_owned(),
            bytes: bytes.to_vec(),
        })
        .collect()
}

#[derive(clap::Args)]
pub struct Options {
    /// The target's architecture: x86_64, aarch64, armv7 or riscv64, or what `uname -m` prints there
    #[arg(long, default_value = std::env::consts::ARCH)]
    arch: String,
    /// The file to create
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,
}

/// `farprof agent`: writes an agent out, for an administrator to install.
pub fn write_agent(Options { arch, output }: Options) -> anyhow::Result<ExitCode> {
    let arch = farprof_remote::architecture_of(&arch).to_owned();
    let agent = AGENTS.iter().find(|agent| agent.architecture == arch);
    let executable = agent.ok_or(Problem::NoAgent { architecture: arch })?.executable()?;
    let mut options = File::options();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o755);
    let written =
        options.write(true).create_new(true).open(&output).and_then(|mut file| file.write_all(&executable));
    written
        .map_err(|error| anyhow!("cannot write {}: {error}\nName a new file with -o.", output.display()))?;
    Ok(ExitCode::SUCCESS)
}
