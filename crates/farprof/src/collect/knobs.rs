//! The settings that each analysis takes with `--knob`.

use farprof_wire::Analysis;
use farprof_wire::collector::Knobs;

use crate::UsageError;

/// Sets a knob from what the user typed, or says what is expected.
type Setter = fn(&mut Knobs, &str) -> Result<(), &'static str>;

const INTERPRETER: (&str, Setter) =
    ("interpreter-frames", |knobs, value| switch(value).map(|on| knobs.interpreter_frames = on));
const SAMPLING: (&str, Setter) = ("sampling", |knobs, value| is_cycles(value).map(|on| knobs.cycles = on));

fn knobs(analysis: Analysis) -> &'static [(&'static str, Setter)] {
    match analysis {
        Analysis::Hotspots => &[
            ("call-counts", |knobs, value| switch(value).map(|on| knobs.call_counts = on)),
            ("count-functions", |knobs, value| list(value).map(|names| knobs.count_functions = names)),
            ("stack-memory", |knobs, value| switch(value).map(|on| knobs.stack_memory = on)),
            INTERPRETER,
            SAMPLING,
        ],
        Analysis::MemoryConsumption => &[
            ("exact", |knobs, value| switch(value).map(|on| knobs.exact = on)),
            ("probes", |knobs, value| switch(value).map(|on| knobs.probes = on)),
            ("sample-bytes", |knobs, value| interval(value).map(|bytes| knobs.sample_bytes = Some(bytes))),
        ],
        Analysis::Threading | Analysis::Latency => &[INTERPRETER, SAMPLING],
        Analysis::HwEvents => {
            &[("events", |knobs, value| list(value).map(|names| knobs.events = names)), INTERPRETER]
        }
        Analysis::MemoryAccess => &[
            ("heap", |knobs, value| switch(value).map(|on| knobs.leaves_heap_unnamed = !on)),
            ("min-block-bytes", |knobs, value| {
                interval(value).map(|bytes| knobs.min_block_bytes = Some(bytes))
            }),
            ("precise", |knobs, value| switch(value).map(|on| knobs.precise = on)),
            ("events", |knobs, value| list(value).map(|names| knobs.events = names)),
            INTERPRETER,
        ],
        Analysis::UarchExploration => &[
            ("depth", |knobs, value| level(value).map(|level| knobs.depth = Some(level))),
            ("function-depth", |knobs, value| level(value).map(|level| knobs.function_depth = Some(level))),
            INTERPRETER,
        ],
        Analysis::PerformanceSnapshot => &[],
        Analysis::HpcPerformance | Analysis::GpuOffload => &[INTERPRETER, SAMPLING],
        Analysis::Io | Analysis::SystemOverview => &[INTERPRETER],
    }
}

pub fn names(analysis: Analysis) -> Vec<&'static str> {
    knobs(analysis).iter().map(|(name, _)| *name).collect()
}

fn switch(value: &str) -> Result<bool, &'static str> {
    match value.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err("true or false"),
    }
}

fn is_cycles(value: &str) -> Result<bool, &'static str> {
    match value {
        "cycles" => Ok(true),
        "cpu-clock" => Ok(false),
        _ => Err("cpu-clock or cycles"),
    }
}

fn level(value: &str) -> Result<u8, &'static str> {
    value.parse().ok().filter(|level| *level > 0).ok_or("a level of the tree, from 1")
}

fn interval(value: &str) -> Result<u32, &'static str> {
    let bytes = value.parse().ok().filter(|bytes| (1..=1 << 30).contains(bytes));
    bytes.ok_or("a whole number above zero, and at most 1073741824")
}

/// A name may hold commas and spaces, as a template's does.
fn list(value: &str) -> Result<Vec<String>, &'static str> {
    if value.split(',').any(|name| name.trim().is_empty()) {
        return Err("names with commas between them");
    }
    Ok(farprof_demangle::split_list(value).into_iter().map(String::from).collect())
}

/// A later setting replaces an earlier one.
pub fn parse(analysis: Analysis, settings: &[String]) -> Result<Knobs, UsageError> {
    let mut parsed = Knobs::default();
    for setting in settings {
        let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
        let find = |analysis| knobs(analysis).iter().find(|(known, _)| *known == name);
        let Some((_, set)) = find(analysis) else {
            let known = names(analysis);
            let step = match Analysis::ALL.into_iter().find(|other| find(*other).is_some()) {
                Some(other) => format!("It belongs to `farprof collect {}`.", other.name()),
                None if known.is_empty() => "It has no knobs.".to_owned(),
                None => format!("Its knobs are: {}.", known.join(", ")),
            };
            return Err(UsageError(format!("{} has no knob `{name}`\n{step}", analysis.name())));
        };
        set(&mut parsed, value).map_err(|wanted| {
            UsageError(format!("the knob `{name}` takes {wanted}, not `{value}`\nWrite --knob {name}=VALUE."))
        })?;
    }
    if parsed.exact && parsed.sample_bytes.is_some() {
        let text =
            "exact=true records every call, so it takes no sample-bytes\nGive only one of the two knobs.";
        return Err(UsageError(text.to_owned()));
    }
    Ok(parsed)
}
