//! A thread of 32-bit Arm. A 32-bit kernel and a 64-bit one show it in the same way.

use libc::*;

use crate::errand::{Diversion, Errand, NAME_BYTES, sleeps_for_a_time};
use crate::memory::read_process;
use crate::ptrace::{RESUME_FRAME_BYTES, RegisterSet};
use crate::stop::{Stop, SystemCall};

/// Whether this kernel's 32-bit threads are Arm's.
pub const IS_RUN_HERE: bool = cfg!(any(target_arch = "arm", target_arch = "aarch64"));

// Places in `pt_regs`, which starts with r0 to r15.
pub const SP: usize = 13;
const LINK: usize = 14;
pub const PC: usize = 15;
pub const NUMBER: usize = 7;
const STATE: usize = 16;
const FIRST_ARGUMENT: usize = 17;

// Numbers of system calls.
const RESTART: c_long = 0;
const POLL: c_long = 168;
const MEMFD_CREATE: u64 = 385;

// Bits of the state.
const THUMB: u64 = 0x20;
const IN_IT_BLOCK: u64 = 0x0600_fc00;

/// The stubs are numbers, since a 64-bit agent has no assembler for them.
macro_rules! instructions {
    ($($word:expr,)*) => { [$(u32::to_le_bytes($word)),*].as_flattened() };
}

/// [`crate::ptrace::resume_stub`].
#[rustfmt::skip]
pub(crate) const RESUME_STUB: &[u8] = instructions![
    // svc #0; bic r0, r0, r0, asr #31; pop {r1, r2, r3}; add r0, r0, r1
    0xef00_0000, 0xe1c0_0fc0, 0xe8bd_000e, 0xe080_0001,
    // str r2, [sp, #frame - 16]; pop {r1, r2, r3, r4}
    0xe58d_2000 | (RESUME_FRAME_BYTES as u32 - 16), 0xe8bd_001e,
    // add sp, sp, #frame - 32; pop {pc}
    0xe28d_d000 | (RESUME_FRAME_BYTES as u32 - 32), 0xe49d_f004,
];

/// [`crate::errand::stub`]. Its frame has the file's name, a signal mask at 48, the flags at 56, and the registers.
#[rustfmt::skip]
pub(crate) const ERRAND_STUB: &[u8] = instructions![
    // svc #0; mov r8, r0; mvn r0, #0; str r0, [sp, #48]; str r0, [sp, #52]
    0xef00_0000, 0xe1a0_8000, 0xe3e0_0000, 0xe58d_0030, 0xe58d_0034,
    // mov r0, #2; add r1, sp, #48; mov r2, r1; mov r3, #8; mov r7, #rt_sigprocmask
    0xe3a0_0002, 0xe28d_1030, 0xe1a0_2001, 0xe3a0_3008, 0xe3a0_70af,
    // svc #0; cmp r8, #0; blt back
    0xef00_0000, 0xe358_0000, 0xba00_001e,
    // mov r0, r8; mov r1, #0; mov r2, #2; mov r7, #lseek; svc #0
    0xe1a0_0008, 0xe3a0_1000, 0xe3a0_2002, 0xe3a0_7013, 0xef00_0000,
    // cmp r0, r11; bne close
    0xe150_000b, 0x1a00_0014,
    // cmp r9, #0; beq map
    0xe359_0000, 0x0a00_0003,
    // mov r0, r8; mov r1, r10; blx r9; b close
    0xe1a0_0008, 0xe1a0_100a, 0xe12f_ff39, 0xea00_000e,
    // map: mov r0, #0; mov r1, r11; mov r2, #5; mov r3, #2; mov r4, r8
    0xe3a0_0000, 0xe1a0_100b, 0xe3a0_2005, 0xe3a0_3002, 0xe1a0_4008,
    // mov r5, #0; mov r7, #mmap2; svc #0
    0xe3a0_5000, 0xe3a0_70c0, 0xef00_0000,
    // cmn r0, #4096; bhi close
    0xe370_0a01, 0x8a00_0004,
    // add r0, r0, r10; sub r1, r11, r10; mov r2, #3; mov r7, #mprotect; svc #0
    0xe080_000a, 0xe04b_100a, 0xe3a0_2003, 0xe3a0_707d, 0xef00_0000,
    // close: mov r0, r8; mov r7, #close; svc #0
    0xe1a0_0008, 0xe3a0_7006, 0xef00_0000,
    // back: mov r0, #2; add r1, sp, #48; mov r2, #0; mov r3, #8; mov r7, #rt_sigprocmask
    0xe3a0_0002, 0xe28d_1030, 0xe3a0_2000, 0xe3a0_3008, 0xe3a0_70af,
    // svc #0; ldr r0, [sp, #56]; msr APSR_nzcvqg, r0; add sp, sp, #60; pop {r0-r12, lr, pc}
    0xef00_0000, 0xe59d_0038, 0xe12c_f000, 0xe28d_d03c, 0xe8bd_dfff,
];
const _: () = assert!(NAME_BYTES == 48);

