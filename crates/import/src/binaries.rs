//! Finds the binaries and the kernel that a file's addresses lie in, and names its frames from them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::Arc;

use farprof_capture::{FileIdentity, LoadedModule, Loader, MappedFile};
use farprof_elf::Elf;
use farprof_symbols::*;
use farprof_wire::*;
use rustc_hash::FxHashMap;

use crate::output::Output;
use crate::{Import, Origin, Stamp};

pub const KERNEL: &str = "[kernel.kallsyms]";
/// A function with one in this many of a segment's samples has its code and source kept.
const HOT_SHARE: usize = 200;
const MAX_HOT_CODE_BYTES: usize = 1 << 20;
const LISTED_MODULES: usize = 4;

pub struct Binaries<'a> {
    places: Places,
    origin: Option<&'a mut dyn Origin>,
    no_sources: bool,
    /// By path. Empty for a path that held several builds.
    pub build_ids: FxHashMap<&'a [u8], &'a [u8]>,
    /// By inode.
    pub stamps: FxHashMap<u64, Stamp>,
    /// By path, build-id and inode.
    loaded: FxHashMap<(Vec<u8>, Vec<u8>, u64), Arc<LoadedModule>>,
    by_id: FxHashMap<ModuleId, Arc<LoadedModule>>,
    lookups: FxHashMap<ModuleId, Box<dyn Lookup>>,
    kernel: Option<(ModuleId, Identity)>,
    sources: SourceLog,
    /// The sampled modules that were not found.
    missing: BTreeSet<String>,
}

/// A file in the cache that `perf record` and `perf archive` fill.
fn cached_by_perf(build_id: &[u8], name: &str) -> Option<File> {
    let id = hex(build_id);
    let (first, rest) = id.split_at_checked(2)?;
    File::open(std::env::home_dir()?.join(format!(".debug/.build-id/{first}/{rest}/{name}"))).ok()
}

/// Whether a list has a symbol where the recording had it. The kernel moves at each boot.
fn lists(kallsyms: &File, (name, address): (&str, u64)) -> bool {
    let mut lines = BufReader::new(kallsyms).lines().map_while(Result::ok);
    let line = lines.find(|line| line.split(' ').nth(2) == Some(name));
    address != 0
        && line
            .is_some_and(|line| u64::from_str_radix(line.split(' ').next().unwrap_or(""), 16) == Ok(address))
}

impl<'a> Binaries<'a> {
    pub fn new(import: &Import, origin: Option<&'a mut dyn Origin>) -> Self {
        Self {
            places: import.places.inside(Root::system("/")),
            origin,
            no_sources: import.no_sources,
            build_ids: FxHashMap::default(),
            stamps: FxHashMap::default(),
            loaded: FxHashMap::default(),
            by_id: FxHashMap::default(),
            lookups: FxHashMap::default(),
            kernel: None,
            sources: SourceLog::default(),
            missing: BTreeSet::new(),
        }
    }

    /// `anchor` is a symbol of the kernel, and its address during the recording.
    pub fn add_kernel(&mut self, id: ModuleId, anchor: Option<(&str, u64)>) {
        let build_id = self.build_ids.get(KERNEL.as_bytes()).copied().unwrap_or_default();
        self.kernel = Some((id, Identity { build_id: build_id.to_vec(), ..Identity::default() }));
        let fits = |kallsyms: &File| anchor.is_some_and(|anchor| lists(kallsyms, anchor));
        let running = self.origin.as_mut().and_then(|origin| origin.kallsyms()).filter(fits);
        if let Some(kallsyms) = running.or_else(|| cached_by_perf(build_id, "kallsyms").filter(fits)) {
            self.lookups.insert(id, Box::new(KernelSymbols::running(kallsyms, &self.places, Depth::Symbols)));
        }
    }

    fn find(&mut self, mapped: &MappedFile, build_id: &[u8], inode: u64) -> Option<Arc<Elf>> {
        let path = str::from_utf8(mapped.plain_path()).ok().filter(|_| !mapped.is_anonymous())?;
        let is_right = |elf: &Elf| build_id.is_empty() || elf.build_id == build_id;
        let open = |file: Option<File>| Elf::open(&file?).ok().filter(is_right).map(Arc::new);
        if path == "[vdso]" {
            // A 32-bit process has another.
            let own = self.origin.as_mut().filter(|_| mapped.start.0 > u32::MAX.into());
            let own = own.and_then(|origin| Elf::from_bytes(origin.vdso()?).ok()).filter(is_right);
            return own.map(Arc::new).or_else(|| open(cached_by_perf(build_id, "vdso")));
        }
        let stamp = self.stamps.get(&inode).copied().unwrap_or_default();
        binary(build_id, path, &self.places)
            .or_else(|| open(cached_by_perf(build_id, "elf")))
            .or_else(|| open(self.origin.as_mut().filter(|_| path.starts_with('/'))?.file(path, stamp)))
    }

