//! `memory-access`: which data each sample of CPU time touched. `docs/internals/memory-access.md` has the method.

mod blocks;
mod inference;
mod precise;
mod rows;
mod shim;
mod spe;

use std::os::fd::BorrowedFd;

use anyhow::{Result, ensure};
use farprof_access::{Access, Area, Labeler, Touch, source_labels};
use farprof_capture::perf::{Body, PerfSample, Record};
use farprof_capture::{Moment, TaskEvent};
use farprof_elf::ProcessAddr;
use farprof_sys::procfs;
use farprof_wire::access::{ACCESS_COUNT, ACCESS_TIME};
use farprof_wire::{Frame, LabelsId, LossKind};

use self::inference::Inference;
use self::precise::Precise;
use self::rows::{Addition, Rows};
use self::shim::Shim;
use self::spe::Spe;
use crate::budget::overhead::Chore;
use crate::perf::{EventId, PerfEvent, idle_attr};
use crate::processes::mapped_file;
use crate::sink::{Row, Sink};
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};

pub struct DataAccesses {
    timer: EventId,
    period_ns: u64,
    /// `None` on an architecture whose timer samples are not read.
    inference: Option<(Inference, Rows)>,
    precise: Option<Precise>,
    shim: Option<Shim>,
    labeler: Labeler,
    next_reading_of_mappings: u64,
}

impl DataAccesses {
    pub fn start((timer, period_ns): (EventId, u64), setup: &mut Setup) -> Result<Self> {
        let precise = Precise::start(setup)?;
        let inference = cfg!(target_arch = "x86_64").then(|| (Inference::default(), Rows::new(setup.sink)));
        ensure!(
            inference.is_some() || precise.is_some(),
            "memory-access finds the data of timer samples only on x86-64\n\
             If this processor has Arm's SPE, add -k precise=true and --sudo."
        );
        let mut mappings = PerfEvent { stack: false, ..PerfEvent::new(idle_attr()) };
        mappings.attr.set_mmap_data(1);
        setup.perf.add(mappings);
        let (shim, labeler) = (Shim::start(setup), Labeler::default());
        Ok(Self { timer, period_ns, inference, precise, shim, labeler, next_reading_of_mappings: 0 })
    }

    fn read_mappings(&mut self, pid: u32) {
        for map in procfs::parse_maps(&procfs::read_maps(pid).unwrap_or_default()) {
            self.labeler.map(pid, &mapped_file(&map));
        }
    }

    fn labels(
        &mut self,
        at: Moment,
        touch: &Touch,
        more: Vec<(String, String)>,
        sink: &mut Sink,
    ) -> LabelsId {
        let address = touch.access.address.filter(|_| touch.access.area == Area::Any).map(|own| own.number);
        let block = address.and_then(|address| self.shim.as_mut()?.block_at(at, address, sink));
        // `mremap` has no record.
        if block.is_none()
            && address.is_some_and(|address| !self.labeler.is_mapped(at.pid, address))
            && let began = sink.now()
            && began >= self.next_reading_of_mappings
        {
            self.read_mappings(at.pid);
            self.next_reading_of_mappings = began + Chore::DATA_MAPPINGS.interval_after(sink.now() - began);
        }
        let space = sink.tasks().space(at.pid).cloned().unwrap_or_default();
        let mut labels =
            self.labeler.labels(at.pid, &space, touch, block, &mut |frame| sink.bare_stack(frame));
        labels.extend(more);
        sink.labels_with(at, labels)
    }

    fn take_timer_sample(&mut self, at: Moment, sample: &PerfSample, sink: &mut Sink) -> Option<()> {
        let space =
            sink.tasks().space(at.pid).filter(|_| !sample.in_kernel && sink.keep().keeps(at))?.clone();
        let found = self.inference.as_mut()?.0.accesses(at, sample, &space)?;
        self.labeler.note_stack_pointer(at.pid, found.sp);
        let frame_at = |address| {
            space
                .find(ProcessAddr(address))
                .map(|(module, address)| Frame { module: module.id, address: address.0 })
        };
        let slow = found.accesses.slow.map(|access| (access, true));
        let mut additions = Vec::new();
        for (access, is_slow) in
            slow.into_iter().chain(found.accesses.others.iter().map(|other| (*other, false)))
        {
            let touch = self.labeler.touch(at, access);
            if is_slow || touch.is_shared() {
                let (labels, is_shared) = (self.labels(at, &touch, Vec::new(), sink), touch.is_shared());
                let leaf = frame_at(sample.ip).zip(frame_at(access.instruction));
                additions.push(Addition { leaf, labels, is_slow, is_shared });
            }
        }
        self.inference.as_ref()?.1.add(at, self.period_ns, additions, sink);
        Some(())
    }

    fn take_precise_sample(&mut self, at: Moment, sample: &PerfSample, sink: &mut Sink) -> Option<()> {
        let touch = self.labeler.touch(at, Access::of_precise(sample)?);
        let labels = self.labels(at, &touch, source_labels(sample.data_source).collect(), sink);
        let values = [sample.weight, 1, touch.is_shared().into()];
        sink.write_sample(Row::new(self.precise.as_ref()?.series, at, labels, &values), sample);
        Some(())
    }

