//! Lets a language's runtime put its own frames in a native stack.

use farprof_unwind::{Cursor, Memory, Registers};
use farprof_wire::Frame;

use crate::{AddressSpace, Moment};

/// A stack that has just been unwound.
pub struct Walked<'a> {
    /// Only the pid and tid are set for a thread that holds still.
    pub at: Moment,
    /// Whether the thread's live memory is as it was when its registers were taken.
    pub is_still: bool,
    pub is_complete: bool,
    pub registers: &'a Registers,
    /// One for each of the last frames, which are the user's.
    pub cursors: &'a [Cursor],
    pub memory: &'a mut dyn Memory,
    pub space: &'a AddressSpace,
}

pub trait Rewriter {
    /// `frames` are innermost first. Returns whether it changed any.
    fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>) -> bool;
}
