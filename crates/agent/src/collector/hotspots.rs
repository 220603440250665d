//! Samples CPU time with perf events: the cycles counter where it works, and otherwise cpu-clock.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use farprof_capture::TaskEvent;
use farprof_capture::perf::{Body, Record, SampleScratch};
use farprof_sys::perf::abi;
use farprof_unwind::Arch;
use farprof_wire::collector::{Plan, Subject};
use farprof_wire::{LabelsId, Method, Metric, Note, Series, SeriesId, Unit};

use super::accounts::Accounts;
use super::cycles::{self, CycleTime};
use super::feed::{Abilities, Feed, FeedEvent, FeedPlan, checked_frequency, counting_attr};
use super::recording::Recording;
use super::{SECOND, Sampler};

/// Off the round number, so that sampling does not keep step with a program's own timers.
const DEFAULT_FREQUENCY: u32 = 999;
/// The share of unsampled time from which the summary explains it.
const NOTABLE_UNSAMPLED: f64 = 0.1;

pub struct Hotspots {
    feed: Feed,
    samples: CpuSamples,
    frequency: u32,
}

/// Turns the feed's records into CPU time.
struct CpuSamples {
    series: SeriesId,
    /// In cycles if there is a `cycle_time`, and otherwise in nanoseconds.
    period: u64,
    cycle_time: Option<CycleTime>,
    accounts: Accounts,
    scratch: SampleScratch,
}

impl CpuSamples {
    fn take(&mut self, record: &Record, recording: &mut Recording) {
        match record.body {
            Body::Sample(ref sample) if !recording.sheds() => {
                let cpu_ns = self.cycle_time.as_ref().map_or(self.period, |cycle| cycle.time_of(self.period));
                self.accounts.add_sample(record.at.pid, cpu_ns);
                let snapshot = sample.snapshot(record.at, Some(Arch::NATIVE), &mut self.scratch);
                recording.capture.sample(&snapshot, self.series, LabelsId::default(), &[cpu_ns, 1]);
            }
            Body::FinalCount { pid, running_ns, .. } => self.accounts.add_final_count(pid, running_ns),
            Body::Task(TaskEvent::Fork { pid, parent_pid, .. }) if pid != parent_pid => {
                self.accounts.forked(pid, recording)
            }
            Body::Task(TaskEvent::Exit { pid, .. }) => self.accounts.exited(pid, recording),
            _ => {}
        }
    }
}

impl Hotspots {
    pub fn start(plan: &Plan, subject: &Subject, recording: &mut Recording) -> Result<Self> {
        let abilities = Abilities::probe()?;
        let frequency = checked_frequency(plan.frequency, DEFAULT_FREQUENCY)?;
        let period_ns = SECOND / u64::from(frequency);
        let cycle_time = CycleTime::measure(&abilities);
        let period = cycle_time.as_ref().map_or(period_ns, |cycle| cycle.cycles_in(period_ns));
        let mut event = counting_attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_CPU_CLOCK.into());
        event.sample_period = period;
        let events = vec![FeedEvent::new(if cycle_time.is_some() { cycles::attr(period) } else { event })];
        let feed = Feed::open(FeedPlan { abilities, events, rate: frequency }, plan, subject, recording)?;

        let launched = if let Subject::Launched { pid } = *subject { Some(pid) } else { None };
        let mut accounts = Accounts::new(period_ns, launched, plan.start_paused, recording);
        // A process's clock counts every CPU.
        accounts.use_clocks(plan.cpus.is_empty());
        recording.capture.tasks.live_processes().for_each(|pid| accounts.open(pid));
        let metrics = vec![Metric::new("cpu-time", Unit::Nanoseconds), Metric::new("samples", Unit::Count)];
        let series =
            recording.capture.writer.add_series(Series { name: "cpu".to_owned(), metrics, spans: false });
        Ok(Self {
            feed,
            samples: CpuSamples { series, period, cycle_time, accounts, scratch: SampleScratch::default() },
            frequency,
        })
    }

    fn drain(&mut self, recording: &mut Recording) {
        self.feed.drain(recording, |record, _, recording| self.samples.take(record, recording));
    }
}

impl Sampler for Hotspots {
    fn method(&self) -> Method {
        let name = if self.samples.cycle_time.is_some() { "cycles" } else { "cpu-clock" };
        let modes = if self.feed.abilities().kernel { "user and kernel mode" } else { "user mode only" };
        Method {
            name: name.to_owned(),
            description: format!("{name} at {} Hz, {modes}", self.frequency),
            default_metric: "cpu-time".to_owned(),
        }
    }

    fn attach(&mut self, pids: &[u32], recording: &mut Recording) -> Result<()> {
        self.feed.attach(pids, recording)?;
        pids.iter().for_each(|pid| self.samples.accounts.open(*pid));
        Ok(())
    }

    fn turn(&mut self, recording: &mut Recording, control: BorrowedFd, deadline: u64) -> Result<bool> {
        self.feed
            .turn(recording, control, deadline, |record, _, recording| self.samples.take(record, recording))
    }

    fn set_paused(&mut self, paused: bool, recording: &mut Recording) {
        self.feed.set_paused(paused);
        self.drain(recording);
        self.samples.accounts.set_paused(paused, recording);
    }

    fn tick(&mut self, recording: &mut Recording) {
        self.samples.accounts.tick(recording);
        if let Some(cycle_time) = &mut self.samples.cycle_time {
            self.feed.task_counts(0).into_iter().for_each(|counts| cycle_time.update(counts));
        }
        self.feed.tick();
    }

    fn finish(&mut self, recording: &mut Recording, reaped_cpu_ns: Option<u64>) {
        self.feed.set_paused(true);
        self.drain(recording);
        self.feed.count_last_losses(recording);
        let counted_ns = self.feed.task_counts(0).map_or(0, |counts| counts.running_ns);
        let unsampled = self.samples.accounts.finish(counted_ns, reaped_cpu_ns, recording);
        if unsampled >= NOTABLE_UNSAMPLED && !self.feed.abilities().kernel {
            let text =
                "[unsampled] includes all kernel time, which this user may not sample. Add --sudo to see it.";
            recording.note(Note { limits_trust: false, text: text.to_owned() });
        }
    }
}
