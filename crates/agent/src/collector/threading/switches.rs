//! Threading with perf events. Switch records give every wait's times. Stacks come from the
//! kernel's samples where we have the rights, and from looks at the blocked threads.

use std::os::fd::BorrowedFd;

use anyhow::Result;
use farprof_capture::perf::{Body, Record};
use farprof_capture::{Moment, TaskEvent};
use farprof_sys::perf::{Attr, Event, Watch, abi};
use farprof_sys::{clock, procfs};
use farprof_wire::collector::{Plan, Subject};
use farprof_wire::metrics::{CPU_TIME, SAMPLES};
use farprof_wire::threading::BUSY_CPUS;
use farprof_wire::{LabelsId, Method, Metric, Note, Series, SeriesId, Unit};
use rustc_hash::FxHashSet;

use super::audit::Reading;
use super::budget::Budget;
use super::cause::Objects;
use super::kernel_side::{SwitchStacks, Wakers};
use super::look::{LOOK_INTERVAL, Rounds, look_at, state_letter};
use super::polled::{Polled, scheduled_time};
use super::rows::WaitWriter;
use super::states::{State, States};
use super::thinning::Thinning;
use crate::collector::accounts::{Accounts, Unsampled};
use crate::collector::cpu_clock::{CpuClock, Weighed};
use crate::collector::feed::{Abilities, Feed, FeedEvent, FeedPlan, GAP_BEGINS, SideRing, counting_attr};
use crate::collector::recording::Recording;
use crate::collector::spread::{CPU_PART, evenly};
use crate::collector::{MILLISECOND, SECOND, Sampler};

/// Places in the feed's plan, after the switch records. They are there only with the rights for them.
/// The CPU clock's follow.
const STACKS_EVENT: usize = 1;
const WAKERS_EVENT: usize = 2;
/// Half a second of 100,000 switches a second on each CPU, if the budget allows.
const SWITCH_RING: SideRing = SideRing { bytes: 4 << 20, reports_losses: true };
/// A sample that does not fit is like one that was not taken.
const DETAIL_RING: SideRing = SideRing { bytes: 16 << 20, reports_losses: false };
/// A wait's waker is known only at its end, so its first part is held back this long.
const HOLD_FOR_WAKER: u64 = 5 * SECOND;
/// The longest that the end of a recording waits for the stacks that are still missing.
const LAST_LOOKS: u64 = SECOND / 2;
/// The scheduler's accounts of threads that switch fast are read this often.
const AUDIT_INTERVAL: u64 = 10 * MILLISECOND;

pub struct Switches {
    feed: Feed,
    threads: Threads,
    rounds: Rounds,
    /// The threads that have no events.
    left_out: Polled,
    next_audit: u64,
}

/// Takes in the feed's records.
struct Threads {
    states: States,
    clock: CpuClock,
    stacks: Option<SwitchStacks>,
    /// Of CPU time while the timer rested, under the stacks of the samples that followed.
    rested: SeriesId,
    wakers: Option<Wakers>,
    budget: Budget,
    thinning: Thinning,
    objects: Objects,
    waits: WaitWriter,
    /// For the CPU time that neither records nor audits show, such as that of a process's exit.
    accounts: Accounts,
    /// How long the launcher had run before it became the program.
    launcher_ran: Option<u64>,
    /// From when switch records were lost, until that gap is bridged.
    lost_since: Option<u64>,
    paused: bool,
    /// While the last stacks are looked for: when the recording ended or was paused.
    end: Option<u64>,
}

/// The event for switch records, if this kernel has them.
pub fn switch_attr(abilities: &Abilities) -> Option<Attr> {
    let mut attr = counting_attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_DUMMY.into());
    attr.set_context_switch(1);
    abilities.limit(&mut attr);
    Event::open(&attr, Watch::ThisThread, None).ok().map(|_| attr)
}

/// Gives the CPU time that it took.
fn mute(feed: &mut Feed, event: usize, muted: bool) -> u64 {
    let before = clock::own_thread_cpu();
    feed.set_muted(event, muted);
    clock::own_thread_cpu() - before
}

fn read_account(pid: u32, tid: u32, recording: &Recording) -> Option<Reading> {
    scheduled_time(pid, tid).map(|ran| Reading { time: recording.now(), ran })
}

