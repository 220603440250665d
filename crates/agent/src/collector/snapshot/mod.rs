//! `performance-snapshot`: counts, and takes no samples.

mod census;
mod counters;
mod figures;

use std::io;
use std::os::fd::BorrowedFd;

use anyhow::{Result, ensure};
use farprof_sys::perf::Watch;
use farprof_sys::procfs;
use farprof_wire::collector::{Plan, Subject, Usage};
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::{LabelsId, Method, Metric, Process, Record, Thread, ThreadId, Unit};
use rustc_hash::FxHashMap;

use self::census::Census;
use self::counters::Counters;
use self::figures::Evidence;
use super::accounts::Unsampled;
use super::events::catalog::{BASIC_HARDWARE as HARDWARE, Catalog, NO_PMU};
use super::feed::Abilities;
use super::recording::Recording;
use super::subject::is_agent;
use super::{MILLISECOND, Sampler, wait_readable};

const LOOK_INTERVAL: u64 = 20 * MILLISECOND;
/// Looking at /proc takes at most this fraction of a CPU.
const TIME_SHARE: u64 = 100;

pub struct Snapshot {
    counters: Counters,
    census: Census,
    no_hardware: Option<String>,
    sees_kernel: bool,
    whole_system: bool,
    /// With its latest name.
    main_process: Option<(u32, String)>,
    reaped: Option<Usage>,
    /// When counting last began. `None` while it is paused.
    since: Option<u64>,
    elapsed_ns: u64,
    ever_paused: bool,
    next_look: u64,
    /// Each with how much of it is written.
    metrics: FxHashMap<&'static str, (Unsampled, u64)>,
    written_until: u64,
    thread: Option<ThreadId>,
}

impl Snapshot {
    pub fn start(plan: &Plan, subject: &Subject, recording: &mut Recording) -> Result<Self> {
        ensure!(plan.cpus.is_empty(), "performance-snapshot counts on all CPUs\nLeave out --cpu.");
        let (abilities, enabled) = (Abilities::probe(), !plan.start_paused);
        let sees_kernel = abilities.as_ref().is_ok_and(|abilities| abilities.kernel);
        let (counters, no_hardware) = match abilities.map(Catalog::of_this_machine) {
            Ok(catalog) => {
                // Switches happen in the kernel, so without it their count would be zero.
                let software = ["task-clock", "page-faults"]
                    .into_iter()
                    .chain(sees_kernel.then_some("context-switches"));
                let counters =
                    Counters::choose(&software.chain(HARDWARE).collect::<Vec<_>>(), &catalog, enabled);
                (counters, catalog.pmus.cores().is_empty().then(|| NO_PMU.to_owned()))
            }
            Err(refused) => (Counters::default(), Some(refused.to_string().replace('\n', ". "))),
        };
        let mut snapshot = Self {
            counters,
            census: Census::default(),
            no_hardware,
            sees_kernel,
            whole_system: *subject == Subject::System,
            main_process: None,
            reaped: None,
            since: enabled.then(|| recording.now()),
            elapsed_ns: 0,
            ever_paused: !enabled,
            next_look: 0,
            metrics: FxHashMap::default(),
            written_until: 0,
            thread: None,
        };
        if let Subject::Launched { pid } = *subject {
            snapshot.main_process = Some((pid, format!("[pid {pid}]")));
            snapshot.census.add(pid);
            snapshot.watch(Watch::Thread(pid), None, true);
        } else if snapshot.whole_system {
            procfs::online_cpus()
                .into_iter()
                .for_each(|cpu| snapshot.watch(Watch::Everything, Some(cpu), false));
        }
        snapshot.census.look(recording.now(), snapshot.whole_system, false);
        Ok(snapshot)
    }

