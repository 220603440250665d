//! A stopped thread's registers, and the undoing of what the stop did to its system call.
//!
//! The kernel restarts most calls after a stop. A few, such as `epoll_wait`, fail with EINTR though
//! no handler has run. We stop only running threads, so such a call has only just begun.

use crate::ptrace::{RegisterSet, Stopped};
use crate::signals::signal_bit;
use crate::{arch, procfs};

const IGNORED_BY_DEFAULT: u64 = signal_bit(libc::SIGCHLD)
    | signal_bit(libc::SIGCONT)
    | signal_bit(libc::SIGURG)
    | signal_bit(libc::SIGWINCH);

/// A 64-bit thread's system call.
#[derive(Clone, Copy)]
pub struct SystemCall {
    pub number: i64,
    pub arguments: [u64; 5],
    pub result: i64,
    pub pc: u64,
    pub sp: u64,
}

impl SystemCall {
    /// `set`, changed so that the thread makes this call if `pc` holds a system call instruction.
    pub fn about_to_be_made(&self, mut set: RegisterSet) -> RegisterSet {
        for (place, argument) in arch::ARGUMENTS.into_iter().zip(self.arguments) {
            set.set(place, argument);
        }
        set.set(arch::NUMBER, self.number as u64);
        set.set(arch::PC, self.pc);
        set.set(arch::SP, self.sp);
        set
    }

    pub fn result_and_sp(set: &RegisterSet) -> (i64, u64) {
        (set.signed(arch::RESULT), set.get(arch::SP))
    }

    pub fn with_result(mut set: RegisterSet, result: u64) -> RegisterSet {
        set.set(arch::RESULT, result);
        set
    }
}

pub struct Stop {
    pub thread: Stopped,
    pub set: RegisterSet,
}

impl Stop {
    /// Dropping the result lets the thread go on, and restarts a call that the stop made fail.
    pub fn of(thread: Stopped) -> Option<Self> {
        let stop = Self { set: thread.registers().ok()?, thread };
        stop.restart_call();
        Some(stop)
    }

    pub fn program_counter(&self) -> u64 {
        self.set.get(if self.set.is_32_bit() { arch::PC_32_BIT } else { arch::PC })
    }

    /// A 64-bit thread's register, by its DWARF number.
    pub fn register(&self, number: u16) -> u64 {
        self.set.get(arch::place_of(number))
    }

    /// The same for a thread of either width. A 32-bit one has only the low halves of some.
    pub fn any_register(&self, number: u16) -> Option<u64> {
        match self.set.is_32_bit() {
            true => arch::narrow_place_of(number).map(|place| self.set.get(place)),
            false => Some(self.register(number)),
        }
    }

    /// The call that the thread is returning from, if it is `wanted`. The first argument that `wanted`
    /// sees may be wrong, since on some architectures the result has replaced it.
    pub fn finished_call(&self, wanted: impl Fn(&SystemCall) -> bool) -> Option<SystemCall> {
        if self.set.is_32_bit() {
            return None;
        }
        let ((result, sp), pc) = (SystemCall::result_and_sp(&self.set), self.program_counter());
        let arguments = std::array::from_fn(|index| self.set.get(arch::ARGUMENTS[index]));
        let call = SystemCall { number: self.set.signed(arch::NUMBER_AT_STOP), arguments, result, pc, sp };
        if wanted(&call) { self.confirm(call) } else { None }
    }
}

/// The signals that a thread is about to take, and those that its process ignores.
fn pending_and_ignored(thread: &Stopped) -> Option<(u64, u64)> {
    let status = procfs::status(thread.tid);
    let mask = |key| u64::from_str_radix(procfs::field(&status, key)?, 16).ok();
    let taken = if thread.has_signal() { signal_bit(thread.signal) } else { 0 };
    let pending = taken | (mask("SigPnd")? | mask("ShdPnd")?) & !mask("SigBlk")?;
    Some((pending, mask("SigIgn")? | IGNORED_BY_DEFAULT & !mask("SigCgt")?))
}

pub fn has_pending_signal(thread: &Stopped) -> bool {
    pending_and_ignored(thread).is_some_and(|(pending, _)| pending != 0)
}

/// Whether a signal would have interrupted its call without us.
pub fn has_signal_to_take(thread: &Stopped) -> Option<bool> {
    let (pending, ignored) = pending_and_ignored(thread)?;
    Some(thread.by_job_control || pending & !ignored != 0)
}
