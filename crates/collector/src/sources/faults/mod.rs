//! The third rung of `memory-consumption`: page faults by stack. They show who first touches memory,
//! whatever allocated it.

use anyhow::{Result, anyhow};
use farprof_capture::perf::{Body, Record, fields};
use farprof_sys::perf::abi;
use farprof_wire::collector::Subject;
use farprof_wire::{LabelsId, SeriesId, Unit};

use crate::memory::SharedLadder;
use crate::memory::series::add_series;
use crate::perf::{EventId, Perf, PerfEvent, checked_frequency, counting_attr};
use crate::sink::{Row, Sink};
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};
use crate::unsampled::Unsampled;

const METRIC: &str = farprof_wire::metrics::PAGE_FAULTS;
/// The kernel adjusts the period to this, so that a program with few faults has them all sampled.
const DEFAULT_FREQUENCY: u32 = 1999;

pub struct Faults {
    ladder: SharedLadder,
    /// Or why there is none. That matters only once it is needed.
    event: Result<EventId>,
    is_open: bool,
    /// Defined at the first sample.
    series: Option<SeriesId>,
    /// The weight written so far, and when it was last compared with the kernel's count.
    written: u64,
    compared_at: u64,
    /// The process of the last sample. The count names none, so that one is charged with the rest.
    last_process: Option<u32>,
    /// Whether samples have been lost since the last tick.
    has_lost: bool,
}

fn add_event(setup: &mut Setup) -> Result<EventId> {
    let rate = checked_frequency(setup.plan.frequency, DEFAULT_FREQUENCY)?;
    let mut attr = counting_attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_PAGE_FAULTS.into());
    attr.set_freq(1);
    attr.sample_period = rate.into();
    setup.perf.expect_samples(rate);
    Ok(setup.perf.add_on_demand(PerfEvent { fields: fields::PERIOD, ..PerfEvent::new(attr) }))
}

impl Faults {
    /// This may open the perf events, so it comes after any other source that adds some.
    pub fn start(ladder: &SharedLadder, setup: &mut Setup) -> Result<Self> {
        let mut faults = Self {
            ladder: ladder.clone(),
            event: add_event(setup),
            is_open: false,
            series: None,
            written: 0,
            compared_at: 0,
            last_process: None,
            has_lost: false,
        };
        let is_wanted = ladder.borrow().samples_faults_at_launch;
        if *setup.subject == Subject::System {
            faults.try_to_follow(setup.subject, &[], setup.perf, setup.sink)?;
        } else if is_wanted {
            faults.follow(setup.subject, &[], setup.perf, setup.sink);
        }
        Ok(faults)
    }

    fn try_to_follow(
        &mut self,
        subject: &Subject,
        pids: &[u32],
        perf: &mut Perf,
        sink: &mut Sink,
    ) -> Result<()> {
        self.event.as_ref().map_err(|error| anyhow!("{error:#}"))?;
        let outcome = perf.follow(subject, pids, sink);
        self.is_open = perf.stream().is_some();
        self.ladder.borrow_mut().has_upper_rung |= self.is_open;
        outcome
    }

    /// The run goes on without it, on the rung below.
    fn follow(&mut self, subject: &Subject, pids: &[u32], perf: &mut Perf, sink: &mut Sink) {
        if let Err(error) = self.try_to_follow(subject, pids, perf, sink) {
            sink.warn(format!(
                "Page faults could not be sampled: {}",
                format!("{error:#}").replace('\n', ". ")
            ));
        }
    }

    /// Writes what the kernel has counted beyond the samples as `[unsampled]`.
    fn write_unsampled(&mut self, cx: &mut Context) {
        // The count first, so that every sample of what it holds is then in a ring.
        let counted = self.event.as_ref().ok().and_then(|event| cx.perf.task_counts(*event));
        cx.drain(self);
        let (now, has_lost) = (cx.sink.now(), std::mem::take(&mut self.has_lost));
        let Some(pid) = self.last_process else { return };
        let metric = farprof_wire::memory::metric(METRIC, Unit::Count);
        if let Some(counted) = counted {
            let missing = counted.value.saturating_sub(self.written);
            if missing > 0 {
                let thread = cx.sink.any_thread(pid);
                let during = self.compared_at..now;
                Unsampled::of(metric, cx.sink).write(during, thread, LabelsId::default(), missing, cx.sink);
                self.written += missing;
            }
        } else if has_lost {
            let thread = cx.sink.any_thread(pid);
            cx.sink.mark_lower_bounds([metric], thread, now);
        }
    }
}

impl Source for Faults {
    fn method(&self) -> Option<MethodPart> {
        self.is_open.then(|| MethodPart {
            name: "page-faults",
            description: "page faults by stack (first touches, but no frees or reuse)".to_owned(),
            metric: self.series.map(|_| (Rank::Whole, METRIC.to_owned())),
        })
    }

    fn attach(&mut self, pids: &[u32], cx: &mut Context) -> Result<()> {
        let pids = self.ladder.borrow().unjoined(pids);
        if !pids.is_empty() {
            self.follow(&Subject::Pids(Vec::new()), &pids, cx.perf, cx.sink);
        }
        Ok(())
    }

    fn record(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        self.has_lost |= matches!(record.body, Body::Lost(_));
        let Body::Sample(sample) = &record.body else { return };
        if event.as_ref() != self.event.as_ref().ok() {
            return;
        }
        let series = *self.series.get_or_insert_with(|| {
            self.ladder.borrow_mut().has_stacks = true;
            add_series(METRIC, &[(METRIC, Unit::Count)], true, sink)
        });
        let values = [sample.period, sample.period.saturating_mul(sample.period.saturating_sub(1))];
        self.written += sample.period;
        self.last_process = Some(record.at.pid);
        let labels = sink.labels_at(record.at, None);
        sink.write_sample(Row::new(series, record.at, labels, &values), sample);
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        let pids = std::mem::take(&mut self.ladder.borrow_mut().wants_faults);
        if !pids.is_empty() {
            self.follow(&Subject::Pids(Vec::new()), &pids, cx.perf, cx.sink);
        }
        // Their faults up to now belong to the run too, and were neither sampled nor counted.
        for pid in pids {
            if cx.sink.tasks().is_alive(pid) {
                let (thread, now) = (cx.sink.any_thread(pid), cx.sink.now());
                cx.sink.mark_lower_bounds([farprof_wire::memory::metric(METRIC, Unit::Count)], thread, now);
            }
        }
    }

    fn tick(&mut self, cx: &mut Context) {
        // Without a loss, the next samples will stand for what has been counted.
        if self.has_lost {
            self.write_unsampled(cx);
        }
        self.compared_at = cx.sink.now();
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.write_unsampled(cx);
    }
}
