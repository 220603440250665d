//! The names that the memory-consumption analysis gives its data.

use crate::{Aggregation, Metric, Unit};

pub const ALLOC_BYTES: &str = "alloc-bytes";
pub const ALLOC_COUNT: &str = "alloc-count";
pub const SHORT_LIVED: &str = "short-lived";
pub const PEAK_BYTES: &str = "peak-bytes";
pub const LEAKED_BYTES: &str = "leaked-bytes";
pub const PEAK_RESIDENT: &str = "peak-resident";

/// The keys of its labels.
pub const KIND: &str = "kind";
pub const SIZE: &str = "size";

/// Its gauges.
pub const HEAP_BYTES: &str = "heap-bytes";
pub const MMAP_BYTES: &str = "mmap-bytes";
pub const RESIDENT_BYTES: &str = "resident-bytes";

/// How the warning starts that a running process was not to be joined. The summary then gives the command that does.
pub const NOT_JOINED: &str = "Frees and leaks are not seen without the heap shim.";

/// One of the metrics above, with how it adds up.
pub fn metric(name: &str, unit: Unit) -> Metric {
    let aggregation = match name {
        PEAK_BYTES | PEAK_RESIDENT => Aggregation::Peak,
        LEAKED_BYTES | HEAP_BYTES | MMAP_BYTES | RESIDENT_BYTES => Aggregation::Level,
        _ => Aggregation::Sum,
    };
    Metric { aggregation, ..Metric::new(name, unit) }
}

/// The gauges whose sum a metric is the peak of.
pub fn gauges_of(peak: &str) -> &'static [&'static str] {
    match peak {
        PEAK_BYTES => &[HEAP_BYTES, MMAP_BYTES],
        PEAK_RESIDENT => &[RESIDENT_BYTES],
        _ => &[],
    }
}
