//! HotSpot's compressed numbers, which it calls UNSIGNED5.

/// A byte below this is the last of its number.
const FIRST_HIGH_BYTE: u8 = 192;

pub struct Stream<'a> {
    bytes: &'a [u8],
    /// From JDK 20 on, no byte of a number is zero: each has one added.
    bias: u8,
}

impl<'a> Stream<'a> {
    pub fn new(bytes: &'a [u8], version: u64) -> Self {
        Self { bytes, bias: u8::from(version >= 20) }
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.bytes.split_off_first().copied()
    }

    pub fn unsigned(&mut self) -> Option<u32> {
        let mut sum = 0_u32;
        for shift in [0, 6, 12, 18, 24] {
            let byte = self.byte()?;
            sum = sum.wrapping_add(u32::from(byte.checked_sub(self.bias)?) << shift);
            if byte < FIRST_HIGH_BYTE {
                break;
            }
        }
        Some(sum)
    }

    pub fn signed(&mut self) -> Option<i32> {
        self.unsigned().map(|zigzag| (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn encode(mut number: u32, bias: u32) -> Vec<u8> {
        let (mut bytes, low) = (Vec::new(), u32::from(FIRST_HIGH_BYTE) - bias);
        while number >= low && bytes.len() < 4 {
            bytes.push(FIRST_HIGH_BYTE + ((number - low) % 64) as u8);
            number = (number - low) / 64;
        }
        bytes.push((number + bias) as u8);
        bytes
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn numbers_come_back_in_both_forms(bits: i32, shift in 0..32) {
            let number = bits >> shift;
            let zigzag = (number << 1 ^ number >> 31) as u32;
            for (version, bias) in [(17, 0), (21, 1)] {
                let bytes = [encode(zigzag, bias), encode(zigzag, bias)].concat();
                let mut stream = Stream::new(&bytes, version);
                prop_assert_eq!((stream.unsigned(), stream.signed(), stream.byte()), (Some(zigzag), Some(number), None));
            }
        }
    }
}
