//! Kernels and copies on GPUs, each under the stack that launched it.
//!
//! A launched program gets the GPU library, which drivers call, and the heap shim, which takes stacks
//! for it and records nothing of its own.

mod launches;
mod program;
mod rows;
mod status;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context as _, Result, bail};
use farprof_capture::{TaskEvent, perf};
use farprof_shm::heap::{Sampling, VARIABLE, kind};
use farprof_shm::{Backoff, Reader, Shared};
use farprof_wire::LossKind;
use farprof_wire::gpu::GPU_TIME;
use rustc_hash::FxHashMap;

use self::program::{Lane, Program};
use self::rows::Rows;
use self::status::Outcome;
use crate::memory::allocator::{Blindness, INLINE_CALLS};
use crate::perf::EventId;
use crate::preloaded::libraries::{self, Library};
use crate::preloaded::merge::Merge;
use crate::preloaded::{Waker, serve_shim};
use crate::sink::Sink;
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};

/// So long an interval that the shim's gate lets every allocation pass.
const NEVER_SAMPLED: Sampling = Sampling::Every(1 << 50);

pub struct Gpu {
    shared: &'static Shared,
    environment: Vec<(String, String)>,
    waker: Waker,
    backoff: Backoff,
    next_read: u64,
    readers: Vec<Reader>,
    lanes: Vec<Lane>,
    /// By their keys in the shim.
    programs: FxHashMap<u64, Program>,
    rows: Rows,
    outcome: Outcome,
    launched: u32,
}

impl Gpu {
    /// `None` where the program cannot load a library. The rest of the analysis then goes on.
    pub fn start(setup: &mut Setup) -> Result<Option<Self>> {
        let Some(launched) = setup.subject.launched() else {
            bail!(
                "gpu-offload cannot attach, since a driver loads its tools only when it starts\n\
                 Launch the program with farprof, and use --start-paused to skip its start."
            );
        };
        let program = Path::new(std::ffi::OsStr::from_bytes(&setup.plan.program));
        let obstacle = match Blindness::of(program, setup.user.uid) {
            Some((Blindness::Foreign, _)) => "the program is 32-bit or for another architecture",
            Some((Blindness::Sanitizer, _)) => {
                "the program has a sanitizer, which allows no library before its own"
            }
            Some((Blindness::InlineCalls, _)) => INLINE_CALLS,
            Some((Blindness::SetId, _)) => "the program is setuid or setgid",
            _ => "",
        };
        let started =
            if obstacle.is_empty() { Self::open(launched, setup) } else { Err(anyhow::anyhow!(obstacle)) };
        Ok(started.map_err(|error| setup.sink.warn(format!("No GPU work is recorded: {error:#}."))).ok())
    }

    fn open(launched: u32, setup: &mut Setup) -> Result<Self> {
        let own =
            setup.plan.gpu_libraries.iter().find(|library| library.architecture == std::env::consts::ARCH);
        let own = own.context("this farprof was built without its GPU library for the target")?;
        let library = Library::new("gpu", &own.bytes).install(setup.user)?;
        let (shim, itt) = (libraries::HEAP.install(setup.user)?, libraries::ITT.install(setup.user)?);
        let waker = Waker::new()?;
        let (shared, address) = serve_shim(setup.user, waker.clone())?;
        shared.sampling.store(NEVER_SAMPLED.to_word(), Relaxed);
        shared.paused.store(1, Relaxed);
        let environment = [
            ("LD_PRELOAD", format!("{shim}:{library}")),
            (VARIABLE.to_str()?, address),
            ("OPENCL_LAYERS", library.clone()),
            ("CUDA_INJECTION64_PATH", library),
            ("NVTX_INJECTION64_PATH", itt),
        ];
        Ok(Self {
            shared,
            environment: environment.map(|(name, value)| (name.to_owned(), value)).to_vec(),
            waker,
            backoff: Backoff::default(),
            next_read: u64::MAX,
            readers: Vec::new(),
            lanes: Vec::new(),
            programs: FxHashMap::default(),
            rows: Rows::new(setup.paused, setup.sink),
            outcome: Outcome::default(),
            launched,
        })
    }

