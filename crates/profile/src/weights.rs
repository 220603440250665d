//! Each node's own and total weights, for each group of samples.

use std::sync::Arc;

use farprof_wire::Metric;

use crate::groups::Groups;
use crate::shape::{Detail, ROOT, Shape};
use crate::tally::{List, Tally};
use crate::weight::{Companions, weights_of};
use crate::{Key, Profile, Query, Result, Value, Weight, parallel};

pub(crate) fn add(sum: &mut u64, value: u64) {
    *sum = sum.saturating_add(value);
}

pub(crate) fn add_each(sums: &mut [u64], values: &[u64]) {
    sums.iter_mut().zip(values).for_each(|(sum, value)| add(sum, *value));
}

/// The selected samples, added up by group and node.
pub(crate) struct Weighed {
    pub metrics: Vec<Metric>,
    pub totals: Vec<u64>,
    /// Only the root, when no key of frames was asked for.
    pub shape: Arc<Shape>,
    companions: Vec<Companions>,
    /// How many values are added up: the metrics, then their companions.
    width: usize,
    groups: Vec<Vec<Value>>,
    tally: Tally,
}

impl Profile {
    pub(crate) fn weigh(&self, query: &Query, keys: &[Key]) -> Result<Weighed> {
        let mut selection = self.select(query)?;
        let companions = self.add_companions(&mut selection.metrics);
        let has_frames = keys.iter().any(Key::is_of_frames);
        let shape = if has_frames { self.shape(Detail::new(keys, query))? } else { Arc::new(Shape::root()) };
        let (groups, width) = (Groups::new(keys), selection.metrics.len());
        let tally = Tally::of(&selection, &shape, has_frames, &groups)?;
        let totals = tally.totals(width, companions.len());
        selection.metrics.truncate(companions.len());
        Ok(Weighed {
            metrics: selection.metrics,
            totals,
            shape,
            companions,
            width,
            groups: groups.into_values(),
            tally,
        })
    }
}

impl Weighed {
    /// Visits the groups in the order of their values. With no keys of samples there is one.
    pub fn each_group<E>(
        &mut self,
        mut visit: impl FnMut(&[Value], &Weights) -> Result<(), E>,
    ) -> Result<(), E> {
        let lists = match &mut self.tally {
            Tally::Dense(own) => {
                let (own, Self { shape, companions, width, .. }) = (std::mem::take(own), &*self);
                let mut weights = Weights { shape, companions, width: *width, total: own.clone(), own };
                weights.add_to_parents((1..shape.len() as u32).rev());
                return visit(&[], &weights);
            }
            Tally::Listed(lists) => std::mem::take(lists),
        };
        let none = List::default();
        let mut groups: Vec<_> =
            self.groups.iter().zip(lists.iter().chain(std::iter::repeat(&none))).collect();
        groups.sort_by_key(|group| group.0);
        let mut loader = GroupLoader::new(self);
        groups.into_iter().try_for_each(|(values, list)| visit(values, loader.load(list)))
    }

    /// Visits the groups in parallel, and gives each worker's state.
    pub fn fold_groups<S: Send>(
        &mut self,
        new_state: impl Fn(&Self) -> S + Sync,
        visit: impl Fn(&mut S, &[Value], &Weights) + Sync,
    ) -> Result<Vec<S>> {
        let Tally::Listed(lists) = &self.tally else {
            let mut state = new_state(self);
            let visited = self.each_group(|values, weights| {
                visit(&mut state, values, weights);
                Ok(())
            });
            return visited.map(|()| vec![state]);
        };
        let groups: Vec<_> = self.groups.iter().zip(lists).collect();
        let states = parallel::fold(
            &groups,
            || (new_state(self), GroupLoader::new(self)),
            |(state, loader), (values, list)| {
                visit(state, values, loader.load(list));
                Ok(())
            },
        )?;
        Ok(states.into_iter().map(|(state, _)| state).collect())
    }
}

/// Gives the weights of one group after another, at a cost that grows with the group and not the shape.
struct GroupLoader<'a> {
    weights: Weights<'a>,
    reached: Vec<bool>,
    /// The nodes that were reached.
    nodes: Vec<u32>,
}

impl<'a> GroupLoader<'a> {
    fn new(Weighed { shape, companions, width, .. }: &'a Weighed) -> Self {
        let [own, total] = [(); 2].map(|()| vec![0; shape.len() * width]);
        let weights = Weights { shape, companions, width: *width, own, total };
        Self { weights, reached: vec![false; shape.len()], nodes: Vec::new() }
    }

    fn load(&mut self, list: &List) -> &Weights<'a> {
        let Self { weights, reached, nodes } = self;
        let shape = weights.shape;
        if nodes.len() < shape.len() / 16 {
            for node in nodes.iter().copied() {
                let range = weights.range(node);
                weights.own[range.clone()].fill(0);
                weights.total[range].fill(0);
                reached[node as usize] = false;
            }
        } else {
            weights.own.fill(0);
            weights.total.fill(0);
            reached.fill(false);
        }
        nodes.clear();
        for (mut node, values) in list.entries(weights.width) {
            let range = weights.range(node);
            add_each(&mut weights.own[range.clone()], values);
            add_each(&mut weights.total[range], values);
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
        weights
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
