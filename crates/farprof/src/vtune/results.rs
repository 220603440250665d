//! VTune's results are directories, with names such as `r000hs`. Our file goes inside.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};

use super::grammar::CommandLine;
use crate::collect::paths::{cannot_write, is_of_this_job, mpi_rank};

const COUNTER: &str = "@@@";
const DEFAULT_NAME: &str = "r@@@{at}";

/// The number in `name`, if it is `before`, then digits, then any analysis's suffix.
fn number_in(name: &str, before: &str) -> Option<u32> {
    let rest = name.strip_prefix(before)?;
    let digits = rest.find(|character: char| !character.is_ascii_digit()).unwrap_or(rest.len());
    rest[..digits].parse().ok().filter(|_| digits >= COUNTER.len())
}

pub fn is_result_name(name: &str) -> bool {
    number_in(name, "r").is_some() && name.chars().all(|character| character.is_ascii_alphanumeric())
}

/// The entries beside `pattern` that its counter could have named, with their numbers.
fn counted(pattern: &Path) -> Vec<(u32, PathBuf)> {
    let name = pattern.file_name().unwrap_or_default().to_string_lossy();
    let Some((before, _)) = name.split_once(COUNTER) else { return Vec::new() };
    let entries = Path::new(".").join(pattern).with_file_name("").read_dir().into_iter().flatten().flatten();
    entries
        .filter_map(|entry| {
            Some((number_in(entry.file_name().to_str()?, before)?, pattern.with_file_name(entry.file_name())))
        })
        .collect()
}

fn in_data_directory(line: &CommandLine, name: &str) -> PathBuf {
    Path::new(line.value("user-data-dir").unwrap_or_default()).join(name)
}

/// The results that `-r` names.
pub fn named(line: &CommandLine) -> Result<Vec<PathBuf>> {
    let find = |name: &str| {
        let path = in_data_directory(line, name);
        if name.contains(COUNTER) {
            let Some((_, highest)) = counted(&path).into_iter().max() else {
                bail!("no result is named like {}\nCheck -r.", path.display());
            };
            return Ok(highest);
        }
        // VTune also takes the marker file inside a result.
        let is_marker =
            path.extension().is_some_and(|end| end == "vtune" || end == "amplxe") && !path.exists();
        Ok(if is_marker { path.with_file_name("") } else { path })
    };
    line.values("result-dir").map(find).collect()
}

/// As [`named`], or else the highest-numbered result, or else wherever our own default looks.
pub fn to_read(line: &CommandLine) -> Result<Vec<PathBuf>> {
    let highest = || counted(&in_data_directory(line, DEFAULT_NAME)).into_iter().max().map(|found| found.1);
    let named = named(line)?;
    Ok(if named.is_empty() { vec![highest().unwrap_or_else(|| in_data_directory(line, ""))] } else { named })
}

/// Makes the directory of a new result for `fill`, and removes it again if it stays empty.
pub fn create<T>(line: &CommandLine, suffix: &str, fill: impl FnOnce(PathBuf) -> Result<T>) -> Result<T> {
    let name = line.value("result-dir").unwrap_or(DEFAULT_NAME).replace("{at}", suffix);
    // The ranks of one job start together, so the first has already made the directory for the others.
    let mut taken = counted(&in_data_directory(line, &name));
    taken.sort();
    let highest =
        taken.into_iter().rfind(|found| mpi_rank().is_none_or(|rank| !is_of_this_job(&found.1, rank)));
    let next = highest.map(|found| u64::from(found.0) + 1);
    let directory = in_data_directory(line, &name.replace(COUNTER, &format!("{:03}", next.unwrap_or(0))));
    // The ranks of one job share a directory.
    if directory.read_dir().is_ok_and(|mut entries| entries.next().is_some()) && mpi_rank().is_none() {
        bail!(
            "{} is not empty, and results are never overwritten\nGive another name with -r.",
            directory.display()
        );
    }
    let is_new = !directory.exists();
    fs::create_dir_all(&directory).map_err(|error| cannot_write(&directory, &error))?;
    let filled = fill(directory.clone());
    if is_new && filled.is_err() {
        let _ = fs::remove_dir(directory);
    }
    filled
}
