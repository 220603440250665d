//! A cache of unwind rules by address, which is read without a lock.
//!
//! An entry is one word: the address, and the number of its rule among the distinct ones. Those
//! are few, and stay for good, so a reader never sees half of a change.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use farprof_unwind::Rule;

const SLOT_BITS: u32 = 17;
const SLOTS: usize = 1 << SLOT_BITS;
const DISTINCT: usize = 1 << 16;

/// All zeros is empty. Changes need the room.
pub struct Rules {
    used_slots: AtomicUsize,
    distinct_count: AtomicUsize,
    /// `None` is for an address in no code.
    distinct: [UnsafeCell<MaybeUninit<Option<Rule>>>; DISTINCT],
    slots: [AtomicU64; SLOTS],
}

/// Nearby addresses share pages of the table, so a short process touches few.
#[inline]
fn first_slot(address: u64) -> usize {
    let scattered = (address >> 12).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - SLOT_BITS);
    (scattered + (address >> 2 & 1023)) as usize
}

impl Rules {
    #[inline]
    pub fn get(&self, address: u64) -> Option<Option<Rule>> {
        let mut slot = first_slot(address);
        loop {
            match self.slots[slot % SLOTS].load(Acquire) {
                0 => return (address >> 48 != 0 || address == 0).then_some(None),
                entry if entry >> 16 == address => return Some(self.rule(usize::from(entry as u16))),
                _ => slot += 1,
            }
        }
    }

    #[inline]
    fn rule(&self, number: usize) -> Option<Rule> {
        // SAFETY: a rule is written before its number is given out, and never again.
        unsafe { (*self.distinct[number].get()).assume_init() }
    }

    /// `false` if the table is too full.
    pub fn insert(&self, address: u64, rule: Option<Rule>) -> bool {
        let count = self.distinct_count.load(Relaxed);
        let number = (0..count).find(|number| self.rule(*number) == rule).unwrap_or(count);
        if number == count {
            let Some(free) = self.distinct.get(count) else { return true };
            // SAFETY: no one has this number yet, and the room keeps other writers out.
            unsafe { (*free.get()).write(rule) };
            self.distinct_count.store(count + 1, Relaxed);
        }
        let has_room = self.used_slots.fetch_add(1, Relaxed) < SLOTS / 2;
        let mut slots = (first_slot(address)..).map(|slot| &self.slots[slot % SLOTS]);
        if has_room && let Some(free) = slots.find(|slot| slot.load(Relaxed) == 0) {
            free.store(address << 16 | number as u64, Release);
        }
        has_room
    }

    pub fn clear(&self) {
        self.slots.iter().filter(|slot| slot.load(Relaxed) != 0).for_each(|slot| slot.store(0, Relaxed));
        self.used_slots.store(0, Relaxed);
    }
}
