//! Runs one analysis just as `farprof collect` would: through a supervisor of its own, with this
//! process in the place of the host.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::process::{Command, Stdio};
use std::sync::mpsc::channel;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use farprof_log::info;
use farprof_session::Link;
use farprof_wire::collector::Plan;
use farprof_wire::doctor::{Rights, Trial};
use farprof_wire::fence::Unfenced;
use farprof_wire::session::*;
use farprof_wire::{Analysis, Decoded, ProgramEnd, Record, SealedChunk, SegmentDecoder};

use super::workload;

/// The workload's CPU time. On a slow machine the short one can end before the ptrace sampler has
/// read its files, so a trial that records nothing is repeated with the long one.
const SHORT_BURN_MS: u64 = 60;
const LONG_BURN_MS: u64 = 2000;
/// For such a workload on an emulated or overloaded machine.
const TIME_LIMIT: Duration = Duration::from_secs(60);

/// Gets the user's password for sudo, and asks only once while it is right.
pub struct Sudo<'a> {
    ask: &'a mut dyn FnMut() -> Option<String>,
    last_answer: Option<Option<String>>,
}

impl<'a> Sudo<'a> {
    pub fn new(ask: &'a mut dyn FnMut() -> Option<String>) -> Self {
        Self { ask, last_answer: None }
    }

    fn password(&mut self, last_was_wrong: bool) -> Option<String> {
        if last_was_wrong {
            self.last_answer = None;
        }
        self.last_answer.get_or_insert_with(&mut *self.ask).clone()
    }
}

pub fn run(analysis: Analysis, mut sudo: Option<&mut Sudo>) -> Trial {
    let trial = attempt(analysis, SHORT_BURN_MS, sudo.as_deref_mut());
    let saw_nothing = !trial.ready && trial.method.is_some() && trial.samples == 0;
    if saw_nothing { attempt(analysis, LONG_BURN_MS, sudo) } else { trial }
}

/// `system-overview` is judged by the rights, so that a check-up records none of other users' programs.
pub fn judge_overview(rights: &Rights, sudo: bool) -> Trial {
    let obstacle = super::abilities::whole_system(rights).err().filter(|_| !sudo);
    let (method, description) = match obstacle {
        None => ("cpu-clock", "samples of every CPU (judged by the rights, and not tried)"),
        Some(_) => ("clocks", "the CPU clock of every process (judged by the rights, and not tried)"),
    };
    let note = obstacle
        .map(|lack| format!("It has no stacks and no kernel locks, since {}. {}", lack.text, lack.remedy));
    Trial {
        analysis: Analysis::SystemOverview.name().to_owned(),
        ready: true,
        method: Some(method.to_owned()),
        description: Some(description.to_owned()),
        notes: note.into_iter().collect(),
        ..Trial::default()
    }
}

/// `uarch-exploration` needs the host's tables, so it is judged by the PMU and the `earlier` trial of `hw-events`.
pub fn judge_uarch(earlier: &[Trial]) -> Trial {
    let events = earlier.iter().find(|trial| trial.analysis == Analysis::HwEvents.name());
    let no_pmu = farprof_collector::require_pmu().err().map(|error| error.to_string());
    let failure = no_pmu.or_else(|| events?.failure.clone());
    let ready = failure.is_none();
    Trial {
        analysis: Analysis::UarchExploration.name().to_owned(),
        ready,
        method: ready.then(|| "top-down".to_owned()),
        description: ready.then(|| "groups of counters (judged by hw-events, and not tried)".to_owned()),
        failure,
        ..Trial::default()
    }
}

fn attempt(analysis: Analysis, burn_ms: u64, sudo: Option<&mut Sudo>) -> Trial {
    let mut trial = Trial { analysis: analysis.name().to_owned(), ..Trial::default() };
    info!("trying {} under a supervisor of its own", trial.analysis);
    let attempt = collect(analysis, burn_ms, sudo).and_then(|chunks| judge(&chunks, &mut trial));
    trial.failure = attempt.err().map(|error| format!("{error:#}"));
    info!("{}: {}", trial.analysis, trial.failure.as_deref().unwrap_or("ready"));
    trial.ready = trial.failure.is_none();
    trial
}

fn request(analysis: Analysis, burn_ms: u64, sudo: bool) -> Result<Request> {
    let workload = workload::for_analysis(analysis, burn_ms)?;
    Ok(Request::Collect(Box::new(Collect {
        plan: Plan { analysis, knobs: workload.knobs, ..Plan::default() },
        work: Work::Launch(Launch { command: workload.command, ..Launch::default() }),
        sudo,
        duration: None,
        resume_after: None,
        wait_for_go: false,
        same_machine: true,
        detach: None,
    })))
}

