//! The commands that read results, and what they share.

pub mod diff;
pub mod export;
mod options;
pub mod report;
mod results;

use std::io::{BufWriter, IsTerminal, Write};
use std::path::Path;

use farprof_profile::{Profile, Query};
use farprof_report::{Format, Output};
pub use options::*;
pub use results::*;

use crate::UsageError;

/// Sorts an error for `main`: a wrong query is a usage error, and a closed pipe stays an I/O error.
pub fn failure(error: impl Into<farprof_report::Error>) -> anyhow::Error {
    use farprof_profile::Error::{Query, Unknown};
    match error.into() {
        farprof_report::Error::Profile(wrong @ (Unknown { .. } | Query(_))) => {
            UsageError(wrong.to_string()).into()
        }
        farprof_report::Error::Io(error) => anyhow::Error::new(error).context("cannot write the output"),
        other => other.into(),
    }
}

/// Runs `write` on stdout or stderr, fitted to it if it is a terminal.
pub fn print(
    stream: impl Write + IsTerminal,
    format: Format,
    write: impl FnOnce(&mut Output) -> farprof_report::Result<()>,
) -> anyhow::Result<()> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let is_terminal = stream.is_terminal();
    let measured = is_terminal.then(|| terminal_size::terminal_size().map_or(80, |size| size.0.0.into()));
    let width =
        variable("COLUMNS").and_then(|columns| columns.parse().ok()).filter(|width| *width > 0).or(measured);
    let color =
        is_terminal && variable("NO_COLOR").is_none() && variable("TERM").is_none_or(|term| term != "dumb");
    let mut out = BufWriter::with_capacity(1 << 16, stream);
    write(&mut Output { out: &mut out, format, width, color, blocks: None }).map_err(failure)?;
    out.flush().map_err(failure)
}

/// Prints a result's summary on stderr, as `collect` does at its end.
pub fn print_summary(result: &Path) -> anyhow::Result<()> {
    let profile = leak(Profile::open(&[result]).map_err(failure)?);
    print(std::io::stderr().lock(), Format::Text, |output| {
        farprof_report::write_summary(profile, &Query::default(), output)
    })
}

/// Freeing a profile's many small names takes a good part of a summary's time, and the process is about to end.
fn leak(profile: Profile) -> &'static Profile {
    Box::leak(Box::new(profile))
}
