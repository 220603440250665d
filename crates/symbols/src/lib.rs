//! Finds debug files, and turns addresses into names and lines.
//!
//! The target and the host run the same code, and differ only in their [`Places`].
//! Invariant: no name comes from a file that was not shown to be of the same build.

mod calls;
mod data;
mod dwarf;
mod find;
mod folded;
mod intervals;
mod kallsyms;
mod kernel;
mod lookup;
mod module;
mod places;
mod plt;
mod relocate;
mod renamer;
mod segment;
mod source;
mod spelling;
mod table;
mod unwind_tables;

pub use data::Variables;
pub use find::{binary, identify};
pub use kallsyms::Kallsyms;
pub use kernel::{HIDDEN_KERNEL_ADDRESSES, KernelSymbols, running_build_id};
pub use lookup::{Depth, Lookup};
pub use module::ModuleSymbols;
pub use places::{Fetch, Places, Root, seconds};
pub use renamer::{Answer, Renamer, Sampled, Task};
pub use segment::{SegmentNames, SourceLog};
pub use table::SymbolTable;
pub use unwind_tables::debug_frame;

/// Lower-case hexadecimal, as build-ids are written.
pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
