//! Unwinds the calling thread, and tells the collector how its stack differs from the last one.
//!
//! A walk stops at the first frame that the last stack had too, provided that every word which led
//! from that frame to the root is unchanged. Checking those words is ten times quicker than
//! walking, and gives the same answer.

use core::arch::asm;
use core::cell::Cell;
use core::ops::Range;
use core::sync::atomic::Ordering::Acquire;

use farprof_lanes::heap::{MAX_FRAMES, kind};
use farprof_lanes::{Patience, Shared, Writer};
use farprof_unwind::{Arch, Binary, Code, Cursor, End, Memory, Rule, Walker};

use crate::code;
use crate::os::{self, PAGE};
use crate::process::{Process, patience};

const MAX_READS: usize = 2 * MAX_FRAMES + 256;
const FRAMES_A_RECORD: usize = 128;
/// The most that is probed, page by page, to keep the readable range in one piece.
const MAX_GAP: u64 = 1 << 20;

#[derive(Clone, Copy)]
struct Frame {
    address: u64,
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

#[derive(Clone, Copy)]
struct Read {
    address: u64,
    value: u64,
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

/// All zeros is a thread that has sent nothing.
pub struct Stack {
    /// Stack memory that has been found readable.
    readable: Range<u64>,
    epoch: u64,
    end: u64,
    /// Whether the collector has the last stack.
    is_sent: bool,
    /// Whether a walk may stop at one of its frames.
    is_reusable: bool,
    /// The last stack and the words that it rests on, both outermost first.
    frames: List<Frame, MAX_FRAMES>,
    checks: List<Read, MAX_READS>,
    /// The walk in progress, innermost first.
    walked: List<Frame, MAX_FRAMES>,
    reads: List<Read, MAX_READS>,
}

/// Has only the cached rules, and of those only the ones that need little stack.
struct CachedCode {
    missed: bool,
}

impl Code for CachedCode {
    type Place = Rule;

    #[inline(always)]
    fn locate(&mut self, address: u64) -> Option<(Rule, Rule)> {
        match code::rules().get(address) {
            Some(Some(rule @ (Rule::Simple { .. } | Rule::Root))) => Some((rule, rule)),
            found => {
                self.missed = found != Some(None);
                None
            }
        }
    }

    fn binary(&mut self, _: u64) -> Option<(&dyn Binary, u64)> {
        None
    }
}

/// The thread's own memory. A fiber's first frame may lead anywhere, so nothing is read unchecked.
struct OwnMemory<'a> {
    readable: &'a mut Range<u64>,
    reads: &'a mut [Read; MAX_READS],
    /// It can exceed the room in `reads`.
    count: &'a Cell<usize>,
    /// Set to end the walk.
    joined_at: &'a Cell<Option<usize>>,
}

impl Memory for OwnMemory<'_> {
    #[inline(always)]
    fn word(&mut self, address: u64) -> Option<u64> {
        let is_known = self.readable.contains(&address);
        if self.joined_at.get().is_some() || !address.is_multiple_of(8) || !is_known && !self.probe(address) {
            return None;
        }
        // SAFETY: the word is aligned and readable.
        let value = unsafe { (address as *const u64).read_volatile() };
        if let Some(read) = self.reads.get_mut(self.count.replace(self.count.get() + 1)) {
            *read = Read { address, value };
        }
        Some(value)
    }
}

impl OwnMemory<'_> {
    #[cold]
    fn probe(&mut self, address: u64) -> bool {
        if address.wrapping_sub(self.readable.end) < MAX_GAP {
            while self.readable.end <= address && os::is_readable(self.readable.end) {
                self.readable.end += PAGE;
            }
        }
        self.readable.contains(&address) || os::is_readable(address)
    }
}

#[inline(always)]
fn here() -> Cursor {
    let (pc, sp, fp);
    // SAFETY: it only reads registers.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov rsi, rsp", "mov rdx, rbp", "lea rax, [rip]", out("rax") pc, out("rsi") sp, out("rdx") fp);
        #[cfg(target_arch = "aarch64")]
        asm!("mov x1, sp", "mov x2, x29", "adr x0, .", out("x0") pc, out("x1") sp, out("x2") fp);
    }
    Cursor { pc, sp, fp: Some(fp), sp_is_exact: true, interrupted: false }
}

/// The index of each end in `farprof_wire::StackEnd`.
fn end_number(end: End) -> u64 {
    match end {
        End::Complete => 0,
        End::NoUnwindInfo => 2,
        End::Unmapped => 3,
        End::BadUnwindInfo | End::OutOfStack => 4,
        End::TooDeep => 5,
    }
}

impl Stack {
    /// For a new thread, whose stack is elsewhere.
    pub fn forget(&mut self) {
        (self.readable, self.is_reusable) = (0..0, false);
    }

    /// Returns whether the collector now has the caller's stack.
    #[inline(always)]
    pub fn send(&mut self, shared: &Shared, process: &Process, writer: &mut Writer) -> bool {
        self.send_from(&here(), shared, process, writer)
    }

