//! The bytes to import. They are mapped, so a stream goes to a nameless temporary file first.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::path::Path;
use std::time::SystemTime;

use memmap2::Mmap;

use crate::{Error, Result};

/// Copies of mostly empty stacks, which compress best, stay well under this.
const MAX_EXPANSION: u64 = 900;
const ALWAYS_ALLOWED_BYTES: u64 = 1 << 30;

pub struct Input {
    bytes: Mmap,
    /// The records of each thread of `perf record --threads`.
    pub(crate) parts: Vec<Mmap>,
    pub(crate) written: SystemTime,
    /// Whether the stream that it came from ended too soon.
    pub(crate) is_cut: bool,
}

fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: the mapping is only read, as untrusted bytes. perf renames an old file, and never truncates it.
    unsafe { Mmap::map(file) }
}

/// Maps what `fill` writes.
pub(crate) fn spool(fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Mmap> {
    let mut out = BufWriter::with_capacity(1 << 18, tempfile::tempfile()?);
    fill(&mut out)?;
    Ok(map(&out.into_inner().map_err(io::IntoInnerError::into_error)?)?)
}

pub(crate) fn check_expansion(packed: usize, unpacked: u64) -> Result<()> {
    if unpacked > ALWAYS_ALLOWED_BYTES.max(packed as u64 * MAX_EXPANSION) {
        let text =
            format!("it unpacks to over {MAX_EXPANSION} times its size\nRecord it without compression.");
        return Err(Error::Unreadable(text));
    }
    Ok(())
}

impl Input {
    /// A file, a named pipe, or the directory that `perf record --threads` makes.
    pub fn open(path: &Path) -> Result<Self> {
        if !path.is_dir() {
            return Self::of_file(File::open(path)?);
        }
        if !path.join("data").is_file() {
            return Err(Error::Unreadable(
                "it is a directory that perf did not make\nName a file in it.".into(),
            ));
        }
        let parts = (0..).map(|number| path.join(format!("data.{number}"))).take_while(|part| part.exists());
        let parts = parts.map(|part| map(&File::open(part)?)).collect::<io::Result<_>>()?;
        Ok(Self { parts, ..Self::open(&path.join("data"))? })
    }

    pub fn of_file(file: File) -> Result<Self> {
        let about = file.metadata()?;
        if !about.is_file() {
            return Self::of_stream(file);
        }
        Ok(Self { bytes: map(&file)?, parts: Vec::new(), written: about.modified()?, is_cut: false })
    }

    pub fn of_stream(mut stream: impl Read) -> Result<Self> {
        let bytes = spool(|out| Ok(io::copy(&mut stream, out).map(drop)?))?;
        Ok(Self { bytes, parts: Vec::new(), written: SystemTime::now(), is_cut: false })
    }

    /// For a stream that is known to have ended too soon, perhaps between two records.
    pub fn cut_if(self, is_cut: bool) -> Self {
        Self { is_cut, ..self }
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn unzipped(self) -> Result<Self> {
        if !self.bytes.starts_with(&[0x1f, 0x8b]) {
            return Ok(self);
        }
        let (mut zipped, mut is_cut) = (flate2::bufread::MultiGzDecoder::new(self.bytes()), false);
        let bytes = spool(|out| {
            let (mut buffer, mut unpacked) = (vec![0; 1 << 18], 0);
            loop {
                match zipped.read(&mut buffer) {
                    Ok(0) => return Ok(()),
                    Ok(length) => {
                        unpacked += length as u64;
                        check_expansion(self.bytes.len(), unpacked)?;
                        out.write_all(&buffer[..length])?;
                    }
                    Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                        is_cut = true;
                        return Ok(());
                    }
                    Err(error) => {
                        return Err(Error::Unreadable(format!(
                            "its gzip data is damaged: {error}\nCopy it again."
                        )));
                    }
                }
            }
        })?;
        Ok(Self { bytes, is_cut, ..self })
    }
}
