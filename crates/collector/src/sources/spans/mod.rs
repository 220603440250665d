//! `latency`: times spans, and divides each among the waits and CPU samples that the threading sources
//! record. Those rows are held back until their span has ended, and then get its labels too.
//!
//! | File | Has |
//! |---|---|
//! | `sites`, `choice`, `lines` | Where spans begin and end, and which of those places to watch |
//! | `probes`, `trap`, `semaphores`, `launch` | The traps there |
//! | `pairing`, `windows` | Hits to spans, and sampling when they cost too much |
//! | `threads`, `timeline`, `writer`, `doubts` | Spans to rows and notes |

mod choice;
mod doubts;
mod launch;
mod lines;
mod pairing;
mod probes;
mod semaphores;
mod sites;
mod threads;
mod timeline;
mod trap;
mod windows;
mod writer;

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Result, bail, ensure};
use farprof_capture::perf::{Body, PerfSample, Record, SampleScratch};
use farprof_capture::{Moment, TaskEvent, UserStack};
use farprof_demangle::pattern;
use farprof_elf::ProcessAddr;
use farprof_log::Logged;
use farprof_unwind::Arch;
use farprof_wire::ThreadId;
use farprof_wire::collector::{FromCollector, Subject};
use farprof_wire::latency::{SPAN_TIME, SpanSpec};
use rustc_hash::FxHashMap;

use self::launch::Launch;
use self::pairing::Hit;
use self::probes::Probes;
use self::threads::Threads;
use self::timeline::{Span, Timeline};
use self::windows::{MAX_OVERRUN, Windows};
use self::writer::SpanWriter;
use crate::perf::{EventId, GAP_BEGINS};
use crate::sink::Sink;
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};
use crate::{MILLISECOND, SECOND};

/// How late a record may reach its ring.
const RECORD_DELAY: u64 = 5 * MILLISECOND;
/// How often the probes' cost is looked at, and how often ended ITT tasks are taken.
const COST_INTERVAL: u64 = 3 * MILLISECOND;
const TASKS_INTERVAL: u64 = 50 * MILLISECOND;
/// How much of the time of code beside a breakpoint is taken to be its cost. It was 67 to 94% in tight loops.
const SLOWED_PERCENT: u64 = 90;
const DEFAULT_FREQUENCY: u32 = 1000;
const MAX_TRIGGERS: usize = farprof_wire::session::MAX_FROZEN;

pub struct Spans {
    specs: Vec<SpanSpec>,
    /// `None` where all spans are ITT tasks.
    probes: Option<Probes>,
    launch: Option<Launch>,
    /// Whether a span that no process has yet is an error.
    is_closed_set: bool,
    threads: Threads,
    windows: Windows,
    writer: SpanWriter,
    scratch: SampleScratch,
    /// Of CPU samples.
    period: u64,
    paused: bool,
    /// Earlier hits are from before a gap.
    seen_since: u64,
    /// Each CPU's last hit, after which records there may have been lost.
    last_hits: FxHashMap<u32, u64>,
    /// What the probes have cost since `last_paid`.
    unpaid_ns: u64,
    last_paid: u64,
    open_tasks: FxHashMap<u32, u64>,
    next_tasks: u64,
    /// A span of the first length asks for a snapshot, at most once in the second.
    trigger: Option<(u64, u64)>,
    triggered: Vec<u64>,
    /// For rows that belong to no thread.
    some_thread: Option<ThreadId>,
}

fn is_task(spec: &SpanSpec) -> bool {
    matches!(spec, SpanSpec::Itt(_))
}

