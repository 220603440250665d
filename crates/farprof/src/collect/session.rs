//! The host's side of a collection, for one target or many.
//!
//! Invariant: this thread waits for no one target, so a slow or lost one holds up no other.

use std::collections::HashMap;
use std::path::Path;
use std::sync::mpsc::{Receiver, Sender, SyncSender};
use std::time::{Duration, Instant, SystemTime};

use farprof_log::info;
use farprof_remote::{ConnectError, Problem, Progress};
use farprof_session::SNAPSHOT_DELAY;
use farprof_wire::collector::Plan;
use farprof_wire::session::*;
use farprof_wire::uarch::Encodings;

use super::member::{Member, MemberEvent, Stage};
use super::options::Options;
use super::store::Store;
use super::{password, request, streams};
use crate::control::Reply;
use crate::debug_log;
use crate::progress::{self, SlowSteps};
use crate::terminal::say;

/// The targets that are ready start once no other has joined them for this long.
const STRAGGLER_WAIT: Duration = Duration::from_secs(5);
/// How long a control, or a second Ctrl-C, waits for the targets.
const ANSWER_WAIT: Duration = Duration::from_secs(3);

pub enum Event {
    Member(u16, MemberEvent),
    Control(Control, Sender<Reply>),
    Interrupt,
    #[cfg(unix)]
    Terminate,
}

struct Pending {
    control: Control,
    /// `None` for a snapshot that a slow span asked for.
    reply: Option<Sender<Reply>>,
    /// Set once the targets have been told.
    due: Option<Instant>,
}

pub struct Session<'a> {
    options: &'a Options,
    plan: &'a Plan,
    subject: String,
    pub members: Vec<Member>,
    /// A detached collection has none.
    pub store: Option<Store>,
    /// Why the result cannot be written.
    pub store_error: Option<anyhow::Error>,
    /// Those who asked for the stop, and wait for the result.
    pub stoppers: Vec<Sender<Reply>>,
    pending: Vec<Pending>,
    /// How many snapshots slow spans have asked for.
    triggers: usize,
    start_at: Option<Instant>,
    started: Option<Instant>,
    feeding_input: bool,
    stopping: bool,
    give_up_at: Option<Instant>,
    steps: SlowSteps,
    tables: crate::finalize::TableSender,
    encodings: HashMap<String, Result<Box<Encodings>, String>>,
}

pub fn channel() -> (SyncSender<Event>, Receiver<Event>) {
    // A target that sends faster than we store then waits for credit.
    std::sync::mpsc::sync_channel(64)
}

impl<'a> Session<'a> {
    pub fn new(
        options: &'a Options,
        plan: &'a Plan,
        subject: String,
        members: Vec<Member>,
        store: Option<Store>,
    ) -> Self {
        Self {
            tables: crate::finalize::TableSender::start(options.symbols.places.clone()),
            options,
            plan,
            subject,
            members,
            store,
            store_error: None,
            stoppers: Vec::new(),
            pending: Vec::new(),
            triggers: 0,
            start_at: None,
            started: None,
            feeding_input: false,
            stopping: false,
            give_up_at: None,
            steps: SlowSteps::default(),
            encodings: HashMap::new(),
        }
    }

    /// Returns when every target has ended.
    pub fn run(&mut self, inbox: &Receiver<Event>) {
        loop {
            let deadline = self.advance();
            if self.all(|stage| stage == Stage::Over) {
                self.pending.clear();
                return;
            }
            let wait = deadline.map_or(Duration::MAX, |at| at.saturating_duration_since(Instant::now()));
            for event in inbox.recv_timeout(wait).into_iter().chain(inbox.try_iter().take(64)) {
                match event {
                    Event::Member(source, event) => self.hear(usize::from(source), event),
                    Event::Control(Control::Stop, reply) => {
                        self.stoppers.push(reply);
                        self.stop(ToSupervisor::Control(Control::Stop));
                    }
                    Event::Control(control, reply) => {
                        info!("`farprof control` asks for {control:?}");
                        self.pending.push(Pending { control, reply: Some(reply), due: None })
                    }
                    #[cfg(unix)]
                    Event::Terminate => self.stop(ToSupervisor::Control(Control::Stop)),
                    Event::Interrupt => {
                        if self.stopping {
                            self.give_up_at.get_or_insert(Instant::now() + ANSWER_WAIT);
                        }
                        self.stop(ToSupervisor::Interrupt);
                    }
                }
            }
        }
    }

    fn all(&self, holds: impl Fn(Stage) -> bool) -> bool {
        self.members.iter().all(|member| holds(member.stage))
    }

    fn several(&self) -> bool {
        self.members.len() > 1
    }

