//! What the sources of CPU time share: the sampling events, and the check against the kernel's account.

pub mod accounts;
pub mod cpu_clock;
mod cycles;
mod pool;
