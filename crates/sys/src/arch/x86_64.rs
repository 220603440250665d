//! x86-64.

use crate::stop::{Stop, SystemCall};

// Places in `user_regs_struct`.
pub const PC: usize = 16;
pub const PC_32_BIT: usize = 12;
pub const SP: usize = 19;
pub const RESULT: usize = 10;
/// Where a system call's number goes, and where it is at the call's stops.
pub const NUMBER: usize = 10;
pub const NUMBER_AT_STOP: usize = 15;
pub const ARGUMENTS: [usize; 6] = [14, 13, 12, 7, 9, 8];

/// The length of the instruction that makes a system call.
pub const CALL_BYTES: u64 = 2;
/// The `bp_len` that the kernel requires of a breakpoint on an instruction.
pub const BREAKPOINT_BYTES: u64 = 8;

/// Makes the kernel restart the call, unless a signal handler runs first.
const RESTART_UNLESS_HANDLED: i64 = -514;

/// The place of the register with this DWARF number.
pub fn place_of(number: u16) -> usize {
    [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16][usize::from(number)]
}

/// The same for a 32-bit thread, by the number of the 64-bit register that holds its own.
pub fn narrow_place_of(number: u16) -> Option<usize> {
    [6, 2, 1, 0, 3, 4, 5, 15].get(usize::from(number)).copied().or((number == 16).then_some(PC_32_BIT))
}

impl Stop {
    pub fn is_in_system_call(&self) -> bool {
        self.set.signed(self.call_places().0) >= 0
    }

    /// The places of the call's number and of its result, and the number of `close`.
    fn call_places(&self) -> (usize, usize, i64) {
        if self.set.is_32_bit() { (11, 6, 6) } else { (NUMBER_AT_STOP, RESULT, libc::SYS_close) }
    }

    pub(crate) fn restart_call(&self) -> Option<()> {
        let (number, result, close) = self.call_places();
        // An interrupted `close` has closed its descriptor all the same.
        if self.set.signed(result) != -i64::from(libc::EINTR)
            || !self.is_in_system_call()
            || self.set.signed(number) == close
        {
            return None;
        }
        let mut set = self.set;
        set.set(result, RESTART_UNLESS_HANDLED as u64);
        self.thread.set_registers(set).ok()
    }

    /// Checks that the thread is returning from `call`.
    pub(crate) fn confirm(&self, call: SystemCall) -> Option<SystemCall> {
        (call.number >= 0).then_some(call)
    }
}

std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl farprof_resume_stub, farprof_resume_stub_end",
    "farprof_resume_stub:",
    "syscall",
    "test rax, rax; jns 2f; xor eax, eax; 2:",
    "pop rcx; add rax, rcx",
    // A system call overwrites rcx in any case.
    "pop rcx; pop rdi; pop rsi; pop rdx; pop r10; pop r8; pop rsp",
    "jmp rcx",
    "farprof_resume_stub_end:",
    ".popsection",
);
