//! 64-bit Arm.

use gimli::Vendor;

use super::{Abi, Call, PROLOGUE_BYTES, Shape};

pub const ABI: Abi = Abi {
    word_bytes: 8,
    stack_pointer: 31,
    frame_pointer: 29,
    program_counter: 32,
    return_address: 30,
    arguments: [0, 1, 2],
    return_address_bytes: 0,
    callee_saved: 0x7ff << 19,
    record_tops_frame: false,
    code_mask: (1 << 48) - 1,
    cfi_vendor: Vendor::AArch64,
    // The `ucontext` follows a `siginfo`.
    signal_returns: &[(&[0x68, 0x11, 0x80, 0xd2, 0x01, 0, 0, 0xd4], 312)],
    signal_registers: &[
        0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27,
        28, 29, 30, 31, 32,
    ],
    musl_thread_call: None,
    exit_call: (8, 93),
};

pub fn call_before(&[.., a, b, c, d]: &[u8; 8]) -> Option<Call> {
    let word = u32::from_le_bytes([a, b, c, d]);
    // `bl`, whose offset counts words from the instruction itself.
    if word >> 26 == 0b10_0101 {
        return Some(Call::Direct(i64::from((word << 6) as i32 >> 4) - 4));
    }
    // `blr` and its authenticating forms.
    (word & 0xfeff_f000 == 0xd63f_0000).then_some(Call::Indirect)
}

#[cfg(feature = "elf")]
pub fn jump_before(bytes: &[u8; 8]) -> Option<i32> {
    let [.., a, b, c, d @ 0x14..=0x17] = *bytes else { return None };
    Some((i32::from_le_bytes([a, b, c, d]) << 6 >> 4) - 4)
}

pub fn is_stub(code: &[u8]) -> bool {
    // The tail of `adrp x16; ldr x17, [x16]; add x16, x16; br x17`, as masks and values.
    let stub = [
        (0x9f00_001f, 0x9000_0010),
        (0xffc0_03ff, 0xf940_0211),
        (0xffc0_03ff, 0x9100_0210),
        (!0, 0xd61f_0220),
    ];
    let words = code.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
    (0..stub.len()).any(|skip| {
        let matching =
            stub[skip..].iter().zip(words.clone()).filter(|((mask, value), word)| word & mask == *value);
        matching.count() == stub.len() - skip
    })
}

pub fn shape(before: &[u8], _here: &[u8]) -> Shape {
    // `add x29, sp, #n`, or Go's `sub x29, sp, #8`.
    let sets_frame_pointer = |word: &[u8; 4]| u32::from_le_bytes(*word) & 0xbfc0_03ff == 0x9100_03fd;
    if before.as_rchunks().1.iter().rev().any(sets_frame_pointer) { Shape::Framed } else { Shape::Frameless }
}

/// How far the frame record lies above the stack pointer once the prologue has run.
pub fn below_record(body: &[u8]) -> Option<u64> {
    let words = body.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
    let immediate = |word: u32| u64::from(word >> 10 & 0xfff) << (12 * (word >> 22 & 1));
    // `mov sp, xN` from any register but x29, or `sub sp, sp, xN`.
    let resizes = |word: u32| {
        word & 0xffff_fc1f == 0x9100_001f && word >> 5 & 31 != 29 || word & 0xffe0_03ff == 0xcb20_03ff
    };
    if words.clone().any(resizes) {
        return None;
    }
    // `add x29, sp, #n`, then each `sub sp, sp, #n`.
    let mut prologue = words.skip_while(|word| word & 0xff80_03ff != 0x9100_03fd).take(PROLOGUE_BYTES / 4);
    let above = immediate(prologue.next()?);
    Some(above + prologue.filter(|word| word & 0xff80_03ff == 0xd100_03ff).map(immediate).sum::<u64>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prologue_gives_its_frame_size_unless_the_frame_grows() {
        let distance = |words: [u32; 3]| below_record(words.map(u32::to_le_bytes).as_flattened());
        // add x29, sp, #16; sub sp, sp, #1, lsl 12; then sub sp, sp, #32 or mov sp, x9.
        assert_eq!(distance([0x9100_43fd, 0xd140_07ff, 0xd100_83ff]), Some(16 + 4096 + 32));
        assert_eq!(distance([0x9100_43fd, 0xd140_07ff, 0x9100_013f]), None);
    }
}
