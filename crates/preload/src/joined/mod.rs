//! The shim in a process that was already running: how it starts, leaves, and starts again.
//!
//! The collector maps the shim without the loader, and diverts one thread to [`farprof_join`]. That
//! thread may have been anywhere, so nothing here waits for a lock, allocates or uses thread-local data.
//! The shim leaves by itself, in the first call to find that the collector has gone.
//!
//! Invariant: a thread can be inside a hook at any time, even long after the shim has left. So what the
//! hooks read unguarded is emptied but never unmapped, and the next join uses it again.

mod hooks;
pub mod loaded;
pub mod words;

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32};

use farprof_shm::join::{Answer, Request, fixup};
use farprof_shm::kernel::{self, call_ungated};
use farprof_shm::{HEADER_BYTES, Shared};
use linux_raw_sys::general::*;

use self::loaded::Loader;
use crate::arch::{self, LARGEST_PAGE};
use crate::os::File;
use crate::{aside, code, footprint, image, marks, process, python, seccomp, thread};

/// The stages, in the order that the shim goes through them.
const UNPREPARED: u8 = 0;
const IDLE: u8 = 1;
const HOOKED: u8 = 2;
/// Its memory goes once no thread is inside.
const UNHOOKED: u8 = 3;
/// The kernel has refused a step of leaving. It records nothing, for good.
const STUCK: u8 = 4;

static STAGE: AtomicU8 = AtomicU8::new(UNPREPARED);
/// Held by the thread that joins or leaves. No one waits for it.
static IS_CHANGING: AtomicBool = AtomicBool::new(false);
/// Counts the joins.
static ROUND: AtomicU32 = AtomicU32::new(0);

/// Only the loader can give the shim thread-local data.
#[inline(always)]
pub fn is_joined() -> bool {
    arch::thread_word_offset() == 0
}

#[inline]
pub fn round() -> u32 {
    ROUND.load(SeqCst)
}

/// It keeps every register but those that any call may change.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn farprof_join(segment: usize, fixups: *mut u64) {
    arch::call_on_new_stack!(relocate, enter)
}

/// It runs before any global can be reached. Two threads at once write the same values.
unsafe extern "C" fn relocate(fixups: *mut u64) {
    // SAFETY: the collector has made the list from this file, and each place is in its writable part.
    unsafe {
        let base = fixups as u64 - *fixups.add(1);
        for index in 0..fixups.read_volatile() as usize {
            let entry = fixups.add(2 + 3 * index);
            let (place, value) = ((base + *entry) as *mut usize, *entry.add(1));
            place.write_volatile(match *entry.add(2) {
                fixup::RELATIVE => base.wrapping_add(value) as usize,
                fixup::INDIRECT => image::resolve(value as usize),
                _ => value as usize,
            });
        }
        fixups.write_volatile(0);
    }
}

/// # Safety
/// `at` is zero, or where the shim has a segment's header.
unsafe fn map_header(segment: usize, at: usize) -> Option<&'static Shared> {
    let flags = MAP_SHARED | if at == 0 { 0 } else { MAP_FIXED };
    let arguments = [at, HEADER_BYTES, (PROT_READ | PROT_WRITE) as usize, flags as usize, segment];
    // SAFETY: the collector has found that the filters allow it, and the file is a whole segment.
    unsafe { Some(&*(call_ungated(kernel::MAP_CALL, arguments).ok()? as *const Shared)) }
}

/// `stack` is the unused end of this function's own.
extern "C" fn enter(segment: usize, stack: usize) {
    // SAFETY: the kernel picks a free place.
    let Some(offered) = (unsafe { map_header(segment, 0) }) else { return };
    // The collector writes the token last. Without one, it only asks the shim to leave.
    if offered.token.load(SeqCst) != 0 && offered.is_open() {
        let outcome = exclusively(|| join(segment, &offered.join, stack)).unwrap_or(Err(Answer::Busy));
        offered.join.give(outcome.err().unwrap_or(Answer::Joined));
    } else {
        leave_if_over();
    }
    // SAFETY: a shim that has joined has another mapping of it.
    let _ = unsafe { call_ungated(__NR_munmap, [core::ptr::from_ref(offered) as usize, HEADER_BYTES]) };
}

