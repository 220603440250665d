//! Unwinds the calling thread, as far as its stack differs from the last one walked.
//!
//! A walk stops at the first frame that the last stack had too, provided that every word which led
//! from that frame to the root is unchanged. Checking those words is ten times quicker than
//! walking, and gives the same answer.

use core::cell::Cell;
use core::ops::Range;

use farprof_shm::heap::MAX_FRAMES;
use farprof_unwind::{Arch, Code, Cursor, End, Memory, Rule, Walker};

use super::{Read, Readable};
use crate::os::{self, PAGE};

const MAX_READS: usize = 2 * MAX_FRAMES + 256;

#[derive(Clone, Copy)]
pub struct Frame {
    pub address: u64,
    sp: u64,
    fp: u64,
    /// While walking: the first of the reads made to leave this frame. Afterwards: how many checks
    /// lead from it to the root.
    reads: u32,
    leaving: Leaving,
    /// Whether any step from here to the root depends on `fp`. It is often just another register.
    needs_fp: bool,
}

/// What a frame's rule does with the frame pointer.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum Leaving {
    /// A plain rule that has the caller's value in the register, or in a slot.
    KeepsFp,
    RestoresFp,
    Root,
    Other,
}

/// A list with no heap behind it. All zeros is empty.
#[repr(C)]
struct List<T, const N: usize> {
    length: usize,
    items: [T; N],
}

impl<T, const N: usize> List<T, N> {
    #[inline]
    fn push(&mut self, item: T) -> bool {
        self.items.get_mut(self.length).map(|slot| (*slot, self.length) = (item, self.length + 1)).is_some()
    }

    #[inline]
    fn all(&self) -> &[T] {
        &self.items[..self.length]
    }
}

/// All zeros is a thread that has not been walked.
pub struct Walk {
    /// Whether a walk may stop at one of the last stack's frames.
    pub is_reusable: bool,
    /// The last stack, and the words that it rests on. Both lists are outermost first.
    pub end: u64,
    frames: List<Frame, MAX_FRAMES>,
    checks: List<Read, MAX_READS>,
    /// The walk in progress, innermost first. It ended as given, or joined that many of the last stack's frames.
    outcome: (usize, u64),
    walked: List<Frame, MAX_FRAMES>,
    reads: List<Read, MAX_READS>,
}

/// The thread's own memory. A fiber's first frame may lead anywhere, so nothing is read unchecked.
struct OwnMemory<'a> {
    readable: &'a mut Readable,
    reads: &'a mut [Read; MAX_READS],
    /// It can exceed the room in `reads`.
    count: &'a Cell<usize>,
    /// Set to end the walk.
    joined_at: &'a Cell<Option<usize>>,
    /// Set from the first frame without a rule. What was readable before then proves nothing.
    is_guessing: &'a Cell<bool>,
    may_be_stale: bool,
    last_page: u64,
}

impl Memory for OwnMemory<'_> {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Option<u64> {
        if self.joined_at.get().is_some()
            || !address.is_multiple_of(os::WORD as u64)
            || !self.readable.has(address)
        {
            return None;
        }
        let is_new_page = address / PAGE != self.last_page && !self.readable.is_main;
        let is_unsure = is_new_page && self.is_guessing.get();
        if (is_unsure || is_new_page && self.may_be_stale) && !os::is_readable(address) {
            return None;
        }
        self.last_page = address / PAGE;
        // SAFETY: the word is aligned and readable.
        let value = unsafe { (address as *const usize).read_volatile() } as u64;
        if let Some(read) = self.reads.get_mut(self.count.replace(self.count.get() + 1)) {
            *read = Read { address: address | if is_unsure { Read::UNSURE } else { 0 }, value };
        }
        Some(value)
    }
}

impl Walk {
    pub fn frames(&self) -> &[Frame] {
        self.frames.all()
    }

    /// What the last stack rests on: the first frame pointer, or zero if not on that, and these words.
    pub fn grounds(&self) -> Option<(u64, &[Read])> {
        let first = self.frames().last().filter(|_| self.is_reusable)?;
        (!first.needs_fp || first.fp != 0)
            .then(|| (if first.needs_fp { first.fp } else { 0 }, self.checks.all()))
    }

