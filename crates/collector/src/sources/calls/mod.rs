//! The `calls` metric of hotspots. A launched program is counted exactly, at patched function
//! entries. Where code cannot be patched, breakpoints count the named functions, and give lower
//! bounds for the hottest.

mod hottest;
mod patched;
mod patcher;
mod traps;
mod writer;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use farprof_capture::{Moment, TaskEvent};
use farprof_elf::ProcessAddr;
use farprof_wire::collector::Subject;

use self::hottest::Hottest;
use self::patched::Patched;
use self::traps::Traps;
use self::writer::CountWriter;
use crate::MILLISECOND;
use crate::breakpoints::Breakpoints;
use crate::functions::NamedFunctions;
use crate::obstacles;
use crate::perf::EventId;
use crate::sink::Sink;
use crate::source::{Context, End, Setup, Source};
use farprof_capture::perf::{Body, Record};

const EVERYWHERE: Range<ProcessAddr> = ProcessAddr(0)..ProcessAddr(u64::MAX);
/// How often breakpoints' costs and the patcher's progress are looked at, while they matter.
const POLL_INTERVAL: u64 = 10 * MILLISECOND;

pub struct Calls {
    writer: CountWriter,
    /// `None` on attach, and where ptrace is refused.
    patched: Option<Patched>,
    traps: Traps,
    hottest: Option<Hottest>,
    timer: (EventId, u64),
    paused: bool,
    next_poll: u64,
}

impl Calls {
    /// `timer` is the event that samples CPU time, with its period.
    pub fn start(timer: (EventId, u64), setup: &mut Setup) -> Result<Self> {
        let Setup { plan, subject, paused, ref mut sink, .. } = *setup;
        ensure!(
            *subject != Subject::System && plan.cpus.is_empty(),
            "calls are counted by process, on all CPUs\nName a program, --pid or --process, without --system or --cpu."
        );
        ensure!(
            plan.intrusive || subject.launched().is_some(),
            "counting calls traps the threads of the process, which may be serving traffic\nAdd --intrusive to allow it."
        );
        let names = Arc::new(NamedFunctions::new(&plan.knobs.count_functions, plan));
        let mut patched = None;
        if let Some(pid) = subject.launched() {
            match Patched::start(pid, names.clone(), plan.knobs.call_counts, paused) {
                Ok(started) => patched = Some(started),
                Err(error) => sink.explain(format!(
                    "Calls were counted with breakpoints, as lower bounds: patching needs ptrace, which was refused ({error})."
                )),
            }
        }
        let breakpoints = Breakpoints::measure();
        if patched.is_none() {
            let slots = breakpoints.map_or(0, |breakpoints| breakpoints.slots);
            ensure!(
                names.len() <= slots || obstacles::holds(&obstacles::rights(), "CAP_SYS_ADMIN"),
                "cannot count {} functions: the target has {slots} hardware breakpoints, and uprobes need root\n\
                 Name fewer, or add --sudo.",
                names.len()
            );
            if plan.knobs.call_counts && breakpoints.is_none() {
                sink.warn(
                    "The hottest functions' calls were not counted: the target has no working hardware breakpoints. \
                     Name them with -k count-functions=a,b, and add --sudo, to count them with uprobes."
                        .into(),
                );
            }
        }
        Ok(Self {
            writer: CountWriter::new(names.clone(), sink),
            patched,
            traps: Traps::new(names, breakpoints, paused),
            hottest: breakpoints.filter(|_| plan.knobs.call_counts).map(Hottest::new),
            paused,
            timer,
            next_poll: 0,
        })
    }

    /// Takes a CPU sample of user code.
    fn sample(&mut self, at: Moment, address: ProcessAddr, cpu_ns: u64, sink: &Sink) {
        let Some(space) = sink.tasks().space(at.pid).filter(|_| !self.paused) else { return };
        if space.is_trampoline(address) {
            self.writer.cost_ns += cpu_ns;
        } else if let Some(hottest) = &mut self.hottest
            && self.patched.as_ref().is_none_or(|patched| patched.has_passed_over(at.pid))
        {
            hottest.sample(at, address, cpu_ns, space, |frame| self.traps.counts(frame));
        }
    }

    fn take(&mut self, event: &TaskEvent, sink: &mut Sink) {
        self.traps.take(event, &mut self.writer, sink);
        if let Some(hottest) = &mut self.hottest {
            hottest.take(event, &mut self.writer, sink);
        }
        match (&mut self.patched, *event) {
            (Some(patched), _) => patched.take(event, &mut self.writer, sink),
            (None, TaskEvent::Map { pid, mapped }) => {
                self.traps.arm(pid, range_of(&mapped), !self.paused, &mut self.writer, sink);
            }
            _ => {}
        }
    }
}

impl Source for Calls {
    fn attach(&mut self, pids: &[u32], cx: &mut Context) -> Result<()> {
        for pid in pids {
            self.traps.arm(*pid, EVERYWHERE, false, &mut self.writer, cx.sink);
        }
        Ok(())
    }

    fn record(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        let (timer, period) = self.timer;
        match &record.body {
            Body::Task(event) => self.take(event, sink),
            Body::Sample(sample) if event == Some(timer) && !sample.in_kernel => {
                self.sample(record.at, ProcessAddr(sample.ip), period, sink)
            }
            _ => {}
        }
    }

    fn deadline(&self) -> u64 {
        let polls = self.patched.as_ref().is_some_and(Patched::needs_polling)
            || self.hottest.as_ref().is_some_and(Hottest::needs_polling);
        if polls { self.next_poll } else { u64::MAX }
    }

    fn ready(&mut self, _is_readable: bool, Context { sink, .. }: &mut Context) {
        let now = sink.now();
        if now < self.next_poll {
            return;
        }
        self.next_poll = now + POLL_INTERVAL;
        if let Some(patched) = &mut self.patched {
            for code in patched.poll(&mut self.writer, sink) {
                let is_late = code.held.is_none() && !self.paused;
                self.traps.arm(code.pid, code.range, is_late, &mut self.writer, sink);
            }
        }
        if let Some(hottest) = &mut self.hottest {
            hottest.limit_cost(now, &mut self.writer);
        }
    }

    fn set_paused(&mut self, paused: bool, Context { sink, .. }: &mut Context) {
        self.paused = paused;
        self.traps.set_paused(paused);
        if let Some(patched) = &mut self.patched {
            patched.set_paused(paused, &mut self.writer, sink);
        }
        if let Some(hottest) = &mut self.hottest {
            hottest.stop(|_| true, &mut self.writer, sink);
        }
    }

    fn tick(&mut self, Context { sink, .. }: &mut Context) {
        self.traps.write(&mut self.writer, sink);
        if let Some(patched) = &mut self.patched {
            patched.write(&mut self.writer, sink);
        }
        if let Some(hottest) = &mut self.hottest {
            hottest.tick(&mut self.writer, sink);
        }
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.set_paused(true, cx);
        let sink = &mut *cx.sink;
        self.traps.finish(&mut self.writer, sink);
        if let Some(patched) = self.patched.take() {
            patched.finish(&mut self.writer, sink);
        }
        self.writer.finish(sink);
    }
}

fn range_of(mapped: &farprof_capture::MappedFile) -> Range<ProcessAddr> {
    mapped.start..ProcessAddr(mapped.start.0.saturating_add(mapped.length))
}
