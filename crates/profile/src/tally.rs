//! Adds the selected samples up on the nodes of a shape, for each group of samples.

use std::sync::Mutex;

use crate::Result;
use crate::groups::{Groups, Memo};
use crate::select::{Batch, Selection};
use crate::shape::{ROOT, Shape};
use crate::weights::{add, add_each};

/// A group's list is merged when it is this many times as long as after its last merge.
const GROWTH: usize = 2;
const MIN_MERGED: usize = 1024;

/// With `width` values for each node.
pub(crate) enum Tally {
    /// Every node's sums, when there are no groups.
    Dense(Vec<u64>),
    /// By the group's number. A hash table of groups and nodes would miss the CPU's caches on each sample.
    Listed(Vec<List>),
}

/// Values in no set order. A node can come many times.
#[derive(Default)]
pub(crate) struct List {
    nodes: Vec<u32>,
    values: Vec<u64>,
    merged: usize,
}

impl List {
    pub fn entries(&self, width: usize) -> impl Iterator<Item = (u32, &[u64])> {
        self.nodes.iter().copied().zip(self.values.chunks_exact(width))
    }

    /// Leaves one entry for each node. `places` has a zero for each node, before and after.
    fn merge(&mut self, width: usize, places: &mut [u32]) {
        let mut kept = 0;
        for entry in 0..self.nodes.len() {
            let node = self.nodes[entry];
            let (before, own) = self.values.split_at_mut(entry * width);
            if let Some(place) = places[node as usize].checked_sub(1) {
                add_each(&mut before[place as usize * width..], &own[..width]);
            } else {
                self.values.copy_within(entry * width..(entry + 1) * width, kept * width);
                self.nodes[kept] = node;
                kept += 1;
                places[node as usize] = kept as u32;
            }
        }
        self.nodes.truncate(kept);
        self.values.truncate(kept * width);
        self.nodes.iter().for_each(|node| places[*node as usize] = 0);
        self.merged = kept;
    }
}

impl Tally {
    /// Without `has_frames`, all goes on the root.
    pub fn of(selection: &Selection, shape: &Shape, has_frames: bool, groups: &Groups) -> Result<Self> {
        let width = selection.metrics.len();
        let nodes_of =
            |batch: &mut Batch| if has_frames { batch.nodes(shape) } else { Ok(vec![ROOT; batch.len()]) };
        if groups.keys.is_empty() {
            if let Some(cache) = selection.profile.stack_sums.as_ref().filter(|_| has_frames) {
                return cache.by_node(selection, shape).map(Self::Dense);
            }
            let each = selection.fold(
                || vec![0; shape.len() * width],
                |sums, batch| {
                    let nodes = nodes_of(batch)?;
                    for metric in 0..width {
                        let values = batch.values(metric)?;
                        for (row, &node) in nodes.iter().enumerate() {
                            add(&mut sums[node as usize * width + metric], values.get(row));
                        }
                    }
                    Ok(())
                },
            )?;
            let sum = |mut sums: Vec<u64>, more: Vec<u64>| {
                add_each(&mut sums, &more);
                sums
            };
            return Ok(Self::Dense(each.into_iter().reduce(sum).unwrap_or_default()));
        }

        let lists = boxcar::Vec::<Mutex<List>>::new();
        selection.fold(
            || (Memo::new(&groups.keys), vec![0; shape.len()]),
            |(memo, places), batch| {
                let (nodes, numbers) = (nodes_of(batch)?, groups.of_batch(memo, batch)?);
                let columns = (0..width).map(|metric| batch.values(metric)).collect::<Result<Vec<_>>>()?;
                let mut end = 0;
                for run in numbers.chunk_by(PartialEq::eq) {
                    let rows = end..end + run.len();
                    end = rows.end;
                    let list = loop {
                        match lists.get(run[0] as usize) {
                            Some(list) => break list,
                            None => _ = lists.push(Mutex::default()),
                        }
                    };
                    let list = &mut *list.lock().expect("no panic holds this lock");
                    if !has_frames {
                        list.nodes.resize(1, ROOT);
                        list.values.resize(width, 0);
                        for (sum, column) in list.values.iter_mut().zip(&columns) {
                            *sum = rows.clone().fold(*sum, |sum, row| sum.saturating_add(column.get(row)));
                        }
                        continue;
                    }
                    list.nodes.extend(&nodes[rows.clone()]);
                    let first = list.values.len();
                    list.values.resize(first + rows.len() * width, 0);
                    for (metric, column) in columns.iter().enumerate() {
                        let slots = list.values[first + metric..].iter_mut().step_by(width);
                        slots.zip(rows.clone()).for_each(|(slot, row)| *slot = column.get(row));
                    }
                    if list.nodes.len() >= GROWTH * list.merged.max(MIN_MERGED) {
                        list.merge(width, places);
                    }
                }
                Ok(())
            },
        )?;
        Ok(Self::Listed(lists.into_iter().map(|list| list.into_inner().unwrap_or_default()).collect()))
    }

    /// The sum of each of the first `metrics` values.
    pub fn totals(&self, width: usize, metrics: usize) -> Vec<u64> {
        let mut totals = vec![0; metrics];
        let mut add_all =
            |values: &[u64]| values.chunks_exact(width).for_each(|sums| add_each(&mut totals, sums));
        match self {
            Self::Dense(sums) => add_all(sums),
            Self::Listed(lists) => lists.iter().for_each(|list| add_all(&list.values)),
        }
        totals
    }
}
