//! Applies a query's metrics and filters to the samples, a block at a time.

use std::sync::Arc;

use farprof_wire::metrics::{CPU_TIME, SAMPLES};
use farprof_wire::threading::BUSY_CPUS;
use farprof_wire::uarch::SLOTS;
use farprof_wire::{Aggregation, Column, Field, FormatError, Metric, Series};
use rustc_hash::FxHashSet;

use crate::groups::{Memo, SampleContext};
use crate::levels::PeaksInWindow;
use crate::names::{Location, Text};
use crate::segment::{Block, OpenBlock, Segment};
use crate::shape::{Detail, Shape};
use crate::uarch::NodeShares;
use crate::{Error, Filter, Key, Place, Profile, Query, Result, Window, parallel, pattern};

pub(crate) struct Selection<'a> {
    pub profile: &'a Profile,
    pub metrics: Vec<Metric>,
    window: Window,
    slower_than: Option<u64>,
    peaks: PeaksInWindow<'a>,
    sample_filters: Vec<&'a Filter>,
    /// Whether each node of a shape passes the filters on frames.
    stack_filter: Option<(Arc<Shape>, Vec<bool>)>,
}

/// All that decides which samples are selected, but for the filters on frames.
#[derive(PartialEq)]
pub(crate) struct SampleChoice {
    window: Window,
    slower_than: Option<u64>,
    filters: Vec<Filter>,
}

/// Whether each key has an `=` filter that `matches`, and no `!=` filter does.
pub(crate) fn passes(filters: &[&Filter], matches: impl Fn(&Filter) -> bool) -> bool {
    let mut passed = Vec::new();
    filters.iter().all(|filter| match filter.negated {
        true => !matches(filter),
        false if filter.narrows => matches(filter),
        false if passed.contains(&&filter.key) => true,
        false => {
            passed.push(&filter.key);
            filters
                .iter()
                .any(|other| other.key == filter.key && !other.negated && !other.narrows && matches(other))
        }
    })
}

impl Profile {
    /// The metrics that a query asks for. The first is the one that sorts and gives shares.
    pub fn metrics_of(&self, query: &Query) -> Result<Vec<Metric>> {
        let mut metrics = Vec::new();
        for name in &query.metrics {
            let known = self.metrics.iter().find(|metric| metric.name.eq_ignore_ascii_case(name));
            // The vendors write a node as `Memory_Bound`.
            let known = known.or_else(|| {
                self.metric(&name.to_lowercase().replace('_', "-")).filter(|node| self.is_node(&node.name))
            });
            let names = self.metrics.iter().map(|metric| metric.name.as_str());
            let metric = known.ok_or_else(|| Error::unknown("metric", name, names))?;
            if !metrics.contains(metric) {
                metrics.push(metric.clone());
            }
        }
        if metrics.is_empty() {
            metrics = self.default_metrics(query);
        }
        if metrics.is_empty() {
            metrics.push(Metric::new(SAMPLES, farprof_wire::Unit::Count));
        }
        Ok(metrics)
    }

    /// The query for its first metric alone.
    pub fn first_metric_only(&self, query: &Query) -> Query {
        let default = || Some(self.default_metrics(query).first()?.name.clone());
        Query {
            metrics: query.metrics.first().cloned().or_else(default).into_iter().collect(),
            ..query.clone()
        }
    }

    /// All but the nodes below the first level of a top-down tree. CPU time leads where the query uses a key that waits lack.
    fn default_metrics(&self, query: &Query) -> Vec<Metric> {
        let mut keys = query.filters.iter().map(|filter| &filter.key).chain(&query.group_by);
        let mut metrics = self.metrics.clone();
        metrics.retain(|metric| self.uarch.levels.get(&metric.name).is_none_or(|level| *level == 1));
        if keys.any(|key| key.name().eq_ignore_ascii_case(BUSY_CPUS)) {
            metrics.sort_by_key(|metric| metric.name != CPU_TIME);
        }
        metrics
    }

    /// The name of every key that this profile can be grouped and filtered by.
    pub fn keys(&self) -> Vec<&str> {
        let labels = self.label_keys.iter().map(String::as_str).filter(|key| *key != "task");
        Key::BUILT_IN.iter().map(|known| known.0).chain(["task"]).chain(labels).collect()
    }

