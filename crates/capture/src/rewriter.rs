//! Lets a language's runtime put its own frames in a native stack.

use farprof_unwind::{Cursor, Memory, Registers, Rule};
use farprof_wire::{Frame, StackEnd};

use crate::unwinder::{Trail, Unwinder};
use crate::{AddressSpace, Moment};

/// A stack that has just been unwound.
pub struct Walked<'a> {
    /// Only the pid and tid are set for a thread that holds still.
    pub at: Moment,
    /// Whether the thread's live memory is as it was when its registers were taken.
    pub is_still: bool,
    pub end: &'a mut StackEnd,
    pub registers: &'a Registers,
    /// As for [`crate::StackSample::user_chain`].
    pub chain: &'a [u64],
    /// One for each of the last frames, which are the user's.
    pub cursors: &'a mut Vec<Cursor>,
    pub memory: &'a mut dyn Memory,
    pub space: &'a AddressSpace,
    /// The thread's name in its runtime, if that is news. The kernel keeps only 15 bytes of it, or none.
    pub thread_name: Option<String>,
    pub(crate) unwinder: &'a mut Unwinder,
}

impl Walked<'_> {
    /// Unwinds the user's frames afresh, with the rules that a runtime has for code that has none.
    pub fn walk_again(&mut self, frames: &mut Vec<Frame>, rule_at: impl Fn(u64) -> Option<Rule>) {
        frames.truncate(frames.len() - self.cursors.len());
        self.cursors.clear();
        let trail = Trail { frames, cursors: self.cursors };
        *self.end = self.unwinder.walk_with(self.space, self.registers, &mut self.memory, trail, &rule_at);
    }

    /// For a runtime that unwinds its own code: appends the native frame at `from` and its callers, up to
    /// the first whose address `is_own`. Gives the cursor of that one, or else why the stack ended.
    pub fn resume_until(
        &mut self,
        from: Cursor,
        frames: &mut Vec<Frame>,
        is_own: impl Fn(u64) -> bool,
    ) -> Result<Cursor, StackEnd> {
        self.unwinder.resume_until(self.space, from, &mut self.memory, frames, &is_own)
    }
}

pub trait Rewriter {
    /// `frames` are innermost first. Returns whether it changed any.
    fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>) -> bool;
}
