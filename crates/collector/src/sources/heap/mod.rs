//! The first rung of `memory-consumption`: the heap shim, which a launched program loads.

mod coverage;
mod identity;
mod ledger;
mod peak_error;
mod program;
mod python;
mod rows;
mod shim;
mod stacks;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use anyhow::Result;
use farprof_shm::heap::{Sampling, VARIABLE};
use farprof_shm::{Backoff, Shared};
use farprof_wire::memory::ALLOC_BYTES;

use self::coverage::Coverage;
use self::shim::Shim;
use crate::memory::allocator::Blindness;
use crate::memory::{Blind, SharedLadder};
use crate::preloaded::{Waker, has_own_filter, libraries, serve_segment};
use crate::sink::Sink;
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};
use crate::subject::is_running;

pub struct Heap {
    shim: Shim,
    ladder: SharedLadder,
    coverage: Coverage,
    environment: Vec<(String, String)>,
    waker: Waker,
    backoff: Backoff,
    next_read: u64,
    launched: u32,
    /// Whether the shim is known to miss the launched program's allocator, or has stepped aside in it.
    is_blind: bool,
    has_given_up_launched: bool,
}

impl Heap {
    /// `None` where the shim cannot be loaded.
    pub fn start(ladder: &SharedLadder, blind: Option<&Blind>, setup: &mut Setup) -> Option<Self> {
        let launched = setup.subject.launched()?;
        if blind.is_some_and(|blind| matches!(blind.cause, Blindness::Foreign | Blindness::Sanitizer)) {
            return None;
        }
        let started = Self::open(ladder, launched, blind.is_some(), setup);
        let mut ladder = ladder.borrow_mut();
        if let Err(error) = &started {
            setup.sink.warn(format!("The heap shim could not be set up, so calls are not seen: {error:#}."));
            ladder.samples_faults_at_launch |= !ladder.is_blind;
            ladder.is_blind = true;
        }
        ladder.has_shim = started.is_ok();
        ladder.has_upper_rung = !ladder.is_blind;
        started.ok()
    }

    fn open(ladder: &SharedLadder, launched: u32, is_blind: bool, setup: &mut Setup) -> Result<Self> {
        let library = libraries::HEAP.install(setup.user)?;
        let waker = Waker::new()?;
        let own_waker = waker.clone();
        let listen = move |shared: &Shared| {
            loop {
                if shared.wait_for_bell(Duration::from_secs(60)) {
                    own_waker.wake();
                }
            }
        };
        let (shared, address) = serve_segment(setup.user, |shared| shared, listen)?;
        Ok(Self {
            shim: Shim::new(shared, setup.plan, is_blind, setup.sink),
            ladder: ladder.clone(),
            coverage: Coverage::default(),
            environment: vec![("LD_PRELOAD".to_owned(), library), (VARIABLE.to_str()?.to_owned(), address)],
            waker,
            backoff: Backoff::default(),
            next_read: u64::MAX,
            launched,
            is_blind,
            has_given_up_launched: false,
        })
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
            if self.is_blind && pid == self.launched {
                continue;
            }
            let cause = if has_own_filter(pid) {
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
        let description = match self.shim.sampling {
            _ if self.has_left() => "the heap shim, until it stepped aside: see the warnings".to_owned(),
            _ if self.is_blind && !self.shim.has_data => return None,
            Sampling::Exact => "the heap shim, exact: every call recorded".to_owned(),
            Sampling::Every(bytes) => {
                format!(
                    "the heap shim, sampling every {bytes} bytes on average, with exact totals of bytes and calls"
                )
            }
            Sampling::Adaptive if self.shim.has_sampled => {
                "the heap shim, sampling by bytes, with exact totals of bytes and calls".to_owned()
            }
            Sampling::Adaptive => "the heap shim, with few enough calls to record them all".to_owned(),
        };
        let sees_little = self.is_blind || self.has_given_up_launched || self.coverage.is_mostly_unseen();
        let rank = if sees_little { Rank::Partial } else { Rank::Main };
        let metric = self.shim.has_data.then(|| (rank, ALLOC_BYTES.to_owned()));
        Some(MethodPart { name: "heap-shim", description, metric })
    }

    fn environment(&self) -> Vec<(String, String)> {
        self.environment.clone()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.waker.as_fd()]
    }

    fn deadline(&self) -> u64 {
        // A lane that filled during the last read does not always wake the loop.
        if self.shim.shared.has_rung() || self.ladder.borrow().growth.is_some() { 0 } else { self.next_read }
    }

    fn ready(&mut self, is_readable: bool, cx: &mut Context) {
        if is_readable {
            self.waker.clear();
        }
        self.backoff.update(self.shim.shared.take_bell() || is_readable);
        let interval_start = self.ladder.borrow_mut().interval_start(cx.sink);
        self.shim.turn(interval_start, cx.sink);
        self.next_read = cx.sink.now() + self.backoff.interval(self.shim.shared).as_nanos() as u64;

        let has_readings = self.compare_growth();
        if self.shim.paused {
            return;
        }
        let mut pids = std::mem::take(&mut self.shim.given_up);
        self.has_given_up_launched |= pids.contains(&self.launched);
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
        self.shim.drain(cx.sink);
        self.compare_growth();
        self.shim.finish(cx.sink);
        self.update_ladder();
        let Shim { has_paused, has_stepped_aside, has_data, .. } = self.shim;
        if let Some(warning) = self.coverage.warning().filter(|_| !has_paused && !has_stepped_aside) {
            cx.sink.note(warning);
        }
        if !(has_data || self.is_blind || has_paused || self.has_left()) {
            let text = "The heap shim saw no allocation. The program makes none through malloc or mmap, or did not load the shim.";
            cx.sink.warn(text.to_owned());
        }
    }
}
