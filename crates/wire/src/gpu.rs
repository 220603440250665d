//! The names that a result of `gpu-offload` gives its data.

/// Each sample is one kernel or copy, from its start on the device, with the thread and stack of its launch.
pub const WORK: &str = "GPU work";
pub const GPU_TIME: &str = "gpu-time";
pub const GPU_COUNT: &str = "gpu-count";
pub const GPU_BYTES: &str = "gpu-bytes";
/// From the launch to the start on the device.
pub const GPU_QUEUED_TIME: &str = "gpu-queued-time";

/// Each sample is one call that waited for a device.
pub const SYNCHRONIZATIONS: &str = "GPU synchronizations";
pub const GPU_SYNC_TIME: &str = "gpu-sync-time";
pub const GPU_SYNC_COUNT: &str = "gpu-sync-count";

/// A kernel's name, or in brackets the kind of a copy.
pub const GPU_TASK: &str = "gpu-task";
pub const GPU_DEVICE: &str = "gpu-device";
pub const GPU_QUEUE: &str = "gpu-queue";

/// The module of the frames that stand for work on a device.
pub const MODULE: &str = "[gpu]";
