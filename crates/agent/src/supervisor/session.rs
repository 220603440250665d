//! One collection, from the host's request to its outcome.
//!
//! Invariant: this thread waits only for events and deadlines, never for the link. Whatever ends
//! the session, all that it launched is ended too, unless the program finished by itself.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::ExitStatus;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, anyhow};
use farprof_log::{Logged, info};
use farprof_sys::{children, signals};
use farprof_wire::collector::{FromCollector, LoginUser, Subject, ToCollector, Usage};
use farprof_wire::session::*;
use farprof_wire::{Doubt, Note, ProgramEnd};
use rustix::process::{Pid, Signal};

use super::collector::{self, ChunkHandler, Collector, CollectorEvent, Spawned};
use super::detached::{self, Recorder};
use super::program::{self, Held};
use super::tree::{GRACE, ProcessTree};
use super::{HostLink, Pipes, ancestry, directory, missing_library, streams};

pub enum Event {
    Host(io::Result<ToSupervisor>),
    /// For a detached recording, from a later connection.
    Control(Control),
    Signal(i32),
    Pushed(anyhow::Result<()>),
    Held(anyhow::Result<Held>),
    Collector(CollectorEvent),
    /// With the stream's last bytes.
    OutputEnded(Stream, Vec<u8>),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    #[default]
    Preparing,
    AwaitingGo,
    Arming,
    Recording,
    Ending,
}

/// What a launched program needs while it runs.
#[derive(Default)]
struct Launched {
    held: Option<Held>,
    pushed: Option<tempfile::TempDir>,
    forwarding: Option<streams::Forwarding>,
    open_outputs: usize,
    stderr_tail: Vec<u8>,
    launchers_usage: Usage,
}

struct Session {
    request: Collect,
    /// Until the host is lost, or the recording detaches from it.
    link: Option<HostLink>,
    recorder: Option<Recorder>,
    events: Sender<Event>,
    phase: Phase,
    collector: Option<Collector>,
    collector_runs: bool,
    tree: ProcessTree,
    launched: Launched,
    paused: bool,
    interrupted: bool,
    stop_at: Option<Instant>,
    resume_at: Option<Instant>,
    /// When to stop waiting for a collector whose data nobody can take.
    abandon_at: Option<Instant>,
    outcome: Outcome,
}

pub fn run(request: Collect, pipes: Pipes) -> anyhow::Result<()> {
    let tether = match request.detach.is_some().then(detached::leave_login_session).transpose()? {
        Some(None) => return Ok(()),
        tether => tether.flatten(),
    };
    let parent = ancestry::is_needed(&request)
        .then(|| ancestry::become_collectors_child(tether.is_none()))
        .transpose()?;
    // In the program's group we can tell whether a Ctrl-C has reached it already.
    let terminal_group = match &request.work {
        Work::Launch(Launch { surroundings: Some(local), .. }) => {
            rustix::process::setpgid(None, Pid::from_raw(local.process_group))
                .ok()
                .map(|()| local.process_group as u32)
        }
        _ => None,
    };
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    let (events, inbox) = channel();
    watch_signals(events.clone());
    let from_host = events.clone();
    let link = pipes.open(move |message| drop(from_host.send(Event::Host(message))));
    if parent.is_some() {
        info!("Yama's ptrace_scope is 1, so the collector was made the supervisor's parent");
    }
    let mut session = Session {
        paused: request.plan.start_paused,
        request,
        link: Some(link.clone()),
        recorder: None,
        events,
        phase: Phase::default(),
        collector: None,
        collector_runs: false,
        tree: ProcessTree::new(terminal_group),
        launched: Launched::default(),
        interrupted: false,
        stop_at: None,
        resume_at: None,
        abandon_at: None,
        outcome: Outcome::default(),
    };
    if let Err(error) = session.prepare(&link, tether, parent) {
        session.fail(error);
    }
    session.serve(&inbox);
    session.finish();
    Ok(())
}

/// The terminal's SIGINT and SIGQUIT are the host's to act on, so they stay pending.
fn watch_signals(events: Sender<Event>) {
    let mut watched = vec![libc::SIGCHLD, libc::SIGTERM];
    watched.extend((!signals::is_ignored(libc::SIGHUP)).then_some(libc::SIGHUP));
    signals::keep_zombies();
    signals::block(&watched);
    signals::block(&[libc::SIGINT, libc::SIGQUIT]);
    thread::spawn(move || while events.send(Event::Signal(signals::wait(&watched))).is_ok() {});
}

