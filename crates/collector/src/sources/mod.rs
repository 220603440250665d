//! The sources of data, one directory each. None imports another: what they share is a level up.

#[cfg(full_port)]
pub mod access;
pub mod awaits;
pub mod bandwidth;
#[cfg(full_port)]
pub mod calls;
pub mod children;
pub mod counters;
pub mod cpu;
pub mod events;
pub mod faults;
#[cfg(full_port)]
pub mod gpu;
pub mod heap;
#[cfg(full_port)]
pub mod hpc;
#[cfg(full_port)]
pub mod io;
pub mod itt;
pub mod polled;
#[cfg(full_port)]
pub mod polls;
pub mod probes;
pub mod ptrace;
#[cfg(feature = "replay")]
pub mod replay;
pub mod resident;
pub mod spans;
pub mod switches;
pub mod system;
pub mod titles;
