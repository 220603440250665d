//! Call trees, top-down and inverted, pruned to what can be shown.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::BuildHasher;

use farprof_wire::Metric;
use rustc_hash::{FxBuildHasher, FxHashMap};
use serde::Serialize;

use crate::shape::{ROOT, Shape};
use crate::table::{Order, key_values};
use crate::weights::{Weights, add_each};
use crate::{Error, Key, Place, Profile, Query, Result, Row, Value};

#[derive(Debug, Clone, Default, PartialEq)]
pub struct TreeOptions {
    /// From the innermost frames out to their callers.
    pub inverted: bool,
    /// Leaves out nodes lighter than this share of the whole, or of the node zoomed to.
    pub min_share: f64,
    /// Leaves out the children of nodes lighter than this share, except on the path zoomed to.
    pub open_share: f64,
    /// Leaves out what is more than this many levels below the node zoomed to.
    pub levels: Option<usize>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub struct TreeNode {
    pub depth: usize,
    /// An index into [`CallTree::nodes`].
    pub parent: Option<usize>,
    /// Whether it stands for a group of samples, such as a thread, rather than a frame.
    pub is_group: bool,
    /// Whether some of its children were left out.
    pub pruned: bool,
    #[serde(flatten)]
    pub row: Row,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct CallTree {
    pub keys: Vec<Key>,
    pub metrics: Vec<Metric>,
    pub totals: Vec<u64>,
    /// In preorder, heaviest sibling first. The list is flat, so depth costs no recursion.
    pub nodes: Vec<TreeNode>,
    /// With [`Query::find`]: the first metric's weight in the frames that match, at and below the node
    /// zoomed to, and that node's. It counts the nodes that were left out too.
    pub found: Option<[u64; 2]>,
    /// Whether each node's total is only own weight, of the function at its root.
    pub splits_own: bool,
}

impl CallTree {
    /// A node's function, or else the values that it has.
    pub fn label(&self, node: &TreeNode) -> String {
        let has_function = self.keys.contains(&Key::Function);
        let shown = |key: &Key| key.is_of_frames() != node.is_group && !(has_function && *key == Key::Module);
        let values = self.keys.iter().zip(&node.row.keys).filter(|pair| shown(pair.0));
        Vec::from_iter(values.map(|pair| pair.1.to_string())).join(" ")
    }
}

impl Row {
    /// Tells a node from its siblings, under any filter, and keeps a deep path short enough for a URL.
    pub fn step(&self) -> u32 {
        FxBuildHasher.hash_one(&self.keys) as u32
    }
}

impl Profile {
    /// Keys of samples give the first level, and keys of frames (or functions) the rest. With a
    /// function, the tree starts there. The limit keeps the heaviest nodes.
    pub fn tree(&self, query: &Query, options: &TreeOptions) -> Result<CallTree> {
        let mut keys = query.keys_or(&[]);
        if !keys.iter().any(Key::is_of_frames) || query.function.is_some() {
            let missing = [Key::Function, Key::Module].into_iter().filter(|key| !keys.contains(key));
            keys.extend(missing.collect::<Vec<_>>());
        }
        let mut weighed = self.weigh(query, &keys)?;
        let order = Order::TOTAL.or_as_asked(query, &keys, &weighed.metrics)?;
        let focus =
            query.function.as_ref().map(|name| self.locations_of(name, &weighed.shape)).transpose()?;
        let whole = weighed.totals[0];
        let finds = query.finder();
        let is_found = |location| {
            let place = self.names.place(location);
            let mut shown = keys
                .iter()
                .filter(|key| key.is_of_frames() && !(keys.contains(&Key::Function) && **key == Key::Module));
            shown.any(|key| finds(&place.value(key).to_string()))
        };
        let matches: Option<Vec<_>> =
            query.find.as_ref().map(|_| weighed.shape.locations.iter().map(is_found).collect());
        let (mut nodes, mut found) = (Vec::new(), [0; 2]);
        weighed.each_group(|group, weights| {
            let (zoom, focus) = (&query.zoom[..], focus.as_deref());
            let grower = Grower { profile: self, keys: &keys, options, zoom, group, weights, focus };
            let zoomed_to = grower.grow(whole, query.row_limit(), &mut nodes);
            if let Some(matches) = &matches {
                add_each(&mut found, &grower.weigh_matches(&zoomed_to, matches));
            }
            Ok::<_, Error>(())
        })?;
        let nodes = in_preorder(nodes, query.row_limit(), order);
        let (found, splits_own) = (matches.map(|_| found), options.inverted && focus.is_none());
        Ok(CallTree { keys, metrics: weighed.metrics, totals: weighed.totals, nodes, found, splits_own })
    }

    /// Whether each location of `shape` is in the function.
    pub(crate) fn locations_of(&self, function: &str, shape: &Shape) -> Result<Vec<bool>> {
        let names = self.functions_called(function, shape)?;
        Ok(shape.locations.iter().map(|at| at.function.is_some_and(|name| names.contains(&name))).collect())
    }
}

/// A node of the shape, and the node whose weight it carries.
type Cursor = (u32, u32);

/// The nodes of the shape that make one node of the tree.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Branch {
    total: Vec<u64>,
    location: Reverse<u32>,
    parent: Option<usize>,
    cursors: Vec<Cursor>,
}

struct Grower<'a> {
    profile: &'a Profile,
    keys: &'a [Key],
    options: &'a TreeOptions,
    zoom: &'a [u32],
    group: &'a [Value],
    weights: &'a Weights<'a>,
    focus: Option<&'a [bool]>,
}

