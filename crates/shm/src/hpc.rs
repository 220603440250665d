//! What the OpenMP and MPI library says. Each process has one lane, which its threads share.

use core::ffi::CStr;

/// The variable that holds the segment's address.
pub const VARIABLE: &CStr = c"FARPROF_HPC";
/// A stack fits in one record.
pub const MAX_FRAMES: usize = 250;
/// Regions and calls that nest deeper in one thread are not recorded.
pub const MAX_DEPTH: u32 = 16;

/// The kinds of record, each with its words. In place of a stamp, a record has a thread's id and a
/// depth, packed by [`crate::itt::stamp`]. The depth counts the thread's enclosing regions and calls.
/// Times are those of the writer's monotonic clock.
pub mod kind {
    /// Who writes from here on: its pid, its pid namespace and its [`crate::kernel::clock_offset`].
    pub const PROCESS: u8 = 0;
    /// A hash that stands for a stack, the index of its end in `farprof_wire::StackEnd`, then an
    /// address in each frame, innermost first.
    pub const STACK: u8 = 1;
    /// The thread forks a region or calls MPI: the time, its stack's hash, the function that it
    /// calls, and the region's body or else zero.
    pub const ENTER: u8 = 2;
    /// The time.
    pub const LEAVE: u8 = 3;
    /// The time, and the id of the thread whose teams this one works in from then on. The depth is
    /// that of the regions in that thread.
    pub const JOIN: u8 = 4;
    /// Of an open region: the time, the size of its team, the nanoseconds that balance would have saved since
    /// the last such record, and whether it has made tasks.
    pub const TEAM: u8 = 5;
}
