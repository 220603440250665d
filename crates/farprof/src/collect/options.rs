//! What the user can ask of `collect`. Other front ends fill in the same struct.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use farprof_wire::Analysis;

use crate::quantity;
use crate::targets::TargetOptions;

#[derive(Debug, Clone, Default, clap::Args)]
#[command(
    override_usage = "farprof collect [ANALYSIS] [OPTIONS] -- PROGRAM [ARG]...\n       \
                      farprof collect [ANALYSIS] [OPTIONS] --pid N | --process NAME | --unit NAME | --cgroup PATH | --system",
    after_help = "Examples:\n  \
                  farprof collect -t user@host -- ./app input.txt\n  \
                  farprof collect -t user@host --process nginx --duration 30 --sudo"
)]
pub struct Options {
    /// What to measure
    #[arg(default_value = "hotspots", value_parser = AnalysisParser)]
    pub analysis: Analysis,
    /// The program and its arguments, on the target
    #[arg(last = true, value_name = "PROGRAM")]
    pub command: Vec<OsString>,

    /// The file to write, or a directory for it [default: r000hs.farprof, counting up]
    #[arg(short, long, value_name = "PATH")]
    pub result: Option<PathBuf>,
    /// Stop after this long, and end a launched program [default: until it ends, or Ctrl-C]
    #[arg(short, long, value_name = "SECONDS", value_parser = quantity::duration)]
    pub duration: Option<Duration>,
    /// Samples a second for each busy thread [default: about 1000]
    #[arg(long, value_name = "HZ", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    pub frequency: Option<u32>,
    /// A setting of the analysis; repeatable
    #[arg(short, long, value_name = "K=V")]
    pub knob: Vec<String>,
    /// What latency times: function:NAME, usdt:PROVIDER:BEGIN,END or itt:NAME; repeatable
    #[arg(long, value_name = "SPEC")]
    pub span: Vec<farprof_wire::latency::SpanSpec>,
    /// Which spans the summary calls slow. With --keep-last, such a span freezes a snapshot
    #[arg(long, value_name = "TIME", value_parser = farprof_profile::parse_span_length)]
    pub slower_than: Option<u64>,
    /// A directory with Intel's or Arm's event tables [default: farprof's cache]
    #[arg(long, value_name = "DIR")]
    pub event_tables: Option<PathBuf>,
    /// Sample only these CPUs, such as 0-3,8
    #[arg(long, value_name = "LIST")]
    pub cpu: Option<String>,
    /// Leave out the processes that the program starts
    #[arg(long, conflicts_with_all = ["children", "unit", "cgroup", "system"])]
    pub no_follow_child: bool,
    /// Raise the collector's rights; the program still runs as the login user
    #[arg(long)]
    pub sudo: bool,
    /// Record nothing until `farprof control resume`
    #[arg(long)]
    pub start_paused: bool,
    /// Start paused, and resume after this long
    #[arg(long, value_name = "SECONDS", value_parser = quantity::duration)]
    pub resume_after: Option<Duration>,
    /// Print no summary
    #[arg(long)]
    pub no_summary: bool,
    /// Print only the program's output, warnings and errors
    #[arg(short, long)]
    pub quiet: bool,

    #[command(flatten)]
    pub targets: TargetOptions,
    #[command(flatten)]
    pub launch: LaunchOptions,
    #[command(flatten)]
    pub attach: AttachOptions,
    #[command(flatten)]
    pub long_run: LongRunOptions,
    #[command(flatten)]
    pub symbols: crate::finalize::SymbolOptions,
}

#[derive(Debug, Clone, Default, PartialEq, clap::Args)]
#[command(next_help_heading = "Launching")]
pub struct LaunchOptions {
    /// Set a variable for the program; repeatable
    #[arg(long, value_name = "K=V")]
    pub env: Vec<OsString>,
    /// The program's working directory, on the target
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<OsString>,
    /// Source this script on the target first
    #[arg(long, value_name = "SCRIPT")]
    pub setup: Option<OsString>,
    /// Take the environment of a login shell
    #[arg(long)]
    pub login: bool,
    /// PROGRAM is a file on this machine: copy it to the target and run it there
    #[arg(long)]
    pub push: bool,
    /// Exit with the program's status
    #[arg(long)]
    pub return_app_exitcode: bool,
}

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Attaching")]
pub struct AttachOptions {
    /// A running process; repeatable, or a list such as 41,42
    #[arg(short, long, value_name = "N", value_delimiter = ',', value_parser = clap::value_parser!(u32).range(1..=i32::MAX as i64))]
    pub pid: Vec<u32>,
    /// Every process of this name
    #[arg(long, value_name = "NAME")]
    pub process: Option<String>,
    /// With --pid or --process, also the descendants that run already
    #[arg(long)]
    pub children: bool,
    /// Every process of a systemd unit, across restarts
    #[arg(long, value_name = "NAME")]
    pub unit: Option<String>,
    /// Every process of a control group
    #[arg(long, value_name = "PATH")]
    pub cgroup: Option<String>,
    /// Everything that runs on the target
    #[arg(long)]
    pub system: bool,
    /// Allow methods that stop or trap the process's threads, or put the heap shim into it
    #[arg(long)]
    pub intrusive: bool,
}

#[derive(Debug, Clone, Default, clap::Args)]
#[command(next_help_heading = "Long runs")]
pub struct LongRunOptions {
    /// Keep only this much of the newest data, such as 10m
    #[arg(long, value_name = "TIME", value_parser = quantity::duration)]
    pub keep_last: Option<Duration>,
    /// Drop the oldest data beyond this size, such as 500M [default with --detach: 100M]
    #[arg(long, value_name = "SIZE", value_parser = quantity::bytes)]
    pub max_size: Option<u64>,
    /// Leave the recording on the target, for `farprof control snapshot` or `stop`; needs --duration
    #[arg(long)]
    pub detach: bool,
    /// Start a new result this often, such as 60s
    #[arg(long, value_name = "TIME", value_parser = quantity::duration)]
    pub rotate: Option<Duration>,
    /// With --rotate, keep only this many results
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub keep: Option<u32>,
}

/// Also catches a program that was given without `--`.
#[derive(Clone)]
struct AnalysisParser;

impl TypedValueParser for AnalysisParser {
    type Value = Analysis;

    fn parse_ref(
        &self,
        command: &clap::Command,
        argument: Option<&clap::Arg>,
        value: &std::ffi::OsStr,
    ) -> Result<Analysis, clap::Error> {
        let names = PossibleValuesParser::new(Analysis::ALL.map(Analysis::name));
        let name = names.parse_ref(command, argument, value).map_err(|mut error| {
            let tip = format!("to run it as a program, write `-- {}`", value.display());
            error.insert(
                clap::error::ContextKind::Suggested,
                clap::error::ContextValue::StyledStrs(vec![tip.into()]),
            );
            error
        })?;
        Ok(Analysis::ALL.into_iter().find(|analysis| analysis.name() == name).unwrap_or_default())
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = clap::builder::PossibleValue> + '_>> {
        let value = |analysis: Analysis| {
            clap::builder::PossibleValue::new(analysis.name()).help(super::help::line(analysis))
        };
        Some(Box::new(Analysis::ALL.into_iter().map(value)))
    }
}
