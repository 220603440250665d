//! The collector's one loop, and the only place where it waits.
//!
//! Each turn waits for a descriptor or a deadline, hands out the new perf records, lets each source
//! do what is due, and then obeys the supervisor. The loop also takes the perf events through their
//! whole life, so that no source has to.

#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Result, bail};
use farprof_log::info;
use farprof_sys::clock::{RunClock, SECOND};
use farprof_wire::collector::{FromCollector, Plan, Subject, ToCollector, Usage};
use farprof_wire::{Method, Record, link};
use rustix::event::{PollFd, PollFlags};

use crate::affinity::Affinity;
use crate::machine;
use crate::source::{End, Sources};
use crate::subject::Members;

const MAX_LINGER: u64 = SECOND / 4;

/// Why the loop ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The supervisor said so. It gives its account of a launched program that has ended.
    Stopped(Option<Usage>),
    SubjectEnded,
    SupervisorGone,
}

pub struct Run {
    sources: Sources,
    members: Members,
    placement: Affinity,
    /// Unbuffered, so that `poll` sees every message.
    control: File,
    poll: fn(&mut [PollFd], RunClock, u64) -> io::Result<()>,
    paused: bool,
    /// Once the program pauses by itself, the supervisor no longer knows the state unless we tell it.
    reports_pauses: bool,
    method: Option<Method>,
    /// Those of `--cpu`.
    cpus: BTreeSet<u32>,
    leaves_out_children: bool,
}

/// What was readable after a wait.
struct Woken {
    control: bool,
    sources: Vec<bool>,
}

/// Set-up is no part of the run. A launched program waits for it, and other subjects are paused.
pub fn is_set_up_paused(plan: &Plan, subject: &Subject) -> bool {
    plan.start_paused || subject.launched().is_none()
}

