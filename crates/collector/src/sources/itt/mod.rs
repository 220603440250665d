//! Serves a launched program that is instrumented with ITT, whatever the analysis.
//!
//! A thread of its own empties the lanes, so that the program never waits for the main loop.

mod counters;
mod domains;
mod inbox;
mod spans;

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use farprof_capture::{Moment, TaskEvent, Unwound, perf};
use farprof_shm::itt::{Request, VARIABLE};
use farprof_shm::{Backoff, Shared, kernel};

use farprof_wire::latency::SpanSpec;
use farprof_wire::threading::{COUNTER_PREFIX, FRAME, TASK};
use farprof_wire::{
    Aggregation, Counter, Doubt, Frame, Gauge, Metric, Note, Record, Series, SeriesId, StackEnd, UNKNOWN_CPU,
    Unit,
};
use rustc_hash::{FxHashMap, FxHashSet};

use self::inbox::Inbox;
use crate::perf::EventId;
use crate::preloaded::{Waker, has_own_filter, libraries, serve_segment};
use crate::sink::{Row, Sink, TaskFinder, Tasked};
use crate::source::{Context, End, Setup, Source};
use crate::{MILLISECOND, SECOND};

const LIBRARY_VARIABLE: &str =
    if usize::BITS == 64 { "INTEL_LIBITTNOTIFY64" } else { "INTEL_LIBITTNOTIFY32" };
/// A span that has been open for this long is written in parts, so that a cut-off result has it.
const LONG_OPEN: u64 = 5 * SECOND;
/// How late a sample may reach its ring.
const SAMPLE_DELAY: u64 = 2 * MILLISECOND;

/// What the loop and the listening thread share.
#[derive(Clone)]
struct Segment {
    shared: &'static Shared,
    inbox: Arc<Mutex<Inbox>>,
}

pub struct Itt {
    segment: Segment,
    environment: Vec<(String, String)>,
    /// Readable when the program has a request, or changes of task pile up.
    waker: Waker,
    /// When the pause or resumption that is under way began.
    switched_at: u64,
    /// The program has asked to be let go, which waits for its pause to take effect.
    is_detaching: bool,
    /// By their key, and whether they are of single spans. Only those in use are defined.
    series: FxHashMap<(&'static str, bool), (SeriesId, Frame)>,
    lost: u64,
    launched: u32,
    library: String,
    /// The processes that have loaded the library. One that may not join the segment cannot say so.
    loaders: FxHashSet<u32>,
}

fn metrics(key: &str) -> [Metric; 2] {
    [
        Metric::new(&format!("{key}-time"), Unit::Nanoseconds),
        Metric::new(&format!("{key}-count"), Unit::Count),
    ]
}

impl Segment {
    fn inbox(&self) -> MutexGuard<'_, Inbox> {
        self.inbox.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl TaskFinder for Segment {
    fn task_at(&self, tid: u32, time: u64) -> Option<Arc<str>> {
        if self.shared.lanes_used() == 0 { None } else { self.inbox().task_at(tid, time) }
    }

    fn frame_at(&self, pid: u32, time: u64) -> Option<Arc<str>> {
        if self.shared.lanes_used() == 0 { None } else { self.inbox().frame_at(pid, time) }
    }

    fn task_at_own_time(&self, tid: u32, reading: u64) -> Option<Arc<str>> {
        if self.shared.lanes_used() == 0 { None } else { self.inbox().task_at_own_time(tid, reading) }
    }

    fn take_tasks(&self) -> Tasked {
        self.inbox().take_tasks()
    }
}

impl Itt {
    /// Only a launched program can be given the library. A recording goes on without it, since few programs use ITT.
    pub fn start(setup: &mut Setup) -> Option<Self> {
        let launched = setup.subject.launched()?;
        match Self::open(launched, setup) {
            Ok(itt) => Some(itt),
            Err(error) => {
                let text = format!("Any ITT calls had no effect: {error:#}.");
                setup
                    .sink
                    .note(Note { doubt: if setup.paused { Doubt::Totals } else { Doubt::Nothing }, text });
                None
            }
        }
    }

