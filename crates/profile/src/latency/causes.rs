//! Where the slow spans' time went that the usual ones' did not.
//!
//! The stacks of each state form a tree. A cause is the deepest node that has a notable share of the
//! extra time, less what deeper causes have taken. So time in one place is named by its innermost
//! function, and time that is spread thinly by the caller that it has in common.

use std::cmp::Reverse;

use farprof_wire::latency::{SLOW, SPAN, SPAN_TIME};
use farprof_wire::threading::WAIT_KIND;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::{Latency, RUNNING};
use crate::waits::site_of;
use crate::{Error, Key, Profile, Query, Result, Value, WaitFrame};

/// Of all the extra time: the least that a cause has.
const LEAST_SHARE: f64 = 0.01;
/// Of the extra running time. CPU samples scatter, where waits come from a few places.
const LEAST_RUNNING_SHARE: f64 = 0.1;
/// A cause moves down to a callee that has this much of it.
const MOST_SHARE: f64 = 0.8;

#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub struct SlowCause {
    /// `running`, or a `wait-kind`.
    pub state: String,
    /// Innermost first. It starts with at most one function of the system's or the language's.
    pub stack: Vec<WaitFrame>,
    /// The first of them that is the program's own.
    pub site: usize,
    /// What all the slow spans spent here, beyond what as many usual ones did.
    pub extra_time: u64,
    /// The mean time here of one slow span, and of one usual span.
    pub slow_mean: u64,
    pub usual_mean: u64,
}

struct Node {
    parent: Option<usize>,
    /// `None` for the root of a state. Its line is that of the heaviest stack through it.
    frame: Option<WaitFrame>,
    is_runtime: bool,
    heaviest: u64,
    /// Of usual spans, then of slow ones: what no deeper cause has taken.
    time: [f64; 2],
    /// The callee with the most extra time left.
    best_callee: Option<usize>,
}

/// The stacks of one state. Callers come before their callees.
#[derive(Default)]
struct Tree {
    nodes: Vec<Node>,
    /// By caller and the number of the function's name.
    places: FxHashMap<(usize, usize), usize>,
}

impl Node {
    fn new(parent: Option<usize>, is_runtime: bool) -> Self {
        Self { parent, frame: None, is_runtime, heaviest: 0, time: [0.0; 2], best_callee: None }
    }
}

impl Profile {
    /// The causes for each of `latencies`, the most extra time first.
    pub fn slow_causes(&self, query: &Query, latencies: &[Latency]) -> Result<Vec<Vec<SlowCause>>> {
        let mut trees: Vec<FxHashMap<String, Tree>> =
            latencies.iter().map(|_| FxHashMap::default()).collect();
        if self.metric(SPAN_TIME).is_some() && latencies.iter().any(|latency| latency.slow_count > 0) {
            let keys = [Key::named(SPAN), Key::named(SLOW), Key::named(WAIT_KIND)];
            let keys = [&keys[..], &[Key::Function, Key::Module, Key::SourceFile, Key::SourceLine]].concat();
            let mut names = FxHashMap::<String, usize>::default();
            self.walk_stacks(
                &Query { limit: None, ..self.spans_query(query, SPAN_TIME)? },
                &keys,
                |weighed| {
                    let [Value::Text(span), Value::Text(slow), state] = weighed.group else { return Ok(()) };
                    let Some(place) = latencies.iter().position(|latency| latency.span == *span) else {
                        return Ok(());
                    };
                    let state = if *state == Value::Missing { RUNNING.to_owned() } else { state.to_string() };
                    let (tree, is_slow, time) =
                        (trees[place].entry(state).or_default(), slow == "true", weighed.values[0]);
                    if tree.nodes.is_empty() {
                        tree.nodes.push(Node::new(None, false));
                    }
                    let own_frames = weighed.frames.len() - site_of(weighed.stack).0;
                    let mut node = 0;
                    for (depth, frame) in weighed.frames.iter().take(own_frames + 1).enumerate() {
                        let (function, next) = (frame.place().function, names.len());
                        let name = names
                            .get(function)
                            .copied()
                            .unwrap_or_else(|| *names.entry(function.to_owned()).or_insert(next));
                        node = *tree.places.entry((node, name)).or_insert_with(|| {
                            tree.nodes.push(Node::new(Some(node), depth == own_frames));
                            tree.nodes.len() - 1
                        });
                        let (own, weight) = (&mut tree.nodes[node], if is_slow { time } else { 0 });
                        if own.frame.is_none() || weight > own.heaviest {
                            (own.frame, own.heaviest) = (Some(frame.place().into()), weight);
                        }
                    }
                    tree.nodes[node].time[usize::from(is_slow)] += time as f64;
                    Ok::<_, Error>(())
                },
            )?;
        }
        Ok(latencies.iter().zip(trees).map(|(latency, trees)| causes_of(latency, trees)).collect())
    }
}

fn causes_of(latency: &Latency, trees: FxHashMap<String, Tree>) -> Vec<SlowCause> {
    let (slow, usual) =
        (latency.slow_count.max(1) as f64, latency.timed.saturating_sub(latency.slow_count).max(1) as f64);
    let extra = |node: &Node| node.time[1] - node.time[0] * slow / usual;
    let extra_of = |tree: &Tree| tree.nodes.iter().map(extra).sum::<f64>().max(0.0);
    let least = (LEAST_SHARE * trees.values().map(extra_of).sum::<f64>()).max(1.0);

    let mut causes = Vec::new();
    for (state, tree) in trees {
        let notable = if state == RUNNING { least.max(LEAST_RUNNING_SHARE * extra_of(&tree)) } else { least };
        let mut nodes = tree.nodes;
        for place in (0..nodes.len()).rev() {
            let (own, parent, time) = (extra(&nodes[place]), nodes[place].parent, nodes[place].time);
            match parent {
                Some(parent) if own < notable => {
                    nodes[parent].time = [0, 1].map(|side| nodes[parent].time[side] + time[side]);
                    if nodes[parent].best_callee.is_none_or(|best| extra(&nodes[best]) < own) {
                        nodes[parent].best_callee = Some(place);
                    }
                }
                None if own < least => {}
                _ => {
                    let mut deepest = place;
                    while let Some(callee) =
                        nodes[deepest].best_callee.filter(|best| extra(&nodes[*best]) >= MOST_SHARE * own)
                    {
                        deepest = callee;
                    }
                    let path = std::iter::successors(Some(deepest), |node| nodes[*node].parent);
                    causes.push(SlowCause {
                        state: state.clone(),
                        stack: path.filter_map(|node| nodes[node].frame.clone()).collect(),
                        site: nodes[deepest].is_runtime.into(),
                        extra_time: extra(&nodes[deepest]) as u64,
                        slow_mean: (nodes[deepest].time[1] / slow) as u64,
                        usual_mean: (nodes[deepest].time[0] / usual) as u64,
                    });
                }
            }
        }
    }
    causes.sort_by_cached_key(|cause| (Reverse(cause.extra_time), cause.state.clone(), cause.stack.clone()));
    causes
}
