//! How soon the kernel runs this thread once it is due.

use std::num::NonZeroU64;

use farprof_log::Logged;

/// The default is 50 µs.
const TIMER_SLACK_NS: u64 = 5_000;
/// The least that the kernel allows.
const SLICE_NS: u64 = 100_000;

/// Asks for exact timers and, from Linux 6.12 on, for short turns that come sooner. It needs no right,
/// and gives no larger share of the CPU. If it is refused, wake-ups are only later.
pub fn hasten() {
    rustix::thread::set_current_timer_slack(NonZeroU64::new(TIMER_SLACK_NS)).ok_or_log("set the timer slack");
    let size = size_of::<libc::sched_attr>() as u32;
    // SAFETY: a zeroed `sched_attr` is valid, and each call uses at most `size` bytes of it.
    unsafe {
        let mut attr: libc::sched_attr = std::mem::zeroed();
        let is_read = libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attr, size, 0) == 0;
        if is_read && attr.sched_policy == libc::SCHED_OTHER as u32 {
            attr.sched_runtime = SLICE_NS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attr, 0);
        }
    }
}