    fn read(&mut self, sink: &mut Sink) {
        let mut merge = Merge::start(self.shared, &mut self.readers, sink);
        self.lanes.resize_with(self.readers.len(), Lane::default);
        while let Some((number, record)) = merge.next(&mut self.readers) {
            let lane = &mut self.lanes[number];
            if record.kind == kind::THREAD {
                lane.owner = record.word(0);
                self.programs
                    .entry(lane.owner)
                    .or_insert_with(|| Program::new(record, self.rows.unknown, sink));
            }
            if let Some(program) = self.programs.get_mut(&lane.owner) {
                program.take(record, lane, &mut self.rows, &mut self.outcome, sink);
            }
        }
        for (reader, lane) in self.readers.iter().zip(&mut self.lanes) {
            let lost = reader.totals().lost_records.load(Relaxed);
            if let more @ 1.. = lost.saturating_sub(std::mem::replace(&mut lane.lost, lost)) {
                sink.lose(LossKind::RingFull, more.min(u32::MAX.into()));
                self.outcome.has_lost_records = true;
            }
            self.outcome.has_stepped_aside |= reader.totals().aside.load(Relaxed) != 0;
        }
    }

    /// Reads the last records of the programs that have ended or called exec, and frees their lanes.
    fn retire(&mut self, is_end: bool, sink: &mut Sink) {
        let gone = match is_end {
            true => self.programs.keys().copied().collect(),
            false => crate::preloaded::process::gone(
                self.programs.iter().map(|(key, program)| (*key, &program.process)),
            ),
        };
        self.read(sink);
        for program in gone.iter().filter_map(|key| self.programs.remove(key)) {
            program.end(&mut self.outcome, sink);
        }
        for (reader, lane) in
            self.readers.iter_mut().zip(&mut self.lanes).filter(|(_, lane)| gone.contains(&lane.owner))
        {
            reader.vacate();
            *lane = Lane::default();
        }
    }
}

impl Source for Gpu {
    fn method(&self) -> Option<MethodPart> {
        let metric = self.rows.has_work().then(|| (Rank::Main, GPU_TIME.to_owned()));
        Some(MethodPart { name: "gpu-tracing", description: self.outcome.method(), metric })
    }

    fn environment(&self) -> Vec<(String, String)> {
        self.environment.clone()
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.waker.as_fd()]
    }

    fn deadline(&self) -> u64 {
        if self.shared.has_rung() { 0 } else { self.next_read }
    }

    fn record(&mut self, record: &perf::Record, _event: Option<EventId>, _sink: &mut Sink) {
        if let perf::Body::Task(TaskEvent::Map { mapped, .. }) = &record.body {
            self.outcome.saw_file(mapped.path);
        }
    }

    fn ready(&mut self, is_readable: bool, cx: &mut Context) {
        if is_readable {
            self.waker.clear();
        } else if cx.sink.now() < self.deadline() {
            return;
        }
        self.backoff.update(self.shared.take_bell() || is_readable);
        self.read(cx.sink);
        self.next_read = cx.sink.now() + self.backoff.interval(self.shared).as_nanos() as u64;
    }

    /// Work counts if its launch was recorded, whenever it runs.
    fn prepare_pause(&mut self, paused: bool, cx: &mut Context) {
        self.read(cx.sink);
        self.rows.paused = paused;
    }

    fn tick(&mut self, cx: &mut Context) {
        self.retire(false, cx.sink);
    }

    fn finish(&mut self, end: End, cx: &mut Context) {
        self.shared.close();
        self.retire(true, cx.sink);
        let without_lane = self.shared.threads_without_lane.load(Relaxed);
        self.outcome.has_stepped_aside |= self.shared.absent.load(Relaxed) != 0 || without_lane > 0;
        if self.outcome.explain(self.rows.has_work(), cx.sink) && self.rows.has_work() {
            let thread = cx.sink.any_thread(self.launched);
            cx.sink.mark_lower_bounds(rows::work_metrics(), thread, end.time.saturating_sub(1));
        }
    }
}
