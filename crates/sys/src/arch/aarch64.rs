//! 64-bit Arm.

use std::io;

use super::arm;
use crate::errand::{Diversion, Errand, NAME_BYTES, sleeps_for_a_time};
use crate::memory;
use crate::ptrace::{RESUME_FRAME_BYTES, RegisterSet, Stopped};
use crate::stop::{Stop, SystemCall};

pub const NAME: &str = "aarch64";

// Places in `user_regs_struct`.
pub const PC: usize = 32;
pub const PC_32_BIT: usize = 15;
pub const SP: usize = 31;
pub const RESULT: usize = 0;
/// Where a system call's number goes, and where it is at the call's stops.
pub const NUMBER: usize = 8;
pub const NUMBER_AT_STOP: usize = 8;
pub const ARGUMENTS: [usize; 6] = [0, 1, 2, 3, 4, 5];

/// The length of the instruction that makes a system call.
pub const CALL_BYTES: u64 = 4;
/// The `bp_len` that the kernel requires of a breakpoint on an instruction.
pub const BREAKPOINT_BYTES: u64 = 4;

const SVC: u32 = 0xd400_0001;
const STATE: usize = 33;
/// The errand's frame has the file's name, x0 to x30, the flags, and room for a signal mask.
const ERRAND_FRAME_BYTES: u64 = NAME_BYTES as u64 + 8 * 34;
/// Offsets in `rt_sigframe`, and the length of one that has only the ordinary vector registers.
const SIGNAL_STACK_FLAGS: usize = 152;
const SIGNAL_MASK: usize = 168;
const SIGNAL_REGISTERS: usize = 312;
const SIGNAL_RECORDS: usize = 592;
const SIGNAL_FRAME_BYTES: usize = 1136;

/// The place of the register with this DWARF number.
pub fn place_of(number: u16) -> usize {
    number.into()
}

/// The same for a 32-bit thread, by the number under which perf gives its register.
pub fn narrow_place_of(number: u16) -> Option<usize> {
    match usize::from(number) {
        place @ ..=arm::PC => Some(place),
        30 => Some(14),
        SP => Some(arm::SP),
        PC => Some(arm::PC),
        _ => None,
    }
}

/// Whether an errand keeps the time that is left of a sleep.
pub const KEEPS_TIME_LEFT: bool = true;

/// Whether a blocked thread is in the call that /proc shows. This kernel shows -1 outside of one.
pub fn is_in_shown_call(_tid: u32, _pc: u64) -> bool {
    true
}

impl Stop {
    pub fn is_in_system_call(&self) -> bool {
        if self.set.is_32_bit() {
            return arm::is_in_system_call(self);
        }
        // A call that is to be restarted has had its program counter set back.
        self.is_svc(self.program_counter().wrapping_sub(4)) || self.is_svc(self.program_counter())
    }

    fn is_svc(&self, address: u64) -> bool {
        let mut instruction = [0; 4];
        let _ = memory::read_process(self.thread.tid, address, &mut instruction);
        u32::from_le_bytes(instruction) == SVC
    }

    pub(crate) fn restart_call(&self) -> Option<()> {
        self.make_call_anew()
    }

    /// Checks that the thread is returning from `call`, and recovers its first argument.
    pub(crate) fn confirm(&self, mut call: SystemCall) -> Option<SystemCall> {
        if self.set.is_32_bit() {
            return arm::confirm(self, call);
        }
        if !self.is_svc(call.pc.wrapping_sub(4)) || self.may_be_leaving_handler(call.sp) {
            return None;
        }
        // The result has replaced the first argument. /proc shows that while the thread counts as in a call.
        self.thread.set_system_call(call.number as i32).ok()?;
        let shown = self.shown_first_argument();
        self.thread.set_system_call(-1).ok()?;
        call.arguments[0] = shown?;
        Some(call)
    }

