//! A place from which a region is forked or MPI is called, and its frames.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use farprof_capture::{AddressSpace, Unwound};
use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_wire::{Frame, StackEnd};

/// Addresses in the process, innermost first.
pub type Callers = (StackEnd, Arc<[u64]>);

pub struct Site {
    pub pid: u32,
    callers: Callers,
    function: u64,
    /// Zero for a call of MPI.
    body: u64,
    located: OnceLock<Unwound>,
}

impl Site {
    pub fn new(pid: u32, callers: Callers, function: u64, body: u64) -> Self {
        Self { pid, callers, function, body, located: OnceLock::new() }
    }

    pub fn is_region(&self) -> bool {
        self.body != 0
    }

    /// A region's body, then the function that was called, then its callers. Without the first two it is empty.
    pub fn stack(&self, space: &AddressSpace) -> Cow<'_, Unwound> {
        if let Some(stack) = self.located.get() {
            return Cow::Borrowed(stack);
        }
        let first = [self.body, self.function];
        let first = &first[usize::from(!self.is_region())..];
        let locate = |address: &u64| {
            space.find(ProcessAddr(*address)).map(|(module, at)| Frame { module: module.id, address: at.0 })
        };
        let mut frames: Vec<Frame> = first.iter().chain(&*self.callers.1).map_while(locate).collect();
        if frames.len() == first.len() + self.callers.1.len() {
            return Cow::Borrowed(self.located.get_or_init(|| Unwound { frames, end: self.callers.0 }));
        }
        // The mapping may be known by the next time.
        frames.truncate(if frames.len() < first.len() { 0 } else { usize::MAX });
        Cow::Owned(Unwound { frames, end: StackEnd::Unmapped })
    }

    /// Whether `frame` is in the region's body.
    pub fn has_in_body(&self, frame: Frame, space: &AddressSpace) -> bool {
        let bounds = || {
            let (module, body) =
                space.find(ProcessAddr(self.body)).filter(|found| found.0.id == frame.module)?;
            module.tables()?.function_bounds(body)
        };
        bounds().is_some_and(|bounds| bounds.contains(&ElfAddr(frame.address)))
    }
}
