//! System calls that go through no C library, and so leave the program's `errno` alone.

use core::arch::asm;
use core::time::Duration;

use linux_raw_sys::general::{__NR_futex, __NR_madvise, FUTEX_WAIT, FUTEX_WAKE};

/// `Err` is the error's number.
///
/// # Safety
/// The arguments must be sound for that call.
#[inline]
pub unsafe fn call<const N: usize>(number: u32, given: [usize; N]) -> Result<usize, u32> {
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
    }
    if result.wrapping_neg().wrapping_sub(1) < 4095 { Err(result.wrapping_neg() as u32) } else { Ok(result) }
}

/// # Safety
/// The advice must not take contents that are still needed.
pub unsafe fn advise(start: usize, length: usize, advice: u32) {
    // SAFETY: as the caller says.
    let _ = unsafe { call(__NR_madvise, [start, length, advice as usize]) };
}

/// Sleeps for up to `limit`, if the 32 bits at `word` hold `value`.
pub fn wait<T>(word: &T, value: u32, limit: Duration) {
    let time = [limit.as_secs(), limit.subsec_nanos().into()];
    let arguments = [word as *const T as usize, FUTEX_WAIT as usize, value as usize, time.as_ptr() as usize];
    // SAFETY: the kernel only reads the word and the time.
    let _ = unsafe { call(__NR_futex, arguments) };
}

/// Wakes one thread that waits on `word`.
pub fn wake<T>(word: &T) {
    // SAFETY: it touches no memory.
    let _ = unsafe { call(__NR_futex, [word as *const T as usize, FUTEX_WAKE as usize, 1]) };
}
