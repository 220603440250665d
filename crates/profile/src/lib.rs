//! The columnar profile and the one [`Query`] over it.
//!
//! [`Profile::open`] indexes results and reads their definitions. Every answer is then a method
//! that takes a [`Query`] and gives plain data. All of them select samples in `select.rs`, and
//! those that need stacks add weights to the merged tree of `shape.rs`: no sample's stack is
//! ever walked. The crate knows no output format and no terminal.
//!
//! Times are nanoseconds since the earliest source started.

mod access;
mod by_stack;
mod callers;
mod code;
mod concurrency;
pub mod derived;
mod detail;
mod diff;
mod error;
mod excerpt;
mod gpu;
mod groups;
mod growth;
mod hosts;
mod hpc;
mod imbalance;
mod index;
mod latency;
mod levels;
mod loops;
mod modules;
mod names;
mod open;
mod owner;
mod parallel;
mod parts;
mod polls;
mod profile;
mod query;
mod segment;
mod select;
mod shape;
mod sites;
mod summary;
mod table;
mod tally;
mod timeline;
mod tree;
mod uarch;
mod waits;
mod walk;
mod weight;
mod weights;
mod window;

pub use access::*;
pub use callers::*;
pub use code::{HotCode, LoopMode};
pub use concurrency::*;
pub use detail::*;
pub use diff::*;
pub use error::*;
pub use farprof_demangle::function_name;
use farprof_demangle::pattern;
pub use gpu::*;
pub use groups::label;
pub use growth::{GrowingSite, Pattern};
pub use hosts::HostSummary;
pub use hpc::*;
pub use imbalance::Imbalance;
pub use index::{Flaw, ResultFile};
pub use latency::*;
pub use loops::*;
pub use modules::*;
pub use names::{CUT_STACK, Place, UNSAMPLED};
pub use owner::StackMode;
pub use parts::Part;
pub use polls::*;
pub use profile::*;
pub use query::*;
pub use shape::Numbering;
pub use sites::{AllocationSite, is_library};
pub use summary::*;
pub use table::*;
pub use timeline::*;
pub use tree::*;
pub use uarch::{Breakdown, Pipeline};
pub use waits::*;
pub use walk::*;
pub use weight::{Trust, Weight};
pub use window::*;
