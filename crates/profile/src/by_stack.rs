//! The selected samples added up by stack, which an open profile keeps. Views of one selection differ only
//! in how they cut its stacks, so after the first of them none reads a sample.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use farprof_wire::Metric;

use crate::Result;
use crate::select::{SampleChoice, Selection};
use crate::shape::Shape;
use crate::weights::{add, add_each};

/// So that undoing a filter costs nothing.
const MAX_KEPT: usize = 4;
const MAX_KEPT_BYTES: usize = 32 << 20;

/// The latest comes first.
#[derive(Default)]
pub(crate) struct StackSumsCache(Mutex<VecDeque<Arc<Sums>>>);

struct Sums {
    choice: SampleChoice,
    metrics: Vec<Metric>,
    parts: Vec<StackSums>,
}

/// Of some of a segment's samples.
struct StackSums {
    segment: usize,
    stacks: Vec<u32>,
    /// For each of `stacks`, one for each metric.
    sums: Vec<u64>,
}

impl StackSumsCache {
    /// Every node's sums, with one for each metric.
    pub fn by_node(&self, selection: &Selection, shape: &Shape) -> Result<Vec<u64>> {
        let width = selection.metrics.len();
        let (mut by_node, kept) = (vec![0; shape.len() * width], self.get(selection, shape)?);
        for StackSums { segment, stacks, sums } in &kept.parts {
            for (&stack, sums) in stacks.iter().zip(sums.chunks_exact(kept.metrics.len())) {
                if selection.keeps_stack(*segment, stack) {
                    let node = shape.nodes[*segment][stack as usize] as usize;
                    add_each(&mut by_node[node * width..], &sums[..width]);
                }
            }
        }
        Ok(by_node)
    }

    /// They may have more metrics, after those of the selection.
    fn get(&self, selection: &Selection, shape: &Shape) -> Result<Arc<Sums>> {
        let (choice, kept) = (selection.sample_choice(), || self.0.lock().expect("no panic holds this lock"));
        let serves =
            |known: &&Arc<Sums>| known.choice == choice && known.metrics.starts_with(&selection.metrics);
        if let Some(known) = kept().iter().find(serves) {
            return Ok(known.clone());
        }
        let parts = add_up(&selection.with_every_stack(), shape)?;
        let new = Arc::new(Sums { choice, metrics: selection.metrics.clone(), parts });
        let bytes = |part: &StackSums| size_of_val(&part.stacks[..]) + size_of_val(&part.sums[..]);
        if new.parts.iter().map(bytes).sum::<usize>() <= MAX_KEPT_BYTES {
            let mut kept = kept();
            kept.push_front(new.clone());
            kept.truncate(MAX_KEPT);
        }
        Ok(new)
    }
}

/// Any shape will do: it only tells how many stacks each segment has.
fn add_up(selection: &Selection, shape: &Shape) -> Result<Vec<StackSums>> {
    let width = selection.metrics.len();
    // `places` has one more than each stack's index in the last of `parts`, or zero.
    let workers = selection.fold(<(Vec<StackSums>, Vec<u32>)>::default, |(parts, places), batch| {
        let segment = batch.segment.index;
        let count = shape.nodes[segment].len();
        let mut part = parts.pop_if(|last| last.segment == segment).unwrap_or_else(|| {
            *places = vec![0; count];
            StackSums { segment, stacks: Vec::new(), sums: Vec::new() }
        });
        let mut rows = batch.stacks(count)?;
        for stack in &mut rows {
            let place = &mut places[*stack as usize];
            if *place == 0 {
                part.stacks.push(*stack);
                *place = part.stacks.len() as u32;
            }
            *stack = *place - 1;
        }
        part.sums.resize(part.stacks.len() * width, 0);
        for metric in 0..width {
            let values = batch.values(metric)?;
            for (row, &place) in rows.iter().enumerate() {
                add(&mut part.sums[place as usize * width + metric], values.get(row));
            }
        }
        parts.push(part);
        Ok(())
    })?;
    Ok(workers.into_iter().flat_map(|worker| worker.0).collect())
}
