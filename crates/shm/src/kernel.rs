//! System calls that go through no C library, and so leave the program's `errno` alone.

use core::arch::asm;
use core::ops::Range;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;
use core::time::Duration;

use linux_raw_sys::errno::{EFAULT, EINVAL, ESRCH};
use linux_raw_sys::general::*;

/// `mmap`. Only for an offset of zero, since its unit differs.
#[cfg(target_pointer_width = "64")]
pub const MAP_CALL: u32 = __NR_mmap;
#[cfg(target_pointer_width = "32")]
pub const MAP_CALL: u32 = __NR_mmap2;

/// Makes or refuses a system call. Its contract is that of [`call`].
pub type Gate = unsafe fn(u32, [usize; 6]) -> Result<usize, u32>;

static GATE: AtomicPtr<()> = AtomicPtr::new(core::ptr::null_mut());

/// Sends every later [`call`] through `gate`.
pub fn set_gate(gate: Gate) {
    GATE.store(gate as *mut (), Relaxed);
}

/// `Err` is the error's number.
///
/// # Safety
/// The arguments must be sound for that call.
#[inline]
pub unsafe fn call<const N: usize>(number: u32, given: [usize; N]) -> Result<usize, u32> {
    let arguments = core::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    // SAFETY: the pointer is null or a gate, and the caller answers for the rest.
    unsafe {
        match core::mem::transmute::<*mut (), Option<Gate>>(GATE.load(Relaxed)) {
            Some(gate) => gate(number, arguments),
            None => call_ungated(number, arguments),
        }
    }
}

/// # Safety
/// As for [`call`].
#[inline]
pub unsafe fn call_ungated<const N: usize>(number: u32, given: [usize; N]) -> Result<usize, u32> {
    let [a, b, c, d, e, f] = core::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
    let result: usize;
    // SAFETY: this is the kernel's calling convention, and the caller answers for the rest.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "syscall", inlateout("rax") number as usize => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _, options(nostack),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "svc 0", in("x8") number as usize, inlateout("x0") a => result,
            in("x1") b, in("x2") c, in("x3") d, in("x4") e, in("x5") f, options(nostack),
        );
        #[cfg(target_arch = "arm")]
        asm!(
            "svc 0", in("r7") number, inlateout("r0") a => result,
            in("r1") b, in("r2") c, in("r3") d, in("r4") e, in("r5") f, options(nostack),
        );
        #[cfg(target_arch = "riscv64")]
        asm!(
            "ecall", in("a7") number as usize, inlateout("a0") a => result,
            in("a1") b, in("a2") c, in("a3") d, in("a4") e, in("a5") f, options(nostack),
        );
    }
    if result.wrapping_neg().wrapping_sub(1) < 4095 { Err(result.wrapping_neg() as u32) } else { Ok(result) }
}

/// # Safety
/// The advice must not take contents that are still needed.
pub unsafe fn advise(start: usize, length: usize, advice: u32) {
    // SAFETY: as the caller says.
    let _ = unsafe { call(__NR_madvise, [start, length, advice as usize]) };
}

/// # Safety
/// Nothing may use that memory again.
pub unsafe fn unmap(range: Range<usize>) {
    // SAFETY: as the caller says.
    let _ = unsafe { call(__NR_munmap, [range.start, range.len()]) };
}

/// Sleeps for up to `limit`, if the 32 bits at `word` hold `value`.
pub fn wait<T>(word: &T, value: u32, limit: Duration) {
    let time = [limit.as_secs() as usize, limit.subsec_nanos() as usize];
    let arguments = [word as *const T as usize, FUTEX_WAIT as usize, value as usize, time.as_ptr() as usize];
    // SAFETY: the kernel only reads the word and the time.
    let _ = unsafe { call(__NR_futex, arguments) };
}

/// Wakes the threads that wait on `word`.
pub fn wake<T>(word: &T) {
    // SAFETY: it touches no memory.
    let _ = unsafe { call(__NR_futex, [word as *const T as usize, FUTEX_WAKE as usize, i32::MAX as usize]) };
}

/// Memory that is all zeros, and costs nothing until it is touched.
pub fn reserve(bytes: usize) -> Option<usize> {
    let (protection, flags) = (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE);
    // SAFETY: the kernel picks a free place.
    unsafe { call(MAP_CALL, [0, bytes, protection as usize, flags as usize, usize::MAX]) }.ok()
}

