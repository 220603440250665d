//! Finds where functions start and end, in code that has neither symbols nor unwind tables.
//!
//! The code is cut into pieces wherever control cannot run on. A piece starts a function if other code
//! calls it or takes its address. Otherwise it does so if it looks like an entry and no jump joins it to the
//! piece before.

use std::collections::{BTreeMap, HashSet};
use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use super::x86::{self, Flow};
use crate::link::decode::Flow as LinkedFlow;
use crate::link::exidx;
use crate::sweep::{Item, direct_targets, sweep};
use crate::{Arch, Binary, Placed, X86Encoding};

/// A larger stretch is read a block at a time, with a margin for the functions that cross its edges.
const BLOCK_BYTES: u64 = 1 << 20;
/// Boards have little memory.
const BOARD_BLOCK_BYTES: u64 = 128 << 10;
const MARGIN_BYTES: u64 = 64 << 10;
/// How far around a block to look for calls into it.
const CALLER_BYTES: u64 = 4 << 20;
const FUNCTION_ALIGNMENT: u64 = 16;

/// The functions of each block that has been read, by where that starts.
#[derive(Default)]
pub struct Functions(Mutex<BTreeMap<u64, Vec<Range<u64>>>>);

struct Piece {
    range: Range<u64>,
    /// Where its jumps lead, and whether each is conditional.
    jumps: Vec<(u64, bool)>,
    /// On x86 it is aligned. With a link register, it has not used a frame before making one.
    may_be_entry: bool,
}

impl Functions {
    /// `section` is the code around `address`.
    pub fn around(&self, binary: &dyn Binary, section: Range<u64>, address: u64) -> Option<Range<u64>> {
        let tables = binary.tables();
        // No program lies this high, so sums of addresses below cannot overflow.
        let (arch, is_64_bit) = (tables.arch, x86::is_64_bit(tables.arch));
        (section.end < 1 << 63 && (is_64_bit.is_some() || arch.has_link_decoder())).then_some(())?;
        let block_bytes = if arch.has_followed_rules() { BOARD_BLOCK_BYTES } else { BLOCK_BYTES };
        let before = tables.last_start(address).and_then(|start| tables.function_bounds(start));
        let block = address / block_bytes * block_bytes;
        let floor = before.map_or(0, |before| before.end).max(section.start);
        let ceiling = tables.next_start(address).unwrap_or(u64::MAX).min(section.end);
        let stretch = floor.max(block.saturating_sub(MARGIN_BYTES))
            ..ceiling.min(block.saturating_add(block_bytes + MARGIN_BYTES));
        let bytes = |range: &Range<u64>| {
            let all = binary.bytes_from(range.start)?;
            all.get(..all.len().min(range.end.checked_sub(range.start)? as usize))
        };
        let (code, mut blocks) = (bytes(&stretch)?, self.0.lock().unwrap_or_else(PoisonError::into_inner));
        let functions = blocks.entry(floor.max(block)).or_insert_with(|| {
            // A few bytes between two functions are not worth a long search.
            let reach = (64 * code.len() as u64).clamp(MARGIN_BYTES, CALLER_BYTES);
            let near = stretch.start.saturating_sub(reach).max(section.start)
                ..stretch.end.saturating_add(reach).min(section.end);
            let near = Placed { address: near.start, bytes: bytes(&near).unwrap_or_default() };
            let mut entries = HashSet::from([binary.entry()]);
            let pieces = if arch.has_link_decoder() {
                entries.extend(direct_targets(arch, near, false).filter(|target| stretch.contains(target)));
                entries.extend(
                    exidx::starts_from(binary.exidx(), stretch.start)
                        .take_while(|start| *start < stretch.end),
                );
                linked_pieces(arch, Placed { address: stretch.start, bytes: code }, &entries)
            } else {
                entries.extend(referenced(near.bytes, near.address, &stretch));
                pieces(code, stretch.start, &entries, is_64_bit == Some(true))
            };
            join(&pieces, &entries)
        });
        let last = functions[..functions.partition_point(|function| function.start <= address)].last();
        last.filter(|function| function.contains(&address)).cloned()
    }
}

/// The addresses within `wanted` that `code` calls or takes with `lea`. It tries every byte, and what is no
/// instruction hardly ever leads to the start of a piece.
fn referenced(code: &[u8], start: u64, wanted: &Range<u64>) -> HashSet<u64> {
    let targets = code.windows(6).zip(start..).filter_map(|(bytes, at)| match *bytes {
        [_, 0xe8, 0, 0, 0, 0] => None,
        [_, 0xe8, a, b, c, d] | [0x8d, 0x05 | 0x0d | 0x15 | 0x1d | 0x2d | 0x35 | 0x3d, a, b, c, d] => {
            Some(at.wrapping_add(6).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()))
        }
        _ => None,
    });
    targets.filter(|target| wanted.contains(target)).collect()
}

