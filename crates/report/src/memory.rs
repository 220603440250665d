//! The summary's part for memory: who allocated, who held the peak, what leaked, and when.

use farprof_profile::{AllocationSite, GrowingSite, Key, Profile, Query, Summary, Trust};
use farprof_wire::memory::*;
use farprof_wire::{Aggregation, Unit};
use serde::Serialize;

use crate::cells::marked;
use crate::text::Grid;
use crate::timeline::bars;
use crate::units::{percent, quantity};
use crate::{Output, Result, growth};

const LISTED_SITES: usize = 5;
const LISTED_SIZES: usize = 3;
const BINS: usize = 40;

#[derive(Serialize)]
struct Ranking<'a> {
    metric: &'a str,
    total: u64,
    sites: Vec<AllocationSite<'a>>,
}

#[derive(Serialize)]
struct Level<'a> {
    name: &'a str,
    unit: Unit,
    /// All processes together, over the window.
    bins: Vec<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) struct Memory<'a> {
    rankings: Vec<Ranking<'a>>,
    /// Null if the result cannot tell a leak from a cache.
    growth: Option<Vec<GrowingSite<'a>>>,
    /// The commonest sizes, each with its calls.
    sizes: Vec<(String, u64)>,
    calls: u64,
    mapped_bytes: u64,
    levels: Vec<Level<'a>>,
    #[serde(skip)]
    caveats: Vec<&'static str>,
    #[serde(skip)]
    is_without_frees: bool,
}

pub(crate) fn site_headings(has_lines: bool) -> Vec<String> {
    ["Asked for by", "Module"].into_iter().chain(has_lines.then_some("Line")).map(str::to_owned).collect()
}

pub(crate) fn site_cells(function: &str, module: &str, line: Option<(&str, u32)>) -> Vec<String> {
    let line = line.map(|(file, line)| format!("{}:{line}", file.rsplit('/').next().unwrap_or(file)));
    [function, if module == function { "" } else { module }]
        .map(str::to_owned)
        .into_iter()
        .chain(line)
        .collect()
}

impl<'a> Memory<'a> {
    pub fn of(profile: &'a Profile, query: &Query, summary: &'a Summary) -> Result<Option<Self>> {
        if !profile.has_levels() && !profile.label_keys.iter().any(|key| key == SIZE) {
            return Ok(None);
        }
        let only = |metric: &str| Query {
            metrics: vec![metric.to_owned()],
            limit: None,
            sort: None,
            ..query.clone()
        };
        let total = |name: &str| {
            summary
                .metrics
                .iter()
                .position(|metric| metric.name == name)
                .map_or(0, |place| summary.totals[place])
        };
        let (mut rankings, listed) =
            (Vec::new(), query.limit.filter(|limit| *limit > 0).unwrap_or(LISTED_SITES));
        // Where most memory is not seen, the usual table of page faults says more.
        if [ALLOC_BYTES, PEAK_BYTES, LEAKED_BYTES].contains(&&*summary.metrics[0].name) {
            for metric in
                [ALLOC_BYTES, PEAK_BYTES, LEAKED_BYTES].into_iter().filter(|metric| total(metric) > 0)
            {
                let mut sites = profile.allocation_sites(&only(metric))?;
                sites.truncate(listed);
                rankings.push(Ranking { metric, total: total(metric), sites });
            }
        }
        let mut growth = if total(LEAKED_BYTES) > 0 { profile.growing_sites(query)? } else { None };
        growth.iter_mut().for_each(|sites| sites.truncate(listed));
        let by_label = |metric: &str, key: &str| -> Result<Vec<(String, u64)>> {
            if total(metric) == 0 || !profile.label_keys.iter().any(|known| known == key) {
                return Ok(Vec::new());
            }
            let rows = profile.table_by(&only(metric), vec![Key::named(key)])?.rows;
            let weighed = rows.iter().filter(|row| row.weights[0].own > 0);
            Ok(weighed.map(|row| (row.keys[0].to_string(), row.weights[0].own)).collect())
        };
        let mapped = by_label(ALLOC_BYTES, KIND)?.into_iter().find(|(kind, _)| kind == "mmap");
        let levels = profile.total_levels(query, BINS)?;
        let mut totals = summary.metrics.iter().zip(&summary.total_weights);
        let misses_peak = totals.any(|(metric, total)| {
            metric.aggregation == Aggregation::Peak && total.trust == Trust::Uncounted
        });
        let has_peak = total(PEAK_BYTES) > 0;
        let caveats = [
            (has_peak && summary.processes > 1, "peak-bytes adds up each process's own peak."),
            (
                has_peak && profile.ends_with_level_snapshot(),
                "peak-bytes and leaked-bytes are from the last snapshot: what was live then need not be a leak.",
            ),
            (misses_peak, "The peak is outside the time filter. The levels below are those within it."),
        ];
        Ok(Some(Self {
            sizes: by_label(ALLOC_COUNT, SIZE)?.into_iter().take(LISTED_SIZES).collect(),
            calls: total(ALLOC_COUNT),
            mapped_bytes: mapped.map_or(0, |(_, bytes)| bytes),
            levels: levels
                .into_iter()
                .map(|(metric, bins)| Level { name: &metric.name, unit: metric.unit, bins })
                .collect(),
            caveats: caveats.into_iter().filter(|caveat| caveat.0).map(|caveat| caveat.1).collect(),
            rankings,
            growth,
            is_without_frees: growth::is_without_frees(profile),
        }))
    }