/// In nanoseconds. This one goes through the C library, which can read it without a system call.
#[inline]
pub fn monotonic() -> u64 {
    unsafe extern "C" {
        fn clock_gettime(clock: u32, time: *mut [usize; 2]) -> core::ffi::c_int;
    }
    let mut time = [0; 2];
    // SAFETY: that is the layout of a `timespec`. On 32-bit systems, the one with 64-bit times has another function.
    unsafe { clock_gettime(CLOCK_MONOTONIC, &mut time) };
    (time[0] as u64).wrapping_mul(1_000_000_000).wrapping_add(time[1] as u64)
}

/// How far a time namespace sets this process's monotonic clock ahead of the kernel's own, in
/// nanoseconds. One that is behind wraps around.
pub fn clock_offset() -> u64 {
    let (path, mut text) = (c"/proc/self/timens_offsets", [0_u8; 64]);
    // SAFETY: the path ends with a zero, `text` is valid for its length, and the descriptor is ours.
    unsafe {
        let opening = [AT_FDCWD as usize, path.as_ptr() as usize, (O_RDONLY | O_CLOEXEC) as usize];
        let Ok(file) = call(__NR_openat, opening) else { return 0 };
        let _ = call(__NR_read, [file, text.as_mut_ptr() as usize, text.len()]);
        let _ = call(__NR_close, [file]);
    }
    parse_clock_offset(&text)
}

/// From the text of a `timens_offsets` file. Its first line has the monotonic clock's name, then
/// seconds with a sign, then nanoseconds to add to those.
pub fn parse_clock_offset(text: &[u8]) -> u64 {
    let mut numbers =
        text.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).skip(1).map(|word| {
            let digits = word.iter().filter(|byte| byte.is_ascii_digit());
            let size =
                digits.fold(0_u64, |sum, digit| sum.wrapping_mul(10).wrapping_add(u64::from(digit - b'0')));
            if word.first() == Some(&b'-') { size.wrapping_neg() } else { size }
        });
    numbers.next().unwrap_or(0).wrapping_mul(1_000_000_000).wrapping_add(numbers.next().unwrap_or(0))
}

pub fn pid() -> u32 {
    // SAFETY: it takes no arguments.
    unsafe { call(__NR_getpid, []) }.unwrap_or(0) as u32
}

/// Whether the address can be read. `None` if a seccomp filter forbids asking.
///
/// The kernel reads the new mask before it finds that the request makes no sense.
pub fn is_readable(address: u64) -> Option<bool> {
    if address < 4096 {
        return Some(false);
    }
    // SAFETY: with that first argument it changes nothing.
    match unsafe { call(__NR_rt_sigprocmask, [usize::MAX, address as usize & !7, 0, 8]) } {
        Err(EINVAL) => Some(true),
        Err(EFAULT) => Some(false),
        _ => None,
    }
}

pub fn tid() -> u32 {
    // SAFETY: it takes no arguments.
    unsafe { call(__NR_gettid, []) }.unwrap_or(0) as u32
}

/// Whether the calling thread runs before all ordinary ones, such as the collector's.
pub fn is_real_time() -> bool {
    // SAFETY: it takes no pointer.
    let policy = unsafe { call(__NR_sched_getscheduler, [0]) };
    policy.is_ok_and(|policy| {
        matches!(policy as u32 & !SCHED_RESET_ON_FORK, SCHED_FIFO | SCHED_RR | SCHED_DEADLINE)
    })
}

pub fn has_ended(pid: u32, tid: u32) -> bool {
    // SAFETY: signal 0 is not sent.
    unsafe { call(__NR_tgkill, [pid as usize, tid as usize, 0]) == Err(ESRCH) }
}

/// The inode of this process's pid namespace, or zero.
pub fn pid_namespace() -> u64 {
    let (path, mut link) = (c"/proc/self/ns/pid", [0_u8; 32]);
    let arguments = [AT_FDCWD as usize, path.as_ptr() as usize, link.as_mut_ptr() as usize, link.len()];
    // SAFETY: `link` is valid for its length.
    let _ = unsafe { call(__NR_readlinkat, arguments) };
    link.iter().filter(|byte| byte.is_ascii_digit()).fold(0, |sum, digit| sum * 10 + u64::from(digit - b'0'))
}

pub fn die(words: &[u8]) -> ! {
    loop {
        // SAFETY: `words` is valid for its length.
        let _ = unsafe {
            (call(__NR_write, [2, words.as_ptr() as usize, words.len()]), call(__NR_exit_group, [127]))
        };
    }
}
