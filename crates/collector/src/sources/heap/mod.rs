//! The first rung of `memory-consumption`: the heap shim, which a launched program loads, or which
//! joins a running one.

mod coverage;
mod ledger;
mod peak_error;
mod program;
mod rows;
mod shim;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::Result;
use farprof_shm::heap::{Sampling, VARIABLE};
use farprof_shm::{Backoff, Shared};
use farprof_sys::procfs;
use farprof_wire::memory::ALLOC_BYTES;

use self::coverage::Coverage;
use self::shim::Shim;
use crate::memory::allocator::{Blindness, shim_for_program};
use crate::memory::{Blind, SharedLadder, may_join};
use crate::preloaded::join::{JOIN_PATIENCE, Joins, Outcome, State};
use crate::preloaded::{Waker, has_own_filter, serve_shim};
use crate::sink::Sink;
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};
use crate::subject::is_running;

/// A join after this time of the run is worth a note.
const LATE_JOIN: u64 = crate::SECOND / 2;

pub struct Heap {
    joins: Joins,
    shim: Shim,
    ladder: SharedLadder,
    coverage: Coverage,
    environment: Vec<(String, String)>,
    waker: Waker,
    backoff: Backoff,
    next_read: u64,
    launched: Option<u32>,
    /// Whether the shim is known to miss the launched program's allocator, or has stepped aside in it.
    is_blind: bool,
    has_given_up_launched: bool,
}

fn describe(pid: u32) -> String {
    format!("{} (pid {pid})", procfs::thread_name(pid, pid).unwrap_or_default())
}

impl Heap {
    /// `None` where the shim cannot be loaded, or may not join.
    pub fn start(ladder: &SharedLadder, blind: Option<&Blind>, setup: &mut Setup) -> Option<Self> {
        let is_launched = setup.subject.launched().is_some();
        if !is_launched && !may_join(setup)
            || blind.is_some_and(|blind| {
                matches!(blind.cause, Blindness::Foreign | Blindness::Sanitizer | Blindness::InlineCalls)
            })
        {
            return None;
        }
        let started = Self::open(ladder, blind.is_some() || !is_launched, setup);
        let mut ladder = ladder.borrow_mut();
        if let Err(error) = &started {
            setup.sink.warn(format!("The heap shim could not be set up, so calls are not seen: {error:#}."));
            ladder.samples_faults_at_launch |= !ladder.is_blind;
            ladder.is_blind = true;
        }
        ladder.has_shim = started.is_ok() && is_launched;
        ladder.has_upper_rung = !ladder.is_blind;
        started.ok()
    }

    fn open(ladder: &SharedLadder, is_blind: bool, setup: &mut Setup) -> Result<Self> {
        let (waker, launched) = (Waker::new()?, setup.subject.launched());
        let (mut segment, mut environment) = (None, Vec::new());
        if launched.is_some() {
            let library = shim_for_program(&setup.plan.program).install(setup.user)?;
            let (shared, address) = serve_shim(setup.user, waker.clone())?;
            environment = vec![("LD_PRELOAD".to_owned(), library), (VARIABLE.to_str()?.to_owned(), address)];
            segment = Some(shared);
        }
        let mut shim = Shim::new(setup.plan, is_blind, setup.sink);
        segment.into_iter().for_each(|shared| shim.add_segment(shared));
        shim.misses_calls &= launched.is_some();
        Ok(Self {
            joins: Joins::new(shim.sampling, waker.clone()),
            shim,
            ladder: ladder.clone(),
            coverage: Coverage::default(),
            environment,
            waker,
            backoff: Backoff::default(),
            next_read: u64::MAX,
            launched,
            is_blind,
            has_given_up_launched: false,
        })
    }

