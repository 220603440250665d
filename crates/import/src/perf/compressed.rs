//! Unpacks the zstd stream that `perf record -z` spreads over its records.

use std::io::Write;

use ruzstd::decoding::{BlockDecodingStrategy, FrameDecoder};

use crate::Result;
use crate::format::Expansion;

/// A loop's copies of 64 KB of stack differ in a few bytes.
const EXPANSION: Expansion = Expansion { free_bytes: 256 << 20, times: 8000 };
/// An empty last block, and room for a checksum, which is not checked.
const END_OF_FRAME: [u8; 7] = [1, 0, 0, 0, 0, 0, 0];

/// Says whether all of it could be read.
pub fn unpack(pieces: &[&[u8]], out: &mut dyn Write) -> Result<bool> {
    let packed = pieces.concat();
    let (mut rest, mut decoder, mut unpacked) = (&packed[..], FrameDecoder::new(), 0);
    while !rest.is_empty() {
        let mut is_sound = decoder.reset(&mut rest).is_ok();
        while !decoder.is_finished() {
            let is_last = rest.is_empty();
            is_sound &=
                is_last || decoder.decode_blocks(&mut rest, BlockDecodingStrategy::UptoBlocks(1)).is_ok();
            // perf flushes its frame but never ends it, and the decoder holds back a window until the end.
            if (is_last || !is_sound)
                && decoder.decode_blocks(&END_OF_FRAME[..], BlockDecodingStrategy::All).is_err()
            {
                return Ok(false);
            }
            unpacked += decoder.collect_to_writer(&mut *out)? as u64;
            EXPANSION.check(packed.len() - rest.len(), unpacked)?;
        }
        if !is_sound {
            return Ok(false);
        }
    }
    Ok(true)
}
