//! The library of `gpu-offload`: an OpenCL layer, and what CUDA's driver loads to start CUPTI.
//!
//! It is preloaded beside the heap shim, which takes its stacks and carries its records. It does nothing
//! until a driver calls it. It links against no C library, and imports only a few plain names.
//!
//! The build that is sent aborts on panic and has no `std`. Any other is only for checking.
#![cfg_attr(panic = "abort", no_std)]

mod c;
mod cuda;
mod opencl;
mod report;

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    farprof_shm::kernel::die(b"farprof: the GPU library has failed\n")
}
