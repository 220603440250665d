//! `-collect` and `-collect-with`.

use std::process::ExitCode;

use anyhow::Result;
use farprof_profile::Query;

use super::grammar::CommandLine;
use super::options::{NO_CHILDREN, OFF, ON};
use super::sheet::Style;
use super::{analyses, print, refuse, results, run_own, summary};
use crate::read::{ResultOptions, write_output};

pub fn run(line: &CommandLine) -> Result<ExitCode> {
    if line.values("knob").any(|knob| knob == "event-config=?") {
        return print(&analyses::generic_events().flat_map(|event| [event, "\n"]).collect::<String>());
    }
    let translated = analyses::translate(line)?;
    let mut words = translated.options;
    words.extend(
        line.value("target-system")
            .map(target)
            .transpose()?
            .flatten()
            .map(|target| format!("--target={target}")),
    );
    words.extend(
        line.value("duration")
            .filter(|duration| *duration != "unlimited")
            .map(|time| format!("--duration={time}")),
    );
    words.extend(
        line.value("ring-buffer").filter(|seconds| *seconds != "0").map(|time| format!("--keep-last={time}")),
    );
    let follows_children =
        line.value("follow-child") != Some(OFF) && line.value("strategy") != Some(NO_CHILDREN);
    words.extend((!follows_children).then(|| "--no-follow-child".to_owned()));
    words.push(if line.is_quiet() { "--quiet" } else { "--no-summary" }.to_owned());

    let has_subject =
        !line.program.is_empty() || line.value("target-pid").or(line.value("target-process")).is_some();
    match (has_subject, line.value("analyze-system") == Some(ON)) {
        (true, true) => {
            return refuse(
                "farprof cannot honour -analyze-system along with a program\nStart the program yourself, and give only -duration.",
            );
        }
        (false, _) if line.value("duration").is_none() => {
            return refuse(
                "no program was given\nName one, attach with -target-pid, or give -duration to sample the whole system.",
            );
        }
        (false, _) => words.push("--system".to_owned()),
        (true, false) => {}
    }
    for option in ["inline-mode", "call-stack-mode", "loop-mode"]
        .into_iter()
        .filter(|option| line.value(option).is_some())
    {
        line.notice(&format!(
            "-{option} changes nothing here: every frame is recorded, and -report takes the option"
        ));
    }

    results::create(line, translated.suffix, |directory| {
        let command =
            ["collect", translated.analysis.name()].into_iter().chain(words.iter().map(String::as_str));
        let status = run_own(line, &command.collect::<Vec<_>>(), vec![directory.clone()])?;
        if line.value("summary") != Some(OFF)
            && crate::collect::paths::mpi_rank().is_none_or(|rank| rank == 0)
        {
            let summary =
                summary::of(ResultOptions { results: vec![directory] }.open()?, &Query::default(), true)?;
            write_output(None, |out| Ok(summary.write(&Style::default(), out)?))?;
        }
        Ok(status)
    })
}

/// `None` for this machine.
fn target(system: &str) -> Result<Option<String>> {
    match system.split_once(':').unwrap_or((system, "")) {
        ("" | "local" | "localhost", "") => Ok(None),
        ("ssh", _) => Ok(Some(system.to_owned())),
        ("mic-native", card) if card.bytes().all(|digit| digit.is_ascii_digit()) => {
            Ok(Some(format!("mic{}", if card.is_empty() { "0" } else { card })))
        }
        (kind, _) => {
            let instead = match kind {
                "get-perf-cmd" => "`farprof import` reads the file of any `perf record -g`.",
                "android" => "Use `farprof collect -t 'exec:adb shell'`, which has not been tested.",
                "mic-host-launch" => {
                    "Run the host's program yourself, and attach on the card with mic-native:N."
                }
                _ => "Write ssh:USER@HOST[:PORT] or mic-native:N.",
            };
            refuse(format!("farprof cannot honour -target-system={system}\n{instead}"))
        }
    }
}
