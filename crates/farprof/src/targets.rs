//! The options that name targets and say how to reach them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use farprof_log::Logged;
use farprof_remote::{ConnectOptions, Connection, Progress, Target};
use farprof_wire::session::Request;

use crate::{UsageError, debug_log};

/// Each takes a client process and a few threads.
const MAX_TARGETS: usize = 1000;

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Target")]
pub struct TargetOptions {
    /// [USER@]HOST[:PORT], docker:NAME, k8s:[NAMESPACE/]POD or exec:COMMAND; repeatable [default: this machine]
    #[arg(short, long, value_name = "TARGET")]
    pub target: Vec<Target>,
    /// A file with one target on each line
    #[arg(long, value_name = "FILE")]
    pub targets: Option<PathBuf>,
    /// The ssh client and its leading arguments, such as "ssh -F cfg" or "plink -i key.ppk"
    #[arg(long, value_name = "CMD", env = "FARPROF_SSH")]
    pub ssh_command: Option<String>,
    /// How long a login may stall
    #[arg(long, value_name = "SECONDS", env = "FARPROF_LOGIN_TIMEOUT", value_parser = crate::quantity::duration)]
    pub login_timeout: Option<Duration>,
    /// The first directory to try for the agent, on the target
    #[arg(long, value_name = "DIR")]
    pub target_install_dir: Option<String>,
    /// Use this agent, which is installed on the target
    #[arg(long, value_name = "PATH")]
    pub agent: Option<String>,
    /// Write what farprof did, and each error that it went on without, here and on the target
    #[arg(long, value_name = "FILE")]
    pub debug_log: Option<PathBuf>,
}

impl TargetOptions {
    pub fn any_named(&self) -> bool {
        !self.target.is_empty() || self.targets.is_some()
    }

    /// At least one: this machine, if none is named.
    pub fn list(&self) -> Result<Vec<Target>, UsageError> {
        let mut targets = self.target.clone();
        if let Some(path) = &self.targets {
            targets.extend(read_list(path)?);
        }
        let mut seen = HashSet::new();
        if let Some(repeated) = targets.iter().find(|target| !seen.insert(target.to_string())) {
            return Err(UsageError(format!("the target {repeated} is named twice\nName each target once.")));
        }
        if targets.len() > 1 {
            debug_log::name_targets();
        }
        #[cfg(unix)]
        make_room_for(targets.len());
        match targets.len() {
            0 => Ok(vec![Target::local()]),
            1..=MAX_TARGETS => Ok(targets),
            count => Err(UsageError(format!(
                "{count} targets are over the limit of {MAX_TARGETS}\nSplit them between several runs."
            ))),
        }
    }

    pub fn connect_options(&self) -> ConnectOptions {
        ConnectOptions {
            ssh_command: self.ssh_command.clone(),
            install_dir: self.target_install_dir.clone(),
            agent_path: self.agent.clone(),
            login_timeout: self.login_timeout,
            abandon: Default::default(),
            agents: crate::embedded::AGENTS,
        }
    }
}

/// Each client takes three pipes, and more while it starts. A local program inherits the limit, so
/// it is raised only when it must be.
#[cfg(unix)]
fn make_room_for(targets: usize) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    let (limit, needed) = (getrlimit(Resource::Nofile), 8 * targets as u64 + 32);
    if limit.current.is_some_and(|current| current < needed) {
        let current = Some(needed.min(limit.maximum.unwrap_or(needed)));
        // A target that then finds no descriptor is reported.
        setrlimit(Resource::Nofile, Rlimit { current, ..limit }).ok_or_log("raise the limit on open files");
    }
}

/// Starts the supervisor on `target`, and sends it `request` without waiting for a greeting.
pub fn ask(
    target: &Target,
    options: &ConnectOptions,
    request: &Request,
    mut progress: impl FnMut(Progress),
) -> anyhow::Result<Connection> {
    let _about = debug_log::about(target);
    let mut connection = farprof_remote::connect(target, options, &mut progress)?;
    let mut requests = farprof_log::is_on().then_some(&Request::Log).into_iter().chain([request]);
    let sent = requests.try_for_each(|request| farprof_wire::link::send(&mut connection.writer, request));
    sent.ok_or_log("send the request").with_context(|| {
        format!("the agent on {target} did not start: {}", connection.client.last_words())
    })?;
    Ok(connection)
}

fn read_list(path: &Path) -> Result<Vec<Target>, UsageError> {
    let name = path.display();
    let text = crate::text_file::read(path)
        .map_err(|error| UsageError(format!("cannot read {name}: {error}\nCorrect --targets.")))?;
    let targets = parse_list(&text).map_err(|error| UsageError(format!("{name}, {error}")))?;
    match targets.is_empty() {
        true => Err(UsageError(format!("{name} names no target\nPut one target on each line."))),
        false => Ok(targets),
    }
}

fn parse_list(text: &str) -> Result<Vec<Target>, String> {
    let lines = (1..).zip(text.lines().map(str::trim));
    let wanted = lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    wanted
        .map(|(number, line)| {
            // A command can hold a `#` of its own.
            let comment = line.match_indices('#').find(|(at, _)| line[..*at].ends_with([' ', '\t']));
            let end = comment.filter(|_| !line.starts_with("exec:")).map_or(line.len(), |(at, _)| at);
            line[..end].parse().map_err(|error| format!("line {number}: {error}"))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_as_editors_save_it() {
        let text = "\u{feff}a\r\n\r\n# spare\r\n  me@b:22\t# rack 2\rexec:sh -c 'x #y'";
        let file = tempfile::NamedTempFile::new().unwrap();
        for bytes in [text.into(), Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))] {
            std::fs::write(&file, bytes).unwrap();
            let list = Vec::from_iter(read_list(file.path()).unwrap().iter().map(Target::to_string));
            assert_eq!(list, ["a", "me@b:22", "exec:sh -c 'x #y'"]);
        }
        assert!(parse_list("a\r\n\r\nb:port").unwrap_err().starts_with("line 3: "));
    }
}
