//! VTune's analyses and knobs, as ours.

use anyhow::Result;
use farprof_wire::Analysis;

use super::grammar::{CommandLine, expand};
use super::options::{Action, OFF, ON};
use super::refuse;

/// Each with the suffix of its results.
const ANALYSES: &[(&str, &str, Analysis)] = &[
    ("hotspots", "hs", Analysis::Hotspots),
    ("advanced-hotspots", "ah", Analysis::Hotspots),
    ("threading", "tr", Analysis::Threading),
    ("concurrency", "cc", Analysis::Threading),
    ("locksandwaits", "lw", Analysis::Threading),
    ("anomaly-detection", "ad", Analysis::Latency),
    ("memory-consumption", "mc", Analysis::MemoryConsumption),
    ("memory-access", "macc", Analysis::MemoryAccess),
    ("performance-snapshot", "ps", Analysis::PerformanceSnapshot),
    ("uarch-exploration", "ue", Analysis::UarchExploration),
    ("general-exploration", "ge", Analysis::UarchExploration),
    ("hpc-performance", "hpc", Analysis::HpcPerformance),
    ("io", "io", Analysis::Io),
    ("disk-io", "io", Analysis::Io),
    ("system-overview", "so", Analysis::SystemOverview),
    ("gpu-offload", "go", Analysis::GpuOffload),
    ("xpu-offload", "xo", Analysis::GpuOffload),
];

const WAITS_OR_EVENTS: &str = "A run records waits or events. Collect each in a run of its own.";
const SNAPSHOT: &str = "The nearest is `-collect performance-snapshot`.";
const WAITS: &str = "`-collect threading` gives waits for disks, sockets and devices by stack.";
const SYSTEM: &str = "The nearest is `-collect system-overview`.";

/// Each with the nearest that we have.
const LACKING: &[(&str, &str)] = &[
    ("throttling", SNAPSHOT),
    ("gpu-hotspots", "`-collect gpu-offload` times each kernel, but does not look inside it."),
    ("graphics-rendering", WAITS),
    ("fpga-interaction", WAITS),
    ("platform-profiler", SYSTEM),
];