    /// No instruction jumps far and keeps every register, so the stub ends with `rt_sigreturn`. That would forget the
    /// time left of a sleep, so a thread in `restart_syscall` gives up x17 instead, as after a call through the PLT.
    pub(crate) fn plan_errand(
        &self,
        mut set: RegisterSet,
        stub: u64,
        errand: &Errand,
        has_just_blocked: bool,
    ) -> Option<Diversion> {
        let (sp, mut back) = (Some(set.get(SP)).filter(|sp| sp.is_multiple_of(16))?, set);
        let call = self.is_svc(set.get(PC)).then(|| set.signed(NUMBER));
        // Once it is let go, the kernel moves such a thread on to `restart_syscall`.
        if call.is_some_and(|call| sleeps_for_a_time(call, &ARGUMENTS.map(|place| set.get(place))))
            && !has_just_blocked
        {
            return None;
        }
        let signal_frame = match call {
            Some(libc::SYS_restart_syscall) => Vec::new(),
            _ => self.thread.signal_frame(&set)?,
        };
        let top = sp.checked_sub(signal_frame.len() as u64)?;
        let mask = if signal_frame.is_empty() { top - 8 } else { top + SIGNAL_MASK as u64 };
        if signal_frame.is_empty() {
            back.set(17, set.get(PC));
        } else {
            back.set(17, stub);
            back.set(NUMBER, libc::SYS_rt_sigreturn as u64);
        }
        let mut frame = errand.frame((0..31).chain([STATE]).map(|place| back.get(place)).chain([0, 0]));
        frame.extend(signal_frame);
        set.set(SP, top.checked_sub(ERRAND_FRAME_BYTES)?);
        // Those two bits ask for a landing pad after an indirect branch.
        set.set(STATE, set.get(STATE) & !(3 << 10));
        (20..)
            .zip(errand.parameters().into_iter().chain([mask]))
            .for_each(|(place, value)| set.set(place, value));
        Some(Diversion { frame, registers: set })
    }

    /// The return from a handler restores the registers of the call that its signal ended,
    /// but the kernel has lost the first argument. A signal frame starts with a copy of x29 and x30.
    fn may_be_leaving_handler(&self, sp: u64) -> bool {
        let mut record = [0; 16];
        let _ = memory::read_process(self.thread.tid, sp.wrapping_sub(16) & !15, &mut record);
        u128::from_le_bytes(record) == u128::from(self.set.get(30)) << 64 | u128::from(self.set.get(29))
    }
}

impl Stopped {
    /// What `rt_sigreturn` needs to go on with `set`, but for the mask. `None` if more state than that is live.
    fn signal_frame(&self, set: &RegisterSet) -> Option<Vec<u8>> {
        const NT_ARM_SVE: i32 = 0x405;
        const NT_ARM_SSVE: i32 = 0x40b;
        const NT_ARM_ZA: i32 = 0x40c;
        const NT_ARM_GCS: i32 = 0x410;
        const VECTOR_RECORD: [u32; 2] = [0x4650_8001, 528];
        /// No valid value, so that the alternate signal stack stays as it is.
        const KEEP_STACK: u8 = 4;
        let header = |kind| {
            let mut bytes = [0; 16];
            let _ = self.transfer(libc::PTRACE_GETREGSET as _, kind, &mut bytes);
            u128::from_le_bytes(bytes)
        };
        let has_scalable_vectors =
            [NT_ARM_SVE, NT_ARM_SSVE].into_iter().any(|kind| header(kind) >> 96 & 1 != 0);
        if has_scalable_vectors || header(NT_ARM_ZA) as u32 > 16 || header(NT_ARM_GCS) & 1 != 0 {
            return None;
        }
        let mut vectors = [0; 528];
        self.transfer(libc::PTRACE_GETREGSET as _, libc::NT_PRFPREG, &mut vectors).ok()?;
        let mut frame = vec![0; SIGNAL_REGISTERS];
        frame[SIGNAL_STACK_FLAGS] = KEEP_STACK;
        frame.extend((0..=STATE).flat_map(|place| set.get(place).to_le_bytes()));
        frame.resize(SIGNAL_RECORDS, 0);
        frame.extend(VECTOR_RECORD.into_iter().flat_map(u32::to_le_bytes));
        // Here the two control words come before the registers.
        frame.extend(vectors[512..520].iter().chain(&vectors[..512]));
        frame.resize(SIGNAL_FRAME_BYTES, 0);
        Some(frame)
    }

