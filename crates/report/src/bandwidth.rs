//! The summary's lines on memory bandwidth.

use farprof_profile::{Key, Profile, Query};
use farprof_wire::uarch::{DRAM_READ_BYTES, DRAM_WRITE_BYTES};
use serde::Serialize;

use crate::timeline::bars;
use crate::{Output, Result};

const BINS: u64 = 30;
/// Twice the time between two readings.
const SHORTEST_BIN_NS: u64 = 40_000_000;

/// Of one host's whole machine, in bytes a second.
#[derive(Serialize)]
pub(crate) struct Bandwidth {
    host: String,
    metric: &'static str,
    mean: f64,
    peak: f64,
    #[serde(skip)]
    over_time: String,
}

impl Bandwidth {
    /// Only filters on time and hosts apply, since the traffic has no threads or stacks.
    pub fn of(profile: &Profile, query: &Query) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for metric in
            [DRAM_READ_BYTES, DRAM_WRITE_BYTES].into_iter().filter(|name| profile.metric(name).is_some())
        {
            let query = Query {
                metrics: vec![metric.to_owned()],
                group_by: vec![Key::Host],
                filters: query.filters.iter().filter(|filter| filter.key == Key::Host).cloned().collect(),
                time_filter: query.time_filter.clone(),
                ..Query::default()
            };
            let bins = (profile.window(&query)?.length() / SHORTEST_BIN_NS).clamp(1, BINS);
            let timeline = profile.timeline(&query, bins as usize)?;
            for lane in timeline.lanes {
                let (most, a_second) =
                    (lane.bins.iter().copied().max().unwrap_or(0), 1e9 / timeline.bin_ns as f64);
                // A pause has no traffic, and a machine that runs always has some.
                let recorded = lane.bins.iter().filter(|bytes| **bytes > 0).count().max(1);
                all.push(Self {
                    host: lane.keys.first().map(ToString::to_string).unwrap_or_default(),
                    metric,
                    mean: lane.total as f64 * a_second / recorded as f64,
                    peak: most as f64 * a_second,
                    over_time: bars(lane.bins, most),
                });
            }
        }
        Ok(all)
    }

    pub fn write(&self, output: &mut Output, names_host: bool) -> Result<()> {
        let verb = if self.metric == DRAM_READ_BYTES { "read" } else { "wrote" };
        let who = if names_host { &self.host } else { "The machine" };
        let (mean, peak) = (self.mean / 1e9, self.peak / 1e9);
        Ok(output.paragraph(
            "DRAM",
            &format!("{who} {verb} {mean:.2} GB/s, and at most {peak:.2}: {}", self.over_time),
        )?)
    }
}
