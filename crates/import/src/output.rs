//! Writes the result's header, its records about the whole run, and its chunks.

use std::io::{self, Write};
use std::time::UNIX_EPOCH;

use farprof_wire::{Doubt, Method, Note, RUN_SEGMENT, Record, SealedChunk, file_header};

use crate::{Import, Imported, Result};

pub struct Output<'a> {
    out: &'a mut dyn Write,
    records: Vec<Record>,
    is_cut: bool,
}

impl<'a> Output<'a> {
    /// `host` is the one that the input names.
    pub fn start(import: &Import, host: &str, out: &'a mut dyn Write) -> io::Result<Self> {
        out.write_all(&file_header())?;
        let mut run = import.run.clone();
        if run.host.is_empty() {
            run.host = if host.is_empty() { run.subject.clone() } else { host.to_owned() };
        }
        let started = import.started.and_then(|started| started.duration_since(UNIX_EPOCH).ok());
        let started = started.map(|since| Record::Started { unix_ns: since.as_nanos() as u64 });
        let mut output = Self { out, records: import.records.clone(), is_cut: false };
        output.write([Record::seal(
            RUN_SEGMENT,
            &Vec::from_iter([Record::Run(run)].into_iter().chain(started)),
        )])?;
        Ok(output)
    }

    pub fn write(&mut self, chunks: impl IntoIterator<Item = SealedChunk>) -> io::Result<()> {
        chunks.into_iter().try_for_each(|chunk| self.out.write_all(&chunk.0))
    }

    pub fn record(&mut self, record: Record) {
        self.records.push(record);
    }

    pub fn explain(&mut self, text: impl Into<String>) {
        self.record(Record::Note(Note { doubt: Doubt::Nothing, text: text.into() }));
    }

    pub fn warn(&mut self, text: impl Into<String>) {
        self.record(Record::Note(Note { doubt: Doubt::Totals, text: text.into() }));
    }

    /// The result then has no end, so every reader says that it is not whole.
    pub fn cut_off(&mut self, place: &str) {
        self.is_cut = true;
        self.warn(format!("The imported file is cut off or damaged {place}. What came before was read."));
    }

    pub fn finish(mut self, method: Method, end: u64) -> Result<Imported> {
        let warnings = self.records.iter().filter_map(|record| match record {
            Record::Note(note) if note.limits_trust() => Some(note.text.clone()),
            _ => None,
        });
        let warnings = warnings.collect();
        self.records.push(Record::Method(method));
        self.records.extend((!self.is_cut).then_some(Record::End { time: end }));
        self.write([Record::seal(RUN_SEGMENT, &self.records)])?;
        Ok(Imported { warnings })
    }
}