    /// The functions of `shape` that a name or pattern stands for. There is at least one.
    pub(crate) fn functions_called(&self, typed: &str, shape: &Shape) -> Result<FxHashSet<Text>> {
        let mut all: FxHashSet<Text> =
            shape.locations.iter().filter_map(|location| location.function).collect();
        let names: Vec<&str> = all.iter().map(|text| self.names.text(*text)).collect();
        let picked: FxHashSet<&str> = pattern::pick_functions(typed, &names).into_iter().collect();
        if picked.is_empty() {
            return Err(Error::unknown("function", typed, names));
        }
        all.retain(|text| picked.contains(self.names.text(*text)));
        Ok(all)
    }

    fn place_matches(&self, place: &Place, filter: &Filter) -> bool {
        let value = filter.value.as_str();
        let in_file = |pattern| pattern::matches_path(pattern, place.file.unwrap_or("[none]"));
        match filter.key {
            Key::Module => {
                pattern::matches(value, place.module)
                    || value.contains('/')
                        && self.modules.iter().any(|known| {
                            known.name == place.module && pattern::matches_path(value, &known.module.path)
                        })
            }
            Key::SourceFile => in_file(value),
            Key::Block | Key::Loop => pattern::matches(value, &place.value(&filter.key).to_string()),
            Key::SourceLine => {
                let (file, line) = value.rsplit_once(':').unwrap_or(("*", value));
                line.parse() == Ok(place.line) && in_file(file)
            }
            _ => {
                let typed = u64::from_str_radix(value.trim_start_matches("0x"), 16);
                place.address.is_some_and(|at| typed == Ok(at.1))
            }
        }
    }

    fn stack_filter(&self, query: &Query) -> Result<Option<(Arc<Shape>, Vec<bool>)>> {
        const FOCUS: u32 = 1;
        const WANTED: u32 = 2;
        const UNWANTED: u32 = 4;
        const IN_LOOP: u32 = 8;
        let (of_functions, of_leaves): (Vec<_>, Vec<_>) = (query.filters.iter())
            .filter(|filter| filter.key.is_of_frames())
            .partition(|filter| filter.key == Key::Function);
        if of_functions.is_empty() && of_leaves.is_empty() && query.function.is_none() {
            return Ok(None);
        }
        let mut keys = vec![Key::Function, Key::Module];
        keys.extend(of_leaves.iter().map(|filter| filter.key.clone()));
        let (of_loops, of_leaves): (Vec<_>, Vec<_>) =
            of_leaves.into_iter().partition(|filter| filter.key == Key::Loop);
        keys.extend(keys.contains(&Key::SourceLine).then_some(Key::SourceFile));
        let shape = self.shape(Detail::new(&keys, query))?;

        // Each filter that narrows has a bit of its own.
        let mut spare = (IN_LOOP.ilog2() + 1..u32::BITS).map(|bit| 1 << bit);
        let too_many = || {
            Error::Query("the query is over the limit of 28 `&=` filters on functions and loops".to_owned())
        };
        let mut role_of = |filter: &Filter, shared| match (filter.negated, filter.narrows) {
            (true, _) => Ok(UNWANTED),
            (_, true) => spare.next().ok_or_else(too_many),
            _ => Ok(shared),
        };
        let roles = of_functions.iter().map(|filter| Ok((&filter.value, role_of(filter, WANTED)?)));
        let roles = roles.collect::<Result<Vec<_>>>()?.into_iter();
        let (mut roles_of, mut needed) = (vec![0; shape.locations.len()], 0);
        for (name, role) in roles.chain(query.function.iter().map(|name| (name, FOCUS))) {
            let functions = match self.functions_called(name, &shape) {
                Err(_) if role == UNWANTED => continue,
                functions => functions?,
            };
            needed |= role & !UNWANTED;
            for (roles, location) in roles_of.iter_mut().zip(&shape.locations) {
                *roles |=
                    if location.function.is_some_and(|name| functions.contains(&name)) { role } else { 0 };
            }
        }
        for filter in of_loops {
            let role = role_of(filter, IN_LOOP)?;
            needed |= role & !UNWANTED;
            for (roles, location) in roles_of.iter_mut().zip(&shape.locations) {
                *roles |= if self.place_matches(&self.names.place(location), filter) { role } else { 0 };
            }
        }
        let leaf_passes = |location: &Location| {
            passes(&of_leaves, |filter| self.place_matches(&self.names.place(location), filter))
        };
        let good_leaves: Vec<bool> = shape.locations.iter().map(leaf_passes).collect();
        let (mut seen, mut kept) = (vec![0; shape.len()], vec![false; shape.len()]);
        for node in 1..shape.len() {
            let location = shape.location[node] as usize;
            seen[node] = seen[shape.parent[node] as usize] | roles_of[location];
            kept[node] = seen[node] == needed && good_leaves[location];
        }
        Ok(Some((shape, kept)))
    }

