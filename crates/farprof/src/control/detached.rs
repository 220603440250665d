//! Lists, steers and fetches the recordings that `collect --detach` left on targets.

use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Mutex;
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use farprof_remote::Target;
use farprof_report::text::quoted;
use farprof_session::{ResultFile, lock};
use farprof_wire::SealedChunk;
use farprof_wire::session::*;

use super::{Options, print};
use crate::collect::paths::{self, cannot_write};
use crate::conversation::Conversation;
use crate::progress::while_slow;
use crate::targets::TargetOptions;
use crate::terminal::say;

pub fn announce_detached(host: &str, collect: &crate::collect::Options, recording: &Recording) {
    let reach = &collect.targets;
    let from_environment = |command: &&str| std::env::var("FARPROF_SSH").is_ok_and(|set| set == *command);
    let options = [
        ("-t", reach.any_named().then_some(host)),
        ("--ssh-command", reach.ssh_command.as_deref().filter(|command| !from_environment(command))),
        ("--target-install-dir", reach.target_install_dir.as_deref()),
        ("--agent", reach.agent.as_deref()),
        ("-r", recording.label.as_deref()),
    ];
    let spell = |(option, value): (_, Option<&str>)| Some(format!(" {option} {}", quoted(value?)));
    let options: String = options.into_iter().filter_map(spell).collect();
    let output = if collect.command.is_empty() { "" } else { "\n  The program's output is discarded." };
    let Recording { id, subject, duration, freeze_command, .. } = recording;
    say(format_args!(
        "recording {subject} on {host} for {duration:?}, detached as {id}{output}\n  \
         Fetch what it holds:  farprof control snapshot{options}\n  \
         End it and fetch it:  farprof control stop{options}\n  \
         Freeze a snapshot from a script there:  {freeze_command}"
    ));
}

/// One line about a recording.
pub fn describe(recording: &Recording) -> String {
    let Recording { id, subject, state, age, duration, bytes, frozen_snapshots, .. } = recording;
    let label = recording.label.as_ref().map(|label| format!(", for {label}")).unwrap_or_default();
    format!(
        "{}: {subject}, id {id}{label}, started {} s ago to run {} s, {} kB, {frozen_snapshots} frozen",
        state.name(),
        age.as_secs(),
        duration.as_secs(),
        bytes.div_ceil(1000)
    )
}

/// A connection to the keeper of a target's detached recordings.
pub struct Keeper {
    pub recordings: Vec<Recording>,
    agent: Conversation,
}

impl Keeper {
    pub fn connect(target: &Target, options: &TargetOptions) -> Result<Self> {
        let agent = Conversation::start(target, options, &Request::Recordings)?;
        let FromSupervisor::Recordings(recordings) = agent.next()? else { bail!("the agent sent no list") };
        Ok(Self { recordings, agent })
    }

    /// Nothing is guessed: `stop` on the wrong recording could not be undone.
    fn choose(&self, options: &Options, others_running: bool) -> Result<&Recording> {
        let mut candidates: Vec<&Recording> = self.recordings.iter().collect();
        if let Some(id) = &options.id {
            candidates.retain(|recording| recording.id == *id);
        }
        let labelled = |recording: &&Recording| {
            options.result.is_some() && recording.label.as_deref().map(Path::new) == options.result.as_deref()
        };
        let fetches = matches!(options.action, super::Action::Snapshot | super::Action::Stop);
        let named = options.targets.any_named() || options.id.is_some();
        // Without -t, an -r may be a mistyped name of a running collection.
        if candidates.iter().any(labelled)
            || options.result.is_some() && !named && (others_running || !fetches)
        {
            candidates.retain(labelled);
        }
        let running = |recording: &&Recording| recording.state != RecordingState::Ended;
        if candidates.iter().any(running) {
            candidates.retain(running);
        }
        let list: String =
            self.recordings.iter().map(|recording| format!("\n  {}", describe(recording))).collect();
        match candidates[..] {
            [recording] => Ok(recording),
            [] if !named => bail!("{}", super::nothing_running(options)),
            [] if list.is_empty() => bail!("{NONE_DETACHED}"),
            [] => bail!("no detached recording has that id\nPick one with --id:{list}"),
            _ => bail!("there are several detached recordings\nPick one with --id:{list}"),
        }
    }

