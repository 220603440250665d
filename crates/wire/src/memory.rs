//! The names that the memory-consumption analysis gives its data.

pub const ALLOC_BYTES: &str = "alloc-bytes";
pub const ALLOC_COUNT: &str = "alloc-count";
pub const SHORT_LIVED: &str = "short-lived";
pub const PEAK_BYTES: &str = "peak-bytes";
pub const LEAKED_BYTES: &str = "leaked-bytes";

/// The keys of its labels.
pub const KIND: &str = "kind";
pub const SIZE: &str = "size";

/// Its gauges.
pub const HEAP_BYTES: &str = "heap-bytes";
pub const MMAP_BYTES: &str = "mmap-bytes";
pub const RESIDENT_BYTES: &str = "resident-bytes";
