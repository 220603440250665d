//! Checks the options, and turns them into the request that every target gets.

use std::ffi::OsStr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use farprof_wire::collector::{Knobs, Plan, Subject};
use farprof_wire::latency::{MAX_SPAN_SPECS, Trigger};
use farprof_wire::session::{Collect, Detach, Keep, Launch, OsBytes, Work};
use farprof_wire::{Analysis, Run};

use super::knobs;
use super::options::{LaunchOptions, Options};
use crate::UsageError;

const DETACHED_BYTES: u64 = 100_000_000;
/// Each sample is an interrupt on every CPU, and interrupts are among what an overview measures.
const OVERVIEW_HZ: u32 = 199;
const MAX_CPU: u32 = 8191;

fn require(holds: bool, message: &str) -> Result<(), UsageError> {
    if holds { Ok(()) } else { Err(UsageError(message.to_owned())) }
}

/// On Windows this is UTF-8, which is what a Linux program expects.
pub fn bytes(text: impl AsRef<OsStr>) -> OsBytes {
    text.as_ref().as_encoded_bytes().to_vec()
}

pub fn build(options: &Options, several_targets: bool) -> Result<Collect> {
    check_times(options)?;
    check_snapshot(options)?;
    options.symbols.places.check()?;
    if let Some(tables) = options.event_tables.as_ref().filter(|tables| !tables.is_dir()) {
        let step = "Give --event-tables the directory that has Intel's mapfile.csv or Arm's JSON files.";
        Err(UsageError(format!("{} is not a directory\n{step}", tables.display())))?;
    }
    let detach = options.long_run.detach.then(|| Detach {
        first_records: Vec::new(),
        keep: keep(options),
        label: options.result.as_ref().map(|path| path.display().to_string()),
    });
    let plan = Plan {
        program: Vec::new(),
        debug_log: false,
        encodings: Default::default(),
        gpu_libraries: crate::embedded::gpu_libraries(options.analysis),
        analysis: options.analysis,
        frequency: options
            .frequency
            .or((options.analysis == Analysis::SystemOverview).then_some(OVERVIEW_HZ)),
        knobs: with_spans(knobs::parse(options.analysis, &options.knob)?, options)?,
        cpus: options.cpu.as_deref().map(cpu_list).transpose()?.unwrap_or_default(),
        start_paused: options.start_paused || options.resume_after.is_some(),
        intrusive: options.attach.intrusive,
        children: options.attach.children,
        leaves_out_children: options.no_follow_child,
        segment_seconds: segment_length(options).map(|length| length.as_secs_f64()),
        naming: options.symbols.naming(),
    };
    require(
        !plan.knobs.probes || plan.intrusive && options.command.is_empty(),
        "the knob `probes` traps the threads of a running process\nGive it with --intrusive and a process, such as --pid N.",
    )?;
    Ok(Collect {
        plan,
        work: work(options)?,
        sudo: options.sudo,
        duration: options.duration,
        resume_after: options.resume_after,
        wait_for_go: several_targets,
        same_machine: false,
        detach,
    })
}

fn with_spans(mut knobs: Knobs, options: &Options) -> Result<Knobs, UsageError> {
    let is_latency = options.analysis == Analysis::Latency;
    require(
        is_latency || options.span.is_empty() && options.slower_than.is_none(),
        "--span and --slower-than belong to the latency analysis\nWrite `farprof collect latency`.",
    )?;
    require(
        !is_latency || !options.span.is_empty(),
        "latency needs to know what to time\nGive --span function:NAME, usdt:PROVIDER:BEGIN,END or itt:NAME.",
    )?;
    require(
        options.span.len() <= MAX_SPAN_SPECS,
        &format!("there are over {MAX_SPAN_SPECS} of --span\nGive fewer."),
    )?;
    for spec in &options.span {
        if !knobs.spans.contains(spec) {
            knobs.spans.push(spec.clone());
        }
    }
    let kept = options.long_run.keep_last.filter(|_| options.long_run.rotate.is_none());
    let trigger = |(slower_than_ns, kept): (u64, Duration)| Trigger {
        slower_than_ns,
        interval_ns: kept.as_nanos() as u64,
    };
    Ok(Knobs { trigger: options.slower_than.zip(kept).map(trigger), ..knobs })
}