    fn stop(&mut self, message: ToSupervisor) {
        info!("stopping every target with {message:?}");
        self.stopping = true;
        for member in &mut self.members {
            match member.stage {
                Stage::Connecting => member.give_up("it was stopped before it had connected".to_owned()),
                _ => member.send(message.clone()),
            }
        }
    }

    fn with_store(&mut self, write: impl FnOnce(&mut Store) -> anyhow::Result<()>) {
        if let (Some(store), None) = (&mut self.store, &self.store_error)
            && let Err(error) = write(store)
        {
            self.store_error = Some(error);
            self.stop(ToSupervisor::Control(Control::Stop));
        }
    }

    fn notice(&self, index: usize, text: &str) {
        let host = &self.members[index].host;
        match self.several() {
            true if !text.starts_with(&format!("cannot connect to {host}")) => {
                say(format_args!("{host}: {text}"))
            }
            _ => say(text),
        }
    }

    fn hear(&mut self, index: usize, event: MemberEvent) {
        let several = self.several();
        let member = &mut self.members[index];
        let _about = debug_log::about(&member.host);
        match event {
            _ if member.stage == Stage::Over => {}
            MemberEvent::Progress(Progress::Notice(text)) => self.notice(index, &text),
            MemberEvent::Progress(step) => member.progress = step,
            MemberEvent::Connected(Ok(connection)) if member.outcome.is_none() => {
                let pushed = self.options.launch.push.then(|| Path::new(&self.options.command[0]));
                member.open(connection, pushed, several);
            }
            MemberEvent::Connected(connection) => {
                let refusal = connection.as_ref().err().and_then(|error| error.downcast_ref());
                member.lacks_agent =
                    matches!(refusal, Some(ConnectError { problem: Problem::NoAgent { .. }, .. }));
                member.stage = Stage::Preparing;
                member.give_up(connection.err().map(|error| format!("{error:#}")).unwrap_or_default());
            }
            MemberEvent::Said(message, arrived) => self.hear_supervisor(index, message, arrived),
            MemberEvent::Chunk(chunk) => self.with_store(|store| store.append(&chunk)),
            MemberEvent::StreamEnded(stream, result) => member.stream_ended(stream, result),
            MemberEvent::Closed(_) if member.outcome.is_some() => {}
            MemberEvent::Closed(words) => {
                member.give_up(format!("the connection was lost: {words}\n{}", Member::AFTER_LOSS))
            }
        }
    }

    fn hear_supervisor(&mut self, index: usize, message: FromSupervisor, arrived: SystemTime) {
        let member = &mut self.members[index];
        match message {
            _ if member.outcome.is_some() => {}
            // A target may not ask for a password that the user never meant to give.
            FromSupervisor::NeedPassword if self.options.sudo && member.stage == Stage::Preparing => {
                info!("sudo wants a password");
                match password::ask(&member.host, member.password_tries) {
                    Ok(password) => member.send(ToSupervisor::Password(password)),
                    Err(error) => member.give_up(error.to_string()),
                }
                member.password_tries += 1;
                self.start_at = self.start_at.map(|_| Instant::now() + STRAGGLER_WAIT);
            }
            FromSupervisor::Prepared => member.ask_time(),
            FromSupervisor::Time { unix_ns } => {
                member.hear_time(unix_ns, arrived);
                if self.started.is_none() && member.stage == Stage::AwaitingGo {
                    self.start_at = Some(Instant::now() + STRAGGLER_WAIT);
                }
            }
            FromSupervisor::Began => {
                info!("recording has begun");
                (member.stage, member.began) = (Stage::Recording, Some(Instant::now()));
                self.started.get_or_insert_with(Instant::now);
                if self.members.iter().filter(|member| member.began.is_some()).count() == 1 {
                    self.announce();
                }
            }
            FromSupervisor::Detached(recording) => {
                (member.detached, member.outcome) = (Some(recording), Some(Outcome::default()));
                member.link.iter().for_each(farprof_session::Link::abandon);
            }
            FromSupervisor::Notice(text) => self.notice(index, &text),
            FromSupervisor::Obeyed { paused } => {
                (member.paused, member.unanswered) = (paused, member.unanswered.saturating_sub(1));
            }
            FromSupervisor::WantsTables(wanted) => {
                if let Some(link) = &member.link {
                    self.tables.answer(wanted, link);
                }
            }
            FromSupervisor::WantsEncodings(cores) if member.began.is_none() => {
                // Hosts of one kind get one answer, so that a fleet does not wait while each has the tables read.
                let kind = farprof_uarch::kind_of(&cores);
                let answer = self.encodings.entry(kind).or_insert_with(|| {
                    farprof_uarch::answer(&cores, self.plan, &request::event_tables(self.options))
                        .map(Box::new)
                });
                member.send(ToSupervisor::Encodings(answer.clone()));
            }
            FromSupervisor::Triggered => {
                // A target may not fill the disk with snapshots.
                let is_wanted = self.options.slower_than.is_some() && self.triggers < MAX_FROZEN;
                if is_wanted && self.pending.iter().all(|pending| pending.reply.is_some()) {
                    self.triggers += 1;
                    self.pending.push(Pending { control: Control::Snapshot, reply: None, due: None });
                }
            }
            FromSupervisor::Ending => member.stage = Stage::Ending,
            FromSupervisor::Finished(outcome) => member.outcome = Some(outcome),
            _ => member.give_up("the agent sent a message out of turn".to_owned()),
        }
    }

