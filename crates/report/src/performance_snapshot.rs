//! A snapshot's figures, and the command that they say is worth running next.

use std::io;

use farprof_profile::Source;
use farprof_wire::{Run, Unit, measures, polls};
use serde_json::{Value as Json, json};

use crate::text::{Grid, quoted};
use crate::units::{count, quantity};
use crate::{Columns, Output};

pub struct Advice {
    pub command: String,
    pub reason: String,
}

/// The first rule that fits. What keeps a program off the CPU comes before what slows it there.
fn choose(source: &Source) -> Option<(&'static str, String)> {
    let get = |name: &str| source.counters.iter().find(|counter| counter.name == name)?.value.clone().ok();
    let (cpu_ns, busy) = (get(measures::CPU_TIME)?, get(measures::BUSY_CPUS)?);
    let over = |name, limit: f64| get(name).filter(|value| *value >= limit);
    let a_cpu_second = |name, limit: f64| {
        over(name, (limit * cpu_ns / 1e9).max(1000.0)).map(|sum| count((sum * 1e9 / cpu_ns.max(1.0)) as u64))
    };
    let (time, elapsed) = (|ns: f64| quantity(Unit::Nanoseconds, ns as u64), cpu_ns / busy);
    let (cpu_wait, is_slow) =
        (get(measures::CPU_WAIT).unwrap_or(0.0), get(measures::IPC).is_some_and(|ipc| ipc < 1.0));
    let misses = "hw-events -k events=cycles,instructions,cache-references,cache-misses";
    let branches = "hw-events -k events=cycles,branches,branch-misses";

    Some(if source.run.subject == "the whole system" {
        ("hotspots", format!("It shows which programs kept {busy:.2} CPUs busy."))
    } else if let Some(polls) = source.counters.iter().find(|counter| counter.name == polls::EMPTY_POLLS) {
        let reason = match polls.value {
            Ok(share) => {
                format!("It polls, and {share:.1}% of its polls are empty. This shows what the others cost.")
            }
            Err(_) => "It uses DPDK, which polls even with no packets. This shows how many polls are empty."
                .to_owned(),
        };
        ("hotspots --intrusive", reason)
    } else if let Some(wait) = over(measures::IO_WAIT, 0.2 * elapsed) {
        ("threading", format!("Threads waited {} for I/O. It shows in which calls.", time(wait)))
    } else if busy == 0.0 || cpu_ns + cpu_wait < 0.6 * elapsed {
        (
            "threading",
            format!("It kept only {busy:.2} CPUs busy, so it mostly waits. This shows where, and for what."),
        )
    } else if let Some(rate) = a_cpu_second(measures::SWITCHES, 20_000.0) {
        (
            "threading",
            format!("It switches {rate} times a CPU second, as when threads contend. This shows where."),
        )
    } else if let Some(rate) = a_cpu_second(measures::PAGE_FAULTS, 50_000.0) {
        (
            "hw-events -k events=page-faults",
            format!("It takes {rate} page faults a CPU second. This shows where."),
        )
    } else if let Some(share) = over(measures::KERNEL_SHARE, 40.0) {
        (
            "hotspots --sudo",
            format!("{share:.0}% of its CPU time is in the kernel. This shows which calls spend it."),
        )
    } else if let Some(share) = over(measures::BACK_END, 50.0) {
        (
            misses,
            format!(
                "{share:.0}% of pipeline slots stall in the back end, most often for memory. This shows where."
            ),
        )
    } else if let Some(share) = over(measures::CACHE_MISS_RATE, 20.0).filter(|_| is_slow) {
        (
            misses,
            format!(
                "It runs under one instruction a cycle, and {share:.0}% of cache references miss. This shows where."
            ),
        )
    } else if let Some(share) = over(measures::BAD_SPECULATION, 20.0) {
        (
            branches,
            format!("{share:.0}% of pipeline slots go to wrong guesses. This shows which code mispredicts."),
        )
    } else if let Some(share) = over(measures::BRANCH_MISS_RATE, 5.0) {
        (branches, format!("{share:.0}% of its branches are mispredicted. This shows where."))
    } else if let Some(share) = over(measures::FRONT_END, 30.0) {
        (
            "hw-events -k events=cycles,L1-icache-load-misses",
            format!("{share:.0}% of pipeline slots wait for instructions. This shows where."),
        )
    } else if let Some(peak) = over(measures::PEAK_MEMORY, (2_u64 << 30) as f64) {
        (
            "memory-consumption",
            format!(
                "Its memory peaked at {}. This shows who allocated it.",
                quantity(Unit::Bytes, peak as u64)
            ),
        )
    } else if cpu_wait > cpu_ns {
        let (ran, waited) = (time(cpu_ns), time(cpu_wait));
        (
            "hotspots",
            format!(
                "It ran for {ran}, and waited {waited} for a CPU to be free. This shows in which functions it ran."
            ),
        )
    } else {
        ("hotspots", format!("It is bound by the CPU, for {}. This shows in which functions.", time(cpu_ns)))
    })
}

