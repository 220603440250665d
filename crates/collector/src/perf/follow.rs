//! Opens a recording's events on the threads of its subject, or on whole CPUs.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsFd;

use anyhow::{Result, bail};
use farprof_capture::Tasks;
use farprof_log::Logged;
use farprof_sys::perf::{Attr, Counts, Event, Watch};
use farprof_sys::procfs;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Resource, getrlimit};

use super::per_cpu::PerCpu;
use super::rings::{FIRST_SIDE_RING, Rings, SAMPLE_RING, TASK_RING};
use super::{PerfEvent, idle_attr};
use crate::affinity::{isolated_cpus, threads_of};
use crate::sink::Sink;

/// More than this would slow each of the subject's forks, and take too long to open.
const MAX_DESCRIPTORS: u64 = 20_000;
/// Left for the files that the subject maps.
const SPARE_DESCRIPTORS: u64 = 300;
/// Threads that start while we attach are looked for this many times.
const RESCANS: usize = 3;

/// The events on one thread, or on everything.
struct OpenEvents {
    tasks: Vec<Event>,
    /// Each open event, with its index in the plan's list of events.
    sampling: Vec<(usize, Event)>,
    _apart: Option<Event>,
}

pub struct Followed {
    task_attr: Attr,
    events: Vec<PerfEvent>,
    /// The CPUs to sample. Task records come from all.
    sampled_cpus: Vec<u32>,
    paused: bool,
    /// Whether each sample of a steady event raises a signal.
    pub is_signalling: bool,
    /// Which events are off even while we record.
    muted: Vec<bool>,
    /// Threads that there were no descriptors for.
    pub left_out: FxHashSet<u32>,
    threads: FxHashMap<u32, OpenEvents>,
    whole_cpus: Option<OpenEvents>,
    pub per_cpu: Option<PerCpu>,
    /// Each open event's place in `events`, by the kernel's id for it.
    pub numbers_by_id: FxHashMap<u64, usize>,
    /// The totals of closed events, by number.
    closed: Vec<Counts>,
    /// A thread that started while we attached may have inherited events and been given its own.
    pub may_overlap: bool,
}

/// Opens a dummy event that is not inherited. Keep it open for as long as the thread's inherited events. If
/// all of a thread's events are inherited, the kernel treats each child's as a clone of them. At a switch
/// between the two it then swaps the counts of `inherit_stat` events by position, although the two lists
/// are ordered differently.
pub fn keep_apart(tid: u32) -> io::Result<Event> {
    let mut attr = idle_attr();
    attr.set_disabled(1);
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    Event::open(&attr, Watch::Thread(tid), None)
}

impl Followed {
    pub fn new(mut task_attr: Attr, events: Vec<PerfEvent>, sampled_cpus: Vec<u32>, paused: bool) -> Self {
        // Final counts make each switch dearer. Only the timer's account needs them, and not beside switch records.
        let has_switches = events.iter().any(|event| event.attr.context_switch() == 1);
        task_attr.set_inherit_stat((!has_switches && events.iter().any(PerfEvent::is_cpu_clock)).into());
        Self {
            closed: vec![Counts::default(); events.len()],
            muted: vec![false; events.len()],
            left_out: FxHashSet::default(),
            task_attr,
            events,
            sampled_cpus,
            paused,
            is_signalling: false,
            threads: FxHashMap::default(),
            whole_cpus: None,
            per_cpu: None,
            numbers_by_id: FxHashMap::default(),
            may_overlap: false,
        }
    }

    pub fn watches_whole_cpus(&self) -> bool {
        self.whole_cpus.is_some()
    }

    /// The index in the plan of the sampling event with this kernel id.
    pub fn number_of(&self, event_id: u64) -> Option<usize> {
        self.numbers_by_id.get(&event_id).copied()
    }

    pub fn event(&self, number: usize) -> &PerfEvent {
        &self.events[number]
    }

