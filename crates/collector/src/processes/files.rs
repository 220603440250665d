//! Opens the very file behind each mapping, while it is still there.
//!
//! Invariant: a file is taken only if it has the mapping's build-id or inode. By the time that we
//! look, its path may hold another build.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use farprof_capture::{FileIdentity, LoadedModule, Loader, MappedFile};
use farprof_elf::Elf;
use farprof_log::{Logged, info};
use farprof_sys::{memory, procfs};
use farprof_wire::{Frame, Module, ModuleId, ResultWriter};
use rustc_hash::FxHashMap;
use rustix::fs::{AtFlags, CWD, FileType, MemfdFlags, Mode, OFlags, Stat};

use super::debug_tables::DebugTables;
use crate::symbolizer::{Stamp, SymbolizerHandle};

/// Past this many, files that no process maps any more are closed.
const KEPT_FILES: usize = 256;
const KEPT_ROOTS: usize = 16;
const MAX_IMAGE_BYTES: u64 = 16 << 20;
/// `cp` overwrites a file in place, which changes what an open descriptor reads. That mostly happens to
/// files under development, so small files written this recently are copied into memory.
const FRESH_AGE: Duration = Duration::from_secs(24 * 3600);
const MAX_COPY_BYTES: usize = 6 << 20;
const MAX_COPIED_BYTES: usize = 12 << 20;

#[derive(PartialEq, Eq, Hash)]
enum Version {
    BuildId(Vec<u8>),
    /// Device, inode, size and time of change: a file can be overwritten in place.
    Stat([u64; 5]),
    /// No file was found for the mapping with this build-id or inode.
    NoFile(Vec<u8>),
    OwnVdso,
    /// That of 32-bit processes.
    NarrowVdso,
}

/// What the symbolizer gets when a module is first sampled.
struct Unnamed {
    module: Module,
    file: Option<Arc<File>>,
    stamp: Option<Stamp>,
    root: Option<Arc<File>>,
}

struct Found {
    version: Version,
    elf: Elf,
    file: Option<File>,
    /// From before the file was checked. `None` for a file in memory, which cannot change.
    stamp: Option<Stamp>,
}

pub struct Files {
    loaded: HashMap<(Vec<u8>, Version), Arc<LoadedModule>>,
    unnamed: FxHashMap<ModuleId, Unnamed>,
    /// The root directories of the subject's processes, by mount namespace and inode, the latest first.
    /// They are tried for a process that has ended before we open its files.
    roots: Vec<([u64; 3], Arc<File>)>,
    debug_tables: DebugTables,
    copied_bytes: usize,
}

impl Files {
    pub fn new(kernel_id: ModuleId, kernel: Module, debug_tables: DebugTables) -> Self {
        let unnamed = [(kernel_id, Unnamed { module: kernel, file: None, stamp: None, root: None })]
            .into_iter()
            .collect();
        let mut files =
            Self { loaded: HashMap::new(), unnamed, roots: Vec::new(), debug_tables, copied_bytes: 0 };
        files.note_root("/proc/self");
        files
    }

    pub fn by_id(&self, id: ModuleId) -> Option<&Arc<LoadedModule>> {
        self.loaded.values().find(|module| module.id == id)
    }

    /// Gives the symbolizer the files that `frames` are the first to use.
    pub fn hand_over(&mut self, frames: &[Frame], symbolizer: &SymbolizerHandle) {
        for frame in frames {
            if let Some(Unnamed { module, file, stamp, root }) = self.unnamed.remove(&frame.module) {
                symbolizer.add_module(frame.module, &module, file, stamp, root);
            }
        }
        if self.loaded.len() > KEPT_FILES {
            for (_, unused) in self.loaded.extract_if(|_, module| Arc::strong_count(module) == 1) {
                if self.unnamed.remove(&unused.id).is_none() {
                    symbolizer.retire_module(unused.id);
                }
            }
        }
    }

    /// Puts the root of the task with this /proc directory first.
    fn note_root(&mut self, task: &str) -> Option<()> {
        let path = format!("{task}/root");
        let directory = rustix::fs::stat(&path).ok_or_log(format_args!("reach {path}"))?;
        let namespace = rustix::fs::stat(format!("{task}/ns/mnt")).map_or(0, |stat| stat.st_ino);
        let key = [namespace, directory.st_dev, directory.st_ino];
        let root = match self.roots.iter().position(|(known, _)| *known == key) {
            Some(index) => self.roots.remove(index).1,
            None => {
                Arc::new(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?.into())
            }
        };
        self.roots.insert(0, (key, root));
        self.roots.truncate(KEPT_ROOTS);
        Some(())
    }

    fn cached(&self, mapped: &MappedFile, version: Version) -> Option<Arc<LoadedModule>> {
        self.loaded.get(&(mapped.plain_path().to_vec(), version)).cloned()
    }

