//! All that depends on the architecture: where the kernel's register set holds the parts of a system
//! call, how a call that a stop interrupted is restarted, [`crate::ptrace::resume_stub`] and
//! [`crate::errand::stub`].

pub mod arm;
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "arm", path = "armv7.rs")]
#[cfg_attr(target_arch = "riscv64", path = "riscv64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod native;

pub use native::*;
