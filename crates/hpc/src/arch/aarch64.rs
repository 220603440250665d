//! 64-bit Arm.

use core::arch::{asm, global_asm};

pub const ARGUMENT_REGISTERS: usize = 8;
/// `R_AARCH64_GLOB_DAT` and `R_AARCH64_JUMP_SLOT`.
pub const IMPORT_RELOCATIONS: [u32; 2] = [1025, 1026];

global_asm!(
    ".pushsection .text.farprof_hpc_stubs,\"ax\",%progbits",
    ".balign 16",
    ".globl farprof_hpc_stubs",
    ".hidden farprof_hpc_stubs",
    ".type farprof_hpc_stubs,%function",
    "farprof_hpc_stubs:",
    ".cfi_startproc",
    ".rept {stubs}", "adr x17, .", "b 2f", ".balign 16", ".endr",
    "2:",
    "stp x0, x1, [sp, #-80]!", ".cfi_def_cfa_offset 80",
    "stp x2, x3, [sp, #16]", "stp x4, x5, [sp, #32]", "stp x6, x7, [sp, #48]",
    "stp x29, x30, [sp, #64]", ".cfi_offset x30, -8",
    "mov x0, sp", "mov x1, x17", "bl {handle}", "mov x16, x1",
    "ldr x30, [sp, #72]", ".cfi_restore x30",
    "cbz x16, 3f",
    "ldp x0, x1, [sp]", "ldp x2, x3, [sp, #16]", "ldp x4, x5, [sp, #32]", "ldp x6, x7, [sp, #48]",
    "3: add sp, sp, #80", ".cfi_def_cfa_offset 0",
    "cbnz x16, 4f", "ret",
    "4: br x16",
    ".cfi_endproc",
    ".size farprof_hpc_stubs, . - farprof_hpc_stubs",
    ".popsection",
    stubs = const super::STUBS,
    handle = sym crate::hooks::handle,
);

/// The address of the library's thread-local data.
#[inline(always)]
pub fn thread_data() -> usize {
    let address;
    // SAFETY: this is the initial-exec way to find thread-local data, which a preloaded library may use.
    unsafe {
        asm!(
            "adrp {0}, :gottprel:farprof_hpc_thread", "ldr {0}, [{0}, :gottprel_lo12:farprof_hpc_thread]",
            "mrs {1}, tpidr_el0", "add {0}, {0}, {1}",
            out(reg) address, out(reg) _, options(nostack, pure, nomem),
        );
    }
    address
}
