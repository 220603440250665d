//! What the kernel can add for a user with rights: a stack at each switch, and who woke whom.

use std::fs::File;

use farprof_capture::perf::{PerfSample, SampleScratch, fields};
use farprof_capture::{Moment, UserStack};
use farprof_log::Logged;
use farprof_symbols::Kallsyms;
use farprof_sys::perf::{Event, Watch, abi};
use farprof_sys::{directories, procfs, tracefs};
use farprof_unwind::{Arch, StackCopy};
use rustc_hash::FxHashMap;

use crate::perf::{PerfCapabilities, PerfEvent, counting_attr};
use crate::sink::Sink;
use crate::waits::cause::{Blocked, BlockingCall, Cause, LateCause, Objects, WaitKind};
use crate::waits::inspection::first_argument;
use crate::waits::site::WaitSite;

const WAKING: &str = "sched:sched_waking";
/// In a tracepoint's third byte: in a hard or a soft interrupt.
const IN_INTERRUPT: u8 = 0x08 | 0x10;

/// What being at one kernel address shows.
#[derive(Clone, Copy, Default)]
struct Meaning {
    call: Option<BlockingCall>,
    hint: Option<WaitKind>,
    is_scheduler: bool,
}

/// Samples of threads as they leave the CPU. They lack the number of the system call, so that is
/// told from the kernel's functions.
pub struct SwitchStacks {
    symbols: Kallsyms,
    meanings: FxHashMap<u64, Meaning>,
    scratch: SampleScratch,
}

impl SwitchStacks {
    pub fn new(capabilities: &PerfCapabilities) -> Option<Self> {
        let mut symbols = Kallsyms::new(
            File::open("/proc/kallsyms").ok_or_log("open /proc/kallsyms").filter(|_| capabilities.kernel)?,
        );
        // All of it now, since a pause later would lose records.
        if let Some(directory) = directories::roomy() {
            symbols.keep_copy_in(&directory);
        }
        symbols.read_rest();
        (!symbols.is_hidden).then(|| Self {
            symbols,
            meanings: FxHashMap::default(),
            scratch: SampleScratch::default(),
        })
    }

    pub fn event() -> PerfEvent {
        let mut attr = counting_attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_CONTEXT_SWITCHES.into());
        attr.sample_period = 1;
        PerfEvent::new(attr)
    }

    pub fn site(
        &mut self,
        sample: &PerfSample,
        at: Moment,
        objects: &mut Objects,
        sink: &mut Sink,
    ) -> WaitSite {
        let mut stack_sample = sample.stack_sample(at, Some(Arch::NATIVE), &mut self.scratch);
        let mut blocked = Blocked { pid: at.pid, time: at.time, call: None, arguments: [0; 3], hint: None };
        let mut in_scheduler = 0;
        for (depth, address) in stack_sample.kernel.iter().enumerate() {
            let meaning = *self.meanings.entry(*address).or_insert_with(|| {
                let name = self.symbols.symbol(address.wrapping_sub(1)).and_then(|symbol| symbol.name);
                name.map_or_else(Meaning::default, |name| Meaning {
                    call: BlockingCall::of_kernel_function(&name),
                    hint: WaitKind::of_kernel_function(&name),
                    is_scheduler: name.contains("schedule") || name.starts_with("perf_"),
                })
            });
            blocked.call = meaning.call.or(blocked.call);
            blocked.hint = blocked.hint.or(meaning.hint);
            in_scheduler += usize::from(meaning.is_scheduler && in_scheduler == depth);
        }
        let mut copy = StackCopy::default();
        if let UserStack::Copied { registers, bytes } = stack_sample.user {
            blocked.arguments = Arch::NATIVE.arguments().map(|register| registers.get(register).unwrap_or(0));
            copy = StackCopy { start: registers.get(Arch::NATIVE.stack_pointer()).unwrap_or(0), bytes };
        } else {
            blocked.call = None;
        }
        let mut cause = blocked.cause(&mut copy, objects, sink.tasks());
        if crate::arch::hides_first_argument(blocked.arguments[0]) {
            let sure = Cause {
                object: cause.cause.object.filter(|_| cause.cause.kind == WaitKind::Join),
                ..cause.cause
            };
            cause = sure.clone().into();
            // /proc has it for as long as the wait lasts.
            if let Some(first) = first_argument(at, copy.start, blocked.arguments) {
                blocked.arguments[0] = first;
                let cause_now = blocked.cause(&mut copy, objects, sink.tasks()).cause;
                cause = LateCause { cause: cause_now, unless_ended_by: Some((sink.now(), sure)) };
            }
        }

        // Kernel frames stay only where they say more than the kind does.
        let tells_more = matches!(stack_sample.user, UserStack::None)
            || blocked.hint == Some(WaitKind::Disk)
            || blocked.call.is_none() && blocked.hint == Some(WaitKind::Lock);
        let first_kept = if tells_more {
            in_scheduler.min(stack_sample.kernel.len().saturating_sub(1))
        } else {
            stack_sample.kernel.len()
        };
        stack_sample.kernel = &stack_sample.kernel[first_kept..];
        let stack = sink.unwind(&stack_sample).clone();
        // Waits on unknown futexes must not pass for waits on one lock.
        blocked.call = blocked.call.filter(|_| !crate::arch::hides_first_argument(blocked.arguments[0]));
        WaitSite {
            role: objects.roles.of(at.tid, &blocked, &mut cause.cause, &stack, sink),
            stack: Some(stack),
            cause,
            task: sink.task_at(at.tid, at.time),
        }
    }
}

