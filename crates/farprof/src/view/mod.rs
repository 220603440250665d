//! `farprof view`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use farprof_web::{Launcher, Server};
use farprof_wire::Analysis;

use crate::collect::paths;
use crate::read::{ResultOptions, failure};
use crate::terminal::say;

#[derive(clap::Args)]
pub struct Options {
    /// A result, or a directory whose newest result is meant. Repeat it to compare [default: the newest here]
    #[arg(short, long = "result", value_name = "RESULT")]
    results: Vec<PathBuf>,
    /// The same as --result
    #[arg(value_name = "RESULT")]
    more_results: Vec<PathBuf>,
    /// Only print the address
    #[arg(long)]
    no_open: bool,
    /// The port on 127.0.0.1 [default: any free one]
    #[arg(long, value_name = "N")]
    port: Option<u16>,
    /// Let the page start collections, and so run commands as you
    #[arg(long)]
    collect: bool,
    /// With --collect: the ssh client and its leading arguments
    #[arg(long, value_name = "CMD", requires = "collect")]
    ssh_command: Option<String>,
}

fn name_result(analysis: Analysis) -> Result<PathBuf, String> {
    paths::create(None, analysis, None, paths::unless_taken).map_err(|error| error.to_string())
}

pub fn run(options: Options) -> Result<ExitCode> {
    let named = ResultOptions { results: [options.results, options.more_results].concat() };
    let results = match named.groups() {
        // The page's earlier collections are here too, the newest first.
        _ if options.collect && named.results.is_empty() => crate::read::runs_in(std::path::Path::new("."))?,
        found => found?,
    };
    // What is wrong inside a result is for the page to say: it may yet be written, or be one of several.
    for path in results.iter().flatten() {
        path.metadata().map_err(|cause| failure(farprof_profile::Error::Io { path: path.clone(), cause }))?;
    }
    let farprof = options.collect.then(std::env::current_exe).transpose()?;
    let describe =
        |analysis| (crate::collect::help::purpose(analysis), crate::collect::knobs::names(analysis));
    let launcher =
        farprof.map(|farprof| Launcher { farprof, ssh_command: options.ssh_command, name_result, describe });
    let port = options.port.unwrap_or(0);
    let server = Server::bind(port, results, launcher).map_err(|error| {
        anyhow::anyhow!(
            "cannot listen on 127.0.0.1:{port}: {error}\nGive another --port, or none for any free one."
        )
    })?;

    writeln!(std::io::stdout(), "{}", server.url())?;
    say(match options.collect {
        true => "whoever has this address can run commands as you. Ctrl-C ends the server.",
        false => "whoever has this address can read the results. Ctrl-C ends the server.",
    });
    if !options.no_open
        && let Err(error) = open::that_detached(server.single_use_url())
    {
        say(format_args!("cannot start a browser: {error}\nOpen the address above."));
    }
    server.run().context("the server failed")?;
    Ok(ExitCode::SUCCESS)
}
