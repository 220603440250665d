//! The system calls that would go wrong while a thread is traced.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use farprof_sys::memory::read_process;

/// Whom to let go before the call is made.
pub enum Hazard {
    /// It is about to run a program that raises its rights, which a traced one is denied.
    RaisesRights,
    /// A thread can have one tracer, and the program wants to be that of this one's process.
    Traces(u32),
}

impl Hazard {
    pub fn of(tid: u32, number: libc::c_long, [first, second, ..]: [u64; 6]) -> Option<Self> {
        const TRACE_ME: u64 = libc::PTRACE_TRACEME as u64;
        const TAKE_OVER: [u64; 2] = [libc::PTRACE_ATTACH as u64, libc::PTRACE_SEIZE as u64];
        match number {
            libc::SYS_execve => runs_with_rights(tid, libc::AT_FDCWD, first).then_some(Self::RaisesRights),
            libc::SYS_execveat => runs_with_rights(tid, first as i32, second).then_some(Self::RaisesRights),
            libc::SYS_ptrace if first == TRACE_ME => Some(Self::Traces(tid)),
            libc::SYS_ptrace if TAKE_OVER.contains(&first) => Some(Self::Traces(second as u32)),
            // The sanitizers start a tracer of their own process in this way.
            libc::SYS_clone if first & libc::CLONE_UNTRACED as u64 != 0 => Some(Self::Traces(tid)),
            _ => None,
        }
    }
}

fn runs_with_rights(tid: u32, directory: i32, address: u64) -> bool {
    let mut bytes = [0; libc::PATH_MAX as usize];
    let _ = read_process(tid, address, &mut bytes);
    let name = CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_bytes();
    let start = match name {
        [b'/', ..] => format!("/proc/{tid}/root"),
        _ if directory == libc::AT_FDCWD => format!("/proc/{tid}/cwd/"),
        [] => format!("/proc/{tid}/fd/{directory}"),
        _ => format!("/proc/{tid}/fd/{directory}/"),
    };
    raises_rights(Path::new(OsStr::from_bytes(&[start.as_bytes(), name].concat())))
}

/// Root's tracing takes nothing from such a program.
pub fn raises_rights(program: &Path) -> bool {
    let is_set_id = program.metadata().is_ok_and(|file| file.mode() & (libc::S_ISUID | libc::S_ISGID) != 0);
    let has_capabilities = || rustix::fs::getxattr(program, "security.capability", &mut [0_u8; 64]).is_ok();
    !rustix::process::geteuid().is_root() && (is_set_id || has_capabilities())
}