    fn open(launched: u32, setup: &mut Setup) -> Result<Self> {
        let library = libraries::ITT.install(setup.user)?;
        let waker = Waker::new()?;
        let (own_waker, clock, paused) = (waker.clone(), setup.sink.clock(), setup.paused);
        let open = move |shared| Segment {
            shared,
            inbox: Arc::new(Mutex::new(Inbox::new(shared, own_waker, clock, paused))),
        };
        let listen = |segment: Segment| {
            let mut backoff = Backoff::default();
            loop {
                let was_rung = segment.shared.wait_for_bell(backoff.interval(segment.shared));
                backoff.update(was_rung);
                segment.shared.filter_checks.answer(has_own_filter);
                segment.inbox().read();
            }
        };
        let (segment, address) = serve_segment(setup.user, open, listen)?;
        segment.shared.paused.store(paused.into(), SeqCst);
        let times_tasks = setup.plan.knobs.spans.iter().any(|spec| matches!(spec, SpanSpec::Itt(_)));
        segment.inbox().rows.whole = times_tasks.then(Default::default);
        setup.sink.set_task_finder(segment.clone());
        let environment = vec![
            (LIBRARY_VARIABLE.to_owned(), library.clone()),
            (VARIABLE.to_string_lossy().into_owned(), address),
        ];
        Ok(Self {
            segment,
            environment,
            waker,
            switched_at: 0,
            is_detaching: false,
            series: FxHashMap::default(),
            lost: 0,
            launched,
            library,
            loaders: FxHashSet::default(),
        })
    }

    fn detach(&self) {
        self.segment.shared.close();
        kernel::wake(&self.segment.shared.paused);
    }

    fn warn_of_losses(&self, time: u64, sink: &mut Sink) {
        let (has_foreign_threads, unheard) = {
            let news = &self.segment.inbox().news;
            (news.has_foreign_threads, self.loaders.difference(&news.joined).min().copied())
        };
        if has_foreign_threads {
            sink.warn("The ITT tasks of processes in a pid namespace of their own are not recorded.".into());
        } else if let Some(pid) = unheard {
            sink.warn(format!(
                "The ITT calls of process {pid} had no effect: it made its first one under a seccomp filter, \
                 as another user, or in an IPC namespace of its own."
            ));
        }
        let has_filtered_threads = self.segment.shared.absent.load(Relaxed) != 0;
        if has_filtered_threads {
            sink.warn("The ITT calls of threads that began under a seccomp filter are not recorded.".into());
        }
        let lost = self.lost.saturating_add(self.segment.shared.threads_without_lane.load(Relaxed));
        if lost > 0 {
            sink.warn_of_detail(format!(
                "{lost} ITT calls were not recorded: there were too many at once. Mark larger pieces of work."
            ));
        }
        if has_foreign_threads || unheard.is_some() || has_filtered_threads || lost > 0 {
            for (key, _) in self.series.keys() {
                let thread = sink.any_thread(self.launched);
                sink.mark_lower_bounds(metrics(key), thread, time);
            }
        }
    }

    /// Gives each counter's last value, of all processes together, and names the calls that had no effect.
    fn conclude(&self, sink: &mut Sink) {
        let inbox = self.segment.inbox();
        let mut values = BTreeMap::<Arc<str>, f64>::new();
        for last in inbox.news.counters.values() {
            *values.entry(inbox.name(last.name)).or_default() += last.value;
        }
        for (name, value) in values {
            let name = format!("{COUNTER_PREFIX}{name}");
            sink.run_record(Record::Counter(Counter { name, unit: String::new(), value: Ok(value) }));
        }
        if inbox.news.has_lost_counters {
            sink.warn_of_detail(
                "Some ITT counters are left out: there were over 1,000, or a value was not finite.".into(),
            );
        }
        if !inbox.news.ignored.is_empty() {
            let names = Vec::from_iter(inbox.news.ignored.iter().copied()).join(", ");
            sink.explain(format!("The program calls ITT functions that farprof does not record: {names}."));
        }
    }

