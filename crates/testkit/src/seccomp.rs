//! Makes chosen system calls fail, as a container's filter or an old kernel would.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

/// In `command` and all that it starts, each system call fails with the error beside it:
/// `(libc::SYS_perf_event_open, libc::EPERM)`. It needs root, and leaves sudo working.
pub fn refuse<'a>(command: &'a mut Command, calls: &[(libc::c_long, i32)]) -> &'a mut Command {
    if calls.is_empty() {
        return command;
    }
    let step =
        |code: u32, k: u32, skip_if_false| sock_filter { code: code as u16, jt: 0, jf: skip_if_false, k };
    let mut filter =
        vec![step(BPF_LD | BPF_W | BPF_ABS, std::mem::offset_of!(libc::seccomp_data, nr) as u32, 0)];
    for &(call, error) in calls {
        filter.push(step(BPF_JMP | BPF_JEQ, call as u32, 1));
        filter.push(step(BPF_RET, libc::SECCOMP_RET_ERRNO | error as u32, 0));
    }
    filter.push(step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0));
    let install = move || {
        let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // SAFETY: `program` describes `filter`, and both outlive the call.
        match unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: the closure makes one system call and does not allocate.
    unsafe { command.pre_exec(install) }
}