pub fn event_tables(options: &Options) -> farprof_uarch::Tables {
    let cached = || crate::cache::of_user().join("farprof/event-tables");
    let directory = options.event_tables.clone().unwrap_or_else(cached);
    farprof_uarch::Tables { directory, is_named: options.event_tables.is_some() }
}

/// What one result file keeps.
pub fn keep(options: &Options) -> Keep {
    let long_run = &options.long_run;
    Keep { last: long_run.keep_last, bytes: long_run.max_size.or(long_run.detach.then_some(DETACHED_BYTES)) }
}

/// Short segments follow the limit closely, but each repeats its stacks and names.
fn segment_length(options: &Options) -> Option<Duration> {
    let Keep { last, bytes } = keep(options);
    let for_time = last.map(|last| (last / 8).clamp(Duration::from_millis(500), Duration::from_secs(60)));
    let for_size = bytes.map(|bytes| Duration::from_secs((bytes / 2_000_000).clamp(1, 60)));
    options.long_run.rotate.or(for_time.into_iter().chain(for_size).min())
}

fn check_snapshot(options: &Options) -> Result<(), UsageError> {
    let is_snapshot = options.analysis == farprof_wire::Analysis::PerformanceSnapshot;
    if is_snapshot && options.frequency.is_some() && !options.quiet {
        crate::terminal::say("--frequency changes nothing: performance-snapshot takes no samples");
    }
    require(
        !is_snapshot || !options.no_follow_child,
        "performance-snapshot counts a program and its children together\nLeave out --no-follow-child.",
    )
}

fn check_times(options: &Options) -> Result<(), UsageError> {
    let (long_run, duration) = (&options.long_run, options.duration);
    require(
        options.resume_after.zip(duration).is_none_or(|(delay, duration)| delay < duration),
        "--resume-after is not less than --duration, so nothing would be recorded\n\
         --duration counts from the start, pauses included: raise it.",
    )?;
    require(
        !long_run.detach || duration.is_some(),
        "--detach needs a --duration, so that no recording is left to run for ever\nAdd one, such as --duration 24h.",
    )?;
    require(
        !long_run.detach || long_run.rotate.is_none(),
        "--rotate writes results on this machine, so it cannot go with --detach\nUse --keep-last with --detach.",
    )?;
    require(
        !long_run.detach || !options.launch.return_app_exitcode,
        "with --detach, farprof exits before the program does\nLeave out --return-app-exitcode.",
    )?;
    require(
        long_run.rotate.is_none_or(|period| period >= Duration::from_secs(1)),
        "--rotate is under a second\nGive 1s or more.",
    )?;
    require(
        long_run.keep.is_none() || long_run.rotate.is_some(),
        "--keep counts the results of --rotate\nAdd --rotate, or use --keep-last.",
    )
}

fn work(options: &Options) -> Result<Work> {
    let attach = &options.attach;
    let mut names = [&attach.process, &attach.unit, &attach.cgroup].into_iter().flatten();
    require(names.all(|name| !name.trim().is_empty()), "the name to attach to is empty\nGive a name.")?;
    require(
        !attach.children || !attach.pid.is_empty() || attach.process.is_some(),
        "--children goes with --pid or --process\nLeave it out: anything else includes its children already.",
    )?;
    let subjects = [
        (!attach.pid.is_empty()).then(|| Subject::Pids(attach.pid.clone())),
        attach.process.clone().map(Subject::ProcessName),
        attach.unit.clone().map(Subject::Unit),
        attach.cgroup.clone().map(Subject::Cgroup),
        attach.system.then_some(Subject::System),
    ];
    let subjects: Vec<Subject> = subjects.into_iter().flatten().collect();
    const CHOICES: &str = "Give one of: -- PROGRAM, --pid, --process, --unit, --cgroup, --system.";
    let subject = match (&subjects[..], &options.command[..]) {
        ([], [_, ..]) => return launch(options).map(Work::Launch),
        ([subject], []) => subject.clone(),
        ([], []) if options.cpu.is_some() || options.analysis == Analysis::SystemOverview => Subject::System,
        ([], []) => Err(UsageError(format!("there is nothing to profile\n{CHOICES}")))?,
        _ => Err(UsageError(format!("more than one thing to profile was given\n{CHOICES}")))?,
    };
    require(
        options.launch == LaunchOptions::default(),
        "--env, --cwd, --setup, --login, --push and --return-app-exitcode need a program to launch\n\
         Leave them out when attaching.",
    )?;
    Ok(Work::Attach(subject))
}

