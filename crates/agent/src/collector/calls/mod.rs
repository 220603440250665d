//! The `calls` metric of hotspots: estimated for the hottest functions, and exact for named ones.

mod callers;
mod choice;
mod entry;
mod estimate;
mod functions;
mod hold;
mod lines;
mod named;
mod rest;
mod rotation;
mod site;
mod window;

use anyhow::{Result, ensure};
use farprof_capture::{Moment, TaskEvent};
use farprof_elf::ProcessAddr;
use farprof_sys::ptrace::{Progress, Stopped};
use farprof_wire::collector::{Plan, Subject};
use farprof_wire::{Frame, Metric, Role, Sample, Series, SeriesId, StackEnd, UNKNOWN_CPU, Unit};

use self::estimate::Figures;
use self::hold::Hold;
use self::named::Named;
use self::rotation::Rotation;
use self::window::Breakpoints;
use super::MILLISECOND;
use super::events::pmu::Pmus;
use super::recording::Recording;
use crate::obstacles;

/// Samples are looked at this often, so that a function is watched soon after it turns hot.
const SAMPLE_INTERVAL: u64 = 10 * MILLISECOND;

/// Where counts go.
struct Ledger {
    series: SeriesId,
    /// What breakpoints have cost the subject.
    trapped_ns: f64,
}

impl Ledger {
    fn write(&self, pid: u32, frame: Frame, figures: Figures, recording: &mut Recording) {
        let values = [figures.calls, figures.variance.ceil() as u64, figures.is_lower_bound.into()];
        if figures.calls > 0 || figures.is_lower_bound {
            let (time, thread) = (recording.now(), recording.any_thread(pid));
            let writer = &mut recording.capture.writer;
            let stack = writer.stack(StackEnd::Entry, &[frame]);
            writer.sample(
                self.series,
                Sample { time, thread, cpu: UNKNOWN_CPU, stack, ..Sample::default() },
                &values,
            );
        }
    }
}

pub struct Calls {
    ledger: Ledger,
    rotation: Option<Rotation>,
    named: Named,
    hold: Option<Hold>,
    paused: bool,
}

/// Whether the plan asks for any call counts.
pub fn are_wanted(plan: &Plan) -> bool {
    rotates(plan) || plan.knobs.contains_key("count-functions")
}

