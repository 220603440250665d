//! Decodes a code object's table of lines, in each of its three formats.

/// Gives each run of bytecode as the offset where it ends, with its line. Zero is no line.
pub fn decode(minor: usize, table: &[u8], first_line: u32) -> Vec<(u32, u32)> {
    let (mut runs, mut end, mut line) = (Vec::<(u32, u32)>::new(), 0u32, first_line);
    let mut add = |length: u32, line: u32| {
        end = end.saturating_add(length);
        match runs.last_mut() {
            Some(last) if last.1 == line => last.0 = end,
            _ if length > 0 => runs.push((end, line)),
            _ => {}
        }
    };
    let pairs = table.as_chunks().0.iter().map(|&[length, step]| (u32::from(length), i32::from(step as i8)));
    match minor {
        ..=9 => {
            for (length, step) in pairs {
                add(length, line);
                line = line.wrapping_add_signed(step);
            }
            add(u32::MAX, line);
        }
        10 => {
            for (length, step) in pairs {
                let has_line = step != i8::MIN.into();
                line = line.wrapping_add_signed(if has_line { step } else { 0 });
                add(length, if has_line { line } else { 0 });
            }
        }
        // Only an entry's first byte has its top bit set. It holds the form and the length.
        _ => {
            for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
                let form = entry[0] >> 3 & 15;
                line = line.wrapping_add_signed(match form {
                    10..=12 => i32::from(form) - 10,
                    13 | 14 => signed_number(&entry[1..]),
                    _ => 0,
                });
                add(2 * (u32::from(entry[0] & 7) + 1), if form == 15 { 0 } else { line });
            }
        }
    }
    runs
}

/// Six bits a byte, the lowest first, with the sign in the lowest bit of all.
fn signed_number(bytes: &[u8]) -> i32 {
    let length = bytes.iter().position(|byte| byte & 0x40 == 0).map_or(0, |last| last + 1);
    let number = bytes[..length].iter().rfold(0u32, |number, byte| number << 6 | u32::from(byte & 0x3f));
    if number & 1 == 0 { (number >> 1) as i32 } else { -((number >> 1) as i32) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn each_format_steps_forwards_and_back() {
        assert_eq!(decode(9, &[0, 1, 4, 2, 6, 0xff], 10), [(4, 11), (10, 13), (u32::MAX, 12)]);
        assert_eq!(decode(10, &[4, 1, 2, 0x80, 6, 0xff], 10), [(4, 11), (6, 0), (12, 10)]);
        let table = [0xd9, 0, 0, 0xf8, 0xe8, 0x48, 0x03, 0xe8, 0x03];
        assert_eq!(decode(11, &table, 10), [(4, 11), (6, 0), (8, 111), (10, 110)]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_table_gives_runs_in_order(minor in 8..15usize, table: Vec<u8>, first_line: u32) {
            prop_assert!(decode(minor, &table, first_line).is_sorted_by_key(|run| run.0));
        }
    }
}
