//! Counts every call in the kernel, and takes the stacks of some.
//!
//! A call either comes as a perf sample with its stack, or is added to a table that is read each
//! round. So a full ring costs a stack, and never a byte.

mod maps;
mod naming;
mod program;
mod requests;
mod system_calls;

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;

use anyhow::{Context as _, Result, anyhow, ensure};
use farprof_capture::Moment;
use farprof_capture::perf::{Body, PerfSample, Record, SampleScratch, fields};
use farprof_log::Logged;
use farprof_sys::bpf::{Attached, Btf, Code};
use farprof_sys::perf::{Event, abi};
use farprof_sys::procfs;
use farprof_wire::UNKNOWN_CPU;
use farprof_wire::collector::Subject;
use farprof_wire::io::IO_BYTES;
use rustc_hash::FxHashMap;
use rustix::process::{Resource, Rlimit, setrlimit};

use self::maps::*;
use self::program::Program;
use super::calls::Op;
use super::faults::Faults;
use super::objects::NO_OBJECT;
use super::rows::{Kind, Rows, Stack, Sums, What, mark_incomplete};
use super::sites::{Site, Sites};
use super::{ROUND, user_stack};
use crate::MILLISECOND;
use crate::perf::{EventId, PerfEvent, SideRing, counting_attr};
use crate::sink::Sink;
use crate::source::{Context, End, MethodPart, Rank, Setup, Source};

/// For each site's first stack, and for later ones, which must not crowd those out.
const RING_BYTES: [usize; 2] = [4 << 20, 2 << 20];
/// After this long, no program is still adding to the table that was in use.
const SETTLING: u64 = 2 * MILLISECOND;
const KEPT_NAMES: usize = 1 << 16;

type Writer = fn(&mut Code, &Program) -> io::Result<()>;
type Key = [u64; key::WORDS];

/// The programs and their maps.
pub struct Loaded {
    maps: Maps,
    _programs: Vec<Attached>,
    follows_rings: bool,
    follows_devices: bool,
}

impl Loaded {
    fn new() -> Result<Self> {
        ensure!(procfs::is_in_first_pid_namespace(), "BPF does not number processes as this container does");
        // Before Linux 5.11, maps count as locked memory.
        let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None });
        let cpus = procfs::online_cpus().into_iter().max().unwrap_or(0) as usize + 1;
        let maps = Maps::new(cpus).map_err(|error| match error.kind() {
            io::ErrorKind::PermissionDenied => anyhow!("this user may not use BPF"),
            _ => anyhow!("the kernel refuses BPF: {error}"),
        })?;
        maps.sums[0]
            .take_all::<{ key::WORDS }, 4>()
            .ok()
            .context("the kernel's BPF is older than Linux 5.6's")?;
        let btf = Btf::of_kernel().ok().context("the kernel has no BTF that can be read")?;
        let cast = btf.cast();
        // Each group is listed so that what ends something is attached before what starts it.
        let attach = |group: &[(&CStr, Writer)]| -> io::Result<Vec<Attached>> {
            let attach = |&(tracepoint, write): &(&CStr, Writer)| {
                let with = |cast| {
                    let mut code = Code::new(cast);
                    let program = Program::begin(&mut code, &maps, &btf)?;
                    write(&mut code, &program)
                        .logged(format_args!("write the program for {tracepoint:?}"))?;
                    Attached::new(tracepoint, code)
                };
                // Only a JIT can call a cast.
                with(cast).or_else(|error| if cast.is_some() { with(None) } else { Err(error) })
            };
            group.iter().map(attach).collect()
        };
        let mut programs = attach(&[
            (c"sched_process_exit", system_calls::end),
            (c"sched_process_fork", system_calls::fork),
            (c"sys_exit", system_calls::exit),
            (c"sys_enter", system_calls::enter),
        ])
        .context("the kernel refuses farprof's BPF programs")?;
        let rings = attach(&[(c"io_uring_complete", requests::complete)]).ok().and_then(|mut both| {
            // It was renamed in Linux 6.3.
            let names = [c"io_uring_submit_req", c"io_uring_submit_sqe"];
            both.extend(names.into_iter().find_map(|name| attach(&[(name, requests::submit)]).ok())?);
            Some(both)
        });
        let devices =
            attach(&[(c"block_rq_complete", requests::finish), (c"block_bio_queue", requests::queue)]).ok();
        let (follows_rings, follows_devices) = (rings.is_some(), devices.is_some());
        programs.extend(rings.into_iter().chain(devices).flatten());
        maps.list_calls(follows_rings)?;
        Ok(Self { maps, _programs: programs, follows_rings, follows_devices })
    }
}

