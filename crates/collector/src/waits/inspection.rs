//! Inspects blocked threads: reads their system call from /proc and their stack from memory, which does not
//! wake them.

use std::fs::File;
use std::io::{ErrorKind, Read};

use farprof_capture::Moment;
use farprof_log::info;
use farprof_sys::arch::{self, arm};
use farprof_sys::memory::ThreadMemory;
use farprof_sys::{clock, procfs, stale_stack_pointer};
use farprof_unwind::{Arch, Memory, Registers, StackCopy};

use super::cause::{Blocked, BlockingCall, Objects, WaitKind};
use super::role::Role;
use super::site::{Inspection, WaitSite};
use crate::MILLISECOND;
use crate::budget::overhead::Chore;
use crate::sink::Sink;

/// The mean time between rounds of inspections, unless they take too much of our time.
pub const INSPECTION_INTERVAL: u64 = 2 * MILLISECOND;
/// The rings must be read between batches.
const BATCH: usize = 16;

/// More than this is the one-off cost of indexing a module, which must not put off the next inspection.
const USUAL_INSPECTION_COST: u64 = 100_000;

/// Paces the inspections. Each round has one for every thread that needs it.
#[derive(Default)]
pub struct Rounds {
    queue: Vec<u32>,
    began: u64,
    /// A running mean of the time between rounds.
    interval: u64,
    /// How much longer than [`INSPECTION_INTERVAL`] that is to be.
    pub slack: u64,
    pub next: u64,
}

impl Rounds {
    pub fn interval(&self) -> u64 {
        self.interval.max(INSPECTION_INTERVAL + self.slack)
    }

    /// Starts a round with the threads that `list` gives, if one is due.
    pub fn start_if_due(&mut self, now: u64, list: impl FnOnce() -> Vec<u32>) {
        if now >= self.next && self.queue.is_empty() {
            let gap = now - std::mem::replace(&mut self.began, now);
            self.interval = (3 * self.interval() + gap.min(4 * self.interval())) / 4;
            self.queue = list();
        }
    }

    /// Does a batch of the round, if one is due. `inspect` returns whether the thread needed an inspection.
    pub fn work(&mut self, now: u64, mut inspect: impl FnMut(u32) -> bool) {
        if now < self.next {
            return;
        }
        let before = clock::own_thread_cpu();
        let inspections =
            std::iter::from_fn(|| self.queue.pop()).filter(|tid| inspect(*tid)).take(BATCH).count();
        let cost = (clock::own_thread_cpu() - before).min(USUAL_INSPECTION_COST * inspections as u64);
        self.next = now + Chore::INSPECT_WAITS.interval_after(cost);
        if self.queue.is_empty() {
            // Jittered, so as not to keep step with the program's own timers.
            let mean = INSPECTION_INTERVAL + self.slack;
            self.next = self.next.max(self.began + fastrand::u64(mean / 2..mean * 3 / 2));
        }
    }

    /// What is left of the round.
    pub fn take_queue(&mut self) -> Vec<u32> {
        std::mem::take(&mut self.queue)
    }
}

fn kernel_hint(pid: u32, tid: u32) -> Option<WaitKind> {
    let function = procfs::read_text(format!("/proc/{pid}/task/{tid}/wchan")).unwrap_or_default();
    WaitKind::of_kernel_function(&function).or_else(|| match procfs::thread_state(pid, tid)? {
        b'D' => Some(WaitKind::Disk),
        b'T' | b't' => Some(WaitKind::Stopped),
        _ => None,
    })
}

/// A blocked thread's `syscall` file. Outside a call it has -1 and no arguments.
#[derive(Debug, PartialEq, Eq)]
pub struct Position {
    number: libc::c_long,
    arguments: [u64; 3],
    sp: u64,
    pc: u64,
}

impl Position {
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split_ascii_whitespace();
        let number = words.next()?.parse().ok()?;
        let values = words.map(|word| u64::from_str_radix(word.strip_prefix("0x")?, 16).ok());
        let values: Vec<u64> = values.collect::<Option<_>>()?;
        let (arguments, &[sp, pc]) = values.split_last_chunk()?;
        Some(Self { number, arguments: arguments.first_chunk().copied().unwrap_or_default(), sp, pc })
    }

    /// A kernel thread has zeros, and so counts too.
    fn is_32_bit(&self) -> bool {
        (self.sp | self.pc) >> 32 == 0
    }

    /// The number that native code has for the call, or for the one that every architecture has in its place.
    pub fn common_call(&self, tid: u32) -> Option<libc::c_long> {
        let number = match self.is_32_bit() {
            true => arm::common_call(self.number)?,
            false => crate::arch::common_call(self.number),
        };
        arch::is_in_shown_call(tid, self.pc).then_some(number)
    }
}

