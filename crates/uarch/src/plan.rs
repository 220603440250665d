//! Decides what to count and to sample for a model's tree, and ties its formulas to those counters.
//!
//! The tree for the run comes from counts. By function it comes from samples of each event, since a count
//! that is read at a sample belongs to all that ran since the sample before.

use std::collections::BTreeSet;

use farprof_wire::uarch::{Core, Node, Term, Tree, TreeCounter};

use crate::formula::{self, Formula};
use crate::groups::Groups;
use crate::{Definition, Event, MAX_COUNTERS, MAX_LEVEL, MAX_NODES, Model, Result};

/// Sampled events times CPUs. The kernel copies each for every new thread, at about a microsecond apiece.
const MAX_SAMPLED: usize = 4096;
/// What every core with a tree has beside a watchdog and our cycles, for when they could not be tried.
const FEWEST_FREE_COUNTERS: u32 = 3;
/// With a table's own periods, the eight events of a group could take 12,000 samples a second.
const PERIOD_FACTOR: u64 = 3;
const FIXED_SLOTS: &str = "TOPDOWN.SLOTS";
/// The kernel's names for the events of Intel's metrics register, in the order of their codes.
const METRICS_ALIASES: [&str; 8] = [
    "topdown-retiring",
    "topdown-bad-spec",
    "topdown-fe-bound",
    "topdown-be-bound",
    "topdown-heavy-ops",
    "topdown-br-mispredict",
    "topdown-fetch-lat",
    "topdown-mem-bound",
];

#[derive(Debug, Clone, Copy, Default)]
pub struct Request {
    /// The deepest level to count, and to sample.
    pub depth: Option<u8>,
    pub function_depth: Option<u8>,
    pub frequency: Option<u32>,
}

fn is_of_metrics_register(event: &str) -> bool {
    event == FIXED_SLOTS || event.starts_with("PERF_METRICS.")
}

/// A node's formula for counts, or for samples, in events that this core has.
fn in_events(node: &Definition, model: &Model, core: &Core, for_samples: bool) -> Result<Formula> {
    let lists = |alias: &str| core.aliases.iter().any(|own| own == alias);
    let is_offered = |name: &String| {
        let code = model.event(name).map_or(0, |event| event.config[0] >> 8) as usize;
        lists("slots") && METRICS_ALIASES.get(code.wrapping_sub(0x80)).is_none_or(|alias| lists(alias))
    };
    let formula = formula::substitute(node.formula.as_ref()?, |name| {
        let stands_in = is_of_metrics_register(name) && (for_samples || !is_offered(name));
        match if stands_in { model.stand_ins.get(name) } else { model.replacements.get(name) } {
            Some(other) => Ok(other.clone()),
            None if stands_in => Err(format!("the target does not offer {name}")),
            None => Ok(formula::event(name)),
        }
    })?;
    if formula.iter().any(|term| matches!(term, Term::Number(number) if number.is_nan())) {
        return Err("its formula needs a latency or a constant that the tables do not give".to_owned());
    }
    formula::events(&formula).try_for_each(|name| model.event(name).map(drop))?;
    Ok(formula)
}

fn distinct(formulas: impl IntoIterator<Item = impl AsRef<[Term<String>]>>) -> BTreeSet<String> {
    formulas
        .into_iter()
        .flat_map(|formula| formula::events(formula.as_ref()).cloned().collect::<Vec<_>>())
        .collect()
}

fn check_shape(nodes: &[Definition]) -> Result<()> {
    let levels_above = [0].into_iter().chain(nodes.iter().map(|node| node.level));
    match nodes
        .iter()
        .zip(levels_above)
        .find(|(node, above)| !(1..=(*above).min(MAX_LEVEL - 1) + 1).contains(&node.level))
    {
        _ if nodes.len() > MAX_NODES => Err(format!("the tree has over {MAX_NODES} nodes")),
        Some((node, _)) => Err(format!("the tree's node {} has no node above it", node.name)),
        None => Ok(()),
    }
}

