//! The collector's end: a thread that feeds the symbolizer, and restarts it when it dies.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use farprof_log::{Logged, info};
use farprof_symbols::Depth;
use farprof_wire::collector::{LoginUser, Naming};
use farprof_wire::*;
use rustc_hash::{FxHashMap, FxHashSet};

use super::log;
use super::protocol::{Batch, Death, Reply, Request, Stamp, send_file};

/// A symbolizer that spends this long on one module, even on a busy machine, is stuck.
const PATIENCE: Duration = Duration::from_secs(120);

struct ModuleFile {
    module: Module,
    file: Option<Arc<File>>,
    root: Option<Arc<File>>,
    depth: Depth,
    /// Why the symbolizer died, the last time that it read this module.
    death: Option<Death>,
    stamp: Option<Stamp>,
}

enum Job {
    Add(ModuleId, ModuleFile),
    Retire(ModuleId),
    Name { segment: u32, new_frames: Vec<Frame>, leaves: Vec<Frame>, sources: Vec<(ModuleId, SourceSpan)> },
}

/// None of its calls but [`SymbolizerHandle::finish`] waits.
pub struct SymbolizerHandle {
    jobs: mpsc::Sender<Job>,
    thread: JoinHandle<()>,
}

impl SymbolizerHandle {
    /// `deliver` takes the chunks of names, on another thread, and may block.
    pub fn spawn(
        naming: &Naming,
        user: LoginUser,
        deliver: impl Fn(SealedChunk) + Send + 'static,
    ) -> io::Result<Self> {
        let process = Some(Process::start(naming, user)?);
        let feeder = Feeder {
            naming: naming.clone(),
            user,
            deliver,
            process,
            sources: FxHashMap::default(),
            retired: FxHashMap::default(),
            segment: None,
        };
        let (jobs, queue) = mpsc::channel();
        let thread = thread::Builder::new().name("symbolizer".to_owned()).spawn(|| feeder.run(queue))?;
        Ok(Self { jobs, thread })
    }

    /// One that names nothing, for tests that have no agent to start.
    #[cfg(test)]
    pub fn idle() -> Self {
        Self { jobs: mpsc::channel().0, thread: thread::spawn(|| {}) }
    }

    /// Call it before the module's first frame. `elf` is the very file that was mapped, as
    /// it was at `stamp`, and `root` is its process's root directory.
    pub fn add_module(
        &self,
        id: ModuleId,
        module: &Module,
        elf: Option<Arc<File>>,
        stamp: Option<Stamp>,
        root: Option<Arc<File>>,
    ) {
        let file = match module.kind {
            ModuleKind::Kernel => File::open("/proc/kallsyms").ok_or_log("open /proc/kallsyms").map(Arc::new),
            _ => elf,
        };
        let _ = self.jobs.send(Job::Add(
            id,
            ModuleFile { module: module.clone(), file, root, depth: Depth::Lines, death: None, stamp },
        ));
    }

    /// Nothing maps the module any more. Its file is closed once a whole segment has had no frame of it.
    pub fn retire_module(&self, id: ModuleId) {
        let _ = self.jobs.send(Job::Retire(id));
    }

    /// Call it once the flush's own chunks are queued. `sources` are as for [`Batch::sources`].
    pub fn name(&self, flushed: &Flushed, sources: Vec<(ModuleId, SourceSpan)>) {
        let (new_frames, leaves) = (flushed.new_frames.clone(), flushed.leaves.clone());
        let _ = self.jobs.send(Job::Name { segment: flushed.segment, new_frames, leaves, sources });
    }

    /// Waits for the last names, and for the code and source of hot functions.
    pub fn finish(self) {
        drop(self.jobs);
        let _ = self.thread.join();
    }
}

struct Process {
    child: Child,
    socket: UnixStream,
    added: FxHashSet<ModuleId>,
    log: Option<JoinHandle<()>>,
}

impl Process {
    fn start(naming: &Naming, user: LoginUser) -> io::Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("farprof-agent")
            .arg("name")
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        if rustix::process::geteuid().as_raw() != user.uid {
            command.uid(user.uid).gid(user.gid);
        }
        log::ask(&mut command);
        let mut child = command.spawn()?;
        let process = Self { log: log::forward(&mut child), child, socket, added: FxHashSet::default() };
        link::send(&process.socket, &Request::Start(naming.clone()))?;
        Ok(process)
    }

    /// Why it gave `error` in place of an answer.
    fn death(mut self, error: &io::Error) -> Death {
        if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut) {
            return Death::Stuck;
        }
        // One that is still alive ends when its socket closes. A kill of ours would hide the cause.
        let _ = self.socket.shutdown(Shutdown::Both);
        let status = self.child.wait().ok().inspect(|status| info!("the symbolizer has ended with {status}"));
        match status.and_then(|status| status.signal()) {
            Some(libc::SIGKILL | libc::SIGTERM) => Death::Killed,
            _ => Death::Crashed,
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if let Some(log) = self.log.take() {
            let _ = log.join();
        }
    }
}

struct Feeder<Deliver> {
    naming: Naming,
    user: LoginUser,
    deliver: Deliver,
    process: Option<Process>,
    sources: FxHashMap<ModuleId, ModuleFile>,
    /// Modules that nothing maps, each with whether it may have frames in this segment.
    retired: FxHashMap<ModuleId, bool>,
    segment: Option<u32>,
}

impl<Deliver: Fn(SealedChunk)> Feeder<Deliver> {
    fn run(mut self, queue: mpsc::Receiver<Job>) {
        for job in queue {
            match job {
                Job::Add(id, source) => drop(self.sources.insert(id, source)),
                Job::Retire(id) => drop(self.retired.insert(id, true)),
                Job::Name { segment, new_frames, leaves, sources } => {
                    if self.segment != Some(segment) {
                        self.end_segment();
                        self.segment = Some(segment);
                    }
                    self.name(segment, &new_frames, &leaves, sources);
                }
            }
        }
        self.end_segment();
    }

