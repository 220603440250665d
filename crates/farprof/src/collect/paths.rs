//! Picks a result's name, and finds its files again. An existing file is never overwritten.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use farprof_wire::hpc::rank_and_size;
use farprof_wire::{Analysis, FILE_HEADER_BYTES, Record, SealedChunk};

const EXTENSION: &str = ".farprof";
/// The results of a rotation are numbered with at least this many.
pub const PART_DIGITS: usize = 6;

fn number_in(variable: &str) -> Option<u32> {
    std::env::var(variable).ok()?.parse().ok()
}

/// This process's rank, when an MPI launcher started it.
pub fn mpi_rank() -> Option<u32> {
    Some(rank_and_size(number_in)?.0)
}

/// How many ranks this process's job has, if its launcher says.
pub fn mpi_size() -> Option<u32> {
    rank_and_size(number_in)?.1
}

/// A file name of the form `STEM[.rankRANK][-PART].farprof`, where a part is one of a rotation.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Name {
    stem: String,
    rank: Option<u32>,
    part: Option<u64>,
}

impl Name {
    fn of(path: &Path) -> Option<Self> {
        let is_number =
            |text: &str, least| text.len() >= least && text.bytes().all(|byte| byte.is_ascii_digit());
        let name = path.file_name()?.to_string_lossy();
        let mut stem = name.strip_suffix(EXTENSION)?;
        let (mut rank, mut part) = (None, None);
        if let Some((before, digits)) = stem.rsplit_once('-').filter(|split| is_number(split.1, PART_DIGITS))
        {
            (stem, part) = (before, digits.parse().ok());
        }
        if let Some((before, digits)) = stem.rsplit_once(".rank").filter(|split| is_number(split.1, 1)) {
            (stem, rank) = (before, digits.parse().ok());
        }
        Some(Self { stem: stem.to_owned(), rank, part })
    }

    /// The results in a directory, in order of name, rank and part.
    fn all_in(directory: &Path) -> Vec<(Self, PathBuf)> {
        let entries = Path::new(".").join(directory).read_dir().into_iter().flatten().flatten();
        let paths = entries.map(|entry| directory.join(entry.file_name()));
        let mut named: Vec<_> = paths.filter_map(|path| Some((Self::of(&path)?, path))).collect();
        named.sort();
        named
    }

    fn beside(path: &Path) -> Vec<(Self, PathBuf)> {
        Self::all_in(path.parent().unwrap_or(Path::new("")))
    }
}

/// The files that `collect --result PATH` wrote: that one, or else one for each rank or part.
pub fn files_named(path: &Path) -> Vec<PathBuf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let stem = name.strip_suffix(EXTENSION).unwrap_or(&name);
    let mut files = Vec::new();
    if !path.exists() {
        for (known, file) in Name::beside(path) {
            let has_rank = known.rank.is_some_and(|rank| stem == format!("{}.rank{rank}", known.stem));
            if known.stem == stem && known.rank.is_some()
                || known.part.is_some() && (known.stem == stem || has_rank)
            {
                files.push(file);
            }
        }
    }
    if files.is_empty() { vec![path.to_owned()] } else { files }
}

/// A result, with those that the other ranks of its job wrote.
pub fn with_other_ranks(path: &Path) -> Vec<PathBuf> {
    let Some(own) = Name::of(path).filter(|own| own.rank.is_some()) else { return vec![path.to_owned()] };
    let is_same_job =
        |other: &Name| other.rank.is_some() && (&other.stem, other.part) == (&own.stem, own.part);
    Name::beside(path).into_iter().filter(|other| is_same_job(&other.0)).map(|other| other.1).collect()
}

/// Whether a rank's result says that its job had another size than ours. One that is still empty does not.
fn is_of_other_job(path: &Path) -> bool {
    let first_records = || {
        let mut file = File::open(path).ok()?;
        file.seek(SeekFrom::Start(FILE_HEADER_BYTES as u64)).ok()?;
        farprof_session::records_of(&SealedChunk::read(file).ok()??.parse().ok()?).ok()
    };
    let (Some(ours), Some(records)) = (mpi_size(), first_records()) else { return false };
    !records.contains(&Record::Ranks(ours))
}

/// Whether a directory holds only what the other ranks of this job have written.
pub fn is_of_this_job(directory: &Path, rank: u32) -> bool {
    let is_ours = |(name, path): &(Name, PathBuf)| {
        name.rank.is_some_and(|other| other != rank) && !is_of_other_job(path)
    };
    directory.is_dir() && Name::all_in(directory).iter().all(is_ours)
}

