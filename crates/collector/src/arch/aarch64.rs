//! 64-bit Arm.

use farprof_patch::Sharding;

use super::LegacyCall;

/// Arm's driver takes the flag, and ignores it.
pub const HAS_PRECISE_SAMPLING: bool = false;
/// The DWARF number of the register that holds a Go function's first argument.
pub const GO_FIRST_ARGUMENT: u16 = 0;
/// The same for the address of the running goroutine.
pub const GOROUTINE: u16 = 28;
/// A receive callback of DPDK's that counts polls. None has been written for this architecture.
pub const POLL_CALLBACK: Option<&[u8]> = None;

/// Where the kernel keeps the number of a system call until its end.
pub const SAVED_CALL_NUMBER: &str = "pt_regs.syscallno";
/// A place in the kernel's `pt_regs`, a mask, and what those bits are in a 64-bit program: here, of the processor's state.
pub const NATIVE_MODE: (usize, i64, i64) = (33, 0x10, 0);
/// The place of a leaf function's return address, unless that is on the stack.
pub const LINK_REGISTER: Option<usize> = Some(30);

pub const RELATIVE_RELOCATION: object::elf::RelocationType = object::elf::R_AARCH64_RELATIVE;

pub const LEGACY_CALLS: &[LegacyCall] = &[];

/// The gadget for a program that has yet to start: `svc 0; mov x0, 0; br x17`. A program takes `x0`
/// for a function to run at exit.
pub const START_GADGET: &[u8] = &[0x01, 0, 0, 0xd4, 0, 0, 0x80, 0xd2, 0x20, 0x02, 0x1f, 0xd6];
/// The place, in the kernel's register set, of the register that it jumps through.
pub const START_GADGET_TARGET: usize = 17;

/// The bits of a return address that are not its signature. That takes the bits above the address
/// space, and our stack is at its top.
pub fn code_mask() -> u64 {
    let on_stack = 0_u8;
    u64::MAX >> (&raw const on_stack as u64).leading_zeros()
}

pub fn sharding() -> Sharding {
    Sharding::ByThread
}

/// The trampoline has saved x0, x1, x2 and x30, and passes the hooked function's first argument in x0.
macro_rules! doorbell_code {
    () => {
        "mov w1, 0; b 2f
        .balign 32; mov w1, {exec}; b 2f
        .balign 32; sub w1, w0, {set_seccomp}; cbz w1, 8f; sub w1, w0, {no_new_privs}; cbz w1, 8f; ret
        .balign 32; sub w1, w0, {seccomp}; cbz w1, 8f; sub w1, w0, {prctl}; cbz w1, 8f; ret
        .balign 32
        0: svc 0
        3: ldp x9, x10, [sp, 32]; ldp x5, x8, [sp, 16]; ldr x30, [sp, 48]; ldp x3, x4, [sp], 64; ret
        8: adr x1, 99f; mov w2, 1; str w2, [x1, 4]; ret

        2: stp x3, x4, [sp, -64]!; stp x5, x8, [sp, 16]; stp x9, x10, [sp, 32]; str x30, [sp, 48]
           adr x4, 99f
           ldr w2, [x4, 4]; cbnz w2, 3b
           mov x8, {gettid}; svc 0
           orr w9, w0, w1; mov w10, {patience}
        4: ldaxr w2, [x4]; cbnz w2, 21f; stlxr w2, w9, [x4]; cbnz w2, 4b
           mov x0, x4; mov x1, {wake}; mov x2, 0x7fffffff; mov x8, {futex}; svc 0
        6: ldar w2, [x4]; sub w1, w2, w9; cbnz w1, 23f
           bl 7f; tbz w10, 31, 6b; b 22f
        21: bl 7f; tbz w10, 31, 4b
        22: mov w2, 1; str w2, [x4, 4]
        23: mov x8, {gettid}; b 0b

        7: mov x0, x4; mov x1, 0; adr x3, 9f; mov x8, {futex}; svc 0
           ldr w2, [x4, 4]; cbz w2, 24f; mov w10, 0
        24: add w0, w0, {timed_out}; cbnz w0, 25f; sub w10, w10, {timeout_cost}
        25: sub w10, w10, 1; ret
        .balign 8
        9: .quad 0, {timeout}"
    };
}
pub(crate) use doorbell_code;

/// A sample in the doorbell is not unwound, since its code moves the link register.
pub fn doorbell_pushed_at(_offset: u64) -> Option<u32> {
    None
}
