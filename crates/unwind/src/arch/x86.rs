//! 32-bit x86, with the System V calling convention.

use gimli::Vendor;

use super::Abi;

pub const MOV_EBP_ESP: &[u8] = &[0x89, 0xe5];
const ENDBR32: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfb];
/// Stands for a word of the signal frame that is no register of ours.
const NONE: u16 = u16::MAX;

pub const ABI: Abi = Abi {
    word_bytes: 4,
    stack_pointer: 4,
    frame_pointer: 5,
    program_counter: 8,
    return_address: 8,
    // Those of a system call. A function's are on the stack.
    arguments: [3, 1, 2],
    return_address_bytes: 4,
    callee_saved: 1 << 3 | 0x7 << 5,
    record_tops_frame: true,
    code_mask: u32::MAX as u64,
    cfi_vendor: Vendor::Default,
    signal_returns: &[
        // Three arguments, a `siginfo`, the head of the `ucontext` and four segment registers come first.
        (&[0xb8, 0xad, 0, 0, 0, 0xcd, 0x80], 176),
        // A handler without `SA_SIGINFO` has one argument, and no `ucontext`.
        (&[0x58, 0xb8, 0x77, 0, 0, 0, 0xcd, 0x80], 20),
    ],
    signal_registers: &[7, 6, 5, 4, 3, 2, 1, 0, NONE, NONE, 8],
    musl_thread_call: None,
    exit_call: (0, 1),
};

/// For each of its registers, the one of x86-64 that holds it.
pub const WITHIN_X86_64: &[u16] = &[0, 2, 1, 3, 7, 6, 4, 5, 16];

pub fn is_stub(code: &[u8]) -> bool {
    // Position-independent stubs find their slot from %ebx.
    matches!(code.strip_prefix(&ENDBR32).unwrap_or(code), [0xff, 0x25 | 0xa3, ..])
}
