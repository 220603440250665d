//! Runs the farprof binary as a user would, and reads what it prints.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use tempfile::TempDir;

use crate::SshTarget;

/// A user's shell on the host: an empty directory, with no settings and no cache of an earlier test.
pub struct Host {
    farprof: PathBuf,
    directory: TempDir,
    cache: TempDir,
}

impl Host {
    pub fn new(farprof: impl Into<PathBuf>) -> Self {
        Self { farprof: farprof.into(), directory: TempDir::new().unwrap(), cache: TempDir::new().unwrap() }
    }

    /// Where farprof runs, and so where its results are.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// farprof with `arguments`, not yet started.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.farprof);
        command.args(arguments).current_dir(self.directory()).env("XDG_CACHE_HOME", self.cache.path());
        command.env_remove("DEBUGINFOD_URLS").env_remove("FARPROF_SSH");
        // A loaded test machine is no stalled login.
        command.env("FARPROF_LOGIN_TIMEOUT", "120");
        command
    }

    /// `farprof collect ARGUMENTS` over ssh, not yet started.
    pub fn collect_command(&self, target: &SshTarget, arguments: &[&str]) -> Command {
        let mut command = self.command(&["collect", "-t", SshTarget::HOST]);
        command.args(arguments).env("FARPROF_SSH", target.ssh_command());
        command
    }

    pub fn run(&self, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.command(arguments))
    }

    /// Runs `farprof collect ARGUMENTS` over ssh.
    pub fn collect(&self, target: &SshTarget, arguments: &[&str]) -> Outcome {
        Outcome::of(&mut self.collect_command(target, arguments))
    }

    /// The newest result's stacks, under the `query` options.
    #[track_caller]
    pub fn folded(&self, query: &[&str]) -> Folded {
        Folded::parse(&self.run(&[&["export", "--format", "folded"], query].concat()).success().stdout)
    }
}

#[derive(Debug)]
pub struct Outcome {
    /// Absent when a signal ended the process.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}")).into()
    }

    #[track_caller]
    pub fn success(self) -> Self {
        assert!(self.code == Some(0), "farprof ended with {:?}\n{}{}", self.code, self.stdout, self.stderr);
        self
    }

    /// Checks the exit status, and that stderr has every one of `phrases`.
    #[track_caller]
    pub fn failure(self, code: i32, phrases: &[&str]) -> Self {
        let as_expected =
            self.code == Some(code) && phrases.iter().all(|phrase| self.stderr.contains(phrase));
        assert!(
            as_expected,
            "expected status {code} and {phrases:?}, but got {:?}\n{}",
            self.code, self.stderr
        );
        self
    }
}

impl From<Output> for Outcome {
    fn from(output: Output) -> Self {
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into());
        Self { code: output.status.code(), stdout, stderr }
    }
}

/// Stacks as `process;outermost;...;innermost`, with their weights.
#[derive(Debug)]
pub struct Folded(pub Vec<(String, u64)>);

impl Folded {
    pub fn parse(text: &str) -> Self {
        let lines = text.lines().map(|line| line.rsplit_once(' ').expect("a stack and its weight"));
        Self(lines.map(|(stack, weight)| (stack.into(), weight.parse().expect("a whole weight"))).collect())
    }

    pub fn total(&self) -> u64 {
        self.0.iter().map(|(_, weight)| weight).sum()
    }

    /// The weight of the stacks that have these whole frames in a row: `main;parse;spin`, say.
    pub fn weight(&self, frames: &str) -> u64 {
        let frames = format!(";{frames};");
        self.0
            .iter()
            .filter(|(stack, _)| format!(";{stack};").contains(&frames))
            .map(|(_, weight)| weight)
            .sum()
    }

    /// [`Self::weight`] as a fraction of the total.
    pub fn share(&self, frames: &str) -> f64 {
        self.weight(frames) as f64 / self.total() as f64
    }
}
