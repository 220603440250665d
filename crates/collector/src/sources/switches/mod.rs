//! Threading with perf events. Switch records give every wait's times. Stacks come from the
//! kernel's samples where we have the rights, and from looks at the blocked threads.

mod audit;
mod blocking;
mod bursts;
mod busy;
mod duty_cycle;
mod kernel_side;
mod pool;
mod states;

use anyhow::Result;
use farprof_capture::perf::{Body, Record};
use farprof_capture::{Moment, TaskEvent};
use farprof_log::Logged;
use farprof_sys::perf::{Attr, Event, Watch, abi};
use farprof_sys::procfs;

use farprof_wire::metrics::{CPU_TIME, SAMPLES};
use farprof_wire::threading::{BUSY_CPUS, WAIT_COUNT, WAIT_TIME};
use farprof_wire::{Analysis, LabelsId, Metric, Series, SeriesId, ThreadId, UNKNOWN_CPU, Unit};
use rustc_hash::FxHashSet;

use self::audit::Reading;
use self::blocking::Blocking;
use self::bursts::Bursts;
use self::duty_cycle::DutyCycle;
use self::kernel_side::{SwitchStacks, WakeUps};
use self::states::{State, States};
use crate::cpu_time::accounts::Accounts;
use crate::cpu_time::cpu_clock::{CpuClock, Weighed};
use crate::perf::{EventId, GAP_BEGINS, PerfCapabilities, PerfEvent, SideRing, counting_attr};
use crate::sink::{Row, Sink};
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};
use crate::spread::{CPU_PART, evenly};
use crate::waits::cause::Objects;
use crate::waits::inspection::{INSPECTION_INTERVAL, Rounds, inspect};
use crate::waits::rows::WaitWriter;
use crate::waits::schedstat::scheduled_time;
use crate::{MILLISECOND, SECOND};

/// Half a second of 100,000 switches a second on each CPU, if the budget allows.
const SWITCH_RING: SideRing = SideRing { bytes: 4 << 20, reports_losses: true };
/// A sample that does not fit is like one that was not taken.
const DETAIL_RING: SideRing = SideRing { bytes: 16 << 20, reports_losses: false };
/// A wait's waker is known only at its end, so its first part is held back this long.
const HOLD_FOR_WAKER: u64 = 5 * SECOND;
/// The longest that the end of a recording waits for the stacks that are still missing.
const LAST_INSPECTIONS: u64 = SECOND / 2;
/// The scheduler's accounts of threads that switch fast are read this often.
const AUDIT_INTERVAL: u64 = 10 * MILLISECOND;
/// A parallel program keeps every CPU busy, so each round of inspections holds its whole team up. At the
/// usual rate that is 2% of its time.
const BUSY_MACHINE_SLACK: u64 = 10 * MILLISECOND;

pub struct Switches {
    states: States,
    clock: CpuClock,
    /// It takes rights, and so do the wakers.
    stacks: Option<(EventId, SwitchStacks)>,
    /// Of CPU time while the timer rested, under the stacks of the samples that followed.
    rested: SeriesId,
    wakers: Option<(EventId, WakeUps)>,
    /// Wake-ups cost far less than stacks, so they are left out only in a storm of switches.
    are_wakers_muted: bool,
    blocking: Blocking,
    bursts: Bursts,
    duty_cycle: DutyCycle,
    objects: Objects,
    waits: WaitWriter,
    /// For the CPU time that neither records nor audits show, such as that of a process's exit.
    accounts: Accounts,
    /// How long the launcher had run before it became the program.
    launcher_ran: Option<u64>,
    /// From when switch records were lost, until that gap is bridged.
    lost_since: Option<(u64, ThreadId)>,
    /// Whether a thread has ended in that gap, so that its waits there are left out.
    lacks_waits: bool,
    paused: bool,
    /// While the last stacks are looked for: when the recording ended or was paused.
    end: Option<u64>,
    rounds: Rounds,
    /// See [`BUSY_MACHINE_SLACK`].
    slack: u64,
    next_audit: u64,
}