/// The options that pick the run's target and subject again.
fn subject_of(run: &Run) -> Vec<String> {
    let target = (run.host != "localhost").then(|| format!("-t {}", quoted(&run.host)));
    let subject = match run.subject.split_once(' ').filter(|_| run.arguments.is_empty()) {
        Some(("pid", pids)) => pids.split(", ").map(|pid| format!("--pid {}", quoted(pid))).collect(),
        Some((kind @ ("process" | "unit" | "cgroup"), name)) => vec![format!("--{kind} {}", quoted(name))],
        Some(("the", "whole system")) => vec!["--system --sudo".to_owned()],
        _ => ["--", &run.subject]
            .into_iter()
            .chain(run.arguments.iter().map(String::as_str))
            .map(quoted)
            .collect(),
    };
    target.into_iter().chain(subject).collect()
}

/// `None` unless one of the sources is a snapshot that finished.
pub fn advice(sources: &[Source]) -> Option<Advice> {
    sources.iter().find_map(|source| {
        let (analysis, reason) = choose(source)?;
        Some(Advice {
            command: format!("farprof collect {analysis} {}", subject_of(&source.run).join(" ")),
            reason,
        })
    })
}

pub(crate) fn write_rows(
    output: &mut Output,
    mut facts: Json,
    sources: &[Source],
    advice: &Advice,
) -> io::Result<()> {
    facts["next"] = json!({"command": advice.command, "reason": advice.reason});
    let rows = sources.iter().flat_map(|source| {
        source.counters.iter().map(|counter| {
            let (value, reason) = (counter.value.as_ref().ok(), counter.value.as_ref().err());
            vec![
                json!(source.run.host),
                json!(counter.name),
                json!(value),
                json!(counter.unit),
                json!(reason),
            ]
        })
    });
    output.rows(facts, &Columns::default().plain(["host", "measure", "value", "unit", "unavailable"]), rows)
}

pub(crate) fn write_counters(output: &mut Output, sources: &[Source]) -> io::Result<()> {
    for source in sources.iter().filter(|source| !source.counters.is_empty()) {
        let title =
            if sources.len() > 1 { format!("Measure on {}", source.run.host) } else { "Measure".to_owned() };
        let mut grid = Grid::new(vec!["Value".to_owned()], vec![title]);
        let mut unavailable = Vec::<(&str, Vec<&str>)>::new();
        for counter in &source.counters {
            match &counter.value {
                Ok(value) => grid.push(vec![measure(*value, &counter.unit)], vec![counter.name.clone()]),
                Err(reason) => match unavailable.iter_mut().find(|known| known.0 == reason) {
                    Some(known) => known.1.push(&counter.name),
                    None => unavailable.push((reason, vec![&counter.name])),
                },
            }
        }
        writeln!(output.out)?;
        grid.write(output)?;
        for (reason, names) in unavailable {
            output.paragraph("Unavailable", &format!("{}: {reason}", names.join(", ")))?;
        }
    }
    Ok(())
}

fn measure(value: f64, unit: &str) -> String {
    match unit {
        "ns" | "nanoseconds" => quantity(Unit::Nanoseconds, value as u64),
        "B" | "bytes" => quantity(Unit::Bytes, value as u64),
        "%" => format!("{value:.1}%"),
        _ if value >= 1000.0 || value >= 0.0 && value.fract() == 0.0 => {
            format!("{} {unit}", count(value.round() as u64)).trim_end().to_owned()
        }
        _ => format!("{value:.2} {unit}").trim_end().to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use farprof_wire::Counter;

    use super::*;

    /// The advice for a CPU second, in a run of `subject` that has these figures too.
    fn next(subject: &str, figures: &[(&str, f64)]) -> String {
        let defaults = [(measures::CPU_TIME, 1e9), (measures::BUSY_CPUS, 1.0)];
        let counter = |&(name, value): &(&str, f64)| Counter {
            name: name.into(),
            unit: String::new(),
            value: Ok(value),
        };
        let mut source = Source::default();
        source.run = Run { host: "me@box".into(), subject: subject.into(), ..Run::default() };
        source.counters = figures.iter().chain(&defaults).map(counter).collect();
        advice(&[source]).unwrap().command
    }

    #[test]
    fn the_advice_follows_what_holds_the_program_back() {
        use measures::*;
        for (figures, analysis) in [
            (&[][..], "hotspots -t"),
            (&[(BUSY_CPUS, 0.2)], "threading"),
            (&[(BUSY_CPUS, 0.4), (CPU_WAIT, 1.5e9)], "hotspots -t"),
            (&[(PAGE_FAULTS, 400_000.0), (KERNEL_SHARE, 80.0)], "hw-events -k events=page-faults"),
            (&[(CACHE_MISS_RATE, 50.0), (IPC, 3.0)], "hotspots -t"),
            (&[(CACHE_MISS_RATE, 50.0), (IPC, 0.3)], "cache-misses"),
        ] {
            assert!(next("app", figures).contains(analysis), "{figures:?}");
        }
    }

    #[test]
    fn the_command_picks_the_same_subject_in_a_shell() {
        let ending = |subject| shlex::split(&next(subject, &[])).unwrap().split_off(3);
        assert_eq!(ending("./my app; ls"), ["-t", "me@box", "--", "./my app; ls"]);
        assert_eq!(ending("pid 4, 7"), ["-t", "me@box", "--pid", "4", "--pid", "7"]);
    }
}
