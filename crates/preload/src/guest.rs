//! Lets another of farprof's libraries write records, with the stacks that the shim knows how to take.

use farprof_shm::gpu::MAX_WORDS;

/// Returns whether the record was written.
#[unsafe(no_mangle)]
unsafe extern "C" fn farprof_write_record(words: *const u64, length: usize, has_stack: bool) -> bool {
    // SAFETY: the caller has that many words.
    let words = unsafe { core::slice::from_raw_parts(words, length.min(MAX_WORDS)) };
    crate::thread::with(|thread| thread.write_for_guest(words, has_stack)) == Some(true)
}
