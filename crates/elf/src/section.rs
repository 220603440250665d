//! Where a section lies, and its bytes once decompressed.

use std::borrow::Cow;
use std::io::Read;
use std::ops::Range;

use object::{CompressedFileRange, CompressionFormat};

use crate::{ElfAddr, ElfError};

#[derive(Debug, Clone)]
pub struct Section {
    pub address: ElfAddr,
    /// Its size once decompressed.
    pub size: u64,
    /// Its bytes as stored, within the file.
    pub stored: Range<usize>,
    pub(crate) format: CompressionFormat,
}

impl Section {
    /// `None` for a section with no bytes in a file of `file_size`.
    pub(crate) fn new(address: u64, range: CompressedFileRange, file_size: usize) -> Option<Self> {
        let start = usize::try_from(range.offset).ok()?;
        let stored = start..start.checked_add(usize::try_from(range.compressed_size).ok()?)?;
        let section =
            Self { address: ElfAddr(address), size: range.uncompressed_size, stored, format: range.format };
        (!section.stored.is_empty() && section.stored.end <= file_size).then_some(section)
    }

    pub fn is_compressed(&self) -> bool {
        self.format != CompressionFormat::None
    }

    /// Takes the section from `file`, decompressing at most `limit` bytes.
    pub fn data<'a>(&self, file: &'a [u8], limit: u64) -> Result<Cow<'a, [u8]>, ElfError> {
        let stored = file.get(self.stored.clone()).ok_or(ElfError::BadSection)?;
        let mut decoder: Box<dyn Read> = match self.format {
            CompressionFormat::None => return Ok(stored.into()),
            _ if self.size > limit => return Err(ElfError::TooLarge(self.size)),
            CompressionFormat::Zlib => Box::new(flate2::bufread::ZlibDecoder::new(stored)),
            CompressionFormat::Zstandard => {
                // Linkers compress a section in parallel, as several frames.
                let mut data = vec![0; self.size as usize];
                let decoded = ruzstd::decoding::FrameDecoder::new().decode_all(stored, &mut data);
                return (decoded.ok() == Some(data.len())).then(|| data.into()).ok_or(ElfError::BadSection);
            }
            _ => return Err(ElfError::BadSection),
        };
        let mut data = vec![0; self.size as usize];
        decoder.read_exact(&mut data).map_err(|_| ElfError::BadSection)?;
        Ok(data.into())
    }
}
