//! 64-bit Arm.

use core::arch::{asm, naked_asm};

use farprof_unwind::Cursor;

/// `e_machine` in an ELF header.
pub const ELF_MACHINE: u8 = 183;
/// A mask for its `e_flags`, and what a program that can load the shim has there.
pub const ELF_FLAGS: (u32, u32) = (0, 0);
/// The relocations that put a symbol's address in a word: `ABS64`, `GLOB_DAT` and `JUMP_SLOT`.
pub const POINTER_RELOCATIONS: [u32; 3] = [257, 1025, 1026];
/// The size of glibc's `pthread_mutex_t`.
pub const MUTEX_BYTES: usize = 48;
/// The largest page size that a kernel can be built for.
pub const LARGEST_PAGE: usize = 64 << 10;

/// Calls `function(argument)` with the stack pointer at `top`.
#[unsafe(naked)]
pub unsafe extern "C" fn call_on(
    argument: &mut &mut dyn FnMut(),
    function: extern "C" fn(&mut &mut dyn FnMut()),
    top: usize,
) {
    naked_asm!(
        "stp x29, x30, [sp, #-16]!",
        "mov x29, sp",
        "mov sp, x2",
        "blr x1",
        "mov sp, x29",
        "ldp x29, x30, [sp], #16",
        "ret"
    );
}

/// The registers with which a walk of the caller's stack starts.
#[inline(always)]
pub fn here() -> Cursor {
    let (pc, sp, fp);
    // SAFETY: it only reads registers.
    unsafe {
        asm!("mov x1, sp", "mov x2, x29", "adr x0, .", out("x0") pc, out("x1") sp, out("x2") fp);
    }
    Cursor { pc, sp, fp: Some(fp), sp_is_exact: true, interrupted: false }
}

/// No two threads have the same one at the same time.
#[inline(always)]
pub fn thread_pointer() -> usize {
    let address;
    // SAFETY: every thread that calls the C library has one.
    unsafe { asm!("mrs {0}, tpidr_el0", out(reg) address, options(nostack, pure, nomem)) };
    address
}

/// How far from there the shim's one word of thread-local data is. Zero if the loader has not placed it.
#[inline(always)]
pub fn thread_word_offset() -> usize {
    let offset;
    // SAFETY: this is the initial-exec way to find thread-local data, which a preloaded library may use.
    unsafe {
        asm!(
            "adrp {0}, :gottprel:farprof_thread", "ldr {0}, [{0}, :gottprel_lo12:farprof_thread]",
            out(reg) offset, options(nostack, pure, nomem),
        );
    }
    offset
}

/// Reads a weak symbol's entry in the global offset table into `$address`.
macro_rules! load_weak_symbol {
    ($name:literal, $address:ident) => {
        core::arch::asm!(
            concat!(".weak ", $name), concat!("adrp {0}, :got:", $name),
            concat!("ldr {0}, [{0}, :got_lo12:", $name, "]"),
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
            "stp x29, x30, [sp, #-80]!", "str x1, [sp, #24]", "stp x2, x3, [sp, #32]",
            "stp x4, x5, [sp, #48]", "stp x6, x7, [sp, #64]", "add x1, sp, #24",
            "bl {}",
            "ldp x29, x30, [sp], #80", "ret",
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
            "stp x0, x30, [sp, #-32]!", ".cfi_def_cfa_offset 32", ".cfi_offset x30, -24",
            "stp x1, x2, [sp, #16]",
            "bl {}",
            "mov x16, x1",
            "ldp x1, x2, [sp, #16]",
            "ldp x3, x30, [sp], #32", ".cfi_def_cfa_offset 0", ".cfi_restore x30",
            "cbnz x16, 2f", "ret", "2: mov x0, x3", "br x16",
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
            "stp x0, x30, [sp, #-32]!", "stp x1, x2, [sp, #16]",
            "bl {}",
            "mov x16, x0", "ldp x1, x2, [sp, #16]", "ldp x0, x30, [sp], #32", "br x16",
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
            "stp x29, x30, [sp, #-48]!; stp x19, x20, [sp, #16]; stp x21, x22, [sp, #32]",
            "mov x19, x0; mov x20, x1",
            "mov x0, #0; mov x1, #{bytes}; mov x2, #3; mov x3, #0x22; mov x4, #-1; mov x5, #0",
            "mov x8, #{mmap}; svc #0; tbnz x0, #63, 2f",
            "mov x21, x0; mov x29, sp; add x0, x0, x1; sub sp, x0, #512; mrs x22, fpsr; mov x0, sp",
            "st1 {{v0.2d-v3.2d}}, [x0], #64; st1 {{v4.2d-v7.2d}}, [x0], #64",
            "st1 {{v8.2d-v11.2d}}, [x0], #64; st1 {{v12.2d-v15.2d}}, [x0], #64",
            "st1 {{v16.2d-v19.2d}}, [x0], #64; st1 {{v20.2d-v23.2d}}, [x0], #64",
            "st1 {{v24.2d-v27.2d}}, [x0], #64; st1 {{v28.2d-v31.2d}}, [x0], #64",
            "mov x0, x20; bl {first}; mov x0, x19; mov x1, x21; bl {then}",
            "msr fpsr, x22; mov x0, sp",
            "ld1 {{v0.2d-v3.2d}}, [x0], #64; ld1 {{v4.2d-v7.2d}}, [x0], #64",
            "ld1 {{v8.2d-v11.2d}}, [x0], #64; ld1 {{v12.2d-v15.2d}}, [x0], #64",
            "ld1 {{v16.2d-v19.2d}}, [x0], #64; ld1 {{v20.2d-v23.2d}}, [x0], #64",
            "ld1 {{v24.2d-v27.2d}}, [x0], #64; ld1 {{v28.2d-v31.2d}}, [x0], #64",
            "mov sp, x29; mov x0, x21; mov x1, #{bytes}; mov x8, #{munmap}; svc #0",
            "2: ldp x21, x22, [sp, #32]; ldp x19, x20, [sp, #16]; ldp x29, x30, [sp], #48; ret",
            bytes = const farprof_shm::join::STACK_BYTES,
            mmap = const linux_raw_sys::general::__NR_mmap,
            munmap = const linux_raw_sys::general::__NR_munmap,
            first = sym $first,
            then = sym $then,
        )
    };
}
pub(crate) use call_on_new_stack;
