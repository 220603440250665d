//! Why a result cannot be read, or a query answered.

use std::path::PathBuf;

use farprof_wire::FormatError;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}: {cause}\nName a result with -r, or make one with `farprof collect`.")]
    Io { path: PathBuf, cause: std::io::Error },
    #[error("cannot read {path}: {cause}\n{}", next_step(.cause))]
    Format { path: PathBuf, cause: FormatError },
    #[error("the call tree has over {0} nodes\nTry --no-inline, --group-by module, or the summary.")]
    TooManyStacks(usize),
    /// The query names something that the profile lacks.
    #[error("there is no {kind} `{name}`\n{hint}")]
    Unknown { kind: &'static str, name: String, hint: String },
    /// One of the results in a comparison has nothing to compare.
    #[error("{selection} matches nothing in {result}\n{hint}")]
    NoMatch { selection: String, result: String, hint: String },
    /// The query is wrong, whatever the profile.
    #[error("{0}")]
    Query(String),
}

fn next_step(cause: &FormatError) -> &'static str {
    match cause {
        FormatError::NotAResult => "For perf.data, pprof or folded text, run `farprof import` first.",
        FormatError::OtherVersion(_) => "Read it with the version of farprof that wrote it.",
        _ => "The result is damaged. Copy it again from where it was made, or collect it again.",
    }
}

impl Error {
    /// Suggests the `known` names that are nearest to a mistyped one.
    pub fn unknown<'a>(kind: &'static str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Self {
        const LISTED: usize = 20;
        let mut known: Vec<&str> = known.into_iter().collect();
        known.sort_unstable();
        known.dedup();
        let near = farprof_demangle::did_you_mean(name, known.iter().copied());
        let hint = near.unwrap_or_else(|| match known.len() {
            0 => "This result has none.".to_owned(),
            1..=LISTED => format!("Choose from: {}.", known.join(", ")),
            _ => "`farprof report hotspots --limit 0` lists what this result has.".to_owned(),
        });
        Self::Unknown { kind, name: name.to_owned(), hint }
    }
}
