//! Decodes the tables that lead from an offset in code to a position in a script.

/// A place in a script, and the inlined call that it belongs to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Position(pub u64);

impl Position {
    /// Counted in characters. The lowest bit marks a place in V8's own source.
    pub fn character(self) -> Option<u32> {
        (self.0 as u32 >> 1 & 0x3fff_ffff).checked_sub(1).filter(|_| self.0 & 1 == 0)
    }

    pub fn inlined_call(self) -> Option<usize> {
        usize::from((self.0 >> 31) as u16).checked_sub(1)
    }
}

/// Seven bits to a byte, the lowest first.
fn numbers(mut bytes: &[u8]) -> impl Iterator<Item = u64> {
    std::iter::from_fn(move || {
        let last = bytes.iter().take(10).position(|byte| *byte < 0x80)?;
        let number = bytes.split_off(..=last)?;
        Some(number.iter().rfold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
    })
}

/// The last position at or before `offset`. Each entry is a step in the code, above some `flags` bits, and a
/// step in the source with its sign in the lowest bit.
pub fn position_at(table: &[u8], flags: u32, offset: u64) -> Position {
    let (mut numbers, mut position) = (numbers(table), 0u64);
    // The table counts from -1, which is a function's entry.
    let mut next_offset = 0u64;
    while let (Some(code_step), Some(source_step)) = (numbers.next(), numbers.next()) {
        next_offset = next_offset.saturating_add(code_step >> flags);
        if next_offset.saturating_sub(1) > offset {
            break;
        }
        position = position.wrapping_add(source_step >> 1 ^ (source_step & 1).wrapping_neg());
    }
    Position(position)
}

/// The offset of the bytecode from which baseline code at `offset` was compiled. `lengths` are those of the
/// prologue and of each bytecode's machine code. `sizes` is [`super::layout::Layout::bytecode_sizes`].
pub fn bytecode_at(lengths: &[u8], bytecode: &[u8], sizes: &[u8], offset: u64) -> Option<u64> {
    let mut lengths = numbers(lengths);
    let (mut left, mut at) = (offset.checked_sub(lengths.next()?)?, 0);
    loop {
        let Some(rest) = left.checked_sub(lengths.next()?) else {
            return (!sizes.is_empty()).then_some(at as u64);
        };
        left = rest;
        // The first four opcodes are prefixes, which make operands two or four bytes wide.
        let (row, opcode_at) = match *bytecode.get(at)? {
            prefix @ 0..4 => (1 + usize::from(prefix % 2), at + 1),
            _ => (0, at),
        };
        at = opcode_at
            + usize::from(*sizes.get(row * (sizes.len() / 3) + usize::from(*bytecode.get(opcode_at)?))?);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encode(mut number: u64, into: &mut Vec<u8>) {
        while number >= 0x80 {
            into.push(number as u8 | 0x80);
            number >>= 7;
        }
        into.push(number as u8);
    }

    #[test]
    fn a_table_from_node_26_has_an_inlined_call() {
        let table = b"\x32\xbc\x01\x3a\x64\x5a\x74\x72\xa7\x01\xee\x01\x34\x42\xd0\xfe\xff\xff\x0f";
        let found = [10, 11, 149, 150].map(|offset| position_at(table, 2, offset));
        assert_eq!(found.map(Position::character), [None, Some(46), Some(71), Some(27)]);
        assert_eq!(found.map(Position::inlined_call), [None, None, None, Some(0)]);
    }

    #[test]
    fn baseline_code_steps_over_prefixes() {
        let sizes = [1, 1, 1, 1, 2, 1, 1, 1, 1, 3, 1, 1, 1, 1, 5];
        let bytecode = [4, 9, 0, 4, 9, 9, 1, 4, 9, 9, 9, 9, 4, 9];
        let found = [19, 20, 23, 27, 28, 30].map(|at| bytecode_at(&[20, 3, 0, 5, 2], &bytecode, &sizes, at));
        assert_eq!(found, [None, Some(0), Some(6), Some(6), Some(12), None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn each_offset_has_the_last_position_before_it(
            entries in prop::collection::vec((0..300u64, 0..1i64 << 47), 0..40),
            flags in 1..3u32,
            offset in 0..6000u64,
        ) {
            let (mut table, mut at, mut last, mut expected) = (Vec::new(), -1, 0, 0);
            for (step, position) in entries {
                encode(step << flags | position as u64 & 1, &mut table);
                encode(((position - last) << 1 ^ (position - last) >> 63) as u64, &mut table);
                (at, last) = (at + step as i64, position);
                if at <= offset as i64 {
                    expected = position as u64;
                }
            }
            prop_assert_eq!(position_at(&table, flags, offset), Position(expected));
        }

        #[test]
        fn any_bytes_are_safe(table: Vec<u8>, bytecode: Vec<u8>, sizes: Vec<u8>, offset in 0..5000u64) {
            position_at(&table, 1, offset);
            prop_assert!(bytecode_at(&table, &bytecode, &sizes, offset).is_none_or(|at| at < 300 * 256));
        }
    }
}
