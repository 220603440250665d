//! Names JIT code from the symbol file that its runtime writes for Linux perf.
//!
//! Executable memory that belongs to no file is taken to be JIT code. When a stack has a frame there, the
//! new part of the process's perf map (`/tmp/perf-PID.map`) or jitdump is read (`symbol_file`). Addresses
//! get reused, so each sample is given the function that was at its address at its time (`code`).
//! JIT code is unwound by frame pointers. Where those would skip a caller, the stack is unwound again
//! with a rule from the jitdump or from the instructions (`rules`).
//!
//! Invariant: a file is read only if the process could have written it. It must belong to the process's
//! user or to root, and be no older than the process.

mod code;
mod reuse;
mod rules;
pub mod symbol_file;

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;

use farprof_capture::{LoadedModule, MappedFile, TaskEvent, Tasks, Walked};
use farprof_log::{Logged, info};
use farprof_sys::clock::{self, RunClock, SECOND};
use farprof_sys::procfs;
use farprof_wire::{Doubt, Frame, ModuleId, ModuleKind, Note};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::{Mode, OFlags};

use self::code::GeneratedCode;
use self::reuse::SampledBytes;
use self::symbol_file::{Format, SymbolFile};
use crate::names::FrameNames;
use crate::{Context, Rewritten, Runtime, Setup};

const UNNAMED: &str = "[unnamed JIT code]";
/// Fewer samples than this get no note: many programs run a few generated stubs and have no names for them.
const NOTABLE_SAMPLES: u64 = 10;
/// A perf map's lines are dated by when they are read, so it is read often for this long after an address
/// is reused.
const CHURN_NS: u64 = 2 * SECOND;
/// A file's times come from a coarser clock than the process's start.
const CLOCK_SLACK_SECONDS: f64 = 0.05;

/// What is needed to find a process's symbol file. It is gathered early, since a JVM writes its map only
/// as it exits.
struct ProcessInfo {
    /// In its own namespace.
    pid: u32,
    /// Its own /tmp.
    temporary: Option<OwnedFd>,
    uid: u32,
    /// In seconds since 1970.
    started: f64,
    /// How far the times in its jitdump are ahead of ours.
    clock_offset: u64,
    is_jvm: bool,
    /// The flags to suggest: one note for when there are no names, and one for when stacks may be cut.
    advice: (&'static str, Option<&'static str>),
}

#[derive(Default)]
struct Process {
    info: Option<ProcessInfo>,
    file: Option<SymbolFile>,
    read_at: Option<u64>,
    code: GeneratedCode,
    samples: u64,
    sampled_bytes: SampledBytes,
    has_replaced_code: bool,
}

pub(crate) struct Jit {
    names: FrameNames,
    clock: RunClock,
    /// The modules that stand for executable memory with no file.
    generated: FxHashSet<ModuleId>,
    processes: FxHashMap<u32, Process>,
}

const OTHER_ADVICE: &str = "Generated code has no names, since its process wrote no /tmp/perf-PID.map or jitdump. \
                            Turn on its runtime's support for Linux perf.";
const NODE_ADVICE: &str = "JavaScript functions have no names. A Node.js that farprof cannot read can list them: run it with `--perf-basic-prof \
                           --interpreted-frames-native-stack`, which NODE_OPTIONS can hold.";
const JVM_ADVICE: &str = "Java methods have no names. A JVM that farprof cannot read can list them: run java with `-XX:+PreserveFramePointer \
                          -XX:-MethodFlushing -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit`, or run `jcmd PID \
                          Compiler.perfmap` during the recording.";
const JVM_CALLERS: &str =
    "Java stacks may be cut or lack callers. Run java with `-XX:+PreserveFramePointer`.";
const JVM_REPLACED: &str = "The JVM put other methods where some were sampled, so those are [replaced JIT code]. \
                            Run java with `-XX:-MethodFlushing` to keep their names.";
const DOTNET_ADVICE: &str = ".NET methods have no names. Set DOTNET_PerfMapEnabled=1.";
const TOO_MANY_FUNCTIONS: &str =
    "Some generated code has no names: its process described over 1,048,576 functions at one time.";

