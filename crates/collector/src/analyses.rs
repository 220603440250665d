//! Each analysis as a list of sources. Where it has a ladder of methods, the best that works is taken.

use anyhow::{Context, Result, ensure};
use farprof_log::Logged;
use farprof_wire::Analysis;

use crate::memory::Ladder;
use crate::source::{Setup, Source};
use crate::sources::*;

type List = Vec<Box<dyn Source>>;

pub fn sources(setup: &mut Setup) -> Result<List> {
    #[cfg(feature = "replay")]
    if let Some(cpus) = setup.plan.knobs.replayed_cpus {
        return Ok(vec![Box::new(replay::Replay::start(cpus, setup)?)]);
    }
    let mut list: List = match setup.plan.analysis {
        Analysis::Hotspots => hotspots(setup)?,
        Analysis::Threading => threading(setup)?,
        Analysis::Latency => latency(setup)?,
        #[cfg(full_port)]
        Analysis::HpcPerformance => hpc_performance(setup)?,
        Analysis::MemoryConsumption => memory_consumption(setup)?,
        #[cfg(full_port)]
        Analysis::GpuOffload => gpu_offload(setup)?,
        #[cfg(full_port)]
        Analysis::MemoryAccess => memory_access(setup)?,
        Analysis::HwEvents => vec![Box::new(events::HwEvents::start(setup)?)],
        Analysis::PerformanceSnapshot => vec![Box::new(counters::Counting::start(setup)?)],
        Analysis::UarchExploration => uarch_exploration(setup)?,
        #[cfg(full_port)]
        Analysis::Io => vec![io(setup)?],
        Analysis::SystemOverview => system::sources(setup)?,
        #[cfg(not(full_port))]
        Analysis::MemoryAccess => anyhow::bail!("{}\nUse hotspots.", crate::arch::lacks("memory-access")),
        #[cfg(not(full_port))]
        analysis @ (Analysis::HpcPerformance | Analysis::GpuOffload | Analysis::Io) => {
            anyhow::bail!("{}\nUse threading, which shows each wait.", crate::arch::lacks(analysis.name()))
        }
    };
    list.push(boxed(titles::Titles::default()));
    list.extend(children::BusyChildren::start(setup).map(boxed));
    #[cfg(full_port)]
    list.extend(polls::Polls::start(setup).map(boxed));
    // It goes last: a program that asks for a pause goes on once this source has seen it.
    list.extend(itt::Itt::start(setup).map(boxed));
    Ok(list)
}

fn boxed(source: impl Source + 'static) -> Box<dyn Source> {
    Box::new(source)
}

fn cpu_time(setup: &mut Setup) -> Result<Box<dyn Source>> {
    Ok(match setup.perf.capabilities().logged("sample with perf events, so ptrace is next") {
        Ok(_) => boxed(cpu::CpuSamples::start(setup)?),
        Err(refused) => boxed(ptrace::PtraceSampler::start(&refused.0, setup)?),
    })
}

fn hotspots(setup: &mut Setup) -> Result<List> {
    if !setup.plan.knobs.counts_calls() {
        return Ok(vec![cpu_time(setup)?]);
    }
    counted_hotspots(setup)
}

#[cfg(not(full_port))]
fn counted_hotspots(_: &mut Setup) -> Result<List> {
    anyhow::bail!("{}\nLeave out the knobs that count calls.", crate::arch::lacks("counting calls"))
}

#[cfg(full_port)]
fn counted_hotspots(setup: &mut Setup) -> Result<List> {
    setup.perf.capabilities().context("cannot count calls")?;
    let cpu = cpu::CpuSamples::start(setup)?;
    let calls = calls::Calls::start(cpu.timer(), setup)?;
    Ok(vec![boxed(cpu), boxed(calls)])
}

fn threading(setup: &mut Setup) -> Result<List> {
    ensure!(
        setup.plan.cpus.is_empty(),
        "{} follows each thread across all CPUs, so it cannot keep to some\n\
         Leave out --cpu, and give reports --filter cpu=N.",
        setup.plan.analysis.name()
    );
    let mut list = match switches::Switches::start(setup)? {
        Some(switches) => vec![boxed(switches), boxed(polled::Polled::for_threads_without_events(setup))],
        None => vec![cpu_time(setup)?, boxed(polled::Polled::for_all_threads(setup)?)],
    };
    list.push(boxed(awaits::Awaits::start(setup)));
    Ok(list)
}

/// Spans go last, since they are divided among the rows that the others have written.
fn latency(setup: &mut Setup) -> Result<List> {
    let mut list = threading(setup)?;
    list.push(boxed(spans::Spans::start(setup)?));
    Ok(list)
}

#[cfg(full_port)]
fn hpc_performance(setup: &mut Setup) -> Result<List> {
    let mut list = threading(setup)?;
    list.push(boxed(hpc::Hpc::start(setup)));
    Ok(list)
}

/// All four rungs are listed, best first. The ladder tells each when it is needed.
fn memory_consumption(setup: &mut Setup) -> Result<List> {
    let (ladder, blind) = Ladder::start(setup);
    let mut list: List = heap::Heap::start(&ladder, blind.as_ref(), setup).map(boxed).into_iter().collect();
    list.extend(probes::Probes::start(&ladder, blind, setup).map(boxed));
    list.push(boxed(faults::Faults::start(&ladder, setup)?));
    list.push(boxed(resident::Resident::start(&ladder, setup)));
    Ok(list)
}

/// It goes first, since it adds to the rows that `cpu` then writes.
#[cfg(full_port)]
fn memory_access(setup: &mut Setup) -> Result<List> {
    setup.perf.capabilities().context("memory-access takes its registers from perf events")?;
    let cpu = cpu::CpuSamples::start(setup)?;
    let mut list = vec![boxed(access::DataAccesses::start(cpu.timer(), setup)?), boxed(cpu)];
    list.extend(bandwidth::Bandwidth::start(setup).map(boxed));
    Ok(list)
}

#[cfg(full_port)]
fn io(setup: &mut Setup) -> Result<Box<dyn Source>> {
    ensure!(
        setup.plan.cpus.is_empty(),
        "a call can begin and end on different CPUs, so io cannot keep to some\nLeave out --cpu."
    );
    Ok(match io::CountedIo::load(setup).logged("count I/O with BPF, so ptrace is next") {
        Ok(programs) => boxed(io::CountedIo::start(programs, setup)?),
        Err(cause) => boxed(io::TracedIo::start(&cause.to_string(), setup)?),
    })
}

fn uarch_exploration(setup: &mut Setup) -> Result<List> {
    let mut list = vec![boxed(events::TopDown::start(setup)?)];
    list.extend(bandwidth::Bandwidth::start(setup).map(boxed));
    Ok(list)
}

#[cfg(full_port)]
fn gpu_offload(setup: &mut Setup) -> Result<List> {
    let gpu = gpu::Gpu::start(setup)?.map(boxed);
    Ok(gpu.into_iter().chain(threading(setup)?).collect())
}
