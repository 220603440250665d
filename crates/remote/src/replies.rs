//! Picks the bootstrap script's replies out of whatever else a login prints.

use std::io::{BufRead, BufReader, Read};

use crate::agent::Packing;
use crate::client::{Transcript, printable};

const MAX_LINE_BYTES: usize = 8192;

/// One line of `deploy.sh`, which documents them.
#[derive(Debug, PartialEq, Eq)]
pub enum Reply {
    Hello { system: String, architecture: String },
    Terminal,
    Skipped(String),
    Send(Packing),
    Stored(u64),
    Nowhere,
    NotRunnable,
    OtherBuild,
    Start,
}

impl Reply {
    fn parse(line: &str) -> Option<Self> {
        let (word, rest) = line.split_once(' ').unwrap_or((line, ""));
        Some(match word {
            "hello" => {
                let (system, architecture) = rest.split_once(' ').unwrap_or((rest, "unknown"));
                Self::Hello { system: system.into(), architecture: architecture.into() }
            }
            "terminal" => Self::Terminal,
            "skipped" => Self::Skipped(rest.into()),
            "send" if rest == "xzcat" => Self::Send(Packing::Xz),
            "send" if rest == "gunzip" => Self::Send(Packing::Gzip),
            "send" => Self::Send(Packing::Plain),
            "stored" => Self::Stored(rest.trim().parse().ok()?),
            "nowhere" => Self::Nowhere,
            "not-runnable" => Self::NotRunnable,
            "other-build" => Self::OtherBuild,
            "start" => Self::Start,
            _ => return None,
        })
    }
}

/// Reads to the end of the next reply and no further. `None` is the end of the stream.
pub fn next(from: &mut BufReader<impl Read>, marker: &str, noise: &Transcript) -> Option<Reply> {
    let prefix = format!("{marker}:");
    let mut line = Vec::new();
    loop {
        let available = from.fill_buf().ok().filter(|bytes| !bytes.is_empty())?;
        let length = available.iter().position(|&byte| byte == b'\n').map_or(available.len(), |at| at + 1);
        let piece = &available[..length];
        let complete = piece.ends_with(b"\n");
        line.extend(piece.iter().take(MAX_LINE_BYTES - line.len()));
        if !line.starts_with(prefix.as_bytes()) && !prefix.as_bytes().starts_with(&line) {
            // Recorded before its line ends, because a question that stalls the login has no newline.
            noise.add_stdout(piece);
        }
        from.consume(length);
        if complete {
            let text = line.strip_prefix(prefix.as_bytes()).map(String::from_utf8_lossy);
            if let Some(reply) = text.and_then(|text| Reply::parse(&printable(text.trim_end()))) {
                return Some(reply);
            }
            line.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn noise_hides_no_reply_and_nothing_after_it_is_taken(
            noise: Vec<u8>,
            after: Vec<u8>,
            capacity in 1..64usize,
        ) {
            let stream = [&noise[..], b"\nmarker:stored 12\n", &noise, b"\nmarker:start\n", &after].concat();
            let mut from = BufReader::with_capacity(capacity, &stream[..]);
            let transcript = Transcript::default();
            prop_assert_eq!(next(&mut from, "marker", &transcript), Some(Reply::Stored(12)));
            prop_assert_eq!(next(&mut from, "marker", &transcript), Some(Reply::Start));
            prop_assert_eq!(from.bytes().map(Result::unwrap).collect::<Vec<_>>(), after);
            prop_assert!(!transcript.text().contains(|c: char| c.is_control() && c != '\n'));
        }
    }
}
