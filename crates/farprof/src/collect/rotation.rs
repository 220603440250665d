//! Continuous profiling: deals a run's segments out to a series of whole results.
//!
//! Invariant: each segment is in exactly one result, so the series has no gap and no overlap.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;
use farprof_session::{ResultFile, records_of, segment_start};
use farprof_wire::session::Keep;
use farprof_wire::{Chunk, Note, RUN_SEGMENT, Record};

use super::options::Options;
use super::paths::{PART_DIGITS, cannot_write, tagged};
use crate::terminal::say;

/// Names follow their samples, so a result stays open this long after its last segment.
const NAMING_GRACE: Duration = Duration::from_secs(3);
/// How many results back a source's late names still find their place.
const REMEMBERED_PARTS: usize = 64;
/// Bounds what a target can make us hold, and repeat in every result.
const MAX_LASTING_RECORDS: usize = 256;

#[derive(Default, Clone)]
struct Source {
    /// What every result must say about this source.
    lasting: Vec<Record>,
    /// The first segment of each of its latest parts, with that part's number.
    parts: VecDeque<(u32, u64)>,
    /// The number of its first part, once it has begun.
    first_part: Option<u64>,
    ended: bool,
}

impl Source {
    fn part_of(&self, segment: u32) -> u64 {
        self.parts.iter().rfind(|(first, _)| *first <= segment).map_or(0, |(_, number)| *number)
    }

    fn current_part(&self) -> u64 {
        self.part_of(u32::MAX)
    }
}

struct Part {
    file: ResultFile,
    /// When a source last moved on from it.
    left: Instant,
}

pub struct Rotation {
    pub base: PathBuf,
    period: Duration,
    open: BTreeMap<u64, Part>,
    sources: Vec<Source>,
    /// Finishing a result may ask a server for names, which must not hold up the links.
    finished: Sender<(PathBuf, bool)>,
    finisher: JoinHandle<()>,
}

fn part_path(base: &Path, number: u64) -> PathBuf {
    tagged(base, &format!("-{number:0PART_DIGITS$}"))
}

fn open_part(base: &Path, number: u64) -> io::Result<Part> {
    Ok(Part { file: ResultFile::create(&part_path(base, number), Keep::default())?, left: Instant::now() })
}

impl Rotation {
    pub fn create(base: &Path, period: Duration, options: &Options, sources: usize) -> io::Result<Self> {
        // An earlier series of this name may have dropped its first results.
        let prefix = tagged(base, "-")
            .with_extension("")
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .into_owned();
        let of_series =
            |name: &str| name.strip_prefix(&prefix)?.strip_suffix(".farprof")?.parse::<u64>().ok();
        let mut neighbours = std::fs::read_dir(base.with_file_name("."))?.flatten();
        if neighbours.any(|entry| of_series(&entry.file_name().to_string_lossy()).is_some()) {
            return Err(io::ErrorKind::AlreadyExists.into());
        }
        let (finished, results) = channel();
        let options = options.clone();
        Ok(Self {
            base: base.to_owned(),
            period,
            open: BTreeMap::from([(0, open_part(base, 0)?)]),
            // A lone target waits for no others, so nobody says when it begins.
            sources: vec![Source { first_part: (sources == 1).then_some(0), ..Source::default() }; sources],
            finished,
            finisher: thread::spawn(move || finish_each(results, period, &options)),
        })
    }

    /// A late source starts in the result that covers most of its first period.
    pub fn source_began(&mut self, source: u16, late: Duration) -> Result<()> {
        let oldest = self.open.first_key_value().map_or(0, |(number, _)| *number);
        let number = (late.div_duration_f64(self.period).round() as u64).clamp(oldest, self.newest() + 1);
        self.sources[usize::from(source)].first_part = Some(number);
        let entered = if number > 0 { self.enter(source, RUN_SEGMENT, number) } else { Ok(()) };
        entered.map_err(|error| cannot_write(&part_path(&self.base, number), &error))
    }

    fn newest(&self) -> u64 {
        self.open.last_key_value().map_or(0, |(number, _)| *number)
    }

    /// Moves a source on to part `number`, from `segment` on.
    fn enter(&mut self, id: u16, segment: u32, number: u64) -> io::Result<()> {
        if number > self.newest() {
            self.open.insert(number, open_part(&self.base, number)?);
        }
        let source = &mut self.sources[usize::from(id)];
        source.parts.push_back((segment, number));
        source.parts.drain(..source.parts.len().saturating_sub(REMEMBERED_PARTS));
        self.open.get_mut(&number).map_or(Ok(()), |part| part.file.append_records(id, &source.lasting))
    }

    pub fn source_ended(&mut self, source: u16) {
        self.sources[usize::from(source)].ended = true;
    }