    /// Sets which system call the kernel takes the thread to be in. -1 is none.
    fn set_system_call(&self, number: i32) -> io::Result<()> {
        const NT_ARM_SYSTEM_CALL: i32 = 0x404;
        self.transfer(libc::PTRACE_SETREGSET as _, NT_ARM_SYSTEM_CALL, &mut number.to_le_bytes()).map(drop)
    }
}

std::arch::global_asm!(
    ".pushsection .rodata",
    ".balign 4",
    ".globl farprof_resume_stub, farprof_resume_stub_end",
    "farprof_resume_stub:",
    "svc #0",
    "bic x0, x0, x0, asr #63",
    // The jump needs a register. x17 is the linker's scratch register, so C libraries keep nothing in it.
    "ldp x1, x17, [sp]",
    "add x0, x0, x1",
    "ldp x1, x2, [sp, #24]",
    "ldp x3, x4, [sp, #40]",
    "add sp, sp, #{frame}",
    "ret x17",
    "farprof_resume_stub_end:",
    ".popsection",
    frame = const RESUME_FRAME_BYTES,
);

std::arch::global_asm!(
    ".pushsection .rodata",
    ".balign 4",
    ".globl farprof_errand_stub, farprof_errand_stub_end",
    "farprof_errand_stub:",
    "svc #0; mov x19, x0",
    // The old mask takes the place of the new one.
    "mov x0, #-1; str x0, [x23]",
    "mov x0, #2; mov x1, x23; mov x2, x23; mov x3, #8; mov x8, #{rt_sigprocmask}; svc #0",
    "tbnz x19, #63, 4f",
    "mov x0, x19; mov x1, #0; mov x2, #2; mov x8, #{lseek}; svc #0; cmp x0, x22; b.ne 3f",
    "cbz x20, 2f; mov x0, x19; mov x1, x21; blr x20; b 3f",
    "2: mov x0, #0; mov x1, x22; mov x2, #5; mov x3, #2; mov x4, x19; mov x5, #0",
    "mov x8, #{mmap}; svc #0; tbnz x0, #63, 3f",
    "add x0, x0, x21; sub x1, x22, x21; mov x2, #3; mov x8, #{mprotect}; svc #0",
    "3: mov x0, x19; mov x8, #{close}; svc #0",
    "4: mov x0, #2; mov x1, x23; mov x2, #0; mov x3, #8; mov x8, #{rt_sigprocmask}; svc #0",
    "add x30, sp, #{name_bytes}; ldr x0, [x30, #248]; msr nzcv, x0",
    "ldp x0, x1, [x30], #16; ldp x2, x3, [x30], #16; ldp x4, x5, [x30], #16",
    "ldp x6, x7, [x30], #16; ldp x8, x9, [x30], #16; ldp x10, x11, [x30], #16",
    "ldp x12, x13, [x30], #16; ldp x14, x15, [x30], #16; ldp x16, x17, [x30], #16",
    "ldp x18, x19, [x30], #16; ldp x20, x21, [x30], #16; ldp x22, x23, [x30], #16",
    "ldp x24, x25, [x30], #16; ldp x26, x27, [x30], #16; ldp x28, x29, [x30], #16",
    "ldr x30, [x30]; add sp, sp, #{frame}; ret x17",
    "farprof_errand_stub_end:",
    ".popsection",
    name_bytes = const NAME_BYTES,
    frame = const ERRAND_FRAME_BYTES,
    rt_sigprocmask = const libc::SYS_rt_sigprocmask,
    lseek = const libc::SYS_lseek,
    mmap = const libc::SYS_mmap,
    mprotect = const libc::SYS_mprotect,
    close = const libc::SYS_close,
);
