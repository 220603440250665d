//! The library that `hpc-performance` preloads. It times OpenMP regions and MPI calls, and reports
//! the stack that led to each (docs/internals/hpc.md).
//!
//! It defines none of their functions, since a process can hold several runtimes, or look for a name to
//! learn whether it has one. It redirects the imports that the loader has bound instead.
//!
//! It links against no C library, imports only a few plain names, and never allocates. The build
//! that is sent aborts on panic and has no `std`. Any other is only for checking.
#![cfg_attr(panic = "abort", no_std)]

mod arch;
mod hooks;
mod image;
mod imports;
mod lane;
mod mpi;
mod openmp;
mod stack;

use core::ffi::c_char;

#[used]
#[unsafe(link_section = ".init_array")]
static START: extern "C" fn() = start;

extern "C" fn start() {
    if lane::find_collector() {
        imports::redirect_new(true);
    }
}

/// AddressSanitizer would end a program in which a preloaded library comes before its own. That check
/// is for libraries that replace the functions it watches, and this one replaces none.
#[unsafe(no_mangle)]
pub extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    farprof_shm::kernel::die(b"farprof: the OpenMP and MPI library has failed\n")
}
