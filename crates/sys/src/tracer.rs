//! Follows threads from one system call to the next, with all that they start.
//!
//! Unlike [`crate::ptrace`]'s, these threads stay traced. They get no seccomp filter, so if we die
//! the kernel lets them go and they run on unharmed. All calls must come from one thread.

use std::io;

use crate::ptrace::{Stopped, plain_request, request};

const OPTIONS: libc::c_int = libc::PTRACE_O_TRACESYSGOOD
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACEEXIT;

/// The thread runs on until its next event. It stops at system calls only after [`resume`].
pub fn seize(tid: u32) -> io::Result<()> {
    plain_request(libc::PTRACE_SEIZE as _, tid, OPTIONS as usize)
}

/// Makes a seized thread stop soon.
pub fn interrupt(tid: u32) {
    let _ = plain_request(libc::PTRACE_INTERRUPT as _, tid, 0);
}

pub enum Event {
    /// On its way into one or out of one.
    SystemCall,
    /// It has loaded a new program. The thread had this id before.
    Exec(u32),
    Exiting,
    /// A signal, a new thread's first stop, or one that we asked for.
    Other,
}

pub enum Change {
    Stopped(Stopped, Event),
    Gone(u32),
}

/// What has happened to one of the traced threads, if anything.
pub fn next_change() -> Option<Change> {
    let mut status = 0;
    // Without `__WNOTHREAD` this would reap the children of our other threads.
    let options = libc::WNOHANG | libc::__WALL | libc::__WNOTHREAD;
    // SAFETY: `status` is valid for writing.
    let tid =
        u32::try_from(unsafe { libc::waitpid(-1, &mut status, options) }).ok().filter(|tid| *tid > 0)?;
    if !libc::WIFSTOPPED(status) {
        return Some(Change::Gone(tid));
    }
    let stopped = Stopped::of(tid, status);
    let event = match status >> 16 {
        _ if stopped.at_system_call => Event::SystemCall,
        libc::PTRACE_EVENT_EXIT => Event::Exiting,
        libc::PTRACE_EVENT_EXEC => {
            let mut former = libc::c_ulong::from(tid);
            // SAFETY: the request writes one `unsigned long`.
            let _ = unsafe { request(libc::PTRACE_GETEVENTMSG as _, tid, 0, &raw mut former as usize) };
            Event::Exec(former as u32)
        }
        _ => Event::Other,
    };
    Some(Change::Stopped(stopped, event))
}

/// Lets the thread go on with its signal, up to its next system call. One that job control has stopped stays so.
pub fn resume(stopped: Stopped) {
    // It fails only if the thread has been killed, which `next_change` then reports.
    let _ = match stopped.by_job_control {
        true => plain_request(libc::PTRACE_LISTEN as _, stopped.tid, 0),
        false => plain_request(libc::PTRACE_SYSCALL as _, stopped.tid, stopped.signal as usize),
    };
    std::mem::forget(stopped);
}
