//! Stands for the ITT functions that are not recorded, so that the summary can say which were called.

use core::ffi::c_void;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use farprof_shm::itt::{IGNORED, kind, stamp};

use crate::names::Domain;
use crate::thread::with_thread;

/// LLVM's OpenMP runtime adds metadata in this domain by itself, which the program never asked for.
const RUNTIME_DOMAIN: &[u8] = b"OMP Metadata";

static IS_TOLD: [AtomicBool; IGNORED.len()] = [const { AtomicBool::new(false) }; IGNORED.len()];

pub fn function(name: &[u8]) -> Option<*mut c_void> {
    let functions: [extern "C" fn(*const Domain) -> usize; IGNORED.len()] =
        [tell::<0>, tell::<1>, tell::<2>, tell::<3>, tell::<4>, tell::<5>, tell::<6>, tell::<7>, tell::<8>];
    let family = IGNORED.iter().position(|family| match family.strip_suffix('*') {
        Some(start) => name.starts_with(start.as_bytes()),
        None => name == family.as_bytes(),
    })?;
    Some(functions[family] as _)
}

/// It returns what the stub does when there is no collector.
extern "C" fn tell<const FAMILY: usize>(first: *const Domain) -> usize {
    let domain = match IGNORED[FAMILY] {
        // SAFETY: the first argument of each of these is a domain.
        "__itt_metadata_*" => unsafe { first.as_ref() },
        _ => None,
    };
    if !IS_TOLD[FAMILY].load(Relaxed) && domain.is_none_or(|domain| domain.handle.bytes() != RUNTIME_DOMAIN) {
        with_thread(|thread| {
            IS_TOLD[FAMILY].store(thread.write(kind::IGNORED, stamp(0, FAMILY as u32), []), Relaxed)
        });
    }
    0
}