    pub(crate) fn select<'a>(&'a self, query: &'a Query) -> Result<Selection<'a>> {
        let selection = self.select_stored(query)?;
        if selection.metrics.iter().any(|metric| self.is_node(&metric.name)) {
            self.counts_by_function()?;
        }
        Ok(selection)
    }

    /// The same, for metrics that are not worked out from others.
    pub(crate) fn select_stored<'a>(&'a self, query: &'a Query) -> Result<Selection<'a>> {
        let known = self.keys();
        let mut keys = query.group_by.iter().chain(query.filters.iter().map(|filter| &filter.key));
        if let Some(key) = keys.find(|key| !known.contains(&key.name())) {
            return Err(Error::unknown("key", key.name(), known));
        }
        let (metrics, window) = (self.metrics_of(query)?, self.time_filter(query)?);
        let has_peak = metrics.iter().any(|metric| metric.aggregation == Aggregation::Peak);
        let peaks = match has_peak && window != Window::ALL {
            true => PeaksInWindow::of(self, window)?,
            false => PeaksInWindow::default(),
        };
        Ok(Selection {
            profile: self,
            metrics,
            window,
            slower_than: query.slower_than,
            peaks,
            sample_filters: query.filters.iter().filter(|filter| !filter.key.is_of_frames()).collect(),
            stack_filter: self.stack_filter(query)?,
        })
    }
}

impl<'a> Selection<'a> {
    pub fn sample_choice(&self) -> SampleChoice {
        let filters = self.sample_filters.iter().copied().cloned().collect();
        SampleChoice { window: self.window, slower_than: self.slower_than, filters }
    }

    /// The same without the filters on frames.
    pub fn with_every_stack(&self) -> Self {
        Self {
            metrics: self.metrics.clone(),
            peaks: self.peaks.clone(),
            sample_filters: self.sample_filters.clone(),
            stack_filter: None,
            ..*self
        }
    }

    /// Whether this stack of a segment passes the filters on frames.
    pub fn keeps_stack(&self, segment: usize, stack: u32) -> bool {
        self.stack_filter
            .as_ref()
            .is_none_or(|(shape, kept)| kept[shape.nodes[segment][stack as usize] as usize])
    }

