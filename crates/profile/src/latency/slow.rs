//! The key `slow`. A sample in a span is labelled with that span's length, so any limit can be applied later.

use farprof_wire::LabelsId;
use farprof_wire::latency::{SLOW, SPAN, SPAN_LENGTH};

use crate::label;
use crate::segment::Segment;
use crate::{Profile, Query, Result};

type Labels = [(String, String)];

/// What a set of labels reads as if its span is slow.
pub(crate) struct SlowLabels {
    length: u64,
    labels: Box<Labels>,
}

/// Nanoseconds, from a number and its unit.
pub fn parse_span_length(text: &str) -> Result<u64, &'static str> {
    const UNITS: [(&str, f64); 7] =
        [("ns", 1.0), ("us", 1e3), ("µs", 1e3), ("ms", 1e6), ("s", 1e9), ("", 1e9), ("m", 60e9)];
    let text = text.trim();
    let number = text.trim_end_matches(char::is_alphabetic);
    let unit = UNITS.iter().find(|unit| unit.0.eq_ignore_ascii_case(&text[number.len()..]));
    let length =
        number.trim_end().parse::<f64>().ok().zip(unit).map(|(number, unit)| (number * unit.1).round());
    let length = length.filter(|length| (0.0..1e18).contains(length));
    length.map(|length| length as u64).ok_or("give a time with its unit, such as 250us, 10ms or 2s")
}

pub(super) fn length_of(labels: &Labels) -> Option<u64> {
    label(labels, SPAN_LENGTH)?.parse().ok()
}

impl SlowLabels {
    /// Adds `slow=false` to the labels of a sample in a span, and gives their other reading.
    pub fn split(labels: &mut Vec<(String, String)>) -> Option<Self> {
        let length = length_of(labels).filter(|_| label(labels, SPAN).is_some())?;
        // An exported copy has it already.
        labels.retain(|label| label.0 != SLOW);
        let slow = labels.iter().cloned().chain([(SLOW.to_owned(), true.to_string())]).collect();
        labels.push((SLOW.to_owned(), false.to_string()));
        Some(Self { length, labels: slow })
    }
}

impl Profile {
    /// Works out the slowest 1% of each span. They are of the whole profile, so that no filter moves the limit.
    pub(crate) fn set_slow_limits(&mut self) -> Result<()> {
        if self.has_spans() {
            let all = self.latencies(&Query::default())?.into_iter();
            self.slow_limits =
                all.filter_map(|latency| Some((latency.span.clone(), latency.default_limit()?))).collect();
        }
        Ok(())
    }

    pub(super) fn slow_limit(&self, span: &str, slower_than: Option<u64>) -> Option<u64> {
        slower_than.or_else(|| self.slow_limits.get(span).copied())
    }

    pub(crate) fn labels_in<'a>(
        &self,
        segment: &'a Segment,
        id: LabelsId,
        slower_than: Option<u64>,
    ) -> &'a Labels {
        let is_slow = |slow: &&SlowLabels| {
            let limit = label(&slow.labels, SPAN).and_then(|span| self.slow_limit(span, slower_than));
            limit.is_some_and(|limit| slow.length >= limit)
        };
        match segment.slow_labels.get(&id).filter(is_slow) {
            Some(slow) => &slow.labels,
            None => segment.labels.get(&id).map_or(&[], Vec::as_slice),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lengths_take_units_and_nonsense_is_refused() {
        for (text, length) in
            [("250us", 250_000), ("1.1 ms", 1_100_000), ("2", 2_000_000_000), ("7µs", 7000), ("0", 0)]
        {
            assert_eq!(parse_span_length(text), Ok(length));
        }
        for text in ["", "ms", "-1ms", "nan", "inf", "1e300s", "5x", "é"] {
            assert!(parse_span_length(text).is_err(), "{text}");
        }
    }
}
