//! Lower bounds for the calls of a thread's hottest functions, where code cannot be patched. Each
//! function gets a hardware breakpoint, which is switched off whenever it has cost too much.

use farprof_capture::{AddressSpace, Moment, TaskEvent};
use farprof_elf::ProcessAddr;
use farprof_patch::starts_without_frame;
use farprof_sys::perf::{Event, Watch};
use farprof_wire::Frame;
use rustc_hash::FxHashMap;

use super::range_of;
use super::writer::CountWriter;
use crate::breakpoints::{Breakpoints, breakpoint, starts_with_loop};
use crate::budget::overhead::Allowance;
use crate::sink::Sink;

/// A function is hot once a thread has this many samples in it between two ticks.
const HOT_SAMPLES: u32 = 5;
/// The most breakpoints to keep, since each is read at every poll.
const MAX_WATCHED: usize = 256;
/// On an AMD EPYC, code in the same line as a breakpoint runs at as little as half speed, with no hit.
const LINE_BYTES: u64 = 64;

struct Breakpoint {
    at: Moment,
    address: ProcessAddr,
    frame: Frame,
    event: Event,
    is_on: bool,
    allowance: Allowance,
    /// The hits whose cost is counted, and those that are written.
    charged: u64,
    written: u64,
}

pub struct Hottest {
    breakpoints: Breakpoints,
    /// Since the last tick, by thread and function.
    samples: FxHashMap<(u32, Frame), u32>,
    watched: Vec<Breakpoint>,
}

impl Breakpoint {
    fn charge(&mut self, cost_ns: u64, now: u64) {
        self.allowance.earn(now);
        self.allowance.spend(cost_ns);
    }

    fn write(&mut self, writer: &mut CountWriter, sink: &mut Sink) {
        let calls = self.event.counts().unwrap_or_default().value.saturating_sub(self.written);
        self.written += calls;
        writer.write(sink.any_thread(self.at.pid), self.frame, calls, true, sink);
    }
}

impl Hottest {
    pub fn new(breakpoints: Breakpoints) -> Self {
        Self { breakpoints, samples: FxHashMap::default(), watched: Vec::new() }
    }

    pub fn sample(
        &mut self,
        at: Moment,
        address: ProcessAddr,
        cpu_ns: u64,
        space: &AddressSpace,
        is_counted: impl Fn(Frame) -> bool,
    ) -> Option<()> {
        for watched in self.watched.iter_mut().filter(|watched| watched.at.tid == at.tid && watched.is_on) {
            if watched.address.0 / LINE_BYTES == address.0 / LINE_BYTES {
                watched.charge(cpu_ns / 2, at.time);
            }
        }
        let (module, within) = space.find(address)?;
        // Loops to a function's start, which would pass for calls, are not found in 32-bit code.
        let tables = module.tables().filter(|tables| tables.elf().machine.is_64_bit())?;
        let start = tables.function_bounds(within)?.start;
        let frame = Frame { module: module.id, address: start.0 };
        let samples = self.samples.entry((at.tid, frame)).or_default();
        *samples += 1;
        if *samples != HOT_SAMPLES
            || self.watched.len() >= MAX_WATCHED
            || self.watched.iter().any(|watched| watched.at.tid == at.tid && watched.frame == frame)
            || is_counted(frame)
            || !starts_without_frame(tables, start)
            || tables.is_stub(start)
            || starts_with_loop(module, start)
        {
            return None;
        }
        let address = ProcessAddr(address.0 - (within.0 - start.0));
        // It fails when the thread has no breakpoint left.
        let event = Event::open(&breakpoint(address), Watch::Thread(at.tid), None).ok()?;
        self.watched.push(Breakpoint {
            at,
            address,
            frame,
            event,
            is_on: true,
            allowance: Allowance::BREAKPOINT,
            charged: 0,
            written: 0,
        });
        Some(())
    }

    /// An address means nothing once other code is there.
    pub fn take(&mut self, event: &TaskEvent, writer: &mut CountWriter, sink: &mut Sink) {
        match *event {
            TaskEvent::Exit { tid, .. } => self.stop(|(at, _)| at.tid == tid, writer, sink),
            TaskEvent::Name { pid, exec: true, .. } => self.stop(|(at, _)| at.pid == pid, writer, sink),
            TaskEvent::Map { pid, mapped } => {
                self.stop(
                    |(at, address)| at.pid == pid && range_of(&mapped).contains(&address),
                    writer,
                    sink,
                );
            }
            _ => {}
        }
    }

    pub fn needs_polling(&self) -> bool {
        !self.watched.is_empty()
    }

    pub fn limit_cost(&mut self, now: u64, writer: &mut CountWriter) {
        for watched in &mut self.watched {
            if watched.is_on {
                let hits = watched.event.counts().unwrap_or_default().value.saturating_sub(watched.charged);
                watched.charged += hits;
                watched.charge(hits * self.breakpoints.hit_ns, now);
                writer.cost_ns += hits * self.breakpoints.hit_ns;
            }
            watched.allowance.earn(now);
            let is_affordable = watched.allowance.has(0);
            if std::mem::replace(&mut watched.is_on, is_affordable) != is_affordable {
                let _ = watched.event.set_enabled(is_affordable);
            }
        }
    }

    /// Writes and removes the breakpoints that `is_done` picks, by their thread and address.
    pub fn stop(
        &mut self,
        is_done: impl Fn((Moment, ProcessAddr)) -> bool,
        writer: &mut CountWriter,
        sink: &mut Sink,
    ) {
        for mut watched in self.watched.extract_if(.., |watched| is_done((watched.at, watched.address))) {
            watched.write(writer, sink);
        }
    }

    /// A function that has cooled gives up its breakpoint.
    pub fn tick(&mut self, writer: &mut CountWriter, sink: &mut Sink) {
        for watched in &mut self.watched {
            watched.write(writer, sink);
            sink.explain(
                "Code that was already running, or could not be patched, has only lower bounds for its hottest \
                 functions' calls. Name a function with -k count-functions to count it exactly."
                    .into(),
            );
        }
        let samples = std::mem::take(&mut self.samples);
        let is_hot = |watched: &Breakpoint| {
            samples.get(&(watched.at.tid, watched.frame)).is_some_and(|count| *count >= HOT_SAMPLES)
        };
        self.watched.retain(is_hot);
    }
}