#[derive(Clone, Copy)]
enum Knob {
    Interval,
    Detail,
    CallCounts,
    Polls,
    Events,
    /// `hw` asks for the cycles counter, and `sw` for the timer.
    Sampling,
    /// Any value but `off` and `false` asks for waits.
    Waits,
    OpenMp,
    /// One of `memory-access`, by our name for it.
    Objects(&'static str),
    Bandwidth,
    Moot(&'static str),
    /// Only this value is what farprof does. The text gives the alternative.
    Only(&'static str, &'static str),
}

const NO_UNCORE: &str =
    "`-collect io` gives the bytes of each file, socket and block device that the kernel serves.";
const INTRUSIVE: &str = "--intrusive";
const WHOLE_STACKS: Knob = Knob::Moot("whole stacks are always taken");

const WHOLE_TREE: Knob = Knob::Moot("-collect uarch-exploration counts every branch of the tree");

const KNOBS: &[(&str, Knob)] = &[
    ("sampling-interval", Knob::Interval),
    ("collection-detail", Knob::Detail),
    ("enable-call-counts", Knob::CallCounts),
    ("event-config", Knob::Events),
    ("collect-io-waits", Knob::Waits),
    ("waits-mode", Knob::Waits),
    ("signals-mode", Knob::Waits),
    ("io-mode", Knob::Waits),
    ("sampling-mode", Knob::Sampling),
    ("sampling-and-waits", Knob::Sampling),
    ("cpu-samples-mode", WHOLE_STACKS),
    ("enable-stack-collection", WHOLE_STACKS),
    ("stack-size", WHOLE_STACKS),
    ("enable-user-tasks", Knob::Moot("ITT tasks are always recorded")),
    ("enable-user-sync", Knob::Moot("every wait in the kernel is recorded, whatever its lock")),
    ("enable-characterization-insights", Knob::Moot("only -collect performance-snapshot gives those")),
    ("analyze-mem-objects", Knob::Objects("heap")),
    ("mem-object-size-min-thres", Knob::Objects("min-block-bytes")),
    ("ipt-regions-to-load", Knob::Moot("every region is timed")),
    ("max-region-duration", Knob::Moot("regions of any length are timed")),
    ("dram-bandwidth-limits", Knob::Moot("the most that memory can deliver is not measured")),
    (
        "event-mode",
        Knob::Only("all", "Record all, then report with -filter module=[kernel] or module!=[kernel]."),
    ),
    ("analyze-openmp", Knob::OpenMp),
    ("collect-affinity", Knob::Only(OFF, "Report with -group-by thread,cpuid for where each thread ran.")),
    ("analyze-loops", Knob::Moot("loops are found when a result is read: report with -loop-mode")),
    ("collect-memory-bandwidth", Knob::Bandwidth),
    ("collect-frontend-bound", WHOLE_TREE),
    ("collect-bad-speculation", WHOLE_TREE),
    ("collect-memory-bound", WHOLE_TREE),
    ("collect-core-bound", WHOLE_TREE),
    ("collect-retiring", WHOLE_TREE),
    ("pmu-collection-mode", Knob::Moot("-collect uarch-exploration always both counts and samples")),
    ("collect-pcie-bandwidth", Knob::Only(OFF, NO_UNCORE)),
    ("mmio", Knob::Only(OFF, NO_UNCORE)),
    ("iommu", Knob::Only(OFF, NO_UNCORE)),
    ("dpdk", Knob::Polls),
    ("spdk", Knob::Only(OFF, NO_UNCORE)),
    ("kernel-stack", Knob::Moot("-collect io always follows the kernel's I/O, where it has the rights")),
    ("collecting-mode", Knob::Only("hw-sampling", "Interrupts are timed without processor trace.")),
    ("analyze-power-usage", Knob::Only(OFF, "`-collect performance-snapshot` gives energy.")),
    (
        "analyze-throttling-reasons",
        Knob::Only(OFF, "Only the throttling of cgroups is measured, and always."),
    ),
];

/// Intel's names for the events that the kernel has a generic name for.
const GENERIC_EVENTS: &[(&str, &str)] = &[
    ("CPU_CLK_UNHALTED.THREAD", "cycles"),
    ("CPU_CLK_UNHALTED.CORE", "cycles"),
    ("CPU_CLK_UNHALTED.REF_TSC", "ref-cycles"),
    ("INST_RETIRED.ANY", "instructions"),
    ("BR_INST_RETIRED.ALL_BRANCHES", "branches"),
    ("BR_MISP_RETIRED.ALL_BRANCHES", "branch-misses"),
    ("LONGEST_LAT_CACHE.REFERENCE", "cache-references"),
    ("LONGEST_LAT_CACHE.MISS", "cache-misses"),
];

pub fn names() -> impl Iterator<Item = &'static str> + Clone {
    ANALYSES.iter().map(|analysis| analysis.0)
}

pub fn knob_names() -> impl Iterator<Item = &'static str> + Clone {
    KNOBS.iter().map(|knob| knob.0)
}

pub fn generic_events() -> impl Iterator<Item = &'static str> {
    GENERIC_EVENTS.iter().map(|event| event.0)
}

/// What VTune's reports call one of our events.
pub fn intel_name(event: &str) -> &str {
    GENERIC_EVENTS.iter().find(|known| known.1 == event).map_or(event, |known| known.0)
}

pub struct Translated {
    pub analysis: Analysis,
    pub suffix: &'static str,
    /// Our options for the knobs.
    pub options: Vec<String>,
    wants_cycles: bool,
}