pub struct CountedIo {
    loaded: Loaded,
    control: [u64; control::WORDS],
    /// In the order of each CPU's outputs.
    events: [EventId; OUTPUTS_A_CPU],
    outputs: Vec<Event>,
    faults: Faults,
    rows: Rows,
    sites: Sites,
    names: FxHashMap<u64, Rc<str>>,
    devices: FxHashMap<u32, Rc<str>>,
    scratch: SampleScratch,
    round_began: u64,
    /// The middle of the round whose table waits to be read, and when it may be.
    settling: Option<(u64, u64)>,
    status: [u64; status::WORDS],
}

impl CountedIo {
    /// The first step, which changes nothing of the run if it fails. The error completes "since ...".
    pub fn load(setup: &Setup) -> Result<Loaded> {
        let capabilities = setup.perf.capabilities().map_err(|refused| anyhow!(refused.0.text))?;
        let loaded = Loaded::new()?;
        ensure!(capabilities.kernel, "this user may not use perf events in the kernel");
        Ok(loaded)
    }

    pub fn start(loaded: Loaded, setup: &mut Setup) -> Result<Self> {
        let rings =
            RING_BYTES.map(|bytes| setup.perf.add_side_ring(SideRing { bytes, reports_losses: false }));
        let faults = Faults::new(rings[1], setup.perf);
        let events = std::array::from_fn(|output| {
            let mut attr = counting_attr(abi::PERF_TYPE_SOFTWARE, abi::PERF_COUNT_SW_BPF_OUTPUT.into());
            attr.sample_period = 1;
            attr.set_exclude_callchain_kernel(1);
            setup.perf.add(PerfEvent {
                // This source opens them, on whole CPUs. They are silent but for what the programs send.
                cpus: Some(Vec::new()),
                fields: fields::RAW,
                stack: output != REMAP_OUTPUT,
                side_ring: Some(rings.get(output / 2).copied().unwrap_or(faults.ring)),
                ..PerfEvent::new(attr)
            })
        });
        let mut control = [0; control::WORDS];
        control[control::IS_PAUSED] = setup.paused.into();
        control[control::FOLLOWS_ALL] = (*setup.subject == Subject::System).into();
        loaded.maps.control.set(&[0], &control)?;
        if let Some(pid) = setup.subject.launched() {
            loaded.maps.followed.set(&[pid.into()], &[AWAITS_EXEC])?;
        }
        let (outputs, sites, names, devices, scratch, status) = Default::default();
        let (rows, round_began, settling) = (Rows::new(setup.sink), 0, None);
        Ok(Self {
            loaded,
            control,
            events,
            outputs,
            faults,
            rows,
            sites,
            names,
            devices,
            scratch,
            round_began,
            settling,
            status,
        })
    }

    fn open_outputs(&mut self, cx: &mut Context) -> Result<()> {
        let stream = cx.perf.stream().context("the perf events are not open")?;
        for (output, id) in self.events.into_iter().enumerate() {
            let mut attr = stream.attributes(id);
            // Go's stacks need it.
            attr.set_exclude_callchain_user(0);
            if output % 2 == 1 {
                attr.sample_stack_user = attr.sample_stack_user.min(SHALLOW_STACK_BYTES);
            }
            for (cpu, event) in stream.open_on_each_cpu(id, &attr).context("cannot open BPF's perf events")? {
                let index = cpu as usize * OUTPUTS_A_CPU + output;
                self.loaded.maps.outputs.set(&[index as u64], &[event.as_fd().as_raw_fd() as u64])?;
                self.outputs.push(event);
            }
        }
        Ok(())
    }

