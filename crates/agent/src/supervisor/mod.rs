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
    let pipes = Pipes {
        from_host: std::io::stdin().as_fd().try_clone_to_owned()?.into(),
        to_host: std::io::stdout().as_fd().try_clone_to_owned()?.into(),
    };
    match farprof_wire::link::receive(&pipes.from_host).context("no request came from the host")? {
        Request::Collect(request) => session::run(*request, pipes),
        Request::Rename(mut naming) => {
            // The host says so if nothing was found.
            let _ = places::resolve(&mut naming);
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
    link.send(work(&mut || {
        link.send(FromSupervisor::NeedPassword);
        let ToSupervisor::Password(password) = recordings::next_message(&link, &inbox)? else { return None };
        Some(password)
    }));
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
}

impl Pipes {
    fn open(self, deliver: impl FnMut(std::io::Result<ToSupervisor>) + Send + 'static) -> HostLink {
        Link::open(self.from_host, Fenced(self.to_host), deliver)
    }
}
