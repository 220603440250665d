//! What the heap shim says in its lanes, and the rule by which it samples.

use core::ffi::CStr;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

/// The variable that holds the segment's address.
pub const VARIABLE: &CStr = c"FARPROF_HEAP";
pub const MAX_FRAMES: usize = 2048;
/// How many stacks a thread can refer to by number.
pub const NUMBERED_STACKS: usize = 1024;
/// A call counts as this many bytes besides its size, so that empty and tiny blocks get sampled.
pub const CALL_BYTES: u64 = 16;

/// The kinds of record, each with its words. One that has a stack ends with that stack's number.
pub mod kind {
    /// Who writes from here on: the process's key, its pid, its pid namespace, the thread's id,
    /// two words each of the process's name and the thread's, and the process's number as a repeat.
    /// The thread's name is empty if the collector is to look it up.
    pub const THREAD: u8 = 0;
    /// An address in the shim, one in the allocator, and whether the program has its own `malloc`.
    pub const PROGRAM: u8 = 1;
    /// A piece of a line of the process's `maps` file, padded with zeros.
    pub const MAPPING: u8 = 2;
    /// Numbers a stack, given as a change to the last one: its number, how many outer frames stay, the
    /// index of its end in `farprof_wire::StackEnd`, then the frames to add, outermost first.
    pub const STACK: u8 = 3;
    /// The block's address, its size, and the mean interval that it was sampled at, or zero if it
    /// was certain to be recorded. It has a stack.
    pub const ALLOCATE: u8 = 4;
    /// The block's address.
    pub const FREE: u8 = 5;
    /// The same, when the thread has allocated nothing since that block.
    pub const FREE_AT_ONCE: u8 = 6;
    /// The address of the block that the thread freed last, and has after all: `realloc` failed.
    pub const KEEP: u8 = 7;
    /// The start and length of an anonymous mapping. It has a stack.
    pub const MAP: u8 = 8;
    /// The start and length of a range that is unmapped or replaced.
    pub const UNMAP: u8 = 9;
    /// As `UNMAP`, for a range that `mremap` is about to move.
    pub const MOVE_FROM: u8 = 10;
    /// As `MAP`, if the range of the last `MOVE_FROM` was anonymous. The length is zero on failure.
    pub const MOVE_TO: u8 = 11;
    /// Changes the thread's Python frames: how many outer ones stay, then three words for each to
    /// add: its code, plus one if native code called it, its instruction, and the code's fingerprint.
    pub const PYTHON: u8 = 12;
    /// The monotonic clock's time for the next record that has a stack.
    pub const TIME: u8 = 13;
    /// The address of a block that the allocator has given out again, so that its free was missed.
    pub const FREED_UNSEEN: u8 = 14;
    /// A record of another library's: see [`crate::gpu`].
    pub const GUEST: u8 = 15;
}

/// Why the shim has stopped recording in a program, or never began. Each is one bit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Aside {
    Filter = 1,
    Limit = 2,
    Sanitizer = 4,
    /// It has an allocator that some of its code may reach past the shim.
    Bypassed = 8,
}

impl Aside {
    pub fn each_in(bits: u64) -> impl Iterator<Item = Self> {
        let all = [Self::Filter, Self::Limit, Self::Sanitizer, Self::Bypassed];
        all.into_iter().filter(move |reason| bits & *reason as u64 != 0)
    }
}

/// Running totals of one lane. Its writer alone adds to them.
#[repr(C)]
pub struct Totals {
    /// Of the blocks that were left to chance, whether or not it picked them.
    pub bytes: AtomicU64,
    pub calls: AtomicU64,
    /// Of the blocks that were certain to be recorded, but found the lane full.
    pub lost_bytes: AtomicU64,
    pub lost_calls: AtomicU64,
    pub lost_records: AtomicU64,
    /// The [`Aside`] bit of its process. Any thread of that may set it.
    pub aside: AtomicU64,
}

impl Totals {
    pub(crate) fn clear(&self) {
        for total in
            [&self.bytes, &self.calls, &self.lost_bytes, &self.lost_calls, &self.lost_records, &self.aside]
        {
            total.store(0, Relaxed);
        }
    }
}

/// What the processes of one name have had so far. A build runs the same compiler thousands of
/// times, and recording each one's first calls would double its time.
#[repr(C)]
pub struct Namesakes {
    /// A hash of the name, or zero if the entry is free.
    name: AtomicU64,
    first_calls: AtomicU64,
    repeats: AtomicU64,
}

impl Namesakes {
    const FIRST_CALLS: u64 = 5 * Sampling::FIRST_CALLS;
    const MAX_PROBES: usize = 8;

    /// `None` if the table has no room for the name.
    pub fn find(table: &[Self], name: [u64; 2]) -> Option<&Self> {
        let hash =
            name.iter().fold(0_u64, |hash, word| (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)) | 1;
        let mut entries =
            (0..Self::MAX_PROBES).map(|probe| &table[((hash >> 48) as usize + probe) % table.len()]);
        entries.find(|entry| {
            entry.name.compare_exchange(0, hash, Relaxed, Relaxed).err().is_none_or(|other| other == hash)
        })
    }

    pub fn count_first_call(&self) {
        self.first_calls.fetch_add(1, Relaxed);
    }

    /// Gives a new process its number as a repeat, or zero while there are first calls to spare.
    pub fn admit(&self) -> u64 {
        if self.first_calls.load(Relaxed) < Self::FIRST_CALLS {
            return 0;
        }
        self.repeats.fetch_add(1, Relaxed).saturating_add(1)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sampling {
    /// The interval grows with what the process has allocated.
    Adaptive,
    Exact,
    /// The mean interval, in bytes. At least 2.
    Every(u64),
}

impl Sampling {
    /// A process's first calls are all recorded, which makes small programs exact.
    const FIRST_CALLS: u64 = 20_000;

    pub fn to_word(self) -> u64 {
        match self {
            Self::Adaptive => 0,
            Self::Exact => 1,
            Self::Every(bytes) => bytes,
        }
    }

    #[inline]
    pub fn from_word(word: u64) -> Self {
        match word {
            0 => Self::Adaptive,
            1 => Self::Exact,
            bytes => Self::Every(bytes),
        }
    }

    /// The mean interval for a process that has recorded `calls`, and left `bytes` to chance.
    /// A block as large as the interval is always recorded.
    ///
    /// At 500 MB it is 14 KB, and a tenth of that total has a standard error of 1.3% to 1.7%.
    /// A `repeat` (see [`Namesakes`]) starts coarser, until it turns out to be large itself.
    pub fn interval(self, calls: u64, bytes: u64, repeat: u64) -> u64 {
        let least = 4096 * repeat.min(if bytes < 32 << 20 { 16 } else { 4 });
        match self {
            Self::Exact => 0,
            Self::Every(bytes) => bytes,
            Self::Adaptive if calls < Self::FIRST_CALLS && repeat == 0 => 0,
            Self::Adaptive => (4096 + bytes / 50_000).clamp(least, 64 << 10),
        }
    }
}
