//! The project's chores. Run them as `cargo xtask CHORE`.

mod bench;
mod checks;
mod fuzz;
mod notices;
mod package;
mod setup;
mod target;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Chore {
    /// Install what the tests need, then run every check and test
    Test {
        /// Skip the checks, and run only the tests whose names contain one of these
        filters: Vec<String>,
    },
    /// Only install what the tests need
    Setup,
    /// Build the release archive and the .deb
    Package(package::Options),
    /// Measure the release build
    Bench(bench::Options),
    /// Fuzz the parsers
    Fuzz(fuzz::Options),
    /// Start a test target, to try farprof on by hand
    Target(target::Options),
}

fn main() -> Result<()> {
    let chore = Chore::parse();
    // Only `target` takes paths from where the user stands.
    if !matches!(chore, Chore::Target(_)) {
        std::env::set_current_dir(workspace())?;
    }
    match chore {
        Chore::Test { filters } => {
            if filters.is_empty() {
                // Installing mostly waits for the network, and these need nothing of it.
                std::thread::scope(|scope| {
                    let linting = scope.spawn(checks::lint_rust);
                    setup::install_missing().and(linting.join().expect("linting does not panic"))
                })?;
                checks::lint_the_rest()?;
            } else {
                setup::install_missing()?;
            }
            checks::test(&filters)
        }
        Chore::Setup => setup::install_missing(),
        Chore::Package(options) => package::run(options),
        Chore::Bench(options) => bench::run(options),
        Chore::Fuzz(options) => setup::install_missing().and_then(|()| fuzz::fuzz(options)),
        Chore::Target(options) => target::serve(options),
    }
}

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).expect("crates/xtask is in the workspace")
}

/// Where cargo puts what it builds.
fn target_directory() -> PathBuf {
    workspace().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// A command from words that hold no spaces.
fn command(line: &str) -> Command {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().expect("a program"));
    command.args(words);
    // `cargo run` describes this crate in our environment. Build scripts that watch these variables
    // would run again whenever the user and we take turns to build.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            command.env_remove(name);
        }
    }
    command
}

/// Shows a command, and runs it on our terminal.
fn run(command: &mut Command) -> Result<()> {
    let words = std::iter::once(command.get_program()).chain(command.get_args());
    let line = words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ");
    eprintln!("$ {line}");
    let status = command.status().with_context(|| format!("cannot run `{line}`"))?;
    ensure!(status.success(), "`{line}` ended with {status}");
    Ok(())
}

/// What precedes a command that needs root: test targets are mount namespaces with their own users.
fn as_root() -> &'static str {
    match rustix::process::geteuid().is_root() {
        true => "env",
        // Browsers, shells and compilers must not leave files of root's in the user's home.
        false => concat!(
            "sudo --preserve-env --preserve-env=PATH,HOME env PUTTYDIR=/root/.putty XDG_CACHE_HOME=/root/.cache ",
            "XDG_CONFIG_HOME=/root/.config XDG_DATA_HOME=/root/.local/share"
        ),
    }
}

/// Starts this chore again under sudo, unless it already runs as root.
fn become_root() -> Result<()> {
    if rustix::process::geteuid().is_root() {
        return Ok(());
    }
    let mut again = command(as_root());
    again.arg(std::env::current_exe()?).args(std::env::args_os().skip(1));
    Err(std::os::unix::process::CommandExt::exec(&mut again)).context("this needs root, and sudo did not run")
}