    /// Looks everywhere that the file might be. `Err` is a module that is loaded already.
    fn search(&self, task: &str, mapped: &MappedFile) -> Result<Option<Found>, Arc<LoadedModule>> {
        let relative = mapped.plain_path().strip_prefix(b"/").unwrap_or_default();
        let end = mapped.start.0.wrapping_add(mapped.length);
        let links = [format!("{task}/map_files/{:x}-{end:x}", mapped.start.0), format!("{task}/exe")];
        let by_path = self.roots.iter().map(|(_, root)| (root.as_fd(), relative));
        // Only the paths can be trusted where the kernel does not identify the file.
        let by_link = links
            .iter()
            .filter(|_| mapped.identity != FileIdentity::Unknown)
            .map(|link| (CWD, link.as_bytes()));
        for (directory, path) in by_path.chain(by_link) {
            let shown = Path::new(OsStr::from_bytes(path)).display();
            // Opening a device or a pipe could block, or set something off.
            let Ok(stat) = rustix::fs::statat(directory, path, AtFlags::empty())
                .logged(format_args!("find {shown} for {task}"))
            else {
                continue;
            };
            let other_inode = matches!(mapped.identity, FileIdentity::Inode(inode) if inode != stat.st_ino);
            if other_inode || FileType::from_raw_mode(stat.st_mode) != FileType::RegularFile {
                continue;
            }
            if !matches!(mapped.identity, FileIdentity::BuildId(_))
                && let Some(module) = self.cached(mapped, version_of(&stat))
            {
                return Err(module);
            }
            let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
            let Ok(file) = rustix::fs::openat(directory, path, flags, Mode::empty())
                .map(File::from)
                .logged(format_args!("open {shown} for {task}"))
            else {
                continue;
            };
            let stamp = Stamp::of(&file);
            let (Ok(opened), Ok(elf)) =
                (rustix::fs::fstat(&file), Elf::open(&file).logged(format_args!("read {shown} as ELF")))
            else {
                continue;
            };
            let version = match mapped.identity {
                FileIdentity::BuildId(id) if id == elf.build_id => Version::BuildId(id.to_vec()),
                FileIdentity::BuildId(_) => continue,
                _ if opened.st_ino == stat.st_ino => version_of(&opened),
                _ => continue,
            };
            return Ok(Some(Found { version, elf, file: Some(file), stamp }));
        }
        Ok(None)
    }

    fn find(&mut self, pid: u32, mapped: &MappedFile) -> Result<Option<Found>, Arc<LoadedModule>> {
        let task = procfs::live_directory(pid);
        self.note_root(&task);
        if let Some(found) = self.search(&task, mapped)? {
            return Ok(Some(found));
        }
        if let Some(module) = self.cached(mapped, no_file(mapped)).filter(|module| module.elf().is_some()) {
            return Err(module);
        }
        let Some(image) = image_in_memory(pid, mapped).and_then(|image| in_memory(image, no_file(mapped)))
        else {
            return Ok(None);
        };
        // On some overlay file systems a mapping's inode is not the file's.
        let by_build_id = MappedFile { identity: FileIdentity::BuildId(&image.elf.build_id), ..*mapped };
        let on_disk = if image.elf.build_id.is_empty() { None } else { self.search(&task, &by_build_id)? };
        Ok(Some(on_disk.map_or(image, |found| Found { version: no_file(mapped), ..found })))
    }

    fn copy_if_fresh(&mut self, found: Found) -> Found {
        let size = found.elf.bytes().len();
        let room = farprof_sys::scarce_memory().map_or(MAX_COPIED_BYTES, |free| free as usize / 128);
        let copy = || {
            let file = found.file.as_ref().filter(|_| found.stamp.is_some())?;
            let written = file.metadata().ok()?.modified().ok()?;
            if written.elapsed().unwrap_or_default() > FRESH_AGE
                || size > MAX_COPY_BYTES.min(room - self.copied_bytes)
            {
                return None;
            }
            let copy = memory_file(found.elf.bytes()).filter(|_| Stamp::of(file) == found.stamp)?;
            // Source files that are newer than this are flagged.
            copy.set_modified(written).ok()?;
            Some((Elf::open(&copy).ok()?, copy))
        };
        let Some((elf, copy)) = copy() else { return found };
        self.copied_bytes += size;
        Found { elf, file: Some(copy), stamp: None, ..found }
    }
}

