//! The bytes that the whole machine reads from and writes to memory, from its memory controllers' counters.

use std::io;

use farprof_log::Logged;
use farprof_sys::perf::{Attr, Counts, Event, Watch};
use farprof_wire::uarch::{DRAM_READ_BYTES, DRAM_WRITE_BYTES};
use farprof_wire::{
    LabelsId, Metric, Process, Sample, Series, SeriesId, Thread, ThreadId, UNKNOWN_CPU, Unit,
};

use crate::MILLISECOND;
use crate::budget::overhead::Chore;
use crate::perf::pmu::{Pmu, Pmus};
use crate::perf::scale_of;
use crate::sink::Sink;
use crate::source::{Context, End, Setup, Source};

const INTERVAL: u64 = 20 * MILLISECOND;
/// What one column access moves.
const LINE_BYTES: f64 = 64.0;
const WHOLE_MACHINE: &str = "[whole machine]";

/// The kernel's names for the events that count reads and writes. One machine may list the same traffic
/// under two of them, so only the first that it has is used. A name's suffix stands for a subchannel.
const INTEL_EVENTS: [[&str; 2]; 3] =
    [["cas_count_read", "cas_count_write"], ["data_reads", "data_writes"], ["data_read", "data_write"]];
/// Column accesses on Zen 4 and later, for which the kernel has no names.
const AMD_TERMS: [[&str; 2]; 2] = [["event=0xa", "rdwrmask=1"], ["event=0xa", "rdwrmask=2"]];

struct Channel {
    attr: Attr,
    /// One of the package that has the controller.
    cpu: u32,
    /// 0 for reads, and 1 for writes.
    direction: usize,
    bytes_a_count: f64,
}

fn channels(pmus: &Pmus) -> Vec<Channel> {
    let controllers =
        |prefix: &'static str| pmus.all().iter().filter(move |pmu| pmu.name.starts_with(prefix));
    let add = |all: &mut Vec<Channel>, pmu: &Pmu, terms: &[&str], direction, bytes_a_count| {
        if let Some(attr) = pmu.encode(terms).ok_or_log(format_args!("encode {terms:?} of {}", pmu.name)) {
            all.extend(pmu.packages.iter().flatten().map(|&cpu| Channel {
                attr,
                cpu,
                direction,
                bytes_a_count,
            }));
        }
    };
    let mut all = Vec::new();
    for names in INTEL_EVENTS {
        for pmu in controllers("uncore_imc") {
            for alias in pmu.aliases() {
                let name = alias.split("_sch").next();
                if let Some(direction) = names.iter().position(|known| Some(*known) == name) {
                    // The kernel's scale gives MiB.
                    add(&mut all, pmu, &[&alias], direction, pmu.scale(&alias) * f64::from(1 << 20));
                }
            }
        }
        if !all.is_empty() {
            return all;
        }
    }
    for pmu in controllers("amd_umc") {
        for (direction, terms) in AMD_TERMS.iter().enumerate() {
            add(&mut all, pmu, terms, direction, LINE_BYTES);
        }
    }
    all
}

pub struct Bandwidth {
    /// Each with its last reading.
    counters: Vec<(Channel, Event, Counts)>,
    series: SeriesId,
    thread: Option<ThreadId>,
    paused: bool,
    last_reading: u64,
    next_reading: u64,
}

impl Bandwidth {
    /// `None` if the target has no such counters, or they cannot all be opened.
    pub fn start(Setup { sink, paused, .. }: &mut Setup) -> Option<Self> {
        let open = |channel: Channel| {
            let event = Event::open(&channel.attr, Watch::Everything, Some(channel.cpu))?;
            Ok((channel, event, Counts::default()))
        };
        let counters =
            match channels(&Pmus::of_this_machine()).into_iter().map(open).collect::<io::Result<Vec<_>>>() {
                Ok(counters) if counters.is_empty() => return None,
                Ok(counters) => counters,
                Err(error) => {
                    sink.explain(match error.kind() {
                        io::ErrorKind::PermissionDenied => {
                            "Add --sudo for memory bandwidth over time.".to_owned()
                        }
                        _ => {
                            format!("There is no memory bandwidth: the kernel refuses its counters: {error}.")
                        }
                    });
                    return None;
                }
            };
        let metrics = [DRAM_READ_BYTES, DRAM_WRITE_BYTES].map(|name| Metric::new(name, Unit::Bytes)).into();
        let series = sink.add_series(Series { name: "bandwidth".to_owned(), metrics, spans: false });
        Some(Self {
            counters,
            series,
            thread: None,
            paused: *paused,
            last_reading: 0,
            next_reading: INTERVAL,
        })
    }

