//! x86-64.

use core::arch::{asm, naked_asm};

use farprof_unwind::Cursor;

/// `e_machine` in an ELF header.
pub const ELF_MACHINE: u8 = 62;
/// `arch` in `seccomp_data`.
pub const AUDIT_ARCH: u32 = 0xc000_003e;
/// The largest page size that a kernel can be built for.
pub const LARGEST_PAGE: usize = 4 << 10;

/// Calls `function(argument)` with the stack pointer at `top`.
#[unsafe(naked)]
pub unsafe extern "C" fn call_on(
    argument: &mut &mut dyn FnMut(),
    function: extern "C" fn(&mut &mut dyn FnMut()),
    top: usize,
) {
    naked_asm!("push rbp", "mov rbp, rsp", "mov rsp, rdx", "call rsi", "leave", "ret");
}

/// The registers with which a walk of the caller's stack starts.
#[inline(always)]
pub fn here() -> Cursor {
    let (pc, sp, fp);
    // SAFETY: it only reads registers.
    unsafe {
        asm!("mov rsi, rsp", "mov rdx, rbp", "lea rax, [rip]", out("rax") pc, out("rsi") sp, out("rdx") fp);
    }
    Cursor { pc, sp, fp: Some(fp), sp_is_exact: true, interrupted: false }
}

/// The address of the shim's one word of thread-local data.
#[inline(always)]
pub fn thread_word() -> *mut usize {
    let address;
    // SAFETY: this is the initial-exec way to find thread-local data, which a preloaded library may use.
    unsafe {
        asm!(
            "mov {0}, qword ptr fs:[0]", "add {0}, qword ptr [rip + farprof_thread@GOTTPOFF]",
            out(reg) address, options(nostack, pure, nomem),
        );
    }
    address
}

/// Reads a weak symbol's entry in the global offset table into `$address`.
macro_rules! load_weak_symbol {
    ($name:literal, $address:ident) => {
        core::arch::asm!(
            concat!(".weak ", $name), concat!("mov {0}, qword ptr [rip + ", $name, "@GOTPCREL]"),
            out(reg) $address, options(nostack, pure, nomem),
        )
    };
}
pub(crate) use load_weak_symbol;

/// The body of a variadic function. It stores the argument registers after the first just below the
/// arguments on the stack, and calls `$function(first, list)`.
macro_rules! call_with_argument_list {
    ($function:ident) => {
        core::arch::naked_asm!(
            "pop r11", "push r9", "push r8", "push rcx", "push rdx", "push rsi", "mov rsi, rsp", "push r11",
            "call {}",
            "pop r11", "add rsp, 40", "push r11", "ret",
            sym $function,
        )
    };
}
pub(crate) use call_with_argument_list;

/// The body of a function with three arguments. `$function` returns a result and an address. If the
/// address is null it returns the result, and otherwise it jumps there with its own arguments.
macro_rules! call_then_return_or_jump {
    ($function:ident) => {
        core::arch::naked_asm!(
            ".cfi_startproc",
            "push rdi", ".cfi_adjust_cfa_offset 8",
            "push rsi", ".cfi_adjust_cfa_offset 8",
            "push rdx", ".cfi_adjust_cfa_offset 8",
            "call {}",
            "mov rcx, rdx",
            "pop rdx", ".cfi_adjust_cfa_offset -8",
            "pop rsi", ".cfi_adjust_cfa_offset -8",
            "pop rdi", ".cfi_adjust_cfa_offset -8",
            "test rcx, rcx", "jnz 2f", "ret", "2: jmp rcx",
            ".cfi_endproc",
            sym $function,
        )
    };
}
pub(crate) use call_then_return_or_jump;

/// The body of a function with three arguments. It jumps with them to the address that `$function` returns.
macro_rules! call_then_jump {
    ($function:ident) => {
        core::arch::naked_asm!(
            "push rdi", "push rsi", "push rdx", "call {}", "pop rdx", "pop rsi", "pop rdi", "jmp rax",
            sym $function,
        )
    };
}
pub(crate) use call_then_jump;
