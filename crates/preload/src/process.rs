//! What the threads of a process share, and how it starts afresh after a fork.

use core::ffi::{CStr, c_char, c_int};
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicU64};

use farprof_lanes::heap::{Namesakes, Sampling, VARIABLE};
use farprof_lanes::{Patience, SEGMENT_BYTES, Shared};

use crate::thread::{self, Thread};
use crate::{allocate, code, exec, mappings, next, operators, os, python};

unsafe extern "C" {
    pub static mut environ: *const *const c_char;
}

const UNSTARTED: u8 = 0;
const STARTING: u8 = 1;
const STARTED: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(UNSTARTED);
static SHARED: AtomicPtr<Shared> = AtomicPtr::new(null_mut());
static PROCESS: AtomicPtr<Process> = AtomicPtr::new(null_mut());
static EXACT: AtomicBool = AtomicBool::new(false);
pub static HAS_OWN_MALLOC: AtomicBool = AtomicBool::new(false);

/// A forked child finds it all zeros: the kernel sees to that, or else [`in_child`].
pub struct Process {
    state: AtomicU8,
    pub pid: AtomicU32,
    /// Tells this program from all others, whatever their pids.
    pub key: AtomicU64,
    pub pid_namespace: AtomicU64,
    pub name: [AtomicU64; 2],
    /// Whether the collector knows the program, and all the code that the shim does.
    pub is_described: AtomicBool,
    /// What sets the sampling interval.
    pub recorded_calls: AtomicU64,
    pub sampled_bytes: AtomicU64,
    pub repeat: AtomicU64,
    namesakes: AtomicPtr<Namesakes>,
    /// The list of all thread records, and where the search for an abandoned one goes on.
    pub threads: AtomicPtr<Thread>,
    pub next_to_check: AtomicPtr<Thread>,
}

#[inline]
pub fn is_exact() -> bool {
    EXACT.load(Relaxed)
}

#[inline]
pub fn patience(when_sampling: Patience) -> Patience {
    if is_exact() { Patience::Endless } else { when_sampling }
}

pub enum Joined {
    Yes(&'static Shared, &'static Process),
    /// It is too early to tell.
    NotYet,
    Never,
}

/// Starts the shim if need be. Other libraries allocate before its constructor runs.
pub fn join() -> Joined {
    // SAFETY: the C library sets it once, before any thread starts.
    if unsafe { environ }.is_null() && STATE.load(Acquire) == UNSTARTED || !once(&STATE, start) {
        return Joined::NotYet;
    }
    // SAFETY: neither is ever unmapped.
    match unsafe { (SHARED.load(Relaxed).as_ref(), PROCESS.load(Relaxed).as_ref()) } {
        (Some(shared), Some(process)) if shared.is_open() => {
            while !once(&process.state, || process.begin(shared)) {
                core::hint::spin_loop();
            }
            Joined::Yes(shared, process)
        }
        _ => Joined::Never,
    }
}

/// Whether a program that this one starts could join the collector, which is told if not.
pub fn next_program_has_room() -> bool {
    /// For the program's own files, and the rest of the shim.
    const SPARE_BYTES: usize = 12 << 20;
    let has_room = os::address_space_limit() >= SEGMENT_BYTES + SPARE_BYTES;
    // SAFETY: it is never unmapped.
    if let Some(shared) = unsafe { SHARED.load(Relaxed).as_ref() }.filter(|_| !has_room) {
        shared.lacked_room.store(1, Relaxed);
    }
    has_room
}

#[inline]
pub fn ensure_started() {
    if STATE.load(Acquire) == UNSTARTED {
        thread::unrecorded(join);
    }
}

/// Returns whether the work is done, by this thread or another.
fn once(state: &AtomicU8, work: impl FnOnce()) -> bool {
    if state.compare_exchange(UNSTARTED, STARTING, AcqRel, Acquire).is_ok() {
        work();
        state.store(STARTED, Release);
    }
    state.load(Acquire) == STARTED
}

fn start() {
    for next in [allocate::real::ALL, mappings::real::ALL, exec::real::ALL].into_iter().flatten() {
        next.look_up();
    }
    operators::start();
    exec::start();
    HAS_OWN_MALLOC.store(next::is_overridden(c"malloc"), Relaxed);
    // SAFETY: the environment is a list of strings that ends with null.
    let shared = unsafe { exec::variable(environ, VARIABLE) }.and_then(Shared::join);
    if let Some(shared) = shared
        && let Some(process) = os::reserve_until_fork(size_of::<Process>())
        && code::start()
    {
        EXACT.store(Sampling::from_word(shared.sampling.load(Relaxed)) == Sampling::Exact, Relaxed);
        SHARED.store(core::ptr::from_ref(shared).cast_mut(), Relaxed);
        PROCESS.store(process as *mut Process, Relaxed);
    }
}

impl Process {
    fn begin(&self, shared: &Shared) {
        code::recover_from_fork();
        python::recover_from_fork();
        self.pid.store(os::pid(), Relaxed);
        self.key.store(shared.stamp(), Relaxed);
        self.pid_namespace.store(os::pid_namespace(), Relaxed);
        let name = os::thread_name();
        self.name.iter().zip(name).for_each(|(word, value)| word.store(value, Relaxed));
        if let Some(namesakes) = Namesakes::find(&shared.namesakes, name) {
            self.repeat.store(namesakes.admit(), Relaxed);
            self.namesakes.store(core::ptr::from_ref(namesakes).cast_mut(), Relaxed);
        }
    }

    pub fn count_first_call(&self) {
        self.recorded_calls.fetch_add(1, Relaxed);
        // SAFETY: the segment is never unmapped.
        if let Some(namesakes) = unsafe { self.namesakes.load(Relaxed).as_ref() } {
            namesakes.count_first_call();
        }
    }
}

extern "C" fn in_child() {
    let process = PROCESS.load(Relaxed);
    if !process.is_null() {
        // SAFETY: the child has one thread, and all zeros is a valid `Process`.
        unsafe { process.write_bytes(0, 1) };
        thread::forget();
        join();
    }
}

extern "C" fn construct() {
    type Handler = Option<extern "C" fn()>;
    // glibc's `pthread_atfork` is a stub that is linked into each caller.
    const REGISTRARS: [&CStr; 2] = [c"__register_atfork", c"pthread_atfork"];
    thread::unrecorded(|| {
        if let Joined::Yes(..) = join()
            && let Some((address, _)) = REGISTRARS.into_iter().find_map(next::after_shim)
        {
            // SAFETY: both take three handlers, and glibc's a library handle, which may be null.
            let register: extern "C" fn(Handler, Handler, Handler, usize) -> c_int =
                unsafe { core::mem::transmute(address) };
            register(None, None, Some(in_child), 0);
        }
    });
    // Even a program that never allocates is then known to have the shim.
    thread::with(Thread::describe_program);
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = construct;