/// The calls that can block or be cut short: Arm's number, the name, and the call that does the same on
/// every architecture.
#[rustfmt::skip]
const CALLS: &[(c_long, &str, c_long)] = &[
    (0, "restart_syscall", SYS_restart_syscall), (3, "read", SYS_read), (4, "write", SYS_write), (6, "close", SYS_close),
    (29, "pause", SYS_rt_sigsuspend), (36, "sync", SYS_sync), (55, "fcntl", SYS_fcntl),
    (93, "ftruncate", SYS_ftruncate), (114, "wait4", SYS_wait4), (118, "fsync", SYS_fsync),
    (120, "clone", SYS_clone), (142, "select", SYS_pselect6), (143, "flock", SYS_flock),
    (144, "msync", SYS_msync), (145, "readv", SYS_readv), (146, "writev", SYS_writev),
    (148, "fdatasync", SYS_fdatasync), (162, "nanosleep", SYS_nanosleep), (168, "poll", SYS_ppoll),
    (177, "rt_sigtimedwait", SYS_rt_sigtimedwait), (179, "rt_sigsuspend", SYS_rt_sigsuspend),
    (180, "pread64", SYS_pread64), (181, "pwrite64", SYS_pwrite64), (187, "sendfile", SYS_sendfile),
    (190, "vfork", SYS_clone), (194, "ftruncate64", SYS_ftruncate), (217, "getdents64", SYS_getdents64),
    (221, "fcntl64", SYS_fcntl), (239, "sendfile64", SYS_sendfile), (240, "futex", SYS_futex),
    (245, "io_getevents", SYS_io_getevents), (252, "epoll_wait", SYS_epoll_pwait),
    (265, "clock_nanosleep", SYS_clock_nanosleep), (276, "mq_timedsend", SYS_mq_timedsend),
    (277, "mq_timedreceive", SYS_mq_timedreceive), (280, "waitid", SYS_waitid), (283, "connect", SYS_connect),
    (285, "accept", SYS_accept), (289, "send", SYS_sendto), (290, "sendto", SYS_sendto),
    (291, "recv", SYS_recvfrom), (292, "recvfrom", SYS_recvfrom), (296, "sendmsg", SYS_sendmsg),
    (297, "recvmsg", SYS_recvmsg), (298, "semop", SYS_semop), (301, "msgsnd", SYS_msgsnd),
    (302, "msgrcv", SYS_msgrcv), (312, "semtimedop", SYS_semtimedop), (335, "pselect6", SYS_pselect6),
    (336, "ppoll", SYS_ppoll), (346, "epoll_pwait", SYS_epoll_pwait), (352, "fallocate", SYS_fallocate),
    (361, "preadv", SYS_preadv), (362, "pwritev", SYS_pwritev), (365, "recvmmsg", SYS_recvmmsg),
    (366, "accept4", SYS_accept4), (373, "syncfs", SYS_syncfs), (374, "sendmmsg", SYS_sendmmsg),
    (384, "getrandom", SYS_getrandom), (391, "copy_file_range", SYS_copy_file_range),
    (392, "preadv2", SYS_preadv2), (393, "pwritev2", SYS_pwritev2),
    // With 64-bit times.
    (407, "clock_nanosleep", SYS_clock_nanosleep), (413, "pselect6", SYS_pselect6), (414, "ppoll", SYS_ppoll),
    (417, "recvmmsg", SYS_recvmmsg), (418, "mq_timedsend", SYS_mq_timedsend),
    (419, "mq_timedreceive", SYS_mq_timedreceive), (420, "semtimedop", SYS_semtimedop),
    (421, "rt_sigtimedwait", SYS_rt_sigtimedwait), (422, "futex", SYS_futex), (426, "io_uring_enter", SYS_io_uring_enter),
    (435, "clone3", SYS_clone3), (441, "epoll_pwait2", SYS_epoll_pwait2), (449, "futex_waitv", SYS_futex_waitv),
];

/// The native number for one of a 32-bit thread's calls, if it can block or be cut short.
pub fn common_call(number: c_long) -> Option<c_long> {
    CALLS.iter().find(|call| IS_RUN_HERE && call.0 == number).map(|call| call.2)
}