impl ProcessInfo {
    fn of(pid: u32) -> Option<Self> {
        let task = procfs::live_directory(pid);
        let status = procfs::read_text(format!("{task}/status"))?;
        let last_number = |key| procfs::field(&status, key)?.split_ascii_whitespace().last()?.parse().ok();
        let text_of = |file| {
            String::from_utf8_lossy(&std::fs::read(format!("{task}/{file}")).unwrap_or_default()).into_owned()
        };
        let maps = text_of("maps");
        let is_jvm = maps.contains("/libjvm.so");
        let advice = if is_jvm {
            let keeps_frames =
                ["cmdline", "environ"].iter().any(|file| text_of(file).contains("+PreserveFramePointer"));
            (JVM_ADVICE, (!keeps_frames).then_some(JVM_CALLERS))
        } else if ["/node\n", "/nodejs\n", "/libnode."].iter().any(|file| maps.contains(file)) {
            (NODE_ADVICE, None)
        } else if maps.contains("/libcoreclr.so") {
            (DOTNET_ADVICE, None)
        } else {
            (OTHER_ADVICE, None)
        };
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        Some(Self {
            pid: last_number("NStgid").unwrap_or(pid),
            temporary: rustix::fs::open(format!("{task}/root/tmp"), flags, Mode::empty())
                .ok_or_log(format_args!("open {task}/root/tmp")),
            uid: last_number("Uid")?,
            started: procfs::start_time(pid)?,
            clock_offset: clock::offset_of(pid),
            is_jvm,
            advice,
        })
    }

    /// `path` is absolute, or in the process's /tmp.
    fn open(&self, path: &[u8], format: Format) -> Option<SymbolFile> {
        // Check what it is before opening it: a pipe could block, and a device could have side effects.
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let name = String::from_utf8_lossy(path);
        let found = rustix::fs::openat(self.temporary.as_ref()?, path, flags, Mode::empty());
        let found = File::from(found.ok_or_log(format_args!("find the JIT's {name}"))?);
        let about = found.metadata().ok()?;
        let written = about.mtime() as f64 + about.mtime_nsec() as f64 / 1e9;
        let is_own = [self.uid, 0].contains(&about.uid()) && written + CLOCK_SLACK_SECONDS >= self.started;
        if !about.is_file() || !is_own {
            info!("ignoring {name}: it is no plain file, is another user's, or is older than its process");
            return None;
        }
        let file = File::open(format!("/proc/self/fd/{}", found.as_raw_fd()));
        Some(SymbolFile::new(file.ok_or_log(format_args!("open the JIT's {name}"))?, format))
    }
}

impl Process {
    fn new(pid: u32) -> Self {
        Self { info: ProcessInfo::of(pid), ..Self::default() }
    }

    /// Whether its names come from a map that lists only the code of one moment.
    fn may_replace_unannounced(&self) -> bool {
        self.info.as_ref().is_some_and(|info| info.is_jvm)
            && !self.file.as_ref().is_some_and(SymbolFile::is_dump)
    }

    /// `since` is the time of the first sample that needs names. Times are the monotonic clock's.
    fn read(&mut self, since: u64) {
        if let (None, Some(info)) = (&self.file, &self.info) {
            self.file = info.open(format!("perf-{}.map", info.pid).as_bytes(), Format::Map);
        }
        let before = self.read_at.replace(clock::monotonic().0);
        let loads = self.file.as_mut().map(SymbolFile::read).unwrap_or_default();
        let written = (before.unwrap_or(since), clock::monotonic().0);
        let offset = self.info.as_ref().map_or(0, |info| info.clock_offset);
        for mut load in loads {
            load.time = load.time.map(|time| time.wrapping_sub(offset));
            self.code.add(load, written);
        }
    }

    fn finish(mut self, names: &mut FrameNames, notes: &mut Vec<Note>) {
        if self.samples == 0 {
            return;
        }
        self.read(0);
        if let Some(load) = self.file.as_mut().and_then(SymbolFile::unterminated_line) {
            self.code.add(load, (self.read_at.unwrap_or(0), clock::monotonic().0));
        }
        self.code.advance(u64::MAX, names);
        let (no_names, callers) = self.info.map_or((OTHER_ADVICE, None), |info| info.advice);
        let mut note = |text: &str, doubt| notes.push(Note { doubt, text: text.to_owned() });
        if self.samples >= NOTABLE_SAMPLES {
            if !self.code.has_names() {
                note(no_names, Doubt::Nothing);
            } else if self.has_replaced_code {
                note(JVM_REPLACED, Doubt::Nothing);
            }
            if self.code.has_too_many_functions {
                note(TOO_MANY_FUNCTIONS, Doubt::Detail);
            }
            if let Some(text) = callers {
                note(text, Doubt::Detail);
            }
        }
    }
}

impl Jit {
    pub fn new(setup: &mut Setup) -> Self {
        let names = FrameNames::new(ModuleKind::Jit, "[jit]", UNNAMED, setup);
        Self { names, clock: setup.clock, generated: FxHashSet::default(), processes: FxHashMap::default() }
    }

