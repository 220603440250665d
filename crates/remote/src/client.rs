//! The local process that carries the link, and what it and the login printed.

use std::io::{self, Read, Write};
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::{terminal, transport};

const KEPT_BYTES: usize = 8192;
const SHOWN_LINES: usize = 20;
const SHOWN_COLUMNS: usize = 300;

/// A handle on the ssh client, or on whatever else carries the link. Clones share the process.
#[derive(Clone)]
pub struct Client {
    child: Arc<Mutex<Child>>,
    stderr_reader: Arc<JoinHandle<()>>,
    pub(crate) transcript: Transcript,
}

impl Client {
    pub(crate) fn spawn(mut command: Command) -> io::Result<(Self, ChildStdin, ChildStdout)> {
        terminal::shield_from_ctrl_c(&mut command);
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let pipes = (child.stdin.take(), child.stdout.take(), child.stderr.take());
        let (Some(stdin), Some(stdout), Some(mut stderr)) = pipes else {
            unreachable!("all three streams are piped")
        };
        let transcript = Transcript::default();
        let shared = transcript.clone();
        let stderr_reader = Arc::new(thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = stderr.read(&mut buffer) {
                shared.add_stderr(&buffer[..length]);
            }
        }));
        Ok((Self { child: Arc::new(Mutex::new(child)), stderr_reader, transcript }, stdin, stdout))
    }

    /// Gives up a dead link. Reads and writes that are blocked on it then fail.
    pub fn kill(&self) {
        let mut child = self.child();
        // Once the child is reaped, its id may be another's.
        if matches!(child.try_wait(), Ok(None)) {
            terminal::terminate(&mut child);
        }
    }

    /// Why the link closed: the last lines of the client's and the agent's stderr, safe for a
    /// terminal, or else the client's exit status. Waits at most a second for them.
    pub fn last_words(&self) -> String {
        let status = self.wait_briefly();
        match (self.transcript.text(), status) {
            (text, _) if !text.is_empty() => text,
            (_, Some(status)) => format!("the connection's process ended with {status}"),
            (_, None) => "the connection's process gave no reason".into(),
        }
    }

    pub(crate) fn wait_briefly(&self) -> Option<ExitStatus> {
        let deadline = Instant::now() + Duration::from_secs(1);
        loop {
            let status = self.child().try_wait().ok().flatten();
            if status.is_some() && self.stderr_reader.is_finished() || Instant::now() > deadline {
                return status;
            }
            thread::sleep(Duration::from_millis(5));
        }
    }

    pub(crate) fn child(&self) -> MutexGuard<'_, Child> {
        self.child.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The end of what was printed outside the protocol.
#[derive(Clone, Default)]
pub(crate) struct Transcript(Arc<Mutex<Printed>>);

#[derive(Default)]
struct Printed {
    stdout: Vec<u8>,
    stderr: Vec<u8>,
    /// How much of `stderr` has been shown to the user.
    shown: usize,
    logged_in: bool,
    /// Whether the client is in a dialogue with the user, of which its stderr is a part.
    prompting: bool,
}

impl Transcript {
    fn lock(&self) -> MutexGuard<'_, Printed> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add_stdout(&self, bytes: &[u8]) {
        let mut printed = self.lock();
        printed.logged_in = true;
        append(&mut printed.stdout, bytes);
    }

    fn add_stderr(&self, bytes: &[u8]) {
        let mut printed = self.lock();
        printed.shown = printed.shown.saturating_sub(append(&mut printed.stderr, bytes));
        printed.logged_in =
            printed.logged_in || String::from_utf8_lossy(&printed.stderr).contains(transport::LOGGED_IN);
        if printed.prompting && !printed.logged_in {
            // At once, so that "please try again" comes before the next prompt.
            printed.shown = printed.stderr.len();
            let text = String::from_utf8_lossy(bytes);
            let lines: Vec<_> = text.split('\n').map(printable).collect();
            let _ = io::stderr().write_all(lines.join("\n").as_bytes());
        }
    }

    pub fn begin_prompting(&self) {
        self.lock().prompting = true;
    }

    pub fn logged_in(&self) -> bool {
        self.lock().logged_in
    }

    /// Forgets the login's banners, which explain nothing that goes wrong later.
    pub fn clear(&self) {
        *self.lock() = Printed { logged_in: true, ..Printed::default() };
    }

    /// Whole lines of stderr that no earlier call returned.
    pub fn unseen_lines(&self) -> Vec<String> {
        let mut printed = self.lock();
        let end = printed.stderr.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        let start = std::mem::replace(&mut printed.shown, end).min(end);
        last_lines(&printed.stderr[start..end])
    }

    pub fn text(&self) -> String {
        let printed = self.lock();
        [last_lines(&printed.stdout), last_lines(&printed.stderr)].concat().join("\n")
    }
}

/// Returns how many old bytes made room.
fn append(kept: &mut Vec<u8>, bytes: &[u8]) -> usize {
    kept.extend(bytes);
    kept.drain(..kept.len().saturating_sub(KEPT_BYTES)).len()
}

fn last_lines(bytes: &[u8]) -> Vec<String> {
    // We asked for these with `LogLevel=VERBOSE`; the user did not.
    let chatter = [transport::LOGGED_IN, "Transferred: sent ", "Bytes per second: sent ", "OpenSSH_"];
    let lines = String::from_utf8_lossy(bytes);
    let lines = lines.lines().map(str::trim_end);
    let lines = lines.filter(|line| !line.is_empty() && !chatter.iter().any(|start| line.starts_with(start)));
    let lines: Vec<_> = lines.map(printable).collect();
    lines[lines.len().saturating_sub(SHOWN_LINES)..].into()
}

pub(crate) fn printable(text: &str) -> String {
    let plain = anstream::adapter::strip_str(text).to_string().replace('\t', " ");
    plain.chars().filter(|character| !character.is_control()).take(SHOWN_COLUMNS).collect()
}
