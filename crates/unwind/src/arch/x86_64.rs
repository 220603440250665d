//! x86-64, with the System V calling convention.

use gimli::Vendor;

use super::{Abi, Call, PROLOGUE_BYTES, Shape};

const PUSH_RBP: u8 = 0x55;
pub const MOV_RBP_RSP: &[u8] = &[0x48, 0x89, 0xe5];
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

pub const ABI: Abi = Abi {
    word_bytes: 8,
    stack_pointer: 7,
    frame_pointer: 6,
    program_counter: 16,
    return_address: 16,
    arguments: [5, 4, 1],
    return_address_bytes: 8,
    callee_saved: 1 << 3 | 1 << 6 | 0xf << 12,
    record_tops_frame: true,
    code_mask: u64::MAX,
    cfi_vendor: Vendor::Default,
    signal_returns: &[(&[0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05], 40)],
    signal_registers: &[8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16],
    // `xor %ebp, %ebp; pop %rdi; call *%r9`
    musl_thread_call: Some(&[0x31, 0xed, 0x5f, 0x41, 0xff, 0xd1]),
    exit_call: (0, 60),
};

pub fn call_before(bytes: &[u8; 8]) -> Option<Call> {
    if let [.., 0xe8, a, b, c, d] = *bytes {
        return Some(Call::Direct(i32::from_le_bytes([a, b, c, d]).into()));
    }
    // `ff /2`, whose operand bytes give its length.
    let is_call = |length: usize| {
        let (opcode, operand) = (bytes[8 - length], bytes[9 - length]);
        let has_index = operand >> 6 != 3 && operand & 7 == 4;
        let base = if has_index { bytes.get(10 - length).map_or(0, |index| index & 7) } else { operand & 7 };
        let displacement = [if base == 5 { 4 } else { 0 }, 1, 4, 0][usize::from(operand >> 6)];
        opcode == 0xff && operand >> 3 & 7 == 2 && length == 2 + usize::from(has_index) + displacement
    };
    (2..=7).any(is_call).then_some(Call::Indirect)
}

#[cfg(feature = "elf")]
pub fn jump_before(bytes: &[u8; 8]) -> Option<i32> {
    match *bytes {
        [.., 0xe9, a, b, c, d] => Some(i32::from_le_bytes([a, b, c, d])),
        [.., 0xeb, near] => Some((near as i8).into()),
        _ => None,
    }
}

pub fn is_stub(code: &[u8]) -> bool {
    // mold's stubs first load their number into r11.
    matches!(
        code.strip_prefix(&ENDBR64).unwrap_or(code),
        [0xff, 0x25, ..] | [0xf2, 0xff, 0x25, ..] | [0x41, 0xbb, _, _, _, _, 0xff, 0x25, ..]
    )
}

/// `sets_frame` is the instruction that copies the stack pointer to the frame pointer.
pub fn shape(before: &[u8], here: &[u8], sets_frame: &[u8]) -> Shape {
    match here.strip_prefix(&ENDBR64).unwrap_or(here) {
        [0xc3, ..] => Shape::NothingPushed,
        [PUSH_RBP, rest @ ..] if rest.starts_with(sets_frame) => Shape::NothingPushed,
        _ if here.starts_with(sets_frame) && before.ends_with(&[PUSH_RBP]) => Shape::OnePushed,
        _ if before.windows(sets_frame.len()).rev().any(|bytes| bytes == sets_frame) => Shape::Framed,
        _ => Shape::Frameless,
    }
}

/// What the prologue takes from the stack pointer after it has pushed its registers.
pub fn below_record(body: &[u8]) -> Option<u64> {
    // `sub REG, %rsp`, or `mov REG, %rsp` from any register but %rbp.
    let resizes = |bytes: &[u8]| match *bytes {
        [0x48, 0x89, 0xec] => false,
        [0x48 | 0x4c, 0x29 | 0x89, operands] => operands & 0xc7 == 0xc4,
        _ => false,
    };
    if body.windows(3).any(resizes) {
        return None;
    }
    let set_at = body.windows(3).position(|bytes| bytes == MOV_RBP_RSP)?;
    let (mut size, mut in_probe_loop) = (0, false);
    for rest in (set_at..body.len()).take(PROLOGUE_BYTES).map(|offset| &body[offset..]) {
        let long =
            |at: usize| Some(u64::from(i32::from_le_bytes(*rest.get(at..)?.first_chunk()?).unsigned_abs()));
        match *rest {
            [0x48, 0x83, 0xec, bytes @ ..0x80, ..] | [0x48, 0x83, 0xc4, bytes @ 0x80, ..] => {
                return Some(size + u64::from(bytes));
            }
            // A large frame is taken a page at a time, in a loop that runs down to %r11.
            [0x4c, 0x8d, 0x9c, 0x24, ..] => (size, in_probe_loop) = (long(4)?, true),
            [0x49, 0x81, 0xeb, ..] => (size, in_probe_loop) = (long(3)?, true),
            [0x48, 0x81, 0xec, ..] if in_probe_loop => in_probe_loop = false,
            [0x48, 0x81, 0xec, ..] if long(3)? == 4096 => size += 4096,
            [0x48, 0x81, 0xec, ..] => return Some(size + long(3)?),
            _ => {}
        }
    }
    Some(size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prologue_gives_its_frame_size_unless_the_frame_grows() {
        let locals = |rest: &[u8]| below_record(&[&[0x55, 0x48, 0x89, 0xe5], rest].concat());
        assert_eq!(locals(&[0x53, 0x48, 0x83, 0xec, 0x18, 0x48, 0x83, 0xec, 0x08]), Some(0x18));
        assert_eq!(locals(&[0x48, 0x81, 0xec, 0, 0x10, 0, 0, 0x48, 0x81, 0xec, 0x20, 1, 0, 0]), Some(0x1120));
        assert_eq!(locals(&[0x48, 0x83, 0xec, 0x10, 0x48, 0x29, 0xc4]), None);
    }
}