    /// A launched program speaks for itself. Otherwise the terminal would stay blank.
    fn announce(&self) {
        let options = self.options;
        let state = match options.start_paused && options.resume_after.is_none() {
            true => "paused until `farprof control resume`, watching",
            false if options.command.is_empty() => "recording",
            false => return,
        };
        let end = options.duration.map_or("until Ctrl-C".to_owned(), |duration| format!("for {duration:?}"));
        if !options.quiet {
            say(format_args!("{state} {} {end}", self.subject));
        }
    }

    /// Does all that has become due, and says when to come back.
    fn advance(&mut self) -> Option<Instant> {
        let now = Instant::now();
        let give_up = self.give_up_at.take_if(|at| *at <= now).is_some();
        for member in self.members.iter_mut().filter(|member| member.stage < Stage::Over) {
            if give_up {
                member.give_up("it was interrupted before its last data arrived".to_owned());
                member.stage = Stage::Over;
            } else if member.dead_at().is_some_and(|at| at <= now) {
                member.fall_silent();
            }
        }
        (0..self.members.len()).for_each(|index| self.close_if_ended(index));
        self.start_together(now);
        self.feed_input();
        self.serve_controls(now);
        self.show_progress();
        let own =
            [self.start_at, self.give_up_at, self.steps.due(), self.store.as_mut().and_then(Store::tend)];
        let controls = self.pending.iter().map(|pending| pending.due);
        own.into_iter().chain(controls).chain(self.members.iter().map(Member::dead_at)).flatten().min()
    }

    fn close_if_ended(&mut self, index: usize) {
        let member = &mut self.members[index];
        if !member.has_just_ended() {
            return;
        }
        member.stage = Stage::Over;
        let (source, outcome) = (member.source, member.outcome.get_or_insert_default());
        if member.began.is_none() && member.detached.is_none() {
            outcome.failure.get_or_insert("it was stopped before recording began".to_owned());
        }
        let _about = debug_log::about(&member.host);
        info!("the target is done: {outcome:?}");
        let (records, failure) = (outcome.records(), outcome.failure.clone());
        self.with_store(|store| store.append_records(source, &records));
        self.store.iter_mut().for_each(|store| store.source_ended(source));
        if let Some(failure) = failure.filter(|_| self.several()) {
            self.notice(index, &failure);
        }
    }

    fn start_together(&mut self, now: Instant) {
        let waited =
            self.start_at.is_some_and(|at| at <= now || self.all(|stage| stage >= Stage::AwaitingGo));
        if waited {
            (self.start_at, self.started) = (None, Some(now));
        }
        let Some(started) = self.started else { return };
        let late = now.saturating_duration_since(started);
        // Nobody waits for a target that is not there when the others have finished.
        let over = self.all(|stage| stage < Stage::AwaitingGo || stage == Stage::Over)
            && self.members.iter().any(|member| member.recorded() || member.detached.is_some());
        let mut joined = Vec::new();
        for member in &mut self.members {
            match member.stage {
                Stage::AwaitingGo if !self.stopping => {
                    member.go(late);
                    joined.push(member.source);
                }
                Stage::Connecting | Stage::Preparing if over && !self.options.long_run.detach => {
                    member.give_up("it was not ready before the other targets had finished".to_owned());
                    // No event may follow, so the loop must come round by itself.
                    self.start_at = Some(now + Duration::from_millis(50));
                }
                _ => {}
            }
        }
        for source in joined {
            self.with_store(|store| store.source_began(source, late));
            if late.is_zero() {
                continue;
            }
            let text = format!("It started {:.1} s after the other targets.", late.as_secs_f64());
            let note =
                farprof_wire::Record::Note(farprof_wire::Note { doubt: farprof_wire::Doubt::Totals, text });
            self.with_store(|store| store.append_records(source, &[note]));
        }
    }

