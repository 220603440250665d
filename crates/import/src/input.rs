//! The bytes to import. They are mapped, so a stream goes to a nameless temporary file first.

use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::path::Path;
use std::time::SystemTime;

use memmap2::Mmap;

use crate::format::{Format, MAX_PPROF_BYTES};
use crate::{Error, Result};

pub struct Input {
    bytes: Mmap,
    /// The records of each thread of `perf record --threads`.
    pub(crate) parts: Vec<Mmap>,
    pub(crate) written: SystemTime,
    /// Whether the stream that it came from ended too soon.
    pub(crate) is_cut: bool,
}

fn map(file: &File) -> io::Result<Mmap> {
    // SAFETY: the mapping is only read, as untrusted bytes. For a file that is truncated meanwhile,
    // see `farprof_elf::survive_truncated_files`.
    unsafe { Mmap::map(file) }
}

/// Maps what `fill` writes.
pub(crate) fn spool(fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<Mmap> {
    let mut out = BufWriter::with_capacity(1 << 18, tempfile::tempfile()?);
    fill(&mut out)?;
    Ok(map(&out.into_inner().map_err(io::IntoInnerError::into_error)?)?)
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
        let mut start = Vec::new();
        stream.by_ref().take(Format::TELLING_BYTES).read_to_end(&mut start)?;
        let format = Format::of(&start);
        let mut stream =
            start.chain(stream).take(if format == Format::Pprof { MAX_PPROF_BYTES + 1 } else { u64::MAX });
        let bytes = spool(|out| format.check_size(io::copy(&mut stream, out)?))?;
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
        if Format::of(&self.bytes) != Format::Gzip {
            return Ok(self);
        }
        let (mut zipped, mut is_cut) = (flate2::bufread::MultiGzDecoder::new(self.bytes()), false);
        let bytes = spool(|out| {
            let (mut buffer, mut unpacked, mut start) = (vec![0; 1 << 18], 0, Vec::new());
            loop {
                match zipped.read(&mut buffer) {
                    Ok(0) => return Ok(()),
                    Ok(length) => {
                        unpacked += length as u64;
                        start.extend(
                            buffer[..length].iter().take(Format::TELLING_BYTES as usize - start.len()),
                        );
                        let format = Format::of(&start);
                        format.expansion().check(self.bytes.len() - zipped.get_ref().len(), unpacked)?;
                        format.check_size(unpacked)?;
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
