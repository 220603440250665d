//! Each thread's one word, in a hash table by its thread pointer, for a shim without thread-local data.
//!
//! A new thread can find the word of one that has ended, so it checks whose record that is before it writes.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use crate::footprint::{self, Use};
use crate::{arch, os, process, thread};

const SLOT_BITS: u32 = 14;
const SLOTS: usize = 1 << SLOT_BITS;
const MAX_PROBES: usize = 64;

/// Each call writes its word twice, so no two share a cache line.
#[repr(C, align(64))]
struct Slot {
    owner: AtomicUsize,
    word: AtomicUsize,
}

static TABLE: AtomicPtr<Slot> = AtomicPtr::new(core::ptr::null_mut());
/// For the threads that find no slot. It never holds anything else.
static UNRECORDED: AtomicUsize = AtomicUsize::new(thread::SILENT);

pub fn start() -> Option<()> {
    let bytes = SLOTS * size_of::<Slot>();
    let table = footprint::reserve(bytes, Use::Marks)?;
    os::wipe_at_fork(table, bytes);
    TABLE.store(table as *mut Slot, Relaxed);
    Some(())
}

#[inline(always)]
fn slot(thread: usize, probe: usize) -> &'static Slot {
    let first = ((thread as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SLOT_BITS)) as usize;
    // SAFETY: the table is there before any hook, and stays.
    unsafe { &*TABLE.load(Relaxed).add((first + probe) % SLOTS) }
}

#[inline(always)]
pub fn own() -> *mut usize {
    let thread = arch::thread_pointer();
    let first = slot(thread, 0);
    if first.owner.load(Relaxed) == thread { first.word.as_ptr() } else { search(thread) }
}

#[cold]
#[inline(never)]
fn search(thread: usize) -> *mut usize {
    let is_own = |slot: &&Slot| match slot.owner.load(Relaxed) {
        0 => slot.owner.compare_exchange(0, thread, Relaxed, Relaxed).is_ok(),
        owner => owner == thread,
    };
    if let Some(slot) = (0..MAX_PROBES).map(|probe| slot(thread, probe)).find(is_own) {
        return slot.word.as_ptr();
    }
    if let Some(shared) = process::shared() {
        shared.threads_without_lane.fetch_max(1, Relaxed);
    }
    UNRECORDED.as_ptr()
}
