//! The symbolizer's process. It has the login user's rights, and opens no module by its path.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use farprof_elf::Elf;
use farprof_log::{Logged, info};
use farprof_symbols::*;
use farprof_wire::collector::Naming;
use farprof_wire::{Module, ModuleId, ModuleKind, SymbolStatus, link};
use rustc_hash::FxHashMap;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::heat::Heat;
use farprof_collector::symbolizer::protocol::{Batch, Death, Reply, Request, Stamp, receive_file};

/// Lower still, and a run on a busy machine would be slow to end.
const NICENESS: i32 = 5;
/// Private memory. Mapped files have the rest of 256 MB, and are let go as they are read.
const MAX_MEMORY: u64 = 208 << 20;
const MIN_MEMORY: u64 = 16 << 20;
/// Where memory is scarce it has one part in this many, and at least enough for a kernel's names.
const SCARCE_SHARE: u64 = 16;
const MIN_SCARCE_MEMORY: u64 = 5 << 20;

fn scarce_allowance() -> Option<u64> {
    farprof_sys::scarce_memory().map(|free| (free / SCARCE_SHARE).max(MIN_SCARCE_MEMORY))
}

/// How much of a file can be read within `allowance`, going by the sizes of its sections.
fn depth_that_fits(elf: &Elf, allowance: u64) -> Depth {
    let fits = |sections: &[&str]| {
        let sizes =
            sections.iter().filter_map(|name| elf.section(name)).map(|section| section.stored.len() as u64);
        // What is built from them takes about as much again.
        2 * sizes.sum::<u64>() <= allowance
    };
    if !fits(&[".symtab", ".strtab"]) {
        Depth::Bounds
    } else if !fits(&[".symtab", ".strtab", ".debug_info", ".debug_line", ".debug_str"]) {
        Depth::Symbols
    } else {
        Depth::Lines
    }
}

/// Lowers this process's priority and limits its memory. Gives what may go to decompression.
pub fn restrain() -> u64 {
    rustix::process::nice(NICENESS).ok_or_log("lower our priority");
    // If memory runs out, the kernel should end this process before any other.
    fs::write("/proc/self/oom_score_adj", "1000").ok_or_log("write /proc/self/oom_score_adj");
    let usual =
        || farprof_sys::free_memory().map_or(MAX_MEMORY, |free| (free / 4).clamp(MIN_MEMORY, MAX_MEMORY));
    let memory = scarce_allowance().unwrap_or_else(usual);
    let files = getrlimit(Resource::Nofile).maximum;
    for (resource, limit) in
        [(Resource::Data, Some(memory)), (Resource::Core, Some(0)), (Resource::Nofile, files)]
    {
        setrlimit(resource, Rlimit { current: limit, maximum: limit }).ok_or_log("set a resource limit");
    }
    info!("naming as uid {} with at most {} MB", rustix::process::geteuid().as_raw(), memory >> 20);
    memory / 4 * 3
}

/// Those that a file's symbols come from.
const NAME_SECTIONS: [&str; 7] =
    [".symtab", ".strtab", ".dynsym", ".dynstr", ".gopclntab", ".gnu_debugdata", ".gnu_debuglink"];

/// A number that another run gives a module only if its symbols are the same.
fn key_of(module: &Module, file: &File, lookup: &dyn Lookup) -> Option<u64> {
    let about = file.metadata().ok().filter(|_| !module.path.starts_with('['))?;
    let mut key = DefaultHasher::new();
    // One build can have other symbols after `strip`, or with a debug file.
    (&module.build_id, about.size(), about.mtime(), about.mtime_nsec(), lookup.status().found).hash(&mut key);
    if module.build_id.is_empty() {
        // No program can set this time, but an image that is built reproducibly gives all files one, in whole seconds.
        (&module.path, about.ino(), about.ctime(), about.ctime_nsec()).hash(&mut key);
        if about.ctime_nsec() == 0 {
            let elf = Elf::open(file).ok()?;
            let sections = Vec::from_iter(NAME_SECTIONS.iter().filter_map(|name| elf.section(name)));
            sections.first()?;
            sections.into_iter().for_each(|own| crc32fast::hash(&elf.bytes()[own.stored]).hash(&mut key));
        }
    }
    Some(key.finish())
}

struct Added {
    module: Module,
    depth: Depth,
    death: Option<Death>,
    /// Whether some of it is left to the host, for want of memory.
    is_too_large: bool,
    file: Option<File>,
    stamp: Option<Stamp>,
    /// Keeps open the descriptor through which `places` reaches the process's root.
    _root: Option<File>,
    places: Places,
    lookup: Option<Result<Box<dyn Lookup>, String>>,
    /// That of `lookup`, if the host keeps symbols.
    key: Option<u64>,
    /// In this segment.
    sampled: Vec<u64>,
}

