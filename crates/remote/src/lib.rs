//! Reaches a target, deploys the agent there and starts it. It knows nothing of what the agent says.

mod agent;
mod bootstrap;
mod client;
mod error;
mod replies;
mod shell;
mod target;
mod terminal;
mod transport;

use std::io::BufReader;
use std::process::{ChildStdin, ChildStdout};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use farprof_wire::fence::Unfenced;

pub use agent::{Agent, architecture_of};
pub use bootstrap::{connect, run_shell};
pub use client::Client;
pub use error::{ConnectError, Problem};
pub use target::{Target, TargetError};

#[derive(Clone, Debug, Default)]
pub struct ConnectOptions {
    /// The ssh client and its leading arguments, split as a shell would. `ssh` if absent.
    pub ssh_command: Option<String>,
    /// The first directory on the target in which to keep the agent.
    pub install_dir: Option<String>,
    /// An agent that is already on the target. Nothing is uploaded.
    pub agent_path: Option<String>,
    /// How long a login may stall, if not the transport's default.
    pub login_timeout: Option<Duration>,
    /// Setting this, from any thread, ends the attempt with [`Problem::Interrupted`].
    pub abandon: Arc<AtomicBool>,
    pub agents: &'static [Agent],
}

/// A clean binary pipe to a program on the target. Dropping `writer` closes it without waiting:
/// the program sees the end of its input, and the client exits with the program.
pub struct Connection<R = Unfenced<BufReader<ChildStdout>>> {
    pub reader: R,
    pub writer: ChildStdin,
    pub client: Client,
    /// As `uname -m` prints it on the target.
    pub architecture: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Progress {
    LoggingIn,
    /// The client is about to ask for a password or the like. Draw nothing until the next step.
    Prompting,
    /// A line for the user to read, free of control characters. It is not a step.
    Notice(String),
    /// Bytes of the agent that have reached the target's disk.
    Uploading {
        done: u64,
        total: u64,
    },
    Starting,
}
