//! Makes a library that is opened later bind as the shim needs, however it is opened.
//!
//! With `RTLD_DEEPBIND`, or through `dlsym` on the C library's handle, a lookup never reaches the
//! shim. So before the first `dlopen`, the C library's symbols for the shim's functions are made to
//! point at the shim. And an operator that no library had at the start is taken out of the shim's
//! symbols, so that a C program's plug-in gets its own `operator new`.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU8};

use farprof_shm::heap::Aside;

use crate::next::{self, Next};
use crate::{allocate, limits, operators, process, thread};

const RTLD_DEEPBIND: usize = 8;

static STATE: AtomicU8 = AtomicU8::new(process::UNSTARTED);
/// Bounds the wait for another thread's preparation, which a fork may have orphaned.
const MAX_SPINS: u32 = 1 << 25;
/// Whether a deeply bound library's `malloc` leads to the shim.
static SEES_DEEP_BINDING: AtomicBool = AtomicBool::new(false);

fn prepare() {
    let own = next::own_image();
    own.change_symbols(operators::ALL.iter().filter(|next| next.known() == 0).map(|next| (next.name, None)));
    // musl has no such ways round.
    let Some((_, libc)) = next::after_shim(c"gnu_get_libc_version") else {
        return SEES_DEEP_BINDING.store(true, SeqCst);
    };
    // Where another library stands between, it would find the shim as its own next function.
    let is_next = |next: &&Next| libc.segment_at(next.known() as u64).is_some();
    let changes = process::interposed().filter(is_next).map(|next| (next.name, own.function(next.name)));
    let is_changed = libc.change_symbols(changes.filter(|(_, address)| address.is_some()));
    SEES_DEEP_BINDING.store(is_changed && is_next(&&allocate::real::malloc::NEXT), SeqCst);
}

fn before_opening(flags: usize) {
    process::ensure_started();
    for _ in 0..MAX_SPINS {
        if thread::unrecorded(|| process::once(&STATE, prepare)) {
            break;
        }
    }
    limits::before_opening();
    if flags & RTLD_DEEPBIND != 0 && !SEES_DEEP_BINDING.load(SeqCst) {
        process::report_absence(Aside::Bypassed);
    }
}

static DLOPEN: Next = Next::new("dlopen\0");
static DLMOPEN: Next = Next::new("dlmopen\0");

fn real_or_failing(next: &Next) -> usize {
    extern "C" fn fail() -> usize {
        0
    }
    if next.exists() { next.known() } else { fail as *const () as usize }
}

extern "C" fn before_dlopen(_path: usize, flags: usize, _: usize) -> usize {
    before_opening(flags);
    real_or_failing(&DLOPEN)
}

extern "C" fn before_dlmopen(namespace: usize, _path: usize, flags: usize) -> usize {
    before_opening(flags);
    // Any but the first has a C library and a heap of its own.
    if namespace != 0 {
        process::report_absence(Aside::Bypassed);
    }
    real_or_failing(&DLMOPEN)
}

/// Exports functions that jump to the real one, which looks for libraries along its caller's run path.
macro_rules! openers {
    ($($name:ident = $before:ident,)*) => {$(
        #[unsafe(no_mangle)]
        #[unsafe(naked)]
        unsafe extern "C" fn $name() {
            crate::arch::call_then_jump!($before)
        }
    )*};
}

openers! {
    dlopen = before_dlopen,
    dlmopen = before_dlmopen,
}