/// That of the call that a thread is blocked in, if it has this stack pointer and these other arguments.
pub fn first_argument(at: Moment, sp: u64, arguments: [u64; 3]) -> Option<u64> {
    let position = Position::parse(&procfs::read_text(format!("/proc/{}/task/{}/syscall", at.pid, at.tid))?)?;
    (position.sp == sp && position.arguments[1..] == arguments[1..]).then_some(position.arguments[0])
}

/// `None` if the thread is runnable or gone.
pub fn inspect(pid: u32, tid: u32, objects: &mut Objects, sink: &mut Sink) -> Option<Inspection> {
    let file = File::open(format!("/proc/{pid}/task/{tid}/syscall"));
    let (mut memory, mut text) = (ThreadMemory::new(tid), [0; 256]);
    let from = sink.now();
    let mut blocked = Blocked { pid, time: from, call: None, arguments: [0; 3], hint: None };
    let mut position = match file.and_then(|mut file| file.read(&mut text)) {
        Ok(length) => Position::parse(str::from_utf8(&text[..length]).ok()?)?,
        Err(error)
            if error.kind() == ErrorKind::PermissionDenied && procfs::thread_state(pid, tid)? != b'R' =>
        {
            // The same error comes from a process that is ending, which has no memory left.
            if std::fs::read(format!("/proc/{pid}/task/{tid}/cmdline")).is_ok_and(|line| !line.is_empty()) {
                sink.warn_of_detail(
                    "Some waits have no stack: this user may not read the blocked threads, as under \
                     kernel.yama.ptrace_scope. Add --sudo, or have farprof launch the program."
                        .into(),
                );
            }
            blocked.hint = kernel_hint(pid, tid).or(Some(WaitKind::Unknown));
            let cause = blocked.cause(&mut StackCopy::default(), objects, sink.tasks());
            return Some(Inspection {
                from,
                until: sink.now(),
                site: WaitSite { stack: None, role: Role::of_kind(cause.cause.kind), cause, task: None },
            });
        }
        Err(error) => {
            info!("cannot see where thread {tid} waits: {error}");
            return None;
        }
    };

    if sink.has_stale_stack_pointers() && position.number >= 0 && position.pc != 0 {
        position.sp = stale_stack_pointer::of_blocked(pid, tid)?;
    }
    let is_native = position.is_32_bit() == (usize::BITS == 32);
    let mut registers = Registers::default();
    registers.set(Arch::NATIVE.stack_pointer(), Some(position.sp));
    registers.set(Arch::NATIVE.program_counter(), Some(position.pc));
    // At once, since the wait may soon be over. Most stacks need no other read.
    memory.word(position.sp);
    let stack = (position.pc != 0).then(|| sink.unwind_still(pid, tid, &registers, &mut memory).clone());

    (blocked.call, blocked.arguments) =
        (position.common_call(tid).and_then(BlockingCall::numbered), position.arguments);
    // An interpreter's frames are read from elsewhere in memory.
    let is_plain = !sink.has_runtime_frames();
    let mut until = if is_plain { sink.clock().time_of(memory.read_at) } else { sink.now() };
    if blocked.call.is_none() {
        blocked.hint = kernel_hint(pid, tid);
        until = sink.now();
    } else if procfs::thread_state(pid, tid) == Some(b'T') {
        // A stopped thread still shows the call that the signal took it out of.
        blocked.hint = Some(WaitKind::Stopped);
    }
    let mut cause = blocked.cause(&mut memory, objects, sink.tasks());
    let role = stack
        .as_ref()
        .map_or(Role::Unknown, |stack| objects.roles.of(tid, &blocked, &mut cause.cause, stack, sink));
    let site = WaitSite { stack, cause, role, task: sink.task_at(tid, from) };
    Some(Inspection {
        from,
        until,
        site: if is_native || Arch::NATIVE.narrow().is_some() { site } else { site.without_callers() },
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_thread_may_be_in_a_call_in_a_fault_or_running() {
        let in_call = Position::parse("202 0x10 0x80 0x2 0x0 0x0 0x0 0x7ffc0 0x7f001\n");
        assert_eq!(
            in_call,
            Some(Position { number: 202, arguments: [16, 128, 2], sp: 0x7ffc0, pc: 0x7f001 })
        );
        assert_eq!(
            Position::parse("-1 0x8 0x9\n"),
            Some(Position { number: -1, arguments: [0; 3], sp: 8, pc: 9 })
        );
        assert_eq!(Position::parse("running\n"), None);
    }
}