    /// Visits every batch in parallel, in no set order.
    pub fn fold<S: Send>(
        &self,
        new_state: impl Fn() -> S + Sync,
        visit: impl Fn(&mut S, &mut Batch<'a>) -> Result<()> + Sync,
    ) -> Result<Vec<S>> {
        let segments = self.profile.segments.iter();
        let runs: Vec<_> = segments
            .flat_map(|segment| segment.blocks.chunks(8).map(move |blocks| (segment, blocks)))
            .collect();
        parallel::fold(&runs, new_state, |state, &(segment, blocks)| {
            self.scan(segment, blocks, |batch| visit(state, batch))
        })
    }

    pub fn scan<E: From<Error>>(
        &self,
        segment: &'a Segment,
        blocks: &'a [Block],
        mut visit: impl FnMut(&mut Batch<'a>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut verdicts = Memo::new(self.sample_filters.iter().map(|filter| &filter.key));
        let shares: Arc<[_]> = self
            .metrics
            .iter()
            .map(|metric| self.profile.node_shares(segment.source, &metric.name))
            .collect();
        for block in blocks {
            let block = segment.open(self.profile, block)?;
            let stored = &block.series.metrics;
            let metrics: Vec<_> = (self.metrics.iter().zip(&*shares))
                .map(|(metric, shares)| if shares.is_some() { SLOTS } else { &metric.name })
                .map(|name| stored.iter().position(|own| own.name == name))
                .collect();
            if metrics.iter().all(Option::is_none) {
                continue;
            }
            let (profile, slower_than) = (self.profile, self.slower_than);
            let mut batch = Batch {
                profile,
                segment,
                block,
                metrics,
                shares: shares.clone(),
                rows: None,
                clip: None,
                slower_than,
            };
            self.filter(&mut batch, &mut verdicts)?;
            if batch.len() > 0 {
                visit(&mut batch)?;
            }
        }
        Ok(())
    }

    fn filter(&self, batch: &mut Batch<'a>, verdicts: &mut Memo<bool>) -> Result<()> {
        if self.window != Window::ALL && batch.series().aggregation() == Aggregation::Peak {
            let (times, threads) = (batch.column(Field::Time)?, batch.column(Field::Thread)?);
            let (source, metric) = (batch.segment.source, &batch.series().metrics[0].name);
            batch.retain(|row| {
                let verdict = self.peaks.keeps(self.profile, source, metric, threads.get(row));
                verdict.unwrap_or((self.window.begin..self.window.end).contains(&times.get(row)))
            });
            batch.clip = Some(self.window);
        } else if self.window != Window::ALL {
            let extent = batch.block.extent()?;
            if self.window.overlap(extent).length() == 0 {
                batch.rows = Some(Vec::new());
            } else if self.window.overlap(extent) != extent {
                let (times, lengths) = (batch.column(Field::Time)?, batch.lengths()?);
                batch.retain(|row| {
                    Window::of_sample(times.get(row), lengths.get(row)).overlap(self.window).length() > 0
                });
                batch.clip = Some(self.window).filter(|_| batch.series().spans);
            }
        }
        if !self.sample_filters.is_empty() && batch.len() > 0 {
            let judge = |sample: SampleContext| passes(&self.sample_filters, sample.matcher());
            let kept = verdicts.of_batch(batch, judge)?;
            batch.retain(|row| kept[row]);
        }
        if let Some((shape, kept)) = self.stack_filter.as_ref().filter(|_| batch.len() > 0) {
            let nodes = batch.nodes(shape)?;
            batch.retain(|row| kept[nodes[row] as usize]);
        }
        Ok(())
    }
}

/// The samples of one block that pass the filters. Its columns hold only those.
pub(crate) struct Batch<'a> {
    pub profile: &'a Profile,
    pub segment: &'a Segment,
    block: OpenBlock<'a>,
    /// Where the series has each selected metric.
    metrics: Vec<Option<usize>>,
    /// For each that is a node of a top-down tree, what to multiply the slots by.
    shares: Arc<[Option<NodeShares<'a>>]>,
    /// `None` means all.
    rows: Option<Vec<u32>>,
    clip: Option<Window>,
    slower_than: Option<u64>,
}

impl<'a> Batch<'a> {
    pub fn len(&self) -> usize {
        self.rows.as_ref().map_or(self.block.packed.samples, Vec::len)
    }

    pub fn series(&self) -> &'a Series {
        self.block.series
    }

    /// The labels that a value of [`Field::Labels`] stands for.
    pub fn labels(&self, id: u64) -> &'a [(String, String)] {
        self.profile.labels_in(self.segment, farprof_wire::LabelsId(id as u32), self.slower_than)
    }

    fn retain(&mut self, keep: impl Fn(usize) -> bool) {
        let mut rows = self.rows.take().unwrap_or_else(|| (0..self.block.packed.samples as u32).collect());
        // Without a branch, since a filter's verdicts are hard to predict.
        let mut kept = 0;
        for row in 0..rows.len() {
            rows[kept] = rows[row];
            kept += usize::from(keep(row));
        }
        rows.truncate(kept);
        self.rows = (kept < self.block.packed.samples).then_some(rows);
    }