/// The tracepoint of a wake-up. The kernel gives it to the events of both the waker and the woken.
pub struct WakeUps {
    id: u64,
    woken_offset: usize,
    /// Of threads outside the subject.
    names: FxHashMap<u32, String>,
}

impl WakeUps {
    pub fn new(capabilities: &PerfCapabilities) -> Option<Self> {
        // The tracepoint numbers threads as the first namespace does.
        if !capabilities.kernel || !procfs::is_in_first_pid_namespace() {
            return None;
        }
        let events = tracefs::events_directory()?;
        let (id, woken_offset) =
            tracefs::event_id(events, WAKING).zip(tracefs::field_offset(events, WAKING, "pid"))?;
        let wakers = Self { id, woken_offset, names: FxHashMap::default() };
        let mut trial = wakers.event().attr;
        trial.sample_type = fields::RAW;
        trial.set_disabled(1);
        // Closing a tracepoint's last event waits for the whole machine, so the trial stays open.
        std::mem::forget(Event::open(&trial, Watch::ThisThread, None).ok_or_log("trace wake-ups")?);
        Some(wakers)
    }

    pub fn event(&self) -> PerfEvent {
        let mut attr = counting_attr(abi::PERF_TYPE_TRACEPOINT, self.id);
        attr.sample_period = 1;
        PerfEvent { fields: fields::RAW, stack: false, from_any_task: true, ..PerfEvent::new(attr) }
    }

    pub fn woken(&self, sample: &PerfSample) -> Option<u32> {
        Some(u32::from_ne_bytes(*sample.raw.get(self.woken_offset..)?.first_chunk()?))
    }

    pub fn is_by_interrupt(sample: &PerfSample, at: Moment) -> bool {
        at.tid == 0 || sample.raw.get(2).is_some_and(|flags| flags & IN_INTERRUPT != 0)
    }

    pub fn waker(&mut self, sample: &PerfSample, at: Moment, sink: &Sink) -> String {
        if Self::is_by_interrupt(sample, at) {
            return "[interrupt]".to_owned();
        }
        // A thread wakes whoever joins it after it has lost its id.
        if at.tid == u32::MAX {
            return "[ending thread]".to_owned();
        }
        let name = sink.tasks().thread_name(at.tid).unwrap_or_else(|| {
            self.names
                .entry(at.tid)
                .or_insert_with(|| procfs::thread_name(at.pid, at.tid).unwrap_or("[ended]".into()))
        });
        format!("{name} ({})", at.tid)
    }

    /// Ids are reused.
    pub fn forget_names(&mut self) {
        self.names.clear();
    }
}
