//! The settings that each analysis takes with `--knob`.

use std::collections::BTreeMap;

use farprof_wire::Analysis;

use crate::UsageError;

/// Gives the value as the collector reads it, or says what is expected.
type Check = fn(&str) -> Result<String, &'static str>;

const INTERPRETER: (&str, Check) = ("interpreter-frames", switch);
const SAMPLING: (&str, Check) = ("sampling", sampling);

fn knobs(analysis: Analysis) -> &'static [(&'static str, Check)] {
    match analysis {
        Analysis::Hotspots => &[
            ("call-counts", switch),
            ("count-functions", list),
            ("stack-memory", switch),
            INTERPRETER,
            SAMPLING,
        ],
        Analysis::MemoryConsumption => &[("exact", switch), ("sample-bytes", interval)],
        Analysis::Threading => &[INTERPRETER, SAMPLING],
        Analysis::HwEvents => &[("events", list), INTERPRETER],
        Analysis::PerformanceSnapshot => &[],
    }
}

fn switch(value: &str) -> Result<String, &'static str> {
    match value.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok("true".to_owned()),
        "false" | "no" | "off" | "0" => Ok("false".to_owned()),
        _ => Err("true or false"),
    }
}

fn sampling(value: &str) -> Result<String, &'static str> {
    if matches!(value, "cpu-clock" | "cycles") { Ok(value.to_owned()) } else { Err("cpu-clock or cycles") }
}

fn interval(value: &str) -> Result<String, &'static str> {
    let bytes = value.parse::<u32>().ok().filter(|bytes| (1..=1 << 30).contains(bytes));
    bytes.map(|bytes| bytes.to_string()).ok_or("a whole number above zero, and at most 1073741824")
}

/// It is passed on as typed, since a name may hold commas and spaces.
fn list(value: &str) -> Result<String, &'static str> {
    let has_gap = value.split(',').any(|name| name.trim().is_empty());
    if has_gap { Err("names with commas between them") } else { Ok(value.to_owned()) }
}

/// A later setting replaces an earlier one.
pub fn parse(analysis: Analysis, settings: &[String]) -> Result<BTreeMap<String, String>, UsageError> {
    let parse = |setting: &String| {
        let (name, value) = setting.split_once('=').unwrap_or((setting, ""));
        let find = |analysis| knobs(analysis).iter().find(|(known, _)| *known == name);
        let Some((_, check)) = find(analysis) else {
            let known: Vec<&str> = knobs(analysis).iter().map(|(name, _)| *name).collect();
            let step = match Analysis::ALL.into_iter().find(|other| find(*other).is_some()) {
                Some(other) => format!("It belongs to `farprof collect {}`.", other.name()),
                None if known.is_empty() => "It has no knobs.".to_owned(),
                None => format!("Its knobs are: {}.", known.join(", ")),
            };
            return Err(format!("{} has no knob `{name}`\n{step}", analysis.name()));
        };
        let value = check(value).map_err(|wanted| {
            format!("the knob `{name}` takes {wanted}, not `{value}`\nWrite --knob {name}=VALUE.")
        })?;
        Ok((name.to_owned(), value))
    };
    let knobs: BTreeMap<_, _> = settings.iter().map(parse).collect::<Result<_, _>>().map_err(UsageError)?;
    if knobs.get("exact").is_some_and(|exact| exact == "true") && knobs.contains_key("sample-bytes") {
        let text =
            "exact=true records every call, so it takes no sample-bytes\nGive only one of the two knobs.";
        return Err(UsageError(text.to_owned()));
    }
    Ok(knobs)
}
