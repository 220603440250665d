//! `farprof report`.

use std::process::ExitCode;

use clap::{Args, ValueEnum};

use super::{QueryOptions, ResultOptions, TableFormat, print, warn};

#[derive(Args)]
pub struct Report {
    /// What to show
    #[arg(value_enum, default_value_t, ignore_case = true)]
    report: Kind,
    #[command(flatten)]
    results: ResultOptions,
    /// How to lay it out
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: TableFormat,
    #[command(flatten)]
    query: QueryOptions,
}

#[derive(ValueEnum, Clone, Copy, Default, PartialEq, Eq)]
enum Kind {
    /// What ran, the hot functions, and how far to trust them
    #[default]
    Summary,
    /// A table by function, or by the keys of --group-by
    Hotspots,
    /// The call tree, from the outermost callers
    TopDown,
    /// The call tree, from the hot functions out to their callers
    BottomUp,
    /// The callers and callees of --function
    Callers,
    /// The lines of --function, or of the hottest function
    Source,
    /// The instructions of --function, or of the hottest function
    Assembly,
    /// Each loop's weight, vector width and instruction mix
    Loops,
    /// Each thread's weight over time
    Timeline,
    /// The threads' states, what they waited on, and the longest waits
    Waits,
    /// Percentiles of spans, and the slowest with their stories
    Latency,
    /// The data that memory accesses touched, and the cache lines that threads share
    Data,
    /// The processor's top-down tree, for the selected samples or by the keys of --group-by
    Uarch,
    /// Each module's weight, and where its names came from
    Modules,
}

impl Report {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let (query, profile) = (self.query.query()?, self.results.open()?);
        let write = match self.report {
            Kind::Summary => farprof_report::write_summary,
            Kind::Hotspots => farprof_report::write_hotspots,
            Kind::TopDown => farprof_report::write_top_down,
            Kind::BottomUp => farprof_report::write_bottom_up,
            Kind::Callers => farprof_report::write_callers,
            Kind::Source => farprof_report::write_source,
            Kind::Assembly => farprof_report::write_assembly,
            Kind::Loops => farprof_report::write_loops,
            Kind::Timeline => farprof_report::write_timeline,
            Kind::Waits => farprof_report::write_waits,
            Kind::Latency => farprof_report::write_latency,
            Kind::Data => farprof_report::write_data,
            Kind::Uarch => farprof_report::write_uarch,
            Kind::Modules => farprof_report::write_modules,
        };
        // The summary has the warnings in it, but it may be going to a file.
        let shows_warnings = self.report == Kind::Summary && self.format == TableFormat::Text;
        if !(shows_warnings && std::io::IsTerminal::is_terminal(&std::io::stdout())) {
            warn(profile);
        }
        print(std::io::stdout().lock(), self.format.into(), |output| write(profile, &query, output))?;
        Ok(ExitCode::SUCCESS)
    }
}