impl Session {
    fn tell(&self, message: FromSupervisor) {
        if let Some(link) = &self.link {
            link.send(message);
        }
    }

    fn tell_collector(&mut self, message: ToCollector) {
        if let Some(collector) = &mut self.collector {
            collector.send(&message);
        }
    }

    fn launch(&self) -> Option<&Launch> {
        match &self.request.work {
            Work::Launch(launch) => Some(launch),
            Work::Attach(_) => None,
        }
    }

    fn surroundings(&self) -> Option<&Surroundings> {
        self.launch()?.surroundings.as_ref()
    }

    fn prepare(
        &mut self,
        link: &HostLink,
        tether: Option<detached::Tether>,
        parent: Option<Spawned>,
    ) -> anyhow::Result<()> {
        super::places::resolve(&mut self.request.plan.naming)?;
        // A local program keeps the other descriptors that the user gave to farprof.
        match self.surroundings() {
            Some(local) => {
                local.streams.iter().try_for_each(|stream| children::take_inherited(*stream).map(drop))?
            }
            None => children::hide_all_from_children().context("cannot read /proc; mount it")?,
        }
        let on_chunk: ChunkHandler = match tether {
            Some(tether) => {
                self.recorder.insert(Recorder::create(&self.request, tether, &self.events)?).chunk_handler()
            }
            None => {
                let mut profile = link.writer(Stream::Profile);
                Box::new(move |chunk| profile.write_all(&chunk.0))
            }
        };
        let spawned = parent.map_or_else(|| collector::spawn(self.request.sudo), Ok)?;
        self.tree.collector = Some(spawned.pid);
        self.collector = Some(Collector::watch(spawned, on_chunk, &self.events));
        match &mut self.request.work {
            Work::Launch(Launch { pushed_bytes: Some(bytes), command, .. }) => {
                let name = command.first_mut().context("no program was given")?;
                let directory = self.launched.pushed.insert(directory::create("", "push-")?);
                let path =
                    directory.path().join(Path::new(OsStr::from_bytes(name)).file_name().unwrap_or_default());
                *name = path.clone().into_os_string().into_vec();
                let (from, bytes, events) = (link.reader(Stream::Push), *bytes, self.events.clone());
                thread::spawn(move || events.send(Event::Pushed(program::store(from, bytes, &path))));
                Ok(())
            }
            _ => self.start_launcher(),
        }
    }

    fn start_launcher(&mut self) -> anyhow::Result<()> {
        let (Some(launch), Some(link)) = (self.launch().cloned(), &self.link) else { return Ok(()) };
        let streams = if let Some(Surroundings { streams: [stdin, stdout, stderr], .. }) = launch.surroundings
        {
            [
                children::take_inherited(stdin)?,
                children::take_inherited(stdout)?,
                children::take_inherited(stderr)?,
            ]
        } else if self.recorder.is_some() {
            let null = || File::options().read(true).write(true).open("/dev/null").map(OwnedFd::from);
            [null()?, null()?, null()?]
        } else {
            let (streams, forwarding) = streams::forward(link, &self.events)?;
            (self.launched.forwarding, self.launched.open_outputs) = (Some(forwarding), 2);
            streams
        };
        let pid = program::start(launch, streams, self.events.clone())?;
        info!("spawned the launcher as pid {pid}");
        self.tree.pid = Some(pid);
        Ok(())
    }

    fn serve(&mut self, inbox: &Receiver<Event>) {
        loop {
            if self.phase == Phase::Ending && self.tree.is_gone() {
                self.launched.forwarding = None;
                if self.launched.open_outputs == 0 && self.collector.is_none() {
                    return;
                }
            }
            let deadlines =
                [self.stop_at, self.resume_at, self.abandon_at, self.tree.deadline(), self.link_dead_at()];
            let wait =
                deadlines.into_iter().flatten().min().map(|at| at.saturating_duration_since(Instant::now()));
            if let Ok(event) = inbox.recv_timeout(wait.unwrap_or(Duration::MAX))
                && let Err(error) = self.handle(event)
            {
                self.fail(error);
            }
            self.meet_deadlines();
            self.arm_when_ready();
        }
    }

