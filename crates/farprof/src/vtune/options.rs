//! VTune's actions and options, and what each means here.

use std::fmt::Write;

use self::Meaning::*;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Collect,
    CollectWith,
    Report,
    Finalize,
    Import,
    Command,
    Archive,
    Help,
    Version,
}

#[derive(Debug, Clone, Copy)]
pub enum Meaning {
    Starts(Action),
    /// Our option of this name.
    Same(&'static str),
    /// The action's own code reads it.
    Read,
    /// It changes nothing, for this reason.
    Moot(&'static str),
    /// Only these values are what farprof does. The text gives the alternative.
    Only(&'static [&'static str], &'static str),
}

#[derive(Debug)]
pub struct Spec {
    pub name: &'static str,
    pub short: &'static str,
    pub is_switch: bool,
    /// Empty for all.
    pub actions: &'static [Action],
    pub meaning: Meaning,
}

const fn valued(
    name: &'static str,
    short: &'static str,
    actions: &'static [Action],
    meaning: Meaning,
) -> Spec {
    Spec { name, short, is_switch: false, actions, meaning }
}

const fn switch(
    name: &'static str,
    short: &'static str,
    actions: &'static [Action],
    meaning: Meaning,
) -> Spec {
    Spec { name, short, is_switch: true, actions, meaning }
}

pub const ON: &str = "true";
pub const OFF: &str = "false";

const ANY: &[Action] = &[];
const COLLECT: &[Action] = &[Action::Collect, Action::CollectWith];
const REACHING: &[Action] = &[Action::Collect, Action::CollectWith, Action::Finalize, Action::Command];
const REPORT: &[Action] = &[Action::Report];
const NAMING: &[Action] =
    &[Action::Collect, Action::CollectWith, Action::Finalize, Action::Import, Action::Report];
const ALL_CHILDREN: &str =
    "All children are followed, or none. Pick a process in the report, with -filter process=NAME.";
pub const NO_CHILDREN: &str = ":trace:notrace";
const NAMED_LIVE: Meaning = Moot("frames are named while they are recorded");
const NO_RAW_DATA: Meaning = Moot("no raw data is stored");

#[rustfmt::skip]
pub const SPECS: &[Spec] = &[
    valued("collect", "c", ANY, Starts(Action::Collect)),
    valued("collect-with", "", ANY, Starts(Action::CollectWith)),
    valued("report", "R", ANY, Starts(Action::Report)),
    switch("finalize", "I", ANY, Starts(Action::Finalize)),
    valued("import", "", ANY, Starts(Action::Import)),
    valued("command", "C", ANY, Starts(Action::Command)),
    switch("archive", "", ANY, Starts(Action::Archive)),
    switch("help", "h", ANY, Starts(Action::Help)),
    switch("version", "V", ANY, Starts(Action::Version)),

    valued("result-dir", "r", ANY, Read),
    valued("user-data-dir", "", ANY, Read),
    valued("option-file", "", ANY, Read),
    switch("quiet", "q", ANY, Read),
    switch("verbose", "v", ANY, Moot("farprof always says all that it knows")),
    valued("debug-log", "", REACHING, Same("debug-log")),
    valued("search-dir", "", NAMING, Same("search-dir")),
    valued("source-search-dir", "", NAMING, Same("source-dir")),
    valued("finalization-mode", "", NAMING, NAMED_LIVE),
    switch("auto-finalize", "", NAMING, NAMED_LIVE),
    switch("discard-raw-data", "", NAMING, NO_RAW_DATA),
    valued("inline-mode", "", NAMING, Read),
    valued("call-stack-mode", "", NAMING, Read),
    valued("loop-mode", "", NAMING, Read),

    valued("target-system", "", COLLECT, Read),
    valued("target-install-dir", "", COLLECT, Same("target-install-dir")),
    valued("target-tmp-dir", "", COLLECT, Moot("no data is staged on the target")),
    valued("event-tables", "", COLLECT, Same("event-tables")),
    valued("target-pid", "", COLLECT, Same("pid")),
    valued("target-process", "", COLLECT, Same("process")),
    switch("analyze-system", "", COLLECT, Read),
    valued("duration", "d", COLLECT, Read),
    switch("start-paused", "", COLLECT, Same("start-paused")),
    valued("resume-after", "", COLLECT, Same("resume-after")),
    valued("app-working-dir", "", COLLECT, Same("cwd")),
    switch("follow-child", "", COLLECT, Read),
    valued("strategy", "", COLLECT, Only(&[":trace:trace", NO_CHILDREN], ALL_CHILDREN)),
    valued("cpu-mask", "", COLLECT, Same("cpu")),
    valued("data-limit", "", COLLECT, NO_RAW_DATA),
    valued("ring-buffer", "", COLLECT, Read),
    valued("target-duration-type", "", COLLECT, Moot("the sampling interval does not depend on the run's length")),
    valued("knob", "k", COLLECT, Read),
    switch("return-app-exitcode", "", COLLECT, Same("return-app-exitcode")),
    switch("summary", "", COLLECT, Read),
    valued("mrte-mode", "", COLLECT, Moot("native and managed frames are always mixed")),
    switch("trace-mpi", "", COLLECT, Moot("ranks are always detected, and each gets a file")),
    switch("allow-multiple-runs", "", COLLECT, Moot("the program is run once")),
    valued("custom-collector", "", COLLECT, Only(&[], "Start it from a script, and profile that script.")),
    valued("run-pass-thru", "", COLLECT, Moot("it is a flag of VTune's own collector")),

    valued("format", "", REPORT, Read),
    valued("csv-delimiter", "", REPORT, Read),
    valued("report-output", "", REPORT, Read),
    valued("report-width", "", REPORT, Read),
    valued("group-by", "", REPORT, Read),
    valued("filter", "", REPORT, Read),
    valued("column", "", REPORT, Read),
    valued("limit", "", REPORT, Read),
    valued("cumulative-threshold-percent", "", REPORT, Read),
    valued("sort-desc", "S", REPORT, Read),
    valued("sort-asc", "s", REPORT, Read),
    valued("time-filter", "", REPORT, Read),
    valued("show-as", "", REPORT, Read),
    valued("source-object", "", REPORT, Read),
    valued("report-knob", "", REPORT, Read),
];

/// With an action, it lists only the options of that one.
pub fn help(action: Option<Action>) -> String {
    let mut text = format!(
        "Usage: farprof -ACTION [-OPTION]... [[--] PROGRAM [ARG]...]\n\n\
         This is VTune's spelling. `farprof --help` gives farprof's own.\n\
         `-help ACTION`, `-help collect ANALYSIS` and `-help report NAME` say more of each.\n\n\
         Analyses: {}\nReports:  {}\nKnobs:    {}\n\n",
        super::analyses::names().collect::<Vec<_>>().join(", "),
        super::report::NAMES.join(", "),
        super::analyses::knob_names().collect::<Vec<_>>().join(", "),
    );
    let belongs = |spec: &&Spec| match (action, spec.meaning) {
        (None, _) => true,
        (Some(action), Starts(own)) => action == own,
        (Some(action), _) => spec.actions.is_empty() || spec.actions.contains(&action),
    };
    for spec in SPECS.iter().filter(belongs) {
        let short = if spec.short.is_empty() { String::new() } else { format!("-{}, ", spec.short) };
        let usage = format!("{short}-{}{}", spec.name, if spec.is_switch { "" } else { " VALUE" });
        let meaning = match spec.meaning {
            Starts(_) => "an action".to_owned(),
            Same(ours) => format!("our --{ours}"),
            Read => "as in VTune".to_owned(),
            Moot(reason) => format!("changes nothing: {reason}"),
            Only([], _) => "not supported".to_owned(),
            Only(values, _) => format!("only {}", values.join(" or ")),
        };
        let _ = writeln!(text, "  {usage:38}{meaning}");
    }
    text
}
