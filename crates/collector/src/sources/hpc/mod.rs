//! OpenMP regions and MPI calls, for `hpc-performance` (docs/internals/hpc.md).
//!
//! A launched program gets a library that times them. The other sources take the samples and the
//! waits, and this one edits those as they are written.

mod editor;
mod inbox;
mod ranks;
mod site;
mod threads;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::Result;
use farprof_capture::{AddressSpace, Moment, TaskEvent, perf};
use farprof_shm::Shared;
use farprof_shm::hpc::VARIABLE;
use farprof_wire::hpc::*;
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::{Metric, Series, StackEnd, UNKNOWN_CPU, Unit};
use rustc_hash::FxHashMap;

use self::editor::HpcEditor;
use self::inbox::Inbox;
use self::ranks::Ranks;
use self::threads::SpanRow;
use crate::perf::EventId;
use crate::preloaded::{libraries, serve_segment};
use crate::sink::{Row, Sink};
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};
use crate::{MILLISECOND, SECOND};

/// The series of calls and of regions: those of single spans, and those that add up short ones.
const SINGLES: [&str; 2] = ["MPI calls", "regions"];
const SUMS: [&str; 2] = ["short MPI calls", "short regions"];
/// A wait can be written this long after it began.
const LATEST_ROW: u64 = 8 * SECOND;
/// How often new processes and mappings are looked for, where no perf records tell of them.
const POLL_INTERVAL: u64 = 20 * MILLISECOND;

/// What the source, the editor and the listening thread share.
#[derive(Default)]
struct State {
    inbox: Option<Inbox>,
    spaces: FxHashMap<u32, AddressSpace>,
    ranks: Ranks,
    untimed: Untimed,
}

/// What samples have shown in processes that lack the library.
#[derive(Clone, Copy, Default)]
struct Untimed {
    has_regions: bool,
    has_mpi: bool,
}

pub struct Hpc {
    state: Arc<Mutex<State>>,
    shared: Option<&'static Shared>,
    environment: Vec<(String, String)>,
    /// Why a process may lack the library, and what to do.
    obstacle: String,
    launched: Option<u32>,
    next_poll: u64,
    /// When the pause or resumption that is under way began.
    switched_at: u64,
    /// Whether calls, and regions, have had rows.
    has_written: [bool; 2],
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

fn metrics(is_region: bool) -> Vec<Metric> {
    let [time, count] = [Unit::Nanoseconds, Unit::Count].map(|unit| move |name| Metric::new(name, unit));
    match is_region {
        true => vec![time(REGION_TIME), count(REGION_COUNT), time(IMBALANCE_TIME)],
        false => vec![time(MPI_TIME), count(MPI_COUNT)],
    }
}

impl Hpc {
    pub fn start(setup: &mut Setup) -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        // So that a result has both metrics, even if nothing spins.
        let metrics = [EFFECTIVE_TIME, SPIN_TIME].map(|name| Metric::new(name, Unit::Nanoseconds)).to_vec();
        setup.sink.add_series(Series { name: "parts of cpu".to_owned(), metrics, spans: false });
        setup.sink.set_editor(HpcEditor::new(state.clone()));
        let launched = setup.subject.launched();
        let mut hpc = Self {
            state,
            shared: None,
            environment: Vec::new(),
            obstacle: "Only a program that farprof launches can be timed exactly.".to_owned(),
            launched,
            next_poll: if setup.perf.capabilities().is_ok() { u64::MAX } else { 0 },
            switched_at: 0,
            has_written: [false; 2],
        };
        if launched.is_some() {
            hpc.obstacle = match hpc.preload(setup) {
                Ok(()) => "Keep LD_PRELOAD and FARPROF_HPC in its environment, and run farprof inside any container \
                           or sandbox that it has."
                    .to_owned(),
                Err(error) => format!("The library that times them cannot be used: {error:#}."),
            };
        }
        hpc
    }

