//! The part of a thread's stack that is known to be readable.

use core::ops::Range;

use crate::os::{self, PAGE};

/// The most that is probed, page by page, to keep the range in one piece.
const MAX_GAP: u64 = 1 << 20;

/// A thread's own data lies at the top of its stack, at most this far above its first frame.
const MAX_THREAD_DATA: u64 = 64 << 10;

#[derive(Default)]
pub struct Readable {
    range: Range<u64>,
    /// Whether this is the first thread's stack, whose extent is known without asking the kernel.
    pub is_main: bool,
}

impl Readable {
    #[inline]
    pub fn end(&self) -> u64 {
        self.range.end
    }

    /// Whether the range may be left from another fiber, and since unmapped.
    pub fn may_be_stale(&self) -> bool {
        let thread = os::pthread_self() as u64;
        !self.is_main && !(self.range.start..self.range.end + MAX_THREAD_DATA).contains(&thread)
    }

    /// Makes the range hold the stack pointer.
    #[inline]
    pub fn follow(&mut self, sp: u64) {
        if !self.range.contains(&sp) {
            self.move_to(sp);
        }
    }

    /// The stack has grown, or the thread is on another one.
    #[cold]
    fn move_to(&mut self, sp: u64) {
        let page = sp / PAGE * PAGE;
        if let Some(top) = os::main_stack_top(sp) {
            return *self = Self { range: page..top, is_main: true };
        }
        let was_main = core::mem::take(&mut self.is_main);
        let gap = self.range.start.wrapping_sub(page);
        let has_grown =
            !was_main && gap < MAX_GAP && (1..gap / PAGE).all(|step| os::is_readable(page + step * PAGE));
        self.range = page..if has_grown { self.range.end } else { page + PAGE };
    }

    #[inline]
    pub fn has(&mut self, address: u64) -> bool {
        self.range.contains(&address) || !self.is_main && self.probe(address)
    }

    #[cold]
    fn probe(&mut self, address: u64) -> bool {
        if address.wrapping_sub(self.range.end) < MAX_GAP {
            while self.range.end <= address && os::is_readable(self.range.end) {
                self.range.end += PAGE;
            }
        }
        self.range.contains(&address) || os::is_readable(address)
    }
}