    fn open(&mut self, watch: Watch, at_exec: bool, rings: &Rings) -> io::Result<OpenEvents> {
        let open = |attr: &Attr, enabled: bool, cpu, leader: Option<&Event>| {
            let mut attr = *attr;
            attr.set_inherit((watch != Watch::Everything).into());
            // Members count whenever their leader does.
            attr.set_disabled((leader.is_none() && (at_exec || !enabled)).into());
            attr.set_enable_on_exec((leader.is_none() && at_exec && enabled).into());
            Event::open_in_group(&attr, watch, cpu, leader)
        };
        // A child's events are listed by CPU, then by PMU. Opened in that order, those of one PMU
        // need not be kept apart, which would cost each switch between threads two timer updates.
        let kind = |attr: &Attr| (attr.type_, attr.config);
        let is_mixed = self
            .events
            .iter()
            .any(|event| !event.is_per_thread && kind(&event.attr) != kind(&self.task_attr));
        let _apart = match watch {
            Watch::Thread(tid) if is_mixed && self.task_attr.inherit_stat() == 1 => Some(keep_apart(tid)?),
            _ => None,
        };
        let mut watched = OpenEvents { tasks: Vec::new(), sampling: Vec::new(), _apart };
        // The last round, with no CPU, is for the events that a thread needs only one of.
        for rings in rings.cpus.iter().map(Some).chain([None]) {
            if let Some(rings) = rings {
                let tasks = open(&self.task_attr, true, Some(rings.cpu), None)?;
                tasks.write_to(&rings.rings[TASK_RING])?;
                watched.tasks.push(tasks);
            }
            let (cpu, mut leader) = (rings.map(|rings| rings.cpu), 0);
            if cpu.is_some_and(|cpu| !self.sampled_cpus.contains(&cpu)) {
                continue;
            }
            for (number, planned) in self.events.iter().enumerate() {
                if planned.is_per_thread
                    || cpu.is_none() != (planned.is_only_counted && watch != Watch::Everything)
                    || planned.cpus.as_ref().zip(cpu).is_some_and(|(cpus, cpu)| !cpus.contains(&cpu))
                {
                    continue;
                }
                leader = if planned.follows { leader } else { watched.sampling.len() };
                let group = watched.sampling.get(leader).map(|(_, event)| event);
                let event = open(&planned.attr, !self.paused && !self.muted[number], cpu, group)?;
                if let Some(rings) = rings {
                    event.write_to(
                        &rings.rings[planned.side_ring.map_or(SAMPLE_RING, |side| FIRST_SIDE_RING + side)],
                    )?;
                }
                if self.is_signalling && planned.is_steady() {
                    event.set_signalling(true)?;
                }
                self.numbers_by_id.insert(event.id()?, number);
                watched.sampling.push((number, event));
            }
        }
        Ok(watched)
    }

    /// Starts at the process's next exec.
    pub fn launch(&mut self, pid: u32, rings: &Rings) -> Result<()> {
        match self.open(Watch::Thread(pid), true, rings) {
            Ok(watched) => _ = self.threads.insert(pid, watched),
            Err(error) => {
                bail!("cannot open perf events on the program: {error}\nRun `farprof doctor` for the cause.")
            }
        }
        Ok(())
    }

    pub fn watch_whole_cpus(&mut self, rings: &Rings) -> io::Result<()> {
        self.whole_cpus = Some(self.open(Watch::Everything, false, rings)?);
        self.threads.clear();
        self.per_cpu = None;
        self.may_overlap = false;
        self.left_out.clear();
        Ok(())
    }

    /// See [`PerCpu`]. Isolated CPUs are left alone, since others there must not be interrupted.
    pub fn start_per_cpu(&mut self, number: usize, rings: &Rings, tasks: &Tasks, now: u64) -> io::Result<()> {
        let isolated = isolated_cpus();
        let cpus = self.sampled_cpus.iter().copied().filter(|cpu| !isolated.contains(cpu)).collect();
        let per_cpu = PerCpu::open(number, self.events[number].attr, cpus, rings, tasks, now)?;
        self.numbers_by_id.extend(per_cpu.ids.iter().map(|id| (*id, number)));
        let old = self.per_cpu.replace(per_cpu);
        old.iter().flat_map(|old| &old.ids).for_each(|id| _ = self.numbers_by_id.remove(id));
        self.switch_per_cpu();
        Ok(())
    }

    fn switch_per_cpu(&self) {
        let Some(PerCpu { number, events, .. }) = &self.per_cpu else { return };
        for event in events {
            let _ = event.set_enabled(!self.paused && !self.muted[*number]);
            let _ = event.set_signalling(self.is_signalling);
        }
    }

