//! The instructions with which HotSpot's generated code builds and removes its frames on x86-64.

use farprof_elf::Machine;

use super::cpu::{AROUND_BYTES, CALL_BYTES, Cpu, FrameState};

pub const CPU: Cpu = Cpu {
    machine: Machine::X86_64,
    thread: 15,
    method: RBX,
    bytecode_pointer: R13,
    sender_sp: |_| R13,
    entry_return: RAX,
    // With `rsi`, `rdx` and `rdi`.
    exit_returns: &[4, 1, R13, 5],
    exit_sps: &[RBX],
    bytecode_slot: 64,
    call_stub_thread: 24,
    interpreter_frame_start,
    entering_bytes: 1,
    state_in_prologue,
    state_in_body,
    call_target,
};

const RAX: u16 = 0;
const RBX: u16 = 3;
const R13: u16 = 13;
const PUSH_RBP: u8 = 0x55;
const POP_RBP: u8 = 0x5d;

fn sets_frame_pointer(code: &[u8]) -> bool {
    matches!(code, [0x48, 0x8b, 0xec, ..] | [0x48, 0x89, 0xe5, ..])
}

/// The length and the operand of `sub rsp, n`.
fn reserves(code: &[u8]) -> Option<(usize, u64)> {
    match *code {
        [0x48, 0x83, 0xec, bytes, ..] => Some((4, bytes.into())),
        [0x48, 0x81, 0xec, a, b, c, d, ..] => Some((7, u32::from_le_bytes([a, b, c, d]).into())),
        _ => None,
    }
}

/// A prologue checks the receiver's class and the stack's size. It then either pushes `rbp` and reserves the rest
/// of the frame, or reserves it all and stores `rbp` there.
fn state_in_prologue(code: &[u8], offset: usize, frame_bytes: u64) -> FrameState {
    let rest = frame_bytes.saturating_sub(16);
    for start in 0..offset.min(code.len()) {
        if let Some((length, bytes)) = reserves(&code[start..])
            && bytes == rest + 8
        {
            return if offset == start + length { FrameState::Pushed(bytes) } else { FrameState::Whole };
        }
        let [PUSH_RBP, after @ ..] = &code[start..] else { continue };
        let skipped = if sets_frame_pointer(after) { 3 } else { 0 };
        if reserves(&after[skipped..]).is_some_and(|(_, bytes)| bytes == rest) {
            return if offset <= start + 1 + skipped { FrameState::OnlyLink } else { FrameState::Whole };
        }
        // The smallest frame has nothing to reserve. Its push follows the stack check, `mov [rsp - n], eax`.
        if rest == 0 && matches!(code[..start], [.., 0x89, 0x84, 0x24, _, _, _, _]) {
            return FrameState::Whole;
        }
    }
    FrameState::Pushed(0)
}

/// An epilogue pops the frame, polls for a safepoint and returns. The instruction is in the middle of `code`.
fn state_in_body(code: &[u8; 2 * AROUND_BYTES]) -> FrameState {
    let (before, mut here) = code.split_at(AROUND_BYTES);
    // After an exception the frame is popped, and a jump follows.
    if matches!((before, here), ([.., POP_RBP], [0xe9, ..])) {
        return FrameState::Pushed(0);
    }
    if here[0] == POP_RBP {
        return FrameState::OnlyLink;
    }
    loop {
        let length = match here {
            [0xc3, ..] => return FrameState::Pushed(0),
            // JDK 8 and 11 poll by reading a page: `test [rip + n], eax`, or `mov r10, ...; test [r10], eax`.
            [0x85, 0x05, ..] => 6,
            [0x49, 0xba, ..] => 10,
            [0x4d, 0x8b, 0x97, ..] => 7,
            [0x4d, 0x8b, 0x57, ..] => 4,
            [0x41, 0x85, 0x02, ..] => 3,
            // Later ones with `cmp rsp, [r15 + n]`.
            [0x49, 0x3b, 0xa7, ..] => 7,
            [0x49, 0x3b, 0x67, ..] => 4,
            // The wrapper of a native method checks for an exception with `cmp qword [r15 + n], 0`.
            [0x49, 0x81, 0x7f, ..] => 8,
            [0x49, 0x83, 0x7f, ..] => 5,
            [0x0f, 0x85 | 0x87, ..] => 6,
            // `vzeroupper`
            [0xc5, 0xf8, 0x77, ..] => 3,
            _ => return FrameState::Whole,
        };
        here = here.get(length..).unwrap_or_default();
    }
}

fn call_target(before: &[u8; CALL_BYTES], pc: u64) -> Option<u64> {
    match *before {
        // `mov r10, n; call r10`
        [_, _, _, _, _, _, _, 0x49, 0xba, ref target @ .., 0x41, 0xff, 0xd2] => {
            Some(u64::from_le_bytes(*target))
        }
        [.., 0xe8, a, b, c, d] => Some(pc.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into())),
        _ => None,
    }
}

/// The offset of `push rbp` in one of the interpreter's method entries, if that builds a frame. The return
/// address is pushed from `rax` just before.
fn interpreter_frame_start(entry: &[u8]) -> Option<usize> {
    let starts = |code: &[u8]| matches!(code, [0x50, PUSH_RBP, rest @ ..] if sets_frame_pointer(rest));
    entry.windows(5).position(starts).map(|offset| offset + 1)
}

#[cfg(test)]
mod tests {
    use super::FrameState::*;
    use super::*;

    #[test]
    fn a_prologue_builds_its_frame_in_steps() {
        // mov [rsp - 0x14000], eax; push rbp; sub rsp, 48; nop.
        let pushes = b"\x89\x84\x24\x00\xc0\xfe\xff\x55\x48\x83\xec\x30\x90";
        assert_eq!(
            [0, 7, 8, 12].map(|at| state_in_prologue(pushes, at, 64)),
            [Pushed(0), Pushed(0), OnlyLink, Whole]
        );
        // sub rsp, 24; mov [rsp + 16], rbp; nop.
        let stores = b"\x48\x81\xec\x18\x00\x00\x00\x48\x89\x6c\x24\x10\x90";
        assert_eq!([0, 7, 12].map(|at| state_in_prologue(stores, at, 32)), [Pushed(0), Pushed(24), Whole]);
    }

    #[test]
    fn an_epilogue_polls_with_no_frame() {
        // add rsp, 16; pop rbp; cmp rsp, [r15 + 0x340]; ja; ret.
        let epilogue = b"\x48\x83\xc4\x10\x5d\x49\x3b\xa7\x40\x03\x00\x00\x0f\x87\x01\x00\x00\x00\xc3";
        let code = [&[0x90; AROUND_BYTES], &epilogue[..], &[0x90; AROUND_BYTES]].concat();
        let states = [0, 4, 5, 12, 18, 19].map(|at| state_in_body(code[at..].first_chunk().unwrap()));
        assert_eq!(states, [Whole, OnlyLink, Pushed(0), Pushed(0), Pushed(0), Whole]);
    }
}