    fn watch(&mut self, watch: Watch, cpu: Option<u32>, at_exec: bool) {
        match self.counters.watch(watch, cpu, self.since.is_some(), at_exec) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                self.counters.give_up("this user may not count the subject's events: add --sudo")
            }
            Err(error) if error.raw_os_error() != Some(libc::ESRCH) => {
                self.counters.give_up(&format!("events could not be opened on every thread: {error}"))
            }
            _ => {}
        }
    }

    fn look(&mut self, recording: &Recording) {
        let now = recording.now();
        self.census.look(now, self.whole_system, self.since.is_some());
        if let Some((pid, name)) =
            self.main_process.as_mut().filter(|(pid, _)| self.thread.is_none() && !is_agent(*pid))
        {
            *name = procfs::thread_name(*pid, *pid).unwrap_or(std::mem::take(name));
        }
        if let Some(since) = &mut self.since {
            self.elapsed_ns += now - std::mem::replace(since, now);
        }
        // At random, so that looks do not keep step with the program.
        let mean = LOOK_INTERVAL.max(TIME_SHARE * (recording.now() - now));
        self.next_look = now + fastrand::u64(mean / 2..mean * 3 / 2);
    }

    fn with_evidence<T>(&self, use_it: impl FnOnce(Evidence) -> T) -> T {
        use_it(Evidence {
            elapsed_ns: self.elapsed_ns,
            cpus: procfs::online_cpus().len(),
            whole_system: self.whole_system,
            reaped: self.reaped.filter(|_| !self.ever_paused),
            census: &self.census.totals,
            count: &|name| self.counters.read(name, self.whole_system),
            no_hardware: self.no_hardware.as_deref(),
        })
    }

    /// The counts are also metrics, with no stacks, so that timelines and `diff` have them.
    fn write_metrics(&mut self, recording: &mut Recording) {
        let hardware = HARDWARE
            .into_iter()
            .filter_map(|name| Some((name, self.counters.read(name, self.whole_system)?.ok()?)));
        let sums: Vec<_> =
            self.with_evidence(|evidence| evidence.sums()).into_iter().chain(hardware).collect();
        let (pid, name) = self.main_process.clone().unwrap_or((0, "[system]".to_owned()));
        let (now, writer) = (recording.now(), &mut recording.capture.writer);
        let thread = *self.thread.get_or_insert_with(|| {
            let process = writer.add_process(Process { pid, name });
            writer.add_thread(Thread { process, tid: 0, name: "[any thread]".to_owned() })
        });
        let since = std::mem::replace(&mut self.written_until, now);
        for (name, sum) in sums {
            let (metric, written) = self.metrics.entry(name).or_insert_with(|| {
                let unit = if name == CPU_TIME { Unit::Nanoseconds } else { Unit::Count };
                (Unsampled::of(Metric::new(name, unit), recording), 0)
            });
            if let rise @ 1.. = (sum as u64).saturating_sub(*written) {
                metric.write(since..now, thread, LabelsId::default(), rise, &mut recording.capture.writer);
                *written += rise;
            }
        }
    }
}

impl Sampler for Snapshot {
    fn method(&self) -> Method {
        let description = match self.counters.has("cycles") && !self.sees_kernel {
            true => "counting only, with hardware events in user mode only",
            false => "counting only",
        };
        Method {
            name: "counting".to_owned(),
            description: description.to_owned(),
            default_metric: CPU_TIME.to_owned(),
        }
    }

    fn attach(&mut self, pids: &[u32], _: &mut Recording) -> Result<()> {
        self.main_process =
            self.main_process.take().or(pids.first().map(|pid| (*pid, format!("[pid {pid}]"))));
        // The others have inherited their counters.
        let new: Vec<u32> = pids.iter().copied().filter(|pid| !self.census.follows(*pid)).collect();
        for pid in new {
            self.census.add(pid);
            procfs::threads(pid).into_iter().for_each(|tid| self.watch(Watch::Thread(tid), None, false));
        }
        Ok(())
    }

    fn turn(&mut self, recording: &mut Recording, control: BorrowedFd, deadline: u64) -> Result<bool> {
        let [has_message] =
            wait_readable([control], deadline.min(self.next_look).saturating_sub(recording.now()))?;
        if recording.now() >= self.next_look {
            self.look(recording);
        }
        Ok(has_message)
    }

    fn set_paused(&mut self, paused: bool, recording: &mut Recording) {
        self.counters.set_enabled(!paused);
        self.look(recording);
        self.write_metrics(recording);
        self.since = (!paused).then(|| recording.now());
        self.ever_paused = true;
    }

    fn tick(&mut self, recording: &mut Recording) {
        self.write_metrics(recording);
    }

    fn reaped(&mut self, usage: Usage) {
        self.reaped = Some(usage);
    }

    fn finish(&mut self, recording: &mut Recording, _: Option<u64>) {
        self.counters.set_enabled(false);
        self.look(recording);
        self.write_metrics(recording);
        for figure in self.with_evidence(|evidence| evidence.figures()) {
            recording.run_record(Record::Counter(figure));
        }
    }
}
