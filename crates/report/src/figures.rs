//! Small tables of several metrics by one key, for the parts of a summary.

use farprof_profile::{AllocationSite, Key, Profile, Query, Value};
use farprof_wire::{Metric, Unit};
use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::text::{Grid, file_name};
use crate::units::{percent, quantity};
use crate::{Output, Result};

/// The query, for these metrics and with no limit.
pub(crate) fn only(query: &Query, metrics: &[&str]) -> Query {
    Query {
        metrics: metrics.iter().map(|name| (*name).to_owned()).collect(),
        limit: None,
        sort: None,
        ..query.clone()
    }
}

/// In JSON, a list of objects that have the keys and the metrics.
#[derive(Default)]
pub(crate) struct Figures {
    keys: Vec<Key>,
    pub metrics: Vec<Metric>,
    /// Of all rows, with those that lack the first key.
    totals: Vec<u64>,
    /// Heaviest first, by the first metric.
    pub rows: Vec<(Vec<Value>, Vec<u64>)>,
}

impl Figures {
    /// It leaves out the metrics that the profile lacks, and the rows that lack the first key.
    pub fn of(profile: &Profile, query: &Query, keys: &[&str], metrics: &[&str]) -> Result<Self> {
        let metrics: Vec<_> = metrics.iter().copied().filter(|name| profile.metric(name).is_some()).collect();
        if metrics.is_empty() || !keys.iter().all(|key| profile.keys().contains(key)) {
            return Ok(Self::default());
        }
        let table =
            profile.table_by(&only(query, &metrics), keys.iter().map(|key| Key::named(key)).collect())?;
        let rows = table.rows.into_iter().filter(|row| row.keys.first() != Some(&Value::Missing));
        let rows =
            rows.map(|row| (row.keys, row.weights.iter().map(|weight| weight.own).collect::<Vec<_>>()));
        let rows = rows.filter(|(_, values)| values.iter().any(|value| *value > 0)).collect();
        Ok(Self { keys: table.keys, metrics: table.metrics, totals: table.totals, rows })
    }

    /// One row's value of a metric, or zero.
    pub fn value(&self, values: &[u64], metric: &str) -> u64 {
        self.metrics.iter().zip(values).find(|(own, _)| own.name == metric).map_or(0, |(_, value)| *value)
    }

    pub fn total(&self, metric: &str) -> u64 {
        self.value(&self.totals, metric)
    }

    /// Keeps the first `most` rows, and the heaviest by each other metric.
    pub fn keep_leading(mut self, most: usize) -> Self {
        let heaviest = |metric: usize| {
            let rows = self.rows.iter().enumerate().filter(|(_, (_, values))| values[metric] > 0);
            rows.max_by_key(|(place, (_, values))| (values[metric], std::cmp::Reverse(*place)))
                .map(|row| row.0)
        };
        let (leaders, mut places): (Vec<_>, _) =
            ((0..self.metrics.len()).filter_map(heaviest).collect(), 0..);
        self.rows.retain(|_| places.next().is_some_and(|place| place < most || leaders.contains(&place)));
        self
    }

    /// `headings` are those of the keys. A metric that is zero throughout has no column.
    pub fn write(&self, output: &mut Output, headings: &[&str]) -> Result<()> {
        if self.rows.is_empty() {
            return Ok(());
        }
        let is_used = |metric: &usize| self.rows.iter().any(|(_, values)| values[*metric] > 0);
        let used: Vec<_> = (0..self.metrics.len()).filter(is_used).collect();
        let names = used.iter().map(|metric| self.metrics[*metric].name.clone()).collect();
        let mut grid = Grid::new(names, headings.iter().map(|heading| (*heading).to_owned()).collect());
        for (keys, values) in &self.rows {
            let numbers = used.iter().map(|metric| quantity(self.metrics[*metric].unit, values[*metric]));
            grid.push(numbers.collect(), keys.iter().map(Value::to_string).collect());
        }
        writeln!(output.out)?;
        Ok(grid.write(output)?)
    }
}

impl Serialize for Figures {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        struct Row<'a>(&'a Figures, &'a (Vec<Value>, Vec<u64>));
        impl Serialize for Row<'_> {
            fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
                let (Self(figures, (keys, values)), mut map) = (self, serializer.serialize_map(None)?);
                figures.keys.iter().zip(keys).try_for_each(|(key, value)| map.serialize_entry(key, value))?;
                figures
                    .metrics
                    .iter()
                    .zip(values)
                    .try_for_each(|(metric, value)| map.serialize_entry(&metric.name, value))?;
                map.end()
            }
        }
        serializer.collect_seq(self.rows.iter().map(|row| Row(self, row)))
    }
}

/// A table of the functions that a metric is charged to.
pub(crate) fn write_sites(
    output: &mut Output,
    [metric, heading]: [&str; 2],
    unit: Unit,
    total: u64,
    sites: &[AllocationSite],
) -> Result<()> {
    if sites.is_empty() {
        return Ok(());
    }
    let has_lines = sites.iter().any(|site| site.line.is_some());
    let names = [heading, "Module"].into_iter().chain(has_lines.then_some("Line")).map(str::to_owned);
    let mut grid = Grid::new(vec![metric.to_owned(), "%".to_owned()], names.collect());
    for AllocationSite { function, module, line, weight } in sites {
        let line = line.map(|(file, line)| format!("{}:{line}", file_name(file)));
        let names = [*function, if module == function { "" } else { module }].map(str::to_owned);
        grid.push(
            vec![quantity(unit, weight.own), percent(weight.own, total)],
            names.into_iter().chain(line).collect(),
        );
    }
    writeln!(output.out)?;
    Ok(grid.write(output)?)
}
