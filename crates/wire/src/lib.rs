//! Messages between farprof's processes, and the result format (docs/internals/result-format.md).
//!
//! Everything read here may come from a hostile target or a damaged file, so each size is
//! bounded before anything is allocated for it. The crate has no I/O policy of its own.

pub mod access;
mod chunk;
pub mod collector;
mod columns;
mod decoder;
pub mod doctor;
pub mod fence;
pub mod format1;
pub mod gpu;
pub mod hpc;
pub mod io;
pub mod latency;
pub mod link;
pub mod log;
pub mod measures;
pub mod memory;
pub mod metrics;
mod names;
pub mod polls;
mod record;
mod samples;
pub mod session;
mod stacks;
pub mod system;
pub mod threading;
pub mod uarch;
mod writer;

pub use chunk::*;
pub use decoder::*;
pub use names::*;
pub use record::*;
pub use samples::*;
pub use stacks::*;
pub use writer::*;

/// Why some bytes are not a result, or not a whole one.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("it is not a farprof result")]
    NotAResult,
    #[error("it has format version {0}, and this farprof reads versions up to {FORMAT_VERSION}")]
    OtherVersion(u32),
    #[error("it is cut off")]
    CutOff,
    #[error("a checksum does not match")]
    Checksum,
    #[error("it holds malformed {0}")]
    Malformed(&'static str),
    #[error("it is over the limit on {0}")]
    OverLimit(&'static str),
}
