//! The perf records of one subject, in time order, with its tasks and mappings kept up to date.
//! Every analysis that uses perf events takes them from here.

mod abilities;
mod decoder;
mod follow;
mod private_execs;
#[cfg(feature = "replay")]
pub mod replay;
mod rings;
mod unmarked_execs;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::{Result, bail};
use farprof_capture::perf::{Body, Layout, Record, fields, register_mask};
use farprof_sys::perf::{Attr, Counts};
use farprof_sys::{clock, procfs};
use farprof_unwind::Arch;
use farprof_wire::LossKind;
use farprof_wire::collector::{Plan, Subject};
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags};

pub use self::abilities::{Abilities, checked_frequency, counting_attr, idle_attr, max_frequency};
use self::decoder::{Decoder, Waiting};
use self::follow::Followed;
pub use self::follow::keep_apart;
pub use self::rings::SideRing;
use self::rings::{FIRST_SIDE_RING, Rings, SAMPLE_RING, TASK_RING};
use super::live_stacks::RunningThreads;
use super::recording::Recording;
use super::{MILLISECOND, SECOND};

/// Task records come in bursts. After one has woken us, the next waits this long.
const TASK_WAKE_INTERVAL: u64 = MILLISECOND;
const TRAILER_FIELDS: u64 = fields::TID | fields::TIME | fields::ID | fields::CPU;
/// With many CPUs some ring is always due, and each turn looks at all. So turns are this far apart for each.
const TURN_INTERVAL_A_CPU: u64 = 16_000;
/// Another thread unwinds for each so many samples that wait, and for each so many CPUs.
const SAMPLES_A_THREAD: usize = 512;
const CPUS_A_THREAD: usize = 16;
const MAX_THREADS: usize = 8;

/// The count of a `Lost` record that the feed makes up: it follows the last record that fitted
/// into a side ring, and has its time and its task. The kernel's own comes only after the gap.
pub const GAP_BEGINS: u64 = 0;

#[derive(Clone)]
pub struct FeedEvent {
    /// What to sample, and how often. The feed adds the fields, the stack copy and the flags.
    pub attr: Attr,
    /// The CPUs that have its PMU. `None` for all.
    pub cpus: Option<Vec<u32>>,
    /// More fields of `sample_type`, from those that follow the id: `PERIOD` or `RAW`, say.
    pub fields: u64,
    /// Whether its samples have registers and stacks.
    pub stack: bool,
    /// Which of the plan's side rings takes its records, in place of the samples' ring.
    pub side_ring: Option<usize>,
    /// Whether to hand over its samples whatever task they were taken in.
    pub from_any_task: bool,
}

impl FeedEvent {
    pub fn new(attr: Attr) -> Self {
        Self { attr, cpus: None, fields: 0, stack: true, side_ring: None, from_any_task: false }
    }
}

pub struct FeedPlan {
    pub abilities: Abilities,
    pub events: Vec<FeedEvent>,
    /// The expected samples a second on a busy CPU, which sizes the rings.
    pub rate: u32,
    pub side_rings: Vec<SideRing>,
}

pub struct Feed {
    abilities: Abilities,
    /// What all records share.
    layout: Layout,
    /// Of each event's samples.
    sample_layouts: Vec<Layout>,
    live: RunningThreads,
    next_live_read: u64,
    /// The expected time between samples on a busy CPU.
    period: u64,
    rings: Rings,
    side_rings: Vec<SideRing>,
    followed: Followed,
    whole_system: bool,
    /// On kernels that do not mark them.
    execs: Option<unmarked_execs::UnmarkedExecs>,
    private_execs: private_execs::PrivateExecs,
    /// Added to a record's time to get the monotonic clock's.
    clock_offset: Option<i64>,
    next_task_wake: u64,
    next_sample_wake: u64,
    /// How many threads of ours can run at once.
    parallelism: usize,
    announced_losses: u64,
    drained_until: u64,
    /// For each thread, CPU and event, the id that its samples are taken from.
    first_ids: FxHashMap<(u32, u32, Option<usize>), u64>,
}

