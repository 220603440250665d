//! x86-64.

use core::arch::{asm, global_asm};

pub const ARGUMENT_REGISTERS: usize = 6;
/// `R_X86_64_GLOB_DAT` and `R_X86_64_JUMP_SLOT`.
pub const IMPORT_RELOCATIONS: [u32; 2] = [6, 7];

global_asm!(
    ".pushsection .text.farprof_hpc_stubs,\"ax\",@progbits",
    ".balign 16",
    ".globl farprof_hpc_stubs",
    ".hidden farprof_hpc_stubs",
    ".type farprof_hpc_stubs,@function",
    "farprof_hpc_stubs:",
    ".cfi_startproc",
    ".rept {stubs}", "lea r11, [rip]", "jmp 2f", ".balign 16", ".endr",
    "2:",
    "push rbp", ".cfi_adjust_cfa_offset 8",
    "push r9", ".cfi_adjust_cfa_offset 8",
    "push r8", ".cfi_adjust_cfa_offset 8",
    "push rcx", ".cfi_adjust_cfa_offset 8",
    "push rdx", ".cfi_adjust_cfa_offset 8",
    "push rsi", ".cfi_adjust_cfa_offset 8",
    "push rdi", ".cfi_adjust_cfa_offset 8",
    "mov rdi, rsp", "mov rsi, r11", "call {handle}", "mov r11, rdx",
    "mov rdi, [rsp]", "mov rsi, [rsp + 8]", "mov rdx, [rsp + 16]",
    "mov rcx, [rsp + 24]", "mov r8, [rsp + 32]", "mov r9, [rsp + 40]",
    "add rsp, 56", ".cfi_adjust_cfa_offset -56",
    "test r11, r11", "jnz 3f", "ret",
    "3: jmp r11",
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
            "mov {0}, qword ptr fs:[0]", "add {0}, qword ptr [rip + farprof_hpc_thread@GOTTPOFF]",
            out(reg) address, options(nostack, pure, nomem),
        );
    }
    address
}