    fn whole_column(&mut self, field: Field) -> Result<Arc<Column>> {
        let column = self.block.column(field)?;
        Ok(match (&*column, &self.rows) {
            (Column::Varying(values), Some(rows)) => {
                Arc::new(Column::Varying(rows.iter().map(|&row| values[row as usize]).collect()))
            }
            _ => column,
        })
    }

    /// Spans are clipped to the time filter, and a peak that lasts into it is moved there.
    pub fn column(&mut self, field: Field) -> Result<Arc<Column>> {
        let Some(clip) = self.clip.filter(|_| matches!(field, Field::Time | Field::Value(0))) else {
            return self.whole_column(field);
        };
        if !self.series().spans {
            let column = self.whole_column(field)?;
            let moved =
                (0..self.len()).map(|row| column.get(row).min(clip.end.saturating_sub(1)).max(clip.begin));
            return Ok(if field == Field::Time {
                Arc::new(Column::Varying(moved.collect()))
            } else {
                column
            });
        }
        let (times, lengths) = (self.whole_column(Field::Time)?, self.whole_column(Field::Value(0))?);
        let clipped = (0..self.len()).map(|row| {
            let span = Window::of_sample(times.get(row), lengths.get(row)).overlap(clip);
            if field == Field::Time { span.begin } else { span.length().min(lengths.get(row)) }
        });
        Ok(Arc::new(Column::Varying(clipped.collect())))
    }

    pub fn lengths(&mut self) -> Result<Arc<Column>> {
        if self.series().spans { self.column(Field::Value(0)) } else { self.block.lengths() }
    }

    /// The nth selected metric, which is zero in a series that lacks it.
    pub fn values(&mut self, metric: usize) -> Result<Arc<Column>> {
        let Some(place) = self.metrics[metric] else { return Ok(Arc::new(Column::Constant(0))) };
        let values = self.column(Field::Value(place))?;
        let Some((shape, shares)) = self.shares[metric] else { return Ok(values) };
        let share = |node: u32| shares.get(shape.location[node as usize] as usize).copied().unwrap_or(0.0);
        let nodes = self.nodes(shape)?.into_iter().enumerate();
        let parts = nodes.map(|(row, node)| (values.get(row) as f64 * f64::from(share(node))).round() as u64);
        Ok(Arc::new(Column::Varying(parts.collect())))
    }

    pub fn series_id(&self) -> farprof_wire::SeriesId {
        self.block.packed.series
    }

    pub fn has(&self, metric: usize) -> bool {
        self.metrics[metric].is_some()
    }

    pub fn sum(&mut self, metric: usize) -> Result<u64> {
        Ok(match &*self.values(metric)? {
            Column::Constant(value) => value.saturating_mul(self.len() as u64),
            Column::Varying(values) => values.iter().fold(0, |sum, value| sum.saturating_add(*value)),
        })
    }

    /// Whether the nth selected metric is the length of this series's spans.
    pub fn is_length(&self, metric: usize) -> bool {
        self.series().spans && self.metrics[metric] == Some(0)
    }

    /// Each sample's stack id, checked to be below `stacks`.
    pub fn stacks(&mut self, stacks: usize) -> Result<Vec<u32>> {
        let column = self.block.column(Field::Stack)?;
        let narrow = |id: u64| id.min(stacks as u64) as u32;
        let ids: Vec<u32> = match (&*column, &self.rows) {
            (Column::Constant(id), _) => vec![narrow(*id); self.len()],
            (Column::Varying(ids), None) => ids.iter().map(|id| narrow(*id)).collect(),
            (Column::Varying(ids), Some(rows)) => rows.iter().map(|&row| narrow(ids[row as usize])).collect(),
        };
        if ids.contains(&(stacks as u32)) {
            return Err(self.block.file.error(FormatError::Malformed("samples")));
        }
        Ok(ids)
    }

    /// Each sample's node in `shape`.
    pub fn nodes(&mut self, shape: &Shape) -> Result<Vec<u32>> {
        let nodes = &shape.nodes[self.segment.index];
        let mut ids = self.stacks(nodes.len())?;
        ids.iter_mut().for_each(|id| *id = nodes[*id as usize]);
        Ok(ids)
    }
}
