//! Finds a frame pointer that is not known, from how far the function's prologue moves the stack
//! pointer. Linux tells only the stack pointer and program counter of a blocked thread.
//!
//! The locals of a frame hold stale return addresses, so the stack is not searched: the prologue
//! names the place, and a function that resizes its frame at run time has none.

use gimli::{Register, RegisterRule};

use crate::guess::{Call, Evidence, MOV_RBP_RSP, call_before, evidence};
use crate::{Arch, Binary, Code, Cursor, Memory, Rule, Walker};

/// How far past the setting of the frame pointer a prologue reaches.
const PROLOGUE_BYTES: usize = 64;
/// Arguments that are pushed for a call, or a realignment, may add this much.
const MAX_EXTRA_BYTES: u64 = 64;
/// The largest frame whose record is looked for when its function is not known.
const MAX_LOST_FRAME: u64 = 1024;

/// The code of the function that holds `address`, and the address's place in it.
fn function_at(binary: &dyn Binary, address: u64) -> Option<(&[u8], u64)> {
    let bounds = binary.tables().function_bounds(address)?;
    Some((
        binary.bytes_from(bounds.start)?.get(..(bounds.end - bounds.start) as usize)?,
        address - bounds.start,
    ))
}

impl Walker {
    /// On aarch64 a leaf keeps its return address in a register, so without that its caller is
    /// lost. This gives the caller's caller, from the frame record that the lost one made.
    pub fn past_lost_caller(
        &self,
        leaf: &Cursor,
        code: &mut impl Code,
        memory: &mut impl Memory,
    ) -> Option<Cursor> {
        let (_, Rule::Simple { from_frame_pointer: false, cfa_offset, return_slot: 0, .. }) =
            code.locate(leaf.address())?
        else {
            return None;
        };
        let sp = leaf.sp.checked_add_signed(cfa_offset.into())?;
        // The frame, and how far up its callee keeps its record, if the call names that callee.
        let mut record_at = |distance: u64| {
            let record = sp.checked_add(distance)?;
            let above = record.checked_add(16)?;
            let (fp, pc) =
                (memory.word(record).filter(|fp| *fp >= above)?, memory.word(record + 8)? & self.code_mask);
            let (binary, after) = code.binary(pc)?;
            let callee =
                match call_before(self.arch, binary.bytes_from(after.checked_sub(8)?)?.first_chunk()?)? {
                    Call::Direct(jump) => function_at(binary, after.wrapping_add_signed(jump)),
                    Call::Indirect => None,
                };
            let caller = Cursor { pc, sp: above, fp: Some(fp), sp_is_exact: false, interrupted: false };
            Some((caller, callee.and_then(|(body, _)| aarch64_distance(body))))
        };
        let mut distances = (0..MAX_LOST_FRAME).step_by(8);
        let proven =
            distances.find_map(|distance| record_at(distance).filter(|found| found.1 == Some(distance)));
        // A C library's function is called through a stub, and GCC puts its record at the bottom.
        proven.or_else(|| record_at(0).filter(|found| found.1.is_none())).map(|found| found.0)
    }
}

/// The frame pointer of the frame at `at`, whose stack pointer is exact.
#[cold]
pub(crate) fn frame_pointer(
    walker: &Walker,
    at: &Cursor,
    code: &mut impl Code,
    memory: &mut impl Memory,
) -> Option<u64> {
    let (binary, address) = code.binary(at.address())?;
    let (body, offset) = function_at(binary, address)?;
    let start = at.address().wrapping_sub(offset);
    let distance = match walker.arch {
        Arch::X86_64 => {
            let lowest_slot = binary.tables().function(address)?.with_row(address, |row| {
                let slots = (0..16).filter_map(|register| match row.register(Register(register)) {
                    Some(RegisterRule::Offset(offset)) => Some(offset),
                    _ => None,
                });
                slots.min()
            })??;
            lowest_slot.unsigned_abs().checked_sub(16)? + x86_64_locals(body)?
        }
        Arch::Aarch64 => aarch64_distance(body)?,
    };
    // Both ABIs keep the frame record aligned.
    let nearest = at.sp.checked_add(distance)?.checked_next_multiple_of(16)?;
    let mut evidence_at = |fp: u64| {
        let return_address = memory.word(fp.checked_add(8)?)? & walker.code_mask;
        Some(evidence(walker.arch, &Cursor { pc: start, interrupted: true, ..*at }, return_address, code))
    };
    let mut places = (nearest..=nearest.saturating_add(MAX_EXTRA_BYTES)).step_by(16);
    let called_directly = places.find(|fp| evidence_at(*fp) == Some(Evidence::CallsOurs(start)));
    called_directly.or_else(|| (evidence_at(nearest)? > Evidence::NotACall).then_some(nearest))
}

/// What the prologue takes from the stack pointer after it has pushed its registers.
fn x86_64_locals(body: &[u8]) -> Option<u64> {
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

/// How far the frame record lies above the stack pointer once the prologue has run.
fn aarch64_distance(body: &[u8]) -> Option<u64> {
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
    fn an_x86_64_prologue_gives_its_frame_size_unless_the_frame_grows() {
        let locals = |rest: &[u8]| x86_64_locals(&[&[0x55, 0x48, 0x89, 0xe5], rest].concat());
        assert_eq!(locals(&[0x53, 0x48, 0x83, 0xec, 0x18, 0x48, 0x83, 0xec, 0x08]), Some(0x18));
        assert_eq!(locals(&[0x48, 0x81, 0xec, 0, 0x10, 0, 0, 0x48, 0x81, 0xec, 0x20, 1, 0, 0]), Some(0x1120));
        assert_eq!(locals(&[0x48, 0x83, 0xec, 0x10, 0x48, 0x29, 0xc4]), None);
    }

    #[test]
    fn an_aarch64_prologue_gives_its_frame_size_unless_the_frame_grows() {
        let distance = |words: [u32; 3]| aarch64_distance(words.map(u32::to_le_bytes).as_flattened());
        // add x29, sp, #16; sub sp, sp, #1, lsl 12; then sub sp, sp, #32 or mov sp, x9.
        assert_eq!(distance([0x9100_43fd, 0xd140_07ff, 0xd100_83ff]), Some(16 + 4096 + 32));
        assert_eq!(distance([0x9100_43fd, 0xd140_07ff, 0x9100_013f]), None);
    }
}