    /// Takes the joins that have succeeded or failed, and waits until `deadline` for the others.
    fn take_joins(&mut self, deadline: Instant, sink: &mut Sink) {
        while let Some((pid, outcome)) = self.joins.next(deadline) {
            match outcome {
                Outcome::Joined(shared) => {
                    self.shim.add_segment(shared);
                    self.shim.define_metrics(sink);
                    let mut ladder = self.ladder.borrow_mut();
                    (self.is_blind, ladder.is_blind, ladder.has_shim) = (false, false, true);
                    sink.explain("Blocks from before the heap shim joined are in no figure.".to_owned());
                    if sink.now() > LATE_JOIN {
                        sink.explain(format!(
                            "The heap shim joined {} only after {:.1} s.",
                            describe(pid),
                            sink.now() as f64 / 1e9
                        ));
                    }
                }
                Outcome::Refused(_) if !is_running(pid) => {}
                Outcome::Refused(reason) => self.say_unjoined(pid, reason.trim_end_matches('.'), sink),
            }
        }
    }

    fn say_unjoined(&mut self, pid: u32, reason: &str, sink: &mut Sink) {
        self.shim.misses_calls = true;
        sink.warn_of_detail(format!(
            "Frees and leaks are not seen: the heap shim did not join {}, since {reason}.",
            describe(pid)
        ));
    }

    fn has_left(&self) -> bool {
        self.shim.has_stepped_aside || self.shim.has_kept_out()
    }

    /// Takes in the latest resident sizes, if there are new ones. The lanes must have been read since
    /// then, so that the shim has reported all that those sizes could include.
    fn compare_growth(&mut self) -> bool {
        let Some(growth) = self.ladder.borrow_mut().growth.take() else { return false };
        self.coverage.add_growth(growth);
        self.coverage.add_tracked(self.shim.tracked());
        true
    }

    /// The processes that the shim has turned out to miss since the last call.
    fn newly_missed(&mut self, sink: &mut Sink) -> Vec<u32> {
        // What was allocated during a pause is resident too.
        let mut pids = if self.shim.has_paused { Vec::new() } else { self.coverage.newly_unexplained() };
        for (pid, name) in self.coverage.newly_without_shim() {
            if self.is_blind && Some(pid) == self.launched
                || self.joins.state(pid).is_some_and(|state| state != State::Joined)
            {
                continue;
            }
            let cause = if self.launched.is_none() {
                " A program that a joined process starts is not joined."
            } else if has_own_filter(pid) {
                " It started under a seccomp filter, which could forbid the shim's system calls."
            } else if self.shim.has_kept_out() {
                ""
            } else {
                " It is static, or was started as another user or with a cleared environment."
            };
            sink.warn(format!("{name} runs without the heap shim, so its calls are not seen.{cause}"));
            self.shim.misses_calls = true;
            pids.push(pid);
        }
        pids
    }

    fn update_ladder(&self) {
        let mut ladder = self.ladder.borrow_mut();
        ladder.has_stacks |= self.shim.has_data;
        ladder.has_upper_rung |= self.shim.has_data || self.has_left();
    }
}

impl Source for Heap {
    fn method(&self) -> Option<MethodPart> {
        let shim = if self.launched.is_some() {
            "the heap shim"
        } else {
            "the heap shim, joined to the running process"
        };
        let description = match self.shim.sampling {
            _ if self.has_left() => format!("{shim}, until it stepped aside: see the warnings"),
            _ if self.is_blind && !self.shim.has_data => return None,
            Sampling::Exact => format!("{shim}, exact: every call recorded"),
            Sampling::Every(bytes) => {
                format!(
                    "{shim}, sampling every {bytes} bytes on average, with exact totals of bytes and calls"
                )
            }
            Sampling::Adaptive if self.shim.has_sampled => {
                format!("{shim}, sampling by bytes, with exact totals of bytes and calls")
            }
            Sampling::Adaptive => format!("{shim}, with few enough calls to record them all"),
        };
        let sees_little = self.is_blind || self.has_given_up_launched || self.coverage.is_mostly_unseen();
        let rank = if sees_little { Rank::Partial } else { Rank::Main };
        let metric = self.shim.has_data.then(|| (rank, ALLOC_BYTES.to_owned()));
        Some(MethodPart {
            name: if self.launched.is_some() { "heap-shim" } else { "joined-heap-shim" },
            description,
            metric,
        })
    }

