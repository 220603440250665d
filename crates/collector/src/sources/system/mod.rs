//! `system-overview`: all that the machine did, whatever the subject. That only says when to stop.
//!
//! | File | Has |
//! |---|---|
//! | `sampled.rs` | CPU time by process and cgroup from samples of every CPU, which needs rights |
//! | `interrupts.rs`, `locks.rs` | What the tracepoints add to those |
//! | `processes.rs` | CPU time by process and cgroup for an ordinary user |
//! | `counters.rs` | The kernel's running totals, for anyone |

mod counters;
mod interrupts;
mod locks;
mod processes;
mod sampled;

use std::ops::Range;

use anyhow::{Result, bail};
use farprof_capture::perf::fields;
use farprof_log::Logged;
use farprof_sys::perf::{Event, Watch, abi};
use farprof_sys::{procfs, tracefs};
use farprof_wire::{Metric, Process, Series, SeriesId, Thread, ThreadId, Unit};

use crate::perf::{EventId, Perf, PerfEvent, counting_attr, idle_attr};
use crate::sink::Sink;
use crate::source::{Setup, Source};
use crate::spread::evenly;
use crate::{MILLISECOND, obstacles};

/// What is added up is written this often.
const ROUND: u64 = 100 * MILLISECOND;

pub fn sources(setup: &mut Setup) -> Result<Vec<Box<dyn Source>>> {
    let name = "[machine]".to_owned();
    let process = setup.sink.add_process(Process { pid: 0, name: name.clone() });
    let machine = setup.sink.add_thread(Thread { process, tid: 0, name });
    let mut trial = idle_attr();
    trial.set_disabled(1);
    let (cpu_time, times_interrupts): (Box<dyn Source>, _) = match Event::open(
        &trial,
        Watch::Everything,
        procfs::online_cpus().first().copied(),
    ) {
        Ok(_) => {
            let sampled = sampled::Sampled::start(machine, setup)?;
            let times_interrupts = sampled.times_interrupts();
            (Box::new(sampled), times_interrupts)
        }
        Err(error) => {
            let obstacle = obstacles::to_perf(&error, 0);
            let (cause, remedy) = (obstacle.text, obstacle.remedy);
            if !setup.plan.cpus.is_empty() {
                bail!("cannot tell which processes ran on those CPUs: {cause}\n{remedy} Or leave out --cpu.");
            }
            setup.sink.explain(format!(
                    "There are no stacks, no kernel locks and no times of single interrupts, since {cause}. {remedy}"
                ));
            (Box::new(processes::ProcessClocks::start(machine, setup)), false)
        }
    };
    Ok(vec![cpu_time, Box::new(counters::Counters::start(machine, !times_interrupts, setup))])
}

fn series(metrics: &[(&str, Unit)], sink: &mut Sink) -> SeriesId {
    let name = metrics[0].0.to_owned();
    let metrics = metrics.iter().map(|(name, unit)| Metric::new(name, *unit)).collect();
    sink.add_series(Series { name, metrics, spans: false })
}

/// The group that limits a process's CPU time.
fn cgroup_of(pid: u32) -> Option<String> {
    let text = std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let groups = || text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    let of_version_1 = groups().find(|(controllers, _)| controllers.split(',').any(|name| name == "cpu"));
    let (_, path) = of_version_1.or_else(|| groups().find(|(controllers, _)| controllers.is_empty()))?;
    Some(path.trim_end_matches(" (deleted)").to_owned())
}

/// Adds a tracepoint whose every hit is a sample in a side ring, if this user may open it.
fn add_tracepoint(name: &str, more_fields: u64, ring: usize, perf: &mut Perf) -> Option<EventId> {
    let id = tracefs::event_id(tracefs::events_directory()?, name)?;
    let mut attr = counting_attr(abi::PERF_TYPE_TRACEPOINT, id);
    attr.sample_period = 1;
    let mut trial = attr;
    trial.sample_type = fields::RAW;
    trial.set_disabled(1);
    // Closing a tracepoint's last event waits for the whole machine, so the trial stays open.
    let cpu = procfs::online_cpus().first().copied();
    std::mem::forget(Event::open(&trial, Watch::Everything, cpu).ok_or_log(format_args!("trace {name}"))?);
    let (fields, side_ring) = (fields::RAW | more_fields, Some(ring));
    Some(perf.add(PerfEvent { fields, stack: false, side_ring, from_any_task: true, ..PerfEvent::new(attr) }))
}

fn field_offset(tracepoint: &str, field: &str) -> Option<usize> {
    tracefs::field_offset(tracefs::events_directory()?, tracepoint, field)
}

fn bytes_at<const N: usize>(raw: &[u8], offset: usize) -> Option<[u8; N]> {
    raw.get(offset..)?.first_chunk().copied()
}

/// Writes a figure that belongs to no stack, under a frame that says what it is.
struct Figure<'a> {
    series: SeriesId,
    frame: farprof_wire::Frame,
    thread: ThreadId,
    cpu: u32,
    label: Option<(&'a str, &'a str)>,
}

impl Figure<'_> {
    /// For a total that is known only for an interval, which may be longer than a round.
    fn spread(&self, during: Range<u64>, value: u64, sink: &mut Sink) {
        evenly(during, value, 1, ROUND).for_each(|(time, part)| self.write(time, &[part], sink));
    }

    fn write(&self, time: u64, values: &[u64], sink: &mut Sink) {
        let labels =
            sink.labels(self.label.map(|(key, value)| (key.to_owned(), value.to_owned())).as_slice());
        let (thread, cpu, stack) = (self.thread, self.cpu, sink.bare_stack(self.frame));
        let sample = farprof_wire::Sample { time, thread, cpu, stack, labels, inferred_frames: 0 };
        sink.write_total(self.series, sample, values);
    }
}
