//! The names that a result of `io` gives its data.

pub const IO_BYTES: &str = "io-bytes";
pub const IO_COUNT: &str = "io-count";
pub const IO_TIME: &str = "io-time";
/// The kernel's account of what was fetched from storage, or was written to the cache for it.
pub const STORAGE_BYTES: &str = "storage-bytes";
/// Of the requests that block devices got.
pub const DEVICE_BYTES: &str = "device-bytes";
pub const DEVICE_COUNT: &str = "device-count";
pub const DEVICE_TIME: &str = "device-time";

pub const IO_OBJECT: &str = "io-object";
pub const IO_OP: &str = "io-op";
pub const IO_DEVICE: &str = "io-device";
/// One of [`LATENCIES`].
pub const IO_LATENCY: &str = "io-latency";
/// `major` or `minor`, for a fault.
pub const IO_FAULT: &str = "io-fault";
/// [`INFERRED`] where a call has the stack of others that were made from the same place.
pub const IO_STACK: &str = "io-stack";
pub const INFERRED: &str = "inferred";

pub const READ: &str = "read";
pub const WRITE: &str = "write";
pub const FAULT: &str = "fault";

/// The classes of latency, each with the nanoseconds at which it starts.
pub const LATENCIES: [(u64, &str); 7] = [
    (0, "under 10us"),
    (10_000, "10us-100us"),
    (100_000, "100us-1ms"),
    (1_000_000, "1ms-10ms"),
    (10_000_000, "10ms-100ms"),
    (100_000_000, "100ms-1s"),
    (1_000_000_000, "over 1s"),
];
