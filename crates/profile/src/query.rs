//! What a reader asks for. Flags and URLs fill the same [`Query`], through [`Query::set`].

use std::fmt;

use serde::{Serialize, Serializer};

use crate::{Error, Result, StackMode};

/// Of metrics, keys and filters together.
const MAX_TERMS: usize = 1000;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Query {
    /// The first one sorts, prunes and gives shares. Empty means all, led by the default.
    pub metrics: Vec<String>,
    /// Empty means the report's own default.
    pub group_by: Vec<Key>,
    /// A sample must pass one `=` filter of each key, and every `!=` and `&=` filter.
    pub filters: Vec<Filter>,
    /// `BEGIN:END`, as typed.
    pub time_filter: Option<String>,
    /// Keeps the stacks that pass through this function, and centres trees and details on it.
    pub function: Option<String>,
    /// The most rows to give. Zero means all.
    pub limit: Option<usize>,
    /// `self`, `total`, a metric or a key, then optionally `:self`, `:total`, `:asc` or `:desc`.
    pub sort: Option<String>,
    /// Keeps a table's rows that have this text in a key, whatever its case. A tree says how much it matches.
    pub find: Option<String>,
    /// The [`crate::Row::step`] of each node of a tree, from a root down. Only that path and what is below it is given.
    pub zoom: Vec<u32>,
    pub no_inline: bool,
    pub stack_mode: StackMode,
    /// From how many nanoseconds a span is `slow`. `None` takes the slowest 1% of each span.
    pub slower_than: Option<u64>,
    /// Shows all of a module's unnamed code as `module+?`, to compare builds whose offsets differ.
    pub merge_unnamed: bool,
    pub loop_mode: crate::LoopMode,
}

impl Query {
    /// Sets the option that has this name on the command line. Lists and filters add up.
    pub fn set(&mut self, option: &str, value: &str) -> Result<()> {
        let list = || value.split(',').map(str::trim).filter(|item| !item.is_empty());
        let text = || Some(value.to_owned()).filter(|text| !text.is_empty());
        match option {
            "metric" => self.metrics.extend(list().map(str::to_owned)),
            "group-by" => self.group_by.extend(list().map(Key::named)),
            "filter" => self.filters.push(value.parse()?),
            "time-filter" => self.time_filter = text(),
            "function" => self.function = text(),
            "sort" => self.sort = text(),
            "find" => self.find = text(),
            "zoom" => {
                let steps = value
                    .split('.')
                    .filter(|step| !step.is_empty())
                    .map(|step| u32::from_str_radix(step, 16));
                let wrong = |_| {
                    Error::Query(format!(
                        "the zoom `{value}` is damaged\nCopy it again from the web page, or reset it there."
                    ))
                };
                self.zoom = steps.collect::<Result<_, _>>().map_err(wrong)?;
            }
            "no-inline" => self.no_inline = !matches!(value, "false" | "0"),
            "stack-mode" => self.stack_mode = StackMode::named(value)?,
            "slower-than" => {
                let wrong = |step| Error::Query(format!("cannot read `{value}` for --slower-than: {step}"));
                self.slower_than = Some(crate::parse_span_length(value).map_err(wrong)?);
            }
            "limit" => {
                let wrong = |_| Error::Query(format!("the limit `{value}` is not a whole number"));
                self.limit = Some(value.parse().map_err(wrong)?);
            }
            _ => return Err(Error::unknown("query option", option, Self::OPTIONS)),
        }
        if self.metrics.len() + self.group_by.len() + self.filters.len() > MAX_TERMS {
            return Err(Error::Query(format!(
                "the query is over the limit of {MAX_TERMS} metrics, keys and filters\n\
                 Use `*` to match many values with one filter."
            )));
        }
        Ok(())
    }

    pub const OPTIONS: [&str; 12] = [
        "metric",
        "group-by",
        "filter",
        "time-filter",
        "function",
        "limit",
        "sort",
        "find",
        "zoom",
        "no-inline",
        "stack-mode",
        "slower-than",
    ];

    pub fn from_pairs<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> Result<Self> {
        let mut query = Self::default();
        pairs.into_iter().try_for_each(|(option, value)| query.set(option, value))?;
        Ok(query)
    }

    /// The inverse of [`Self::from_pairs`]. The flag `no-inline` has an empty value.
    pub fn pairs(&self) -> Vec<(&'static str, String)> {
        let keys: Vec<_> = self.group_by.iter().map(Key::name).collect();
        let lists = [("metric", self.metrics.join(",")), ("group-by", keys.join(","))];
        let mut pairs: Vec<_> = lists.into_iter().filter(|list| !list.1.is_empty()).collect();
        pairs.extend(self.filters.iter().map(|filter| ("filter", filter.to_string())));
        let options = [
            ("time-filter", self.time_filter.clone()),
            ("function", self.function.clone()),
            ("limit", self.limit.map(|limit| limit.to_string())),
            ("sort", self.sort.clone()),
            ("slower-than", self.slower_than.map(|length| format!("{length}ns"))),
            ("find", self.find.clone()),
            (
                "zoom",
                self.zoom.iter().map(|step| format!("{step:x}")).reduce(|path, step| path + "." + &step),
            ),
            ("no-inline", self.no_inline.then(String::new)),
            ("stack-mode", (self.stack_mode != StackMode::All).then(|| self.stack_mode.name().to_owned())),
        ];
        pairs.extend(options.into_iter().filter_map(|(option, value)| Some((option, value?))));
        pairs
    }

