//! Writes a profile's answers as text, CSV and JSON, and in other tools' formats.
//!
//! Each report is a function of a profile, a query and an [`Output`]. Names come from a target,
//! so every writer keeps them as text for its reader.

mod access;
mod bandwidth;
mod cells;
mod counted;
mod diff;
mod export;
mod figures;
mod gpu;
mod growth;
mod holders;
mod hpc;
mod io;
mod latency;
mod listing;
mod loops;
mod memory;
mod output;
mod performance_snapshot;
mod polls;
mod summary;
mod system;
mod tables;
pub mod text;
mod threading;
mod timeline;
mod trees;
mod uarch;
pub mod units;
mod waits;

pub use access::{Data, describe_line, describe_sharing, line_user_cells, write_data};
pub use cells::marked;
pub use diff::{describe_total, relative, signed, write_diff};
pub use export::*;
pub use hpc::hpc_findings;
pub use latency::{write_latency, write_slow_causes, write_story};
pub use listing::*;
pub use loops::{LOOP_HEADINGS, loop_cells, write_loops};
pub use output::*;
pub use performance_snapshot::{Advice, advice};
pub use summary::{describe_losses, describe_stacks, notes, write_summary};
pub use tables::{Numbers, key_headings, symbol_level, write_callers, write_hotspots, write_modules};
pub use timeline::write_timeline;
pub use trees::{describe_found, write_bottom_up, write_top_down};
pub use uarch::{describe_bottleneck, describe_figure, pipeline_facts, write_uarch};
pub use waits::write_waits;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Profile(#[from] farprof_profile::Error),
    #[error(
        "this format takes up to {} {what}, since they are all held in memory\n\
         Select fewer with --time-filter or --filter, or export as parquet.",
        units::count(*.limit as u64)
    )]
    TooMany { what: &'static str, limit: usize },
    #[error(
        "no sampled function has lines and the line of its declaration, which the compiler needs\n\
         Build the program with -gline-tables-only -fdebug-info-for-profiling, and collect again."
    )]
    NoLines,
    #[error("this result has no top-down tree\nRecord one with `farprof collect uarch-exploration`.")]
    NoTree,
    #[error(transparent)]
    Io(#[from] std::io::Error),
}
