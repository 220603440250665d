//! The names of the metrics that several analyses have. See also [`crate::memory`] and [`crate::threading`].

pub const CPU_TIME: &str = "cpu-time";
pub const SAMPLES: &str = "samples";
pub const CALLS: &str = "calls";
pub const PAGE_FAULTS: &str = "page-faults";