    fn preload(&mut self, setup: &mut Setup) -> Result<()> {
        let library = libraries::HPC.install(setup.user)?;
        let state = self.state.clone();
        // A writer rings when its lane fills. All else is read when a sample needs it.
        let listen = move |shared: &'static Shared| {
            loop {
                shared.wait_for_bell(Duration::from_secs(60));
                lock(&state).inbox.iter_mut().for_each(Inbox::read);
            }
        };
        let (shared, address) = serve_segment(setup.user, |shared| shared, listen)?;
        lock(&self.state).inbox = Some(Inbox::new(shared, setup.sink.clock(), setup.paused));
        self.shared = Some(shared);
        self.environment =
            vec![("LD_PRELOAD".to_owned(), library), (VARIABLE.to_string_lossy().into_owned(), address)];
        Ok(())
    }

    /// Takes the mappings of the processes that have a lane, and keeps those of the ones that have just ended.
    fn copy_spaces(&self, sink: &Sink) {
        let State { inbox, spaces, .. } = &mut *lock(&self.state);
        let Some(inbox) = inbox else { return };
        spaces.retain(|pid, _| inbox.processes.contains_key(pid) || sink.tasks().space(*pid).is_some());
        spaces
            .extend(inbox.processes.keys().filter_map(|pid| Some((*pid, sink.tasks().space(*pid)?.clone()))));
    }

    fn write(&mut self, time: u64, sink: &mut Sink) {
        let rows = lock(&self.state).inbox.as_mut().map(|inbox| {
            inbox.settle(time);
            std::mem::take(&mut inbox.rows.rows)
        });
        self.copy_spaces(sink);
        for row in rows.unwrap_or_default() {
            self.write_row(&row, sink);
        }
    }

    fn write_row(&mut self, row: &SpanRow, sink: &mut Sink) {
        let (pid, is_region) = (row.site.pid, row.site.is_region());
        let space = lock(&self.state).spaces.get(&pid).cloned().unwrap_or_default();
        let mut stack = row.site.stack(&space);
        if stack.frames.is_empty() {
            stack.to_mut().end = StackEnd::Unstated;
            stack.to_mut().frames.push(sink.unsampled_frame());
        }
        self.has_written[usize::from(is_region)] = true;
        let (name, metrics) =
            (if row.is_single { SINGLES } else { SUMS }[usize::from(is_region)], metrics(is_region));
        let values = &row.values[..metrics.len()];
        let series = sink.add_series(Series { name: name.to_owned(), metrics, spans: row.is_single });
        let size = (row.team.size > 0).then(|| (TEAM_SIZE.to_owned(), row.team.size.to_string()));
        let tasks = row.team.has_tasks.then(|| (HAS_TASKS.to_owned(), true.to_string()));
        // A later part of a region can begin while the thread is in one that is nested in it.
        let region = is_region.then(|| (REGION.to_owned(), region_label(stack.frames[0])));
        let labels = sink.labels(&Vec::from_iter([size, tasks, region].into_iter().flatten()));
        let at = Moment { time: row.time, pid, tid: row.tid, cpu: UNKNOWN_CPU };
        sink.write(Row::new(series, at, labels, values), &stack);
    }

    fn say_what_is_missing(&self, time: u64, sink: &mut Sink) {
        let state = lock(&self.state);
        let (untimed, (lost, loser)) =
            (state.untimed, state.inbox.as_ref().map_or((0, 0), |inbox| inbox.lost));
        // Under a launcher, each rank has a farprof of its own.
        let is_one_rank = self.launched.is_some_and(|pid| state.ranks.of(pid).is_some());
        let missing_ranks = state.ranks.missing().filter(|_| !is_one_rank);
        drop(state);
        if untimed.has_regions {
            sink.warn_of_detail(format!(
                "A process's OpenMP regions are not recorded, so its workers' stacks start at the runtime. {}",
                self.obstacle
            ));
        }
        if untimed.has_mpi {
            sink.warn_of_detail(format!(
                "A process's mpi-time is from its samples and waits, and lacks the time that has no stack. {}",
                self.obstacle
            ));
        }
        if let Some((here, all)) = missing_ranks {
            sink.explain(format!(
                "This is {here} of the job's {all} ranks. For those on other machines, start farprof under the \
                 launcher: mpirun farprof collect hpc-performance -- PROGRAM."
            ));
        }
        let without_lane = self.shared.map_or(0, |shared| shared.threads_without_lane.load(Relaxed));
        if without_lane > 0 {
            sink.warn_of_detail(format!(
                "{without_lane} processes found no room to report their regions and calls."
            ));
        }
        if lost > 0 {
            sink.warn_of_detail(format!(
                "{lost} starts or ends of regions and MPI calls were not recorded, since the agent was kept from \
                 running. Leave it some of a CPU."
            ));
            let written =
                [false, true].into_iter().filter(|is_region| self.has_written[usize::from(*is_region)]);
            let thread = sink.any_thread(loser);
            written.for_each(|is_region| sink.mark_lower_bounds(metrics(is_region), thread, time));
        }
    }
}

