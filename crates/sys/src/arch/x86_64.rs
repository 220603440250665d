//! x86-64.

use crate::errand::{Diversion, Errand, NAME_BYTES};
use crate::ptrace::RegisterSet;
use crate::stop::{Stop, SystemCall};

pub const NAME: &str = "x86_64";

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
/// `ERESTARTSYS` and `ERESTART_RESTARTBLOCK`. `ERESTARTNOINTR` lies between the first and the one above.
const RESTART: i64 = -512;
const RESTART_WITH_TIME_LEFT: i64 = -516;
const RED_ZONE: u64 = 128;

/// The place of the register with this DWARF number.
pub fn place_of(number: u16) -> usize {
    [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16][usize::from(number)]
}

/// The same for a 32-bit thread, by the number of the 64-bit register that holds its own.
pub fn narrow_place_of(number: u16) -> Option<usize> {
    [6, 2, 1, 0, 3, 4, 5, 15].get(usize::from(number)).copied().or((number == 16).then_some(PC_32_BIT))
}

/// Whether an errand keeps the time that is left of a sleep.
pub const KEEPS_TIME_LEFT: bool = true;

/// Whether a blocked thread is in the call that /proc shows. This kernel shows -1 outside of one.
pub fn is_in_shown_call(_tid: u32, _pc: u64) -> bool {
    true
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

    /// The frame has the first 15 registers, the flags and the address to go on at, below the red zone.
    pub(crate) fn plan_errand(
        &self,
        mut set: RegisterSet,
        _: u64,
        errand: &Errand,
        _: bool,
    ) -> Option<Diversion> {
        const FLAGS: usize = 18;
        const R12_TO_R14: [usize; 3] = [3, 2, 1];
        // The kernel will no longer restart the call, so this does what it would have done.
        let restarted = match set.signed(RESULT) {
            _ if set.signed(NUMBER_AT_STOP) < 0 => None,
            RESTART_UNLESS_HANDLED..=RESTART => Some(set.get(NUMBER_AT_STOP)),
            RESTART_WITH_TIME_LEFT => Some(libc::SYS_restart_syscall as u64),
            _ => None,
        };
        if let Some(number) = restarted {
            set.set(NUMBER, number);
            set.set(PC, set.get(PC) - CALL_BYTES);
        }
        let frame = errand.frame((0..15).chain([FLAGS, PC]).map(|place| set.get(place)));
        set.set(SP, set.get(SP).checked_sub(RED_ZONE + frame.len() as u64)?);
        set.set(NUMBER_AT_STOP, u64::MAX);
        R12_TO_R14.into_iter().zip(errand.parameters()).for_each(|(place, value)| set.set(place, value));
        Some(Diversion { frame, registers: set })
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

std::arch::global_asm!(
    ".pushsection .rodata",
    ".globl farprof_errand_stub, farprof_errand_stub_end",
    "farprof_errand_stub:",
    "syscall; mov ebx, eax",
    // The old mask takes the place of the new one.
    "push -1; mov edi, 2; mov rsi, rsp; mov rdx, rsp; mov r10d, 8; mov eax, {rt_sigprocmask}; syscall",
    "test ebx, ebx; js 4f",
    "mov edi, ebx; xor esi, esi; mov edx, 2; mov eax, {lseek}; syscall; cmp rax, r14; jne 3f",
    "test r12, r12; jz 2f; mov rsi, r13; call r12; jmp 3f",
    "2: xor edi, edi; mov rsi, r14; mov edx, 5; mov r10d, 2; mov r8d, ebx; xor r9d, r9d",
    "mov eax, {mmap}; syscall; test rax, rax; js 3f",
    "lea rdi, [rax + r13]; sub rsi, r13; mov edx, 3; mov eax, {mprotect}; syscall",
    "3: mov edi, ebx; mov eax, {close}; syscall",
    "4: mov edi, 2; mov rsi, rsp; xor edx, edx; mov r10d, 8; mov eax, {rt_sigprocmask}; syscall",
    "add rsp, 8 + {name_bytes}",
    "pop r15; pop r14; pop r13; pop r12; pop rbp; pop rbx; pop r11; pop r10; pop r9; pop r8",
    "pop rax; pop rcx; pop rdx; pop rsi; pop rdi; popfq; ret {red_zone}",
    "farprof_errand_stub_end:",
    ".popsection",
    name_bytes = const NAME_BYTES,
    red_zone = const RED_ZONE,
    rt_sigprocmask = const libc::SYS_rt_sigprocmask,
    lseek = const libc::SYS_lseek,
    mmap = const libc::SYS_mmap,
    mprotect = const libc::SYS_mprotect,
    close = const libc::SYS_close,
);
