//! The code that starts a process or a thread, where it has no tables: the loader's, and all of musl's.

use crate::guess::{Evidence, evidence};
use crate::{Arch, Binary, Code, Cursor, Memory, Rule};

/// How far past a file's entry point its start-up code reaches.
const START_UP_BYTES: u64 = 96;
/// The most that a function called by start-up code is taken to put on the stack.
const MAX_FRAME_WORDS: u64 = 16;

/// Whether `address`, which no table covers, is in a thread's first frame.
pub(crate) fn is_root(binary: &dyn Binary, address: u64) -> bool {
    let (entry, tables) = (binary.entry(), binary.tables());
    let starts_process = entry != 0
        && address.wrapping_sub(entry) < START_UP_BYTES
        && tables.last_start(address).is_none_or(|start| start <= entry);
    let ends_here = |call: &[u8]| {
        binary
            .bytes_from(address.wrapping_sub(call.len() as u64 - 1))
            .is_some_and(|code| code.starts_with(call))
    };
    starts_process || tables.arch.abi().musl_thread_call.is_some_and(ends_here)
}

/// The caller of a frame of unknown size, if that is the thread's first frame.
///
/// Searching a stack usually finds stale return addresses. The first frame's cannot be stale, as
/// its call never returns, and a frame in between would have left its own address nearer.
#[cold]
pub(crate) fn root_caller(
    arch: Arch,
    at: &Cursor,
    code: &mut impl Code,
    memory: &mut impl Memory,
) -> Option<Cursor> {
    if arch.has_link_register() || !at.sp_is_exact {
        return None;
    }
    for index in 0..MAX_FRAME_WORDS {
        let slot = at.sp.checked_add(8 * index)?;
        let pc = memory.word(slot)?;
        if evidence(arch, at, pc, code) > Evidence::NotACall {
            let caller =
                Cursor { pc, sp: slot.checked_add(8)?, fp: None, sp_is_exact: true, interrupted: false };
            return (code.locate(caller.address())?.1 == Rule::Root).then_some(caller);
        }
    }
    None
}
