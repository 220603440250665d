//! What a span is, and the names that a result of `latency` gives its data.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Metric, Role, Unit};

/// Each sample is one span, at its start. Its values are [`count_metrics`].
pub const SINGLE_SPANS: &str = "spans";
/// Each sample adds up spans of one thread and one [`length_class`], at the start of one of them.
pub const SUMMED_SPANS: &str = "summed spans";
/// Each sample stands for a time in which spans were only sampled. Its first value estimates how many were
/// not timed, or is zero if that cannot be told. Its values are [`untimed_metrics`].
pub const UNTIMED_SPANS: &str = "untimed spans";
/// The same, for a time in which an unknown number of spans was missed.
pub const MISSED_SPANS: &str = "missed spans";
/// Of `span-time`: each sample is a wait inside a span, at its own time.
pub const SPAN_WAITS: &str = "waits in spans";
/// Of `span-time`: each sample is some of the running time of the span that it falls in.
pub const SPAN_RUNNING: &str = "running in spans";
/// Of `span-time`: each sample adds up parts of many spans.
pub const SPAN_SUMS: &str = "sums of spans";

pub const SPAN_TIME: &str = "span-time";
pub const SPAN_COUNT: &str = "span-count";

/// The [`SpanSpec`], as text.
pub const SPAN: &str = "span";
/// The span's [`length_class`], in decimal nanoseconds.
pub const SPAN_LENGTH: &str = "span-length";
/// Readers derive it from the other two.
pub const SLOW: &str = "slow";

/// The only frame of the time in a Go function.
pub const GOROUTINE: &str = "[goroutine]";

pub const MAX_SPAN_SPECS: usize = 16;

/// The summed lengths, which are a companion so that they do not count as `span-time` twice, and the count.
pub fn count_metrics() -> Vec<Metric> {
    let length = Metric { role: Role::Companion, ..Metric::new("length of span-count", Unit::Nanoseconds) };
    vec![length, Metric::new(SPAN_COUNT, Unit::Count)]
}

/// The estimate, a count of zero, and the marks that make the count and the time lower bounds.
pub fn untimed_metrics() -> Vec<Metric> {
    let untimed = Metric { role: Role::Companion, ..Metric::new("untimed of span-count", Unit::Count) };
    let count = Metric::new(SPAN_COUNT, Unit::Count);
    vec![untimed, count.clone(), count.floor(), Metric::new(SPAN_TIME, Unit::Nanoseconds).floor()]
}

/// A length cut to three decimal digits. A limit that someone types is then the edge of a class.
pub fn length_class(nanoseconds: u64) -> u64 {
    let step = 10_u64.pow(nanoseconds.max(100).ilog10() - 2);
    nanoseconds / step * step
}

/// When a span asks for a snapshot of a flight recording.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trigger {
    pub slower_than_ns: u64,
    /// The least time between two snapshots.
    pub interval_ns: u64,
}

/// What `--span` names.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum SpanSpec {
    Function(String),
    /// From a call of one function to the next call of another.
    Between {
        begin: String,
        end: String,
    },
    Usdt {
        provider: String,
        begin: String,
        end: String,
    },
    Itt(String),
}

/// Splits at the first comma that is in no template's or function's arguments.
fn split_pair(names: &str) -> Option<(&str, &str)> {
    let mut depth = 0;
    names.split_once(|letter| {
        depth += i32::from("<([".contains(letter)) - i32::from(">)]".contains(letter));
        letter == ',' && depth == 0
    })
}

impl std::str::FromStr for SpanSpec {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str = "write function:NAME, usdt:PROVIDER:BEGIN,END or itt:NAME";
        const DIFFERENT: &str = "a span begins at one place and ends at one other";
        let word = |text: &str| Some(text.trim().to_owned()).filter(|word| !word.is_empty()).ok_or(FORMS);
        match text.split_once(':').ok_or(FORMS)? {
            ("function", names) => match split_pair(names) {
                Some((begin, end)) if begin == end || split_pair(end).is_some() => Err(DIFFERENT),
                Some((begin, end)) => Ok(Self::Between { begin: word(begin)?, end: word(end)? }),
                None => Ok(Self::Function(word(names)?)),
            },
            ("itt", name) => Ok(Self::Itt(word(name)?)),
            ("usdt", rest) => {
                let (provider, probes) = rest.split_once(':').ok_or(FORMS)?;
                let (begin, end) =
                    probes.split_once(',').filter(|pair| !pair.1.contains(',')).ok_or(FORMS)?;
                let (begin, end) = (word(begin)?, word(end)?);
                if begin == end {
                    return Err(DIFFERENT);
                }
                Ok(Self::Usdt { provider: word(provider)?, begin, end })
            }
            _ => Err(FORMS),
        }
    }
}

impl fmt::Display for SpanSpec {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Function(name) => write!(out, "function:{name}"),
            Self::Between { begin, end } => write!(out, "function:{begin},{end}"),
            Self::Usdt { provider, begin, end } => write!(out, "usdt:{provider}:{begin},{end}"),
            Self::Itt(name) => write!(out, "itt:{name}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn specs_read_back_as_they_were_typed() {
        for text in [
            "function:a::b<c, d>",
            "function:a<b, c>,d",
            "usdt:postgresql:query__start,query__done",
            "itt:a:b c",
        ] {
            assert_eq!(text.parse::<SpanSpec>().unwrap().to_string(), text);
        }
        for text in [
            "",
            "handle",
            "function:",
            "function:a,a",
            "function:a,b,c",
            "a::b",
            "usdt:p:a",
            "usdt::a,b",
            "usdt:p:a,a",
            "usdt:p:a,b,c",
        ] {
            assert!(text.parse::<SpanSpec>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_class_has_three_digits() {
        let classes = [0, 7, 999, 1009, 24_999_999, u64::MAX].map(length_class);
        assert_eq!(classes, [0, 7, 999, 1000, 24_900_000, 18_400_000_000_000_000_000]);
    }
}
