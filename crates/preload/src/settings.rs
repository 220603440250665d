//! The functions by which a program restricts itself, or starts and names threads. Each passes the call on.
//!
//! `prctl` and `syscall` take any number of arguments in C, which on these architectures changes nothing.

use core::ffi::{c_char, c_int};
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::errno::{EAGAIN, ENOSYS};
use linux_raw_sys::general::*;
use linux_raw_sys::prctl::PR_SET_NAME;

use crate::next::next_functions;
use crate::seccomp::Request;
use crate::{exec, limits, os, process, thread};

next_functions! {
    fn prctl(option: usize, a: usize, b: usize, c: usize, d: usize) -> c_int;
    fn syscall(number: usize, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> isize;
    fn unshare(flags: u32) -> c_int;
    fn setns(file: c_int, kind: u32) -> c_int;
    fn mlockall(flags: u32) -> c_int;
    fn setrlimit(resource: u32, new: usize) -> c_int;
    fn prlimit(pid: c_int, resource: u32, new: usize, old: usize) -> c_int;
    fn setrlimit64(resource: u32, new: usize) -> c_int;
    fn prlimit64(pid: c_int, resource: u32, new: usize, old: usize) -> c_int;
    fn sched_setscheduler(pid: c_int, policy: u32, parameters: usize) -> c_int;
    fn pthread_setschedparam(thread: usize, policy: u32, parameters: usize) -> c_int;
    fn pthread_create(thread: usize, attributes: usize, start: usize, argument: usize) -> c_int;
    fn pthread_setname_np(thread: usize, name: *const c_char) -> c_int;
}

/// Makes a system call of the program's by `call`, and does what it means for the shim.
#[cold]
fn observe(number: u32, arguments: [usize; 6], call: &dyn Fn([usize; 6]) -> isize) -> isize {
    if let Some(request) = Request::of(number, arguments) {
        return request.make(|| call(arguments));
    }
    let replace = |index: usize, value: usize| {
        let mut changed = arguments;
        changed[index] = value;
        call(changed)
    };
    let [first, second, third, fourth, ..] = arguments;
    #[allow(non_upper_case_globals)]
    // SAFETY: the program's own arguments. The kernel has read a name that it has accepted.
    unsafe {
        match number {
            __NR_mlockall => {
                limits::lock_all(first as u32, |flags| replace(0, flags as usize) as c_int) as isize
            }
            __NR_execve => exec::start_at(AT_FDCWD, first as _, third as _, |list| replace(2, list as usize)),
            __NR_execveat => {
                exec::start_at(first as _, second as _, fourth as _, |list| replace(3, list as usize))
            }
            _ => {
                let result = call(arguments);
                match number {
                    _ if result != 0 => {}
                    __NR_unshare | __NR_setns => process::MAY_CHANGE_NAMESPACE.store(true, Relaxed),
                    __NR_sched_setscheduler | __NR_sched_setattr => farprof_shm::expect_real_time(),
                    __NR_setrlimit => limits::after_change(first as u32),
                    __NR_prlimit64 if third != 0 => limits::after_change(second as u32),
                    __NR_prctl if first as u32 == PR_SET_NAME => rename(second as _),
                    _ => {}
                }
                result
            }
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn syscall(
    number: usize,
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    const OBSERVED: [u32; 11] = [
        __NR_prctl,
        __NR_seccomp,
        __NR_mlockall,
        __NR_setrlimit,
        __NR_prlimit64,
        __NR_execve,
        __NR_execveat,
        __NR_unshare,
        __NR_setns,
        __NR_sched_setscheduler,
        __NR_sched_setattr,
    ];
    // SAFETY: the program's own arguments.
    let call = move |[a, b, c, d, e, f]: [usize; 6]| unsafe { real::syscall(number, a, b, c, d, e, f) };
    if OBSERVED.contains(&(number as u32)) {
        return observe(number as u32, [a, b, c, d, e, f], &call);
    }
    call([a, b, c, d, e, f])
}

#[unsafe(no_mangle)]
unsafe extern "C" fn prctl(option: usize, a: usize, b: usize, c: usize, d: usize) -> c_int {
    // SAFETY: the program's own arguments.
    let call = |[option, a, b, c, d, _]: [usize; 6]| unsafe { real::prctl(option, a, b, c, d) as isize };
    observe(__NR_prctl, [option, a, b, c, d, 0], &call) as c_int
}

/// glibc's name for it in a 32-bit program with 64-bit times.
#[cfg(target_pointer_width = "32")]
#[unsafe(no_mangle)]
unsafe extern "C" fn __prctl_time64(option: usize, a: usize, b: usize, c: usize, d: usize) -> c_int {
    // SAFETY: it is the same function.
    unsafe { prctl(option, a, b, c, d) }
}

fn note_policy(policy: u32) {
    if matches!(policy & !SCHED_RESET_ON_FORK, SCHED_FIFO | SCHED_RR) {
        farprof_shm::expect_real_time();
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sched_setscheduler(pid: c_int, policy: u32, parameters: usize) -> c_int {
    note_policy(policy);
    // SAFETY: the program's own arguments.
    unsafe { real::sched_setscheduler(pid, policy, parameters) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_setschedparam(thread: usize, policy: u32, parameters: usize) -> c_int {
    note_policy(policy);
    // SAFETY: the program's own arguments. Every C library has it, even without libpthread.
    unsafe { real::pthread_setschedparam(thread, policy, parameters) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn mlockall(flags: u32) -> c_int {
    // SAFETY: it takes no pointer.
    limits::lock_all(flags, |flags| unsafe { real::mlockall(flags) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn unshare(flags: u32) -> c_int {
    process::MAY_CHANGE_NAMESPACE.store(true, Relaxed);
    // SAFETY: it takes no pointer.
    unsafe { real::unshare(flags) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn setns(file: c_int, kind: u32) -> c_int {
    process::MAY_CHANGE_NAMESPACE.store(true, Relaxed);
    // SAFETY: it takes no pointer.
    unsafe { real::setns(file, kind) }
}

/// Exports functions that set a limit, if their argument `new` is not null.
macro_rules! limiters {
    ($($name:ident($($argument:ident: $type:ty),*) sets $resource:ident to $new:ident;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: the program's own arguments.
            let status = unsafe { real::$name($($argument),*) };
            if status == 0 && $new != 0 {
                limits::after_change($resource);
            }
            status
        }
    )*};
}

limiters! {
    setrlimit(resource: u32, new: usize) sets resource to new;
    prlimit(pid: c_int, resource: u32, new: usize, old: usize) sets resource to new;
    setrlimit64(resource: u32, new: usize) sets resource to new;
    prlimit64(pid: c_int, resource: u32, new: usize, old: usize) sets resource to new;
}

/// The C library maps a stack by a way that the shim does not see.
#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: usize,
    attributes: usize,
    start: usize,
    argument: usize,
) -> c_int {
    if !real::pthread_create::NEXT.exists() {
        return ENOSYS as c_int;
    }
    // SAFETY: the program's own arguments.
    let create = || unsafe { real::pthread_create(thread, attributes, start, argument) };
    match create() {
        status if status == EAGAIN as c_int && limits::make_room_for(1) => create(),
        status => status,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_setname_np(named: usize, name: *const c_char) -> c_int {
    if !real::pthread_setname_np::NEXT.exists() {
        return ENOSYS as c_int;
    }
    // SAFETY: the program's own arguments.
    unsafe {
        let status = real::pthread_setname_np(named, name);
        if status == 0 && named == os::pthread_self() {
            rename(name);
        }
        status
    }
}

/// # Safety
/// The kernel has taken `name` as the thread's: it has 15 bytes, or ends with a zero.
unsafe fn rename(name: *const c_char) {
    // SAFETY: as the caller says.
    let bytes = (0..15).map(|index| unsafe { *name.cast::<u8>().add(index) }).take_while(|byte| *byte != 0);
    let mut words = [0; 2];
    bytes.enumerate().for_each(|(index, byte)| words[index / 8] |= u64::from(byte) << (8 * (index % 8)));
    thread::rename(words);
}