impl Spans {
    pub fn start(setup: &mut Setup) -> Result<Self> {
        let Setup { plan, subject, paused, .. } = *setup;
        let (specs, launched) = (plan.knobs.spans.clone(), subject.launched());
        ensure!(
            *subject != Subject::System,
            "spans are timed by process\nName a program, --pid or --process, without --system."
        );
        ensure!(
            launched.is_some() || !specs.iter().any(is_task),
            "a program reports its ITT tasks only if farprof launches it\nLaunch it, or time a function."
        );
        let mut probes = None;
        if !specs.iter().all(is_task) {
            ensure!(
                cfg!(full_port),
                "{}\nMark the spans as ITT tasks.",
                crate::arch::lacks("timing functions and USDT probes")
            );
            ensure!(
                plan.intrusive || launched.is_some(),
                "timing spans traps the threads of the process, which may be serving traffic\nAdd --intrusive to allow it."
            );
            if let Err(refused) = setup.perf.capabilities() {
                bail!("functions and USDT probes cannot be timed: {}\n{}", refused.0.text, refused.0.remedy);
            }
            ensure!(
                probes.insert(Probes::new(setup)?).can_trap(),
                "functions and USDT probes cannot be timed: the target has no working hardware breakpoints, and \
                 uprobes need root\nAdd --sudo, or mark the spans as ITT tasks."
            );
        }
        let launch = launched.filter(|_| probes.is_some());
        setup.sink.hold_rows();
        Ok(Self {
            launch: launch.and_then(|pid| Launch::watch(pid).ok_or_log("hold the program while it loads")),
            probes,
            is_closed_set: matches!(subject, Subject::Pids(_) | Subject::ProcessName(_)),
            threads: Threads::new(specs.len()),
            windows: Windows::new(specs.len()),
            writer: SpanWriter::new(&specs, setup.sink),
            scratch: SampleScratch::default(),
            period: SECOND / u64::from(plan.frequency.unwrap_or(DEFAULT_FREQUENCY).max(1)),
            paused,
            seen_since: 0,
            last_hits: FxHashMap::default(),
            unpaid_ns: 0,
            last_paid: 0,
            open_tasks: FxHashMap::default(),
            next_tasks: if specs.iter().any(is_task) { 0 } else { u64::MAX },
            trigger: plan.knobs.trigger.map(|trigger| (trigger.slower_than_ns, trigger.interval_ns)),
            triggered: Vec::new(),
            some_thread: None,
            specs,
        })
    }

    fn hit(&mut self, record: &Record, sample: &PerfSample, sink: &mut Sink) {
        let (at, Some(probes)) = (record.at, &mut self.probes) else { return };
        self.unpaid_ns += probes.hit_ns();
        self.last_hits.insert(at.cpu, at.time);
        let site = probes.site_of(record.event_id, at.pid).filter(|_| at.time >= self.seen_since);
        let user = sample.stack_sample(at, Some(Arch::NATIVE), &mut self.scratch).user;
        let (Some(site), UserStack::Copied { registers, bytes }) = (site, user) else { return };
        let register = |number| registers.get(number).unwrap_or(0);
        if site.learns {
            let address = match Arch::NATIVE.return_address_bytes() {
                0 => register(Arch::NATIVE.return_address()) & crate::arch::code_mask(),
                _ => bytes.first_chunk().map_or(0, |word| u64::from_ne_bytes(*word)),
            };
            probes.learn(at.pid, site, ProcessAddr(address), sink);
        }
        if site.is_go {
            self.threads.goroutine_hit(at, site, register(crate::arch::GOROUTINE), &mut self.windows, sink);
        } else {
            let hit = Hit { role: site.role, time: at.time, sp: register(Arch::NATIVE.stack_pointer()) };
            self.threads.hit(at, site.span, hit, self.seen_since, &mut self.windows, sink);
        }
    }

    /// Some of the records that this ring has lost may be hits.
    fn lose_hits(&mut self, at: Moment) {
        let Some(probes) = self.probes.as_mut().filter(|probes| probes.is_on()) else { return };
        self.threads.forget_open();
        self.threads.distrust_since(self.last_hits.get(&at.cpu).copied().unwrap_or(self.seen_since));
        for (missed, spec) in probes.missed.iter_mut().zip(&self.specs) {
            *missed |= !is_task(spec);
        }
    }

    /// Sets the probes of a launched program each time that it has loaded a file.
    fn serve_launch(&mut self, cx: &mut Context) {
        let Some((pid, next)) = self.launch.as_ref().map(|launch| (launch.pid, launch.next_stop())) else {
            return;
        };
        match next {
            Ok(Some(stop)) => {
                cx.drain(self);
                let Some(probes) = &mut self.probes else { return };
                probes.update(|own| own == pid, cx);
                stop.resume(probes.found.contains(&false));
            }
            Ok(None) => {}
            Err(_) => self.launch = None,
        }
    }

    fn switch_probes(&mut self, cx: &mut Context) {
        let is_on = !self.paused && self.windows.wants_probes();
        let Some(probes) = self.probes.as_mut().filter(|probes| probes.is_on() != is_on) else { return };
        probes.set_on(is_on, cx);
        if is_on {
            self.seen_since = cx.sink.now();
            self.threads.forget_open();
            self.windows.opened(self.seen_since);
        }
    }

