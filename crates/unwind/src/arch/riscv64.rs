//! 64-bit RISC-V.

use gimli::Vendor;

use super::Abi;

pub const ABI: Abi = Abi {
    word_bytes: 8,
    stack_pointer: 2,
    frame_pointer: 8,
    // DWARF has no number for it. This one is f0's, which unwinding does not need.
    program_counter: 32,
    return_address: 1,
    arguments: [10, 11, 12],
    return_address_bytes: 0,
    callee_saved: 0x3 << 8 | 0x3ff << 18,
    record_tops_frame: true,
    code_mask: u64::MAX,
    cfi_vendor: Vendor::Default,
    // `li a7, 139; ecall`. The `ucontext` follows a `siginfo`.
    signal_returns: &[(&[0x93, 0x08, 0xb0, 0x08, 0x73, 0, 0, 0], 304)],
    signal_registers: &[
        32, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26,
        27, 28, 29, 30, 31,
    ],
    musl_thread_call: None,
    exit_call: (17, 93),
};
