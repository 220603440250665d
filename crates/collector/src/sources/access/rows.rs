//! Adds the rows of accesses to each row of CPU time as that is written, so that a sample is unwound only once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use farprof_capture::Moment;
use farprof_wire::access::{ACCESS_TIME, SHARED_COUNT};
use farprof_wire::{Editor, Frame, LabelsId, Metric, ResultWriter, Sample, Series, SeriesId, Unit};
use rustc_hash::FxHashMap;

use crate::SECOND;
use crate::cpu_time::cpu_clock::cpu_series;
use crate::sink::{Row, Sink};

/// A sample whose stack is deeper than its copy is held back, though not for this long.
const LONGEST_WAIT: u64 = 30 * SECOND;

pub struct Addition {
    /// The sampled frame, and that of the access to put in its place.
    pub leaf: Option<(Frame, Frame)>,
    pub labels: LabelsId,
    /// Whether the sample's time is its.
    pub is_slow: bool,
    pub is_shared: bool,
}

impl Addition {
    fn values(&self, cpu_ns: u64) -> [u64; 2] {
        [if self.is_slow { cpu_ns } else { 0 }, self.is_shared.into()]
    }
}

/// By the tid and the time of their sample.
type Waiting = FxHashMap<(u32, u64), Vec<Addition>>;

#[derive(Clone)]
pub struct Rows {
    cpu: SeriesId,
    accesses: SeriesId,
    waiting: Arc<Mutex<Waiting>>,
}

impl Rows {
    pub fn new(sink: &mut Sink) -> Self {
        let metrics =
            vec![Metric::new(ACCESS_TIME, Unit::Nanoseconds), Metric::new(SHARED_COUNT, Unit::Count)];
        let accesses = sink.add_series(Series { name: "accesses".to_owned(), metrics, spans: false });
        let rows = Self { cpu: cpu_series(sink), accesses, waiting: Arc::default() };
        sink.set_editor(rows.clone());
        rows
    }

    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Call it before the sample's own row is written.
    pub fn add(&self, at: Moment, cpu_ns: u64, additions: Vec<Addition>, sink: &mut Sink) {
        if sink.is_congested() {
            for own in additions {
                sink.shed(Row::new(self.accesses, at, own.labels, &own.values(cpu_ns)));
            }
        } else if !additions.is_empty() {
            self.waiting().insert((at.tid, at.time), additions);
        }
    }

    pub fn tick(&self, now: u64) {
        self.waiting().retain(|(_, time), _| time + LONGEST_WAIT > now);
    }
}

impl Editor for Rows {
    fn edit(&mut self, series: SeriesId, sample: Sample, values: &[u64], writer: &mut ResultWriter) {
        writer.sample(series, sample, values);
        let (true, &[cpu_ns, 1], Some((_, tid))) =
            (series == self.cpu, values, writer.pid_and_tid(sample.thread))
        else {
            return;
        };
        let Some(additions) = self.waiting().remove(&(tid, sample.time)) else { return };
        let mut frames = Vec::new();
        let end = writer.read_stack(sample.stack, &mut frames);
        let innermost = frames.pop();
        for addition in additions {
            // A runtime may have put a frame of its own there.
            let leaf = addition.leaf.filter(|(sampled, _)| Some(*sampled) == innermost);
            let stack = leaf.map_or(sample.stack, |(_, own)| {
                let callers = writer.stack(end, &frames);
                writer.push_frame(callers, own)
            });
            writer.sample(
                self.accesses,
                Sample { stack, labels: addition.labels, ..sample },
                &addition.values(cpu_ns),
            );
        }
    }
}
