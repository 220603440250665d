//! Names sampled addresses in a process of its own, so that bad debug data cannot end a run.
//! The collector's end is `farprof_collector::symbolizer`.

mod heat;
mod process;
mod rename;

pub use process::run;
pub use rename::{log_between_answers, rename};
