//! The commands that read results, and what they share.

pub mod diff;
pub mod export;
mod options;
mod output;
pub mod report;
mod results;

use std::path::Path;

use farprof_profile::{Profile, Query};
use farprof_report::Format;
pub use options::*;
pub use output::*;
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

/// Prints a result's summary on stderr, as `collect` does at its end.
pub fn print_summary(result: &Path, slower_than: Option<u64>) -> anyhow::Result<()> {
    let profile = leak(Profile::open(&[result]).map_err(failure)?);
    print(std::io::stderr().lock(), Format::Text, |output| {
        farprof_report::write_summary(profile, &Query { slower_than, ..Query::default() }, output)
    })
}

/// Freeing a profile's many small names takes a good part of a summary's time, and the process is about to end.
fn leak(profile: Profile) -> &'static Profile {
    Box::leak(Box::new(profile))
}
