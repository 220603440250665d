//! Samples CPU time with perf events.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use farprof_capture::TaskEvent;
use farprof_capture::perf::{Body, Record};
use farprof_elf::ProcessAddr;
use farprof_wire::Method;
use farprof_wire::collector::{Plan, Subject};

use super::Sampler;
use super::accounts::Accounts;
use super::calls::{self, Calls};
use super::cpu_clock::CpuClock;
use super::feed::{Abilities, Feed, FeedPlan};
use super::recording::Recording;

pub struct Hotspots {
    feed: Feed,
    samples: CpuSamples,
}

/// Turns the feed's records into CPU time.
struct CpuSamples {
    clock: CpuClock,
    accounts: Accounts,
    calls: Option<Calls>,
}

impl CpuSamples {
    fn take(&mut self, record: &Record, recording: &mut Recording) {
        if let (Some(calls), Body::Task(event)) = (&mut self.calls, &record.body) {
            calls.take(event, recording);
        }
        match record.body {
            Body::Sample(ref sample) => {
                let labels = recording.labels_at(record.at, None);
                let cpu_ns = self.clock.write(sample, record.at, labels, recording).cpu_ns;
                self.accounts.add_sample(record.at, cpu_ns);
                if let Some(calls) = self.calls.as_mut().filter(|_| !sample.in_kernel) {
                    calls.sample(record.at, ProcessAddr(sample.ip), cpu_ns, recording);
                }
            }
            Body::FinalCount { pid, running_ns, .. } => self.accounts.add_final_count(pid, running_ns),
            Body::Task(TaskEvent::Fork { pid, parent_pid, .. }) if pid != parent_pid => {
                self.accounts.forked(pid, record.at.time, recording)
            }
            Body::Task(TaskEvent::Exit { pid, .. }) => self.accounts.exited(pid, record.at.time, recording),
            _ => {}
        }
    }
}

impl Hotspots {
    pub fn start(
        abilities: Abilities,
        plan: &Plan,
        subject: &Subject,
        recording: &mut Recording,
    ) -> Result<Self> {
        let calls = calls::are_wanted(plan).then(|| Calls::start(plan, subject, recording)).transpose()?;
        let mut events = Vec::new();
        let clock = CpuClock::new(plan, &abilities, &mut events, recording)?;
        let feed = FeedPlan { abilities, events, rate: clock.frequency, side_rings: Vec::new() };
        let feed = Feed::open(feed, plan, subject, recording)?;

        let launched = if let Subject::Launched { pid } = *subject { Some(pid) } else { None };
        let mut accounts = Accounts::new(clock.period_ns(), launched, plan.start_paused, recording);
        // A process's clock counts every CPU.
        accounts.use_clocks(plan.cpus.is_empty());
        recording.capture.tasks.live_processes().for_each(|pid| accounts.open(pid));
        Ok(Self { feed, samples: CpuSamples { calls, clock, accounts } })
    }

    fn drain(&mut self, recording: &mut Recording) {
        self.feed.drain(recording, |record, _, recording| self.samples.take(record, recording));
    }

    fn settle_accounts(&mut self, recording: &mut Recording) {
        self.samples.accounts.read_clocks();
        self.drain(recording);
        self.samples.accounts.tick(recording);
    }
}

impl Sampler for Hotspots {
    fn method(&self) -> Method {
        self.samples.clock.method()
    }

    fn attach(&mut self, pids: &[u32], recording: &mut Recording) -> Result<()> {
        self.feed.attach(pids, recording)?;
        pids.iter().for_each(|pid| self.samples.accounts.open(*pid));
        self.samples.calls.iter_mut().for_each(|calls| calls.attach(pids, recording));
        Ok(())
    }

    fn turn(&mut self, recording: &mut Recording, control: BorrowedFd, deadline: u64) -> Result<bool> {
        let deadline = self.samples.calls.as_ref().map_or(deadline, |calls| deadline.min(calls.deadline()));
        let deadline = deadline.min(self.samples.accounts.next_reading());
        let has_message = self.feed.turn(recording, control, deadline, |record, _, recording| {
            self.samples.take(record, recording)
        })?;
        if let Some(calls) = &mut self.samples.calls {
            calls.ready(recording);
        }
        if recording.now() >= self.samples.accounts.next_reading() {
            self.settle_accounts(recording);
        }
        Ok(has_message)
    }

    fn set_paused(&mut self, paused: bool, recording: &mut Recording) {
        self.samples.accounts.read_clocks();
        self.feed.set_paused(paused);
        self.drain(recording);
        self.samples.accounts.set_paused(paused, recording);
        self.samples.calls.iter_mut().for_each(|calls| calls.set_paused(paused, recording));
    }

    fn tick(&mut self, recording: &mut Recording) {
        self.settle_accounts(recording);
        self.samples.calls.iter_mut().for_each(|calls| calls.tick(recording));
        self.feed.tick();
    }

    fn finish(&mut self, recording: &mut Recording, reaped_cpu_ns: Option<u64>) {
        self.samples.accounts.read_clocks();
        self.feed.set_paused(true);
        self.drain(recording);
        self.feed.count_last_losses(recording);
        self.samples.calls.iter_mut().for_each(|calls| calls.finish(recording));
        let counted_ns = self.feed.task_counts(self.samples.clock.timer()).unwrap_or_default().running_ns;
        let unsampled = self.samples.accounts.finish(counted_ns, reaped_cpu_ns, recording);
        self.samples.clock.explain_unsampled(unsampled, recording);
    }
}
