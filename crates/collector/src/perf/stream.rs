//! The perf records of one subject, in time order, with its tasks and mappings kept up to date.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Result, bail};
use farprof_capture::perf::{Body, Layout, Record, fields, register_mask};
use farprof_log::Logged;
use farprof_sys::perf::{Attr, Counts, Event, Watch};
use farprof_sys::signals::SignalFile;
use farprof_sys::{clock, procfs};
use farprof_unwind::Arch;
use farprof_wire::LossKind;
use farprof_wire::collector::Subject;
use rustc_hash::FxHashMap;

use super::capabilities::PerfCapabilities;
use super::decoder::{Decoder, Waiting};
use super::event::{EventId, PerfEvent};
use super::follow::Followed;
use super::per_cpu::LastExits;
use super::rings::{
    CpuRings, FIRST_SIDE_RING, Rings, SAMPLE_RING, SideRing, TASK_RING, THREAD_RING, ThreadRing,
};
use super::{private_execs, unmarked_execs};
use crate::processes::live_stacks::RunningThreads;
use crate::sink::Sink;
use crate::{MILLISECOND, SECOND};
use farprof_sys::ring::Ring;

/// Task records come in bursts. After one has woken us, the next waits this long.
const TASK_WAKE_INTERVAL: u64 = MILLISECOND;
const TRAILER_FIELDS: u64 = fields::TID | fields::TIME | fields::ID | fields::CPU;
/// The least time between two drains, for each CPU. With many CPUs some ring is always ready, and every
/// drain visits them all.
const TURN_INTERVAL_A_CPU: u64 = 16_000;
/// Samples that come faster than this never wake us one by one.
const MIN_SIGNAL_PERIOD: u64 = MILLISECOND / 5;
/// One more thread unwinds for every so many waiting samples, and for every so many CPUs.
const SAMPLES_A_THREAD: usize = 512;
const CPUS_A_THREAD: usize = 16;
const MAX_THREADS: usize = 8;

/// The count of a `Lost` record that the stream makes up: it follows the last record that fitted
/// into a side ring, and has its time and its task. The kernel's own comes only after the gap.
pub const GAP_BEGINS: u64 = 0;

#[derive(Default)]
pub struct StreamPlan {
    pub events: Vec<PerfEvent>,
    /// The expected samples a second on a busy CPU, which sizes the rings.
    pub rate: u32,
    pub side_rings: Vec<SideRing>,
    /// The CPUs to sample. Empty means all.
    pub cpus: Vec<u32>,
    pub paused: bool,
}

pub struct PerfStream {
    capabilities: PerfCapabilities,
    /// What all records share.
    pub(super) layout: Layout,
    /// Of each event's samples.
    pub(super) sample_layouts: Vec<Layout>,
    live: RunningThreads,
    next_live_read: u64,
    /// The expected time between samples on a busy CPU.
    pub(super) period: u64,
    pub(super) rings: Rings,
    side_rings: Vec<SideRing>,
    pub(super) followed: Followed,
    whole_system: bool,
    /// On kernels that do not mark them.
    execs: Option<unmarked_execs::UnmarkedExecs>,
    private_execs: private_execs::PrivateExecs,
    /// Added to a record's time to get the monotonic clock's.
    pub(super) clock_offset: Option<i64>,
    pub(super) next_task_wake: u64,
    next_sample_wake: u64,
    /// What a sample raises while a runtime wants to be read just after each. `None` if that is not possible.
    signal: Option<SignalFile>,
    /// How many threads of ours can run at once.
    parallelism: usize,
    announced_losses: u64,
    last_exits: LastExits,

    /// For each thread, CPU and event, the id that its samples are taken from.
    first_ids: FxHashMap<(u32, u32, Option<usize>), u64>,
}

