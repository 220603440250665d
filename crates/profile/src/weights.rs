//! Adds the selected samples up on the nodes of a shape, for each group of samples.

use std::sync::Arc;

use farprof_wire::Metric;
use rustc_hash::FxHashMap;

use crate::groups::{Groups, Memo};
use crate::select::Batch;
use crate::shape::{Detail, ROOT, Shape};
use crate::weight::{Companions, weights_of};
use crate::{Key, Profile, Query, Result, Value, Weight};

pub(crate) fn add(sum: &mut u64, value: u64) {
    *sum = sum.saturating_add(value);
}

pub(crate) fn add_each(sums: &mut [u64], values: &[u64]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| add(sum, *value));
}

/// One worker's sums, with `width` metrics in each slot. Slot `n` is node `n` of the first group
/// that reached it: other groups get slots after those, through a hash table.
struct Tally {
    width: usize,
    sums: Vec<u64>,
    /// One more than the group that holds each node's own slot. Empty when there are no groups.
    owners: Vec<u32>,
    others: FxHashMap<(u32, u32), u32>,
    memo: Memo<u32>,
}

impl Tally {
    fn add(&mut self, batch: &mut Batch, shape: Option<&Shape>, groups: &Groups) -> Result<()> {
        let mut slots = shape.map_or(Ok(vec![ROOT; batch.len()]), |shape| batch.nodes(shape))?;
        if !groups.keys.is_empty() {
            for (slot, group) in slots.iter_mut().zip(groups.of_batch(&mut self.memo, batch)?) {
                let owner = &mut self.owners[*slot as usize];
                if *owner == 0 || *owner == group + 1 {
                    *owner = group + 1;
                } else {
                    let next = (self.owners.len() + self.others.len()) as u32;
                    *slot = *self.others.entry((group, *slot)).or_insert(next);
                }
            }
            self.sums.resize((self.owners.len() + self.others.len()) * self.width, 0);
        }
        for metric in 0..self.width {
            let values = batch.values(metric)?;
            for (row, &slot) in slots.iter().enumerate() {
                add(&mut self.sums[slot as usize * self.width + metric], values.get(row));
            }
        }
        Ok(())
    }

    fn slot(&self, slot: u32) -> &[u64] {
        &self.sums[slot as usize * self.width..][..self.width]
    }
}

/// The selected samples, added up by group and node.
pub(crate) struct Weighed {
    pub metrics: Vec<Metric>,
    /// The keys of samples that were asked for.
    pub group_keys: Vec<Key>,
    pub totals: Vec<u64>,
    /// Only the root, when no key of frames was asked for.
    pub shape: Arc<Shape>,
    companions: Vec<Companions>,
    /// How many values are added up: the metrics, then their companions.
    width: usize,
    groups: Vec<Vec<Value>>,
    tallies: Vec<Tally>,
}

impl Profile {
    pub(crate) fn weigh(&self, query: &Query, keys: &[Key]) -> Result<Weighed> {
        let mut selection = self.select(query)?;
        let companions = self.add_companions(&mut selection.metrics);
        let has_frames = keys.iter().any(Key::is_of_frames);
        let shape = if has_frames { self.shape(Detail::new(keys, query))? } else { Arc::new(Shape::root()) };
        let (groups, width) = (Groups::new(keys), selection.metrics.len());
        let new_tally = || Tally {
            width,
            sums: vec![0; shape.len() * width],
            owners: vec![0; if groups.keys.is_empty() { 0 } else { shape.len() }],
            others: FxHashMap::default(),
            memo: Memo::new(&groups.keys),
        };
        let tallies = selection
            .fold(new_tally, |tally, batch| tally.add(batch, has_frames.then_some(&*shape), &groups))?;
        let mut totals = vec![0; companions.len()];
        tallies
            .iter()
            .flat_map(|tally| tally.sums.chunks_exact(width))
            .for_each(|sums| add_each(&mut totals, sums));
        selection.metrics.truncate(companions.len());
        let group_keys = groups.keys.clone();
        Ok(Weighed {
            metrics: selection.metrics,
            group_keys,
            totals,
            shape,
            companions,
            width,
            groups: groups.into_values(),
            tallies,
        })
    }
}

