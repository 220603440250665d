//! Processors' events and top-down trees: what to count, and what the counts mean.
//!
//! A [`Model`] comes from `builtin.txt`, with a vendor's tables laid over it. [`plan`] turns it into groups
//! of counters, and [`Evidence`] turns their counts into figures. Only `tables` reads files.

mod advice;
pub mod arm;
mod builtin;
mod estimate;
pub mod formula;
mod groups;
pub mod intel;
mod model;
mod plan;
mod processor;
mod tables;

pub use advice::advice;
pub use estimate::{Counts, Evidence, Figure, SLICES, Times};
pub use model::{Definition, Event, Model};
pub use plan::{Request, plan};
pub use processor::{Processor, kind_of};
pub use tables::{Tables, answer};

use farprof_wire::uarch::Node;

/// Limits on a tree, whether from a table or from a result. The vendors' largest have a tenth of each.
pub const MAX_NODES: usize = 2000;
pub const MAX_COUNTERS: usize = 2000;
pub const MAX_LEVEL: u8 = 60;

/// The cause, and on a second line the next step.
pub type Result<T, E = String> = std::result::Result<T, E>;

/// The node above each of `nodes`.
pub fn parents(nodes: &[Node]) -> Vec<Option<usize>> {
    let mut above = Vec::new();
    let parent = |(place, node): (usize, &Node)| {
        above.truncate(usize::from(node.level).saturating_sub(1));
        let parent = above.last().copied();
        above.push(place);
        parent
    };
    nodes.iter().enumerate().map(parent).collect()
}