    /// Appends the recording to `result`, and writes its frozen snapshots beside that.
    fn fetch(&self, source: u16, result: &Mutex<ResultFile>) -> Result<Vec<PathBuf>> {
        let FromSupervisor::Results(sizes) = self.agent.next()? else { bail!("the agent sent no recording") };
        let mut from = BufReader::new(self.agent.link.reader(Stream::Profile));
        let mut copy = |bytes: u64, source, to: &Mutex<ResultFile>| -> Result<()> {
            let mut part = from.by_ref().take(bytes);
            loop {
                let chunk = match SealedChunk::read(&mut part) {
                    Ok(Some(chunk)) => chunk.parse()?.with_source(source)?,
                    // A recorder that was killed may have left half a chunk.
                    _ if part.limit() == 0 => break,
                    Ok(None) => bail!("the recording arrived incomplete\nTry again."),
                    Err(error) => {
                        bail!("the recording did not arrive whole: {error}\nTry again: it is still there.")
                    }
                };
                let mut to = lock(to);
                to.append(&chunk.parse()?).map_err(|error| cannot_write(to.path(), &error))?;
            }
            let to = lock(to);
            to.sync().map_err(|error| cannot_write(to.path(), &error))
        };
        let mut frozen = Vec::new();
        thread::scope(|scope| {
            // It also notices a link that goes silent during the copy.
            let confirmation = scope.spawn(|| self.agent.next());
            let copied = sizes.iter().take(1 + MAX_FROZEN).enumerate().try_for_each(|(index, bytes)| {
                if index == 0 {
                    return copy(*bytes, source, result);
                }
                let base = lock(result).path().to_owned();
                let name = |number| paths::tagged(&base, &format!("-frozen{number}"));
                let file = paths::first_free(1, name, |path| ResultFile::create(path, Keep::default()))?;
                frozen.push(file.path().to_owned());
                copy(*bytes, 0, &file.into())
            });
            match copied {
                Ok(()) => self.agent.link.send(ToSupervisor::Stored),
                Err(_) => self.agent.link.abandon(),
            }
            let confirmed = confirmation.join().map_err(|_| anyhow!("fetching failed"))?;
            if let (Ok(()), Err(error)) = (&copied, confirmed) {
                say(format_args!("the copy on the target may not have been removed: {error:#}"));
            }
            copied
        })?;
        Ok(frozen)
    }
}

const NONE_DETACHED: &str = "this user has no detached recording there\nStart one with `farprof collect --detach`. To steer a running `collect`, leave out -t.";

/// Runs `work` on all at once, and keeps their order.
fn in_parallel<T: Sync, R: Send>(items: &[T], work: impl Fn(u16, &T) -> Result<R> + Sync) -> Vec<Result<R>> {
    thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> =
            (0..).zip(items).map(|(index, item)| scope.spawn(move || work(index, item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|_| Err(anyhow!("a thread failed"))))
            .collect()
    })
}

/// `others_running` is whether this user has collections that are not detached.
pub fn run(options: &Options, control: &Control, others_running: bool) -> Result<ExitCode> {
    let targets = options.targets.list()?;
    let named = options.targets.any_named();
    let mut failures = Vec::new();
    let mut fail = |target: &Target, error: anyhow::Error| {
        failures.push(if named { error.context(format!("on {target}")) } else { error });
    };
    let mut chosen = Vec::new();
    for (target, keeper) in
        targets.iter().zip(in_parallel(&targets, |_, target| Keeper::connect(target, &options.targets)))
    {
        match keeper {
            Ok(keeper) if *control == Control::Status && !keeper.recordings.is_empty() => {
                let host = if targets.len() > 1 { format!("{target}: ") } else { String::new() };
                keeper
                    .recordings
                    .iter()
                    .try_for_each(|recording| print(&format!("{host}{}\n", describe(recording))))?;
            }
            Ok(keeper) => match keeper.choose(options, others_running).cloned() {
                Ok(recording) => chosen.push((target, keeper, recording)),
                Err(error) => fail(target, error),
            },
            Err(error) => fail(target, error),
        }
    }

    // The result is made first, so that a name which is taken stops nothing.
    let result = match (control, chosen.first()) {
        (Control::Snapshot | Control::Stop, Some((_, _, recording))) => {
            let create = |path: &Path| ResultFile::create(path, Keep::default());
            Some(Mutex::new(paths::create(options.result.as_deref(), recording.analysis, None, create)?))
        }
        _ => None,
    };
    let outcomes = while_slow(|step| {
        step(Some("waiting for"), "the recording".to_owned());
        in_parallel(&chosen, |source, (_, keeper, recording)| {
            keeper
                .agent
                .link
                .send(ToSupervisor::Recording { id: recording.id.clone(), control: control.clone() });
            result.as_ref().map_or_else(
                || keeper.agent.next().map(|_| Vec::new()),
                |result| keeper.fetch(source, result),
            )
        })
    });
    let fetched = outcomes.iter().any(Result::is_ok);
    let mut written = Vec::new();
    for ((target, ..), outcome) in chosen.iter().zip(outcomes) {
        outcome.map_or_else(|error| fail(target, error), |frozen| written.extend(frozen));
    }
    match result.map(|result| lock(&result).path().to_owned()) {
        Some(path) if fetched => {
            crate::finalize::share_builds(&path);
            crate::read::print_summary(&path, None)
                .unwrap_or_else(|error| say(format_args!("no summary: {error:#}")));
            [path].iter().chain(&written).try_for_each(|path| print(&format!("{}\n", path.display())))?;
        }
        Some(path) => {
            std::fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?
        }
        None => {}
    }
    let last = failures.pop();
    failures.iter().for_each(|error| say(format_args!("error: {error:#}")));
    last.map_or(Ok(ExitCode::SUCCESS), Err)
}