/// The whole name of an analysis or a collector, the suffix of its results, and our analysis.
pub fn find(action: Action, typed: &str) -> Result<(&'static str, &'static str, Analysis)> {
    if action == Action::CollectWith {
        let name =
            expand(typed, ["runsa", "runss"].into_iter(), &format!("Cannot find collector `{typed}`"))?;
        return Ok((name, "", Analysis::Hotspots));
    }
    let all = names().chain(LACKING.iter().map(|lacking| lacking.0));
    let name = expand(typed, all, &format!("Cannot find analysis type `{typed}`"))?;
    let instead = LACKING.iter().find(|lacking| lacking.0 == name).map_or("", |lacking| lacking.1);
    match ANALYSES.iter().find(|known| known.0 == name) {
        Some(known) => Ok(*known),
        None => refuse(format!("farprof has no analysis like {name}\n{instead}")),
    }
}

impl Knob {
    /// Whether it can be honoured where the user named this analysis.
    fn suits(self, analysis: Analysis) -> bool {
        let has = |knob| crate::collect::help::has_knob(analysis, knob);
        match self {
            Self::Interval => analysis != Analysis::PerformanceSnapshot,
            Self::Detail | Self::CallCounts | Self::Events => analysis == Analysis::Hotspots,
            Self::Waits => [Analysis::Hotspots, Analysis::Threading].contains(&analysis),
            Self::Sampling => has("sampling"),
            Self::Objects(own) => has(own),
            Self::OpenMp => analysis == Analysis::HpcPerformance,
            Self::Bandwidth => [Analysis::UarchExploration, Analysis::MemoryAccess].contains(&analysis),
            Self::Polls | Self::Moot(_) | Self::Only(..) => true,
        }
    }
}

/// The knobs of an analysis, each with what it does here.
pub fn knobs_of(analysis: Analysis) -> impl Iterator<Item = (&'static str, String)> {
    KNOBS.iter().filter(move |(_, knob)| knob.suits(analysis)).map(|&(name, knob)| {
        let meaning = match knob {
            Knob::Interval => "milliseconds between samples, from 0.01 to 1000 [default: 1]".to_owned(),
            Knob::Detail => "stack-and-callcount also counts calls".to_owned(),
            Knob::CallCounts => "true also counts calls".to_owned(),
            Knob::Events => {
                "events to sample in place of CPU time, with commas between; `?` lists some".to_owned()
            }
            Knob::Sampling => "hw for the cycles counter, or sw for the timer [default: sw]".to_owned(),
            Knob::Waits => "any value but off records all waits, as -collect threading does".to_owned(),
            Knob::Polls => "true also measures polling loops, as --intrusive does".to_owned(),
            Knob::Objects(own) => format!("sets the knob `{own}`"),
            Knob::OpenMp => "only true".to_owned(),
            Knob::Bandwidth => "changes nothing: it is measured wherever the rights allow".to_owned(),
            Knob::Moot(reason) => format!("changes nothing: {reason}"),
            Knob::Only(only, _) => format!("only {only}"),
        };
        (name, meaning)
    })
}

pub fn translate(line: &CommandLine) -> Result<Translated> {
    let (_, suffix, analysis) = find(line.action, &line.subject)?;
    let mut translated = Translated { analysis, suffix, options: Vec::new(), wants_cycles: false };
    line.values("knob").try_for_each(|setting| translated.apply(setting, analysis, line))?;
    if translated.analysis == Analysis::Latency {
        translated
            .options
            .push("--span=function:__itt_mark_pt_region_begin,__itt_mark_pt_region_end".to_owned());
        // Only a launched program reports its tasks.
        translated.options.push(if line.program.is_empty() { INTRUSIVE } else { "--span=itt:*" }.to_owned());
    }
    // A later knob may have changed the analysis.
    if translated.wants_cycles && Knob::Sampling.suits(translated.analysis) {
        translated.options.push("--knob=sampling=cycles".to_owned());
    } else if translated.wants_cycles {
        line.notice("a sampling mode changes nothing: the events of event-config are sampled");
    }
    Ok(translated)
}

