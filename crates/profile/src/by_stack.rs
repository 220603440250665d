//! The selected samples added up by stack, which an open profile keeps. Views of one selection differ only
//! in how they cut its stacks, so after the first of them none reads a sample.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::Result;
use crate::select::{SampleChoice, Selection};
use crate::shape::Shape;
use crate::weights::{add, add_each};

/// So that undoing a filter costs nothing.
const MAX_KEPT: usize = 4;
const MAX_KEPT_BYTES: usize = 32 << 20;

/// The latest comes first.
#[derive(Default)]
pub(crate) struct StackSumsCache(Mutex<VecDeque<(SampleChoice, Arc<Vec<StackSums>>)>>);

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
        let mut by_node = vec![0; shape.len() * width];
        for StackSums { segment, stacks, sums } in self.get(selection, shape)?.iter() {
            for (&stack, sums) in stacks.iter().zip(sums.chunks_exact(width)) {
                if selection.keeps_stack(*segment, stack) {
                    add_each(&mut by_node[shape.nodes[*segment][stack as usize] as usize * width..], sums);
                }
            }
        }
        Ok(by_node)
    }

    fn get(&self, selection: &Selection, shape: &Shape) -> Result<Arc<Vec<StackSums>>> {
        let (choice, kept) = (selection.sample_choice(), || self.0.lock().expect("no panic holds this lock"));
        if let Some((_, parts)) = kept().iter().find(|known| known.0 == choice) {
            return Ok(parts.clone());
        }
        let parts = Arc::new(add_up(&selection.with_every_stack(), shape)?);
        let bytes = |part: &StackSums| size_of_val(&part.stacks[..]) + size_of_val(&part.sums[..]);
        if parts.iter().map(bytes).sum::<usize>() <= MAX_KEPT_BYTES {
            let mut kept = kept();
            kept.push_front((choice, parts.clone()));
            kept.truncate(MAX_KEPT);
        }
        Ok(parts)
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
