//! A result that grows as chunks arrive, and can keep only its newest segments.
//!
//! Invariant: between calls the file is a valid result, even after a failed write.

use std::collections::{BTreeMap, VecDeque};
use std::fs::{File, OpenOptions};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use farprof_log::Logged;
use farprof_wire::session::Keep;
use farprof_wire::{
    Chunk, ChunkKind, Decoded, Doubt, FILE_HEADER_BYTES, FormatError, Note, RUN_SEGMENT, Record, SealedChunk,
    SegmentDecoder, file_header,
};

/// How long a snapshot waits for the samples and names of the moment when it was asked for.
pub const SNAPSHOT_DELAY: Duration = Duration::from_millis(1800);
/// A snapshot leaves out samples newer than this, since their names may not have come yet.
const NAMING_LAG: Duration = Duration::from_millis(600);

pub fn invalid(error: FormatError) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error)
}

/// The records in `chunk`. Other kinds of chunk have none.
pub fn records_of(chunk: &Chunk) -> io::Result<Vec<Record>> {
    let decoded = (chunk.kind == ChunkKind::Records).then(|| SegmentDecoder::default().decode(chunk));
    match decoded.transpose().map_err(invalid)? {
        Some(Decoded::Records(records)) => Ok(records),
        _ => Ok(Vec::new()),
    }
}

/// When the segment that `chunk` opens began.
pub fn segment_start(chunk: &Chunk) -> io::Result<Option<u64>> {
    Ok(records_of(chunk)?.into_iter().find_map(|record| match record {
        Record::SegmentStart { time } => Some(time),
        _ => None,
    }))
}

/// A chunk of the run segment of `source`.
pub fn run_chunk(source: u16, records: &[Record]) -> io::Result<SealedChunk> {
    Record::seal(RUN_SEGMENT, records).parse().and_then(|chunk| chunk.with_source(source)).map_err(invalid)
}

/// Readers take a lock to mean that the result is still being written. Not every file system has
/// locks, and on Windows one would keep readers out.
fn mark_as_growing(file: &File) {
    if cfg!(unix) {
        file.lock().ok_or_log("lock the result");
    }
}

struct Segment {
    number: u32,
    start: u64,
    bytes: u64,
}

/// The segments of one source that are kept, oldest first.
struct Kept {
    segments: VecDeque<Segment>,
    newest_arrived: Instant,
    dropped_any: bool,
}

impl Kept {
    /// The time on the source's clock, erring on the early side.
    fn now(&self) -> u64 {
        let start = self.segments.back().map_or(0, |newest| newest.start);
        start.saturating_add(self.newest_arrived.elapsed().as_nanos() as u64)
    }
}

pub struct ResultFile {
    path: PathBuf,
    file: File,
    length: u64,
    /// How much of `length` belongs to dropped segments.
    dropped_bytes: u64,
    keep: Keep,
    sources: BTreeMap<u16, Kept>,
    /// When a snapshot was last asked for, and the chunks of samples since then with their arrival.
    awaited_snapshot: Option<(Instant, Vec<(Instant, SealedChunk)>)>,
}

impl ResultFile {
    /// Makes a result that only its owner can read. It fails if `path` exists.
    pub fn create(path: &Path, keep: Keep) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let file = options.write(true).create_new(true).open(path)?;
        mark_as_growing(&file);
        let sources = BTreeMap::new();
        let mut result = Self {
            path: path.to_owned(),
            file,
            length: 0,
            dropped_bytes: 0,
            keep,
            sources,
            awaited_snapshot: None,
        };
        result.write(&file_header()).inspect_err(|_| drop(std::fs::remove_file(path)))?;
        Ok(result)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The size that it would have if it were finished now.
    pub fn kept_bytes(&self) -> u64 {
        self.length - self.dropped_bytes
    }

    /// Makes sure that all of it is on the disk.
    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    pub fn append_records(&mut self, source: u16, records: &[Record]) -> io::Result<()> {
        self.write(&run_chunk(source, records)?.0)
    }

