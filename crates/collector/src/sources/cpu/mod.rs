//! Samples CPU time with perf events.

mod short_lives;

use anyhow::Result;
use farprof_capture::TaskEvent;
use farprof_capture::perf::{Body, Record};
use farprof_log::info;

use self::short_lives::ShortLives;
use crate::cpu_time::accounts::Accounts;
use crate::cpu_time::cpu_clock::CpuClock;
use crate::perf::EventId;
use crate::sink::Sink;
use crate::source::{Context, End, MethodPart, Setup, Source};

pub struct CpuSamples {
    clock: CpuClock,
    accounts: Accounts,
    /// `None` when the samples come from a counter.
    short_lives: Option<ShortLives>,
}

impl CpuSamples {
    pub fn start(setup: &mut Setup) -> Result<Self> {
        let clock = CpuClock::new(setup)?;
        let mut accounts =
            Accounts::new(clock.period_ns(), setup.subject.launched(), setup.paused, setup.sink);
        // A process's clock counts every CPU.
        accounts.use_clocks(setup.plan.cpus.is_empty());
        Ok(Self { short_lives: (clock.events().len() == 1).then(ShortLives::default), clock, accounts })
    }

    fn choose_timers(&mut self, cx: &mut Context) {
        let (Some(lives), Some(stream), now) = (&mut self.short_lives, cx.perf.stream(), cx.sink.now())
        else {
            return;
        };
        // Some tasks may have left the control group that the timers keep to.
        if self.accounts.pool_misses_much() {
            lives.rest(now);
        }
        let is_wanted = lives.wants_per_cpu(now);
        if is_wanted == self.accounts.is_pooled() {
            return;
        }
        if !is_wanted {
            stream.stop_per_cpu(now);
        } else if !stream.start_per_cpu(self.clock.timer(), cx.sink) {
            return lives.rest(now);
        }
        info!("timers on each CPU: {is_wanted}");
        self.accounts.set_pooled(is_wanted, cx.sink);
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
                if let Some(lives) = &mut self.short_lives {
                    lives.sampled();
                }
            }
            Body::Task(TaskEvent::Exit { .. }) => {
                if let Some(lives) = &mut self.short_lives {
                    lives.exited(record.at.time);
                }
                self.accounts.observe(record, sink);
            }
            _ => self.accounts.observe(record, sink),
        }
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        self.choose_timers(cx);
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
