//! What a seed stands for: one fault, at one moment of one kind of run.

use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    CutLink,
    KillHost,
    KillClient,
    KillServer,
    FillHost,
    KillSupervisor,
    KillCollector,
    KillSymbolizer,
    FillTarget,
    /// These two pass after a while.
    StallLink,
    StarveCollector,
}

use Fault::*;

pub const FAULTS: [Fault; 11] = [
    CutLink,
    KillHost,
    KillClient,
    KillServer,
    FillHost,
    KillSupervisor,
    KillCollector,
    KillSymbolizer,
    FillTarget,
    StallLink,
    StarveCollector,
];

/// Each with whether it also has a method for targets that refuse perf events.
const ANALYSES: [(&str, bool); 12] = [
    ("hotspots", true),
    ("memory-consumption", false),
    ("threading", true),
    ("hw-events", false),
    ("performance-snapshot", true),
    ("memory-consumption -k exact=true", false),
    ("hotspots -k call-counts=true", false),
    ("latency --span function:sum", false),
    ("io", true),
    ("hpc-performance", true),
    ("memory-access", false),
    ("gpu-offload", false),
];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    Launched,
    /// Its child ignores SIGTERM.
    Stubborn,
    Pushed,
    Attached,
    Detached,
}

/// What the fault's delay counts from.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// This many bytes have gone to the target, to log in and to send the agent.
    Uploaded(u64),
    SupervisorRuns,
    Recording,
    /// The program was told to finish, after being recorded for this long.
    Ending(Duration),
}

#[derive(Debug)]
pub struct Point {
    pub fault: Fault,
    pub analysis: &'static str,
    pub refuses_perf: bool,
    pub subject: Subject,
    pub stage: Stage,
    pub delay: Duration,
    /// What a filled disk still has room for.
    pub spare_bytes: u64,
    pub sudo: bool,
    /// The result is then rewritten as it goes.
    pub keeps_last_second: bool,
}

impl Point {
    /// Any 132 seeds in a row have each fault with each analysis.
    pub fn of(seed: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed as u64);
        let (fault, (analysis, has_fallback)) =
            (FAULTS[seed % FAULTS.len()], ANALYSES[seed % ANALYSES.len()]);
        let is_on_target = matches!(fault, KillSupervisor | KillCollector | KillSymbolizer | FillTarget);
        let subject = match random.u8(..9) {
            0..3 if analysis != "gpu-offload" => Subject::Attached,
            3 => Subject::Stubborn,
            4 => Subject::Pushed,
            5 | 6 if is_on_target => Subject::Detached,
            _ => Subject::Launched,
        };
        let (stage, most_milliseconds) = match random.u8(..8) {
            _ if subject == Subject::Detached => (Stage::Recording, 2500),
            0 => (Stage::Uploaded(1 << random.u32(..19)), 5),
            1 | 2 => (Stage::SupervisorRuns, 60),
            3 | 4 => (Stage::Ending(Duration::from_millis(random.u64(..1500))), 120),
            _ => (Stage::Recording, 2500),
        };
        Self {
            fault,
            // Exact counts need a library to be loaded at the start.
            analysis: if subject == Subject::Attached {
                analysis.trim_end_matches(" -k exact=true")
            } else {
                analysis
            },
            refuses_perf: has_fallback && random.bool(),
            subject,
            stage,
            delay: Duration::from_micros(random.u64(..most_milliseconds * 1000)),
            spare_bytes: [0, 0, 4 << 10, 1 << random.u32(12..24)][random.usize(..4)],
            sudo: random.u8(..4) == 0,
            keeps_last_second: random.u8(..5) == 0,
        }
    }

    /// Whether the fault takes farprof from the user, so that the run must end by itself.
    pub fn ends_the_run(&self) -> bool {
        matches!(self.fault, CutLink | KillHost | KillClient | KillServer | KillSupervisor)
    }

    /// Whether the fault passes, so that the run must end well and lose no weight.
    pub fn passes(&self) -> bool {
        matches!(self.fault, StallLink | StarveCollector)
    }

    /// Whether the result must hold all the CPU time that the program says it has used.
    pub fn has_all_cpu_time(&self) -> bool {
        let has_metric =
            !self.analysis.starts_with("memory-consumption") && !matches!(self.analysis, "hw-events" | "io");
        has_metric && self.passes() && self.subject != Subject::Attached && !self.keeps_last_second
    }

    /// Whether a program that has started must run on to its own end.
    pub fn spares_the_program(&self) -> bool {
        self.subject == Subject::Attached || !self.ends_the_run() && self.fault != FillHost
    }
}