impl Threads {
    fn take(&mut self, record: &Record, event: Option<usize>, recording: &mut Recording) {
        let (at, states) = (record.at, &mut self.states);
        match record.body {
            Body::Task(TaskEvent::Fork { pid, parent_pid, .. }) if pid != parent_pid => {
                self.accounts.forked(pid, at.time, recording)
            }
            Body::Task(TaskEvent::Exit { pid, .. }) => self.accounts.exited(pid, at.time, recording),
            _ => {}
        }
        let past_end = self.end.filter(|end| at.time > *end);
        match (&record.body, event) {
            _ if self.paused => {}
            (Body::SwitchIn | Body::SwitchOut { .. } | Body::Task(TaskEvent::Exit { .. }), _)
                if past_end.is_some() =>
            {
                states.cut(at.tid, past_end.unwrap_or(at.time), at.time)
            }
            _ if past_end.is_some() => {}
            (Body::Lost(GAP_BEGINS), _) => {
                self.lost_since.get_or_insert(at.time);
                states.lose_track(at);
            }
            (Body::SwitchIn, _) => {
                self.thinning.count_switch();
                states.switch(at, State::Running);
            }
            (Body::SwitchOut { preempted: true }, _) => states.switch(at, State::Runnable),
            (Body::SwitchOut { .. }, _) => states.switch(at, State::Blocked),
            (Body::Sample(sample), Some(event)) if self.clock.events().contains(&event) => {
                if !states.has(at.tid) {
                    return;
                }
                let labels = recording.labels_at(at, Some((BUSY_CPUS, states.busy_cpus().to_string())));
                let Weighed { cpu_ns, kept } = self.clock.write(sample, at, labels, recording);
                self.accounts.add_sample(at, cpu_ns);
                let most = if kept.is_some() { (self.thinning.factor() - 1) * cpu_ns } else { 0 };
                let rested = states.unsampled(at).saturating_sub(cpu_ns).min(most);
                states.cpu_sample(at, cpu_ns + rested);
                self.write_rested(at, labels, rested, recording);
            }
            (Body::Sample(sample), Some(STACKS_EVENT)) => {
                if let Some(stacks) = &mut self.stacks {
                    self.budget.spend(self.thinning.is_fast);
                    states.leaving(at.tid, stacks.sighting(sample, at, &mut self.objects, recording));
                }
            }
            (Body::Sample(sample), Some(WAKERS_EVENT)) => {
                if let Some(wakers) = &mut self.wakers
                    && let Some(woken) = wakers.woken(sample)
                {
                    states.woken(woken, at.time, || wakers.waker(sample, at, recording));
                }
            }
            (&Body::Task(TaskEvent::Fork { pid, tid, .. }), _) => {
                states.begin(pid, tid, at.time, State::Runnable, false);
                states.audit_from(tid, Some(0));
            }
            (&Body::Task(TaskEvent::Name { pid, tid, exec: true, .. }), _) => {
                states.begin(pid, tid, at.time, State::Running, false);
                if let Some(ran) = self.launcher_ran.take() {
                    states.audit_from(tid, Some(ran));
                }
            }
            (&Body::Task(TaskEvent::Exit { tid, .. }), _) => states.end(tid, at.time),
            _ => {}
        }
        self.write(recording);
    }

    fn write(&mut self, recording: &mut Recording) {
        let ledger = &mut self.states.ledger;
        ledger.waits.drain(..).for_each(|row| self.waits.write(row, recording));
        for row in ledger.unsampled.drain(..) {
            let labels = recording.labels_at(row.at, Some((BUSY_CPUS, row.busy.to_string())));
            self.accounts.write_known(row.since, row.at, labels, row.nanoseconds, recording);
        }
    }

    /// Gives the last sample's stack to CPU time from the timer's last rest, spread over that rest.
    fn write_rested(&mut self, at: Moment, labels: LabelsId, cpu_ns: u64, recording: &mut Recording) {
        if cpu_ns == 0 {
            return;
        }
        let stack = recording.capture.last_stack().clone();
        let since = self.thinning.rest_began(at.time).min(at.time.saturating_sub(cpu_ns));
        for (time, part) in evenly(since..at.time, cpu_ns, CPU_PART, CPU_PART) {
            recording.capture.write(Moment { time, ..at }, &stack, self.rested, labels, &[part, 0]);
            self.accounts.add_sample(Moment { time, ..at }, part);
        }
    }

    /// Makes up for switch records that were lost. The others up to `time` must have been taken in.
    fn bridge(&mut self, time: u64, recording: &mut Recording) {
        if let Some(since) = self.lost_since.take() {
            self.states.bridge(since..time, |pid, tid| read_account(pid, tid, recording));
            self.write(recording);
            recording.warn(
                "Some switch records were lost. The waits of that time have no stack and no count, and a \
                 thread that ended in it has its CPU time under both cpu-time and wait-time."
                    .into(),
            );
        }
    }

