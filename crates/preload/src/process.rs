//! What the threads of a process share, and how it starts afresh after a fork.

use core::ffi::{CStr, c_char, c_int};
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use farprof_shm::heap::{Aside, Namesakes, Sampling, VARIABLE};
use farprof_shm::{Address, FIRST_RINGS_END, HEADER_BYTES, Patience, Shared};

use crate::footprint::{self, Use};
use crate::image::weak_symbol;
use crate::joined::is_joined;
use crate::next::{self, Next};
use crate::thread::{self, Thread};
use crate::{allocate, aside, code, environment, exec, limits, mappings, marks};
use crate::{operators, os, python, sanitizer, seccomp, settings};

unsafe extern "C" {
    pub static mut environ: *const *const c_char;
}

pub const UNSTARTED: u8 = 0;
const STARTING: u8 = 1;
const STARTED: u8 = 2;

static STATE: AtomicU8 = AtomicU8::new(UNSTARTED);
static SHARED: AtomicPtr<Shared> = AtomicPtr::new(null_mut());
static PROCESS: AtomicPtr<Process> = AtomicPtr::new(null_mut());
static EXACT: AtomicBool = AtomicBool::new(false);
static IS_CONSTRUCTED: AtomicBool = AtomicBool::new(false);
/// What a forked child has from its parent.
static PID_NAMESPACE: AtomicU64 = AtomicU64::new(0);
static NAME: [AtomicU64; 2] = [const { AtomicU64::new(0) }; 2];
static IS_PLAIN_CHILD: AtomicBool = AtomicBool::new(false);
/// Set once the program has asked for another namespace.
pub static MAY_CHANGE_NAMESPACE: AtomicBool = AtomicBool::new(false);
/// How much of the segment is mapped.
pub static SEGMENT_KEPT: AtomicUsize = AtomicUsize::new(0);
pub static HAS_OWN_MALLOC: AtomicBool = AtomicBool::new(false);

/// A forked child finds it all zeros: the kernel sees to that, or else [`in_child`].
pub struct Process {
    state: AtomicU8,
    /// See [`crate::joined::notice_fork`].
    pub is_own: AtomicBool,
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
        (Some(shared), Some(process)) if shared.is_open() && !aside::is_aside() => {
            while !once(&process.state, || process.begin(shared)) {
                core::hint::spin_loop();
            }
            Joined::Yes(shared, process)
        }
        _ => Joined::Never,
    }
}

/// Tells the collector of calls that it will not see.
pub fn report_absence(reason: Aside) {
    if let Some(shared) = shared() {
        shared.absent.fetch_or(reason as u32, Relaxed);
    }
}

pub fn set_name(name: [u64; 2]) {
    NAME.iter().zip(name).for_each(|(word, value)| word.store(value, Relaxed));
}

pub fn shared() -> Option<&'static Shared> {
    // SAFETY: its start is never unmapped.
    unsafe { SHARED.load(Relaxed).as_ref() }
}

pub fn current() -> Option<&'static Process> {
    // SAFETY: it is never unmapped.
    unsafe { PROCESS.load(Relaxed).as_ref() }
}

/// From then on, other constructors may have run.
pub fn is_constructed() -> bool {
    IS_CONSTRUCTED.load(Relaxed)
}

/// Where the C library does not say, a thread is known from its first allocation.
pub fn is_single_threaded() -> bool {
    // SAFETY: glibc's variable is one byte.
    match unsafe { (weak_symbol!("__libc_single_threaded") as *const AtomicU8).as_ref() } {
        Some(flag) => flag.load(Relaxed) != 0,
        None => !is_joined() && thread::records().nth(1).is_none(),
    }
}

/// The C library's functions that the shim stands in front of.
pub fn interposed() -> impl Iterator<Item = &'static Next> {
    let modules = [allocate::real::ALL, mappings::real::ALL, exec::real::ALL, settings::real::ALL];
    modules.into_iter().flatten().copied()
}

#[inline]
pub fn ensure_started() {
    if STATE.load(Acquire) == UNSTARTED {
        thread::unrecorded(join);
    }
}

/// Returns whether the work is done, by this thread or another.
pub fn once(state: &AtomicU8, work: impl FnOnce()) -> bool {
    if state.compare_exchange(UNSTARTED, STARTING, AcqRel, Acquire).is_ok() {
        work();
        state.store(STARTED, Release);
    }
    state.load(Acquire) == STARTED
}

fn start() {
    for next in interposed().chain([&thread::CPU_CLOCK]) {
        next.look_up();
    }
    operators::start();
    exec::start();
    HAS_OWN_MALLOC.store(next::is_overridden(c"malloc"), Relaxed);
    // SAFETY: the environment is a list of strings that ends with null.
    if let Some(address) = unsafe { environment::variable(environ, VARIABLE) }.and_then(Address::parse) {
        seccomp::start(address.filters);
        attach(address);
    }
}