fn collect(analysis: Analysis, burn_ms: u64, mut sudo: Option<&mut Sudo>) -> Result<Vec<SealedChunk>> {
    let request = request(analysis, burn_ms, sudo.is_some())?;
    let mut supervisor = Command::new(crate::supervisor::agent_path()?);
    let mut supervisor = supervisor.arg("supervise").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let (mut to_supervisor, from_supervisor) =
        supervisor.stdin.take().zip(supervisor.stdout.take()).context("the supervisor has no pipes")?;
    if farprof_log::is_on() {
        farprof_wire::link::send(&mut to_supervisor, &Request::Log)?;
    }
    farprof_wire::link::send(&mut to_supervisor, &request)?;
    let from_supervisor = Unfenced::new(io::BufReader::new(from_supervisor));
    let (sender, inbox) = channel::<io::Result<FromSupervisor>>();
    let link: Link<ToSupervisor> =
        Link::open(from_supervisor, to_supervisor, move |message| drop(sender.send(message)));
    drop(link.writer(Stream::Stdin));
    for mut output in [Stream::Stdout, Stream::Stderr].map(|stream| link.reader(stream)) {
        std::thread::spawn(move || io::copy(&mut output, &mut io::sink()));
    }
    let mut profile = link.reader(Stream::Profile);
    let chunks =
        std::thread::spawn(move || std::iter::from_fn(|| SealedChunk::read(&mut profile).ok()?).collect());

    let mut asked = false;
    let outcome = loop {
        match inbox.recv_timeout(TIME_LIMIT) {
            Ok(Ok(FromSupervisor::Finished(outcome))) => break Some(outcome),
            Ok(Ok(FromSupervisor::NeedPassword)) => {
                match sudo.as_mut().and_then(|sudo| sudo.password(std::mem::replace(&mut asked, true))) {
                    Some(password) => link.send(ToSupervisor::Password(password)),
                    // The host has gone.
                    None => break None,
                }
            }
            Ok(Ok(FromSupervisor::Log(line))) => farprof_log::forward(line),
            Ok(Ok(_)) => {}
            _ => break None,
        }
    };
    let verdict = match outcome {
        Some(Outcome { failure: None, program: Some(ProgramEnd::Exited(0)), .. }) => {
            Ok(chunks.join().unwrap_or_default())
        }
        Some(Outcome { failure: Some(failure), .. }) => Err(failure),
        Some(Outcome { program, .. }) => {
            Err(format!("its workload ended with {program:?}\nPlease report this."))
        }
        None => Err("the agent hung or crashed\nPlease report this.".to_owned()),
    };
    // The supervisor ends all that it has started once its link closes.
    link.close();
    std::thread::spawn(move || supervisor.wait());
    verdict.map_err(anyhow::Error::msg)
}

/// Ready means a whole result that holds something measured.
fn judge(chunks: &[SealedChunk], trial: &mut Trial) -> Result<()> {
    let (mut decoders, mut unsampled) = (BTreeMap::<u32, SegmentDecoder>::new(), BTreeSet::new());
    let (mut ended, mut has_counters) = (false, false);
    for chunk in chunks {
        let chunk = chunk.parse()?;
        let records = match decoders.entry(chunk.segment).or_default().decode(&chunk)? {
            Decoded::Records(records) => records,
            Decoded::Samples(block) if !unsampled.contains(&block.series) => {
                trial.samples += block.samples as u64;
                continue;
            }
            _ => continue,
        };
        for record in records {
            match record {
                Record::Method(method) => {
                    (trial.method, trial.description) = (Some(method.name), Some(method.description))
                }
                Record::Note(note) => trial.notes.push(note.text),
                Record::Series(id, series) if series.name == farprof_collector::UNSAMPLED_SERIES => {
                    _ = unsampled.insert(id)
                }
                Record::Counter(counter) => has_counters |= counter.value.is_ok(),
                Record::End { .. } => ended = true,
                _ => {}
            }
        }
    }
    ensure!(ended, "its result was cut off\nPlease report this.");
    if trial.samples == 0 && !has_counters {
        bail!(
            "it ran, but recorded nothing\nThe kernel accepts its events without delivering them: try another kernel."
        );
    }
    Ok(())
}
