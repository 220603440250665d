//! The memory-consumption analysis: picks from the ladder of methods, and says what they saw.
//!
//! A launched program gets the heap shim. Where that cannot work, uprobes count the allocator's
//! calls and page faults show who touches memory. Resident size is always read: a process whose
//! growth the shim does not explain gets its page faults sampled from then on.

mod allocator;
mod faults;
mod identity;
mod labels;
mod ledger;
mod peak_error;
mod probes;
mod program;
mod python;
mod resident;
mod rows;
mod shim;
mod stacks;

use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use farprof_lanes::heap::Sampling;
use farprof_sys::procfs;
use farprof_wire::collector::{LoginUser, Plan, Subject};
use farprof_wire::memory as names;
use farprof_wire::{Method, Note, Record};

use self::allocator::{Allocator, Blindness};
use self::faults::Faults;
use self::probes::Probes;
use self::resident::{Resident, Unexplained};
use self::shim::Shim;
use super::feed::Abilities;
use super::recording::Recording;
use super::subject::is_running;
use super::{MILLISECOND, SECOND, Sampler, wait_readable};

/// Figures are added up over intervals of a thirtieth of the run so far, within these bounds.
const INTERVAL: std::ops::RangeInclusive<u64> = 10 * MILLISECOND..=SECOND;
/// How long to sleep when there is more than one thing to wait for.
const NAP: u64 = 10 * MILLISECOND;
const SHORT_NAP: u64 = MILLISECOND;

pub struct Memory {
    /// Its `start_paused` follows each pause.
    plan: Plan,
    shim: Option<Shim>,
    probes: Option<Probes>,
    faults: Option<Faults>,
    resident: Resident,
    /// The launched process, if the shim is known to miss its allocator.
    blind_pid: Option<u32>,
    launched_pid: Option<u32>,
    /// Whether the shim has stepped aside in the launched process.
    has_given_up_launched: bool,
    interval_start: u64,
    stated: Option<Method>,
}

fn sampling(plan: &Plan) -> Sampling {
    match plan.knobs.get("sample-bytes").and_then(|bytes| bytes.parse::<u32>().ok()) {
        Some(bytes) => Sampling::Every(bytes.max(2).into()),
        None if plan.knobs.get("exact").is_some_and(|value| value == "true") => Sampling::Exact,
        None => Sampling::Adaptive,
    }
}

impl Memory {
    pub fn start(plan: &Plan, subject: &Subject, user: LoginUser, recording: &mut Recording) -> Result<Self> {
        let (shim, probes, faults, resident, blind_pid, interval_start, stated) = Default::default();
        let mut memory = Self {
            plan: plan.clone(),
            shim,
            probes,
            faults,
            resident,
            blind_pid,
            launched_pid: None,
            has_given_up_launched: false,
            interval_start,
            stated,
        };
        match *subject {
            Subject::Launched { pid } => memory.launch(pid, user, recording),
            Subject::System => {
                memory.faults = Some(Faults::open(Abilities::probe()?, plan, subject, recording)?);
                procfs::pids().into_iter().for_each(|pid| memory.resident.attach(pid));
            }
            _ => {}
        }
        if !matches!(subject, Subject::Launched { .. }) {
            let probing = if plan.intrusive {
                ""
            } else {
                " With --intrusive and --sudo, probes count the allocator's calls."
            };
            recording.warn(format!(
                "The heap shim cannot join a process that already runs, so frees, leaks and older blocks are not \
                 seen: launch the program under farprof for those.{probing}"
            ));
        }
        Ok(memory)
    }

