//! One target of a session: its link, the threads that serve it, and how far it has come.

use std::fs::File;
use std::io::{self, BufReader};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::SyncSender;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use farprof_log::{Logged, info};
use farprof_remote::{Client, ConnectOptions, Connection, Progress, Target};
use farprof_session::{Link, SILENCE_LIMIT, StreamReader};
use farprof_wire::SealedChunk;
use farprof_wire::session::*;

use super::known_symbols::SymbolCache;
use super::session::Event;
use super::{store, streams};
use crate::debug_log::{self, TargetLog};

/// The quickest of this many exchanges sets a target's clock.
const CLOCK_READINGS: u32 = 3;

pub enum MemberEvent {
    Progress(Progress),
    Connected(anyhow::Result<Connection>),
    /// With when it arrived.
    Said(FromSupervisor, SystemTime),
    Chunk(SealedChunk),
    StreamEnded(Stream, io::Result<()>),
    /// The link has closed, for this reason.
    Closed(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Connecting,
    Preparing,
    AwaitingGo,
    Starting,
    Recording,
    Ending,
    Over,
}

/// Measures a target's wall clock against ours, as NTP does.
#[derive(Default)]
struct Clock {
    asked: Option<SystemTime>,
    readings: u32,
    /// The shortest round trip, and how far ahead the target's clock then seemed.
    best: Option<(Duration, i64)>,
}

pub struct Member {
    pub source: u16,
    pub host: String,
    pub stage: Stage,
    pub progress: Progress,
    pub began: Option<Instant>,
    pub outcome: Option<Outcome>,
    pub detached: Option<Recording>,
    pub paused: bool,
    /// Whether it failed because this build has no agent for its architecture.
    pub lacks_agent: bool,
    /// Controls that it has yet to answer.
    pub unanswered: u32,
    pub password_tries: u32,
    pub link: Option<Link<ToSupervisor>>,
    pub forwards_streams: bool,
    same_machine: bool,
    symbols: Option<SymbolCache>,
    client: Option<Client>,
    abandon: Arc<AtomicBool>,
    open_streams: u32,
    clock: Clock,
    events: SyncSender<Event>,
}

impl Member {
    /// Connects in the background. `inherited` is dropped once the agent has started.
    pub fn connect(
        source: u16,
        (target, host): (Target, String),
        options: ConnectOptions,
        mut request: Collect,
        inherited: impl Send + 'static,
        events: &SyncSender<Event>,
    ) -> Self {
        request.same_machine = target.is_local();
        let program = match &request.work {
            Work::Launch(launch) => launch.command.first().map(Vec::as_slice),
            Work::Attach(_) => None,
        };
        // A detached recording is stored on the target.
        let symbols =
            (!request.same_machine && request.detach.is_none()).then(|| SymbolCache::open(&host, program));
        request.plan.naming.known = symbols.as_ref().map(SymbolCache::offer);
        let member = Self {
            source,
            host,
            stage: Stage::Connecting,
            progress: Progress::LoggingIn,
            began: None,
            outcome: None,
            detached: None,
            paused: request.plan.start_paused,
            lacks_agent: false,
            unanswered: 0,
            password_tries: 0,
            link: None,
            forwards_streams: request.detach.is_none()
                && matches!(request.work, Work::Launch(Launch { surroundings: None, .. })),
            same_machine: request.same_machine,
            symbols,
            client: None,
            abandon: options.abandon.clone(),
            open_streams: 0,
            clock: Clock::default(),
            events: events.clone(),
        };
        let report = member.reporter();
        thread::spawn(move || {
            let request = Request::Collect(Box::new(request));
            let connection =
                crate::targets::ask(&target, &options, &request, |step| report(MemberEvent::Progress(step)));
            drop(inherited);
            report(MemberEvent::Connected(connection));
        });
        member
    }

    fn reporter(&self) -> impl Fn(MemberEvent) + Send + use<> {
        let (events, source) = (self.events.clone(), self.source);
        move |event| drop(events.send(Event::Member(source, event)))
    }

    /// Starts the link and its streams. `pushed` is the program, if it is on the host.
    pub fn open(&mut self, connection: Connection, pushed: Option<&Path>, one_of_several: bool) {
        let (report, client) = (self.reporter(), connection.client.clone());
        let deliver = TargetLog::new(&self.host).intercept(move |message| match message {
            Ok(message) => report(MemberEvent::Said(message, SystemTime::now())),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                report(MemberEvent::Closed(error.to_string()))
            }
            Err(_) => report(MemberEvent::Closed(client.last_words())),
        });
        let link = Link::open(connection.reader, connection.writer, deliver);
        let (report, source, mut symbols) = (self.reporter(), self.source, self.symbols.take());
        self.read_stream(&link, Stream::Profile, move |from| {
            let mut from = BufReader::new(from);
            while let Some(chunk) = SealedChunk::read(&mut from)? {
                let chunks = match &mut symbols {
                    Some(symbols) => symbols.complete(chunk)?,
                    None => vec![chunk],
                };
                for chunk in chunks {
                    report(MemberEvent::Chunk(store::admit(&chunk, source)?));
                }
            }
            symbols.and_then(|symbols| symbols.save().ok_or_log("keep the symbols for later runs"));
            Ok(())
        });
        if self.forwards_streams {
            for stream in [Stream::Stdout, Stream::Stderr] {
                let shared_by = one_of_several.then(|| self.host.clone());
                self.read_stream(&link, stream, move |from| {
                    streams::copy_output(from, stream, shared_by.as_deref())
                });
            }
        }
        if let Some(path) = pushed.map(Path::to_owned) {
            let mut to = link.writer(Stream::Push);
            // The target checks the length, and reports a short copy.
            thread::spawn(move || {
                io::copy(&mut BufReader::with_capacity(64 << 10, File::open(path)?), &mut to)
            });
        }
        (self.link, self.client, self.stage) = (Some(link), Some(connection.client), Stage::Preparing);
    }

