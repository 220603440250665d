//! Times each interrupt from its tracepoints. Samples cannot: the timer is held off while a handler runs.
//!
//! Invariant: no time is counted twice. A soft interrupt's leaves out the hard ones within it.

use std::rc::Rc;

use farprof_capture::Moment;
use farprof_wire::system::{INTERRUPT, INTERRUPT_COUNT, INTERRUPT_TIME};
use farprof_wire::{Frame, SeriesId, ThreadId, Unit};
use rustc_hash::FxHashMap;

use super::{Figure, add_tracepoint, bytes_at, field_offset, series};
use crate::perf::{EventId, SideRing};
use crate::sink::Sink;
use crate::source::Setup;

const RING_BYTES: usize = 1 << 20;
/// In the order of the kernel's vectors, and as /proc/softirqs names them.
const SOFT: [&str; 10] =
    ["HI", "TIMER", "NET_TX", "NET_RX", "BLOCK", "IRQ_POLL", "TASKLET", "SCHED", "HRTIMER", "RCU"];
/// x86's own interrupts, which have no number. Other architectures number theirs.
const VECTORS: [&str; 4] = ["local_timer", "reschedule", "call_function", "call_function_single"];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Which {
    Numbered(u32),
    Soft(u32),
    Vector(&'static str),
}

#[derive(Clone, Copy)]
enum Meaning {
    /// With the offsets of its number and of its name.
    EnterNumbered(usize, usize),
    EnterSoft(usize),
    EnterVector(&'static str),
    LeaveHard,
    LeaveSoft,
}

/// What a CPU is in the middle of, and since when. Only hard interrupts nest in soft ones.
#[derive(Default)]
struct Open {
    soft: Option<(Which, u64)>,
    hard: Option<(Which, u64)>,
}

impl Open {
    fn enter(&mut self, which: Which, time: u64) {
        self.hard = None;
        *(if let Which::Soft(_) = which { &mut self.soft } else { &mut self.hard }) = Some((which, time));
    }

    fn leave(&mut self, is_soft: bool, time: u64) -> Option<(Which, u64)> {
        let (which, since) = if is_soft { self.soft.take() } else { self.hard.take() }?;
        let length = time.saturating_sub(since);
        self.soft.iter_mut().for_each(|(_, since)| *since += length);
        Some((which, length))
    }
}

pub struct Interrupts {
    events: Vec<(EventId, Meaning)>,
    open: FxHashMap<u32, Open>,
    /// Time and count since the last write, by CPU.
    sums: FxHashMap<(u32, Which), [u64; 2]>,
    handlers: FxHashMap<u32, Rc<str>>,
    series: SeriesId,
    frame: Frame,
    machine: ThreadId,
}

impl Interrupts {
    pub fn new(machine: ThreadId, Setup { perf, sink, .. }: &mut Setup) -> Option<Self> {
        let (hard, soft) = ("irq:irq_handler", "irq:softirq");
        let offset = |start, field| field_offset(&format!("{start}_entry"), field);
        let numbered = Meaning::EnterNumbered(offset(hard, "irq")?, offset(hard, "name")?);
        let of_all =
            [(hard.to_owned(), numbered), (soft.to_owned(), Meaning::EnterSoft(offset(soft, "vec")?))];
        let of_x86 = VECTORS.map(|name| (format!("irq_vectors:{name}"), Meaning::EnterVector(name)));
        let ring = perf.add_side_ring(SideRing { bytes: RING_BYTES, reports_losses: true });
        let mut events = Vec::new();
        for (start, entry) in of_all.into_iter().chain(of_x86) {
            let exit =
                if let Meaning::EnterSoft(_) = entry { Meaning::LeaveSoft } else { Meaning::LeaveHard };
            let mut add = |end| add_tracepoint(&format!("{start}_{end}"), 0, ring, perf);
            events.extend([add("entry").zip(Some(entry)), add("exit").zip(Some(exit))].into_iter().flatten());
        }
        let (open, sums, handlers) = Default::default();
        (!events.is_empty()).then(|| {
            let series = series(&[(INTERRUPT_TIME, Unit::Nanoseconds), (INTERRUPT_COUNT, Unit::Count)], sink);
            Self { events, open, sums, handlers, series, frame: sink.marker("[interrupt]"), machine }
        })
    }

    pub fn take(&mut self, event: EventId, raw: &[u8], at: Moment) {
        let Some(&(_, meaning)) = self.events.iter().find(|own| own.0 == event) else { return };
        let number = |offset| bytes_at(raw, offset).map_or(0, u32::from_ne_bytes);
        let open = self.open.entry(at.cpu).or_default();
        match meaning {
            Meaning::EnterNumbered(irq, name) => {
                // The field has the text's offset, and above that its length.
                let text =
                    raw.get(number(name) as usize & 0xffff..).unwrap_or_default().split(|byte| *byte == 0);
                let handler = || String::from_utf8_lossy(text.into_iter().next().unwrap_or_default()).into();
                self.handlers.entry(number(irq)).or_insert_with(handler);
                open.enter(Which::Numbered(number(irq)), at.time);
            }
            Meaning::EnterSoft(vector) => open.enter(Which::Soft(number(vector)), at.time),
            Meaning::EnterVector(name) => open.enter(Which::Vector(name), at.time),
            Meaning::LeaveHard | Meaning::LeaveSoft => {
                let Some((which, length)) = open.leave(matches!(meaning, Meaning::LeaveSoft), at.time) else {
                    return;
                };
                let [time, count] = self.sums.entry((at.cpu, which)).or_default();
                (*time, *count) = (*time + length, *count + 1);
            }
        }
    }

    /// After a gap in the records, an exit may not belong to the last entry.
    pub fn forget_open(&mut self) {
        self.open.clear();
    }

    /// The soft interrupt that a CPU is in.
    pub fn soft_on(&self, cpu: u32) -> Option<String> {
        self.open.get(&cpu)?.soft.map(|(which, _)| self.name(which))
    }

    fn name(&self, which: Which) -> String {
        match which {
            Which::Numbered(number) => {
                format!("irq {number} {}", self.handlers.get(&number).map_or("", |name| name))
            }
            Which::Soft(vector) => format!("softirq {}", SOFT.get(vector as usize).unwrap_or(&"?")),
            Which::Vector(name) => name.to_owned(),
        }
    }

    pub fn write(&mut self, time: u64, sink: &mut Sink) {
        for ((cpu, which), sums) in std::mem::take(&mut self.sums) {
            let name = self.name(which);
            let label = Some((INTERRUPT, &*name));
            Figure { series: self.series, frame: self.frame, thread: self.machine, cpu, label }
                .write(time, &sums, sink);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_soft_interrupt_leaves_out_the_hard_ones_within_it() {
        let mut open = Open::default();
        open.enter(Which::Soft(3), 100);
        open.enter(Which::Numbered(9), 120);
        let lengths =
            [(false, 150), (false, 160), (true, 200)].map(|(is_soft, time)| open.leave(is_soft, time));
        assert_eq!(lengths.map(|left| left.map(|(_, length)| length)), [Some(30), None, Some(70)]);
    }
}
