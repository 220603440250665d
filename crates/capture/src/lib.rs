//! Turns perf records, live or from a file, into unwound and interned samples.
//!
//! It knows nothing of the running kernel: the caller opens files ([`Loader`]), reads live
//! stacks ([`LiveStacks`]), and gives it events in time order.

mod ahead;
mod capture;
mod deep;
mod holes;
mod module;
pub mod perf;
mod rewriter;
mod rules;
mod space;
mod steady;
mod tasks;
mod unwinder;

pub use ahead::Batch;
pub use capture::{Capture, Moment, StackSample, Unwound, UserStack};
pub use deep::LiveStacks;
pub use module::{FileIdentity, LoadedModule, Loader, MappedFile};
pub use rewriter::{Rewriter, Walked};
pub use space::{AddressSpace, Origin};
pub use tasks::{TaskEvent, Tasks, is_cut_name};