/// The event for switch records, if this kernel has them.
fn switch_attr(capabilities: &PerfCapabilities) -> Option<Attr> {
    let mut attr = counting_attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_DUMMY.into());
    attr.set_context_switch(1);
    capabilities.limit(&mut attr);
    Event::open(&attr, Watch::ThisThread, None)
        .ok_or_log("get switch records, so threads are polled")
        .map(|_| attr)
}

fn read_account(pid: u32, tid: u32, sink: &Sink) -> Option<Reading> {
    scheduled_time(pid, tid).map(|ran| Reading { time: sink.now(), ran })
}

impl Switches {
    /// `None` if this user gets no switch records from the kernel.
    pub fn start(setup: &mut Setup) -> Result<Option<Self>> {
        let Ok(capabilities) = setup.perf.capabilities() else { return Ok(None) };
        let Some(switch_attr) = switch_attr(&capabilities) else { return Ok(None) };
        let stacks = SwitchStacks::new(&capabilities);
        let wakers = stacks.as_ref().and_then(|_| WakeUps::new(&capabilities));
        if wakers.is_none() {
            let remedy = if capabilities.kernel {
                "It takes root outside any container."
            } else {
                "Add --sudo to see that."
            };
            setup.sink.explain(format!(
                "Who woke each thread is not known, and its time from then until it ran is part of its wait. {remedy}"
            ));
        }

        // A switch's sample must come before its record, so its ring does.
        let perf = &mut *setup.perf;
        let side_ring = stacks.is_some().then(|| perf.add_side_ring(DETAIL_RING));
        let switch_ring = Some(perf.add_side_ring(SWITCH_RING));
        perf.add(PerfEvent { stack: false, side_ring: switch_ring, ..PerfEvent::new(switch_attr) });
        let stacks =
            stacks.map(|stacks| (perf.add(PerfEvent { side_ring, ..SwitchStacks::event() }), stacks));
        let wakers = wakers.map(|wakers| (perf.add(PerfEvent { side_ring, ..wakers.event() }), wakers));
        let clock = CpuClock::new(setup)?;

        let (launched, sink) = (setup.subject.launched(), &mut *setup.sink);
        let mut accounts = Accounts::new(clock.period_ns(), launched, setup.paused, sink);
        if let Some(pid) = launched {
            accounts.open(pid);
        }
        let metrics = vec![Metric::new(CPU_TIME, Unit::Nanoseconds), Metric::new(SAMPLES, Unit::Count)];
        let rested = Series { name: "cpu between samples".to_owned(), metrics, spans: false };
        Ok(Some(Self {
            states: States::new(procfs::online_cpus().len(), clock.period_ns(), INSPECTION_INTERVAL),
            clock,
            stacks,
            wakers,
            are_wakers_muted: false,
            blocking: Blocking::new(sink),
            bursts: Bursts::new(),
            duty_cycle: DutyCycle::default(),
            objects: Objects::new(sink.clock()),
            waits: WaitWriter::new(sink),
            rested: sink.add_series(rested),
            accounts,
            launcher_ran: launched.filter(|_| !setup.paused).and_then(|pid| scheduled_time(pid, pid)),
            lost_since: None,
            lacks_waits: false,
            paused: setup.paused,
            end: None,
            rounds: Rounds::default(),
            slack: if setup.plan.analysis == Analysis::HpcPerformance { BUSY_MACHINE_SLACK } else { 0 },
            next_audit: 0,
        }))
    }

    fn write(&mut self, sink: &mut Sink) {
        let totals = &mut self.states.totals;
        for row in totals.waits.drain(..) {
            self.blocking.add_wait(&row, sink);
            self.waits.write(row, sink);
        }
        for row in totals.unsampled.drain(..) {
            let labels = sink.labels_at(row.at, Some((BUSY_CPUS, row.busy.to_string())));
            self.accounts.write_known(row.since, row.at, labels, row.nanoseconds, sink);
        }
    }

