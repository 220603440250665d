//! VTune's report options as a [`Query`], and its names for our keys and metrics.

use anyhow::Result;
use farprof_profile::{Filter, Key, LoopMode, Profile, Query, StackMode};
use farprof_wire::hpc::{EFFECTIVE_TIME, IMBALANCE_TIME, MPI_TIME, RANK, REGION, REGION_TIME, SPIN_TIME};
use farprof_wire::memory::{ALLOC_BYTES, ALLOC_COUNT, LEAKED_BYTES, PEAK_BYTES};
use farprof_wire::metrics::{CALLS, CPU_TIME, SAMPLES};
use farprof_wire::threading::{
    DOMAIN, FRAME, FRAME_COUNT, FRAME_TIME, TASK, TASK_COUNT, TASK_TIME, WAIT_COUNT, WAIT_OBJECT, WAIT_TIME,
};
use farprof_wire::{access, io, latency, polls, system};

use super::analyses::intel_name;
use super::grammar::{CommandLine, expand};
use super::refuse;

/// VTune's key, its header, and our key.
const KEYS: &[(&str, &str, &str)] = &[
    ("function", "Function", "function"),
    ("function-only", "Function", "function"),
    ("source-function", "Source Function", "function"),
    ("module", "Module", "module"),
    ("process", "Process", "process-name"),
    ("process-id", "PID", "pid"),
    ("thread", "Thread", "thread-name"),
    ("thread-id", "TID", "tid"),
    ("source-file", "Source File", "source-file"),
    ("source-file-path", "Source File Path", "source-file"),
    ("source-line", "Source Line", "source-line"),
    ("address", "Code Location", "address"),
    ("basic-block", "Basic Block", "block"),
    ("loop", "Loop", "loop"),
    ("cpuid", "Logical Core", "cpu"),
    ("task", "Task Type", "task"),
    ("task-domain", "Task Domain", DOMAIN),
    ("frame-domain", "Frame Domain", FRAME),
    ("region", "OpenMP Region", REGION),
    ("rank", "MPI Rank", RANK),
    ("computing-task", "Computing Task", farprof_wire::gpu::GPU_TASK),
    ("sync-obj", "Sync Object", WAIT_OBJECT),
    ("code-region-of-interest", "Code Region Of Interest", latency::SPAN),
    ("duration-type", "Slow", latency::SLOW),
    ("rx-queue", "Rx Queue", polls::RX_QUEUE),
    ("rx-batch-size", "Rx Batch Size", polls::BURST_SIZE),
    ("io-object", "I/O Object", io::IO_OBJECT),
    ("io-op", "I/O Operation", io::IO_OP),
    ("io-device", "Storage Device", io::IO_DEVICE),
    ("memory-object", "Memory Object", access::DATA_OBJECT),
    ("memory-field", "Memory Field", access::DATA_FIELD),
    ("cacheline", "Cacheline", access::CACHE_LINE),
    ("interrupt", "Interrupt", system::INTERRUPT),
    ("cgroup", "Control Group", system::CGROUP),
];

/// In the order of their columns. Any other metric but `samples` is an event.
const METRICS: &[(&str, &str)] = &[
    (farprof_wire::gpu::GPU_TIME, "GPU Time"),
    (farprof_wire::gpu::GPU_COUNT, "Instance Count"),
    (farprof_wire::gpu::GPU_BYTES, "Transfer Size"),
    (CPU_TIME, "CPU Time"),
    (EFFECTIVE_TIME, "CPU Time:Effective Time"),
    (SPIN_TIME, "CPU Time:Spin Time"),
    (access::ACCESS_TIME, "Memory Access Time"),
    (access::ACCESS_COUNT, "Sampled Accesses"),
    (access::ACCESS_LATENCY, "Total Latency (cycles)"),
    (WAIT_TIME, "Wait Time"),
    (WAIT_COUNT, "Wait Count"),
    (latency::SPAN_TIME, "Region Time"),
    (latency::SPAN_COUNT, "Instance Count"),
    (polls::POLLS, "Rx Polls"),
    (polls::PACKETS, "Rx Packets"),
    (MPI_TIME, "MPI Time"),
    (REGION_TIME, "OpenMP Region Time"),
    (IMBALANCE_TIME, "OpenMP Potential Gain"),
    (CALLS, "Estimated Call Count"),
    (LEAKED_BYTES, "Allocation/Deallocation Delta"),
    (ALLOC_BYTES, "Allocation Size"),
    (ALLOC_COUNT, "Allocations"),
    (PEAK_BYTES, "Peak Size"),
    (io::IO_BYTES, "I/O Bytes"),
    (io::IO_COUNT, "I/O Operation Count"),
    (io::IO_TIME, "I/O Time"),
    (system::INTERRUPT_TIME, "Interrupt Time"),
    (system::INTERRUPT_COUNT, "Interrupt Count"),
];

