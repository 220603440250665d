//! The last rung, and the check on all the others: each process's resident size over time.

use farprof_sys::{clock, procfs};
use farprof_wire::memory as names;
use farprof_wire::{LabelsId, Process, Sample, SeriesId, Thread, ThreadId, UNKNOWN_CPU, Unit};
use rustc_hash::FxHashMap;

use crate::processes::descendants::Descendants;
use crate::sink::Sink;

use crate::budget::overhead::Chore;
use crate::memory::series::{Reading, add_series, write_gauge};
use crate::memory::{Growth, SharedLadder};
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};
use crate::subject::is_agent;
use crate::{MILLISECOND, SECOND};
use anyhow::Result;
use farprof_wire::collector::Subject;

const METRIC: &str = names::PEAK_RESIDENT;
const READ_INTERVAL: std::ops::RangeInclusive<u64> = MILLISECOND..=SECOND / 10;

#[derive(Default)]
struct ResidentSize {
    name: String,
    has_ended: bool,
    /// The least anonymous memory that it has had, and the most that it has then gained.
    least_anonymous: Option<u64>,
    growth: u64,
    /// The highest reading in this interval, and the last one written.
    highest: u64,
    last_written: Reading,
    /// Its highest resident size, and how much of that has been written as samples.
    peak: u64,
    peak_written: u64,
    thread: Option<ThreadId>,
}

#[derive(Default)]
pub struct Resident {
    ladder: SharedLadder,
    family: Descendants,
    watched: FxHashMap<u32, ResidentSize>,
    /// The launched process, while it is still the agent's launcher.
    launcher: Option<u32>,
    /// The last reading at which the subject still ran.
    last_read: u64,
    next_read: u64,
    interval_start: u64,
    series: Option<(SeriesId, farprof_wire::Frame)>,
}

impl Resident {
    pub fn start(ladder: &SharedLadder, setup: &Setup) -> Self {
        let mut resident = Self { ladder: ladder.clone(), ..Self::default() };
        if let Some(pid) = setup.subject.launched() {
            resident.family.launch(pid);
            resident.launcher = Some(pid);
            resident
                .watched
                .insert(pid, ResidentSize { least_anonymous: Some(0), ..ResidentSize::default() });
        } else if *setup.subject == Subject::System {
            resident.watch(&procfs::pids());
        }
        resident
    }

    fn watch(&mut self, pids: &[u32]) {
        for pid in pids {
            self.family.attach(*pid);
            self.watched.entry(*pid).or_default();
        }
    }

    fn read(&mut self, sink: &mut Sink) {
        let (start, cpu_before) = (sink.now(), clock::own_thread_cpu());
        let interval_start = self.ladder.borrow_mut().interval_start(sink);

        if interval_start > self.interval_start {
            self.write_levels(sink);
            self.interval_start = interval_start;
        }
        let new = self.family.scan().into_iter().flatten();
        self.watched.extend(new.map(|pid| (pid, ResidentSize::default())));
        self.launcher = self.launcher.filter(|pid| is_agent(*pid));
        let page = rustix::param::page_size() as u64;
        for (&pid, watched) in self
            .watched
            .iter_mut()
            .filter(|(pid, watched)| !watched.has_ended && self.launcher != Some(**pid))
        {
            let statm = procfs::read_text(format!("{}/statm", procfs::live_directory(pid)));
            let sizes: Vec<u64> = statm
                .iter()
                .flat_map(|text| text.split(' '))
                .filter_map(|pages| pages.parse().ok())
                .collect();
            let [_, resident @ (1..), shared, ..] = sizes[..] else {
                watched.has_ended = statm.is_none();
                continue;
            };
            let (resident, anonymous) = (resident * page, resident.saturating_sub(shared) * page);
            // A forked child starts with its parent's memory, and an exec gives that up.
            watched.least_anonymous =
                Some(watched.least_anonymous.map_or(anonymous, |least| least.min(anonymous)));
            if let Some(name) = procfs::thread_name(pid, pid) {
                watched.name = name;
            }
            (watched.highest, watched.peak) = (watched.highest.max(resident), watched.peak.max(resident));
            watched.growth = watched.growth.max(anonymous - watched.least_anonymous.unwrap_or(0));
        }
        let (now, interval) = (sink.now(), (start / 20).clamp(*READ_INTERVAL.start(), *READ_INTERVAL.end()));
        self.next_read = now
            + interval
                .max(Chore::RESIDENT_SIZE.interval_after(clock::own_thread_cpu() - cpu_before).min(SECOND));
        let mut ladder = self.ladder.borrow_mut();
        if ladder.has_shim {
            let read = self.watched.iter().filter(|(_, watched)| watched.peak > 0);
            let growth = read.map(|(&pid, watched)| Growth {
                pid,
                name: watched.name.clone(),
                bytes: watched.growth,
                has_ended: watched.has_ended,
            });
            ladder.growth = Some(growth.collect());
        }
    }

