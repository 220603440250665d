//! Length-prefixed messages over a byte stream.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Room for the largest chunk and its envelope.
pub const MAX_MESSAGE_BYTES: usize = crate::MAX_CHUNK_BYTES + 1024;

/// Writes one message with a single call, and flushes.
pub fn send(mut to: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut bytes = postcard::to_extend(message, vec![0; 4]).map_err(io::Error::other)?;
    let length = checked_length(bytes.len() - 4)? as u32;
    bytes[..4].copy_from_slice(&length.to_le_bytes());
    to.write_all(&bytes)?;
    to.flush()
}

/// Reads one message and nothing past it. The stream's end is `UnexpectedEof`.
pub fn receive<T: DeserializeOwned>(mut from: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    from.read_exact(&mut length)?;
    let mut bytes = vec![0; checked_length(u32::from_le_bytes(length) as usize)?];
    from.read_exact(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

fn checked_length(length: usize) -> io::Result<usize> {
    if length > MAX_MESSAGE_BYTES {
        let message = format!("a message of {length} bytes is over the limit of {MAX_MESSAGE_BYTES}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok(length)
}
