//! Keeps the shim's memory from costing the program any of its own limits.

use core::ffi::c_int;
use core::ops::Range;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use farprof_shm::{SEGMENT_BYTES, kernel, status};
use linux_raw_sys::errno::{EINVAL, ENOMEM};
use linux_raw_sys::general::*;

use crate::os::{self, File};
use crate::{aside, footprint, next, seccomp};

/// Joining takes the whole segment for a moment, beside the program's own files and the rest of the shim.
const LEAST_LIMIT: usize = SEGMENT_BYTES + (12 << 20);
/// The shim takes at most one part in this many of a limit.
const SHARE: usize = 4;
/// A request for more than this fails with the shim or without.
const HOPELESS_BYTES: u64 = 1 << 46;

/// The lower of the limits on address space and on data, as last read.
static LIMIT: AtomicUsize = AtomicUsize::new(usize::MAX);

pub fn read() -> usize {
    if let (Some(space), Some(data)) = (os::limit(RLIMIT_AS), os::limit(RLIMIT_DATA)) {
        LIMIT.store(space.min(data), Relaxed);
    }
    LIMIT.load(Relaxed)
}

pub fn has_room_to_start() -> bool {
    read() >= LEAST_LIMIT
}

/// Steps aside if the shim has more than its share. The caller must not be inside the shim.
pub fn check_share() {
    let limit = LIMIT.load(Relaxed);
    if limit != usize::MAX && footprint::bytes() > limit / SHARE {
        aside::make_room();
    }
}

/// A library of unknown size is about to be opened, and that cannot be tried twice.
pub fn before_opening() {
    let limit = LIMIT.load(Relaxed);
    if limit != usize::MAX
        && !seccomp::may_refuse()
        && status::address_space().is_some_and(|used| used > limit / 2)
    {
        aside::make_room();
    }
}

pub fn after_change(resource: u32) {
    if [RLIMIT_AS, RLIMIT_DATA].contains(&resource) {
        read();
        check_share();
    }
}

/// For a request of the program's that has failed. Returns whether to try it again.
#[cold]
pub fn make_room_for(bytes: usize) -> bool {
    (1..HOPELESS_BYTES).contains(&(bytes as u64))
        && footprint::mappings().next().is_some()
        && (bytes..usize::MAX).contains(&read())
        && aside::make_room()
}

/// `mlockall`, for the program's own memory alone. `real` is the C library's.
pub fn lock_all(flags: u32, real: impl Fn(u32) -> c_int) -> c_int {
    let errno = os::errno();
    let status = if flags & MCL_CURRENT == 0 { real(flags) } else { lock_current(flags, &real) };
    if status == 0 {
        os::set_errno(errno);
        footprint::LOCKS_FUTURE.store(flags & MCL_FUTURE != 0, Relaxed);
    }
    status
}

fn lock_current(flags: u32, real: &dyn Fn(u32) -> c_int) -> c_int {
    let mut bytes = 0;
    if !seccomp::may_refuse() {
        each_of_program(|range| bytes += range.len());
    }
    if bytes == 0 {
        // The two kinds of memory cannot be told apart.
        let status = real(flags);
        return if status != 0 && os::errno() == ENOMEM && aside::make_room() { real(flags) } else { status };
    }
    // This makes the kernel's checks, and fills no page of the shim's. Before Linux 4.4 it has to.
    let mut status = real(flags | MCL_ONFAULT);
    if status != 0 && os::errno() == EINVAL {
        status = real(flags);
    }
    if status == 0 {
        own_mappings().for_each(footprint::unlock);
    } else if os::errno() != ENOMEM || os::limit(RLIMIT_MEMLOCK).is_none_or(|limit| bytes > limit) {
        return status;
    } else if flags & MCL_FUTURE == 0 && footprint::LOCKS_FUTURE.load(Relaxed) {
        // SAFETY: it changes no contents. Nothing else takes an earlier `MCL_FUTURE` back.
        let _ = unsafe { kernel::call(__NR_munlockall, []) };
    }
    let (call, how) = if flags & MCL_ONFAULT != 0 { (__NR_mlock2, MLOCK_ONFAULT) } else { (__NR_mlock, 0) };
    // Without `MCL_CURRENT` the kernel counts nothing.
    let status = if flags & MCL_FUTURE != 0 { real(flags & !MCL_CURRENT) } else { 0 };
    // SAFETY: it changes no contents. As with `mlockall`, a mapping that cannot be filled is no error.
    each_of_program(|range| _ = unsafe { kernel::call(call, [range.start, range.len(), how as usize]) });
    status
}

fn own_mappings() -> impl Iterator<Item = Range<usize>> {
    footprint::mappings().chain([next::own_image().extent()])
}

/// A page of the kernel's, which is listed but cannot be locked.
fn is_kernels(line: &[u8]) -> bool {
    line.ends_with(b"[vsyscall]\n") || line.ends_with(b"[vectors]\n")
}

/// Visits the mapped ranges that are not the shim's. The kernel may have merged one of each.
fn each_of_program(mut visit: impl FnMut(Range<usize>)) {
    let Some(maps) = File::maps() else { return };
    maps.each_line::<{ 6 << 10 }>(|line| {
        let Some(range) = os::range_of(line).filter(|_| !is_kernels(line)) else { return };
        let mut rest = range.start as usize..range.end as usize;
        while !rest.is_empty() {
            let overlapping = own_mappings().filter(|own| own.start < rest.end && rest.start < own.end);
            let own = overlapping.min_by_key(|own| own.start).unwrap_or(rest.end..rest.end);
            if rest.start < own.start {
                visit(rest.start..own.start);
            }
            rest.start = own.end;
        }
    });
}