    fn link_dead_at(&self) -> Option<Instant> {
        self.link.as_ref().filter(|_| !self.request.same_machine).map(HostLink::dead_at)
    }

    fn meet_deadlines(&mut self) {
        let now = Instant::now();
        let due = |at: &mut Option<Instant>| at.take_if(|at| *at <= now).is_some();
        if due(&mut self.link_dead_at()) {
            info!("the host has fallen silent");
            self.lose_host();
        }
        if due(&mut self.resume_at) {
            self.obey(Control::Resume);
        }
        if due(&mut self.stop_at) {
            info!("stopping: the duration is over");
            self.stop(Signal::TERM);
        }
        if due(&mut self.abandon_at)
            && let Some(group) =
                self.collector.take().and_then(|collector| Pid::from_raw(collector.pid as i32))
        {
            rustix::process::kill_process_group(group, Signal::KILL).ok_or_log("kill the collector");
        }
        self.outcome.notes.extend(self.tree.meet_deadline());
    }

    fn handle(&mut self, event: Event) -> anyhow::Result<()> {
        match event {
            Event::Host(_) if self.link.is_none() => {}
            Event::Host(Ok(message)) => self.hear_host(message),
            Event::Host(Err(_)) => self.lose_host(),
            Event::Control(control) => self.obey(control),
            Event::Signal(libc::SIGCHLD) => {
                return self.tree.reap().map_or(Ok(()), |status| self.program_ended(status));
            }
            Event::Signal(signal) => {
                info!("stopping: signal {signal} has arrived");
                self.stop(Signal::TERM);
            }
            Event::Pushed(_) | Event::Held(_) if self.phase == Phase::Ending => {}
            Event::Pushed(stored) => return stored.and_then(|()| self.start_launcher()),
            Event::Held(held) => self.launched.held = Some(held?),
            Event::Collector(_) if self.collector.is_none() => {}
            Event::Collector(event) => return self.hear_collector(event),
            Event::OutputEnded(stream, tail) => {
                self.launched.open_outputs -= 1;
                if stream == Stream::Stderr {
                    self.launched.stderr_tail = tail;
                }
            }
        }
        Ok(())
    }

    fn hear_host(&mut self, message: ToSupervisor) {
        match (message, &mut self.collector) {
            (ToSupervisor::Password(password), Some(collector)) => collector.give_password(&password),
            (ToSupervisor::AskTime, _) => {
                let unix_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64;
                self.tell(FromSupervisor::Time { unix_ns });
            }
            (ToSupervisor::Go { late, clock_ahead_ns }, Some(collector)) => {
                collector.correct_clock(clock_ahead_ns);
                for span in [&mut self.request.duration, &mut self.request.resume_after].into_iter().flatten()
                {
                    *span = span.saturating_sub(late);
                }
                self.request.wait_for_go = false;
            }
            (ToSupervisor::Tables { module, debug_frame }, _) => {
                self.tell_collector(ToCollector::Tables { module, debug_frame })
            }
            (ToSupervisor::Encodings(answer), _) => self.tell_collector(ToCollector::Encodings(answer)),
            (ToSupervisor::Control(control), _) => {
                self.obey(control);
                self.tell(FromSupervisor::Obeyed { paused: self.paused });
            }
            (ToSupervisor::Interrupt, _) if self.tree.deadline().is_some() && self.interrupted => {
                self.tree.end(Signal::KILL);
            }
            (ToSupervisor::Interrupt, _) => {
                info!("stopping: the user has interrupted");
                self.interrupted = true;
                self.stop(Signal::INT);
            }
            _ => {}
        }
    }

    fn obey(&mut self, control: Control) {
        match control {
            Control::Stop => {
                info!("stopping: the host has asked for it");
                self.stop(Signal::TERM);
            }
            _ if self.phase != Phase::Recording => {}
            Control::Pause | Control::Resume => {
                // The user's word replaces --resume-after.
                self.resume_at = None;
                let paused = control == Control::Pause;
                self.tell_collector(if paused { ToCollector::Pause } else { ToCollector::Resume });
                self.note_paused(paused);
            }
            Control::Mark(name) => self.tell_collector(ToCollector::Mark(name)),
            Control::Status | Control::Snapshot => {}
        }
    }