    /// Gives the last sample's stack to CPU time from the timer's last rest, spread over that rest.
    fn write_rested(&mut self, at: Moment, labels: LabelsId, cpu_ns: u64, sink: &mut Sink) {
        if cpu_ns == 0 {
            return;
        }
        let stack = sink.last_stack().clone();
        let since = self.duty_cycle.rest_began(at.time).min(at.time.saturating_sub(cpu_ns));
        for (time, part) in evenly(since..at.time, cpu_ns, CPU_PART, CPU_PART) {
            sink.write(Row::new(self.rested, Moment { time, ..at }, labels, &[part, 0]), &stack);
            self.accounts.add_sample(Moment { time, ..at }, part);
        }
    }

    /// Makes up for switch records that were lost. The others up to `time` must have been taken in.
    fn bridge(&mut self, time: u64, sink: &mut Sink) {
        if let Some((since, thread)) = self.lost_since.take() {
            self.lacks_waits |= self.states.bridge(since..time, |pid, tid| read_account(pid, tid, sink));
            self.write(sink);
            let mut metrics = vec![Metric::new(WAIT_COUNT, Unit::Count)];
            metrics.extend(
                std::mem::take(&mut self.lacks_waits).then(|| Metric::new(WAIT_TIME, Unit::Nanoseconds)),
            );
            sink.mark_lower_bounds(metrics, thread, since);
            sink.warn(
                "Some switch records were lost. The waits of that time have no stack and no count, and those \
                 of a thread that ended in it are left out."
                    .into(),
            );
        }
    }

    /// Returns whether it took any work.
    fn inspect(&mut self, tid: u32, sink: &mut Sink) -> bool {
        let even_if_running = self.stacks.is_none() || self.bursts.is_short(sink.now());
        let Some(pid) = self.states.wants_inspection(tid, even_if_running) else { return false };
        if let Some(inspection) = inspect(pid, tid, &mut self.objects, sink) {
            self.blocking
                .found(Moment { time: inspection.from, pid, tid, cpu: UNKNOWN_CPU }, &inspection.site);
            self.states.inspected(tid, inspection);
        }
        true
    }

    /// Returns a time up to which all records have been taken in.
    fn drain(&mut self, cx: &mut Context) -> u64 {
        let time = cx.drain(self);
        self.bridge(self.end.unwrap_or(time), cx.sink);
        time
    }

    /// Takes on the threads that no record has announced, and drops those that have gone without one.
    fn match_tasks(&mut self, cx: &mut Context) {
        if self.paused {
            return;
        }
        let (left_out, followed): (Vec<_>, Vec<_>) =
            cx.sink.tasks().live_threads().partition(|(_, tid)| cx.perf.leaves_out(*tid));
        let live: FxHashSet<u32> = followed.iter().map(|(_, tid)| *tid).collect();
        let states = &mut self.states;
        for tid in states.tids().into_iter().filter(|tid| !live.contains(tid)) {
            states.end(tid, cx.sink.now());
            self.blocking.end(tid, cx.sink.now());
        }
        for (pid, tid) in followed {
            let time = cx.sink.now();
            let state = match (!states.has(tid)).then(|| procfs::thread_state(pid, tid)).flatten() {
                None | Some(b'Z' | b'X') => continue,
                Some(b'R') => State::Running,
                Some(_) => State::Blocked,
            };
            states.begin(pid, tid, time, state, true);
            self.blocking.enter(Moment { time, pid, tid, cpu: UNKNOWN_CPU }, state);
            states.audit_from(tid, scheduled_time(pid, tid));
        }
        if !left_out.is_empty() {
            // Polling writes those threads' CPU time, which their processes' clocks hold too.
            self.accounts.use_clocks(false);
        }
    }