    fn set(&mut self, word: usize, value: u64) {
        self.control[word] = value;
        let _ = self.loaded.maps.control.set(&[0], &self.control);
    }

    fn name(&mut self, object: u64) -> Rc<str> {
        if self.names.len() >= KEPT_NAMES {
            self.names.clear();
        }
        let spell = || match self.loaded.maps.names.get(&[object]) {
            Some(words) => naming::spell(&words).into(),
            None => if object == 0 { NO_OBJECT } else { "[name lost]" }.into(),
        };
        self.names.entry(object).or_insert_with(spell).clone()
    }

    fn write(&mut self, key: &Key, at: Moment, stack: Stack, sums: Sums, sink: &mut Sink) {
        let [op, class, ..] = key[key::KIND].to_le_bytes();
        let Some(op) = Op::numbered(op).filter(|op| *op != Op::EnterRing) else { return };
        let name = self.name(key[key::OBJECT]);
        let (device, object);
        let kind = match i64::from(class) {
            key::UNSEEN => return self.rows.write_unseen(at, op, sums, sink),
            key::DEVICE => {
                let number = (key[key::KIND] >> 32) as u32;
                device = self.devices.entry(number).or_insert_with(|| device_name(number)).clone();
                object = (key[key::OBJECT] != 0).then_some(&*name);
                Kind::Device(&device)
            }
            _ => {
                object = Some(&*name);
                if i64::from(class) == key::SOURCE { Kind::Source } else { Kind::Call(class.into()) }
            }
        };
        if op == Op::Submit {
            let ring = match self.loaded.follows_rings {
                true => "io_uring's multishot requests and those with no completion",
                false => "io_uring, which needs Linux 6.0",
            };
            let text = format!(
                "Some asynchronous requests count only as io-op=submit, with no files or bytes: Linux AIO, or {ring}."
            );
            mark_incomplete(at, text, sink);
        }
        self.rows.write(at, What { op, object, kind }, stack, sums, sink);
    }

    fn take_sample(&mut self, sample: &PerfSample, at: Moment, event: EventId, sink: &mut Sink) {
        let words: Vec<u64> = sample.raw.as_chunks().0.iter().map(|word| u64::from_ne_bytes(*word)).collect();
        let Some((key, rest)) = words.split_first_chunk::<{ key::WORDS }>() else { return };
        let Some((sums, [is_drawn, ..])) = rest.split_first_chunk() else { return };
        if event == self.events[REMAP_OUTPUT] {
            return self.faults.remap(at.pid, key[0], key[1], key[2]);
        }
        let stack = user_stack(sample, at, &mut self.scratch, sink);
        self.sites.add(site_of(key), &stack, *sums, *is_drawn != 0);
        self.write(key, at, Stack::Own(&stack), *sums, sink);
    }

    /// Writes a table's sums, as of `time`.
    fn read_table(&mut self, table: u64, time: u64, sink: &mut Sink) {
        let counted = self.loaded.maps.sums[table as usize].take_all().unwrap_or_else(|error| {
            sink.warn(format!("Some calls are missing, since a BPF map could not be read: {error}."));
            Vec::new()
        });
        for (key, sums) in counted {
            let task = key[key::TASK];
            let at = Moment { time, pid: (task >> 32) as u32, tid: task as u32, cpu: UNKNOWN_CPU };
            for (stack, sums) in self.sites.share(site_of(&key), sums) {
                self.write(&key, at, stack.as_deref().map_or(Stack::Unknown, Stack::Inferred), sums, sink);
            }
        }
        self.sites.next_round();
        self.faults.write(&mut self.rows, sink);

        let status = self.loaded.maps.status.get(&[0]).unwrap_or(self.status);
        let before = std::mem::replace(&mut self.status, status);
        if status[status::OVERFLOWS] > before[status::OVERFLOWS] {
            let at = Moment { time, cpu: UNKNOWN_CPU, ..Moment::default() };
            let sums = std::array::from_fn(|metric| {
                status[status::LEFT_OUT + metric] - before[status::LEFT_OUT + metric]
            });
            self.rows.write_left_out(at, sums, sink);
            let text = "A BPF table was full, so some I/O is [unsampled] or missing: the subject has tens of thousands \
                        of threads, or used as many files in a moment. Record a part of it.";
            mark_incomplete(at, text.to_owned(), sink);
        }
    }
}