    /// The last stack stays until [`Self::commit`], so a walk can be tried again.
    #[inline(always)]
    pub fn attempt(&mut self, at: &Cursor, readable: &mut Readable, code: &mut impl Code<Place = Rule>) {
        let (count, joined_at, is_guessing) = (Cell::new(0), Cell::new(None), Cell::new(false));
        let (old, checks, walked) = (self.frames.all(), self.checks.all(), &mut self.walked);
        let (mut candidates, mut unrefuted) = (if self.is_reusable { old.len() } else { 0 }, checks.len());
        let checkable = at.sp..readable.end();
        walked.length = 0;
        let visit = |rule: Rule, cursor: &Cursor| {
            // Zero is no better than an unknown value: no step can use either.
            let (address, sp, fp) = (cursor.address(), cursor.sp, cursor.fp.unwrap_or(0));
            while candidates > 0 && old[candidates - 1].sp < sp {
                candidates -= 1;
            }
            if let Some(same) = old[..candidates].last()
                && (same.sp, same.address) == (sp, address)
                && (!same.needs_fp || same.fp == fp)
                && candidates + walked.length <= MAX_FRAMES
                && same.reads as usize <= unrefuted
            {
                match innermost_changed(&checks[..same.reads as usize], &checkable) {
                    Some(index) => unrefuted = index,
                    None => return joined_at.set(Some(candidates)),
                }
            }
            let (leaving, needs_fp) = match rule {
                Rule::Simple { from_frame_pointer, frame_pointer_slot, .. } if cursor.sp_is_exact => (
                    if frame_pointer_slot == 0 { Leaving::KeepsFp } else { Leaving::RestoresFp },
                    from_frame_pointer,
                ),
                Rule::Root => (Leaving::Root, false),
                _ => (Leaving::Other, true),
            };
            is_guessing.set(is_guessing.get() || rule == Rule::Missing);
            walked.push(Frame { address, sp, fp, reads: count.get() as u32, leaving, needs_fp });
        };
        let reads = &mut self.reads.items;
        let is_main = readable.is_main;
        let mut memory = OwnMemory {
            may_be_stale: readable.may_be_stale(),
            readable,
            reads,
            count: &count,
            joined_at: &joined_at,
            is_guessing: &is_guessing,
            last_page: at.sp / PAGE,
        };
        let end = Walker::new(Arch::NATIVE, MAX_FRAMES).resume(*at, code, &mut memory, visit);
        self.reads.length = count.get();
        self.outcome = joined_at.get().map_or((0, end.number()), |shared| (shared, self.end));
        if !is_main && joined_at.get().is_none() && end != End::Complete {
            self.doubt_last_steps(at.sp / PAGE);
        }
    }

    /// A fiber's first frame often has a wrong rule, which leads off the top of its stack and so ends the walk.
    fn doubt_last_steps(&mut self, mut page: u64) {
        let first =
            self.walked.all().iter().rev().take(2).next_back().map_or(0, |frame| frame.reads as usize);
        for (index, read) in self.reads.items.iter_mut().take(self.reads.length).enumerate() {
            if core::mem::replace(&mut page, read.address / PAGE) != page && index >= first {
                read.address |= Read::UNSURE;
            }
        }
    }

    /// Puts the frames just walked on top of the ones that they joined. Gives how many outer frames
    /// are as before.
    pub fn commit(&mut self) -> usize {
        let (shared, end) = self.outcome;
        let (old_length, mut same) = (self.frames.length, shared);
        let caller = self.frames.all()[..shared].last();
        let mut caller_needs_fp = caller.is_some_and(|caller| caller.needs_fp);
        self.checks.length = caller.map_or(0, |caller| caller.reads as usize);
        self.frames.length = shared;
        // A stack that was cut for its depth has lost its outer frames, not its inner ones.
        self.is_reusable = self.reads.length <= MAX_READS && self.walked.length < MAX_FRAMES;
        let mut reads = &self.reads.items[..self.reads.length.min(MAX_READS)];
        for frame in self.walked.all().iter().rev() {
            let own;
            (reads, own) = reads.split_at((frame.reads as usize).min(reads.len()));
            // A plain rule reads the return address first.
            let wanted = if frame.leaving == Leaving::RestoresFp && !caller_needs_fp { 1 } else { own.len() };
            own.iter().take(wanted).rev().for_each(|read| self.is_reusable &= self.checks.push(*read));
            caller_needs_fp = frame.needs_fp || frame.leaving == Leaving::KeepsFp && caller_needs_fp;
            let index = self.frames.length;
            same += usize::from(
                same == index && index < old_length && self.frames.items[index].address == frame.address,
            );
            self.frames.push(Frame { reads: self.checks.length as u32, needs_fp: caller_needs_fp, ..*frame });
        }
        if core::mem::replace(&mut self.end, end) == end { same } else { 0 }
    }
}

/// It goes outwards and stops at the first change, so it reads only what a walk would. The rest may
/// be on a fiber's stack that has been unmapped since.
#[inline]
fn innermost_changed(checks: &[Read], readable: &Range<u64>) -> Option<usize> {
    // SAFETY: they are taken in the order of the walk.
    let holds = |check: &Read| readable.contains(&check.address) && unsafe { check.changed() }.is_none();
    checks.iter().rposition(|check| !holds(check))
}
