//! The process that becomes the program.
//!
//! The login shell and the setup script run first in the same process, so all that they change
//! (variables, limits, the umask) holds for the program, and none of their work is profiled.
//! Shells close descriptors, so the launcher calls the supervisor back on a named socket.

use std::collections::BTreeMap;
use std::env;
use std::ffi::{CString, OsStr, OsString};
use std::io::{self, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::{SocketAddr, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, anyhow, bail, ensure};
use farprof_sys::{children, signals};
use farprof_wire::link::{receive, send};
use farprof_wire::session::{Launch, OsBytes};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::process::{Pid, Signal};
use serde::{Deserialize, Serialize};

pub const AGENT_VARIABLE: &str = "FARPROF_LAUNCHER";
pub const SOCKET_VARIABLE: &str = "FARPROF_LAUNCHER_SOCKET";
pub const SETUP_VARIABLE: &str = "FARPROF_LAUNCHER_SETUP";
/// Means the same to every login shell.
pub const SHELL_COMMAND: &str = "exec \"$FARPROF_LAUNCHER\" launch";

/// The program, as it is about to start.
#[derive(Debug, Serialize, Deserialize)]
pub struct Resolved {
    pub path: OsBytes,
    pub directory: OsBytes,
    pub environment: BTreeMap<OsBytes, OsBytes>,
}

impl Resolved {
    pub fn full_path(&self) -> OsBytes {
        if self.path.starts_with(b"/") {
            self.path.clone()
        } else {
            [&self.directory, &b"/"[..], &self.path].concat()
        }
    }
}

/// The launcher sends two: `Resolved`, then its own CPU time. A third says that exec failed.
pub type Reply<T> = Result<T, String>;

pub fn launch() -> anyhow::Result<()> {
    if let Some(script) = env::var_os(SETUP_VARIABLE) {
        return Err(source(&script)).context("cannot start a shell for --setup");
    }
    let name = env::var_os(SOCKET_VARIABLE).context("only the supervisor starts the launcher")?;
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name.as_bytes())?)?;
    let streams = receive_streams(&socket)?;
    let error = become_program(&socket, streams, receive(&socket)?);
    send(&socket, &Reply::<()>::Err(format!("{error:#}")))?;
    // Staying until the supervisor ends us lets it see the reason before it sees our end.
    std::thread::sleep(farprof_session::SILENCE_LIMIT);
    Ok(())
}

/// Runs the script, with no arguments, in a shell that then becomes the launcher again.
fn source(script: &OsStr) -> io::Error {
    // Scripts that set up compilers and virtual environments are mostly written for bash.
    let bash = find("bash".as_ref(), env::var_os("PATH").as_deref()).ok();
    let mut shell = Command::new(bash.as_deref().unwrap_or("/bin/sh".as_ref()));
    // Under sshd, bash would read .bashrc, even for a user of another shell.
    shell.args(bash.map(|_| "--norc"));
    let commands = format!("farprof_setup=$1; shift; . \"$farprof_setup\" && {SHELL_COMMAND}");
    shell.args(["-c", &commands, "sh"]).arg(script).env_remove(SETUP_VARIABLE).exec()
}

fn receive_streams(socket: &UnixStream) -> anyhow::Result<[OwnedFd; 3]> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let streams: Vec<OwnedFd> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(streams)) => streams.collect(),
        _ => Vec::new(),
    };
    streams.try_into().map_err(|_| anyhow!("the supervisor sent no streams"))
}

fn become_program(socket: &UnixStream, streams: [OwnedFd; 3], launch: Launch) -> anyhow::Error {
    let attempt = || -> anyhow::Result<anyhow::Error> {
        let mut resolved = resolve(&launch)?;
        // Locally the program shares farprof's place at the terminal. Otherwise its own group
        // keeps a `kill 0` from reaching the agent.
        let group = launch.surroundings.as_ref().and_then(|local| Pid::from_raw(local.process_group));
        let _ = rustix::process::setpgid(None, group);
        rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?;
        rustix::stdio::dup2_stdin(&streams[0])?;
        rustix::stdio::dup2_stdout(&streams[1])?;
        rustix::stdio::dup2_stderr(&streams[2])?;
        send(socket, &Reply::Ok(&resolved))?;

        for (name, value) in receive::<Vec<(String, String)>>(socket)? {
            let mut value = value.into_bytes();
            if let Some(users) = resolved
                .environment
                .get(name.as_bytes())
                .filter(|_| ["LD_PRELOAD", "OPENCL_LAYERS"].contains(&&*name))
            {
                value.extend([b":", &users[..]].concat());
            }
            resolved.environment.insert(name.into_bytes(), value);
        }
        let environment =
            c_strings(resolved.environment.iter().map(|(name, value)| [name, &b"="[..], value].concat()))?;
        let (mut arguments, path) = (c_strings(launch.command.clone())?, CString::new(resolved.path)?);
        send(socket, &Reply::Ok(children::own_usage()))?;
        signals::reset();
        let mut error = children::exec(&path, &arguments, &environment);

        let file = Path::new(OsStr::from_bytes(path.as_bytes()));
        let mut start = Vec::new();
        let _ = std::fs::File::open(file).map(|file| file.take(256).read_to_end(&mut start));
        if error.raw_os_error() == Some(libc::ENOEXEC) && !start.contains(&0) {
            // Shells run a text file without a `#!` line as a script.
            arguments.splice(..1, [c"sh".to_owned(), path.clone()]);
            error = children::exec(c"/bin/sh", &arguments, &environment);
        }
        Ok(anyhow!("cannot run {}: {}", file.display(), explain_exec(file, &start, &error)))
    };
    attempt().unwrap_or_else(|error| error)
}

