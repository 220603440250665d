//! C++'s `new` and `delete`.
//!
//! jemalloc and tcmalloc define their own, which never call `malloc`, so the shim must have them
//! too. Where the operators are the allocator's or the C++ library's, the shim does their work, and
//! the caller of `new` is the innermost frame. Where the program has replaced any, it passes every
//! call on, and sees the `malloc` calls that follow.

use core::ptr::null_mut;
use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use crate::allocate::{Block, real, recorded, release};
use crate::next::{self, Next};

/// Until the shim has started, too.
static PASS_ON: AtomicBool = AtomicBool::new(true);

#[inline(always)]
fn passes_on() -> bool {
    #[cold]
    fn once_started() -> bool {
        crate::process::ensure_started();
        PASS_ON.load(Relaxed)
    }
    PASS_ON.load(Relaxed) && once_started()
}

/// Whether the shim allocates for the operators, and so has a reason to stand in front of them.
pub fn does_their_work() -> bool {
    !PASS_ON.load(Relaxed)
}

pub fn start() {
    let allocator = next::after_shim(c"malloc").map(|(_, image)| image.bias);
    let is_standard = |operator: &&Next| {
        operator.look_up();
        !next::is_overridden(operator.name)
            && next::after_shim(operator.name).is_none_or(|(_, image)| {
                Some(image.bias) == allocator || image.function(c"_ZSt15set_new_handlerPFvvE").is_some()
            })
    };
    let is_replaced = ALL.iter().filter(|operator| is_standard(operator)).count() < ALL.len();
    PASS_ON.store(is_replaced || crate::sanitizer::is_present(), Relaxed);
}

/// What an operator gives back: its result, or else a function to do the work in its place.
#[repr(C)]
struct Outcome {
    block: Block,
    instead: usize,
}

#[inline(always)]
fn new(operator: &Next, size: usize, allocate: impl FnMut() -> Block) -> Outcome {
    if passes_on() && operator.known() != 0 {
        return Outcome { block: null_mut(), instead: operator.known() };
    }
    let block = recorded(size, allocate);
    // The real one calls the new-handler, or throws. It may be in a library that was opened later.
    let real = || match operator.known() {
        0 => next::after_shim(operator.name).map_or(0, |(address, _)| address),
        known => known,
    };
    Outcome { block, instead: if block.is_null() { real() } else { 0 } }
}

#[inline(always)]
fn plain(operator: &Next, size: usize, _: usize) -> Outcome {
    // SAFETY: any size is valid. An empty block must be distinct too.
    new(operator, size, move || unsafe { real::malloc(size.max(1)) })
}

#[inline(always)]
fn aligned(operator: &Next, size: usize, alignment: usize) -> Outcome {
    new(operator, size, move || {
        let mut block = null_mut();
        // SAFETY: it stores a block, or nothing.
        unsafe { real::posix_memalign(&mut block, alignment.max(size_of::<Block>()), size.max(1)) };
        block
    })
}

/// How a mangled name spells that type.
#[cfg(target_pointer_width = "64")]
macro_rules! size_t {
    () => {
        "m"
    };
}
#[cfg(target_pointer_width = "32")]
macro_rules! size_t {
    () => {
        "j"
    };
}

/// The exported function is in assembly so that it can jump to the real one: an exception then
/// never passes through the shim.
macro_rules! operators {
    (
        new { $($new:ident [$($new_name:expr),*] = $way:ident,)* }
        delete { $($delete:ident [$($delete_name:expr),*],)* }
    ) => {
        pub static ALL: &[&Next] = &[$(&$new::NEXT,)* $(&$delete::NEXT,)*];
        $(
            mod $new {
                use super::*;

                pub static NEXT: Next = Next::new(concat!($($new_name,)* "\0"));

                extern "C" fn attempt(size: usize, second: usize) -> Outcome {
                    $way(&NEXT, size, second)
                }

                #[unsafe(export_name = concat!($($new_name),*))]
                #[unsafe(naked)]
                unsafe extern "C" fn $new() {
                    crate::arch::call_then_return_or_jump!(attempt)
                }
            }
        )*
        $(
            mod $delete {
                use super::*;

                pub static NEXT: Next = Next::new(concat!($($delete_name,)* "\0"));

                #[unsafe(export_name = concat!($($delete_name),*))]
                unsafe extern "C" fn $delete(block: Block, second: usize, third: usize) {
                    // SAFETY: the program's own arguments.
                    unsafe { delete(&NEXT, block, second, third) }
                }
            }
        )*
    };
}

#[inline(always)]
unsafe fn delete(operator: &Next, block: Block, second: usize, third: usize) {
    type Delete = unsafe extern "C" fn(Block, usize, usize);
    // SAFETY: no form takes more than three words, and the others ignore the rest.
    unsafe {
        match (passes_on(), operator.known()) {
            (true, real @ 1..) => core::mem::transmute::<usize, Delete>(real)(block, second, third),
            _ => release(block),
        }
    }
}

operators! {
    new {
        new_one ["_Znw", size_t!()] = plain,
        new_array ["_Zna", size_t!()] = plain,
        new_nothrow ["_Znw", size_t!(), "RKSt9nothrow_t"] = plain,
        new_array_nothrow ["_Zna", size_t!(), "RKSt9nothrow_t"] = plain,
        new_aligned ["_Znw", size_t!(), "St11align_val_t"] = aligned,
        new_array_aligned ["_Zna", size_t!(), "St11align_val_t"] = aligned,
        new_aligned_nothrow ["_Znw", size_t!(), "St11align_val_tRKSt9nothrow_t"] = aligned,
        new_array_aligned_nothrow ["_Zna", size_t!(), "St11align_val_tRKSt9nothrow_t"] = aligned,
    }
    delete {
        delete_one ["_ZdlPv"],
        delete_array ["_ZdaPv"],
        delete_sized ["_ZdlPv", size_t!()],
        delete_array_sized ["_ZdaPv", size_t!()],
        delete_nothrow ["_ZdlPvRKSt9nothrow_t"],
        delete_array_nothrow ["_ZdaPvRKSt9nothrow_t"],
        delete_aligned ["_ZdlPvSt11align_val_t"],
        delete_array_aligned ["_ZdaPvSt11align_val_t"],
        delete_sized_aligned ["_ZdlPv", size_t!(), "St11align_val_t"],
        delete_array_sized_aligned ["_ZdaPv", size_t!(), "St11align_val_t"],
        delete_aligned_nothrow ["_ZdlPvSt11align_val_tRKSt9nothrow_t"],
        delete_array_aligned_nothrow ["_ZdaPvSt11align_val_tRKSt9nothrow_t"],
    }
}
