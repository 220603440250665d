//! Intel's tables, as github.com/intel/perfmon has them.

use std::collections::{BTreeMap, HashMap};

use farprof_wire::uarch::{Core, Scale};
use serde::Deserialize;

use crate::formula::{self, Formula};
use crate::model::{GENERAL, metric_name};
use crate::processor::{field, integer};
use crate::{Definition, Event, Model, Processor, Result};

/// The tables give the events of fixed counters made-up codes. These are the kernel's.
const FIXED_EVENTS: [(&str, u64); 5] = [
    ("INST_RETIRED.ANY", 0xc0),
    ("CPU_CLK_UNHALTED.THREAD", 0x3c),
    ("CPU_CLK_UNHALTED.THREAD_ANY", 0x3c),
    ("CPU_CLK_UNHALTED.CORE", 0x3c),
    ("CPU_CLK_UNHALTED.REF", 0x300),
];
/// Each field of an event, with its first bit in `config`.
const FIELDS: [(&str, u32); 8] = [
    ("EventCode", 0),
    ("UMask", 8),
    ("EdgeDetect", 18),
    ("AnyThread", 21),
    ("Invert", 23),
    ("CounterMask", 24),
    ("Equal", 36),
    ("UMaskExt", 40),
];

/// The paths of a core's tables, below the directory of `mapfile.csv`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Files {
    pub events: Option<String>,
    pub metrics: Option<String>,
    pub latencies: Option<String>,
}

/// Whether a key such as `GenuineIntel-6-55-[01234]` stands for the processor.
fn is_key_of(key: &str, processor: Processor) -> bool {
    let (Processor::Intel { family, model, stepping }, parts) =
        (processor, key.split('-').collect::<Vec<_>>())
    else {
        return false;
    };
    matches!(parts[..], [_, own_family, own_model, ref steppings @ ..]
        if own_family.parse() == Ok(family)
            && u32::from_str_radix(own_model, 16) == Ok(model)
            && steppings.iter().all(|list| list.chars().any(|digit| digit.to_digit(16) == Some(stepping))))
}

pub fn files(mapfile: &str, core: &Core) -> Result<Files> {
    let role = match &*core.pmu {
        "cpu_atom" => "Atom",
        "cpu_lowpower" => "LowPower_Atom",
        _ => "Core",
    };
    let (mut files, processor) = (Files::default(), Processor::of(core));
    let mut reader =
        csv::ReaderBuilder::new().flexible(true).trim(csv::Trim::All).from_reader(mapfile.as_bytes());
    for row in reader.records() {
        let row = row.map_err(|error| error.to_string())?;
        let cell = |column| row.get(column).unwrap_or_default();
        let file = match cell(3) {
            _ if !is_key_of(cell(0), processor) || !["", role].contains(&cell(6)) => continue,
            "core" | "hybridcore" => &mut files.events,
            "metrics" => &mut files.metrics,
            "retire latency" => &mut files.latencies,
            _ => continue,
        };
        file.get_or_insert(cell(2).trim_start_matches('/').to_owned());
    }
    Ok(files)
}

pub fn add_events(model: &mut Model, json: &str) -> Result<()> {
    #[derive(Deserialize)]
    struct File {
        #[serde(rename = "Events")]
        events: Vec<HashMap<String, serde_json::Value>>,
    }
    for fields in serde_json::from_str::<File>(json).map_err(|error| error.to_string())?.events {
        let text = |name: &str| fields.get(name).and_then(|value| value.as_str()).unwrap_or_default();
        let name = text("EventName").to_uppercase();
        let event =
            event(&name, &text).map_err(|field| format!("the {field} of {name} is not understood"))?;
        model.events.insert(name, event);
    }
    Ok(())
}

