//! Where the targets' chunks go: one result, or a series of them.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use farprof_session::{ResultFile, records_of, run_chunk};
use farprof_wire::session::Keep;
use farprof_wire::{RUN_SEGMENT, Record, SealedChunk};

use super::options::Options;
use super::paths::{self, cannot_write};
use super::request;
use super::rotation::Rotation;

pub enum Store {
    Single(ResultFile),
    Series(Rotation),
}

/// Checks a target's chunk, and marks it as from `source` whatever it claims.
pub fn admit(chunk: &SealedChunk, source: u16) -> std::io::Result<SealedChunk> {
    let chunk = chunk.parse().map_err(farprof_session::invalid)?;
    if records_of(&chunk)?.iter().any(|record| matches!(record, Record::Run(_)))
        && chunk.segment == RUN_SEGMENT
    {
        return Err(std::io::Error::new(
            std::io::ErrorKind::InvalidData,
            "it holds a record that only the host writes",
        ));
    }
    chunk.with_source(source).map_err(farprof_session::invalid)
}

impl Store {
    pub fn create(options: &Options, rank: Option<u32>, sources: usize) -> Result<Self> {
        let (given, keep): (_, Keep) = (options.result.as_deref(), request::keep(options));
        paths::create(given, options.analysis, rank, |path| match options.long_run.rotate {
            Some(period) => Rotation::create(path, period, options, sources).map(Self::Series),
            None => ResultFile::create(path, keep).map(Self::Single),
        })
    }

    /// The name by which `farprof control` knows the collection.
    pub fn path(&self) -> &Path {
        match self {
            Self::Single(file) => file.path(),
            Self::Series(rotation) => &rotation.base,
        }
    }

    pub fn append(&mut self, chunk: &SealedChunk) -> Result<()> {
        let chunk = chunk.parse()?;
        match self {
            Self::Single(file) => file.append(&chunk).map_err(|error| cannot_write(file.path(), &error)),
            Self::Series(rotation) => rotation.append(&chunk),
        }
    }

    pub fn append_records(&mut self, source: u16, records: &[Record]) -> Result<()> {
        if records.is_empty() { Ok(()) } else { self.append(&run_chunk(source, records)?) }
    }

    pub fn source_began(&mut self, source: u16, late: Duration) -> Result<()> {
        if let Self::Series(rotation) = self { rotation.source_began(source, late) } else { Ok(()) }
    }

    pub fn source_ended(&mut self, source: u16) {
        if let Self::Series(rotation) = self {
            rotation.source_ended(source);
        }
    }

    /// Does what is due, and says when to call again.
    pub fn tend(&mut self) -> Option<Instant> {
        match self {
            Self::Single(_) => None,
            Self::Series(rotation) => rotation.close_finished(),
        }
    }

    pub fn expect_snapshot(&mut self) {
        if let Self::Single(file) = self {
            file.expect_snapshot();
        }
    }

    /// `running` are the sources that have not ended, with their times.
    pub fn snapshot(&self, running: &[(u16, u64)]) -> Result<PathBuf> {
        let Self::Single(file) = self else {
            bail!("a rotating collection takes no snapshot\nRead its newest results instead.");
        };
        let name = |number| paths::tagged(file.path(), &format!("-snapshot{number}"));
        paths::first_free(1, name, |path| file.snapshot(path, running).map(|()| path.to_owned()))
    }

    /// Gives the newest result.
    pub fn finish(self) -> Result<PathBuf> {
        match self {
            Self::Single(mut file) => {
                file.remove_dropped().map_err(|error| cannot_write(file.path(), &error))?;
                Ok(file.path().to_owned())
            }
            Self::Series(rotation) => Ok(rotation.finish()),
        }
    }

    /// For a collection that recorded nothing.
    pub fn discard(self) {
        let path = match self {
            Self::Single(file) => file.path().to_owned(),
            Self::Series(rotation) => rotation.finish(),
        };
        let _ = std::fs::remove_file(path);
    }
}
