//! The lines of `--debug-log`, on their way to the host.

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Process {
    Host,
    Supervisor,
    Collector,
    Symbolizer,
}

impl Process {
    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Supervisor => "supervisor",
            Self::Collector => "collector",
            Self::Symbolizer => "symbolizer",
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Line {
    /// On the clock of the machine that wrote it.
    pub unix_ns: u64,
    pub process: Process,
    pub text: String,
}

/// What the agent sends for `Request::Rename`, which has no packets.
#[derive(Debug, Serialize, Deserialize)]
pub enum AnswerOrLine<T> {
    Answer(T),
    Line(Line),
}
