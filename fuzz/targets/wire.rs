//! A result's framing, and its chunks as they are stored, compression included.
#![no_main]

use farprof_fuzz::{loose::sealed, sow, stored};
use farprof_wire::*;

fn decode(decoder: &mut SegmentDecoder, chunk: &Chunk) {
    if let Ok(Decoded::Samples(block)) = decoder.decode(chunk) {
        for field in [Field::Time, Field::Thread, Field::Stack, Field::Value(0)] {
            if let Ok(Column::Varying(values)) = block.column(field) {
                assert_eq!(values.len(), block.samples);
            }
        }
    }
}

libfuzzer_sys::fuzz_target!(init: sow(|| stored("farprof")), |bytes: &[u8]| {
    let mut decoder = SegmentDecoder::default();
    for chunk in chunks(bytes).into_iter().flatten().flatten() {
        let mended = sealed(&chunk.bytes()[8..]);
        decode(&mut decoder, &SealedChunk::read(&mended[..]).unwrap().unwrap().parse().unwrap());
    }
});
