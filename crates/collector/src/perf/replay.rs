//! Plays the kernel of a large machine, for the `many-cpus` benchmark.
//!
//! It keeps some of a process's raw samples. Then it writes them over and over into the rings of many
//! busy CPUs, each of which runs one thread. The recording's clock stands still while it writes, since
//! a real kernel would do that on the other cores.

use std::fs::File;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

use anyhow::{Result, ensure};
use farprof_capture::perf::Record;
use farprof_sys::perf::abi::ControlPage;
use farprof_sys::ring::Ring;
use farprof_wire::LossKind;
use rustix::fs::{MemfdFlags, memfd_create};

use super::rings::Rings;
use super::{Perf, PerfStream};
use crate::budget::pinned::RingBudget;
use crate::sink::Sink;

/// Above any real one.
const FIRST_TID: u32 = 1 << 23;
/// Where a sample has these fields, in the layout of every stream.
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

#[derive(Default)]
pub struct Player {
    kept: Vec<Kept>,
    cpus: Vec<Cpu>,
}

impl Cpu {
    fn write(&self, position: u64, bytes: &[u8]) -> std::io::Result<()> {
        let (data, start) = (rustix::param::page_size() as u64, position % self.size);
        let (first, wrapped) = bytes.split_at(bytes.len().min((self.size - start) as usize));
        self.file.write_all_at(first, data + start)?;
        self.file.write_all_at(wrapped, data)
    }
}

impl Perf {
    /// Makes the events that were added so far come `factor` times as often.
    pub fn speed_up(&mut self, factor: u32) {
        self.plan.rate *= factor;
        for event in &mut self.plan.events {
            event.attr.sample_period /= u64::from(factor);
        }
    }
}

impl Player {
    pub fn keep_samples(&mut self, stream: &mut PerfStream) {
        stream.rings.drain(&stream.layout, u64::MAX, |bytes, _, _| {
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
    pub fn fill(&mut self, stream: &mut PerfStream, sink: &mut Sink) -> Result<()> {
        let (now, period) = (sink.now(), stream.period);
        for (number, cpu) in (0u32..).zip(&mut self.cpus) {
            let mut tail = [0; 8];
            cpu.file.read_exact_at(&mut tail, offset_of!(ControlPage, data_tail) as u64)?;
            while cpu.next_time <= now {
                let index = cpu.next_sample % self.kept.len();
                let Kept { start, last_word, length } = &mut self.kept[index];
                if cpu.head + *length > u64::from_ne_bytes(tail) + cpu.size {
                    sink.lose(LossKind::RingFull, 1);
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
        sink.clock().skip(sink.now() - now);
        // Records are on the recording's clock, which has just moved against the monotonic one.
        stream.clock_offset = Some(sink.clock().monotonic_at(0).0 as i64);
        Ok(())
    }

    /// Swaps the stream's rings for those of `count` CPUs, each with a sample every `period`.
    pub fn take_over(
        &mut self,
        stream: &mut PerfStream,
        count: u32,
        frequency: u32,
        period: u64,
    ) -> Result<()> {
        let kept = self.kept.len();
        ensure!(kept > 0, "the process gave no samples to replay");
        let numbers: Vec<u32> = (0..count).collect();
        stream.rings = Rings::map_with(
            &numbers,
            frequency,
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
        stream.period = period;
        // A file is always readable, and no task record will come.
        stream.next_task_wake = u64::MAX;
        stream.followed.may_overlap = false;
        Ok(())
    }

    /// Hands over each kept sample once.
    pub fn each_kept(&mut self, stream: &PerfStream, mut take: impl FnMut(Record)) {
        for Kept { mut start, last_word, length } in self.kept.drain(..) {
            start.resize(length as usize - last_word.len(), 0);
            start.extend(last_word);
            if let Some(record) = Record::parse(&stream.sample_layouts[0], &start) {
                take(record);
            }
        }
    }
}
