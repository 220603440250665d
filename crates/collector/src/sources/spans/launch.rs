//! Holds a launched program while it loads, so that its probes are set before its first span.
//!
//! Invariant: the program is only stopped at system calls, and nothing in it is changed. It is let go
//! as soon as its spans are found, and before it runs a file that would give it rights.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use farprof_shm::kernel::MAP_CALL;
use farprof_sys::arch;
use farprof_sys::ptrace::{self, Stopped};

use crate::preloaded::Waker;

/// Enough for a loader with hundreds of libraries, behind a wrapper such as `env`. Each takes about 10 µs.
const MAX_CALLS: usize = 3000;
/// A collector that takes longer over one file is stuck, and the program goes on.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Launch {
    pub pid: u32,
    waker: Waker,
    stops: Receiver<Sender<bool>>,
}

/// The program has new code, and waits.
pub struct Stop(Sender<bool>);

impl Stop {
    pub fn resume(self, keeps_watching: bool) {
        // It fails only if the program has stopped waiting.
        let _ = self.0.send(keeps_watching);
    }
}

impl Launch {
    /// `pid` is the launcher, which has yet to exec the program.
    pub fn watch(pid: u32) -> io::Result<Self> {
        let (waker, (stop, stops), (report, outcome)) = (Waker::new()?, mpsc::channel(), mpsc::channel());
        let own_waker = waker.clone();
        std::thread::Builder::new().spawn(move || {
            let seized = ptrace::interrupt(pid);
            let is_seized = seized.is_ok();
            if report.send(seized).is_ok() && is_seized {
                follow(|| {
                    let (answer, answered) = mpsc::channel();
                    let is_heard = stop.send(answer).is_ok();
                    own_waker.wake();
                    is_heard && answered.recv_timeout(PATIENCE) == Ok(true)
                });
            }
            drop(stop);
            own_waker.wake();
        })?;
        outcome.recv().map_err(io::Error::other)??;
        Ok(Self { pid, waker, stops })
    }

    /// Fails once the program has been let go.
    pub fn next_stop(&self) -> Result<Option<Stop>, mpsc::TryRecvError> {
        self.waker.clear();
        match self.stops.try_recv() {
            Err(mpsc::TryRecvError::Empty) => Ok(None),
            received => received.map(|answer| Some(Stop(answer))),
        }
    }
}

impl AsFd for Launch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.waker.as_fd()
    }
}

/// Runs a thread to the start or the end of a system call. It takes its signals on the way.
fn step(mut thread: Stopped) -> Option<Stopped> {
    loop {
        thread.run_to_system_call().ok()?;
        thread = ptrace::wait()?;
        if thread.at_system_call {
            return Some(thread);
        }
    }
}

/// Calls `hold` after each exec, and once each library is mapped, until it returns false.
fn follow(hold: impl Fn() -> bool) -> Option<()> {
    let (mut thread, mut has_new_code) = (ptrace::wait()?, false);
    for _ in 0..MAX_CALLS {
        thread = step(thread)?;
        let call = thread.registers().ok().filter(|call| !call.is_32_bit())?;
        let (number, argument) = (call.call_number(), |place: usize| call.get(arch::ARGUMENTS[place]));
        // Only one tracer can have a thread, and a program's first thread is traced by none but us.
        let needs_freedom =
            [libc::SYS_execveat, libc::SYS_ptrace, libc::SYS_exit_group, libc::SYS_exit].contains(&number);
        if needs_freedom || number == libc::SYS_execve && ptrace::exec_raises_rights(thread.tid, argument(0))
        {
            return None;
        }
        thread = step(thread)?;
        has_new_code |= number == MAP_CALL as libc::c_long && argument(2) & libc::PROT_EXEC as u64 != 0;
        let has_run = number == libc::SYS_execve && thread.registers().ok()?.get(arch::RESULT) == 0;
        // The loader closes a file once it has mapped all of it.
        if (has_run || number == libc::SYS_close && std::mem::take(&mut has_new_code)) && !hold() {
            return None;
        }
    }
    Some(())
}
