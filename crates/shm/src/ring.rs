//! Where each lane's words lie in the segment.
//!
//! A process maps only the rings that it uses, since the whole segment would count against its `ulimit -v`.

use core::ops::Range;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use linux_raw_sys::general::{__NR_mremap, MREMAP_MAYMOVE};

use crate::{Shared, kernel};

/// The number of lanes of each size, in bytes. The first threads are likely to be the busy ones.
const TIERS: [(usize, usize); 4] = [(16, 1 << 20), (112, 1 << 16), (896, 1 << 14), (7168, 1 << 12)];
pub const LANES: usize = TIERS[0].0 + TIERS[1].0 + TIERS[2].0 + TIERS[3].0;
const LARGEST_PAGE: usize = 1 << 16;
pub const HEADER_BYTES: usize = size_of::<Shared>().next_multiple_of(LARGEST_PAGE);
/// A process that keeps this much mapped needs no system call to take one of the first 128 lanes.
pub const FIRST_RINGS_END: usize = start(TIERS[0].0 + TIERS[1].0);
pub const LARGEST_RING_WORDS: usize = TIERS[0].1 / 8;
pub const SEGMENT_BYTES: usize = start(LANES);

/// Where a lane's ring starts, and so where the one before it ends.
const fn start(mut lane: usize) -> usize {
    let (mut start, mut tier) = (HEADER_BYTES, 0);
    while lane > TIERS[tier].0 {
        (start, lane, tier) = (start + TIERS[tier].0 * TIERS[tier].1, lane - TIERS[tier].0, tier + 1);
    }
    start + lane * TIERS[tier].1
}

/// Gives the lane's words, whose number is a power of two, and any new mapping that holds them.
/// The first `kept` bytes of the segment are mapped already.
pub fn map(shared: &Shared, lane: usize, kept: usize) -> Option<(&'static [AtomicU64], Range<usize>)> {
    let place = start(lane)..start(lane + 1);
    let bytes = match shared.lane_limit_bits.load(Relaxed) {
        0 => place.len(),
        bits => place.len().min(1 << bits.clamp(14, 20)),
    };
    // SAFETY: it is used only where the segment is mapped at `start`, as far as the ring.
    let words = |start: usize| unsafe {
        core::slice::from_raw_parts((start + place.start) as *const AtomicU64, bytes / 8)
    };
    if place.end <= kept {
        return Some((words(shared as *const Shared as usize), 0..0));
    }
    let pages = place.start / LARGEST_PAGE * LARGEST_PAGE..place.end.next_multiple_of(LARGEST_PAGE);
    // An old length of zero maps the segment anew. Unlike `shmat`, that still works after a change of user.
    let arguments = [shared as *const Shared as usize, 0, pages.end, MREMAP_MAYMOVE as usize];
    // SAFETY: the kernel picks a free place, and the part that is given back is not the ring's.
    unsafe {
        let start = kernel::call(__NR_mremap, arguments).ok()?;
        kernel::unmap(start..start + pages.start);
        Some((words(start), start + pages.start..start + pages.end))
    }
}