    /// Gives each thread its own events where there are descriptors enough. Otherwise it watches
    /// whole CPUs if it may, or else the busiest threads.
    pub fn attach(&mut self, pids: &[u32], rings: &Rings, sink: &mut Sink) -> Result<()> {
        let copies = |event: &PerfEvent| if event.is_only_counted { 1 } else { self.sampled_cpus.len() };
        let events: usize = self.events.iter().filter(|event| !event.is_per_thread).map(copies).sum();
        let each = (1 + rings.cpus.len() + events) as u64;
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let ring_count: usize = rings.cpus.iter().map(|cpu| cpu.rings.len()).sum();
        let allowed = limit.min(MAX_DESCRIPTORS).saturating_sub(SPARE_DESCRIPTORS + ring_count as u64);
        let most_threads = (allowed / each).max(1) as usize;

        let (mut seen, mut refused) = (FxHashSet::default(), BTreeSet::new());
        for scan in 0..=RESCANS {
            let all = threads_of(pids);
            let mut new: Vec<_> =
                all.filter(|(_, tid)| seen.insert(*tid) && !self.threads.contains_key(tid)).collect();
            if new.is_empty() || self.watches_whole_cpus() {
                break;
            }
            self.may_overlap |= scan > 0;
            let room = most_threads.saturating_sub(self.threads.len());
            if new.len() > room {
                if self.watch_whole_cpus(rings).logged("watch whole CPUs in place of many threads").is_ok() {
                    break;
                }
                sort_busiest_first(&mut new);
                self.left_out.extend(new.drain(room..).map(|(_, tid)| tid));
                sink.warn(format!(
                    "Only the {most_threads} busiest threads were followed, with the threads that they start: more would \
                     exceed the limit of {} open files. The others' time is in [unsampled]. Add --sudo to follow all.",
                    limit.min(MAX_DESCRIPTORS)
                ));
            }
            for (pid, tid) in new {
                match self.open(Watch::Thread(tid), false, rings) {
                    Ok(watched) => _ = self.threads.insert(tid, watched),
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(error) if error.kind() == io::ErrorKind::PermissionDenied => _ = refused.insert(pid),
                    Err(error) => {
                        bail!("cannot attach to process {pid}: {error}\nRun `farprof doctor` for the cause.")
                    }
                }
            }
        }
        let Some(first) = refused.first() else { return Ok(()) };
        let (cause, remedy) =
            ("is another user's, or has raised its rights", "Add --sudo, or log in as its user.");
        if refused.len() == pids.len() {
            bail!("may not sample process {first}: it {cause}\n{remedy}");
        }
        let others =
            if refused.len() > 1 { format!(", like {} more", refused.len() - 1) } else { String::new() };
        sink.warn(format!("Process {first} is not sampled{others}: it {cause}. {remedy}"));
        Ok(())
    }

    fn sampling(&self) -> impl Iterator<Item = &(usize, Event)> {
        self.threads.values().chain(&self.whole_cpus).flat_map(|watched| &watched.sampling)
    }

    pub fn set_paused(&mut self, paused: bool) {
        self.paused = paused;
        self.switch_per_cpu();
        for (number, event) in self.sampling().filter(|(number, _)| !self.events[*number].follows) {
            let _ = event.set_enabled(!paused && !self.muted[*number]);
        }
    }

    pub fn set_signalling(&mut self, signals: bool) -> io::Result<()> {
        self.is_signalling = signals;
        self.switch_per_cpu();
        let mut steady = self.sampling().filter(|(number, _)| self.events[*number].is_steady());
        steady.try_for_each(|(_, event)| event.set_signalling(signals))
    }

    /// Whether every sample that has a stack raises a signal.
    pub fn always_signals(&self) -> bool {
        self.is_signalling && self.events.iter().all(|event| event.is_steady() || !event.stack)
    }

    pub fn set_muted(&mut self, number: usize, muted: bool) {
        self.muted[number] = muted;
        self.switch_per_cpu();
        for (_, event) in self.sampling().filter(|(own, _)| *own == number && !self.paused) {
            let _ = event.set_enabled(!muted);
        }
    }

    /// The totals of one of the plan's events, over all its threads and CPUs.
    pub fn counts(&self, number: usize) -> Counts {
        let events = self.sampling().filter(|(own, _)| *own == number);
        events.fold(self.closed[number], |sum, (_, event)| add(sum, event))
    }

    /// How many records of the `wanted` events were lost.
    pub fn lost(&self, wanted: impl Fn(&PerfEvent) -> bool) -> u64 {
        let numbers = (0..self.events.len()).filter(|number| wanted(&self.events[*number]));
        numbers.map(|number| self.counts(number).lost).sum()
    }

    /// Closes the events of threads that have ended, along with all that inherited from them.
    pub fn close_ended(&mut self) {
        let first_events =
            self.threads.iter().filter_map(|(tid, watched)| Some((*tid, watched.tasks.first()?)));
        let (tids, mut polled): (Vec<u32>, Vec<_>) = first_events
            .map(|(tid, event)| (tid, PollFd::from_borrowed_fd(event.as_fd(), PollFlags::empty())))
            .unzip();
        let _ = rustix::event::poll(&mut polled, Some(&Timespec::default()));
        let ended: Vec<u32> = tids
            .into_iter()
            .zip(polled)
            .filter(|(_, fd)| fd.revents().contains(PollFlags::HUP))
            .map(|(tid, _)| tid)
            .collect();
        for (number, event) in
            ended.iter().filter_map(|tid| self.threads.remove(tid)).flat_map(|watched| watched.sampling)
        {
            self.closed[number] = add(self.closed[number], &event);
        }
    }
}

fn add(sum: Counts, event: &Event) -> Counts {
    sum + event.counts().unwrap_or_default()
}

/// The first thread leads, since it tends to start the others.
fn sort_busiest_first(threads: &mut [(u32, u32)]) {
    threads.sort_by_cached_key(|&(pid, tid)| {
        let stat = std::fs::read(format!("/proc/{pid}/task/{tid}/stat")).unwrap_or_default();
        let user_and_system = procfs::stat_fields(&stat).skip(11).take(2);
        let ticks: u64 =
            user_and_system.filter_map(|field| str::from_utf8(field).ok()?.parse::<u64>().ok()).sum();
        (pid != tid, std::cmp::Reverse(ticks))
    });
}
