//! Times each wait for a contended kernel lock, whether the thread spins or sleeps.

use farprof_capture::perf::{PerfSample, SampleScratch, fields};
use farprof_capture::{Moment, Unwound};
use farprof_unwind::Arch;
use farprof_wire::system::{KERNEL_LOCK, LOCK_COUNT, LOCK_TIME};
use farprof_wire::{Frame, Sample, SeriesId, StackEnd, ThreadId, Unit};
use rustc_hash::FxHashMap;

use super::{add_tracepoint, bytes_at, field_offset, series};
use crate::perf::{EventId, SideRing};
use crate::sink::{Row, Sink};
use crate::source::Setup;

const BEGIN: &str = "lock:contention_begin";
const END: &str = "lock:contention_end";
const RING_BYTES: usize = 2 << 20;

/// From the flags of `trace/events/lock.h`.
fn kind_of(flags: u32) -> &'static str {
    let [spins, reads, writes, real_time, per_cpu, mutex] =
        [0, 1, 2, 3, 4, 5].map(|bit| flags >> bit & 1 == 1);
    match () {
        _ if mutex => "mutex",
        _ if real_time => "rt-mutex",
        _ if per_cpu => "percpu-rwsem",
        _ if spins && (reads || writes) => "rwlock",
        _ if spins => "spinlock",
        _ if reads || writes => "rwsem",
        _ => "semaphore",
    }
}

#[derive(PartialEq, Eq, Hash)]
struct Waiter {
    pid: u32,
    tid: u32,
    cpu: u32,
    kind: &'static str,
    /// The kernel's, innermost first.
    frames: Vec<Frame>,
}

pub struct Locks {
    begin: EventId,
    end: EventId,
    /// Of the lock's address in each, and of the flags.
    offsets: [usize; 3],
    /// By thread and lock, with the time of the start. Every idle task has id 0, so those go by CPU.
    open: FxHashMap<(u32, Option<u32>, u64), (Waiter, u64)>,
    sums: FxHashMap<Waiter, [u64; 2]>,
    series: SeriesId,
    scratch: SampleScratch,
    machine: ThreadId,
}

impl Locks {
    pub fn new(machine: ThreadId, Setup { perf, sink, .. }: &mut Setup) -> Option<Self> {
        let offsets = [
            field_offset(BEGIN, "lock_addr")?,
            field_offset(END, "lock_addr")?,
            field_offset(BEGIN, "flags")?,
        ];
        let ring = perf.add_side_ring(SideRing { bytes: RING_BYTES, reports_losses: true });
        let (begin, end) =
            (add_tracepoint(BEGIN, fields::CALLCHAIN, ring, perf)?, add_tracepoint(END, 0, ring, perf)?);
        let series = series(&[(LOCK_TIME, Unit::Nanoseconds), (LOCK_COUNT, Unit::Count)], sink);
        let (open, sums, scratch) = Default::default();
        Some(Self { begin, end, offsets, open, sums, series, scratch, machine })
    }

    pub fn take(&mut self, event: EventId, sample: &PerfSample, at: Moment, sink: &mut Sink) {
        let Moment { time, pid, tid, cpu } = at;
        let has_no_id = tid == 0 || tid == u32::MAX;
        let key = |offset| {
            (
                tid,
                has_no_id.then_some(cpu),
                bytes_at(sample.raw, offset).map_or(0, usize::from_ne_bytes) as u64,
            )
        };
        if event == self.begin {
            // A mutex begins again when its waiter stops spinning and sleeps.
            self.open.entry(key(self.offsets[0])).or_insert_with(|| {
                let kind = kind_of(bytes_at(sample.raw, self.offsets[2]).map_or(0, u32::from_ne_bytes));
                let stack = sink.unwind(&sample.stack_sample(at, Some(Arch::NATIVE), &mut self.scratch));
                let tid = if has_no_id { 0 } else { tid };
                (Waiter { pid, tid, cpu, kind, frames: stack.frames.clone() }, time)
            });
        } else if event == self.end
            && let Some((waiter, since)) = self.open.remove(&key(self.offsets[1]))
        {
            let [waited, count] = self.sums.entry(waiter).or_default();
            (*waited, *count) = (*waited + time.saturating_sub(since), *count + 1);
        }
    }

    /// After a gap in the records, an end may not belong to the last beginning.
    pub fn forget_open(&mut self) {
        self.open.clear();
    }

    pub fn write(&mut self, time: u64, sink: &mut Sink) {
        for (Waiter { pid, tid, cpu, kind, frames }, sums) in self.sums.drain() {
            let labels = sink.labels(&[(KERNEL_LOCK.to_owned(), kind.to_owned())]);
            if tid != 0 {
                let row = Row::new(self.series, Moment { time, pid, tid, cpu }, labels, &sums);
                sink.write(row, &Unwound { frames, end: StackEnd::Unstated });
            } else if let Some((outermost, inner)) = frames.split_last() {
                let root = sink.bare_stack(*outermost);
                let stack = inner.iter().rev().fold(root, |callers, frame| sink.push_frame(callers, *frame));
                let sample = Sample { time, thread: self.machine, cpu, stack, labels, inferred_frames: 0 };
                sink.write_total(self.series, sample, &sums);
            }
        }
    }
}