fn poll_until(descriptors: &mut [PollFd], clock: RunClock, deadline: u64) -> io::Result<()> {
    let timeout = Duration::from_nanos(deadline.saturating_sub(clock.now()));
    match rustix::event::poll(descriptors, timeout.try_into().ok().as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

impl Run {
    pub fn new(sources: Sources, members: Members, placement: Affinity, control: File) -> Self {
        let (paused, reports_pauses, method, cpus, leaves_out_children) = Default::default();
        Self {
            sources,
            members,
            placement,
            control,
            poll: poll_until,
            paused,
            reports_pauses,
            method,
            cpus,
            leaves_out_children,
        }
    }

    /// Ends set-up: opens the perf events, starts the clock, and lets a launched program go.
    pub fn begin(&mut self, plan: &Plan, subject: &Subject) -> Result<()> {
        self.leaves_out_children = plan.leaves_out_children;
        if self.leaves_out_children {
            self.sources.sink.keep_only(subject.launched().as_slice());
            self.sources.sink.explain("Child processes are left out, as asked.".to_owned());
        }
        self.sources.perf.open_planned(subject, &mut self.sources.sink)?;
        self.attach(&self.members.pids())?;
        let (machine, vector_bits) = machine::describe();
        self.sources.sink.begin();
        if is_set_up_paused(plan, subject) && !plan.start_paused {
            self.switch(false);
        }
        self.paused = plan.start_paused;
        self.cpus.extend(&plan.cpus);

        let environment = self.sources.list.iter().flat_map(|source| source.environment()).collect();
        let sink = &mut self.sources.sink;
        sink.tell(FromCollector::Ready { environment });
        sink.run_record(Record::Machine(machine));
        if let Some(bits) = vector_bits {
            sink.run_record(Record::VectorBits(bits));
        }
        if self.paused {
            sink.run_record(Record::Paused { time: 0, paused: true });
        }
        self.state_method();
        self.sources.sink.flush();
        Ok(())
    }

    /// Runs until the recording ends, and lets each source finish. Also returns the time of the end.
    pub fn record(&mut self) -> Result<(Ending, u64)> {
        let ending = loop {
            if let Some(ending) = self.turn()? {
                break ending;
            }
        };
        info!("the recording ends: {ending:?}");
        let usage = if let Ending::Stopped(usage) = ending { usage } else { None };
        // That account includes the children.
        let end = End { time: self.sources.sink.now(), usage: usage.filter(|_| !self.leaves_out_children) };
        self.switch_perf(true);
        self.linger()?;
        self.sources.perf.count_last_losses(&mut self.sources.sink);
        self.sources.each(|_, source, cx| source.finish(end, cx));
        self.state_method();
        Ok((ending, end.time))
    }

    pub fn into_sources(self) -> Sources {
        self.sources
    }

    /// Gives the sources that are in the middle of something a moment to complete it.
    fn linger(&mut self) -> Result<()> {
        let give_up = self.sources.sink.now() + MAX_LINGER;
        while self.sources.list.iter().any(|source| source.is_busy()) && self.sources.sink.now() < give_up {
            self.serve_sources(give_up, false)?;
        }
        Ok(())
    }

    /// Waits until `deadline` at the latest, and lets the sources work. Returns whether the
    /// supervisor has a message.
    fn serve_sources(&mut self, deadline: u64, hears_control: bool) -> Result<bool> {
        let woken = self.wait(deadline, hears_control)?;
        let began = self.sources.sink.now();
        self.sources.drain();
        self.sources.perf.end_turn(began, &mut self.sources.sink);
        self.sources.each(|place, source, cx| source.ready(woken.sources[place], cx));
        Ok(woken.control)
    }

    fn turn(&mut self) -> Result<Option<Ending>> {
        let deadline = self.sources.sink.next_flush().min(self.members.next_check());
        let has_message = self.serve_sources(deadline, true)?;

        for paused in std::mem::take(&mut self.sources.pause_requests) {
            self.reports_pauses = true;
            self.set_paused(paused);
        }
        if has_message && let Some(ending) = self.obey()? {
            return Ok(Some(ending));
        }
        let sink = &self.sources.sink;
        self.placement.update(sink.tasks().live_threads(), sink.now());
        if sink.now() >= self.members.next_check() && !self.follow_members() {
            self.sources.sink.tell(FromCollector::SubjectEnded);
            return Ok(Some(Ending::SubjectEnded));
        }
        if self.sources.sink.now() >= self.sources.sink.next_flush() {
            self.sources.each(|_, source, cx| source.tick(cx));
            self.sources.perf.tick();
            self.state_method();
            self.sources.sink.flush();
        }
        Ok(None)
    }

    fn wait(&mut self, deadline: u64, hears_control: bool) -> Result<Woken> {
        let Sources { list, sink, perf, .. } = &mut self.sources;
        let now = sink.now();
        let own_deadline = deadline.min(perf.deadline(now, sink));
        let deadline = list.iter().map(|source| source.deadline()).fold(own_deadline, u64::min);

        let [task_rings, sample_rings] = perf.descriptors(now);
        let control = if hears_control { vec![self.control.as_fd()] } else { Vec::new() };
        let mut groups: Vec<Vec<BorrowedFd>> = vec![control, task_rings, sample_rings];
        groups.extend(list.iter().map(|source| source.descriptors()));
        let mut polled: Vec<_> =
            groups.iter().flatten().map(|file| PollFd::from_borrowed_fd(*file, PollFlags::IN)).collect();
        (self.poll)(&mut polled, sink.clock(), deadline)?;

        let mut readable = Vec::with_capacity(groups.len());
        let mut rest = &polled[..];
        for group in &groups {
            let (own, later) = rest.split_at(group.len());
            readable.push(own.iter().any(|file| !file.revents().is_empty()));
            rest = later;
        }
        perf.woken([readable[1], readable[2]], sink.now());
        Ok(Woken { control: readable[0], sources: readable.split_off(3) })
    }

    /// Takes one message from the supervisor.
    fn obey(&mut self) -> Result<Option<Ending>> {
        let sink = &mut self.sources.sink;
        match link::receive(&self.control) {
            Ok(ToCollector::Stop { reaped }) => return Ok(Some(Ending::Stopped(reaped))),
            Ok(ToCollector::Mark(name)) => sink.run_record(Record::Mark { time: sink.now(), name }),
            Ok(ToCollector::Pause) => self.set_paused(true),
            Ok(ToCollector::Resume) => self.set_paused(false),
            Ok(ToCollector::Tables { module, debug_frame }) => {
                sink.processes().add_unwind_tables(module, debug_frame)
            }
            Ok(ToCollector::Start { .. } | ToCollector::Encodings(_)) => {
                bail!("the collector was started twice")
            }
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                return Ok(Some(Ending::SupervisorGone));
            }
            Err(error) => return Err(error.into()),
        }
        Ok(None)
    }

    fn set_paused(&mut self, paused: bool) {
        if self.paused != paused {
            info!("{}", if paused { "paused" } else { "resumed" });
            self.paused = paused;
            let time = self.sources.sink.now();
            self.switch(paused);
            self.sources.sink.run_record(Record::Paused { time, paused });
        }
        if self.reports_pauses {
            self.sources.sink.tell(FromCollector::Paused(paused));
        }
    }

    /// Stops or starts the perf events and the sources.
    fn switch(&mut self, paused: bool) {
        self.switch_perf(paused);
        self.sources.each(|_, source, cx| source.set_paused(paused, cx));
    }

    fn switch_perf(&mut self, paused: bool) {
        self.sources.each(|_, source, cx| source.prepare_pause(paused, cx));
        self.sources.perf.set_paused(paused);
        self.sources.drain();
    }

    /// Attaches to the subject's new members. Returns false once the subject has ended.
    fn follow_members(&mut self) -> bool {
        let sink = &self.sources.sink;
        let Some(pids) = self.members.check(sink.tasks(), sink.clock()) else { return false };
        if !pids.is_empty()
            && let Err(error) = self.attach(&pids)
        {
            self.sources.sink.warn(format!("A new member was not recorded: {error:#}"));
        }
        true
    }

    fn attach(&mut self, pids: &[u32]) -> Result<()> {
        if !pids.is_empty() {
            info!("attaching to the running processes {pids:?}");
        }
        if self.leaves_out_children {
            self.sources.sink.keep_only(pids);
        }
        self.sources.perf.attach_planned(pids, &mut self.sources.sink)?;
        let mut outcome = Ok(());
        self.sources.each(|_, source, cx| {
            if outcome.is_ok() {
                outcome = source.attach(pids, cx);
            }
        });
        outcome
    }

    /// Writes the method, if it has changed.
    fn state_method(&mut self) {
        let parts: Vec<_> = self.sources.list.iter().filter_map(|source| source.method()).collect();
        let Some(first) = parts.first() else { return };
        let mut descriptions: Vec<_> = parts.iter().map(|part| part.description.clone()).collect();
        if !self.cpus.is_empty() {
            let cpus: Vec<_> = self.cpus.iter().map(u32::to_string).collect();
            descriptions.push(format!("{} {}", Method::ONLY_CPUS, cpus.join(",")));
        }
        let best = parts.iter().filter_map(|part| part.metric.as_ref()).max_by_key(|(rank, _)| *rank);
        let method = Method {
            name: first.name.to_owned(),
            description: descriptions.join("; "),
            default_metric: best.map(|(_, metric)| metric.clone()).unwrap_or_default(),
        };
        if self.method.as_ref() != Some(&method) {
            info!("method {}: {}", method.name, method.description);
            self.method = Some(method.clone());
            self.sources.sink.run_record(Record::Method(method));
        }
    }
}
