//! Finds a frame pointer that is not known, from how far the function's prologue moves the stack
//! pointer. Linux tells only the stack pointer and program counter of a blocked thread.
//!
//! The locals of a frame hold stale return addresses, so the stack is not searched: the prologue
//! names the place, and a function that resizes its frame at run time has none.

use gimli::{Register, RegisterRule};

use crate::arch::Call;
use crate::guess::{Evidence, evidence};
use crate::{Arch, Binary, Code, Cursor, Memory, Rule, Walker, link};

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

/// If `code` is a PLT stub of RISC-V's, how far from it the address of its function is kept.
fn slot_of_stub(arch: Arch, code: &[u8]) -> Option<i64> {
    const AUIPC_T3: i32 = 0xe17;
    const LD_T3_FROM_T3: i32 = 0xe_3e03;
    let [high, low] = code.as_chunks().0.first_chunk::<2>()?.map(i32::from_le_bytes);
    let is_stub = arch == Arch::Riscv64 && high & 0xfff == AUIPC_T3 && low & 0xf_ffff == LD_T3_FROM_T3;
    is_stub.then(|| i64::from(high & !0xfff) + i64::from(low >> 20))
}

impl Walker {
    /// A leaf keeps its return address in the link register, so without that its caller is
    /// lost. This gives the caller's caller, from the frame that the lost one made.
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
        if self.arch.has_followed_rules() {
            return self.past_frame_of_known_size(sp, code, memory);
        }
        // The frame, and how far up its callee keeps its record, if the call names that callee.
        let mut record_at = |distance: u64| {
            let record = sp.checked_add(distance)?;
            let above = record.checked_add(16)?;
            let (fp, pc) =
                (memory.word(record).filter(|fp| *fp >= above)?, memory.word(record + 8)? & self.code_mask);
            let (binary, after) = code.binary(pc)?;
            let callee = match self.arch.call_before(binary, after)? {
                Call::Direct(jump) => function_at(binary, after.wrapping_add_signed(jump)),
                Call::Indirect => None,
            };
            let caller = Cursor { pc, sp: above, fp: Some(fp), sp_is_exact: false, interrupted: false };
            Some((caller, callee.and_then(|(body, _)| self.arch.below_record(body))))
        };
        let mut distances = (0..MAX_LOST_FRAME).step_by(8);
        let proven =
            distances.find_map(|distance| record_at(distance).filter(|found| found.1 == Some(distance)));
        // A C library's function is called through a stub, and GCC puts its record at the bottom.
        proven.or_else(|| record_at(0).filter(|found| found.1.is_none())).map(|found| found.0)
    }

    /// Finds a return address whose callee, with its frame starting at `sp`, would have saved it in that very slot.
    fn past_frame_of_known_size(
        &self,
        sp: u64,
        code: &mut impl Code,
        memory: &mut impl Memory,
    ) -> Option<Cursor> {
        (0..MAX_LOST_FRAME).step_by(self.arch.word_bytes() as usize).find_map(|distance| {
            let pc = self.arch.word(memory, sp.checked_add(distance)?)? & self.code_mask;
            let (binary, after) = code.binary(pc)?;
            let callee = link::call_before(binary, self.arch, after)?.1?;
            let callee_in_process = pc.wrapping_add(callee.wrapping_sub(after));
            let function = match slot_of_stub(self.arch, binary.bytes_from(callee)?) {
                Some(slot) => memory.word(callee_in_process.wrapping_add_signed(slot))?,
                None => callee_in_process,
            };
            let (binary, callee) = code.binary(function)?;
            let rule = link::frame_in_calls(binary, self.arch, callee)?.rule(self.arch)?;
            let Rule::Simple { from_frame_pointer: false, cfa_offset, return_slot: slot @ ..0, .. } = rule
            else {
                return None;
            };
            let sp = sp.checked_add_signed(cfa_offset.into())?;
            (i64::from(cfa_offset) + i64::from(slot) == distance as i64).then_some(Cursor {
                pc,
                sp,
                fp: None,
                sp_is_exact: true,
                interrupted: false,
            })
        })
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
    let mut distance = walker.arch.below_record(body)?;
    if walker.arch.abi().record_tops_frame {
        // The registers that the prologue pushes lie between the record and the locals.
        let lowest_slot = binary.tables().function(address)?.with_row(address, |row| {
            let slots = (0..walker.arch.program_counter()).filter_map(|register| {
                match row.register(Register(register)) {
                    Some(RegisterRule::Offset(offset)) => Some(offset),
                    _ => None,
                }
            });
            slots.min()
        })??;
        distance += lowest_slot.unsigned_abs().checked_sub(16)?;
    }
    // Every ABI keeps the frame record aligned.
    let nearest = at.sp.checked_add(distance)?.checked_next_multiple_of(16)?;
    let mut evidence_at = |fp: u64| {
        let return_address = memory.word(fp.checked_add(8)?)? & walker.code_mask;
        Some(evidence(walker.arch, &Cursor { pc: start, interrupted: true, ..*at }, return_address, code))
    };
    let mut places = (nearest..=nearest.saturating_add(MAX_EXTRA_BYTES)).step_by(16);
    let called_directly = places.find(|fp| evidence_at(*fp) == Some(Evidence::CallsOurs(start)));
    called_directly.or_else(|| (evidence_at(nearest)? > Evidence::NotACall).then_some(nearest))
}