    fn mapped(&mut self, pid: u32, mapped: &MappedFile, module: &LoadedModule) {
        let file_name = module.definition.path.rsplit('/').next().unwrap_or_default();
        if file_name.starts_with("jit-") && file_name.ends_with(".dump") {
            let process = self.processes.entry(pid).or_default();
            // Mappings may be learnt more than once.
            if process.file.as_ref().is_some_and(SymbolFile::is_dump) {
                return;
            }
            process.info = ProcessInfo::of(pid);
            let path = [format!("/proc/{pid}/root").as_bytes(), mapped.path].concat();
            let dump =
                process.info.as_ref().and_then(|info| info.open(&path, Format::Dump(Default::default())));
            process.file = dump.or(process.file.take());
        } else if module.elf().is_none()
            && (mapped.is_anonymous()
                || file_name.starts_with("memfd:") && !file_name.starts_with("memfd:farprof-"))
        {
            self.generated.insert(module.id);
            // A brief process may have ended by the time that its samples are taken in.
            self.processes.entry(pid).or_insert_with(|| Process::new(pid));
        }
    }

    fn end_process(&mut self, pid: u32, notes: &mut Vec<Note>) {
        if let Some(process) = self.processes.remove(&pid) {
            process.finish(&mut self.names, notes);
        }
    }
}

impl Runtime for Jit {
    fn observe(&mut self, event: &TaskEvent, module: Option<&LoadedModule>, context: &mut Context) {
        match (*event, module) {
            (TaskEvent::Map { pid, mapped }, Some(module)) => self.mapped(pid, &mapped, module),
            // The pid may be that of an earlier process.
            (TaskEvent::Fork { pid, parent_pid, .. }, _) if pid != parent_pid => {
                self.end_process(pid, &mut context.notes)
            }
            (TaskEvent::Name { pid, exec: true, .. }, _) => self.end_process(pid, &mut context.notes),
            _ => {}
        }
    }

    fn is_in_use(&self) -> bool {
        !self.generated.is_empty()
    }

    fn tick(&mut self, tasks: &Tasks, is_last: bool, context: &mut Context) {
        for (pid, process) in &mut self.processes {
            for range in process.sampled_bytes.take_replaced(*pid) {
                process.code.replace_unannounced(range, &mut self.names);
                process.has_replaced_code = true;
            }
        }
        for (_, ended) in self.processes.extract_if(|pid, _| is_last || !tasks.is_alive(*pid)) {
            ended.finish(&mut self.names, &mut context.notes);
        }
        // A map that is written on request, as by `jcmd`, names samples that came before it.
        for process in self.processes.values_mut() {
            if let Some(time) = process.read_at {
                process.read(time);
                process.code.advance(time, &mut self.names);
            }
        }
    }

    fn naming_at_exit(&self) -> Vec<u32> {
        self.processes.iter().filter(|(_, process)| process.code.lacks_names()).map(|(pid, _)| *pid).collect()
    }

    fn names(&mut self) -> Option<&mut FrameNames> {
        Some(&mut self.names)
    }

    fn forget_old_frames(&mut self) {
        for process in self.processes.values_mut() {
            process.code.forget_sites(&mut self.names);
        }
    }

    fn rewrite(&mut self, walked: &mut Walked, frames: &mut Vec<Frame>, context: &mut Context) -> Rewritten {
        let is_generated = |frame: &Frame| self.generated.contains(&frame.module);
        if !self.is_in_use() || !frames.iter().any(is_generated) {
            return Rewritten::No;
        }
        let time =
            if walked.is_still { clock::monotonic().0 } else { self.clock.monotonic_at(walked.at.time).0 };
        let pid = walked.at.pid;
        let process = self.processes.entry(pid).or_insert_with(|| Process::new(pid));
        if process.read_at.is_some() && process.file.is_none() && context.self_described.contains(&pid) {
            return Rewritten::No;
        }
        if process.read_at.is_none_or(|read_at| read_at < time) {
            process.read(time);
        }
        process.code.advance(time, &mut self.names);
        process.samples += 1;
        if !walked.is_still && process.code.last_untimed_reuse.is_some_and(|last| time < last + CHURN_NS) {
            context.schedule.sampled(walked, false);
        }

        let first_user = frames.len() - walked.cursors.len();
        let is_in_generated = frames.get(first_user).is_some_and(is_generated);
        let leaf = is_in_generated.then(|| walked.cursors[0].pc);
        let edge = leaf.and_then(|pc| rules::rule_at_edge(walked.at.tid, pc));
        let rule_at = |address| process.code.rule(address).or(edge.filter(|_| leaf == Some(address)));
        if walked.cursors.iter().any(|cursor| rule_at(cursor.address()).is_some()) {
            walked.walk_again(frames, rule_at);
        }
        for (frame, cursor) in frames.iter_mut().rev().zip(walked.cursors.iter().rev()) {
            if is_generated(frame) {
                if process.may_replace_unannounced() {
                    process.sampled_bytes.note(walked.at.tid, cursor.address());
                }
                *frame = process.code.frame(cursor.address(), time, &mut self.names);
            }
        }
        Rewritten::InPlace
    }
}