    /// Returns whether it took any work.
    fn look(&mut self, tid: u32, recording: &mut Recording) -> bool {
        let even_if_running = self.stacks.is_none() || self.budget.is_short(recording.now());
        let Some(pid) = self.states.wants_look(tid, even_if_running) else { return false };
        let look = look_at(pid, tid, &mut self.objects, recording);
        look.into_iter().for_each(|look| self.states.looked(tid, look));
        true
    }
}

impl Switches {
    pub fn start(
        abilities: Abilities,
        switch_attr: Attr,
        plan: &Plan,
        subject: &Subject,
        recording: &mut Recording,
    ) -> Result<Self> {
        let stacks = SwitchStacks::new(&abilities);
        let wakers = stacks.as_ref().and_then(|_| Wakers::new(&abilities));
        if wakers.is_none() {
            let remedy = if abilities.kernel {
                "It takes root outside any container."
            } else {
                "Add --sudo to see that."
            };
            let text = format!(
                "Who woke each thread is not known, and its time from then until it ran is part of its wait. {remedy}"
            );
            recording.note(Note { limits_trust: false, text });
        }

        // A switch's sample must come before its record, so its ring does.
        let side_rings: Vec<_> = stacks.iter().map(|_| DETAIL_RING).chain([SWITCH_RING]).collect();
        let switches =
            FeedEvent { stack: false, side_ring: Some(side_rings.len() - 1), ..FeedEvent::new(switch_attr) };
        let details = stacks.iter().map(|_| SwitchStacks::event()).chain(wakers.iter().map(Wakers::event));
        let details = details.map(|event| FeedEvent { side_ring: Some(0), ..event });
        let mut events = [switches].into_iter().chain(details).collect();
        let clock = CpuClock::new(plan, &abilities, &mut events, recording)?;
        let feed = Feed::open(
            FeedPlan { abilities, events, rate: clock.frequency, side_rings },
            plan,
            subject,
            recording,
        )?;

        let launched = if let Subject::Launched { pid } = *subject { Some(pid) } else { None };
        let mut accounts = Accounts::new(clock.period_ns(), launched, plan.start_paused, recording);
        recording.capture.tasks.live_processes().chain(launched).for_each(|pid| accounts.open(pid));
        let metrics = vec![Metric::new(CPU_TIME, Unit::Nanoseconds), Metric::new(SAMPLES, Unit::Count)];
        let rested = Series { name: "cpu between samples".to_owned(), metrics, spans: false };
        let threads = Threads {
            states: States::new(procfs::online_cpus().len(), clock.period_ns(), LOOK_INTERVAL),
            clock,
            stacks,
            rested: recording.capture.writer.add_series(rested),
            wakers,
            budget: Budget::new(),
            thinning: Thinning::default(),
            objects: Objects::new(recording.clock),
            waits: WaitWriter::new(recording),
            accounts,
            launcher_ran: launched.filter(|_| !plan.start_paused).and_then(|pid| scheduled_time(pid, pid)),
            lost_since: None,
            paused: plan.start_paused,
            end: None,
        };
        let left_out = Polled::new(threads.waits, Some(Unsampled::new(recording)), recording);
        let mut sampler = Self { feed, threads, rounds: Rounds::default(), left_out, next_audit: 0 };
        sampler.match_tasks(recording);
        Ok(sampler)
    }

    /// Gives a time up to which all records have been taken in.
    fn drain(&mut self, recording: &mut Recording) -> u64 {
        let now = recording.now();
        self.feed.drain(recording, |record, event, recording| self.threads.take(record, event, recording));
        self.threads.bridge(self.threads.end.unwrap_or(now), recording);
        now
    }

    /// Takes on the threads that no record has announced, and drops those that have gone without one.
    fn match_tasks(&mut self, recording: &mut Recording) {
        if self.threads.paused {
            return;
        }
        let states = &mut self.threads.states;
        let (polled, followed): (Vec<_>, Vec<_>) =
            recording.capture.tasks.live_threads().partition(|(_, tid)| self.feed.leaves_out(*tid));
        let live: FxHashSet<u32> = followed.iter().map(|(_, tid)| *tid).collect();
        states
            .tids()
            .into_iter()
            .filter(|tid| !live.contains(tid))
            .for_each(|tid| states.end(tid, recording.now()));
        for (pid, tid) in followed {
            let time = recording.now();
            let state = match (!states.has(tid)).then(|| state_letter(pid, tid)).flatten() {
                None | Some(b'Z' | b'X') => continue,
                Some(b'R') => State::Running,
                Some(_) => State::Blocked,
            };
            states.begin(pid, tid, time, state, true);
            states.audit_from(tid, scheduled_time(pid, tid));
        }
        if !polled.is_empty() {
            // Polling writes those threads' CPU time, which their processes' clocks hold too.
            self.threads.accounts.use_clocks(false);
        }
        self.left_out.watch(polled, recording);
    }