    fn end_segment(&mut self) {
        let unused = self.retired.extract_if(|_, is_used| !std::mem::take(is_used));
        let forgotten: Vec<_> = unused.map(|(id, _)| id).collect();
        for id in &forgotten {
            self.sources.remove(id);
        }
        if let (Some(_), Some(process)) = (self.segment, &mut self.process) {
            for id in &forgotten {
                process.added.remove(id);
            }
            let _ = self.ask(&Request::EndSegment { forgotten });
        }
    }

    fn name(
        &mut self,
        segment: u32,
        new_frames: &[Frame],
        leaves: &[Frame],
        sources: Vec<(ModuleId, SourceSpan)>,
    ) {
        let mut batches = BTreeMap::<_, Batch>::new();
        for frame in new_frames {
            batches.entry(frame.module).or_default().new_addresses.push(frame.address);
        }
        for frame in leaves {
            batches.entry(frame.module).or_default().leaves.push(frame.address);
        }
        for (module, span) in sources {
            batches.entry(module).or_default().sources.push(span);
        }
        for module in batches.keys() {
            self.retired.entry(*module).and_modify(|is_used| *is_used = true);
        }
        let modules = batches.into_iter().map(|(module, batch)| Batch { module, ..batch }).collect();
        let mut request = Request::Name { segment, modules };
        // A death that no module caused, such as a kill from outside, gets one more try.
        let mut spare_tries = 1;
        loop {
            if let Request::Name { modules, .. } = &mut request {
                modules.retain(|batch| self.sources.contains_key(&batch.module));
            }
            match self.ask(&request) {
                Ok(()) => return,
                Err(Some(_)) => {}
                Err(None) if spare_tries > 0 => spare_tries -= 1,
                Err(None) => {
                    let text = "The process that names functions on the target keeps failing, so some have no names. \
                                Run `farprof finalize` with --target or --search-dir.";
                    let note = Record::Note(Note { doubt: Doubt::Detail, text: text.to_owned() });
                    self.sources.clear();
                    return (self.deliver)(Record::seal(RUN_SEGMENT, &[note]));
                }
            }
        }
    }

    /// If the symbolizer dies, gives the module that it was reading, of which less is read next time.
    fn ask(&mut self, request: &Request) -> Result<(), Option<ModuleId>> {
        if matches!(request, Request::Name { modules, .. } if modules.is_empty()) {
            return Ok(());
        }
        let mut reading = None;
        let Err(error) = self.exchange(request, &mut reading) else { return Ok(()) };
        let path =
            reading.and_then(|id| self.sources.get(&id)).map_or("no module", |source| &source.module.path);
        info!("the symbolizer failed while it read {path}, and is restarted when needed: {error}");
        let death = self.process.take().map_or(Death::Crashed, |process| process.death(&error));
        let (Some(id), Some(segment)) = (reading, self.segment) else { return Err(None) };
        let earlier = self.sources.get_mut(&id).and_then(|source| source.death.replace(death));
        // One kill from outside may have nothing to do with the module.
        if matches!((earlier, death), (None, Death::Killed)) {
            return Err(reading);
        }
        match self.sources.get_mut(&id).map(|source| &mut source.depth) {
            Some(depth @ Depth::Lines) => *depth = Depth::Symbols,
            Some(depth @ Depth::Symbols) => *depth = Depth::Bounds,
            _ => {
                self.sources.remove(&id);
                let advice = Some(format!(
                    "{} Give a copy of it to `farprof finalize --search-dir DIR`.",
                    death.explanation("file")
                ));
                let status = SymbolStatus { advice, ..SymbolStatus::default() };
                (self.deliver)(Record::seal(segment, &[Record::SymbolStatus(id, status)]));
            }
        }
        Err(reading)
    }

    fn exchange(&mut self, request: &Request, reading: &mut Option<ModuleId>) -> io::Result<()> {
        let process = match &mut self.process {
            Some(process) => process,
            none => none.insert(Process::start(&self.naming, self.user)?),
        };
        if let Request::Name { modules, .. } = request {
            for id in modules.iter().map(|batch| batch.module).filter(|id| process.added.insert(*id)) {
                let ModuleFile { module, file, root, depth, death, stamp } = &self.sources[&id];
                link::send(
                    &process.socket,
                    &Request::Add { id, module: module.clone(), depth: *depth, death: *death, stamp: *stamp },
                )?;
                send_file(&process.socket, file.as_deref())?;
                send_file(&process.socket, root.as_deref())?;
            }
        }
        link::send(&process.socket, request)?;
        loop {
            match link::receive(&process.socket)? {
                Reply::Reading(id) => *reading = Some(id),
                Reply::Chunk(chunk) => (self.deliver)(chunk),
                Reply::Done => return Ok(()),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_from_outside_is_told_from_a_crash() {
        let death = |script, kind: io::ErrorKind| {
            let child = Command::new("sh").args(["-c", script]).spawn().unwrap();
            let socket = UnixStream::pair().unwrap().0;
            Process { child, socket, added: FxHashSet::default(), log: None }.death(&kind.into())
        };
        assert!(matches!(death("kill -KILL $$", io::ErrorKind::UnexpectedEof), Death::Killed));
        assert!(matches!(death("ulimit -c 0; kill -ABRT $$", io::ErrorKind::UnexpectedEof), Death::Crashed));
        assert!(matches!(death("exec sleep 100", io::ErrorKind::WouldBlock), Death::Stuck));
    }
}