    pub fn append(&mut self, chunk: &Chunk) -> io::Result<()> {
        self.awaited_snapshot.take_if(|(asked, _)| asked.elapsed() > 2 * SNAPSHOT_DELAY);
        if let (Some((_, recent)), ChunkKind::Samples) = (&mut self.awaited_snapshot, chunk.kind) {
            recent.retain(|(arrived, _)| arrived.elapsed() < NAMING_LAG);
            recent.push((Instant::now(), SealedChunk(chunk.bytes().to_vec())));
        }
        if self.keep == Keep::default() || chunk.segment == RUN_SEGMENT {
            return self.write(chunk.bytes());
        }
        if !self.is_kept(chunk) {
            return Ok(());
        }
        self.write(chunk.bytes())?;
        let empty = || Kept { segments: VecDeque::new(), newest_arrived: Instant::now(), dropped_any: false };
        let kept = self.sources.entry(chunk.source).or_insert_with(empty);
        if kept.segments.back().is_none_or(|newest| newest.number < chunk.segment) {
            let start = segment_start(chunk)?.unwrap_or_else(|| kept.now());
            kept.segments.push_back(Segment { number: chunk.segment, start, bytes: 0 });
            kept.newest_arrived = Instant::now();
        }
        if let Some(segment) = kept.segments.iter_mut().rfind(|segment| segment.number <= chunk.segment) {
            segment.bytes += chunk.bytes().len() as u64;
        }
        self.drop_old_segments(chunk.source)?;
        // Rewriting costs at most twice what was appended since the last time.
        if self.dropped_bytes > self.kept_bytes() / 2 { self.remove_dropped() } else { Ok(()) }
    }

    /// Call this [`SNAPSHOT_DELAY`] before [`Self::snapshot`]. Until then nothing ages out.
    pub fn expect_snapshot(&mut self) {
        self.awaited_snapshot.get_or_insert_with(|| (Instant::now(), Vec::new())).0 = Instant::now();
    }

    /// Writes what is kept to a new result. `running` gives the time now on each source that has not ended.
    pub fn snapshot(&self, path: &Path, running: &[(u16, u64)]) -> io::Result<()> {
        let recent = self.awaited_snapshot.iter().flat_map(|(_, recent)| recent);
        let of_running = |chunk: &SealedChunk| {
            chunk.parse().is_ok_and(|chunk| running.iter().any(|(source, _)| *source == chunk.source))
        };
        let unnamed = recent.filter(|(arrived, chunk)| arrived.elapsed() < NAMING_LAG && of_running(chunk));
        let mut copy = self.copy_beside(path, &unnamed.map(|(_, chunk)| chunk).collect::<Vec<_>>())?;
        for &(source, now) in running {
            let time = now.saturating_sub(NAMING_LAG.as_nanos() as u64);
            copy.write_all(&run_chunk(source, &[Record::End { time }])?.0)?;
        }
        copy.persist_noclobber(path)?;
        Ok(())
    }

    /// Takes the dropped segments out of the file.
    pub fn remove_dropped(&mut self) -> io::Result<()> {
        if self.dropped_bytes == 0 {
            return Ok(());
        }
        let (copy, copy_path) = self.copy_beside(&self.path, &[])?.into_parts();
        mark_as_growing(&copy);
        // Windows cannot replace a file that is open. Elsewhere it stays open, to keep its lock.
        let old = Some(std::mem::replace(&mut self.file, copy)).filter(|_| cfg!(unix));
        if let Err(failure) = copy_path.persist(&self.path) {
            self.file = old.map_or_else(|| OpenOptions::new().write(true).open(&self.path), Ok)?;
            self.file.seek(SeekFrom::Start(self.length))?;
            // There a reader keeps it from being replaced too, so the dropped segments stay for now.
            let is_being_read = cfg!(windows) && failure.error.kind() == io::ErrorKind::PermissionDenied;
            return if is_being_read { Ok(()) } else { Err(failure.error) };
        }
        self.length = self.file.stream_position()?;
        self.dropped_bytes = 0;
        Ok(())
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        if let Err(error) = self.file.write_all(bytes) {
            self.file.set_len(self.length)?;
            self.file.seek(SeekFrom::Start(self.length))?;
            return Err(error);
        }
        self.length += bytes.len() as u64;
        Ok(())
    }

    fn is_kept(&self, chunk: &Chunk) -> bool {
        let oldest = self.sources.get(&chunk.source).and_then(|kept| kept.segments.front());
        chunk.segment == RUN_SEGMENT || oldest.is_none_or(|oldest| chunk.segment >= oldest.number)
    }