    fn limit_cost(&mut self, cx: &mut Context) {
        let now = cx.sink.now();
        let Some(probes) = self.probes.as_mut().filter(|_| !self.paused) else { return };
        let elapsed = now.saturating_sub(std::mem::replace(&mut self.last_paid, now));
        let unseen_cost = if probes.is_closing() && !probes.is_on() { elapsed / 2 } else { 0 };
        let cost = std::mem::take(&mut self.unpaid_ns) + unseen_cost;
        let program_time = self.threads.take_program_time(now);
        let is_awaited =
            |window: &std::ops::Range<u64>| self.threads.open_spans().any(|open| window.contains(&open.1));
        if self.windows.update(now, cost, program_time, is_awaited) {
            cx.sink.warn_of_detail(format!(
                "While spans were sampled, those that took over {} s may have been left out.",
                MAX_OVERRUN / SECOND
            ));
        }
        if !self.windows.wants_probes() && probes.is_on() {
            self.seen_since = u64::MAX;
            self.threads.forget_open();
        }
        self.switch_probes(cx);
    }

    fn take_tasks(&mut self, sink: &mut Sink) {
        if self.next_tasks == u64::MAX {
            return;
        }
        self.next_tasks = sink.now() + TASKS_INTERVAL;
        let tasks = sink.take_tasks();
        let kinds_of = |name: &str| {
            let is_it =
                |spec: &SpanSpec| matches!(spec, SpanSpec::Itt(wanted) if pattern::matches(wanted, name));
            (0..self.specs.len()).filter(|kind| is_it(&self.specs[*kind])).collect::<Vec<_>>()
        };
        let kinds: FxHashMap<u32, _> = tasks.names.iter().map(|(id, name)| (*id, kinds_of(name))).collect();
        for task in &tasks.ended {
            for &kind in kinds.get(&task.name).into_iter().flatten() {
                self.threads.add(
                    task.pid,
                    task.tid,
                    Span { kind, during: task.during.clone(), is_goroutine: false },
                    sink,
                );
            }
        }
        self.open_tasks.clear();
        for task in
            tasks.open.iter().filter(|task| kinds.get(&task.name).is_some_and(|kinds| !kinds.is_empty()))
        {
            let oldest = self.open_tasks.entry(task.tid).or_insert(u64::MAX);
            *oldest = task.during.start.min(*oldest);
        }
        for kind in (0..self.specs.len()).filter(|kind| tasks.has_lost && is_task(&self.specs[*kind])) {
            let at = self.somewhere(sink);
            self.writer.write_untimed(kind, None, at, sink);
        }
    }

    /// A thread and a time for a row that belongs to neither.
    fn somewhere(&self, sink: &mut Sink) -> (ThreadId, u64) {
        let live = sink.tasks().live_threads().min();
        let thread = live.map(|(pid, tid)| sink.thread(pid, tid)).or(self.some_thread);
        (thread.unwrap_or_else(|| sink.any_thread(0)), self.last_paid.saturating_sub(1))
    }

    fn settle(&mut self, until: u64, sink: &mut Sink) {
        self.take_tasks(sink);
        let longest = self.threads.settle(until, &self.open_tasks, self.period, &mut self.writer, sink);
        let (Some(longest), Some((limit, interval))) = (longest, self.trigger) else { return };
        let is_due = self.triggered.last().is_none_or(|last| longest.end >= last + interval);
        if longest.end - longest.start >= limit && is_due && self.triggered.len() < MAX_TRIGGERS {
            self.triggered.push(longest.end);
            let name = format!("slow-span-{}", self.triggered.len());
            sink.run_record(farprof_wire::Record::Mark { time: longest.start, name });
            sink.tell(FromCollector::Triggered);
        }
    }
}

impl Source for Spans {
    fn method(&self) -> Option<MethodPart> {
        let tasks = self.specs.iter().any(is_task).then(|| "ITT tasks".to_owned());
        let means: Vec<_> = tasks.into_iter().chain(self.probes.as_ref().map(Probes::describe)).collect();
        let description = format!("spans from {}", means.join(" and "));
        Some(MethodPart { name: "spans", description, metric: Some((Rank::Main, SPAN_TIME.to_owned())) })
    }

    fn attach(&mut self, pids: &[u32], cx: &mut Context) -> Result<()> {
        let Some(probes) = self.probes.as_mut().filter(|_| !pids.is_empty()) else { return Ok(()) };
        for pid in pids {
            probes.search(*pid, ProcessAddr(0)..ProcessAddr(u64::MAX), cx.sink);
        }
        probes.update(|_| false, cx);
        let absence = (0..self.specs.len()).find_map(|kind| self.absence(kind));
        if let Some((cause, step)) = absence.filter(|_| std::mem::take(&mut self.is_closed_set)) {
            bail!("{cause}\n{step}");
        }
        Ok(())
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.launch.iter().map(AsFd::as_fd).collect()
    }

