//! `farprof collect`: records on one target or many, into one result.

mod agentless;
pub mod help;
mod interrupt;
pub mod knobs;
mod known_symbols;
mod member;
mod options;
pub mod password;
pub mod paths;
mod request;
mod rotation;
mod session;
mod store;
mod streams;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use farprof_log::info;
use farprof_wire::{ProgramEnd, Record, Run};

use self::member::Member;
pub use self::options::*;
use self::session::{Event, Session};
use self::store::Store;
use crate::control;
use crate::terminal::say;

pub fn run(options: &Options) -> Result<ExitCode> {
    let targets = options.targets.list()?;
    let request = request::build(options, targets.len() > 1)?;
    info!("plan: {:?}, sudo: {}, duration: {:?}", request.plan, request.sudo, request.duration);
    let rank = paths::mpi_rank();
    let (events, inbox) = session::channel();
    interrupt::watch(events.clone())?;

    let runs: Vec<_> = targets
        .iter()
        .map(|target| match rank {
            Some(rank) if target.is_local() => format!("rank{rank}"),
            Some(rank) => format!("{target}/rank{rank}"),
            None => target.to_string(),
        })
        .map(|host| request::describe(options, &request.work, host))
        .collect();
    let mut store =
        request.detach.is_none().then(|| Store::create(options, rank, targets.len())).transpose()?;
    if let Some(mut new) = store.take() {
        match (0..).zip(&runs).try_for_each(|(source, run)| new.append_records(source, &first_records(run))) {
            Ok(()) => store = Some(new),
            Err(error) => {
                new.discard();
                return Err(error);
            }
        }
    }
    let controls = events.clone();
    let listener = store.as_ref().and_then(|store| {
        control::listen(store.path(), move |control, reply| {
            drop(controls.send(Event::Control(control, reply)))
        })
        .inspect_err(|error| say(format_args!("`farprof control` cannot reach this collection: {error:#}")))
        .ok()
    });

    let mut members = Vec::new();
    for ((source, target), run) in (0..).zip(targets.clone()).zip(&runs) {
        let mut request = request.clone();
        if let Some(detach) = &mut request.detach {
            detach.first_records.extend(first_records(run));
        }
        let inherited = streams::share_if_local(&target, &mut request);
        let connect = options.targets.connect_options();
        members.push(Member::connect(
            source,
            (target, run.host.clone()),
            connect,
            request,
            inherited,
            &events,
        ));
    }
    let mut session = Session::new(options, &request.plan, runs[0].subject.clone(), members, store);
    session.run(&inbox);

    let status = match &session.members[..] {
        [member] if member.lacks_agent => {
            let refusal = member.failure().unwrap_or_default().to_owned();
            session.store.take().into_iter().for_each(Store::discard);
            agentless::run(
                options,
                &request.plan,
                (&targets[0], runs[0].clone()),
                &refusal,
                inbox,
                &mut session.stoppers,
            )
        }
        _ => {
            drop(inbox);
            conclude(&mut session, options, rank)
        }
    };
    for stopper in session.stoppers.drain(..) {
        let _ = stopper.send(status.as_ref().map(|_| String::new()).map_err(|error| format!("{error:#}")));
    }
    drop(listener);
    status
}

fn first_records(run: &Run) -> Vec<Record> {
    [Record::Run(run.clone())].into_iter().chain(paths::mpi_size().map(Record::Ranks)).collect()
}

/// Adds what the host can to a result whose recording is over.
pub fn complete(result: &Path, options: &Options) {
    crate::finalize::after_collect(result, &options.symbols.places);
}

fn present(path: &Path, options: &Options, rank: Option<u32>) {
    // Every rank's summary at once would be unreadable.
    if !options.quiet && !options.no_summary && rank.is_none_or(|rank| rank == 0) {
        // The result is safe, and the status is about that.
        crate::read::print_summary(path, options.slower_than)
            .unwrap_or_else(|error| say(format_args!("no summary: {error:#}")));
    } else if !options.quiet {
        say(format_args!("wrote {}", path.display()));
    }
}

fn conclude(session: &mut Session, options: &Options, rank: Option<u32>) -> Result<ExitCode> {
    let members = &session.members;
    match session.store.take() {
        Some(store) if members.iter().any(Member::recorded) => {
            let path = store.finish()?;
            info!("wrote the result {}", path.display());
            if session.store_error.is_none() {
                complete(&path, options);
                if options.long_run.rotate.is_none() {
                    crate::finalize::share_builds(&path);
                }
            }
            present(&path, options, rank);
        }
        Some(store) => store.discard(),
        None => {
            for (member, recording) in
                members.iter().filter_map(|member| Some((member, member.detached.as_ref()?)))
            {
                control::announce_detached(&member.host, options, recording);
            }
        }
    }
    if let Some(error) = session.store_error.take() {
        return Err(error);
    }
    if members.iter().any(|member| program_status(member) == 127 && member.failure().is_none())
        && !options.quiet
    {
        say("status 127 usually means that a command or a library was not found\n\
             If a script sets up their paths, give it with --setup SCRIPT. Or try --login.");
    }
    let failed: Vec<&Member> = members.iter().filter(|member| member.failure().is_some()).collect();
    match (&failed[..], members.len()) {
        ([], _) if options.launch.return_app_exitcode => {
            Ok(members.iter().map(program_status).find(|status| *status != 0).unwrap_or(0).into())
        }
        ([], _) => Ok(ExitCode::SUCCESS),
        ([member], 1) => {
            let failure = member.failure().unwrap_or_default();
            let on_target = member.link.is_some() && options.targets.any_named();
            Err(if on_target { anyhow!("on {}: {failure}", member.host) } else { anyhow!("{failure}") })
        }
        (_, all) => {
            let hosts: Vec<&str> = failed.iter().map(|member| member.host.as_str()).collect();
            Err(anyhow!("{} of {all} targets failed, as said above: {}", hosts.len(), hosts.join(", ")))
        }
    }
}

/// As a shell would give it. A program that farprof ended has not failed.
fn status_of(end: Option<ProgramEnd>) -> u8 {
    match end {
        Some(ProgramEnd::Exited(status)) => status as u8,
        Some(ProgramEnd::Signalled(signal)) => 128 | signal as u8,
        Some(ProgramEnd::Stopped) | None => 0,
    }
}

fn program_status(member: &Member) -> u8 {
    status_of(member.outcome.as_ref().and_then(|outcome| outcome.program))
}
