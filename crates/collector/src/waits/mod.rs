//! What the sources of waits share: inspecting a blocked thread, finding the cause, and writing the wait.

pub mod cause;
mod descriptors;
pub mod inspection;
mod nesting;
pub mod owners;
pub mod role;
pub mod rows;
pub mod schedstat;
pub mod site;
mod variables;
