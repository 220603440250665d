//! Picks a thread that a stop cannot harm, and sends it on an errand. The other threads run on.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use farprof_log::info;
use farprof_sys::arch::{self, arm};
use farprof_sys::errand::{Errand, sleeps_for_a_time};
use farprof_sys::procfs;
use farprof_sys::ptrace::{self, Stopped};
use farprof_sys::stop::{Stop, SystemCall, has_pending_signal};
use rustc_hash::FxHashMap;

use super::Common;
use super::hazards::Confinement;
use super::process::Process;
use crate::subject::is_running;
use crate::transfer::Transfer;

/// Of a process's threads, this many are looked at.
const MAX_CANDIDATES: usize = 64;
/// After this many stops at which the thread could not be diverted, the process is left alone.
const MAX_STOPS: usize = 300;
const LOOK_INTERVAL: Duration = Duration::from_millis(4);
/// A wait that began this recently may start over, which makes it that much longer.
const JUST_NOW: Duration = Duration::from_millis(20);

/// What a stop does to a thread, the least first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Effect {
    /// The kernel restarts its call, with the time that is left.
    None,
    /// It is held up, and a call that it has just begun is restarted or finished for it.
    Delay,
    /// Its call has no time limit, and is restarted by us.
    Restart,
    /// The same, but a socket's own time limit would start over.
    RestartOnSocket,
    /// Its time limit would start over.
    LongerWait,
}

/// From a thread's `syscall` file. `None` for a call that a stop might cut short.
fn effect_on(call: &str, is_32_bit: bool) -> Option<Effect> {
    let mut fields = call.split(' ');
    let number = match fields.next()? {
        "running" => return Some(Effect::Delay),
        number => number.parse().ok()?,
    };
    let arguments: Vec<u64> =
        fields.map_while(|field| u64::from_str_radix(field.strip_prefix("0x")?, 16).ok()).collect();
    let (starts_over, number) = match is_32_bit {
        true => (arm::would_start_over(number, &arguments), arm::common_call(number)?),
        false => (
            !arch::KEEPS_TIME_LEFT && sleeps_for_a_time(number, &arguments),
            crate::arch::common_call(number),
        ),
    };
    let unless_timed = |is_timed| if is_timed { Effect::LongerWait } else { Effect::Restart };
    Some(match number {
        _ if starts_over => Effect::LongerWait,
        libc::SYS_futex
        | libc::SYS_nanosleep
        | libc::SYS_clock_nanosleep
        | libc::SYS_restart_syscall
        | libc::SYS_ppoll
        | libc::SYS_pselect6
        | libc::SYS_rt_sigsuspend
        | libc::SYS_wait4
        | libc::SYS_waitid => Effect::None,
        libc::SYS_epoll_pwait => unless_timed(*arguments.get(3)? as i32 >= 0),
        libc::SYS_epoll_pwait2 => unless_timed(*arguments.get(3)? != 0),
        libc::SYS_rt_sigtimedwait => unless_timed(*arguments.get(2)? != 0),
        libc::SYS_read
        | libc::SYS_readv
        | libc::SYS_accept
        | libc::SYS_accept4
        | libc::SYS_recvfrom
        | libc::SYS_recvmsg => Effect::RestartOnSocket,
        _ => return None,
    })
}

pub struct Threads<'a> {
    process: &'a Process,
    common: &'a Common,
    confinement: Confinement,
    /// Read at the first stop.
    filters: Option<Vec<AtomicU64>>,
    /// How often each thread had blocked at the last look, and when that began.
    last_look: (FxHashMap<u32, String>, Instant),
    failed_stops: usize,
}

impl<'a> Threads<'a> {
    pub fn new(process: &'a Process, common: &'a Common) -> Result<Self> {
        let (confinement, last_look) =
            (Confinement::of_process(process.pid)?, (Default::default(), Instant::now()));
        Ok(Self { process, common, confinement, filters: None, last_look, failed_stops: 0 })
    }

    /// A thread that can be stopped now, and whether it has only just blocked.
    fn pick(&mut self) -> Option<(u32, bool)> {
        let (before, then) = std::mem::replace(&mut self.last_look, (Default::default(), Instant::now()));
        let mut candidates = Vec::new();
        for tid in procfs::threads(self.process.pid).into_iter().take(MAX_CANDIDATES) {
            let status = procfs::status(tid);
            let field = |key| procfs::field(&status, key).unwrap_or_default();
            // The kernel's workers for io_uring never run the program's code.
            if !field("State").starts_with(['R', 'S']) || field("Name").starts_with("iou-") {
                continue;
            }
            let call = procfs::read_text(format!("/proc/{tid}/task/{tid}/syscall")).unwrap_or_default();
            let blocks = field("voluntary_ctxt_switches");
            let has_blocked =
                before.get(&tid).is_some_and(|old| old != blocks) && field("State").starts_with('S');
            self.last_look.0.insert(tid, blocks.to_owned());
            candidates.extend(
                effect_on(&call, self.process.libc.elf.word_bytes() == 4)
                    .map(|effect| (effect, tid, has_blocked)),
            );
        }
        let is_recent = then.elapsed() < JUST_NOW;
        candidates
            .retain(|(effect, _, has_blocked)| *effect != Effect::LongerWait || *has_blocked && is_recent);
        candidates.sort_unstable();
        // A thread that has let us down twice gives way to the next.
        let (_, tid, has_blocked) =
            *candidates.get((self.failed_stops / 2).checked_rem(candidates.len())?)?;
        Some((tid, has_blocked && is_recent))
    }

