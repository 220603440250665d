//! 32-bit Arm, in both its instruction sets.

use gimli::Vendor;

use super::Abi;

/// Where r0 is in the kernel's signal frame. With `SA_SIGINFO`, a `siginfo` comes first.
const PLAIN_FRAME: u64 = 32;
const INFO_FRAME: u64 = 160;

pub const ABI: Abi = Abi {
    word_bytes: 4,
    stack_pointer: 13,
    // Thumb's, as most distributions build. Arm code has r11, whose frames take the slower way.
    frame_pointer: 7,
    program_counter: 15,
    return_address: 14,
    arguments: [0, 1, 2],
    return_address_bytes: 0,
    callee_saved: 0xff << 4,
    record_tops_frame: false,
    // The lowest bit is the mode.
    code_mask: 0xffff_fffe,
    cfi_vendor: Vendor::Default,
    // `mov r7, #number; svc 0` as wide Thumb, narrow Thumb and Arm.
    signal_returns: &[
        (&[0x4f, 0xf0, 119, 0x07, 0, 0xdf], PLAIN_FRAME),
        (&[0x4f, 0xf0, 173, 0x07, 0, 0xdf], INFO_FRAME),
        (&[119, 0x27, 0, 0xdf], PLAIN_FRAME),
        (&[173, 0x27, 0, 0xdf], INFO_FRAME),
        (&[119, 0x70, 0xa0, 0xe3, 0, 0, 0, 0xef], PLAIN_FRAME),
        (&[173, 0x70, 0xa0, 0xe3, 0, 0, 0, 0xef], INFO_FRAME),
    ],
    signal_registers: &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15],
    musl_thread_call: None,
    exit_call: (7, 1),
};

/// For each of its registers, the one of aarch64 under which perf gives it.
pub const WITHIN_AARCH64: &[u16] = &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 31, 30, 32];

/// The kernel's helpers for atomics and thread-local data, in its page of vectors. All but the first, for
/// 64 bits, push nothing.
pub const LEAF_HELPERS: core::ops::Range<u64> = 0xffff_0fa0..0xffff_1000;
