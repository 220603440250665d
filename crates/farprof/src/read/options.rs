//! The options that every reader takes.

use clap::{Args, ValueEnum};
use farprof_profile::Query;
use farprof_report::Format;

use super::failure;

#[derive(Args, Clone, Default)]
#[command(next_help_heading = "Query options")]
pub struct QueryOptions {
    /// What to weigh by, such as cpu-time or samples. The first of several sorts and gives shares
    #[arg(long, value_name = "NAME,...")]
    metric: Vec<String>,
    /// function, module, source-file, source-line, address, block, loop, thread, process, cpu, host, task, or another label
    #[arg(long, value_name = "KEY,...")]
    group_by: Vec<String>,
    /// Keep samples with KEY=VALUE, or drop those with KEY!=VALUE. KEY&=VALUE must hold as well. `*` matches anything. Repeatable
    #[arg(long, value_name = "KEY=VALUE")]
    filter: Vec<String>,
    /// Keep this time: seconds from the start, RFC 3339, or marks. Either side can be empty
    #[arg(long, value_name = "BEGIN:END")]
    time_filter: Option<String>,
    /// Look at this function: keep the stacks through it, and start trees there
    #[arg(long, value_name = "NAME")]
    function: Option<String>,
    /// Which spans have slow=true, such as 10ms or 250us [default: the slowest 1%]
    #[arg(long, value_name = "TIME")]
    slower_than: Option<String>,
    /// Show at most N rows; 0 shows all [default: all in CSV and JSON]
    #[arg(long, value_name = "N")]
    limit: Option<usize>,
    /// self, total, a metric or a key, optionally with :total, :asc or :desc
    #[arg(long, value_name = "COLUMN")]
    sort: Option<String>,
    /// Keep a table's rows that have this text, in any case. A tree says how much of it matches
    #[arg(long, value_name = "TEXT")]
    find: Option<String>,
    /// Show one branch of a tree, as the web page's commands name it
    #[arg(long, value_name = "PATH")]
    zoom: Option<String>,
    /// Count inlined functions as part of the function that holds them
    #[arg(long)]
    no_inline: bool,
    /// Charge hidden frames to their callers: no-kernel, own (the program's code, without libraries), own-plus-one or all
    #[arg(long, value_name = "MODE")]
    stack_mode: Option<String>,
}

impl QueryOptions {
    pub fn query(&self) -> anyhow::Result<Query> {
        let texts = [
            ("metric", self.metric.as_slice()),
            ("group-by", &self.group_by),
            ("filter", &self.filter),
            ("time-filter", self.time_filter.as_slice()),
            ("function", self.function.as_slice()),
            ("slower-than", self.slower_than.as_slice()),
            ("sort", self.sort.as_slice()),
            ("find", self.find.as_slice()),
            ("zoom", self.zoom.as_slice()),
            ("stack-mode", self.stack_mode.as_slice()),
        ];
        let pairs =
            texts.into_iter().flat_map(|(option, values)| values.iter().map(move |value| (option, &**value)));
        Ok(Query {
            limit: self.limit,
            no_inline: self.no_inline,
            ..Query::from_pairs(pairs).map_err(failure)?
        })
    }
}

#[derive(ValueEnum, Clone, Copy, Default, PartialEq, Eq)]
pub enum TableFormat {
    #[default]
    Text,
    Csv,
    Json,
}

impl From<TableFormat> for Format {
    fn from(format: TableFormat) -> Self {
        match format {
            TableFormat::Text => Self::Text,
            TableFormat::Csv => Self::Csv,
            TableFormat::Json => Self::Json,
        }
    }
}
