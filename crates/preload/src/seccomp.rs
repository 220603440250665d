//! Keeps the shim's system calls within the program's own seccomp filters.
//!
//! The shim copies each filter that the program sets, and runs it on each call of its own first. A
//! call that the filter would not plainly allow is not made, and fails with `EPERM`. A filter that
//! is set past the C library cannot be seen, so the shim also makes as few calls as it can.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, AtomicUsize};

use farprof_shm::bpf::{self, WORDS};
use farprof_shm::heap::Aside;
use farprof_shm::{kernel, status};
use linux_raw_sys::errno::EPERM;
use linux_raw_sys::general::{__NR_prctl, __NR_seccomp};
use linux_raw_sys::prctl::{PR_SET_NO_NEW_PRIVS, PR_SET_SECCOMP};

use crate::{aside, thread};

/// Bounds a wait for another thread to about a second. That may be this one, under a signal handler.
const MAX_SPINS: u32 = 1 << 25;

/// Each filter is its length and then its instructions. They count for all threads.
static FILTERS: [AtomicU64; WORDS] = [const { AtomicU64::new(0) }; WORDS];
static USED: AtomicUsize = AtomicUsize::new(0);
/// Set in strict mode, and if a filter did not fit.
static REFUSES_ALL: AtomicBool = AtomicBool::new(false);
/// Set from `PR_SET_NO_NEW_PRIVS` until the filter that usually follows is seen, since it may never be.
static EXPECTS_FILTER: AtomicBool = AtomicBool::new(false);
static IS_INSTALLING: AtomicBool = AtomicBool::new(false);
static CALLS_IN_FLIGHT: AtomicU32 = AtomicU32::new(0);
/// How many filters the collector has too.
static HARMLESS_FILTERS: AtomicU32 = AtomicU32::new(0);

pub fn start(harmless_filters: u32) {
    HARMLESS_FILTERS.store(harmless_filters, Relaxed);
    kernel::set_gate(gate);
}

/// Takes the filters of a process that is being joined, which the collector has read.
pub fn adopt(filters: &[AtomicU64]) {
    REFUSES_ALL.store(true, SeqCst);
    FILTERS.iter().zip(filters).for_each(|(own, word)| own.store(word.load(Relaxed), Relaxed));
    USED.store(filters.len(), SeqCst);
    EXPECTS_FILTER.store(false, SeqCst);
    REFUSES_ALL.store(false, SeqCst);
    kernel::set_gate(gate);
}

/// The child lacks the threads that were counted.
pub fn recover_from_fork() {
    CALLS_IN_FLIGHT.store(0, Relaxed);
    IS_INSTALLING.store(false, Relaxed);
}

fn has_own_filter() -> bool {
    USED.load(SeqCst) != 0 || REFUSES_ALL.load(SeqCst)
}

pub fn may_refuse() -> bool {
    has_own_filter() || EXPECTS_FILTER.load(SeqCst)
}

/// Whether a program that this one starts would inherit a filter, which its shim could not read.
pub fn would_be_inherited() -> bool {
    if has_own_filter() {
        return true;
    }
    let is_filtered = status::seccomp_filters() > HARMLESS_FILTERS.load(Relaxed);
    EXPECTS_FILTER.store(is_filtered, SeqCst);
    is_filtered
}

fn spin_until(condition: impl Fn() -> bool) -> bool {
    for _ in 0..MAX_SPINS {
        if condition() {
            return true;
        }
        core::hint::spin_loop();
    }
    false
}

fn allows(number: u32, arguments: &[usize; 6]) -> bool {
    !REFUSES_ALL.load(SeqCst)
        && !EXPECTS_FILTER.load(SeqCst)
        && bpf::allows(&FILTERS[..USED.load(SeqCst)], number, arguments)
}

unsafe fn gate(number: u32, arguments: [usize; 6]) -> Result<usize, u32> {
    loop {
        CALLS_IN_FLIGHT.fetch_add(1, SeqCst);
        let result = match IS_INSTALLING.load(SeqCst) {
            true => None,
            // SAFETY: as for the caller.
            false if allows(number, &arguments) => Some(unsafe { kernel::call_ungated(number, arguments) }),
            false => Some(Err(EPERM)),
        };
        CALLS_IN_FLIGHT.fetch_sub(1, SeqCst);
        match result {
            Some(result) => return result,
            None if spin_until(|| !IS_INSTALLING.load(SeqCst)) => {}
            None => return Err(EPERM),
        }
    }
}

/// A system call of the program's that restricts it.
pub enum Request {
    NoNewPrivileges,
    Strict,
    /// The address of a `sock_fprog`.
    Filter(usize),
}

impl Request {
    pub fn of(number: u32, [first, second, third, ..]: [usize; 6]) -> Option<Self> {
        // libseccomp finds out what the kernel has with calls that are bound to fail.
        #[allow(non_upper_case_globals)]
        match (number, first as u32, second as u32) {
            (__NR_prctl, PR_SET_NO_NEW_PRIVS, 1) => Some(Self::NoNewPrivileges),
            (__NR_prctl, PR_SET_SECCOMP, 1) | (__NR_seccomp, 0, 0) => Some(Self::Strict),
            (__NR_prctl, PR_SET_SECCOMP, 2) | (__NR_seccomp, 1, _) if third != 0 => Some(Self::Filter(third)),
            _ => None,
        }
    }

    /// `call` makes the request, and gives a negative number if it fails.
    pub fn make(self, call: impl FnOnce() -> isize) -> isize {
        if !may_refuse() {
            thread::with(thread::Thread::prepare_for_filter);
        }
        // A filter can be set on all threads at once, so none may be between its check and its call.
        spin_until(|| !IS_INSTALLING.swap(true, SeqCst));
        spin_until(|| CALLS_IN_FLIGHT.load(SeqCst) == 0);
        let result = call();
        match self {
            _ if result < 0 => {}
            Self::NoNewPrivileges => EXPECTS_FILTER.store(!has_own_filter(), SeqCst),
            Self::Strict => {
                REFUSES_ALL.store(true, SeqCst);
                // Even reading the clock is fatal now.
                aside::step(Aside::Filter);
            }
            // SAFETY: the kernel has just read it.
            Self::Filter(address) => unsafe { copy(address) },
        }
        IS_INSTALLING.store(false, SeqCst);
        result
    }
}

/// # Safety
/// `address` is that of a valid `sock_fprog`.
unsafe fn copy(address: usize) {
    // SAFETY: it is a length, and after padding a pointer to that many instructions.
    let (length, first) =
        unsafe { (usize::from(*(address as *const u16)), *(address as *const *const u64).add(1)) };
    let used = USED.load(SeqCst);
    let Some([head, words @ ..]) = FILTERS.get(used..=used + length) else {
        return REFUSES_ALL.store(true, SeqCst);
    };
    head.store(length as u64, Relaxed);
    for (index, word) in words.iter().enumerate() {
        // SAFETY: as above.
        word.store(unsafe { first.add(index).read_unaligned() }, Relaxed);
    }
    USED.store(used + 1 + length, SeqCst);
    EXPECTS_FILTER.store(false, SeqCst);
}