    /// Ends every thread's last state, for a pause or for good.
    fn stop(&mut self, cx: &mut Context) {
        let end = cx.sink.now();
        self.end = Some(end);
        self.drain(cx);
        self.states.write_cpu_time(end);
        let give_up = cx.sink.now() + LAST_INSPECTIONS;
        for tid in [self.rounds.take_queue(), self.states.take_switched()].concat() {
            if cx.sink.now() < give_up {
                self.inspect(tid, cx.sink);
            }
        }
        let unchanged_until = self.drain(cx);
        for tid in self.states.tids() {
            self.states.cut(tid, end, unchanged_until);
        }
        (self.paused, self.end) = (true, None);
        self.write(cx.sink);
        self.blocking.write(end, |_| None, cx.sink);
        self.blocking.lose_track(end);
    }
}

impl Source for Switches {
    fn method(&self) -> Option<MethodPart> {
        let stacks = if self.stacks.is_some() { "taken at the switch" } else { "read while blocked" };
        let cpu = self.clock.method();
        let description = format!("{}; waits from switch records, their stacks {stacks}", cpu.description);
        Some(MethodPart { name: cpu.name, description, metric: Some((Rank::Waits, WAIT_TIME.to_owned())) })
    }

    fn attach(&mut self, _pids: &[u32], cx: &mut Context) -> Result<()> {
        for pid in cx.sink.tasks().live_processes() {
            self.accounts.open(pid);
        }
        self.match_tasks(cx);
        Ok(())
    }

    fn deadline(&self) -> u64 {
        if self.paused { u64::MAX } else { self.rounds.next }
    }

