//! `mmap` and its family, and `dlclose`. Each passes the call on unchanged.

use core::ffi::c_int;

use farprof_shm::heap::kind;
use linux_raw_sys::errno::ENOMEM;
use linux_raw_sys::general::{MAP_ANONYMOUS, MAP_FIXED, MREMAP_MAYMOVE, PROT_NONE};

use crate::allocate::Block;
use crate::next::next_functions;
use crate::thread::{self, Turn};
use crate::{aside, code, joined, limits, os, python};

const FAILED: Block = usize::MAX as Block;

/// The words that may hold `mmap`'s last argument. On 32-bit Arm that is the first one, or an aligned pair
/// after it, as the C library has it. They are on the stack, and all are passed on.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Offset([usize; if cfg!(target_arch = "arm") { 3 } else { 1 }]);

next_functions! {
    fn mmap(at: Block, length: usize, protection: u32, flags: u32, file: c_int, offset: Offset) -> Block;
    fn mmap64(at: Block, length: usize, protection: u32, flags: u32, file: c_int, offset: Offset) -> Block;
    fn munmap(start: Block, length: usize) -> c_int;
    fn mremap(old: Block, old_length: usize, length: usize, flags: u32, at: Block) -> Block;
    fn dlclose(library: Block) -> c_int;
}

#[inline(never)]
fn record_mapping(turn: &mut Turn, kind: u8, start: Block, length: usize) {
    turn.with(|thread| thread.mapped(kind, start as usize, length as u64));
}

/// Tries once more if the shim's own memory may be all that stands in the way.
#[inline(always)]
fn with_room(turn: &Turn, growth: usize, map: impl Fn() -> Block) -> Block {
    let start = map();
    let is_short = start == FAILED && os::errno() == ENOMEM && turn.is_outermost();
    if is_short && limits::make_room_for(growth) { map() } else { start }
}

#[inline(always)]
fn map(length: usize, protection: u32, flags: u32, real: impl Fn() -> Block) -> Block {
    let mut turn = Turn::take();
    let start = with_room(&turn, length, real);
    if start != FAILED {
        if flags & MAP_FIXED != 0 {
            turn.with(|thread| thread.write(kind::UNMAP, [start as u64, length as u64]));
        }
        // What may not be touched is only address space.
        if flags & MAP_ANONYMOUS != 0 && protection != PROT_NONE {
            record_mapping(&mut turn, kind::MAP, start, length);
        }
    }
    start
}

macro_rules! mappers {
    ($($name:ident)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            at: Block, length: usize, protection: u32, flags: u32, file: c_int, offset: Offset,
        ) -> Block {
            // SAFETY: the program's own arguments.
            map(length, protection, flags, || unsafe { real::$name(at, length, protection, flags, file, offset) })
        }
    )*};
}

mappers!(mmap mmap64);

#[unsafe(no_mangle)]
unsafe extern "C" fn munmap(start: Block, length: usize) -> c_int {
    thread::with(|thread| thread.write(kind::UNMAP, [start as u64, length as u64]));
    python::before_unmapping();
    // SAFETY: the program's own arguments.
    thread::unrecorded(|| unsafe { real::munmap(start, length) })
}

/// The last argument is optional in C, which on these architectures changes nothing.
#[unsafe(no_mangle)]
unsafe extern "C" fn mremap(old: Block, old_length: usize, length: usize, flags: u32, at: Block) -> Block {
    thread::with(|thread| thread.write(kind::MOVE_FROM, [old as u64, old_length as u64]));
    let mut turn = Turn::take();
    // One that may not move fails for its neighbours.
    let growth = if flags & MREMAP_MAYMOVE != 0 { length.saturating_sub(old_length) } else { 0 };
    // SAFETY: the program's own arguments.
    let new = with_room(&turn, growth, || unsafe { real::mremap(old, old_length, length, flags, at) });
    record_mapping(&mut turn, kind::MOVE_TO, new, if new == FAILED { 0 } else { length });
    new
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dlclose(library: Block) -> c_int {
    // SAFETY: the program's own argument.
    let status = python::while_unloading(|| unsafe { real::dlclose(library) });
    thread::unrecorded(|| aside::visit(code::check_for_unloads));
    joined::leave_if_over();
    status
}
