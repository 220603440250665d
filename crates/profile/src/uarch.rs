//! The top-down tree of `uarch-exploration`, for any selection, and its nodes as metrics.
//!
//! A node is a formula of counts, so it does not add up over samples as a metric must. As a metric it is each
//! sample's slots, times the node's share in that sample's innermost function.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use farprof_uarch::{Counts, Evidence, Figure, MAX_COUNTERS, MAX_LEVEL, MAX_NODES, Times, formula, parents};
use farprof_wire::uarch::{EVENT, Node, SLOTS, Scale, Tree, sampled_events};
use farprof_wire::{Field, FormatError, Metric, Unit};
use rustc_hash::FxHashMap;

use crate::groups::{Groups, Memo};
use crate::shape::{Detail, Shape};
use crate::table::key_values;
use crate::{Key, Profile, Query, Result, Value};

/// A node with less than this percentage is not worth following down.
const NOTABLE: f64 = 1.0;

/// The sources that counted the same tree.
pub(crate) struct Counting {
    tree: Arc<Tree>,
    times: Times,
    /// `None` unless every reading has counts.
    counts: Option<Counts>,
    /// For each node, its share of the slots in each location of [`ByFunction::shape`].
    shares: Vec<OnceLock<Vec<f32>>>,
}

/// By an index into [`Uarch::countings`], a group of samples, and a location.
type Sampled = BTreeMap<(usize, u32, u32), Counts>;

/// A share for each location of the shape.
pub(crate) type NodeShares<'a> = (&'a Shape, &'a [f32]);

pub(crate) struct ByFunction {
    pub shape: Arc<Shape>,
    sampled: Sampled,
}

#[derive(Default)]
pub(crate) struct Uarch {
    countings: Vec<Counting>,
    /// For each source, an index into `countings`.
    of_source: Vec<Option<usize>>,
    /// The level of each node that is a metric.
    pub levels: FxHashMap<String, u8>,
    by_function: OnceLock<ByFunction>,
}

/// The tree of the hosts that have one kind of processor.
pub struct Pipeline<'a> {
    pub tree: &'a Tree,
    pub hosts: Vec<&'a str>,
    /// Whether `whole` is from samples, and not from counts.
    pub is_sampled: bool,
    pub whole: Breakdown<'a>,
    pub keys: Vec<Key>,
    /// By the keys, with the most slots first. Each is of the samples whose innermost frame it is.
    pub rows: Vec<Breakdown<'a>>,
    pub omitted: usize,
    /// Of all the rows, those past the limit included.
    pub sampled_slots: u64,
}

pub struct Breakdown<'a> {
    pub keys: Vec<Value>,
    pub slots: u64,
    /// Each node's, or why it has none.
    pub figures: Vec<Result<Figure, &'a str>>,
    /// The largest node of the first level, then the largest below it, for as long as one stands out from nothing.
    pub path: Vec<usize>,
}

impl Counting {
    fn evidence<'a>(&'a self, counts: &'a Counts, is_sampled: bool) -> Evidence<'a> {
        Evidence { tree: &self.tree, times: &self.times, counts, is_sampled }
    }

    fn slots(&self, counts: &Counts) -> u64 {
        (counts.total(0) * f64::from(self.tree.slots_per_count)) as u64
    }

    fn breakdown(&self, keys: Vec<Value>, counts: &Counts, is_sampled: bool) -> Breakdown<'_> {
        let (nodes, parents) = (&self.tree.nodes, parents(&self.tree.nodes));
        let figures: Vec<_> =
            nodes.iter().map(|node| self.evidence(counts, is_sampled).figure(node)).collect();
        let largest_below = |parent: Option<usize>| {
            let parts = (0..nodes.len()).filter(|node| parents[*node] == parent && is_part(&nodes[*node]));
            let known = parts.filter_map(|node| Some((node, figures[node].ok()?)));
            let (node, figure) = known.max_by(|a, b| a.1.value.total_cmp(&b.1.value))?;
            (figure.value >= figure.error.unwrap_or(0.0).max(NOTABLE)).then_some(node)
        };
        let path = std::iter::successors(largest_below(None), |node| largest_below(Some(*node))).collect();
        Breakdown { keys, slots: self.slots(counts), figures, path }
    }
}

fn is_part(node: &Node) -> bool {
    !matches!(node.scale, Scale::Measure(_))
}

fn is_sound(tree: &Tree) -> bool {
    let above = [0].into_iter().chain(tree.nodes.iter().map(|node| node.level));
    let is_sound = |(node, above): (&Node, u8)| {
        let mut formulas = node.counted.iter().chain(&node.sampled);
        (1..=above.min(MAX_LEVEL - 1) + 1).contains(&node.level)
            && formulas.all(|terms| terms.len() <= formula::MAX_TERMS)
    };
    tree.nodes.len() <= MAX_NODES
        && tree.counters.len() <= MAX_COUNTERS
        && tree.nodes.iter().zip(above).all(is_sound)
}

