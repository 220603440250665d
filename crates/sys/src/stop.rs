//! A stopped thread's registers, and the undoing of what the stop did to its system call.
//!
//! The kernel restarts most calls after a stop. A few, such as `epoll_wait`, fail with EINTR though
//! no handler has run. We stop only running threads, so such a call has only just begun.

use crate::arch::arm;
use crate::ptrace::{RegisterSet, Stopped};
use crate::signals::signal_bit;
use crate::{arch, procfs};

const IGNORED_BY_DEFAULT: u64 = signal_bit(libc::SIGCHLD)
    | signal_bit(libc::SIGCONT)
    | signal_bit(libc::SIGURG)
    | signal_bit(libc::SIGWINCH);

/// A thread's system call. On 32-bit Arm it has the native number for it, and `pc` is odd in Thumb code.
#[derive(Clone, Copy)]
pub struct SystemCall {
    pub number: libc::c_long,
    pub arguments: [u64; 5],
    pub result: i64,
    pub pc: u64,
    pub sp: u64,
}

impl SystemCall {
    /// `set`, changed so that the thread makes this call if `pc` holds a system call instruction.
    pub fn about_to_be_made(&self, mut set: RegisterSet) -> RegisterSet {
        if set.is_32_bit() {
            return arm::about_to_be_made(self, set);
        }
        for (place, argument) in arch::ARGUMENTS.into_iter().zip(self.arguments) {
            set.set(place, argument);
        }
        set.set(arch::NUMBER, self.number as u64);
        set.set(arch::PC, self.pc);
        set.set(arch::SP, self.sp);
        set
    }

    pub fn result_and_sp(set: &RegisterSet) -> (i64, u64) {
        (set.signed(arch::RESULT), set.get(if set.is_32_bit() { arm::SP } else { arch::SP }))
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
        let call = if self.set.is_32_bit() {
            arm::last_call(&self.set)?
        } else {
            let ((result, sp), pc) = (SystemCall::result_and_sp(&self.set), self.program_counter());
            let arguments = std::array::from_fn(|index| self.set.get(arch::ARGUMENTS[index]));
            SystemCall { number: self.set.call_number(), arguments, result, pc, sp }
        };
        if wanted(&call) { self.confirm(call) } else { None }
    }
}

/// For the kernels that put a call's result in place of its first argument, and decide on a restart before the stop.
#[cfg(not(target_arch = "x86_64"))]
impl Stop {
    pub(crate) fn make_call_anew(&self) -> Option<()> {
        let call = self
            .finished_call(|call| call.result == -i64::from(libc::EINTR) && call.number != libc::SYS_close)?;
        if has_signal_to_take(&self.thread)? {
            return None;
        }
        self.thread.restore_signal_mask().ok()?;
        // Only Thumb's instruction has two bytes.
        let pc = call.pc - (4 >> (call.pc & 1));
        self.thread.set_registers(SystemCall { pc, ..call }.about_to_be_made(self.set)).ok()
    }

    #[cfg(target_pointer_width = "64")]
    pub(crate) fn shown_first_argument(&self) -> Option<u64> {
        let shown = procfs::read_text(format!("/proc/{}/syscall", self.thread.tid))?;
        u64::from_str_radix(shown.split(' ').nth(1)?.strip_prefix("0x")?, 16).ok()
    }
}

impl Stop {
    /// Whether the first `count` registers may just have come from a signal's frame, which has them in the same
    /// order. They are then those of a call that the signal ended, whose first argument the kernel has lost.
    pub(crate) fn has_signal_frame_below(&self, sp: u64, count: usize) -> bool {
        const PAGE: u64 = 4096;
        let (registers, mut below) = (self.set.bytes_of(count), [0; PAGE as usize]);
        // A frame takes under a page. The stack may end within that.
        let read = |start: u64| {
            let length = sp.checked_sub(start)? as usize;
            crate::memory::read_process(self.thread.tid, start, &mut below[..length]).ok()
        };
        let length = [sp.saturating_sub(PAGE), sp / PAGE * PAGE].into_iter().find_map(read).unwrap_or(0);
        below[..length].windows(registers.len()).any(|found| found == registers)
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