fn c_strings(texts: impl IntoIterator<Item = OsBytes>) -> anyhow::Result<Vec<CString>> {
    Ok(texts.into_iter().map(CString::new).collect::<Result<_, _>>()?)
}

fn resolve(launch: &Launch) -> anyhow::Result<Resolved> {
    let own = |name: &OsString| name.as_bytes().starts_with(AGENT_VARIABLE.as_bytes());
    let inherited = env::vars_os().filter(|(name, _)| !own(name));
    let mut environment: BTreeMap<_, _> =
        inherited.map(|(name, value)| (name.into_vec(), value.into_vec())).collect();
    if let Some(directory) = &launch.directory {
        // The setup script may have left it.
        env::set_current_dir(OsStr::from_bytes(directory))?;
        environment.insert(b"PWD".to_vec(), directory.clone());
    }
    environment.extend(launch.variables.iter().cloned());
    let program = expand_home(launch.command.first().context("no program was given")?);
    let path = find(&program, environment.get(&b"PATH"[..]).map(|path| OsStr::from_bytes(path)))?;
    let directory = env::current_dir().unwrap_or_default();
    Ok(Resolved {
        path: path.into_os_string().into_vec(),
        directory: directory.into_os_string().into_vec(),
        environment,
    })
}

/// `~` is the home directory on the target, when the host's shell has left it alone.
pub fn expand_home(path: &[u8]) -> PathBuf {
    let path = Path::new(OsStr::from_bytes(path));
    match (path.strip_prefix("~"), env::var_os("HOME")) {
        (Ok(rest), Some(home)) => Path::new(&home).join(rest),
        _ => path.to_owned(),
    }
}

/// Looks for a program as a shell does.
fn find(program: &Path, search_path: Option<&OsStr>) -> anyhow::Result<PathBuf> {
    let runs = |path: &Path| path.is_file() && rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    let (name, here) = (program.display(), env::current_dir().unwrap_or_default());
    if !program.as_os_str().as_bytes().contains(&b'/') {
        let search_path = search_path.unwrap_or("/usr/local/bin:/usr/bin:/bin".as_ref());
        let found =
            env::split_paths(search_path).map(|directory| directory.join(program)).find(|path| runs(path));
        return found.with_context(|| {
            let step = match program.is_file() {
                true => format!("It is in {}: write ./{name}", here.display()),
                false => "Give its path, or set PATH with --login, --setup or --env.".to_owned(),
            };
            format!(
                "cannot run {name}: it was not found on the PATH (PATH={})\n{step}",
                search_path.display()
            )
        });
    }
    match program.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => bail!(
            "cannot run {name}: no such file (the working directory is {})\n\
             Check the path on the target, give --cwd, or copy the program there with --push.",
            here.display()
        ),
        Err(error) => {
            bail!("cannot run {name}: {error}\nCheck its path, and the rights of the directories in it.")
        }
        Ok(found) => {
            ensure!(!found.is_dir(), "cannot run {name}: it is a directory\nName the program in it.")
        }
    }
    ensure!(
        runs(program),
        "cannot run {name}: permission denied, as it is not executable\n\
         Run `chmod +x {name}`, or move it if its file system is mounted noexec."
    );
    Ok(program.to_owned())
}

/// `start` is how the file begins.
fn explain_exec(file: &Path, start: &[u8], error: &io::Error) -> String {
    match (error.raw_os_error(), start.strip_prefix(b"#!")) {
        (Some(libc::ENOENT), Some(rest)) => {
            let line = String::from_utf8_lossy(rest.split(|byte| *byte == b'\n').next().unwrap_or(rest));
            match line.ends_with('\r') {
                true => {
                    "its lines end with CRLF, which breaks its #! line\nConvert it with dos2unix.".to_owned()
                }
                false => {
                    format!("its interpreter {} is missing\nInstall it, or correct the #! line.", line.trim())
                }
            }
        }
        (Some(libc::ENOENT), None) => format!(
            "its loader {} is missing\nBuild it for the target's C library, or link it statically.",
            super::missing_library::loader_of(file).unwrap_or_default().display()
        ),
        (Some(libc::ENOEXEC), _) => {
            format!(
                "it is damaged, or not a program for this machine\nBuild it for {} Linux.",
                farprof_sys::arch::NAME
            )
        }
        _ => format!("{error}\nCheck that it runs there without farprof."),
    }
}