    fn write_levels(&mut self, sink: &mut Sink) {
        for (pid, watched) in &mut self.watched {
            let highest = std::mem::take(&mut watched.highest);
            if highest > 0 || watched.has_ended {
                watched.last_written.write(names::RESIDENT_BYTES, *pid, self.interval_start, highest, sink);
            }
        }
    }

    /// For when no other rung has data: each process's highest resident size, as it rises.
    fn write_peaks(&mut self, is_last: bool, sink: &mut Sink) {
        let ladder = self.ladder.borrow();
        // A program with the shim may only be slow to start allocating.
        if self.series.is_none() && (ladder.has_stacks || !is_last && !ladder.is_blind) {
            return;
        }
        let time = sink.now();
        for (&pid, watched) in
            self.watched.iter_mut().filter(|(_, watched)| watched.peak > watched.peak_written)
        {
            let (series, frame) = *self.series.get_or_insert_with(|| {
                (add_series(METRIC, &[(METRIC, Unit::Bytes)], false, sink), sink.marker("[resident]"))
            });

            let thread = *watched.thread.get_or_insert_with(|| {
                let process = sink.add_process(Process { pid, name: watched.name.clone() });
                sink.add_thread(Thread { process, tid: pid, name: watched.name.clone() })
            });
            let (stack, labels) = (sink.bare_stack(frame), LabelsId::default());
            let growth = watched.peak - std::mem::replace(&mut watched.peak_written, watched.peak);
            sink.write_total(
                series,
                Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 },
                &[growth],
            );
        }
    }
}

impl Source for Resident {
    fn method(&self) -> Option<MethodPart> {
        let description = if self.ladder.borrow().has_upper_rung {
            "resident size"
        } else {
            "resident size over time (no stacks)"
        };
        Some(MethodPart {
            name: "resident-size",
            description: description.to_owned(),
            metric: Some((Rank::Totals, METRIC.to_owned())),
        })
    }

    fn attach(&mut self, pids: &[u32], _cx: &mut Context) -> Result<()> {
        self.watch(pids);
        Ok(())
    }

    fn deadline(&self) -> u64 {
        self.next_read
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        if cx.sink.now() >= self.next_read {
            self.last_read = cx.sink.now();
            self.read(cx.sink);
        }
    }

    /// A last reading comes before the shim's last look at the growth.
    fn prepare_pause(&mut self, _paused: bool, cx: &mut Context) {
        self.read(cx.sink);
    }

    fn tick(&mut self, cx: &mut Context) {
        self.write_peaks(false, cx.sink);
        self.watched.retain(|_, watched| !watched.has_ended || watched.last_written.value > 0);
    }

    /// Carries each level on to the very end.
    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.write_levels(cx.sink);
        for (pid, watched) in self.watched.iter().filter(|(_, watched)| watched.last_written.value > 0) {
            write_gauge(names::RESIDENT_BYTES, *pid, self.last_read, watched.last_written.value, cx.sink);
        }
        self.write_peaks(true, cx.sink);
    }
}
