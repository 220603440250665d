//! A stopped thread's registers, and the undoing of what the stop did to its system call.
//!
//! The kernel restarts most calls after a stop. A few, such as `epoll_wait`, fail with EINTR though
//! no handler has run. We stop only running threads, so such a call has only just begun.

use farprof_sys::ptrace::{RegisterSet, Stopped};
use farprof_sys::{memory, procfs};
use farprof_unwind::{Arch, Registers};

/// Places in x86-64's `user_regs_struct`, in the order of DWARF's numbers.
const X86_64_PLACES: [usize; 17] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16];
/// Makes the kernel restart the call, unless a signal handler runs first.
const RESTART_UNLESS_HANDLED: i64 = -514;
const AARCH64_SVC: u32 = 0xd400_0001;
const AARCH64_EPOLL_WAITS: [u64; 2] = [22, 441];
const EINTR: i64 = -libc::EINTR as i64;

pub struct Stop {
    pub thread: Stopped,
    set: RegisterSet,
}

impl Stop {
    /// Dropping the result lets the thread go on, as if it had not been stopped.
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

    /// Here the kernel has decided on a restart before the stop, and the result has replaced the
    /// first argument. /proc still shows that argument while the thread counts as in a call.
    fn restart_aarch64_call(&self) -> Option<()> {
        let (tid, number, call) = (self.thread.tid, self.set.get(8), self.program_counter().wrapping_sub(4));
        if self.set.is_32_bit()
            || self.set.signed(0) != EINTR
            || !AARCH64_EPOLL_WAITS.contains(&number)
            || !self.is_svc(call)
            || self.thread.has_signal()
            || has_signal_to_take(tid)?
        {
            return None;
        }
        self.thread.set_system_call(number as i32).ok()?;
        let shown = procfs::read_text(format!("/proc/{tid}/syscall"));
        self.thread.set_system_call(-1).ok()?;
        let descriptor = u64::from_str_radix(shown?.split(' ').nth(1)?.strip_prefix("0x")?, 16).ok()?;
        // A thread that is leaving a signal handler looks the same, but shows another argument.
        let file = std::fs::read_link(format!("/proc/{tid}/fd/{}", descriptor as u32)).ok()?;
        (file.as_os_str() == "anon_inode:[eventpoll]").then_some(())?;
        self.thread.restore_signal_mask().ok()?;
        let mut set = self.set;
        set.set(0, descriptor);
        set.set(32, call);
        self.thread.set_registers(set).ok()
    }
}

fn has_signal_to_take(tid: u32) -> Option<bool> {
    let status = procfs::read_text(format!("/proc/{tid}/status"))?;
    let mask = |key| u64::from_str_radix(procfs::field(&status, key)?, 16).ok();
    Some((mask("SigPnd")? | mask("ShdPnd")?) & !mask("SigBlk")? & mask("SigCgt")? != 0)
}