    fn write(&mut self, time: u64, age: u64, sink: &mut Sink) {
        let mut inbox = self.segment.inbox();
        inbox.settle(time, age);
        // A name's own lane may have been read just before it was defined.
        let rows = std::mem::take(&mut inbox.rows.rows);
        let (thread_names, marks) =
            (std::mem::take(&mut inbox.news.thread_names), std::mem::take(&mut inbox.news.marks));
        inbox.read();
        self.lost = inbox.rows.lost;
        for (pid, tid, name) in thread_names {
            sink.processes().apply(&TaskEvent::Name {
                pid,
                tid,
                name: inbox.name(name).as_bytes(),
                exec: false,
            });
        }
        for (time, name) in marks {
            sink.run_record(Record::Mark { time, name: inbox.name(name).to_string() });
        }
        for reading in inbox.news.counters.take(time) {
            let metric = Metric::new(&format!("{COUNTER_PREFIX}{}", inbox.name(reading.name)), Unit::Count);
            let metric = Metric { aggregation: Aggregation::Level, ..metric };
            sink.gauge(Gauge {
                metric,
                pid: reading.pid,
                time: reading.time,
                value: reading.value.round() as u64,
            });
        }
        let names: Vec<_> = rows.iter().map(|row| inbox.label(row.name)).collect();
        drop(inbox);

        for (row, name) in rows.into_iter().zip(names) {
            let key = if row.is_frame { FRAME } else { TASK };
            let labels = sink.labels(&[(key.to_owned(), name.to_string())]);
            let at = Moment { time: row.time, pid: row.pid, tid: row.tid, cpu: UNKNOWN_CPU };
            let values = [row.nanoseconds, row.count];
            if sink.is_congested() {
                let (series, marker) = self.series(key, false, sink);
                let length = if row.is_single { row.nanoseconds } else { 0 };
                sink.shed(Row { length, frame: Some(marker), ..Row::new(series, at, labels, &values) });
                continue;
            }
            let (series, marker) = self.series(key, row.is_single, sink);
            let stack = Unwound { frames: vec![marker], end: StackEnd::Unstated };
            sink.write(Row::new(series, at, labels, &values), &stack);
        }
    }

    fn series(&mut self, key: &'static str, is_single: bool, sink: &mut Sink) -> (SeriesId, Frame) {
        *self.series.entry((key, is_single)).or_insert_with(|| {
            let metrics = metrics(key).to_vec();
            let name = format!("{}{key}s", if is_single { "" } else { "short " });
            (sink.add_series(Series { name, metrics, spans: is_single }), sink.marker(&format!("[{key}]")))
        })
    }
}

impl Source for Itt {
    fn environment(&self) -> Vec<(String, String)> {
        self.environment.clone()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.waker.as_fd()]
    }

    fn deadline(&self) -> u64 {
        if self.is_detaching { 0 } else { u64::MAX }
    }

    fn record(&mut self, record: &perf::Record, _event: Option<EventId>, _sink: &mut Sink) {
        if let perf::Body::Task(TaskEvent::Map { pid, mapped }) = &record.body
            && self.segment.shared.is_open()
            && mapped.path.rsplit(|byte| *byte == b'/').next()
                == self.library.rsplit('/').next().map(str::as_bytes)
        {
            self.loaders.insert(*pid);
        }
    }

    fn ready(&mut self, is_readable: bool, cx: &mut Context) {
        if std::mem::take(&mut self.is_detaching) {
            self.detach();
        }
        if !is_readable {
            return;
        }
        self.waker.clear();
        let mut inbox = self.segment.inbox();
        inbox.forget_before(cx.perf.drained_until().saturating_sub(SAMPLE_DELAY));
        for request in inbox.news.requests.drain(..) {
            cx.request_pause(request != Request::Resume);
            self.is_detaching |= request == Request::Detach;
        }
    }

    fn prepare_pause(&mut self, _paused: bool, cx: &mut Context) {
        self.switched_at = cx.sink.now();
    }

    /// This lets the thread that asked go on.
    fn set_paused(&mut self, paused: bool, _cx: &mut Context) {
        let mut inbox = self.segment.inbox();
        inbox.settle(self.switched_at, 0);
        inbox.rows.recording_since = (!paused).then_some(self.switched_at);
        // It counts the changes, so that a thread cannot miss one that is soon undone.
        self.segment.shared.paused.fetch_add(1, SeqCst);
        kernel::wake(&self.segment.shared.paused);
    }

    fn tick(&mut self, cx: &mut Context) {
        let now = cx.sink.now();
        self.segment.inbox().end_dead_threads();
        self.write(now, if cx.sink.ends_segment(now) { 0 } else { LONG_OPEN }, cx.sink);
        self.segment.inbox().forget_before(now.saturating_sub(SECOND / 4));
    }

    fn finish(&mut self, end: End, cx: &mut Context) {
        self.detach();
        self.write(end.time, 0, cx.sink);
        self.conclude(cx.sink);
        self.warn_of_losses(end.time.saturating_sub(1), cx.sink);
    }
}