fn pieces(code: &[u8], start: u64, entries: &HashSet<u64>, is_64_bit: bool) -> Vec<Piece> {
    let mut pieces: Vec<Piece> = Vec::new();
    // A piece is open if control runs on from it, and may have ended if it ends with a call or padding.
    let (mut offset, mut is_open, mut may_have_ended) = (0, false, false);
    while offset < code.len() {
        let at = start + offset as u64;
        let instruction = X86Encoding::decode(&code[offset..], is_64_bit);
        let mut end = at + instruction.map_or(1, |instruction| instruction.length as u64);
        // After data or an odd number of zeros, the next function is not where the lengths add up to.
        let aligned = (at + 1).next_multiple_of(FUNCTION_ALIGNMENT);
        let is_overrun = aligned < end && (!is_open || may_have_ended) && entries.contains(&aligned);
        end = if is_overrun { aligned } else { end };
        offset = (end - start) as usize;
        let Some(instruction) = instruction.filter(|found| !is_overrun && !x86::is_padding(found)) else {
            may_have_ended = true;
            continue;
        };
        if !is_open || may_have_ended && entries.contains(&at) {
            pieces.push(Piece {
                range: at..end,
                jumps: Vec::new(),
                may_be_entry: at.is_multiple_of(FUNCTION_ALIGNMENT),
            });
        }
        let (Some(piece), flow) = (pieces.last_mut(), x86::flow(&instruction, end)) else { continue };
        piece.range.end = end;
        if let Flow::Branch(target) | Flow::Jump(target) = flow {
            piece.jumps.push((target, flow == Flow::Branch(target)));
        }
        is_open = matches!(flow, Flow::Next | Flow::Branch(_) | Flow::Call(_));
        may_have_ended = matches!(flow, Flow::Call(_));
    }
    pieces
}

fn linked_pieces(arch: Arch, code: Placed, entries: &HashSet<u64>) -> Vec<Piece> {
    let (sp, link) = (arch.stack_pointer() as u8, arch.return_address() as u8);
    let (mut pieces, mut is_open, mut may_have_ended, mut has_frame) =
        (Vec::<Piece>::new(), false, false, false);
    sweep(
        arch,
        code,
        |address| entries.contains(&address),
        |pc, item| {
            let at = pc & !1;
            let Item::Code(instruction, cases) = item else { return is_open = false };
            if instruction.is_padding {
                // Compilers for Arm align functions, but not loops.
                is_open &= !(may_have_ended && arch == Arch::Arm);
                return may_have_ended = true;
            }
            // A prologue after a call shows that the call does not return.
            let saves_link = instruction.transfers(link, false) && instruction.moves(sp) < 0;
            if !is_open || may_have_ended && (entries.contains(&at) || saves_link && has_frame) {
                pieces.push(Piece { range: at..at, jumps: Vec::new(), may_be_entry: true });
                has_frame = false;
            }
            let Some(piece) = pieces.last_mut() else { return };
            piece.range.end = at + u64::from(instruction.length);
            piece.jumps.extend(cases.into_iter().map(|case| (case & !1, true)));
            if let LinkedFlow::Jump(target) = instruction.flow {
                // Thumb's short jumps cannot be relocated, so no compiler makes a tail call with one.
                piece.jumps.push((
                    target & !1,
                    instruction.is_conditional() || instruction.length == 2 && arch == Arch::Arm,
                ));
            }
            has_frame |= instruction.moves(sp) < 0;
            may_have_ended = matches!(instruction.flow, LinkedFlow::Call(_));
            piece.may_be_entry &= has_frame || !may_have_ended && instruction.moves(sp) == 0;
            is_open = instruction.goes_on();
        },
    );
    pieces
}

fn join(pieces: &[Piece], entries: &HashSet<u64>) -> Vec<Range<u64>> {
    let mut functions: Vec<Range<u64>> = Vec::new();
    for group in pieces.chunk_by(|_, next| !entries.contains(&next.range.start)) {
        // For each piece, the last one that a jump joins it to.
        let mut reach = vec![0; group.len()];
        for (from, piece) in group.iter().enumerate() {
            for (target, is_conditional) in &piece.jumps {
                // Padding belongs to the piece after it.
                let to = group.partition_point(|other| other.range.end <= *target);
                let Some(other) = group.get(to).filter(|_| *target >= group[0].range.start) else { continue };
                // A piece that belongs to the one before it has a jump forwards too.
                let may_be_tail_call =
                    (!is_conditional || to < from) && other.range.start == *target && other.may_be_entry;
                if !may_be_tail_call {
                    reach[from.min(to)] = reach[from.min(to)].max(from.max(to));
                }
            }
        }
        let mut joined_until = 0;
        for (index, piece) in group.iter().enumerate() {
            let is_entry = index == 0 || index > joined_until && piece.may_be_entry;
            match functions.last_mut().filter(|_| !is_entry) {
                Some(function) => function.end = piece.range.end,
                None => functions.push(piece.range.clone()),
            }
            joined_until = joined_until.max(reach[index]);
        }
    }
    functions
}
