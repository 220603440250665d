//! A stopped thread's registers, and the undoing of what the stop did to its system call.
//!
//! The kernel restarts most calls after a stop. A few, such as `epoll_wait`, fail with EINTR though
//! no handler has run. We stop only running threads, so such a call has only just begun.

use farprof_sys::ptrace::{RegisterSet, Stopped};
use farprof_sys::{memory, procfs};
use farprof_unwind::{Arch, Registers};

use super::hazards::signal_bit;

/// Places in x86-64's `user_regs_struct`, in the order of DWARF's numbers.
const X86_64_PLACES: [usize; 17] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];
/// Makes the kernel restart the call, unless a signal handler runs first.
const RESTART_UNLESS_HANDLED: i64 = -514;
const AARCH64_SVC: u32 = 0xd400_0001;
const EINTR: i64 = -libc::EINTR as i64;
const IGNORED_BY_DEFAULT: u64 = signal_bit(libc::SIGCHLD)
    | signal_bit(libc::SIGCONT)
    | signal_bit(libc::SIGURG)
    | signal_bit(libc::SIGWINCH);

/// Where a 64-bit thread's register set holds the parts of a system call.
struct Places {
    number: usize,
    arguments: [usize; 5],
    result: usize,
    pc: usize,
    sp: usize,
}

const PLACES: Places = match Arch::NATIVE {
    Arch::X86_64 => Places { number: 10, arguments: [14, 13, 12, 7, 9], result: 10, pc: 16, sp: 19 },
    Arch::Aarch64 => Places { number: 8, arguments: [0, 1, 2, 3, 4], result: 0, pc: 32, sp: 31 },
};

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
        for (place, argument) in PLACES.arguments.into_iter().zip(self.arguments) {
            set.set(place, argument);
        }
        set.set(PLACES.number, self.number as u64);
        set.set(PLACES.pc, self.pc);
        set.set(PLACES.sp, self.sp);
        set
    }

    pub fn result_and_sp(set: &RegisterSet) -> (i64, u64) {
        (set.signed(PLACES.result), set.get(PLACES.sp))
    }

    pub fn with_result(mut set: RegisterSet, result: u64) -> RegisterSet {
        set.set(PLACES.result, result);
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
        match Arch::NATIVE {
            Arch::X86_64 => stop.restart_x86_call(),
            Arch::Aarch64 => stop.restart_aarch64_call(),
        };
        Some(stop)
    }

    pub fn program_counter(&self) -> u64 {
        self.set.get(match (Arch::NATIVE, self.set.is_32_bit()) {
            (Arch::X86_64, false) => 16,
            (Arch::X86_64, true) => 12,
            (Arch::Aarch64, false) => 32,
            (Arch::Aarch64, true) => 15,
        })
    }

    /// `None` for a 32-bit process, which is not unwound.
    pub fn registers(&self) -> Option<Registers> {
        let mut registers = Registers::default();
        for number in (0..=Arch::NATIVE.program_counter()).filter(|_| !self.set.is_32_bit()) {
            let place =
                if Arch::NATIVE == Arch::X86_64 { X86_64_PLACES[usize::from(number)] } else { number.into() };
            registers.set(number, Some(self.set.get(place)));
        }
        (!self.set.is_32_bit()).then_some(registers)
    }

    pub fn is_in_system_call(&self) -> bool {
        match Arch::NATIVE {
            Arch::X86_64 => self.set.signed(self.x86_call().0) >= 0,
            // A call that is to be restarted has had its program counter set back.
            Arch::Aarch64 => {
                self.is_svc(self.program_counter().wrapping_sub(4)) || self.is_svc(self.program_counter())
            }
        }
    }

    fn is_svc(&self, address: u64) -> bool {
        let mut instruction = [0; 4];
        let _ = memory::read_process(self.thread.tid, address, &mut instruction);
        u32::from_le_bytes(instruction) == AARCH64_SVC
    }

    /// The places of the call's number and of its result, and the number of `close`.
    fn x86_call(&self) -> (usize, usize, i64) {
        if self.set.is_32_bit() { (11, 6, 6) } else { (15, 10, 3) }
    }

    fn restart_x86_call(&self) -> Option<()> {
        let (number, result, close) = self.x86_call();
        // An interrupted `close` has closed its descriptor all the same.
        if self.set.signed(result) != EINTR || !self.is_in_system_call() || self.set.signed(number) == close {
            return None;
        }
        let mut set = self.set;
        set.set(result, RESTART_UNLESS_HANDLED as u64);
        self.thread.set_registers(set).ok()
    }

    /// Here the kernel has decided on a restart before the stop, so the call is made anew.
    fn restart_aarch64_call(&self) -> Option<()> {
        let call = self.finished_call(|call| call.result == EINTR && call.number != libc::SYS_close)?;
        if has_signal_to_take(&self.thread)? {
            return None;
        }
        self.thread.restore_signal_mask().ok()?;
        self.thread.set_registers(SystemCall { pc: call.pc - 4, ..call }.about_to_be_made(self.set)).ok()
    }

    /// The call that the thread is returning from, if it is `wanted`, which is not told the first argument.
    pub fn finished_call(&self, wanted: impl Fn(&SystemCall) -> bool) -> Option<SystemCall> {
        if self.set.is_32_bit() {
            return None;
        }
        let ((result, sp), pc) = (SystemCall::result_and_sp(&self.set), self.program_counter());
        let arguments = PLACES.arguments.map(|place| self.set.get(place));
        if Arch::NATIVE == Arch::X86_64 {
            let number = self.set.signed(self.x86_call().0);
            return Some(SystemCall { number, arguments, result, pc, sp })
                .filter(|call| number >= 0 && wanted(call));
        }
        let mut call = SystemCall { number: self.set.signed(PLACES.number), arguments, result, pc, sp };
        if !wanted(&call) || !self.is_svc(pc.wrapping_sub(4)) || self.may_be_leaving_handler(sp) {
            return None;
        }
        // The result has replaced the first argument. /proc shows that while the thread counts as in a call.
        self.thread.set_system_call(call.number as i32).ok()?;
        let shown = procfs::read_text(format!("/proc/{}/syscall", self.thread.tid));
        self.thread.set_system_call(-1).ok()?;
        call.arguments[0] = u64::from_str_radix(shown?.split(' ').nth(1)?.strip_prefix("0x")?, 16).ok()?;
        Some(call)
    }

    /// On aarch64, the return from a handler restores the registers of the call that its signal ended,
    /// but the kernel has lost the first argument. A signal frame starts with a copy of x29 and x30.
    fn may_be_leaving_handler(&self, sp: u64) -> bool {
        let mut record = [0; 16];
        let _ = memory::read_process(self.thread.tid, sp.wrapping_sub(16) & !15, &mut record);
        u128::from_le_bytes(record) == u128::from(self.set.get(30)) << 64 | u128::from(self.set.get(29))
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
