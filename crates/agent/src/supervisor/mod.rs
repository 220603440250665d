//! The agent's first process. It runs as the login user, and owns the link and a launched program.

mod ancestry;
mod collector;
mod detached;
mod directory;
mod launcher;
mod missing_library;
mod places;
mod program;
mod recordings;
mod session;
mod streams;
mod tree;

use std::fs::File;
use std::os::fd::AsFd;

use anyhow::Context;
use farprof_log::{Line, Logged, Outlet, Process, info};
use farprof_session::Link;
use farprof_wire::fence::Fenced;
use farprof_wire::session::{FromSupervisor, Request, ToSupervisor};

pub use collector::announce_collector;
pub use launcher::launch;
pub use missing_library::loader_of;
pub use recordings::freeze;
pub use tree::GRACE;

use crate::doctor;

type HostLink = Link<FromSupervisor>;

/// Serves the host's one request, over stdin and stdout.
pub fn supervise() -> anyhow::Result<()> {
    let mut pipes = Pipes {
        from_host: std::io::stdin().as_fd().try_clone_to_owned()?.into(),
        to_host: std::io::stdout().as_fd().try_clone_to_owned()?.into(),
        logs: false,
    };
    let receive = || farprof_wire::link::receive(&pipes.from_host).context("no request came from the host");
    let mut request = receive()?;
    if let Request::Log = request {
        (request, pipes.logs) = (receive()?, true);
    }
    match request {
        Request::Log => anyhow::bail!("the host asked for the log twice"),
        Request::Collect(request) => session::run(*request, pipes),
        Request::Rename(mut naming) => {
            if pipes.logs {
                crate::symbolizer::log_between_answers(pipes.to_host.try_clone()?);
            }
            // The host says so if nothing was found.
            places::resolve(&mut naming).ok_or_log("use every directory");
            crate::symbolizer::rename(&naming, &pipes.from_host, &pipes.to_host)
        }
        Request::Recordings => recordings::serve(pipes),
        Request::Doctor { sudo } => answer(pipes, |ask_password| {
            let findings = doctor::examine(sudo.then(|| doctor::Sudo::new(ask_password)), recordings::list());
            FromSupervisor::Findings(Box::new(findings))
        }),
        Request::Processes => answer(pipes, |_| FromSupervisor::Processes(doctor::list_processes())),
    }
}

/// Sends the one message that `work` makes. It may ask the user for sudo's password.
fn answer(
    pipes: Pipes,
    work: impl FnOnce(&mut dyn FnMut() -> Option<String>) -> FromSupervisor,
) -> anyhow::Result<()> {
    let (sender, inbox) = std::sync::mpsc::channel();
    let link = pipes.open(move |message| drop(sender.send(message)));
    let answer = work(&mut || {
        link.send(FromSupervisor::NeedPassword);
        let ToSupervisor::Password(password) = recordings::next_message(&link, &inbox)? else { return None };
        Some(password)
    });
    farprof_log::flush();
    link.send(answer);
    link.close();
    Ok(())
}

/// The agent's file. Another run's upload may have replaced it since, with the same bytes.
pub fn agent_path() -> std::io::Result<std::path::PathBuf> {
    let path = std::env::current_exe()?;
    Ok(path.to_str().and_then(|path| path.strip_suffix(" (deleted)")).map_or(path.clone(), Into::into))
}

struct Pipes {
    from_host: File,
    to_host: File,
    /// Whether the host wants the debug log.
    logs: bool,
}

impl Pipes {
    fn open(self, deliver: impl FnMut(std::io::Result<ToSupervisor>) + Send + 'static) -> HostLink {
        let link = Link::open(self.from_host, Fenced(self.to_host), deliver);
        if self.logs {
            farprof_log::start(Process::Supervisor, ToHost(link.clone()));
            let (uid, system) = (rustix::process::getuid().as_raw(), rustix::system::uname());
            let (agent, kernel) = (agent_path().unwrap_or_default(), system.release().to_string_lossy());
            info!("running {} as uid {uid} on Linux {kernel}", agent.display());
        }
        link
    }
}

/// Lines travel as messages, so they all arrive before the message that ends a session.
struct ToHost(HostLink);

impl Outlet for ToHost {
    fn has_room(&self) -> bool {
        self.0.backlog() < farprof_log::MAX_QUEUED_LINES
    }

    fn send(&self, line: Line) {
        self.0.send(FromSupervisor::Log(line));
    }
}
