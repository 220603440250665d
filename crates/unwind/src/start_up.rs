//! The code that starts a process, a thread or a fiber, where it has no tables: the loader's, and all of musl's.

use crate::guess::{Evidence, evidence};
use crate::{Arch, Binary, Code, Cursor, Memory, Rule, link};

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
    starts_process
        || tables.arch.abi().musl_thread_call.is_some_and(ends_here)
        || tables.arch.has_link_decoder() && link::is_root(binary, address)
}

/// Whether `return_address` is in a file's code, but follows no call. Whoever makes a fiber's stack plants
/// such an address, of the code to run when the fiber's function returns.
pub fn is_planted(arch: Arch, return_address: u64, code: &mut impl Code) -> bool {
    /// The kernel plants one too, of code that loads the number of one of x86's `sigreturn` calls.
    const SIGNAL_RETURNS: [[u8; 4]; 3] = [[15, 0, 0, 0], [119, 0, 0, 0], [173, 0, 0, 0]];
    let Some((binary, address)) = code.binary(return_address) else { return false };
    let around = binary.bytes_from(address.wrapping_sub(8)).and_then(|bytes| bytes.get(8..));
    around.is_some_and(|here| {
        arch.call_before(binary, address).is_none()
            // There, constants share a segment with the code.
            && (!arch.has_followed_rules() || link::is_fiber_exit(binary, arch, address))
            && !here.windows(4).take(4).any(|number| SIGNAL_RETURNS.iter().any(|known| known == number))
    })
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
        let slot = at.sp.checked_add(arch.word_bytes() * index)?;
        let pc = arch.word(memory, slot)?;
        if evidence(arch, at, pc, code) > Evidence::NotACall {
            let caller = Cursor {
                pc,
                sp: slot.checked_add(arch.word_bytes())?,
                fp: None,
                sp_is_exact: true,
                interrupted: false,
            };
            return (code.locate(caller.address())?.1 == Rule::Root).then_some(caller);
        }
    }
    None
}
