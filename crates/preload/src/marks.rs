//! One bit for each address that a block can have, set while a recorded block is there.
//!
//! It lets `free` pass over the other blocks in two loads. Only the pages with a set bit take memory.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use crate::footprint::{self, Use};

const REGION_BITS: u32 = 26;
/// The bits above these hold a tag, if anything.
const ADDRESS_BITS: u32 = if usize::BITS < 48 { usize::BITS } else { 48 };
const REGIONS: usize = 1 << (ADDRESS_BITS - REGION_BITS);
/// Blocks are aligned to at least 8 bytes, so a word covers 512.
const REGION_WORDS: usize = 1 << (REGION_BITS - 9);
const PAGE: usize = crate::os::PAGE as usize;
/// Enough for a heap of several hundred gigabytes.
const SLOTS: usize = 1 << 14;
const MAX_PROBES: usize = 8;

type Bit = (&'static AtomicU64, u64);

/// A hash table. An entry is the page number of a region's bitmap, above the number of that region.
static BITMAPS: [AtomicUsize; SLOTS] = [const { AtomicUsize::new(0) }; SLOTS];
/// Bitmaps from the start, for the main heap and the first mapped blocks. A program that has a
/// seccomp filter may not be allowed to map more.
static SPARE: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

pub fn start() -> Option<()> {
    let first = footprint::reserve(SPARE.len() * 8 * REGION_WORDS, Use::Marks)?;
    crate::os::avoid_huge_pages(first, SPARE.len() * 8 * REGION_WORDS);
    for (index, spare) in SPARE.iter().enumerate() {
        spare.store(first + index * 8 * REGION_WORDS, Relaxed);
    }
    Some(())
}

/// For a process with one thread, before the bitmaps are unmapped.
pub fn forget_all() {
    BITMAPS.iter().filter(|slot| slot.load(Relaxed) != 0).for_each(|slot| slot.store(0, Release));
}

#[inline]
fn region(address: usize) -> usize {
    (address >> REGION_BITS) % REGIONS
}

/// Regions come in runs, which the long step leaves at once.
#[inline]
fn slots(address: usize) -> impl Iterator<Item = &'static AtomicUsize> {
    (0..MAX_PROBES).map(move |probe| &BITMAPS[(region(address) + probe * 40_503) % SLOTS])
}

/// Whether the search for a region ends at this entry.
#[inline(always)]
fn settles(entry: usize, address: usize) -> bool {
    entry % REGIONS == region(address) || entry == 0
}

#[inline(always)]
fn bit_in(entry: usize, address: usize) -> Option<Bit> {
    // SAFETY: a bitmap is mapped for as long as it is in the table.
    let words = unsafe { ((entry / REGIONS * PAGE) as *const [AtomicU64; REGION_WORDS]).as_ref() }?;
    Some((&words[(address >> 9) % REGION_WORDS], 1 << ((address >> 3) % 64)))
}

#[inline]
fn bit(address: usize) -> Option<Bit> {
    bit_in(slots(address).map(|slot| slot.load(Acquire)).find(|entry| settles(*entry, address))?, address)
}

/// `None` if no bit was ever set nearby. It is also true where it would take a search to tell, so that
/// it makes no call, and `free` needs no frame.
#[inline(always)]
pub fn may_be_set(address: usize) -> Option<bool> {
    let entry = slots(address).next().map_or(0, |first| first.load(Acquire));
    bit_in(entry, address)
        .map(|(word, bit)| entry % REGIONS != region(address) || word.load(Relaxed) & bit != 0)
}

/// `false` if there is no memory for it.
#[inline]
pub fn set(address: usize) -> bool {
    bit(address)
        .or_else(|| add_bitmap(address))
        .inspect(|(word, bit)| _ = word.fetch_or(*bit, Relaxed))
        .is_some()
}

#[cold]
fn add_bitmap(address: usize) -> Option<Bit> {
    let spare = SPARE.iter().map(|spare| spare.swap(0, Relaxed)).find(|bitmap| *bitmap != 0);
    let bitmap = spare.or_else(|| footprint::reserve(8 * REGION_WORDS, Use::Marks))?;
    let entry = bitmap / PAGE * REGIONS + region(address);
    let mut outcomes = slots(address).map(|slot| slot.compare_exchange(0, entry, Release, Relaxed));
    if outcomes.find(|outcome| outcome.err().is_none_or(|other| settles(other, address))) != Some(Ok(0)) {
        SPARE[0].store(bitmap, Relaxed);
    }
    bit(address)
}

/// Returns whether it was set.
#[inline]
pub fn clear(address: usize) -> bool {
    bit(address)
        .filter(|(word, bit)| word.load(Relaxed) & bit != 0)
        .inspect(|(word, bit)| _ = word.fetch_and(!bit, Relaxed))
        .is_some()
}
