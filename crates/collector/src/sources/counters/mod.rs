//! `performance-snapshot`: counts, and takes no samples.

mod census;
mod figures;
mod groups;

use std::io;

use anyhow::{Result, ensure};
use farprof_sys::perf::Watch;
use farprof_sys::procfs;
use farprof_wire::collector::{Subject, Usage};
use farprof_wire::metrics::CPU_TIME;
use farprof_wire::{LabelsId, Metric, Process, Record, Thread, ThreadId, Unit};
use rustc_hash::FxHashMap;

use self::census::Census;
use self::figures::Evidence;
use self::groups::Counters;
use crate::unsampled::Unsampled;

use crate::MILLISECOND;
use crate::budget::overhead::Chore;
use crate::perf::catalog::{BASIC_HARDWARE as HARDWARE, Catalog, NO_PMU};
use crate::sink::Sink;
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};
use crate::subject::is_agent;

const SCAN_INTERVAL: u64 = 20 * MILLISECOND;

pub struct Counting {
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
    next_scan: u64,
    /// Each with how much of it is written.
    metrics: FxHashMap<&'static str, (Unsampled, u64)>,
    written_until: u64,
    thread: Option<ThreadId>,
}

impl Counting {
    pub fn start(setup: &mut Setup) -> Result<Self> {
        let Setup { plan, subject, paused, ref sink, ref perf, .. } = *setup;
        ensure!(plan.cpus.is_empty(), "performance-snapshot counts on all CPUs\nLeave out --cpu.");
        let (capabilities, enabled) = (perf.capabilities(), !paused);
        let sees_kernel = capabilities.as_ref().is_ok_and(|capabilities| capabilities.kernel);
        let (counters, no_hardware) = match capabilities.map(Catalog::of_this_machine) {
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
        let mut counting = Self {
            counters,
            census: Census::default(),
            no_hardware,
            sees_kernel,
            whole_system: *subject == Subject::System,
            main_process: None,
            reaped: None,
            since: enabled.then(|| sink.now()),
            elapsed_ns: 0,
            ever_paused: !enabled,
            next_scan: 0,
            metrics: FxHashMap::default(),
            written_until: 0,
            thread: None,
        };
        if let Some(pid) = subject.launched() {
            counting.main_process = Some((pid, format!("[pid {pid}]")));
            counting.census.add(pid);
            counting.watch(Watch::Thread(pid), None, true);
        } else if counting.whole_system {
            for cpu in procfs::online_cpus() {
                counting.watch(Watch::Everything, Some(cpu), false);
            }
        }
        counting.census.scan(sink.now(), counting.whole_system, false);
        Ok(counting)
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

    fn scan(&mut self, sink: &Sink) {
        let now = sink.now();
        self.census.scan(now, self.whole_system, self.since.is_some());
        if let Some((pid, name)) =
            self.main_process.as_mut().filter(|(pid, _)| self.thread.is_none() && !is_agent(*pid))
        {
            *name = procfs::thread_name(*pid, *pid).unwrap_or(std::mem::take(name));
        }
        if let Some(since) = &mut self.since {
            self.elapsed_ns += now - std::mem::replace(since, now);
        }
        // At random, so that scans do not keep step with the program.
        let mean = SCAN_INTERVAL.max(Chore::CENSUS.interval_after(sink.now() - now));
        self.next_scan = now + fastrand::u64(mean / 2..mean * 3 / 2);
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
    fn write_metrics(&mut self, sink: &mut Sink) {
        let hardware = HARDWARE
            .into_iter()
            .filter_map(|name| Some((name, self.counters.read(name, self.whole_system)?.ok()?)));
        let sums: Vec<_> =
            self.with_evidence(|evidence| evidence.sums()).into_iter().chain(hardware).collect();
        let (pid, name) = self.main_process.clone().unwrap_or((0, "[system]".to_owned()));
        let now = sink.now();
        let thread = *self.thread.get_or_insert_with(|| {
            let process = sink.add_process(Process { pid, name });
            sink.add_thread(Thread { process, tid: 0, name: "[any thread]".to_owned() })
        });
        let since = std::mem::replace(&mut self.written_until, now);
        for (name, sum) in sums {
            let (metric, written) = self.metrics.entry(name).or_insert_with(|| {
                let unit = if name == CPU_TIME { Unit::Nanoseconds } else { Unit::Count };
                (Unsampled::of(Metric::new(name, unit), sink), 0)
            });
            if let rise @ 1.. = (sum as u64).saturating_sub(*written) {
                metric.write(since..now, thread, LabelsId::default(), rise, sink);
                *written += rise;
            }
        }
    }
}

impl Source for Counting {
    fn method(&self) -> Option<MethodPart> {
        let description = match self.counters.has("cycles") && !self.sees_kernel {
            true => "counting only, with hardware events in user mode only",
            false => "counting only",
        };
        Some(MethodPart {
            name: "counting",
            description: description.to_owned(),
            metric: Some((Rank::Totals, CPU_TIME.to_owned())),
        })
    }

    fn attach(&mut self, pids: &[u32], _cx: &mut Context) -> Result<()> {
        self.main_process =
            self.main_process.take().or(pids.first().map(|pid| (*pid, format!("[pid {pid}]"))));
        // The others have inherited their counters.
        let new: Vec<u32> = pids.iter().copied().filter(|pid| !self.census.follows(*pid)).collect();
        for pid in new {
            self.census.add(pid);
            for tid in procfs::threads(pid) {
                self.watch(Watch::Thread(tid), None, false);
            }
        }
        Ok(())
    }

    fn deadline(&self) -> u64 {
        self.next_scan
    }

    fn ready(&mut self, _is_readable: bool, Context { sink, .. }: &mut Context) {
        if sink.now() >= self.next_scan {
            self.scan(sink);
        }
    }

    fn set_paused(&mut self, paused: bool, Context { sink, .. }: &mut Context) {
        self.counters.set_enabled(!paused);
        self.scan(sink);
        self.write_metrics(sink);
        self.since = (!paused).then(|| sink.now());
        self.ever_paused = true;
    }

    fn tick(&mut self, Context { sink, .. }: &mut Context) {
        self.write_metrics(sink);
    }

    fn finish(&mut self, end: End, Context { sink, .. }: &mut Context) {
        self.reaped = end.usage;
        self.counters.set_enabled(false);
        self.scan(sink);
        self.write_metrics(sink);
        for figure in self.with_evidence(|evidence| evidence.figures()) {
            sink.run_record(Record::Counter(figure));
        }
    }
}
