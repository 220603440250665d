//! What the GPU library says, in [`crate::heap::kind::GUEST`] records of the heap shim's lanes.

/// Longer names are cut.
pub const MAX_NAME_BYTES: usize = 1 << 14;
/// The most words of a record, without its stack's number.
pub const MAX_WORDS: usize = 200;
/// In a launch's id: it is OpenCL's, and so has exactly one piece of work.
pub const OPENCL_LAUNCH: u64 = 1 << 63;

/// A record's first word, each with the words that follow. Times are the process's monotonic clock's.
pub mod kind {
    /// The index of a [`super::Status`], a detail, and the process's [`crate::kernel::clock_offset`].
    pub const STATUS: u64 = 0;
    /// Defines a name, for all processes: its hash, where this piece starts in it, then bytes padded with zeros.
    pub const NAME: u64 = 1;
    /// Defines a queue: its key, its device's key and name, and its number if it is a CUDA stream.
    pub const QUEUE: u64 = 2;
    /// A call that gives the device work: its id, and the times before and after it. It has a stack.
    pub const LAUNCH: u64 = 3;
    /// Work that is done: its launch's id, its queue's key, its name, its bytes, its start and its end.
    /// OpenCL's times are the device's, and one more says when the launch queued it.
    pub const WORK: u64 = 4;
    /// The thread has waited for a device: from when, and until when. It has a stack.
    pub const SYNCHRONIZE: u64 = 5;
}

/// The names of all work but kernels.
pub mod task {
    pub const HOST_TO_DEVICE: &str = "[copy host to device]";
    pub const DEVICE_TO_HOST: &str = "[copy device to host]";
    pub const DEVICE_TO_DEVICE: &str = "[copy device to device]";
    pub const HOST_TO_HOST: &str = "[copy host to host]";
    pub const PEER_TO_PEER: &str = "[copy peer to peer]";
    /// Of unknown direction, as within shared virtual memory.
    pub const COPY: &str = "[copy]";
    pub const FILL: &str = "[fill]";
    pub const MAP: &str = "[map]";
    pub const UNMAP: &str = "[unmap]";
    pub const MIGRATE: &str = "[migrate]";
    pub const NATIVE_KERNEL: &str = "[native kernel]";
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    OpenClStarted,
    /// The detail is CUPTI's version.
    CudaStarted,
    /// CUPTI has handed over all its records.
    CudaFlushed,
    NoCupti,
    /// The detail is its version.
    UnknownCupti,
    /// The detail is CUPTI's error.
    CuptiFailed,
    /// The program had CUPTI first, or has taken it over.
    OtherSubscriber,
    /// The detail counts the work whose records the driver dropped, or whose times it did not give.
    Dropped,
}

impl Status {
    pub const ALL: [Self; 8] = [
        Self::OpenClStarted,
        Self::CudaStarted,
        Self::CudaFlushed,
        Self::NoCupti,
        Self::UnknownCupti,
        Self::CuptiFailed,
        Self::OtherSubscriber,
        Self::Dropped,
    ];
}
