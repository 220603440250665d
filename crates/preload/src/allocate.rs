//! `malloc` and its family. Each passes the call on unchanged, and has the C function's contract.

use core::ffi::{c_int, c_void};

use crate::joined::is_joined;
use crate::next::next_functions;
use crate::thread::{self, Turn};
use crate::{limits, marks, process};

pub type Block = *mut c_void;

next_functions! {
    fn malloc(size: usize) -> Block;
    fn calloc(count: usize, size: usize) -> Block;
    fn realloc(block: Block, size: usize) -> Block;
    fn free(block: Block);
    fn posix_memalign(block: *mut Block, alignment: usize, size: usize) -> c_int;
    fn aligned_alloc(alignment: usize, size: usize) -> Block;
    fn memalign(alignment: usize, size: usize) -> Block;
    fn valloc(size: usize) -> Block;
    fn pvalloc(size: usize) -> Block;
}

/// Records the block that `allocate` gives, if it gives one.
#[inline(always)]
pub fn recorded(size: usize, mut allocate: impl FnMut() -> Block) -> Block {
    let mut turn = Turn::take();
    let block = allocate();
    if block.is_null() {
        return retry(turn, size, allocate);
    }
    if is_joined() && marks::may_be_set(block as usize) == Some(true) {
        return consider_reused(turn, block, size);
    }
    if turn.passes_over(size as u64) { block } else { consider(turn, block, size) }
}

/// The shim's own memory may be all that stands in the way.
#[cold]
#[inline(never)]
fn retry(turn: Turn, size: usize, mut allocate: impl FnMut() -> Block) -> Block {
    if turn.is_outermost() && limits::make_room_for(size) { allocate() } else { core::ptr::null_mut() }
}

#[inline(never)]
fn consider(mut turn: Turn, block: Block, size: usize) -> Block {
    turn.with(|thread| thread.allocated(block as usize, size as u64));
    block
}

/// A program may hold a copy of the address of `free` from before the shim joined.
#[cold]
#[inline(never)]
fn consider_reused(mut turn: Turn, block: Block, size: usize) -> Block {
    turn.with(|thread| thread.reused(block as usize));
    consider(turn, block, size)
}

#[inline(always)]
fn may_be_recorded(block: Block) -> bool {
    // Exact mode sets no marks in a launched program.
    marks::may_be_set(block as usize).unwrap_or_else(|| process::is_exact() && !block.is_null())
}

/// Returns whether the block had been recorded.
#[inline(always)]
fn record_free(block: Block) -> bool {
    thread::with(|thread| thread.freed(block as usize)) == Some(true)
}

#[inline(always)]
pub unsafe fn release(block: Block) {
    #[inline(never)]
    unsafe fn release_recorded(block: Block) {
        record_free(block);
        // SAFETY: as for the caller.
        unsafe { real::free(block) }
    }
    // SAFETY: the caller gives up the block.
    unsafe { if may_be_recorded(block) { release_recorded(block) } else { real::free(block) } }
}

/// Exports functions that give a block of `size` bytes.
macro_rules! allocators {
    ($($name:ident($($argument:ident),*) = $size:expr;)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: usize),*) -> Block {
            // SAFETY: the program's own arguments.
            recorded($size, move || unsafe { real::$name($($argument),*) })
        }
    )*};
}

allocators! {
    malloc(size) = size;
    calloc(count, size) = count.wrapping_mul(size);
    aligned_alloc(alignment, size) = size;
    memalign(alignment, size) = size;
    valloc(size) = size;
    pvalloc(size) = size;
}

#[unsafe(no_mangle)]
unsafe extern "C" fn posix_memalign(block: *mut Block, alignment: usize, size: usize) -> c_int {
    let mut status = 0;
    // SAFETY: the program's own arguments. On success the block has been stored.
    recorded(size, || unsafe {
        status = real::posix_memalign(block, alignment, size);
        if status == 0 { *block } else { core::ptr::null_mut() }
    });
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn free(block: Block) {
    // SAFETY: the program's own argument.
    unsafe { release(block) }
}

/// It counts as freeing the old block and allocating a new one. `reallocarray` calls it.
#[unsafe(no_mangle)]
unsafe extern "C" fn realloc(old: Block, size: usize) -> Block {
    let was_recorded = may_be_recorded(old) && record_free(old);
    // SAFETY: the program's own arguments.
    let new = recorded(size, move || unsafe { real::realloc(old, size) });
    if was_recorded && new.is_null() && size != 0 {
        thread::with(|thread| thread.kept(old as usize));
    }
    new
}