impl Profile {
    /// Call it once the parts are joined.
    pub(crate) fn gather_trees(&mut self) -> Result<()> {
        self.label_keys.retain(|key| key != EVENT);
        let Uarch { countings, of_source, levels, .. } = &mut self.uarch;
        for source in &self.sources {
            let Some(tree) = &source.tree else {
                of_source.push(None);
                continue;
            };
            if !is_sound(tree) {
                return Err(self.files[source.file].error(FormatError::Malformed("a top-down tree")));
            }
            let place = countings.iter().position(|known| known.tree == *tree).unwrap_or_else(|| {
                let shares = tree.nodes.iter().map(|_| OnceLock::new()).collect();
                countings.push(Counting {
                    tree: tree.clone(),
                    times: Times::default(),
                    counts: Some(Counts::default()),
                    shares,
                });
                countings.len() - 1
            });
            of_source.push(Some(place));
            let (Counting { times, counts, .. }, mut own) = (&mut countings[place], Counts::default());
            for (slice, reading) in source.readings.iter().enumerate() {
                times.add(tree, slice, reading, &mut own);
            }
            counts.take_if(|_| source.readings.iter().any(|reading| reading.counts.is_empty()));
            counts.iter_mut().for_each(|counts| counts.merge(&own));
            for node in tree.nodes.iter().filter(|node| is_part(node) && node.sampled.is_some()) {
                if self.metrics.len() < farprof_wire::MAX_METRICS
                    && self.metrics.iter().all(|known| known.name != node.name)
                {
                    self.metrics.push(Metric::new(&node.name, Unit::Count));
                    levels.insert(node.name.clone(), node.level);
                }
            }
        }
        Ok(())
    }

    pub fn has_top_down(&self) -> bool {
        !self.uarch.countings.is_empty()
    }

    pub fn node_names(&self) -> impl Iterator<Item = &str> {
        self.uarch.countings.iter().flat_map(|counting| &counting.tree.nodes).map(|node| &*node.name)
    }

    /// Whether the metric is a node of a top-down tree.
    pub fn is_node(&self, metric: &str) -> bool {
        self.uarch.levels.contains_key(metric)
    }

    /// The samples of each counter, by the groups of `keys` and by the innermost frames of `shape`.
    fn sampled_counts(&self, query: &Query, groups: &Groups, shape: Option<&Shape>) -> Result<Sampled> {
        let query = Query {
            metrics: self.metric(SLOTS).iter().map(|slots| slots.name.clone()).collect(),
            ..query.clone()
        };
        let mut selection = self.select_stored(&query)?;
        selection.metrics = vec![Metric::new(SLOTS, Unit::Count), sampled_events()];
        let new_state = || (Sampled::new(), Memo::new(&groups.keys));
        let parts = selection.fold(new_state, |(sampled, memo), batch| {
            let source = &self.sources[batch.segment.source];
            let (Some(counting), Some(tree)) = (self.uarch.of_source[batch.segment.source], &source.tree)
            else {
                return Ok(());
            };
            // The slots that no sample saw have no other events beside them.
            if batch.has(0) && batch.series().metrics.len() == 1 {
                return Ok(());
            }
            let (times, labels, values) = (
                batch.column(Field::Time)?,
                batch.column(Field::Labels)?,
                batch.values(batch.has(1).into())?,
            );
            let (numbers, nodes) =
                (groups.of_batch(memo, batch)?, shape.map(|shape| batch.nodes(shape)).transpose()?);
            let mut counters = FxHashMap::default();
            for row in 0..batch.len() {
                let counter_of_label = || {
                    let (_, event) = batch.labels(labels.get(row)).iter().find(|label| label.0 == EVENT)?;
                    tree.counters.iter().position(|counter| counter.event == *event)
                };
                let (counter, unit) = match batch.has(0) {
                    true => (Some(0), f64::from(tree.slots_per_count.max(1))),
                    false => (*counters.entry(labels.get(row)).or_insert_with(counter_of_label), 1.0),
                };
                let Some(counter) = counter else { continue };
                let time = times.get(row).saturating_sub(source.offset);
                let slice = source.readings.partition_point(|reading| reading.time < time);
                let slice = slice.min(source.readings.len().saturating_sub(1));
                let location =
                    shape.zip(nodes.as_ref()).map_or(0, |(shape, nodes)| shape.location[nodes[row] as usize]);
                let counts = sampled.entry((counting, numbers[row], location)).or_default();
                counts.add(counter as u16, slice, values.get(row) as f64 / unit);
            }
            Ok(())
        })?;
        let mut parts = parts.into_iter().map(|part| part.0);
        let mut all = parts.next().unwrap_or_default();
        for (key, counts) in parts.flatten() {
            all.entry(key).or_default().merge(&counts);
        }
        Ok(all)
    }

