//! Runs the farprof binary as a user would, and reads what it prints.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use rustix::process::{Resource, Rlimit, setrlimit};
use tempfile::TempDir;

use crate::namespace::Namespace;
use crate::{Process, SshTarget};

/// A user's shell on the host: an empty directory, with no settings and no cache of an earlier test.
pub struct Host {
    farprof: PathBuf,
    directory: TempDir,
    cache: TempDir,
    /// With the back door to the directory there.
    small_disk: Option<(Namespace, PathBuf)>,
}

impl Host {
    pub fn new(farprof: impl Into<PathBuf>) -> Self {
        let [directory, cache] = [(); 2].map(|()| TempDir::new().unwrap());
        Self { farprof: farprof.into(), directory, cache, small_disk: None }
    }

    /// Makes its directory a disk of its own, for [`crate::fill_disk`].
    pub fn on_small_disk(self) -> Self {
        let directory = self.directory.path().to_string_lossy();
        let namespace = Namespace::new(&format!("mount -t tmpfs -o size=16m tmpfs '{directory}'"));
        let back_door = namespace.path(&directory);
        Self { small_disk: Some((namespace, back_door)), ..self }
    }

    /// farprof, and what it has started on this side.
    pub fn processes(&self) -> Vec<Process> {
        Process::all_with("cwd", self.directory.path())
    }

    /// Where farprof runs, and so where its results are.
    pub fn directory(&self) -> &Path {
        self.small_disk.as_ref().map_or(self.directory.path(), |(_, back_door)| back_door)
    }

    /// farprof with `arguments`, not yet started.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.farprof);
        if let Some((namespace, _)) = &self.small_disk {
            let enter = namespace.enter(&[]);
            command = Command::new(&enter[0]);
            command.args(&enter[1..]).args(["env", "-C"]).args([self.directory.path(), &self.farprof]);
        }
        command.args(arguments).current_dir(self.directory.path()).env("XDG_CACHE_HOME", self.cache.path());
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

    /// As [`Self::run`], but the kernel ends farprof past 512 MiB of memory or 20 s of CPU time.
    pub fn run_capped(&self, arguments: &[&str]) -> Outcome {
        let cap = |resource, most| setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) });
        let caps = move || Ok(cap(Resource::Data, 512 << 20).and(cap(Resource::Cpu, 20))?);
        let mut command = self.command(arguments);
        // SAFETY: between fork and exec, `caps` only makes system calls.
        Outcome::of(unsafe { command.pre_exec(caps) })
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