    /// Only a source that still sends loses segments, so a lost target keeps its last minutes.
    fn drop_old_segments(&mut self, source: u16) -> io::Result<()> {
        loop {
            let too_large = self.keep.bytes.is_some_and(|limit| self.kept_bytes() > limit);
            let Some(kept) = self.sources.get_mut(&source) else { return Ok(()) };
            let Some(next) = kept.segments.get(1) else { return Ok(()) };
            let age = u128::from(kept.now().saturating_sub(next.start));
            let too_old = self.keep.last.is_some_and(|last| age >= last.as_nanos());
            if !too_large && (!too_old || self.awaited_snapshot.is_some()) {
                return Ok(());
            }
            self.dropped_bytes += kept.segments.pop_front().map_or(0, |oldest| oldest.bytes);
            if !std::mem::replace(&mut kept.dropped_any, true) {
                let option = if too_large { "--max-size" } else { "--keep-last" };
                let text = format!("Only the end of the run is here: {option} dropped its start.");
                self.append_records(source, &[Record::Note(Note { doubt: Doubt::Nothing, text })])?;
            }
        }
    }

    /// What is kept, in a temporary file that can be renamed to `path`.
    fn copy_beside(&self, path: &Path, left_out: &[&SealedChunk]) -> io::Result<tempfile::NamedTempFile> {
        let directory = path.parent().unwrap_or(Path::new(""));
        let mut copy = tempfile::Builder::new().prefix(".farprof-").tempfile_in(directory)?;
        let mut from = BufReader::new(File::open(&self.path)?.take(self.length));
        let mut to = BufWriter::new(&mut copy);
        io::copy(&mut from.by_ref().take(FILE_HEADER_BYTES as u64), &mut to)?;
        while let Some(chunk) = SealedChunk::read(&mut from)? {
            if self.is_kept(&chunk.parse().map_err(invalid)?) && !left_out.contains(&&chunk) {
                to.write_all(&chunk.0)?;
            }
        }
        to.into_inner()?;
        Ok(copy)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: u64 = 3_600_000_000_000;

    fn add(result: &mut ResultFile, source: u16, segment: u32) {
        let chunk = Record::seal(segment, &[Record::SegmentStart { time: u64::from(segment - 1) * HOUR }]);
        let chunk = chunk.parse().unwrap().with_source(source).unwrap();
        result.append(&chunk.parse().unwrap()).unwrap();
    }

    fn segments(path: &Path, source: u16) -> Vec<u32> {
        let bytes = std::fs::read(path).unwrap();
        let chunks = farprof_wire::chunks(&bytes).unwrap().map(Result::unwrap);
        let mut numbers: Vec<_> =
            chunks.filter(|chunk| chunk.source == source).map(|chunk| chunk.segment).collect();
        numbers.sort();
        numbers.dedup();
        numbers
    }

    #[test]
    fn keeps_the_run_segment_and_each_sources_last_hours() {
        let directory = tempfile::tempdir().unwrap();
        let (path, copy) = (directory.path().join("a"), directory.path().join("b"));
        let keep = Keep { last: Some(Duration::from_nanos(2 * HOUR)), bytes: None };
        let mut result = ResultFile::create(&path, keep).unwrap();
        add(&mut result, 1, 1);
        (1..=50).chain([3, 49]).for_each(|segment| add(&mut result, 0, segment));
        assert!(segments(&path, 0).len() < 12);
        result.snapshot(&copy, &[]).unwrap();
        result.remove_dropped().unwrap();
        for path in [&path, &copy] {
            assert_eq!(segments(path, 0), [RUN_SEGMENT, 48, 49, 50]);
            assert_eq!(segments(path, 1), [1]);
        }
        assert!(result.snapshot(&copy, &[]).is_err() && ResultFile::create(&copy, keep).is_err());
        assert_eq!(std::fs::read_dir(directory.path()).unwrap().count(), 2);
    }

    #[test]
    fn stays_within_its_size() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("a");
        let mut result = ResultFile::create(&path, Keep { last: None, bytes: Some(1000) }).unwrap();
        for segment in 1..500 {
            add(&mut result, 0, segment);
            assert!(result.kept_bytes() <= 1000 && path.metadata().unwrap().len() <= 1500);
        }
        assert_eq!(segments(&path, 0).last(), Some(&499));
    }
}
