//! Writes records through the heap shim.

use core::ffi::c_void;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU64};

use farprof_shm::gpu::{MAX_NAME_BYTES, MAX_WORDS, Status, kind};
use farprof_shm::kernel;

static WRITE_RECORD: AtomicPtr<c_void> = AtomicPtr::new(null_mut());
static CLOCK_OFFSET: AtomicU64 = AtomicU64::new(0);
/// The keys of what has been defined lately.
static DEFINED: [AtomicU64; 4096] = [const { AtomicU64::new(0) }; 4096];

/// Returns whether the shim is there.
pub fn connect() -> bool {
    let Some(write) = crate::c::symbol(null_mut(), c"farprof_write_record") else { return false };
    CLOCK_OFFSET.store(kernel::clock_offset(), Relaxed);
    WRITE_RECORD.store(write, Relaxed);
    true
}

#[inline]
fn send(words: &[u64], has_stack: bool) -> bool {
    type Write = unsafe extern "C" fn(*const u64, usize, bool) -> bool;
    // SAFETY: that is the shim's function, or null.
    unsafe {
        let write = core::mem::transmute::<*mut c_void, Option<Write>>(WRITE_RECORD.load(Relaxed));
        write.is_some_and(|write| write(words.as_ptr(), words.len(), has_stack))
    }
}

pub fn write(words: &[u64]) -> bool {
    send(words, false)
}

#[inline]
pub fn write_with_stack(words: &[u64]) -> bool {
    send(words, true)
}

/// Returns whether a collector hears it.
pub fn status(status: Status, detail: u64) -> bool {
    write(&[kind::STATUS, status as u64, detail, CLOCK_OFFSET.load(Relaxed)])
}

pub fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ product >> 32
}

/// Calls `define`, unless that has lately succeeded for this key, which is a hash.
pub fn once(key: u64, define: impl FnOnce() -> bool) {
    let slot = &DEFINED[key as usize % DEFINED.len()];
    if slot.load(Acquire) != key && define() {
        slot.store(key, Release);
    }
}

fn word_of(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte))
}

/// The hash by which the collector knows a name.
pub fn name(text: &[u8]) -> u64 {
    const PIECE_BYTES: usize = 8 * (MAX_WORDS - 3);
    let text = text.get(..MAX_NAME_BYTES).unwrap_or(text);
    let hash = text.chunks(8).map(word_of).fold(1, mix);
    once(hash, || {
        text.chunks(PIECE_BYTES).enumerate().all(|(index, piece)| {
            let mut words = [0; MAX_WORDS];
            words[..3].copy_from_slice(&[kind::NAME, hash, (index * PIECE_BYTES) as u64]);
            words[3..].iter_mut().zip(piece.chunks(8)).for_each(|(word, bytes)| *word = word_of(bytes));
            write(&words[..3 + piece.len().div_ceil(8)])
        })
    });
    hash
}

/// Text with no heap behind it. What does not fit is cut, and a zero always follows.
pub struct Text {
    bytes: [u8; 1024],
    length: usize,
}

impl Text {
    pub fn of(parts: &[&[u8]]) -> Self {
        let mut text = Self { bytes: [0; 1024], length: 0 };
        let room = text.bytes.iter_mut().take(1023);
        text.length = room.zip(parts.iter().copied().flatten()).map(|(slot, byte)| *slot = *byte).count();
        text
    }

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.length]
    }

    pub fn as_ptr(&self) -> *const core::ffi::c_char {
        self.bytes.as_ptr().cast()
    }
}
