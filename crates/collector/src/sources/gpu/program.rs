//! The records of one process. No word in them is trusted.

use std::sync::Arc;

use farprof_shm::Record;
use farprof_shm::gpu::{OPENCL_LAUNCH, Status, kind};
use farprof_shm::heap::kind::GUEST;
use farprof_sys::clock::Monotonic;
use farprof_wire::{Frame, StackEnd, ThreadId};
use rustc_hash::FxHashMap;

use super::launches::{DeviceClock, Launches};
use super::rows::{Origin, Queue, Rows, Work};
use super::status::Outcome;
use crate::preloaded::process::{ShimProcess, ShimThread};
use crate::preloaded::stacks::{Node, Stacks};
use crate::sink::Sink;

/// The tools' own frames, between the program's call and the shim.
const TOOLS: &[&str] = &["libfarprof-gpu-", "libcupti.so"];
const MAX_QUEUES: usize = 1 << 16;

#[derive(Default)]
pub struct Lane {
    /// The key of its program, or zero.
    pub owner: u64,
    pub lost: u64,
    thread: ShimThread,
    /// When its last wait for a device ended.
    synchronized: u64,
}

#[derive(Clone)]
struct Launch {
    /// `None` during a pause.
    origin: Option<Origin>,
    /// Just before and after the call.
    times: [u64; 2],
}

struct Device {
    number: usize,
    clock: DeviceClock,
    queues: u32,
}

pub struct Program {
    pub process: ShimProcess,
    stacks: Stacks,
    launches: Launches<Launch>,
    /// Each with the key of its device.
    queues: FxHashMap<u64, (u64, Arc<Queue>)>,
    devices: FxHashMap<u64, Device>,
    clock_offset: u64,
    /// Whether CUPTI may hold records that it has not handed over.
    is_unflushed: bool,
}

impl Program {
    pub fn new(record: Record, unknown: Frame, sink: &mut Sink) -> Self {
        Self {
            process: ShimProcess::new(record, unknown, TOOLS, sink),
            stacks: Stacks::default(),
            launches: Launches::new(),
            queues: FxHashMap::default(),
            devices: FxHashMap::default(),
            clock_offset: 0,
            is_unflushed: false,
        }
    }

    pub fn take(
        &mut self,
        record: Record,
        lane: &mut Lane,
        rows: &mut Rows,
        outcome: &mut Outcome,
        sink: &mut Sink,
    ) {
        if record.kind != GUEST {
            return self.process.take(record, &mut lane.thread, &mut self.stacks, sink);
        }
        let word = |index: usize| record.word(1 + index);
        match record.word(0) {
            kind::LAUNCH => {
                let origin = (!rows.paused).then(|| self.origin(record, lane, word(1), sink));
                self.launches.add(word(0), Launch { origin, times: [word(1), word(2)] });
            }
            kind::WORK => self.take_work(std::array::from_fn(word), lane.thread.id, rows, outcome, sink),
            // A call of CUDA's runtime ends after the driver's call within it, which stands for both.
            kind::SYNCHRONIZE
                if std::mem::replace(&mut lane.synchronized, word(1)) <= word(0) && !rows.paused =>
            {
                let (origin, begin) = (self.origin(record, lane, word(0), sink), self.time_of(word(0), sink));
                rows.write_synchronization(
                    &origin,
                    begin..self.time_of(word(1), sink),
                    &mut self.stacks,
                    sink,
                );
            }
            kind::NAME => rows.define_name(word(0), word(1) as usize, record.words_from(3)),
            kind::QUEUE if self.queues.len() < MAX_QUEUES => {
                let stream = (record.words > 4).then(|| word(3));
                let queue = self.describe_queue(word(1), rows.name(word(2)), stream);
                self.queues.insert(word(0), (word(1), Arc::new(queue)));
            }
            kind::STATUS => {
                let Some(&status) = Status::ALL.get(word(0) as usize) else { return };
                self.clock_offset = word(2);
                self.is_unflushed = status == Status::CudaStarted
                    || self.is_unflushed
                        && status != Status::CudaFlushed
                        && status != Status::OtherSubscriber;
                outcome.take(status, word(1), &self.process.name);
            }
            _ => {}
        }
    }

    fn time_of(&self, reading: u64, sink: &Sink) -> u64 {
        sink.clock().time_of(Monotonic(reading.wrapping_sub(self.clock_offset))).min(sink.now())
    }

    fn origin(&mut self, record: Record, lane: &Lane, reading: u64, sink: &Sink) -> Origin {
        let stack = self.process.stack_of(record, &lane.thread, &mut self.stacks);
        Origin { stack, thread: lane.thread.id, task: sink.task_at_own_time(lane.thread.tid, reading) }
    }

    /// OpenCL's devices are numbered as the process first uses them, since two can have one name.
    fn describe_queue(&mut self, device: u64, name: String, stream: Option<u64>) -> Queue {
        let number = self.devices.len();
        let device =
            self.devices.entry(device).or_insert(Device { number, clock: DeviceClock::default(), queues: 0 });
        device.queues = device.queues.saturating_add(1);
        let (name, queue) = match (stream, device.number) {
            (Some(stream), _) => (name, format!("stream {stream}")),
            (None, 0) => (name, format!("queue {}", device.queues)),
            (None, number) => (format!("{name} #{}", number + 1), format!("queue {}", device.queues)),
        };
        Queue { name: format!("{name} {queue}"), device: name }
    }

    fn take_work(
        &mut self,
        words: [u64; 7],
        reporter: ThreadId,
        rows: &mut Rows,
        outcome: &mut Outcome,
        sink: &mut Sink,
    ) {
        let [id, queue, name, bytes, mut start, end, queued] = words;
        let (launch, queue) = (self.launches.of_work(id), self.queues.get(&queue));
        let origin = match &launch {
            Some(Launch { origin: None, .. }) => return,
            Some(Launch { origin: Some(origin), .. }) => origin.clone(),
            None if rows.paused => return,
            None => {
                outcome.without_launch += 1;
                Origin { stack: Node::root(StackEnd::NotUnwound), thread: reporter, task: None }
            }
        };
        // CUPTI gives zeros for work that had not finished.
        let Some(length) = end.checked_sub(start).filter(|_| end != 0) else {
            return outcome.without_times += 1;
        };
        if id & OPENCL_LAUNCH != 0 {
            let clock =
                queue.and_then(|(device, _)| self.devices.get_mut(device)).map(|device| &mut device.clock);
            start = match launch.as_ref().zip(clock) {
                Some((launch, clock)) => start.wrapping_add_signed(clock.offset(launch.times, queued)),
                None => u64::MAX / 2,
            };
        }
        let (now, queue) = (sink.now(), queue.map(|(_, queue)| queue));
        // It has ended, and cannot have taken longer than the run.
        let length = length.min(now);
        let start = self.time_of(start, sink).min(now - length);
        let queued = launch.map_or(0, |launch| start.saturating_sub(self.time_of(launch.times[0], sink)));
        rows.write_work(&origin, &Work { name, queue, start, length, queued, bytes }, &mut self.stacks, sink);
    }

    pub fn end(self, outcome: &mut Outcome, sink: &mut Sink) {
        outcome.without_times +=
            self.launches.unfinished().filter(|launch| launch.origin.is_some()).count() as u64;
        outcome.is_unflushed |= self.is_unflushed;
        self.process.forget(sink);
    }
}
