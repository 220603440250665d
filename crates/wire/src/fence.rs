//! Keeps the agent's output apart from that of a login's background jobs, which share its stdout
//! and may print at any time.
//!
//! The agent writes marked packets that are small enough for a pipe to keep whole. The host drops
//! whatever lies between them.

use std::io::{self, BufRead, Read, Write};

/// Not text in UTF-8. Its first byte does not recur, so a failed match never hides a real one.
const MARK: [u8; 6] = [0xf8, 0x9d, 0xc1, 0x06, 0xfa, 0xb7];
const PIPE_BUF: usize = 4096;
const MAX_PAYLOAD: usize = PIPE_BUF - MARK.len() - size_of::<u16>();

/// Wraps an unbuffered pipe.
pub struct Fenced<W>(pub W);

impl<W: Write> Write for Fenced<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let payload = &bytes[..bytes.len().min(MAX_PAYLOAD)];
        self.0.write_all(&[&MARK[..], &(payload.len() as u16).to_le_bytes(), payload].concat())?;
        Ok(payload.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Reads what [`Fenced`] wrote.
pub struct Unfenced<R> {
    from: R,
    left_in_packet: usize,
}

impl<R: BufRead> Unfenced<R> {
    pub fn new(from: R) -> Self {
        Self { from, left_in_packet: 0 }
    }

    /// False at the stream's end.
    fn skip_past_mark(&mut self) -> io::Result<bool> {
        let mut matched = 0;
        for byte in self.from.by_ref().bytes() {
            let byte = byte?;
            matched = if byte == MARK[matched] { matched + 1 } else { usize::from(byte == MARK[0]) };
            if matched == MARK.len() {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl<R: BufRead> Read for Unfenced<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        while self.left_in_packet == 0 {
            if !self.skip_past_mark()? {
                return Ok(0);
            }
            let mut length = [0; 2];
            self.from.read_exact(&mut length)?;
            self.left_in_packet = u16::from_le_bytes(length).into();
        }
        let length = self.from.by_ref().take(self.left_in_packet as u64).read(into)?;
        self.left_in_packet -= length;
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn noise_between_packets_is_dropped(
            writes in vec((vec(any::<u8>(), 0..20), 0..MARK.len(), vec(any::<u8>(), 0..9000)), 0..4),
        ) {
            let (mut pipe, mut sent) = (Fenced(Vec::new()), Vec::new());
            for (noise, near_miss, data) in writes {
                pipe.0.extend(noise.iter().chain(&MARK[..near_miss]));
                let data = [&MARK[..], &data].concat();
                pipe.write_all(&data).unwrap();
                sent.extend(data);
            }
            let mut received = Vec::new();
            Unfenced::new(&pipe.0[..]).read_to_end(&mut received).unwrap();
            prop_assert_eq!(received, sent);
        }
    }
}
