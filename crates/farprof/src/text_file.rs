//! Reads the short text files that users write: lists of targets, options and headers.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_BYTES: u64 = 1 << 20;

/// UTF-8, or UTF-16 with a byte order mark. Every kind of line end becomes `\n`.
pub fn read(path: impl AsRef<Path>) -> io::Result<String> {
    let mut bytes = Vec::new();
    if File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES {
        return Err(io::Error::other(format!("it is over the limit of {} MiB", MAX_BYTES >> 20)));
    }
    match encoding_rs::UTF_8.decode(&bytes) {
        // Files that were joined have a mark each.
        (text, _, false) if !text.contains('\0') => {
            Ok(text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{feff}', ""))
        }
        _ => Err(io::Error::other("it is not text in UTF-8, or in UTF-16 with a byte order mark")),
    }
}
