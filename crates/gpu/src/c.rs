//! What is used of the program's C library.

use core::ffi::{CStr, c_char, c_int, c_void};

pub const RTLD_LAZY: c_int = 1;
pub const RTLD_NOLOAD: c_int = 4;

unsafe extern "C" {
    pub fn dlopen(path: *const c_char, flags: c_int) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> *mut c_void;
    /// It fills in the path of the file that holds the address, and three more words.
    pub fn dladdr(address: *const c_void, about: &mut [*const c_char; 4]) -> c_int;
    pub safe fn malloc(bytes: usize) -> *mut c_void;
    pub fn free(block: *mut c_void);
    pub safe fn usleep(microseconds: u32) -> c_int;
    fn getenv(name: *const c_char) -> *const c_char;
    fn __cxa_atexit(handler: extern "C" fn(), argument: usize, library: usize) -> c_int;
    fn pthread_create(
        thread: &mut usize,
        options: usize,
        run: extern "C" fn() -> usize,
        argument: usize,
    ) -> c_int;
    fn pthread_sigmask(how: c_int, new: &[u64; 16], old: &mut [u64; 16]) -> c_int;
}

/// In a library from `dlopen`, or with null in the whole program.
pub fn symbol(library: *mut c_void, name: &CStr) -> Option<*mut c_void> {
    // SAFETY: the name ends with a zero.
    Some(unsafe { dlsym(library, name.as_ptr()) }).filter(|address| !address.is_null())
}

pub fn variable(name: &CStr) -> Option<&'static [u8]> {
    // SAFETY: both strings end with a zero.
    unsafe { getenv(name.as_ptr()).as_ref().map(|value| CStr::from_ptr(value).to_bytes()) }
}

/// Handlers run in reverse order, so one that is added after a driver has loaded runs before its teardown.
pub fn at_exit(handler: extern "C" fn()) {
    // SAFETY: this library is never unloaded.
    unsafe { __cxa_atexit(handler, 0, 0) };
}

/// The thread blocks all signals, which are meant for the program's own.
pub fn start_thread(run: extern "C" fn() -> usize) {
    const SIG_SETMASK: c_int = 2;
    let mut own = [0; 16];
    // SAFETY: a signal set has 16 words.
    unsafe {
        pthread_sigmask(SIG_SETMASK, &[u64::MAX; 16], &mut own);
        pthread_create(&mut 0, 0, run, 0);
        pthread_sigmask(SIG_SETMASK, &own, &mut [0; 16]);
    }
}
