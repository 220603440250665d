//! The collector process: records a subject by one method, and sends the chunks to the supervisor.

mod accounts;
mod affinity;
mod budget;
mod calls;
mod coarse;
mod cpu_clock;
mod cycles;
mod debug_tables;
mod descendants;
mod events;
mod feed;
mod files;
mod hotspots;
mod itt;
mod libraries;
mod live_stacks;
mod machine;
mod memory;
mod notes;
mod orphans;
mod output;
mod ptrace;
mod recording;
mod run_clock;
mod runtimes;
mod snapshot;
mod spread;
mod subject;
mod thinning;
mod threading;
mod timer_period;

use std::fs::File;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use farprof_lanes::itt::Request;
use farprof_wire::collector::{FromCollector, LoginUser, Plan, Subject, ToCollector, Usage};
use farprof_wire::{Analysis, Method, Note, Record, link};
use rustix::event::{PollFd, PollFlags};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use self::accounts::UNSAMPLED_SERIES;
pub use self::affinity::isolated_cpus;
pub use self::feed::Abilities as PerfAbilities;
use self::itt::Itt;
pub use self::machine::describe as describe_machine;
use self::output::Output;
use self::recording::Recording;
use self::subject::Members;
pub use self::subject::is_agent;

const MILLISECOND: u64 = 1_000_000;
const SECOND: u64 = 1000 * MILLISECOND;

/// One way to record. Times are those of [`Recording::now`], which is zero until the first
/// `attach` has returned.
trait Sampler {
    fn method(&self) -> Method;

    /// Variables that a launched program needs.
    fn environment(&self) -> Vec<(String, String)> {
        Vec::new()
    }

    /// Starts on processes that already run. Their later threads and children are followed too.
    fn attach(&mut self, pids: &[u32], recording: &mut Recording) -> Result<()>;

    /// Waits for work, for `deadline` or for `control` to be readable, then takes in what has
    /// arrived. Returns whether `control` is readable.
    fn turn(&mut self, recording: &mut Recording, control: BorrowedFd, deadline: u64) -> Result<bool>;

    fn set_paused(&mut self, paused: bool, recording: &mut Recording);

    /// Brings a thread's name and mappings up to date, if no record does. Returns whether the
    /// thread runs the subject's code.
    fn refresh(&mut self, _tid: u32, _recording: &mut Recording) -> bool {
        true
    }

    /// Called before each flush.
    fn tick(&mut self, recording: &mut Recording);

    /// Called before `finish`, for those that need more of the kernel's account than CPU time.
    fn reaped(&mut self, _usage: Usage) {}

    /// `reaped_cpu_ns` is the kernel's account of a launched program that has ended.
    fn finish(&mut self, recording: &mut Recording, reaped_cpu_ns: Option<u64>);
}

/// Waits at most `timeout` nanoseconds, and says which of `files` are readable.
fn wait_readable<const N: usize>(files: [BorrowedFd; N], timeout: u64) -> Result<[bool; N]> {
    let mut polled = files.map(|file| PollFd::from_borrowed_fd(file, PollFlags::IN));
    match rustix::event::poll(&mut polled, Some(&Duration::from_nanos(timeout).try_into()?)) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(polled.map(|file| !file.revents().is_empty())),
        Err(error) => Err(error.into()),
    }
}

pub fn run() -> Result<()> {
    // Before any thread starts, so that the ptrace sampler can wait for it.
    farprof_sys::signals::block(&[libc::SIGCHLD]);
    // Unbuffered, so that `poll` sees every message.
    let control = File::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let ToCollector::Start { plan, subject, user } = link::receive(&control)? else {
        bail!("the collector's first message was not Start");
    };
    let (output, writer) = Output::start()?;
    output.send(match collect(&plan, &subject, user, &control, &output) {
        Ok(_leftovers) => {
            output.send(FromCollector::Done);
            return writer.wait();
        }
        Err(error) => FromCollector::Failed(format!("{error:#}")),
    });
    writer.wait()
}

fn start_cpu_sampler(plan: &Plan, subject: &Subject, recording: &mut Recording) -> Result<Box<dyn Sampler>> {
    Ok(match feed::Abilities::probe() {
        Ok(abilities) => Box::new(hotspots::Hotspots::start(abilities, plan, subject, recording)?),
        Err(refused) => Box::new(ptrace::PtraceSampler::start(plan, subject, &refused.0, recording)?),
    })
}

fn start_sampler(
    plan: &Plan,
    subject: &Subject,
    user: LoginUser,
    recording: &mut Recording,
) -> Result<Box<dyn Sampler>> {
    #[cfg(feature = "replay")]
    if let Some(cpus) = plan.knobs.get("replayed-cpus") {
        return Ok(Box::new(feed::replay::Replay::start(cpus.parse()?, plan, subject, recording)?));
    }
    match plan.analysis {
        Analysis::Hotspots if calls::are_wanted(plan) => {
            let abilities = feed::Abilities::probe().context("cannot count calls")?;
            Ok(Box::new(hotspots::Hotspots::start(abilities, plan, subject, recording)?))
        }
        Analysis::Hotspots => start_cpu_sampler(plan, subject, recording),
        Analysis::Threading => threading::start(plan, subject, recording),
        Analysis::MemoryConsumption => Ok(Box::new(memory::Memory::start(plan, subject, user, recording)?)),
        Analysis::HwEvents => Ok(Box::new(events::HwEvents::start(plan, subject, recording)?)),
        Analysis::PerformanceSnapshot => Ok(Box::new(snapshot::Snapshot::start(plan, subject, recording)?)),
    }
}