    /// Waits for as long as no thread can be stopped. `fill` gets the errand's file, and the process's filters.
    pub fn send<T>(
        &mut self,
        errand: &Errand,
        mut fill: impl FnMut(&File, &[AtomicU64]) -> io::Result<T>,
    ) -> Result<T> {
        loop {
            ensure!(is_running(self.process.pid), "it has ended");
            if let Some((tid, has_just_blocked)) = self.pick() {
                self.common.tracing.fetch_add(1, SeqCst);
                let sent = match self.common.is_over.load(SeqCst) {
                    true => Err(anyhow::anyhow!("the recording has ended")),
                    false => self.send_one(tid, has_just_blocked, errand, &mut fill),
                };
                self.common.tracing.fetch_sub(1, SeqCst);
                if let Some(filled) = sent? {
                    return Ok(filled);
                }
                self.failed_stops += 1;
                ensure!(
                    self.failed_stops < MAX_STOPS,
                    "none of its threads stopped at a place that it could return to"
                );
            }
            std::thread::sleep(LOOK_INTERVAL);
        }
    }

    /// `None` if another moment or thread may do.
    fn send_one<T>(
        &mut self,
        tid: u32,
        has_just_blocked: bool,
        errand: &Errand,
        fill: &mut impl FnMut(&File, &[AtomicU64]) -> io::Result<T>,
    ) -> Result<Option<T>> {
        let (process, began) = (self.process, Instant::now());
        match ptrace::interrupt(tid) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) || !has_thread(process.pid, tid) => {
                return Ok(None);
            }
            outcome => outcome.context("it may not be traced")?,
        }
        let Some(stop) = stop_with_whole_call(process.pid, tid) else { return Ok(None) };
        if stop.thread.by_job_control || has_pending_signal(&stop.thread) || !has_thread(process.pid, tid) {
            return Ok(None);
        }
        ensure!(process.is_unchanged(tid), "it has started another program");
        ensure!(
            Confinement::of(tid).is_none_or(|now| now == self.confinement),
            "it has just set a seccomp filter"
        );
        let filters = match &self.filters {
            Some(filters) => filters,
            None => self.filters.insert(self.confinement.filters(process.pid, &stop.thread)?),
        };
        process.place_stub()?;
        let Some(diversion) = stop.divert(process.stub, errand, has_just_blocked) else { return Ok(None) };
        let (_, frame) = SystemCall::result_and_sp(&diversion.registers);
        if process
            .write(frame, &diversion.frame)
            .and_then(|()| stop.thread.set_registers(diversion.registers))
            .is_err()
        {
            return Ok(None);
        }
        // From here on, a thread that is let go finds its file empty, and goes back.
        let step = |thread: Stopped| {
            thread.run_to_system_call().ok()?;
            ptrace::wait_for(process.pid, tid).filter(|thread| thread.at_system_call)
        };
        let Some(thread) = step(stop.thread).and_then(step) else { return Ok(None) };
        let made = thread.registers().ok().map(|set| SystemCall::result_and_sp(&set));
        let Some((result, _)) = made.filter(|(_, sp)| *sp == frame) else { return Ok(None) };
        let file = match result {
            error @ ..0 => Err(io::Error::from_raw_os_error(-error as i32)),
            descriptor => open_made_file(tid, descriptor, errand.file_name),
        };
        let filled =
            file.and_then(|file| fill(&file, filters)).context("no file in memory could be made in it")?;
        drop(thread);
        info!("thread {tid} was held for {:?}", began.elapsed());
        Ok(Some(filled))
    }
}

/// A thread that is ending cannot be traced, and its id can go to another process.
fn has_thread(pid: u32, tid: u32) -> bool {
    procfs::thread_state(pid, tid).is_some_and(|state| !matches!(state, b'Z' | b'X'))
}

/// `None` if the thread has been let go, as after a read or write that had to be finished.
fn stop_with_whole_call(pid: u32, tid: u32) -> Option<Stop> {
    let stop = Stop::of(ptrace::wait_for(pid, tid)?)?;
    let Some(cut) = Transfer::cut_by(&stop) else { return Some(stop) };
    let mut transfer = cut.resume(stop.thread)?;
    loop {
        transfer = transfer.advance(ptrace::wait_for(pid, tid)?)?;
    }
}

/// Another thread may have put a file of the program's under that number, which must not be touched.
fn open_made_file(tid: u32, descriptor: i64, name: &str) -> io::Result<File> {
    let handle =
        File::options().read(true).custom_flags(libc::O_PATH).open(format!("/proc/{tid}/fd/{descriptor}"))?;
    let own = format!("/proc/self/fd/{}", handle.as_raw_fd());
    // A name alone could be faked, to have us write to a file that the program may not.
    let is_new = handle.metadata().map(|file| file.is_file() && file.nlink() == 0 && file.len() == 0)?;
    if !is_new || std::fs::read_link(&own)?.as_os_str() != format!("/memfd:{name} (deleted)").as_str() {
        return Err(io::Error::other("the program has replaced it"));
    }
    File::options().read(true).write(true).open(own)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wait_that_restarts_is_stopped() {
        let effect = |number, fourth| {
            effect_on(&format!("{number} 0x3 0x7f00 0x8 {fourth} 0x0 0x0 0x7ffc 0x7f12"), false)
        };
        assert_eq!(effect(libc::SYS_futex, "0x0"), Some(Effect::None));
        assert_eq!(effect(libc::SYS_epoll_pwait, "0xffffffff"), Some(Effect::Restart));
        assert_eq!(effect(libc::SYS_epoll_pwait, "0x3e8"), Some(Effect::LongerWait));
        assert_eq!(effect(libc::SYS_write, "0x0"), None);
        assert_eq!(
            ["running", "-1 0x7ffc 0x7f12", ""].map(|call| effect_on(call, false)),
            [Some(Effect::Delay), None, None]
        );
    }
}
