//! Plays the kernel of a large machine, for the `many-cpus` benchmark.
//!
//! It keeps a few seconds of a process's raw samples. Then it writes them over and over into the rings of
//! many busy CPUs, each of which runs one thread. The recording's clock stands still while it writes,
//! since a real kernel would do that on the other cores. At the end it prints the CPU time that the collector
//! took, and adds the kept samples as the metric `recorded`, which has the true shares.

use std::fs::File;
use std::mem::offset_of;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use farprof_capture::Moment;
use farprof_capture::perf::{Body, Record, SampleScratch};
use farprof_sys::clock;
use farprof_sys::perf::abi::perf_event_mmap_page as ControlPage;
use farprof_sys::ring::Ring;
use farprof_unwind::Arch;
use farprof_wire::collector::{Plan, Subject};
use farprof_wire::{LabelsId, LossKind, Method, Metric, Series, Unit};
use rustix::fs::{MemfdFlags, memfd_create};

use super::rings::Rings;
use super::{Abilities, Feed, FeedPlan};
use crate::collector::budget::RingBudget;
use crate::collector::cpu_clock::CpuClock;
use crate::collector::recording::Recording;
use crate::collector::{MILLISECOND, SECOND, Sampler};

const RECORDED_TIME: u64 = 4 * SECOND;
const REPLAYED_TIME: u64 = 5 * SECOND;
/// Samples are recorded this much faster than they are replayed, for the variety of their stacks.
const SPEED_UP: u32 = 8;
/// Above any real one.
const FIRST_TID: u32 = 1 << 23;
/// Where a sample has these fields, in the layout of every feed.
const TID_OFFSET: usize = 20;
const TIME_OFFSET: usize = 24;
const CPU_OFFSET: usize = 40;
const MAX_BYTES_BEFORE_STACK: usize = 2048;

/// A sample without the unused end of its stack's space.
struct Kept {
    start: Vec<u8>,
    last_word: [u8; 8],
    length: u64,
}

struct Cpu {
    file: File,
    size: u64,
    head: u64,
    next_time: u64,
    next_sample: usize,
}

pub struct Replay {
    feed: Feed,
    clock: CpuClock,
    count: u32,
    kept: Vec<Kept>,
    cpus: Vec<Cpu>,
    /// The CPU time that was not spent on taking samples in. `None` once the replay is over.
    own_cpu: Option<u64>,
}

impl Cpu {
    fn write(&self, position: u64, bytes: &[u8]) -> std::io::Result<()> {
        let (data, start) = (rustix::param::page_size() as u64, position % self.size);
        let (first, wrapped) = bytes.split_at(bytes.len().min((self.size - start) as usize));
        self.file.write_all_at(first, data + start)?;
        self.file.write_all_at(wrapped, data)
    }
}

impl Replay {
    pub fn start(count: u32, plan: &Plan, subject: &Subject, recording: &mut Recording) -> Result<Self> {
        let abilities = Abilities::probe()?;
        let mut events = Vec::new();
        let clock = CpuClock::new(plan, &abilities, &mut events, recording)?;
        events.iter_mut().for_each(|event| event.attr.sample_period /= u64::from(SPEED_UP));
        let feed = FeedPlan { abilities, events, rate: clock.frequency * SPEED_UP, side_rings: Vec::new() };
        let feed = Feed::open(feed, plan, subject, recording)?;
        Ok(Self { feed, clock, count, kept: Vec::new(), cpus: Vec::new(), own_cpu: None })
    }

    fn keep_samples(&mut self) {
        self.feed.rings.drain(&self.feed.layout, u64::MAX, |bytes, _, _| {
            let Some((rest, last_word)) = bytes.split_last_chunk().filter(|_| Record::is_sample(bytes))
            else {
                return;
            };
            // The last word is how much stack was copied.
            let start = rest
                [..rest.len().min(MAX_BYTES_BEFORE_STACK + u64::from_ne_bytes(*last_word) as usize)]
                .to_vec();
            self.kept.push(Kept { start, last_word: *last_word, length: bytes.len() as u64 });
        });
    }

