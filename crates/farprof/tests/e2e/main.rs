//! End-to-end tests: the real binary, real logins and compilers, and programs whose profile is known
//! from their source. They are one test binary, so that they link once.

mod adding_up;
mod architectures;
mod attach;
mod boards;
mod broken_links;
mod calls;
mod conservation;
mod control;
mod debug_log;
mod deployment;
mod doctor;
mod emulated;
mod events;
mod exports;
mod fault_points;
mod fleet;
mod gpu;
mod holdups;
mod hotspots;
mod hpc;
mod import;
mod io;
mod itt;
mod java;
mod joining;
mod joining_harm;
mod ladder;
mod latency;
mod launch;
mod limits;
mod logins;
mod loops;
mod manual;
mod memory;
mod memory_access;
mod memory_harm;
mod memory_ladder;
mod node;
mod php;
mod polling;
mod production;
mod python;
mod reports;
mod ruby;
mod running;
mod runtimes;
mod sampling;
mod stacks;
mod stored;
mod symbols;
mod system_overview;
mod threading;
mod uarch;
#[cfg(target_arch = "x86_64")]
mod unwinding_truth;
mod vtune;
mod web;

use farprof_testkit::{Host, Program};

fn host() -> Host {
    Host::new(env!("CARGO_BIN_EXE_farprof"))
}

/// A source file of tests/fixtures.
fn fixture(file: &str) -> Program {
    Program::new(format!("{}/tests/fixtures/{file}", env!("CARGO_MANIFEST_DIR")))
}
