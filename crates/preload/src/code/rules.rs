//! A cache of unwind rules by address, which is read without a lock.
//!
//! An entry is one word: the address, and the number of its rule among the distinct ones. Those
//! are few, and stay for good, so a reader never sees half of a change.

use core::cell::UnsafeCell;
use core::mem::MaybeUninit;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use farprof_unwind::Rule;

/// Each page that is touched costs a short process two faults, so the table starts small.
const FIRST_SLOT_BITS: usize = 11;
const SLOT_BITS: usize = 17;
const SLOTS: usize = 1 << SLOT_BITS;
const DISTINCT: usize = 1 << 16;

/// All zeros is empty. Changes need the room.
pub struct Rules {
    /// How many bits the part in use has beyond the first ones.
    growth: AtomicUsize,
    used_slots: AtomicUsize,
    distinct_count: AtomicUsize,
    /// `None` is for an address in no code.
    distinct: [UnsafeCell<MaybeUninit<Option<Rule>>>; DISTINCT],
    slots: [AtomicU64; SLOTS],
}

impl Rules {
    #[inline]
    fn slot_bits(&self) -> usize {
        FIRST_SLOT_BITS + self.growth.load(Relaxed)
    }

    /// A reader that has the size from before a change only misses.
    #[inline]
    fn first_slot(&self, address: u64) -> usize {
        (address.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - self.slot_bits())) as usize
    }

    #[inline]
    pub fn get(&self, address: u64) -> Option<Option<Rule>> {
        let mut slot = self.first_slot(address);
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
        let has_room = self.used_slots.fetch_add(1, Relaxed) < 1 << (self.slot_bits() - 1);
        let mut slots = (self.first_slot(address)..).map(|slot| &self.slots[slot % SLOTS]);
        if has_room && let Some(free) = slots.find(|slot| slot.load(Relaxed) == 0) {
            free.store(address << 16 | number as u64, Release);
        }
        has_room
    }

    /// Empties the table, and makes it larger if it can be.
    pub fn grow(&self) {
        self.clear();
        self.growth.store((self.slot_bits() + 3).min(SLOT_BITS) - FIRST_SLOT_BITS, Relaxed);
    }

    pub fn clear(&self) {
        // Entries can run on past the part in use, by at most their number.
        let slots = self.slots.iter().take((1 << self.slot_bits()) + self.used_slots.load(Relaxed));
        slots.filter(|slot| slot.load(Relaxed) != 0).for_each(|slot| slot.store(0, Relaxed));
        self.used_slots.store(0, Relaxed);
    }
}