impl Translated {
    fn apply(&mut self, setting: &str, named: Analysis, line: &CommandLine) -> Result<()> {
        let (typed, value) = setting.split_once('=').unwrap_or((setting, ON));
        let name = expand(typed, knob_names(), &format!("there is no knob `{typed}` for this analysis"))?;
        let (_, knob) = KNOBS.iter().find(|knob| knob.0 == name).expect("`expand` gives one of the names");
        let cannot = |instead: &str| refuse(format!("farprof cannot honour -knob {name}={value}\n{instead}"));
        let moot = |reason: &str| line.notice(&format!("-knob {name} changes nothing: {reason}"));
        let is_off = [OFF, "off"].contains(&value);
        match *knob {
            Knob::OpenMp if is_off == knob.suits(named) => match is_off {
                true => moot("regions are always timed"),
                false => return cannot("`-collect hpc-performance` times OpenMP's regions."),
            },
            Knob::OpenMp => {}
            Knob::Bandwidth if !is_off && !knob.suits(named) => {
                return cannot("`-collect uarch-exploration` and `-collect memory-access` measure it.");
            }
            Knob::Bandwidth => {}
            Knob::Events if !knob.suits(named) => return cannot("Give it to -collect-with runsa."),
            _ if !knob.suits(named) => moot(&format!("{} has no such setting", named.name())),
            Knob::Waits if self.analysis == Analysis::HwEvents && !is_off => return cannot(WAITS_OR_EVENTS),
            Knob::Events if self.analysis == Analysis::Threading => return cannot(WAITS_OR_EVENTS),
            Knob::Interval => match value.parse::<f64>() {
                Ok(ms @ 0.01..=1000.0) => self.options.push(format!("--frequency={:.0}", 1000.0 / ms)),
                _ => return cannot("Give milliseconds, from 0.01 to 1000."),
            },
            Knob::Detail if ["hotspots-sampling", "stack-sampling"].contains(&value) => {
                moot("whole stacks are always taken")
            }
            Knob::Detail if value != "stack-and-callcount" => {
                return cannot("The nearest is stack-and-callcount.");
            }
            Knob::CallCounts | Knob::Waits | Knob::Polls if is_off => {}
            Knob::Polls if self.options.iter().any(|option| option == INTRUSIVE) => {}
            Knob::Polls => self.options.push(INTRUSIVE.to_owned()),
            Knob::Detail | Knob::CallCounts => self.options.push("--knob=call-counts=true".to_owned()),
            Knob::Waits => self.analysis = Analysis::Threading,
            Knob::Events => {
                let events =
                    value.split(',').map(|event| own_event(event, line)).collect::<Result<Vec<_>>>()?;
                self.analysis = Analysis::HwEvents;
                self.options.push(format!("--knob=events={}", events.join(",")));
            }
            Knob::Sampling if ["hw", "sw"].contains(&value) => self.wants_cycles = value == "hw",
            Knob::Sampling => return cannot("Give hw or sw."),
            // Our threshold starts at one.
            Knob::Objects("min-block-bytes") if value == "0" => {}
            Knob::Objects(own) => self.options.push(format!("--knob={own}={value}")),
            Knob::Moot(reason) => moot(reason),
            Knob::Only(only, instead) if value != only => return cannot(instead),
            Knob::Only(..) => {}
        }
        Ok(())
    }
}

/// A name that we do not know goes to the target, which lists the near ones that it has.
fn own_event<'a>(event: &'a str, line: &CommandLine) -> Result<&'a str> {
    let mut parts = event.trim().split(':');
    let name = parts.next().unwrap_or_default();
    for modifier in parts {
        if !modifier.starts_with("sa=") {
            return refuse(format!(
                "farprof cannot honour `:{modifier}` after {name}\n`farprof collect hw-events` takes raw codes and modifiers."
            ));
        }
        line.notice(&format!(":{modifier} changes no total: each event's period adapts to its rate"));
    }
    Ok(GENERIC_EVENTS.iter().find(|known| known.0.eq_ignore_ascii_case(name)).map_or(name, |known| known.1))
}
