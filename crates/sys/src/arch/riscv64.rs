//! 64-bit RISC-V.

use crate::errand::{Diversion, Errand, NAME_BYTES, sleeps_for_a_time};
use crate::memory::read_process;
use crate::ptrace::{RESUME_FRAME_BYTES, RegisterSet};
use crate::stop::{Stop, SystemCall};

pub const NAME: &str = "riscv64";

// Places in `user_regs_struct`, which has the program counter where x0 would be.
pub const PC: usize = 0;
pub const PC_32_BIT: usize = 0;
pub const SP: usize = 2;
pub const RESULT: usize = 10;
/// Where a system call's number goes, and where it is at the call's stops.
pub const NUMBER: usize = 17;
pub const NUMBER_AT_STOP: usize = 17;
pub const ARGUMENTS: [usize; 6] = [10, 11, 12, 13, 14, 15];

/// The `bp_len` of a breakpoint on an instruction.
pub const BREAKPOINT_BYTES: u64 = 8;

/// Whether an errand keeps the time that is left of a sleep.
pub const KEEPS_TIME_LEFT: bool = false;

const ECALL: u32 = 0x73;
/// Offsets in `rt_sigframe`, and the length of one that has no vector registers.
const SIGNAL_STACK_FLAGS: usize = 152;
const SIGNAL_MASK: usize = 168;
const SIGNAL_REGISTERS: usize = 304;
const SIGNAL_FRAME_BYTES: usize = 1088;

/// The place of the register with this DWARF number. The program counter's follows x31's.
pub fn place_of(number: u16) -> usize {
    usize::from(number) % 32
}

/// 32-bit RISC-V is not unwound.
pub fn narrow_place_of(_number: u16) -> Option<usize> {
    None
}

/// Whether a blocked thread at `pc` is in the call that /proc shows. This kernel shows a7 in any case.
pub fn is_in_shown_call(tid: u32, pc: u64) -> bool {
    let mut instruction = [0; 4];
    let _ = read_process(tid, pc.wrapping_sub(4), &mut instruction);
    u32::from_le_bytes(instruction) == ECALL
}

impl Stop {
    pub fn is_in_system_call(&self) -> bool {
        // A call that is to be restarted has had its program counter set back.
        [0, 4].into_iter().any(|back| is_in_shown_call(self.thread.tid, self.program_counter() + back))
    }

    pub(crate) fn restart_call(&self) -> Option<()> {
        self.make_call_anew()
    }

    /// Checks that the thread is returning from `call`, and recovers its first argument.
    pub(crate) fn confirm(&self, mut call: SystemCall) -> Option<SystemCall> {
        if !is_in_shown_call(self.thread.tid, call.pc) || self.has_signal_frame_below(call.sp, 32) {
            return None;
        }
        call.arguments[0] = self.shown_first_argument()?;
        Some(call)
    }

    /// No instruction jumps far and keeps every register, so the stub ends with `rt_sigreturn`. That forgets the
    /// time left of a sleep.
    pub(crate) fn plan_errand(
        &self,
        mut set: RegisterSet,
        _: u64,
        errand: &Errand,
        has_just_blocked: bool,
    ) -> Option<Diversion> {
        const NT_RISCV_VECTOR: i32 = 0x901;
        /// The results for which an older kernel restarts a call only after the stop.
        const RESTARTS: std::ops::RangeInclusive<i64> = -516..=-512;
        /// No valid value, so that the alternate signal stack stays as it is.
        const KEEP_STACK: u8 = 4;
        let read =
            |kind, bytes: &mut [u8]| self.thread.transfer(libc::PTRACE_GETREGSET as _, kind, bytes).is_ok();
        let is_safe = match is_in_shown_call(self.thread.tid, set.get(PC) + 4).then(|| set.signed(NUMBER)) {
            Some(libc::SYS_restart_syscall) => false,
            Some(call) => {
                has_just_blocked || !sleeps_for_a_time(call, &ARGUMENTS.map(|place| set.get(place)))
            }
            // Any system call discards the vector registers.
            None => !RESTARTS.contains(&set.signed(RESULT)) && !read(NT_RISCV_VECTOR, &mut [0; 64]),
        };
        let mut floats = [0; 33 * 8];
        if !is_safe || !read(libc::NT_PRFPREG, &mut floats) {
            return None;
        }
        let mut signal_frame = vec![0; SIGNAL_REGISTERS];
        signal_frame[SIGNAL_STACK_FLAGS] = KEEP_STACK;
        signal_frame.extend(set.bytes_of(32).iter().chain(&floats[..32 * 8 + 4]));
        signal_frame.resize(SIGNAL_FRAME_BYTES, 0);
        let frame = [errand.frame([]), signal_frame].concat();
        set.set(SP, set.get(SP).checked_sub(frame.len() as u64)? & !15);
        (18..).zip(errand.parameters()).for_each(|(place, value)| set.set(place, value));
        Some(Diversion { frame, registers: set })
    }
}

std::arch::global_asm!(
    ".pushsection .rodata",
    ".option push",
    ".option norvc",
    ".globl farprof_resume_stub, farprof_resume_stub_end",
    "farprof_resume_stub:",
    "ecall",
    "srai a1, a0, 63; not a1, a1; and a0, a0, a1",
    // The jump needs a register. Compilers take t6 last of all, and Go keeps it for its assembler.
    "ld a1, 0(sp); ld t6, 8(sp); add a0, a0, a1",
    "ld a1, 24(sp); ld a2, 32(sp); ld a3, 40(sp); ld a4, 48(sp)",
    "addi sp, sp, {frame}",
    "jr t6",
    "farprof_resume_stub_end:",
    ".option pop",
    ".popsection",
    frame = const RESUME_FRAME_BYTES,
);

std::arch::global_asm!(
    ".pushsection .rodata",
    ".option push",
    ".option norvc",
    ".option norelax",
    ".globl farprof_errand_stub, farprof_errand_stub_end",
    "farprof_errand_stub:",
    "ecall; mv s1, a0",
    // The old mask takes the place of the new one.
    "li a0, -1; addi a1, sp, {mask}; sd a0, 0(a1)",
    "li a0, 2; mv a2, a1; li a3, 8; li a7, {rt_sigprocmask}; ecall",
    "bltz s1, 4f",
    "mv a0, s1; li a1, 0; li a2, 2; li a7, {lseek}; ecall; bne a0, s4, 3f",
    "beqz s2, 2f; mv a0, s1; mv a1, s3; jalr s2; j 3f",
    "2: li a0, 0; mv a1, s4; li a2, 5; li a3, 2; mv a4, s1; li a5, 0",
    "li a7, {mmap}; ecall; bltz a0, 3f",
    "add a0, a0, s3; sub a1, s4, s3; li a2, 3; li a7, {mprotect}; ecall",
    "3: mv a0, s1; li a7, {close}; ecall",
    "4: addi sp, sp, {name_bytes}; li a7, {rt_sigreturn}; ecall",
    "farprof_errand_stub_end:",
    ".option pop",
    ".popsection",
    name_bytes = const NAME_BYTES,
    mask = const NAME_BYTES + SIGNAL_MASK,
    rt_sigprocmask = const libc::SYS_rt_sigprocmask,
    rt_sigreturn = const libc::SYS_rt_sigreturn,
    lseek = const libc::SYS_lseek,
    mmap = const libc::SYS_mmap,
    mprotect = const libc::SYS_mprotect,
    close = const libc::SYS_close,
);
