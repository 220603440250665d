//! x86-64.

use std::arch::x86_64::__cpuid_count;

use farprof_patch::Sharding;

use super::{DOORBELL_GADGET, LegacyCall};

pub const HAS_PRECISE_SAMPLING: bool = true;
/// The DWARF number of the register that holds a Go function's first argument.
pub const GO_FIRST_ARGUMENT: u16 = 0;
/// The same for the address of the running goroutine.
pub const GOROUTINE: u16 = 14;

/// A receive callback of DPDK's. Its last argument points to a 32-bit count for each size of burst, after
/// a 64-bit sum of packets.
#[rustfmt::skip]
pub const POLL_CALLBACK: Option<&[u8]> = Some(&[
    0xf3, 0x0f, 0x1e, 0xfa, // endbr64
    0x0f, 0xb7, 0xc1,       // movzwl %cx, %eax
    0xba, farprof_wire::polls::LARGEST_BURST as u8, 0, 0, 0, // mov $LARGEST_BURST, %edx
    0x39, 0xd0,             // cmp %edx, %eax
    0x0f, 0x42, 0xd0,       // cmovb %eax, %edx
    0x41, 0xff, 0x04, 0x91, // incl (%r9,%rdx,4)
    0x49, 0x01, 0x41, 0xf8, // add %rax, -8(%r9)
    0xc3,                   // ret
]);

/// Where the kernel keeps the number of a system call until its end.
pub const SAVED_CALL_NUMBER: &str = "pt_regs.orig_ax";
/// A place in the kernel's `pt_regs`, a mask, and what those bits are in a 64-bit program: here, of the code segment.
pub const NATIVE_MODE: (usize, i64, i64) = (17, 0xffff, 0x33);
/// The place of a leaf function's return address, unless that is on the stack.
pub const LINK_REGISTER: Option<usize> = None;

pub const RELATIVE_RELOCATION: object::elf::RelocationType = object::elf::R_X86_64_RELATIVE;

/// Those that can block.
pub const LEGACY_CALLS: &[LegacyCall] = &[
    LegacyCall { number: libc::SYS_poll, name: "poll", successor: libc::SYS_ppoll },
    LegacyCall { number: libc::SYS_select, name: "select", successor: libc::SYS_pselect6 },
    LegacyCall { number: libc::SYS_epoll_wait, name: "epoll_wait", successor: libc::SYS_epoll_pwait },
    LegacyCall { number: libc::SYS_vfork, name: "vfork", successor: libc::SYS_clone },
    LegacyCall { number: libc::SYS_pause, name: "pause", successor: libc::SYS_rt_sigsuspend },
];

/// The gadget for a program that has yet to start: `syscall; xor %edx, %edx; jmp *%r12`. A program
/// takes `%rdx` for a function to run at exit.
pub const START_GADGET: &[u8] = &[0x0f, 0x05, 0x31, 0xd2, 0x41, 0xff, 0xe4];
/// The place, in the kernel's register set, of the register that it jumps through.
pub const START_GADGET_TARGET: usize = 3;

/// The bits of a return address that are not its signature.
pub fn code_mask() -> u64 {
    u64::MAX
}

pub fn sharding() -> Sharding {
    const RDPID: u32 = 1 << 22;
    let has_rdpid = __cpuid_count(0, 0).eax >= 7 && __cpuid_count(7, 0).ecx & RDPID != 0;
    if has_rdpid { Sharding::ByCpu } else { Sharding::ByThread }
}

macro_rules! doorbell_code {
    () => {
        "push 0; jmp 2f
        .balign 32; push {exec}; jmp 2f
        .balign 32; pushfq; cmp edi, {set_seccomp}; je 8f; cmp edi, {no_new_privs}; je 8f; popfq; ret
        .balign 32; pushfq; cmp edi, {seccomp}; je 8f; cmp edi, {prctl}; je 8f; popfq; ret
        .balign 32
        0: syscall
        3: pop r11; pop r10; pop r9; pop r8; pop rdi; pop rsi; pop rdx; pop rcx; pop rax
           popfq; lea rsp, [rsp + 8]; ret
        8: mov dword ptr [rip + 99f + 4], 1; popfq; ret

        .org FARPROF_DOORBELL + 176
        2: pushfq
           push rax; push rcx; push rdx; push rsi; push rdi; push r8; push r9; push r10; push r11
           lea rdi, [rip + 99f]
           cmp dword ptr [rdi + 4], 0; jne 3b
           mov eax, {gettid}; syscall
           or eax, [rsp + 80]; mov r9d, eax; mov r8d, {patience}
        4: xor eax, eax; lock cmpxchg [rdi], r9d; je 5f
           mov edx, eax; call 7f; jg 4b; jmp 22f
        5: mov esi, {wake}; mov edx, 0x7fffffff; mov eax, {futex}; syscall
        6: cmp [rdi], r9d; jne 23f
           mov edx, r9d; call 7f; jg 6b
        22: mov dword ptr [rdi + 4], 1
        23: mov eax, {gettid}; jmp 0b

        .org FARPROF_DOORBELL + 320
        7: xor esi, esi; lea r10, [rip + 9f]; mov eax, {futex}; syscall
           cmp dword ptr [rdi + 4], 0; je 24f; xor r8d, r8d
        24: cmp eax, -{timed_out}; jne 25f; sub r8d, {timeout_cost}
        25: dec r8d; ret
        .balign 8
        9: .quad 0, {timeout}"
    };
}
pub(crate) use doorbell_code;

/// The bytes that the doorbell's code has pushed, at the offsets where its system calls lie.
pub fn doorbell_pushed_at(offset: u64) -> Option<u32> {
    match offset {
        DOORBELL_GADGET..=130 | 190..320 => Some(88),
        320.. => Some(96),
        _ => None,
    }
}