fn attach(address: Address) -> Option<()> {
    // It comes first because an inherited filter keeps it from going further.
    let shared = Shared::join(address, FIRST_RINGS_END)?;
    let start = &raw const *shared as usize;
    // Rings that are mapped ahead spare a new thread some system calls, but under a limit they cost too much.
    let kept = if limits::read() == usize::MAX { FIRST_RINGS_END } else { HEADER_BYTES };
    if kept < FIRST_RINGS_END {
        // SAFETY: no ring is in use yet.
        unsafe { farprof_shm::kernel::unmap(start + kept..start + FIRST_RINGS_END) };
    }
    if farprof_shm::kernel::is_real_time() {
        farprof_shm::expect_real_time();
    }
    footprint::add(start..start + kept, Use::Segment);
    SEGMENT_KEPT.store(kept, Relaxed);
    SHARED.store(start as *mut Shared, Relaxed);
    EXACT.store(Sampling::from_word(shared.sampling.load(Relaxed)) == Sampling::Exact, Relaxed);
    if sanitizer::is_present() {
        aside::step(Aside::Sanitizer);
    } else if limits::has_room_to_start()
        && code::start()
        && (is_exact() || marks::start().is_some())
        && let Some(process) = os::reserve_until_fork(size_of::<Process>())
    {
        PROCESS.store(process as *mut Process, Relaxed);
    } else {
        aside::step(Aside::Limit);
        footprint::release();
    }
    Some(())
}

/// Stands in for [`start`], the first time that the shim joins a running process.
pub fn prepare_joined() -> Option<()> {
    let process = os::reserve_until_fork(size_of::<Process>())? as *mut Process;
    // SAFETY: all zeros is a valid `Process`.
    unsafe { (*process).is_own.store(true, Relaxed) };
    PROCESS.store(process, Release);
    STATE.store(STARTED, Release);
    Some(())
}

/// Starts afresh with a new collector. No thread may be inside the shim.
pub fn start_joined(shared: &'static Shared, name: [u64; 2]) {
    let start = core::ptr::from_ref(shared).cast_mut();
    if SHARED.swap(start, Relaxed).is_null() {
        footprint::add(start as usize..start as usize + HEADER_BYTES, Use::Segment);
    }
    SEGMENT_KEPT.store(HEADER_BYTES, Relaxed);
    EXACT.store(Sampling::from_word(shared.sampling.load(Relaxed)) == Sampling::Exact, Relaxed);
    set_name(name);
    if let Some(process) = current() {
        process.state.store(UNSTARTED, Relaxed);
        process.is_described.store(false, Relaxed);
        process.recorded_calls.store(0, Relaxed);
        process.sampled_bytes.store(0, Relaxed);
    }
}

impl Process {
    fn begin(&self, shared: &Shared) {
        code::recover_from_fork();
        python::recover_from_fork();
        // A child of `fork` is spared the system calls, since it may have inherited an unseen filter.
        let is_plain_child = IS_PLAIN_CHILD.swap(false, Relaxed);
        if !is_plain_child {
            PID_NAMESPACE.store(os::pid_namespace(), Relaxed);
            // In a joined process any thread may be the first here, and its name is not the process's.
            if !is_joined() {
                set_name(os::thread_name());
            }
        }
        self.pid.store(if is_plain_child { thread::own_tid() } else { os::pid() }, Relaxed);
        if self.pid.load(Relaxed) == 0 {
            aside::step_for_refusal();
        }
        self.key.store(shared.stamp(), Relaxed);
        self.pid_namespace.store(PID_NAMESPACE.load(Relaxed), Relaxed);
        let name = NAME.each_ref().map(|word| word.load(Relaxed));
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
        IS_PLAIN_CHILD.store(!MAY_CHANGE_NAMESPACE.load(Relaxed), Relaxed);
        seccomp::recover_from_fork();
        aside::recover_from_fork();
        // Getting a lane takes system calls, and a child often sets a seccomp filter first of all.
        thread::with(|_| {});
    }
}

extern "C" fn construct() {
    type Handler = Option<extern "C" fn()>;
    // glibc's `pthread_atfork` is a stub that is linked into each caller.
    const REGISTRARS: [&CStr; 2] = [c"__register_atfork", c"pthread_atfork"];
    IS_CONSTRUCTED.store(true, Relaxed);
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
    if let Joined::Yes(shared, _) = thread::unrecorded(join) {
        shared.ring_bell();
    }
    // Even a program that never allocates is then known to have the shim.
    thread::with(Thread::describe_program);
}

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = construct;
