//! What the page asks: the query options of the command line, and a few about what it can draw.

use std::collections::BTreeMap;
use std::str::FromStr;

use farprof_profile::{Profile, Query, Result};
use farprof_report::text::quoted;

/// No answer has more rows, whatever is asked.
const MAX_ROWS: usize = 100_000;
const DEFAULT_ROWS: usize = 200;

#[derive(Default)]
pub struct Question {
    pub query: Query,
    extras: BTreeMap<String, String>,
}

impl Question {
    pub fn parse(query_string: &str) -> Result<Self> {
        let mut question = Self::default();
        for (name, value) in form_urlencoded::parse(query_string.as_bytes()) {
            if Query::OPTIONS.contains(&&*name) {
                question.query.set(&name, &value)?;
            } else {
                question.extras.insert(name.into_owned(), value.into_owned());
            }
        }
        Ok(question)
    }

    pub fn of(query: Query) -> Self {
        Self { query, ..Self::default() }
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.extras.get(name).map(String::as_str).filter(|text| !text.is_empty())
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    /// The numbers of results, each once.
    pub fn results(&self, name: &str) -> Vec<usize> {
        let numbers =
            self.text(name).unwrap_or("0").split(',').map(|number| number.parse().unwrap_or(usize::MAX));
        std::collections::BTreeSet::from_iter(numbers).into_iter().collect()
    }

    pub fn row_limit(&self) -> usize {
        self.query.limit.map_or(DEFAULT_ROWS, |limit| if limit == 0 { MAX_ROWS } else { limit.min(MAX_ROWS) })
    }

    /// The query, with a limit.
    pub fn limited(&self) -> Query {
        Query { limit: Some(self.row_limit()), ..self.query.clone() }
    }
}

/// A command line that a shell reads as these words.
pub fn command_line(words: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    // No shell gives these characters a meaning in an argument.
    let is_plain =
        |word: &str| word.chars().all(|letter| letter.is_ascii_alphanumeric() || "=,:@-_./".contains(letter));
    let quote = |word: &str| if is_plain(word) && !word.is_empty() { word.to_owned() } else { quoted(word) };
    words.into_iter().fold("farprof".to_owned(), |line, word| line + " " + &quote(word.as_ref()))
}

/// An option and its value as words. A value that looks like an option is joined to its name.
pub fn option(name: &str, value: &str) -> Vec<String> {
    match value {
        "" => vec![name.to_owned()],
        _ if value.starts_with('-') => vec![format!("{name}={value}")],
        _ => vec![name.to_owned(), value.to_owned()],
    }
}

/// The query's options, but for the limit, which only says how far the page has scrolled.
pub fn query_words(query: &Query) -> impl Iterator<Item = String> {
    let pairs = query.pairs().into_iter().filter(|pair| pair.0 != "limit");
    pairs.flat_map(|(name, value)| option(&format!("--{name}"), &value))
}

pub fn report_command(report: &str, profile: &Profile, query: &Query) -> String {
    let results = profile.files.iter().flat_map(|file| option("-r", &file.path.to_string_lossy()));
    command_line(["report", report].map(String::from).into_iter().chain(results).chain(query_words(query)))
}