    /// The names of a whole segment's frames, and the code and source of its hot functions.
    pub fn name(&mut self, flushed: &Flushed) -> Vec<SealedChunk> {
        let mut modules = BTreeMap::<ModuleId, (Vec<u64>, Vec<u64>)>::new();
        flushed
            .new_frames
            .iter()
            .for_each(|frame| modules.entry(frame.module).or_default().0.push(frame.address));
        flushed
            .leaves
            .iter()
            .for_each(|frame| modules.entry(frame.module).or_default().1.push(frame.address));
        let mut names = SegmentNames::new(flushed.segment, 0);
        for (id, (mut addresses, mut leaves)) in modules {
            let (module, kernel) =
                (self.by_id.get(&id), self.kernel.as_ref().filter(|kernel| kernel.0 == id));
            if let Some((module, elf)) = module.and_then(|module| Some((&module.definition, module.elf()?))) {
                let open = || ModuleSymbols::of_file(elf.clone(), &module.path, &self.places, Depth::Lines);
                self.lookups.entry(id).or_insert_with(|| Box::new(open()));
            }
            let Some(lookup) = self.lookups.get_mut(&id).map(Box::as_mut) else {
                let path = module.map(|module| module.definition.path.as_str());
                let name = path.filter(|path| path.starts_with('/')).and_then(|path| path.rsplit('/').next());
                self.missing.extend(name.or(kernel.map(|_| KERNEL)).map(str::to_owned));
                continue;
            };
            addresses.sort_unstable();
            names.name(id, lookup, &addresses);
            if !self.no_sources {
                leaves.sort_unstable();
                let (mut rest, mut spans) = (&leaves[..], Vec::new());
                while let Some(first) = rest.first() {
                    let function = lookup.function(*first).unwrap_or(*first..*first);
                    let samples = rest.partition_point(|address| *address < function.end).max(1);
                    rest = &rest[samples..];
                    let code = lookup
                        .code(function.clone())
                        .filter(|code| (1..MAX_HOT_CODE_BYTES).contains(&code.len()));
                    if let Some(code) = code.filter(|_| samples * HOT_SHARE >= flushed.leaves.len()) {
                        names.add_code(id, lookup, function.start, code);
                        names.name_callees(id, lookup, function.start, code);
                        spans.extend(names.add_lines(id, lookup, function, &addresses));
                    }
                }
                names.add_run_records(&self.sources.read(spans, &self.places));
            }
            let identities = kernel.map_or_else(|| lookup.identities(), |kernel| vec![kernel.1.clone()]);
            names.describe(id, identities, lookup.status());
        }
        names.take()
    }

    /// Says which sampled modules have no names, and why.
    pub fn explain(&mut self, output: &mut Output) {
        if self.missing.remove(KERNEL) {
            output.explain(
                "Kernel frames have no names: this machine does not run the recorded kernel at the recorded \
                 addresses, or hides them. Import the file where it was recorded, before a restart, as root.",
            );
        }
        let mut listed = Vec::from_iter(self.missing.iter().take(LISTED_MODULES).cloned()).join(", ");
        if let Some(others @ 1..) = self.missing.len().checked_sub(LISTED_MODULES) {
            listed += &format!(" and {others} more");
        }
        if !listed.is_empty() {
            output.explain(format!(
                "No file was shown to be the recorded build of {listed}, so their frames are file offsets. \
                 Import again with --search-dir DIR or --sysroot DIR. That needs their build-ids, which \
                 `perf record --buildid-all` or `--buildid-mmap` keeps."
            ));
        }
    }
}

impl Loader for Binaries<'_> {
    fn load(&mut self, _pid: u32, mapped: &MappedFile, writer: &mut ResultWriter) -> Arc<LoadedModule> {
        let listed = self.build_ids.get(mapped.path).copied().unwrap_or_default();
        let (build_id, inode) = match mapped.identity {
            FileIdentity::BuildId(id) => (id, 0),
            FileIdentity::Inode(inode) => (listed, inode),
            FileIdentity::Unknown => (listed, 0),
        };
        let key = (mapped.path.to_vec(), build_id.to_vec(), if build_id.is_empty() { inode } else { 0 });
        if let Some(module) = self.loaded.get(&key) {
            return module.clone();
        }
        let elf = self.find(mapped, build_id, inode);
        let module = LoadedModule::new(
            &MappedFile { identity: FileIdentity::BuildId(build_id), ..*mapped },
            elf,
            writer,
        );
        if let Some(elf) = module.elf().cloned() {
            let (path, places) = (module.definition.path.clone(), self.places.clone());
            module.on_missing_rule(move || {
                elf.section(".debug_frame")
                    .is_none()
                    .then(|| debug_frame(&identify(&elf, false), &path, &places))?
            });
        }
        self.by_id.insert(module.id, module.clone());
        self.loaded.insert(key, module.clone());
        module
    }
}
