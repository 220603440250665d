//! The names of the [`crate::Counter`]s that a snapshot's advice is drawn from.

pub const CPU_TIME: &str = "CPU time";
pub const BUSY_CPUS: &str = "CPUs busy, on average";
pub const UTILISATION: &str = "utilisation of all CPUs";
pub const KERNEL_SHARE: &str = "CPU time in the kernel";
pub const IPC: &str = "instructions per cycle";
pub const CACHE_MISS_RATE: &str = "cache miss rate";
pub const BRANCH_MISS_RATE: &str = "branch miss rate";
pub const BAD_SPECULATION: &str = "bad speculation";
pub const FRONT_END: &str = "front-end bound";
pub const BACK_END: &str = "back-end bound";
pub const PAGE_FAULTS: &str = "page faults";
pub const MAJOR_FAULTS: &str = "major faults";
pub const SWITCHES: &str = "context switches";
pub const IO_WAIT: &str = "I/O wait";
pub const CPU_WAIT: &str = "wait for a CPU";
pub const PEAK_MEMORY: &str = "peak memory";
