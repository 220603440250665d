//! Reads code from its start to its end. On 32-bit Arm that means telling the mode, and passing the literals and
//! the tables that lie among the instructions.

use std::collections::BTreeMap;

use super::decode::{Decoder, Effect, Flow, Instruction, MAX_CASES, Table, mode};
use crate::{Arch, Placed};

pub enum Item {
    /// With the cases, if it is a switch whose table follows.
    Code(Instruction, Vec<u64>),
    /// So many bytes.
    Data(u8),
}

/// Visits all of `code` in order. An instruction's address is odd if it is Thumb code. `is_entry` tells where
/// a function is likely to start.
pub fn sweep(arch: Arch, code: Placed, is_entry: impl Fn(u64) -> bool, mut visit: impl FnMut(u64, Item)) {
    let (mut address, end) = (code.address, code.address.saturating_add(code.bytes.len() as u64));
    // What is known to lie ahead: where each piece of data ends, and the mode at each target of a jump.
    let (mut data, mut targets) = (BTreeMap::<u64, u64>::new(), BTreeMap::<u64, u64>::new());
    let (unit, mut data_end) = (if arch == Arch::Aarch64 { 4 } else { 2 }, u64::MAX);
    while address < end {
        if let Some(first) = data.first_entry().filter(|first| *first.key() <= address) {
            let until = first.remove().min(end);
            // A literal is no proof against a jump, since it may come from data that was read as code.
            while address < until && !targets.contains_key(&address) {
                let length = (4 - address % 4).min(until - address);
                visit(address, Item::Data(length as u8));
                address += length;
                data_end = address;
            }
            continue;
        }
        while targets.first_key_value().is_some_and(|first| *first.0 < address) {
            targets.pop_first();
        }
        let start = match targets.get(&address) {
            Some(target) => *target,
            // GCC leaves literals that nothing reads.
            None if arch == Arch::Arm
                && address.is_multiple_of(4)
                && !is_entry(address)
                && mode::count_distances(code.bytes_from(address)) > usize::from(data_end != address) =>
            {
                data.insert(address, address.saturating_add(4));
                continue;
            }
            None if arch == Arch::Arm => mode::of(code, address),
            None => address,
        };
        let (mut decoder, first) = (Decoder::new(arch, code.bytes_from(address), start), address);
        let mut is_between = !targets.contains_key(&address) && !is_entry(address);
        while let Some((pc, instruction)) = decoder.next().filter(|_| first.is_multiple_of(unit)) {
            let next = decoder.pc & !1;
            // After padding or data of an odd length, the next function is not where the lengths add up to.
            if address == first
                && instruction.length == 4
                && start & 1 == 1
                && is_entry(address.wrapping_add(2))
            {
                break;
            }
            let mut cases = Vec::new();
            match (instruction.flow, instruction.effect) {
                (Flow::Jump(target), _) if target > pc => _ = targets.insert(target & !1, target),
                (Flow::Switch(table), _) => {
                    for (case, until) in table.cases(code, decoder.pc, MAX_CASES) {
                        cases.push(case);
                        targets.insert(case & !1, case);
                        if table != Table::Branches {
                            let skipped = if instruction.is_conditional() { 4 } else { 0 };
                            data.insert(next.saturating_add(skipped), until.saturating_add(until & 1));
                        }
                    }
                }
                (_, Effect::Literal { address: at, bytes, .. }) if at >= next => {
                    // GCC takes the address of a constant of eight bytes, and then loads a pair.
                    let bytes = if bytes == 0 && at.is_multiple_of(8) { 8 } else { bytes };
                    data.entry(at).or_insert(at.saturating_add(bytes.into()));
                }
                _ => {}
            }
            visit(pc, Item::Code(instruction, cases));
            address = next;
            // Padding between functions may be followed by anything.
            is_between &= instruction.is_padding;
            let may_stop = is_between
                || !instruction.goes_on()
                || matches!(instruction.flow, Flow::Call(_)) && is_entry(next);
            if may_stop || data.first_key_value().is_some_and(|first| *first.0 <= next) {
                targets.extend(
                    instruction
                        .goes_on()
                        .then_some((next, decoder.pc))
                        .filter(|_| !may_stop && !data.contains_key(&next)),
                );
                break;
            }
        }
        if address == first {
            let length = (unit - address % unit).min(end - address);
            visit(address, Item::Data(length as u8));
            address += length;
        }
    }
}

/// What each call in `code` may lead to, without its Thumb bit. It tries every place, and what is no
/// instruction hardly ever leads to a function's start.
pub fn direct_targets(arch: Arch, code: Placed, with_jumps: bool) -> impl Iterator<Item = u64> {
    let halves = code.bytes.as_chunks::<2>().0.iter().zip((code.address..u64::MAX).step_by(2));
    let starts = halves.filter_map(move |([low, high], at)| match arch {
        Arch::Arm if high & 0xf8 == 0xf0 => Some(at | 1).filter(|pc| mode::starts_thumb(code, *pc)),
        Arch::Arm if at & 3 == 2 && matches!(high, 0xea | 0xeb | 0xfa | 0xfb) => {
            Some(at.wrapping_sub(2)).filter(|pc| mode::of(code, *pc) == *pc)
        }
        Arch::Riscv64 if matches!(low & 0x7f, 0x17 | 0x6f) => Some(at),
        Arch::Aarch64 if at & 3 == 2 && high & 0x7c == 0x14 => Some(at.wrapping_sub(2)),
        _ => None,
    });
    starts.filter_map(move |pc| {
        match Decoder::new(arch, code.bytes_from(pc & !1), pc).next()?.1.flow {
            Flow::Call(target) => target,
            Flow::Jump(target) if with_jumps => Some(target),
            _ => None,
        }
        .map(|target| target & !1)
    })
}
