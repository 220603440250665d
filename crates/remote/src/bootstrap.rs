//! The host's side of the conversation with `deploy.sh`.
//!
//! The whole script travels in the command line, so a cached agent costs no round trip of its own.

use std::borrow::Cow;
use std::io::{self, BufReader, Write};
use std::process::{ChildStdin, ChildStdout};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use farprof_log::{Logged, info};
use farprof_wire::fence::Unfenced;

use crate::replies::{self, Reply};
use crate::terminal::{self, Loan};
use crate::transport::{self, Transport};
use crate::{Agent, Client, ConnectError, ConnectOptions, Connection, Problem, Progress, Target, shell};

/// The time that sshd gives a user to answer its prompts, by default.
const PROMPT_TIMEOUT: Duration = Duration::from_secs(120);
/// A login that takes longer may be waiting for something.
const SLOW_LOGIN: Duration = Duration::from_secs(2);
const DEAD_LINK: Duration = Duration::from_secs(30);
/// More than `deploy.sh` tries.
const MAX_DIRECTORIES: usize = 16;
/// How often to look whether the client wants the terminal, or the caller has given up.
const POLL: Duration = Duration::from_millis(20);

/// Starts `AGENT supervise` on the target, uploading the agent unless that build is cached there.
///
/// The client may prompt at the terminal, so the caller must not read the terminal meanwhile.
pub fn connect(
    target: &Target,
    options: &ConnectOptions,
    mut progress: impl FnMut(Progress),
) -> Result<Connection, ConnectError> {
    let mut arguments: Vec<_> =
        [&options.install_dir, &options.agent_path].map(|path| path.clone().unwrap_or_default()).into();
    for agent @ Agent { hash, size, checksum, .. } in options.agents {
        for machine in agent.machines() {
            let fields = format!("{machine} agent-{hash:016x} {size} {checksum}");
            arguments.extend(fields.split(' ').map(String::from));
        }
    }
    let script = without_comments(include_str!("deploy.sh"));
    let connection = Login::open(target, options, &script, &arguments, &mut progress).and_then(|login| {
        let agent = options.agents.iter().find(|agent| agent.architecture == login.architecture);
        let architecture = || Problem::NoAgent { architecture: login.architecture.clone() };
        let agent = agent.ok_or_else(architecture)?;
        let Connection { reader, writer, client, architecture } =
            login.until_start(Some(agent), options, &mut progress)?;
        Ok(Connection { reader: Unfenced::new(reader), writer, client, architecture })
    });
    connection.map_err(|problem| ConnectError { target: target.to_string(), problem })
}

/// Runs a POSIX shell `script` on the target, over the same transport and past the same login noise.
/// It needs no agent. Dropbear limits the script to about 8 KB.
pub fn run_shell(
    target: &Target,
    options: &ConnectOptions,
    script: &str,
    mut progress: impl FnMut(Progress),
) -> Result<Connection<BufReader<ChildStdout>>, ConnectError> {
    let script = format!("(marker=$1; ask start) 3>&1 || exit\nshift\n{script}");
    Login::open(target, options, &script, &[], &mut progress)
        .and_then(|login| login.until_start(None, options, &mut progress))
        .map_err(|problem| ConnectError { target: target.to_string(), problem })
}

fn without_comments(script: &str) -> String {
    let lines = script.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.flat_map(|line| [line, "\n"]).collect()
}

/// Ends the client unless the connection is handed over.
struct Attempt(Option<Client>);

impl Drop for Attempt {
    fn drop(&mut self) {
        self.0.iter().for_each(Client::kill);
    }
}

struct Login {
    attempt: Attempt,
    client: Client,
    marker: String,
    writer: ChildStdin,
    replies: Receiver<Reply>,
    /// Gives the stream back after `Reply::Start`.
    reply_reader: JoinHandle<BufReader<ChildStdout>>,
    /// Whether we sent the command line on stdin, though it is also in the client's arguments.
    repeated_line: bool,
    architecture: String,
}