    fn launch(&mut self, pid: u32, user: LoginUser, recording: &mut Recording) {
        self.resident.launch(pid);
        self.launched_pid = Some(pid);
        let path = Path::new(OsStr::from_bytes(&self.plan.program));
        let name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (blindness, allocator) = Blindness::of(path, user.uid).unzip();
        if !matches!(blindness, Some(Blindness::Foreign | Blindness::Sanitizer)) {
            match Shim::start(&self.plan, sampling(&self.plan), blindness.is_some(), user, recording) {
                Ok(shim) => self.shim = Some(shim),
                Err(error) => recording
                    .warn(format!("The heap shim could not be set up, so calls are not seen: {error:#}.")),
            }
        }
        blindness.iter().for_each(|blindness| recording.warn(blindness.explain(&name)));
        self.blind_pid = (blindness.is_some() || self.shim.is_none()).then_some(pid);
        // An exec that raises rights removes the events, so that case waits for its growth.
        if self.is_blind() && !matches!(blindness, Some(Blindness::SetId)) {
            self.sample_faults(&Subject::Launched { pid }, &[], recording);
            allocator.flatten().into_iter().for_each(|allocator| self.probe(pid, allocator, true, recording));
        }
    }

    fn sample_faults(&mut self, subject: &Subject, pids: &[u32], recording: &mut Recording) {
        let mut attempt = || -> Result<()> {
            let faults = match &mut self.faults {
                Some(faults) => faults,
                None => {
                    self.faults.insert(Faults::open(Abilities::probe()?, &self.plan, subject, recording)?)
                }
            };
            faults.feed.attach(pids, recording)
        };
        if let Err(error) = attempt() {
            recording.warn(format!(
                "Page faults could not be sampled: {}",
                format!("{error:#}").replace('\n', ". ")
            ));
        }
    }

    /// Probes take their mappings from the feed of page faults.
    fn probe(&mut self, pid: u32, allocator: Allocator, launched: bool, recording: &mut Recording) {
        let Some(faults) = &self.faults else { return };
        let probes =
            self.probes.get_or_insert_with(|| Probes::new(&faults.abilities, recording.ring_budget.clone()));
        if let Err(error) = probes.add(pid, allocator, launched, recording.now()) {
            let text = match error.kind() {
                std::io::ErrorKind::PermissionDenied => {
                    "Add --sudo to count the allocator's calls with uprobes.".to_owned()
                }
                _ => format!("The allocator's calls could not be counted with uprobes: {error}."),
            };
            recording.note(Note { limits_trust: false, text });
        }
    }

    /// Resident size is read first, so that the shim has reported all that it could include.
    fn check_resident(&mut self, recording: &mut Recording) {
        self.resident.read(self.interval_start, recording);
        let Some(shim) = &mut self.shim else { return };
        shim.drain(recording);
        self.resident.compare(&shim.seen());
        if !self.plan.start_paused {
            // What was allocated during a pause is resident too.
            let mut pids = if shim.has_paused { Vec::new() } else { self.resident.newly_unexplained() };
            for (pid, name) in self.resident.newly_without_shim() {
                if self.blind_pid != Some(pid) {
                    let cause = match resident::has_own_filter(pid) {
                        true => {
                            " It started under a seccomp filter, which could forbid the shim's system calls."
                        }
                        false if shim.has_kept_out() => "",
                        false => {
                            " It is static, or was started as another user or with a cleared environment."
                        }
                    };
                    recording.warn(format!(
                        "{name} runs without the heap shim, so its calls are not seen.{cause}"
                    ));
                    pids.extend((!pids.contains(&pid)).then_some(pid));
                }
            }
            pids.append(&mut shim.given_up);
            pids.sort_unstable();
            pids.dedup();
            pids.retain(|pid| is_running(*pid) && !recording.capture.tasks.is_alive(*pid));
            if !pids.is_empty() {
                self.sample_faults(&Subject::Pids(Vec::new()), &pids, recording);
            }
        }
    }

