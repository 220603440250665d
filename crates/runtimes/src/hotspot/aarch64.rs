//! The instructions with which HotSpot's generated code builds and removes its frames on aarch64.

use farprof_elf::Machine;
use farprof_patch::{Flow, Operand, decode};

use super::cpu::{AROUND_BYTES, CALL_BYTES, Cpu, FrameState};
use crate::aarch64::{LINK_REGISTER, RETURN, instructions};
use crate::memory::{read, word_at};

pub const CPU: Cpu = Cpu {
    machine: Machine::Aarch64,
    thread: 28,
    method: 12,
    bytecode_pointer: 22,
    sender_sp: |version| if version >= 20 { 19 } else { 13 },
    entry_return: LINK_REGISTER,
    exit_returns: &[],
    // The stack of values, a scratch register, and the stack pointer itself.
    exit_sps: &[20, 9, 31],
    bytecode_slot: 72,
    call_stub_thread: -8,
    interpreter_frame_start,
    entering_bytes: 40,
    state_in_prologue,
    state_in_body,
    call_target,
};

/// `stp x29, x30, [sp, -16]!` and `ldp x29, x30, [sp], 16`.
const PUSH_RECORD: u32 = 0xa9bf_7bfd;
const POP_RECORD: u32 = 0xa8c1_7bfd;
/// `stp x29, x30, [sp, n]` and `ldp x29, x30, [sp, n]`, under the mask.
const STORE_RECORD: u32 = 0xa900_7bfd;
const LOAD_RECORD: u32 = 0xa940_7bfd;
const PAIR_MASK: u32 = 0xffc0_7fff;

/// Whether it is `sub sp, sp, ...`, with a constant or a register.
fn reserves(word: u32) -> bool {
    word & 0xff80_03ff == 0xd100_03ff || word & 0xffe0_03ff == 0xcb20_03ff
}

/// A small frame is reserved whole and then gets its record. A large one starts by pushing that.
fn state_in_prologue(code: &[u8], offset: usize, frame_bytes: u64) -> FrameState {
    instructions(code).take(offset / 4).fold(FrameState::Pushed(0), |state, word| match state {
        FrameState::Pushed(0) if word == PUSH_RECORD => FrameState::OnlyLink,
        FrameState::Pushed(0) if reserves(word) => FrameState::Pushed(frame_bytes),
        FrameState::Pushed(_) if word & PAIR_MASK == STORE_RECORD => FrameState::Whole,
        FrameState::OnlyLink if reserves(word) => FrameState::Whole,
        _ => state,
    })
}

/// An epilogue loads the record and releases the frame, in either order. It then polls and returns.
fn state_in_body(code: &[u8; 2 * AROUND_BYTES]) -> FrameState {
    let (before, here) = code.split_at(AROUND_BYTES);
    if instructions(here).next() == Some(POP_RECORD) {
        return FrameState::OnlyLink;
    }
    // `b` and `br` leave too, for an exception.
    let goes_on = |word: &u32| *word != RETURN && word >> 26 != 5 && word >> 10 != 0x35_87c0;
    let mut earlier = instructions(before).rev().take_while(goes_on).enumerate();
    let has_released =
        earlier.any(|(back, word)| word == POP_RECORD || word & PAIR_MASK == LOAD_RECORD && back > 0);
    if has_released { FrameState::Pushed(0) } else { FrameState::Whole }
}

fn call_target(before: &[u8; CALL_BYTES], pc: u64) -> Option<u64> {
    let at =
        |back: usize| decode(Machine::Aarch64, &before[CALL_BYTES - back..], pc.wrapping_sub(back as u64));
    if let Flow::Call(target) = at(4)?.flow {
        return Some(target);
    }
    let mut words = instructions(before).rev();
    let register = words.next().filter(|blr| blr & 0xffff_fc1f == 0xd63f_0000)? >> 5 & 31;
    // A far call is `adrp`, `add` and `blr`.
    match (words.next()?, at(12)?.operand) {
        (add, Operand::Address(page)) if add >> 22 == 0x244 => Some(page + u64::from(add >> 10 & 0xfff)),
        _ => constant_in(register, &before[..CALL_BYTES - 4]),
    }
}