    fn note_paused(&mut self, paused: bool) {
        self.paused = paused;
        if let Some(recorder) = &self.recorder {
            recorder.set_paused(paused);
        }
    }

    fn hear_collector(&mut self, event: CollectorEvent) -> anyhow::Result<()> {
        let failure = match event {
            CollectorEvent::Said(FromCollector::Failed(reason)) => reason,
            CollectorEvent::Vanished(words) if self.request.sudo && !self.collector_runs => format!(
                "sudo did not start the collector: {words}\n\
                 Check the password and this user's sudoers rules, or leave out --sudo."
            ),
            CollectorEvent::Vanished(words) => format!("the collector was killed or crashed\n{words}"),
            CollectorEvent::NotStored(error) if self.recorder.is_some() => {
                self.tell_collector(ToCollector::Stop { reaped: None });
                format!("cannot write the recording: {error}")
            }
            CollectorEvent::Said(FromCollector::Ready { environment }) if self.phase == Phase::Arming => {
                return self.begin(&environment);
            }
            other => {
                match other {
                    CollectorEvent::NeedPassword => self.tell(FromSupervisor::NeedPassword),
                    CollectorEvent::Running => self.collector_runs = true,
                    CollectorEvent::Said(FromCollector::Notice(text)) => {
                        self.tell(FromSupervisor::Notice(text))
                    }
                    CollectorEvent::Said(FromCollector::WantsTables(wanted)) => {
                        self.tell(FromSupervisor::WantsTables(wanted))
                    }
                    CollectorEvent::Said(FromCollector::WantsEncodings(cores)) => {
                        self.tell(FromSupervisor::WantsEncodings(cores))
                    }
                    CollectorEvent::Said(FromCollector::Triggered) => match &self.recorder {
                        Some(recorder) => recorder.freeze(),
                        None => self.tell(FromSupervisor::Triggered),
                    },
                    CollectorEvent::Said(FromCollector::Paused(paused)) => self.note_paused(paused),
                    CollectorEvent::Said(FromCollector::Done) => self.collector = None,
                    _ => {}
                }
                if self.collector.is_none() && self.launch().is_none() {
                    self.end_recording(None);
                }
                return Ok(());
            }
        };
        info!("recording has failed: {failure}");
        self.collector = None;
        if self.phase != Phase::Recording || self.launch().is_none() {
            return Err(anyhow!(failure));
        }
        // Our fault is no reason to end the user's job.
        self.tell(FromSupervisor::Notice("recording has failed, but the program runs on".to_owned()));
        self.outcome.failure = Some(failure);
        Ok(())
    }

    fn arm_when_ready(&mut self) {
        let subject = match (&self.request.work, self.tree.pid) {
            _ if self.phase > Phase::AwaitingGo || !self.collector_runs => return,
            (Work::Attach(subject), _) => subject.clone(),
            (Work::Launch(_), Some(pid)) if self.launched.held.is_some() => Subject::Launched { pid },
            (Work::Launch(_), _) => return,
        };
        if !self.request.wait_for_go {
            let user = LoginUser {
                uid: rustix::process::getuid().as_raw(),
                gid: rustix::process::getgid().as_raw(),
            };
            let mut plan = Box::new(self.request.plan.clone());
            plan.program =
                self.launched.held.as_ref().map(|held| held.resolved.full_path()).unwrap_or_default();
            plan.debug_log = farprof_log::is_on();
            self.tell_collector(ToCollector::Start { plan, subject, user });
            self.phase = Phase::Arming;
        } else if std::mem::replace(&mut self.phase, Phase::AwaitingGo) == Phase::Preparing {
            self.tell(FromSupervisor::Prepared);
        }
    }

    fn begin(&mut self, variables: &[(String, String)]) -> anyhow::Result<()> {
        if let Some(held) = &self.launched.held {
            self.launched.launchers_usage = held.release(variables)?;
            info!("the program runs: {}", String::from_utf8_lossy(&held.resolved.full_path()));
            for (name, _) in variables {
                info!("added {name} to the program's environment");
            }
        }
        self.phase = Phase::Recording;
        self.stop_at = self.request.duration.map(|duration| Instant::now() + duration);
        self.resume_at = self.request.resume_after.map(|delay| Instant::now() + delay);
        match &mut self.recorder {
            Some(recorder) => recorder.detach(self.link.take())?,
            None => self.tell(FromSupervisor::Began),
        }
        Ok(())
    }