    /// Writes the samples that are due, and counts those that do not fit.
    fn fill(&mut self, recording: &mut Recording) -> Result<()> {
        let (now, period) = (recording.now(), self.clock.period_ns());
        for (number, cpu) in (0u32..).zip(&mut self.cpus) {
            let mut tail = [0; 8];
            cpu.file.read_exact_at(&mut tail, offset_of!(ControlPage, data_tail) as u64)?;
            while cpu.next_time <= now {
                let index = cpu.next_sample % self.kept.len();
                let Kept { start, last_word, length } = &mut self.kept[index];
                if cpu.head + *length > u64::from_ne_bytes(tail) + cpu.size {
                    recording.lose(LossKind::RingFull, 1);
                } else {
                    start[TID_OFFSET..][..4].copy_from_slice(&(FIRST_TID + number).to_ne_bytes());
                    start[CPU_OFFSET..][..4].copy_from_slice(&number.to_ne_bytes());
                    start[TIME_OFFSET..][..8].copy_from_slice(&cpu.next_time.to_ne_bytes());
                    cpu.write(cpu.head, start)?;
                    cpu.head += *length;
                    cpu.write(cpu.head - 8, last_word)?;
                }
                (cpu.next_time, cpu.next_sample) = (cpu.next_time + period, cpu.next_sample + 1);
            }
            cpu.file.write_all_at(&cpu.head.to_ne_bytes(), offset_of!(ControlPage, data_head) as u64)?;
        }
        recording.clock.skip(recording.now() - now);
        // Records are on the recording's clock, which has just moved against the monotonic one.
        self.feed.clock_offset = Some(recording.clock.monotonic_at(0) as i64);
        Ok(())
    }
}

impl Sampler for Replay {
    fn method(&self) -> Method {
        self.clock.method()
    }

    fn attach(&mut self, pids: &[u32], recording: &mut Recording) -> Result<()> {
        if pids.is_empty() {
            return Ok(());
        }
        self.feed.attach(pids, recording)?;
        self.feed.set_paused(false);
        for _ in 0..RECORDED_TIME / (10 * MILLISECOND) {
            std::thread::sleep(std::time::Duration::from_nanos(10 * MILLISECOND));
            self.keep_samples();
        }
        self.feed.set_paused(true);
        ensure!(!self.kept.is_empty(), "the process gave no samples to replay");
        pids.iter().for_each(|pid| recording.reread_maps(*pid));

        let (count, period, kept) = (self.count, self.clock.period_ns(), self.kept.len());
        let numbers: Vec<u32> = (0..count).collect();
        self.feed.rings = Rings::map_with(
            &numbers,
            self.clock.frequency,
            &[],
            &RingBudget::new(numbers.len(), None),
            |number, size, wake_bytes| {
                let file = File::from(memfd_create("ring", MemfdFlags::CLOEXEC)?);
                file.write_all_at(&vec![0; rustix::param::page_size() + size], 0)?;
                let ring = Ring::map(file.try_clone()?.into(), size)?;
                let is_for_samples = wake_bytes > 1;
                let (next_time, next_sample) =
                    (fastrand::u64(..period), number as usize * kept / count as usize);
                self.cpus.extend(is_for_samples.then(|| Cpu {
                    file,
                    size: size as u64,
                    head: 0,
                    next_time,
                    next_sample,
                }));
                Ok(ring)
            },
        )?;
        self.feed.period = period;
        // A file is always readable, and no task record will come.
        self.feed.next_task_wake = u64::MAX;
        self.feed.followed.may_overlap = false;
        self.own_cpu = clock::process_cpu(std::process::id());
        Ok(())
    }

    fn turn(&mut self, recording: &mut Recording, control: BorrowedFd, deadline: u64) -> Result<bool> {
        let has_message = self.feed.wait(control, deadline, recording)?;
        let Some(own_cpu) = self.own_cpu else { return Ok(has_message) };
        let before = clock::own_thread_cpu();
        self.fill(recording)?;
        self.own_cpu = Some(own_cpu + clock::own_thread_cpu() - before);
        self.feed.work(recording, |record, _, recording| {
            if let Body::Sample(sample) = &record.body {
                self.clock.write(sample, record.at, LabelsId(0), recording);
            }
        });
        if let Some(own_cpu) = self.own_cpu.take_if(|_| recording.now() >= REPLAYED_TIME) {
            eprintln!("{}", clock::process_cpu(std::process::id()).unwrap_or(own_cpu) - own_cpu);
        }
        Ok(has_message)
    }

    fn set_paused(&mut self, _paused: bool, _recording: &mut Recording) {}

    fn tick(&mut self, _recording: &mut Recording) {}

    fn finish(&mut self, recording: &mut Recording, _reaped_cpu_ns: Option<u64>) {
        let metrics = vec![Metric::new("recorded", Unit::Count)];
        let series =
            recording.capture.writer.add_series(Series { name: "recorded".into(), metrics, spans: false });
        let mut scratch = SampleScratch::default();
        for Kept { mut start, last_word, length } in self.kept.drain(..) {
            start.resize(length as usize - last_word.len(), 0);
            start.extend(last_word);
            if let Some(Record { at, body: Body::Sample(sample), .. }) =
                Record::parse(&self.feed.sample_layouts[0], &start)
            {
                let snapshot = sample.snapshot(Moment { time: 0, ..at }, Some(Arch::NATIVE), &mut scratch);
                recording.capture.sample(&snapshot, series, LabelsId(0), &[1]);
            }
        }
    }
}