impl Grower<'_> {
    /// Adds the heaviest nodes of one group, each after its parent. Gives the cursors of the node zoomed to.
    fn grow(&self, mut whole: u64, limit: usize, nodes: &mut Vec<TreeNode>) -> Vec<Cursor> {
        let (first, zoom) = (nodes.len(), self.zoom);
        let mut zoomed_to = if zoom.is_empty() { self.starts() } else { Vec::new() };
        let total = self.weights.total(ROOT).to_vec();
        let mut waiting = BinaryHeap::new();
        if self.group.is_empty() {
            waiting.extend(self.branches(self.starts().into_iter(), None));
        } else if self.weights.is_live(ROOT) {
            waiting.push(Branch { total, location: Reverse(u32::MAX), parent: None, cursors: Vec::new() });
        }
        while let Some(branch) = waiting.pop() {
            let depth = branch.parent.map_or(0, |parent| nodes[parent].depth + 1);
            let is_group = branch.cursors.is_empty();
            let is_under =
                |share: f64| depth >= zoom.len() && branch.total[0] < (whole as f64 * share) as u64;
            let is_last =
                self.options.levels.is_some_and(|levels| depth + 1 >= zoom.len().saturating_add(levels));
            let (too_light, is_closed) =
                (is_under(self.options.min_share), is_last || is_under(self.options.open_share));
            let row = (!too_light && nodes.len() - first < limit).then(|| self.row(&branch, nodes));
            let on_path = |row: &Row| zoom.get(depth).is_none_or(|step| *step == row.step());
            let Some(row) = row.filter(on_path) else {
                branch.parent.into_iter().for_each(|parent| nodes[parent].pruned = true);
                continue;
            };
            if depth + 1 == zoom.len() {
                whole = branch.total[0];
                zoomed_to = if is_group { self.starts() } else { branch.cursors.clone() };
            }
            let (shape, index) = (self.weights.shape, Some(nodes.len()));
            let cursors = branch.cursors.iter();
            let children = if is_group {
                self.branches(self.starts().into_iter(), index)
            } else if self.options.inverted {
                let callers = cursors.map(|&(node, origin)| (shape.parent[node as usize], origin));
                self.branches(callers.filter(|cursor| cursor.0 != ROOT), index)
            } else {
                self.branches(
                    cursors.flat_map(|cursor| shape.children(cursor.0)).map(|node| (node, node)),
                    index,
                )
            };
            let pruned = is_closed && !children.is_empty();
            nodes.push(TreeNode { depth, parent: branch.parent, is_group, pruned, row });
            waiting.extend(children.into_iter().filter(|_| !is_closed));
        }
        zoomed_to
    }

    /// The weight that passes through a location that `matches`, from these cursors on, and all their weight.
    fn weigh_matches(&self, cursors: &[Cursor], matches: &[bool]) -> [u64; 2] {
        let (shape, mut sums) = (self.weights.shape, [0; 2]);
        let is_match = |node: u32| matches[shape.location[node as usize] as usize];
        let mut is_below_match = vec![false; if self.options.inverted { shape.len() } else { 0 }];
        for node in 1..is_below_match.len() {
            is_below_match[node] = is_below_match[shape.parent[node] as usize] || is_match(node as u32);
        }
        for &(start, origin) in cursors {
            let (carried, mut node) = (self.carried(origin)[0], start);
            let mut found = if is_below_match.get(start as usize) == Some(&true) { carried } else { 0 };
            while !self.options.inverted && node < shape.end[start as usize] {
                let is_live = self.weights.is_live(node);
                found += if is_live && is_match(node) { self.weights.total(node)[0] } else { 0 };
                node = if is_live && !is_match(node) { node + 1 } else { shape.end[node as usize] };
            }
            add_each(&mut sums, &[found, carried]);
        }
        sums
    }

    fn starts(&self) -> Vec<Cursor> {
        let (shape, mut until) = (self.weights.shape, 0);
        let nodes: Vec<u32> = match self.focus {
            // Only the outermost call of a recursion, so that no sample counts twice.
            Some(focus) => (self.weights.live())
                .filter(|&node| {
                    let starts = node >= until && focus[shape.location[node as usize] as usize];
                    until = if starts { shape.end[node as usize] } else { until };
                    starts
                })
                .collect(),
            None if self.options.inverted => self.weights.live().collect(),
            None => shape.children(ROOT).collect(),
        };
        nodes.into_iter().map(|node| (node, node)).collect()
    }

    fn carried(&self, origin: u32) -> &[u64] {
        if self.options.inverted && self.focus.is_none() {
            self.weights.own(origin)
        } else {
            self.weights.total(origin)
        }
    }

    fn branches(&self, cursors: impl Iterator<Item = Cursor>, parent: Option<usize>) -> Vec<Branch> {
        let mut branches = FxHashMap::default();
        for cursor in cursors.filter(|cursor| self.carried(cursor.1).iter().any(|value| *value > 0)) {
            let (location, carried) =
                (self.weights.shape.location[cursor.0 as usize], self.carried(cursor.1));
            let branch = branches.entry(location).or_insert_with(|| Branch {
                total: vec![0; carried.len()],
                location: Reverse(location),
                parent,
                cursors: Vec::new(),
            });
            add_each(&mut branch.total, carried);
            branch.cursors.push(cursor);
        }
        branches.into_values().collect()
    }

    fn row(&self, branch: &Branch, nodes: &[TreeNode]) -> Row {
        let mut own = vec![0; branch.total.len()];
        if !self.options.inverted || branch.parent.is_none_or(|parent| nodes[parent].is_group) {
            branch.cursors.iter().for_each(|cursor| add_each(&mut own, self.weights.own(cursor.0)));
        }
        let location = self.weights.shape.locations.get(branch.location.0 as usize);
        let mut keys = key_values(
            self.keys,
            self.group,
            &location.map_or(Place::default(), |at| self.profile.names.place(at)),
        );
        if location.is_none() {
            keys.iter_mut()
                .zip(self.keys)
                .filter(|pair| pair.1.is_of_frames())
                .for_each(|pair| *pair.0 = Value::Missing);
        }
        Row { keys, weights: self.weights.each(&own, &branch.total) }
    }
}

