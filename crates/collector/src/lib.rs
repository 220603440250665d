//! The collector: records a subject from a list of sources, and sends the result's chunks to the supervisor.
//!
//! | Module | Its job |
//! |---|---|
//! | `analyses` | Turns a plan into its list of sources |
//! | `run` | The one loop, and the only place that waits |
//! | `source`, `sources` | The trait, and a directory for each source. No source imports another. |
//! | `sink` | Takes rows, notes and losses, under one policy for overload |
//! | `perf` | The one stream of perf records |
//! | `processes` | Tasks, mappings and files |
//! | `processor` | Asks the host what to count on this processor |
//! | `budget` | The limits on overhead and on pinned memory |
//! | `arch` | What differs between architectures |
//! | `cpu_time`, `waits`, `memory`, `preloaded`, `transfer` | What several sources share |

// Some of what the sources share is used only by those that need a full port.
#![cfg_attr(not(full_port), allow(dead_code, unused_imports))]

mod affinity;
mod analyses;
mod arch;
mod breakpoints;
mod budget;
mod cpu_time;
mod functions;
mod machine;
mod memory;
mod notes;
pub mod obstacles;
mod output;
mod perf;
mod preloaded;
mod processes;
mod processor;
mod run;
mod sink;
mod source;
mod sources;
mod spread;
mod subject;
pub mod symbolizer;
mod transfer;
mod unsampled;
mod waits;

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use farprof_log::{Process, info};
use farprof_sys::clock::{MILLISECOND, RunClock, SECOND};
use farprof_wire::collector::{FromCollector, LoginUser, Plan, Subject, ToCollector};
use farprof_wire::link;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use self::affinity::isolated_cpus;
pub use self::machine::describe as describe_machine;
use self::output::Output;
use self::perf::Perf;
pub use self::perf::PerfCapabilities;
pub use self::processor::require_pmu;
use self::run::{Ending, Run};
use self::sink::Sink;
use self::source::{Setup, Sources};
use self::subject::Members;
pub use self::subject::is_agent;
use self::symbolizer::SymbolizerHandle;
pub use self::unsampled::UNSAMPLED_SERIES;

/// Records what the supervisor asks for on `control`, and answers on `replies`. If the supervisor
/// dies, `end_program` gets the pid of a launched program. Call it before any thread starts.
pub fn serve(control: File, replies: File, end_program: fn(u32)) -> Result<()> {
    // So that the sources that use ptrace can wait for it.
    farprof_sys::signals::block(&[libc::SIGCHLD, libc::SIGIO]);

    farprof_elf::survive_truncated_files();
    raise_file_limit();
    let ToCollector::Start { plan, subject, user } = link::receive(&control)? else {
        bail!("the collector's first message was not Start");
    };
    let (output, writer) = Output::start(replies)?;
    if plan.debug_log {
        farprof_log::start(Process::Collector, output.clone());
        let (uid, files) = (rustix::process::geteuid().as_raw(), getrlimit(Resource::Nofile).current);
        info!(
            "recording {} of {subject:?} as uid {uid}, with at most {} open files",
            plan.analysis.name(),
            files.unwrap_or(u64::MAX)
        );
    }
    let outcome = collect(*plan, &subject, user, control, &output, end_program);
    farprof_log::flush();
    match outcome {
        Ok(()) => output.send(FromCollector::Done),
        Err(error) => output.send(FromCollector::Failed(format!("{error:#}"))),
    }
    writer.wait()
}

/// Each thread takes a descriptor for each CPU and event. Only root may raise the hard limit.
fn raise_file_limit() {
    let files = getrlimit(Resource::Nofile);
    let plenty = files.maximum.max(Some(1 << 16));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: plenty, maximum: plenty })
        .or_else(|_| setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }));
}

/// A program that is being stopped may write its perf map, or the end of its jitdump, only as it exits.
fn wait_for_exits(mut pids: Vec<u32>) {
    /// The supervisor kills a program that has not ended after as long.
    const GRACE: Duration = Duration::from_secs(3);
    let give_up = Instant::now() + GRACE;
    while Instant::now() < give_up {
        pids.retain(|pid| subject::is_running(*pid));
        if pids.is_empty() {
            return;
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn collect(
    mut plan: Plan,
    subject: &Subject,
    user: LoginUser,
    control: File,
    output: &Output,
    end_program: fn(u32),
) -> Result<()> {
    let capabilities = PerfCapabilities::probe();
    plan.encodings = processor::encodings(&plan, capabilities.clone(), &control, output)?;
    let plan = &plan;
    let mut members = Members::find(subject, output)?;
    if plan.children {
        members.add_children(output);
    }
    // Before any thread or process of ours starts, since they inherit it.
    let mut placement = affinity::Affinity::new();
    placement.update(affinity::threads_of(&members.pids()), 0);

    let names = output.clone();
    let symbolizer =
        SymbolizerHandle::spawn(&plan.naming, user, move |chunk| names.send(FromCollector::Chunk(chunk)))
            .context("cannot start the agent's symbolizer")?;
    let mut sink = Sink::new(plan, RunClock::stopped(), symbolizer, output.clone());
    let paused = run::is_set_up_paused(plan, subject);
    let mut perf = Perf::new(capabilities, plan.cpus.clone(), paused);
    let list =
        analyses::sources(&mut Setup { plan, paused, subject, user, sink: &mut sink, perf: &mut perf })?;

    let mut run =
        Run::new(Sources { list, sink, perf, pause_requests: Vec::new() }, members, placement, control);
    run.begin(plan, subject)?;
    let (ending, end) = run.record()?;
    if let (Ending::SupervisorGone, Some(pid)) = (ending, subject.launched()) {
        end_program(pid);
    }
    let Sources { list, sink, perf, .. } = run.into_sources();
    if subject.launched().is_some() && matches!(ending, Ending::Stopped(None) | Ending::SupervisorGone) {
        wait_for_exits(sink.runtimes().naming_at_exit());
    }
    sink.finish(end);
    // Closing perf events is slow. The process's exit does it, after the host has its result.
    std::mem::forget((list, perf));
    Ok(())
}