    /// The bytes read and written since the last call.
    fn traffic(&mut self) -> [u64; 2] {
        let mut bytes = [0.0; 2];
        for (channel, event, last) in &mut self.counters {
            let Ok(now) = event.counts() else { continue };
            let rise = |of: fn(&Counts) -> u64| of(&now).saturating_sub(of(last));
            let scale = scale_of(rise(|counts| counts.running_ns), rise(|counts| counts.enabled_ns));
            bytes[channel.direction] += rise(|counts| counts.value) as f64 * scale * channel.bytes_a_count;
            *last = now;
        }
        bytes.map(|bytes| bytes as u64)
    }

    fn write(&mut self, sink: &mut Sink) {
        let (now, bytes) = (sink.now(), self.traffic());
        self.next_reading = now + INTERVAL.max(Chore::COUNTERS.interval_after(sink.now() - now));
        let since = std::mem::replace(&mut self.last_reading, now);
        if self.paused {
            return;
        }
        let thread = *self.thread.get_or_insert_with(|| {
            let process = sink.add_process(Process { pid: 0, name: WHOLE_MACHINE.to_owned() });
            sink.add_thread(Thread { process, tid: 0, name: WHOLE_MACHINE.to_owned() })
        });
        let (stack, labels) = (sink.bare_stack(sink.unsampled_frame()), LabelsId::default());
        // In parts, so that a bin of a timeline does not hold one reading more than its neighbour.
        let parts = ((now - since) / (5 * MILLISECOND)).clamp(1, 1000);
        for (index, time) in (0..).zip(crate::spread::times(since..now, parts)) {
            let sample = Sample { time, thread, cpu: UNKNOWN_CPU, stack, labels, inferred_frames: 0 };
            sink.write_total(
                self.series,
                sample,
                &bytes.map(|bytes| crate::spread::part(bytes, index, parts)),
            );
        }
    }
}

impl Source for Bandwidth {
    /// The traffic of set-up is no part of the run.
    fn attach(&mut self, _pids: &[u32], cx: &mut Context) -> anyhow::Result<()> {
        if cx.sink.now() == 0 {
            self.traffic();
        }
        Ok(())
    }

    fn deadline(&self) -> u64 {
        if self.paused { u64::MAX } else { self.next_reading }
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        if cx.sink.now() >= self.deadline() {
            self.write(cx.sink);
        }
    }

    fn set_paused(&mut self, paused: bool, cx: &mut Context) {
        self.write(cx.sink);
        self.paused = paused;
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.write(cx.sink);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::perf::trees::tree;

    fn found(files: &[(&str, &str)]) -> Vec<(u64, u32, usize, f64)> {
        let channels = channels(&Pmus::read(tree(files).path())).into_iter();
        channels
            .map(|channel| (channel.attr.config, channel.cpu, channel.direction, channel.bytes_a_count))
            .collect()
    }

    #[test]
    fn traffic_that_the_kernel_lists_twice_counts_once() {
        let granite_rapids = [
            ("uncore_imc_0/type", "20"),
            ("uncore_imc_0/cpumask", "0,8"),
            ("uncore_imc_0/format/event", "config:0-7"),
            ("uncore_imc_0/events/cas_count_read_sch0", "event=0x05"),
            ("uncore_imc_0/events/cas_count_read_sch0.scale", "6.103515625e-5"),
            ("uncore_imc_0/events/cas_count_write_sch1", "event=0x06"),
            ("uncore_imc_0/events/cas_count_write_sch1.scale", "6.103515625e-5"),
            ("uncore_imc_free_running_0/type", "21"),
            ("uncore_imc_free_running_0/cpumask", "0"),
            ("uncore_imc_free_running_0/events/data_read", "config=0x20ff"),
        ];
        assert_eq!(
            found(&granite_rapids),
            [(5, 0, 0, 64.0), (5, 8, 0, 64.0), (6, 0, 1, 64.0), (6, 8, 1, 64.0)]
        );
    }

    #[test]
    fn amd_counts_column_accesses() {
        let zen = [
            ("amd_umc_3/type", "14"),
            ("amd_umc_3/cpumask", "96"),
            ("amd_umc_3/format/event", "config:0-7"),
            ("amd_umc_3/format/rdwrmask", "config:8-9"),
        ];
        assert_eq!(found(&zen), [(0x10a, 96, 0, 64.0), (0x20a, 96, 1, 64.0)]);
    }
}