impl Source for Hpc {
    fn method(&self) -> Option<MethodPart> {
        let description = match self.shared {
            Some(_) => "OpenMP regions and MPI calls timed in the program",
            None => "OpenMP and MPI known by their frames",
        };
        let metric = Some((Rank::Main, CPU_TIME.to_owned()));
        Some(MethodPart { name: "hpc", description: description.to_owned(), metric })
    }

    fn environment(&self) -> Vec<(String, String)> {
        self.environment.clone()
    }

    fn attach(&mut self, pids: &[u32], cx: &mut Context) -> Result<()> {
        let ranks = &mut lock(&self.state).ranks;
        let pids =
            if pids.is_empty() { Vec::from_iter(cx.sink.tasks().live_processes()) } else { pids.to_vec() };
        pids.into_iter().for_each(|pid| _ = ranks.read(pid));
        Ok(())
    }

    fn deadline(&self) -> u64 {
        self.next_poll
    }

    fn record(&mut self, record: &perf::Record, _event: Option<EventId>, sink: &mut Sink) {
        let perf::Body::Task(event) = &record.body else { return };
        let State { inbox, spaces, ranks, .. } = &mut *lock(&self.state);
        ranks.observe(event);
        match (*event, inbox) {
            (TaskEvent::Exit { pid, tid }, Some(inbox)) => inbox.end_thread(pid, tid, record.at.time),
            (TaskEvent::Map { pid, .. } | TaskEvent::Fork { pid, .. }, Some(_)) => {
                spaces.extend(sink.tasks().space(pid).map(|space| (pid, space.clone())));
            }
            _ => {}
        }
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        if cx.sink.now() >= self.next_poll {
            self.next_poll = cx.sink.now() + POLL_INTERVAL;
            self.copy_spaces(cx.sink);
            let ranks = &mut lock(&self.state).ranks;
            for pid in cx.sink.tasks().live_processes() {
                if ranks.of(pid).is_none() {
                    ranks.read(pid);
                }
            }
        }
    }

    fn prepare_pause(&mut self, _paused: bool, cx: &mut Context) {
        self.switched_at = cx.sink.now();
    }

    fn set_paused(&mut self, paused: bool, cx: &mut Context) {
        self.write(self.switched_at, cx.sink);
        if let Some(inbox) = &mut lock(&self.state).inbox {
            inbox.rows.recording_since = (!paused).then_some(self.switched_at);
        }
    }

    fn tick(&mut self, cx: &mut Context) {
        // A thread that has ended within a span says nothing, but its perf record does.
        let time = cx.drain(self);
        self.write(time, cx.sink);
        lock(&self.state)
            .inbox
            .iter_mut()
            .for_each(|inbox| inbox.forget_before(time.saturating_sub(LATEST_ROW)));
    }

    fn finish(&mut self, end: End, cx: &mut Context) {
        self.shared.into_iter().for_each(Shared::close);
        self.write(end.time, cx.sink);
        self.say_what_is_missing(end.time.saturating_sub(1), cx.sink);
    }
}
