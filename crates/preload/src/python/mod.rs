//! Finds a Python interpreter in the process, and says when its frames may be read.
//!
//! A thread's frames stay put while it allocates, unless the interpreter is ending or being unloaded.
//! Then no new reader starts, and whatever would unmap memory waits for the others.

mod frames;

use core::mem::{MaybeUninit, transmute};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};
use core::time::Duration;

use farprof_cpython::Layout;
use farprof_shm::kernel;

pub use self::frames::Frames;
use crate::code::Mapping;
use crate::image::Image;

/// A reader that takes more milliseconds than this is stopped, or is this thread under a signal handler.
const MAX_NAPS: usize = 200;

struct Interpreter {
    layout: Layout,
    this_thread_state: extern "C" fn() -> u64,
    is_finalizing: extern "C" fn() -> i32,
    mapping: Mapping,
}

static IS_FOUND: AtomicBool = AtomicBool::new(false);
/// Written only while the flag is clear.
static mut INTERPRETER: MaybeUninit<Interpreter> = MaybeUninit::uninit();
static READERS: AtomicU32 = AtomicU32::new(0);
/// How many threads are in `dlclose`.
static UNLOADERS: AtomicU32 = AtomicU32::new(0);
/// Counts the calls of `munmap`, after which a page must be checked again.
static UNMAPPINGS: AtomicU32 = AtomicU32::new(0);

/// Takes the file as the interpreter, if it is the first one. Only one thread may call it at a time.
pub fn adopt(image: &Image, mapping: Mapping) -> Option<()> {
    // Only the layouts of 64-bit builds are known.
    (crate::os::WORD == 8 && !IS_FOUND.load(Acquire)).then_some(())?;
    let this_thread_state = image.function(c"PyGILState_GetThisThreadState")?;
    let is_finalizing = image.function(c"Py_IsFinalizing").or_else(|| image.function(c"_Py_IsFinalizing"))?;
    // SAFETY: the symbol is a constant word, and the functions have these types. No one reads until the flag is set.
    unsafe {
        let version = image.function(c"Py_Version").map(|address| (address as *const u32).read());
        INTERPRETER = MaybeUninit::new(Interpreter {
            layout: Layout::of_build(version, |name| image.function(name).is_some()).ok()?,
            this_thread_state: transmute::<usize, extern "C" fn() -> u64>(this_thread_state),
            is_finalizing: transmute::<usize, extern "C" fn() -> i32>(is_finalizing),
            mapping,
        });
    }
    IS_FOUND.store(true, Release);
    Some(())
}

#[inline]
fn interpreter() -> Option<&'static Interpreter> {
    // SAFETY: it was written before the flag was set.
    IS_FOUND.load(Acquire).then(|| unsafe { &*(&raw const INTERPRETER).cast() })
}

/// The interpreter stays loaded while `work` runs.
#[inline]
fn as_reader<T>(work: impl FnOnce(&Interpreter) -> Option<T>) -> Option<T> {
    READERS.fetch_add(1, SeqCst);
    let result = (UNLOADERS.load(SeqCst) == 0).then(interpreter).flatten().and_then(work);
    READERS.fetch_sub(1, Release);
    result
}

fn wait_for_readers() {
    for _ in 0..MAX_NAPS {
        let readers @ 1.. = READERS.load(SeqCst) else { return };
        kernel::wait(&READERS, readers, Duration::from_millis(1));
    }
}

pub fn before_unmapping() {
    if IS_FOUND.load(Relaxed) {
        UNMAPPINGS.fetch_add(1, SeqCst);
        if as_reader(|python| Some((python.is_finalizing)())) != Some(0) {
            wait_for_readers();
        }
    }
}

pub fn while_unloading<T>(unload: impl FnOnce() -> T) -> T {
    UNLOADERS.fetch_add(1, SeqCst);
    wait_for_readers();
    let result = unload();
    if interpreter().is_some_and(|python| !python.mapping.is_intact()) {
        IS_FOUND.store(false, Release);
    }
    // A destructor may have forked.
    let _ = UNLOADERS.fetch_update(SeqCst, Relaxed, |count| count.checked_sub(1));
    result
}

/// For when the shim no longer sees `dlclose`.
pub fn forget() {
    IS_FOUND.store(false, Release);
}

/// The child lacks the threads that were counted.
pub fn recover_from_fork() {
    READERS.store(0, Relaxed);
    UNLOADERS.store(0, Relaxed);
}