    fn program_ended(&mut self, status: ExitStatus) -> anyhow::Result<()> {
        info!("the program has ended with {status}");
        match self.phase {
            Phase::Ending => return Ok(()),
            Phase::Recording => {}
            _ => {
                return Err(anyhow!(match self.launch() {
                    Some(Launch { setup: Some(script), .. }) => format!(
                        "the setup script {} failed or called exit ({status})\n\
                         Check that sourcing it on the target returns 0.",
                        OsStr::from_bytes(script).display()
                    ),
                    Some(Launch { login: true, .. }) => format!(
                        "the login shell ended before it ran the program ({status})\n\
                         Check its start-up files, or use --setup in place of --login."
                    ),
                    _ => format!("the program was killed before it started ({status})"),
                }));
            }
        }
        let ending = program::ending(status);
        if matches!(ending, ProgramEnd::Signalled(libc::SIGINT) | ProgramEnd::Exited(130))
            && self.tree.had_ctrl_c()
        {
            self.stop(Signal::INT);
            return Ok(());
        }
        self.outcome.program = Some(ending);
        self.end_recording(Some(self.tree.usage.since(self.launched.launchers_usage)));
        if let Some(survivors) = self.tree.survivors() {
            let text = format!(
                "The program left {survivors} running. Recording ended with the program: \
                 to see the rest, make it wait, or attach with --pid."
            );
            self.outcome.notes.push(Note { doubt: Doubt::Totals, text });
        }
        Ok(())
    }

    fn end_recording(&mut self, reaped: Option<Usage>) {
        match std::mem::replace(&mut self.phase, Phase::Ending) {
            Phase::Recording => {
                self.tell_collector(ToCollector::Stop { reaped });
                self.tell(FromSupervisor::Ending);
            }
            Phase::Ending => {}
            // The end of its stdin stops the collector, or the sudo that stands before it.
            _ => (self.collector, self.outcome.never_ran) = (None, true),
        }
    }

    /// Ends the recording, and a launched program. An attached one is never signalled.
    fn stop(&mut self, signal: Signal) {
        let phase = self.phase;
        self.end_recording(None);
        match (self.launch(), phase) {
            (None, _) | (_, Phase::Ending) => {}
            (Some(_), Phase::Recording) => {
                self.outcome.program = Some(ProgramEnd::Stopped);
                self.tree.end(signal);
            }
            (Some(_), _) => self.tree.end(Signal::KILL),
        }
    }

    fn fail(&mut self, error: anyhow::Error) {
        info!("stopping: {error:#}");
        self.outcome.failure.get_or_insert(format!("{error:#}"));
        self.stop(Signal::TERM);
    }

    fn lose_host(&mut self) {
        if let Some(link) = self.link.take() {
            link.abandon();
        }
        self.abandon_at = Some(Instant::now() + GRACE);
        self.stop(Signal::TERM);
    }

    fn finish(mut self) {
        if self.outcome.program == Some(ProgramEnd::Exited(missing_library::LOADER_FAILED)) {
            match self.launched.held.as_ref().and_then(|held| missing_library::ask_loader(&held.resolved)) {
                Some(advice) => {
                    self.outcome.failure = Some(format!("the program could not start: {advice}"));
                    self.outcome.never_ran = true;
                }
                // A wrapper script may have done work that is worth its profile.
                None => {
                    self.outcome.failure =
                        self.outcome.failure.or(missing_library::advice(&self.launched.stderr_tail))
                }
            }
        }
        if let Some(ProgramEnd::Signalled(libc::SIGSEGV | libc::SIGBUS)) = self.outcome.program {
            let cut = self.launched.held.as_ref().and_then(|held| missing_library::cut_short(&held.resolved));
            self.outcome.failure = self.outcome.failure.or(cut);
        }
        self.launched.pushed = None;
        if let Some(recorder) = self.recorder {
            recorder.finish(&self.outcome);
        }
        if let Some(link) = self.link {
            info!("finished");
            farprof_log::flush();
            link.send(FromSupervisor::Finished(self.outcome));
            link.close();
        }
    }
}
