//! One bit for each address that a block can have, set while a recorded block is there.
//!
//! It lets `free` pass over the other blocks in two loads. Only the pages with a set bit take memory.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::os;

const REGION_BITS: u32 = 29;
/// Enough for 48-bit addresses. The bits above hold a tag, if anything.
const REGIONS: usize = 1 << (48 - REGION_BITS);
/// Blocks are aligned to at least 8 bytes, so a word covers 512.
const REGION_WORDS: usize = 1 << (REGION_BITS - 9);

/// The address of each region's bitmap, or zero.
static BITMAPS: [AtomicUsize; REGIONS] = [const { AtomicUsize::new(0) }; REGIONS];

#[inline]
fn region(address: usize) -> &'static AtomicUsize {
    &BITMAPS[(address >> REGION_BITS) % REGIONS]
}

#[inline]
fn bit(address: usize) -> Option<(&'static AtomicU64, u64)> {
    let bitmap = region(address).load(Acquire) as *const [AtomicU64; REGION_WORDS];
    // SAFETY: a bitmap is never unmapped.
    let words = unsafe { bitmap.as_ref() }?;
    Some((&words[(address >> 9) % REGION_WORDS], 1 << ((address >> 3) % 64)))
}

#[inline]
pub fn is_set(address: usize) -> bool {
    bit(address).is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
}

/// `false` if there is no memory for it.
pub fn set(address: usize) -> bool {
    if region(address).load(Relaxed) == 0
        && let Some(bitmap) = os::reserve(8 * REGION_WORDS)
    {
        // The loser of a race wastes only address space.
        let _ = region(address).compare_exchange(0, bitmap, Release, Relaxed);
    }
    bit(address).inspect(|(word, bit)| _ = word.fetch_or(*bit, Relaxed)).is_some()
}

pub fn clear(address: usize) {
    if let Some((word, bit)) = bit(address) {
        word.fetch_and(!bit, Relaxed);
    }
}
