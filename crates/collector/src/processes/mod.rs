//! The subject's tasks, their mappings, and the files behind those.

pub mod debug_tables;
pub mod descendants;
pub mod files;
pub mod live_stacks;
mod moved_text;
pub mod title;

use std::cell::RefCell;
use std::io::ErrorKind;
use std::rc::Rc;
use std::sync::Arc;

use farprof_capture::{
    AddressSpace, Capture, FileIdentity, LoadedModule, Loader, MappedFile, Origin, TaskEvent,
};
use farprof_elf::{FileOffset, ProcessAddr};
use farprof_runtimes::Runtimes;
use farprof_sys::procfs;
use farprof_wire::{Doubt, ModuleId, Note};

use self::files::Files;
use crate::notes::Notes;

/// Changes what the sink knows of the subject's processes. Get one from `Sink::processes`.
pub struct Processes<'a> {
    capture: &'a mut Capture,
    files: &'a mut Files,
    runtimes: &'a Rc<RefCell<Runtimes>>,
    notes: &'a mut Notes,
}

impl<'a> Processes<'a> {
    pub fn new(
        capture: &'a mut Capture,
        files: &'a mut Files,
        runtimes: &'a Rc<RefCell<Runtimes>>,
        notes: &'a mut Notes,
    ) -> Self {
        Self { capture, files, runtimes, notes }
    }

    pub fn apply(&mut self, event: &TaskEvent) {
        if let TaskEvent::Map { pid, mapped } = event
            && moved_text::may_be_copy(mapped)
            && self
                .capture
                .tasks
                .space(*pid)
                .is_some_and(|space| moved_text::replaces_itself(*pid, mapped, space))
        {
            return;
        }
        let module = self.capture.apply(event, self.files);
        let mut runtimes = self.runtimes.borrow_mut();
        runtimes.observe(event, module.as_deref());
        if self.capture.rewriter.is_none() && runtimes.are_in_use() {
            self.capture.rewriter = Some(self.runtimes.clone());
        }
    }

    /// Says that a mapping which was just applied holds trampolines into `module`.
    pub fn map_trampolines(
        &mut self,
        pid: u32,
        mapped: &MappedFile,
        module: &Arc<LoadedModule>,
        origin: Origin,
    ) {
        self.capture.map_trampolines(pid, mapped, module, origin);
    }

    /// Makes `title` the name of all of a process's samples.
    pub fn set_title(&mut self, pid: u32, title: &str) {
        self.capture.tasks.rename_process(pid, title, &mut self.capture.writer);
    }

    /// Takes a module's `.debug_frame`, which the host has found.
    pub fn add_unwind_tables(&self, module: ModuleId, debug_frame: Vec<u8>) {
        if let Some(module) = self.files.by_id(module) {
            module.add_debug_frame(debug_frame);
        }
    }

    /// Learns a running process's threads and mappings from /proc.
    pub fn adopt(&mut self, pid: u32) {
        let mut threads = procfs::threads(pid);
        threads.sort_by_key(|tid| *tid != pid);
        for tid in threads {
            if let Some(name) = procfs::thread_name(pid, tid) {
                self.apply(&TaskEvent::Name { pid, tid, name: name.as_bytes(), exec: false });
            }
        }
        self.reread_maps(pid);
    }

    pub fn reread_maps(&mut self, pid: u32) {
        let maps = procfs::read_maps(pid).unwrap_or_else(|error| {
            if error.kind() == ErrorKind::PermissionDenied {
                let text =
                    "Some processes' mappings could not be read, so their frames have no names. Add --sudo.";
                self.notes.add(Note { doubt: Doubt::Detail, text: text.to_owned() });
            }
            Vec::new()
        });
        let maps: Vec<_> = procfs::parse_maps(&maps).collect();
        for (index, map) in maps.iter().enumerate().filter(|(_, map)| map.executable) {
            let original =
                moved_text::may_be_copy(&mapped_file(map)).then(|| self.original_of(pid, &maps, index));
            self.apply_mapping(pid, &original.flatten().unwrap_or(*map));
        }
    }

    /// The mapping of a file that was at `index` of `maps`, if the one there now is a copy of it.
    fn original_of<'m>(
        &mut self,
        pid: u32,
        maps: &[procfs::Mapping<'m>],
        index: usize,
    ) -> Option<procfs::Mapping<'m>> {
        let copy = maps[index];
        moved_text::neighbours(maps, index).into_iter().find_map(|file| {
            let module = self.files.load(pid, &mapped_file(&file), &mut self.capture.writer);
            let offset = moved_text::offset_of_copy(pid, &copy, &file, module.elf()?)?.0;
            Some(procfs::Mapping { offset, inode: file.inode, path: file.path, ..copy })
        })
    }

    pub fn apply_mapping(&mut self, pid: u32, map: &procfs::Mapping) {
        self.apply(&TaskEvent::Map { pid, mapped: mapped_file(map) });
    }

    /// Adds a mapping to an address space that the caller keeps, and gives its module.
    pub fn map_into(
        &mut self,
        space: &mut AddressSpace,
        pid: u32,
        map: &procfs::Mapping,
    ) -> Arc<LoadedModule> {
        let module = self.files.load(pid, &mapped_file(map), &mut self.capture.writer);
        space.map(&mapped_file(map), &module);
        module
    }
}

pub fn mapped_file<'a>(map: &procfs::Mapping<'a>) -> MappedFile<'a> {
    MappedFile {
        start: ProcessAddr(map.start),
        length: map.end - map.start,
        offset: FileOffset(map.offset),
        path: map.path,
        identity: FileIdentity::Inode(map.inode),
    }
}
