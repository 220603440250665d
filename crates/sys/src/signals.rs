//! Takes signals as events, and gives child processes a clean slate.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::{null, null_mut};

pub const fn signal_bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

fn set_of(signals: &[i32]) -> libc::sigset_t {
    // SAFETY: all zeros is the empty set on Linux, and `sigaddset` writes only to the set.
    unsafe {
        let mut set = std::mem::zeroed();
        for &signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

/// Holds `signals` back from this thread and from those that it starts.
pub fn block(signals: &[i32]) {
    // SAFETY: the set is valid, and the old one is not asked for.
    unsafe { libc::pthread_sigmask(libc::SIG_BLOCK, &set_of(signals), null_mut()) };
}

/// Waits for one of `signals`, which must be blocked in every thread.
pub fn wait(signals: &[i32]) -> i32 {
    let mut signal = 0;
    // SAFETY: both pointers are valid for the call.
    unsafe { libc::sigwait(&set_of(signals), &mut signal) };
    signal
}

/// Whether a blocked signal has arrived.
pub fn is_pending(signal: i32) -> bool {
    let mut set = set_of(&[]);
    // SAFETY: the set is valid for both calls.
    unsafe { libc::sigpending(&mut set) == 0 && libc::sigismember(&set, signal) == 1 }
}

pub fn is_ignored(signal: i32) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// Unblocks every signal and restores its default action. SIGHUP stays ignored under `nohup`.
pub fn reset() {
    let default_action = [0u64; 4];
    for signal in (1..=64).filter(|signal| *signal != libc::SIGHUP) {
        // libc refuses to touch its own two signals, though its `posix_spawn` leaves them ignored.
        // SAFETY: the kernel's `sigaction` fits in these 32 bytes, and all zeros is the default.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, &default_action, null_mut::<u8>(), 8) };
    }
    // SAFETY: the set is valid, and the old one is not asked for.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &set_of(&[]), null_mut()) };
}

/// Lets this process wait for its children, even if it inherited an ignored SIGCHLD.
pub fn keep_zombies() {
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
}

/// Makes `command` start as after [`reset`].
pub fn reset_in(command: &mut Command) -> &mut Command {
    // SAFETY: `reset` makes only async-signal-safe calls.
    unsafe {
        command.pre_exec(|| {
            reset();
            Ok(())
        })
    }
}

/// Readable while a signal is pending, which must be blocked in every thread.
pub struct SignalFile(OwnedFd);

impl SignalFile {
    pub fn open(signal: i32) -> io::Result<Self> {
        let flags = libc::SFD_CLOEXEC | libc::SFD_NONBLOCK;
        // SAFETY: the mask has the size that is given, and nothing else owns the new descriptor.
        match unsafe { libc::syscall(libc::SYS_signalfd4, -1, &signal_bit(signal), 8, flags) as _ } {
            -1 => Err(io::Error::last_os_error()),
            // SAFETY: as above.
            fd => Ok(Self(unsafe { OwnedFd::from_raw_fd(fd) })),
        }
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; size_of::<libc::signalfd_siginfo>()]);
    }
}

impl AsFd for SignalFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