/// The same, by the name that the kernel's function has after its prefix.
pub fn common_call_named(name: &str) -> Option<c_long> {
    let name = name.trim_end_matches("_time32").trim_end_matches("_time64");
    CALLS.iter().find(|call| IS_RUN_HERE && call.1 == name).map(|call| call.2)
}

/// If a system call's instruction ends at `address`, that address, plus one in Thumb code.
pub fn after_system_call(tid: u32, address: u64) -> Option<u64> {
    let mut bytes = [0; 4];
    read_process(tid, address.wrapping_sub(4), &mut bytes).ok()?;
    match bytes {
        [_, _, 0, 0xdf] => Some(address | 1),
        [0, 0, 0, 0xef] => Some(address),
        _ => None,
    }
}

/// The program counter, plus one in Thumb code.
pub fn resume_address(set: &RegisterSet) -> u64 {
    set.get(PC) | u64::from(set.get(STATE) & THUMB != 0)
}

pub fn is_in_system_call(stop: &Stop) -> bool {
    let pc = resume_address(&stop.set);
    // A call that is to be restarted has had its program counter set back.
    [pc, pc + (4 >> (pc & 1))]
        .into_iter()
        .any(|end| after_system_call(stop.thread.tid, end & !1) == Some(end))
}

/// What the registers mean if the thread is returning from a call.
pub(crate) fn last_call(set: &RegisterSet) -> Option<SystemCall> {
    IS_RUN_HERE.then(|| SystemCall {
        number: common_call(set.get(NUMBER) as c_long).unwrap_or(-1),
        arguments: [FIRST_ARGUMENT, 1, 2, 3, 4].map(|place| set.get(place)),
        result: set.signed(0),
        pc: resume_address(set),
        sp: set.get(SP),
    })
}

/// Checks that the thread is returning from `call`. An interrupt leaves -1 for the first argument.
pub fn confirm(stop: &Stop, call: SystemCall) -> Option<SystemCall> {
    let is_returning = after_system_call(stop.thread.tid, call.pc & !1) == Some(call.pc)
        && stop.set.signed(FIRST_ARGUMENT) != -1
        && stop.set.get(STATE) & IN_IT_BLOCK == 0
        && !stop.has_signal_frame_below(call.sp, PC + 1);
    is_returning.then_some(call)
}

/// It leaves the call's number as it is.
pub(crate) fn about_to_be_made(call: &SystemCall, mut set: RegisterSet) -> RegisterSet {
    call.arguments.into_iter().enumerate().for_each(|(place, argument)| set.set(place, argument));
    set.set(SP, call.sp);
    set.set(PC, call.pc & !1);
    set.set(STATE, set.get(STATE) & !THUMB | if call.pc & 1 == 1 { THUMB } else { 0 });
    set
}

/// Whether an errand would make this call's time start over. The 32-bit kernel goes on to `restart_syscall`
/// with no trace in the registers.
pub fn would_start_over(number: c_long, arguments: &[u64]) -> bool {
    match (number, arguments) {
        (RESTART, _) => true,
        (POLL, [_, _, limit, ..]) => *limit as i32 >= 0,
        _ => common_call(number).is_some_and(|call| sleeps_for_a_time(call, arguments)),
    }
}

/// [`Stop::divert`]. No instruction can put back the state of an IT block.
pub(crate) fn divert(
    stop: &Stop,
    set: RegisterSet,
    stub: u64,
    errand: &Errand,
    has_just_blocked: bool,
) -> Option<Diversion> {
    let (pc, state) = (resume_address(&set), set.get(STATE));
    let end = pc + (4 >> (pc & 1));
    let starts_over = after_system_call(stop.thread.tid, end & !1) == Some(end)
        && would_start_over(set.get(NUMBER) as c_long, &[0, 1, 2, 3].map(|place| set.get(place)));
    if !IS_RUN_HERE || state & IN_IT_BLOCK != 0 || starts_over && !has_just_blocked {
        return None;
    }
    let mut frame = errand.frame([0]);
    let saved = [state].into_iter().chain((0..SP).chain([LINK]).map(|place| set.get(place))).chain([pc]);
    frame.extend(saved.flat_map(|word| (word as u32).to_le_bytes()));
    let sp = set.get(SP).checked_sub(frame.len() as u64).filter(|sp| sp.is_multiple_of(4))?;
    let arguments = [sp, MFD_CLOEXEC.into(), 0, 0, 0];
    let mut registers = about_to_be_made(&SystemCall { number: -1, arguments, result: 0, pc: stub, sp }, set);
    registers.set(NUMBER, MEMFD_CREATE);
    (9..).zip(errand.parameters()).for_each(|(place, value)| registers.set(place, value));
    Some(Diversion { frame, registers })
}