    fn read_stream(
        &mut self,
        link: &Link<ToSupervisor>,
        stream: Stream,
        read: impl FnOnce(StreamReader) -> io::Result<()> + Send + 'static,
    ) {
        let (report, from) = (self.reporter(), link.reader(stream));
        self.open_streams += 1;
        thread::spawn(move || report(MemberEvent::StreamEnded(stream, read(from))));
    }

    pub fn send(&self, message: ToSupervisor) {
        if let Some(link) = &self.link {
            link.send(message);
        }
    }

    pub fn ask_time(&mut self) {
        self.clock.asked = Some(SystemTime::now());
        self.send(ToSupervisor::AskTime);
    }

    pub fn hear_time(&mut self, unix_ns: u64, arrived: SystemTime) {
        let Some(asked) = self.clock.asked.take() else { return };
        let round_trip = arrived.duration_since(asked).unwrap_or_default();
        let ours = (asked + round_trip / 2).duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let reading = (round_trip, unix_ns.wrapping_sub(ours.as_nanos() as u64) as i64);
        self.clock.best = Some(self.clock.best.map_or(reading, |best| best.min(reading)));
        self.clock.readings += 1;
        match self.clock.readings < CLOCK_READINGS {
            true => self.ask_time(),
            false => self.stage = self.stage.max(Stage::AwaitingGo),
        }
    }

    pub fn go(&mut self, late: Duration) {
        // A difference that the round trip could explain is more likely to be the link's than the clock's.
        let certain = self
            .clock
            .best
            .filter(|(round_trip, ahead)| u128::from(ahead.unsigned_abs()) > round_trip.as_nanos() / 2);
        let (_about, clock_ahead_ns) = (debug_log::about(&self.host), certain.map_or(0, |(_, ahead)| ahead));
        info!("starting {late:?} after the first target; its clock is {clock_ahead_ns} ns ahead");
        self.send(ToSupervisor::Go { late, clock_ahead_ns });
        self.stage = Stage::Starting;
    }

    pub fn stream_ended(&mut self, stream: Stream, result: io::Result<()>) {
        self.open_streams -= 1;
        let failure = match (stream, result.logged(format_args!("copy the {stream:?} stream to its end"))) {
            (Stream::Profile, Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                return self.give_up(format!(
                    "the agent sent damaged data: {error}\nCheck the link, and try again."
                ));
            }
            // Without an outcome, the link's own end gives the reason.
            (Stream::Profile, Err(_)) if self.began.is_some() => {
                "the connection was lost before the last data arrived".to_owned()
            }
            (Stream::Stdout, Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => {
                return crate::terminal::say(format_args!("cannot write the program's output: {error}"));
            }
            _ => return,
        };
        if let Some(outcome) = &mut self.outcome {
            outcome.failure.get_or_insert(failure);
        }
    }

    /// When its silence becomes a dead link.
    pub fn dead_at(&self) -> Option<Instant> {
        self.link
            .as_ref()
            .filter(|_| !self.same_machine && !self.abandoned() && self.stage < Stage::Over)
            .map(Link::dead_at)
    }

    pub fn fall_silent(&mut self) {
        let seconds = SILENCE_LIMIT.as_secs();
        self.give_up(format!(
            "the connection was lost: nothing arrived for {seconds} s\n{}",
            Self::AFTER_LOSS
        ));
    }

    pub const AFTER_LOSS: &str =
        "The agent ends what it launched, and exits. Check the network and the target.";

    fn abandoned(&self) -> bool {
        self.abandon.load(Ordering::SeqCst)
    }

    /// Drops the link, or the attempt to make it. What has arrived is still stored.
    pub fn give_up(&mut self, reason: String) {
        let _about = debug_log::about(&self.host);
        info!("giving the target up: {reason}");
        self.outcome.get_or_insert_default().failure.get_or_insert(reason);
        self.abandon.store(true, Ordering::SeqCst);
        self.link.iter().for_each(Link::abandon);
        // A local agent sees its pipe close, and clears up after itself.
        self.client.iter().filter(|_| !self.same_machine).for_each(Client::kill);
    }

    /// An attempt to connect has to end too, or its client would outlive us.
    pub fn has_just_ended(&self) -> bool {
        self.outcome.is_some()
            && self.open_streams == 0
            && (Stage::Preparing..Stage::Over).contains(&self.stage)
    }

    pub fn recorded(&self) -> bool {
        self.began.is_some() && !self.outcome.as_ref().is_some_and(|outcome| outcome.never_ran)
    }

    pub fn failure(&self) -> Option<&str> {
        self.outcome.as_ref()?.failure.as_deref()
    }
}