fn rotates(plan: &Plan) -> bool {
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
        let names = plan
            .knobs
            .get("count-functions")
            .map_or_else(Vec::new, |list| farprof_spelling::split_list(list));
        let breakpoints = Breakpoints::measure();
        let slots = breakpoints.map_or(0, |breakpoints| breakpoints.slots);
        ensure!(
            names.len() <= slots || obstacles::holds(&obstacles::rights(), "CAP_SYS_ADMIN"),
            "cannot count {} functions: the target has {slots} hardware breakpoints, and uprobes need root\n\
             Name fewer, or add --sudo.",
            names.len()
        );
        if rotates(plan) && breakpoints.is_none() {
            recording.warn(
                "The hottest functions' calls were not counted: the target has no working hardware breakpoints. \
                 Name them with -k count-functions=a,b, and add --sudo, to count them with uprobes."
                    .into(),
            );
        }
        let calls = Metric { role: Role::Sparse, ..Metric::new("calls", Unit::Count) };
        let metrics = vec![calls.clone(), calls.variance(), calls.floor()];
        let series =
            recording.capture.writer.add_series(Series { name: "calls".to_owned(), metrics, spans: false });
        let has_one_kind_of_core = Pmus::of_this_machine().cores().len() == 1;
        Ok(Self {
            ledger: Ledger { series, trapped_ns: 0.0 },
            rotation: breakpoints
                .filter(|_| rotates(plan))
                .map(|found| Rotation::new(found, has_one_kind_of_core)),
            named: Named::new(&names, &plan.naming, breakpoints, plan.start_paused),
            // Where it cannot be held, its counts are marked as lower bounds.
            hold: match *subject {
                Subject::Launched { pid } if !names.is_empty() => Hold::start(pid).ok(),
                _ => None,
            },
            paused: plan.start_paused,
        })
    }

    /// Call it once the processes' mappings are known.
    pub fn attach(&mut self, pids: &[u32], recording: &mut Recording) {
        pids.iter()
            .for_each(|pid| self.named.arm(*pid, ProcessAddr(0)..ProcessAddr(u64::MAX), false, recording));
    }

    /// Call it just after the sample's stack has been unwound.
    pub fn sample(&mut self, at: Moment, cpu_ns: u64, recording: &Recording) {
        if let Some(rotation) = self.rotation.as_mut().filter(|_| !self.paused) {
            rotation.sample(at, cpu_ns, |frame| self.named.counts(frame), recording);
        }
    }

    /// `tid` is the thread that the event came from.
    pub fn take(&mut self, event: &TaskEvent, tid: u32, recording: &mut Recording) {
        let is_held = self.hold.as_ref().is_some_and(|hold| hold.pid == tid);
        self.named.take(event, is_held, &mut self.ledger, recording);
        let ended = match *event {
            TaskEvent::Name { pid, exec: true, .. } => Some(pid),
            TaskEvent::Exit { pid, .. } => Some(pid).filter(|pid| !recording.capture.tasks.is_alive(*pid)),
            _ => None,
        };
        if let Some((rotation, pid)) = self.rotation.as_mut().zip(ended) {
            rotation.end_process(pid, &mut self.ledger, recording);
        }
    }

    /// When [`Self::turn`] is due.
    pub fn next_turn(&self, now: u64) -> u64 {
        let rotation = self.rotation.as_ref().filter(|_| !self.paused);
        let rotating = rotation.map(|rotation| rotation.next_turn().min(now + SAMPLE_INTERVAL));
        let holding =
            self.hold.as_ref().map(|hold| if hold.is_over(now) { now + SAMPLE_INTERVAL } else { now });
        rotating.into_iter().chain(holding).min().unwrap_or(u64::MAX)
    }

    /// Gives the launched program's stop, if it is held in one. Take in the records that lead up
    /// to it, then [`Self::resume`] it.
    pub fn turn(&mut self, recording: &mut Recording) -> Option<Stopped> {
        if let Some(rotation) = &mut self.rotation {
            rotation.turn(|pid| self.named.breakpoints_in(pid), &mut self.ledger, recording);
        }
        match self.hold.as_ref()?.wait(recording.now()) {
            Progress::Stopped(stopped) => return Some(stopped),
            Progress::Waiting => {}
            Progress::Gone => self.hold = None,
        }
        None
    }

    pub fn resume(&mut self, stopped: Stopped, recording: &Recording) {
        let is_needed = !self.named.has_found_all();
        self.hold.take_if(|hold| !(is_needed && hold.resume(stopped, recording.now())));
    }

    pub fn set_paused(&mut self, paused: bool, recording: &mut Recording) {
        self.paused = paused;
        self.named.set_paused(paused);
        self.rotation.iter_mut().for_each(|rotation| rotation.stop(&mut self.ledger, recording));
    }

    pub fn tick(&mut self, recording: &mut Recording) {
        self.named.write(&mut self.ledger, recording);
        self.rotation.iter_mut().for_each(|rotation| rotation.tick(&self.ledger, recording));
    }

    pub fn finish(&mut self, recording: &mut Recording) {
        self.set_paused(true, recording);
        self.rotation.iter_mut().for_each(|rotation| rotation.finish(&self.ledger, recording));
        self.named.finish(&mut self.ledger, recording);
        if let cost @ 1.. = self.ledger.trapped_ns as u64 / MILLISECOND {
            recording.explain(format!(
                "Counting calls took about {cost} ms of the CPU time, in the counted functions or their callers."
            ));
        }
    }
}
