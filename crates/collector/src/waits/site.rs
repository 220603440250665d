//! The stack and the cause of a wait, from a sample by the kernel or from an inspection through /proc.

use std::sync::Arc;

use farprof_capture::Unwound;
use farprof_wire::StackEnd;

use super::cause::LateCause;
use super::role::Role;
use super::rows::Detail;

/// Where a thread blocked, and on what.
#[derive(Debug, Clone)]
pub struct WaitSite {
    pub stack: Option<Unwound>,
    pub cause: LateCause,
    pub role: Role,
    pub task: Option<Arc<str>>,
}

/// A site that was read through /proc. It is valid only if one wait lasted from `from` to `until`.
#[derive(Debug, Clone)]
pub struct Inspection {
    pub from: u64,
    pub until: u64,
    pub site: WaitSite,
}

impl WaitSite {
    pub fn into_detail(self, end: u64) -> Detail {
        Detail {
            stack: self.stack,
            cause: self.cause.for_wait_until(end),
            role: self.role,
            waker: None,
            task: self.task,
        }
    }

    /// For a thread that may have run while its stack was read. Only the innermost frame is kept, since the
    /// kernel reported that one.
    pub fn without_callers(mut self) -> Self {
        if let Some(stack) = &mut self.stack {
            stack.frames.truncate(1);
            stack.end = StackEnd::NotUnwound;
        }
        self
    }
}
