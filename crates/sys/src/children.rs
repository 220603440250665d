//! Starts, finds and reaps this process's descendants.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::fs;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use farprof_wire::collector::Usage;

pub struct Reaped {
    pub pid: u32,
    pub status: ExitStatus,
    /// Its own, and that of the children that it waited for.
    pub usage: Usage,
}

fn usage_of(usage: &libc::rusage) -> Usage {
    let nanoseconds = |time: libc::timeval| time.tv_sec as u64 * 1_000_000_000 + time.tv_usec as u64 * 1000;
    Usage {
        user_ns: nanoseconds(usage.ru_utime),
        system_ns: nanoseconds(usage.ru_stime),
        minor_faults: usage.ru_minflt as u64,
        major_faults: usage.ru_majflt as u64,
        switches: (usage.ru_nvcsw + usage.ru_nivcsw) as u64,
        peak_bytes: (usage.ru_maxrss as u64) << 10,
    }
}

/// Reaps one child that has ended, if there is one.
pub fn reap() -> Option<Reaped> {
    let mut status = 0;
    // SAFETY: all zeros is a valid `rusage`, and both pointers are valid for the call.
    let (pid, usage) = unsafe {
        let mut usage = std::mem::zeroed();
        (libc::wait4(-1, &mut status, libc::WNOHANG, &mut usage), usage)
    };
    (pid > 0).then(|| Reaped {
        pid: pid as u32,
        status: ExitStatus::from_raw(status),
        usage: usage_of(&usage),
    })
}

/// What [`Reaped::usage`] would be for this process now.
pub fn own_usage() -> Usage {
    let used = |who| {
        // SAFETY: all zeros is a valid `rusage`, and the call only fills it in.
        unsafe {
            let mut usage = std::mem::zeroed();
            libc::getrusage(who, &mut usage);
            usage_of(&usage)
        }
    };
    used(libc::RUSAGE_SELF).plus(used(libc::RUSAGE_CHILDREN))
}

pub struct Descendant {
    pub pid: u32,
    pub group: u32,
    pub name: String,
}

/// The descendants that still run, parents first, other than `except` and its own.
pub fn descendants(except: Option<u32>) -> Vec<Descendant> {
    let mut children: BTreeMap<u32, Vec<Descendant>> = BTreeMap::new();
    for pid in crate::procfs::pids().into_iter().filter(|pid| Some(*pid) != except) {
        let read = || {
            let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
            let stat = String::from_utf8_lossy(&stat);
            let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
            let fields: Vec<&str> = fields.split(' ').collect();
            // A process whose first thread has ended shows as a zombie, though others may run.
            let dead = *fields.first()? == "Z" && *fields.get(17)? == "1";
            let child = Descendant { pid, group: fields.get(2)?.parse().ok()?, name: name.to_owned() };
            (!dead).then_some((fields[1].parse().ok()?, child))
        };
        if let Some((parent, child)) = read() {
            children.entry(parent).or_default().push(child);
        }
    }
    let mut found = children.remove(&std::process::id()).unwrap_or_default();
    let mut next = 0;
    while let Some(parent) = found.get(next) {
        found.extend(children.remove(&parent.pid).unwrap_or_default());
        next += 1;
    }
    found
}

/// Forks, and tells the child so. It refuses once a second thread exists.
pub fn fork_is_child() -> io::Result<bool> {
    if fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("a process with threads cannot fork"));
    }
    // SAFETY: this is the only thread, so the child inherits no held lock.
    match unsafe { libc::fork() } {
        -1 => Err(io::Error::last_os_error()),
        pid => Ok(pid == 0),
    }
}

/// Replaces this process. Unlike `execvp`, it hands no unknown format to a shell.
pub fn exec(path: &CStr, arguments: &[CString], environment: &[CString]) -> io::Error {
    let list = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect();
    let (arguments, environment): (Vec<_>, Vec<_>) = (list(arguments), list(environment));
    // SAFETY: both lists end with a null pointer, and their texts outlive the call.
    unsafe { libc::execve(path.as_ptr(), arguments.as_ptr(), environment.as_ptr()) };
    io::Error::last_os_error()
}

/// A copy of a descriptor that this process inherited. No child will inherit either.
pub fn take_inherited(descriptor: i32) -> io::Result<OwnedFd> {
    hide_from_children(descriptor)?;
    // SAFETY: the call above found it open, and nothing in this process owns it to close it.
    unsafe { BorrowedFd::borrow_raw(descriptor) }.try_clone_to_owned()
}

/// Keeps from children every descriptor that is open now, other than the standard three.
pub fn hide_all_from_children() -> io::Result<()> {
    for entry in fs::read_dir("/proc/self/fd")? {
        if let Some(descriptor @ 3..) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) {
            hide_from_children(descriptor)?;
        }
    }
    Ok(())
}

fn hide_from_children(descriptor: i32) -> io::Result<()> {
    // SAFETY: setting this flag touches no memory and closes nothing in this process.
    match unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
