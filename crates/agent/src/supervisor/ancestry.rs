//! Makes the collector the supervisor's parent, where Yama lets a process trace only its descendants.
//!
//! The collector must trace and read every process of a launched program. `PR_SET_PTRACER` would
//! reach only the first, but the supervisor is an ancestor of them all.

use std::io;
use std::os::unix::process::CommandExt;

use farprof_sys::children::{fork_is_child, hide_all_from_children};
use farprof_wire::session::{Collect, Work};

use super::collector::{self, Spawned};
use farprof_collector::obstacles::{holds, rights};

pub fn is_needed(request: &Collect) -> bool {
    let rights = rights();
    matches!(request.work, Work::Launch(_))
        && rights.ptrace_scope == Some(1)
        && !request.sudo
        && !holds(&rights, "CAP_SYS_PTRACE")
}

/// Returns only in a child, which goes on as the supervisor. There must be no second thread yet.
pub fn become_collectors_child(holds_login: bool) -> io::Result<Spawned> {
    if holds_login {
        outlast_child()?;
    } else if !fork_is_child()? {
        // This process leads a session, and the collector needs a group of its own.
        std::process::exit(0);
    }
    let (pid, mut command) = (std::process::id(), collector::command(false)?);
    let ((input, stdin), (stdout, output), (stderr, errors)) = (io::pipe()?, io::pipe()?, io::pipe()?);
    if fork_is_child()? {
        return Ok(Spawned { pid, stdin, stdout, stderr });
    }
    hide_all_from_children()?;
    Err(command.stdin(input).stdout(output).stderr(errors).exec())
}

/// A login ends with its first process, and the collector ends before the supervisor does. So the
/// first process stays until the supervisor has gone, and only its child returns.
fn outlast_child() -> io::Result<()> {
    let (mut ended, held) = io::pipe()?;
    if fork_is_child()? {
        // It closes at an exec or an exit.
        std::mem::forget(held);
        return Ok(());
    }
    drop(held);
    io::copy(&mut ended, &mut io::sink())?;
    std::process::exit(0)
}
