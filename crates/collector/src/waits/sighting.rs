//! What was seen of a thread that left the CPU, by the kernel or from outside.

use std::sync::Arc;

use farprof_capture::Unwound;
use farprof_wire::StackEnd;

use super::cause::LateCause;
use super::rows::Detail;

/// Where a thread blocked, and on what.
#[derive(Debug, Clone)]
pub struct Sighting {
    pub stack: Option<Unwound>,
    pub cause: LateCause,
    pub task: Option<Arc<str>>,
}

/// A sighting from outside, which holds only if one wait lasted from `from` to `until`.
#[derive(Debug, Clone)]
pub struct Look {
    pub from: u64,
    pub until: u64,
    pub sighting: Sighting,
}

impl Sighting {
    pub fn into_detail(self, end: u64) -> Detail {
        Detail { stack: self.stack, cause: self.cause.for_wait_until(end), waker: None, task: self.task }
    }

    /// For a thread that may have moved while its stack was read. The kernel's own part is sure.
    pub fn without_callers(mut self) -> Self {
        if let Some(stack) = &mut self.stack {
            stack.frames.truncate(1);
            stack.end = StackEnd::NotUnwound;
        }
        self
    }
}
