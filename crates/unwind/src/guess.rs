//! Leaves a frame that has no unwind tables, and whose instructions cannot be followed: by its frame
//! pointer, or as a leaf that has pushed nothing.
//!
//! Either way could invent a caller. In code that keeps no frame pointer, the register points at
//! some outer function's frame, and the top of the stack may hold a stale return address. So
//! each candidate is checked against the call instruction that it claims to return to.

use crate::arch::{Call, Shape, arm};
use crate::{Arch, Binary, Code, Cursor, End, Memory, Rule, Walker};

/// No function is taken to be longer than this.
const FUNCTION_BYTES: u64 = 16 << 10;

/// What the instruction before a return address says of the frame that we are in.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Evidence {
    NotACall,
    /// It calls a function that has tables, and so is not ours.
    CallsAnother,
    /// It calls through a pointer or a stub, or a function that may have jumped to ours.
    Possible,
    /// It calls this address, just before ours. The nearer, the better.
    CallsOurs(u64),
}

pub(crate) fn step(
    walker: &Walker,
    at: &Cursor,
    link: Option<u64>,
    code: &mut impl Code,
    memory: &mut impl Memory,
) -> Result<Cursor, End> {
    let (arch, word) = (walker.arch, walker.arch.word_bytes());
    let caller =
        |pc: u64, sp, fp| Cursor { pc: pc & walker.code_mask, sp, fp, sp_is_exact: true, interrupted: false };
    if arch.has_followed_rules() {
        // A file's instructions have said all that can be known. Arm's frame records have no one layout.
        if code.binary(at.address()).is_some() {
            return Err(End::NoUnwindInfo);
        } else if arch == Arch::Arm {
            let leaf = link.filter(|_| arm::LEAF_HELPERS.contains(&at.pc));
            return leaf.map(|link| caller(link, at.sp, at.fp)).ok_or(End::NoUnwindInfo);
        }
    }
    let mut judge = |candidate: Option<Cursor>| {
        candidate.map_or(Evidence::NotACall, |candidate| evidence(arch, at, candidate.pc, code))
    };

    // RISC-V's frame pointer points just past its record.
    let below = if arch.has_followed_rules() { 2 * word } else { 0 };
    let record =
        at.fp.and_then(|fp| fp.checked_sub(below)).filter(|fp| *fp >= at.sp && fp.is_multiple_of(word));
    let framed = record.and_then(|fp| {
        let sp = fp.checked_add(2 * word)?;
        Some(Cursor {
            sp_is_exact: arch.abi().record_tops_frame,
            ..caller(arch.word(memory, fp + word)?, sp, arch.word(memory, fp))
        })
    });
    let framed_evidence = judge(framed);

    let mut leaf_at = |pushed: u64| {
        Some(caller(arch.word(memory, at.sp.checked_add(pushed)?)?, at.sp + pushed + word, at.fp))
    };
    let (leaf, pushed_one) = if !at.interrupted {
        (None, None)
    } else if arch.has_link_register() {
        (link.map(|link| caller(link, at.sp, at.fp)), None)
    } else {
        (leaf_at(0), leaf_at(word))
    };
    // The link register keeps the return address after a prologue has stored it.
    let leaf =
        leaf.filter(|leaf| !arch.has_link_register() || framed.is_none_or(|framed| framed.pc != leaf.pc));
    let (leaf_evidence, pushed_evidence) = (judge(leaf), judge(pushed_one));
    let leaf_caller_has_tables =
        leaf.and_then(|leaf| code.locate(leaf.address())).is_some_and(|(_, rule)| rule != Rule::Missing);

    let shape = code.binary(at.address()).map(|(binary, address)| shape(arch, binary, address));
    let chosen = match shape {
        Some(Shape::NothingPushed) if at.interrupted => leaf.filter(|_| leaf_evidence > Evidence::NotACall),
        Some(Shape::OnePushed) if at.interrupted => {
            pushed_one.filter(|_| pushed_evidence > Evidence::NotACall)
        }
        _ if matches!(leaf_evidence, Evidence::CallsOurs(_)) && leaf_evidence > framed_evidence => leaf,
        _ if leaf_evidence == Evidence::Possible
            && leaf_caller_has_tables
            && (framed_evidence < Evidence::Possible
                || shape == Some(Shape::Frameless)
                || arch.has_link_register()) =>
        {
            leaf
        }
        // Generated code cannot be read, and JIT compilers keep frame pointers.
        None => framed.filter(|_| framed_evidence > Evidence::NotACall),
        Some(Shape::Frameless) => None,
        Some(_) => framed.filter(|_| framed_evidence >= Evidence::Possible),
    };
    let past_the_copy =
        framed.is_none() && shape != Some(Shape::Frameless) && record.is_some_and(|fp| fp - at.sp < 1 << 23);
    chosen.ok_or(if past_the_copy { End::OutOfStack } else { End::NoUnwindInfo })
}

fn shape(arch: Arch, binary: &dyn Binary, address: u64) -> Shape {
    let tables = binary.tables();
    let covered = tables.last_start(address).and_then(|start| tables.function_bounds(start));
    let floor = covered.map_or(0, |bounds| bounds.end).clamp(address.saturating_sub(FUNCTION_BYTES), address);
    // The floor may lie before the segment.
    let (before, here) = (0..16)
        .map(|halvings| (address - floor) >> halvings)
        .find_map(|length| binary.bytes_from(address - length)?.split_at_checked(length as usize))
        .unwrap_or_default();
    // A stub may have been jumped to, so its caller's call instruction says nothing about it.
    if arch.is_stub(here) {
        return Shape::NothingPushed;
    }
    arch.shape(before, here)
}

pub(crate) fn evidence(arch: Arch, at: &Cursor, return_address: u64, code: &mut impl Code) -> Evidence {
    let call = return_address.wrapping_sub(1);
    if code.locate(call).is_some_and(|(_, rule)| rule == Rule::SignalReturn) {
        return Evidence::Possible;
    }
    let Some((binary, address)) = code.binary(call) else {
        return if code.locate(call).is_some() { Evidence::Possible } else { Evidence::NotACall };
    };
    let after = address.wrapping_add(1);
    let distance = match arch.call_before(binary, after) {
        None => return Evidence::NotACall,
        Some(Call::Indirect) => return Evidence::Possible,
        Some(Call::Direct(distance)) => distance,
    };
    let (target, tables) = (after.wrapping_add_signed(distance), binary.tables());
    let Some(target_code) = binary.bytes_from(target) else { return Evidence::NotACall };
    let has_tables = tables.function(target).is_some();
    let process_target = return_address.wrapping_add_signed(distance);
    let into_function = at.address().wrapping_sub(process_target);
    // The tables of `clone` end before its system call, so a leaf may follow on from them.
    if into_function < FUNCTION_BYTES
        && tables.last_start(target.wrapping_add(into_function)).is_none_or(|start| start <= target)
        && (!has_tables || at.interrupted && into_function < 96)
    {
        Evidence::CallsOurs(process_target)
    } else if has_tables && !arch.is_stub(target_code) {
        Evidence::CallsAnother
    } else {
        Evidence::Possible
    }
}
