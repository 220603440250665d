//! x86-64.

use core::arch::{asm, naked_asm};

use farprof_unwind::Cursor;

/// `e_machine` in an ELF header.
pub const ELF_MACHINE: u8 = 62;
/// A mask for its `e_flags`, and what a program that can load the shim has there.
pub const ELF_FLAGS: (u32, u32) = (0, 0);
/// The relocations that put a symbol's address in a word: `64`, `GLOB_DAT` and `JUMP_SLOT`.
pub const POINTER_RELOCATIONS: [u32; 3] = [1, 6, 7];
/// The size of glibc's `pthread_mutex_t`.
pub const MUTEX_BYTES: usize = 40;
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

/// No two threads have the same one at the same time.
#[inline(always)]
pub fn thread_pointer() -> usize {
    let address;
    // SAFETY: every thread that calls the C library has one.
    unsafe { asm!("mov {0}, qword ptr fs:[0]", out(reg) address, options(nostack, pure, nomem)) };
    address
}

/// How far from there the shim's one word of thread-local data is. Zero if the loader has not placed it.
#[inline(always)]
pub fn thread_word_offset() -> usize {
    let offset;
    // SAFETY: this is the initial-exec way to find thread-local data, which a preloaded library may use.
    unsafe {
        asm!(
            "mov {0}, qword ptr [rip + farprof_thread@GOTTPOFF]",
            out(reg) offset, options(nostack, pure, nomem),
        );
    }
    offset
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

/// The body of a function with two arguments, for a thread that was stopped anywhere. It maps a stack,
/// saves the vector registers there, and calls `$first(second argument)` and `$then(first argument, stack)`.
macro_rules! call_on_new_stack {
    ($first:ident, $then:ident) => {
        core::arch::naked_asm!(
            "push rbp; push rbx; push r12; push r13; push r14; mov r12, rdi; mov r13, rsi",
            "xor edi, edi; mov esi, {bytes}; mov edx, 3; mov r10d, 0x22; mov r8, -1; xor r9d, r9d",
            "mov eax, {mmap}; syscall; test rax, rax; js 6f",
            "mov r14, rax; mov rbp, rsp; lea rsp, [rax + {bytes} - 4096]; cld",
            // Bit 27 says that `xsave` works. The mask has all up to AVX-512, which `memcpy` may use.
            "mov eax, 1; cpuid; mov ebx, ecx; mov eax, 0xff; xor edx, edx",
            "bt ebx, 27; jc 2f; fxsave64 [rsp]; jmp 3f; 2: xsave64 [rsp]",
            "3: mov rdi, r13; call {first}; mov rdi, r12; mov rsi, r14; call {then}",
            "mov eax, 0xff; xor edx, edx",
            "bt ebx, 27; jc 4f; fxrstor64 [rsp]; jmp 5f; 4: xrstor64 [rsp]",
            "5: mov rsp, rbp; mov rdi, r14; mov esi, {bytes}; mov eax, {munmap}; syscall",
            "6: pop r14; pop r13; pop r12; pop rbx; pop rbp; ret",
            bytes = const farprof_shm::join::STACK_BYTES,
            mmap = const linux_raw_sys::general::__NR_mmap,
            munmap = const linux_raw_sys::general::__NR_munmap,
            first = sym $first,
            then = sym $then,
        )
    };
}
pub(crate) use call_on_new_stack;
