//! The Linux interfaces that the agent uses.
pub mod arch;
pub mod aux_ring;
pub mod bpf;
pub mod children;
pub mod clock;
pub mod directories;
pub mod errand;
mod free_memory;
pub mod memory;
pub mod perf;
pub mod probe;
pub mod procfs;
pub mod ptrace;
pub mod ring;
mod run_clock;
pub mod shared;
pub mod signals;
pub mod stale_stack_pointer;
pub mod stop;
pub mod tracefs;
pub mod tracer;
pub mod wakeups;

pub use free_memory::{free_memory, scarce_memory, table_halvings};