/// The error is the name of a field.
fn event<'a>(name: &str, text: &impl Fn(&str) -> &'a str) -> Result<Event, &'static str> {
    // An event with two registers has two codes. The kernel takes the first, and moves it if need be.
    let number = |field: &'static str| match text(field).split(',').next().unwrap_or_default() {
        "" => Ok(0),
        first => integer(first).ok_or(field),
    };
    let mut config = 0;
    for (field, first_bit) in FIELDS {
        config |= Some(number(field)?).filter(|value| *value <= 0xff).ok_or(field)? << first_bit;
    }
    let bit = |number: &str| integer(number).filter(|bit| *bit < 32).map(|bit| 1_u64 << bit).ok_or("Counter");
    let counters = match text("Counter").strip_prefix("Fixed counter") {
        Some(fixed) => {
            if let Some((_, code)) = FIXED_EVENTS.iter().find(|known| known.0 == name) {
                config = config & !0xffff | code;
            }
            bit(fixed)? << 32
        }
        None if text("Counter").is_empty() => GENERAL,
        None => text("Counter").split(',').try_fold(0, |all, number| bit(number).map(|bit| all | bit))?,
    };
    let register = number("MSRIndex")?;
    Ok(Event {
        config: [config, if register == 0 { 0 } else { number("MSRValue")? }],
        counters,
        register: (register != 0).then(|| (register, text("MSRIndex").split(',').count())),
        period: Some(number("SampleAfterValue")?).filter(|period| *period > 0).unwrap_or(2_000_003),
    })
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Alias {
    name: String,
    alias: String,
}

#[derive(Deserialize, Default)]
#[serde(rename_all = "PascalCase", default)]
struct Metric {
    metric_name: String,
    level: u8,
    category: String,
    count_domain: String,
    brief_description: String,
    events: Vec<Alias>,
    constants: Vec<Alias>,
    formula: String,
}

/// The mean cycles that an instruction with each event takes to retire.
pub fn latencies(json: &str) -> Result<BTreeMap<String, f64>> {
    #[derive(Deserialize)]
    struct File {
        #[serde(rename = "Data")]
        data: BTreeMap<String, BTreeMap<String, f64>>,
    }
    let file: File = serde_json::from_str(json).map_err(|error| error.to_string())?;
    Ok(file.data.into_iter().filter_map(|(event, figures)| Some((event, *figures.get("MEAN")?))).collect())
}

/// NaN for one that is not known.
fn constant(name: &str, core: &Core) -> f64 {
    match name {
        "HYPERTHREADING_ON" => u8::from(core.smt).into(),
        "THREADS_PER_CORE" => (1 + u8::from(core.smt)).into(),
        // Formulas divide the TSC's ticks by the duration, so both are given for a second. The kernel
        // sets BogoMIPS to twice the TSC's megahertz.
        "SYSTEM_TSC_FREQ" => {
            field(core, "bogomips").and_then(|text| text.parse::<f64>().ok()).unwrap_or(f64::NAN) * 5e5
        }
        "DURATIONTIMEINMILLISECONDS" => 1000.0,
        number => number.parse().unwrap_or(f64::NAN),
    }
}

fn formula_of(metric: &Metric, core: &Core, latencies: &BTreeMap<String, f64>) -> Result<Formula> {
    formula::parse(&metric.formula, &|alias| {
        let named = |list: &[Alias]| {
            list.iter().find(|known| known.alias == alias).map(|known| known.name.to_uppercase())
        };
        if let Some(event) = named(&metric.events) {
            return Ok(match event.strip_suffix(":RETIRE_LATENCY") {
                Some(event) => formula::number(latencies.get(event).copied().unwrap_or(f64::NAN)),
                None => formula::event(event.trim_end_matches(":PERF_METRICS")),
            });
        }
        let name = named(&metric.constants).ok_or_else(|| format!("`{alias}` stands for nothing"))?;
        Ok(formula::number(constant(&name, core)))
    })
}

/// Replaces the model's nodes, if the table has a tree.
pub fn add_tree(model: &mut Model, json: &str, core: &Core, latencies: &BTreeMap<String, f64>) -> Result<()> {
    #[derive(Deserialize)]
    struct File {
        #[serde(rename = "Metrics")]
        metrics: Vec<Metric>,
    }
    let mut metrics = serde_json::from_str::<File>(json).map_err(|error| error.to_string())?.metrics;
    metrics.retain(|metric| {
        metric.category == "TMA"
            && !["Info_", "Bottleneck_"].iter().any(|kind| metric.metric_name.starts_with(kind))
    });
    let node = |metric: &Metric| {
        let whole = match metric.count_domain.split('_').next() {
            Some("Slots") => "slots",
            Some("Uops") => "µops",
            _ => "cycles",
        };
        Definition {
            name: metric_name(&metric.metric_name),
            // `ParentCategory` is missing or stale in several tables.
            level: metric.level,
            scale: Scale::Share(whole.to_owned()),
            description: metric.brief_description.clone(),
            formula: formula_of(metric, core, latencies)
                .map_err(|cause| format!("its formula cannot be read: {cause}")),
        }
    };
    if !metrics.is_empty() {
        model.nodes = metrics.iter().map(node).collect();
    }
    Ok(())
}