/// Also gives the deepest level that is sampled, if it had to be limited.
pub fn plan(model: &Model, core: &Core, request: Request) -> Result<(Tree, Option<u8>)> {
    check_shape(&model.nodes)?;
    let (slots, slots_per_count) = model.slots.clone().ok_or("the tables have no event for slots")?;
    let definitions: Vec<_> =
        model.nodes.iter().filter(|node| node.level <= request.depth.unwrap_or(MAX_LEVEL)).collect();
    let counted: Vec<_> = definitions.iter().map(|node| in_events(node, model, core, false)).collect();
    let mut sampled: Vec<_> =
        definitions.iter().map(|node| in_events(node, model, core, true).ok()).collect();

    let deepest = definitions.iter().map(|node| node.level).max().unwrap_or(0);
    let is_affordable = |depth: &u8| {
        let wanted = definitions.iter().zip(&sampled).filter(|(node, _)| node.level <= *depth);
        distinct(wanted.filter_map(|(_, formula)| formula.as_ref())).len() * core.cpus as usize <= MAX_SAMPLED
    };
    let affordable = (3..=deepest).take_while(is_affordable).last().unwrap_or(2);
    for (node, formula) in definitions.iter().zip(&mut sampled) {
        formula.take_if(|_| node.level > request.function_depth.unwrap_or(affordable));
    }

    let to_sample = distinct(sampled.iter().flatten());
    let all = &distinct(counted.iter().flatten()) | &to_sample;
    if all.len() > MAX_COUNTERS / 4 {
        return Err(format!("the tree has over {} events", MAX_COUNTERS / 4));
    }
    // Nearly every formula divides by these, so they take no turns. The first is the source of `slots`.
    let mut pinned = vec![vec![&*slots]];
    pinned.extend((slots != model.cycles && all.contains(&model.cycles)).then(|| vec![&*model.cycles]));
    let metrics =
        all.iter().map(String::as_str).filter(|name| is_of_metrics_register(name) && *name != FIXED_SLOTS);
    if all.iter().any(|name| is_of_metrics_register(name)) {
        // The kernel wants them in one group, after the slots.
        pinned.push([FIXED_SLOTS].into_iter().chain(metrics).collect());
    }
    let in_turns = |formula: &Formula| -> Result<Vec<(&str, Event)>> {
        let own = distinct([formula]);
        let names =
            all.iter().filter(|name| own.contains(*name) && !pinned.iter().flatten().any(|own| own == name));
        names.map(|name| Ok((name.as_str(), model.event(name)?))).collect()
    };

    let free =
        core.free_counters.unwrap_or(FEWEST_FREE_COUNTERS).saturating_sub((slots != model.cycles).into());
    let mut groups = Groups::new(free as usize);
    let mut by_level: Vec<_> = (0..definitions.len()).collect();
    by_level.sort_by_key(|node| definitions[*node].level);
    let mut scattered = Vec::new();
    for node in by_level {
        let events = counted[node].as_ref().map_or(Ok(Vec::new()), in_turns)?;
        if !groups.add_together(&events) {
            scattered.extend(events);
        }
        // Samples of two events are taken apart anyway.
        scattered.extend(sampled[node].as_ref().map_or(Ok(Vec::new()), in_turns)?);
    }
    groups.add_anywhere(&scattered);

    let named = groups.groups.iter().map(|group| group.iter().map(|event| event.0).collect());
    let (mut counters, mut starts) = (Vec::<TreeCounter>::new(), Vec::new());
    for (number, group) in pinned.iter().cloned().chain(named).enumerate() {
        starts.push(counters.len());
        for name in group {
            let event = model.event(name)?;
            let is_sampled =
                name == slots || to_sample.contains(name) && counters.iter().all(|own| own.event != name);
            let base =
                event.period.min(1 << 40) * if name == slots { PERIOD_FACTOR } else { 2 * PERIOD_FACTOR } / 2;
            counters.push(TreeCounter {
                event: name.to_owned(),
                config: event.config,
                group: number as u16,
                is_pinned: number < pinned.len(),
                // Odd, so as not to keep step with a loop.
                period: is_sampled
                    .then(|| (base * 1000 / u64::from(request.frequency.unwrap_or(1000).max(1))) | 1),
            });
        }
    }
    if counters.len() > MAX_COUNTERS {
        return Err(format!("the tree needs over {MAX_COUNTERS} counters"));
    }

    // The first counter of an event is the one that is sampled.
    let first = |name: &String| counters.iter().position(|counter| counter.event == *name);
    let bind = |formula: &Formula, together: &[&str]| {
        formula::substitute(formula, |name| {
            let beside =
                groups.place_of(name, together).map(|(group, place)| starts[pinned.len() + group] + place);
            let counter =
                beside.or_else(|| first(name)).ok_or_else(|| format!("no counter can count {name}"))?;
            Ok(vec![Term::Count(counter as u16)])
        })
    };
    let node =
        |((definition, counted), sampled): ((&&Definition, &Result<Formula>), &Option<Formula>)| Node {
            name: definition.name.clone(),
            level: definition.level,
            scale: definition.scale.clone(),
            description: definition.description.chars().take(600).collect(),
            counted: counted.clone().and_then(|formula| {
                bind(&formula, &in_turns(&formula)?.iter().map(|event| event.0).collect::<Vec<_>>())
            }),
            sampled: sampled.as_ref().and_then(|formula| bind(formula, &[]).ok()),
        };
    let nodes = definitions.iter().zip(&counted).zip(&sampled).map(node).collect();
    let limit = Some(affordable).filter(|depth| request.function_depth.is_none() && *depth < deepest);
    Ok((
        Tree { processor: model.name.clone(), pmu: core.pmu.clone(), slots_per_count, counters, nodes },
        limit,
    ))
}
