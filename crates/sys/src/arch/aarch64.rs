//! 64-bit Arm.

use std::io;

use crate::ptrace::{RESUME_FRAME_BYTES, Stopped};
use crate::stop::{Stop, SystemCall, has_signal_to_take};
use crate::{memory, procfs};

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

/// The place of the register with this DWARF number.
pub fn place_of(number: u16) -> usize {
    number.into()
}

/// 32-bit Arm is not unwound.
pub fn narrow_place_of(_number: u16) -> Option<usize> {
    None
}

impl Stop {
    pub fn is_in_system_call(&self) -> bool {
        // A call that is to be restarted has had its program counter set back.
        self.is_svc(self.program_counter().wrapping_sub(4)) || self.is_svc(self.program_counter())
    }

    fn is_svc(&self, address: u64) -> bool {
        let mut instruction = [0; 4];
        let _ = memory::read_process(self.thread.tid, address, &mut instruction);
        u32::from_le_bytes(instruction) == SVC
    }

    /// Here the kernel has decided on a restart before the stop, so the call is made anew.
    pub(crate) fn restart_call(&self) -> Option<()> {
        let call = self
            .finished_call(|call| call.result == -i64::from(libc::EINTR) && call.number != libc::SYS_close)?;
        if has_signal_to_take(&self.thread)? {
            return None;
        }
        self.thread.restore_signal_mask().ok()?;
        self.thread.set_registers(SystemCall { pc: call.pc - 4, ..call }.about_to_be_made(self.set)).ok()
    }

    /// Checks that the thread is returning from `call`, and recovers its first argument.
    pub(crate) fn confirm(&self, mut call: SystemCall) -> Option<SystemCall> {
        if !self.is_svc(call.pc.wrapping_sub(4)) || self.may_be_leaving_handler(call.sp) {
            return None;
        }
        // The result has replaced the first argument. /proc shows that while the thread counts as in a call.
        self.thread.set_system_call(call.number as i32).ok()?;
        let shown = procfs::read_text(format!("/proc/{}/syscall", self.thread.tid));
        self.thread.set_system_call(-1).ok()?;
        call.arguments[0] = u64::from_str_radix(shown?.split(' ').nth(1)?.strip_prefix("0x")?, 16).ok()?;
        Some(call)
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
