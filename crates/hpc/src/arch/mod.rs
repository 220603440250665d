//! All of the library's assembly.
//!
//! There are [`STUBS`] stubs, each [`STUB_BYTES`] long. Each lays its caller's arguments out as a
//! [`crate::hooks::Call`], and passes that to [`crate::hooks::handle`] with an address within itself.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod native;

#[cfg(not(any(target_arch = "aarch64", target_arch = "x86_64")))]
compile_error!("this architecture needs a file of its own in this directory");

pub use native::*;

/// Open MPI's Fortran bindings import about 450 functions.
pub const STUBS: usize = 1024;
pub const STUB_BYTES: usize = 16;

unsafe extern "C" {
    pub safe static farprof_hpc_stubs: [u8; STUBS * STUB_BYTES];
}

core::arch::global_asm!(
    ".pushsection .tbss,\"awT\",%nobits",
    ".balign 8",
    ".globl farprof_hpc_thread",
    ".hidden farprof_hpc_thread",
    ".type farprof_hpc_thread,%object",
    "farprof_hpc_thread: .zero {bytes}",
    ".popsection",
    bytes = const size_of::<crate::lane::Thread>(),
);
