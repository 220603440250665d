//! Finds the instruction that runs once for each call of a function.

use farprof_capture::LoadedModule;
use farprof_elf::{ElfAddr, Machine};
use farprof_unwind::Rule;

/// A loop that starts a function is looked for this far into it.
const SCANNED_BYTES: usize = 4096;

/// The start of the function that holds `address`, if reaching it means a call.
pub fn entry_of(module: &LoadedModule, address: ElfAddr) -> Option<ElfAddr> {
    let start = module.tables()?.function_bounds(address)?.start;
    // Other pieces with tables of their own, such as a function's cold part, start within a frame.
    let return_address_bytes = if module.elf()?.machine == Machine::X86_64 { 8 } else { 0 };
    let is_frameless = matches!(
        module.rule(start),
        Rule::Simple { from_frame_pointer: false, cfa_offset, .. } if cfa_offset == return_address_bytes
    );
    (is_frameless && !starts_with_loop(module, start)).then_some(start)
}

/// Whether the function's first instruction is also the top of a loop, whose turns would pass for calls.
pub fn starts_with_loop(module: &LoadedModule, start: ElfAddr) -> bool {
    let loops = || {
        let (elf, bounds) = (module.elf()?, module.tables()?.function_bounds(start)?);
        let code = elf.bytes_from(start)?;
        let code = &code[..code.len().min(SCANNED_BYTES).min((bounds.end.0 - start.0) as usize)];
        // A jump from within a frame cannot lead there, so such bytes are a part of something else.
        let is_frameless =
            |offset: usize| module.rule(ElfAddr(start.0 + offset as u64)) == module.rule(start);
        Some(jumps_to_start(elf.machine, code).any(is_frameless))
    };
    loops().unwrap_or(false)
}

/// The offsets of jumps to the start of `code`.
fn jumps_to_start(machine: Machine, code: &[u8]) -> impl Iterator<Item = usize> {
    jumps(machine, code).filter(|(_, target)| *target == 0).map(|(offset, _)| offset)
}

/// Each jump's offset in `code`, and its target's. On x86-64 it tries every byte, so it may find too many.
pub fn jumps(machine: Machine, code: &[u8]) -> impl Iterator<Item = (usize, i64)> {
    let distance = move |offset: usize| match (machine, &code[offset..]) {
        (Machine::X86_64, &[0x70..=0x7f | 0xeb, by, ..]) => Some(2 + i64::from(by as i8)),
        (Machine::X86_64, &[0xe9, a, b, c, d, ..]) => Some(5 + i64::from(i32::from_le_bytes([a, b, c, d]))),
        (Machine::X86_64, &[0x0f, 0x80..=0x8f, a, b, c, d, ..]) => {
            Some(6 + i64::from(i32::from_le_bytes([a, b, c, d])))
        }
        (Machine::Aarch64, &[a, b, c, d, ..]) if offset.is_multiple_of(4) => {
            let word = i32::from_le_bytes([a, b, c, d]);
            let instructions = match d {
                // b
                0x14..=0x17 => word << 6 >> 6,
                // b.cond, cbz, cbnz
                0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => word << 8 >> 13,
                // tbz, tbnz
                0x36 | 0x37 | 0xb6 | 0xb7 => word << 13 >> 18,
                _ => return None,
            };
            Some(4 * i64::from(instructions))
        }
        _ => None,
    };
    (0..code.len()).filter_map(move |offset| Some((offset, offset as i64 + distance(offset)?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_jumps_to_the_first_instruction_are_found() {
        let found = |machine, code: &[u8]| jumps_to_start(machine, code).collect::<Vec<_>>();
        // 0: dec %edi; jne 0; 4: dec %esi; jne 4; ret
        assert_eq!(found(Machine::X86_64, &[0xff, 0xcf, 0x75, 0xfc, 0xff, 0xce, 0x75, 0xfc, 0xc3]), [2]);
        // 0: subs w0, w0, 1; b.ne 0; cbnz x1, 0; b 4; ret
        let words = [0x7100_0400_u32, 0x54ff_ffe1, 0xb5ff_ffc1, 0x17ff_fffe, 0xd65f_03c0];
        assert_eq!(found(Machine::Aarch64, words.map(u32::to_le_bytes).as_flattened()), [4, 8]);
    }
}
