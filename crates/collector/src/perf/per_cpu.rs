//! Stands in for an inherited timer with one on each CPU, whose period runs on from task to task.
//!
//! The kernel keeps it to the subject's control group where it can. Samples of other tasks are dropped unread.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use farprof_capture::perf::{Body, Record};
use farprof_capture::{Moment, TaskEvent, Tasks};
use farprof_log::Logged;
use farprof_sys::perf::{Attr, Event, Watch};
use farprof_sys::procfs;
use rustc_hash::{FxHashMap, FxHashSet};

use super::rings::{Rings, SAMPLE_RING};

/// A thread has done its last work within this long of the record of its exit.
const EXIT_NS: u64 = 200_000;

pub struct PerCpu {
    /// The place in the plan of the event that it stands in for.
    pub number: usize,
    /// Empty once it has stopped.
    pub events: Vec<Event>,
    pub ids: FxHashSet<u64>,
    cpus: FxHashSet<u32>,
    during: Range<u64>,
}

/// Where the directory of a process's control group for perf events may be, by its `cgroup` file.
fn group_paths(listing: &str) -> Vec<String> {
    let groups = || listing.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    match groups().find(|(controllers, _)| controllers.split(',').any(|name| name == "perf_event")) {
        Some((controllers, group)) => vec![format!("/sys/fs/cgroup/{controllers}{group}")],
        None => {
            let unified = groups().filter(|(controllers, _)| controllers.is_empty());
            unified
                .flat_map(|(_, group)| ["/unified", ""].map(|mount| format!("/sys/fs/cgroup{mount}{group}")))
                .collect()
        }
    }
}

/// The control group that all of `pids` are in, if they share one.
fn common_group(pids: impl Iterator<Item = u32>) -> Option<File> {
    let mut each = pids
        .filter_map(|pid| procfs::read_text(format!("/proc/{pid}/cgroup")))
        .map(|text| group_paths(&text));
    let first = each.next()?;
    each.all(|paths| paths == first).then(|| first.iter().find_map(|path| File::open(path).ok()))?
}

impl PerCpu {
    /// It opens disabled.
    pub fn open(
        number: usize,
        mut attr: Attr,
        cpus: FxHashSet<u32>,
        rings: &Rings,
        tasks: &Tasks,
        now: u64,
    ) -> io::Result<Self> {
        attr.set_disabled(1);
        let open = |watch| -> io::Result<Vec<Event>> {
            let wanted = rings.cpus.iter().filter(|own| cpus.contains(&own.cpu));
            wanted
                .map(|own| {
                    let event = Event::open(&attr, watch, Some(own.cpu))?;
                    event.write_to(&own.rings[SAMPLE_RING]).map(|()| event)
                })
                .collect()
        };
        let in_group = common_group(tasks.live_processes())
            .and_then(|group| open(Watch::Group(group.as_raw_fd())).ok_or_log("sample a control group"));
        let events = in_group.map_or_else(|| open(Watch::Everything), Ok)?;
        let ids = events.iter().map(Event::id).collect::<io::Result<_>>()?;
        Ok(Self { number, events, ids, cpus, during: now..u64::MAX })
    }

    /// Its samples may still wait in the rings.
    pub fn stop(&mut self, now: u64) {
        self.events.clear();
        self.during.end = self.during.end.min(now);
    }

    /// Whether to take a sample of the event with this place in the plan.
    pub fn takes(&self, sample: &Record, in_kernel: bool, number: Option<usize>, tasks: &Tasks) -> bool {
        let (pid, is_on) = (sample.at.pid, self.during.contains(&sample.at.time));
        match self.ids.contains(&sample.event_id) {
            // A task's last work in the kernel comes after the record of its exit.
            true => tasks.is_alive(pid) || in_kernel && tasks.space(pid).is_some(),
            false => !(is_on && number == Some(self.number) && self.cpus.contains(&sample.at.cpu)),
        }
    }
}

/// The last task to exit on each CPU.
#[derive(Default)]
pub struct LastExits(FxHashMap<u32, Moment>);

impl LastExits {
    /// Sees every record. A thread gives up its ids shortly before it ends, so a sample that has none gets
    /// those of the task that has just exited on its CPU.
    pub fn identify(&mut self, record: &mut Record, per_cpu: &PerCpu) {
        let at = record.at;
        match record.body {
            Body::Task(TaskEvent::Exit { pid, tid }) => _ = self.0.insert(at.cpu, Moment { pid, tid, ..at }),
            Body::Sample(_) if at.tid == u32::MAX && per_cpu.ids.contains(&record.event_id) => {
                if let Some(exit) = self.0.get(&at.cpu).filter(|exit| at.time < exit.time + EXIT_NS) {
                    record.at = Moment { time: at.time, ..*exit };
                }
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_first_version_controller_goes_before_the_unified_group() {
        assert_eq!(group_paths("3:cpu:/a\n2:perf_event:/b:c\n0::/d"), ["/sys/fs/cgroup/perf_event/b:c"]);
        assert_eq!(group_paths("3:cpu:/a\n0::/d"), ["/sys/fs/cgroup/unified/d", "/sys/fs/cgroup/d"]);
    }
}
