//! Leaves a frame that has no unwind tables: by its frame pointer, or as a leaf that has pushed
//! nothing.
//!
//! Either way could invent a caller. In code that keeps no frame pointer, the register points at
//! some outer function's frame, and the top of the stack may hold a stale return address. So
//! each candidate is checked against the call instruction that it claims to return to.

use crate::{Arch, Binary, Code, Cursor, End, Memory, Rule, Walker};

/// No function is taken to be longer than this.
const FUNCTION_BYTES: u64 = 16 << 10;
const PUSH_RBP: u8 = 0x55;
pub(crate) const MOV_RBP_RSP: [u8; 3] = [0x48, 0x89, 0xe5];
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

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
    let arch = walker.arch;
    let caller =
        |pc: u64, sp, fp| Cursor { pc: pc & walker.code_mask, sp, fp, sp_is_exact: true, interrupted: false };
    let mut judge = |candidate: Option<Cursor>| {
        candidate.map_or(Evidence::NotACall, |candidate| evidence(arch, at, candidate.pc, code))
    };

    let record = at.fp.filter(|fp| *fp >= at.sp && fp.is_multiple_of(8));
    let framed = record.and_then(|fp| {
        let sp = fp.checked_add(16)?;
        // On aarch64 the record may lie anywhere in its frame.
        Some(Cursor {
            sp_is_exact: arch == Arch::X86_64,
            ..caller(memory.word(fp + 8)?, sp, memory.word(fp))
        })
    });
    let framed_evidence = judge(framed);

    let mut leaf_at =
        |pushed: u64| Some(caller(memory.word(at.sp.checked_add(pushed)?)?, at.sp + pushed + 8, at.fp));
    let (leaf, pushed_one) = match arch {
        _ if !at.interrupted => (None, None),
        Arch::X86_64 => (leaf_at(0), leaf_at(8)),
        Arch::Aarch64 => (link.map(|link| caller(link, at.sp, at.fp)), None),
    };
    // The link register keeps the return address after a prologue has stored it.
    let leaf = leaf.filter(|leaf| arch == Arch::X86_64 || framed.is_none_or(|framed| framed.pc != leaf.pc));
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
                || arch == Arch::Aarch64) =>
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

/// What the code at and before an address shows.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Shape {
    /// In a stub, just before the frame pointer is pushed, or just after it is popped.
    NothingPushed,
    /// The frame pointer is pushed, but not yet set.
    OnePushed,
    /// A frame pointer is set somewhere since the last function that has tables.
    Framed,
    Frameless,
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
    if is_stub(arch, here) {
        return Shape::NothingPushed;
    }
    let sets_frame_pointer = match arch {
        Arch::X86_64 => match here.strip_prefix(&ENDBR64).unwrap_or(here) {
            [0xc3, ..] => return Shape::NothingPushed,
            [PUSH_RBP, rest @ ..] if rest.starts_with(&MOV_RBP_RSP) => return Shape::NothingPushed,
            _ if here.starts_with(&MOV_RBP_RSP) && before.ends_with(&[PUSH_RBP]) => return Shape::OnePushed,
            _ => before.windows(3).rev().any(|bytes| bytes == MOV_RBP_RSP),
        },
        // `add x29, sp, #n`, or Go's `sub x29, sp, #8`.
        Arch::Aarch64 => before
            .as_rchunks()
            .1
            .iter()
            .rev()
            .any(|word| u32::from_le_bytes(*word) & 0xbfc0_03ff == 0x9100_03fd),
    };
    if sets_frame_pointer { Shape::Framed } else { Shape::Frameless }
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
    let Some(before) = binary.bytes_from(after.wrapping_sub(8)).and_then(<[u8]>::first_chunk) else {
        return Evidence::NotACall;
    };
    let distance = match call_before(arch, before) {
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
    } else if has_tables && !is_stub(arch, target_code) {
        Evidence::CallsAnother
    } else {
        Evidence::Possible
    }
}

pub(crate) enum Call {
    /// With the distance from the return address to the callee.
    Direct(i64),
    Indirect,
}

pub(crate) fn call_before(arch: Arch, bytes: &[u8; 8]) -> Option<Call> {
    let last_four = u32::from_le_bytes([bytes[4], bytes[5], bytes[6], bytes[7]]);
    match arch {
        Arch::X86_64 if bytes[3] == 0xe8 => Some(Call::Direct((last_four as i32).into())),
        // `ff /2`, whose operand bytes give its length.
        Arch::X86_64 => (2..=7usize)
            .any(|length| {
                let (opcode, operand) = (bytes[8 - length], bytes[9 - length]);
                let has_index = operand >> 6 != 3 && operand & 7 == 4;
                let base =
                    if has_index { bytes.get(10 - length).map_or(0, |index| index & 7) } else { operand & 7 };
                let displacement = [if base == 5 { 4 } else { 0 }, 1, 4, 0][usize::from(operand >> 6)];
                opcode == 0xff && operand >> 3 & 7 == 2 && length == 2 + usize::from(has_index) + displacement
            })
            .then_some(Call::Indirect),
        // `bl`, whose offset counts words from the instruction itself.
        Arch::Aarch64 if last_four >> 26 == 0b10_0101 => {
            Some(Call::Direct(i64::from((last_four << 6) as i32 >> 4) - 4))
        }
        // `blr` and its authenticating forms.
        Arch::Aarch64 => (last_four & 0xfeff_f000 == 0xd63f_0000).then_some(Call::Indirect),
    }
}

/// Whether `code` runs straight on to the jump that ends a PLT stub.
pub(crate) fn is_stub(arch: Arch, code: &[u8]) -> bool {
    match arch {
        // mold's stubs first load their number into r11.
        Arch::X86_64 => matches!(
            code.strip_prefix(&ENDBR64).unwrap_or(code),
            [0xff, 0x25, ..] | [0xf2, 0xff, 0x25, ..] | [0x41, 0xbb, _, _, _, _, 0xff, 0x25, ..]
        ),
        // The tail of `adrp x16; ldr x17, [x16]; add x16, x16; br x17`, as masks and values.
        Arch::Aarch64 => {
            let stub = [
                (0x9f00_001f, 0x9000_0010),
                (0xffc0_03ff, 0xf940_0211),
                (0xffc0_03ff, 0x9100_0210),
                (!0, 0xd61f_0220),
            ];
            let words = code.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word));
            (0..stub.len()).any(|skip| {
                let matching = stub[skip..]
                    .iter()
                    .zip(words.clone())
                    .filter(|((mask, value), word)| word & mask == *value);
                matching.count() == stub.len() - skip
            })
        }
    }
}