fn launch(options: &Options) -> Result<Launch> {
    let program = Path::new(&options.command[0]);
    require(!program.as_os_str().is_empty(), "the program's name is empty\nGive it after --.")?;
    let variable = |setting: &std::ffi::OsString| {
        let text = bytes(setting);
        let equals = text.iter().position(|byte| *byte == b'=').filter(|at| *at > 0);
        let malformed =
            || UsageError(format!("`{}` sets no variable\nWrite --env NAME=VALUE.", setting.display()));
        equals.map(|at| (text[..at].to_vec(), text[at + 1..].to_vec())).ok_or_else(malformed)
    };
    let mut launch = Launch {
        command: options.command.iter().map(bytes).collect(),
        variables: options.launch.env.iter().map(variable).collect::<Result<_, _>>()?,
        directory: options.launch.cwd.as_ref().map(bytes),
        setup: options.launch.setup.as_ref().map(bytes),
        login: options.launch.login,
        pushed_bytes: None,
        surroundings: None,
    };
    if options.launch.push {
        let opened =
            std::fs::File::open(program).and_then(|file| file.metadata()).map_err(|error| error.to_string());
        let file = opened
            .and_then(|file| Some(file).filter(|file| file.is_file()).ok_or("it is not a file".to_owned()));
        let file = file.map_err(|cause| {
            anyhow::anyhow!(
                "cannot push {}: {cause}\nWith --push, the program is a file on this machine.",
                program.display()
            )
        })?;
        launch.pushed_bytes = Some(file.len());
        launch.command[0] = bytes(program.file_name().context("the program has no file name")?);
    }
    Ok(launch)
}

fn cpu_list(text: &str) -> Result<Vec<u32>, UsageError> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        let (first, last) = (first.trim().parse().ok()?, last.trim().parse().ok()?);
        (first <= last && last <= MAX_CPU).then_some(first..=last)
    };
    let ranges = text.split(',').map(range).collect::<Option<Vec<_>>>();
    let ranges = ranges
        .ok_or_else(|| UsageError(format!("`{text}` is not a list of CPUs\nWrite one like --cpu 0-3,8.")))?;
    Ok((0..=MAX_CPU).filter(|cpu| ranges.iter().any(|range| range.contains(cpu))).collect())
}

/// The first record of a source.
pub fn describe(options: &Options, work: &Work, host: String) -> Run {
    let mut words = options.command.iter().map(|word| word.to_string_lossy().into_owned());
    let subject = match work {
        Work::Launch(_) | Work::Attach(Subject::Launched { .. }) => words.next().unwrap_or_default(),
        Work::Attach(Subject::Pids(pids)) => {
            format!("pid {}", pids.iter().map(u32::to_string).collect::<Vec<_>>().join(", "))
        }
        Work::Attach(Subject::ProcessName(name)) => format!("process {name}"),
        Work::Attach(Subject::Unit(name)) => format!("unit {name}"),
        Work::Attach(Subject::Cgroup(path)) => format!("cgroup {path}"),
        Work::Attach(Subject::System) => "the whole system".to_owned(),
    };
    let farprof_version = env!("CARGO_PKG_VERSION").to_owned();
    Run { farprof_version, analysis: options.analysis, host, subject, arguments: words.collect() }
}

#[cfg(test)]
mod tests {
    #[test]
    fn cpu_lists_are_sorted_sets() {
        assert_eq!(super::cpu_list("8, 0-2,1").unwrap(), [0, 1, 2, 8]);
        for bad in ["", "3-1", "1,", "0-4294967295", "a"] {
            assert!(super::cpu_list(bad).is_err(), "{bad}");
        }
    }
}