/// These have columns only in a report by one of their keys.
const SPAN_METRICS: &[(&str, &str, &[&str])] = &[
    (TASK_TIME, "Task Time", &[TASK, DOMAIN]),
    (TASK_COUNT, "Task Count", &[TASK, DOMAIN]),
    (FRAME_TIME, "Frame Time", &[FRAME]),
    (FRAME_COUNT, "Frame Count", &[FRAME]),
];

pub fn span_metrics(keys: &[Key], profile: &Profile) -> impl Iterator<Item = String> {
    let is_wanted = |own: &[&str]| keys.iter().any(|key| own.contains(&key.name()));
    let wanted =
        SPAN_METRICS.iter().filter(move |known| is_wanted(known.2) && profile.metric(known.0).is_some());
    wanted.map(|known| known.0.to_owned())
}

pub fn key_names() -> impl Iterator<Item = &'static str> + Clone {
    KEYS.iter().map(|key| key.0)
}

/// VTune's name for the key, its header, and our key.
pub fn key(typed: &str) -> Result<(&'static str, &'static str, Key)> {
    let unknown = format!("farprof cannot group or filter by `{typed}`; -group-by=? lists what it can");
    let by_header = KEYS.iter().find(|key| key.1.eq_ignore_ascii_case(typed)).map(|key| key.0);
    let name = by_header.map_or_else(|| expand(typed, key_names(), &unknown), Ok)?;
    KEYS.iter()
        .find(|key| key.0 == name)
        .map_or_else(|| refuse(unknown), |key| Ok((key.0, key.1, Key::named(key.2))))
}

pub fn metric_header(metric: &str, profile: &Profile) -> String {
    if let Some(known) = SPAN_METRICS.iter().find(|known| known.0 == metric) {
        return known.1.to_owned();
    }
    match METRICS.iter().find(|known| known.0 == metric) {
        Some(known) => known.1.to_owned(),
        None if is_events(profile) && metric != SAMPLES => {
            format!("Hardware Event Count:{}", intel_name(metric))
        }
        None => metric.to_owned(),
    }
}

/// Whether an event was sampled, or no metric has a column of its own.
pub fn is_events(profile: &Profile) -> bool {
    let is_known = |name: &str| METRICS.iter().any(|known| known.0 == name);
    let samples_event = |series: &farprof_wire::Series| matches!(&series.metrics[..], [event, count, ..] if count.name == SAMPLES && !is_known(&event.name));
    profile.series().any(samples_event) || !profile.metrics.iter().any(|metric| is_known(&metric.name))
}

/// The metrics that a report has columns for, in their order.
pub fn metrics(profile: &Profile) -> Vec<String> {
    let place = |name: &String| METRICS.iter().position(|known| known.0 == name);
    let mut names: Vec<_> = profile.metrics.iter().map(|metric| metric.name.clone()).collect();
    let is_alone = names.len() == 1;
    names.retain(|name| is_alone || place(name).is_some() || is_events(profile) && name != SAMPLES);
    names.sort_by_key(|name| place(name).unwrap_or(METRICS.len()));
    names
}

pub fn of(line: &CommandLine, profile: &Profile) -> Result<Query> {
    let choice = |name, choices: &'static [&'static str]| {
        let unknown = |typed| format!("-{name} takes {}, not `{typed}`", choices.join(" or "));
        line.value(name).map(|typed| expand(typed, choices.iter().copied(), &unknown(typed))).transpose()
    };
    // A filter with no operator names a column, and selects everything.
    let filters = line.values("filter").filter(|filter| filter.contains('=')).map(|text| {
        let filter: Filter = text.parse()?;
        let typed = text.split(['!', '=']).next().unwrap_or_default().trim();
        Ok(Filter { key: key(typed)?.2, ..filter })
    });
    let as_samples = choice("show-as", &["values", "samples", "percent"])? == Some("samples");
    Ok(Query {
        metrics: if as_samples { vec![SAMPLES.to_owned()] } else { metrics(profile) },
        filters: filters.collect::<Result<_>>()?,
        time_filter: line.value("time-filter").map(str::to_owned),
        no_inline: choice("inline-mode", &["on", "off"])? == Some("off"),
        stack_mode: match choice("call-stack-mode", &["user-only", "user-plus-one", "all"])? {
            Some("user-only") => StackMode::Own,
            Some("user-plus-one") => StackMode::OwnPlusOne,
            _ => StackMode::All,
        },
        loop_mode: match choice("loop-mode", &["function-only", "loop-only", "loop-and-function"])? {
            Some("loop-only") => LoopMode::LoopOnly,
            Some("loop-and-function") => LoopMode::LoopAndFunction,
            _ => LoopMode::FunctionOnly,
        },
        ..Query::default()
    })
}