    #[inline(never)]
    fn send_from(&mut self, at: &Cursor, shared: &Shared, process: &Process, writer: &mut Writer) -> bool {
        if self.epoch != code::epoch() {
            (self.epoch, self.is_sent, self.is_reusable) = (code::epoch(), false, false);
        }
        if !self.readable.contains(&at.sp) {
            self.move_to(at.sp);
        }
        let mut cached = CachedCode { missed: false };
        let mut outcome = self.walk(at, &mut cached);
        if (cached.missed || !process.is_described.load(Acquire))
            && !code::with_all(shared, process, writer, |code| outcome = self.walk(at, code))
        {
            return false;
        }
        let (shared_frames, end) = outcome;
        let unchanged = self.replace_inner(shared_frames);
        let mut kept = if self.is_sent && end == self.end { unchanged } else { 0 };
        self.end = end;
        self.is_sent = kept == usize::MAX;
        while !self.is_sent {
            let piece = &self.frames.all()[kept..self.frames.length.min(kept + FRAMES_A_RECORD)];
            let words = (0..piece.len() + 2).map(|index| match index {
                0 => kept as u64,
                1 => end,
                _ => piece[index - 2].address,
            });
            if !writer.write(kind::STACK, shared.now(), words, patience(Patience::Brief)) {
                break;
            }
            kept += piece.len();
            self.is_sent = kept == self.frames.length;
        }
        self.is_sent
    }

    /// The stack has grown, or the thread is on another one.
    #[cold]
    fn move_to(&mut self, sp: u64) {
        let page = sp / PAGE * PAGE;
        let gap = self.readable.start.wrapping_sub(page);
        let has_grown = gap < MAX_GAP && (1..gap / PAGE).all(|step| os::is_readable(page + step * PAGE));
        self.readable = page..if has_grown { self.readable.end } else { page + PAGE };
    }

    /// Fills `walked`. Gives how many of the last stack's frames lie beyond those, and the end.
    #[inline(always)]
    fn walk(&mut self, at: &Cursor, code: &mut impl Code<Place = Rule>) -> (usize, u64) {
        let (count, joined_at) = (Cell::new(0), Cell::new(None));
        let (old, checks, walked) = (self.frames.all(), self.checks.all(), &mut self.walked);
        let (mut candidates, mut sound_checks) = (if self.is_reusable { old.len() } else { 0 }, None);
        let checkable = at.sp..self.readable.end;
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
                && same.reads as usize
                    <= *sound_checks
                        .get_or_insert_with(|| count_sound(&checks[..same.reads as usize], &checkable))
            {
                return joined_at.set(Some(candidates));
            }
            let (leaving, needs_fp) = match rule {
                Rule::Simple { from_frame_pointer, frame_pointer_slot, .. } if cursor.sp_is_exact => (
                    if frame_pointer_slot == 0 { Leaving::KeepsFp } else { Leaving::RestoresFp },
                    from_frame_pointer,
                ),
                Rule::Root => (Leaving::Root, false),
                _ => (Leaving::Other, true),
            };
            walked.push(Frame { address, sp, fp, reads: count.get() as u32, leaving, needs_fp });
        };
        let (readable, reads) = (&mut self.readable, &mut self.reads.items);
        let mut memory = OwnMemory { readable, reads, count: &count, joined_at: &joined_at };
        let end = Walker::new(Arch::NATIVE, MAX_FRAMES).resume(*at, code, &mut memory, visit);
        self.reads.length = count.get();
        joined_at.get().map_or((0, end_number(end)), |shared| (shared, self.end))
    }

    /// Puts the frames just walked on top of the first `shared` old ones. Gives how many outer
    /// frames have the same address as before, or `usize::MAX` if the whole stack has.
    #[inline(always)]
    fn replace_inner(&mut self, shared: usize) -> usize {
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
            own.iter().take(wanted).for_each(|read| self.is_reusable &= self.checks.push(*read));
            caller_needs_fp = frame.needs_fp || frame.leaving == Leaving::KeepsFp && caller_needs_fp;
            let index = self.frames.length;
            same += usize::from(
                same == index && index < old_length && self.frames.items[index].address == frame.address,
            );
            self.frames.push(Frame { reads: self.checks.length as u32, needs_fp: caller_needs_fp, ..*frame });
        }
        if same == old_length && same == self.frames.length { usize::MAX } else { same }
    }
}

/// How many of the first `checks` still hold.
#[inline]
fn count_sound(checks: &[Read], readable: &Range<u64>) -> usize {
    // SAFETY: the word is in readable memory, and was aligned when it was first read.
    let holds = |check: &Read| unsafe {
        readable.contains(&check.address) && (check.address as *const u64).read_volatile() == check.value
    };
    checks.iter().position(|check| !holds(check)).unwrap_or(checks.len())
}