    pub fn append(&mut self, chunk: &Chunk) -> Result<()> {
        let appended = self.deal(chunk);
        let number = self.sources[usize::from(chunk.source)].current_part();
        appended.map_err(|error| cannot_write(&part_path(&self.base, number), &error))
    }

    fn deal(&mut self, chunk: &Chunk) -> io::Result<()> {
        let source = &mut self.sources[usize::from(chunk.source)];
        let current = source.current_part();
        let mut number = current;
        if chunk.segment == RUN_SEGMENT {
            for record in records_of(chunk)? {
                match record {
                    Record::Paused { .. } => {
                        source.lasting.retain(|old| !matches!(old, Record::Paused { .. }))
                    }
                    Record::Run(_)
                    | Record::Ranks(_)
                    | Record::Machine(_)
                    | Record::TopDown(_)
                    | Record::Started { .. }
                    | Record::Method(_)
                    | Record::Note(_) => {}
                    _ => continue,
                }
                source.lasting.extend((source.lasting.len() < MAX_LASTING_RECORDS).then_some(record));
            }
        } else if let Some(start) = segment_start(chunk)? {
            // A segment that a full table started early stays in the current result.
            let periods =
                (Duration::from_nanos(start) + self.period / 100).as_nanos() / self.period.as_nanos();
            let due = periods + u128::from(source.first_part.unwrap_or(0));
            // A target's clock cannot hurry the series along, and so push out the others' results.
            if due > u128::from(current) && (current < self.newest() || self.open.len() < REMEMBERED_PARTS) {
                number += 1;
                if let Some(part) = self.open.get_mut(&current) {
                    part.file.append_records(chunk.source, &[Record::End { time: start }])?;
                    part.left = Instant::now();
                }
                self.enter(chunk.source, chunk.segment, number)?;
            }
        } else {
            number = source.part_of(chunk.segment);
        }
        match self.open.get_mut(&number) {
            Some(part) => part.file.append(chunk),
            // Windows does not lock a handle that may only append.
            None => {
                match std::fs::File::options().read(true).append(true).open(part_path(&self.base, number)) {
                    Ok(mut file) => file.lock().and_then(|()| file.write_all(chunk.bytes())),
                    // It is no longer kept.
                    Err(_) => Ok(()),
                }
            }
        }
    }

    /// Closes the results that every source has left. Says when the next one is due.
    pub fn close_finished(&mut self) -> Option<Instant> {
        while self.open.len() > 1 {
            let oldest = self.open.first_entry()?;
            let mut recording =
                self.sources.iter().filter(|source| source.first_part.is_some() && !source.ended);
            if recording.any(|source| source.current_part() <= *oldest.key()) {
                break;
            }
            let due = oldest.get().left + NAMING_GRACE;
            if due > Instant::now() {
                return Some(due);
            }
            let (number, part) = oldest.remove_entry();
            self.close(number, part, false);
        }
        None
    }

    fn close(&self, number: u64, mut part: Part, is_last: bool) {
        // The first result lists every target.
        for (id, source) in (0..).zip(&self.sources).filter(|_| number == 0) {
            if source.first_part.map_or(!source.ended, |first| first > 0) {
                // A disk that is full stops the collection with the next samples.
                let _ = part.file.append_records(id, &[Record::Note(Note::not_started())]);
            }
        }
        let path = part.file.path().to_owned();
        drop(part);
        let _ = self.finished.send((path, is_last));
    }

    /// Gives the newest result, which the caller finishes.
    pub fn finish(mut self) -> PathBuf {
        let newest = self.newest();
        for (number, part) in std::mem::take(&mut self.open) {
            self.close(number, part, number == newest);
        }
        drop(self.finished);
        let _ = self.finisher.join();
        part_path(&self.base, newest)
    }
}

/// Takes each result with whether it is the last, and removes those of this run that are over a limit.
fn finish_each(results: impl IntoIterator<Item = (PathBuf, bool)>, period: Duration, options: &Options) {
    let limits = &options.long_run;
    // The last result is shorter than a period.
    let for_time = limits.keep_last.map(|last| last.div_duration_f64(period).ceil() as usize + 1);
    let most =
        for_time.into_iter().chain(limits.keep.map(|count| count as usize)).min().unwrap_or(usize::MAX);
    let (mut kept, mut kept_bytes) = (VecDeque::new(), 0);
    for (path, last) in results {
        if !last {
            super::complete(&path, options);
            if !options.quiet {
                say(format_args!("wrote {}", path.display()));
            }
        }
        let bytes = path.metadata().map_or(0, |file| file.len());
        kept_bytes += bytes;
        kept.push_back((path, bytes));
        while kept.len() > most || kept.len() > 1 && limits.max_size.is_some_and(|limit| kept_bytes > limit) {
            if let Some((oldest, bytes)) = kept.pop_front() {
                kept_bytes -= bytes;
                let _ = std::fs::remove_file(oldest);
            }
        }
    }
}
