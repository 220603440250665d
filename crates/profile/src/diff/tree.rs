//! Both sides' call trees as one, for a differential flame graph.

use farprof_wire::Metric;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{Change, Comparison};
use crate::shape::Numbering;
use crate::weights::add;
use crate::{Error, Key, Result, Weight};

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct DiffNode {
    pub depth: usize,
    /// An index into [`DiffTree::nodes`].
    pub parent: Option<usize>,
    pub function: String,
    #[serde(rename = "self")]
    pub own: Change,
    pub total: Change,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct DiffTree {
    pub metric: Metric,
    pub total: Change,
    /// In preorder, with siblings in order of name. A node can have weight on one side only.
    pub nodes: Vec<DiffNode>,
}

impl Comparison<'_> {
    /// The top-down tree, without nodes that are under `min_share` of every run.
    pub fn tree(&self, min_share: f64) -> Result<DiffTree> {
        let runs = self.run_count();
        // A node is its parent and its function. Node zero is above the outermost frames.
        let (mut functions, mut nodes) = (Numbering::<String>::default(), Numbering::<(u32, u32)>::default());
        nodes.id((u32::MAX, u32::MAX));
        let mut weights = vec![Weight::default(); runs];
        self.each_run(|index, run, query| {
            let (mut path, mut names) = (vec![0], FxHashMap::default());
            run.walk_stacks(query, &[Key::Function], |visit| {
                path.truncate(visit.shared_frames + 1);
                for stack in &visit.frames[visit.shared_frames..] {
                    let name = names
                        .entry(stack.place_id())
                        .or_insert_with(|| functions.id(stack.place().function.to_owned()));
                    path.push(nodes.id((path[path.len() - 1], *name)));
                }
                weights.resize(nodes.values.len() * runs, Weight::default());
                let own = visit.values[0];
                weights[path[path.len() - 1] as usize * runs + index] = Weight::new(own, own);
                Ok::<_, Error>(())
            })
        })?;
        for (node, &(parent, _)) in nodes.values.iter().enumerate().skip(1).rev() {
            for run in 0..runs {
                let total = weights[node * runs + run].total;
                add(&mut weights[parent as usize * runs + run].total, total);
            }
        }

        let of = |node: usize| &weights[node * runs..][..runs];
        let mut children = FxHashMap::<usize, Vec<(&str, usize)>>::default();
        for (node, &(parent, function)) in nodes.values.iter().enumerate().skip(1) {
            let mut parts = of(node).iter().zip(of(0));
            if parts
                .any(|(part, whole)| part.total > 0 && part.total as f64 >= min_share * whole.total as f64)
            {
                children
                    .entry(parent as usize)
                    .or_default()
                    .push((&functions.values[function as usize], node));
            }
        }
        let whole = self.gap(of(0), &[]);
        let (mut ordered, mut waiting) = (Vec::<DiffNode>::new(), vec![("", 0, None)]);
        while let Some((function, node, parent)) = waiting.pop() {
            let index = (node > 0).then_some(ordered.len());
            if node > 0 {
                let (depth, (own, total)) = (
                    parent.map_or(0, |parent: usize| ordered[parent].depth + 1),
                    self.changes(&whole, of(node), &[]),
                );
                ordered.push(DiffNode { depth, parent, function: function.to_owned(), own, total });
            }
            let mut below = children.remove(&node).unwrap_or_default();
            below.sort_unstable();
            waiting.extend(below.into_iter().rev().map(|(function, child)| (function, child, index)));
        }
        Ok(DiffTree { metric: self.metric.clone(), total: whole.alone(), nodes: ordered })
    }
}
