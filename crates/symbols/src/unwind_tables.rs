//! Unwind tables that exist only in a debug file, as those of musl and of much firmware do.

use farprof_unwind::ElfTables;
use farprof_wire::Identity;

use crate::Places;
use crate::find::Search;

/// The `.debug_frame` in the debug file of the module at `path`.
pub fn debug_frame(identity: &Identity, path: &str, places: &Places) -> Option<Vec<u8>> {
    let found = Search::new(places, identity).run(&[path.to_owned()]).found;
    found.iter().rev().find_map(|file| ElfTables::debug_frame_of(&file.elf))
}
