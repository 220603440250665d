//! Turns other profilers' files into results: perf.data, pprof and folded text.
//!
//! Each reader gives what its file holds, and says in a note what it could not read.
//! Invariant: no name comes from a file that was not shown to be the recorded build.

mod binaries;
mod folded;
mod format;
mod input;
mod named;
mod origin;
mod output;
mod perf;
mod pprof;

use std::io::{self, Write};
use std::time::SystemTime;

use farprof_symbols::Places;
use farprof_wire::{MAX_METRICS, Metric, Record, Run};

use self::format::Format;

pub use input::Input;
pub use origin::{Origin, Stamp};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// What is wrong with the input, then what to do about it.
    #[error("{0}")]
    Unreadable(String),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl Error {
    fn too_many_metrics() -> Self {
        Self::Unreadable(format!(
            "it is over the limit of {MAX_METRICS} metrics\nRecord fewer events at a time."
        ))
    }
}

pub struct Import<'a> {
    /// An empty host stands for the one that the input names, or else for the subject.
    pub run: Run,
    pub started: Option<SystemTime>,
    /// Whatever else the caller knows of the run.
    pub records: Vec<Record>,
    /// Where to look for binaries by their build-id, for debug files and for source.
    pub places: Places,
    /// The machine that made a perf.data, if it can be asked for files. Otherwise this one is tried.
    pub origin: Option<&'a mut dyn Origin>,
    pub no_sources: bool,
    /// What the weights of folded text count, if not samples.
    pub folded_metric: Option<Metric>,
}

#[derive(Debug)]
pub struct Imported {
    /// The notes that limit trust in the result.
    pub warnings: Vec<String>,
}

impl Import<'_> {
    /// Tells the format by the content, and writes a whole result.
    pub fn write(self, input: Input, out: &mut dyn Write) -> Result<Imported> {
        let input = input.unzipped()?;
        let (format, size) = (Format::of(input.bytes()), input.bytes().len() as u64);
        format.check_size(size)?;
        let refusal = match format {
            _ if size == 0 => "it is empty\nRecord it again, or copy it again.",
            Format::Result => "it is a result already\nRead it with `farprof report -r`.",
            Format::Gzip => "it was gzipped twice\nUnpack it with gunzip first.",
            Format::Folded => return folded::import(self, &input, out),
            _ if self.folded_metric.is_some() => {
                "it names its own metrics\nLeave out --metric, which is for folded text."
            }
            Format::Perf => return perf::import(self, &input, out),
            Format::Pprof => return pprof::import(self, &input, out),
        };
        Err(Error::Unreadable(refusal.into()))
    }
}
