//! The collector's end of the symbolizer: the process that names sampled addresses, apart from the
//! collector so that bad debug data cannot end a run.

mod handle;
mod log;
pub mod protocol;

pub use self::handle::SymbolizerHandle;
pub use self::log::start_log_if_asked;
pub use self::protocol::Stamp;
