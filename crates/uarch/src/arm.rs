//! Arm's telemetry specifications, as its telemetry-solution repository has them.

use std::collections::BTreeMap;

use farprof_wire::uarch::Scale;
use serde::Deserialize;
use serde_json::Value;

use crate::model::metric_name;
use crate::processor::integer;
use crate::{Definition, Event, MAX_LEVEL, MAX_NODES, Model, Processor, Result, formula};

#[derive(Deserialize)]
pub struct Specification {
    product_configuration: BTreeMap<String, Value>,
    #[serde(default)]
    events: BTreeMap<String, EventEntry>,
    #[serde(default)]
    metrics: BTreeMap<String, Metric>,
    #[serde(default)]
    groups: Value,
    #[serde(default)]
    methodologies: Value,
}

#[derive(Deserialize)]
struct EventEntry {
    code: Option<String>,
}

#[derive(Deserialize, Default)]
#[serde(default)]
struct Metric {
    formula: String,
    units: String,
    description: String,
}

fn texts(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

/// Arm gives no periods. A slot or an operation comes several times a cycle, and a miss far less often.
fn period(event: &str) -> u64 {
    let has = |parts: &[&str]| parts.iter().any(|part| event.contains(part));
    match () {
        _ if has(&["SLOT", "OP_", "INST_"]) => 10_000_003,
        _ if has(&["REFILL", "MIS", "WALK"]) => 100_003,
        _ => 2_000_003,
    }
}

impl Specification {
    pub fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json).map_err(|error| error.to_string())
    }

    fn number(&self, key: &str) -> Option<u32> {
        let value = self.product_configuration.get(key)?;
        value.as_u64().or_else(|| integer(value.as_str()?))?.try_into().ok()
    }

    /// How far its revision is from the processor's, if it is for that processor. The least is the one to use:
    /// the first that is no older, or else the newest.
    pub fn distance(&self, processor: Processor) -> Option<(bool, u64)> {
        let Processor::Arm { implementer, part, revision } = processor else { return None };
        let in_order = |(major, minor): (u32, u32)| u64::from(major) << 32 | u64::from(minor);
        let own = in_order((self.number("major_revision")?, self.number("minor_revision")?));
        (self.number("implementer")? == implementer && self.number("part_num")? == part)
            .then(|| (own < in_order(revision), own.abs_diff(in_order(revision))))
    }

    pub fn add_to(&self, model: &mut Model) -> Result<()> {
        for (name, entry) in &self.events {
            if let Some(code) = entry.code.as_deref().and_then(integer) {
                model.events.insert(name.to_uppercase(), Event::general(code, period(name)));
            }
        }
        if let Some(name) = self.product_configuration.get("product_name").and_then(Value::as_str) {
            model.name = name.to_owned();
        }
        model.cycles = "CPU_CYCLES".to_owned();
        model.slots = Some((model.cycles.clone(), self.number("num_slots").unwrap_or(1).clamp(1, 64)));
        let mut nodes = Vec::new();
        for root in texts(&self.tree()["root_nodes"]) {
            self.add_branch(root, 1, &mut nodes)?;
        }
        if !nodes.is_empty() {
            model.nodes = nodes;
        }
        Ok(())
    }

    fn tree(&self) -> &Value {
        &self.methodologies["topdown_methodology"]["decision_tree"]
    }

    fn node(&self, name: &str, level: u8, scale: impl Fn(&str) -> Scale) -> Result<Definition> {
        let metric =
            self.metrics.get(name).ok_or_else(|| format!("its tree names `{name}`, which is no metric"))?;
        let formula = formula::parse(&metric.formula, &|event| Ok(formula::event(&event.to_uppercase())));
        Ok(Definition {
            name: metric_name(name),
            level,
            scale: scale(&metric.units),
            description: metric.description.clone(),
            formula: formula.map_err(|cause| format!("its formula cannot be read: {cause}")),
        })
    }

    /// What follows a node is more nodes, or groups of measures that explain it.
    fn add_branch(&self, name: &str, level: u8, nodes: &mut Vec<Definition>) -> Result<()> {
        if level >= MAX_LEVEL || nodes.len() > MAX_NODES {
            return Err(format!("its tree has a circle, or over {MAX_NODES} nodes"));
        }
        let share = |units: &str| Scale::Share(units.trim_start_matches("percent of ").to_owned());
        nodes.push(self.node(
            name,
            level,
            |units| if level == 1 { share(units) } else { Scale::OfParent },
        )?);
        let mut entries = self.tree()["metrics"].as_array().into_iter().flatten();
        let Some(entry) = entries.find(|entry| entry["name"] == name) else { return Ok(()) };
        let mut measures = Vec::new();
        for item in texts(&entry["next_items"]).take(MAX_NODES) {
            if self.metrics.contains_key(item) {
                self.add_branch(item, level + 1, nodes)?;
            }
            for measure in texts(&self.groups["metrics"][item]["metrics"]) {
                if !measures.contains(&measure) && measures.len() < MAX_NODES {
                    measures.push(measure);
                }
            }
        }
        for measure in measures {
            nodes.push(self.node(measure, level + 1, |units| Scale::Measure(units.replace("percent", "%")))?);
        }
        Ok(())
    }
}
