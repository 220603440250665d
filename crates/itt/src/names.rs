//! Interns the names of domains, tasks and events, without a lock.
//!
//! Some programs make a handle anew for each task, so a known name must be quick to find.

use core::ffi::{CStr, c_char};
use core::ptr;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicI32, AtomicPtr, AtomicU32, AtomicU64, AtomicUsize};

use farprof_shm::itt::MAX_NAME_BYTES;
use farprof_shm::kernel;

use crate::thread::Thread;

const SLOTS: usize = 1 << 17;
const MAX_PROBES: usize = 64;
/// Names are stored in chunks that are mapped as needed, since address space counts against the program's limits.
const CHUNK_WORDS: usize = 32 << 10;
const CHUNKS: usize = 128;

/// `__itt_domain`. The stub makes some itself, before it has loaded us.
#[repr(C)]
pub struct Domain {
    enabled: AtomicI32,
    pub handle: Handle,
}

/// `__itt_string_handle`.
#[repr(C)]
pub struct Handle {
    text: *const c_char,
    wide_text: usize,
    /// The collector's id for the text, once it has been told. The stub leaves this zero for us.
    id: AtomicU32,
    unused: [usize; 2],
}

// SAFETY: the text never changes, and the rest is atomic.
unsafe impl Sync for Handle {}

static FIRST_CHUNK: [AtomicU64; CHUNK_WORDS] = [const { AtomicU64::new(0) }; CHUNK_WORDS];
static LATER_CHUNKS: [AtomicUsize; CHUNKS - 1] = [const { AtomicUsize::new(0) }; CHUNKS - 1];
static USED: AtomicUsize = AtomicUsize::new(0);
static TABLE: [AtomicPtr<Domain>; SLOTS] = [const { AtomicPtr::new(ptr::null_mut()) }; SLOTS];
static OVERFLOW: Domain = Domain::new(c"[too many names]".as_ptr());

impl Domain {
    const fn new(text: *const c_char) -> Self {
        Self {
            enabled: AtomicI32::new(1),
            handle: Handle { text, wide_text: 0, id: AtomicU32::new(0), unused: [0; 2] },
        }
    }

    pub fn is_enabled(&self) -> bool {
        self.enabled.load(Relaxed) != 0
    }
}

impl Handle {
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: a handle's text ends with a zero, and is never freed while it is in use.
        if self.text.is_null() { &[] } else { unsafe { CStr::from_ptr(self.text) }.to_bytes() }
    }

    /// Zero if the collector could not be told.
    #[inline]
    pub fn id(&self, thread: &mut Thread) -> u32 {
        match self.id.load(Acquire) {
            0 => {
                let id = thread.define(cut(self.bytes()));
                self.id.store(id, Release);
                id
            }
            id => id,
        }
    }
}

fn cut(name: &[u8]) -> &[u8] {
    name.get(..MAX_NAME_BYTES).unwrap_or(name)
}

/// The slot of a name. When there is no room, it is one that [`at`] turns into a stand-in.
pub fn intern(name: &[u8]) -> usize {
    let name = cut(name);
    let hash = name.iter().fold(0_u64, |hash, byte| hash.rotate_left(7) ^ u64::from(*byte) ^ hash << 1);
    let first = (hash.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as usize;
    for slot in (first..first + MAX_PROBES).map(|slot| slot % SLOTS) {
        if TABLE[slot].load(Acquire).is_null() {
            let Some(new) = allocate(name) else { break };
            let _ = TABLE[slot].compare_exchange(ptr::null_mut(), new, AcqRel, Acquire);
        }
        if at(slot).handle.bytes() == name {
            return slot;
        }
    }
    SLOTS
}

/// Each name has a domain, and that domain's handle.
pub fn at(slot: usize) -> &'static Domain {
    // SAFETY: what is in the table is whole, and is never freed.
    TABLE.get(slot).and_then(|entry| unsafe { entry.load(Acquire).as_ref() }).unwrap_or(&OVERFLOW)
}

fn chunk(number: usize) -> Option<*mut u64> {
    let Some(later) = number.checked_sub(1) else { return Some(FIRST_CHUNK.as_ptr().cast_mut().cast()) };
    let slot = LATER_CHUNKS.get(later)?;
    if slot.load(Acquire) == 0 {
        let new = kernel::reserve(8 * CHUNK_WORDS)?;
        if slot.compare_exchange(0, new, AcqRel, Acquire).is_err() {
            // SAFETY: no one else has seen it.
            unsafe { kernel::unmap(new..new + 8 * CHUNK_WORDS) };
        }
    }
    Some(slot.load(Acquire) as *mut u64)
}

fn allocate(name: &[u8]) -> Option<*mut Domain> {
    let words = size_of::<Domain>().div_ceil(8) + name.len() / 8 + 1;
    let place = |used: usize| {
        if used % CHUNK_WORDS + words > CHUNK_WORDS { used.next_multiple_of(CHUNK_WORDS) } else { used }
    };
    let start = place(USED.fetch_update(Relaxed, Relaxed, |used| Some(place(used) + words)).ok()?);
    let chunk = chunk(start / CHUNK_WORDS)?;
    // SAFETY: these words are in the chunk and ours alone. They are zeros, so the text ends with one.
    unsafe {
        let domain = chunk.add(start % CHUNK_WORDS).cast::<Domain>();
        let text = domain.add(1).cast::<u8>();
        text.copy_from_nonoverlapping(name.as_ptr(), name.len());
        domain.write(Domain::new(text.cast()));
        Some(domain)
    }
}
