//! What a sample shows of code that YJIT generated.
//!
//! That code makes no native frame for a Ruby call. Its entry saves three registers, and it then keeps the control
//! frame in one of them. It stores its place in that frame only just before it calls something.

use farprof_capture::Walked;
use farprof_elf::ProcessAddr;
use farprof_unwind::{Arch, Cursor};
use farprof_wire::{Frame, ModuleId};

use crate::aarch64;
use crate::memory::{read, word_at};

// By their DWARF numbers.
pub const CONTEXT_REGISTER: u16 = 12;
pub const FRAME_REGISTER: u16 = 13;
/// What the entry pushes: `r13`, `r12` and `rbx`.
pub const SAVED: &[(u16, i64)] = &[(13, -16), (12, -24), (3, -32)];
const PUSHED_BYTES: i32 = 24;
/// Around a call to the compiler, every register is pushed too.
const MAX_PUSHED_BYTES: i32 = 160;
/// `movabs rax, place` and `mov [r13], rax`, and how far they may be from their call.
const LOAD_PLACE: &[u8] = b"\x48\xb8";
const STORE_PLACE: &[u8] = b"\x49\x89\x45\x00";
const CALL_BYTES: usize = 160;
/// `sub r13, n`, `mov r13, rax` and `jmp [r13 - 8]`, after which the code is another method's.
const FRAME_CHANGES: [&[u8]; 3] = [b"\x49\x83\xed", b"\x49\x89\xc5", b"\x41\xff\x65\xf8"];

/// On aarch64 its code is like any other JIT compiler's.
pub const IS_READ: bool = !aarch64::IS_NATIVE;

pub fn is_generated(walked: &Walked, cursor: &Cursor) -> bool {
    IS_READ
        && walked.space.find(ProcessAddr(cursor.address())).is_some_and(|(module, _)| module.elf().is_none())
}

/// Unwinds the stack again if it has generated code. Only the interpreter, which is in `module`, calls that.
pub fn unwind(walked: &mut Walked, frames: &mut Vec<Frame>, module: ModuleId) {
    let Some(first) = walked.cursors.iter().copied().find(|cursor| is_generated(walked, cursor)) else {
        return;
    };
    let space = walked.space;
    let is_return = |pushed: &i32| {
        let word = walked.memory.word(first.sp.wrapping_add_signed((*pushed).into()));
        word.and_then(|word| space.find(ProcessAddr(word))).is_some_and(|(own, _)| own.id == module)
    };
    // Only the innermost can have pushed more, or be in its entry or exit.
    let pushed = (PUSHED_BYTES..=MAX_PUSHED_BYTES).step_by(8).find(is_return).unwrap_or(PUSHED_BYTES);
    walked.walk_again(frames, |address| {
        let pushed = if address == first.address() { pushed } else { PUSHED_BYTES };
        space.find(ProcessAddr(address))?.0.elf().is_none().then(|| Arch::X86_64.entry_rule(pushed))
    });
}

/// The place that was stored for the call that returns to `address`.
pub fn place_before(pid: u32, address: u64) -> Option<u64> {
    let code: [u8; CALL_BYTES] = read(pid, address.checked_sub(CALL_BYTES as u64)?)?;
    let store = code.windows(STORE_PLACE.len()).rposition(|code| code == STORE_PLACE)?;
    let load = store.checked_sub(10).filter(|load| code[*load..].starts_with(LOAD_PLACE))?;
    let changes_frame =
        (store..CALL_BYTES).any(|at| FRAME_CHANGES.iter().any(|change| code[at..].starts_with(change)));
    (!changes_frame).then(|| word_at(&code, load + LOAD_PLACE.len()))
}