impl Weighed {
    /// Visits the groups in the order of their values. With no keys of samples there is one.
    pub fn each_group<E>(
        &mut self,
        mut visit: impl FnMut(&[Value], &Weights) -> Result<(), E>,
    ) -> Result<(), E> {
        let (shape, width, companions) = (&*self.shape, self.width, &self.companions[..]);
        let mut tallies = std::mem::take(&mut self.tallies).into_iter();
        if self.group_keys.is_empty() {
            let mut own = tallies.next().map_or_else(Vec::new, |tally| tally.sums);
            // A later worker's table is reused, since fresh pages cost more than the sums do.
            let mut total = Vec::new();
            for tally in tallies {
                add_each(&mut own, &tally.sums);
                total = tally.sums;
            }
            total.clone_from(&own);
            let mut weights = Weights { shape, companions, width, own, total };
            weights.add_to_parents((1..shape.len() as u32).rev());
            return visit(&[], &weights);
        }

        let tallies: Vec<_> = tallies.collect();
        let mut entries = vec![Vec::new(); self.groups.len()];
        for (worker, tally) in (0_u32..).zip(&tallies) {
            let owned = (0..)
                .zip(&tally.owners)
                .filter_map(|(node, owner)| Some(((owner.checked_sub(1)?, node), node)));
            for ((group, node), slot) in owned.chain(tally.others.iter().map(|(key, slot)| (*key, *slot))) {
                entries[group as usize].push((node, worker, slot));
            }
        }
        let mut groups: Vec<_> = self.groups.iter().zip(entries).collect();
        groups.sort_by_key(|group| group.0);

        let zeros = || vec![0; shape.len() * width];
        let mut weights = Weights { shape, companions, width, own: zeros(), total: zeros() };
        let (mut reached, mut nodes) = (vec![false; shape.len()], Vec::new());
        for (values, entries) in groups {
            for (mut node, worker, slot) in entries {
                let (sums, range) = (tallies[worker as usize].slot(slot), weights.range(node));
                add_each(&mut weights.own[range.clone()], sums);
                add_each(&mut weights.total[range], sums);
                while !std::mem::replace(&mut reached[node as usize], true) {
                    nodes.push(node);
                    node = shape.parent[node as usize];
                }
            }
            if nodes.len() < shape.len() / 16 {
                nodes.sort_unstable();
            } else {
                nodes.clear();
                nodes.extend((0..shape.len() as u32).filter(|&node| reached[node as usize]));
            }
            weights.add_to_parents(nodes.iter().skip(1).rev().copied());
            visit(values, &weights)?;
            for node in nodes.drain(..) {
                let range = weights.range(node);
                weights.own[range.clone()].fill(0);
                weights.total[range].fill(0);
                reached[node as usize] = false;
            }
        }
        Ok(())
    }
}

/// The weights of one group, with a value for each metric.
pub(crate) struct Weights<'a> {
    pub shape: &'a Shape,
    companions: &'a [Companions],
    width: usize,
    own: Vec<u64>,
    total: Vec<u64>,
}

impl Weights<'_> {
    fn range(&self, node: u32) -> std::ops::Range<usize> {
        node as usize * self.width..(node as usize + 1) * self.width
    }

    pub fn own(&self, node: u32) -> &[u64] {
        &self.own[self.range(node)]
    }

    pub fn total(&self, node: u32) -> &[u64] {
        &self.total[self.range(node)]
    }

    /// Each metric's weight, from sums of these weights.
    pub fn each(&self, own: &[u64], total: &[u64]) -> Vec<Weight> {
        weights_of(self.companions, own, total)
    }

    pub fn is_live(&self, node: u32) -> bool {
        self.total(node).iter().any(|value| *value > 0)
    }

    /// The frames that have weight, in preorder.
    pub fn live(&self) -> impl Iterator<Item = u32> {
        let mut next = ROOT + 1;
        std::iter::from_fn(move || {
            loop {
                let (node, end) = (next, *self.shape.end.get(next as usize)?);
                if self.is_live(node) {
                    next += 1;
                    return Some(node);
                }
                next = end;
            }
        })
    }

    fn add_to_parents(&mut self, children_first: impl Iterator<Item = u32>) {
        for node in children_first {
            let (from, to) =
                (node as usize * self.width, self.shape.parent[node as usize] as usize * self.width);
            for metric in 0..self.width {
                let value = self.total[from + metric];
                add(&mut self.total[to + metric], value);
            }
        }
    }
}

/// Sums by location, in which a stack counts once however often it holds the location.
pub(crate) struct LocationSums {
    width: usize,
    /// For each location: its own weights, then its totals.
    sums: Vec<u64>,
    /// The end of the subtree that was last counted, or zero.
    counted_until: Vec<u32>,
    touched: Vec<u32>,
}

impl LocationSums {
    pub fn new(weighed: &Weighed) -> Self {
        let (width, locations) = (weighed.width, weighed.shape.locations.len());
        Self {
            width,
            sums: vec![0; 2 * width * locations],
            counted_until: vec![0; locations],
            touched: Vec::new(),
        }
    }

    /// Nodes must come in preorder.
    #[inline]
    pub fn add(&mut self, location: u32, weights: &Weights, node: u32) {
        let sums = &mut self.sums[2 * self.width * location as usize..][..2 * self.width];
        let (own, total) = sums.split_at_mut(self.width);
        add_each(own, weights.own(node));
        let until = &mut self.counted_until[location as usize];
        if node >= *until {
            self.touched.extend((*until == 0).then_some(location));
            *until = weights.shape.end[node as usize];
            add_each(total, weights.total(node));
        }
    }

    /// Gives each location with its own and total weights, and starts afresh.
    pub fn drain(&mut self, mut give: impl FnMut(u32, &[u64], &[u64])) {
        for location in self.touched.drain(..) {
            let sums = &mut self.sums[2 * self.width * location as usize..][..2 * self.width];
            give(location, &sums[..self.width], &sums[self.width..]);
            sums.fill(0);
            self.counted_until[location as usize] = 0;
        }
    }
}