impl Added {
    /// Stops reading a file that now holds another build, as after `cp` over a program that ended.
    fn check_unchanged(&mut self) {
        let (Some(file), Some(stamp)) = (&self.file, self.stamp) else { return };
        self.stamp = Stamp::of(file);
        if self.stamp == Some(stamp) {
            return;
        }
        let is_same_build =
            Elf::open(file).is_ok_and(|elf| !elf.build_id.is_empty() && elf.build_id == self.module.build_id);
        self.lookup = None;
        if !is_same_build {
            info!("{} was overwritten with another build", self.module.path);
            let why =
                "It was overwritten during the run. Give a copy of the build that ran with --search-dir.";
            (self.file, self.lookup) = (None, Some(Err(why.to_owned())));
        }
    }

    /// What was read of a module is kept only while it is being sampled.
    fn end_segment(&mut self) {
        if std::mem::take(&mut self.sampled).is_empty() {
            self.lookup.take_if(|lookup| lookup.is_ok());
        }
    }

    fn open(&mut self, naming: &Naming) -> Result<Box<dyn Lookup>, String> {
        let file = self
            .file
            .as_ref()
            .ok_or("Its file could not be opened. Add --sudo, or give a copy with --search-dir.")?;
        // Nothing but the target has the names of its vdso.
        let is_left_to_host = naming.on_host_only && !self.module.path.starts_with('[');
        let depth = if is_left_to_host { Depth::Bounds } else { self.depth };
        if self.module.kind == ModuleKind::Kernel {
            let depth = if naming.on_host_only { Depth::Symbols } else { depth };
            let list = file.try_clone().map_err(|error| error.to_string())?;
            let mut kernel = KernelSymbols::running(list, &self.places, depth);
            if let Some(directory) = farprof_sys::directories::roomy() {
                kernel.keep_copy_in(&directory);
            }
            return Ok(Box::new(kernel));
        }
        let elf = Elf::open(file).map_err(|error| format!("Its file cannot be read: {error}."))?;
        let fitting =
            scarce_allowance().filter(|_| naming.host_has_files).map(|room| depth_that_fits(&elf, room));
        self.is_too_large = fitting.is_some_and(|fitting| fitting < depth);
        if self.is_too_large {
            info!("some of {} is left to the host, for want of memory", self.module.path);
        }
        let depth = fitting.map_or(depth, |fitting| fitting.min(depth));
        let lookup = ModuleSymbols::of_file(elf, &self.module.path, &self.places, depth);
        self.key = naming.known.as_ref().and_then(|_| key_of(&self.module, file, &lookup));
        Ok(Box::new(lookup))
    }
}

struct Worker {
    socket: UnixStream,
    naming: Naming,
    places: Places,
    modules: FxHashMap<ModuleId, Added>,
    names: Option<SegmentNames>,
    heat: Heat,
    sources: SourceLog,
}

/// Serves the socket on stdin until it closes.
pub fn run() -> anyhow::Result<()> {
    farprof_collector::symbolizer::start_log_if_asked();
    let memory = restrain();
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let Request::Start(naming) = link::receive(&socket)? else {
        anyhow::bail!("the symbolizer was not started")
    };
    let places = Places::on_target(&naming, memory);
    let mut worker = Worker {
        socket,
        naming,
        places,
        modules: FxHashMap::default(),
        names: None,
        heat: Heat::default(),
        sources: SourceLog::default(),
    };
    while let Ok(request) = link::receive(&worker.socket) {
        match request {
            Request::Start(_) => anyhow::bail!("the symbolizer was started twice"),
            Request::Add { id, module, depth, death, stamp } => {
                worker.add(id, module, depth, death, stamp)?
            }
            Request::Name { segment, modules } => {
                for batch in modules {
                    worker.name(segment, batch)?;
                    worker.limit_resident_memory();
                }
                worker.embed(false)?;
                worker.answer()?;
            }
            Request::EndSegment { forgotten } => {
                worker.embed(true)?;
                farprof_log::flush();
                worker.answer()?;
                (worker.names, worker.heat) = (None, Heat::default());
                for id in &forgotten {
                    worker.modules.remove(id);
                }
                for added in worker.modules.values_mut() {
                    added.end_segment();
                }
            }
        }
    }
    Ok(())
}

impl Worker {
    fn add(
        &mut self,
        id: ModuleId,
        module: Module,
        depth: Depth,
        death: Option<Death>,
        stamp: Option<Stamp>,
    ) -> io::Result<()> {
        let (file, root) = (receive_file(&self.socket)?, receive_file(&self.socket)?);
        let mut places = match &root {
            Some(root) => self.places.inside(Root::system(format!("/proc/self/fd/{}", root.as_raw_fd()))),
            None => self.places.clone(),
        };
        places.built = file.as_ref().and_then(|file| seconds(file.metadata()));
        self.modules.insert(
            id,
            Added {
                module,
                depth,
                death,
                is_too_large: false,
                file,
                stamp,
                _root: root,
                places,
                lookup: None,
                key: None,
                sampled: Vec::new(),
            },
        );
        Ok(())
    }

