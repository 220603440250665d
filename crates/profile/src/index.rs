//! Maps a result file and finds its sound chunks, and bounds what they unpack to.

use std::fs::{File, TryLockError};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use farprof_wire::*;
use memmap2::Mmap;
use serde::Serialize;

use crate::{Error, Result, parallel};

/// A file may unpack to these, and for each of its bytes to a few more.
const FREE_ITEMS: usize = 1 << 22;
const FREE_SAMPLES: usize = 1 << 28;
const MORE_A_BYTE: usize = 64;

/// Why a file is read only up to some byte.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Flaw {
    CutOff { at: usize },
    Damaged { at: usize, cause: String },
}

pub struct ResultFile {
    pub path: PathBuf,
    pub flaw: Option<Flaw>,
    /// Whether a recording held the file's lock when it was opened.
    pub being_written: bool,
    bytes: Mmap,
    chunks: Vec<Range<usize>>,
    /// Of the records and names that have been unpacked.
    items: AtomicUsize,
}

impl ResultFile {
    pub fn open(path: &Path) -> Result<Self> {
        let io_error = |cause| Error::Io { path: path.to_owned(), cause };
        let format_error = |cause| Error::Format { path: path.to_owned(), cause };
        // Opening a pipe would wait for its writer.
        if !path.metadata().map_err(io_error)?.is_file() {
            return Err(io_error(std::io::Error::other("it is not a regular file")));
        }
        let file = File::open(path).map_err(io_error)?;
        let being_written = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        file.unlock().ok();
        // SAFETY: results are only appended to or replaced by renaming, so mapped bytes keep their values.
        let bytes = unsafe { Mmap::map(&file) }.map_err(io_error)?;

        let (mut chunks, mut end, mut fault) = (Vec::new(), FILE_HEADER_BYTES, None);
        for chunk in farprof_wire::chunks(&bytes).map_err(format_error)? {
            match chunk {
                Ok(chunk) => {
                    chunks.push(end..end + chunk.bytes().len());
                    end += chunk.bytes().len();
                }
                Err(cause) => fault = Some((end, cause)),
            }
        }
        let mut result =
            Self { path: path.to_owned(), flaw: None, being_written, bytes, chunks, items: 0.into() };
        if let Some(bad) = result.first_bad_checksum()? {
            fault = Some((result.chunks[bad].start, FormatError::Checksum));
            result.chunks.truncate(bad);
        }
        if result.chunks.is_empty() {
            return Err(format_error(fault.map_or(FormatError::CutOff, |fault| fault.1)));
        }
        let blocks = result.chunks().filter(|chunk| chunk.kind == ChunkKind::Samples);
        let samples = blocks.flat_map(|chunk| SampleBlock::parse(chunk.unchecked_payload()));
        if samples.map(|block| block.samples).sum::<usize>() > FREE_SAMPLES + MORE_A_BYTE * result.size() {
            return Err(format_error(FormatError::OverLimit("samples for a file of its size")));
        }
        result.flaw = fault.and_then(|(at, cause)| match cause {
            FormatError::CutOff => (!being_written).then_some(Flaw::CutOff { at }),
            cause => Some(Flaw::Damaged { at, cause: cause.to_string() }),
        });
        Ok(result)
    }

    fn first_bad_checksum(&self) -> Result<Option<usize>> {
        let runs: Vec<_> = (0..self.chunks.len()).step_by(256).collect();
        let bad = parallel::map(&runs, |&first| {
            Ok((first..self.chunks.len()).take(256).find(|&index| self.chunk(index).payload().is_err()))
        })?;
        Ok(bad.into_iter().flatten().next())
    }

    /// The size when it was opened.
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn chunk(&self, index: usize) -> Chunk<'_> {
        Chunk::parse(&self.bytes[self.chunks[index].clone()]).expect("it parsed when it was indexed")
    }

    /// The chunks before any flaw, in the order stored.
    pub fn chunks(&self) -> impl Iterator<Item = Chunk<'_>> {
        (0..self.chunks.len()).map(|index| self.chunk(index))
    }

    /// Decodes a chunk of records or names. All such calls together have a limit.
    pub fn decode<'a>(&self, decoder: &mut SegmentDecoder, chunk: &Chunk<'a>) -> Result<Decoded<'a>> {
        let decoded = decoder.decode(chunk).map_err(|cause| self.error(cause))?;
        let items = self.items.fetch_add(decoder.items, Ordering::Relaxed) + decoder.items;
        if items > FREE_ITEMS + MORE_A_BYTE * self.size() {
            return Err(self.error(FormatError::OverLimit("records and names for a file of its size")));
        }
        Ok(decoded)
    }

    pub(crate) fn error(&self, cause: FormatError) -> Error {
        Error::Format { path: self.path.clone(), cause }
    }
}
