//! The address space that the shim takes, which counts against the program's own limits.

use core::ops::Range;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use farprof_shm::{Shared, kernel, status};
use linux_raw_sys::general::*;

use crate::arch::LARGEST_PAGE;
use crate::{marks, os};

const PAGE: usize = os::PAGE as usize;
/// Enough for two thousand threads. Later mappings are not listed.
const MAX_MAPPINGS: usize = 4096;
const LENGTH_BITS: u32 = 22;

/// What a mapping holds, which decides how much of it can go while other threads run.
#[derive(Clone, Copy)]
pub enum Use {
    /// Only what [`crate::aside`] guards.
    Guarded,
    /// Its first page is read unguarded.
    Record,
    /// All of it is read unguarded, as by `free`.
    Marks,
    Segment,
}

/// Each has a mapping's first page, its pages and its use, from the high bits to the low.
static MAPPINGS: [AtomicU64; MAX_MAPPINGS] = [const { AtomicU64::new(0) }; MAX_MAPPINGS];
static COUNT: AtomicUsize = AtomicUsize::new(0);
/// Set once the kernel locks each new mapping of the process.
pub static LOCKS_FUTURE: AtomicBool = AtomicBool::new(false);

pub fn add(range: Range<usize>, purpose: Use) {
    let (first, pages) = ((range.start / PAGE) as u64, range.len().div_ceil(PAGE) as u64);
    let entry = (first << LENGTH_BITS | pages) << 2 | purpose as u64;
    let takes = |slot: &AtomicU64| {
        slot.load(Relaxed) == 0 && slot.compare_exchange(0, entry, SeqCst, Relaxed).is_ok()
    };
    if !range.is_empty()
        && let Some(index) = MAPPINGS.iter().position(takes)
    {
        COUNT.fetch_max(index + 1, SeqCst);
    }
}

fn listed() -> impl Iterator<Item = &'static AtomicU64> {
    MAPPINGS.iter().take(COUNT.load(SeqCst))
}

fn decode(entry: u64) -> (Range<usize>, Use) {
    let (start, pages) =
        ((entry >> (LENGTH_BITS + 2)) as usize * PAGE, (entry >> 2) as usize % (1 << LENGTH_BITS));
    (start..start + pages * PAGE, [Use::Guarded, Use::Record, Use::Marks, Use::Segment][entry as usize % 4])
}

pub fn mappings() -> impl Iterator<Item = Range<usize>> {
    listed().map(|slot| decode(slot.load(SeqCst)).0).filter(|range| !range.is_empty())
}

pub fn bytes() -> usize {
    mappings().map(|range| range.len()).sum()
}

pub fn unlock(range: Range<usize>) {
    // SAFETY: it changes no contents.
    let _ = unsafe { kernel::call(__NR_munlock, [range.start, range.len()]) };
}

/// Memory that is all zeros, and stays until [`release`].
pub fn reserve(bytes: usize, purpose: Use) -> Option<usize> {
    let start = if LOCKS_FUTURE.load(Relaxed) {
        // A mapping that grows keeps its flags, so only its first page is ever locked.
        let seed = kernel::reserve(PAGE)?;
        unlock(seed..seed + PAGE);
        // SAFETY: no one else has seen the page.
        unsafe {
            let grown = kernel::call(__NR_mremap, [seed, PAGE, bytes, MREMAP_MAYMOVE as usize]);
            grown.inspect_err(|_| kernel::unmap(seed..seed + PAGE)).ok()?
        }
    } else {
        kernel::reserve(bytes)?
    };
    add(start..start + bytes, purpose);
    Some(start)
}

/// Call it only once the shim has stepped aside, and no thread is inside.
pub fn release() {
    let is_alone = status::threads() == Some(1);
    if is_alone {
        marks::forget_all();
    }
    for slot in listed() {
        let (range, purpose) = decode(slot.swap(0, SeqCst));
        let kept = match purpose {
            Use::Guarded => 0,
            Use::Record => LARGEST_PAGE,
            Use::Marks if is_alone => 0,
            Use::Marks => range.len(),
            Use::Segment => {
                // SAFETY: a segment starts with its header.
                unsafe { &*(range.start as *const Shared) }.bytes_in_use().next_multiple_of(LARGEST_PAGE)
            }
        };
        if kept < range.len() {
            // SAFETY: as the caller says.
            unsafe { kernel::unmap(range.start + kept..range.end) };
        }
    }
}

/// As [`release`], for a shim that may join again. What is read unguarded keeps its address, and
/// becomes all zeros, but for the first page of a record. Returns whether it could.
pub fn empty() -> bool {
    let mut is_empty = true;
    for slot in listed().filter(|slot| slot.load(SeqCst) != 0) {
        let (range, purpose) = decode(slot.load(SeqCst));
        // SAFETY: no thread is inside, and zeros are valid wherever one may still look.
        let outcome = unsafe {
            let wipe = |start: usize| {
                kernel::call(__NR_madvise, [start, range.end.saturating_sub(start), MADV_DONTNEED as usize])
            };
            match purpose {
                Use::Guarded => {
                    slot.store(0, SeqCst);
                    kernel::call(__NR_munmap, [range.start, range.len()])
                }
                Use::Record => wipe(range.start + LARGEST_PAGE),
                Use::Marks => wipe(range.start),
                Use::Segment => {
                    let (protection, flags) =
                        (PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED);
                    kernel::call(
                        kernel::MAP_CALL,
                        [range.start, range.len(), protection as usize, flags as usize, usize::MAX],
                    )
                }
            }
        };
        is_empty &= outcome.is_ok();
    }
    is_empty
}