impl Login {
    /// Logs in, and returns once the script is running on a Linux machine.
    fn open(
        target: &Target,
        options: &ConnectOptions,
        script: &str,
        arguments: &[String],
        progress: &mut impl FnMut(Progress),
    ) -> Result<Self, Problem> {
        if target.is_local() && !cfg!(target_os = "linux") {
            return Err(Problem::NotLinux { system: std::env::consts::OS.into() });
        }
        if let Some(path) = arguments.iter().find(|argument| argument.contains(char::is_control)) {
            return Err(Problem::ControlCharacter { path: path.clone() });
        }
        let marker = format!("{:016x}", fastrand::u64(..));
        let script = without_comments(include_str!("greet.sh")) + script;
        let line = shell::command_line(&script, &[std::slice::from_ref(&marker), arguments].concat());
        let mut transport = Transport::new(target, options)?;
        progress(Progress::LoggingIn);
        loop {
            let mut login = Self::spawn(&transport, &line, &marker)?;
            match login.await_hello(&transport, &line, &options.abandon, progress) {
                Err(Problem::Refused { printed, .. }) if transport.drop_unknown_option(&printed) => {
                    info!("trying again without an option that the client does not know: {printed}");
                }
                outcome => return outcome.map(|()| login),
            }
        }
    }

    fn spawn(transport: &Transport, line: &str, marker: &str) -> Result<Self, Problem> {
        let command = transport.command(line);
        info!("running {}", transport::describe(&command, line));
        let program = command.get_program().to_string_lossy().into_owned();
        let (client, writer, stdout) =
            Client::spawn(command).map_err(|cause| Problem::NoClient { program, cause })?;
        let (sender, replies) = mpsc::sync_channel(16);
        let (expected, transcript) = (marker.to_owned(), client.transcript.clone());
        let reply_reader = thread::spawn(move || {
            let mut reader = BufReader::with_capacity(1 << 16, stdout);
            while let Some(reply) = replies::next(&mut reader, &expected, &transcript) {
                let last = reply == Reply::Start;
                if matches!(reply, Reply::Hello { .. }) {
                    transcript.clear();
                }
                if sender.send(reply).is_err() || last {
                    break;
                }
            }
            reader
        });
        Ok(Self {
            attempt: Attempt(Some(client.clone())),
            client,
            marker: marker.into(),
            writer,
            replies,
            reply_reader,
            repeated_line: false,
            architecture: String::new(),
        })
    }

    fn await_hello(
        &mut self,
        transport: &Transport,
        line: &str,
        abandon: &AtomicBool,
        progress: &mut impl FnMut(Progress),
    ) -> Result<(), Problem> {
        // A failed write shows as the end of the replies, where the client says why.
        if transport.starts_bare_shell() {
            self.writer.write_all(format!("{line}\n").as_bytes()).ok_or_log("write to the shell");
        }
        let transcript = &self.client.transcript;
        let (mut since, mut logged_in, mut loan) = (Instant::now(), false, None);
        loop {
            match self.replies.recv_timeout(POLL) {
                Ok(Reply::Hello { system, architecture }) if system == "Linux" => {
                    info!("logged in to Linux on {architecture}");
                    self.architecture = crate::architecture_of(&architecture).to_owned();
                    return Ok(());
                }
                Ok(Reply::Hello { system, .. }) => return Err(Problem::NotLinux { system }),
                Ok(Reply::Terminal) => return Err(Problem::Terminal),
                Ok(_) | Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return Err(self.refusal(transport)),
            }
            if abandon.load(Ordering::Relaxed) {
                return Err(Problem::Interrupted);
            }
            if !logged_in && transcript.logged_in() {
                (since, logged_in, loan) = (Instant::now(), true, None);
                progress(Progress::LoggingIn);
            }
            let wants_terminal = terminal::wants_terminal(&self.client.child()) && (cfg!(unix) || !logged_in);
            let is_slow = since.elapsed() > SLOW_LOGIN;
            if !logged_in && loan.is_none() && (wants_terminal || is_slow) {
                if !wants_terminal && transcript.text().contains(transport::ASKS_ON_STDIN) {
                    self.client.kill();
                    return Err(self.refusal(transport));
                }
                // A banner may say where to confirm the login.
                transcript.unseen_lines().into_iter().map(Progress::Notice).for_each(&mut *progress);
            }
            if wants_terminal {
                if loan.is_none() {
                    info!("the client has the terminal, for a prompt");
                    progress(Progress::Prompting);
                    transcript.begin_prompting();
                    loan = Loan::to(&self.client.child());
                    since = Instant::now();
                }
                terminal::resume(&self.client.child());
            }
            if logged_in && is_slow && !transport.starts_bare_shell() && !self.repeated_line {
                // A start-up file may have started another shell, which waits for commands on stdin.
                info!("the login is slow, so the script is also sent on its input");
                self.writer.write_all(format!("{line}\n").as_bytes()).ok_or_log("write to the login");
                self.repeated_line = true;
            }
            let limit =
                transport.login_timeout.max(if loan.is_some() { PROMPT_TIMEOUT } else { Duration::ZERO });
            if since.elapsed() > limit {
                return Err(Problem::Stalled {
                    logged_in,
                    seconds: limit.as_secs(),
                    printed: transcript.text(),
                });
            }
        }
    }