    /// Whether it stands in for the table of hot functions.
    pub fn has_sites(&self) -> bool {
        !self.rankings.is_empty()
    }

    /// A command and the reason for it, where there is a leak to follow or to look for.
    pub fn next_step(&self, profile: &Profile, summary: &Summary) -> Option<(String, String)> {
        match growth::command_to_join(profile) {
            Some(command) => {
                Some((command, "It shows what is allocated in that minute and not freed.".to_owned()))
            }
            None => Some((
                growth::command_to_follow(profile, summary, self.growth.as_ref()?.first()?)?,
                String::new(),
            )),
        }
    }

    pub fn write(&self, output: &mut Output) -> Result<()> {
        let sizes =
            self.sizes.iter().map(|(size, calls)| format!("{} of calls {size}", percent(*calls, self.calls)));
        output.paragraph("Sizes", &sizes.collect::<Vec<_>>().join(", "))?;
        if self.mapped_bytes > 0 {
            let bytes = quantity(Unit::Bytes, self.mapped_bytes);
            output.paragraph(
                "Mapped",
                &format!("{bytes} of alloc-bytes is anonymous mmap. To leave it out: --filter kind=heap"),
            )?;
        }
        output.paragraph("Live", &self.caveats.join(" "))?;
        if self.is_without_frees {
            let text = "Not measured. This result shows who touched or allocated memory, which is often not who keeps it.";
            output.paragraph("Leaks", text)?;
        }
        if !self.levels.is_empty() {
            let mut grid =
                Grid::new(vec!["Highest".to_owned()], vec!["Over time".to_owned(), "Level".to_owned()]);
            for Level { name, unit, bins } in &self.levels {
                let highest = bins.iter().copied().max().unwrap_or(0);
                grid.push(
                    vec![quantity(*unit, highest)],
                    vec![bars(bins.iter().copied(), highest), (*name).to_owned()],
                );
            }
            writeln!(output.out)?;
            grid.write(output)?;
        }
        for Ranking { metric, total, sites } in &self.rankings {
            let has_lines = sites.iter().any(|site| site.line.is_some());
            let mut grid = Grid::new(vec![(*metric).to_owned(), "%".to_owned()], site_headings(has_lines));
            for AllocationSite { function, module, line, weight } in sites {
                let numbers = vec![marked(Unit::Bytes, weight, false), percent(weight.own, *total)];
                grid.push(numbers, site_cells(function, module, *line));
            }
            writeln!(output.out)?;
            grid.write(output)?;
        }
        self.growth.iter().try_for_each(|sites| growth::write(sites, output))
    }
}