    /// The tree of the selected samples, and of each row by `keys`. There is one for each kind of processor.
    pub fn pipelines(&self, query: &Query, keys: &[Key]) -> Result<Vec<Pipeline<'_>>> {
        if !self.has_top_down() {
            return Ok(Vec::new());
        }
        let shape =
            keys.iter().any(Key::is_of_frames).then(|| self.shape(Detail::new(keys, query))).transpose()?;
        let groups = Groups::new(keys);
        let sampled = self.sampled_counts(query, &groups, shape.as_deref())?;
        let groups = groups.into_values();
        let keys_of = |group: u32, location: u32| {
            let location = shape.as_ref().and_then(|shape| shape.locations.get(location as usize));
            key_values(
                keys,
                &groups[group as usize],
                &location.map(|location| self.names.place(location)).unwrap_or_default(),
            )
        };
        let mut pipelines = Vec::new();
        for (place, counting) in self.uarch.countings.iter().enumerate() {
            let (mut rows, mut all) = (Vec::new(), Counts::default());
            for (&(_, group, location), counts) in sampled.range((place, 0, 0)..(place + 1, 0, 0)) {
                all.merge(counts);
                rows.extend(
                    (!keys.is_empty() && counts.total(0) > 0.0).then(|| (keys_of(group, location), counts)),
                );
            }
            if all.total(0) == 0.0 && query.is_filtered() && self.uarch.countings.len() > 1 {
                continue;
            }
            query.keep_found(&mut rows, |row| &row.0);
            rows.sort_by(|a, b| b.1.total(0).total_cmp(&a.1.total(0)).then_with(|| a.0.cmp(&b.0)));
            let omitted = rows.len().saturating_sub(query.row_limit());
            let counted = counting.counts.as_ref().filter(|_| !query.is_filtered());
            let sources =
                self.sources.iter().zip(&self.uarch.of_source).filter(|(_, own)| **own == Some(place));
            pipelines.push(Pipeline {
                tree: &counting.tree,
                hosts: sources.map(|(source, _)| &*source.run.host).collect(),
                is_sampled: counted.is_none(),
                whole: counting.breakdown(Vec::new(), counted.unwrap_or(&all), counted.is_none()),
                keys: keys.to_vec(),
                rows: rows
                    .into_iter()
                    .take(query.row_limit())
                    .map(|(keys, counts)| counting.breakdown(keys, counts, true))
                    .collect(),
                omitted,
                sampled_slots: counting.slots(&all),
            });
        }
        Ok(pipelines)
    }

    /// What [`Self::node_shares`] needs. It does not depend on a query, so that all views agree.
    pub(crate) fn counts_by_function(&self) -> Result<&ByFunction> {
        if let Some(known) = self.uarch.by_function.get() {
            return Ok(known);
        }
        let shape = self.shape(Detail::new(&[Key::Function, Key::Module], &Query::default()))?;
        let sampled = self.sampled_counts(&Query::default(), &Groups::new(&[]), Some(&shape))?;
        Ok(self.uarch.by_function.get_or_init(|| ByFunction { shape, sampled }))
    }

    /// A node's share of the slots in each function, from 0 to 1. `None` if the source has no such node.
    pub(crate) fn node_shares(&self, source: usize, name: &str) -> Option<NodeShares<'_>> {
        let (place, ByFunction { shape, sampled }) =
            (self.uarch.of_source[source]?, self.uarch.by_function.get()?);
        let counting = &self.uarch.countings[place];
        let nodes = &counting.tree.nodes;
        let node = nodes.iter().position(|node| node.name == name && is_part(node))?;
        let shares = counting.shares[node].get_or_init(|| {
            let parents = parents(nodes);
            let above = |node: &usize| parents[*node].filter(|_| nodes[*node].scale == Scale::OfParent);
            let factors: Vec<_> = std::iter::successors(Some(node), above).collect();
            let mut shares = vec![0.0; shape.locations.len()];
            for (&(.., location), counts) in sampled.range((place, 0, 0)..(place + 1, 0, 0)) {
                let factor = |node: &usize| {
                    counting.evidence(counts, true).value(&nodes[*node]).unwrap_or(0.0) / 100.0
                };
                if let Some(share) = shares.get_mut(location as usize) {
                    *share = factors.iter().map(factor).product::<f64>() as f32;
                }
            }
            shares
        });
        Some((shape, shares))
    }
}