    /// Whether it leaves out any samples.
    pub fn is_filtered(&self) -> bool {
        !self.filters.is_empty() || self.time_filter.is_some() || self.function.is_some()
    }

    /// Whether some text passes [`Self::find`].
    pub(crate) fn finder(&self) -> impl Fn(&str) -> bool + use<> {
        let wanted = self.find.as_deref().unwrap_or_default().to_lowercase();
        move |text| wanted.is_empty() || text.to_lowercase().contains(&wanted)
    }

    /// Keeps the rows that [`Self::find`] asks for.
    pub fn keep_found<T>(&self, rows: &mut Vec<T>, keys: impl Fn(&T) -> &[Value]) {
        if self.find.is_some() {
            let finds = self.finder();
            rows.retain(|row| keys(row).iter().any(|key| finds(&key.to_string())));
        }
    }

    pub(crate) fn row_limit(&self) -> usize {
        self.limit.filter(|limit| *limit > 0).unwrap_or(usize::MAX)
    }

    /// The keys to group by, each with those that tell its namesakes apart.
    pub fn keys_or(&self, default: &[Key]) -> Vec<Key> {
        let asked = if self.group_by.is_empty() { default } else { &self.group_by };
        let mut keys = Vec::new();
        for key in asked.iter().flat_map(Key::with_companions) {
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        keys
    }
}

/// Something to group or filter by.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Key {
    Function,
    Module,
    SourceFile,
    SourceLine,
    Address,
    /// The address of an instruction's basic block. This and the next need the function's code.
    Block,
    /// The innermost loop around an instruction. A total also has the loops and calls within it.
    Loop,
    /// Its value is the name, and grouping by it also groups by [`Key::Tid`].
    Thread,
    ThreadName,
    Tid,
    /// Its value is the name, and grouping by it also groups by [`Key::Pid`].
    Process,
    ProcessName,
    Pid,
    Cpu,
    Host,
    /// The key of a label, such as `task`.
    Label(String),
}

impl Key {
    pub const OF_FRAMES: [Key; 5] =
        [Self::Function, Self::Module, Self::SourceFile, Self::SourceLine, Self::Address];
    pub(crate) const BUILT_IN: &[(&str, Key)] = &[
        ("function", Self::Function),
        ("module", Self::Module),
        ("source-file", Self::SourceFile),
        ("source-line", Self::SourceLine),
        ("address", Self::Address),
        ("block", Self::Block),
        ("loop", Self::Loop),
        ("thread", Self::Thread),
        ("thread-name", Self::ThreadName),
        ("tid", Self::Tid),
        ("process", Self::Process),
        ("process-name", Self::ProcessName),
        ("pid", Self::Pid),
        ("cpu", Self::Cpu),
        ("host", Self::Host),
    ];

    /// Any other name is a label's, which is checked when a profile is queried.
    pub fn named(name: &str) -> Self {
        let known = Self::BUILT_IN.iter().find(|known| known.0.eq_ignore_ascii_case(name));
        known.map_or_else(|| Self::Label(name.to_owned()), |known| known.1.clone())
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Label(name) => name,
            key => Self::BUILT_IN.iter().find(|known| known.1 == *key).map_or("", |known| known.0),
        }
    }

    /// Whether each frame of a stack has a value for it, rather than each sample.
    pub fn is_of_frames(&self) -> bool {
        Self::OF_FRAMES.contains(self) || matches!(self, Self::Block | Self::Loop)
    }

    fn with_companions(&self) -> Vec<Self> {
        match self {
            Self::Function => vec![Self::Function, Self::Module],
            Self::SourceLine => vec![Self::SourceFile, Self::SourceLine],
            Self::Address | Self::Block | Self::Loop => vec![self.clone(), Self::Module],
            Self::Thread => vec![Self::Thread, Self::Tid],
            Self::Process => vec![Self::Process, Self::Pid],
            key => vec![key.clone()],
        }
    }
}

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}

/// The value of a key.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(untagged)]
pub enum Value {
    Number(u64),
    Text(String),
    Missing,
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        Self::Text(text.to_owned())
    }
}

impl fmt::Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(out),
            Self::Text(text) => text.fmt(out),
            Self::Missing => "[none]".fmt(out),
        }
    }
}

/// `function` and `loop` look at every frame of a stack. The other keys of frames look at the innermost.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Filter {
    pub key: Key,
    /// `*` stands for any run of characters.
    pub value: String,
    pub negated: bool,
    /// With `&=`, it must hold whatever other filters of its key do.
    pub narrows: bool,
}

impl std::str::FromStr for Filter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let wrong = || Error::Query(format!("the filter `{text}` is not KEY=VALUE or KEY!=VALUE"));
        let (key, value) = text.split_once('=').filter(|parts| !parts.0.is_empty()).ok_or_else(wrong)?;
        let key = key.trim();
        let (negated, narrows) = (key.ends_with('!'), key.ends_with('&'));
        let key = Key::named(key.trim_end_matches(['!', '&']).trim());
        Ok(Self { key, value: value.trim().to_owned(), negated, narrows })
    }
}

impl fmt::Display for Filter {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = match (self.negated, self.narrows) {
            (true, _) => "!",
            (_, true) => "&",
            _ => "",
        };
        write!(out, "{}{mark}={}", self.key.name(), self.value)
    }
}