    fn environment(&self) -> Vec<(String, String)> {
        self.environment.clone()
    }

    fn attach(&mut self, pids: &[u32], cx: &mut Context) -> Result<()> {
        pids.iter().for_each(|pid| self.joins.start(*pid));
        // Only set-up may wait.
        let patience = if cx.sink.now() == 0 { JOIN_PATIENCE } else { Duration::ZERO };
        self.take_joins(Instant::now() + patience, cx.sink);
        let mut ladder = self.ladder.borrow_mut();
        [ladder.joined, ladder.pending] =
            [State::Joined, State::Pending].map(|state| self.joins.with_state(state).collect());
        Ok(())
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.waker.as_fd()]
    }

    fn deadline(&self) -> u64 {
        // A lane that filled during the last read does not always wake the loop.
        if self.shim.all_shared().any(Shared::has_rung) || self.ladder.borrow().growth.is_some() {
            0
        } else {
            self.next_read
        }
    }

    fn ready(&mut self, is_readable: bool, cx: &mut Context) {
        if is_readable {
            self.waker.clear();
        }
        self.take_joins(Instant::now(), cx.sink);
        self.backoff.update(
            self.shim.all_shared().fold(is_readable, |was_rung, shared| shared.take_bell() | was_rung),
        );
        let interval_start = self.ladder.borrow_mut().interval_start(cx.sink);
        self.shim.turn(interval_start, cx.sink);
        let interval = self.shim.all_shared().map(|shared| self.backoff.interval(shared)).min();
        self.next_read = interval.map_or(u64::MAX, |interval| cx.sink.now() + interval.as_nanos() as u64);

        let has_readings = self.compare_growth();
        if self.shim.paused {
            return;
        }
        let mut pids = std::mem::take(&mut self.shim.given_up);
        self.has_given_up_launched |= self.launched.is_some_and(|pid| pids.contains(&pid));
        if has_readings {
            pids.extend(self.newly_missed(cx.sink));
        }
        pids.sort_unstable();
        pids.dedup();
        pids.retain(|pid| is_running(*pid) && !cx.sink.tasks().is_alive(*pid));
        self.ladder.borrow_mut().wants_faults.extend(pids);
    }

    fn set_paused(&mut self, paused: bool, cx: &mut Context) {
        self.shim.set_paused(paused, cx.sink);
    }

    fn tick(&mut self, cx: &mut Context) {
        self.coverage.add_tracked(self.shim.tracked());
        self.shim.tick(cx.sink);
        self.update_ladder();
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.joins.end();
        for pid in self.joins.with_state(State::Pending).filter(|pid| is_running(*pid)).collect::<Vec<_>>() {
            self.say_unjoined(
                pid,
                "its threads were stopped, or stayed in calls that a stop would disturb",
                cx.sink,
            );
        }
        self.shim.drain(cx.sink);
        self.compare_growth();
        let pids = self.shim.tracked().into_keys();
        self.shim.finish(cx.sink);
        self.joins.dismiss(pids);
        self.update_ladder();
        let Shim { has_paused, has_stepped_aside, has_data, .. } = self.shim;
        if let Some(warning) = self.coverage.warning().filter(|_| !has_paused && !has_stepped_aside) {
            cx.sink.note(warning);
        }
        if !(has_data || self.is_blind || has_paused || self.has_left()) {
            let text = "The heap shim saw no allocation. The program makes none through malloc or mmap, or did not load the shim.";
            match self.launched {
                Some(_) => cx.sink.warn(text.to_owned()),
                None => {
                    cx.sink.explain("The process allocated nothing while the heap shim was in it.".to_owned())
                }
            }
        }
    }
}
