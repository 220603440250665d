//! Finds and opens the results that a command names.

use std::collections::HashSet;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Args;
use farprof_profile::Profile;
use farprof_wire::{FILE_HEADER_BYTES, FormatError};

use super::{failure, leak};
use crate::collect::paths::{files_named, with_other_ranks};
use crate::terminal;

#[derive(Args, Clone, Default)]
pub struct ResultOptions {
    /// A result, or a directory whose newest result is meant. Several are read as one [default: the newest here]
    #[arg(short, long = "result", value_name = "RESULT")]
    pub results: Vec<PathBuf>,
}

impl ResultOptions {
    /// The files of each result that was named. A file is given once, however often it was named.
    pub fn groups(&self) -> anyhow::Result<Vec<Vec<PathBuf>>> {
        let here = [PathBuf::new()];
        let named = if self.results.is_empty() { &here[..] } else { &self.results };
        let (mut groups, mut seen) = (Vec::new(), HashSet::new());
        for path in named {
            let mut files = find_result(path)?;
            files.retain(|file| seen.insert(file.canonicalize().unwrap_or_else(|_| file.clone())));
            groups.extend((!files.is_empty()).then_some(files));
        }
        Ok(groups)
    }

    pub fn paths(&self) -> anyhow::Result<Vec<PathBuf>> {
        Ok(self.groups()?.concat())
    }

    /// Opens them for the rest of the process's life.
    pub fn open(&self) -> anyhow::Result<&'static Profile> {
        Ok(leak(Profile::open(&self.paths()?).map_err(failure)?))
    }
}

/// Says on stderr if a profile is not the whole recording.
pub fn warn(profile: &Profile) {
    profile.warnings().iter().for_each(|warning| terminal::say(format_args!("warning: {warning}")));
}

/// The files of the result that `path` names. For a directory, that is its newest result, and the
/// empty path is the current one.
fn find_result(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let is_here = path.as_os_str().is_empty();
    if !is_here && !path.is_dir() {
        return Ok(files_named(path));
    }
    let newest = results_in(path)?.next().with_context(|| {
        let place = if is_here { "this directory".into() } else { path.to_string_lossy() };
        format!(
            "there is no result in {place}\nName one with -r, or make one with `farprof collect -- PROGRAM`."
        )
    })?;
    Ok(with_other_ranks(&newest))
}

/// The runs that `path` names, each with its files: every result in a directory, or else one.
pub fn runs_in(path: &Path) -> anyhow::Result<Vec<Vec<PathBuf>>> {
    if !path.is_dir() {
        return Ok(vec![files_named(path)]);
    }
    let mut runs = Vec::<Vec<PathBuf>>::new();
    for file in results_in(path)? {
        if !runs.iter().any(|run| run.contains(&file)) {
            runs.push(with_other_ranks(&file));
        }
    }
    Ok(runs)
}

/// The results in a directory, whatever they are called, newest first.
fn results_in(directory: &Path) -> anyhow::Result<impl Iterator<Item = PathBuf>> {
    let entries = Path::new(".").join(directory).read_dir();
    let entries = entries.with_context(|| format!("cannot list {}", directory.join(".").display()))?;
    let visible = entries.flatten().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    // VTune's spelling puts each result in a directory of its own.
    let with_inner = visible.flat_map(|entry| {
        let path = directory.join(entry.file_name());
        let inner =
            entry.file_name().to_str().is_some_and(crate::vtune::is_result_name).then(|| path.read_dir());
        inner.into_iter().flatten().flatten().flatten().map(|inner| inner.path()).chain([path])
    });
    let mut files: Vec<_> = with_inner
        .filter_map(|path| {
            let metadata = path.metadata().ok().filter(|metadata| metadata.is_file())?;
            Some((metadata.modified().ok()?, path))
        })
        .collect();
    files.sort();
    let newest_first = files.into_iter().rev().map(|file| file.1);
    Ok(newest_first.filter(|file| file.extension().is_some_and(|end| end == "farprof") || is_result(file)))
}

/// Whether a regular file starts as a result of any version does.
pub fn is_result(path: &Path) -> bool {
    let mut header = [0; FILE_HEADER_BYTES];
    std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut header)).is_ok()
        && !matches!(farprof_wire::chunks(&header), Err(FormatError::NotAResult))
}
