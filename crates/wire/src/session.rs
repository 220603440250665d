//! What the host and the supervisor say to each other.
//!
//! The host sends one [`Request`]. After it, both sides send [`Packet`]s: the host's hold
//! [`ToSupervisor`], and the supervisor's hold [`FromSupervisor`].

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::collector::{Plan, Subject};
use crate::{Analysis, Doubt, Note, ProgramEnd, Record};

/// How many snapshots a detached recording keeps frozen.
pub const MAX_FROZEN: usize = 10;

/// An argument, a variable or a path on the target. It need not be UTF-8.
pub type OsBytes = Vec<u8>;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Request {
    Collect(Box<Collect>),
    /// Manages detached recordings, with [`ToSupervisor::Recording`]. The supervisor starts by
    /// sending [`FromSupervisor::Recordings`].
    Recordings,
    /// Answered with [`FromSupervisor::Findings`]. With `sudo`, it may ask for a password first.
    Doctor {
        sudo: bool,
    },
    /// Answered with [`FromSupervisor::Processes`].
    Processes,
    /// Names more of an existing result. Tasks and their answers follow in turn, in place of packets.
    Rename(crate::collector::Naming),
    /// Turns the debug log on. The request itself follows.
    Log,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Collect {
    pub plan: Plan,
    pub work: Work,
    pub sudo: bool,
    pub duration: Option<Duration>,
    pub resume_after: Option<Duration>,
    /// Say [`FromSupervisor::Prepared`], then wait for [`ToSupervisor::Go`].
    pub wait_for_go: bool,
    /// The host is this machine, so silence is no sign of a dead link.
    pub same_machine: bool,
    pub detach: Option<Detach>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Work {
    Launch(Launch),
    Attach(Subject),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    /// The program, then its arguments.
    pub command: Vec<OsBytes>,
    pub variables: Vec<(OsBytes, OsBytes)>,
    pub directory: Option<OsBytes>,
    pub setup: Option<OsBytes>,
    pub login: bool,
    /// The program is a file name, and this many bytes of it follow on [`Stream::Push`].
    pub pushed_bytes: Option<u64>,
    pub surroundings: Option<Surroundings>,
}

/// What a program on the host's own machine takes over from farprof.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Surroundings {
    /// Copies of farprof's stdin, stdout and stderr that the supervisor has inherited.
    pub streams: [i32; 3],
    pub process_group: i32,
    pub environment: Vec<(OsBytes, OsBytes)>,
}

/// A recording that stays on the target.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Detach {
    /// What the host would have written first.
    pub first_records: Vec<Record>,
    pub keep: Keep,
    /// The `--result` that the user gave, if any.
    pub label: Option<String>,
}

/// Which segments of a result to keep. The newest always is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Keep {
    pub last: Option<Duration>,
    pub bytes: Option<u64>,
}

/// A flow of bytes with its own credit, so that none holds up another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    /// Chunks, as a result holds them.
    Profile,
    Stdin,
    Stdout,
    Stderr,
    Push,
}

impl Stream {
    pub const COUNT: usize = 5;
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Packet<M> {
    Heartbeat,
    Message(M),
    Data(Stream, #[serde(with = "serde_bytes")] Vec<u8>),
    /// No more data follows.
    End(Stream),
    /// The reader has taken this many more bytes.
    Credit(Stream, u32),
    /// The reader wants no more.
    Refuse(Stream),
}

/// What `farprof control` asks of a recording.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Control {
    Pause,
    Resume,
    Mark(String),
    Status,
    Snapshot,
    Stop,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToSupervisor {
    Password(String),
    AskTime,
    /// For the collector.
    Tables {
        module: crate::ModuleId,
        debug_frame: Vec<u8>,
    },
    /// For the collector.
    Encodings(Result<Box<crate::uarch::Encodings>, String>),
    /// `late` is how long ago the other targets started. `clock_ahead_ns` is by how much this
    /// target's wall clock is ahead of the host's.
    Go {
        late: Duration,
        clock_ahead_ns: i64,
    },
    /// All but `Stop` are answered with [`FromSupervisor::Obeyed`].
    Control(Control),
    /// Ctrl-C: stop, and pass it on to the program. A second one kills the program.
    Interrupt,
    /// Answered with [`FromSupervisor::Recordings`], or for `Snapshot` and `Stop` with
    /// [`FromSupervisor::Results`].
    Recording {
        id: String,
        control: Control,
    },
    /// The results are safe on the host, so the target may delete its copies.
    Stored,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FromSupervisor {
    /// sudo asks for the login user's password.
    NeedPassword,
    Prepared,
    Time {
        unix_ns: u64,
    },
    /// Recording is on, and a launched program runs.
    Began,
    /// In place of `Began`. Nothing follows.
    Detached(Recording),
    Notice(String),
    WantsTables(crate::collector::TablesWanted),
    WantsEncodings(Vec<crate::uarch::Core>),
    Obeyed {
        paused: bool,
    },
    /// A slow span asks for a snapshot.
    Triggered,
    /// Recording is over, and its last data is on the way.
    Ending,
    /// The last message, though streams may still hold data.
    Finished(Outcome),
    Recordings(Vec<Recording>),
    /// Results follow on [`Stream::Profile`], each of so many bytes and without a file header: the
    /// recording itself, then the snapshots that were frozen on the target.
    Results(Vec<u64>),
    Findings(Box<crate::doctor::Findings>),
    Processes(Vec<crate::doctor::RunningProcess>),
    /// Only after [`Request::Log`].
    Log(crate::log::Line),
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub program: Option<ProgramEnd>,
    /// The cause and the next step.
    pub failure: Option<String>,
    /// The program never reached its own code, so there is no profile to keep.
    pub never_ran: bool,
    pub notes: Vec<Note>,
}

impl Outcome {
    /// What the result should say of it.
    pub fn records(&self) -> Vec<Record> {
        let cause = self.failure.as_ref().and_then(|failure| failure.lines().next());
        let failure =
            cause.map(|cause| Note { doubt: Doubt::Totals, text: format!("Collection failed: {cause}") });
        let notes = self.notes.iter().cloned().chain(failure).map(Record::Note);
        self.program.map(Record::ProgramEnded).into_iter().chain(notes).collect()
    }
}

/// A detached recording.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recording {
    pub id: String,
    pub label: Option<String>,
    pub analysis: Analysis,
    pub subject: String,
    pub state: RecordingState,
    pub age: Duration,
    pub duration: Duration,
    pub bytes: u64,
    pub frozen_snapshots: u32,
    /// The script on the target that freezes a snapshot.
    pub freeze_command: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum RecordingState {
    Recording,
    Paused,
    Ended,
}

impl RecordingState {
    pub fn name(self) -> &'static str {
        match self {
            Self::Recording => "recording",
            Self::Paused => "paused",
            Self::Ended => "ended",
        }
    }
}
