//! The collector's end of the symbolizer: the process that names sampled addresses, apart from the
//! collector so that bad debug data cannot end a run.

mod handle;
pub mod protocol;

pub use self::handle::SymbolizerHandle;
pub use self::protocol::Stamp;