    fn deadline(&self) -> u64 {
        match (self.paused, &self.probes) {
            (true, _) => u64::MAX,
            (false, Some(_)) => self.last_paid + COST_INTERVAL,
            (false, None) => self.next_tasks,
        }
    }

    fn record(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        let at = record.at;
        match &record.body {
            Body::Sample(sample)
                if self.probes.as_ref().is_some_and(|probes| event == Some(probes.event)) =>
            {
                self.hit(record, sample, sink)
            }
            Body::Sample(sample) if !sample.in_kernel => {
                let is_slowed =
                    self.probes.as_mut().is_some_and(|probes| probes.sample(at.pid, ProcessAddr(sample.ip)));
                self.unpaid_ns += if is_slowed { self.period * SLOWED_PERCENT / 100 } else { 0 };
            }
            Body::SwitchIn => self.threads.switch(at, |timeline| timeline.switch_in(at.time)),
            Body::SwitchOut { preempted } => {
                self.threads.switch(at, |timeline| timeline.switch_out(at.time, *preempted))
            }
            Body::Lost(GAP_BEGINS) => self.threads.lose_track(),
            Body::Lost(_) => self.lose_hits(at),
            Body::Task(event) => {
                match *event {
                    TaskEvent::Exit { pid, tid } => {
                        self.threads.end(Moment { pid, tid, ..at }, &mut self.windows, sink);
                        if !sink.tasks().is_alive(pid) {
                            self.threads.end_program(pid);
                        }
                    }
                    TaskEvent::Fork { pid, tid, .. } => {
                        self.threads.replace(Moment { pid, tid, ..at }, &mut self.windows, sink)
                    }
                    TaskEvent::Name { pid, tid, exec: true, .. } => {
                        self.threads.replace(Moment { pid, tid, ..at }, &mut self.windows, sink);
                        self.threads.end_program(pid);
                        self.threads.switch(Moment { pid, tid, ..at }, Timeline::assume_running);
                    }
                    _ => {}
                }
                if let Some(probes) = &mut self.probes {
                    probes.observe(event, at.time, sink);
                }
            }
            _ => {}
        }
    }

    fn ready(&mut self, is_readable: bool, cx: &mut Context) {
        if is_readable {
            self.serve_launch(cx);
        }
        if let Some(probes) = &mut self.probes {
            let has_stretched_spans = probes.spare_hot_code(cx.sink);
            // A program that is being held gets its traps at its next stop.
            probes.update_but(self.launch.as_ref().map(|launch| launch.pid), cx);
            if has_stretched_spans && probes.is_on() {
                self.threads.forget_open();
                self.threads.distrust_since(self.seen_since);
                self.seen_since = cx.sink.now();
            }
        }
        self.limit_cost(cx);
        if cx.sink.now() >= self.next_tasks {
            self.take_tasks(cx.sink);
        }
        if self.threads.has_many_spans() {
            self.settle(cx.perf.drained_until().saturating_sub(RECORD_DELAY), cx.sink);
        }
    }

    fn prepare_pause(&mut self, paused: bool, cx: &mut Context) {
        if paused {
            self.limit_cost(cx);
            // The last hits must be read while their probes are still known.
            cx.drain(self);
            self.paused = true;
            self.switch_probes(cx);
        }
    }

    fn set_paused(&mut self, paused: bool, cx: &mut Context) {
        (self.paused, self.last_paid) = (paused, cx.sink.now());
        self.threads.take_program_time(self.last_paid);
        self.threads.lose_track();
        self.threads.forget_open();
        self.windows.skip_to(self.last_paid);
        self.switch_probes(cx);
    }

    fn tick(&mut self, cx: &mut Context) {
        self.last_paid = self.last_paid.max(if self.probes.is_none() { cx.sink.now() } else { 0 });
        self.settle(cx.perf.drained_until().saturating_sub(RECORD_DELAY), cx.sink);
        self.write_doubts(cx.sink);
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.launch = None;
        if let Some(probes) = &mut self.probes {
            probes.semaphores.lower_all();
        }
        self.trigger = None;
        self.settle(u64::MAX, cx.sink);
        self.write_doubts(cx.sink);
        self.explain_counts(cx.sink);
    }
}