fn site_of(key: &Key) -> Site {
    let pid = (key[key::TASK] >> 32) as u32;
    Site::new(key, [(pid, key[key::CALLERS]), (pid, key[key::PLACE])])
}

/// Inside the kernel, a device's minor number has 20 bits.
fn device_name(number: u32) -> Rc<str> {
    let numbers = format!("{}:{}", number >> 20, number & 0xf_ffff);
    std::fs::read_link(format!("/sys/dev/block/{numbers}"))
        .map_or(numbers, |path| procfs::name_of(&path))
        .into()
}

impl Source for CountedIo {
    fn method(&self) -> Option<MethodPart> {
        let devices = if self.loaded.follows_devices { "" } else { ", without block devices" };
        let description = format!("BPF counts every call, and takes the stacks of some{devices}");
        Some(MethodPart { name: "bpf", description, metric: Some((Rank::Main, IO_BYTES.to_owned())) })
    }

    fn attach(&mut self, pids: &[u32], cx: &mut Context) -> Result<()> {
        if self.outputs.is_empty() {
            self.open_outputs(cx)?;
            if self.control[control::FOLLOWS_ALL] != 0 {
                procfs::pids().into_iter().for_each(|pid| self.faults.adopt(pid));
            }
        }
        for &pid in pids {
            self.loaded
                .maps
                .followed
                .set(&[pid.into()], &[RECORDED])
                .context("cannot follow so many processes")?;
            self.faults.adopt(pid);
        }
        Ok(())
    }

    fn deadline(&self) -> u64 {
        self.settling.map_or(self.round_began + ROUND, |(_, settled)| settled)
    }

    fn record(&mut self, record: &Record, event: Option<EventId>, sink: &mut Sink) {
        match (&record.body, event) {
            (Body::Sample(sample), Some(event)) if self.events.contains(&event) => {
                self.take_sample(sample, record.at, event, sink);
            }
            _ => self.faults.record(record, event, sink),
        }
    }

    fn ready(&mut self, _is_readable: bool, cx: &mut Context) {
        let (now, other) = (cx.sink.now(), self.control[control::TABLE] ^ 1);
        if now < self.deadline() {
            return;
        }
        match self.settling.take() {
            Some((time, _)) => self.read_table(other, time, cx.sink),
            None => {
                self.set(control::TABLE, other);
                let began = std::mem::replace(&mut self.round_began, now);
                self.settling = Some((began.midpoint(now), cx.sink.now() + SETTLING));
            }
        }
    }

    fn prepare_pause(&mut self, paused: bool, _cx: &mut Context) {
        self.set(control::IS_PAUSED, paused.into());
    }

    /// Nothing is added during a pause, so both tables can be read, and their rows get times before it.
    fn set_paused(&mut self, paused: bool, cx: &mut Context) {
        let (now, table) = (cx.sink.now(), self.control[control::TABLE]);
        let time = std::mem::replace(&mut self.round_began, now).min(now).midpoint(now);
        if paused {
            let earlier = self.settling.take().map_or(time, |(time, _)| time);
            self.read_table(table ^ 1, earlier, cx.sink);
            self.read_table(table, time, cx.sink);
        }
    }

    fn finish(&mut self, end: End, cx: &mut Context) {
        let (table, time) = (self.control[control::TABLE], self.round_began.min(end.time).midpoint(end.time));
        self.read_table(table ^ 1, self.settling.map_or(time, |(time, _)| time), cx.sink);
        self.read_table(table, time, cx.sink);
    }
}
