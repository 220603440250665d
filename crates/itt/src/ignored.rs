//! Stands for the ITT functions that are not recorded, so that the summary can say which were called.

use core::ffi::c_void;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use farprof_shm::itt::{IGNORED, kind, stamp};

use crate::thread::with_thread;

static IS_TOLD: [AtomicBool; IGNORED.len()] = [const { AtomicBool::new(false) }; IGNORED.len()];

pub fn function(name: &[u8]) -> Option<*mut c_void> {
    let functions: [extern "C" fn() -> usize; IGNORED.len()] =
        [tell::<0>, tell::<1>, tell::<2>, tell::<3>, tell::<4>, tell::<5>, tell::<6>, tell::<7>, tell::<8>];
    let family = IGNORED.iter().position(|family| match family.strip_suffix('*') {
        Some(start) => name.starts_with(start.as_bytes()),
        None => name == family.as_bytes(),
    })?;
    Some(functions[family] as _)
}

/// It returns what the stub does when there is no collector.
extern "C" fn tell<const FAMILY: usize>() -> usize {
    if !IS_TOLD[FAMILY].load(Relaxed) {
        with_thread(|thread| {
            IS_TOLD[FAMILY].store(thread.write(kind::IGNORED, stamp(0, FAMILY as u32), []), Relaxed)
        });
    }
    0
}