impl Feed {
    /// Starts on a launched program or the whole system. Other subjects need [`Self::attach`].
    pub fn open(feed: FeedPlan, plan: &Plan, subject: &Subject, recording: &mut Recording) -> Result<Self> {
        let FeedPlan { abilities, mut events, rate, side_rings } = feed;
        let online = procfs::online_cpus();
        super::subject::check_cpus(&plan.cpus)?;
        let rings = Rings::map(&online, rate, &side_rings, &abilities, &recording.ring_budget)?;

        let mut task_attr = abilities.task_records_attr();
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
        for FeedEvent { attr, fields: extra_fields, stack, side_ring, .. } in &mut events {
            abilities.limit(attr);
            attr.sample_type = layout.sample_type | *extra_fields;
            if *stack {
                attr.sample_type |= fields::REGS_USER | fields::STACK_USER | fields::CALLCHAIN;
                attr.sample_regs_user = layout.sample_regs_user;
                attr.sample_stack_user =
                    rings.copy_bytes(side_ring.map_or(SAMPLE_RING, |side| FIRST_SIDE_RING + side));
            }
            attr.set_sample_id_all(1);
            // Only Go needs it, and events with a ring of their own come too often to pay for it.
            attr.set_exclude_callchain_user(side_ring.is_some().into());
            // Hardware counters refuse the flag, and an idle core has no cycles.
            attr.set_exclude_idle((attr.type_ == farprof_sys::perf::abi::PERF_TYPE_SOFTWARE).into());
        }
        let sample_layout = |FeedEvent { attr, .. }: &FeedEvent| Layout {
            sample_type: attr.sample_type,
            exclude_kernel: attr.exclude_kernel() == 1,
            ..layout
        };
        let sample_layouts = events.iter().map(sample_layout).collect();
        let sampled_cpus = if plan.cpus.is_empty() { online } else { plan.cpus.clone() };
        let mut followed = Followed::new(task_attr, events, sampled_cpus, plan.start_paused);
        match *subject {
            Subject::Launched { pid } => followed.launch(pid, &rings)?,
            Subject::System => {
                if let Err(error) = followed.watch_whole_cpus(&rings) {
                    let obstacle = crate::obstacles::to_perf(&error, 0);
                    bail!("may not sample the whole system: {}\n{}", obstacle.text, obstacle.remedy);
                }
                procfs::pids().into_iter().for_each(|pid| recording.adopt(pid));
            }
            _ => {}
        }
        Ok(Self {
            abilities,
            layout,
            sample_layouts,
            live: RunningThreads::new(recording.clock),
            next_live_read: u64::MAX,
            period: SECOND / u64::from(rate.max(1)),
            rings,
            side_rings,
            followed,
            whole_system: *subject == Subject::System,
            execs: (!abilities.mmap2).then(Default::default),
            private_execs: Default::default(),
            clock_offset: abilities.monotonic_clock.then_some(0),
            next_task_wake: 0,
            next_sample_wake: 0,
            parallelism: rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count() as usize),
            announced_losses: 0,
            drained_until: 0,
            first_ids: FxHashMap::default(),
        })
    }

    pub fn attach(&mut self, pids: &[u32], recording: &mut Recording) -> Result<()> {
        if !pids.is_empty() {
            self.followed.attach(pids, &self.rings, recording)?;
            // Mappings made from now on have records, so none can fall in between.
            pids.iter().for_each(|pid| recording.adopt(*pid));
        }
        Ok(())
    }

    /// Waits for records, for `deadline`, or for `control` to be readable, which it returns.
    pub fn wait(&mut self, control: BorrowedFd, deadline: u64, recording: &Recording) -> Result<bool> {
        let deadline = deadline.min(recording.next_prompt_wake(self.period));
        loop {
            let now = recording.now();
            let cpus = |resting_until| self.rings.cpus.iter().filter(move |_| now >= resting_until);
            let task_rings = cpus(self.next_task_wake).map(|cpu| cpu.rings[TASK_RING].as_fd());
            let other_rings =
                cpus(self.next_sample_wake).flat_map(|cpu| &cpu.rings[SAMPLE_RING..]).map(AsFd::as_fd);
            let first_task_ring = 1 + other_rings.clone().count();
            let all = [control].into_iter().chain(other_rings).chain(task_rings);
            let mut polled: Vec<_> = all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            let rests = [self.next_task_wake, self.next_sample_wake].into_iter().filter(|end| *end > now);
            let until = rests.fold(deadline, u64::min);
            let timeout = Duration::from_nanos(until.saturating_sub(now)).try_into()?;
            match rustix::event::poll(&mut polled, Some(&timeout)) {
                Ok(0) if until < deadline => continue,
                Ok(_) | Err(rustix::io::Errno::INTR) => {}
                Err(error) => return Err(error.into()),
            }
            let is_readable = |polled: &[PollFd]| polled.iter().any(|fd| !fd.revents().is_empty());
            let now = recording.now();
            if is_readable(&polled[first_task_ring..]) {
                self.next_task_wake = now + TASK_WAKE_INTERVAL;
            }
            if is_readable(&polled[1..first_task_ring]) && self.rings.cpus.len() >= CPUS_A_THREAD {
                let interval = self.rings.cpus.len() as u64 * TURN_INTERVAL_A_CPU;
                self.next_sample_wake = now + interval.min(self.rings.batch_samples * self.period);
            }
            return Ok(is_readable(&polled[..1]));
        }
    }

    /// Waits, drains, and completes the stacks that were deeper than their copy.
    pub fn turn(
        &mut self,
        recording: &mut Recording,
        control: BorrowedFd,
        deadline: u64,
        take: impl FnMut(&Record, Option<usize>, &mut Recording),
    ) -> Result<bool> {
        let has_message = self.wait(control, deadline.min(self.next_live_read), recording)?;
        self.work(recording, take);
        Ok(has_message)
    }

    fn work(&mut self, recording: &mut Recording, take: impl FnMut(&Record, Option<usize>, &mut Recording)) {
        let start = recording.now();
        self.drain(recording, take);
        recording.worked_since(start);
        let pause = recording.capture.read_live_stacks(&mut self.live);
        self.next_live_read =
            pause.map_or(u64::MAX, |mean| recording.now() + fastrand::u64(mean / 2..mean * 3 / 2));
    }

    /// Applies task records and counts losses, then hands each of the subject's records to
    /// `take`, with its time counted from the recording's start, and its event's place in the plan.
    pub fn drain(
        &mut self,
        recording: &mut Recording,
        mut take: impl FnMut(&Record, Option<usize>, &mut Recording),
    ) {
        self.drained_until = recording.now();
        let Some((newest, samples)) = self.rings.newest(&self.layout) else { return };
        // On an old kernel's own clock, a record is never newer than now.
        let gap = clock::monotonic().wrapping_sub(newest) as i64;
        let offset = *self.clock_offset.insert(self.clock_offset.map_or(gap, |offset| offset.min(gap)));
        let decoder = Decoder {
            layout: &self.layout,
            sample_layouts: &self.sample_layouts,
            followed: &self.followed,
            clock_offset: offset,
            clock: recording.clock,
        };
        let allowed = (self.rings.cpus.len() / CPUS_A_THREAD).min(self.parallelism).min(MAX_THREADS);
        if let threads @ 2.. = (samples / SAMPLES_A_THREAD).min(allowed) {
            let waiting = Waiting { cpus: &self.rings.cpus, decoder: &decoder, keep: recording.keep() };
            recording.capture.unwind_ahead(threads, &waiting);
        }
        let mut lost_task_records = false;
        self.rings.drain(&self.layout, newest, |bytes, ring, is_before_gap| {
            let Some((record, number)) = decoder.decode(bytes) else { return };
            let (pid, tid) = (record.at.pid, record.at.tid);
            match &record.body {
                Body::Lost(_) if ring == TASK_RING => {
                    lost_task_records = true;
                    self.private_execs = Default::default();
                }
                Body::Lost(_) | Body::Throttled
                    if ring >= FIRST_SIDE_RING && !self.side_rings[ring - FIRST_SIDE_RING].reports_losses =>
                {
                    return;
                }
                Body::Lost(count) => {
                    self.announced_losses += *count;
                    recording.lose(LossKind::RingFull, *count);
                }
                Body::Throttled => recording.lose(LossKind::Throttled, 1),
                Body::Sample(_) if number.is_some_and(|number| self.followed.event(number).from_any_task) => {
                }
                // The idle task, a task outside our pid namespace, or one that has been reaped.
                _ if pid == 0 || pid == u32::MAX || tid == u32::MAX => return,
                _ if self.followed.watches_whole_cpus()
                    && !self.whole_system
                    && recording.capture.tasks.space(pid).is_none() =>
                {
                    return;
                }
                Body::Task(event) => {
                    if !self.followed.watches_whole_cpus() {
                        self.private_execs.observe(event, recording);
                    }
                    recording.apply(event);
                    self.execs
                        .iter_mut()
                        .for_each(|execs| execs.observe(event, bytes, &self.layout, recording));
                }
                Body::FinalCount { .. } if self.followed.may_overlap => return,
                Body::Sample(_) | Body::SwitchIn | Body::SwitchOut { .. } => {
                    let key = (tid, record.at.cpu, number);
                    if self.followed.may_overlap
                        && *self.first_ids.entry(key).or_insert(record.event_id) != record.event_id
                    {
                        return;
                    }
                    if recording.capture.tasks.space(pid).is_none() {
                        recording.adopt(pid);
                    }
                }
                _ => {}
            }
            take(&record, number, recording);
            if is_before_gap && self.side_rings[ring - FIRST_SIDE_RING].reports_losses {
                take(&Record { body: Body::Lost(GAP_BEGINS), ..record }, number, recording);
            }
        });
        recording.capture.end_batch();
        if lost_task_records {
            let pids: Vec<u32> = recording.capture.tasks.live_processes().collect();
            pids.into_iter().for_each(|pid| recording.reread_maps(pid));
            recording.warn("Some records of new processes and mappings were lost, so some frames may be missing or misplaced.".into());
        }
    }

    /// A time up to which every record that was not lost has been handed over.
    pub fn drained_until(&self) -> u64 {
        self.drained_until
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.followed.set_paused(paused);
    }

    /// Turns one of the plan's events off, or on again. The cost grows with threads times CPUs.
    pub fn set_muted(&mut self, event: usize, muted: bool) {
        self.followed.set_muted(event, muted);
    }

    /// Whether a thread of the subject has no events, for want of descriptors.
    pub fn leaves_out(&self, tid: u32) -> bool {
        self.followed.left_out.contains(&tid)
    }

    /// What one of the plan's events has counted, wherever it is open.
    pub fn counts(&self, event: usize) -> Counts {
        self.followed.counts(event)
    }

    /// What one of the plan's events has counted in the subject. `None` if that is not known.
    pub fn task_counts(&self, event: usize) -> Option<Counts> {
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
    pub fn count_last_losses(&self, recording: &mut Recording) {
        if self.abilities.counts_losses {
            let lost = self
                .followed
                .lost(|event| event.side_ring.is_none_or(|side| self.side_rings[side].reports_losses));
            recording.lose(LossKind::RingFull, lost.saturating_sub(self.announced_losses));
        }
    }
}
