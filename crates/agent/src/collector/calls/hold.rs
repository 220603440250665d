//! Holds a launched program at each system call while it starts, so that a named function has its
//! trap before any of its code has run. It is let go as soon as all of them are found.

use std::ffi::OsStr;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use farprof_sys::ptrace::{self, Progress, StopSignal, Stopped};
use farprof_sys::{memory, procfs};
use rustix::fs::Mode;

use crate::collector::{MILLISECOND, SECOND, wait_readable};

/// Enough for a loader to map hundreds of libraries. A name that is not found by then may never be.
const MAX_STOPS: u32 = 10_000;
const MAX_NS: u64 = 2 * SECOND;

pub struct Hold {
    pub pid: u32,
    signal: StopSignal,
    stops: u32,
    /// When the program's first exec began.
    began: Option<u64>,
}

impl Hold {
    pub fn start(pid: u32) -> io::Result<Self> {
        let signal = StopSignal::open()?;
        ptrace::interrupt(pid).map(|()| Self { pid, signal, stops: 0, began: None })
    }

    /// Whether it is to be let go at its next stop, which may be long in coming.
    pub fn is_over(&self, now: u64) -> bool {
        self.stops >= MAX_STOPS || self.began.is_some_and(|began| now - began >= MAX_NS)
    }

    /// Waits a moment for the next stop.
    pub fn wait(&self, now: u64) -> Progress {
        let _ = wait_readable([self.signal.as_fd()], if self.is_over(now) { 0 } else { MILLISECOND });
        self.signal.clear();
        ptrace::poll(self.pid, self.pid)
    }

    /// Lets it run to its next system call, or else for good. Returns whether it is still held.
    pub fn resume(&mut self, stopped: Stopped, now: u64) -> bool {
        self.stops += 1;
        // Any later stop of another kind is job control's, which must stay in force.
        let is_ours = self.stops == 1 || stopped.at_system_call || stopped.has_signal();
        let call = procfs::read_text(format!("/proc/{}/syscall", self.pid)).unwrap_or_default();
        let mut words = call.split(' ');
        let is_harmless = match words.next().and_then(|number| number.parse().ok()) {
            Some(libc::SYS_execve) => {
                self.began.get_or_insert(now);
                words.next().is_some_and(|path| !self.raises_rights(path))
            }
            // The program may be about to trace itself, as a sanitizer does.
            Some(libc::SYS_execveat | libc::SYS_ptrace) | None => false,
            Some(libc::SYS_prctl) => words.next() != Some(&format!("{:#x}", libc::PR_SET_PTRACER)),
            Some(_) => true,
        };
        is_ours && is_harmless && !self.is_over(now) && stopped.run_to_system_call().is_ok()
    }

    /// The kernel gives a traced process no set-user-ID rights and no file capabilities.
    fn raises_rights(&self, path_pointer: &str) -> bool {
        let mut bytes = [0; libc::PATH_MAX as usize];
        let address = u64::from_str_radix(path_pointer.trim_start_matches("0x"), 16).unwrap_or(0);
        let _ = memory::read_process(self.pid, address, &mut bytes);
        let path = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
        let base = format!("/proc/{}/{}/", self.pid, if path.starts_with(b"/") { "root" } else { "cwd" });
        let path = [base.as_bytes(), path].concat();
        let path = OsStr::from_bytes(&path);
        let has_bits =
            |stat: rustix::fs::Stat| Mode::from_raw_mode(stat.st_mode).intersects(Mode::SUID | Mode::SGID);
        rustix::fs::stat(path).is_ok_and(has_bits)
            || rustix::fs::getxattr(path, "security.capability", &mut [0; 64]).is_ok()
    }
}
