//! The names that a result of `system-overview` gives its data.

/// The kernel's own account of each CPU, interrupts included.
pub const BUSY_TIME: &str = "busy-time";
pub const INTERRUPT_TIME: &str = "interrupt-time";
pub const INTERRUPT_COUNT: &str = "interrupt-count";
pub const STEAL_TIME: &str = "steal-time";
pub const THROTTLED_TIME: &str = "throttled-time";
/// While any task of the machine, or of one cgroup, waited for memory.
pub const MEMORY_STALL_TIME: &str = "memory-stall-time";
pub const CGROUP_STALL_TIME: &str = "cgroup-stall-time";
pub const RECLAIMED_BYTES: &str = "reclaimed-bytes";
pub const LOCK_TIME: &str = "lock-time";
pub const LOCK_COUNT: &str = "lock-count";

pub const CGROUP: &str = "cgroup";
pub const INTERRUPT: &str = "interrupt";
pub const KERNEL_LOCK: &str = "kernel-lock";