    /// The metric of the best rung that has data on most of the memory.
    fn default_metric(&self) -> &'static str {
        let shim_has_data = self.shim.as_ref().is_some_and(|shim| shim.has_data);
        let has_faults = self.faults.as_ref().is_some_and(|faults| faults.samples.series.is_some());
        let is_mostly_unseen = |case: Unexplained| case.seen.heap + case.seen.mapped < case.growth / 4;
        let shim_sees_little = self.is_blind()
            || self.has_given_up_launched
            || self.resident.worst().is_some_and(is_mostly_unseen);
        match () {
            _ if shim_has_data && !(shim_sees_little && has_faults) => names::ALLOC_BYTES,
            // Probes see only their windows, and can miss most of the memory.
            _ if has_faults => faults::METRIC,
            _ if self.probes.as_ref().is_some_and(|probes| probes.hits > 0) => names::ALLOC_BYTES,
            _ => resident::METRIC,
        }
    }

    fn is_blind(&self) -> bool {
        self.blind_pid.is_some() || self.shim.is_none()
    }

    fn write_what_is_due(&mut self, is_last: bool, recording: &mut Recording) {
        // A program with the shim may only be slow to start allocating.
        if self.default_metric() == resident::METRIC && (is_last || self.is_blind())
            || self.resident.has_samples()
        {
            self.resident.write_peaks(recording);
        }
        let method = self.method();
        if self.stated.as_ref() != Some(&method) {
            recording.run_record(Record::Method(self.stated.insert(method).clone()));
        }
    }
}

fn mebibytes(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20))
}

fn explain(Unexplained { name, growth, seen }: Unexplained) -> String {
    let cause = if seen.heap + seen.mapped >= growth / 2 && seen.mapped >= growth / 8 {
        format!(
            "It mapped {} for itself (--filter kind=mmap): if an allocator of its own divides that up, those blocks are not seen.",
            mebibytes(seen.mapped)
        )
    } else {
        "The rest is not seen: it may be a built-in allocator, static data, stacks or fragmentation."
            .to_owned()
    };
    format!(
        "The resident size of {name} grew by {}, but the heap that was seen explains only {}. {cause}",
        mebibytes(growth),
        mebibytes(seen.heap)
    )
}

impl Sampler for Memory {
    fn method(&self) -> Method {
        let mut rungs = Vec::new();
        if self.shim.as_ref().is_some_and(|shim| shim.has_stepped_aside || shim.has_kept_out()) {
            let how = "the heap shim, until it stepped aside: see the warnings";
            rungs.push(("heap-shim", how.to_owned()));
        } else if let Some(shim) = self.shim.as_ref().filter(|shim| shim.has_data || !self.is_blind()) {
            rungs.push(match shim.sampling {
                Sampling::Exact => ("heap-shim", "the heap shim, exact: every call recorded".to_owned()),
                Sampling::Every(bytes) => ("heap-shim", format!("the heap shim, sampling every {bytes} bytes on average, with exact totals of bytes and calls")),
                Sampling::Adaptive if shim.has_sampled => ("heap-shim", "the heap shim, sampling by bytes, with exact totals of bytes and calls".to_owned()),
                Sampling::Adaptive => ("heap-shim", "the heap shim, with few enough calls to record them all".to_owned()),
            });
        }
        if self.probes.as_ref().is_some_and(Probes::is_in_use) {
            rungs.push(("uprobes", "uprobes on the allocator, in windows (calls, but no frees)".to_owned()));
        }
        if self.faults.is_some() {
            rungs.push((
                "page-faults",
                "page faults by stack (first touches, but no frees or reuse)".to_owned(),
            ));
        }
        rungs.push((
            "resident-size",
            if rungs.is_empty() { "resident size over time (no stacks)" } else { "resident size" }.to_owned(),
        ));
        let descriptions: Vec<&str> = rungs.iter().map(|rung| rung.1.as_str()).collect();
        Method {
            name: rungs[0].0.to_owned(),
            description: descriptions.join("; "),
            default_metric: self.default_metric().to_owned(),
        }
    }

    fn environment(&self) -> Vec<(String, String)> {
        self.shim.as_ref().map(|shim| shim.environment.clone()).unwrap_or_default()
    }

    fn attach(&mut self, pids: &[u32], recording: &mut Recording) -> Result<()> {
        if pids.is_empty() {
            return Ok(());
        }
        pids.iter().for_each(|pid| self.resident.attach(*pid));
        self.sample_faults(&Subject::Pids(Vec::new()), pids, recording);
        for &pid in pids.iter().filter(|_| self.plan.intrusive).collect::<Vec<_>>() {
            match Allocator::of_process(pid) {
                Some(allocator) => self.probe(pid, allocator, false, recording),
                None => recording.note(Note {
                    limits_trust: false,
                    text:
                        "No allocator was found to probe. That takes --sudo, and symbols if it is built in."
                            .to_owned(),
                }),
            }
        }
        Ok(())
    }