    /// Stdin is left alone until no client or sudo can still prompt. A target that joins later gets none.
    fn feed_input(&mut self) {
        if self.started.is_none() {
            return;
        }
        let joined = self.members.iter_mut().filter(|member| member.stage >= Stage::Starting);
        let writers = joined.filter_map(|member| {
            let link = member.link.as_ref().filter(|_| std::mem::take(&mut member.forwards_streams))?;
            Some(link.writer(Stream::Stdin))
        });
        let writers: Vec<_> = writers.collect();
        if !std::mem::replace(&mut self.feeding_input, true) {
            streams::feed_input(writers);
        }
    }

    fn serve_controls(&mut self, now: Instant) {
        let ready = self.started.is_some() && self.all(|stage| stage != Stage::Starting)
            || self.members.iter().any(|member| member.began.is_some_and(|began| now > began + ANSWER_WAIT));
        for mut pending in std::mem::take(&mut self.pending) {
            if pending.due.is_none() && (ready || pending.control == Control::Status) {
                for member in self.members.iter_mut().filter(|member| member.stage == Stage::Recording) {
                    member.send(ToSupervisor::Control(pending.control.clone()));
                    member.unanswered += 1;
                }
                if let (Control::Snapshot, Some(store)) = (&pending.control, &mut self.store) {
                    store.expect_snapshot();
                }
                pending.due = Some(
                    now + if pending.control == Control::Snapshot { SNAPSHOT_DELAY } else { ANSWER_WAIT },
                );
            }
            let answered = self.silent_hosts().is_empty() && pending.control != Control::Snapshot;
            match pending.due {
                Some(due) if answered || due <= now => match (pending.reply, self.answer(&pending.control)) {
                    (Some(reply), answer) => drop(reply.send(answer)),
                    (None, Ok(path)) => say(format_args!("a slow span froze {}", path.trim_end())),
                    (None, Err(error)) => say(format_args!("a slow span could not be frozen: {error}")),
                },
                _ => self.pending.push(pending),
            }
        }
    }

    fn silent_hosts(&self) -> Vec<&str> {
        let silent = self.members.iter().filter(|member| member.unanswered > 0 && member.stage < Stage::Over);
        silent.map(|member| member.host.as_str()).collect()
    }

    fn answer(&self, control: &Control) -> Reply {
        let elapsed = |member: &Member| member.began.map_or(Duration::ZERO, |began| began.elapsed());
        match (control, &self.store, &self.silent_hosts()[..]) {
            (Control::Snapshot, Some(store), _) => {
                let running = self.members.iter().filter(|member| member.stage == Stage::Recording);
                let ends: Vec<_> =
                    running.map(|member| (member.source, elapsed(member).as_nanos() as u64)).collect();
                let path = store.snapshot(&ends).map_err(|error| error.to_string())?;
                Ok(format!("{}\n", std::path::absolute(&path).unwrap_or(path).display()))
            }
            (Control::Status, ..) => Ok(self
                .members
                .iter()
                .map(|member| {
                    let state = match member.stage {
                        Stage::Recording if member.paused => "paused",
                        Stage::Recording => "recording",
                        Stage::Ending | Stage::Over => "ended",
                        _ => "starting",
                    };
                    format!(
                        "{state}: {} on {}, {:.1} s in\n",
                        self.subject,
                        member.host,
                        elapsed(member).as_secs_f64()
                    )
                })
                .collect()),
            (_, _, []) => Ok(String::new()),
            (_, _, silent) => Err(format!(
                "no answer from {}\nIt takes effect there if the link recovers.",
                silent.join(", ")
            )),
        }
    }

    fn show_progress(&mut self) {
        let recording = self.members.iter().any(|member| member.stage == Stage::Recording) && !self.stopping;
        let prompting = self
            .members
            .iter()
            .any(|member| member.stage == Stage::Connecting && member.progress == Progress::Prompting);
        let slowest = self.members.iter().min_by_key(|member| member.stage);
        let Some(slowest) = slowest.filter(|_| !recording && !prompting && !self.options.quiet) else {
            return self.steps.update(None, String::new());
        };
        let (step, detail) = match slowest.stage {
            Stage::Connecting => progress::connecting(&slowest.progress),
            Stage::Preparing if self.options.launch.push => (Some("copying the program to"), String::new()),
            Stage::Preparing | Stage::AwaitingGo | Stage::Starting => {
                (Some("preparing to record on"), String::new())
            }
            Stage::Recording | Stage::Ending => (Some("finishing on"), String::new()),
            Stage::Over => (None, String::new()),
        };
        let detail = match self.members.iter().filter(|member| member.stage == slowest.stage).count() - 1 {
            0 => format!("{}{detail}", slowest.host),
            others => format!("{} and {others} more", slowest.host),
        };
        self.steps.update(step, detail);
    }
}
