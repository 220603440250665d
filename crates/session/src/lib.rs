//! What both ends of a session share: the link between them, and the growing result file.
//!
//! It knows nothing of transports, processes or what a profile means.

mod link;
mod result_file;

pub use link::*;
pub use result_file::*;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Locks `mutex`, even if a thread has panicked while holding it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
