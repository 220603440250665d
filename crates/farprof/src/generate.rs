//! Completion scripts and man pages, made from the command line's own definition.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::CommandFactory;

use crate::Cli;
use crate::read::print_text;

#[derive(clap::Args)]
pub struct Completions {
    /// The shell that will read it
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self) -> Result<ExitCode> {
        // The generator panics if it cannot write, as when its reader has left.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "farprof", &mut script);
        print_text(script)?;
        Ok(ExitCode::SUCCESS)
    }
}

#[derive(clap::Args)]
pub struct ManPages {
    /// Where to put them, such as ~/.local/share/man/man1
    #[arg(value_name = "DIR")]
    directory: PathBuf,
}

impl ManPages {
    pub fn run(self) -> Result<ExitCode> {
        std::fs::create_dir_all(&self.directory)
            .and_then(|()| clap_mangen::generate_to(Cli::command(), &self.directory))
            .with_context(|| format!("cannot write man pages in {}", self.directory.display()))?;
        Ok(ExitCode::SUCCESS)
    }
}