/// A recording goes on without it, since few programs use ITT.
fn start_itt(
    plan: &Plan,
    subject: &Subject,
    user: LoginUser,
    control: &File,
    recording: &mut Recording,
) -> Option<Itt> {
    let Subject::Launched { .. } = subject else { return None };
    let started = Itt::start(user, plan.start_paused, control.as_fd(), recording);
    let note = |error| Note {
        limits_trust: plan.start_paused,
        text: format!("Any ITT calls had no effect: {error:#}."),
    };
    started.map_err(|error| recording.note(note(error))).ok()
}

/// Returns the sampler, since closing its events is slow and the host need not wait for that.
fn collect(
    plan: &Plan,
    subject: &Subject,
    user: LoginUser,
    control: &File,
    output: &Output,
) -> Result<Box<dyn Sampler>> {
    farprof_elf::survive_truncated_files();
    // Each thread takes a descriptor for each CPU and event.
    let files = getrlimit(Resource::Nofile);
    let plenty = files.maximum.max(Some(1 << 16));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: plenty, maximum: plenty })
        .or_else(|_| setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }));

    let (mut members, first_pids) = Members::find(subject, output)?;
    let mut placement = affinity::Placement::new();
    placement.update(affinity::threads_of(&first_pids), 0);
    let mut recording = Recording::start(plan, user, output.clone())?;
    // Set-up is no part of the run. A launched program waits for it, and other subjects are paused.
    let set_up_paused = plan.start_paused || !matches!(subject, Subject::Launched { .. });
    let set_up = Plan { start_paused: set_up_paused, ..plan.clone() };
    let mut sampler = start_sampler(&set_up, subject, user, &mut recording)?;
    sampler.attach(&first_pids, &mut recording)?;
    let mut itt = start_itt(plan, subject, user, control, &mut recording);
    let machine = machine::describe();
    recording.begin();
    if set_up_paused && !plan.start_paused {
        sampler.set_paused(false, &mut recording);
    }
    let itt_variables = itt.iter().flat_map(|itt| itt.environment.clone());
    output.send(FromCollector::Ready { environment: itt_variables.chain(sampler.environment()).collect() });
    recording.run_record(Record::Machine(machine));
    recording.run_record(Record::Method(sampler.method()));
    if plan.start_paused {
        recording.run_record(Record::Paused { time: 0, paused: true });
    }
    recording.flush();

    let mut has_supervisor = true;
    let (mut paused, mut program_pauses) = (plan.start_paused, false);
    let reaped = loop {
        let deadline = recording.next_flush().min(members.next_check());
        let (turn_began, alert) = (recording.now(), itt.as_ref().map_or(control.as_fd(), Itt::alert));
        let is_alerted = sampler.turn(&mut recording, alert, deadline)?;
        let mut set_paused = |wanted: bool, recording: &mut Recording| {
            if std::mem::replace(&mut paused, wanted) != wanted {
                let time = recording.now();
                sampler.set_paused(wanted, recording);
                recording.run_record(Record::Paused { time, paused: wanted });
                itt.iter().for_each(|itt| itt.set_paused(wanted, time));
            }
        };
        if let Some(itt) = itt.as_ref().filter(|_| is_alerted) {
            for request in itt.take_requests(turn_began) {
                program_pauses = true;
                set_paused(request != Request::Resume, &mut recording);
                if request == Request::Detach {
                    itt.detach();
                }
            }
        }
        if is_alerted && wait_readable([control.as_fd()], 0)? == [true] {
            let time = recording.now();
            match link::receive(control) {
                Ok(ToCollector::Stop { reaped }) => break reaped,
                Ok(ToCollector::Mark(name)) => recording.run_record(Record::Mark { time, name }),
                Ok(ToCollector::Pause) => set_paused(true, &mut recording),
                Ok(ToCollector::Resume) => set_paused(false, &mut recording),
                Ok(ToCollector::Tables { module, debug_frame }) => recording.add_tables(module, debug_frame),
                Ok(ToCollector::Start { .. }) => bail!("the collector was started twice"),
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    has_supervisor = false;
                    break None;
                }
                Err(error) => return Err(error.into()),
            }
        }
        if program_pauses && is_alerted {
            output.send(FromCollector::Paused(paused));
        }
        placement.update(recording.capture.tasks.live_threads(), recording.now());
        if recording.now() >= members.next_check() {
            let Some(new_pids) = members.check(&recording) else {
                output.send(FromCollector::SubjectEnded);
                break None;
            };
            if let Err(error) = sampler.attach(&new_pids, &mut recording) {
                recording.warn(format!("A new member was not recorded: {error:#}"));
            }
        }
        if recording.now() >= recording.next_flush() {
            sampler.tick(&mut recording);
            itt.iter_mut().for_each(|itt| itt.tick(&mut recording));
            recording.flush();
        }
    };
    let end = recording.now();
    reaped.into_iter().for_each(|usage| sampler.reaped(usage));
    sampler.finish(&mut recording, reaped.as_ref().map(Usage::cpu_ns));
    itt.into_iter().for_each(|itt| itt.finish(end, &mut recording));
    if let (Subject::Launched { pid }, false) = (subject, has_supervisor) {
        orphans::end_group(*pid);
    }
    recording.finish(end);
    Ok(sampler)
}