impl Loader for Files {
    fn load(&mut self, pid: u32, mapped: &MappedFile, writer: &mut ResultWriter) -> Arc<LoadedModule> {
        if let FileIdentity::BuildId(id) = mapped.identity
            && let Some(module) = self.cached(mapped, Version::BuildId(id.to_vec()))
        {
            return module;
        }
        let found = if mapped.path == b"[vdso]" && (mapped.start.0 > u32::MAX.into()) == (usize::BITS == 64) {
            let own = || memory::own_vdso().and_then(|image| in_memory(image.to_vec(), Version::OwnVdso));
            self.cached(mapped, Version::OwnVdso).map_or_else(|| Ok(own()), Err)
        } else if mapped.path == b"[vdso]" {
            let theirs = || {
                let mut image = vec![0; mapped.length.min(MAX_IMAGE_BYTES) as usize];
                memory::read_process(pid, mapped.start.0, &mut image).ok()?;
                in_memory(image, Version::NarrowVdso).filter(|found| !found.elf.machine.is_64_bit())
            };
            self.cached(mapped, Version::NarrowVdso).map_or_else(|| Ok(theirs()), Err)
        } else if mapped.path.starts_with(b"/") && !mapped.is_anonymous() {
            self.find(pid, mapped)
        } else {
            Ok(None)
        };
        let (version, elf, file, stamp) = match found {
            Err(module) => return module,
            Ok(Some(found)) => {
                let Found { version, elf, file, stamp } = self.copy_if_fresh(found);
                (version, Some(Arc::new(elf)), file, stamp)
            }
            Ok(None) => match self.cached(mapped, no_file(mapped)) {
                Some(module) => return module,
                None => (no_file(mapped), None, None, None),
            },
        };
        let module = LoadedModule::new(mapped, elf, writer);
        info!(
            "pid {pid} maps {}: {}",
            module.definition.path,
            if module.elf().is_some() { "read" } else { "no ELF file" }
        );
        if module.elf().is_some() {
            let root = self.roots.first().map(|(_, root)| root.clone());
            self.debug_tables.offer(&module, root.clone());
            let unnamed =
                Unnamed { module: module.definition.clone(), file: file.map(Arc::new), stamp, root };
            self.unnamed.insert(module.id, unnamed);
        }
        self.loaded.insert((mapped.plain_path().to_vec(), version), module.clone());
        module
    }
}

fn version_of(stat: &Stat) -> Version {
    #[allow(clippy::unnecessary_cast, reason = "the fields' types differ between architectures")]
    Version::Stat([
        stat.st_dev,
        stat.st_ino,
        stat.st_size as u64,
        stat.st_mtime as u64,
        stat.st_mtime_nsec as u64,
    ])
}

fn no_file(mapped: &MappedFile) -> Version {
    Version::NoFile(match mapped.identity {
        FileIdentity::BuildId(id) => id.to_vec(),
        FileIdentity::Inode(inode) => inode.to_le_bytes().to_vec(),
        FileIdentity::Unknown => Vec::new(),
    })
}

/// Rebuilds the loaded part of a file that is deleted or unreadable. That has its unwind tables,
/// its exports and its build-id, which can still lead to a debug file.
fn image_in_memory(pid: u32, mapped: &MappedFile) -> Option<Vec<u8>> {
    let maps = procfs::read_maps(pid).ok()?;
    let own = procfs::parse_maps(&maps).find(|map| {
        let same_file = map.path.strip_suffix(b" (deleted)").unwrap_or(map.path) == mapped.plain_path();
        same_file && map.start == mapped.start.0 && map.offset == mapped.offset.0
    })?;
    rebuild_from_memory(pid, &maps, &own)
}

/// The loaded part of the file that `own`, one of the process's `maps`, is of.
pub fn rebuild_from_memory(pid: u32, maps: &[u8], own: &procfs::Mapping) -> Option<Vec<u8>> {
    let mut parts: Vec<_> =
        procfs::parse_maps(maps).filter(|map| map.inode == own.inode && map.path == own.path).collect();
    info!("rebuilding {} from the mappings of pid {pid}", String::from_utf8_lossy(own.path));
    // Data comes last, and may share a page with what must not be overwritten.
    parts.reverse();
    let size = parts.iter().map(|map| map.offset.saturating_add(map.end - map.start)).max()?;
    let mut image = vec![0; Some(size).filter(|size| *size <= MAX_IMAGE_BYTES)? as usize];
    for map in parts.iter().filter(|map| map.readable) {
        let _ = memory::read_process(
            pid,
            map.start,
            &mut image[map.offset as usize..][..(map.end - map.start) as usize],
        );
    }
    farprof_elf::unrelocate(&mut image, parts.iter().rfind(|map| map.offset == 0)?.start);
    // The section headers are not loaded, so the file header must not point to them.
    let is_32_bit = image.get(libc::EI_CLASS) == Some(&libc::ELFCLASS32);
    for field in if is_32_bit { [0x20..0x24, 0x30..0x34] } else { [0x28..0x30, 0x3c..0x40] } {
        image.get_mut(field)?.fill(0);
    }
    Some(image)
}

fn memory_file(bytes: &[u8]) -> Option<File> {
    let file = rustix::fs::memfd_create("farprof", MemfdFlags::CLOEXEC)
        .map(File::from)
        .ok_or_log("make a file in memory");
    file.filter(|mut file| file.write_all(bytes).logged("fill a file in memory").is_ok())
}

fn in_memory(image: Vec<u8>, version: Version) -> Option<Found> {
    let file = memory_file(&image);
    let elf = file.as_ref().map_or_else(|| Elf::from_bytes(image), Elf::open).ok()?;
    Some(Found { version, elf, file, stamp: None })
}
