//! Clocks, in nanoseconds.

use rustix::time::{ClockId, clock_gettime};

fn nanoseconds(seconds: i64, nanoseconds: i64) -> u64 {
    seconds as u64 * 1_000_000_000 + nanoseconds as u64
}

fn read(clock: ClockId) -> u64 {
    let time = clock_gettime(clock);
    nanoseconds(time.tv_sec, time.tv_nsec)
}

pub fn monotonic() -> u64 {
    read(ClockId::Monotonic)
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
    (status == 0 && pid != 0).then(|| nanoseconds(time.tv_sec, time.tv_nsec))
}
