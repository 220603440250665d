//! Clocks, in nanoseconds.

use std::ops::Sub;
use std::sync::LazyLock;

use farprof_shm::kernel;
use rustix::time::{ClockId, clock_gettime};

pub use crate::run_clock::RunClock;

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MILLISECOND;

fn nanoseconds(seconds: i64, nanoseconds: i64) -> u64 {
    seconds as u64 * 1_000_000_000 + nanoseconds as u64
}

fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    nanoseconds(time.tv_sec, time.tv_nsec)
}

/// A reading of the kernel's monotonic clock. A plain `u64` is a length of time, or a time since the
/// recording began, which [`RunClock`] converts this to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Monotonic(pub u64);

impl Sub for Monotonic {
    type Output = u64;

    /// The time from `earlier` to this, or zero if it is later.
    #[inline]
    fn sub(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// The kernel's own monotonic clock, which perf records use whatever time namespace we are in.
pub fn monotonic() -> Monotonic {
    static OFFSET: LazyLock<u64> = LazyLock::new(kernel::clock_offset);
    Monotonic(read(ClockId::Monotonic).wrapping_sub(*OFFSET))
}

/// What to take off a process's readings of the monotonic clock, wrapping, to get [`monotonic`]'s.
pub fn offset_of(pid: u32) -> u64 {
    kernel::parse_clock_offset(&std::fs::read(format!("/proc/{pid}/timens_offsets")).unwrap_or_default())
}

/// The reading of Arm's virtual counter, and its ticks a second. `None` on other processors.
pub fn virtual_counter() -> Option<[u64; 2]> {
    #[cfg(target_arch = "aarch64")]
    {
        let (ticks, rate): (u64, u64);
        // SAFETY: Linux lets every program read these two registers.
        unsafe { std::arch::asm!("mrs {}, cntvct_el0", "mrs {}, cntfrq_el0", out(reg) ticks, out(reg) rate) };
        Some([ticks, rate])
    }
    #[cfg(not(target_arch = "aarch64"))]
    None
}

pub fn unix() -> u64 {
    read(ClockId::Realtime)
}

pub fn own_thread_cpu() -> u64 {
    read(ClockId::ThreadCPUTime)
}

/// The CPU time of all the threads that a process has had. It needs no rights, and is `None`
/// once the process has been reaped.
pub fn process_cpu(pid: u32) -> Option<u64> {
    // What `clock_getcpuclockid` computes, without its extra system call.
    const SCHEDULER_CLOCK: i32 = 2;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is valid for writing.
    let status = unsafe { libc::clock_gettime(!(pid as i32) << 3 | SCHEDULER_CLOCK, &mut time) };
    (status == 0 && pid != 0).then(|| nanoseconds(time.tv_sec as _, time.tv_nsec as _))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_namespace_may_be_ahead_or_behind() {
        let offset = |text: &str| kernel::parse_clock_offset(text.as_bytes()) as i64;
        assert_eq!(
            offset("monotonic      100000         7\nboottime            5         0\n"),
            100_000_000_000_007
        );
        assert_eq!(
            offset("monotonic          -2 500000000\nboottime            0         0\n"),
            -1_500_000_000
        );
        assert_eq!(offset(""), 0);
    }
}
