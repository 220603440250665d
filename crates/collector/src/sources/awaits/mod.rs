//! `await-time`: samples where asyncio's tasks are suspended. The kernel knows nothing of those waits.

use farprof_capture::{Moment, Unwound};
use farprof_sys::clock;
use farprof_wire::threading::AWAIT_TIME;
use farprof_wire::{Frame, LabelsId, Metric, Series, StackEnd, UNKNOWN_CPU, Unit};
use rustc_hash::FxHashMap;

use crate::MILLISECOND;
use crate::budget::overhead::Chore;
use crate::sink::{Row, Sink};
use crate::source::{Context, Setup, Source};

/// The mean time between readings, unless they take too much of our time.
const INTERVAL: u64 = 5 * MILLISECOND;
const SEARCH_INTERVAL: u64 = 20 * MILLISECOND;
/// Readings are added up for this long.
const ROW_INTERVAL: u64 = 50 * MILLISECOND;

pub struct Awaits {
    paused: bool,
    next_search: u64,
    /// Once there is an event loop: the times of the last reading and of the next.
    readings: Option<(u64, u64)>,
    /// Nanoseconds by pid, tid and stack, since `unwritten_since`.
    unwritten: FxHashMap<(u32, u32, Vec<Frame>), f64>,
    unwritten_since: u64,
}

impl Awaits {
    pub fn start(setup: &Setup) -> Self {
        let unwritten = FxHashMap::default();
        Self { paused: setup.paused, next_search: 0, readings: None, unwritten, unwritten_since: 0 }
    }

    fn write(&mut self, sink: &mut Sink) {
        let time = std::mem::replace(&mut self.unwritten_since, sink.now()).midpoint(sink.now());
        for ((pid, tid, frames), nanoseconds) in self.unwritten.drain() {
            // Only a result that has tasks gets the metric.
            let metrics = vec![Metric::new(AWAIT_TIME, Unit::Nanoseconds)];
            let series = sink.add_series(Series { name: "awaits".to_owned(), metrics, spans: false });
            let (at, values) = (Moment { time, pid, tid, cpu: UNKNOWN_CPU }, [nanoseconds as u64]);
            let stack = Unwound { frames, end: StackEnd::Unstated };
            sink.write(Row::new(series, at, LabelsId::default(), &values), &stack);
        }
    }
}

impl Source for Awaits {
    fn deadline(&self) -> u64 {
        self.readings.map_or(u64::MAX, |(_, next)| next)
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        let now = cx.sink.now();
        if !self.paused && now >= self.next_search {
            let before = clock::own_thread_cpu();
            let has_loops = cx.sink.runtimes().find_event_loops();
            self.next_search =
                now + Chore::AWAITS.interval_after(clock::own_thread_cpu() - before).max(SEARCH_INTERVAL);
            if has_loops != self.readings.is_some() {
                self.write(cx.sink);
                self.readings = has_loops.then_some((now, now + INTERVAL));
            }
        }
        let Some((last, _)) = self.readings.filter(|(_, next)| now >= *next) else { return };
        let before = clock::own_thread_cpu();
        for tasks in cx.sink.runtimes().suspended_tasks() {
            *self.unwritten.entry((tasks.pid, tasks.tid, tasks.frames)).or_default() +=
                tasks.count * (now - last) as f64;
        }
        // Jittered, so as not to keep step with the program's own timers.
        let mean = Chore::AWAITS.interval_after(clock::own_thread_cpu() - before).max(INTERVAL);
        self.readings = Some((now, now + fastrand::u64(mean / 2..mean * 3 / 2)));
        if now >= self.unwritten_since + ROW_INTERVAL {
            self.write(cx.sink);
        }
    }

    fn prepare_pause(&mut self, paused: bool, cx: &mut Context) {
        self.write(cx.sink);
        (self.paused, self.readings) = (paused, None);
    }

    fn tick(&mut self, cx: &mut Context) {
        self.write(cx.sink);
    }
}
