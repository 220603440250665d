//! What differs in HotSpot's generated code between architectures.

use farprof_elf::Machine;

/// How much code on either side of an instruction shows whether it is in an epilogue.
pub const AROUND_BYTES: usize = 32;
/// How much code before a return address shows what was called.
pub const CALL_BYTES: usize = 20;

pub const CPU: Cpu = if crate::aarch64::IS_NATIVE { super::aarch64::CPU } else { super::x86_64::CPU };

/// How much of a compiled method's frame is on the stack.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FrameState {
    /// It has taken this many bytes since it was called, and the frame pointer is still the caller's.
    Pushed(u64),
    /// The caller's frame pointer lies just below the return address, and nothing else does.
    OnlyLink,
    Whole,
}

/// Registers are given by their DWARF numbers.
pub struct Cpu {
    pub machine: Machine,
    /// Holds the `JavaThread` in all generated code.
    pub thread: u16,
    /// The interpreter has the method here on entry.
    pub method: u16,
    pub bytecode_pointer: u16,
    /// Has the caller's stack pointer on entry to the interpreter, by the JDK's version.
    pub sender_sp: fn(u64) -> u16,
    /// May have the return address then, and in an adapter.
    pub entry_return: u16,
    /// Where the interpreter may have those two after it has removed its frame.
    pub exit_returns: &'static [u16],
    pub exit_sps: &'static [u16],
    /// How far below its frame pointer an interpreted frame has its bytecode pointer, from JDK 9 on.
    pub bytecode_slot: u64,
    /// Where the call stub has its `JavaThread` argument, from its frame pointer.
    pub call_stub_thread: i64,
    /// The offset of the instruction that starts the frame, in one of the interpreter's method entries.
    pub interpreter_frame_start: fn(&[u8]) -> Option<usize>,
    /// For how many more bytes the registers say more of the caller than that frame does.
    pub entering_bytes: u64,
    /// Takes a prologue, an offset in it, and the size of its frame.
    pub state_in_prologue: fn(&[u8], usize, u64) -> FrameState,
    /// The instruction is in the middle of the code.
    pub state_in_body: fn(&[u8; 2 * AROUND_BYTES]) -> FrameState,
    /// What a call leads to, if its instructions say. Takes the code before its return address, and that.
    pub call_target: fn(&[u8; CALL_BYTES], u64) -> Option<u64>,
}