/// Keeps the heaviest nodes, and puts them in order. Each parent comes before its children in `nodes`.
fn in_preorder(mut nodes: Vec<TreeNode>, limit: usize, order: Order) -> Vec<TreeNode> {
    let mut kept: Vec<usize> = (0..nodes.len()).collect();
    kept.sort_by_key(|&index| Reverse(nodes[index].row.weights[0].total));
    for dropped in kept.split_off(limit.min(kept.len())) {
        nodes[dropped].parent.into_iter().for_each(|parent| nodes[parent].pruned = true);
    }
    kept.sort_by(|&a, &b| {
        nodes[a].parent.cmp(&nodes[b].parent).then_with(|| order.compare(&nodes[a].row, &nodes[b].row))
    });
    let parents: Vec<_> = kept.iter().map(|&index| nodes[index].parent).collect();
    let children = |parent| {
        &kept[parents.partition_point(|own| *own < parent)..parents.partition_point(|own| *own <= parent)]
    };

    let mut nodes: Vec<_> = nodes.into_iter().map(Some).collect();
    let mut waiting: Vec<_> = children(None).iter().rev().map(|&root| (root, None)).collect();
    let mut ordered = Vec::with_capacity(kept.len());
    while let Some((index, parent)) = waiting.pop() {
        waiting.extend(children(Some(index)).iter().rev().map(|&child| (child, Some(ordered.len()))));
        ordered.extend(nodes[index].take().map(|node| TreeNode { parent, ..node }));
    }
    ordered
}