    fn record(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        let (at, states) = (record.at, &mut self.states);
        self.accounts.observe(record, sink);
        let past_end = self.end.filter(|end| at.time > *end);
        if !self.paused && past_end.is_none() {
            self.blocking.observe(record);
        }
        match (&record.body, event) {
            _ if self.paused => {}
            (Body::SwitchIn | Body::SwitchOut { .. } | Body::Task(TaskEvent::Exit { .. }), _)
                if past_end.is_some() =>
            {
                states.cut(at.tid, past_end.unwrap_or(at.time), at.time)
            }
            _ if past_end.is_some() => {}
            (Body::Lost(GAP_BEGINS), _) => {
                self.lost_since.get_or_insert_with(|| (at.time, sink.thread(at.pid, at.tid)));
                states.lose_track(at);
            }
            (Body::SwitchIn, _) => {
                self.duty_cycle.count_switch();
                states.switch(at, State::Running);
            }
            (Body::SwitchOut { preempted: true }, _) => states.switch(at, State::Runnable),
            (Body::SwitchOut { .. }, _) => states.switch(at, State::Blocked),
            (Body::Sample(sample), Some(event)) if self.clock.events().contains(&event) => {
                if !states.has(at.tid) {
                    return;
                }
                let labels = sink.labels_at(at, Some((BUSY_CPUS, states.busy_cpus().to_string())));
                let Weighed { cpu_ns, is_kept } = self.clock.write(sample, at, labels, sink);
                self.accounts.add_sample(at, cpu_ns);
                let most = if is_kept { (self.duty_cycle.factor() - 1) * cpu_ns } else { 0 };
                let rested = states.unsampled(at).saturating_sub(cpu_ns).min(most);
                states.cpu_sample(at, cpu_ns + rested);
                if is_kept {
                    self.blocking.sampled(at, cpu_ns + rested, sink);
                }
                self.write_rested(at, labels, rested, sink);
            }
            (Body::Sample(sample), Some(event)) => {
                if let Some((_, stacks)) = self.stacks.as_mut().filter(|(own, _)| *own == event) {
                    self.bursts.spend(self.duty_cycle.is_fast);
                    let site = stacks.site(sample, at, &mut self.objects, sink);
                    self.blocking.found(at, &site);
                    states.leaving(at.tid, site);
                } else if let Some((_, wakers)) = self.wakers.as_mut().filter(|(own, _)| *own == event)
                    && let Some(woken) = wakers.woken(sample)
                {
                    states.woken(woken, at.time, || wakers.waker(sample, at, sink));
                    self.blocking.woken(
                        woken,
                        at.time,
                        (!WakeUps::is_by_interrupt(sample, at)).then_some(at.tid),
                    );
                }
            }
            (&Body::Task(TaskEvent::Fork { pid, tid, .. }), _) => {
                states.begin(pid, tid, at.time, State::Runnable, false);
                states.audit_from(tid, Some(0));
            }
            (&Body::Task(TaskEvent::Name { pid, tid, exec: true, .. }), _) => {
                // A thread that calls exec takes the id of the first, and no record ends its old one.
                states.end_other_threads(pid, tid, at.time);
                states.begin(pid, tid, at.time, State::Running, false);
                if let Some(ran) = self.launcher_ran.take() {
                    states.audit_from(tid, Some(ran));
                }
            }
            (&Body::Task(TaskEvent::Exit { tid, .. }), _) => match self.lost_since {
                Some((since, _)) => self.lacks_waits |= states.end_in_gap(tid, since..at.time),
                None => states.end(tid, at.time),
            },
            _ => {}
        }
        self.write(sink);
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        self.bridge(cx.perf.drained_until(), cx.sink);
        if self.paused {
            return;
        }
        self.bursts.update(cx.sink.now(), |muted| {
            let mutes_wakers = muted && self.duty_cycle.is_fast;
            let has_changed = std::mem::replace(&mut self.are_wakers_muted, mutes_wakers) != mutes_wakers;
            let wakers = self.wakers.as_ref().filter(|_| has_changed).map(|wakers| (wakers.0, mutes_wakers));
            let stacks = self.stacks.as_ref().map(|stacks| (stacks.0, muted));
            stacks.into_iter().chain(wakers).map(|(event, muted)| cx.perf.set_muted(event, muted)).sum()
        });
        self.duty_cycle.update(cx.sink.now(), |muted| {
            self.clock.events().iter().map(|event| cx.perf.set_muted(*event, muted)).sum()
        });
        self.states.set_period(self.duty_cycle.factor() * self.clock.period_ns());
        let now = cx.sink.now();
        if now >= self.next_audit {
            self.states.audit(|pid, tid| read_account(pid, tid, cx.sink));
            self.next_audit = now + AUDIT_INTERVAL;
        }
        let mut rounds = std::mem::take(&mut self.rounds);
        // The duty cycle needs the loop to wake often.
        rounds.slack = if self.duty_cycle.is_fast { 0 } else { self.slack };
        rounds.start_if_due(now, || self.states.take_switched());
        self.states.totals.inspection_interval = rounds.interval();
        rounds.work(now, |tid| self.inspect(tid, cx.sink));
        self.rounds = rounds;
        self.blocking.read_owners(cx.sink);
    }

    /// The last inspections are checked against later switch records, so they come before the events stop.
    fn prepare_pause(&mut self, paused: bool, cx: &mut Context) {
        self.accounts.read_clocks();
        if paused {
            self.stop(cx);
        }
    }

    fn set_paused(&mut self, paused: bool, cx: &mut Context) {
        self.accounts.set_paused(paused, cx.sink);
        self.paused = paused;
        self.match_tasks(cx);
    }

    fn tick(&mut self, cx: &mut Context) {
        self.accounts.read_clocks();
        let time = self.drain(cx);
        let holds = self.wakers.is_some() && !cx.sink.ends_segment(time);
        self.states.settle(time, if holds { HOLD_FOR_WAKER } else { SECOND / 10 });
        self.match_tasks(cx);
        self.write(cx.sink);
        self.blocking.write(time, |tid| self.states.site_of(tid, time), cx.sink);
        self.accounts.slack = self.states.most_unwritten();
        self.accounts.tick(cx.sink);
        if let Some((_, wakers)) = &mut self.wakers {
            wakers.forget_names();
        }
    }

    fn finish(&mut self, end: End, cx: &mut Context) {
        let unsampled = self.accounts.finish(0, end.cpu_ns(), cx.sink);
        self.clock.explain_unsampled(unsampled, cx.sink);
    }
}
