//! Leads a running process's calls through the shim, and back. No code is changed.
//!
//! Each word in which the loader has put one of the functions is replaced in one atomic step. So is the
//! function's symbol, for lazy binding, `dlsym` and the libraries that are opened later.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use farprof_shm::join::Answer;
use farprof_shm::kernel;
use linux_raw_sys::general::{__NR_mprotect, PROT_READ, PROT_WRITE};

use super::loaded::{self, Link, Loader};
use crate::next::{self, Next};
use crate::{allocate, mappings, operators, os, process, settings, thread};

const MAX_HOOKS: usize = 48;

/// The shim's own function for each of [`wanted`].
static OWN: [AtomicUsize; MAX_HOOKS] = [const { AtomicUsize::new(0) }; MAX_HOOKS];
static PAGE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// Those of a launched program, but for the ones that look after `LD_PRELOAD` and the loader's lookups.
fn wanted() -> impl Iterator<Item = &'static Next> {
    use settings::real::{mlockall, prctl, syscall};
    let others = [&prctl::NEXT, &syscall::NEXT, &mlockall::NEXT];
    let operators = if operators::does_their_work() { operators::ALL } else { &[] };
    let families = [allocate::real::ALL, mappings::real::ALL, operators].into_iter().flatten().copied();
    families.chain(others).filter(|next| next.known() != 0)
}

pub fn prepare(page_bytes: usize) -> Result<(), Answer> {
    // The program's own calls of it go through no table, so their frees would be missed.
    if next::is_overridden(c"malloc") {
        return Err(Answer::OwnMalloc);
    }
    PAGE_BYTES.store(page_bytes, Relaxed);
    for next in process::interposed().chain([&thread::CPU_CLOCK]) {
        next.look_up();
    }
    operators::start();
    let own = next::own_image();
    for (next, address) in wanted().zip(&OWN) {
        address.store(own.function(next.name).ok_or(Answer::Refused)?, Relaxed);
    }
    Ok(())
}

/// Puts the hooks in, or takes them out. Returns whether it could do all of it.
pub fn set(loader: &Loader, is_hooked: bool) -> bool {
    let mut changes = [(0, 0); MAX_HOOKS];
    for ((next, own), change) in wanted().zip(&OWN).zip(&mut changes) {
        let (real, own) = (next.known(), own.load(Relaxed));
        *change = if is_hooked { (real, own) } else { (own, real) };
    }
    let changes = &mut changes[..wanted().count()];
    let mut is_done = true;
    // Symbols come first, so that a call which is bound meanwhile is bound as it should be.
    for image in loaded::initial() {
        let defined = || {
            let all = wanted().zip(changes.iter().map(|(_, new)| *new));
            all.filter(|(next, _)| image.segment_at(next.known() as u64).is_some())
        };
        let is_set = || defined().all(|(next, new)| image.function(next.name) == Some(new));
        is_done &=
            is_set() || image.change_symbols(defined().map(|(next, new)| (next.name, Some(new)))) && is_set();
    }
    changes.sort_unstable();
    for file in loader.files() {
        is_done &= change_slots(file, changes);
    }
    is_done
}

/// `changes` are old and new addresses, sorted.
fn change_slots(file: &Link, changes: &[(usize, usize)]) -> bool {
    let mut unprotected: Option<Unprotected> = None;
    for slot in file.slots() {
        let Ok(index) = changes.binary_search_by_key(&slot.load(Relaxed), |(old, _)| *old) else { continue };
        let page = slot.as_ptr() as usize & !(PAGE_BYTES.load(Relaxed) - 1);
        if unprotected.as_ref().is_none_or(|open| open.0 != page) {
            match os::is_writable(slot) {
                Some(true) => {}
                Some(false) if !file.has_text_relocations() => {
                    let Some(open) = Unprotected::page(page) else { return false };
                    unprotected = Some(open);
                }
                _ => return false,
            }
        }
        // It can be a variable, which the program may be changing.
        let _ = slot.compare_exchange(changes[index].0, changes[index].1, SeqCst, Relaxed);
    }
    true
}

/// A page that the loader has made read-only, and is so again once this is dropped.
struct Unprotected(usize);

impl Unprotected {
    fn protect(page: usize, protection: u32) -> bool {
        // SAFETY: the page holds data, and stays readable.
        unsafe { kernel::call(__NR_mprotect, [page, PAGE_BYTES.load(Relaxed), protection as usize]) }.is_ok()
    }

    fn page(page: usize) -> Option<Self> {
        Self::protect(page, PROT_READ | PROT_WRITE).then(|| Self(page))
    }
}

impl Drop for Unprotected {
    fn drop(&mut self) {
        Self::protect(self.0, PROT_READ);
    }
}
