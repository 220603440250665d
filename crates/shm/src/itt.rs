//! What the ITT library says in its lanes.

use core::ffi::CStr;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use crate::{Shared, kernel};

/// The variable that holds the segment's address.
pub const VARIABLE: &CStr = c"FARPROF_ITT";
/// Longer names are cut.
pub const MAX_NAME_BYTES: usize = 1000;
/// Deeper tasks are not recorded.
pub const MAX_DEPTH: u32 = 1024;
/// The functions that record nothing, and that programs call for the sake of their profile.
pub const IGNORED: [&str; 9] = [
    "__itt_metadata_*",
    "__itt_formatted_metadata_*",
    "__itt_histogram_submit",
    "__itt_region_begin",
    "__itt_heap_allocate_begin",
    "__itt_task_begin_ex",
    "__itt_task_begin_fn_ex",
    "__itt_task_begin_overlapped_ex",
    "__itt_marker_ex",
];

/// The kinds of record, each with its words. In place of a stamp, a record has a name's id and a
/// number: see [`stamp`]. Times are those of the writer's monotonic clock.
pub mod kind {
    /// Who writes from here on: its pid, its pid namespace, its thread's id and its
    /// [`crate::kernel::clock_offset`].
    pub const THREAD: u8 = 0;
    /// The thread has ended. The time.
    pub const THREAD_END: u8 = 1;
    /// Defines the name, for all processes. Its bytes, padded with zeros.
    pub const NAME: u8 = 2;
    pub const THREAD_NAME: u8 = 3;
    /// The number is how many nested tasks enclose this one. The time, and at the start the id of its domain.
    pub const BEGIN_NESTED: u8 = 4;
    pub const END_NESTED: u8 = 5;
    /// The number is a [`super::Span`]. The time, a key that pairs the two within a process, and the
    /// id of its domain. That is zero for an event, and for a frame that is reported after its end.
    pub const BEGIN: u8 = 6;
    pub const END: u8 = 7;
    /// The time.
    pub const MARK: u8 = 8;
    /// The number is a [`super::Request`]. The writer waits for [`crate::Shared::paused`] to change.
    pub const REQUEST: u8 = 9;
    /// The number is one if the counter changes by the value, and zero if it is set. The time, and an `f64`.
    pub const COUNTER: u8 = 10;
    /// The number is an index into [`super::IGNORED`].
    pub const IGNORED: u8 = 11;
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Span {
    Task,
    /// Like a task, but it need never end, and no other thread can end it.
    Event,
    Frame,
}

impl Span {
    pub const ALL: [Self; 3] = [Self::Task, Self::Event, Self::Frame];
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Request {
    Resume,
    Pause,
    /// Pause, and close the segment.
    Detach,
}

impl Request {
    pub const ALL: [Self; 3] = [Self::Resume, Self::Pause, Self::Detach];
}

#[inline]
pub fn stamp(name: u32, number: u32) -> u64 {
    u64::from(number) << 32 | u64::from(name)
}

/// The name and the number.
#[inline]
pub fn parts(stamp: u64) -> (u32, u32) {
    (stamp as u32, (stamp >> 32) as u32)
}

/// Where a new thread asks the collector whether it is under a seccomp filter. The filter could kill it
/// for opening its own status file, but must allow `futex`, which threads need.
///
/// Each word is zero, a thread's id, or an answer.
#[repr(C)]
pub struct FilterChecks([AtomicU32; 256]);

impl FilterChecks {
    const FILTERED: u32 = u32::MAX;
    const CLEAR: u32 = u32::MAX - 1;
    const NAP: Duration = Duration::from_millis(5);
    /// A stopped collector may hold a thread up for this many naps.
    const NAPS: usize = 100;

    /// False too if no answer comes.
    pub fn is_filtered(shared: &Shared, tid: u32) -> bool {
        let (words, mut has_asked) = (&shared.filter_checks.0, false);
        let word = &words[tid as usize % words.len()];
        for _ in 0..Self::NAPS {
            if !has_asked && word.compare_exchange(0, tid, SeqCst, SeqCst).is_ok() {
                has_asked = true;
                shared.ring_bell();
            }
            let found = word.load(SeqCst);
            if has_asked && found != tid || !shared.is_open() {
                break;
            }
            kernel::wait(word, found, Self::NAP);
        }
        has_asked && word.swap(0, SeqCst) == Self::FILTERED
    }

    pub fn answer(&self, is_filtered: impl Fn(u32) -> bool) {
        for word in &self.0 {
            if let tid @ 1..Self::CLEAR = word.load(SeqCst) {
                let answer = if is_filtered(tid) { Self::FILTERED } else { Self::CLEAR };
                // The thread may have given up meanwhile.
                let _ = word.compare_exchange(tid, answer, SeqCst, SeqCst);
                kernel::wake(word);
            }
        }
    }
}
