//! Each thread's lane to the collector.

use core::ffi::{CStr, c_char, c_int, c_void};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};
use core::time::Duration;

use farprof_shm::itt::{FilterChecks, Request, VARIABLE, kind, stamp};
pub use farprof_shm::kernel::monotonic as now;
use farprof_shm::{Address, HEADER_BYTES, Patience, Shared, Writer, heap, kernel, status};
use linux_raw_sys::general::{__NR_madvise, __NR_munmap, MADV_WIPEONFORK};

/// A collector that takes longer than this to answer is stuck, and the program goes on.
const ANSWER_NAPS: usize = 500;
const NAP: Duration = Duration::from_millis(10);

unsafe extern "C" {
    fn getenv(name: *const c_char) -> *const c_char;
    fn pthread_key_create(key: *mut u32, destructor: unsafe extern "C" fn(*mut c_void)) -> c_int;
    fn pthread_self() -> usize;
    fn pthread_getcpuclockid(thread: usize, clock: *mut c_int) -> c_int;
    fn pthread_getspecific(key: u32) -> *mut c_void;
    fn pthread_setspecific(key: u32, value: *const c_void) -> c_int;
}

static SHARED: AtomicPtr<Shared> = AtomicPtr::new(core::ptr::null_mut());
/// How many seccomp filters the collector has too.
static HARMLESS_FILTERS: AtomicU32 = AtomicU32::new(0);
/// Set once a thread has been found with more. Later threads then get no lane.
static IS_FILTERED: AtomicBool = AtomicBool::new(false);
/// Whether any thread has asked for a lane.
static HAS_BEGUN: AtomicBool = AtomicBool::new(false);
/// One more than the key of each thread's [`Slot`].
static KEY: AtomicU32 = AtomicU32::new(0);
/// Read while the library is being loaded, since the program may forbid itself to open files later.
static CLOCK_OFFSET: AtomicU64 = AtomicU64::new(0);

/// A page of its own, which a forked child finds all zeros.
#[repr(C)]
struct Slot {
    /// Zero until `thread` is set.
    pid: u32,
    /// On kernels before 4.14, only the pid shows a fork.
    survives_fork: bool,
    /// Set while it is in use, so that a signal handler keeps out.
    is_busy: bool,
    thread: core::mem::MaybeUninit<Option<Thread>>,
}

pub struct Thread {
    shared: &'static Shared,
    writer: Writer,
    /// How many nested tasks are open.
    pub depth: u32,
}

fn join(variable: &CStr) -> Option<&'static Shared> {
    // SAFETY: both strings end with a zero.
    let address = unsafe { CStr::from_ptr(getenv(variable.as_ptr()).as_ref()?) };
    let address = Address::parse(address)?;
    HARMLESS_FILTERS.store(address.filters, Relaxed);
    Shared::join(address, HEADER_BYTES)
}

/// Returns whether there is a collector.
pub fn join_collector() -> bool {
    if KEY.load(Acquire) == 0 {
        let Some(shared) = join(VARIABLE) else { return false };
        if let Some(heap) = join(heap::VARIABLE) {
            heap.has_tasks.store(1, Relaxed);
            let start = &raw const *heap as usize;
            // SAFETY: this mapping is ours, and has done its job.
            unsafe { kernel::unmap(start..start + HEADER_BYTES) };
        }
        let mut key = 0;
        // SAFETY: `key` is valid for writing, and this library is never unloaded.
        if unsafe { pthread_key_create(&mut key, end_thread) } != 0 {
            return false;
        }
        CLOCK_OFFSET.store(kernel::clock_offset(), Relaxed);
        // Of two stubs that race, either's will do.
        SHARED.store((&raw const *shared).cast_mut(), Release);
        let _ = KEY.compare_exchange(0, key + 1, Release, Acquire);
        // It takes system calls, which a filter that the program sets later might forbid.
        with_thread(|_| {});
        shared.ring_bell();
    }
    true
}

/// Does nothing if the thread has no lane, or is in here already.
#[inline]
pub fn with_thread(act: impl FnOnce(&mut Thread)) {
    // SAFETY: the key is set before any of our functions is handed out. Its value is null or this
    // thread's own slot, and `is_busy` keeps the borrow unique.
    unsafe {
        let key = KEY.load(Acquire).wrapping_sub(1);
        let mut slot = pthread_getspecific(key).cast::<Slot>();
        if slot.is_null() || !is_current(&*slot) {
            let Some(new) = begin_thread(key, slot) else { return };
            slot = new;
        }
        let is_busy = &raw mut (*slot).is_busy;
        if !is_busy.read_volatile() {
            is_busy.write_volatile(true);
            core::sync::atomic::compiler_fence(SeqCst);
            if let Some(thread) = (*slot).thread.assume_init_mut() {
                act(thread);
            }
            core::sync::atomic::compiler_fence(SeqCst);
            is_busy.write_volatile(false);
        }
    }
}

