//! The `calls` metric of hotspots. A launched program is counted exactly, at patched function
//! entries. Where code cannot be patched, breakpoints count the named functions, and give lower
//! bounds for the hottest.

mod breakpoints;
mod hottest;
mod ledger;
mod names;
mod patched;
mod patcher;
mod traps;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};
use farprof_capture::{Moment, TaskEvent};
use farprof_elf::ProcessAddr;
use farprof_wire::collector::{Plan, Subject};

use self::breakpoints::Breakpoints;
use self::hottest::Hottest;
use self::ledger::Ledger;
use self::names::Names;
use self::patched::Patched;
use self::traps::Traps;
use super::MILLISECOND;
use super::recording::Recording;
use crate::obstacles;

const EVERYWHERE: Range<ProcessAddr> = ProcessAddr(0)..ProcessAddr(u64::MAX);
/// How often breakpoints' costs and the patcher's progress are looked at, while they matter.
const POLL_INTERVAL: u64 = 10 * MILLISECOND;

pub struct Calls {
    ledger: Ledger,
    /// `None` on attach, and where ptrace is refused.
    patched: Option<Patched>,
    traps: Traps,
    hottest: Option<Hottest>,
    paused: bool,
    next_poll: u64,
}

/// Whether the plan asks for any call counts.
pub fn are_wanted(plan: &Plan) -> bool {
    counts_all(plan) || plan.knobs.contains_key("count-functions")
}

fn counts_all(plan: &Plan) -> bool {
    plan.knobs.get("call-counts").is_some_and(|value| value == "true")
}

impl Calls {
    pub fn start(plan: &Plan, subject: &Subject, recording: &mut Recording) -> Result<Self> {
        ensure!(
            *subject != Subject::System && plan.cpus.is_empty(),
            "calls are counted by process, on all CPUs\nName a program, --pid or --process, without --system or --cpu."
        );
        ensure!(
            plan.intrusive || matches!(subject, Subject::Launched { .. }),
            "counting calls traps the threads of the process, which may be serving traffic\nAdd --intrusive to allow it."
        );
        let names = Arc::new(Names::of(plan));
        let mut patched = None;
        if let Subject::Launched { pid } = *subject {
            match Patched::start(pid, names.clone(), counts_all(plan), plan.start_paused) {
                Ok(started) => patched = Some(started),
                Err(error) => recording.explain(format!(
                    "Calls were counted with breakpoints, as lower bounds: patching needs ptrace, which was refused ({error})."
                )),
            }
        }
        let breakpoints = Breakpoints::measure();
        if patched.is_none() {
            let slots = breakpoints.map_or(0, |breakpoints| breakpoints.slots);
            ensure!(
                names.len() <= slots || obstacles::holds(&obstacles::rights(), "CAP_SYS_ADMIN"),
                "cannot count {} functions: the target has {slots} hardware breakpoints, and uprobes need root\n\
                 Name fewer, or add --sudo.",
                names.len()
            );
            if counts_all(plan) && breakpoints.is_none() {
                recording.warn(
                    "The hottest functions' calls were not counted: the target has no working hardware breakpoints. \
                     Name them with -k count-functions=a,b, and add --sudo, to count them with uprobes."
                        .into(),
                );
            }
        }
        Ok(Self {
            ledger: Ledger::new(names.clone(), recording),
            patched,
            traps: Traps::new(names, breakpoints, plan.start_paused),
            hottest: breakpoints.filter(|_| counts_all(plan)).map(Hottest::new),
            paused: plan.start_paused,
            next_poll: 0,
        })
    }

    /// Call it once the processes' mappings are known.
    pub fn attach(&mut self, pids: &[u32], recording: &mut Recording) {
        for pid in pids {
            self.traps.arm(*pid, EVERYWHERE, false, &mut self.ledger, recording);
        }
    }

    /// Takes a CPU sample of user code.
    pub fn sample(&mut self, at: Moment, address: ProcessAddr, cpu_ns: u64, recording: &Recording) {
        let Some(space) = recording.capture.tasks.space(at.pid).filter(|_| !self.paused) else { return };
        if space.is_trampoline(address) {
            self.ledger.cost_ns += cpu_ns;
        } else if let Some(hottest) = &mut self.hottest
            && self.patched.as_ref().is_none_or(|patched| patched.has_passed_over(at.pid))
        {
            hottest.sample(at, address, cpu_ns, space, |frame| self.traps.counts(frame));
        }
    }

    /// Call it after the recording has applied the event.
    pub fn take(&mut self, event: &TaskEvent, recording: &mut Recording) {
        self.traps.take(event, &mut self.ledger, recording);
        if let Some(hottest) = &mut self.hottest {
            hottest.take(event, &mut self.ledger, recording);
        }
        match (&mut self.patched, *event) {
            (Some(patched), _) => patched.take(event, &mut self.ledger, recording),
            (None, TaskEvent::Map { pid, mapped }) => {
                self.traps.arm(pid, range_of(&mapped), !self.paused, &mut self.ledger, recording);
            }
            _ => {}
        }
    }

    /// When [`Self::ready`] is due. It has no descriptors to wait on.
    pub fn deadline(&self) -> u64 {
        let polls = self.patched.as_ref().is_some_and(Patched::needs_polling)
            || self.hottest.as_ref().is_some_and(Hottest::needs_polling);
        if polls { self.next_poll } else { u64::MAX }
    }

    /// Between two calls, all task events up to the first of them must have been taken.
    pub fn ready(&mut self, recording: &mut Recording) {
        let now = recording.now();
        if now < self.next_poll {
            return;
        }
        self.next_poll = now + POLL_INTERVAL;
        if let Some(patched) = &mut self.patched {
            for code in patched.poll(&mut self.ledger, recording) {
                let is_late = code.held.is_none() && !self.paused;
                self.traps.arm(code.pid, code.range, is_late, &mut self.ledger, recording);
            }
        }
        if let Some(hottest) = &mut self.hottest {
            hottest.limit_cost(now, &mut self.ledger);
        }
    }

    pub fn set_paused(&mut self, paused: bool, recording: &mut Recording) {
        self.paused = paused;
        self.traps.set_paused(paused);
        if let Some(patched) = &mut self.patched {
            patched.set_paused(paused, &mut self.ledger, recording);
        }
        if let Some(hottest) = &mut self.hottest {
            hottest.stop(|_| true, &mut self.ledger, recording);
        }
    }

    pub fn tick(&mut self, recording: &mut Recording) {
        self.traps.write(&mut self.ledger, recording);
        if let Some(patched) = &mut self.patched {
            patched.write(&mut self.ledger, recording);
        }
        if let Some(hottest) = &mut self.hottest {
            hottest.tick(&mut self.ledger, recording);
        }
    }

    pub fn finish(&mut self, recording: &mut Recording) {
        self.set_paused(true, recording);
        self.traps.finish(&mut self.ledger, recording);
        if let Some(patched) = self.patched.take() {
            patched.finish(&mut self.ledger, recording);
        }
        self.ledger.finish(recording);
    }
}

fn range_of(mapped: &farprof_capture::MappedFile) -> Range<ProcessAddr> {
    mapped.start..ProcessAddr(mapped.start.0.saturating_add(mapped.length))
}