    fn refusal(&self, transport: &Transport) -> Problem {
        let status = self.client.wait_briefly();
        if status.is_some_and(terminal::ended_by_ctrl_c) {
            return Problem::Interrupted;
        }
        let transcript = &self.client.transcript;
        let logged_in = transcript.logged_in() && !transport.starts_bare_shell();
        Problem::Refused { logged_in, status, printed: transcript.text() }
    }

    fn until_start(
        mut self,
        agent: Option<&Agent>,
        options: &ConnectOptions,
        progress: &mut impl FnMut(Progress),
    ) -> Result<Connection<BufReader<ChildStdout>>, Problem> {
        progress(Progress::Starting);
        let (mut skipped, mut stored, mut uploaded) = (Vec::new(), 0, 0);
        let mut deadline = Instant::now() + DEAD_LINK;
        let lost = |client: &Client| Problem::Lost { printed: client.last_words() };
        // A write to a hung link blocks, so another thread does it while this one keeps the time.
        let (answers, pending) = mpsc::channel::<Cow<[u8]>>();
        let mut writer = self.writer;
        let uploader = thread::spawn(move || {
            for bytes in pending {
                writer.write_all(&bytes)?;
            }
            io::Result::Ok(writer)
        });
        loop {
            let reply = match self.replies.recv_timeout(POLL) {
                _ if options.abandon.load(Ordering::Relaxed) => return Err(Problem::Interrupted),
                Ok(reply) => reply,
                Err(RecvTimeoutError::Timeout) if Instant::now() < deadline => continue,
                Err(RecvTimeoutError::Timeout) => return Err(Problem::Hung { seconds: DEAD_LINK.as_secs() }),
                Err(RecvTimeoutError::Disconnected) => return Err(lost(&self.client)),
            };
            let path = || options.agent_path.clone().unwrap_or_default();
            match (reply, agent) {
                (Reply::Start, _) => break,
                (Reply::Send(packing), Some(agent)) if uploaded < MAX_DIRECTORIES => {
                    uploaded += 1;
                    let bytes = agent.packed(packing).map_err(Problem::DamagedAgent)?;
                    info!(
                        "uploading agent-{:016x}, which the target lacks: {} bytes",
                        agent.hash,
                        bytes.len()
                    );
                    let _ = answers.send(format!("\n{}\n{}\n", self.marker, bytes.len()).into_bytes().into());
                    let _ = answers.send(bytes);
                    progress(Progress::Uploading { done: 0, total: agent.size });
                }
                (Reply::Stored(done), Some(agent)) if done != stored => {
                    stored = done;
                    progress(Progress::Uploading { done, total: agent.size });
                }
                (Reply::Skipped(reason), _) if skipped.len() < MAX_DIRECTORIES => {
                    info!("cannot keep the agent in {reason}");
                    if skipped.is_empty() && options.install_dir.is_some() {
                        progress(Progress::Notice(format!("cannot keep the agent in {reason}")));
                    }
                    skipped.push(reason);
                }
                (Reply::Nowhere, _) => return Err(Problem::NoDirectory { skipped }),
                (Reply::NotRunnable, _) => {
                    return Err(Problem::AgentNotRunnable {
                        path: path(),
                        printed: self.client.last_words(),
                    });
                }
                (Reply::OtherBuild, _) => {
                    return Err(Problem::OtherBuild { path: path(), architecture: self.architecture });
                }
                _ => continue,
            }
            deadline = Instant::now() + DEAD_LINK;
        }
        info!("the target is ready, after {uploaded} uploads");
        let _ = answers.send(format!("\n{}\n", self.marker).into_bytes().into());
        drop(answers);
        let (Ok(Ok(writer)), Ok(reader)) = (uploader.join(), self.reply_reader.join()) else {
            return Err(lost(&self.client));
        };
        self.attempt.0 = None;
        Ok(Connection { reader, writer, client: self.client, architecture: self.architecture })
    }
}
