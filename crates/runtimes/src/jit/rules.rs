//! Unwind rules for JIT code, at the places where the frame pointer is not the function's own.

use farprof_sys::memory::read_process;
use farprof_unwind::{Arch, Binary, IndexEntry, Placed, Rule, Tables};

/// How far the start or end of a frame may be from the start or end of its function.
const EDGE_BYTES: usize = 24;
const PUSH_RBP: u8 = 0x55;

/// The `.eh_frame` that a jitdump gives for one function.
struct Table<'a> {
    eh_frame: &'a [u8],
    function: Option<IndexEntry>,
}

/// `offset` counts from the start of the function that `eh_frame` describes.
pub fn rule_in_table(eh_frame: &[u8], offset: u64) -> Option<Rule> {
    let mut function = None;
    Table { eh_frame, function }.tables().each_in_eh_frame(|entry| _ = function.get_or_insert(entry));
    let rule = Rule::at(&Table { eh_frame, function }, function?.start.checked_add(offset)?);
    matches!(rule, Rule::Simple { .. }).then_some(rule)
}

impl Binary for Table<'_> {
    fn tables(&self) -> Tables<'_> {
        Tables {
            arch: Arch::NATIVE,
            eh_frame_hdr: Placed::default(),
            // Its function lies somewhere below it, and only offsets from that matter.
            eh_frame: Placed { address: 1 << 32, bytes: self.eh_frame },
            debug_frame: &[],
            index: self.function.as_slice(),
        }
    }

    fn bytes_from(&self, _: u64) -> Option<&[u8]> {
        None
    }

    fn entry(&self) -> u64 {
        0
    }
}

/// For code that was stopped at `address`, if it has yet to set its frame pointer or has restored it.
/// The register is then its caller's, and would skip that frame.
pub fn rule_at_edge(tid: u32, address: u64) -> Option<Rule> {
    match Arch::NATIVE {
        Arch::X86_64 => x86_rule_at_edge(tid, address),
        Arch::Aarch64 | Arch::X86 | Arch::Arm | Arch::Riscv64 => None,
    }
}

fn x86_rule_at_edge(tid: u32, address: u64) -> Option<Rule> {
    let mut code = [0; 2 * EDGE_BYTES];
    read_process(tid, address.checked_sub(EDGE_BYTES as u64)?, &mut code).ok()?;
    let (before, here) = code.split_at(EDGE_BYTES);
    if let ([.., 0x48, 0x89, 0x6c, 0x24, slot, 0x48, 0x8b, 0xec], [0x48, 0x83, 0xc5, ..]) = (before, here) {
        // HotSpot has copied `rsp` to `rbp`, and has yet to add the offset of the slot where it saved that.
        let cfa_offset = i32::from(*slot) + 16;
        return Some(Rule::Simple {
            from_frame_pointer: false,
            cfa_offset,
            return_slot: -8,
            frame_pointer_slot: -16,
        });
    }
    pushed_bytes(before, here).map(after_pushing)
}

/// For the code that `python -X perf` puts around each call on x86, up to 3.12: `sub rsp, 8`, a call,
/// `add rsp, 8` and `ret`.
pub fn rule_in_trampoline(name: &str, size: u64, offset: u64) -> Option<Rule> {
    (name.starts_with("py::") && size == 11)
        .then(|| after_pushing(if (4..10).contains(&offset) { 8 } else { 0 }))
}

fn after_pushing(bytes: i32) -> Rule {
    Arch::X86_64.entry_rule(bytes)
}

/// How many bytes a function has pushed, if it is in its prologue or epilogue. `here` is the code from its
/// next instruction on. The checks that V8 and HotSpot make outside their frames are stepped over.
fn pushed_bytes(before: &[u8], mut here: &[u8]) -> Option<i32> {
    let sets_frame = |code: &[u8]| matches!(code, [0x48, 0x89, 0xe5, ..] | [0x48, 0x8b, 0xec, ..]);
    // HotSpot's leaves start with `sub rsp, n; mov [rsp + slot], rbp` in place of a push.
    match (before, here) {
        ([.., PUSH_RBP], _) if sets_frame(here) => return Some(8),
        ([.., 0x48, 0x89, 0x6c, 0x24, slot], rest) | (_, [0x48, 0x89, 0x6c, 0x24, slot, rest @ ..])
            if sets_frame(rest) =>
        {
            return Some(i32::from(*slot) + 8);
        }
        (_, [0x48, 0x81, 0xec, _, _, _, _, 0x48, 0x89, 0x6c, 0x24, ..]) => return Some(0),
        _ => {}
    }
    loop {
        let length = match here {
            [PUSH_RBP, rest @ ..] if sets_frame(rest) => return Some(0),
            [0xc3 | 0xc2, ..] => return Some(0),
            // HotSpot's `mov [rsp - n], eax` and `cmp rsp, [r15 + n]`.
            [0x89, 0x84, 0x24, ..] | [0x49, 0x3b, 0xa7, ..] => 7,
            [0x49, 0x3b, 0x67, ..] => 4,
            // V8's `mov r, [rcx - n]`, `test [r + n], n` and `cmp rcx, n`.
            [0x8b, 0x59, ..] => 3,
            [0x48, 0x8b, 0x59, ..] | [0xf6, 0x43, ..] | [0x48, 0x83, 0xf9, ..] => 4,
            [0xf7, 0x43, ..] => 7,
            // Branches that are seldom taken.
            [0x0f, 0x80..=0x8f, ..] => 6,
            [0x70..=0x7f, ..] => 2,
            _ => return None,
        };
        here = here.get(length..)?;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_edges_of_a_frame_are_outside_it() {
        // HotSpot: bang; push rbp; mov rbp, rsp; sub rsp, 16; add rsp, 16; pop rbp; poll; ja; ret.
        let code = b"\x89\x84\x24\x00\xc0\xfe\xff\x55\x48\x8b\xec\x48\x83\xec\x10\x48\x83\xc4\x10\x5d\
                     \x49\x3b\xa7\x40\x03\x00\x00\x0f\x87\x01\x00\x00\x00\xc3";
        let pushed = [0, 7, 8, 11, 15, 19, 20, 27, 33].map(|at| pushed_bytes(&code[..at], &code[at..]));
        assert_eq!(pushed, [Some(0), Some(0), Some(8), None, None, None, Some(0), Some(0), Some(0)]);
        // sub rsp, 24; mov [rsp + 16], rbp; mov rbp, rsp.
        let leaf = b"\x48\x81\xec\x18\x00\x00\x00\x48\x89\x6c\x24\x10\x48\x8b\xec";
        assert_eq!(
            [0, 7, 12].map(|at| pushed_bytes(&leaf[..at], &leaf[at..])),
            [Some(0), Some(24), Some(24)]
        );
    }
}