    /// Ends every thread's last state, for a pause or for good.
    fn stop(&mut self, recording: &mut Recording) {
        self.threads.accounts.read_clocks();
        let end = recording.now();
        self.threads.end = Some(end);
        self.left_out.watch([], recording);
        self.drain(recording);
        self.threads.states.write_cpu_time(end);
        let give_up = recording.now() + LAST_LOOKS;
        for tid in [self.rounds.take_queue(), self.threads.states.take_switched()].concat() {
            if recording.now() < give_up {
                self.threads.look(tid, recording);
            }
        }
        let unchanged_until = self.drain(recording);
        let states = &mut self.threads.states;
        states.tids().into_iter().for_each(|tid| states.cut(tid, end, unchanged_until));
        (self.threads.paused, self.threads.end) = (true, None);
        self.threads.write(recording);
        self.feed.set_paused(true);
    }
}

impl Sampler for Switches {
    fn method(&self) -> Method {
        let stacks = if self.threads.stacks.is_some() { "taken at the switch" } else { "read while blocked" };
        super::method(self.threads.clock.method(), &format!("from switch records, their stacks {stacks}"))
    }

    fn attach(&mut self, pids: &[u32], recording: &mut Recording) -> Result<()> {
        if !pids.is_empty() {
            self.feed.attach(pids, recording)?;
            pids.iter().for_each(|pid| self.threads.accounts.open(*pid));
            self.match_tasks(recording);
        }
        Ok(())
    }

    fn turn(&mut self, recording: &mut Recording, control: BorrowedFd, deadline: u64) -> Result<bool> {
        let Self { feed, threads, rounds, left_out, next_audit } = self;
        let deadline =
            if threads.paused { deadline } else { deadline.min(rounds.next).min(left_out.next_turn()) };
        let has_message = feed.turn(recording, control, deadline, |record, event, recording| {
            threads.take(record, event, recording)
        })?;
        threads.bridge(feed.drained_until(), recording);
        if threads.paused {
            return Ok(has_message);
        }
        threads.budget.update(recording.now(), |muted| {
            let events = [STACKS_EVENT].into_iter().chain(threads.wakers.iter().map(|_| WAKERS_EVENT));
            events.map(|event| mute(feed, event, muted)).sum()
        });
        threads.thinning.update(recording.now(), |muted| {
            threads.clock.events().map(|event| mute(feed, event, muted)).sum()
        });
        threads.states.set_period(threads.thinning.factor() * threads.clock.period_ns());
        let now = recording.now();
        if now >= *next_audit {
            threads.states.audit(|pid, tid| read_account(pid, tid, recording));
            *next_audit = now + AUDIT_INTERVAL;
        }
        rounds.start_if_due(now, || threads.states.take_switched());
        threads.states.ledger.look_interval = rounds.interval();
        rounds.work(now, |tid| threads.look(tid, recording));
        left_out.turn(recording, |_, _| true);
        Ok(has_message)
    }

    fn set_paused(&mut self, paused: bool, recording: &mut Recording) {
        if paused {
            self.stop(recording);
            return self.threads.accounts.set_paused(true, recording);
        }
        self.drain(recording);
        self.threads.accounts.set_paused(false, recording);
        self.feed.set_paused(false);
        self.threads.paused = false;
        self.match_tasks(recording);
    }

    fn tick(&mut self, recording: &mut Recording) {
        self.threads.accounts.read_clocks();
        let time = self.drain(recording);
        let holds = self.threads.wakers.is_some() && !recording.ends_segment(time);
        self.threads.states.settle(time, if holds { HOLD_FOR_WAKER } else { SECOND / 10 });
        self.match_tasks(recording);
        self.threads.write(recording);
        self.threads.accounts.slack = self.threads.states.most_unwritten();
        self.threads.accounts.tick(recording);
        self.left_out.settle(recording);
        self.threads.wakers.iter_mut().for_each(Wakers::forget_names);
        self.feed.tick();
    }

    fn finish(&mut self, recording: &mut Recording, reaped_cpu_ns: Option<u64>) {
        self.stop(recording);
        self.feed.count_last_losses(recording);
        let unsampled = self.threads.accounts.finish(0, reaped_cpu_ns, recording);
        self.threads.clock.explain_unsampled(unsampled, recording);
    }
}
