//! 64-bit RISC-V. `x86_64.rs` says what each item is for.

use core::arch::{asm, naked_asm};

use farprof_unwind::Cursor;

pub const ELF_MACHINE: u8 = 243;
/// Floating-point arguments of double precision are passed in its own registers.
pub const ELF_FLAGS: (u32, u32) = (6, 4);
/// `64` and `JUMP_SLOT`.
pub const POINTER_RELOCATIONS: [u32; 2] = [2, 5];
pub const MUTEX_BYTES: usize = 40;
pub const LARGEST_PAGE: usize = 4 << 10;

#[unsafe(naked)]
pub unsafe extern "C" fn call_on(
    argument: &mut &mut dyn FnMut(),
    function: extern "C" fn(&mut &mut dyn FnMut()),
    top: usize,
) {
    naked_asm!(
        "addi sp, sp, -16; sd ra, 8(sp); sd s0, 0(sp); mv s0, sp",
        "mv sp, a2; jalr a1; mv sp, s0",
        "ld ra, 8(sp); ld s0, 0(sp); addi sp, sp, 16; ret"
    );
}

#[inline(always)]
pub fn here() -> Cursor {
    let (pc, sp, fp): (usize, usize, usize);
    // SAFETY: it only reads registers.
    unsafe {
        asm!("mv a1, sp", "mv a2, s0", "auipc a0, 0", out("a0") pc, out("a1") sp, out("a2") fp);
    }
    Cursor { pc: pc as u64, sp: sp as u64, fp: Some(fp as u64), sp_is_exact: true, interrupted: false }
}

#[inline(always)]
pub fn thread_pointer() -> usize {
    let address;
    // SAFETY: every thread that calls the C library has one.
    unsafe { asm!("mv {0}, tp", out(reg) address, options(nostack, pure, nomem)) };
    address
}

#[inline(always)]
pub fn thread_word_offset() -> usize {
    let offset;
    // SAFETY: this is the initial-exec way to find thread-local data, which a preloaded library may use.
    unsafe {
        asm!(
            "la.tls.ie {0}, farprof_thread",
            out(reg) offset, options(nostack, pure, nomem),
        );
    }
    offset
}

macro_rules! load_weak_symbol {
    ($name:literal, $address:ident) => {
        core::arch::asm!(
            concat!(".weak ", $name),
            concat!("2: auipc {0}, %got_pcrel_hi(", $name, ")"), "ld {0}, %pcrel_lo(2b)({0})",
            out(reg) $address, options(nostack, pure, nomem),
        )
    };
}
pub(crate) use load_weak_symbol;

macro_rules! call_with_argument_list {
    ($function:ident) => {
        core::arch::naked_asm!(
            "addi sp, sp, -64; sd ra, 0(sp); sd a1, 8(sp); sd a2, 16(sp); sd a3, 24(sp); sd a4, 32(sp)",
            "sd a5, 40(sp); sd a6, 48(sp); sd a7, 56(sp); addi a1, sp, 8",
            "call {}",
            "ld ra, 0(sp); addi sp, sp, 64; ret",
            sym $function,
        )
    };
}
pub(crate) use call_with_argument_list;

macro_rules! call_then_return_or_jump {
    ($function:ident) => {
        core::arch::naked_asm!(
            ".cfi_startproc",
            "addi sp, sp, -32", ".cfi_def_cfa_offset 32", "sd ra, 24(sp)", ".cfi_offset ra, -8",
            "sd a0, 0(sp); sd a1, 8(sp); sd a2, 16(sp)",
            "call {}",
            "mv t1, a1; ld t2, 0(sp); ld a1, 8(sp); ld a2, 16(sp); ld ra, 24(sp)", ".cfi_restore ra",
            "addi sp, sp, 32", ".cfi_def_cfa_offset 0",
            "bnez t1, 2f; ret; 2: mv a0, t2; jr t1",
            ".cfi_endproc",
            sym $function,
        )
    };
}
pub(crate) use call_then_return_or_jump;

macro_rules! call_then_jump {
    ($function:ident) => {
        core::arch::naked_asm!(
            "addi sp, sp, -32; sd a0, 0(sp); sd a1, 8(sp); sd a2, 16(sp); sd ra, 24(sp)",
            "call {}",
            "mv t1, a0; ld a0, 0(sp); ld a1, 8(sp); ld a2, 16(sp); ld ra, 24(sp); addi sp, sp, 32; jr t1",
            sym $function,
        )
    };
}
pub(crate) use call_then_jump;

/// The errand's stub puts back the floating-point registers.
macro_rules! call_on_new_stack {
    ($first:ident, $then:ident) => {
        core::arch::naked_asm!(
            "addi sp, sp, -48; sd ra, 0(sp); sd s0, 8(sp); sd s1, 16(sp); sd s2, 24(sp); sd s3, 32(sp)",
            "mv s1, a0; mv s2, a1",
            "li a0, 0; li a1, {bytes}; li a2, 3; li a3, 0x22; li a4, -1; li a5, 0",
            "li a7, {mmap}; ecall; bltz a0, 2f",
            "mv s3, a0; mv s0, sp; add sp, a0, a1",
            "mv a0, s2; call {first}; mv a0, s1; mv a1, s3; call {then}",
            "mv sp, s0; mv a0, s3; li a1, {bytes}; li a7, {munmap}; ecall",
            "2: ld ra, 0(sp); ld s0, 8(sp); ld s1, 16(sp); ld s2, 24(sp); ld s3, 32(sp); addi sp, sp, 48; ret",
            bytes = const farprof_shm::join::STACK_BYTES,
            mmap = const farprof_shm::kernel::MAP_CALL,
            munmap = const linux_raw_sys::general::__NR_munmap,
            first = sym $first,
            then = sym $then,
        )
    };
}
pub(crate) use call_on_new_stack;
