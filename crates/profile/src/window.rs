//! Spans of time, and the time filter's grammar.

use chrono::{DateTime, SecondsFormat};
use serde::Serialize;

use crate::{Error, Profile, Query, Result};

/// Holds `begin`, and not `end`.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Window {
    pub begin: u64,
    pub end: u64,
}

impl Window {
    pub(crate) const ALL: Self = Self { begin: 0, end: u64::MAX };
    pub(crate) const NOTHING: Self = Self { begin: u64::MAX, end: 0 };

    pub(crate) fn of_sample(time: u64, length: u64) -> Self {
        Self { begin: time, end: time.saturating_add(length.max(1)) }
    }

    pub fn length(self) -> u64 {
        self.end.saturating_sub(self.begin)
    }

    pub(crate) fn union(self, other: Self) -> Self {
        Self { begin: self.begin.min(other.begin), end: self.end.max(other.end) }
    }

    pub(crate) fn overlap(self, other: Self) -> Self {
        Self { begin: self.begin.max(other.begin), end: self.end.min(other.end) }
    }
}

/// A wall-clock time in RFC 3339, which a time filter accepts.
pub fn rfc3339(unix_ns: u64) -> String {
    let time = DateTime::from_timestamp_nanos(unix_ns.try_into().unwrap_or(i64::MAX));
    time.to_rfc3339_opts(SecondsFormat::Millis, true)
}

impl Profile {
    /// The part of the recording that the query's time filter keeps.
    pub fn window(&self, query: &Query) -> Result<Window> {
        let window = self.time_filter(query)?.overlap(self.extent);
        Ok(Window { begin: window.begin, end: window.end.max(window.begin) })
    }

    pub(crate) fn time_filter(&self, query: &Query) -> Result<Window> {
        let Some(text) = &query.time_filter else { return Ok(Window::ALL) };
        // Wall-clock times and marks can hold colons, so each one is tried as the separator.
        let mut splits = text.match_indices(':').map(|(colon, _)| (&text[..colon], &text[colon + 1..]));
        let window = splits.clone().find_map(|(begin, end)| {
            let begin = if begin.is_empty() { 0 } else { self.time(begin, None)? };
            Some(Window { begin, end: if end.is_empty() { u64::MAX } else { self.time(end, Some(begin))? } })
        });
        match (window, splits.next(), splits.next()) {
            (Some(window), ..) if window.begin <= window.end => Ok(window),
            (Some(_), ..) => Err(Error::Query(format!("the time filter `{text}` ends before it begins"))),
            (None, Some((begin, end)), None) if !self.marks.is_empty() => {
                let wrong = if begin.is_empty() || self.time(begin, None).is_some() { end } else { begin };
                Err(Error::unknown("mark", wrong, self.marks.iter().map(|mark| mark.name.as_str())))
            }
            _ => Err(Error::Query(format!(
                "cannot read the time filter `{text}`\n\
                 Give BEGIN:END, each in seconds from the start, in RFC 3339, as a mark's name, or empty."
            ))),
        }
    }

    /// Of marks with one name, the first counts, or for an end, the first after the beginning.
    fn time(&self, text: &str, after: Option<u64>) -> Option<u64> {
        let text = text.trim();
        if let Some(seconds) = text
            .strip_suffix('s')
            .unwrap_or(text)
            .parse::<f64>()
            .ok()
            .filter(|seconds| seconds.is_finite() && *seconds >= 0.0)
        {
            return Some((seconds * 1e9).round() as u64);
        }
        let mut marks = self.marks.iter().filter(|mark| mark.name == text).map(|mark| mark.time);
        marks.clone().find(|time| Some(*time) > after).or(marks.next()).or_else(|| {
            let time = DateTime::parse_from_rfc3339(text).ok()?.timestamp_nanos_opt()?;
            Some(u64::try_from(time).unwrap_or(0).saturating_sub(self.started_unix_ns?))
        })
    }
}
