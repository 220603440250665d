//! The last rung, and the check on all the others: each process's resident size over time.

use farprof_lanes::status;
use farprof_sys::{clock, procfs};
use farprof_wire::memory as names;
use farprof_wire::{LabelsId, Process, Sample, SeriesId, StackEnd, Thread, ThreadId, UNKNOWN_CPU, Unit};
use rustc_hash::FxHashMap;

use super::rows::{Reading, add_series, write_gauge};
use super::shim::Seen;
use crate::collector::descendants::Descendants;
use crate::collector::recording::Recording;
use crate::collector::subject::is_agent;
use crate::collector::{MILLISECOND, SECOND, libraries};

pub const METRIC: &str = names::PEAK_RESIDENT;
const READ_INTERVAL: std::ops::RangeInclusive<u64> = MILLISECOND..=SECOND / 10;
/// Reading takes at most one part in this many of our time.
const TIME_SHARE: u64 = 50;
/// Stacks, static data and an allocator's spare pages come to about this.
const USUAL_EXTRA_BYTES: u64 = 8 << 20;
/// The same for a thread, with what the shim keeps for it.
const THREAD_BYTES: u64 = 64 << 10;

#[derive(Default)]
struct Watched {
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
    seen: Seen,
    is_reported: bool,
    /// Whether it is known if its latest program has the shim.
    is_checked: bool,
}

/// Growth of a process that its heap does not account for.
#[derive(Clone)]
pub struct Unexplained {
    pub name: String,
    pub growth: u64,
    pub seen: Seen,
}

impl Watched {
    fn unexplained(&self) -> Option<Unexplained> {
        let (growth, Seen { heap, threads, .. }) = (self.growth, self.seen);
        (growth > heap + heap / 3 + USUAL_EXTRA_BYTES + threads * THREAD_BYTES).then(|| Unexplained {
            name: self.name.clone(),
            growth,
            seen: self.seen,
        })
    }
}

/// Whether the process has more seccomp filters than we have.
pub fn has_own_filter(pid: u32) -> bool {
    let status = procfs::read_text(format!("/proc/{pid}/status")).unwrap_or_default();
    let number = |key| procfs::field(&status, key)?.parse::<u32>().ok();
    let filters = number("Seccomp_filters").or(number("Seccomp").map(|mode| mode.min(1)));
    filters.is_some_and(|filters| filters > status::seccomp_filters())
}

/// `None` while it is too early to tell: the kernel maps the vdso last, and a loader maps what
/// it preloads before the C library.
fn has_shim(pid: u32) -> Option<bool> {
    let look = || {
        let maps = String::from_utf8_lossy(&procfs::read_maps(pid).ok()?).into_owned();
        let has_shim = maps.contains(&libraries::HEAP.prefix());
        // One that starts under a filter never joins the segment.
        if has_shim && !maps.contains("/SYSV") && has_own_filter(pid) {
            return Some(false);
        }
        // Debian's musl calls its loader libc.so.
        let has_loader = maps.contains("/ld-") || maps.contains("/libc.so\n");
        let has_libc = !has_loader || maps.contains("/libc.so.") || maps.contains("/libc-");
        (has_shim || has_libc && maps.contains("[vdso]")).then_some(has_shim)
    };
    // The file is read in pieces, so one look can mix two moments.
    Some(look()? || look()?)
}

#[derive(Default)]
pub struct Resident {
    family: Descendants,
    watched: FxHashMap<u32, Watched>,
    /// The launched process, while it is still the agent's launcher.
    launcher: Option<u32>,
    last_read: u64,
    pub next_read: u64,
    interval_start: u64,
    series: Option<(SeriesId, farprof_wire::Frame)>,
    /// The worst case among the processes that have ended.
    worst: Option<Unexplained>,
}

impl Resident {
    pub fn launch(&mut self, pid: u32) {
        self.family.launch(pid);
        self.launcher = Some(pid);
        self.watched.insert(pid, Watched { least_anonymous: Some(0), ..Watched::default() });
    }

    pub fn attach(&mut self, pid: u32) {
        self.family.attach(pid);
        self.watched.entry(pid).or_default();
    }

