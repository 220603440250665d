//! Finds the instructions that lead to a function on x86-64, to count its calls there when its own
//! first instruction lies beside a tight loop.

use farprof_capture::{AddressSpace, LoadedModule};
use farprof_elf::{ElfAddr, ProcessAddr};
use farprof_sys::memory;

const CALL: u8 = 0xe8;
const JUMP: u8 = 0xe9;
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
/// More would keep us from the rings for too long.
const MAX_SCANNED_BYTES: u64 = 32 << 20;

/// Where the instruction that starts `code` leads, if it is a call or a jump with a 32-bit distance.
fn branch(code: &[u8], address: u64) -> Option<(u8, u64)> {
    let &[opcode @ (CALL | JUMP), a, b, c, d, ..] = code else { return None };
    Some((opcode, (address + 5).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into())))
}

fn code_at(space: &AddressSpace, address: ProcessAddr) -> Option<&[u8]> {
    let (module, at) = space.find(address)?;
    module.elf()?.bytes_from(at)
}

/// Where a call that returns to `address` began its way to `entry`: at the call itself if it led
/// straight there, or else at what it called. `None` if it went through a pointer.
pub fn way_to(entry: ProcessAddr, space: &AddressSpace, address: ProcessAddr) -> Option<ProcessAddr> {
    let start = ProcessAddr(address.0.checked_sub(5)?);
    let (opcode, target) = branch(code_at(space, start)?, start.0)?;
    (opcode == CALL).then_some(if target == entry.0 { start } else { ProcessAddr(target) })
}

/// Where the PLT stub at `address` leads now, if there is one.
pub fn stub_target(space: &AddressSpace, pid: u32, address: ProcessAddr) -> Option<ProcessAddr> {
    let code = code_at(space, address)?;
    let jump = code.strip_prefix(&ENDBR64).unwrap_or(code);
    let (&[0xff, 0x25, a, b, c, d], rest) = jump.strip_prefix(&[0xf2]).unwrap_or(jump).split_first_chunk()?
    else {
        return None;
    };
    let next = address.0 + (code.len() - rest.len()) as u64;
    let (slot, mut word) = (next.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()), [0; 8]);
    memory::read_process(pid, slot, &mut word).ok().map(|_| ProcessAddr(u64::from_le_bytes(word)))
}

/// Every call of `entry` in its module, and every long jump to it. It tries each byte: five that
/// only look like one are all but impossible, and would never be reached.
pub fn branches_to(module: &LoadedModule, entry: ElfAddr) -> Option<Vec<ElfAddr>> {
    let (elf, mut found) = (module.elf()?, Vec::new());
    for segment in elf.segments.iter().filter(|segment| segment.executable) {
        let code = elf.bytes_from(segment.address).filter(|_| segment.file_size <= MAX_SCANNED_BYTES)?;
        found.extend(branches_in(code, segment.address, entry));
    }
    Some(found)
}

fn branches_in(code: &[u8], start: ElfAddr, entry: ElfAddr) -> impl Iterator<Item = ElfAddr> {
    let leads_there =
        move |(address, code): &(u64, &[u8])| branch(code, *address).is_some_and(|to| to.1 == entry.0);
    (start.0..).zip(code.windows(5)).filter(leads_there).map(|(address, _)| ElfAddr(address))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn calls_and_jumps_to_the_entry_are_found() {
        // 10: ret; 11: call 10; 16: call 11; 1b: jmp 10
        let code =
            [0xc3, CALL, 0xfa, 0xff, 0xff, 0xff, CALL, 0xf6, 0xff, 0xff, 0xff, JUMP, 0xf0, 0xff, 0xff, 0xff];
        let found: Vec<_> = branches_in(&code, ElfAddr(0x10), ElfAddr(0x10)).collect();
        assert_eq!(found, [ElfAddr(0x11), ElfAddr(0x1b)]);
    }
}
