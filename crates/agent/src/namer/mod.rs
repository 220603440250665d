//! Names sampled addresses in a process of its own, so that bad debug data cannot end a run.
//!
//! [`Namer`] is the collector's handle, and [`run`] is the process.

mod handle;
mod heat;
mod process;
mod protocol;
mod rename;

pub use handle::Namer;
pub use process::run;
pub use protocol::Stamp;
pub use rename::rename;