    fn spe(&mut self) -> Option<&mut Spe> {
        self.precise.as_mut()?.spe.as_mut()
    }

    /// Takes SPE's samples from before `time`. Those of the process `replaced` are of code that has gone.
    fn catch_up(&mut self, time: u64, replaced: Option<u32>, sink: &mut Sink) {
        while let Some((at, sample)) = self.spe().and_then(|spe| spe.next_until(time, sink)) {
            if Some(at.pid) == replaced {
                sink.lose(LossKind::Shed, 1);
            } else {
                self.take_precise_sample(at, &sample, sink);
            }
        }
    }
}

impl Source for DataAccesses {
    fn method(&self) -> Option<MethodPart> {
        let inferred =
            self.inference.as_ref().map(|_| "data addresses from the registers of timer samples".to_owned());
        let precise =
            self.precise.as_ref().map(|precise| format!("accesses sampled by {}", precise.description));
        let heap = self.shim.as_ref().and_then(Shim::describe);
        let parts = Vec::from_iter([inferred, precise, heap].into_iter().flatten());
        let (name, metric) =
            if self.inference.is_some() { ("registers", ACCESS_TIME) } else { ("precise", ACCESS_COUNT) };
        Some(MethodPart {
            name,
            description: parts.join("; "),
            metric: Some((Rank::Main, metric.to_owned())),
        })
    }

    fn environment(&self) -> Vec<(String, String)> {
        self.shim.as_ref().map(|shim| shim.environment.clone()).unwrap_or_default()
    }

    fn attach(&mut self, pids: &[u32], cx: &mut Context) -> Result<()> {
        if let Some(shim) = &mut self.shim {
            shim.join(pids, cx.sink);
        }
        Ok(())
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        self.shim.iter().map(Shim::descriptor).collect()
    }

    fn deadline(&self) -> u64 {
        let samples = self.inference.as_ref().map_or(u64::MAX, |(inference, _)| inference.next_wake);
        let spe = self.precise.as_ref().and_then(|precise| precise.spe.as_ref());
        self.shim
            .as_ref()
            .map_or(u64::MAX, Shim::deadline)
            .min(samples)
            .min(spe.map_or(u64::MAX, Spe::next_round))
    }

    fn record(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        match (&record.body, event) {
            (Body::Sample(sample), Some(event)) if event == self.timer => {
                self.take_timer_sample(record.at, sample, sink);
            }
            (Body::Sample(sample), Some(event))
                if self.precise.as_ref().is_some_and(|own| own.events.contains(&event)) =>
            {
                self.take_precise_sample(record.at, sample, sink);
            }
            (Body::Lost(_), _) => self.labeler.forget_mappings(),
            (body, _) => {
                match *body {
                    Body::Task(TaskEvent::Name { pid, exec, .. }) => {
                        self.catch_up(record.at.time, exec.then_some(pid), sink)
                    }
                    Body::Task(_) => self.catch_up(record.at.time, None, sink),
                    _ => {}
                }
                self.labeler.observe(body, sink.tasks());
                if let (Body::Task(event), Some(shim)) = (body, &mut self.shim) {
                    shim.observe(event, record.at.time, sink);
                }
            }
        }
    }

    fn ready(&mut self, is_readable: bool, cx: &mut Context) {
        let drained_until = cx.perf.drained_until();
        if self.spe().is_some_and(|spe| drained_until >= spe.next_round()) {
            self.catch_up(drained_until, None, cx.sink);
        }
        let complete_until = self.spe().map_or(u64::MAX, |spe| spe.complete_until());
        if let Some(shim) = &mut self.shim {
            shim.turn(is_readable, drained_until.min(complete_until), cx.sink);
        }
        if let Some((inference, _)) = &mut self.inference {
            inference.end_turn(cx.sink.now());
        }
    }

    fn prepare_pause(&mut self, paused: bool, cx: &mut Context) {
        if let Some(spe) = self.spe() {
            spe.set_paused(paused, cx.sink);
        }
    }

    /// A pause has no records of mappings, and nor has the time before an attach.
    fn set_paused(&mut self, paused: bool, cx: &mut Context) {
        if paused {
            self.catch_up(u64::MAX, None, cx.sink);
        } else {
            Vec::from_iter(cx.sink.tasks().live_processes())
                .into_iter()
                .for_each(|pid| self.read_mappings(pid));
        }
    }

    fn tick(&mut self, cx: &mut Context) {
        if let Some(shim) = &mut self.shim {
            shim.retire(cx.sink);
        }
        if let Some((inference, rows)) = &mut self.inference {
            inference.tick();
            rows.tick(cx.sink.now());
        }
    }

    fn finish(&mut self, _end: End, cx: &mut Context) {
        self.catch_up(u64::MAX, None, cx.sink);
        if let Some(shim) = &mut self.shim {
            shim.finish(cx.sink);
        }
        if let Some((inference, _)) = &self.inference {
            inference.explain(cx.sink);
        }
    }
}
