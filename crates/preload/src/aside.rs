//! Stops recording in a process where the shim cannot go on safely, and gives its memory back.
//!
//! Invariant: the shim's large mappings are used only inside [`visit`], or by a thread that has marked
//! its record as busy. Both check first that the shim has not stepped aside.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::time::Duration;

use farprof_shm::heap::Aside;
use farprof_shm::kernel;

use crate::{footprint, joined, process, seccomp, thread};

/// A thread that stays in the shim for longer than this many milliseconds is stopped.
const MAX_NAPS: usize = 3000;
const NAP: Duration = Duration::from_millis(1);

static IS_ASIDE: AtomicBool = AtomicBool::new(false);
static VISITORS: AtomicU32 = AtomicU32::new(0);
static IS_RELEASING: AtomicBool = AtomicBool::new(false);
static IS_RELEASED: AtomicBool = AtomicBool::new(false);

#[inline(always)]
pub fn is_aside() -> bool {
    IS_ASIDE.load(SeqCst)
}

/// For a shim that joins and leaves.
pub fn set(is_aside: bool) {
    IS_ASIDE.store(is_aside, SeqCst);
}

pub fn is_anyone_inside() -> bool {
    VISITORS.load(SeqCst) != 0 || thread::is_any_busy()
}

/// Runs `work` unless the shim has stepped aside.
pub fn visit<T>(work: impl FnOnce() -> T) -> Option<T> {
    VISITORS.fetch_add(1, SeqCst);
    let result = (!is_aside()).then(work);
    VISITORS.fetch_sub(1, SeqCst);
    result
}

/// The child lacks the threads that were counted.
pub fn recover_from_fork() {
    VISITORS.store(0, Relaxed);
    IS_RELEASING.store(false, Relaxed);
}

/// Stops recording for good, and tells the collector why. It makes no system call.
#[cold]
pub fn step(reason: Aside) {
    if !IS_ASIDE.swap(true, SeqCst) {
        match thread::any_totals() {
            Some(totals) => totals.aside.store(reason as u64, SeqCst),
            None => process::report_absence(reason),
        }
    }
}

/// For when the kernel has refused the shim something that it needs.
pub fn step_for_refusal() {
    step(if seccomp::may_refuse() { Aside::Filter } else { Aside::Limit });
}

/// Steps aside, and unmaps what it can. Returns whether that is news to the caller.
#[cold]
pub fn make_room() -> bool {
    if joined::is_joined() {
        let is_news = !is_aside();
        step(Aside::Limit);
        joined::leave_if_over();
        return is_news;
    }
    if IS_RELEASED.load(SeqCst) {
        return false;
    }
    step(Aside::Limit);
    let is_first = !IS_RELEASING.swap(true, SeqCst);
    // A thread marks itself as busy with a plain store. The first nap gives that time to be seen.
    for _ in 0..MAX_NAPS {
        kernel::wait(&AtomicU32::new(0), 0, NAP);
        if is_first && !is_anyone_inside() {
            footprint::release();
            break;
        }
        if IS_RELEASED.load(SeqCst) {
            break;
        }
    }
    IS_RELEASED.store(true, SeqCst);
    true
}