/// The constant that `code` ends by building in `register`, with a `movz` and some `movk`.
fn constant_in(register: u32, code: &[u8]) -> Option<u64> {
    let mut constant = 0;
    for word in instructions(code).rev() {
        constant |= u64::from(word >> 5 & 0xffff) << (16 * (word >> 21 & 3));
        match word & 0xff80_001f ^ register {
            0xd280_0000 => return Some(constant),
            0xf280_0000 => {}
            _ => break,
        }
    }
    None
}

/// A call that is too far for `bl` goes through `ldr x8, 8; br x8`, and the address that follows.
pub fn past_trampoline(pid: u32, target: u64) -> u64 {
    let code =
        read::<16>(pid, target).filter(|code| instructions(code).take(2).eq([0x5800_0048, 0xd61f_0100]));
    code.map_or(target, |code| word_at(&code, 8))
}

/// What generated code has pushed beyond its frame for a call of native code, which returns to `pc`.
pub fn pushed_for_call(pid: u32, pc: u64) -> u64 {
    // `add sp, sp, 16` or `ldp x8, x12, [sp], 16`
    if matches!(read(pid, pc).map(u32::from_le_bytes), Some(0x9100_43ff | 0xa8c1_33e8)) { 16 } else { 0 }
}

/// It is `add x29, sp, n`, just after the record has been stored.
fn interpreter_frame_start(entry: &[u8]) -> Option<usize> {
    let mut pairs = instructions(entry).zip(instructions(entry).skip(1));
    let store =
        pairs.position(|(store, add)| store & PAIR_MASK == STORE_RECORD && add & 0xffc0_03ff == 0x9100_03fd);
    store.map(|store| 4 * (store + 1))
}

#[cfg(test)]
mod tests {
    use super::FrameState::*;
    use super::*;

    const NOP: u32 = 0xd503_201f;

    fn assemble(instructions: &[u32]) -> Vec<u8> {
        instructions.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    #[test]
    fn a_prologue_builds_its_frame_in_steps() {
        // nop; sub sp, sp, 48; stp x29, x30, [sp, 32].
        let small = assemble(&[NOP, 0xd100_c3ff, 0xa902_7bfd]);
        assert_eq!([4, 8, 12].map(|at| state_in_prologue(&small, at, 48)), [Pushed(0), Pushed(48), Whole]);
        // The push, then sub sp, sp, 1024.
        let large = assemble(&[PUSH_RECORD, 0xd110_03ff]);
        assert_eq!([0, 4, 8].map(|at| state_in_prologue(&large, at, 1040)), [Pushed(0), OnlyLink, Whole]);
    }

    #[test]
    fn an_epilogue_polls_with_no_frame() {
        // ldp x29, x30, [sp, 32]; add sp, sp, 48; ldr x8, [x28, 832]; cmp sp, x8; b.hi; ret.
        let epilogue = [0xa942_7bfd, 0x9100_c3ff, 0xf941_a388, 0xeb28_63ff, 0x5400_0048, RETURN];
        let code = assemble(&[&[NOP; 8], &epilogue[..], &[NOP; 8]].concat());
        let states = [0, 4, 8, 20, 24].map(|at| state_in_body(code[at..].first_chunk().unwrap()));
        assert_eq!(states, [Whole, Whole, Pushed(0), Pushed(0), Whole]);
    }

    #[test]
    fn near_and_far_calls_have_their_targets() {
        let target = |words: [u32; 5]| call_target(assemble(&words).first_chunk().unwrap(), 0x10_0010);
        assert_eq!(target([NOP, NOP, NOP, NOP, 0x9400_0004]), Some(0x10_001c));
        // adrp x8, 1; add x8, x8, 32; blr x8.
        assert_eq!(target([NOP, NOP, 0xb000_0008, 0x9100_8108, 0xd63f_0100]), Some(0x10_1020));
        // movz x8, 1; movk x8, 2, lsl 16; movk x8, 3, lsl 32; blr x8.
        assert_eq!(target([NOP, 0xd280_0028, 0xf2a0_0048, 0xf2c0_0068, 0xd63f_0100]), Some(0x3_0002_0001));
    }
}
