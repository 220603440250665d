//! A mutator for formats of LEB128 numbers, in which changing bytes seldom makes a huge one.

const EXTREMES: [u64; 6] = [0, 1 << 31, u32::MAX as u64, i64::MAX as u64, u64::MAX / 1000, u64::MAX];

/// Half of the time, puts an extreme in place of a number. It has the form that `fuzz_mutator!` asks for.
pub fn mutate(bytes: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
    let mut random = fastrand::Rng::with_seed(seed.into());
    if size == 0 || size + 10 > max_size || random.bool() {
        return libfuzzer_sys::fuzzer_mutate(bytes, size, max_size);
    }
    let (at, is_last) = (random.usize(..size), |byte: &u8| byte & 0x80 == 0);
    let start = bytes[..at].iter().rposition(is_last).map_or(0, |last| last + 1);
    let end = bytes[at..size].iter().position(is_last).map_or(size, |last| at + last + 1);
    let number = postcard::to_stdvec(&EXTREMES[random.usize(..EXTREMES.len())]).unwrap();
    bytes.copy_within(end..size, start + number.len());
    bytes[start..][..number.len()].copy_from_slice(&number);
    size - (end - start) + number.len()
}
