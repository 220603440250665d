//! 32-bit Arm. The shim has no Thumb code. `x86_64.rs` says what each item is for.

use core::arch::{asm, naked_asm};

use farprof_unwind::Cursor;

pub const ELF_MACHINE: u8 = 40;
/// The loader of a soft-float program refuses the shim.
pub const ELF_FLAGS: (u32, u32) = (0x200, 0);
/// `ABS32`, `GLOB_DAT` and `JUMP_SLOT`.
pub const POINTER_RELOCATIONS: [u32; 3] = [2, 21, 22];
pub const MUTEX_BYTES: usize = 24;
pub const LARGEST_PAGE: usize = 4 << 10;

// The unwind tables of the compiler's own functions name it, and the loader must find it. Nothing unwinds through them.
#[cfg(panic = "abort")]
core::arch::global_asm!(
    ".globl rust_eh_personality; .hidden rust_eh_personality; .type rust_eh_personality, %function",
    "rust_eh_personality: udf #0",
);

#[unsafe(naked)]
pub unsafe extern "C" fn call_on(
    argument: &mut &mut dyn FnMut(),
    function: extern "C" fn(&mut &mut dyn FnMut()),
    top: usize,
) {
    naked_asm!("push {{r4, lr}}", "mov r4, sp", "mov sp, r2", "blx r1", "mov sp, r4", "pop {{r4, pc}}");
}

#[inline(always)]
pub fn here() -> Cursor {
    let (pc, sp, fp): (usize, usize, usize);
    // SAFETY: it only reads registers. It claims the link register, so that the function saves that.
    unsafe {
        asm!("mov r1, sp", "mov r2, r7", "sub r0, pc, #8", out("r0") pc, out("r1") sp, out("r2") fp, out("lr") _);
    }
    Cursor { pc: pc as u64, sp: sp as u64, fp: Some(fp as u64), sp_is_exact: true, interrupted: true }
}

#[inline(always)]
pub fn thread_pointer() -> usize {
    let address;
    // SAFETY: every thread that calls the C library has one.
    unsafe { asm!("mrc p15, 0, {0}, c13, c0, 3", out(reg) address, options(nostack, pure, nomem)) };
    address
}

#[inline(always)]
pub fn thread_word_offset() -> usize {
    let offset;
    // SAFETY: this is the initial-exec way to find thread-local data, which a preloaded library may use.
    unsafe {
        asm!(
            "ldr {0}, 3f", "2: ldr {0}, [pc, {0}]", "b 4f",
            "3: .word farprof_thread(GOTTPOFF) + (3b - 2b - 8)", "4:",
            out(reg) offset, options(nostack, pure, nomem),
        );
    }
    offset
}

macro_rules! load_weak_symbol {
    ($name:literal, $address:ident) => {
        core::arch::asm!(
            concat!(".weak ", $name),
            "ldr {0}, 3f", "2: ldr {0}, [pc, {0}]", "b 4f",
            concat!("3: .word ", $name, "(GOT_PREL) + (3b - 2b - 8)"), "4:",
            out(reg) $address, options(nostack, pure, nomem),
        )
    };
}
pub(crate) use load_weak_symbol;

macro_rules! call_with_argument_list {
    ($function:ident) => {
        core::arch::naked_asm!(
            "push {{r0-r3}}", "add r1, sp, #4", "push {{r4, lr}}",
            "bl {}",
            "pop {{r4, lr}}", "add sp, sp, #16", "bx lr",
            sym $function,
        )
    };
}
pub(crate) use call_with_argument_list;

macro_rules! call_then_return_or_jump {
    ($function:ident) => {
        core::arch::naked_asm!(
            ".fnstart",
            ".save {{r0-r3, ip, lr}}", "push {{r0-r3, ip, lr}}",
            // Two words are returned in memory, here over the copies of r3 and ip.
            "mov r2, r1", "mov r1, r0", "add r0, sp, #12",
            "bl {}",
            "pop {{r0-r3, ip, lr}}",
            "cmp ip, #0", "bxne ip", "mov r0, r3", "bx lr",
            ".fnend",
            sym $function,
        )
    };
}
pub(crate) use call_then_return_or_jump;

macro_rules! call_then_jump {
    ($function:ident) => {
        core::arch::naked_asm!(
            "push {{r0-r2, lr}}", "bl {}", "mov ip, r0", "pop {{r0-r2, lr}}", "bx ip",
            sym $function,
        )
    };
}
pub(crate) use call_then_jump;

macro_rules! call_on_new_stack {
    ($first:ident, $then:ident) => {
        core::arch::naked_asm!(
            ".fpu vfpv3-d16",
            "push {{r4-r10, lr}}; mov r8, r0; mov r9, r1",
            "mov r0, #0; mov r1, #{bytes}; mov r2, #3; mov r3, #0x22; mvn r4, #0; mov r5, #0",
            "mov r7, #{mmap}; svc #0; cmn r0, #4096; bhi 2f",
            // A call keeps d8 to d15, and no code that is reached uses those above.
            "mov r10, r0; mov r6, sp; add sp, r0, r1; vmrs r5, fpscr; vpush {{d0-d7}}",
            "mov r0, r9; bl {first}; mov r0, r8; mov r1, r10; bl {then}",
            "vpop {{d0-d7}}; vmsr fpscr, r5; mov sp, r6",
            "mov r0, r10; mov r1, #{bytes}; mov r7, #{munmap}; svc #0",
            "2: pop {{r4-r10, pc}}",
            bytes = const farprof_shm::join::STACK_BYTES,
            mmap = const farprof_shm::kernel::MAP_CALL,
            munmap = const linux_raw_sys::general::__NR_munmap,
            first = sym $first,
            then = sym $then,
        )
    };
}
pub(crate) use call_on_new_stack;
