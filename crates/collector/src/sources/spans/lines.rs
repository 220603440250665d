//! On AMD's processors, every instruction in the same 64-byte line as a hardware breakpoint runs slowly,
//! with no hit. On an EPYC each took 0.7 ns more, which made tight loops 3 to 17 times as slow.
//!
//! So a function whose entry or return is beside a loop is watched from its callers, where they are all known.

use std::io::Read;
use std::ops::Range;

use farprof_elf::{ElfAddr, Machine};
use farprof_patch::{Flow, Instruction, decode};
use farprof_unwind::ElfTables;

pub const LINE_BYTES: u64 = 64;
/// A longer loop spends little of its time in any one line.
const LONGEST_TIGHT_LOOP: u64 = 256;
/// How far a jump of two bytes reaches.
const SHORT_REACH: u64 = 130;
const CALL_OPCODE: u8 = 0xe8;
const CALL_BYTES: u64 = 5;

pub fn breakpoints_slow_their_line() -> bool {
    // The first processor's entry is enough, and the whole file is slow to read on a large machine.
    let mut start = String::new();
    let _ = std::fs::File::open("/proc/cpuinfo").and_then(|file| file.take(256).read_to_string(&mut start));
    ["AuthenticAMD", "HygonGenuine"].iter().any(|vendor| start.contains(vendor))
}

/// The instructions of each function that has some of `range`, as far as they can be decoded.
fn instructions_around(tables: &ElfTables, range: Range<u64>) -> Vec<(u64, Instruction)> {
    let (elf, mut found, mut next) = (tables.elf(), Vec::new(), range.start);
    while next < range.end {
        let Some(bounds) = super::sites::bounds_of(tables, ElfAddr(next)) else {
            next += 1;
            continue;
        };
        let mut address = bounds.start;
        while let Some(instruction) =
            elf.bytes_from(address).and_then(|code| decode(elf.machine, code, address.0))
            && address < bounds.end
        {
            found.push((address.0, instruction));
            address.0 += instruction.length as u64;
        }
        next = bounds.end.0.max(next + 1);
    }
    found
}

/// Whether a short loop that calls nothing has instructions in the line of `address`.
pub fn is_beside_loop(tables: &ElfTables, address: ElfAddr) -> bool {
    let line = address.0 / LINE_BYTES * LINE_BYTES..(address.0 / LINE_BYTES + 1) * LINE_BYTES;
    let code = instructions_around(tables, line.clone());
    code.iter().enumerate().any(|(place, &(end, instruction))| {
        let (Flow::Branch(top) | Flow::Jump(top)) = instruction.flow else { return false };
        let is_tight = top <= end && end - top <= LONGEST_TIGHT_LOOP && top < line.end && end >= line.start;
        let mut body = code[..place].iter().rev().take_while(|(at, _)| *at >= top);
        is_tight && body.all(|(_, own)| own.is_movable && !matches!(own.flow, Flow::Call(_) | Flow::End))
    })
}

/// Each call of the function at `entry` from outside it, and the instruction after that. `None` unless
/// nothing else in the file refers to the function: no jump, no pointer and no export.
pub fn all_calls(tables: &ElfTables, entry: ElfAddr) -> Option<Vec<(ElfAddr, ElfAddr)>> {
    let (elf, own) = (tables.elf(), super::sites::bounds_of(tables, entry)?);
    let text = elf.section(".text").filter(|_| elf.machine == Machine::X86_64)?;
    // Code that is not position-independent has addresses of four bytes.
    let (pointer, is_fixed) = (entry.0.to_le_bytes(), elf.segments.first()?.address.0 != 0);
    let pointer = &pointer[..if is_fixed { 4 } else { 8 }];
    let mut loaded = elf.segments.iter().filter_map(|segment| elf.bytes_from(segment.address));
    if loaded.any(|bytes| memchr::memmem::find(bytes, pointer).is_some()) {
        return None;
    }
    let mut near =
        instructions_around(tables, entry.0.saturating_sub(SHORT_REACH)..entry.0 + SHORT_REACH).into_iter();
    let is_jump_in = |(at, jump): (u64, Instruction)| {
        !own.contains(&ElfAddr(at)) && matches!(jump.flow, Flow::Jump(to) | Flow::Branch(to) if to == entry.0)
    };
    if near.any(is_jump_in) {
        return None;
    }
    let mut calls = Vec::new();
    for (start, bytes) in (text.address.0..).zip(elf.bytes()[text.stored].windows(CALL_BYTES as usize)) {
        let (distance, end) = (i32::from_le_bytes(*bytes.last_chunk()?), start + CALL_BYTES);
        if end.wrapping_add_signed(distance.into()) == entry.0 && distance != 0 {
            match (bytes[0], own.contains(&ElfAddr(start))) {
                (CALL_OPCODE, false) => calls.push((ElfAddr(start), ElfAddr(end))),
                // Recursion, and a loop.
                (CALL_OPCODE | 0xe9, true) => {}
                _ => return None,
            }
        }
    }
    Some(calls).filter(|calls| !calls.is_empty())
}