impl PerfStream {
    /// Starts on a launched program or the whole system. Other subjects need [`Self::attach`].
    pub fn open(
        capabilities: PerfCapabilities,
        plan: &StreamPlan,
        subject: &Subject,
        sink: &mut Sink,
    ) -> Result<Self> {
        let (mut events, rate, side_rings) = (plan.events.clone(), plan.rate, plan.side_rings.clone());
        let online = procfs::online_cpus();
        crate::subject::check_cpus(&plan.cpus)?;
        let budget = sink.ring_budget();
        let has_thread_rings = events.iter().any(|event| event.is_per_thread);
        let _for_threads = has_thread_rings.then(|| budget.lease(budget.left() / 2));
        let rings = Rings::map(&online, rate, &side_rings, &capabilities, &budget)?;

        let mut task_attr = capabilities.task_records_attr();
        task_attr.sample_type = TRAILER_FIELDS;
        task_attr.set_sample_id_all(1);
        let layout = Layout {
            sample_type: TRAILER_FIELDS | fields::IP,
            read_format: task_attr.read_format,
            branch_sample_type: 0,
            sample_regs_user: register_mask(Arch::NATIVE),
            sample_id_all: true,
            exclude_kernel: false,
        };
        for PerfEvent { attr, fields: extra_fields, stack, side_ring, is_per_thread, .. } in &mut events {
            capabilities.limit(attr);
            attr.sample_type = layout.sample_type | *extra_fields;
            if *stack {
                attr.sample_type |= fields::REGS_USER | fields::STACK_USER | fields::CALLCHAIN;
                attr.sample_regs_user = layout.sample_regs_user;
                attr.sample_stack_user =
                    rings.copy_bytes(side_ring.map_or(SAMPLE_RING, |side| FIRST_SIDE_RING + side));
            }
            attr.set_sample_id_all(1);
            // Only Go needs it, and events with a ring of their own come too often to pay for it.
            attr.set_exclude_callchain_user((side_ring.is_some() || *is_per_thread).into());
            // Hardware counters refuse the flag, and an idle core has no cycles.
            attr.set_exclude_idle((attr.type_ == farprof_sys::perf::abi::PERF_TYPE_SOFTWARE).into());
        }
        let sample_layout = |PerfEvent { attr, .. }: &PerfEvent| Layout {
            sample_type: attr.sample_type,
            exclude_kernel: attr.exclude_kernel() == 1,
            ..layout
        };
        let sample_layouts = events.iter().map(sample_layout).collect();
        let sampled_cpus = if plan.cpus.is_empty() { online } else { plan.cpus.clone() };
        let mut followed = Followed::new(task_attr, events, sampled_cpus, plan.paused);
        match *subject {
            Subject::Launched { pid } => followed.launch(pid, &rings)?,
            Subject::System => {
                if let Err(error) = followed.watch_whole_cpus(&rings) {
                    let obstacle = crate::obstacles::to_perf(&error, 0);
                    bail!("may not sample the whole system: {}\n{}", obstacle.text, obstacle.remedy);
                }
                for pid in procfs::pids() {
                    sink.processes().adopt(pid);
                }
            }
            _ => {}
        }
        let period = SECOND / u64::from(rate.max(1));
        // Inherited events have raised signals for about as long as events have had a choice of clock.
        let may_signal = capabilities.monotonic_clock && period >= MIN_SIGNAL_PERIOD;
        Ok(Self {
            signal: may_signal.then(|| SignalFile::open(libc::SIGIO).ok_or_log("open a signalfd")).flatten(),
            capabilities,
            layout,
            sample_layouts,
            live: RunningThreads::new(sink.clock()),
            next_live_read: u64::MAX,
            period,
            rings,
            side_rings,
            followed,
            whole_system: *subject == Subject::System,
            execs: (!capabilities.mmap2).then(Default::default),
            private_execs: Default::default(),
            clock_offset: capabilities.monotonic_clock.then_some(0),
            next_task_wake: 0,
            next_sample_wake: 0,
            parallelism: rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count() as usize),
            announced_losses: 0,
            last_exits: LastExits::default(),

            first_ids: FxHashMap::default(),
        })
    }

    pub fn attach(&mut self, pids: &[u32], sink: &mut Sink) -> Result<()> {
        if !pids.is_empty() {
            self.followed.attach(pids, &self.rings, sink)?;
            // Mappings made from now on have records, so none can fall in between.
            for pid in pids {
                sink.processes().adopt(*pid);
            }
        }
        Ok(())
    }

    /// The rings of task records, and the others, unless they are resting.
    pub fn descriptors(&self, now: u64) -> [Vec<BorrowedFd<'_>>; 2] {
        let cpus = |resting_until| self.rings.cpus.iter().filter(move |_| now >= resting_until);
        let task_rings = cpus(self.next_task_wake).map(|cpu| cpu.rings[TASK_RING].as_fd());
        let other_rings =
            cpus(self.next_sample_wake).flat_map(|cpu| &cpu.rings[SAMPLE_RING..]).map(AsFd::as_fd);
        let signal = self.signal.iter().filter(|_| self.followed.is_signalling).map(AsFd::as_fd);
        [task_rings.collect(), other_rings.chain(signal).collect()]
    }

    pub fn deadline(&self, now: u64, sink: &Sink) -> u64 {
        let rests = [self.next_task_wake, self.next_sample_wake].into_iter().filter(|end| *end > now);
        let is_woken = self.signal.is_some() && self.followed.always_signals();
        let prompt = if is_woken { u64::MAX } else { sink.next_prompt_wake(self.period) };
        rests.fold(self.next_live_read.min(prompt), u64::min)
    }

    /// Keeps each group of rings that woke the loop from waking it again for a short while, so that records
    /// are read in batches.
    pub fn woken(&mut self, [by_tasks, by_samples]: [bool; 2], now: u64) {
        if by_tasks {
            self.next_task_wake = now + TASK_WAKE_INTERVAL;
        }
        if let Some(signal) = self.signal.as_ref().filter(|_| by_samples && self.followed.is_signalling) {
            signal.clear();
        }
        if by_samples && self.rings.cpus.len() >= CPUS_A_THREAD {
            let interval = self.rings.cpus.len() as u64 * TURN_INTERVAL_A_CPU;
            self.next_sample_wake = now + interval.min(self.rings.batch_samples * self.period);
        }
    }

    /// Counts the work since `start` as load, and completes the stacks that were deeper than their copy.
    pub fn end_turn(&mut self, start: u64, sink: &mut Sink) {
        sink.worked_since(start);
        let signals = sink.runtimes().wants_each_sample();
        if self.signal.is_some()
            && signals != self.followed.is_signalling
            && self.followed.set_signalling(signals).logged("have samples raise a signal").is_err()
        {
            self.signal = None;
        }
        let pause = sink.read_live_stacks(&mut self.live);
        self.next_live_read =
            pause.map_or(u64::MAX, |mean| sink.now() + fastrand::u64(mean / 2..mean * 3 / 2));
    }

    /// Applies task records and counts losses, then hands each of the subject's records to
    /// `take`, with its time counted from the recording's start, and its event.
    pub fn drain(&mut self, sink: &mut Sink, take: &mut dyn FnMut(&Record, Option<EventId>, &mut Sink)) {
        let Some((newest, samples)) = self.rings.newest(&self.layout) else { return };
        // On an old kernel's own clock, a record is never newer than now.
        let gap = clock::monotonic().0.wrapping_sub(newest) as i64;
        let offset = *self.clock_offset.insert(self.clock_offset.map_or(gap, |offset| offset.min(gap)));
        let decoder = Decoder {
            layout: &self.layout,
            sample_layouts: &self.sample_layouts,
            followed: &self.followed,
            clock_offset: offset,
            clock: sink.clock(),
        };
        let allowed = (self.rings.cpus.len() / CPUS_A_THREAD).min(self.parallelism).min(MAX_THREADS);
        if let threads @ 2.. = (samples / SAMPLES_A_THREAD).min(allowed) {
            let waiting = Waiting { cpus: &self.rings.cpus, decoder: &decoder, keep: sink.keep() };
            sink.unwind_ahead(threads, &waiting);
        }
        let mut lost_task_records = false;
        self.rings.drain(&self.layout, newest, |bytes, ring, is_before_gap| {
            let Some((mut record, number)) = decoder.decode(bytes) else { return };
            if let Some(per_cpu) = &self.followed.per_cpu {
                self.last_exits.identify(&mut record, per_cpu);
            }
            let (pid, tid) = (record.at.pid, record.at.tid);
            match &record.body {
                Body::Lost(_) if ring == TASK_RING => {
                    lost_task_records = true;
                    self.private_execs = Default::default();
                }
                Body::Lost(_) | Body::Throttled
                    if (FIRST_SIDE_RING..THREAD_RING).contains(&ring)
                        && !self.side_rings[ring - FIRST_SIDE_RING].reports_losses =>
                {
                    return;
                }
                Body::Lost(count) => {
                    self.announced_losses += if ring == THREAD_RING { 0 } else { *count };
                    sink.lose(LossKind::RingFull, *count);
                }
                Body::Throttled => sink.lose(LossKind::Throttled, 1),
                Body::Sample(_) if number.is_some_and(|number| self.followed.event(number).from_any_task) => {
                }
                // The idle task, a task outside our pid namespace, or one that has been reaped.
                _ if pid == 0 || pid == u32::MAX || tid == u32::MAX => return,
                _ if self.followed.watches_whole_cpus()
                    && !self.whole_system
                    && sink.tasks().space(pid).is_none() =>
                {
                    return;
                }
                Body::Sample(sample)
                    if self.followed.per_cpu.as_ref().is_some_and(|per_cpu| {
                        !per_cpu.takes(&record, sample.in_kernel, number, sink.tasks())
                    }) =>
                {
                    return;
                }
                Body::Sample(_)
                    if self
                        .followed
                        .per_cpu
                        .as_ref()
                        .is_some_and(|per_cpu| per_cpu.ids.contains(&record.event_id)) => {}
                Body::Task(event) => {
                    if !self.followed.watches_whole_cpus() {
                        self.private_execs.observe(event, sink);
                    }
                    sink.processes().apply(event);
                    if let Some(execs) = &mut self.execs {
                        execs.observe(event, bytes, &self.layout, sink);
                    }
                }
                Body::FinalCount { .. } if self.followed.may_overlap => return,
                Body::Sample(_) | Body::SwitchIn | Body::SwitchOut { .. } => {
                    let key = (tid, record.at.cpu, number);
                    if self.followed.may_overlap
                        && *self.first_ids.entry(key).or_insert(record.event_id) != record.event_id
                    {
                        return;
                    }
                    if sink.tasks().space(pid).is_none() {
                        sink.processes().adopt(pid);
                    }
                }
                _ => {}
            }
            let event = number.map(EventId);
            take(&record, event, sink);
            if is_before_gap && self.side_rings[ring - FIRST_SIDE_RING].reports_losses {
                take(&Record { body: Body::Lost(GAP_BEGINS), ..record }, event, sink);
            }
        });
        sink.end_batch();
        if lost_task_records {
            let pids: Vec<u32> = sink.tasks().live_processes().collect();
            for pid in pids {
                sink.processes().reread_maps(pid);
            }
            sink.warn("Some records of new processes and mappings were lost, so some frames may be missing or misplaced.".into());
        }
    }

    /// The attributes with which a source opens an event that [`PerfEvent::is_per_thread`].
    pub fn attributes(&self, EventId(event): EventId) -> Attr {
        self.followed.event(event).attr
    }

    /// Reads `ring` along with the others. `ids` are the kernel's, of the events that write to it.
    pub fn add_thread_ring(&mut self, ring: Ring, EventId(event): EventId, ids: &[u64]) -> ThreadRing {
        self.followed.numbers_by_id.extend(ids.iter().map(|id| (*id, event)));
        self.rings.add_thread_ring(ring)
    }

    /// Opens an event on every CPU, for whatever runs there. The caller keeps it open, and it is never paused.
    pub fn open_on_each_cpu(&mut self, EventId(number): EventId, attr: &Attr) -> Result<Vec<(u32, Event)>> {
        let place = self.followed.event(number).side_ring.map_or(SAMPLE_RING, |side| FIRST_SIDE_RING + side);
        let open = |cpu: &CpuRings| {
            let event = Event::open(attr, Watch::Everything, Some(cpu.cpu))?;
            event.write_to(&cpu.rings[place])?;
            self.followed.numbers_by_id.insert(event.id()?, number);
            Ok((cpu.cpu, event))
        };
        self.rings.cpus.iter().map(open).collect()
    }

    pub fn thread_ring(&self, key: ThreadRing) -> Option<&Ring> {
        self.rings.thread_ring(key)
    }

    /// Undoes [`Self::add_thread_ring`]. Closing can be slow, so that is left to the caller.
    pub fn take_thread_ring(&mut self, key: ThreadRing, ids: &[u64]) -> Option<Ring> {
        for id in ids {
            self.followed.numbers_by_id.remove(id);
        }
        self.rings.take_thread_ring(key)
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.followed.set_paused(paused);
    }

    pub fn set_muted(&mut self, EventId(event): EventId, muted: bool) {
        self.followed.set_muted(event, muted);
    }

    /// Takes the samples of an inherited timer from one on each CPU. Returns whether that could start.
    pub fn start_per_cpu(&mut self, EventId(event): EventId, sink: &Sink) -> bool {
        !self.followed.watches_whole_cpus()
            && self
                .followed
                .start_per_cpu(event, &self.rings, sink.tasks(), sink.now())
                .logged("sample on each CPU")
                .is_ok()
    }

    pub fn stop_per_cpu(&mut self, now: u64) {
        if let Some(per_cpu) = &mut self.followed.per_cpu {
            per_cpu.stop(now);
        }
    }

    pub fn leaves_out(&self, tid: u32) -> bool {
        self.followed.left_out.contains(&tid)
    }

    pub fn counts(&self, EventId(event): EventId) -> Counts {
        self.followed.counts(event)
    }

    pub fn task_counts(&self, EventId(event): EventId) -> Option<Counts> {
        (!self.followed.watches_whole_cpus() && !self.followed.may_overlap)
            .then(|| self.followed.counts(event))
    }

    /// Call it about once a second.
    pub fn tick(&mut self) {
        self.followed.close_ended();
        if self.first_ids.len() > 1 << 16 {
            self.first_ids.clear();
        }
    }

    /// The kernel announces a loss with the next record, so the last one goes unannounced.
    pub fn count_last_losses(&self, sink: &mut Sink) {
        if self.capabilities.counts_losses {
            let lost = self
                .followed
                .lost(|event| event.side_ring.is_none_or(|side| self.side_rings[side].reports_losses));
            sink.lose(LossKind::RingFull, lost.saturating_sub(self.announced_losses));
        }
    }
}
