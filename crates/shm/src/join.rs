//! What the collector and the heap shim tell each other when the shim joins a process that already runs.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::{bpf, kernel};

/// The shim's function that a diverted thread calls, with the segment's descriptor and the address of
/// the fixups.
pub const ENTRY: &str = "farprof_join";
/// The stack that the entry maps for itself.
pub const STACK_BYTES: usize = 256 << 10;

/// The shim is not loaded by the loader, so it relocates itself. The fixups start with their number
/// and their own offset in the image. Each is then the offset of a word, a value, and one of these.
pub mod fixup {
    pub const ABSOLUTE: u64 = 0;
    /// The value is an offset in the image.
    pub const RELATIVE: u64 = 1;
    /// The value is a function that gives the address, as for `memcpy`.
    pub const INDIRECT: u64 = 2;
}

#[repr(C)]
pub struct Request {
    /// A futex: zero, then an [`Answer`].
    answer: AtomicU32,
    /// The address and the number of the program's segment headers.
    pub program_headers: [AtomicU64; 2],
    pub page_bytes: AtomicU64,
    pub process_name: [AtomicU64; 2],
    /// The process's seccomp filters, as [`bpf::allows`] takes them.
    pub filter_words: AtomicU64,
    pub filters: [AtomicU64; bpf::WORDS],
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Joined = 1,
    /// A thread is in the loader, or still in the shim. A later try may do.
    Busy,
    /// Another collector records the process.
    Taken,
    OwnMalloc,
    LocksMemory,
    NoProc,
    OldKernel,
    UnknownLoader,
    /// The kernel or a filter has refused memory, or a change to the process's tables.
    Refused,
}

impl Request {
    pub fn give(&self, answer: Answer) {
        self.answer.store(answer as u32, SeqCst);
        kernel::wake(&self.answer);
    }

    pub fn wait(&self, limit: core::time::Duration) -> Option<Answer> {
        use Answer::*;
        kernel::wait(&self.answer, 0, limit);
        let given = self.answer.load(SeqCst);
        let all = [Joined, Busy, Taken, OwnMalloc, LocksMemory, NoProc, OldKernel, UnknownLoader, Refused];
        all.into_iter().find(|answer| *answer as u32 == given)
    }
}