fn exclusively<T>(work: impl FnOnce() -> T) -> Option<T> {
    notice_fork();
    (!IS_CHANGING.swap(true, SeqCst)).then(|| {
        let result = work();
        IS_CHANGING.store(false, SeqCst);
        result
    })
}

/// No handler can be registered for `fork`, since that takes a lock. The child finds its [`process::Process`] wiped.
pub fn notice_fork() {
    if process::current().is_some_and(|process| !process.is_own.swap(true, SeqCst)) {
        IS_CHANGING.store(false, SeqCst);
        aside::recover_from_fork();
        seccomp::recover_from_fork();
    }
}

fn require(holds: bool, otherwise: Answer) -> Result<(), Answer> {
    if holds { Ok(()) } else { Err(otherwise) }
}

fn join(segment: usize, request: &Request, stack: usize) -> Result<(), Answer> {
    require(STAGE.load(SeqCst) != HOOKED || is_over(), Answer::Taken)?;
    aside::set(true);
    seccomp::adopt(
        request.filters.get(..request.filter_words.load(Relaxed) as usize).ok_or(Answer::Refused)?,
    );
    // SAFETY: nothing is stored that deep in the stack.
    let accepts = |advice: u32| unsafe { kernel::call(__NR_madvise, [stack, LARGEST_PAGE, advice as usize]) };
    // The kernel drops no page of a locked mapping.
    require(accepts(MADV_DONTNEED).is_ok(), Answer::LocksMemory)?;
    require(accepts(MADV_WIPEONFORK).is_ok(), Answer::OldKernel)?;
    require(File::maps().is_some(), Answer::NoProc)?;
    if STAGE.load(SeqCst) == UNPREPARED {
        prepare(request)?;
        STAGE.store(IDLE, SeqCst);
    }
    leave();
    require(STAGE.load(SeqCst) != STUCK, Answer::Refused)?;
    require(STAGE.load(SeqCst) == IDLE, Answer::Busy)?;

    let loader = Loader::hold().ok_or(Answer::Busy)?;
    let place = process::shared().map_or(0, |shared| core::ptr::from_ref(shared) as usize);
    // SAFETY: a thread that still counts its calls there finds the same layout.
    let shared = unsafe { map_header(segment, place) }.ok_or(Answer::Refused)?;
    process::start_joined(shared, request.process_name.each_ref().map(|word| word.load(Relaxed)));
    ROUND.fetch_add(1, SeqCst);
    STAGE.store(HOOKED, SeqCst);
    if code::start() && hooks::set(&loader, true) {
        aside::set(false);
        return Ok(());
    }
    drop(loader);
    leave();
    Err(Answer::Refused)
}

/// Does what holds for all joins.
fn prepare(request: &Request) -> Result<(), Answer> {
    loaded::prepare(request)?;
    hooks::prepare(request.page_bytes.load(Relaxed) as usize)?;
    marks::start()
        .and_then(|()| words::start())
        .and_then(|()| process::prepare_joined())
        .ok_or(Answer::Refused)
}

fn is_over() -> bool {
    aside::is_aside() || process::shared().is_some_and(|shared| !shared.is_open())
}

/// Leaves if the recording is over. A caller that is inside the shim cannot give its memory back.
#[inline]
pub fn leave_if_over() {
    #[cold]
    fn try_to_leave() {
        // The last thread inside may have come out, and found the lock taken.
        while exclusively(|| is_over().then(leave)).flatten().is_some()
            && STAGE.load(SeqCst) == UNHOOKED
            && !aside::is_anyone_inside()
        {}
    }
    if is_joined() && matches!(STAGE.load(SeqCst), HOOKED | UNHOOKED) && is_over() {
        try_to_leave();
    }
}

/// Goes as far as it can without waiting.
fn leave() {
    aside::set(true);
    if STAGE.load(SeqCst) == HOOKED
        && let Some(loader) = Loader::hold()
    {
        STAGE.store(if hooks::set(&loader, false) { UNHOOKED } else { STUCK }, SeqCst);
    }
    if STAGE.load(SeqCst) == UNHOOKED && !aside::is_anyone_inside() {
        python::forget();
        thread::close_gates();
        STAGE.store(if footprint::empty() { IDLE } else { STUCK }, SeqCst);
    }
}
