//! Picks a result's name. An existing file is never overwritten.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow};
use farprof_wire::Analysis;

const EXTENSION: &str = ".farprof";

/// This process's rank, when an MPI launcher started it.
pub fn mpi_rank() -> Option<u32> {
    let number = |name| std::env::var(name).ok()?.parse::<u32>().ok();
    let ranks = ["OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID"];
    // Slurm also sets its rank in a batch script, which is no parallel job.
    let slurm = || number("SLURM_PROCID").filter(|_| number("SLURM_STEP_NUM_TASKS") > Some(1));
    ranks.into_iter().find_map(number).or_else(slurm)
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
    let rank = rank.map(|rank| format!(".rank{rank}")).unwrap_or_default();
    let directory = given.unwrap_or(Path::new(""));
    if directory.to_string_lossy().ends_with(std::path::is_separator) {
        std::fs::create_dir_all(directory).map_err(|error| cannot_write(directory, &error))?;
    }
    if let Some(file) = given.filter(|path| !path.is_dir()) {
        let path = tagged(file, &rank);
        return create(&path).map_err(|error| cannot_write(&path, &error));
    }
    let code = match analysis {
        Analysis::Hotspots => "hs",
        Analysis::MemoryConsumption => "mc",
        Analysis::Threading => "tr",
        Analysis::HwEvents => "hw",
        Analysis::PerformanceSnapshot => "ps",
    };
    let numbered = |number| directory.join(format!("r{number:03}{code}{rank}{EXTENSION}"));
    first_free(next_number(directory, &rank), numbered, &mut create)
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
fn next_number(directory: &Path, rank: &str) -> u64 {
    let number = |entry: std::fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let stem = name.strip_prefix('r')?.strip_suffix(EXTENSION)?;
        let others = !rank.is_empty() && stem.contains(".rank") && !stem.ends_with(rank);
        stem.split(|digit: char| !digit.is_ascii_digit()).next()?.parse::<u32>().ok().filter(|_| !others)
    };
    let entries = std::fs::read_dir(directory.join(".")).into_iter().flatten().flatten();
    entries.filter_map(number).max().map_or(0, |highest| u64::from(highest) + 1)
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
