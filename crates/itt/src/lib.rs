//! The ITT collector: the library that `INTEL_LIBITTNOTIFY64` names, or `INTEL_LIBITTNOTIFY32`.
//!
//! An instrumented program holds Intel's stub, which calls through a table of pointers. At its
//! first call it loads this library and asks it to fill the table. No other program loads it.
//!
//! It links against no C library, imports only a few plain names, and never allocates. The build
//! that is sent aborts on panic and has no `std`. Any other is only for checking.
#![cfg_attr(panic = "abort", no_std)]

mod api;
mod counters;
mod ignored;
mod names;
mod nvtx;
mod thread;

use core::ffi::{CStr, c_char, c_void};
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Release;

/// An entry of the stub's table, which ends with one that has no name.
#[repr(C)]
struct Entry {
    name: *const c_char,
    pointer: &'static AtomicPtr<c_void>,
    initializer: *mut c_void,
    /// What to call when the collector lacks the function. Often null.
    fallback: *mut c_void,
    group: u32,
}

/// The stub's table, from its `__itt_global`: seven words, a mutex, the handle of this library,
/// two more words, and then the table.
///
/// # Safety
/// `global` must be a stub's.
unsafe fn table_of(global: *const usize) -> *const Entry {
    // A mutex has five words, but six with glibc on aarch64, of which the last is zero.
    // SAFETY: the structure is longer than that.
    unsafe {
        let handle = match cfg!(target_pointer_width = "32") {
            // There the first field has two words, and a mutex six.
            true => 14,
            false => 12 + usize::from(*global.add(12) == 0),
        };
        *global.add(handle + 3) as *const Entry
    }
}

/// Each stub in the process calls it once.
///
/// # Safety
/// `global` must be a stub's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn __itt_api_init(global: *const usize, _groups: u32) {
    // Without a collector, as in a child that outlives it, the program runs as it does alone.
    let is_heard = thread::join_collector();
    // SAFETY: the table and its names last as long as the stub, and only the last entry lacks a pointer.
    unsafe {
        let mut entry = table_of(global);
        while !(*entry).name.is_null() {
            let Entry { name, pointer, fallback, .. } = *entry;
            let own = api::function(CStr::from_ptr(name).to_bytes()).filter(|_| is_heard);
            pointer.store(own.unwrap_or(fallback), Release);
            entry = entry.add(1);
        }
    }
}

#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    farprof_shm::kernel::die(b"farprof: the ITT library has failed\n")
}
