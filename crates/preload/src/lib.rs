//! The heap shim: a library that is preloaded into a program, or joins one that runs, and reports its allocations.
//!
//! One build serves every C library. It links against none, imports only a few plain names, and
//! makes its own system calls, as few as it can once the program runs. It never allocates through the program's allocator, starts no
//! thread, keeps no descriptor open, and takes none of the loader's locks while it records.
//!
//! The build that is sent aborts on panic and has no `std`. Any other is only for checking.
#![cfg_attr(panic = "abort", no_std)]

mod allocate;
mod arch;
mod aside;
mod code;
mod environment;
mod exec;
mod footprint;
mod guest;
mod image;
mod joined;
mod limits;
mod mappings;
mod marks;
mod next;
mod operators;
mod os;
mod plugins;
mod process;
mod python;
mod sampler;
mod sanitizer;
mod seccomp;
mod settings;
mod stack;
mod thread;

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    os::die(b"farprof: the heap shim has failed\n")
}
