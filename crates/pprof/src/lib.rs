//! pprof's format, which `import` reads and `report` writes.

pub mod proto;

use farprof_wire::Unit;
use farprof_wire::memory::{ALLOC_BYTES, ALLOC_COUNT};
use farprof_wire::metrics::CPU_TIME;

/// Our name and the usual one in pprof, for the metrics that both have.
pub const METRIC_NAMES: [(&str, &str, Unit); 3] = [
    (CPU_TIME, "cpu", Unit::Nanoseconds),
    (ALLOC_BYTES, "alloc_space", Unit::Bytes),
    (ALLOC_COUNT, "alloc_objects", Unit::Count),
];
