//! What each analysis is for.

use farprof_wire::Analysis;

pub fn purpose(analysis: Analysis) -> &'static str {
    match analysis {
        Analysis::Hotspots => "Where CPU time goes, by stack.",
        Analysis::MemoryConsumption => "Who allocates, what is live at the peak, and what leaks.",
        Analysis::Threading => "CPU time, and each wait with its stack, its cause and who held it up.",
        Analysis::HwEvents => "Cycles, cache misses, page faults and other events, by stack.",
        Analysis::PerformanceSnapshot => "A few figures for the whole run, and the analysis to run next.",
        Analysis::HpcPerformance => {
            "OpenMP's regions, serial time, spinning and imbalance, and MPI time by call and rank."
        }
        Analysis::Latency => "How long each call or span takes, and what the slow ones did.",
        Analysis::GpuOffload => "Time on the GPU by launching line, and why it is idle.",
        Analysis::MemoryAccess => "Which data the slow loads and stores touch, and false sharing.",
        Analysis::UarchExploration => {
            "Why the processor stalls: its top-down tree, for the run and by function."
        }
        Analysis::Io => "Reads, writes and syncs, by stack and by file or peer.",
        Analysis::SystemOverview => "What the whole machine does, by process, control group and interrupt.",
    }
}

pub fn has_knob(analysis: Analysis, knob: &str) -> bool {
    super::knobs::names(analysis).contains(&knob)
}

/// Its purpose, and its knobs.
pub fn line(analysis: Analysis) -> String {
    match &super::knobs::names(analysis)[..] {
        [] => purpose(analysis).to_owned(),
        knobs => format!("{} Knobs: {}", purpose(analysis), knobs.join(", ")),
    }
}
