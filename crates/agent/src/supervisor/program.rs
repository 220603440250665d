//! A launched program, as the supervisor sees it: prepared, held before its exec, and released.

use std::ffi::OsStr;
use std::fs::{File, OpenOptions};
use std::io::{self, IoSlice, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc::Sender;

use anyhow::{Context, anyhow, bail, ensure};
use farprof_sys::signals;
use farprof_wire::ProgramEnd;
use farprof_wire::collector::Usage;
use farprof_wire::link::{receive, send};
use farprof_wire::session::Launch;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use super::launcher::{self, Reply, Resolved, expand_home};
use super::session::Event;

/// A launcher that waits to exec.
pub struct Held {
    socket: UnixStream,
    pub resolved: Resolved,
}

impl Held {
    /// Lets it exec. Gives what it had used by then, which is not the program's.
    pub fn release(&self, variables: &[(String, String)]) -> anyhow::Result<Usage> {
        let replies = || -> io::Result<Reply<Usage>> {
            send(&self.socket, &variables)?;
            let launchers_usage = receive(&self.socket)?;
            // An exec that works closes the socket.
            Ok(receive(&self.socket).unwrap_or(launchers_usage))
        };
        replies().context("the program was killed before it started")?.map_err(anyhow::Error::msg)
    }
}

/// Starts the launcher and gives its pid. [`Event::Held`] follows, unless it ends first.
pub fn start(mut launch: Launch, streams: [OwnedFd; 3], events: Sender<Event>) -> anyhow::Result<u32> {
    let socket_name = format!("farprof-{:032x}", fastrand::u128(..));
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&socket_name)?)?;
    let agent = super::agent_path()?;
    let mut command = if launch.login { login_shell()? } else { direct(&agent) };
    if let Some(local) = &launch.surroundings {
        let variables =
            local.environment.iter().map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value)));
        command.env_clear().envs(variables);
    }
    let directory = launch.directory.as_deref().map(working_directory).transpose()?;
    if let Some(script) = &launch.setup {
        command.env(launcher::SETUP_VARIABLE, setup_script(script, directory.as_deref())?);
    }
    if let Some(directory) = directory {
        command.current_dir(&directory);
        launch.directory = Some(directory.into_os_string().into_vec());
    }
    // What the shells print must not pass for the program's output.
    command.stdout(streams[2].try_clone()?).stderr(streams[2].try_clone()?);
    command.env(launcher::AGENT_VARIABLE, agent).env(launcher::SOCKET_VARIABLE, socket_name);
    let spawned = signals::reset_in(&mut command).spawn();
    let pid = spawned.with_context(|| format!("cannot start {}", command.get_program().display()))?.id();
    std::thread::spawn(move || match hold(&listener, pid, &launch, streams) {
        Ok(held) => events.send(Event::Held(held.map_err(anyhow::Error::msg))),
        Err(error) => events.send(Event::Held(Err(anyhow!("cannot prepare the program: {error}")))),
    });
    Ok(pid)
}

fn direct(agent: &Path) -> Command {
    let mut command = Command::new(agent);
    command.arg("launch").stdin(Stdio::null());
    command
}

fn login_shell() -> io::Result<Command> {
    let shell = std::env::var_os("SHELL").unwrap_or_else(|| "/bin/sh".into());
    let mut command = Command::new(&shell);
    if shell.as_bytes().ends_with(b"csh") {
        // csh and tcsh take -l only as their sole argument.
        let (input, mut feed) = io::pipe()?;
        writeln!(feed, "{}", launcher::SHELL_COMMAND)?;
        command.arg("-l").stdin(input);
    } else {
        command.args(["-l", "-c", launcher::SHELL_COMMAND]).stdin(Stdio::null());
    }
    Ok(command)
}

fn working_directory(given: &[u8]) -> anyhow::Result<PathBuf> {
    let path = expand_home(given);
    let entered = rustix::fs::access(path.join("."), rustix::fs::Access::EXEC_OK).map_err(io::Error::from);
    entered.and_then(|()| path.canonicalize()).map_err(|error| {
        anyhow!("cannot work in {}: {error}\n--cwd names a directory on the target.", path.display())
    })
}

const CHECKED_SCRIPT_BYTES: u64 = 1 << 20;

/// What is wrong with a script's encoding, and the tool that mends it. A shell would say nothing:
/// it takes a carriage return as part of a value, or of a comment.
fn misread_by_shells(script: &[u8]) -> Option<(&'static str, &'static str)> {
    let first_line = script.split(|byte| *byte == b'\n').next()?;
    if ["\u{feff}".as_bytes(), b"\xff\xfe", b"\xfe\xff"].iter().any(|mark| script.starts_with(mark)) {
        Some(("has a byte order mark", "dos2unix"))
    } else if first_line.contains(&0) {
        Some(("is not text in UTF-8", "iconv"))
    } else if script.windows(2).any(|pair| pair == b"\r\n") {
        Some(("has CRLF line ends", "dos2unix"))
    } else {
        // One further down may be meant, as in a pattern for sed.
        first_line.contains(&b'\r').then_some(("has CR line ends", "mac2unix"))
    }
}

/// A relative path starts at `--cwd`, or failing that where the login does.
fn setup_script(given: &[u8], directory: Option<&Path>) -> anyhow::Result<PathBuf> {
    let given = expand_home(given);
    let path =
        directory.map(|directory| directory.join(&given)).filter(|path| path.exists()).unwrap_or(given);
    let mut text = Vec::new();
    File::open(&path).and_then(|file| file.take(CHECKED_SCRIPT_BYTES).read_to_end(&mut text)).map_err(
        |error| {
            anyhow!(
                "cannot read the setup script {}: {error}\n--setup names a file on the target.",
                path.display()
            )
        },
    )?;
    if let Some((fault, remedy)) = misread_by_shells(&text) {
        bail!("the setup script {} {fault}, which shells misread\nConvert it with {remedy}.", path.display());
    }
    Ok(std::path::absolute(path)?)
}

fn hold(
    listener: &UnixListener,
    pid: u32,
    launch: &Launch,
    streams: [OwnedFd; 3],
) -> io::Result<Reply<Held>> {
    // Anyone can connect to an abstract socket.
    let socket = loop {
        let (socket, _) = listener.accept()?;
        if rustix::net::sockopt::socket_peercred(&socket)
            .is_ok_and(|peer| peer.pid.as_raw_pid() as u32 == pid)
        {
            break socket;
        }
    };
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let borrowed = streams.each_ref().map(AsFd::as_fd);
    control.push(SendAncillaryMessage::ScmRights(&borrowed));
    rustix::net::sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::empty())?;
    send(&socket, launch)?;
    Ok(receive::<Reply<Resolved>>(&socket)?.map(|resolved| Held { socket, resolved }))
}

/// Stores a pushed program.
pub fn store(from: impl Read, bytes: u64, path: &Path) -> anyhow::Result<()> {
    let file = OpenOptions::new().write(true).create_new(true).mode(0o700).open(path);
    let stored = file.and_then(|mut file| io::copy(&mut from.take(bytes), &mut file)).map_err(|error| {
        anyhow!(
            "cannot store {}: {error}\nFree some space, or name another place with --target-install-dir.",
            path.display()
        )
    })?;
    ensure!(
        stored == bytes,
        "only {stored} of the program's {bytes} bytes arrived\nTry again once it is built."
    );
    Ok(())
}

pub fn ending(status: ExitStatus) -> ProgramEnd {
    status.code().map_or_else(|| ProgramEnd::Signalled(status.signal().unwrap_or(0)), ProgramEnd::Exited)
}
