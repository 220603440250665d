//! The stacks that a thread has had lately, each with the words that its walk rested on.
//!
//! If those words are as they were, a walk would find the same frames. Comparing them takes a few
//! nanoseconds, and the collector needs only the stack's number.

use farprof_shm::heap::NUMBERED_STACKS;
use farprof_unwind::Cursor;

use super::Read;

const CHECKS: usize = 1 << 14;
/// How many stacks that share their inner frames are tried in turn.
const MAX_TRIES: usize = 8;

#[derive(Clone, Copy)]
struct Slot {
    sp: u64,
    /// Zero if the walk did not depend on it.
    fp: u64,
    /// The `position` at which its checks are overwritten.
    expires: u64,
    /// The highest address that they read, as a distance from `sp`.
    reach: u32,
    length: u32,
}

/// All zeros is empty.
pub struct Memo {
    /// How many checks have ever been stored.
    position: u64,
    slots: [Slot; NUMBERED_STACKS],
    /// A ring. Each stack's lie together, innermost first.
    checks: [Read; CHECKS],
}

impl Memo {
    pub fn forget(&mut self) {
        self.position += CHECKS as u64;
    }

    /// The number of the stack at `at`, or else the number to give it. `at.pc` must always be the
    /// same, and the memory from `at.sp` to `readable_end` readable.
    #[inline(always)]
    pub fn find(&self, at: &Cursor, readable_end: u64) -> Result<usize, usize> {
        let (mut key, mut number) = (at.sp, 0);
        for _ in 0..MAX_TRIES {
            key = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
            number = (key >> (64 - NUMBERED_STACKS.ilog2())) as usize;
            let slot = &self.slots[number];
            if slot.expires <= self.position {
                break;
            }
            // What differs picks the next slot, so the search narrows as in a tree.
            let difference = if slot.sp != at.sp || slot.sp + u64::from(slot.reach) >= readable_end {
                1
            } else if let Some(fp) = at.fp.filter(|fp| slot.fp != 0 && slot.fp != *fp) {
                fp
            } else {
                let checks = &self.checks[slot.expires as usize % CHECKS..][..slot.length as usize];
                // SAFETY: they are in the order of the walk.
                let Some(value) = checks.iter().find_map(|check| unsafe { check.changed() }) else {
                    return Ok(number);
                };
                value
            };
            key = key.rotate_left(29) ^ difference;
        }
        Err(number)
    }

    /// Call it before the collector is told what the number now means.
    pub fn remove(&mut self, number: usize) {
        self.slots[number].expires = 0;
    }

    /// `checks` are outermost first. A stack in several pieces of memory is not kept.
    pub fn insert(&mut self, number: usize, sp: u64, fp: u64, checks: &[Read]) {
        let reach = checks.iter().map(|check| check.address.wrapping_sub(sp)).max().unwrap_or(0);
        let Ok(reach) = reach.try_into() else { return };
        if self.position as usize % CHECKS + checks.len() > CHECKS {
            self.position = self.position.next_multiple_of(CHECKS as u64);
        }
        let room = self.checks[self.position as usize % CHECKS..].iter_mut();
        room.zip(checks.iter().rev()).for_each(|(slot, check)| *slot = *check);
        self.slots[number] =
            Slot { sp, fp, expires: self.position + CHECKS as u64, reach, length: checks.len() as u32 };
        self.position += checks.len() as u64;
    }
}
