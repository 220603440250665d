//! The result's framing: a versioned header, then checksummed chunks.
//!
//! Invariant: every prefix of a result that ends at a chunk is a valid result.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

use crate::FormatError;

const MAGIC: [u8; 8] = *b"farprof\x1a";
/// Each version can hold the chunks of all earlier ones, so chunks are copied as they are, under
/// the newest header. Only a result that has that header may be appended to.
pub const FORMAT_VERSION: u32 = 2;
pub const FILE_HEADER_BYTES: usize = 12;
const CHUNK_HEADER_BYTES: usize = 15;
pub const MAX_CHUNK_BYTES: usize = 32 << 20;

/// The segment of the records that describe a whole run. It is kept when others are dropped.
pub const RUN_SEGMENT: u32 = 0;

pub fn file_header() -> [u8; FILE_HEADER_BYTES] {
    let mut header = [0; FILE_HEADER_BYTES];
    header[..8].copy_from_slice(&MAGIC);
    header[8..].copy_from_slice(&FORMAT_VERSION.to_le_bytes());
    header
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ChunkKind {
    Records = 1,
    Stacks = 2,
    Samples = 3,
    Names = 4,
}

/// One chunk within a result or a message. Its checksum is checked when its payload is taken,
/// so indexing a large file touches only the headers.
#[derive(Debug, Clone, Copy)]
pub struct Chunk<'a> {
    pub kind: ChunkKind,
    /// Which target of the result this came from.
    pub source: u16,
    pub segment: u32,
    bytes: &'a [u8],
}

impl<'a> Chunk<'a> {
    /// Reads the chunk at the start of `bytes`.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, FormatError> {
        let header: &[u8; CHUNK_HEADER_BYTES] = bytes.first_chunk().ok_or(FormatError::CutOff)?;
        let [_, _, _, _, l0, l1, l2, l3, kind, source0, source1, segment @ ..] = *header;
        let length = CHUNK_HEADER_BYTES as u64 + u64::from(u32::from_le_bytes([l0, l1, l2, l3]));
        let kind = [ChunkKind::Records, ChunkKind::Stacks, ChunkKind::Samples, ChunkKind::Names]
            .into_iter()
            .find(|known| *known as u8 == kind && length <= MAX_CHUNK_BYTES as u64)
            .ok_or(FormatError::Malformed("chunk headers"))?;
        Ok(Self {
            kind,
            source: u16::from_le_bytes([source0, source1]),
            segment: u32::from_le_bytes(segment),
            bytes: bytes.get(..length as usize).ok_or(FormatError::CutOff)?,
        })
    }

    /// The chunk as it is stored, header included.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }

    pub fn payload(&self) -> Result<&'a [u8], FormatError> {
        let (checksum, covered) = self.bytes.split_at(4);
        if checksum != crc32fast::hash(covered).to_le_bytes() {
            return Err(FormatError::Checksum);
        }
        Ok(&self.bytes[CHUNK_HEADER_BYTES..])
    }

    /// For a chunk whose [`Self::payload`] has been taken before.
    pub fn unchecked_payload(&self) -> &'a [u8] {
        &self.bytes[CHUNK_HEADER_BYTES..]
    }

    /// A copy that belongs to another source.
    pub fn with_source(&self, source: u16) -> Result<SealedChunk, FormatError> {
        Ok(SealedChunk::new(self.kind, source, self.segment, self.payload()?))
    }
}

/// The bytes of one chunk, ready to be appended to a result.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SealedChunk(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl SealedChunk {
    pub(crate) fn new(kind: ChunkKind, source: u16, segment: u32, payload: &[u8]) -> Self {
        let mut bytes = Vec::with_capacity(CHUNK_HEADER_BYTES + payload.len());
        bytes.extend([0; 4]);
        bytes.extend((payload.len() as u32).to_le_bytes());
        bytes.push(kind as u8);
        bytes.extend(source.to_le_bytes());
        bytes.extend(segment.to_le_bytes());
        bytes.extend(payload);
        let checksum = crc32fast::hash(&bytes[4..]);
        bytes[..4].copy_from_slice(&checksum.to_le_bytes());
        Self(bytes)
    }

    pub fn parse(&self) -> Result<Chunk<'_>, FormatError> {
        Chunk::parse(&self.0)
    }

    /// Reads the next chunk of a stream and checks its checksum. `None` is the stream's end.
    pub fn read(mut from: impl Read) -> io::Result<Option<Self>> {
        let mut bytes = Vec::new();
        if from.by_ref().take(CHUNK_HEADER_BYTES as u64).read_to_end(&mut bytes)? == 0 {
            return Ok(None);
        }
        if let (Err(FormatError::CutOff), &[_, _, _, _, l0, l1, l2, l3, ..]) = (Chunk::parse(&bytes), &*bytes)
        {
            from.take(u32::from_le_bytes([l0, l1, l2, l3]).into()).read_to_end(&mut bytes)?;
        }
        match Chunk::parse(&bytes).and_then(|chunk| chunk.payload()) {
            Ok(_) => Ok(Some(Self(bytes))),
            Err(FormatError::CutOff) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) => Err(io::Error::new(io::ErrorKind::InvalidData, error)),
        }
    }
}

/// The chunks of a result, in order. An error is the last item.
pub fn chunks(result: &[u8]) -> Result<impl Iterator<Item = Result<Chunk<'_>, FormatError>>, FormatError> {
    let rest = result.strip_prefix(&MAGIC).ok_or(FormatError::NotAResult)?;
    let (version, mut rest) = rest.split_first_chunk().ok_or(FormatError::CutOff)?;
    match u32::from_le_bytes(*version) {
        1..=FORMAT_VERSION => {}
        other => return Err(FormatError::OtherVersion(other)),
    }
    Ok(std::iter::from_fn(move || {
        let chunk = (!rest.is_empty()).then(|| Chunk::parse(rest))?;
        rest = chunk.as_ref().map_or(&[], |chunk| &rest[chunk.bytes.len()..]);
        Some(chunk)
    }))
}
