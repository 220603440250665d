//! What the sources of waits share: looking at a blocked thread, finding the cause, and writing the wait.

pub mod cause;
mod descriptors;
pub mod look;
pub mod rows;
pub mod schedstat;
pub mod sighting;
mod variables;