    pub fn read(&mut self, interval_start: u64, recording: &mut Recording) {
        let (start, cpu_before) = (recording.now(), clock::own_thread_cpu());
        self.last_read = start;
        if interval_start > self.interval_start {
            self.write_levels(recording);
            self.interval_start = interval_start;
        }
        let new = self.family.scan().into_iter().flatten();
        self.watched.extend(new.map(|pid| (pid, Watched::default())));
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
            if let Some(name) = procfs::thread_name(pid, pid).filter(|name| *name != watched.name) {
                (watched.name, watched.is_checked) = (name, false);
            }
            (watched.highest, watched.peak) = (watched.highest.max(resident), watched.peak.max(resident));
            watched.growth = watched.growth.max(anonymous - watched.least_anonymous.unwrap_or(0));
        }
        let (now, interval) =
            (recording.now(), (start / 20).clamp(*READ_INTERVAL.start(), *READ_INTERVAL.end()));
        self.next_read =
            now + interval.max(((clock::own_thread_cpu() - cpu_before) * TIME_SHARE).min(SECOND));
    }

    /// The running programs that have turned out to lack the shim since the last call, with their names.
    pub fn newly_without_shim(&mut self) -> Vec<(u32, String)> {
        let unchecked = self
            .watched
            .iter_mut()
            .filter(|(_, watched)| watched.peak > 0 && !watched.has_ended && !watched.is_checked);
        let lacking = unchecked.filter_map(|(pid, watched)| {
            let has_shim = has_shim(*pid)?;
            watched.is_checked = true;
            (!has_shim).then(|| (*pid, watched.name.clone()))
        });
        lacking.collect()
    }

    /// Takes in what the shim has seen.
    pub fn compare(&mut self, seen: &FxHashMap<u32, Seen>) {
        for (pid, seen) in seen {
            if let Some(Watched { seen: known, .. }) = self.watched.get_mut(pid) {
                *known = Seen {
                    heap: known.heap.max(seen.heap),
                    mapped: known.mapped.max(seen.mapped),
                    threads: known.threads.max(seen.threads),
                };
            }
        }
    }

    /// The running processes whose growth has turned out to be unexplained since the last call.
    pub fn newly_unexplained(&mut self) -> Vec<u32> {
        let cases = self
            .watched
            .iter_mut()
            .filter(|(_, watched)| !watched.has_ended && watched.unexplained().is_some());
        cases
            .filter_map(|(pid, watched)| (!std::mem::replace(&mut watched.is_reported, true)).then_some(*pid))
            .collect()
    }

    fn write_levels(&mut self, recording: &mut Recording) {
        for (pid, watched) in &mut self.watched {
            let highest = std::mem::take(&mut watched.highest);
            if highest > 0 || watched.has_ended {
                watched.last_written.write(
                    names::RESIDENT_BYTES,
                    *pid,
                    self.interval_start,
                    highest,
                    recording,
                );
            }
        }
    }

    /// Carries each level on to the very end.
    pub fn finish(&mut self, recording: &mut Recording) {
        let end = self.last_read;
        self.read(self.interval_start, recording);
        self.write_levels(recording);
        for (pid, watched) in self.watched.iter().filter(|(_, watched)| watched.last_written.value > 0) {
            write_gauge(names::RESIDENT_BYTES, *pid, end, watched.last_written.value, recording);
        }
    }

    /// For when no other rung has data: each process's highest resident size, as it rises.
    pub fn write_peaks(&mut self, recording: &mut Recording) {
        let time = recording.now();
        for (&pid, watched) in
            self.watched.iter_mut().filter(|(_, watched)| watched.peak > watched.peak_written)
        {
            let (series, frame) = *self.series.get_or_insert_with(|| {
                (
                    add_series(METRIC, &[(METRIC, Unit::Bytes)], false, recording),
                    recording.capture.marker("[resident]"),
                )
            });
            let writer = &mut recording.capture.writer;
            let thread = *watched.thread.get_or_insert_with(|| {
                let process = writer.add_process(Process { pid, name: watched.name.clone() });
                writer.add_thread(Thread { process, tid: pid, name: watched.name.clone() })
            });
            let (stack, labels) = (writer.stack(StackEnd::Unstated, &[frame]), LabelsId::default());
            let growth = watched.peak - std::mem::replace(&mut watched.peak_written, watched.peak);
            writer.sample(
                series,
                Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 },
                &[growth],
            );
        }
    }

    pub fn has_samples(&self) -> bool {
        self.series.is_some()
    }

    pub fn worst(&self) -> Option<Unexplained> {
        let cases = self.watched.values().filter_map(Watched::unexplained).chain(self.worst.clone());
        cases.max_by_key(|case| case.growth - case.seen.heap)
    }

    pub fn forget_ended(&mut self) {
        let ended =
            self.watched.extract_if(|_, watched| watched.has_ended && watched.last_written.value == 0);
        let cases = ended.filter_map(|(_, watched)| watched.unexplained()).chain(self.worst.take());
        self.worst = cases.max_by_key(|case| case.growth - case.seen.heap);
    }
}