    fn name(&mut self, segment: u32, mut batch: Batch) -> io::Result<()> {
        let id = batch.module;
        let Some(added) = self.modules.get_mut(&id) else { return Ok(()) };
        link::send(&self.socket, &Reply::Reading(id))?;
        let names = self.names.get_or_insert_with(|| SegmentNames::new(segment, 0));
        added.check_unchanged();
        let lookup = added
            .lookup
            .take()
            .unwrap_or_else(|| added.open(&self.naming).logged(format_args!("name {}", added.module.path)));
        let lookup = match added.lookup.insert(lookup) {
            Ok(lookup) => lookup,
            Err(why) => {
                names.describe(
                    id,
                    Vec::new(),
                    SymbolStatus { advice: Some(why.clone()), ..Default::default() },
                );
                return Ok(());
            }
        };
        if let Some((known, key)) = self.naming.known.as_ref().zip(added.key) {
            names.leave_out_known(id, key, known);
        }
        let known = added.sampled.len();
        added.sampled.extend(&batch.new_addresses);
        added.sampled[known..].sort_unstable();
        names.name(id, &mut **lookup, &added.sampled[known..]);

        let mut status = lookup.status();
        if let Some(death) = added.death.filter(|_| added.depth < Depth::Lines) {
            status.advice = Some(format!(
                "{} Copy its debug file to the host, and run `farprof finalize --search-dir DIR`.",
                death.explanation("debug data")
            ));
        } else if added.is_too_large {
            status.advice = Some(
                "The target has too little memory to read all of it, so that was left to the host. Give a copy of it \
                 with --search-dir or --sysroot."
                    .to_owned(),
            );
        } else if self.naming.on_host_only && status.level == Default::default() && status.advice.is_none() {
            status.advice = Some(
                "`--symbols host` left it to the host. Give a copy of it with --search-dir or --sysroot."
                    .to_owned(),
            );
        }
        names.describe(id, lookup.identities(), status);

        if !self.naming.no_sources {
            names.add_run_records(&self.sources.read(batch.sources, &added.places));
            batch.leaves.sort_unstable();
            let on_stacks = batch.new_addresses.iter().map(|address| (*address, 0));
            let leaves = batch.leaves.chunk_by(|a, b| a == b).map(|same| (same[0], same.len() as u64));
            for (address, samples) in on_stacks.chain(leaves) {
                if let Some(function) = lookup.function(address) {
                    self.heat.add(id, function, samples);
                }
            }
        }
        Ok(())
    }

    fn limit_resident_memory(&self) {
        let pages = fs::read_to_string("/proc/self/statm")
            .ok()
            .and_then(|sizes| sizes.split(' ').nth(1)?.parse::<u64>().ok());
        if pages.is_some_and(|pages| {
            pages * rustix::param::page_size() as u64 > scarce_allowance().unwrap_or(MAX_MEMORY) / 2
        }) {
            for lookup in self.modules.values().flat_map(|added| &added.lookup).flatten() {
                lookup.release_pages();
            }
        }
    }

    fn embed(&mut self, is_end: bool) -> io::Result<()> {
        let Some(names) = &mut self.names else { return Ok(()) };
        let mut hot = self.heat.take(is_end);
        hot.sort_by_key(|(id, _)| *id);
        for functions in hot.chunk_by(|a, b| a.0 == b.0) {
            let id = functions[0].0;
            self.modules.entry(id).and_modify(Added::check_unchanged);
            let Some(Added { lookup: Some(Ok(lookup)), sampled, places, .. }) = self.modules.get_mut(&id)
            else {
                continue;
            };
            link::send(&self.socket, &Reply::Reading(id))?;
            sampled.sort();
            let mut spans = Vec::new();
            for (_, function) in functions {
                let code = lookup.code(function.clone()).unwrap_or_default();
                names.add_code(id, &**lookup, function.start, code);
                names.name_callees(id, &**lookup, function.start, code);
                spans.extend(names.add_lines(id, &mut **lookup, function.clone(), sampled));
            }
            names.add_run_records(&self.sources.read(spans, places));
        }
        Ok(())
    }

    fn answer(&mut self) -> io::Result<()> {
        for chunk in self.names.iter_mut().flat_map(SegmentNames::take) {
            link::send(&self.socket, &Reply::Chunk(chunk))?;
        }
        link::send(&self.socket, &Reply::Done)
    }
}
