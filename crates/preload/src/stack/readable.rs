//! The part of a thread's stack that is known to be readable.

use core::ops::Range;

use crate::os::{self, PAGE};

/// The most that is probed, page by page, to keep the range in one piece.
const MAX_GAP: u64 = 1 << 20;

#[derive(Default)]
pub struct Readable(Range<u64>);

impl Readable {
    #[inline]
    pub fn end(&self) -> u64 {
        self.0.end
    }

    /// Makes the range hold the stack pointer.
    #[inline]
    pub fn follow(&mut self, sp: u64) {
        if !self.0.contains(&sp) {
            self.move_to(sp);
        }
    }

    /// The stack has grown, or the thread is on another one.
    #[cold]
    fn move_to(&mut self, sp: u64) {
        let page = sp / PAGE * PAGE;
        let gap = self.0.start.wrapping_sub(page);
        let has_grown = gap < MAX_GAP && (1..gap / PAGE).all(|step| os::is_readable(page + step * PAGE));
        self.0 = page..if has_grown { self.0.end } else { page + PAGE };
    }

    #[inline]
    pub fn has(&mut self, address: u64) -> bool {
        self.0.contains(&address) || self.probe(address)
    }

    #[cold]
    fn probe(&mut self, address: u64) -> bool {
        if address.wrapping_sub(self.0.end) < MAX_GAP {
            while self.0.end <= address && os::is_readable(self.0.end) {
                self.0.end += PAGE;
            }
        }
        self.0.contains(&address) || os::is_readable(address)
    }
}
