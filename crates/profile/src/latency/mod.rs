//! Spans: their percentiles, which of them are slow, and why.

mod causes;
mod holders;
mod slow;
mod stories;

use std::collections::BTreeMap;

use farprof_wire::Field;
use farprof_wire::latency::*;
use farprof_wire::threading::{BUSY_CPUS, IDLE, TASK, WAIT_KIND, WAIT_OBJECT, WAKER};
use serde::Serialize;

pub use self::causes::SlowCause;
pub use self::holders::HeldUpBy;
pub(crate) use self::slow::SlowLabels;
pub use self::slow::parse_span_length;
pub use self::stories::{SlowSpan, StoryStep};
use crate::weights::add;
use crate::{Error, Profile, Query, Result, label};

/// What `state` is where a span's thread was not waiting.
pub const RUNNING: &str = "running";

/// All the selected spans of one `--span`. Times are nanoseconds, and right to within 1%.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct Latency {
    pub span: String,
    /// With the estimate of those that were not timed.
    pub count: u64,
    pub timed: u64,
    /// Only a sample of the spans was timed, so all the figures are estimates.
    pub estimate: bool,
    /// `count` lacks an unknown number of spans, which may be longer than `max`.
    pub lower_bound: bool,
    pub mean: Option<u64>,
    pub p50: Option<u64>,
    pub p90: Option<u64>,
    pub p99: Option<u64>,
    pub p999: Option<u64>,
    pub max: Option<u64>,
    /// The length from which a span is slow, and how many of the timed ones are.
    pub slower_than: Option<u64>,
    pub slow_count: u64,
    /// In order of length. Classes with no span are left out.
    pub histogram: Vec<LengthClass>,
}

/// The spans whose lengths have the same first three digits.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct LengthClass {
    /// The least length that it could hold.
    pub from: u64,
    pub count: u64,
    pub time: u64,
}

#[derive(Default)]
struct Tally {
    classes: BTreeMap<u64, LengthClass>,
    max: u64,
    untimed: u64,
    has_untimed: bool,
    /// The times in which spans were sampled, and how many of those have no estimate.
    sampled: u64,
    unknown: u64,
}

fn count_of(classes: &[LengthClass]) -> u64 {
    classes.iter().fold(0, |sum, class| sum.saturating_add(class.count))
}

impl Latency {
    fn of(span: String, tally: Tally, slower_than: Option<u64>) -> Self {
        let histogram: Vec<_> = tally.classes.into_values().collect();
        let (timed, time) =
            (count_of(&histogram), histogram.iter().fold(0_u64, |sum, class| sum.saturating_add(class.time)));
        let percentile = |thousandths: u128| {
            let (rank, mut below) = ((u128::from(timed) * thousandths).div_ceil(1000), 0);
            let class = histogram.iter().find(|class| {
                below += u128::from(class.count);
                below >= rank
            });
            class.map(|class| class.time / class.count)
        };
        // An estimate that lacks over a tenth of the time is neither that nor a bound.
        let untimed = if tally.unknown * 10 > tally.sampled { 0 } else { tally.untimed };
        let mut latency = Self {
            span,
            count: timed.saturating_add(untimed),
            timed,
            estimate: tally.sampled > 0,
            lower_bound: tally.has_untimed && untimed == 0,
            mean: time.checked_div(timed),
            p50: percentile(500),
            p90: percentile(900),
            p99: percentile(990),
            p999: percentile(999),
            max: percentile(1000).map(|top| top.max(tally.max)),
            slower_than,
            slow_count: 0,
            histogram,
        };
        latency.slow_count = slower_than.map_or(0, |limit| latency.count_from(limit));
        latency
    }

    /// How many of the timed spans are slow by this limit.
    pub fn count_from(&self, limit: u64) -> u64 {
        count_of(&self.histogram[self.histogram.partition_point(|class| class.from < limit)..])
    }

    /// The limit that makes the slowest 1% slow, and at least the slowest class.
    fn default_limit(&self) -> Option<u64> {
        let mut count = 0_u64;
        let slowest = self.histogram.iter().rev().take_while(|class| {
            count = count.saturating_add(class.count);
            count <= self.timed.div_ceil(100)
        });
        slowest.last().or(self.histogram.last()).map(|class| class.from)
    }
}

impl Profile {
    pub fn has_spans(&self) -> bool {
        self.metric(SPAN_COUNT).is_some() && self.series().any(|series| series.metrics == count_metrics())
    }

    /// The query for `metric`, with only the filters that pick whole spans.
    fn spans_query(&self, query: &Query, metric: &str) -> Result<Query> {
        if !self.has_spans() {
            return Err(Error::Query(
                "this result has no spans\nRecord them with `farprof collect latency --span function:NAME`."
                    .into(),
            ));
        }
        let mut filters = query.filters.clone();
        filters.retain(|filter| {
            !filter.key.is_of_frames()
                && ![WAIT_KIND, WAIT_OBJECT, WAKER, IDLE, BUSY_CPUS, TASK, "cpu"].contains(&filter.key.name())
        });
        let (metrics, group_by) = (vec![metric.to_owned()], Vec::new());
        Ok(Query { metrics, group_by, filters, function: None, sort: None, ..query.clone() })
    }

    /// One for each `--span` that the query's filters leave, by name. A span counts at the time of its start.
    pub fn latencies(&self, query: &Query) -> Result<Vec<Latency>> {
        let counts = self.spans_query(query, SPAN_COUNT)?;
        let selection = self.select(&counts)?;
        let mut tallies = BTreeMap::<&str, Tally>::new();
        for segment in &self.segments {
            selection.scan(segment, &segment.blocks, |batch| {
                let (labels, first, counts) =
                    (batch.column(Field::Labels)?, batch.column(Field::Value(0))?, batch.values(0)?);
                let series = batch.series();
                for row in 0..batch.len() {
                    let labels = batch.labels(labels.get(row));
                    let Some(span) = label(labels, SPAN) else { continue };
                    let (tally, first, count) =
                        (tallies.entry(span).or_default(), first.get(row), counts.get(row));
                    if [UNTIMED_SPANS, MISSED_SPANS].contains(&&*series.name) {
                        tally.sampled += u64::from(series.name == UNTIMED_SPANS);
                        tally.unknown += u64::from(series.name == UNTIMED_SPANS && first == 0);
                        tally.has_untimed = true;
                        add(&mut tally.untimed, first);
                    } else if let Some(from) = slow::length_of(labels).filter(|_| count > 0) {
                        let class =
                            tally.classes.entry(from).or_insert(LengthClass { from, count: 0, time: 0 });
                        add(&mut class.count, count);
                        add(&mut class.time, first);
                        tally.max = tally.max.max(first / count);
                    }
                }
                Ok::<_, Error>(())
            })?;
        }
        let latency = |(span, tally): (&str, Tally)| {
            Latency::of(span.to_owned(), tally, self.slow_limit(span, query.slower_than))
        };
        Ok(tallies.into_iter().map(latency).collect())
    }
}