#[inline]
fn is_current(slot: &Slot) -> bool {
    slot.pid != 0 && (!slot.survives_fork || slot.pid == kernel::pid())
}

/// The id of a thread's CPU clock is the complement of the thread's own, above three bits of flags.
fn tid_without_system_call() -> u32 {
    let mut clock = 0;
    // SAFETY: `clock` is valid for writing.
    unsafe { pthread_getcpuclockid(pthread_self(), &mut clock) };
    !(clock >> 3) as u32
}

/// # Safety
/// `slot` must be null, or this thread's from before a fork.
#[cold]
unsafe fn begin_thread(key: u32, slot: *mut Slot) -> Option<*mut Slot> {
    if IS_FILTERED.load(Relaxed) {
        return None;
    }
    // SAFETY: the segment stays mapped.
    let shared = unsafe { SHARED.load(Acquire).as_ref() }?;
    // A process's only thread may lack `futex`: the one that loaded this library, or a forked child's.
    let is_later_thread = HAS_BEGUN.swap(true, Relaxed) && slot.is_null();
    // The collector cannot tell in a pid namespace, or while it is stopped, so the thread looks too.
    if is_later_thread && FilterChecks::is_filtered(shared, tid_without_system_call())
        || status::seccomp_filters() > HARMLESS_FILTERS.load(Relaxed)
    {
        IS_FILTERED.store(true, Relaxed);
        shared.absent.store(heap::Aside::Filter as u32, Relaxed);
        return None;
    }
    let slot = if slot.is_null() { kernel::reserve(size_of::<Slot>())? as *mut Slot } else { slot };
    // SAFETY: the page is this thread's.
    unsafe {
        let survives_fork =
            kernel::call(__NR_madvise, [slot as usize, size_of::<Slot>(), MADV_WIPEONFORK as usize]).is_err();
        let (pid, tid) = (kernel::pid(), kernel::tid());
        let writer = Writer::new(shared, HEADER_BYTES, tid == pid);
        let mut thread = writer.map(|writer| Thread { shared, writer, depth: 0 });
        match &mut thread {
            Some(thread) => {
                let (namespace, clock_offset) = (kernel::pid_namespace(), CLOCK_OFFSET.load(Relaxed));
                thread.write(kind::THREAD, 0, [pid.into(), namespace, tid.into(), clock_offset]);
            }
            None => _ = shared.threads_without_lane.fetch_add(1, Relaxed),
        }
        slot.write(Slot { pid, survives_fork, is_busy: false, thread: core::mem::MaybeUninit::new(thread) });
        pthread_setspecific(key, slot.cast());
    }
    Some(slot)
}

unsafe extern "C" fn end_thread(slot: *mut c_void) {
    // SAFETY: the C library passes this thread's slot, and has forgotten it.
    unsafe {
        let slot = &mut *slot.cast::<Slot>();
        if is_current(slot)
            && let Some(mut thread) = slot.thread.assume_init_mut().take()
        {
            thread.writer.write(kind::THREAD_END, 0, [now()].into_iter(), Patience::BriefWithReserve);
        }
        let _ = kernel::call(__NR_munmap, [&raw mut *slot as usize, size_of::<Slot>()]);
    }
}

impl Thread {
    /// Counts the record if it is lost.
    #[inline]
    pub fn write<const N: usize>(&mut self, kind: u8, stamp: u64, words: [u64; N]) -> bool {
        let written = self.writer.write(kind, stamp, words.into_iter(), Patience::Brief);
        if !written {
            self.writer.totals().lost_records.fetch_add(1, Relaxed);
        }
        written
    }

    /// Tells the collector a name, and gives its id, or zero.
    #[cold]
    pub fn define(&mut self, name: &[u8]) -> u32 {
        let id = (self.shared.stamp() / 2) as u32;
        let words =
            name.chunks(8).map(|bytes| bytes.iter().rfold(0, |word, byte| word << 8 | u64::from(*byte)));
        if self.writer.write(kind::NAME, stamp(id, 0), words, Patience::BriefWithReserve) { id } else { 0 }
    }

    /// Returns once the collector has done it, so that the code that follows is on the right side.
    pub fn request(&mut self, request: Request) {
        let (shared, before) = (self.shared, self.shared.paused.load(SeqCst));
        if request == if before % 2 == 1 { Request::Pause } else { Request::Resume } {
            return;
        }
        let is_done =
            || request != Request::Detach && shared.paused.load(SeqCst) != before || !shared.is_open();
        if !is_done()
            && self.writer.write(
                kind::REQUEST,
                stamp(0, request as u32),
                core::iter::empty(),
                Patience::BriefWithReserve,
            )
        {
            shared.ring_bell();
            (0..ANSWER_NAPS)
                .take_while(|_| !is_done())
                .for_each(|_| kernel::wait(&shared.paused, before, NAP));
        }
    }
}
