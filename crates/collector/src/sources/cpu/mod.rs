//! Samples CPU time with perf events.

use anyhow::Result;
use farprof_capture::perf::{Body, Record};

use crate::cpu_time::accounts::Accounts;
use crate::cpu_time::cpu_clock::CpuClock;
use crate::perf::EventId;
use crate::sink::Sink;
use crate::source::{Context, End, MethodPart, Setup, Source};

pub struct CpuSamples {
    clock: CpuClock,
    accounts: Accounts,
}

impl CpuSamples {
    pub fn start(setup: &mut Setup) -> Result<Self> {
        let clock = CpuClock::new(setup)?;
        let mut accounts =
            Accounts::new(clock.period_ns(), setup.subject.launched(), setup.paused, setup.sink);
        // A process's clock counts every CPU.
        accounts.use_clocks(setup.plan.cpus.is_empty());
        Ok(Self { clock, accounts })
    }

    /// The event that comes once in each period of CPU time, and that period.
    pub fn timer(&self) -> (EventId, u64) {
        (self.clock.timer(), self.clock.period_ns())
    }
}

impl Source for CpuSamples {
    fn method(&self) -> Option<MethodPart> {
        Some(self.clock.method())
    }

    fn attach(&mut self, _pids: &[u32], cx: &mut Context) -> Result<()> {
        for pid in cx.sink.tasks().live_processes() {
            self.accounts.open(pid);
        }
        Ok(())
    }

    fn deadline(&self) -> u64 {
        self.accounts.next_reading()
    }

    fn record(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        match &record.body {
            Body::Sample(sample) if event.is_some_and(|event| self.clock.events().contains(&event)) => {
                let labels = sink.labels_at(record.at, None);
                let weighed = self.clock.write(sample, record.at, labels, sink);
                self.accounts.add_sample(record.at, weighed.cpu_ns);
            }
            _ => self.accounts.observe(record, sink),
        }
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        if cx.sink.now() >= self.accounts.next_reading() {
            self.tick(cx);
        }
    }

    fn prepare_pause(&mut self, _paused: bool, _cx: &mut Context) {
        self.accounts.read_clocks();
    }

    fn set_paused(&mut self, paused: bool, cx: &mut Context) {
        self.accounts.set_paused(paused, cx.sink);
    }

    fn tick(&mut self, cx: &mut Context) {
        self.accounts.read_clocks();
        cx.drain(self);
        self.accounts.tick(cx.sink);
    }

    fn finish(&mut self, end: End, cx: &mut Context) {
        let counted_ns = cx.perf.task_counts(self.clock.timer()).unwrap_or_default().running_ns;
        let unsampled = self.accounts.finish(counted_ns, end.cpu_ns(), cx.sink);
        self.clock.explain_unsampled(unsampled, cx.sink);
    }
}
