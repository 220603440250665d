//! Finds and opens the results that a command names.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Context;
use clap::Args;
use farprof_profile::Profile;
use farprof_wire::{FILE_HEADER_BYTES, FormatError};

use super::{failure, leak};
use crate::terminal;

#[derive(Args, Clone, Default)]
pub struct ResultOptions {
    /// A result, or a directory whose newest result is meant. Several are read as one [default: the newest here]
    #[arg(short, long = "result", value_name = "RESULT")]
    pub results: Vec<PathBuf>,
}

impl ResultOptions {
    /// Each file once, however often it was named.
    pub fn paths(&self) -> anyhow::Result<Vec<PathBuf>> {
        let here = [PathBuf::new()];
        let named = if self.results.is_empty() { &here[..] } else { &self.results };
        let mut paths = named.iter().map(|path| find_result(path)).collect::<anyhow::Result<Vec<_>>>()?;
        let mut seen = std::collections::HashSet::new();
        paths.retain(|path| seen.insert(path.canonicalize().unwrap_or_else(|_| path.clone())));
        Ok(paths)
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

/// `path` itself, or the newest result in it if it is a directory. The empty path is the current one.
pub fn find_result(path: &Path) -> anyhow::Result<PathBuf> {
    let is_here = path.as_os_str().is_empty();
    if !is_here && !path.is_dir() {
        return Ok(path.to_owned());
    }
    results_in(path)?.next().with_context(|| {
        let place = if is_here { "this directory".into() } else { path.to_string_lossy() };
        format!(
            "there is no result in {place}\nName one with -r, or make one with `farprof collect -- PROGRAM`."
        )
    })
}

/// The results in a directory, whatever they are called, newest first.
pub fn results_in(directory: &Path) -> anyhow::Result<impl Iterator<Item = PathBuf>> {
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
