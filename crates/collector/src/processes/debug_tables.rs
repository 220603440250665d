//! Gets unwind tables from a module's debug file, on the target or on the host.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use farprof_capture::LoadedModule;
use farprof_symbols::{Places, Root, debug_frame, identify};
use farprof_wire::collector::{FromCollector, Naming, TablesWanted};

use crate::output::Output;

/// What a compressed file that is tried may take.
const MEMORY: u64 = 16 << 20;

pub struct DebugTables {
    places: Places,
    /// Set if the host has directories to search.
    host: Option<Output>,
}

impl DebugTables {
    pub fn new(naming: &Naming, output: Output) -> Self {
        Self { places: Places::on_target(naming, MEMORY), host: naming.host_has_files.then_some(output) }
    }

    /// The target is searched only when a rule is missing. The host is a round trip away, so it
    /// is asked at once, and stacks are cut or guessed as usual until it answers.
    pub fn offer(&self, module: &LoadedModule, root: Option<Arc<File>>) {
        let Some(elf) = module.elf().cloned() else { return };
        let (path, places) = (module.definition.path.clone(), self.places.clone());
        if let Some(host) = self.host.as_ref().filter(|_| elf.section(".debug_frame").is_none()) {
            let wanted =
                TablesWanted { module: module.id, path: path.clone(), identity: identify(&elf, false) };
            host.send(FromCollector::WantsTables(wanted));
        }
        module.on_missing_rule(move || {
            let own = root.as_ref().map(|root| Root::system(format!("/proc/self/fd/{}", root.as_raw_fd())));
            let places = own.map_or(places.clone(), |own| places.inside(own));
            if elf.section(".debug_frame").is_some() {
                return None;
            }
            debug_frame(&identify(&elf, false), &path, &places)
        });
    }
}