/// `path` with `tag` before its extension.
pub fn tagged(path: &Path, tag: &str) -> PathBuf {
    let ours = path.extension().is_some_and(|extension| *extension == EXTENSION[1..]);
    let mut name = if ours { path.with_extension("") } else { path.to_owned() }.into_os_string();
    if ours || !tag.is_empty() {
        name.push(format!("{tag}{EXTENSION}"));
    }
    name.into()
}

/// Calls `create` with names until one is new. `given` is the user's `--result`.
pub fn create<T>(
    given: Option<&Path>,
    analysis: Analysis,
    rank: Option<u32>,
    mut create: impl FnMut(&Path) -> io::Result<T>,
) -> Result<T> {
    let tag = rank.map(|rank| format!(".rank{rank}")).unwrap_or_default();
    let directory = given.unwrap_or(Path::new(""));
    if directory.to_string_lossy().ends_with(std::path::is_separator) {
        std::fs::create_dir_all(directory).map_err(|error| cannot_write(directory, &error))?;
    }
    if let Some(file) = given.filter(|path| !path.is_dir()) {
        let path = tagged(file, &tag);
        return create(&path).map_err(|error| cannot_write(&path, &error));
    }
    let code = match analysis {
        Analysis::Hotspots => "hs",
        Analysis::MemoryConsumption => "mc",
        Analysis::Threading => "tr",
        Analysis::HwEvents => "hw",
        Analysis::Latency => "la",
        Analysis::PerformanceSnapshot => "ps",
        Analysis::HpcPerformance => "hpc",
        Analysis::UarchExploration => "ue",
        Analysis::Io => "io",
        Analysis::SystemOverview => "so",
        Analysis::GpuOffload => "go",
        Analysis::MemoryAccess => "macc",
    };
    let numbered = |number| directory.join(format!("r{number:03}{code}{tag}{EXTENSION}"));
    first_free(next_number(directory, rank), numbered, &mut create)
}

/// For a caller of [`create`] that makes the file later.
pub fn unless_taken(path: &Path) -> io::Result<PathBuf> {
    match path.symlink_metadata() {
        Ok(_) => Err(ErrorKind::AlreadyExists.into()),
        Err(_) => Ok(path.to_owned()),
    }
}

/// Calls `create` with the first name, counting from `first`, that is not taken.
pub fn first_free<T>(
    first: u64,
    name: impl Fn(u64) -> PathBuf,
    mut create: impl FnMut(&Path) -> io::Result<T>,
) -> Result<T> {
    let mut number = first;
    loop {
        match create(&name(number)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            created => return created.map_err(|error| cannot_write(&name(number), &error)),
        }
    }
}

/// The ranks of one job start together and must agree, so each ignores the others' results.
fn next_number(directory: &Path, rank: Option<u32>) -> u64 {
    let number_of = |name: &Name| {
        name.stem.strip_prefix('r')?.split(|digit: char| !digit.is_ascii_digit()).next()?.parse::<u32>().ok()
    };
    let results = Name::all_in(directory);
    let mut numbered: Vec<_> =
        results.iter().filter_map(|(name, path)| Some((number_of(name)?, name, path))).collect();
    // From the highest down, so that few files are read.
    numbered.sort_by_key(|result| std::cmp::Reverse(result.0));
    let is_earlier = |name: &Name, path| {
        rank.is_none() || name.rank.is_none() || name.rank == rank || is_of_other_job(path)
    };
    let highest = numbered.into_iter().find(|(_, name, path)| is_earlier(name, path));
    highest.map_or(0, |(number, ..)| u64::from(number) + 1)
}

pub fn cannot_write(path: &Path, error: &io::Error) -> anyhow::Error {
    let path = path.display();
    match error.kind() {
        ErrorKind::AlreadyExists => anyhow!(
            "{path} already exists, and farprof never overwrites a result\nRemove it, or give another --result."
        ),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
            anyhow!(
                "cannot write {path}: the disk is full: {error}\nFree some space, or give a --result on another disk."
            )
        }
        ErrorKind::NotFound => {
            anyhow!("cannot write {path}: its directory does not exist\nCreate it, or give another --result.")
        }
        _ => anyhow!("cannot write {path}: {error}\nGive a --result in a directory that you can write to."),
    }
}