    fn turn(&mut self, recording: &mut Recording, control: BorrowedFd, deadline: u64) -> Result<bool> {
        let now = recording.now();
        let interval = (now / 30).clamp(*INTERVAL.start(), *INTERVAL.end());
        // While the link is behind, new calls add to the rows that there are.
        if now >= self.interval_start + interval && !recording.is_congested() {
            self.interval_start = now;
        }
        let mut deadline = deadline.min(self.resident.next_read);
        if let Some(probes) = &mut self.probes {
            probes.note_hits();
            deadline = deadline.min(now + if probes.is_open() { SHORT_NAP } else { NAP });
        }
        if let Some(shim) = &mut self.shim {
            shim.wait(deadline.saturating_sub(now).min(if self.faults.is_some() { SHORT_NAP } else { NAP }));
            shim.turn(self.interval_start, recording);
            if !shim.given_up.is_empty() && !self.plan.start_paused {
                self.has_given_up_launched |=
                    self.launched_pid.is_some_and(|pid| shim.given_up.contains(&pid));
                self.resident.next_read = now;
            }
            deadline = now;
        }
        let has_message = match &mut self.faults {
            Some(faults) => faults.turn(recording, control, deadline)?,
            None => wait_readable([control], deadline.saturating_sub(now))?[0],
        };
        self.probes.iter_mut().for_each(|probes| probes.turn(self.plan.start_paused, recording));
        if recording.now() >= self.resident.next_read {
            self.check_resident(recording);
        }
        Ok(has_message)
    }

    fn set_paused(&mut self, paused: bool, recording: &mut Recording) {
        self.plan.start_paused = paused;
        self.shim.iter_mut().for_each(|shim| shim.set_paused(paused, recording));
        self.faults.iter_mut().for_each(|faults| faults.feed.set_paused(paused));
    }

    fn tick(&mut self, recording: &mut Recording) {
        if let Some(shim) = &mut self.shim {
            self.resident.compare(&shim.seen());
            shim.tick(recording);
        }
        self.faults.iter_mut().for_each(|faults| faults.feed.tick());
        self.write_what_is_due(false, recording);
        self.resident.forget_ended();
    }

    fn finish(&mut self, recording: &mut Recording, _: Option<u64>) {
        self.resident.finish(recording);
        self.probes.iter_mut().for_each(Probes::note_hits);
        if let Some(faults) = &mut self.faults {
            faults.feed.set_paused(true);
            faults.drain(recording);
            faults.feed.count_last_losses(recording);
        }
        if let Some(probes) = self.probes.as_mut().filter(|probes| probes.is_in_use()) {
            probes.turn(self.plan.start_paused, recording);
            let share = 100.0 * probes.probed_ns as f64 / probes.watched_ns.max(1) as f64;
            recording.warn(format!(
                "alloc-bytes and alloc-count have only the calls made while the probes were open. They were open on \
                 all threads for {share:.0}% of the time, to limit the slowdown."
            ));
            if let Some((count, error)) = &probes.failures {
                recording.warn(format!("The probes could not be opened {count} times, last with: {error}."));
            }
        }
        if let Some(shim) = &mut self.shim {
            shim.drain(recording);
            self.resident.compare(&shim.seen());
            shim.finish(recording);
            if let Some(case) = self.resident.worst().filter(|_| !shim.has_paused && !shim.has_stepped_aside)
            {
                recording.warn(explain(case));
            }
            if !shim.has_data
                && self.blind_pid.is_none()
                && !(shim.has_paused || shim.has_stepped_aside || shim.has_kept_out())
            {
                recording.warn("The heap shim saw no allocation. The program makes none through malloc or mmap, or did not load the shim.".to_owned());
            }
        }
        self.write_what_is_due(true, recording);
    }
}
