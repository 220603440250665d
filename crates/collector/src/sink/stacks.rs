//! Unwinding, for the sources that need a stack before they write it, and for the perf stream.

use std::cell::RefMut;

use farprof_capture::{Batch, LiveStacks, StackSample, Unwound};
use farprof_runtimes::Runtimes;
use farprof_unwind::{Memory, Registers};

use super::Sink;

impl Sink {
    pub fn unwind(&mut self, stack_sample: &StackSample) -> &Unwound {
        self.capture.unwind(stack_sample)
    }

    /// Unwinds a thread that is stopped or blocked, so that its memory holds still.
    pub fn unwind_still(
        &mut self,
        pid: u32,
        tid: u32,
        registers: &Registers,
        memory: &mut impl Memory,
    ) -> &Unwound {
        self.capture.unwind_still(pid, tid, registers, memory)
    }

    /// See [`farprof_sys::stale_stack_pointer`].
    pub fn has_stale_stack_pointers(&self) -> bool {
        self.capture.has_stale_stack_pointers
    }

    pub fn last_stack(&self) -> &Unwound {
        self.capture.last_stack()
    }

    /// Whether stacks may get frames that a runtime reads from outside the thread's stack.
    pub fn has_runtime_frames(&self) -> bool {
        self.capture.rewriter.is_some()
    }

    pub fn runtimes(&self) -> RefMut<'_, Runtimes> {
        self.runtimes.borrow_mut()
    }

    /// When to take in samples next, if they come every `period` and some cannot wait for a batch.
    pub fn next_prompt_wake(&self, period: u64) -> u64 {
        self.runtimes().next_wake(self.now(), period)
    }

    /// Unwinds `batch` on several threads, before its samples come one by one. [`Self::end_batch`] follows them.
    pub fn unwind_ahead(&mut self, threads: usize, batch: &impl Batch) {
        self.capture.unwind_ahead(threads, batch);
    }

    pub fn end_batch(&mut self) {
        self.capture.end_batch();
    }

    /// Reads the outer frames of stacks that were deeper than their copy. Returns the mean time
    /// until it should be called again.
    pub fn read_live_stacks(&mut self, live: &mut impl LiveStacks) -> Option<u64> {
        self.capture.read_live_stacks(live)
    }
}
